"""Every function of one or two operands. A row gives it to every engine and to the tracer."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ....memory.dtypes import BOOL, S32, U8, DataType
from ....memory.errors import InvalidArguments
from .. import arithmetic
from ..elements import Element
from ..expression import Value, at_least, at_most, fma, select
from . import activations as forms
from . import bitwise, division, maths, representation, roots
from . import error_function as gauss
from . import exponentials as exps
from . import trigonometry as trig
from .activations import step, times


class Bound(NamedTuple):
    """The error is at most `ulps` units in the last place, plus `relative * |exact| + absolute`."""

    ulps: float = 0
    relative: float = 0
    absolute: float = 0


# In f32, and in f64.
EXACT, ROUNDED, FOUR_ULP = ((Bound(ulps), Bound(ulps)) for ulps in (0, 0.5, 4))
MIXED = Bound(relative=1e-6, absolute=5e-7), Bound(relative=2e-15, absolute=1e-15)


class Function(NamedTuple):
    real: Callable[..., Value] | None  # on floats: f(x, alpha, beta) or f(a, b)
    bound: tuple[Bound, Bound]
    slope: Callable[..., Value] | None = None
    whole: Callable[..., Element] | None = None  # exact on integers; without it, they give floats
    defaults: tuple[float, ...] = ()  # one for each parameter that it takes
    slope_from_dst: Callable[..., Value] | None = None
    keeps_sign: bool = False  # that slope reads the source's sign from dst, which a negative alpha hides
    gives: DataType | None = None  # the result's type, whatever the operands'
    typed: Callable[..., Element] | None = None  # in place of `real`: f(type, register, *sources)
    own_type: bool = False  # it depends on the bits of its type, and so is never carried wider
    counts: bool = False  # its second operand is an integer
    alias: str = ""
    ufunc: str = ""  # NumPy's name, if it means just this

    @property
    def compares(self) -> bool:
        return self.gives is BOOL

    @property
    def integers_only(self) -> bool:
        return self.real is None and self.typed is None


def _same(n: Element, *_: Any) -> Element:
    return n


def _comparison(test: Callable[[Any, Any], Value], ufunc: str) -> Function:
    return Function(test, EXACT, None, functools.partial(arithmetic.compare, test), gives=BOOL, ufunc=ufunc)


def _logic(op: Callable[[Any, Any], Any], ufunc: str) -> Function:
    return Function(None, EXACT, None, functools.partial(bitwise.logic, op), ufunc=ufunc)


def _inverse(real: Callable[..., Value], slope: Callable[..., Value] | None, ufunc: str) -> Function:
    return Function(real, FOUR_ULP, slope, alias=ufunc, ufunc=ufunc)


def _multiple(factor: float, alias: str, ufunc: str) -> Function:
    return Function(lambda x: x * factor, FOUR_ULP, lambda x: x.like(factor), alias=alias, ufunc=ufunc)


_UNBOUNDED, _HARD = (-math.inf, math.inf), (1 / 6, 0.5)
# fmt: off
UNARY = {
    "abs": Function(abs, EXACT, lambda x: step(x > 0.0, x, 1.0, step(x < 0.0, x, -1.0)), forms.whole_abs,
                    ufunc="absolute"),
    "ceil": Function(lambda x: -maths.floor(-x), EXACT, None, _same, ufunc="ceil"),
    "clip": Function(forms.clip, EXACT, lambda x, a, b: step((x > a) & (x <= b), x), forms.whole_clip,
                     _UNBOUNDED),
    "clip_v2": Function(forms.clip, EXACT, forms.clip_v2_slope, forms.whole_clip, _UNBOUNDED,
                        forms.clip_v2_slope),
    "elu": Function(forms.elu, MIXED, lambda x, a: select(x > 0.0, 1.0, maths.exp(x) * a), None, (1.0,),
                    lambda y, a: select(y > 0.0, 1.0, y + a), keeps_sign=True),
    "exp": Function(maths.exp, FOUR_ULP, maths.exp, slope_from_dst=lambda y: y, ufunc="exp"),
    "floor": Function(maths.floor, EXACT, None, _same, ufunc="floor"),
    "gelu_erf": Function(maths.gelu, MIXED, forms.gelu_erf_slope, alias="gelu"),
    "gelu_tanh": Function(forms.gelu_tanh, MIXED, forms.gelu_tanh_slope),
    "hardsigmoid": Function(forms.hardsigmoid, MIXED, forms.hardsigmoid_slope, None, _HARD),
    "hardswish": Function(forms.hardswish, MIXED, forms.hardswish_slope, None, _HARD),
    "linear": Function(forms.linear, MIXED, lambda x, a, b: x.like(a), None, (1.0, 0.0)),
    "log": Function(maths.log, FOUR_ULP, lambda x: 1.0 / x, ufunc="log"),
    "log10": Function(lambda x: maths.logarithm(x, 10), FOUR_ULP, lambda x: 1 / math.log(10) / x,
                      ufunc="log10"),
    "log2": Function(lambda x: maths.logarithm(x, 2), FOUR_ULP, lambda x: 1 / math.log(2) / x, ufunc="log2"),
    "logistic": Function(maths.logistic, FOUR_ULP, maths.logistic_slope,
                         slope_from_dst=lambda y: y * (1.0 - y), alias="sigmoid"),
    "mish": Function(forms.mish, MIXED, forms.mish_slope),
    "pow": Function(lambda x, a, b: times(a, maths.power(x, x.like(b))), MIXED, forms.pow_slope, None,
                    (1.0, 1.0)),
    "relu": Function(forms.relu, ROUNDED, forms.relu_slope, forms.whole_relu, (0.0,), forms.relu_slope,
                     keeps_sign=True),
    "round": Function(lambda x: x.op("rint"), EXACT, None, _same, ufunc="rint"),
    "soft_relu": Function(forms.soft_relu, MIXED, lambda x, a: maths.logistic(times(a, x)), None, (1.0,),
                          alias="softplus"),
    "sqrt": Function(lambda x: x.op("sqrt"), ROUNDED, lambda x: 0.5 / x.op("sqrt"),
                     slope_from_dst=lambda y: 0.5 / y, ufunc="sqrt"),
    "square": Function(lambda x: x * x, ROUNDED, lambda x: x + x,
                       lambda n, dtype, _: arithmetic.multiply(n, n, dtype), ufunc="square"),
    "swish": Function(forms.swish, MIXED, forms.swish_slope, None, (1.0,), alias="silu"),
    "tanh": Function(maths.tanh, FOUR_ULP, lambda x: 4.0 * maths.logistic_slope(x + x),
                     slope_from_dst=lambda y: fma(-y, y, 1.0), ufunc="tanh"),

    "sin": Function(trig.sin, FOUR_ULP, trig.cos, ufunc="sin"),
    "cos": Function(trig.cos, FOUR_ULP, lambda x: -trig.sin(x), ufunc="cos"),
    "tan": Function(trig.tan, FOUR_ULP, lambda x: fma(trig.tan(x), trig.tan(x), 1.0), ufunc="tan"),
    "asin": _inverse(trig.asin, trig.asin_slope, "arcsin"),
    "acos": _inverse(trig.acos, lambda x: -trig.asin_slope(x), "arccos"),
    "atan": _inverse(trig.atan, lambda x: 1.0 / fma(x, x, 1.0), "arctan"),
    "deg2rad": _multiple(math.pi / 180, "radians", "deg2rad"),
    "rad2deg": _multiple(180 / math.pi, "degrees", "rad2deg"),
    "sinh": Function(exps.sinh, FOUR_ULP, exps.cosh, ufunc="sinh"),
    "cosh": Function(exps.cosh, FOUR_ULP, exps.sinh, ufunc="cosh"),
    "asinh": _inverse(exps.asinh, lambda x: 1.0 / roots.hypot(x, x.like(1.0)), "arcsinh"),
    "acosh": _inverse(exps.acosh, lambda x: 1.0 / ((x - 1.0).op("sqrt") * (x + 1.0).op("sqrt")), "arccosh"),
    "atanh": _inverse(exps.atanh, lambda x: 1.0 / fma(-x, x, 1.0), "arctanh"),
    "exp2": Function(exps.exp2, FOUR_ULP, lambda x: exps.exp2(x) * math.log(2), ufunc="exp2"),
    "expm1": Function(exps.expm1, FOUR_ULP, maths.exp, ufunc="expm1"),
    "log1p": Function(exps.log1p, FOUR_ULP, lambda x: 1.0 / (x + 1.0), ufunc="log1p"),
    "cbrt": Function(roots.cbrt, FOUR_ULP, lambda x: 1 / 3 / (roots.cbrt(x) * roots.cbrt(x)), ufunc="cbrt"),
    "erf": Function(gauss.erf, FOUR_ULP, gauss.erf_slope),
    "erfc": Function(gauss.erfc, FOUR_ULP, lambda x: -gauss.erf_slope(x)),
    "reciprocal": Function(lambda x: 1.0 / x, ROUNDED, lambda x: -(1.0 / x) * (1.0 / x), ufunc="reciprocal"),

    "neg": Function(representation.negative, EXACT, lambda x: x.like(-1.0), forms.whole_neg, alias="negative",
                    ufunc="negative"),
    "sign": Function(representation.sign, EXACT, None, forms.whole_sign, ufunc="sign"),
    "trunc": Function(representation.trunc, EXACT, None, _same, ufunc="trunc"),
    "mantissa": Function(lambda x: representation.frexp(x)[0], EXACT),
    "exponent": Function(lambda x: representation.frexp(x)[1], EXACT, gives=S32),
    "spacing": Function(None, EXACT, typed=representation.spacing, own_type=True, ufunc="spacing"),
    "isnan": Function(Value.is_nan, EXACT, gives=BOOL, ufunc="isnan"),
    "isinf": Function(lambda x: abs(x).eq(math.inf), EXACT, gives=BOOL, ufunc="isinf"),
    "isfinite": Function(lambda x: abs(x) < math.inf, EXACT, gives=BOOL, ufunc="isfinite"),
    "signbit": Function(lambda x: x.recast() < 0, EXACT, gives=BOOL, ufunc="signbit"),
    "invert": Function(None, EXACT, None, bitwise.invert, own_type=True, ufunc="invert"),
    "bitwise_count": Function(None, EXACT, None, bitwise.count, gives=U8, ufunc="bitwise_count"),
}
BINARY = {
    "add": Function(operator.add, ROUNDED, None, arithmetic.add, ufunc="add"),
    "sub": Function(operator.sub, ROUNDED, None, arithmetic.subtract, ufunc="subtract"),
    "mul": Function(operator.mul, ROUNDED, None, arithmetic.multiply, ufunc="multiply"),
    "div": Function(operator.truediv, ROUNDED, None, arithmetic.divide),
    "min": Function(lambda a, b: select(b.is_nan(), b, at_most(a, b)), EXACT, None, arithmetic.minimum,
                    ufunc="minimum"),
    "max": Function(lambda a, b: select(b.is_nan(), b, at_least(a, b)), EXACT, None, arithmetic.maximum,
                    ufunc="maximum"),
    "pow": Function(maths.power, MIXED, None, arithmetic.power),
    "squared_diff": Function(lambda a, b: (a - b) * (a - b), FOUR_ULP, None, arithmetic.squared_difference),
    "prelu": Function(lambda a, b: select((a > 0.0) & ~b.is_nan(), a, times(b, a)), ROUNDED, None,
                      arithmetic.prelu),
    "eq": _comparison(lambda a, b: a.eq(b), "equal"),
    "ne": _comparison(lambda a, b: ~a.eq(b), "not_equal"),
    "lt": _comparison(operator.lt, "less"),
    "le": _comparison(operator.le, "less_equal"),
    "gt": _comparison(operator.gt, "greater"),
    "ge": _comparison(operator.ge, "greater_equal"),

    "atan2": _inverse(trig.atan2, None, "arctan2"),
    "hypot": Function(roots.hypot, FOUR_ULP, ufunc="hypot"),
    "logaddexp": Function(exps.logaddexp, MIXED, ufunc="logaddexp"),
    "logaddexp2": Function(exps.logaddexp2, MIXED, ufunc="logaddexp2"),
    "copysign": Function(lambda a, b: maths.copy_sign(abs(a), b), EXACT, ufunc="copysign"),
    "heaviside": Function(representation.heaviside, EXACT, ufunc="heaviside"),
    "nextafter": Function(None, EXACT, typed=representation.nextafter, own_type=True, ufunc="nextafter"),
    "ldexp": Function(None, ROUNDED, typed=representation.ldexp, counts=True, ufunc="ldexp"),

    "fmin": Function(lambda a, b: select(a.is_nan(), b, at_most(a, b)), EXACT, None, arithmetic.minimum,
                     ufunc="fmin"),
    "fmax": Function(lambda a, b: select(a.is_nan(), b, at_least(a, b)), EXACT, None, arithmetic.maximum,
                     ufunc="fmax"),
    "fmod": Function(division.fmod, EXACT, None, division.whole_fmod, ufunc="fmod"),
    "remainder": Function(division.remainder, ROUNDED, None, division.whole_remainder, alias="mod",
                          ufunc="remainder"),
    "floor_divide": Function(division.floor_divide, FOUR_ULP, None, division.whole_floor_divide,
                             ufunc="floor_divide"),

    "bitwise_and": _logic(operator.and_, "bitwise_and"),
    "bitwise_or": _logic(operator.or_, "bitwise_or"),
    "bitwise_xor": _logic(operator.xor, "bitwise_xor"),
    "left_shift": Function(None, EXACT, None, bitwise.left_shift, own_type=True, counts=True,
                           ufunc="left_shift"),
    "right_shift": Function(None, EXACT, None, bitwise.right_shift, counts=True, ufunc="right_shift"),
    "gcd": Function(None, EXACT, None, division.gcd, ufunc="gcd"),
    "lcm": Function(None, EXACT, None, division.lcm, ufunc="lcm"),
}
# fmt: on


def spellings(table: Mapping[str, Function]) -> dict[str, str]:
    """The function's own name, by each name that it goes by."""
    return {spelling: name for name, row in table.items() for spelling in (name, row.alias) if spelling}


def unary_name(name: Any) -> str:
    if isinstance(name, str) and (name in UNARY or name in spellings(UNARY)):
        return name if name in UNARY else spellings(UNARY)[name]
    raise InvalidArguments(
        f"unknown eltwise name {name!r}; the functions are {' '.join(sorted(spellings(UNARY)))}"
    )


def binary_name(name: Any) -> str:
    if isinstance(name, str) and (name in BINARY or name in spellings(BINARY)):
        return name if name in BINARY else spellings(BINARY)[name]
    raise InvalidArguments(f"unknown binary name {name!r}; the operations are {' '.join(spellings(BINARY))}")


def parameters(name: str, alpha: Any, beta: Any) -> tuple[Any, Any]:
    """alpha and beta, or None for each that the function does not take. As in oneDNN, those may be 0."""
    count = len(UNARY[unary_name(name)].defaults)
    for label, value in (("alpha", alpha), ("beta", beta))[count:]:
        if value is not None and not (isinstance(value, int | float) and value == 0):
            raise InvalidArguments(f"{name} takes no {label}")
    return alpha if count > 0 else None, beta if count > 1 else None


def check_backward(name: str, from_dst: bool, alpha: Any) -> Any:
    """`alpha`, if the gradient can be known with it."""
    row = UNARY[unary_name(name)]
    if row.slope is None:
        raise InvalidArguments(f"{name} has no gradient")
    if from_dst and row.slope_from_dst is None:
        able = " ".join(known for known, other in UNARY.items() if other.slope_from_dst)
        raise InvalidArguments(f"the gradient of {name} needs src; dst is enough only for {able}")
    if from_dst and row.keeps_sign and isinstance(alpha, int | float) and alpha < 0:
        raise InvalidArguments(f"with a negative alpha, the gradient of {name} needs src, not dst")
    return alpha

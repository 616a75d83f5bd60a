"""The catalogue of the elementwise functions of one and of two operands.

To add a function, add an entry to `UNARY` or `BINARY`. Every engine then has it, as a primitive, as a post-op
and in graphs. An entry needs only the function, written on `Value`s, and the error bound that the tests hold
it to. `Function` describes the other fields, and "cbrt" is a short entry with a gradient. The function must
give NaN for NaN, and its limit at each infinity. `docs/architecture.md` lists the steps, tests included.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from ....memory.dtypes import BOOL, S32, U8, DataType
from ....memory.errors import InvalidArguments
from .. import arithmetic
from ..elements import Element
from ..expression import Value, at_least, at_most, fma, select
from . import (
    activations,
    bitwise,
    division,
    error_function,
    exponentials,
    hyperbolic,
    logarithms,
    maths,
    powers,
    representation,
    trigonometry,
)

_T = TypeVar("_T")


class Bound(NamedTuple):
    """An error bound allows `ulps` units in the last place, plus `relative * |exact| + absolute`."""

    ulps: float = 0
    relative: float = 0
    absolute: float = 0


# Each of these is the bound in f32, and then the bound in f64.
EXACT = Bound(ulps=0), Bound(ulps=0)
ROUNDED = Bound(ulps=0.5), Bound(ulps=0.5)
FOUR_ULP = Bound(ulps=4), Bound(ulps=4)
MIXED = Bound(relative=1e-6, absolute=5e-7), Bound(relative=2e-15, absolute=1e-15)


class Function(NamedTuple):
    """An entry of the catalogue: how to compute a function, how accurate that is, and what it is called."""

    # The float form, on f32 or f64 values: f(x, *parameters) or f(a, b). It returns a float, or the i1 or i32
    # of a fixed result type. A function that has neither this nor an element form takes only integers.
    float_form: Callable[..., Value] | None
    # The largest error that the float form may have, in f32 and in f64.
    bound: tuple[Bound, Bound]
    # The derivative of a unary function, f(x, *parameters). Without one, the function has no gradient.
    slope: Callable[..., Value] | None = None
    # The integer form, which is exact, on elements. Without one, integers are converted, and give floats.
    # A binary one is f(a, b, dtype, wrap), as in `arithmetic`. A unary one is f(n, dtype, float_result,
    # *parameters): `dtype` is the result's compute type, `float_result` is what the float form gives, if
    # there is one, and each parameter is a `Source`, or None if it was left out.
    integer_form: Callable[..., Element] | None = None
    # The default of each parameter that a unary function takes: alpha, and then beta.
    defaults: tuple[float, ...] = ()
    # The derivative in terms of the function's result, f(y, *parameters), if it can be written so.
    slope_from_dst: Callable[..., Value] | None = None
    # Whether that derivative takes the sign of x from y, so that a negative alpha would mislead it.
    slope_needs_dst_sign: bool = False
    # The result's type, if that is fixed. Otherwise it is the operands' promoted type.
    result_type: DataType | None = None
    # The element form, which takes the place of the float form if a function needs its operands unconverted:
    # f(dtype, float_type, *sources), where `float_type` is the register type of floating arithmetic.
    element_form: Callable[..., Element] | None = None
    # Whether the result depends on the width of its type, so that it cannot have a wider compute type.
    depends_on_width: bool = False
    # Whether the second operand must be an integer, as a shift count or an exponent is.
    second_is_integer: bool = False
    # Another name that users may give the function.
    alias: str = ""
    # The name of NumPy's ufunc, if one means exactly this. `fuse` and `jit` then translate that ufunc.
    ufunc: str = ""

    @property
    def gives_bool(self) -> bool:
        """Whether the result is a bool, as that of a comparison or of `isnan` is."""
        return self.result_type is BOOL

    @property
    def integers_only(self) -> bool:
        return self.float_form is None and self.element_form is None


def _rounding(float_form: Callable[[Value], Value], ufunc: str) -> Function:
    """Return the entry of a function that rounds to an integer."""
    return Function(float_form, EXACT, integer_form=activations.integer_identity, ufunc=ufunc)


def _arc(float_form: Callable[..., Value], ufunc: str, slope: Callable[..., Value] | None = None) -> Function:
    """Return the entry of an inverse circular or hyperbolic function. NumPy's name for it is an alias."""
    return Function(float_form, FOUR_ULP, slope=slope, alias=ufunc, ufunc=ufunc)


def _multiple(factor: float, alias: str, ufunc: str) -> Function:
    """Return the entry of a multiplication by a constant."""
    return Function(lambda x: x * factor, FOUR_ULP, slope=lambda x: x.like(factor), alias=alias, ufunc=ufunc)


def _comparison(test: arithmetic.Comparison, ufunc: str) -> Function:
    return Function(
        test, EXACT, integer_form=functools.partial(arithmetic.compare, test), result_type=BOOL, ufunc=ufunc
    )


def _logic(op: bitwise.LogicOperator, ufunc: str) -> Function:
    return Function(None, EXACT, integer_form=functools.partial(bitwise.logic, op), ufunc=ufunc)


UNARY = {
    # The functions that oneDNN has, and a few of their relatives.
    "abs": Function(
        abs, EXACT, slope=activations.abs_slope, integer_form=activations.integer_abs, ufunc="absolute"
    ),
    "ceil": _rounding(lambda x: -maths.floor(-x), ufunc="ceil"),
    "clip": Function(
        activations.clip,
        EXACT,
        slope=activations.clip_slope,
        integer_form=activations.integer_clip,
        defaults=(-math.inf, math.inf),
    ),
    "clip_v2": Function(
        activations.clip,
        EXACT,
        slope=activations.clip_v2_slope,
        slope_from_dst=activations.clip_v2_slope,
        integer_form=activations.integer_clip,
        defaults=(-math.inf, math.inf),
    ),
    "elu": Function(
        activations.elu,
        MIXED,
        slope=activations.elu_slope,
        slope_from_dst=activations.elu_slope_from_dst,
        slope_needs_dst_sign=True,
        defaults=(1.0,),
    ),
    "exp": Function(
        exponentials.exp, FOUR_ULP, slope=exponentials.exp, slope_from_dst=lambda y: y, ufunc="exp"
    ),
    "floor": _rounding(maths.floor, ufunc="floor"),
    "gelu_erf": Function(error_function.gelu, MIXED, slope=error_function.gelu_slope, alias="gelu"),
    "gelu_tanh": Function(activations.gelu_tanh, MIXED, slope=activations.gelu_tanh_slope),
    "hardsigmoid": Function(
        activations.hardsigmoid, MIXED, slope=activations.hardsigmoid_slope, defaults=(1 / 6, 0.5)
    ),
    "hardswish": Function(
        activations.hardswish, MIXED, slope=activations.hardswish_slope, defaults=(1 / 6, 0.5)
    ),
    "linear": Function(
        activations.linear, MIXED, slope=lambda x, alpha, beta: x.like(alpha), defaults=(1.0, 0.0)
    ),
    "log": Function(logarithms.log, FOUR_ULP, slope=lambda x: 1.0 / x, ufunc="log"),
    "log10": Function(logarithms.log10, FOUR_ULP, slope=lambda x: 1 / math.log(10) / x, ufunc="log10"),
    "log2": Function(logarithms.log2, FOUR_ULP, slope=lambda x: 1 / math.log(2) / x, ufunc="log2"),
    "logistic": Function(
        exponentials.logistic,
        FOUR_ULP,
        slope=exponentials.logistic_slope,
        slope_from_dst=lambda y: y * (1.0 - y),
        alias="sigmoid",
    ),
    "mish": Function(activations.mish, MIXED, slope=activations.mish_slope),
    "pow": Function(
        activations.scaled_power, MIXED, slope=activations.scaled_power_slope, defaults=(1.0, 1.0)
    ),
    "relu": Function(
        activations.relu,
        ROUNDED,
        slope=activations.relu_slope,
        slope_from_dst=activations.relu_slope,
        slope_needs_dst_sign=True,
        integer_form=activations.integer_relu,
        defaults=(0.0,),
    ),
    "round": _rounding(lambda x: x.op("rint"), ufunc="rint"),
    "soft_relu": Function(
        activations.soft_relu, MIXED, slope=activations.soft_relu_slope, defaults=(1.0,), alias="softplus"
    ),
    "sqrt": Function(
        lambda x: x.op("sqrt"),
        ROUNDED,
        slope=lambda x: 0.5 / x.op("sqrt"),
        slope_from_dst=lambda y: 0.5 / y,
        ufunc="sqrt",
    ),
    "square": Function(
        lambda x: x * x,
        ROUNDED,
        slope=lambda x: x + x,
        integer_form=activations.integer_square,
        ufunc="square",
    ),
    "swish": Function(activations.swish, MIXED, slope=activations.swish_slope, defaults=(1.0,), alias="silu"),
    "tanh": Function(
        hyperbolic.tanh,
        FOUR_ULP,
        slope=hyperbolic.tanh_slope,
        slope_from_dst=lambda y: fma(-y, y, 1.0),
        ufunc="tanh",
    ),
    # The other elementary functions.
    "sin": Function(trigonometry.sin, FOUR_ULP, slope=trigonometry.cos, ufunc="sin"),
    "cos": Function(trigonometry.cos, FOUR_ULP, slope=lambda x: -trigonometry.sin(x), ufunc="cos"),
    "tan": Function(trigonometry.tan, FOUR_ULP, slope=trigonometry.tan_slope, ufunc="tan"),
    "asin": _arc(trigonometry.asin, slope=trigonometry.asin_slope, ufunc="arcsin"),
    "acos": _arc(trigonometry.acos, slope=lambda x: -trigonometry.asin_slope(x), ufunc="arccos"),
    "atan": _arc(trigonometry.atan, slope=trigonometry.atan_slope, ufunc="arctan"),
    "deg2rad": _multiple(math.pi / 180, alias="radians", ufunc="deg2rad"),
    "rad2deg": _multiple(180 / math.pi, alias="degrees", ufunc="rad2deg"),
    "sinh": Function(hyperbolic.sinh, FOUR_ULP, slope=hyperbolic.cosh, ufunc="sinh"),
    "cosh": Function(hyperbolic.cosh, FOUR_ULP, slope=hyperbolic.sinh, ufunc="cosh"),
    "asinh": _arc(hyperbolic.asinh, slope=hyperbolic.asinh_slope, ufunc="arcsinh"),
    "acosh": _arc(hyperbolic.acosh, slope=hyperbolic.acosh_slope, ufunc="arccosh"),
    "atanh": _arc(hyperbolic.atanh, slope=hyperbolic.atanh_slope, ufunc="arctanh"),
    "exp2": Function(
        exponentials.exp2, FOUR_ULP, slope=lambda x: exponentials.exp2(x) * math.log(2), ufunc="exp2"
    ),
    "expm1": Function(exponentials.expm1, FOUR_ULP, slope=exponentials.exp, ufunc="expm1"),
    "log1p": Function(logarithms.log1p, FOUR_ULP, slope=lambda x: 1.0 / (x + 1.0), ufunc="log1p"),
    "cbrt": Function(powers.cbrt, FOUR_ULP, slope=powers.cbrt_slope, ufunc="cbrt"),
    "erf": Function(error_function.erf, FOUR_ULP, slope=error_function.erf_slope),
    "erfc": Function(error_function.erfc, FOUR_ULP, slope=lambda x: -error_function.erf_slope(x)),
    "reciprocal": Function(
        lambda x: 1.0 / x, ROUNDED, slope=lambda x: -(1.0 / x) * (1.0 / x), ufunc="reciprocal"
    ),
    # Signs, exponents and bits.
    "neg": Function(
        representation.negative,
        EXACT,
        slope=lambda x: x.like(-1.0),
        integer_form=activations.integer_neg,
        alias="negative",
        ufunc="negative",
    ),
    "sign": Function(representation.sign, EXACT, integer_form=activations.integer_sign, ufunc="sign"),
    "trunc": _rounding(representation.trunc, ufunc="trunc"),
    "mantissa": Function(lambda x: representation.frexp(x)[0], EXACT),
    "exponent": Function(lambda x: representation.frexp(x)[1], EXACT, result_type=S32),
    "spacing": Function(
        None, EXACT, element_form=representation.spacing, depends_on_width=True, ufunc="spacing"
    ),
    "isnan": Function(Value.is_nan, EXACT, result_type=BOOL, ufunc="isnan"),
    "isinf": Function(lambda x: abs(x).eq(math.inf), EXACT, result_type=BOOL, ufunc="isinf"),
    "isfinite": Function(lambda x: abs(x) < math.inf, EXACT, result_type=BOOL, ufunc="isfinite"),
    "signbit": Function(lambda x: x.bitcast() < 0, EXACT, result_type=BOOL, ufunc="signbit"),
    "invert": Function(None, EXACT, integer_form=bitwise.invert, depends_on_width=True, ufunc="invert"),
    "bitwise_count": Function(
        None, EXACT, integer_form=bitwise.population_count, result_type=U8, ufunc="bitwise_count"
    ),
}
BINARY = {
    # Arithmetic and comparisons. `min` and `max` give NaN if either operand is NaN.
    "add": Function(operator.add, ROUNDED, integer_form=arithmetic.add, ufunc="add"),
    "sub": Function(operator.sub, ROUNDED, integer_form=arithmetic.subtract, ufunc="subtract"),
    "mul": Function(operator.mul, ROUNDED, integer_form=arithmetic.multiply, ufunc="multiply"),
    "div": Function(operator.truediv, ROUNDED, integer_form=arithmetic.divide),
    "min": Function(
        lambda a, b: select(b.is_nan(), b, at_most(a, b)),
        EXACT,
        integer_form=arithmetic.minimum,
        ufunc="minimum",
    ),
    "max": Function(
        lambda a, b: select(b.is_nan(), b, at_least(a, b)),
        EXACT,
        integer_form=arithmetic.maximum,
        ufunc="maximum",
    ),
    "pow": Function(powers.power, MIXED, integer_form=arithmetic.power),
    "squared_diff": Function(
        lambda a, b: (a - b) * (a - b), FOUR_ULP, integer_form=arithmetic.squared_difference
    ),
    "prelu": Function(activations.prelu, ROUNDED, integer_form=arithmetic.prelu),
    "eq": _comparison(lambda a, b: a.eq(b), ufunc="equal"),
    "ne": _comparison(lambda a, b: ~a.eq(b), ufunc="not_equal"),
    "lt": _comparison(operator.lt, ufunc="less"),
    "le": _comparison(operator.le, ufunc="less_equal"),
    "gt": _comparison(operator.gt, ufunc="greater"),
    "ge": _comparison(operator.ge, ufunc="greater_equal"),
    # The functions that have no integer form.
    "atan2": _arc(trigonometry.atan2, ufunc="arctan2"),
    "hypot": Function(powers.hypot, FOUR_ULP, ufunc="hypot"),
    "logaddexp": Function(logarithms.logaddexp, MIXED, ufunc="logaddexp"),
    "logaddexp2": Function(logarithms.logaddexp2, MIXED, ufunc="logaddexp2"),
    "copysign": Function(lambda a, b: maths.copy_sign(abs(a), b), EXACT, ufunc="copysign"),
    "heaviside": Function(representation.heaviside, EXACT, ufunc="heaviside"),
    "nextafter": Function(
        None, EXACT, element_form=representation.nextafter, depends_on_width=True, ufunc="nextafter"
    ),
    "ldexp": Function(
        None, ROUNDED, element_form=representation.ldexp, second_is_integer=True, ufunc="ldexp"
    ),
    # The extremes that pass over a NaN, and division with a remainder.
    "fmin": Function(
        lambda a, b: select(a.is_nan(), b, at_most(a, b)),
        EXACT,
        integer_form=arithmetic.minimum,
        ufunc="fmin",
    ),
    "fmax": Function(
        lambda a, b: select(a.is_nan(), b, at_least(a, b)),
        EXACT,
        integer_form=arithmetic.maximum,
        ufunc="fmax",
    ),
    "fmod": Function(division.fmod, EXACT, integer_form=division.integer_fmod, ufunc="fmod"),
    "remainder": Function(
        division.remainder, ROUNDED, integer_form=division.integer_remainder, alias="mod", ufunc="remainder"
    ),
    "floor_divide": Function(
        division.floor_divide, FOUR_ULP, integer_form=division.integer_floor_divide, ufunc="floor_divide"
    ),
    # The functions that take only integers.
    "bitwise_and": _logic(operator.and_, ufunc="bitwise_and"),
    "bitwise_or": _logic(operator.or_, ufunc="bitwise_or"),
    "bitwise_xor": _logic(operator.xor, ufunc="bitwise_xor"),
    "left_shift": Function(
        None,
        EXACT,
        integer_form=bitwise.left_shift,
        depends_on_width=True,
        second_is_integer=True,
        ufunc="left_shift",
    ),
    "right_shift": Function(
        None, EXACT, integer_form=bitwise.right_shift, second_is_integer=True, ufunc="right_shift"
    ),
    "gcd": Function(None, EXACT, integer_form=division.gcd, ufunc="gcd"),
    "lcm": Function(None, EXACT, integer_form=division.lcm, ufunc="lcm"),
}


def _spellings(table: Mapping[str, Function]) -> dict[str, str]:
    """Return a map from each name and alias in a table to the function's name."""
    return {spelling: name for name, entry in table.items() for spelling in (name, entry.alias) if spelling}


def unary_name(name: object) -> str:
    """Return the key in `UNARY` for a user's name or alias, or raise if there is no such function."""
    if isinstance(name, str) and name in UNARY:
        return name
    spellings = _spellings(UNARY)
    if isinstance(name, str) and name in spellings:
        return spellings[name]
    raise InvalidArguments(f"unknown eltwise name {name!r}; the functions are {' '.join(sorted(spellings))}")


def binary_name(name: object) -> str:
    """Return the key in `BINARY` for a user's name or alias, or raise if there is no such function."""
    if isinstance(name, str) and name in BINARY:
        return name
    spellings = _spellings(BINARY)
    if isinstance(name, str) and name in spellings:
        return spellings[name]
    raise InvalidArguments(f"unknown binary name {name!r}; the operations are {' '.join(spellings)}")


def checked_parameters(name: str, alpha: _T, beta: _T) -> tuple[_T | None, _T | None]:
    """Return alpha and beta, with None for each that a unary function does not take.

    It is an error to give such a parameter, unless it is 0, which oneDNN allows too.
    """
    count = len(UNARY[unary_name(name)].defaults)
    for label, value in (("alpha", alpha), ("beta", beta))[count:]:
        if value is not None and not (isinstance(value, int | float) and value == 0):
            raise InvalidArguments(f"{name} takes no {label}")
    return (alpha if count > 0 else None), (beta if count > 1 else None)


def check_backward(name: str, from_dst: bool, alpha: _T) -> _T:
    """Return `alpha`, or raise if the gradient cannot be found from the source, or `from_dst` the result."""
    entry = UNARY[unary_name(name)]
    if entry.slope is None:
        raise InvalidArguments(f"{name} has no gradient")
    if from_dst and entry.slope_from_dst is None:
        names = " ".join(other for other in UNARY if UNARY[other].slope_from_dst)
        raise InvalidArguments(f"the gradient of {name} needs src; dst is enough only for {names}")
    if from_dst and entry.slope_needs_dst_sign and isinstance(alpha, int | float) and alpha < 0:
        raise InvalidArguments(f"with a negative alpha, the gradient of {name} needs src, not dst")
    return alpha

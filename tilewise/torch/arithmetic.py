"""ATen's pointwise operations and reductions. A rule takes a builder and the operation's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..memory.dtypes import BOOL
from ..memory.errors import Unimplemented
from ..primitives import ops
from .terms import AtenBuilder, AtenOperand, AtenValue, overflow_of, widened

AtenRule = Callable[..., Any]
_SAME_NAMES = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_or bitwise_xor ceil copysign cos cosh deg2rad
    eq erf erfc exp exp2 expm1 floor fmax fmin ge gt hypot isinf isnan le log log10 log1p log2 logaddexp
    logaddexp2 lt mul ne nextafter rad2deg reciprocal signbit sin sinh sqrt tan tanh trunc
""".split()
_OTHER_NAMES = {
    "round.default": "round",
    "sigmoid": "logistic",
    "maximum": "max",
    "minimum": "min",
    "clamp_min": "max",
    "clamp_max": "min",
    "bitwise_left_shift": "left_shift",
    "bitwise_right_shift": "right_shift",
    "__lshift__": "left_shift",
    "__rshift__": "right_shift",
}
_GELU = {"none": "gelu_erf", "tanh": "gelu_tanh"}


def _listed(name: str, b: AtenBuilder, *operands: AtenOperand) -> AtenValue:
    return b.apply(name, *operands)


def _scaled(name: str, b: AtenBuilder, x: AtenOperand, y: AtenOperand, alpha: AtenOperand = 1) -> AtenValue:
    if type(alpha) is not int or alpha != 1:
        y = b.wide("mul", y, alpha)
    return b.apply(name, x, y)


def _dividing(name: str, b: AtenBuilder, x: AtenOperand, y: AtenOperand) -> AtenValue:
    if not b.types.common.is_float and (isinstance(y, AtenValue) or not y):
        ops.require(b.apply("ne", y, 0), "ZeroDivisionError", on_gpus=False)  # There, eager PyTorch goes on.
    return b.apply(name, x, y)


def _modulo(name: str, b: AtenBuilder, x: AtenOperand, y: AtenOperand) -> AtenValue:
    """PyTorch rounds a number to 16 bits here, and the quotient would multiply the difference."""
    if widened(b.types.common) is not b.types.common:
        x, y = (b.cast(each, b.types.common) for each in (x, y))
    return _dividing(name, b, x, y)


def _divide(b: AtenBuilder, x: AtenOperand, y: AtenOperand, rounding_mode: str | None = None) -> AtenValue:
    if rounding_mode and b.types.common.is_float:
        # PyTorch's CPU and CUDA kernels round these quotients differently, and a last bit makes a whole step.
        by_number = not isinstance(y, AtenValue) or not y.ndim
        if widened(b.types.common) is not b.types.common or (by_number and rounding_mode == "trunc"):
            raise Unimplemented("its quotient depends on how the device rounds")
    if b.types.narrow and not isinstance(y, AtenValue) and 1e-30 < abs(y) < 1e30:  # f32 has bits to spare
        return b.apply("mul", x, 1 / y)
    quotient = _dividing("floor_divide" if rounding_mode == "floor" else "div", b, x, y)
    return b.apply("trunc", quotient) if rounding_mode == "trunc" else quotient


def _negative(b: AtenBuilder, x: AtenValue) -> AtenValue:
    return b.apply("neg", x) if x.dtype.is_float else b.apply("sub", 0, x)


def _absolute(b: AtenBuilder, x: AtenValue) -> AtenValue:
    return b.apply("abs", x) if x.dtype.is_float else b.select(b.apply("lt", x, 0), _negative(b, x), x)


def _sign(b: AtenBuilder, x: AtenValue) -> AtenValue:
    """That of NaN is 0."""
    return b.select(b.apply("gt", x, 0), 1, b.select(b.apply("lt", x, 0), -1, 0))


def _power(b: AtenBuilder, x: AtenOperand, y: AtenOperand) -> AtenValue:
    """Return a power. The exponents that PyTorch multiplies out, or takes roots for, are the same here."""
    common = b.types.common
    if not isinstance(y, AtenValue):
        if y < 0 and not common.is_float:
            raise Unimplemented("an integer has no negative power")
        if y == -0.5:
            return _reciprocal_root(b, x)
        if y in (0.5, 1, 2, 3, -1, -2):
            base, wanted = b.cast(b.cast(x, common), widened(common)), ops.ResultOptions(widened(common))
            return ops.constant_power(base, y, overflow=overflow_of(common), wanted=wanted)
    return ops.power(b.promoted(x, common), b.promoted(y, common), common)


def _reciprocal_root(b: AtenBuilder, x: AtenOperand) -> AtenValue:
    return b.wide("reciprocal", b.wide("sqrt", x))


def _lerp(b: AtenBuilder, start: AtenValue, end: AtenValue, weight: AtenOperand) -> AtenValue:
    """From the nearer end, so that both ends are exact."""
    share: AtenOperand
    if isinstance(weight, AtenValue):
        near = b.wide("lt", b.wide("abs", weight), 0.5)
        base = b.select(near, start, end, b.types.common)
        share = b.select(near, weight, b.wide("sub", weight, 1), widened(b.types.common))
    else:
        base, share = (start, weight) if abs(weight) < 0.5 else (end, weight - 1)
    return b.wide("add", base, b.wide("mul", b.wide("sub", end, start), share))


def _clamp(
    b: AtenBuilder, x: AtenValue, min: AtenOperand | None = None, max: AtenOperand | None = None
) -> AtenValue:
    low, high = (None if bound is None else b.promoted(bound, b.types.common) for bound in (min, max))
    return ops.clip(b.promoted(x, b.types.common), low, high, wanted=ops.ResultOptions(b.types.common))


def _logical(name: str, b: AtenBuilder, x: AtenValue, y: AtenOperand = False) -> AtenValue:
    return b.apply(name, x, y, dtype=BOOL)


def _gelu_backward(b: AtenBuilder, gradient: AtenValue, x: AtenValue, approximate: str = "none") -> AtenValue:
    return ops.unary_backward(_GELU[approximate], gradient, x, wanted=ops.ResultOptions(b.types.result))


POINTWISE: dict[str, AtenRule] = {
    **{name: functools.partial(_listed, name) for name in _SAME_NAMES},
    **{name: functools.partial(_listed, ours) for name, ours in _OTHER_NAMES.items()},
    **{name: functools.partial(_scaled, name) for name in ("add", "sub")},
    **{name: functools.partial(_modulo, name) for name in ("fmod", "remainder")},
    **{
        f"logical_{name}": functools.partial(_logical, ours)
        for name, ours in {"and": "min", "or": "max", "xor": "ne", "not": "eq"}.items()
    },
    "abs": _absolute,
    "bitwise_not": lambda b, x: b.apply("eq", x, False) if x.dtype is BOOL else b.apply("invert", x),
    "clamp": _clamp,
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "gelu": lambda b, x, approximate="none": b.apply(_GELU[approximate], x),
    "gelu_backward": _gelu_backward,
    "lerp": _lerp,
    "neg": _negative,
    "pow": _power,
    "prims.fma": lambda b, x, y, z: _scaled("add", b, z, x, y),
    "relu": lambda b, x: b.apply("max", x, 0),
    "rsqrt": _reciprocal_root,
    "sgn": _sign,
    "sign": _sign,
    "where": lambda b, condition, x, y: b.select(condition, x, y),
}

DimArgument = int | Sequence[int] | None


def _reduced(
    name: str, b: AtenBuilder, x: AtenValue, dim: DimArgument = None, keepdim: bool = False, ddof: float = 0
) -> AtenValue:
    """No dimensions mean all of them, and a tensor of rank 0 has a dimension 0."""
    axis = None if not x.ndim or dim is None else dim if isinstance(dim, int) else tuple(dim) or None
    return ops.accumulate(name, x, axis, keepdims=keepdim, ddof=ddof)


def _total(
    name: str, b: AtenBuilder, x: AtenValue, dim: DimArgument = None, keepdim: bool = False, dtype: Any = None
) -> AtenValue:
    if name == "mean" and x.dtype is not b.types.result and widened(b.types.result) is not b.types.result:
        raise Unimplemented("whether its elements are rounded first depends on the device")
    name = name if b.types.result.is_float else f"wrapping_{name}"
    return _reduced(name, b, x if dtype is None else b.cast(x, b.types.result), dim, keepdim)


def _truth(
    name: str, b: AtenBuilder, x: AtenValue, dim: DimArgument = None, keepdim: bool = False
) -> AtenValue:
    """Unlike the others, these reduce nothing along no dimensions."""
    return b.cast(x, BOOL) if dim == [] else _reduced(name, b, x, dim, keepdim)


def _spread(
    name: str,
    b: AtenBuilder,
    x: AtenValue,
    dim: DimArgument = None,
    correction: Any = None,
    keepdim: bool = False,
) -> AtenValue:
    if isinstance(correction, AtenValue):
        raise Unimplemented("the correction is not a constant")
    return _reduced(name, b, x, dim, keepdim, 1 if correction is None else correction)


REDUCTIONS: dict[str, AtenRule] = {
    **{name: functools.partial(_total, name) for name in ("sum", "prod", "mean")},
    **{name: functools.partial(_truth, name) for name in ("any", "all")},
    **{f"{name}.correction": functools.partial(_spread, name) for name in ("var", "std")},
    **{
        spelling: functools.partial(_reduced, name)
        for name in ("min", "max")
        for spelling in (f"a{name}", f"{name}.default")
    },
    **{name: functools.partial(_reduced, name) for name in ("argmin", "argmax")},
}

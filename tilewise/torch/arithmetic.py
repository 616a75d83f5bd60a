"""The rules for ATen's pointwise operations and reductions. `rules.py` says what a rule is."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..memory.dtypes import BOOL
from ..memory.errors import Unimplemented
from ..primitives import ops
from .builder import AtenBuilder, AtenOperand, AtenRule, AtenValue, is_narrow_float, overflow_of, widened

# The operations that are one function of our catalogue, under the same name or under another.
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
_GELU = {"none": "gelu_erf", "tanh": "gelu_tanh"}  # by `approximate`
_LOGICAL = {"logical_and": "min", "logical_or": "max", "logical_xor": "ne", "logical_not": "eq"}  # on bools
# Between these magnitudes, the reciprocal of a divisor is well within the normal range of f32.
_LEAST_INVERTED, _GREATEST_INVERTED = 1e-30, 1e30
_CONSTANT_EXPONENTS = 0.5, 1, 2, 3, -1, -2  # which PyTorch multiplies out, or takes a root for


def _catalogued(name: str, builder: AtenBuilder, *operands: AtenOperand) -> AtenValue:
    return builder.apply(name, *operands)


def _add_or_sub(
    name: str, builder: AtenBuilder, x: AtenOperand, y: AtenOperand, alpha: AtenOperand = 1
) -> AtenValue:
    """Return `x + alpha * y` or `x - alpha * y`."""
    if type(alpha) is not int or alpha != 1:
        y = builder.apply_wide("mul", y, alpha)
    return builder.apply(name, x, y)


def _checking_divisor(name: str, builder: AtenBuilder, x: AtenOperand, y: AtenOperand) -> AtenValue:
    """Apply a function that divides by `y`. An integer 0 raises on the CPU alone, as in eager PyTorch."""
    if not builder.types.common.is_float and (isinstance(y, AtenValue) or not y):
        ops.require(builder.apply("ne", y, 0), "ZeroDivisionError", on_gpus=False)
    return builder.apply(name, x, y)


def _modulo(name: str, builder: AtenBuilder, x: AtenOperand, y: AtenOperand) -> AtenValue:
    """Return a remainder, of either kind."""
    # PyTorch rounds a number to 16 bits here. We must too, as the quotient would multiply the difference.
    if is_narrow_float(builder.types.common):
        x, y = builder.cast(x, builder.types.common), builder.cast(y, builder.types.common)
    return _checking_divisor(name, builder, x, y)


def _has_f32_reciprocal(divisor: float) -> bool:
    return _LEAST_INVERTED < abs(divisor) < _GREATEST_INVERTED


def _divide(
    builder: AtenBuilder, x: AtenOperand, y: AtenOperand, rounding_mode: str | None = None
) -> AtenValue:
    if rounding_mode and builder.types.common.is_float:
        # PyTorch's CPU and CUDA kernels round these quotients differently, and a last bit makes a whole step.
        by_number = not isinstance(y, AtenValue) or not y.ndim
        if is_narrow_float(builder.types.common) or (by_number and rounding_mode == "trunc"):
            raise Unimplemented("its quotient depends on how the device rounds")
    if builder.types.is_16_bit and not isinstance(y, AtenValue) and _has_f32_reciprocal(y):
        return builder.apply("mul", x, 1 / y)  # f32 has bits to spare for the extra rounding.
    quotient = _checking_divisor("floor_divide" if rounding_mode == "floor" else "div", builder, x, y)
    return builder.apply("trunc", quotient) if rounding_mode == "trunc" else quotient


def _negative(builder: AtenBuilder, x: AtenValue) -> AtenValue:
    return builder.apply("neg", x) if x.dtype.is_float else builder.apply("sub", 0, x)


def _absolute(builder: AtenBuilder, x: AtenValue) -> AtenValue:
    if x.dtype.is_float:
        return builder.apply("abs", x)
    return builder.select(builder.apply("lt", x, 0), _negative(builder, x), x)  # The least integer wraps.


def _sign(builder: AtenBuilder, x: AtenValue) -> AtenValue:
    """Return -1, 0 or 1. The sign of NaN is 0, as in PyTorch."""
    return builder.select(builder.apply("gt", x, 0), 1, builder.select(builder.apply("lt", x, 0), -1, 0))


def _power(builder: AtenBuilder, x: AtenOperand, y: AtenOperand) -> AtenValue:
    """Return a power, with the same special cases for a constant exponent as PyTorch has."""
    common = builder.types.common
    if not isinstance(y, AtenValue):
        if y < 0 and not common.is_float:
            raise Unimplemented("an integer has no negative power")
        if y == -0.5:
            return _rsqrt(builder, x)
        if y in _CONSTANT_EXPONENTS:
            base = builder.cast(builder.cast(x, common), widened(common))
            wanted = ops.ResultOptions(widened(common))
            return ops.constant_power(base, y, overflow=overflow_of(common), wanted=wanted)
    return ops.power(builder.promoted(x, common), builder.promoted(y, common), common)


def _rsqrt(builder: AtenBuilder, x: AtenOperand) -> AtenValue:
    return builder.apply_wide("reciprocal", builder.apply_wide("sqrt", x))


def _lerp(builder: AtenBuilder, start: AtenValue, end: AtenValue, weight: AtenOperand) -> AtenValue:
    """Interpolate from the nearer end, so that the weights 0 and 1 give the ends exactly."""
    step: AtenOperand
    if isinstance(weight, AtenValue):
        is_near_start = builder.apply_wide("lt", builder.apply_wide("abs", weight), 0.5)
        base = builder.select(is_near_start, start, end, builder.types.common)
        from_end = builder.apply_wide("sub", weight, 1)
        step = builder.select(is_near_start, weight, from_end, widened(builder.types.common))
    elif abs(weight) < 0.5:
        base, step = start, weight
    else:
        base, step = end, weight - 1
    distance = builder.apply_wide("sub", end, start)
    return builder.apply_wide("add", base, builder.apply_wide("mul", distance, step))


def _clamp(
    builder: AtenBuilder, x: AtenValue, min: AtenOperand | None = None, max: AtenOperand | None = None
) -> AtenValue:
    common = builder.types.common
    low = None if min is None else builder.promoted(min, common)
    high = None if max is None else builder.promoted(max, common)
    return ops.clip(builder.promoted(x, common), low, high, wanted=ops.ResultOptions(common))


def _logical(name: str, builder: AtenBuilder, x: AtenValue, y: AtenOperand = False) -> AtenValue:
    """Apply a function to bools. The default of `y` serves `logical_not`, which is `x == False`."""
    return builder.apply(name, x, y, dtype=BOOL)


def _bitwise_not(builder: AtenBuilder, x: AtenValue) -> AtenValue:
    return builder.apply("eq", x, False) if x.dtype is BOOL else builder.apply("invert", x)


def _silu(builder: AtenBuilder, x: AtenValue) -> AtenValue:
    """Return `x * sigmoid(x)`, which is NaN for -inf. 16 bits hide the error of the quick `swish`."""
    if not is_narrow_float(x.dtype):
        return builder.apply("mul", x, builder.apply("logistic", x))
    return builder.select(builder.apply("eq", x, -math.inf), math.nan, builder.apply("swish", x))


def _gelu_backward(
    builder: AtenBuilder, gradient: AtenValue, x: AtenValue, approximate: str = "none"
) -> AtenValue:
    return ops.unary_backward(_GELU[approximate], gradient, x, wanted=ops.ResultOptions(builder.types.result))


POINTWISE: dict[str, AtenRule] = {
    **{name: functools.partial(_catalogued, name) for name in _SAME_NAMES},
    **{name: functools.partial(_catalogued, ours) for name, ours in _OTHER_NAMES.items()},
    **{name: functools.partial(_add_or_sub, name) for name in ("add", "sub")},
    **{name: functools.partial(_modulo, name) for name in ("fmod", "remainder")},
    **{name: functools.partial(_logical, ours) for name, ours in _LOGICAL.items()},
    "abs": _absolute,
    "bitwise_not": _bitwise_not,
    "clamp": _clamp,
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "gelu": lambda builder, x, approximate="none": builder.apply(_GELU[approximate], x),
    "gelu_backward": _gelu_backward,
    "lerp": _lerp,
    "neg": _negative,
    "pow": _power,
    "prims.fma": lambda builder, x, y, z: _add_or_sub("add", builder, z, x, y),
    "relu": lambda builder, x: builder.apply("max", x, 0),
    "rsqrt": _rsqrt,
    "sgn": _sign,
    "sign": _sign,
    "silu": _silu,
    "where": lambda builder, condition, x, y: builder.select(condition, x, y),
}

DimArgument = int | Sequence[int] | None


def _reduce(
    name: str,
    builder: AtenBuilder,
    x: AtenValue,
    dim: DimArgument = None,
    keepdim: bool = False,
    ddof: float = 0,
) -> AtenValue:
    """Reduce along `dim`. In ATen an empty list means every dimension, and rank 0 has a dimension 0."""
    axis: int | tuple[int, ...] | None
    if not x.ndim or dim is None:
        axis = None
    elif isinstance(dim, int):
        axis = dim
    else:
        axis = tuple(dim) or None
    return ops.accumulate(name, x, axis, keepdims=keepdim, ddof=ddof)


def _sum_like(
    name: str,
    builder: AtenBuilder,
    x: AtenValue,
    dim: DimArgument = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> AtenValue:
    """Return a sum, a product or a mean. With `dtype`, the elements are cast first. Integers wrap."""
    if name == "mean" and x.dtype is not builder.types.result and is_narrow_float(builder.types.result):
        raise Unimplemented("whether its elements are rounded first depends on the device")
    name = name if builder.types.result.is_float else f"wrapping_{name}"
    return _reduce(name, builder, x if dtype is None else builder.cast(x, builder.types.result), dim, keepdim)


def _any_or_all(
    name: str, builder: AtenBuilder, x: AtenValue, dim: DimArgument = None, keepdim: bool = False
) -> AtenValue:
    """Return `any` or `all`. Unlike the other reductions, these reduce nothing if `dim` is an empty list."""
    return builder.cast(x, BOOL) if dim == [] else _reduce(name, builder, x, dim, keepdim)


def _var_or_std(
    name: str,
    builder: AtenBuilder,
    x: AtenValue,
    dim: DimArgument = None,
    correction: Any = None,
    keepdim: bool = False,
) -> AtenValue:
    if isinstance(correction, AtenValue):
        raise Unimplemented("the correction is not a constant")
    return _reduce(name, builder, x, dim, keepdim, 1 if correction is None else correction)


REDUCTIONS: dict[str, AtenRule] = {
    **{name: functools.partial(_sum_like, name) for name in ("sum", "prod", "mean")},
    **{name: functools.partial(_any_or_all, name) for name in ("any", "all")},
    **{f"{name}.correction": functools.partial(_var_or_std, name) for name in ("var", "std")},
    **dict.fromkeys(("amin", "min.default"), functools.partial(_reduce, "min")),
    **dict.fromkeys(("amax", "max.default"), functools.partial(_reduce, "max")),
    **{name: functools.partial(_reduce, name) for name in ("argmin", "argmax")},
}

"""Powers, with the special values of C's `pow`, which NumPy and PyTorch both have."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...memory.dtypes import BOOL, DataType
from ..scalar.functions import powers
from .conversions import convert
from .elementwise import binary, select, unary, unary_backward
from .gradient_shapes import formula, sum_like
from .gradients import with_gradient
from .results import DEFAULT_RESULT, ResultOptions
from .tensor import T, Tensor


def _equals(operand: T, number: int, dtype: DataType) -> T:
    """Compare with a constant. An operand that is a Python number is first rounded to `dtype`."""
    return binary("eq", convert(operand, dtype) if operand.info.is_scalar else operand, number)


def _power_gradient(diff_dst: T, dst: T, base: T, exponent: T, dtype: DataType) -> dict[str, Any]:
    def through(slope: Any, operand: T) -> T:
        return sum_like(binary("mul", diff_dst, formula("pow_backward", slope, base, exponent)), operand)

    return {
        "base": lambda: through(powers.base_slope, base),
        "exponent": lambda: through(powers.exponent_slope, exponent),
    }


@with_gradient(_power_gradient)
def power(base: T, exponent: T, dtype: DataType) -> T:
    """Raise operands of one type to a power. Integers wrap. `1 ** y` and `x ** 0` are 1, even beside NaN."""
    if not dtype.is_float:
        return binary("pow", base, exponent, overflow="wrap", wanted=ResultOptions(dtype))
    # The maximum of two bools is their logical or.
    is_one = binary("max", _equals(base, 1, dtype), _equals(exponent, 0, dtype), wanted=ResultOptions(BOOL))
    general_case = binary("pow", base, exponent, wanted=ResultOptions(dtype))
    return select(is_one, 1.0, general_case, wanted=ResultOptions(dtype))


def _integer_power(base: T, exponent: int, overflow: str, wanted: ResultOptions) -> T:
    """Return a positive power by repeated squaring. For 5, which is 0b101, that is `(x * x) ** 2 * x`."""
    multiply = functools.partial(binary, "mul", overflow=overflow, wanted=wanted)
    product: Tensor = base
    for bit in f"{exponent:b}"[1:]:
        product = multiply(product, product)
        if bit == "1":
            product = multiply(product, base)
    return product  # type: ignore[return-value]


def _half_integer_power(base: T, exponent: float, wanted: ResultOptions) -> T:
    """Return a power such as 1.5 or 2.5. As with `pow`, and unlike a root, -inf gives inf and -0 gives 0."""
    base = select(binary("eq", base, -math.inf), math.inf, base, wanted=wanted)
    product = unary("sqrt", base, wanted=wanted)
    if exponent > 1:
        product = binary(
            "mul", product, _integer_power(base, int(exponent), "saturate", wanted), wanted=wanted
        )
    return unary("abs", product, wanted=wanted)


def _constant_power_gradient(diff_dst: T, dst: T, base: T, exponent: float, overflow: str) -> dict[str, Any]:
    """A root times an integer power would give 0 times infinity at 0, so the rule is that of the whole."""
    if exponent == 0.5:
        return {"base": unary_backward("sqrt", diff_dst, base)}
    return {
        "base": binary("mul", binary("mul", diff_dst, float(exponent)), constant_power(base, exponent - 1))
    }


@with_gradient(_constant_power_gradient)
def constant_power(
    base: T, exponent: float, *, overflow: str = "saturate", wanted: ResultOptions = DEFAULT_RESULT
) -> T:
    """Compute a power by multiplying. The exponent is a multiple of 0.5 other than 0.

    `wanted` applies to every step. An exponent of 0.5 is just a square root. One that is negative, or is not
    an integer, needs a floating base.
    """
    if exponent == 0.5:
        return unary("sqrt", base, wanted=wanted)
    if exponent % 1:
        product = _half_integer_power(base, abs(exponent), wanted)
    else:
        product = _integer_power(base, int(abs(exponent)), overflow, wanted)
    return product if exponent > 0 else unary("reciprocal", product, wanted=wanted)

"""The operations on dates and durations, each of which is an s64 tensor of *ticks*: counts of some unit.

The least s64 stands for NaT, "not a time", which propagates as NaN does. All else wraps, as it does in NumPy
before 2.5, and the `require_` functions refuse what would. The operands of one operation have one unit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...memory.dtypes import F64, S64
from .checks import require
from .conversions import cast, convert
from .elementwise import binary, select
from .tensor import T

NOT_A_TIME = -(2**63)
MAX_TICKS = 2**63 - 1
MAY_OVERFLOW = "a date or a duration may overflow"


def _wrapping(name: str, a: T | int, b: T | int) -> T:
    return binary(name, a, b, overflow="wrap")


def is_nat(ticks: T) -> T:
    return binary("eq", ticks, NOT_A_TIME)


def is_time(ticks: T) -> T:
    return binary("ne", ticks, NOT_A_TIME)


def _unless_nat(result: T, *operands: T, otherwise: float = NOT_A_TIME) -> T:
    """Return a result, or `otherwise` wherever an operand is NaT."""
    least = operands[0] if len(operands) == 1 else minimum(*operands)
    return select(is_nat(least), otherwise, result)


def rescale(ticks: T, numerator: int, denominator: int) -> T:
    """Convert to a unit of which `numerator` make `denominator` of the present one, rounding down."""
    scaled = ticks if numerator == 1 else _wrapping("mul", ticks, numerator)
    if denominator != 1:
        # These are NumPy's steps, which differ from a floored division only where the product wraps.
        bias = select(binary("lt", ticks, 0), denominator - 1, 0)
        scaled = _wrapping("div", _wrapping("sub", scaled, bias), denominator)
    return ticks if scaled is ticks else _unless_nat(scaled, ticks)


def require_rescale_fits(ticks: T, numerator: int, denominator: int) -> None:
    """Make the graph raise if `rescale` would wrap for some ticks, or for their negatives."""
    limit = (MAX_TICKS - (denominator - 1)) // numerator
    require(binary("le", absolute(ticks), limit), MAY_OVERFLOW)  # The magnitude of NaT is negative.


def require_fits(name: str, a: T, b: T, *, times: Sequence[T]) -> None:
    """Make the graph raise if "add", "sub" or "mul" reaches an end of s64, where none of `times` is NaT."""
    saturated = binary(name, a, b)
    reach = binary("max", saturated, binary("sub", 0, saturated))
    require(binary("lt", _unless_nat(reach, *times), MAX_TICKS), MAY_OVERFLOW)


def add(a: T, b: T) -> T:
    return _unless_nat(_wrapping("add", a, b), a, b)


def subtract(a: T, b: T) -> T:
    return _unless_nat(_wrapping("sub", a, b), a, b)


def negative(ticks: T) -> T:
    return _wrapping("sub", 0, ticks)  # NaT wraps to itself.


def absolute(ticks: T) -> T:
    return select(binary("lt", ticks, 0), negative(ticks), ticks)


def multiply(ticks: T, factor: T) -> T:
    """Multiply by an s64, or by an f64. The latter drops any fraction, and gives NaT unless it is finite."""
    if factor.info.dtype is S64:
        return _unless_nat(_wrapping("mul", ticks, factor), ticks)
    return _unless_nat(cast(binary("mul", convert(ticks, F64), factor), S64), ticks)


def divide(ticks: T, divisor: T) -> T:
    """Divide by an s64 or an f64, and drop any fraction. Division by zero gives NaT."""
    if divisor.info.dtype is S64:
        quotient = select(binary("eq", divisor, 0), NOT_A_TIME, _wrapping("div", ticks, divisor))
        return _unless_nat(quotient, ticks)
    return _unless_nat(cast(binary("div", convert(ticks, F64), divisor), S64), ticks)


def ratio(a: T, b: T) -> T:
    """Return the quotient of two durations in f64, which is NaN for NaT."""
    return _unless_nat(binary("div", convert(a, F64), convert(b, F64)), a, b, otherwise=math.nan)


def floored_ratio(a: T, b: T) -> T:
    """Return the floored quotient of two durations in s64. It is 0 for NaT, and for a zero divisor."""
    return _unless_nat(_wrapping("floor_divide", a, b), a, b, otherwise=0)


def remainder(a: T, b: T) -> T:
    return _unless_nat(select(binary("eq", b, 0), NOT_A_TIME, _wrapping("remainder", a, b)), a, b)


def compare(name: str, a: T, b: T) -> T:
    """Apply a comparison of the catalogue. Beside NaT, only "ne" is true."""
    if name == "ne":
        return binary("max", binary("ne", a, b), is_nat(a))
    # NaT is less than all else, so only the operand that is to be the lesser can wrongly be NaT.
    return binary("min", binary(name, a, b), is_time(b if name in ("gt", "ge") else a))


def with_nat_greatest(ticks: T) -> T:
    """Return integers in the order of the ticks, except that NaT has wrapped to the greatest."""
    return _wrapping("sub", ticks, 1)


def from_nat_greatest(shifted: T) -> T:
    """Undo `with_nat_greatest`."""
    return _wrapping("add", shifted, 1)


def minimum(a: T, b: T) -> T:
    return binary("min", a, b)


def maximum(a: T, b: T) -> T:
    return _unless_nat(binary("max", a, b), a, b)


def minimum_skipping_nat(a: T, b: T) -> T:
    return from_nat_greatest(binary("min", with_nat_greatest(a), with_nat_greatest(b)))


def maximum_skipping_nat(a: T, b: T) -> T:
    return binary("max", a, b)

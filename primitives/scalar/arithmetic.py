"""Exact arithmetic on integer elements.

Each operation is called as `f(a, b, dtype, wrap)`. It finds the true result, whatever the operands' types,
and saturates that to the integer type `dtype`, or with `wrap` keeps its low bits. The operands' ranges decide
how wide a register that takes: the sum of two s8 needs only an i32, and no test for overflow.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...memory.dtypes import S32, S64, U32, U64, DataType
from .elements import S64_MAX, Element, boolean, integer, register_for, stored
from .expression import Value, at_least, at_most, branch, select
from .integers import LOW_32_BITS, SignMagnitude, low_bits, narrowest_register, unsigned_quotient, wrapped

Comparison = Callable[[Value, Value], Value]
ScaledTerm = tuple[Element, Element | None]  # a term of a sum, and its scale if it has one
SHORT_EXPONENT_BITS = 3  # a power has a quicker path for exponents of this many bits


@dataclass(frozen=True)
class ExactOperation:
    """An exact operation on two integers, written for each form that they may be held in."""

    on_sign_magnitude: Callable[[SignMagnitude, SignMagnitude], SignMagnitude]  # serves any operands
    on_registers: Callable[[Value, Value], Value]  # quicker, if operands and result fit a signed register
    on_ints: Callable[[int, int], int]  # gives the result's range, from zero and the ends of the operands'
    modular: bool = False  # the result's low bits depend only on those of the operands

    def __call__(self, a: Element, b: Element, dtype: DataType, wrap: bool = False) -> Element:
        if wrap and self.modular:
            register = narrowest_register(*dtype.bounds)
            return wrapped(self.on_registers(low_bits(a, register), low_bits(b, register)), dtype)
        corners = [self.on_ints(x, y) for x in (a.low, 0, a.high) for y in (b.low, 0, b.high)]
        low, high = min(corners), max(corners)
        least, greatest = min(low, a.low, b.low), max(high, a.high, b.high)
        fits_s64 = least >= -(1 << 63) and greatest <= S64_MAX
        if max(a.high, b.high) > S64_MAX or not (wrap or fits_s64):
            return self.on_sign_magnitude(SignMagnitude.of(a, wrap), SignMagnitude.of(b, wrap)).to(dtype)
        register = register_for(least, greatest)
        result = self.on_registers(*(n.value.resized(register, signed=True) for n in (a, b)))
        return wrapped(result, dtype) if wrap else integer(result, low, high, S64).to(dtype)


add = ExactOperation(SignMagnitude.plus, operator.add, operator.add, modular=True)
subtract = ExactOperation(SignMagnitude.minus, operator.sub, operator.sub, modular=True)
multiply = ExactOperation(SignMagnitude.times, operator.mul, operator.mul, modular=True)
minimum = ExactOperation(lambda a, b: a.choose(a.compare(b) < 0, b), at_most, min)
maximum = ExactOperation(lambda a, b: a.choose(a.compare(b) > 0, b), at_least, max)
squared_difference = ExactOperation(
    on_sign_magnitude=lambda a, b: a.minus(b).times(a.minus(b)),
    on_registers=lambda a, b: (a - b) * (a - b),
    on_ints=lambda a, b: (a - b) ** 2,
    modular=True,
)
prelu = ExactOperation(
    on_sign_magnitude=lambda a, b: a.times(b).choose(a.negative, a),
    on_registers=lambda a, b: select(a > 0, a, a * b),
    on_ints=lambda a, b: a if a > 0 else a * b,
)


def compare(test: Comparison, a: Element, b: Element, dtype: DataType, wrap: bool = False) -> Element:
    """Return 1 where `test`, such as `operator.lt`, holds of the true values, and 0 elsewhere."""
    if max(a.high, b.high) > S64_MAX:
        order = SignMagnitude.of(a).compare(SignMagnitude.of(b))
        return boolean(test(order, order.like(0))).to(dtype)
    register = register_for(min(a.low, b.low), max(a.high, b.high))
    return boolean(test(*(n.value.resized(register, signed=True) for n in (a, b)))).to(dtype)


def divide(a: Element, b: Element, dtype: DataType, wrap: bool = False) -> Element:
    """Return the quotient rounded towards zero, which is 0 for a zero divisor."""
    may_pass_s32 = a.max_magnitude >= 1 << 31  # the least s32 does, when it is divided by -1
    if "i64" in (a.value.type, b.value.type) or (dtype.bits > 32 and may_pass_s32) or dtype is U32:
        register = narrowest_register(0, max(a.max_magnitude, b.max_magnitude))
        return SignMagnitude.of(a, wrap).divide(SignMagnitude.of(b, wrap), register).to(dtype)
    x, y = a.value, b.value
    by_zero = y.eq(0)
    dividend, divisor = abs(x) if a.low < 0 else x, select(by_zero, 1, abs(y))
    size = select(by_zero, 0, unsigned_quotient(dividend, divisor, a.max_magnitude))
    signs_differ, if_negative = (x ^ y) < 0, -size
    # A size of 2**31 becomes 2**31 - 1. None of the types that come this way can tell the two apart.
    if_positive = size - (size >> 31) if may_pass_s32 and not wrap else size
    result = select(signs_differ, if_negative, if_positive)
    if wrap:
        return wrapped(result, dtype)
    return integer(result, -a.max_magnitude, min(a.max_magnitude, S32.bounds[1]), S64).to(dtype)


def power(a: Element, b: Element, dtype: DataType, wrap: bool = False) -> Element:
    """Return a ** b by repeated squaring, which takes a step for each bit that the exponent may have.

    There are quicker paths for an exponent of 2, which takes one product, and for one under 8.
    """
    base, exponent = SignMagnitude.of(a, wrap), SignMagnitude.of(b, wrap)
    exponent_bits = max(b.high, 1).bit_length()
    if_short = base.power(exponent, min(SHORT_EXPONENT_BITS, exponent_bits)).to(dtype).bits
    if_long = base.power(exponent, exponent_bits).to(dtype).bits
    general = branch(~exponent.magnitude.ult(1 << SHORT_EXPONENT_BITS), if_long, if_short)
    return stored(branch(~b.value.eq(2), general, multiply(a, a, dtype, wrap).bits), dtype)


def literal(like: Element, number: int) -> Element:
    """Return a constant as an element, with the builder of the integer `like`."""
    return integer(like.value.like(number), number, number, S64)


def exact_sum(terms: Sequence[ScaledTerm], dtype: DataType) -> Element:
    """Return the sum of integers, each times its scale if it has one. Only the total saturates."""
    largest = sum(x.max_magnitude * (1 if scale is None else scale.max_magnitude) for x, scale in terms)
    if largest <= S64_MAX:
        products = (x if scale is None else multiply(x, scale, S64) for x, scale in terms)
        return functools.reduce(lambda a, b: add(a, b, S64), products).to(dtype)
    total, _ = long_sum(terms)
    return total.to(dtype)


def long_sum(terms: Sequence[ScaledTerm]) -> tuple[SignMagnitude, Value]:
    """Return the total of `exact_sum` for terms of any size, and whether its magnitude fits 64 bits.

    This is long arithmetic on limbs of 32 bits. Column k adds up the limbs that are worth 2**(32 * k). Each
    column is a signed i64, so carries can wait until the end.
    """
    first, _ = terms[0]
    columns = [first.value.resized("i64").like(0)] * 4
    for x, scale in terms:
        negative, limbs = _sign_and_limbs(x)
        if scale is not None:
            scale_negative, scale_limbs = _sign_and_limbs(scale)
            limbs = _multiply_limbs(limbs, scale_limbs)
            negative = negative ^ scale_negative
        for k, limb in limbs:
            columns[k] = columns[k] + select(negative, -limb, limb)
    for k in range(3):
        column = columns[k]
        columns[k] = column & LOW_32_BITS
        columns[k + 1] = columns[k + 1] + column.ashr(32)
    low_64_bits = columns[0] | (columns[1] << 32)
    negative = columns[3] < 0
    fits_positive = columns[3].eq(0) & columns[2].eq(0)
    fits_negative = columns[3].eq(-1) & columns[2].eq(LOW_32_BITS) & ~low_64_bits.eq(0)
    magnitude = select(fits_positive, low_64_bits, select(fits_negative, -low_64_bits, -1))
    return SignMagnitude(negative, magnitude), fits_positive | fits_negative


_Limbs = list[tuple[int, Value]]  # the sum of limb * 2**(32 * k) over its (k, limb) pairs


def _sign_and_limbs(element: Element) -> tuple[Value, _Limbs]:
    """Return whether an integer is negative, and the limbs of its magnitude."""
    negative, magnitude, _ = SignMagnitude.of(element)
    if element.max_magnitude <= LOW_32_BITS:
        return negative, [(0, magnitude)]
    return negative, [(0, magnitude & LOW_32_BITS), (1, magnitude >> 32)]


def _multiply_limbs(a: _Limbs, b: _Limbs) -> _Limbs:
    products = [(i + j, x * y) for i, x in a for j, y in b]
    limbs: _Limbs = []
    for k, product in products:
        limbs += [(k, product & LOW_32_BITS), (k + 1, product >> 32)]
    return limbs


def accumulator(dtype: DataType) -> DataType:
    """Return the compute type of an exact intermediate result on its way to `dtype`."""
    return U64 if dtype is U64 else S64

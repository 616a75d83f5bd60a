"""The cube root, and the root of a sum of two squares."""

from __future__ import annotations

import math

from ..expression import Value, at_least, bits_of, fma, select
from .maths import PRECISIONS, copy_sign, polynomial


def cbrt(x: Value) -> Value:
    """By way of y = a ** (-1/3), which takes no division."""
    precision, spare = PRECISIONS[x.type], bits_of(x.type) - 32
    small = abs(x) < 1.0
    a = select(small, abs(x) * 2.0**96, abs(x))  # clear of subnormals
    # A float's bits are nearly its logarithm, so a third of the top word gives y to 4%.
    word = (a.recast() >> spare).resized("i32").op("sitofp", "f32")
    word = fma(word, -1 / 3, (4 / 3 * precision.bias - 0.066) * 2.0 ** (precision.mantissa - spare))
    y = (word.op("fptosi", "i32").resized(a.recast().type) << spare).recast()
    # Each step multiplies y by the first terms of (1 - error) ** (-1/3).
    for terms in (3,) if x.type == "f32" else (3, 1):
        error = fma(-(a * y), y * y, 1.0)
        y = fma(y * error, polynomial(error, (1 / 3, 2 / 9, 14 / 81)[:terms]), y)
    root = a * (y * y)
    root = fma(fma(root * root, -root, a), y * y * (1 / 3), root)
    return select((x + x).eq(x), x, copy_sign(select(small, root * 2.0**-32, root), x))  # zeros, infinities


def hypot(a: Value, b: Value) -> Value:
    precision, x, y = PRECISIONS[a.type], abs(a), abs(b)
    # The larger one's exponent, with its low bits made 01: both that power and its reciprocal are normal.
    unit = 1 << precision.mantissa
    scale = at_least(x, y).recast() & (2 * precision.bias - 2) * unit | unit
    inverse = (2 * precision.bias * unit - scale).recast()
    u, v = x * inverse, y * inverse
    return select(x.eq(math.inf) | y.eq(math.inf), math.inf, fma(u, u, v * v).op("sqrt") * scale.recast())

"""The circular functions and their inverses.

sin, cos and tan reduce |x| to a quadrant and a remainder; see `quadrants`. The reduction of a large angle is
long and seldom needed, so it is a subroutine.
"""

from __future__ import annotations

import math

from ..expression import Value, bits_of, fma, select
from ..program import rarely
from . import coefficients
from .maths import copy_sign, flip_sign, odd_series, polynomial
from .quadrants import SMALL_ANGLE_LIMIT, ReducedAngle, half_pi, reduce_large_angle, reduce_small_angle


def _sine(angle: ReducedAngle, sign: Value | None = None) -> Value:
    """Return the sine of an angle, negated where the top bit of the integer `sign` is set.

    In quadrants 0 to 3 it is sin(r), cos(r), -sin(r) and -cos(r), for the remainder r.
    """
    r, quadrant = angle
    square = r * r
    cosine = fma(polynomial(square, coefficients.COS[r.type]), square, 1.0)
    value = select((quadrant & 1).eq(0), odd_series(r, square, coefficients.SIN), cosine)
    quadrant_sign = quadrant << (bits_of(r.type) - 2)
    return flip_sign(value, quadrant_sign if sign is None else quadrant_sign ^ sign)


def _cosine(angle: ReducedAngle) -> Value:
    return _sine(angle._replace(quadrant=angle.quadrant + 1))


def _tangent(angle: ReducedAngle, sign: Value) -> Value:
    """Return the tangent of an angle, negated where the top bit of the integer `sign` is set."""
    r, quadrant = angle
    value = odd_series(r, r * r, coefficients.TAN)
    return flip_sign(select((quadrant & 1).eq(0), value, -1.0 / value), sign)


def _is_large(x: Value) -> Value:
    return abs(x) > SMALL_ANGLE_LIMIT[x.type]


def _far_sin(x: Value) -> Value:
    return _sine(reduce_large_angle(abs(x)), x.bitcast())


def _far_cos(x: Value) -> Value:
    return _cosine(reduce_large_angle(abs(x)))


def _far_tan(x: Value) -> Value:
    return _tangent(reduce_large_angle(abs(x)), x.bitcast())


def sin(x: Value) -> Value:
    return rarely(_is_large(x), _far_sin, [x], _sine(reduce_small_angle(abs(x)), x.bitcast()))


def cos(x: Value) -> Value:
    return rarely(_is_large(x), _far_cos, [x], _cosine(reduce_small_angle(abs(x))))


def tan(x: Value) -> Value:
    return rarely(_is_large(x), _far_tan, [x], _tangent(reduce_small_angle(abs(x)), x.bitcast()))


def tan_slope(x: Value) -> Value:
    tangent = tan(x)
    return fma(tangent, tangent, 1.0)


def _reduced_asin(a: Value) -> tuple[Value, Value]:
    """Return whether a > 1/2, and an angle from which asin(a) and acos(a) follow.

    Up to 1/2 the angle is asin(a). Above that it is acos(a) / 2, which is asin(sqrt((1 - a) / 2)).
    """
    is_steep = a > 0.5
    square = select(is_steep, fma(a, -0.5, 0.5), a * a)
    return is_steep, odd_series(select(is_steep, square.op("sqrt"), a), square, coefficients.ASIN)


def asin(x: Value) -> Value:
    is_steep, angle = _reduced_asin(abs(x))
    half_pi_high, half_pi_low, _ = half_pi(x.type)
    return copy_sign(select(is_steep, fma(angle, -2.0, half_pi_high) + half_pi_low, angle), x)


def asin_slope(x: Value) -> Value:
    return 1.0 / fma(-x, x, 1.0).op("sqrt")


def acos(x: Value) -> Value:
    is_steep, angle = _reduced_asin(abs(x))
    angle = copy_sign(angle, x)
    if_steep = fma(angle, 2.0, select(x < 0.0, x.like(math.pi), 0.0))
    return select(is_steep, if_steep, math.pi / 2 - angle)


def _atan_of_ratio(ratio: Value, is_steep: Value) -> Value:
    """Return the arctangent of a ratio in [0, 1], or of its reciprocal where `is_steep`."""
    angle = odd_series(ratio, ratio * ratio, coefficients.ATAN)
    return select(is_steep, math.pi / 2 - angle, angle)


def atan(x: Value) -> Value:
    a = abs(x)
    is_steep = a > 1.0
    return copy_sign(_atan_of_ratio(select(is_steep, 1.0 / a, a), is_steep), x)


def atan_slope(x: Value) -> Value:
    return 1.0 / fma(x, x, 1.0)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    small, large = select(is_steep, run, rise), select(is_steep, rise, run)
    # Equal sides are not divided, as 0 / 0 must give 0, and inf / inf must give 1.
    ratio = select(rise.eq(run), select(run > 0.0, x.like(1.0), 0.0), small / large)
    angle = _atan_of_ratio(ratio, is_steep)
    return copy_sign(select(x.bitcast() < 0, math.pi - angle, angle), y)

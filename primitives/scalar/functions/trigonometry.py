"""The circular functions and their inverses."""

from __future__ import annotations

import math

from ..expression import Value, bits_of, fma, rarely, select
from . import coefficients
from .maths import copy_sign, odd_series, polynomial, with_sign
from .quadrants import NEAR, Angle, far_angle, half_pi, near_angle


def _sine(angle: Angle, sign: Value | int = 0) -> Value:
    """Negated if the top bit of `sign` is set."""
    r, quadrant = angle
    z = r * r
    cosine = fma(polynomial(z, coefficients.COS[r.type]), z, 1.0)
    value = select((quadrant & 1).eq(0), odd_series(r, z, coefficients.SIN), cosine)
    flip = quadrant << bits_of(r.type) - 2
    return with_sign(value, flip ^ sign if isinstance(sign, Value) else flip)


def _cosine(angle: Angle) -> Value:
    return _sine(angle._replace(quadrant=angle.quadrant + 1))


def _tangent(angle: Angle, sign: Value) -> Value:
    r, quadrant = angle
    value = odd_series(r, r * r, coefficients.TAN)
    return with_sign(select((quadrant & 1).eq(0), value, -1.0 / value), sign)


def _far_sin(x: Value) -> Value:
    return _sine(far_angle(abs(x)), x.recast())


def _far_cos(x: Value) -> Value:
    return _cosine(far_angle(abs(x)))


def _far_tan(x: Value) -> Value:
    return _tangent(far_angle(abs(x)), x.recast())


def sin(x: Value) -> Value:
    return rarely(abs(x) > NEAR[x.type], _far_sin, [x], _sine(near_angle(abs(x)), x.recast()))


def cos(x: Value) -> Value:
    return rarely(abs(x) > NEAR[x.type], _far_cos, [x], _cosine(near_angle(abs(x))))


def tan(x: Value) -> Value:
    return rarely(abs(x) > NEAR[x.type], _far_tan, [x], _tangent(near_angle(abs(x)), x.recast()))


def _folded_asin(a: Value) -> tuple[Value, Value]:
    """Whether a is over 1/2; and if so acos(a) / 2, which is asin(sqrt((1 - a) / 2)), or else asin(a)."""
    steep = a > 0.5
    z = select(steep, fma(a, -0.5, 0.5), a * a)
    return steep, odd_series(select(steep, z.op("sqrt"), a), z, coefficients.ASIN)


def asin(x: Value) -> Value:
    steep, angle = _folded_asin(abs(x))
    high, low, _ = half_pi(x.type)
    return copy_sign(select(steep, fma(angle, -2.0, high) + low, angle), x)


def acos(x: Value) -> Value:
    steep, angle = _folded_asin(abs(x))
    angle = copy_sign(angle, x)
    return select(steep, fma(angle, 2.0, select(x < 0.0, x.like(math.pi), 0.0)), math.pi / 2 - angle)


def _unfolded_atan(ratio: Value, steep: Value) -> Value:
    """The arctangent of a ratio in [0, 1], or of its reciprocal where it is steep."""
    angle = odd_series(ratio, ratio * ratio, coefficients.ATAN)
    return select(steep, math.pi / 2 - angle, angle)


def atan(x: Value) -> Value:
    a = abs(x)
    return copy_sign(_unfolded_atan(select(a > 1.0, 1.0 / a, a), a > 1.0), x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    small, large = select(steep, run, rise), select(steep, rise, run)
    ratio = select(rise.eq(run), select(run > 0.0, x.like(1.0), 0.0), small / large)  # for 0/0 and inf/inf
    angle = _unfolded_atan(ratio, steep)
    return copy_sign(select(x.recast() < 0, math.pi - angle, angle), y)


def asin_slope(x: Value) -> Value:
    return 1.0 / fma(-x, x, 1.0).op("sqrt")

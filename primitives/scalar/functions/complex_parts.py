"""The real and the imaginary parts of functions of complex numbers, written on pairs of floats.

Throughout, one operand is x + iy, and two are a + ib and c + id. Products and quotients take the steps that
NumPy takes, so they overflow where its do. The other functions have the special values of C's Annex G.
A kernel that computes both parts of a function computes the steps that they share once.
"""

from __future__ import annotations

import math

from ..expression import Value, at_least, at_most, branch, fma, select
from ..program import rarely
from .exponentials import exp
from .logarithms import log
from .maths import copy_sign

Parts = tuple[Value, Value]

MAX_MULTIPLIED_POWER = 99  # NumPy multiplies out a power whose exponent is an integer up to this.
_FINITE_EXP_LIMIT = {"f32": 88.0, "f64": 709.0}  # the largest integer whose exponential is finite
# A number beyond 2**±limit is scaled by 2**∓shift, after which the squares of its larger part are normal.
_SCALING_LIMIT = {"f32": 40, "f64": 400}
_SCALING_SHIFT = {"f32": 88, "f64": 600}


def _is_infinite(x: Value) -> Value:
    return abs(x).eq(math.inf)


def zero(x: Value) -> Value:
    """Return the imaginary part of a real number."""
    return x.like(0.0)


def product_real(a: Value, b: Value, c: Value, d: Value) -> Value:
    return fma(a, c, -(b * d))


def product_imag(a: Value, b: Value, c: Value, d: Value) -> Value:
    return fma(a, d, b * c)


def _product(left: Parts, right: Parts) -> Parts:
    return product_real(*left, *right), product_imag(*left, *right)


def _divisor_steps(c: Value, d: Value) -> tuple[Value, Value, Value]:
    """Return what Smith's division needs of a divisor, which it never squares.

    That is whether the real part is the larger, the smaller part over the larger, and |divisor|**2 over the
    larger.
    """
    is_flat = abs(c) >= abs(d)
    larger, smaller = select(is_flat, c, d), select(is_flat, d, c)
    ratio = smaller / larger
    return is_flat, ratio, larger + smaller * ratio


def _quotient(dividend: Parts, divisor: Parts) -> Parts:
    (a, b), (c, d) = dividend, divisor
    is_flat, ratio, denominator = _divisor_steps(c, d)
    real = select(is_flat, a + b * ratio, a * ratio + b)
    imag = select(is_flat, b - a * ratio, b * ratio - a)
    is_zero = c.eq(0.0) & d.eq(0.0)
    scale = select(is_zero, math.inf, 1.0 / denominator)
    return select(is_zero, a, real) * scale, select(is_zero, b, imag) * scale


def quotient_real(a: Value, b: Value, c: Value, d: Value) -> Value:
    return _quotient((a, b), (c, d))[0]


def quotient_imag(a: Value, b: Value, c: Value, d: Value) -> Value:
    return _quotient((a, b), (c, d))[1]


def reciprocal_real(x: Value, y: Value) -> Value:
    is_flat, ratio, denominator = _divisor_steps(x, y)
    return select(is_flat, 1.0, ratio) / denominator


def reciprocal_imag(x: Value, y: Value) -> Value:
    is_flat, ratio, denominator = _divisor_steps(x, y)
    return select(is_flat, -ratio, -1.0) / denominator


def exp_modulus(x: Value) -> Value:
    """Return exp(x). A kernel skips it where x is zero throughout, as it is in `exp(1j * phase)`."""
    return branch(~x.eq(0.0), exp(x), x.like(1.0))


def _times_huge_exp(x: Value, factor: Value) -> Value:
    """Return factor * exp(x) in three steps, since the product may be finite where exp(x) is not."""
    limit = _FINITE_EXP_LIMIT[x.type]
    second = at_most(x - limit, limit)
    return factor * math.exp(limit) * exp(second) * exp(x - limit - second)


def _times_exp(x: Value, modulus: Value, factor: Value) -> Value:
    return rarely(x > _FINITE_EXP_LIMIT[x.type], _times_huge_exp, [x, factor], modulus * factor)


def exp_real(x: Value, modulus: Value, cosine: Value) -> Value:
    """Return the real part of exp(x + iy), given exp(x) and cos(y)."""
    return select(_is_infinite(x) & cosine.is_nan(), modulus, _times_exp(x, modulus, cosine))


def exp_imag(x: Value, y: Value, modulus: Value, sine: Value) -> Value:
    """Return the imaginary part of exp(x + iy), given exp(x) and sin(y)."""
    is_zero = y.eq(0.0) | (x.eq(-math.inf) & sine.is_nan())
    return select(is_zero, copy_sign(y.like(0.0), y), _times_exp(x, modulus, sine))


def _by_size(size: Value, if_tiny: float, if_usual: float, if_huge: float) -> Value:
    """Return one of three constants, by whether a number of this size must be scaled up, not, or down."""
    limit = 2.0 ** _SCALING_LIMIT[size.type]
    return select(size > limit, if_huge, select(size < 1 / limit, if_tiny, size.like(if_usual)))


def _scaled(x: Value, y: Value) -> tuple[Value, Value, Value]:
    """Return the larger of |x| and |y|, and then both of those, scaled so that they can be squared."""
    size = at_least(abs(x), abs(y))
    factor = 2.0 ** _SCALING_SHIFT[x.type]
    scale = _by_size(size, factor, 1.0, 1 / factor)
    return size, abs(x) * scale, abs(y) * scale


def sqrt_larger_part(x: Value, y: Value) -> Value:
    """Return the magnitude of the larger part of sqrt(x + iy), which is sqrt((|x| + |x + iy|) / 2)."""
    size, u, v = _scaled(x, y)
    root = ((u + fma(u, u, v * v).op("sqrt")) * 0.5).op("sqrt")
    factor = 2.0 ** (_SCALING_SHIFT[x.type] // 2)
    return select(_is_infinite(x) | _is_infinite(y), math.inf, root * _by_size(size, 1 / factor, 1.0, factor))


def sqrt_smaller_part(y: Value, larger: Value) -> Value:
    """Return the magnitude of the other part of the root. Twice the product of the two is |y|."""
    return select(larger.eq(0.0) | _is_infinite(y), abs(y), abs(y / (larger + larger)))


def sqrt_real(x: Value, larger: Value, smaller: Value) -> Value:
    return select(x < 0.0, smaller, larger)


def sqrt_imag(x: Value, y: Value, larger: Value, smaller: Value) -> Value:
    return copy_sign(select(x < 0.0, larger, smaller), y)


def _two_sum(a: Value, b: Value) -> Parts:
    """Return a + b, and exactly what that has lost to rounding."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _sum_of_squares(u: Value, v: Value) -> Parts:
    """Return u**2 + v**2 as a float and a remainder, which is accurate even if the float is just 1."""
    first, second = u * u, v * v
    total, total_error = _two_sum(first, second)
    errors, errors_error = _two_sum(fma(u, u, -first), fma(v, v, -second))
    low, low_error = _two_sum(total_error, errors)
    high = total + low
    return high, ((total - high) + low) + (errors_error + low_error)


def log_modulus(x: Value, y: Value) -> Value:
    """Return log|x + iy|. It does not cancel near the unit circle, where it is nearly zero."""
    size, u, v = _scaled(x, y)
    high, low = _sum_of_squares(u, v)
    shift = _SCALING_SHIFT[x.type] * math.log(2)
    result = fma(log(high) + low / high, 0.5, _by_size(size, -shift, 0.0, shift))
    return select(_is_infinite(x) | _is_infinite(y), math.inf, select(high.eq(0.0), -math.inf, result))


def _recovered_product(a: Value, b: Value, c: Value, d: Value) -> Parts:
    """Return C's product of operands whose plain product is NaN in both parts. An infinity survives it."""

    def direction(part: Value, is_operand_infinite: Value) -> Value:
        unit = select(_is_infinite(part), part.like(1.0), 0.0)
        return select(is_operand_infinite | part.is_nan(), copy_sign(unit, part), part)

    is_left_infinite = _is_infinite(a) | _is_infinite(b)
    is_right_infinite = _is_infinite(c) | _is_infinite(d)
    has_infinite_term = _is_infinite(a * c) | _is_infinite(b * d) | _is_infinite(a * d) | _is_infinite(b * c)
    left = direction(a, is_left_infinite), direction(b, is_left_infinite)
    right = direction(c, is_right_infinite), direction(d, is_right_infinite)
    scale = select(is_left_infinite | is_right_infinite | has_infinite_term, a.like(math.inf), math.nan)
    real, imag = _unfused_product(left, right)
    return real * scale, imag * scale


def _recovered_product_real(a: Value, b: Value, c: Value, d: Value) -> Value:
    return _recovered_product(a, b, c, d)[0]


def _recovered_product_imag(a: Value, b: Value, c: Value, d: Value) -> Value:
    return _recovered_product(a, b, c, d)[1]


def _unfused_product(left: Parts, right: Parts) -> Parts:
    """Return a product with every term rounded, as in NumPy's powers. Two infinite terms may give NaN."""
    (a, b), (c, d) = left, right
    return a * c - b * d, a * d + b * c


def power_exponent(a: Value, b: Value, c: Value, d: Value, is_imag: bool) -> Value:
    """Return a part of an exponent times the logarithm of a base, multiplied as C does."""
    real, imag = _unfused_product((a, b), (c, d))
    recovered = _recovered_product_imag if is_imag else _recovered_product_real
    return rarely(real.is_nan() & imag.is_nan(), recovered, [a, b, c, d], imag if is_imag else real)


def _either(condition: Value, if_true: Parts, if_false: Parts) -> Parts:
    return select(condition, if_true[0], if_false[0]), select(condition, if_true[1], if_false[1])


def _one(like: Value) -> Parts:
    return like.like(1.0), like.like(0.0)


def _with_power_of_zero(base: Parts, is_positive: Value, power: Parts) -> Parts:
    """Return a power, or for a base of zero what NumPy gives: 0 if the exponent is positive, and else NaN."""
    x, y = base
    of_zero = select(is_positive, x.like(0.0), math.nan)
    return _either(x.eq(0.0) & y.eq(0.0), (of_zero, of_zero), power)


def _fixed_power(base: Parts, exponent: int) -> Parts:
    """Return a power other than the 0th. The order of the products, which decides infinities, is NumPy's."""
    if 1 <= exponent <= 3:
        power = base
        for _ in range(exponent - 1):
            power = _unfused_product(base, power)
        return power
    power, square = _one(base[0]), base
    for bit in reversed(f"{abs(exponent):b}"):
        if bit == "1":
            power = _unfused_product(power, square)
        square = _unfused_product(square, square)
    return power if exponent > 0 else _quotient(_one(base[0]), power)


def fixed_power(x: Value, y: Value, exponent: int, is_imag: bool) -> Value:
    """Return a part of (x + iy) ** exponent, for a constant integer other than 0."""
    is_positive = x.like(float(exponent)) > 0.0
    return _with_power_of_zero((x, y), is_positive, _fixed_power((x, y), exponent))[is_imag]


def _varying_power(base: Parts, exponent: Value) -> Parts:
    """Do as `_fixed_power` does, for an exponent that is known only when the kernel runs."""
    count = select(abs(exponent) <= float(MAX_MULTIPLIED_POWER), abs(exponent), 0.0).op("fptosi", "i32")
    power, square = _one(exponent), base
    for position in range(MAX_MULTIPLIED_POWER.bit_length()):
        power = _either((count & (1 << position)).eq(0), power, _unfused_product(power, square))
        square = _unfused_product(square, square)
    power = _either(exponent < 0.0, _quotient(_one(exponent), power), power)
    for small in (1, 2, 3):
        power = _either(exponent.eq(float(small)), _fixed_power(base, small), power)
    return power


def _varying_power_real(x: Value, y: Value, exponent: Value) -> Value:
    return _varying_power((x, y), exponent)[0]


def _varying_power_imag(x: Value, y: Value, exponent: Value) -> Value:
    return _varying_power((x, y), exponent)[1]


def power(a: Value, b: Value, c: Value, d: Value, general: Value, is_imag: bool) -> Value:
    """Return a part of (a + ib) ** (c + id), given that part of exp((c + id) * log(a + ib))."""
    is_multiplied = d.eq(0.0) & c.op("rint").eq(c) & (abs(c) <= float(MAX_MULTIPLIED_POWER))
    multiplied = _varying_power_imag if is_imag else _varying_power_real
    part = rarely(is_multiplied, multiplied, [a, b, c], general)
    part, _ = _with_power_of_zero((a, b), c > 0.0, (part, part))
    return select(c.eq(0.0) & d.eq(0.0), _one(a)[is_imag], part)

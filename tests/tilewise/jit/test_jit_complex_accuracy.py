"""Functions of complex numbers keep their error bounds, and have NumPy's special values."""

import itertools

import mpmath
import numpy as np
import pytest
from harness import SCALE
from same import defined

import tilewise as tw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TYPES = [np.complex64, np.complex128]
COUNT = round(400 * SCALE)


def jitted(expression):
    return tw.jit(defined(f"def f(z, w):\n    return {expression}\n"))


def from_parts(real, imag, dtype):
    result = np.empty(np.broadcast(real, imag).shape, dtype)
    result.real, result.imag = real, imag
    return result


def spread(rng, dtype, reach):
    """Numbers of any size within a fraction of the exponent's range, with parts alike or far apart."""
    limit = np.finfo(dtype).maxexp * reach
    exponents = rng.uniform(-limit, limit, COUNT)
    others = exponents - rng.choice([0, 0, 5, 40], COUNT) * rng.random(COUNT)
    parts = rng.permuted(np.exp2([exponents, others]) * rng.uniform(-1, 1, (2, COUNT)), axis=0)
    return from_parts(*parts, dtype)


def on_unit_circle(rng, dtype):
    return np.exp(1j * rng.uniform(-4, 4, COUNT) * rng.choice([1, 1, 1e-3], COUNT)).astype(dtype)


def any_size(rng, dtype):
    limits = np.finfo(dtype)
    ends = [on_unit_circle(rng, dtype)[:20] * size for size in (limits.max, limits.smallest_normal / 64)]
    return np.concatenate([spread(rng, dtype, 0.999), on_unit_circle(rng, dtype), *ends])


def exponents(rng, dtype):
    limit = np.log(np.finfo(dtype).max) + 0.3
    real = np.concatenate([rng.uniform(-limit, limit, COUNT - 40), rng.uniform(limit - 1, limit, 40)])
    return from_parts(real, spread(rng, dtype, 0.3).real, dtype)


def within(reach):
    return lambda rng, dtype: spread(rng, dtype, reach)


def power_bound(z, w):
    return 8 + 6 * abs(w * mpmath.log(z))


# The exact function, the operands, and the bound of docs/jit.md in units of u.
BOUNDS = {
    "z * w": (lambda z, w: z * w, within(0.45), 2),
    "z / w": (lambda z, w: z / w, within(0.95), 6),
    "np.reciprocal(z)": (lambda z, w: 1 / z, within(0.95), 6),
    "abs(z)": (lambda z, w: abs(z), any_size, 4),
    "np.angle(z)": (lambda z, w: mpmath.arg(z), any_size, 8),
    "np.sqrt(z)": (lambda z, w: mpmath.sqrt(z), any_size, 4),
    "np.exp(z)": (lambda z, w: mpmath.exp(z), exponents, 8),
    "np.log(z)": (lambda z, w: mpmath.log(z), any_size, 8),
    "np.log(z).real": (lambda z, w: mpmath.log(abs(z)), any_size, 8),
    "np.log10(z)": (lambda z, w: mpmath.log10(z), any_size, 10),
    "np.log2(z)": (lambda z, w: mpmath.log(z, 2), any_size, 10),
    "z ** 7": (lambda z, w: z**7, within(0.1), 3 * 7 + 6),
    "z ** -20": (lambda z, w: z**-20, within(0.02), 3 * 20 + 6),
    "z ** w": (lambda z, w: z**w, within(0.02), power_bound),
}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("expression", BOUNDS)
def test_error_is_within_its_bound(expression, dtype, forced, regions):
    exact, draw, bound = BOUNDS[expression]
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    z, w = draw(rng, dtype) + 0, draw(rng, dtype) + 0  # The oracle has no negative zero.
    found = jitted(expression)(z, w)
    assert regions
    checked = 0
    with mpmath.workprec(300):
        for *pair, result in zip(z.tolist(), w.tolist(), found.tolist(), strict=True):
            pair = list(map(mpmath.mpc, pair))
            expected = exact(*pair)
            if float(limits.smallest_normal) * 4 < max(abs(expected.real), abs(expected.imag)) < limits.max:
                allowed = (bound(*pair) if callable(bound) else bound) * float(limits.eps) / 2
                assert abs(result - expected) / abs(expected) <= allowed, pair
                checked += 1
    assert checked > len(z) / 2


def special_values(dtype, sizes):
    parts = [*(sign * size for size in (0.0, *sizes, np.inf) for sign in (1, -1)), np.nan]
    return from_parts(*np.array(list(itertools.product(parts, parts))).T, dtype)


def assert_same_specials(found, expected, operands):
    """Zeros, infinities and NaN are in the same places, with the same signs but for those of NaN."""
    assert found.dtype == expected.dtype
    is_right = np.ones(found.shape, bool)
    for ours, theirs in [(found.real, expected.real), (found.imag, expected.imag)]:
        is_close = np.isclose(ours, theirs, 1e-4, 0) & (np.signbit(ours) == np.signbit(theirs))
        is_right &= is_close | (np.isnan(ours) & np.isnan(theirs))
    wrong = [x[~is_right][:5] for x in np.broadcast_arrays(*operands, found, expected)]
    assert is_right.all(), f"{(~is_right).sum()} differ. Operands, found and expected: {wrong}"


UNARY = (
    "np.sqrt(z), np.log(z), np.exp(z), np.reciprocal(z), abs(z), np.angle(z), -z, z.conj(), z**0.5, z**-1",
    "np.isnan(z), np.isinf(z), np.isfinite(z), z.astype(bool), z[:, None].mean(1)",
)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("expressions", UNARY)
def test_special_values_of_one_operand(expressions, dtype, forced, regions):
    huge_exponent = np.log(np.finfo(dtype).max) * 1.2
    z = special_values(dtype, [0.75, 2.0, 1e-30, huge_exponent, huge_exponent * 9, np.finfo(dtype).max / 4])
    compiled = jitted(expressions)
    for found, expected in zip(compiled(z, z), compiled.__wrapped__(z, z), strict=True):
        assert_same_specials(found, expected, [z])
    assert len(regions) == 1


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("expression", ["z * w", "z / w", "z ** w", "z == w", "z != w", "z.real * w"])
def test_special_values_of_two_operands(expression, dtype, forced, regions):
    z, w = special_values(dtype, [0.75, 1.0])[:, None], special_values(dtype, [0.3, 1.0, 2.0, 5.0])
    compiled = jitted(expression)
    assert_same_specials(compiled(z, w), compiled.__wrapped__(z, w), [z, w])
    assert regions


@pytest.mark.parametrize("exponent", [0, 1, 2, 2.0, 3, 4, -1.0, -3, np.float32(0.5), 1.3, 0.3j])
def test_special_values_of_powers(exponent, forced, regions):
    z, compiled = special_values(np.complex128, [0.75, 2.0]), jitted("z ** w")
    assert_same_specials(compiled(z, exponent), z**exponent, [z])
    assert regions or np.lib.NumpyVersion(np.__version__) < "2.3.0"

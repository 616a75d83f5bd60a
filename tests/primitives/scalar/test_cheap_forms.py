"""Powers, divisions and lookups that are cheap because of a number or a table that comes at run time."""

import itertools
import math
import operator

import numpy as np
import pytest
from support import assert_same, fetch, put

import tilewise as tw

WHOLE = [np.uint8, np.int8, np.int16, np.uint32, np.int32, np.int64, np.uint64]


def whole_numbers(dtype, divisor):
    """Any, small ones, both ends, and those beside multiples of the divisor."""
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    some = [*rng.integers(info.min, info.max, 150, dtype).tolist(), info.min, info.max, *range(-9, 9)]
    near = [n // (divisor or 1) * divisor + step for n in some for step in (-1, 0)]
    return [n for n in some + near if info.min <= n <= info.max]


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize(
    ("name", "exact"), [("div", truncated), ("floor_divide", operator.floordiv), ("remainder", operator.mod)]
)
def test_division_by_a_number_is_exact(engine, name, exact):
    divisors = [0, 1, -1, 3, -7, 255, 32767, 10**9, 2**31 - 1, -(2**31), 2**32 + 1, 2**63 - 1, 2**64 - 1]
    types = WHOLE if engine.kind == "cpu" else [np.int32, np.int64][: 1 + (name == "floor_divide")]
    for dtype, divisor in itertools.product(types, divisors if engine.kind == "cpu" else divisors[:7]):
        numbers, info = whole_numbers(dtype, divisor), np.iinfo(dtype)
        expected = [min(max(exact(n, divisor) if divisor else 0, info.min), info.max) for n in numbers]
        assert fetch(tw.binary(name, put(engine, np.array(numbers, dtype)), divisor)).tolist() == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_every_8_bit_quotient_is_exact(engine, dtype):
    x = np.arange(256).astype(dtype)
    on_engine = put(engine, x)
    for divisor in [*range(1, 300), 65_535, 65_536]:
        assert (
            fetch(tw.binary("floor_divide", on_engine, divisor)).tolist()
            == (x.astype(int) // divisor).tolist()
        )


def test_every_16_bit_quotient_is_exact():
    x = np.arange(1 << 16).astype(np.uint16)
    for divisor in [*range(1, 300), *range(300, 1 << 15, 97)]:
        assert_same(tw.binary("floor_divide", x, divisor), x // divisor)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint64])
def test_a_whole_power_saturates(dtype):
    numbers, info = whole_numbers(dtype, 1)[140:], np.iinfo(dtype)
    for exponent in (0, 1, 2, 3, 7, 8, 9, 65):
        expected = [min(max(n**exponent, info.min), info.max) for n in numbers]
        assert tw.binary("pow", np.array(numbers, dtype), exponent).tolist() == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_powers_keep_the_special_values_of_c(engine, dtype):
    info, exponents = np.finfo(dtype), [0.5, -0.5, 1, -1, 2, -2, 3, -3, 2.5, 0]
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-15, 0.3, 1, 7, 1e12, info.max, math.inf]
    x = np.array([*sizes, *(-size for size in sizes)], dtype)
    with np.errstate(all="ignore"):
        expected = np.array(
            [np.power(x.astype(np.longdouble), np.full(len(x), y)) for y in exponents]
        ).astype(dtype)
    by_number = np.array([fetch(tw.binary("pow", put(engine, x), float(y))) for y in exponents])
    np.testing.assert_allclose(by_number, expected, 4 * info.eps, 2 * info.smallest_subnormal)
    assert np.array_equal(
        np.signbit(by_number) | np.isnan(expected), np.signbit(expected) | np.isnan(expected)
    )
    mixed = tw.binary("pow", put(engine, x[:, None]), put(engine, np.array(exponents, dtype)))
    assert_same(fetch(mixed).T, by_number)


def test_a_power_inside_a_reduction(engine):
    x, moment = np.arange(1, 601, dtype=np.float32).reshape(3, 200), tw.fuse(lambda x, n: (x**n).sum(1))
    for n in (2.0, -0.5, 1.7):
        np.testing.assert_allclose(fetch(moment(put(engine, x), n)), (x.astype(float) ** n).sum(1), 1e-6)


@pytest.mark.parametrize(
    ("entries", "dtype"), [(2, "f4"), (15, "u1"), (16, "f2"), (32, "i4"), (64, "f4"), (256, "f8")]
)
def test_short_tables(engine, entries, dtype):
    rng = np.random.default_rng(entries)
    table = np.sort(rng.permutation(256)[:entries]).astype(dtype)
    indices, x = rng.integers(-entries, entries, 1001, np.int16), rng.integers(0, 256, 1001).astype(dtype)
    lookups = tw.fuse(lambda table, indices, x: (table[indices], np.searchsorted(table, x)))
    taken, places = lookups(*(put(engine, each) for each in (table, indices, x)))
    assert_same(taken, table[indices])
    assert_same(places, np.searchsorted(table, x))

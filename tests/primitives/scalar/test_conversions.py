"""Moves keep their bits, and conversions round once or saturate."""

import itertools
import math

import ml_dtypes
import numpy as np
import oracle
import pytest
from harness import (
    assert_same,
    budget,
    get,
    get_codes,
    put,
    put_codes,
    sample,
)
from oracle import FLOATS, TYPES
from values import (
    NARROW_FLOATS,
    SMALL,
    WHOLE,
    check,
    edges,
    every_code,
    interpreter,
    random_codes,
    with_neighbours,
)

import tilewise as tw


def check_conversion(engine, values, source, target):
    found = get(tw.reorder(put(engine, values, source), dtype=target))
    expected = oracle.convert(values, target)
    signed = target != "f4_e2m1" or source in ("f32", "f64") or not (values != values).any()
    assert_same(found, expected, f"{source} to {target}", signed, src=values)


@pytest.mark.parametrize("dtype", list(FLOATS))
def test_a_move_keeps_every_bit(engine, dtype):
    codes = np.resize(every_code(dtype) if dtype in SMALL else random_codes(dtype, 1 << 16), (259, 257))
    if dtype not in SMALL:
        codes[::2] |= oracle.encode(np.inf, dtype)  # NaNs of every kind
    src = put_codes(engine, codes, dtype)
    assert_same(get_codes(tw.reorder(src, "ba")), codes)
    assert_same(get_codes(tw.concat([src, src], 1)), np.hstack([codes, codes]))
    if engine.kind == "cpu" or dtype == "f16":
        assert_same(get_codes(tw.select(put(engine, [1], "bool"), src, src)), codes)


@pytest.mark.parametrize("source", SMALL)
def test_every_value_of_a_small_type_converts(engine, source):
    codes = every_code(source)
    values = oracle.decode(codes, source)
    others = np.random.default_rng(SMALL.index(source)).permutation(TYPES).tolist()
    for target in ["f32", *others[: budget(engine, 3, 1) - (engine.kind != "cpu")]]:
        found = get(tw.reorder(put_codes(engine, codes, source), dtype=target))
        assert_same(found, oracle.convert(values, target), target, target != "f4_e2m1", src=values)


def ties(target):
    """Each value of a narrow type, the points half way between them, and the one before overflow."""
    held = np.unique(abs(oracle.decode(every_code(target), target)))
    held = held[np.isfinite(held)]
    held = np.append(held, held[-1] + oracle.ulp(held[-1], target))
    return np.concatenate([held, (held[1:] + held[:-1]) / 2, [held[0] / 2]])


@pytest.mark.parametrize("target", NARROW_FLOATS)
@oracle.quietly
def test_the_oracle_rounds_as_ml_dtypes_does(target):
    values = np.concatenate([with_neighbours(ties(target), "f32"), edges("f32")])
    if not FLOATS[target].has_infinity:  # there ml_dtypes overflows to NaN
        values = values[~(abs(values) > FLOATS[target].largest)]
    if target == "e8m0" and np.lib.NumpyVersion(ml_dtypes.__version__) < "0.7.0":  # which rounds these up
        values = values[~((values > 2.0**-127) & (values < 1.5 * 2.0**-127))]
    theirs = values.astype(np.float32).astype(FLOATS[target].numpy).astype(float)
    assert_same(oracle.convert(values, target), theirs, signed_zeros=True, src=values)


@pytest.mark.parametrize("source", ["f32", "f64"])
@pytest.mark.parametrize("target", NARROW_FLOATS)
def test_floats_round_once_around_every_tie(engine, source, target):
    swept = oracle.decode(random_codes(source, 20_000), source)
    check_conversion(
        engine, np.concatenate([with_neighbours(ties(target), source), edges(source), swept]), source, target
    )


def test_integers_round_once_to_floats(engine):
    for source, target in sample(
        engine, list(itertools.product(["s32", "u32", "s64", "u64"], FLOATS)), 16, 3
    ):
        low, high = oracle.limits(source)
        mantissa = FLOATS[target].mantissa
        halfway = [(1 << n) + (odd << n - mantissa - 1) for n in range(mantissa + 1, 64) for odd in (1, 3)]
        near = [sign * (n + step) for n in halfway for step in (-1, 0, 1) for sign in (1, -1)]
        values = np.array([*edges(source), *(n for n in near if low <= n <= high)], object)
        check_conversion(engine, values, source, target)


def test_conversions_to_integers_saturate(engine):
    pairs = list(itertools.product(["f32", "f64"], WHOLE))
    for source, target in sample(engine, pairs, len(pairs), 5) + sample(
        engine, list(itertools.product(WHOLE, WHOLE)), 15, 3
    ):
        check_conversion(engine, edges(source), source, target)


def test_every_pair_of_types_converts():
    for source, target in itertools.product(TYPES, TYPES):
        values = edges(source)
        op = tw.Reorder(tw.MemoryDesc(values.shape, source), tw.MemoryDesc(values.shape, target))
        check(interpreter(op), [(values, source)], oracle.convert(values, target))


def test_a_python_number_converts_to_any_type(engine):
    for dtype in sample(engine, TYPES, len(TYPES), 2):
        condition, ones = put(engine, [0] * 70, "bool"), put(engine, [1] * 70, dtype)
        for number in (3, -300, 2.5, -1e30, math.nan):
            found = get(tw.select(condition, ones, number, dtype=dtype))
            assert_same(found, oracle.convert(oracle.number(number), dtype), f"{number} as {dtype}")


def test_a_nan_that_relu_keeps_converts_to_zero(engine):
    payloads = (np.arange(300, dtype=np.uint32) | 0x7FC00000).view(np.float32)
    for dtype in ("u8", "u32"):
        source = tw.reorder(payloads, out=engine.create_memory(tw.MemoryDesc((300,), "f32")))
        assert not any(tw.eltwise("relu", source, dtype=dtype).tobytes())


def test_rank_0_and_empty_tensors(engine):
    assert get(tw.binary("add", put(engine, 2.0, "f32"), put(engine, 0.5, "f32"))) == 2.5
    empty, full = put(engine, np.ones((0, 3)), "f32"), put(engine, np.ones((2, 3)), "f32")
    assert tw.eltwise("exp", empty).shape == tw.sum([empty, empty]).shape == (0, 3)
    assert_same(get(tw.concat([empty, full, empty])), np.ones((2, 3)))


def test_the_spare_half_byte_is_zeroed_except_in_a_view(engine):
    src, whole = put(engine, [1, 2, 3], "u8"), put(engine, [15] * 4, "u4")
    tw.reorder(src, out=whole.view((3,), (0,)))
    assert whole.tobytes() == b"\x21\xf3"
    tw.reorder(src, out=engine.create_memory(tw.MemoryDesc((3,), "u4"), whole))
    assert whole.tobytes() == b"\x21\x03"


@pytest.mark.parametrize("dtype", ["f4_e2m1", "s4", "u4"])
def test_arrays_of_one_half_byte_a_byte(dtype):
    holder = FLOATS[dtype].numpy if dtype in FLOATS else np.dtype({"s4": "int4", "u4": "uint4"}[dtype])
    codes = np.resize(every_code(dtype), (7, 37))
    assert_same(get_codes(tw.reorder(codes.view(holder))), codes)
    assert_same(tw.reorder(codes.view(holder), dtype="f32"), oracle.decode(codes, dtype).astype(float))

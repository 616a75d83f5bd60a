"""`quantize_dynamic` finds the scales that the oracle does, and gives the codes that `quantize` does."""

import math
from fractions import Fraction

import numpy as np
import oracle
import pytest
import row_oracle
from harness import assert_same, budget, get, get_codes, put, put_codes
from strategies import for_random, shapes, tags

import tilewise as tw

LARGEST = {
    "s8": 127,
    "s4": 7,
    "u8": 255,
    "u4": 15,
    "s16": 32767,
    "f8_e4m3": 448,
    "f8_e5m2": 57344,
    "f4_e2m1": 6,
}


def expected_scale(span, steps, dtype, rounding):
    if dtype == "e8m0" and rounding == "down":
        steps = 2 ** math.floor(math.log2(steps))
    form = oracle.FLOATS[dtype]
    least = 2.0 ** (form.least_exponent - form.mantissa)
    if span == 0:
        return 2.0**-126 if dtype in ("f32", "bf16") else least
    exact = Fraction(span) / steps
    if rounding == "nearest":
        found = float(oracle.convert(np.array(float(np.float32(exact))), dtype))
    else:
        unit = Fraction(float(oracle.ulp(np.array(float(exact)), dtype)))
        found = float((math.ceil if rounding == "up" else math.floor)(exact / unit) * unit)
    return min(max(found, least), form.largest)


def check_random(engine, random):
    shape, rng = shapes(random, 5000), np.random.default_rng(random.getrandbits(32))
    source, dtype = random.choice(("f32", "bf16", "bf16", "f16")), random.choice(list(LARGEST))
    symmetric = dtype in oracle.FLOATS or random.random() < 0.5
    scale_dtype = random.choice(("f32", "f32", "f16", "bf16", "f8_e4m3", "e8m0"))
    rounding = random.choice(("nearest", "up", "down"))
    block = tuple(random.choice((1, -1, 3, 16, 32, 128)) for _ in range(random.randint(0, len(shape))))
    where = random.choice(({}, {"block": block}, {"block": block}, {"axis": -1} if shape else {}))
    values = oracle.convert(np.asarray(rng.normal(1, 2, shape) * random.choice((1, 1e-4, 300))), source)
    src = put_codes(engine, oracle.encode(values, source), source, tags(random, shape))
    options = {"dtype": dtype, **where}
    codes, scale, zero = tw.quantize_dynamic(
        src, symmetric=symmetric, scale_dtype=scale_dtype, scale_rounding=rounding, **options
    )

    context = src.desc, options, symmetric, scale_dtype, rounding
    sizes = row_oracle.block_of(
        shape, tuple(range(len(shape) - 1)) if "axis" in where else None, where.get("block")
    )
    above, below = row_oracle.each_row(lambda row: (row.max(initial=0), -row.min(initial=0)), values, sizes)
    if symmetric:
        spans, steps = np.maximum(above, below), LARGEST[dtype]
    else:
        spans, steps = above.astype("f4") + below.astype("f4"), 2 ** oracle.bits_of(dtype) - 1
    scales = oracle.each(
        lambda span: expected_scale(float(span), steps, scale_dtype, rounding), spans
    ).astype(float)
    assert scale.shape == (scales.shape if "block" in where else shape[-1:] if where else ())
    assert_same(get(scale), scales.reshape(scale.shape), context)
    assert (zero is None) == symmetric
    if not symmetric:
        low, high = oracle.limits(dtype)
        points = np.minimum(np.rint(below.astype("f4") / scales.astype("f4")) + low, high)
        assert_same(get(zero), points.reshape(scale.shape), context)
    assert_same(get_codes(codes), get_codes(tw.quantize(src, scale, zero, **options)), context)


def test_any_blocks_types_and_roundings(engine):
    for_random(budget(engine, 24, 2), lambda random: check_random(engine, random), "dynamic")


@pytest.mark.parametrize("scale_dtype", ["f32", "f16", "f8_e4m3", "e8m0"])
def test_zeros_and_tiny_values_never_give_nan(engine, scale_dtype):
    src = put(engine, [[0] * 32, [2.0**-40] * 32, [2.0**-140] * 32], "f32")
    codes, scale, _ = tw.quantize_dynamic(src, block=(32,), dtype="f8_e4m3", scale_dtype=scale_dtype)
    back = get(tw.dequantize(codes, scale, block=(32,)))
    assert (get(scale) > 0).all()
    assert not back[0].any()
    assert (abs(back) <= 2.0**-39).all()


@pytest.mark.parametrize("dtype", ["u8", "s8", "u4"])
def test_zeros_come_back_with_a_zero_point(dtype):
    codes, scale, zero = tw.quantize_dynamic(
        np.float32([[0, 0], [0, 3], [-5, 0]]), axis=0, symmetric=False, dtype=dtype
    )
    back = tw.reorder(tw.dequantize(codes, scale, zero, axis=0), out=np.empty((3, 2), np.float32))
    np.testing.assert_allclose(back, [[0, 0], [0, 3], [-5, 0]], rtol=1e-6)


def test_power_of_two_scales(engine):
    src = put(engine, [[448, 1], [-449, 1], [2, 512 - 2.0**-15], [0, 0]], "f32")
    for rounding, expected in ((None, [1, 2, 2]), ("down", [1, 1, 1])):
        _, scale, _ = tw.quantize_dynamic(
            src, axis=0, dtype="f8_e4m3", scale_dtype="e8m0", scale_rounding=rounding
        )
        assert get(scale).tolist() == [*expected, 2.0**-127]


def test_nan_and_infinity_stay_in_their_block():
    x = np.float32([[1, np.nan], [np.inf, 1], [127, -3], [3e38, -3e38]])
    for symmetric in (True, False):
        codes, scale, zero = tw.quantize_dynamic(x, block=(-1,), symmetric=symmetric)
        back = tw.dequantize(codes, scale, zero, block=(-1,))
        assert np.isnan(back[0]).all()
        assert back[1, 0] == np.inf
        np.testing.assert_allclose(back[2:], x[2:], atol=0.3, rtol=0.01)


def test_out_takes_the_codes_or_all_the_results():
    x = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)
    expected = tw.quantize_dynamic(x, block=(32,))
    for _ in range(3):  # the later calls take the shortcut
        codes, scale = np.zeros((5, 64), np.int8), np.zeros((5, 2), np.float32)
        for out in (codes, (codes, scale), (codes, scale, None)):
            found = tw.quantize_dynamic(x, block=(32,), out=out)
            assert found[0] is codes
            assert (found[1] is scale) == (out is not codes)
            assert found[2] is None
            np.testing.assert_equal(found[:2], expected[:2])
        shared = x.copy()
        found = tw.quantize_dynamic(
            shared, block=(32,), out=shared.view(np.int8).reshape(-1)[-320:].reshape(5, 64)
        )
        np.testing.assert_equal(found[:2], expected[:2])

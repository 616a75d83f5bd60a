"""quantize and dequantize agree bit for bit with ONNX's QuantizeLinear and DequantizeLinear."""

import itertools

import numpy as np
import oracle
import pytest
from harness import assert_same, get, put, sample

import tilewise as tw

SHAPE = (70, 3, 141)
# The scale's shape, and how it is laid over the tensor.
GRAINS = {
    "tensor": ((), {}),
    "first axis": ((70,), {"axis": 0}),
    "last axis": ((141,), {"axis": -1}),
    "broadcast": ((3, 1), {}),
    "groups": ((70, 3, 5), {"block": (1, 1, 32)}),
    "odd groups": ((70, 3, 21), {"block": (1, 1, 7)}),
    "2-D blocks": ((3, 3, 3), {"block": (32, 1, 64)}),
    "one block": ((1, 1, 1), {"block": (128, 128, 256)}),
}
STORED = ["s8", "u8", "s4", "u4", "s16", "u16", "s32", "f8_e4m3", "f8_e5m2", "f4_e2m1", "f16"]
SCALES = ["f32", "f32", "f16", "bf16", "f8_e4m3", "f8_e5m2", "e8m0", "f64"]
LAYOUTS = [(None, None), (None, None), (None, "cab"), ("bca", "abc"), ("abC16c", "Abc8a")]


def check(engine, grain, stored, scale_type="f32", zero_type=None, layouts=(None, None)):
    rng, (shape, keywords) = np.random.default_rng(0), GRAINS[grain]
    context, real = (grain, stored, scale_type, zero_type, layouts), "f64" if scale_type == "f64" else "f32"
    scale = oracle.convert(np.asarray(rng.uniform(0.02, 2, shape)), scale_type)
    zero = zero_type and oracle.convert(np.asarray(rng.uniform(-6, 9, shape)), zero_type)
    terms = put(engine, scale, scale_type), zero_type and put(engine, zero, zero_type)
    scale, zero = (None if term is None else oracle.spread(term, SHAPE, **keywords) for term in (scale, zero))

    # Near ties, where multiplying by a reciprocal would round the other way.
    x = np.where(rng.random(SHAPE) < 0.5, rng.integers(-40, 40, SHAPE) / 2 * scale, rng.normal(0, 60, SHAPE))
    x.flat[::97] = np.resize([np.inf, -np.inf, np.nan, 3e38, -3e38, -0.0, 1e-40, 2.0**25], x.flat[::97].size)
    x = oracle.convert(x, "f32")
    packed = tw.quantize(
        put(engine, x, "f32", layouts[0]), *terms, dtype=stored, layout=layouts[1], **keywords
    )
    expected = oracle.quantize(x, scale, zero, stored, real)
    assert_same(get(packed), expected, context, src=x, scale=scale)

    restored = tw.dequantize(packed, *terms, layout=layouts[0], **keywords)
    assert (packed.dtype, restored.dtype) == (stored, "f32")
    exact = oracle.convert(oracle.dequantize(get(packed), scale, zero, real), "f32")
    assert_same(get(restored), exact, context, True, src=expected, scale=scale)


@pytest.mark.parametrize("grain", list(GRAINS))
def test_each_way_to_lay_out_scales(engine, grain):
    check(engine, grain, "u8", zero_type="u8")
    if engine.kind == "cpu" or "groups" in grain:
        check(engine, grain, "s4", "f16")


def test_mixes_of_types_and_layouts(engine):
    cases = list(itertools.product(GRAINS, STORED, SCALES, [None, "stored", "s32", "f32", "f16"], LAYOUTS))
    for grain, stored, scale, zero, layouts in sample(engine, cases, 12, 3):
        check(engine, grain, stored, scale, stored if zero == "stored" else zero, layouts)


@pytest.mark.parametrize("stored", ["f8_e4m3", "f4_e2m1"])
def test_microscaling_formats(engine, stored):
    check(engine, "groups", stored, "e8m0")


def test_numbers_as_scale_and_zero_point(engine):
    x = np.linspace(-40, 40, 1601, dtype=np.float32)
    packed = tw.quantize(put(engine, x, "f32"), 0.1, -7)
    expected = np.clip(np.rint(x / np.float32(0.1)) - 7, -128, 127)
    assert packed.dtype == "s8"
    assert_same(get(packed), expected)
    assert_same(get(tw.dequantize(packed, 0.1, -7)), (expected + 7) * np.float32(0.1))


def test_a_large_zero_point_is_added_exactly(engine):
    x = np.array([1.0, -(2.0**25), 2.0**30, -(2.0**30) - 128])
    for dtype in ("s32", "u32"):
        for zero in (2**25 + 1, 2**30 + 131):
            expected = oracle.quantize(x, np.array(1.0), oracle.number(zero), dtype)
            assert_same(get(tw.quantize(put(engine, x, "f32"), 1.0, zero, dtype=dtype)), expected, dtype)


@pytest.mark.parametrize(
    ("keywords", "expected"), [({"axis": 1}, r"\(5,\)"), ({"block": (2, 2)}, r"\(2, 3\)"), ({}, r"\(4, 5\)")]
)
def test_a_scale_of_the_wrong_shape_is_refused(keywords, expected):
    with pytest.raises(tw.InvalidArguments, match=f"expected.*{expected}"):
        tw.quantize(np.ones((4, 5), np.float32), np.ones((2, 2), np.float32), **keywords)


@pytest.mark.parametrize("shape", [(), (1,), (3, 40)])
def test_a_zero_point_of_one_element_goes_with_a_scalar_scale(shape):
    x, zero = np.full(shape, 6, np.float32), np.array([128], np.uint8)
    for scale in (2.0, np.array(2, np.float32)):
        codes = tw.quantize(x, scale, zero, dtype="u8")
        assert (
            codes.shape == shape and (codes == 131).all() and (tw.dequantize(codes, scale, zero) == 6).all()
        )

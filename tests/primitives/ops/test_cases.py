"""Inputs that have broken other libraries."""

import os

import numpy as np
import oracle
import pytest
from harness import Arena, Tensor, assert_same, dense, get, put, upload

import tilewise as tw
from tilewise import MemoryDesc


def everywhere(engine, function, value, dtype, expected):
    """`value` among ones, at every position of whole vectors and of a tail, and in rows too short for any."""
    usual = get(function(put(engine, [1], dtype)))[0]
    for length in (1, 7, 64, 149):
        chosen = np.eye(length, dtype=bool)
        src = put(engine, np.where(chosen, value, 1), dtype)
        assert_same(get(function(src)), np.where(chosen, expected, usual), length)
        for row in (0, length - 1):
            found = get(function(src.view((1, length), (row, 0))))
            assert_same(found, np.where(chosen[row], expected, usual), length)


def test_quantizing_infinity_saturates(engine):
    for value, expected in ((np.inf, 255), (-np.inf, 0), (3e38, 255)):
        everywhere(engine, lambda x: tw.quantize(x, 1.0, 133, dtype="u8"), value, "f32", expected)


@pytest.mark.parametrize(
    ("value", "source", "target", "expected"),
    [
        (2.0**31, "f32", "s32", 2147483647),
        (464.0, "f32", "f8_e4m3", 448),
        (465.0, "f32", "f8_e4m3", 448),
        (3e10, "f32", "f8_e4m3", 448),
        (1 + 2**-8 + 2**-40, "f64", "bf16", 1.0078125),
    ],
)
def test_conversions(engine, value, source, target, expected):
    everywhere(engine, lambda x: tw.reorder(x, dtype=target), value, source, expected)


def test_transposing_half_bytes(engine):
    result = tw.reorder(put(engine, np.arange(1, 16).reshape(3, 5), "u4"), "ba")
    assert result.tobytes() == bytes.fromhex("61 2b c7 83 4d e9 a5 0f")


@pytest.mark.parametrize("name", ["gelu_erf", "gelu_tanh"])
def test_gelu_of_infinities(engine, name):
    everywhere(engine, lambda x: tw.eltwise(name, x), np.inf, "f32", np.inf)
    everywhere(engine, lambda x: tw.eltwise(name, x), -np.inf, "f32", 0)


def with_post_op(post_op):
    def run(src):
        op = tw.Reorder(src.desc, attr=tw.Attr(post_ops=[post_op]))
        dst = src.engine.create_memory(op.dst)
        src.engine.primitive_desc(op).create().execute(src, dst=dst)
        return dst

    return run


NAN_KEEPERS = {
    "relu": lambda x: tw.eltwise("relu", x),
    "clip": lambda x: tw.eltwise("clip", x, 0.0, 6.0),
    "min": lambda x: tw.binary("min", x, 0.5),
    "max": lambda x: tw.binary("max", x, 0.5),
    "min, second": lambda x: tw.binary("min", 0.5, x),
    "max, second": lambda x: tw.binary("max", 0.5, x),
    "relu post-op": with_post_op(tw.PostOp.eltwise("relu")),
    "clip post-op": with_post_op(tw.PostOp.eltwise("clip", 0.0, 6.0)),
    "min post-op": with_post_op(tw.PostOp.binary("min", 0.5)),
    "max post-op": with_post_op(tw.PostOp.binary("max", 0.5)),
}


@pytest.mark.parametrize("name", list(NAN_KEEPERS))
def test_nan_propagates(engine, name):
    everywhere(engine, NAN_KEEPERS[name], np.nan, "f32", np.nan)


def test_nan_in_the_padding_of_a_scaled_source(engine):
    shape = (1, 17, 9, 5)
    values = np.arange(765.0).reshape(shape)
    src, dst = put(engine, values, "f32", "aBcd16b"), put(engine, np.full(shape, np.nan), "f32", "aBcd4b")
    assert np.isnan(np.frombuffer(src.tobytes(), np.float32)).sum() == 15 * 45
    expected = np.pad(values / 2, ((0, 0), (0, 3), (0, 0), (0, 0))).reshape(5, 4, 9, 5).transpose(0, 2, 3, 1)
    tw.dequantize(src, 0.5, out=dst)
    assert dst.tobytes() == expected.astype(np.float32).tobytes()


def test_a_system_that_reports_no_cache(engine, monkeypatch):
    sysconf = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: 0 if "CACHE" in str(name) else sysconf(name))
    shape = (2, 19, 6, 7)
    src, dst = dense(shape, "f32", values=np.arange(1596.0).reshape(shape)), dense(shape, "f32", "aBcd16b")
    for found, context in Arena([src], dst).results(engine, tw.Reorder(src.desc, dst.desc)):
        assert_same(found, src.codes, context)


def test_an_empty_reorder(engine):
    result = tw.reorder(put(engine, np.ones((0, 16, 8, 8)), "f32"), "nChw16c")
    assert (result.shape, result.tobytes()) == ((0, 16, 8, 8), b"")


@pytest.mark.huge
def test_quantizing_more_elements_than_32_bits_count(engine):
    rows, period = 2**31 // 251 + 3, np.arange(251, dtype=np.uint8)
    src = engine.create_memory(MemoryDesc((rows, 251), "u8"))
    tw.reorder(
        engine.create_memory(MemoryDesc(src.shape, "u8", strides=(0, 1)), upload(engine, period)), out=src
    )
    tw.quantize(src, 2.0, 3, out=src)
    expected, slab = (np.rint(period / 2) + 3).astype(np.uint8), np.empty((1 << 18, 251), np.uint8)
    for start in range(0, rows, len(slab)):
        part = slab[: rows - start]
        assert (tw.reorder(src.view(part.shape, (start, 0)), out=part) == expected).all(), start


def test_a_reversed_source(engine):
    for length in (1, 3, 16, 17, 149):
        a = np.arange(5.0 * length, dtype=np.float32).reshape(5, length)
        assert_same(tw.reorder(a[:, ::-1]), a[:, ::-1])
        offsets = oracle.strided_offsets(a.shape, (length, -1), length - 1)
        src = Tensor(MemoryDesc(a.shape, "f32", strides=(length, -1)), offsets, codes=a.view(np.uint32))
        for found, context in Arena([src], dense(a.shape, "f32")).results(engine, tw.Reorder(src.desc)):
            assert_same(found, src.codes, context)


def test_a_broadcast_output_is_refused(engine):
    row = put(engine, [7.0] * 5, "f32")
    out = engine.create_memory(MemoryDesc((4, 5), "f32", strides=(0, 1)), row)
    with pytest.raises(tw.InvalidArguments, match="overlaps itself"):
        tw.reorder(put(engine, np.ones((4, 5)), "f32"), out=out)
    assert (get(row) == 7).all()


def test_adding_the_transpose_in_place(engine):
    values = np.arange(10000.0).reshape(100, 100)
    x = put(engine, values, "f32")
    tw.binary("add", x, engine.create_memory(MemoryDesc(x.shape, "f32", "ba"), x), out=x)
    assert get(x).sum() == 99990000
    assert_same(get(x), values + values.T)


def test_concat_of_601_inputs(engine):
    values = np.arange(3.0 * 1801).reshape(3, -1)
    whole, ends = put(engine, values, "f32"), np.cumsum([0, *(1 + n % 5 for n in range(601))]).tolist()
    srcs = [whole.view((3, ends[n + 1] - ends[n]), (0, ends[n])) for n in range(601)]
    assert_same(get(tw.concat(srcs, 1)), values)
    (stage,) = tw.Concat([src.desc for src in srcs], 1).plan.stages
    assert len(stage.map_tasks) == 1


def test_a_wide_integer_result_takes_the_same_path_as_a_narrow_one(engine):
    shape, rng = (1, 256, 64, 64), np.random.default_rng(0)
    x, factors = rng.integers(-128, 128, shape, np.int8), rng.normal(0, 50, (256, 1, 1)).astype(np.float32)
    a, b = engine.create_memory(MemoryDesc(shape, "s8")), put(engine, factors, "f32")
    tw.reorder(x, out=a)
    wide, narrow = (tw.Binary("mul", a.desc, b.desc, MemoryDesc(shape, dtype)) for dtype in ("s32", "s8"))
    assert engine.primitive_desc(wide).name == engine.primitive_desc(narrow).name
    assert "reference" not in engine.primitive_desc(wide).name
    assert len(wide.plan.stages) == 1
    assert tw.binary("mul", a, b, dtype="s32").tobytes() == np.rint(x * factors).astype(np.int32).tobytes()


def test_a_fused_add_is_one_pass_of_the_same_implementation(engine):
    values = np.random.default_rng(0).integers(-99, 99, (3, 1, 1024)).astype(float)
    a, b, c = (put(engine, part, "f32") for part in values)
    fused = tw.Binary("mul", a.desc, b.desc, attr=tw.Attr(post_ops=[tw.PostOp.binary("add", c.desc)]))
    pd, dst = engine.primitive_desc(fused), engine.create_memory(fused.dst)
    assert pd.name == engine.primitive_desc(tw.Binary("mul", a.desc, b.desc)).name
    assert [[len(sweep.boxes) for sweep in stage.map_tasks] for stage in fused.plan.stages] == [[1]]
    pd.create().execute(a, b, c, dst=dst)
    assert_same(get(dst), values[0] * values[1] + values[2])


def test_partial_blocks_of_scales(engine):
    rng = np.random.default_rng(0)
    weights = rng.integers(0, 0x7F, (7168, 576), np.uint8).view(oracle.FLOATS["f8_e4m3"].numpy)
    scales = rng.uniform(0.5, 2, (56, 5)).astype(np.float32)
    src = tw.reorder(weights, out=engine.create_memory(MemoryDesc(weights.shape, "f8_e4m3")))
    result = tw.dequantize(src, put(engine, scales, "f32"), block=(128, 128))
    expected = weights.astype(np.float32) * scales.repeat(128, 0).repeat(128, 1)[:, :576]
    assert_same(np.frombuffer(result.tobytes(), np.float32), expected.ravel())

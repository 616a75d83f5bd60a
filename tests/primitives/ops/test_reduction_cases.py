"""Inputs on which other libraries' reductions have gone wrong, and rows of every kind of length."""

import math
import operator

import numpy as np
import oracle
import pytest
import row_oracle
import support
from harness import assert_all, assert_same, get, put
from numpy import inf, nan

import tilewise as tw

D = tw.MemoryDesc


def reduced(engine, name, values, dtype="f32", *axis, **options):
    return get(tw.reduce(name, put(engine, values, dtype), *axis, **options))


def repeated(engine, value, shape, dtype):
    """A tensor of one value that takes no memory."""
    return engine.create_memory(D(shape, dtype, strides=[0] * len(shape)), put(engine, [value], dtype))


def test_long_sums_do_not_stall(engine):
    ones = tw.reorder(repeated(engine, 1, (20_000_000, 2), "f32"))
    assert get(tw.reduce("sum", ones, 0)).tolist() == [2e7, 2e7]
    assert reduced(engine, "mean", np.ones(100_000), "f16") == 1
    assert reduced(engine, "sum", np.ones(1000), "bf16") == 1000


@pytest.mark.parametrize("filler", [0, 200])
def test_nan_wins_and_the_first_of_equals(engine, filler):
    rows = np.array([[3, nan, 1, 5, nan], [2, 7, 7, -1, -1], [-0.0, 0, 0, -0.0, 0], [-inf] * 5])
    rows = np.concatenate([rows, np.repeat(rows[:, 3:4], filler, 1)], 1)
    assert_same(reduced(engine, "max", rows, "f32", 1), np.array([nan, 7, 0, -inf]), signed_zeros=False)
    assert reduced(engine, "argmax", rows, "f32", 1).tolist() == [1, 1, 0, 0]
    assert reduced(engine, "argmin", rows, "f32", 1).tolist() == [1, 3, 0, 0]


def test_opposite_zeros_give_the_same_bits_in_any_order():
    for row in ([0.0, -0.0], [-0.0, 0.0]):
        signs = [np.signbit(tw.reduce(name, np.float32(row * 20))) for name in ("min", "max", "sum")]
        assert signs == [True, False, False]


def test_an_empty_axis(engine):
    found = {
        name: reduced(engine, name, np.zeros((3, 0)), "f32", 1) for name in ("sum", "prod", "mean", "all")
    }
    for name, expected in (("sum", 0.0), ("prod", 1.0), ("mean", nan), ("all", 1)):
        assert found[name].shape == (3,)
        assert_same(found[name], np.array(expected), name)


def test_empty_tensors_work_wherever_they_have_an_answer():
    none = np.zeros((3, 0), np.float32)
    assert tw.reduce("logsumexp", none, 1).tolist() == [-inf] * 3
    assert np.isnan(tw.reduce("var", none))
    assert tw.reduce("max", none, 0).shape == tw.reduce("max", none.T, block=(2, -1)).shape[:1] == (0,)
    assert tw.softmax(none).shape == tw.layer_norm(none).shape == tw.rms_norm(none, axis=0).shape == (3, 0)
    codes, scale, _ = tw.quantize_dynamic(none, block=(-1,))
    assert codes.shape == (3, 0)
    assert (scale > 0).all()
    assert tw.fuse(lambda x, y: y + np.exp(x).sum(1))(none, np.ones(3, np.float32)).tolist() == [1, 1, 1]


def test_a_row_has_the_same_bits_in_any_batch(engine):
    batch = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
    batch[77] = 2**24, 1, 1, -(2**24)
    alone = reduced(engine, "sum", batch[77])
    assert (
        alone == reduced(engine, "sum", batch, "f32", 1)[77] == row_oracle.in_pairs(operator.add, batch[77])
    )


def test_softmax_keeps_what_is_small_and_gives_limits(engine):
    rows = [[90, 2, -2], [-inf] * 3, [inf, 5, inf], [1, nan, 2], [-inf, 3, -inf]]
    expected = [[1, 6.0546e-39, 1.1089e-40], [0, 0, 0], [0.5, 0, 0.5], [nan] * 3, [0, 1, 0]]
    np.testing.assert_allclose(get(tw.softmax(put(engine, rows, "f32"))), expected, rtol=5e-5)
    rows = [[20, 0], [-inf, -inf], [inf, inf], [inf, 0]]
    expected = [[-2.0612e-9, -20], [-inf, -inf], [-math.log(2)] * 2, [0, -inf]]
    np.testing.assert_allclose(get(tw.softmax(put(engine, rows, "f32"), log=True)), expected, rtol=5e-5)


def test_norms_neither_cancel_nor_overflow(engine):
    found = get(tw.layer_norm(put(engine, [40000, 40001, 40002, 40003], "f32")))
    np.testing.assert_allclose(found, [-1.3416354, -0.4472118, 0.4472118, 1.3416354], rtol=2e-7)
    found = get(tw.rms_norm(put(engine, [8000, -8000, 4000, 0], "f16")))
    assert found.tolist() == np.float16([4 / 3, -4 / 3, 2 / 3, 0]).tolist()


def test_a_large_mean_costs_a_variance_and_a_layer_norm_nothing():
    x = (np.random.default_rng(0).normal(size=(3, 70_001)) + 1e6).astype(np.float32)
    x[2, 0] = 0
    exact = x.astype(float)
    np.testing.assert_allclose(tw.reduce("var", x, 1, ddof=1), exact.var(1, ddof=1), rtol=1e-6)
    centred = (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True)
    np.testing.assert_allclose(tw.layer_norm(x, eps=0), centred, rtol=1e-6, atol=1e-6)
    assert tw.reduce("std", np.int32([2_000_000_001, 2_000_000_003])) == 1
    assert tw.reduce("var", np.int64([-1, 1]) + 1_700_000_000_000_000_000) == 1
    assert tw.layer_norm(np.int32([0, 2]) + 2**30, eps=0).tolist() == [-1, 1]
    np.testing.assert_allclose(
        tw.softmax(np.int32([0, 1]) + 2**30), tw.softmax(np.float32([0, 1])), rtol=3e-7
    )


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_layer_norm_of_short_floats_sees_one_step_in_a_flat_row(engine, dtype):
    rows = np.full((2, 3001), 1000.0)
    rows[1, 7] += oracle.ulp(np.array(1000.0), dtype)
    found = get(tw.layer_norm(put(engine, rows, dtype), eps=2**-40))
    exact, _ = row_oracle.normalized("layer_norm", rows, (1,), 2**-40, 0)
    assert_all(row_oracle.within(found, exact, abs(exact) * 1e-5, dtype), dtype, found=found, exact=exact)


def test_a_norm_spans_the_range_of_its_type():
    for size in (1e30, 1e-30):
        np.testing.assert_allclose(
            tw.reduce("norm", np.float32([3, 4]) * np.float32(size)), 5 * size, rtol=2e-7
        )


def test_integer_sums_are_exact_and_only_the_total_saturates(engine):
    top = 2**63 - 1
    rows = [[top, top, -top, 0], [top, 1, 1, 1], [-top, -top, 5, 0], [2**53, 1, 0, 0]]
    assert reduced(engine, "sum", rows, "s64", 1).tolist() == [top, top, -top - 1, 2**53 + 1]


def test_padding_never_counts(engine):
    exps = tw.fuse(lambda x: np.exp(x).sum())
    assert get(exps(put(engine, np.zeros(3), "f32", "A16a"))) == 3
    zero = put(engine, [0], "f32")
    assert (
        get(
            tw.fuse(lambda x, pad: np.concatenate([pad, np.exp(x), pad]).sum())(
                put(engine, [0] * 3, "f32"), zero
            )
        )
        == 3
    )


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((5001, 3), 1),
        ((3, 150_000), 1),
        ((1, 4096), 1),
        ((9001, 70), 0),
        ((1_200_007,), 0),
        ((700, 900), None),
    ],
)
def test_every_shape_of_the_problem(engine, shape, axis):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    sizes = row_oracle.block_of(shape, axis)
    pairs, _ = row_oracle.each_row(lambda row: (row_oracle.in_pairs(operator.add, row), 0), x, sizes)
    axes = tuple(dim for dim, size in enumerate(sizes) if size is None)
    exact, error = row_oracle.softmax(x, axes, False, 2**-24)
    everything = tw.fuse(lambda x: (x.sum(axis, keepdims=True), x.argmax(axis), tw.softmax(x, axis)))
    for layout in ("ab", "ba") if len(shape) == 2 and engine.kind != "opencl" else (None,):
        total, place, shares = map(support.fetch, everything(support.put(engine, x, layout)))
        assert total.tobytes() == pairs.astype(np.float32).tobytes()
        assert place.tolist() == x.argmax(axis).tolist()
        assert_all(abs(shares - exact) <= error, (shape, layout), found=shares, exact=exact)


@pytest.mark.huge
def test_one_row_past_two_to_the_31(engine):
    count = 2**31 + 1003
    row = tw.reorder(repeated(engine, 1, (count,), "u8"))
    tw.reorder(np.uint8([9]), out=row.view((1,), (count - 2,)))
    assert [get(tw.reduce(name, row)) for name in ("sum", "argmax", "max")] == [count + 8, count - 2, 9]
    assert get(tw.reduce("sum", row, dtype="f32")) == np.float32(count + 8)
    np.testing.assert_allclose(get(tw.reduce("var", row)), 64 / count, rtol=1e-5)


def test_scales_and_post_ops(engine):
    codes, scales = support.sample((6, 64), np.int8), np.float32([[0.5, 0.25]] * 6)
    real, extra = codes * scales.repeat(32, 1), support.sample((6,))
    src, grouped = D(codes.shape, "s8"), tw.Scale(D(scales.shape, "f32"), block=(32,))
    post_ops = [tw.PostOp.binary("add", D((6,), "f32")), tw.PostOp.eltwise("relu"), tw.PostOp.sum(2.0)]
    op = tw.Reduction("sum", src, 1, D((6,), "f32"), tw.Attr(src=grouped, post_ops=post_ops))
    dst = support.put(engine, extra)
    inputs = [support.put(engine, each) for each in (codes, scales, extra)]
    engine.primitive_desc(op).create().execute(*inputs, dst=dst)
    support.assert_same(dst, np.maximum(real.sum(1) + extra, 0) + 2 * extra)

    for op, exact in (
        (
            tw.Softmax(src, attr=tw.Attr(src=grouped, dst=tw.Scale(1 / 127))),
            row_oracle.softmax(real, (1,), False, 0)[0] * 127,
        ),
        (
            tw.Normalization("rms_norm", src, attr=tw.Attr(src=grouped, dst=tw.Scale(0.02))),
            row_oracle.normalized("rms_norm", real, (1,), 1e-6, 0)[0] / 0.02,
        ),
    ):
        assert len(op.plan.stages) == 1
        dst = engine.create_memory(op.dst)
        engine.primitive_desc(op).create().execute(*inputs[:2], dst=dst)
        assert op.dst.dtype == "s8"
        assert abs(support.fetch(dst) - exact.clip(-128, 127)).max() <= 0.501


def test_a_result_may_lie_on_its_source(engine):
    x = np.random.default_rng(0).normal(size=(9, 1001)).astype(np.float32)
    memory = support.put(engine, x)
    expected = support.fetch(tw.softmax(memory))
    support.assert_same(tw.softmax(memory, out=memory), expected)
    memory = support.put(engine, x)
    support.assert_same(
        tw.reduce("max", memory, 1, keepdims=True, out=memory.view((9, 1), (0, 0))), x.max(1, keepdims=True)
    )


@pytest.mark.parametrize("shape", [(41, 3, 192), (37, 5, 49), (11, 16, 160)])
def test_rows_of_many_runs_have_the_bits_of_one(shape):
    x = np.random.default_rng(0).normal(3, 1, shape).astype(np.float32)
    flat = x.transpose(1, 0, 2).reshape(shape[1], -1)
    assert tw.reduce("sum", x, (0, 2)).tolist() == [row_oracle.in_pairs(operator.add, row) for row in flat]
    for layout in ("abc", "acb", "aBc16b"):
        source = tw.reorder(x, layout)
        assert np.from_dlpack(tw.reduce("var", source, (0, 2))).tolist() == tw.reduce("var", flat, 1).tolist()
    assert tw.softmax(x, (0, 2)).transpose(1, 0, 2).tobytes() == tw.softmax(flat).tobytes()


def test_two_empty_sums_are_both_zero():
    empty = np.zeros(0, np.int64)
    outs = np.full((), 7), np.full((), 7)
    tw.fuse(lambda a, b: (a.sum(), b.sum()))(empty, empty.copy(), out=outs)
    assert outs == (0, 0)

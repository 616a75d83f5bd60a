"""Scans and rolling windows as users meet them: in fused functions, as descriptors, and with bad input."""

import pickle

import numpy as np
import pytest
from harness import Arena, dense, preferring
from support import assert_same, fetch, put, sample

import tilewise as tw

CPU, D = tw.engine("cpu"), tw.MemoryDesc
X = sample((13, 70))


def cumsum(x, axis=-1, **options):
    return tw.scan("sum", x, axis, **options)


def moving_sum(x, window=5):
    return tw.rolling("sum", x, window, min_count=1)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: abs(cumsum(x * x - 1)) + x, 1),
        (lambda x: moving_sum(x * 2) - x, 1),
        (lambda x: (cumsum(x), tw.scan("max", x) - x), 1),
        (lambda x: (moving_sum(x), tw.rolling("max", x, 5)), 1),
        (lambda x: cumsum(np.concatenate([x, -x])[::-1].T, 0), 1),
        (lambda x: cumsum(cumsum(x)), 2),
        (lambda x: cumsum(x) - cumsum(x, reverse=True), 2),
        (lambda x: moving_sum(x) - moving_sum(x, 9), 2),
        (lambda x: cumsum(x) - x.sum(1, keepdims=True), 2),
        (lambda x: cumsum(np.pad(x, ((0, 0), (1, 2)))), 2),
    ],
)
def test_work_around_a_scan_is_fused_with_it(function, kernels):
    fused = tw.fuse(function)
    with preferring(CPU, "reference"):
        np.testing.assert_equal(fused(X), function(X))
        assert len(fused.compile(X).kernels) == kernels


INSIDE = {
    "a lookup in a sum": lambda t, i: t[i].sum(1),
    "a lookup in a scan": lambda t, i: cumsum(t[i]),
    "a lookup in a window": lambda t, i: moving_sum(t[i]),
    "a search and a counter": lambda t, i: (np.searchsorted(t, i) * np.arange(37, like=i)).max(1),
}


@pytest.mark.parametrize("name", INSIDE)
def test_lookups_along_ragged_rows_read_nothing_beside_their_tables(name):
    function, table, picks = INSIDE[name], np.sort(sample(41)), sample((5, 37), np.int32)
    fused, expected = tw.fuse(function), function(table, picks)
    assert len(fused.compile(table, picks).kernels) == 1
    inputs = [dense(table.shape, "f32", values=table), dense(picks.shape, "s32", values=picks)]
    for fence in ("before", "after"):
        arena = Arena(inputs, dense(expected.shape, "f32"), fence)
        codes = arena.call(CPU, lambda *args, dst: fused(*args, out=dst), name)
        assert_same(codes.view(np.float32), expected.astype(np.float32))


def test_a_result_may_lie_on_its_source(quick_engine):
    for function in (cumsum, lambda x, out=None: tw.rolling("sum", x, 5, min_count=1, out=out)):
        memory = put(quick_engine, X)
        assert_same(function(memory, out=memory), function(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: cumsum(x * 2**22) // 4,
        lambda x: cumsum(x * x, reverse=True),
        lambda x: tw.scan("prod", x) >> 8,
        lambda x: tw.scan("max", x * x) // 3,
        lambda x: moving_sum(x * x),
    ],
)
def test_an_overflow_that_is_used_raises(function):
    fused, x = tw.fuse(function), np.ones(50, np.int64)
    with preferring(CPU, "reference"):
        x[[17, 30]] = 2**20
        assert_same(fused(x), function(x))
        x[[17, 30]] = 2**40
        with pytest.raises(OverflowError, match="an integer intermediate does not fit"):
            fused(x)


def test_one_prefix_that_overflows_is_enough(quick_engine):
    x = np.zeros(50, np.int64)
    x[[17, 18, 19]] = 2**62, 2**62, -(2**62)
    with pytest.raises(OverflowError):
        fetch(tw.fuse(lambda x: cumsum(x) // 2)(put(quick_engine, x)))
    with preferring(CPU, "reference"):
        assert_same(tw.fuse(lambda x: cumsum(x + 0 * x) & 255)(x + 1), np.arange(1, 51))


def test_the_descriptor_is_a_value_with_attributes(engine):
    codes, scales = sample((6, 64), np.int8), np.float32([[0.5, 0.25]] * 6)
    post_ops = [tw.PostOp.binary("add", D((64,), "f32")), tw.PostOp.eltwise("relu"), tw.PostOp.sum(2.0)]
    attr = tw.Attr(src=tw.Scale(D(scales.shape, "f32"), block=(32,)), post_ops=post_ops)
    op = tw.Scan("sum", D(codes.shape, "s8"), 0, D(codes.shape, "f32"), attr, reverse=True)
    assert op == pickle.loads(pickle.dumps(op)) == eval(repr(op), vars(tw))
    assert op != tw.Scan("sum", op.src, 0, op.dst, attr) and len(op.plan.stages) == 1
    bias, before = sample(64), sample(codes.shape, seed=1)
    dst = put(engine, before)
    engine.primitive_desc(op).create().execute(*(put(engine, x) for x in (codes, scales, bias)), dst=dst)
    totals = (codes * scales.repeat(32, 1))[::-1].cumsum(0)[::-1]
    assert_same(dst, np.maximum(totals + bias, 0) + 2 * before)


def test_a_growing_row_or_batch_is_replayed(plannings):
    x = sample((300, 3000))
    for part in [x[:3, :length] for length in range(1, 3000, 13)] + [x[:rows, :70] for rows in range(300)]:
        totals = part.cumsum(1)
        assert_same(cumsum(part.copy()), totals)
        totals[:, 20:] -= totals[:, :-20].copy()
        assert_same(moving_sum(part.copy(), 20), totals)
    assert len(plannings) < 60, "of 1062 calls"


def test_a_count_is_exact_in_a_window_that_f32_cannot_count():
    x = np.zeros(2**24 + 1, np.float16)
    assert np.flatnonzero(tw.rolling("max", x, len(x)) == 0).tolist() == [2**24]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda out: tw.scan("mean", X, out=out), "unknown scan 'mean'; the scans are sum prod min max"),
        (lambda out: tw.scan("wrapping_sum", X, out=out), "unknown scan"),
        (lambda out: cumsum(X, 2, out=out), "axis 2 is out of range for rank 2"),
        (lambda out: cumsum(X, None, out=out), "axis must be an integer"),
        (lambda out: cumsum(X, -1.0, out=out), "axis must be an integer"),
        (lambda out: cumsum(X, reverse="no", out=out), "reverse"),
        (lambda out: cumsum(X.T, out=out), r"has shape \(13, 70\), but the result has \(70, 13\)"),
        (lambda out: cumsum(np.array(1.0)), "out of range for rank 0"),
        (lambda out: cumsum(2.0), "must be an array"),
        (lambda out: tw.rolling("median", X, 3, out=out), "unknown rolling reduction 'median'.*std"),
        (lambda out: tw.rolling("sum", X, 0, out=out), "tw.rolling: window must be from 1"),
        (lambda out: tw.rolling("sum", X, 2**31, out=out), "window must be from 1"),
        (lambda out: tw.rolling("sum", X, 3.0, out=out), "window must be an integer"),
        (lambda out: tw.rolling("sum", X, 3, 2, out=out), "axis 2 is out of range"),
        (lambda out: tw.rolling("sum", X, 3, min_count=4, out=out), "min_count must be from 0 to the window"),
        (lambda out: tw.rolling("sum", X, 3, min_count=-1, out=out), "min_count must be from 0"),
        (lambda out: tw.rolling("sum", X, 3, min_count=np.int64(4), out=out), "min_count must be from 0"),
        (lambda out: tw.rolling("sum", X, 3, min_count=1.5, out=out), "min_count must be an integer"),
        (lambda out: tw.rolling("sum", X, 3, min_count=X, out=out), "numbers, not tensors"),
        (lambda out: tw.rolling("sum", X, 3, ddof=1, out=out), "sum takes no ddof"),
        (lambda out: tw.rolling("var", X, 3, ddof=-1, out=out), "ddof must be a count"),
        (lambda out: tw.rolling("var", X, 3, ddof=np.nan, out=out), "ddof must be a count"),
        (lambda out: tw.rolling("sum", 2.0, 3), "must be a"),
        (lambda out: tw.fuse(lambda x, n: tw.rolling("sum", x, n))(X, 3), "window must be an integer"),
    ],
)
def test_bad_requests_are_refused_by_name(call, words):
    out = np.full_like(X, 7)
    cumsum(X, out=out.copy())  # so that a shortcut is there to be wrongly taken
    tw.rolling("sum", X, 5, out=out.copy())
    with pytest.raises(tw.Error, match=words):
        call(out)
    assert (out == 7).all()

"""Scatters as users and front ends meet them: their checks, their cost, and their place in a graph."""

import numpy as np
import pytest
from forcing import STRATEGIES, strategy
from harness import preferring
from row_graphs import CallableGraph
from support import assert_same, fetch, peak_bytes, put, sample

import tilewise as tw
from tilewise.memory.dtypes import F32
from tilewise.primitives import ops

CPU = tw.engine("cpu")
X, PICKS = sample((9, 4)), np.array([3, -1, 3])


@pytest.mark.parametrize("way", STRATEGIES)
@pytest.mark.parametrize("name", ["set", "sum", "max"])
def test_the_cpu_writes_nothing_if_an_index_is_out_of_range(name, way):
    dst = X.copy()
    with strategy(way), preferring(CPU, "reference"):
        for bad in (np.int64(9), np.int8(-10), np.int64(-(2**63)), np.uint64(2**64 - 1)):
            picks = np.zeros(40, bad.dtype)
            picks[-1] = bad
            for indices in (picks, int(bad)):
                with pytest.raises(IndexError, match="out of range for axis 0, whose extent is 9"):
                    tw.scatter(name, dst, indices, 99.0)
    assert_same(dst, X)


@pytest.mark.parametrize(("name", "extent"), [("set", 9), ("max", 9), ("max", 999)])
def test_an_index_out_of_range_is_reported_and_writes_nowhere(engine, name, extent):
    picks = np.ones(40, np.int64)
    picks[[3, 4, 39]] = extent, -extent - 1, 2**62
    whole = put(engine, np.zeros(3 * extent, np.float32))
    with pytest.raises(IndexError, match=f"out of range for axis 0, whose extent is {extent}"):
        fetch(tw.scatter(name, whole.view((extent,), (extent,)), put(engine, picks), 5.0))
    assert np.flatnonzero(fetch(whole)).tolist() == ([] if engine is CPU else [extent + 1])


@pytest.mark.parametrize("name", ["set", "sum"])
@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0)])
def test_indices_are_checked_even_if_there_is_nothing_to_write(quick_engine, name, shape):
    dst = put(quick_engine, np.zeros(shape, np.float32))
    assert tw.scatter(name, dst, put(quick_engine, np.zeros(0, np.int64)), 1.0) is dst
    with pytest.raises(IndexError, match=f"whose extent is {shape[0]}"):
        tw.scatter(name, dst, put(quick_engine, np.full(4, 2)), 1.0)
        quick_engine.stream.synchronize()


@pytest.mark.parametrize("name", ["set", "sum", "max"])
def test_the_cost_follows_the_updates_and_not_the_destination(name):
    dst, src = np.zeros((20_000, 256), np.float32), sample((3, 256)) + 30
    assert peak_bytes(lambda: tw.scatter(name, dst, PICKS, src)) < 4 * len(dst) + 40 * src.nbytes
    assert np.flatnonzero(dst.any(1)).tolist() == [3, len(dst) - 1]


def test_every_operand_may_be_the_destination(quick_engine):
    picks = np.random.default_rng(0).integers(0, 300, 300)
    expected, memory = picks.copy(), put(quick_engine, picks)
    for target in picks:
        expected[target] = target
    assert_same(tw.scatter("set", memory, memory, memory), expected)


def test_the_padding_of_blocked_updates_is_not_scattered(engine):
    picks, src, expected = np.arange(10).reshape(5, 2) % 3, sample((5, 2)) + 30, np.full(3, 99, np.float32)
    dst = put(engine, expected)
    np.minimum.at(expected, picks, src)
    assert_same(tw.scatter("min", dst, put(engine, picks, "Ab4a"), put(engine, src, "Ab4a")), expected)


@pytest.mark.parametrize("way", STRATEGIES)
@pytest.mark.parametrize("dtype", [np.int8, np.float16])
@pytest.mark.parametrize(("name", "ufunc"), [("sum", np.add), ("min", np.minimum), ("max", np.maximum)])
def test_a_computed_destination_is_not_narrowed(name, ufunc, dtype, way):
    x, src = np.array([99, -97, 5, 3], dtype), np.array([7, 7, 7, 7], dtype)
    graph, picks, expected = CallableGraph(CPU, F32), np.array([0, 1, 2, 2]), x.astype(float) ** 3
    old, indices, terms = map(graph.tensor, (x, picks, src))
    new = ops.scatter(name, ops.binary("mul", old, ops.binary("mul", old, old)), indices, terms)
    ufunc.at(expected, picks, src)
    with strategy(way), preferring(CPU, "reference"):
        assert_same(*graph.run([ops.convert(new, F32)]), expected.astype(np.float32))


def test_new_shapes_are_replayed_and_checked(plannings):
    for rows in range(20, 400, 3):
        for count in (7, 3 * rows):
            dst, src = sample((rows, 4)), sample((count, 4), seed=1)
            picks, expected = np.random.default_rng(rows).integers(-rows, rows, count), dst.copy()
            np.add.at(expected, picks, src)
            assert_same(tw.scatter("sum", dst, picks, src), expected)
            picks[-1] = rows
            with pytest.raises(IndexError, match=f"index {rows} "):
                tw.scatter("sum", dst, picks, src)
    assert len(plannings) < 40, "of 254 shapes"


@pytest.mark.parametrize("way", STRATEGIES)
@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_a_wrapping_sum_over_two_axes_leaves_out_what_is_not_checked(way, dtype):
    rng = np.random.default_rng(0)
    dst, src = (rng.integers(0, np.iinfo(dtype).max, shape, dtype) for shape in ((5, 3, 4), (60, 3)))
    rows, columns = rng.integers(-2, 7, 60), rng.integers(-1, 5, 60)
    graph = CallableGraph(CPU)
    old, terms, i, k = map(graph.tensor, (dst, src, rows, columns))
    new = ops.scatter_into("wrapping_sum", old, {0: i, 2: k}, 0, terms, from_end=False, checks=False)
    inside = (rows >= 0) & (rows < 5) & (columns >= 0) & (columns < 4)
    np.add.at(dst, (rows[inside], slice(None), columns[inside]), src[inside])
    with strategy(way), preferring(CPU, "reference"):
        assert_same(*graph.run([new], updated=[0]), dst)


@pytest.mark.parametrize(("dst", "src"), [(X, 1), (X > 0, True), (X.astype(int), 1.5)])
def test_only_integers_wrap(dst, src):
    with pytest.raises(tw.InvalidArguments, match="only integers wrap"):
        ops.scatter_into("wrapping_sum", CallableGraph(CPU).tensor(dst), {0: 3}, 0, src)


def test_readers_of_the_old_value_see_no_write_of_a_chain(quick_engine):
    graph = CallableGraph(quick_engine)
    old, picks = graph.tensor(X), graph.tensor(np.array([3, 0, 8]))
    first = ops.scatter("set", old, picks, ops.take(ops.flip(old, [0]), picks))
    second = ops.scatter("set", first, 3, ops.take(old, 0))
    found = graph.run([second, ops.binary("sub", second, old)], updated=[0])
    expected = X[[8, 1, 2, 0, 4, 5, 6, 7, 0]]
    assert found[0] is graph.operands[0]
    np.testing.assert_equal([fetch(each) for each in found], [expected, expected - X])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda dst: tw.scatter("add", dst, PICKS, 1.0), "unknown scatter 'add'.*set sum min max"),
        (lambda dst: tw.scatter("wrapping_sum", dst, PICKS, 1), "unknown scatter"),
        (lambda dst: tw.scatter("set", dst, PICKS, 1.0, 2), "axis 2 is out of range for rank 2"),
        (lambda dst: tw.scatter("set", dst, PICKS, 1.0, 0.0), "axis must be an integer"),
        (lambda dst: tw.scatter("set", dst, PICKS * 1.0, 1.0), "tw.scatter: indices must be integers"),
        (lambda dst: tw.scatter("set", dst, 1.0, 1.0), "indices must be integers"),
        (lambda dst: tw.scatter("set", dst, PICKS > 0, 1.0), "indices must be integers, not bool"),
        (lambda dst: tw.scatter("set", dst, PICKS, X), r"src has shape \(9, 4\); expected \(3, 4\)"),
        (lambda dst: tw.scatter("set", dst, PICKS, X[None, :3]), "src has shape"),
        (lambda dst: tw.scatter("set", dst[0, 0, ...], 0, 1.0), "out of range for rank 0"),
        (lambda dst: tw.scatter("set", 2.0, PICKS, 1.0), "a float is not an array"),
        (lambda dst: tw.scatter("set", None, PICKS, 1.0), "dst: a NoneType is not an array"),
        (lambda dst: tw.scatter("set", np.broadcast_to(dst, dst.shape), PICKS, 1.0), "it is read-only"),
        (lambda dst: tw.scatter("sum", dst, np.broadcast_to(0, 2**31), 1.0), "over the limit"),
    ],
)
def test_bad_requests_are_refused_by_name(call, words):
    dst = X.copy()
    tw.scatter("set", X.copy(), PICKS, 1.0)  # so that a shortcut is there to be wrongly taken
    with pytest.raises(tw.Error, match=words):
        call(dst)
    assert_same(dst, X)

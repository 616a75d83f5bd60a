"""Scatters inside fused functions and graphs, which write their arguments in place."""

import pickle
import random

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, fetch, peak_bytes, put, sample

import tilewise as tw

FP8 = ml_dtypes.float8_e4m3fn
PAGES, PAGE, HEADS, WIDTH = 40, 16, 4, 32
SLOTS = np.array([5, -1, 100, 17, 5, 333])


def tokens(seed=0):
    return sample((len(SLOTS), HEADS, WIDTH), ml_dtypes.bfloat16, seed)


def quantized(k):
    return tw.quantize(k, 0.5, dtype="f8_e4m3")


def after_store(cache, k):
    expected = cache.copy()
    expected.reshape(-1, HEADS, WIDTH)[SLOTS] = (k.astype(np.float32) * 2).astype(FP8)
    return expected


def store_flat(cache, slots, k):
    return tw.scatter("set", cache, slots, quantized(k))


def store_paged(cache, slots, k):
    tw.scatter("set", cache.reshape(-1, HEADS, WIDTH), slots, quantized(k))


def store_rows(cache, slots, k):
    tw.scatter("set", cache.reshape(PAGES * PAGE, -1), slots, quantized(k).reshape(-1, HEADS * WIDTH))


def store_bytes(cache, slots, k):
    tw.scatter("set", cache.view(FP8).reshape(-1, HEADS, WIDTH), slots, quantized(k))


@pytest.mark.parametrize(
    ("store", "shape", "dtype"),
    [
        (store_flat, (PAGES * PAGE, HEADS, WIDTH), FP8),
        (store_paged, (PAGES, PAGE, HEADS, WIDTH), FP8),
        (store_rows, (PAGES, PAGE, HEADS, WIDTH), FP8),
        (store_bytes, (PAGES, PAGE, HEADS, WIDTH), np.uint8),
    ],
)
def test_tokens_go_into_a_cache_in_one_kernel(store, shape, dtype, traces):
    fused, cache = tw.fuse(store), sample(shape, FP8).view(dtype)
    for seed in range(3):
        expected = after_store(cache.view(FP8), tokens(seed))
        assert fused(cache, SLOTS, tokens(seed)) is (cache if store is store_flat else None)
        assert cache.tobytes() == expected.tobytes()
    assert len(traces) == 1
    k = tokens()
    assert peak_bytes(lambda: fused(cache, SLOTS, k)) < cache.nbytes / 10
    (kernel,) = fused.compile(cache, SLOTS, k).kernels
    assert "quantize" in kernel.name


def test_keys_and_values_go_into_two_caches(engine):
    @tw.fuse
    def store(keys, values, slots, k, v):
        store_paged(keys, slots, k)
        tw.fuse(store_paged)(values, slots, v)
        return k + v, None, keys

    caches = [sample((PAGES, PAGE, HEADS, WIDTH), FP8, seed) for seed in range(2)]
    keys, values, slots, k, v = (put(engine, x) for x in (*caches, SLOTS, tokens(0), tokens(1)))
    for _ in range(2):
        total, hole, same = store(keys, values, slots, k, v)
        assert hole is None and same is keys
        assert_same(total, tokens(0) + tokens(1))
        for seed, cache in enumerate((keys, values)):
            assert fetch(cache).tobytes() == after_store(caches[seed], tokens(seed)).tobytes()


def test_the_halves_of_one_cache_are_written_in_turn():
    @tw.fuse
    def store(both, slots, k, v):
        keys, values = both
        store_paged(keys, slots, k)
        store_paged(values, slots, v)

    both = sample((2, PAGES, PAGE, HEADS, WIDTH), FP8)
    expected = np.stack([after_store(both[seed], tokens(seed)) for seed in range(2)])
    args = both, SLOTS, tokens(0), tokens(1)
    assert peak_bytes(lambda: store(*args)) < both.nbytes / 10
    assert both.tobytes() == expected.tobytes() and len(store.compile(*args).kernels) == 2


def reads_around_a_write(x, i, v):
    before, total = x[i], x.sum(0)
    np.add.at(x, i, v)
    return before, total, x[i], x * 2


def writes_what_it_reads(x, i, v):
    np.maximum.at(x, i, x[i[::-1]] + v)
    np.subtract.at(x, (i, i % 3), x[0, 0])
    return x.copy()


def writes_a_copy(x, i, v):
    y, z, kept = +x, x * 2, x * 2
    np.minimum.at(y, i, v)
    np.add.at(z[::-1], (i, slice(1, None)), 1)
    return y, z, kept


def keeps_the_old_value(x, i, v):
    old = x.copy()
    np.add.at(x, (slice(None), [0, 0, 2]), 1)
    return old, x


@pytest.mark.parametrize(
    "function", [reads_around_a_write, writes_what_it_reads, writes_a_copy, keeps_the_old_value]
)
def test_reads_and_writes_keep_their_order(function):
    fused, i, v = tw.fuse(function), np.array([3, -1, 3, 0]), sample((4, 5), seed=1)
    found, expected = sample((9, 5)), sample((9, 5))
    for _ in range(2):
        np.testing.assert_equal(fused(found, i, v), function(expected, i, v))
        assert_same(found, expected)


def random_view(rng):
    steps = [
        lambda x: x.T,
        lambda x: x[1:],
        lambda x: x[..., ::-2],
        lambda x: x[None],
        lambda x: x[-1] if x.ndim > 1 else x,
        lambda x: np.moveaxis(x, 0, -1),
    ]
    shape = rng.choice([(4, 6, 2), (24, 2), (4, 12), (2, 2, 3, 4), (48, 1), (6, 8)])
    chosen = rng.sample(steps, rng.randint(0, 3))

    def view(x):
        x = x.reshape(shape)
        for step in chosen:
            x = step(x)
        return x

    return view


@pytest.mark.parametrize("seed", range(12))
def test_a_scatter_into_a_view_writes_what_numpy_does(seed):
    rng = random.Random(seed)
    view, found, expected = random_view(rng), sample((4, 6, 2), np.int32), sample((4, 6, 2), np.int32)
    shape = view(found).shape
    axis = rng.choice([axis for axis, extent in enumerate(shape) if extent])
    indices = np.random.default_rng(seed).integers(-shape[axis], shape[axis], rng.choice([(5,), (2, 2)]))
    key = (*[slice(None)] * axis, indices)
    src = sample(view(found)[key].shape[rng.randint(0, 2) :], np.int32, seed)

    @tw.fuse
    def add(x, i, v):
        tw.scatter("sum", view(x), i, v, axis)

    add(found, indices, src)
    np.add.at(view(expected), key, np.broadcast_to(src, view(expected)[key].shape))
    assert_same(found, expected)


def test_an_index_beyond_a_view_writes_nothing():
    x = np.zeros(8, np.float32)
    with pytest.raises(IndexError):
        tw.fuse(lambda x, i: np.add.at(x[:4], i, 1))(x, np.array([1, 4]))
    assert not x.any()


def stale_view(x, i):
    row = x[0]
    tw.scatter("set", x, i, 1)
    return row + 1


CAPTURED = np.zeros((4, 4), np.float32)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (stale_view, "taken before a scatter"),
        (lambda x, i: tw.scatter("set", CAPTURED, i, x[0]), "dst must be an argument"),
        (lambda x, i: np.add.at(CAPTURED, i, 1), "dst must be an argument"),
        (lambda x, i: tw.scatter("set", x.reshape(-1), i, 1), "would copy all of it"),
        (lambda x, i: np.add.at(x.T.reshape(-1), i, 1), "is a copy"),
        (lambda x, i: np.add.at(np.broadcast_to(x, (2, 4, 4)), i, 1), "not through this broadcast"),
        (lambda x, i: np.add.at(x.view(np.uint8), i, 1), "not through this"),
        (lambda x, i: np.add.at(x, x > 0, 1), "no mask"),
        (lambda x, i: np.add.at(x * 2, i, 1), "must return values"),
        (lambda x, i: tw.scatter("mean", x, i, 1), "unknown scatter"),
    ],
)
def test_a_write_that_could_be_wrong_is_refused(function, message):
    x = np.zeros((4, 4), np.float32)
    with pytest.raises(tw.Error, match=message):
        tw.fuse(function)(x, np.array([0, 1]))
    assert not x.any() and not CAPTURED.any()


def test_a_read_only_argument_is_refused_by_its_name():
    fused, x = tw.fuse(lambda table, i: np.add.at(table, i, 1)), np.zeros(4)
    for _ in range(3):
        fused(x, np.array([1]))
    x.flags.writeable = False
    with pytest.raises(tw.InvalidArguments, match="table: it is read-only"):
        fused(x, np.array([1]))
    assert x.tolist() == [0, 3, 0, 0]


def test_out_takes_the_results_that_are_new():
    fused = tw.fuse(lambda x, i: (tw.scatter("sum", x, i, 1), x * 2))
    x, doubled = np.zeros(3), np.zeros(3)
    for count in (1, 2, 3):
        assert fused(x, 1, out=(None, doubled))[1] is doubled and doubled.tolist() == [0, 2 * count, 0]
    with pytest.raises(tw.InvalidArguments, match="None where that is None or an argument"):
        fused(x, 1, out=(np.zeros(3), doubled))


def test_a_graph_writes_its_input_and_pickles():
    graph = tw.Graph()
    x, i = graph.input(tw.MemoryDesc((2, 4), "f32"), "x"), graph.input(tw.MemoryDesc((3,), "s64"), "i")
    assert graph.validate(tw.scatter, "set", x, i, 7.0) is None  # This must leave `x` as it was.
    graph.output(x)
    graph.add(tw.scatter, "sum", x.reshape(-1), i, 1.0)
    graph.output(graph.add(tw.rolling, "sum", graph.add(tw.scan, "max", x), 2, min_count=1))
    compiled = pickle.loads(pickle.dumps(graph.compile()))
    assert compiled.reshape((2, 4), (1,)) == [tw.MemoryDesc((2, 4), "f32")] * 2
    table = np.zeros((2, 4), np.float32)
    compiled.execute(table, np.array([1, 6, 6]))
    for _ in range(2):
        old, sums = compiled.execute(table, np.array([1]))
    assert old.tolist() == [[0, 2, 0, 0], [0, 0, 2, 0]] and table.tolist() == [[0, 3, 0, 0], [0, 0, 2, 0]]
    assert sums.tolist() == [[0, 3, 6, 6], [0, 0, 2, 4]]
    with pytest.raises(tw.InvalidArguments):  # The indices of the reshape hold its extents.
        compiled.execute(np.zeros((1, 8), np.float32), np.array([1]))


def test_the_counts_of_a_window_may_be_arguments():
    fused = tw.fuse(
        lambda x, least, ddof: tw.rolling("var", tw.scan("sum", x), 3, min_count=least, ddof=ddof)
    )
    np.testing.assert_array_equal(fused(np.full(4, 2.0), 2, 1), [np.nan, 2, 4, 4])
    with pytest.raises(tw.InvalidArguments, match="min_count must be from 0 to the window"):
        fused(np.ones(4), 4, 0)

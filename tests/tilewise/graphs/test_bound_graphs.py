"""`bind` of a compiled graph."""

import gc
import weakref

import numpy as np
import pytest
from support import assert_same, count_calls, put, sample

import tilewise as tw


def centred(x, factor):
    return (x - x.max(axis=0) - x.max(axis=1, keepdims=True)) * (factor + 1), x + 1


def test_each_call_reads_what_the_arrays_hold_then(engine):
    x, outs = put(engine, sample((9, 20))), [put(engine, sample((9, 20))) for _ in range(2)]
    compiled = tw.fuse(centred).compile(x, 0.5)
    assert len(compiled.kernels) > 1
    stream = engine.create_stream()
    runs = compiled.bind(x, 2, out=outs), compiled.bind(x, 2, out=outs, stream=stream)
    for seed, run in enumerate(runs * 2):
        values = sample((9, 20), seed=seed)
        tw.reorder(values, out=x)
        assert run() is None
        for found, expected in zip(outs, centred(values, 2), strict=True):
            assert_same(found, expected)


def test_a_bound_call_keeps_its_arrays_alive_and_does_little():
    x, out = sample(100), np.empty(100, np.float32)
    compiled = tw.fuse(lambda x: x * 2).compile(x)
    run, expected, alive = compiled.bind(x, out=out), x * 2, weakref.ref(x)
    compiled.execute(x, out=out)
    assert count_calls(run) < count_calls(lambda x=x: compiled.execute(x, out=out))
    out[:] = 0
    del x
    gc.collect()
    run()
    assert alive() is not None
    assert_same(out, expected)
    del run
    gc.collect()
    assert alive() is None


def test_an_output_may_overlap_an_input():
    x = sample(1000)
    run, expected = tw.fuse(lambda x: x[::-1] + 1).compile(x).bind(x, out=x), x + 2
    run()
    run()
    assert_same(x, expected)


def test_a_graph_that_writes_an_argument():
    def count(totals, indices):
        np.add.at(totals, indices, 1)

    def count_and_double(totals, indices):
        count(totals, indices)
        return totals, totals * 2

    totals, indices, doubled = np.zeros(4, np.int32), np.array([1, 3, 1]), np.empty(4, np.int32)
    tw.fuse(count).compile(totals, indices).bind(totals, indices)()
    compiled = tw.fuse(count_and_double).compile(totals, indices)
    compiled.bind(totals, indices, out=(None, doubled))()
    assert (totals.tolist(), doubled.tolist()) == ([0, 4, 0, 2], [0, 8, 0, 4])
    with pytest.raises(tw.InvalidArguments, match="bind needs out="):
        compiled.bind(totals, indices)


def test_indices_are_checked_at_each_call(engine):
    table, indices = put(engine, sample(10)), put(engine, np.zeros(5000, np.int32))
    out = put(engine, np.zeros(5000, np.float32))
    run = tw.fuse(lambda table, indices: table[indices]).compile(table, indices).bind(table, indices, out=out)
    run()
    tw.reorder(np.full(5000, 10, np.int32), out=indices)
    with pytest.raises(IndexError, match="index 10 is out of range"):
        run()
        out.tobytes()


def test_a_captured_array_is_read_at_each_call(engine):
    bias, x, out = sample(8, seed=1), put(engine, sample(8)), put(engine, sample(8))
    run = tw.fuse(lambda x: x + bias).compile(x).bind(x, out=out)
    for step in (0, 1, 0, 1):
        bias += step
        run()
        assert_same(out, sample(8) + bias)


def test_profiling_may_be_turned_on_and_off_later():
    x, out = sample(8), np.empty(8, np.float32)
    compiled = tw.fuse(lambda x: x + 1).compile(x)
    run = compiled.bind(x, out=out)
    for compiled.profiling in (True, False, True):
        out[:] = 0
        run()
        assert_same(out, x + 1)
    assert [row.count for row in compiled.profile().kernels] == [2]


def test_pytorch_hears_of_each_write_and_moved_storage_is_refused(torch, device):
    x, first, second = (torch.ones(8, device=device) for _ in range(3))
    run = tw.fuse(lambda x: (x + 1, x * 3)).compile(x).bind(x, out=(first, second))
    versions = [tensor._version for tensor in (x, first, second)]
    run()
    assert [tensor._version - old for tensor, old in zip((x, first, second), versions, strict=True)] == [
        0,
        1,
        1,
    ]
    assert (first.tolist(), second.tolist()) == ([2] * 8, [3] * 8)
    x.resize_(1 << 20)
    with pytest.raises(tw.InvalidArguments, match="has moved or shrunk"):
        run()


def test_bad_arguments_are_refused_when_binding():
    x, frozen = sample(8), np.broadcast_to(np.float32(0), (8,))
    compiled = tw.fuse(lambda x, n: x + n).compile(x, 1)
    for inputs, out, message in (
        ((x, 1), None, "bind needs out="),
        ((x,), x, "takes 2 inputs"),
        ((x, 0.5), x, "must be of type int"),
        ((x, 1), (x, x), "one array for each"),
        ((x, 1), x[:4], "shape"),
        ((x, 1), frozen, "read-only"),
    ):
        with pytest.raises(tw.InvalidArguments, match=message):
            compiled.bind(*inputs, out=out)

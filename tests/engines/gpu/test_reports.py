"""What a GPU's kernel finds wrong is raised at the next call or wait, once, and the engine goes on."""

import functools
import re

import numpy as np
import pytest
from children import python, script
from conftest import ASKED, need, need_engine
from support import assert_same, capturing_into, fetch, put, sample

import tilewise as tw
from tilewise.engines.gpu.schedule.geometry import elementwise_launches
from tilewise.primitives.graph.dataflow import Dataflow
from tilewise.primitives.graph.lookups import Take
from tilewise.primitives.graph.reporting import checks_of, with_reports
from tilewise.primitives.graph.rewritten import RewrittenGraph
from tilewise.primitives.planning import planner

BAD_INDEX = "reported: index 9 is out of range for axis 0, whose extent is 3"


@pytest.fixture(params=[kind for kind in ASKED or ["opencl", "cuda"] if kind != "cpu"])
def gpu(request):
    engine = need_engine(request.param)
    yield engine
    engine.stream.synchronize()  # no test leaves a report behind


def bad_lookup(engine):
    return put(engine, np.int32([5, 6, 7])), put(engine, np.int32([1, 9]))


def finish(engine):
    """Wait as another library would, which raises nothing of ours."""
    if engine.kind == "opencl":
        engine.stream.handle.finish()
    else:
        engine.context.call(need("cuda.bindings.driver").cuCtxSynchronize)


def mapped(engine, memory):
    with engine.runtime.mapped(memory):
        pass


WAITS = {
    "a stream": lambda engine, result: engine.stream.synchronize(),
    "an event": lambda engine, result: engine.stream.record().synchronize(),
    "a time": lambda engine, result: engine.stream.record().seconds_since(engine.stream.record()),
    "the runtime": lambda engine, result: engine.runtime.synchronize(),
    "a reorder": lambda engine, result: fetch(result),
    "bytes": lambda engine, result: result.tobytes(),
    "a map": mapped,
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_raises_once(gpu, name):
    result = tw.take(*bad_lookup(gpu))
    with pytest.raises(IndexError, match=BAD_INDEX) as caught:
        WAITS[name](gpu, result)
    assert isinstance(caught.value, tw.DeviceError)
    WAITS[name](gpu, result)
    assert fetch(result).tolist() == [6, 0]


def test_a_later_call_raises_and_does_not_run(gpu):
    args, x = bad_lookup(gpu), put(gpu, np.float32([1, 2]))
    primitive = gpu.primitive_desc(tw.Eltwise("square", x.desc)).create()
    fused = tw.fuse(lambda x: x * x)
    calls = [
        functools.partial(tw.eltwise, "square", x, out=x),
        functools.partial(fused, x, out=x),
        functools.partial(primitive.execute, x, dst=x),
        primitive.bind(x, dst=x),
    ]
    for call in calls * 3:  # the later ones take shortcuts
        tw.reorder(np.float32([1, 2]), out=x)
        tw.take(*args)
        finish(gpu)
        with pytest.raises(IndexError, match=BAD_INDEX):
            call()
        call()
        assert fetch(x).tolist() == [1, 4]


def test_a_result_from_another_stream_raises_on_its_way_to_the_host(gpu):
    args, stream = bad_lookup(gpu), gpu.create_stream()
    result = tw.fuse(lambda t, i: t[i] + 1).compile(*args).execute(*args, stream=stream)
    with pytest.raises(IndexError, match=BAD_INDEX):
        fetch(result)


USES = {
    "rows": lambda t, i: t[i],
    "a sum": lambda t, i: t[i].sum(),
    "one column": lambda t, i: t[i][..., 0],
    "the first few": lambda t, i: t[i][:2],
    "padded": lambda t, i: np.pad(t[i], 1),
    "transposed": lambda t, i: t[i].T + 0,
    "a later axis": lambda t, i: t.T[:, i],
    "along an axis": lambda t, i: np.take_along_axis(t[:, :7], i, 0),
    "no column": lambda t, i: t[:, :0][i],
    "unused": lambda t, i: (t[i], t + 1)[1],
}


@pytest.mark.parametrize("name", USES)
def test_every_index_is_checked_however_its_entry_is_used(engine, name):
    function, table, picks = USES[name], sample((12, 40)), sample((33, 7), np.int32) % 12
    fused = tw.fuse(function)
    assert_same(fused(put(engine, table), put(engine, picks)), np.asarray(function(table, picks)))
    for place in ((0, 0), (20, 3), (32, 6)):
        spoilt = picks.copy()
        spoilt[place] = -13
        with pytest.raises(IndexError, match="index -13 is out of range"):
            fused(put(engine, table), put(engine, spoilt))
            engine.stream.synchronize()


def test_the_bounds_follow_the_shape(gpu):
    for rows in range(3, 12):
        table = put(gpu, sample((rows, 4)))
        assert_same(tw.take(table, put(gpu, np.arange(rows))), fetch(table))
        with pytest.raises(IndexError, match=f"index {rows} .* extent is {rows}$"):
            fetch(tw.take(table, put(gpu, np.arange(1, rows + 1))))


def test_a_number_as_an_index_is_checked(gpu):
    table = put(gpu, np.int32([5, 6, 7]))
    assert fetch(tw.take(table, -1)) == 7
    with pytest.raises(IndexError, match=BAD_INDEX):
        fetch(tw.take(table, 9))


def test_entries_that_replace_their_indices_are_not_taken_for_indices(gpu):
    picks = put(gpu, np.arange(1001, dtype=np.int32) % 3)
    tw.take(put(gpu, np.int32([50, 60, 70])), picks, out=picks)
    assert_same(picks, np.arange(1001, dtype=np.int32) % 3 * 10 + 50)


def test_a_demand_on_values_is_reported(gpu):
    fused, x = tw.fuse(lambda x, w: np.average(x, 1, w)), put(gpu, np.ones((5, 3), np.float32))
    weights = np.ones((5, 3), np.float32)
    assert_same(fused(x, put(gpu, weights)), np.ones(5, np.float32))
    weights[4] = 0
    with pytest.raises(ValueError, match="the weights sum to zero"):
        fetch(fused(x, put(gpu, weights)))


def test_an_index_that_cannot_be_out_of_range_is_not_checked(gpu):
    def count(function, *arrays):
        (kernel,) = tw.fuse(function).compile(*(put(gpu, x) for x in arrays)).kernels
        return kernel.plan().count("report")

    table, picks = sample((256, 4)), np.zeros((9, 4), np.uint8)
    assert count(lambda t, i: np.take_along_axis(t, i, 0), table, picks) == 0
    assert count(lambda t, i: np.take_along_axis(t, i, 0), table[:255], picks) == 1


def test_a_report_that_nothing_has_raised_is_printed_at_exit(gpu):
    program = f"""
        import numpy as np, tilewise as tw
        engine = tw.engine({gpu.kind!r})
        table = tw.reorder(np.int32([5, 6, 7]), out=engine.create_memory(tw.MemoryDesc((3,), "s32")))
        tw.take(table, 9)
        event = engine.stream.record()
        while not event.has_passed():
            pass
    """
    assert BAD_INDEX in python("-c", script(program))[1]


@pytest.mark.parametrize("fatal", [False, True])
def test_a_report_compiles_for_cuda(fatal):
    need("cuda.bindings")
    from tilewise.engines.cuda import code, compiler, tables

    flow = Dataflow()
    inputs = flow.input(tw.MemoryDesc((50, 64), "f32")), flow.input(tw.MemoryDesc((99,), "s64"))
    found = flow.add(Take((0,), 0), *inputs)
    graph = RewrittenGraph(flow, [(found, flow.infos[found].desc)], range(len(flow.nodes)))
    reporting, _ = with_reports(graph, checks_of(flow), fatal)
    (stage,) = planner.plan(reporting.flow, reporting.outputs).stages
    (kernel,) = elementwise_launches(stage, [0] * len(stage.args))
    source = code.CudaCode(90, tables.BoxFinder.NOBODY).kernel_source(kernel)
    assert compiler.to_cubin(source, 90).startswith(b"\x7fELF")
    ptx = compiler.to_ptx(source, 90).decode()
    assert re.search(r"@p st\.volatile", ptx) and ("__assertfail" in ptx) == fatal


def test_a_cuda_graph_reports_at_each_replay(torch):
    engine = need_engine("cuda")
    table, picks = torch.tensor([5, 6, 7], device="cuda"), torch.tensor([1, 2], device="cuda")
    tw.take(table, picks)
    with capturing_into(graph := torch.cuda.CUDAGraph()):
        result = tw.take(table, picks)
    for _ in range(2):
        picks[1] = 9
        graph.replay()
        with pytest.raises(IndexError, match=BAD_INDEX):
            engine.stream.synchronize()
        picks[1] = 0
        graph.replay()
        engine.stream.synchronize()
        assert result.tolist() == [6, 5]


def test_a_bad_index_in_the_back_end_fails_pytorchs_own_wait(torch):
    need_engine("cuda")
    program = """
        import torch, tilewise.torch
        fast = torch.compile(lambda table, i: table[i] + 0, backend=tilewise.torch.backend)
        table = torch.tensor([5, 6, 7], device="cuda")
        print(fast(table, torch.tensor([1, -1], device="cuda")).tolist())
        print(fast(table, torch.tensor([1, 9], device="cuda")).tolist())
    """
    out, err = python("-c", script(program), status=1)
    assert re.findall(r"^\[.*", out, re.MULTILINE) == ["[6, 7]"]
    assert "device-side assert" in err and BAD_INDEX in err


def test_the_back_end_divides_by_zero_on_a_gpu_as_pytorch_does(torch):
    need_engine("cuda")
    from compiling import assert_as_eager, compiled

    def function(a, b):
        return torch.where(b != 0, a // b, 0)

    args = torch.tensor([7, 8], device="cuda"), torch.tensor([2, 0], device="cuda")
    assert_as_eager(compiled(function), function, *args)

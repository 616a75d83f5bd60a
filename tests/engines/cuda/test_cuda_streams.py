"""Memory and results across CUDA streams, threads and captures. All of it needs a GPU.

Each race is made certain: every kernel is warmed first, and a long sleep is queued ahead of the work.
"""

import gc
import threading

import numpy as np
import pytest
from conftest import need, need_engine
from support import capturing_into, fetch

import tilewise as tw

BUSY = 400_000_000  # cycles
N = 1 << 18
DESC = tw.MemoryDesc((N,), "f32")


@pytest.fixture(autouse=True)
def cuda():
    engine = need_engine("cuda")
    yield engine
    gc.collect()
    engine.release_unused()


@pytest.fixture
def side(torch):
    return torch.cuda.Stream()


def stall(torch, stream):
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY)


def in_use(cuda):
    gc.collect()
    cuda.runtime.release_unused()
    return cuda.runtime.pool_bytes


@pytest.mark.parametrize("leaves", [False, True], ids=["on the side stream", "back on the default one"])
@pytest.mark.parametrize("packing", [{"dtype": "s4"}, {"layout": "A16a"}])
def test_work_on_a_memory_follows_the_last_work_on_it(torch, side, packing, leaves):
    x = torch.zeros(N, device="cuda")
    for value in (3, 5):
        stall(torch, side)
        with torch.cuda.stream(side):
            packed = tw.quantize(x.fill_(value), 1.0, **packing)
        with torch.cuda.stream(torch.cuda.default_stream() if leaves else side):
            restored = tw.dequantize(packed, 1.0, layout="a")
            assert value == 3 or not side.query()
            assert (fetch(restored) == value).all() and (fetch(packed) == value).all()


@pytest.mark.parametrize("bound", [False, True])
def test_a_write_waits_for_reads_on_other_streams(cuda, torch, side, bound):
    memory, seen = cuda.create_memory(DESC), torch.zeros(N, device="cuda")
    ones, nines = torch.ones_like(seen), torch.full_like(seen, 9)
    copy = cuda.primitive_desc(tw.Reorder(DESC)).create()
    read = copy.bind(memory, dst=seen) if bound else lambda: copy.execute(memory, dst=seen)
    write = copy.bind(nines, dst=memory) if bound else lambda: copy.execute(nines, dst=memory)
    read(), write(), tw.reorder(ones, out=memory)
    stall(torch, side)
    with torch.cuda.stream(side):
        read()
    write()
    torch.cuda.synchronize()
    assert (seen == 1).all() and (fetch(memory) == 9).all()


def test_reads_on_two_streams_do_not_wait_for_each_other(cuda, torch, side):
    memory, outs = cuda.create_memory(DESC), torch.zeros(2, N, device="cuda")
    tw.reorder(outs[0], out=memory), tw.reorder(memory, out=outs[0])
    stall(torch, side)
    with torch.cuda.stream(side):
        tw.reorder(memory, out=outs[0])
    tw.reorder(memory, out=outs[1])
    torch.cuda.default_stream().synchronize()
    assert not side.query()


def test_a_chain_through_memory_is_captured_whole(cuda, torch):
    x, y = torch.zeros(N, device="cuda"), torch.zeros(N, device="cuda")
    packed, plain = cuda.create_memory(tw.MemoryDesc((N,), "s4")), cuda.create_memory(DESC)
    double = cuda.primitive_desc(tw.Binary("mul", DESC, 2.0)).create().bind(plain, dst=plain)

    def chain():
        tw.dequantize(tw.quantize(x, 1.0, out=packed), 1.0, out=plain)
        double()
        tw.reorder(plain, out=y)

    chain()
    with capturing_into(graph := torch.cuda.CUDAGraph()):
        chain()
    for value in (5, 6):
        x.fill_(value)
        graph.replay()
        assert (y == 2 * value).all() and (fetch(plain) == 2 * value).all()


@pytest.fixture
def plus_one(cuda):
    graph = tw.Graph(cuda)
    graph.output(graph.input(DESC) + 1.0)
    return graph.compile()


def test_a_dropped_result_is_not_reused_while_another_stream_writes_it(torch, side, plus_one):
    x = torch.zeros(N, device="cuda")
    plus_one.execute(x, stream=side), torch.full((N,), 9.0, device="cuda")
    stall(torch, side)
    plus_one.execute(x, stream=side)
    nines = [torch.full((N,), 9.0, device="cuda") for _ in range(4)]
    assert not side.query()
    torch.cuda.synchronize()
    assert all((tensor == 9).all() for tensor in nines)


def test_a_result_waits_for_pending_writes_to_the_block_that_it_gets(torch, side, plus_one):
    x = torch.zeros(N, device="cuda")
    plus_one.execute(x, stream=side), torch.full((N,), 9.0, device="cuda")
    stall(torch, torch.cuda.default_stream())
    freed = torch.full((N,), 9.0, device="cuda").data_ptr()
    result = plus_one.execute(x, stream=side)
    torch.cuda.synchronize()
    assert result.data_ptr() == freed and (result == 1).all()


@pytest.mark.parametrize("shared_on", ["default", "side", "capturing"])
def test_dropping_shared_memory_spoils_no_capture(cuda, torch, side, shared_on):
    gc.collect()  # what PyTorch has left over from other tests may spoil a capture when it goes
    x, capturing = torch.zeros(N, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(
        {"default": torch.cuda.default_stream(), "side": side, "capturing": capturing}[shared_on]
    ):
        shared = torch.from_dlpack(tw.reorder(x, out=cuda.create_memory(DESC)))
        unshared = tw.reorder(x, out=cuda.create_memory(DESC))
    with capturing_into(graph := torch.cuda.CUDAGraph(), stream=capturing):
        x += 1
        del shared, unshared
        gc.collect()
        x += 1
    graph.replay()
    assert (x == 2).all()


def test_shared_memory_outlasts_its_consumers_work_and_is_then_freed(cuda, torch, side):
    ones, before = torch.ones(N, device="cuda"), in_use(cuda)
    for turn in range(2):
        memory = tw.reorder(ones, out=cuda.create_memory(DESC))
        stall(torch, side)
        with torch.cuda.stream(side):
            seen = torch.from_dlpack(memory) * 1
        del memory
        for _ in range(150):  # past the size at which shared memory is collected
            with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
                torch.from_dlpack(tw.binary("mul", ones, 9.0, out=cuda.create_memory(DESC)))
        torch.cuda.synchronize()
        assert (seen == 1).all(), turn
    for _ in range(1000):
        with torch.cuda.stream(side):
            torch.from_dlpack(cuda.create_memory(DESC))
    assert cuda.runtime.pool_bytes < before + 500 * DESC.nbytes and in_use(cuda) <= before


def test_dropping_a_jax_result_does_not_wait(torch, side):
    jax = need("jax")
    x = jax.device_put(np.ones(N, np.float32), jax.devices("gpu")[0])
    result = tw.eltwise("relu", x).block_until_ready()
    gc.collect()
    stall(torch, side)
    del result
    jax.numpy.asarray(x), gc.collect(0)
    assert not side.query()


def test_a_memory_used_on_one_threads_own_stream_is_dropped_on_another(cuda, torch, cupy):
    ones, nines, seen = cupy.ones(N, "f4"), cupy.full(N, 9, "f4"), cupy.zeros(N, "f4")
    held, used, finished = (
        [tw.reorder(ones, out=cuda.create_memory(DESC))],
        *(threading.Event() for _ in "ab"),
    )
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin(long n) { long t = clock64(); while (clock64() - t < n); }', "spin"
    )
    spin((1,), (1,), (np.int64(1),)), tw.reorder(held[0], out=cupy.empty_like(seen))
    torch.cuda.synchronize()

    def use():
        with cupy.cuda.Stream.ptds:
            spin((1,), (1,), (np.int64(BUSY),))
            tw.reorder(held[0], out=seen)
            used.set()
            finished.wait()

    (thread := threading.Thread(target=use)).start()
    used.wait()
    with cupy.cuda.Stream.ptds:
        held.clear()
        others = [tw.reorder(nines, layout="A16a") for _ in range(8)]
    finished.set(), thread.join(), torch.cuda.synchronize()
    assert (seen == 1).all() and len(others) == 8


@pytest.mark.parametrize("how", ["torch", "cupy", "stream="])
def test_memory_outlives_an_external_stream_and_is_freed(cuda, torch, cupy, how):
    before, large = in_use(cuda), tw.MemoryDesc((1 << 26,), "f32")
    handle, memory = cupy.cuda.runtime.streamCreate(), cuda.create_memory(large)
    clear = cuda.primitive_desc(tw.Select(False, large, 3.0)).create()
    if how == "stream=":
        clear.execute(memory, dst=memory, stream=torch.cuda.ExternalStream(handle))
    else:
        with (
            torch.cuda.stream(torch.cuda.ExternalStream(handle))
            if how == "torch"
            else cupy.cuda.ExternalStream(handle)
        ):
            clear.execute(memory, dst=memory)
    cupy.cuda.runtime.streamDestroy(handle)
    assert (fetch(memory.view((8,), (1000,))) == 3).all()
    del memory
    assert in_use(cuda) <= before


def test_a_memory_is_collected_in_one_cycle_with_the_stream_that_it_ran_on(cuda, cupy):
    before = in_use(cuda)
    for make in (cupy.cuda.Stream, cuda.create_stream) * 4:
        cycle = [make(), cuda.create_memory(DESC)]
        clear = cuda.primitive_desc(tw.Select(False, DESC, 3.0)).create()
        clear.execute(cycle[1], dst=cycle[1], stream=cycle[0])
        cycle.append(cycle)
        del cycle, clear
        gc.collect()
    assert in_use(cuda) <= before


def test_a_memory_result_made_under_capture_lives_as_long_as_the_graph(cuda, cupy):
    x, y, before = cupy.zeros(1 << 26, "f4"), cupy.zeros(1 << 26, "f4"), in_use(cuda)

    def chain():
        kept = tw.quantize(x, 1.0, dtype="s4")
        tw.dequantize(tw.reorder(kept, dtype="s8"), 1.0, out=y)
        tw.concat([y[n * 64 : n * 64 + 8] for n in range(9)][::-1], out=y[:72])  # a table, and temporaries
        return kept

    chain()
    cupy.cuda.Device().synchronize()  # The stream below does not wait for that call's writes.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        kept = chain()
        graph = stream.end_capture()
        for value in (5, 6, 7):
            x.fill(value)
            graph.launch()
            other = tw.quantize(x, 100.0, layout="A16a")
            assert (y == value).all() and (fetch(other.view((16,), (0,))) == 0).all()
        assert (fetch(kept) == 7).all()
    del kept, graph, other
    assert any(in_use(cuda) <= before for _ in range(100))  # the driver tells from a thread of its own


def test_a_borrowed_tensor_that_was_freed_and_regrown_is_refused(cuda, torch):
    tensor, nines = torch.zeros(N, device="cuda"), torch.full((N,), 9.0, device="cuda")
    memory, place = cuda.create_memory(DESC, tensor), tensor.data_ptr()
    bound = cuda.primitive_desc(tw.Reorder(DESC)).create().bind(nines, dst=tensor)
    bound(), tw.reorder(nines, out=memory)
    tensor.untyped_storage().resize_(0)
    others = [torch.zeros(N, device="cuda") for _ in range(64)]
    tensor.untyped_storage().resize_(4 * N)
    assert tensor.data_ptr() != place
    for write in (bound, lambda: tw.reorder(nines, out=memory)):
        with pytest.raises(tw.InvalidArguments, match="moved or shrunk"):
            write()
    assert not any(other.any() for other in others)


def test_a_generic_torch_stream_is_accepted(torch, plus_one):
    x, stream = torch.zeros(N, device="cuda"), torch.Stream("cuda")
    plus_one.execute(x), torch.cuda.synchronize()
    with stream:
        torch.cuda._sleep(BUSY)
        x.fill_(4)
    result = plus_one.execute(x, stream=stream)
    stream.synchronize()
    assert (result == 5).all()
    with pytest.raises(tw.InvalidArguments, match="the stream is on cpu"):
        plus_one.execute(x, stream=torch.Stream("cpu"))


class Interfaced:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


def test_the_cuda_array_interface_goes_in_and_comes_out(cuda, torch, cupy, side):
    x, out = torch.zeros(64, 48, device="cuda"), torch.zeros(48, 64, device="cuda")
    for value in (1, 2):
        stall(torch, side)
        with torch.cuda.stream(side):
            x.fill_(value)
        result = tw.binary("add", Interfaced(x.T, stream=side.cuda_stream), 1.0)
        assert type(result) is tw.Memory and (cupy.asarray(Interfaced(result)) == value + 1).all()
    assert (torch.as_tensor(Interfaced(result.view((2, 3), (4, 5))), device="cuda") == 3).all()
    tw.reorder(result, out=Interfaced(out))
    assert (out == 3).all() and (fetch(cuda.create_memory(result.desc, Interfaced(out))) == 3).all()
    with pytest.raises(tw.InvalidArguments, match="out: it is read-only"):
        tw.reorder(result, out=Interfaced(out, data=(out.data_ptr(), True)))
    with pytest.raises(tw.InvalidArguments, match="mask"):
        tw.reorder(Interfaced(out, mask=out))
    assert not hasattr(tw.reorder(x, "aB16b"), "__cuda_array_interface__")


def test_dlpack_copies_on_the_device_and_to_the_host(cuda, torch):
    memory = tw.reorder(np.arange(N, dtype=np.float32), out=cuda.create_memory(DESC))
    copy = torch.from_dlpack(memory.__dlpack__(copy=True, stream=1))
    assert copy.is_cuda and copy.data_ptr() != memory.handle and copy[-1] == N - 1
    assert np.from_dlpack(memory, device="cpu", copy=True)[-1] == N - 1


def test_a_custom_kernel_on_its_own_stream_keeps_its_place(cuda, torch, side):
    def run(src, *, dst, stream):
        with torch.cuda.stream(side):
            torch.cuda._sleep(BUSY // 4)
            tw.binary("add", src, 1.0, out=dst)

    chain = tw.fuse(lambda x: tw.CustomKernel("late", lambda desc: desc, run)(x * 2) * 3)
    for value in (1, 2):
        assert (chain(torch.full((N,), float(value), device="cuda")) == 6 * value + 3).all()


def test_a_device_without_memory_pools(cuda, torch, side, monkeypatch):
    attribute = type(cuda.context).attribute
    monkeypatch.setattr(
        type(cuda.context), "attribute", lambda self, name: "POOLS" not in name and attribute(self, name)
    )
    for name in ("cuMemPoolCreate", "cuMemAllocFromPoolAsync", "cuMemFreeAsync"):
        monkeypatch.setattr(f"cuda.bindings.driver.{name}", None)
    engine = type(cuda)(0)
    memory = tw.reorder(np.ones(N, np.float32), out=engine.create_memory(DESC))
    with torch.cuda.stream(side):
        for _ in range(300):
            memory = tw.binary("add", memory, 1.0)
    assert (fetch(tw.concat([memory] * 9)) == 301).all() and engine.runtime.pool_bytes < 100 * DESC.nbytes
    del memory
    assert in_use(engine) == 0


def test_a_call_while_another_context_is_current(torch):
    from cuda.bindings import driver as cu

    x, out = torch.ones(N, device="cuda"), torch.zeros(N, device="cuda")
    tw.binary("add", x, 1.0, out=out), torch.cuda.synchronize()
    status, other = cu.cuCtxCreate(None, 0, 0)
    assert not status
    try:
        tw.binary("add", x, 2.0, out=out)
        assert int(cu.cuCtxGetCurrent()[1]) == int(other)
    finally:
        cu.cuCtxDestroy(other)
    assert (out == 3).all()


def test_a_repeated_call_on_memory_notices_a_change_of_stream(cuda, torch, side):
    memory = tw.reorder(np.zeros(N, np.float32), out=cuda.create_memory(DESC))
    for _ in range(3):
        tw.binary("add", memory, 1.0, out=memory)
    stall(torch, side)
    with torch.cuda.stream(side):
        for _ in range(3):
            tw.binary("mul", memory, 2.0, out=memory)
    tw.binary("add", memory, 1.0, out=memory)
    assert (fetch(memory) == 25).all()

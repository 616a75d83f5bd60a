"""The CUDA engine beside PyTorch, CuPy and JAX. All of it needs a GPU."""

import gc
import threading

import ml_dtypes
import numpy as np
import pytest
from conftest import need, need_engine
from support import capturing_into

import tilewise as tw

BUSY = 400_000_000  # cycles that keep a stream occupied while the host runs ahead


@pytest.fixture(autouse=True)
def cuda():
    return need_engine("cuda")


def desc_of(tensor):
    return tw.MemoryDesc(tensor.shape, tensor.dtype, strides=tensor.stride())


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "float8_e4m3fn"])
def test_torch_results_come_from_its_allocator(torch, name):
    x, dtype = torch.randn(3, 17, 9, 5, device="cuda"), getattr(torch, name)
    before = torch.cuda.memory_allocated()
    y = tw.reorder(x, "nhwc", dtype)
    assert torch.cuda.memory_allocated() > before
    assert (y.device, y.dtype) == (x.device, dtype) and y.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(tw.reorder(y, dtype="f32"), x.to(dtype).float())


def test_cupy_in_and_out(cupy):
    host = np.random.default_rng(0).normal(size=(40, 50)).astype(np.float32)
    x, before = cupy.asarray(host), cupy.get_default_memory_pool().used_bytes()
    y = tw.reorder(x[:, ::-1], "ba", "bf16")
    assert isinstance(y, cupy.ndarray) and cupy.get_default_memory_pool().used_bytes() > before + 4000
    back = tw.reorder(y, dtype="f32").get()
    np.testing.assert_array_equal(back, host[:, ::-1].astype(ml_dtypes.bfloat16).astype(np.float32))


def test_jax_in_and_out():
    jax = need("jax")
    x = jax.device_put(np.linspace(-1, 1, 1000, dtype=np.float32), jax.devices("gpu")[0])
    y = tw.eltwise("relu", x * 2, dtype="bf16")
    assert isinstance(y, jax.Array) and y.device == x.device
    np.testing.assert_array_equal(y, jax.numpy.maximum(x * 2, 0).astype(jax.numpy.bfloat16))


def test_work_is_ordered_on_the_current_stream_without_waiting(torch):
    x = torch.zeros(1 << 16, device="cuda")

    def work():
        x.add_(1)
        joined = tw.concat([x[n::40] for n in range(40)])  # a table of boxes
        return tw.binary("add", joined, x.flip(0), out=joined), tw.sum([x] * 100)  # and a temporary

    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        work()
        side.synchronize()
        torch.cuda._sleep(BUSY)
        doubled, total = work()
        assert not side.query()
        assert (doubled == 4).all() and (total == 200).all()


def test_cupy_streams_and_two_libraries_at_once(torch, cupy):
    a, side = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    b = cupy.ones(1000, np.float32)
    tw.binary("add", b, a)
    torch.cuda.synchronize()
    with torch.cuda.stream(side), cupy.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(BUSY)
        a.fill_(5)
        assert (tw.binary("add", b, a).get() == 6).all()


def test_graph_capture(cuda, torch):
    parts = [torch.zeros(7, 3 + n, device="cuda") for n in range(30)]
    op = tw.Concat([desc_of(part) for part in parts], 1)
    joined = torch.empty(op.dst.shape, device="cuda")
    join = cuda.primitive_desc(op).create().bind(*parts, dst=joined)
    square = cuda.primitive_desc(tw.Eltwise("square", op.dst)).create().bind(joined, dst=joined)
    tw.concat(parts, 1)
    graph = torch.cuda.CUDAGraph()
    with capturing_into(graph):
        join()
        square()
        again = tw.concat(parts, 1)
    for _ in range(2):
        for part in parts:
            part.normal_()
        graph.replay()
        assert torch.equal(joined, torch.cat(parts, 1) ** 2) and torch.equal(again, torch.cat(parts, 1))


def test_operands_on_different_devices_are_refused_by_name(torch):
    with pytest.raises(tw.InvalidArguments, match=r"b is on cpu:0, but a is on cuda:0"):
        tw.binary("add", torch.ones(4, device="cuda"), np.ones(4, np.float32))
    with pytest.raises(tw.InvalidArguments, match="there is no cuda engine"):
        tw.engine("cuda", tw.engine_factory("cuda").count())


def test_reorders_to_and_from_the_host(torch):
    host = np.random.default_rng(0).integers(0, 256, (2, 9, 11, 6), np.uint8)[..., ::-2].transpose(0, 3, 1, 2)
    device = tw.reorder(host, out=torch.empty(host.shape, dtype=torch.float16, device="cuda"))
    np.testing.assert_array_equal(device.cpu().numpy(), host)
    back = np.full((2, 3, 9, 22), -1, np.int32)
    tw.reorder(device, out=back[..., ::2])
    assert (back[..., ::2] == host).all() and (back[..., 1::2] == -1).all()


def test_running_out_of_memory_leaves_the_engine_usable(cuda, torch, cupy):
    with pytest.raises(tw.OutOfMemory):
        cuda.create_memory(tw.MemoryDesc((1 << 42,), "u8"))
    x = torch.ones(1, device="cuda")
    for huge in (x.expand(1 << 40), cupy.broadcast_to(cupy.ones(1), (1 << 40,))):
        with pytest.raises(tw.OutOfMemory):
            tw.reorder(huge)
    assert tw.binary("add", x, 1).item() == 2


def test_memory_exports_dlpack_in_stream_order(cuda, torch, cupy):
    source = torch.zeros(2, 3, 4, 5, device="cuda")
    memory, side = cuda.create_memory(tw.MemoryDesc(source.shape, "f32", "nhwc")), torch.cuda.Stream()
    tw.reorder(source, out=memory)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY)
        tw.reorder(source.fill_(3), out=memory)
    tensor, array = torch.from_dlpack(memory), cupy.from_dlpack(memory)
    assert tensor.data_ptr() == array.data.ptr == memory.handle
    del memory
    assert (tensor == 3).all()


def test_buffers_outlive_the_work_on_another_stream(cuda, torch):
    desc, side = tw.MemoryDesc((1 << 20,), "f32"), torch.cuda.Stream()
    add, result = (
        cuda.primitive_desc(tw.Binary("add", desc, desc)).create(),
        torch.empty(1 << 20, device="cuda"),
    )
    borrowed = torch.full((1 << 20,), 1.0, device="cuda")
    own = tw.binary("mul", borrowed, 2, out=cuda.create_memory(desc))
    add.execute(borrowed, own, dst=result)
    result.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY)
    add.execute(borrowed, own, dst=result, stream=side)
    del borrowed, own
    gc.collect()
    noise = torch.full((1 << 20,), 9.0, device="cuda")
    others = [tw.reorder(noise, out=cuda.create_memory(desc)) for _ in range(4)]
    side.synchronize()
    assert (result == 3).all() and len(others) == 4


def test_threads_without_a_context(cuda, torch):
    xs, results = [torch.full((999,), float(n), device="cuda") for n in range(8)], [None] * 8

    def work(n):
        for _ in range(200):
            results[n] = tw.binary("mul", xs[n], n)

    threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [result.unique().item() for result in results] == [n * n for n in range(8)]


def test_long_runs_leave_device_memory_flat(cuda):
    whole = tw.reorder(np.ones(3000, np.float32), out=cuda.create_memory(tw.MemoryDesc((3000,), "f32")))

    def calls(count):
        for n in range(count):
            part = whole.view((1 + n % 300,), (0,))
            tw.concat([part, part]) if n % 50 == 0 else tw.quantize(part, 1 + n)
        cuda.stream.synchronize()
        return cuda.runtime.pool_bytes

    assert calls(5_000) >= calls(100_000)


@pytest.mark.huge
def test_a_transpose_past_2_31_elements(torch):
    x = torch.randint(0, 256, (50_000, 44_001), dtype=torch.uint8, device="cuda")
    assert torch.equal(tw.reorder(x.T), x.T)

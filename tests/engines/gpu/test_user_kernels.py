"""Users' own kernels, on each engine that has a runtime."""

import gc
import runpy

import numpy as np
import pytest
from children import ROOT
from conftest import need, need_engine
from support import fetch

import tilewise as tw

SOURCES = {
    "opencl": """kernel void axpy(global float* y, global const float* x, float a, int n) {
        int i = get_global_id(0); if (i < n) y[i] = a * x[i] + OFFSET; }""",
    "cuda": """__global__ void axpy(float* y, const float* x, float a, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n) y[i] = a * x[i] + OFFSET; }""",
}
X = np.arange(100, dtype=np.float32)


@pytest.fixture(params=["opencl", "cuda"])
def device(request):
    return need_engine(request.param)


@pytest.fixture
def opencl():
    return need_engine("opencl")


def put(device, array):
    return tw.reorder(array, out=device.create_memory(tw.MemoryDesc(array.shape, array.dtype)))


def axpy(device, offset=1):
    device.runtime.load_source("axpy", SOURCES[device.kind])
    return device.runtime.build_kernel("axpy", "axpy", [f"-DOFFSET={offset}"])


@pytest.mark.parametrize(("whole", "group"), [(100, None), ((128,), (32,))])
def test_run(device, whole, group):
    kernel, y, start = axpy(device), put(device, X * 0), device.stream.record()
    kernel.set_args(y, put(device, X), 2, 100)  # an int for a float is converted
    event = device.runtime.run(kernel, whole, group)
    assert event.seconds_since(start) >= 0
    device.runtime.synchronize()
    np.testing.assert_array_equal(fetch(y), 2 * X + 1)


def test_builds_are_cached_by_options(device):
    assert axpy(device).native is axpy(device).native is not axpy(device, 2).native


def test_streams_and_events(device):
    first, second, desc = device.create_stream(), device.create_stream(), tw.MemoryDesc((100,), "f32")
    square, x = device.primitive_desc(tw.Eltwise("square", desc)).create(), put(device, X / 8)
    device.stream.synchronize()
    square.execute(x, dst=x, stream=first)
    second.wait(first.record())
    square.execute(x, dst=x, stream=second)
    second.synchronize()
    np.testing.assert_array_equal(fetch(x), np.square(np.square(X / 8)))


def test_map(device):
    runtime, memory = device.runtime, device.create_memory(tw.MemoryDesc((10, 10), "f32", "ba"))
    with runtime.mapped(memory) as array:
        array[...] = X.reshape(10, 10)
        with pytest.raises(tw.InvalidArguments, match="already mapped"):
            runtime.map(memory)
        kernel = axpy(device)
        kernel.set_args(memory, memory, 1.0, 100)
        with pytest.raises(tw.InvalidArguments, match="still mapped"):
            runtime.run(kernel, 100)
    np.testing.assert_array_equal(fetch(memory).ravel(), X)
    with pytest.raises(tw.InvalidArguments, match="not mapped"):
        runtime.unmap(memory)


def test_the_pool_reuses_memory(device):
    runtime, sizes = device.runtime, []
    for _ in range(20):
        runtime.allocate(64 << 20)
        gc.collect(0)
        runtime.synchronize()
        sizes.append(runtime.pool_bytes)
    assert 64 << 20 <= sizes[-1] <= sizes[1]
    runtime.release_unused()
    assert runtime.pool_bytes < sizes[-1]
    with pytest.raises(tw.OutOfMemory):
        runtime.allocate(1 << 44)


def test_errors_name_the_cause(device):
    runtime, kernel, y = device.runtime, axpy(device), put(device, X)
    runtime.load_source("broken", SOURCES[device.kind].replace("x[i]", "no_such_name"))
    with pytest.raises(tw.DeviceError, match="no_such_name"):
        runtime.build_kernel("broken", "axpy", "-DOFFSET=0")
    kernel.set_args(y, y, 1.0)
    refusals = {
        "already taken": lambda: runtime.load_source("axpy", "// other"),
        "no source is loaded": lambda: runtime.build_kernel("nothing", "axpy"),
        "unknown kernel 'saxpy'": lambda: runtime.build_kernel("axpy", "saxpy", "-DOFFSET=0"),
        "argument 3 of axpy is missing": lambda: runtime.run(kernel, 100),
        "another engine": lambda: kernel.set_arg(0, put(tw.engine("cpu"), X)),
        "expected a Memory": lambda: kernel.set_arg(0, 1),
        "does not fit the kernel's int32": lambda: kernel.set_arg(3, 1.5),
        "has 4 arguments": lambda: kernel.set_arg(4, 1),
    }
    for message, call in refusals.items():
        with pytest.raises(tw.InvalidArguments, match=message):
            call()
    kernel.set_arg(3, 100)
    with pytest.raises(tw.InvalidArguments, match="too large"):
        runtime.run(kernel, 2 * runtime.max_work_group_size, 2 * runtime.max_work_group_size)
    with pytest.raises(tw.InvalidArguments, match="not a multiple"):
        runtime.run(kernel, 100, 32)
    np.testing.assert_array_equal(fetch(y), X)


def test_a_custom_node_runs_between_fused_kernels_and_is_profiled(device):
    def run(x, a, dst, stream):
        kernel = axpy(device)
        kernel.set_args(dst, x, a, dst.shape[0])
        device.runtime.run(kernel, dst.shape, stream=stream)

    first_half = tw.CustomKernel("half", lambda x: tw.MemoryDesc((x.shape[0] // 2,), "f32"), run)
    compiled = tw.fuse(lambda x, a: first_half(x + 1, a) * 2).compile(put(device, X), 3.0)
    compiled.profiling = True
    for count in (100, 30):
        np.testing.assert_array_equal(
            fetch(compiled.execute(put(device, X[:count]), 3.0)), 6 * X[: count // 2] + 8
        )
    rows = compiled.profile().kernels
    assert [(row.name, row.count) for row in rows] == [("add", 2), ("half", 2), ("mul", 2)]
    assert sum(row.seconds for row in rows) > 0


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
def test_images_hold_tensors_four_channels_a_pixel(opencl, dtype):
    runtime, tensor = opencl.runtime, np.arange(2 * 5 * 3 * 7).reshape(2, 5, 3, 7).astype(dtype)
    image = runtime.create_tensor_image(tensor.shape, dtype)
    assert (image.width, image.height) == (7 * 2, 2 * 3)
    runtime.write_image(image, put(opencl, tensor))
    pixels = np.pad(tensor, ((0, 0), (0, 3), (0, 0), (0, 0))).transpose(0, 2, 3, 1).reshape(6, 14, 4)
    np.testing.assert_array_equal(runtime.read_image(image), pixels)
    runtime.write_image(image, pixels + 1)
    np.testing.assert_array_equal(runtime.read_image(image, np.empty_like(tensor)), tensor + 1)


def test_overlap_with_a_sub_buffer_is_seen(opencl):
    cl, x = need("pyopencl"), np.arange(4096, dtype=np.float32)
    native = cl.Buffer(opencl.context, cl.mem_flags.READ_WRITE, x.nbytes)
    whole = tw.reorder(x, out=opencl.create_memory(tw.MemoryDesc(x.shape, "f32"), native))
    region = native.get_sub_region(4096, 12000)
    part = opencl.create_memory(tw.MemoryDesc((3000,), "f32"), region)
    tw.binary("add", whole.view((3000,), (0,)), 1.0, out=part)
    x[1024:4024] = x[:3000] + 1
    np.testing.assert_array_equal(fetch(whole), x)
    with pytest.raises(tw.InvalidArguments, match="too small"):
        opencl.create_memory(tw.MemoryDesc((3001,), "f32"), region)
    del native, whole, region
    gc.collect()
    np.testing.assert_array_equal(fetch(part), x[1024:4024])


def test_read_only_buffers_are_not_written_and_images_are_not_borrowed(opencl):
    cl, desc = need("pyopencl"), tw.MemoryDesc(X.shape, "f32")
    native = cl.Buffer(opencl.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=X)
    memory = opencl.create_memory(desc, native)
    with pytest.raises(tw.InvalidArguments, match=r"out: .*read-only"):
        tw.binary("add", memory, 1.0, out=memory)
    np.testing.assert_array_equal(fetch(tw.binary("add", memory, 1.0)), X + 1)
    with pytest.raises(tw.InvalidArguments, match="pyopencl Buffer"):
        opencl.create_memory(desc, opencl.runtime.create_image(8, 8).handle)


def test_image_limits(opencl):
    runtime = opencl.runtime
    assert runtime.image_pitch_alignment >= 0
    for width, height in ((runtime.max_image_width + 1, 1), (1, runtime.max_image_height + 1)):
        with pytest.raises(tw.InvalidArguments, match="too large"):
            runtime.create_image(width, height)
    with pytest.raises(tw.InvalidArguments, match="does not fill"):
        runtime.write_image(runtime.create_image(2, 2), np.zeros((3, 2, 4), np.float32))


def test_what_a_device_lacks_is_declined_with_the_reason(opencl, monkeypatch):
    class Single:
        double_fp_config, max_work_group_size = 0, 256

    monkeypatch.setattr(opencl, "device", Single())
    with pytest.raises(tw.Unimplemented, match="has no f64 arithmetic"):
        opencl.primitive_desc(tw.Eltwise("exp", tw.MemoryDesc((4,), "f64")))
    assert opencl.primitive_desc(tw.Reorder(tw.MemoryDesc((4,), "f64"))).name == "opencl:vector"


def test_the_image_example(opencl, capsys):
    runpy.run_path(str(ROOT / "examples" / "custom_kernel.py"), run_name="__main__")
    assert "blur" in capsys.readouterr().out


@pytest.mark.parametrize("skew", [1, 4, 8, 16])
def test_a_buffer_over_host_memory_may_be_aligned_to_anything(skew):
    engine, cl = need_engine("opencl"), need("pyopencl")
    raw, values = np.zeros(4200, np.uint8), np.arange(-512, 512, dtype=np.float32)
    host = raw[-raw.ctypes.data % 64 + skew :][:4096].view(np.float32)
    host[:] = values
    buffer = cl.Buffer(engine.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=host)
    memory = engine.create_memory(tw.MemoryDesc(host.shape, "f32"), buffer)
    for start in (0, 3):
        part = memory.view((1000,), (start,))
        assert tw.eltwise("abs", part).tobytes() == abs(values[start:][:1000]).tobytes()
    assert tw.eltwise("abs", memory, out=memory).tobytes() == abs(values).tobytes()

"""The releases of CUDA's compiler libraries and driver that may meet on one machine."""

import re
import threading
from pathlib import Path

import numpy as np
import pytest
from conftest import need, need_engine

import tilewise as tw
from tilewise.engines.gpu.schedule.choices import Hardware
from tilewise.engines.gpu.schedule.team_geometry import team_launches

EMPTY_KERNEL = """
define void @tilewise() {
  ret void
}
!1 = !{void ()* @tilewise, !"kernel", i32 1}
!nvvm.annotations = !{!1}
"""
# Each of these is in the driver of CUDA 12.0, by the versions that cuda-bindings 12.9 asks the driver for.
IN_CUDA_12_0 = """
    CtxPopCurrent CtxPushCurrent CtxSynchronize DeviceGet DeviceGetAttribute DeviceGetCount DeviceGetName
    DevicePrimaryCtxRetain DeviceTotalMem DriverGetVersion EventCreate EventDestroy EventElapsedTime
    EventQuery EventRecord EventSynchronize FuncGetAttribute FuncSetAttribute GetErrorString
    GraphRetainUserObject Init LaunchKernel MemAlloc MemAllocFromPoolAsync MemFree MemFreeAsync MemHostAlloc
    MemHostGetDevicePointer MemPoolCreate MemPoolGetAttribute MemPoolSetAttribute MemPoolTrimTo
    MemcpyDtoHAsync MemcpyHtoDAsync ModuleGetFunction ModuleLoadData PointerGetAttribute StreamCreate
    StreamDestroy StreamGetCaptureInfo StreamIsCapturing StreamSynchronize StreamWaitEvent
    ThreadExchangeStreamCaptureMode UserObjectCreate
""".split()


@pytest.fixture
def compiler():
    need("cuda.bindings")
    from tilewise.engines.cuda import compiler

    return compiler


def test_ptx_of_a_newer_nvvm_compiles(compiler):
    ptx = re.sub(rb"\.version \S+", b".version 9.99", compiler.to_ptx(EMPTY_KERNEL, 90))
    assert compiler._assemble(ptx, 90).image.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("declared", "toolkit", "read"),
    [("9.5", (13, 0), "9.0"), ("9.0", (13, 5), "9.0"), ("8.8", (12, 8), "8.7"), ("8.8", (12, 4), "8.4")],
)
def test_the_version_of_ptx_is_only_ever_lowered(compiler, declared, toolkit, read):
    header = "// .version 1.1\n.version {}\n.target sm_90\n"
    assert compiler._readable_by(header.format(declared).encode(), toolkit).decode() == header.format(read)


class _NoDevice:
    """A context whose launchers are just the cubins that it is asked to load."""

    def load_function(self, image, symbol, dynamic_shared_bytes):
        return image

    def launcher(self, function):
        return function


@pytest.fixture
def new_toolchain(compiler, tmp_path, monkeypatch):
    """Give a function that makes a toolchain, as each new process does. They share a cache."""
    from tilewise.engines.cuda.toolchain import CudaToolchain

    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))
    return lambda capability=90: CudaToolchain(_NoDevice(), capability)


def sum_of_rows(length):
    from tilewise.engines.cuda.tables import BoxFinder
    from tilewise.engines.cuda.toolchain import CudaRoutine

    (stage,) = tw.Reduction("sum", tw.MemoryDesc((600, length), "f32"), 1).plan.stages
    ((kernel, _),) = team_launches(stage, Hardware(32, 1024, 32, 227 << 10), [0, 0], False)
    return CudaRoutine(kernel, BoxFinder.NOBODY)


def test_a_later_process_neither_writes_nor_compiles_a_kernel(new_toolchain):
    first = new_toolchain().load(sum_of_rows(8))
    assert first.launch.startswith(b"\x7fELF")
    later = new_toolchain()
    later.write = later.compilers = None
    assert later.load(sum_of_rows(8)) == first
    assert new_toolchain(80).load(sum_of_rows(8)) != first != new_toolchain().load(sum_of_rows(16))


def test_another_release_of_nvvm_compiles_afresh(new_toolchain, compiler, monkeypatch):
    keys, header = [], compiler._nvvm_release(90)
    assert re.search(rb"release \d+\.\d+, V\d+\.\d+\.\d+", header)
    for release in (header, header, header.replace(b"release ", b"release 1")):
        monkeypatch.setattr(compiler, "_nvvm_release", lambda capability, release=release: release)
        toolchain = new_toolchain()
        toolchain.load(sum_of_rows(8))
        keys += toolchain.loaded
    assert keys[0] == keys[1] != keys[2]


def test_kernels_compile_side_by_side(new_toolchain, compiler, monkeypatch):
    """Each compilation waits for the other, so that one after another would time out."""
    meeting, to_cubin, toolchain = threading.Barrier(2, timeout=60), compiler.to_cubin, new_toolchain()
    monkeypatch.setattr(compiler, "to_cubin", lambda *args: (meeting.wait(), to_cubin(*args))[1])
    routines = sum_of_rows(8), sum_of_rows(16)
    first, second = toolchain.side_by_side(lambda: list(map(toolchain.load_or_postpone, routines)), 2)
    assert first.launch[:4] == second.launch[:4] == b"\x7fELF" and first != second


def test_a_thread_is_held_to_fewer_registers_only_if_little_spills(compiler):
    from tilewise.engines.cuda.code import CudaCode
    from tilewise.engines.cuda.tables import BoxFinder

    weight = tw.MemoryDesc((5120,), "bf16")
    (stage,) = tw.Normalization("layer_norm", tw.MemoryDesc((99, 5120), "bf16"), weight, weight).plan.stages
    ((kernel, _),) = team_launches(stage, Hardware(32, 1024, 32, 227 << 10), [0] * len(stage.args), False)
    source = CudaCode(90, BoxFinder.NOBODY).kernel_source(kernel)
    unlimited = compiler._assemble(compiler.to_ptx(source, 90), 90)
    assert unlimited.registers > 32 and unlimited.spilled_bytes == 0
    roomy, cramped, nearly = unlimited.registers, 24, unlimited.registers - 8
    assert compiler.to_cubin(source, 90, [cramped, roomy]) == unlimited.image
    assert compiler.to_cubin(source, 90, [nearly]) != unlimited.image


def test_one_driver_call_alone_is_newer_than_cuda_12_0():
    root = Path(__file__).parents[3]
    sources = [*(root / "engines").rglob("*.py"), *(root / "memory").rglob("*.py")]
    called = {name for path in sources for name in re.findall(r"\bcu\.cu([A-Z]\w+)", path.read_text())}
    assert called.difference(IN_CUDA_12_0) == {"CtxRecordEvent"}


def test_lent_memory_is_freed_without_that_call(monkeypatch):
    engine = need_engine("cuda")
    from tilewise.engines.cuda import driver

    monkeypatch.setattr(engine.context, "records_all_work", False)
    monkeypatch.setattr(driver.cu, "cuCtxRecordEvent", None)
    engine.runtime.release_unused()
    before = engine.runtime.pool_bytes
    for _ in range(40):
        memory = engine.create_memory(tw.MemoryDesc((32 << 20,), "u8"))
        assert memory.__cuda_array_interface__["shape"] == (32 << 20,)
    assert engine.runtime.pool_bytes - before < 10 * (32 << 20)


def test_a_struct_argument_must_have_its_size():
    engine = need_engine("cuda")
    source = 'extern "C" __global__ void put(float* x, float2 v) { x[0] = v.x; x[1] = v.y; }'
    engine.runtime.load_source("put a pair", source)
    kernel, memory = engine.runtime.build_kernel("put a pair", "put"), engine.runtime.allocate(8)
    kernel.set_args(memory, np.float32([1, 2]).tobytes())
    engine.runtime.run(kernel, 1)
    assert memory.tobytes() == np.float32([1, 2]).tobytes()
    kernel.set_arg(1, np.float32(1))
    with pytest.raises(tw.InvalidArguments, match="argument 1 of put takes 8 bytes"):
        engine.runtime.run(kernel, 1)

"""Compiling CPU kernels keeps their machine code and not the tools that made it, and uses several threads."""

import ctypes
import threading

import numpy as np
import pytest
from llvmlite.binding import ffi
from support import Written

import tilewise as tw
from tilewise.engines.cpu import compiler, numba_internals


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    tw.eltwise("abs", np.float32([1]))  # which loads the driver
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))


def giving(number):
    return Written(f"define i64 @number.UNIQUE() {{ ret i64 {number} }}")


def test_the_pass_manager_of_each_kernel_is_freed_once(monkeypatch):
    compiler.load(giving(-1), "number")  # Numba makes some of its own as it starts
    calls, name = [], "LLVMPY_DisposeNewModulePassManger"
    free = getattr(ffi.lib, name)
    monkeypatch.setitem(ffi.lib._fntab, name, lambda *args: calls.append(name) or free(*args))
    for number in range(3):
        assert compiler.load(giving(number), "number")
    assert len(calls) == 3


def test_the_kernels_of_a_graph_compile_side_by_side(monkeypatch):
    """Each of the first two compilations waits for the other, so that one after another would time out."""
    meeting, met, optimise = threading.Barrier(2, timeout=60), [], numba_internals.CodeGenerator.optimise

    def optimise_together(generator, module):
        if len(met) < 2:
            met.append(threading.get_ident())
            meeting.wait()
        optimise(generator, module)

    monkeypatch.setattr(numba_internals.CodeGenerator, "optimise", optimise_together)
    monkeypatch.setattr("tilewise.engines.cpu.engine.get_num_threads", lambda: 2)
    a, b = np.arange(300, dtype=np.int16), np.arange(77, dtype=np.uint16)
    first, second = tw.fuse(lambda a, b: (((a * a) ^ a) % 11 - a, ((b | 5) * b) // 3 + b))(a, b, dtype="s32")
    a, b = a.astype(int), b.astype(int)
    assert first.tolist() == (((a * a) ^ a) % 11 - a).tolist()
    assert second.tolist() == (((b | 5) * b) // 3 + b).tolist()
    assert len(set(met)) == 2


def test_a_source_that_fails_to_build_is_named_and_spoils_no_other():
    routines = [giving(100), Written("define nonsense"), giving(101)]
    with pytest.raises(tw.DeviceError, match="failed to build; its source is in"):
        compiler.TOOLCHAIN.side_by_side(
            lambda: [compiler.load_or_postpone(each, "number") for each in routines], 3
        )
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(compiler.load(routines[2], "number"))() == 101

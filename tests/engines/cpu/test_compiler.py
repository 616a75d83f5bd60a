"""Compiling a CPU kernel keeps its machine code, and not the tools that made it."""

import numpy as np
from llvmlite.binding import ffi

import tilewise as tw
from tilewise.engines.codegen import cache
from tilewise.engines.cpu import compiler


def test_the_pass_manager_of_each_kernel_is_freed_once(monkeypatch):
    tw.eltwise("abs", np.float32([1]))  # Numba makes some of its own as it starts
    calls = []

    def watch(name):
        function = getattr(ffi.lib, name)
        monkeypatch.setitem(ffi.lib._fntab, name, lambda *args: calls.append(name) or function(*args))

    run, free = "LLVMPY_RunNewModulePassManager", "LLVMPY_DisposeNewModulePassManger"
    watch(run)
    watch(free)
    monkeypatch.setattr(cache, "fetch", lambda key, make: make())
    for number in range(3):
        assert compiler.load(f"define i64 @number.UNIQUE() {{ ret i64 {number} }}", "number")
    assert calls == [run, free] * 3

"""Holds every use of Numba, and of llvmlite's private names. Importing this module imports neither."""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...memory import cpython
from ...memory.errors import DeviceError

TESTED = "0.62 to 0.68"


@contextlib.contextmanager
def explain_version_errors() -> Iterator[None]:
    """Turn the error from a private name that has moved into one that names the versions."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        from importlib import metadata

        versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numba", "llvmlite", "numpy"))
        raise DeviceError(
            f"Tilewise cannot use this Numba ({versions}); it is tested with numba {TESTED}: {error}"
        ) from error


def _unlocked(name: str) -> Any:
    """Return a function of llvmlite's library without the lock that lets only one thread into LLVM.

    LLVM itself lets threads work at once, if each has its own context and target machine.
    """
    from llvmlite.binding import ffi

    return getattr(ffi.lib, name)._cfn


class CodeGenerator:
    """Numba's optimiser and code generator for one processor. One thread at a time may use each."""

    def __init__(self, cpu: str, features: str) -> None:
        from numba.core.codegen import JITCPUCodegen

        class Codegen(JITCPUCodegen):  # type: ignore[misc]
            def _get_host_cpu_name(self) -> str:
                return cpu

            def _get_host_cpu_features(self) -> str:
                return features

        self._codegen = Codegen("tilewise")
        # If this is made in an exit handler, llvmlite would dispose of it after its own modules have gone.
        cpython.keep_forever(self._codegen)

    def optimise(self, module: Any) -> None:
        """Optimise a module once. Numba's two earlier rounds are for reference counts, and take as long."""
        from llvmlite.binding.newpassmanagers import NewPassManager

        module.data_layout = self._codegen._data_layout
        passes, builder = self._codegen._module_pass_manager()
        try:
            _unlocked("LLVMPY_RunNewModulePassManager")(passes, module, builder)
        finally:
            # The passes now hold about 0.2 MB. llvmlite 0.45 to 0.50 never frees them, as their class
            # inherits an empty `_dispose` first. Detaching keeps a release that does from doing so again.
            NewPassManager._dispose(passes)
            passes.detach()

    def emit(self, module: Any) -> bytes:
        """Return the object file of a module."""
        from llvmlite.binding import ffi

        with ffi.OutputString() as error:
            as_object_file = 1
            emit = _unlocked("LLVMPY_TargetMachineEmitToMemory")
            buffer = emit(self._codegen._tm, module, as_object_file, error)
            if not buffer:
                raise RuntimeError(str(error))
        try:
            return ctypes.string_at(
                ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
            )
        finally:
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def _definition(compiled: Any) -> str:
    """Return the LLVM definition of a function that Numba has compiled, or "" if its module has none."""
    name = re.escape(compiled.fndesc.llvm_func_name)
    match = re.search(rf'^define [^@\n]*@"?{name}"?\(.*?^}}', compiled.library.get_llvm_str(), re.M | re.S)
    return match[0] if match else ""


@explain_version_errors()
def scalar_function(ufunc: Any, loop: Sequence[np.dtype[Any]]) -> tuple[str, str] | None:
    """Return the LLVM module behind one loop of a `numba.vectorize` function, and its function's name.

    `loop` is the types of the arguments and then of the result. Return None if that function can raise an
    error or allocate.
    """
    import numba

    signature = numba.from_dtype(loop[-1])(*map(numba.from_dtype, loop[:-1]))
    dispatcher = ufunc._dispatcher
    overloads = dispatcher.overloads.values()
    compiled = next(overload for overload in overloads if overload.signature.args == signature.args)
    if not _definition(compiled):  # It came from Numba's cache, which keeps only machine code.
        options = {"error_model": "numpy", "fastmath": dispatcher.targetoptions.get("fastmath", False)}
        (compiled,) = numba.njit(signature, **options)(dispatcher.py_func).overloads.values()
    _, _, body = _definition(compiled).partition("\n")
    if "%excinfo" in body:
        return None
    return compiled.library.get_llvm_str(), compiled.fndesc.llvm_func_name

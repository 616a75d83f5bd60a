"""Compiles LLVM IR for the host with Numba. Every use of Numba on the CPU is here."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import marshal
from collections.abc import Iterator
from importlib import metadata
from typing import Any, NamedTuple

from ...memory.errors import DeviceError
from ..codegen import cache
from ..codegen.compile_lock import compiling

MODULE_BREAK = "\n; A module to link in\n"
TESTED_NUMBA = "0.62 to 0.68"
_loaded: dict[str, Any] = {}  # Numba never frees machine code, so neither does this


class Target(NamedTuple):
    """The CPU that code is made for: the host, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise."""

    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def permutes_from(self) -> int:
        """The bits of the narrowest element that one instruction moves to any lane of a vector."""
        return 8 if "avx512vbmi" in self.features else 16 if "avx512bw" in self.features else 32

    @property
    def has_half(self) -> bool:
        """Without the instructions, LLVM would call a helper that the process does not have."""
        return "f16c" in self.features or self.is_arm

    @property
    def streams_quickly(self) -> bool:
        """Whether a burst of stores past the cache beats fetching the lines beforehand, behind other work."""
        return self.cpu not in ("skylake-avx512", "cascadelake", "cooperlake")

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86


@contextlib.contextmanager
def numba_internals() -> Iterator[None]:
    """Around any use of what Numba does not promise to keep."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        found = ", ".join(f"{name} {metadata.version(name)}" for name in ("numba", "llvmlite", "numpy"))
        raise DeviceError(
            f"Tilewise cannot use this Numba ({found}); it is tested with numba {TESTED_NUMBA}: {error}"
        ) from error


def _free_passes(passes: Any) -> None:
    """Free a pass manager, which holds about 0.2 MB once it has optimised a kernel.

    llvmlite 0.45 to 0.50 never does: the class inherits an empty `_dispose` ahead of the one that frees it.
    """
    from llvmlite.binding.newpassmanagers import NewPassManager

    NewPassManager._dispose(passes)
    passes.detach()  # so that a release that does free it will not do so again


@functools.cache
def _codegen() -> Any:
    from numba.core.codegen import JITCodeLibrary, JITCPUCodegen

    class Library(JITCodeLibrary):  # type: ignore[misc]
        """Optimises once. Numba's two earlier rounds are for reference counts, and would double the time."""

        def _optimize_functions(self, module: Any) -> None:
            module.data_layout = self._final_module.data_layout

        def _optimize_final_module(self) -> None:
            passes, builder = self.codegen._module_pass_manager()
            try:
                passes.run(self._final_module, builder)
            finally:
                _free_passes(passes)

    class Codegen(JITCPUCodegen):  # type: ignore[misc]
        _library_class = Library

    codegen = Codegen("tilewise")
    # Threads run the code until the very end.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((codegen, _loaded)))
    return codegen


@functools.cache
def target() -> Target:
    with compiling(), numba_internals():
        triple, cpu, features = _codegen().magic_tuple()
    return Target(triple, cpu, frozenset(name[1:] for name in features.split(",") if name.startswith("+")))


def load(source: str, name: str) -> int:
    """Compile `source`, or fetch it from the cache, and give the address of its function `name`.

    In the source that is called `name.UNIQUE`. All modules share one namespace, so the suffix becomes a
    hash of everything that shapes the code.
    """
    with compiling(), numba_internals():
        import llvmlite
        import numba
        from numba.core.compiler_lock import global_compiler_lock

        codegen = _codegen()
        versions = numba.__version__, llvmlite.__version__
        key = cache.digest(source, codegen.magic_tuple(), *versions, numba.config.OPT)
        if key not in _loaded:
            with global_compiler_lock:
                stored = cache.fetch(key, lambda: _compile(source.replace(".UNIQUE", f".{key}"), key))
                if key not in _loaded:
                    _loaded[key] = codegen.unserialize_library(marshal.loads(stored))
        return _loaded[key].get_pointer_to_function(f"{name}.{key}")


def _compile(source: str, key: str) -> bytes:
    import llvmlite.binding

    try:
        text = f'target triple = "{target().triple}"\n{source}'
        module, *others = map(llvmlite.binding.parse_assembly, text.split(MODULE_BREAK))
        for other in others:
            module.link_in(other)
        for value in (*module.functions, *module.global_variables):  # only our own names are unique
            if not (value.is_declaration or value.name.endswith(key) or value.name.startswith("llvm.")):
                value.linkage = "internal"
        module.verify()
    except RuntimeError as error:
        raise DeviceError(
            f"a CPU kernel failed to build; {cache.save_source(key, source)}\n{error}"
        ) from None
    library = _codegen().create_library(key)
    library.enable_object_caching()
    library.add_llvm_module(module)
    stored = marshal.dumps(library.serialize_using_object_code())
    _loaded[key] = library
    return stored

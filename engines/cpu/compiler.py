"""Turns routines of LLVM IR into machine code in this process, by way of the kernel cache.

A routine here is a step or the driver, and can write its source. A warm cache does not import Numba.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from ...memory import cpython
from ...memory.errors import DeviceError
from ..codegen import cache
from ..codegen.compile_lock import compiling
from ..codegen.toolchain import Toolchain, hash_of_generators
from .numba_internals import CodeGenerator, explain_version_errors
from .target import Target, current_target, processor

MODULE_BREAK = "\n; A module to link in\n"  # It separates the modules of a source that has several.


class Routine(Protocol):
    """A hashable value whose `repr` shows all that its code depends on, apart from the target."""

    def source(self, target: Target) -> str:
        """Return LLVM IR in which each name that is to be found ends in ".UNIQUE".

        All routines share one namespace, so that suffix becomes the hash of the source.
        """

    def __hash__(self) -> int: ...


@functools.cache
def _linker() -> Any:
    """Return the LLVM engine that holds all machine code. It only links object files, and compiles none."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    cpython.keep_forever(engine)
    return engine


@explain_version_errors()
def _compile(generator: CodeGenerator, key: str, source: str) -> bytes:
    """Return the object file of a source. Several threads may be here, each with a generator of its own."""
    import llvmlite.binding as llvm

    source = source.replace(".UNIQUE", f".{key}")
    texts = f'target triple = "{current_target().triple}"\n{source}'.split(MODULE_BREAK)
    try:
        with llvm.create_context() as context, llvm.parse_assembly(texts[0], context) as module:
            for text in texts[1:]:
                module.link_in(llvm.parse_assembly(text, context))
            for value in (*module.functions, *module.global_variables):  # Only our own names are unique.
                if not (value.is_declaration or value.name.endswith(key) or value.name.startswith("llvm.")):
                    value.linkage = "internal"
            module.verify()
            generator.optimise(module)
            return generator.emit(module)
    except RuntimeError as error:
        raise DeviceError(
            f"a CPU kernel failed to build; {cache.save_source(key, source)}\n{error}"
        ) from None


class _CpuToolchain(Toolchain[str, str]):
    """The toolchain of the host's processor. Of loaded code it keeps the key, which ends all its names."""

    def __init__(self) -> None:
        super().__init__(hash_of_generators(Path(__file__).parent))
        self._code_generators: list[CodeGenerator] = []

    def settings(self) -> tuple[object, ...]:
        import llvmlite

        return processor(), llvmlite.__version__, os.environ.get("NUMBA_OPT")

    @explain_version_errors()
    def write(self, routine: Routine) -> str:
        return routine.source(current_target())

    @explain_version_errors()
    def compilers(self, count: int) -> list[Callable[[str, str], bytes]]:
        while len(self._code_generators) < count:
            _, cpu, features = processor()
            self._code_generators.append(CodeGenerator(cpu, features))
        _linker()  # This also prepares LLVM to read inline assembly.
        return [functools.partial(_compile, generator) for generator in self._code_generators[:count]]

    @explain_version_errors()
    def link(self, key: str, machine_code: bytes) -> str:
        import llvmlite.binding as llvm

        _linker().add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        _linker().finalize_object()
        return key


TOOLCHAIN = _CpuToolchain()


@functools.cache
def _address(name: str, key: str) -> int:
    with compiling():
        return _linker().get_function_address(f"{name}.{key}")


def load(routine: Routine, name: str) -> int:
    """Return the address of one of a routine's functions."""
    return _address(name, TOOLCHAIN.load(routine))


def load_or_postpone(routine: Routine, name: str) -> int:
    """Do as `load` does. But inside `side_by_side`, return 0 for a routine that is yet to be compiled."""
    key = TOOLCHAIN.load_or_postpone(routine)
    return _address(name, key) if key else 0

"""Turns routines of LLVM IR into machine code in this process, by way of the kernel cache.

A routine is the key of one module of code, such as a step or the driver, and can write its source.

The cache has two entries for a routine. One, under a hash of its source, is the object file. The other, under
a hash of the routine's `repr` and of the files that generate it, names the first. So a warm cache neither
writes the source again nor imports Numba.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ...memory import cpython, system
from ...memory.errors import DeviceError
from ...primitives.scalar import expression
from ..codegen import cache
from ..codegen.compile_lock import compiling
from .numba_internals import CodeGenerator, explain_version_errors
from .target import Target, current_target, processor

MODULE_BREAK = "\n; A module to link in\n"  # It separates the modules of a source that has several.
_T = TypeVar("_T")


class Routine(Protocol):
    """A hashable value whose `repr` shows all that its code depends on, apart from the target."""

    def source(self, target: Target) -> str:
        """Return LLVM IR in which each name that is to be found ends in ".UNIQUE".

        All routines share one namespace, so that suffix becomes the hash of the source.
        """


def _hash_of_generators() -> str:
    """Return a hash of the files that write source. Where there are no files, it is new in each process."""
    folders = [
        Path(module).parent for module in (__file__, cache.__file__, expression.__file__, system.__file__)
    ]
    contents = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(contents) or os.urandom(16)).hexdigest()


_GENERATORS = _hash_of_generators()
# The hash of the source of each routine that is loaded. Routines of two classes may be equal as tuples.
_keys: dict[tuple[type, Routine], str] = {}
_loaded: set[str] = set()  # the keys of the code that is linked, which is never freed
_idle_generators: list[CodeGenerator] = []
# Inside `side_by_side`, the sources that are yet to be compiled, by their keys.
_postponed = contextvars.ContextVar[dict[str, str] | None]("postponed", default=None)


@functools.cache
def _settings() -> tuple[object, ...]:
    """Return all that machine code depends on, apart from its source."""
    import llvmlite

    return processor(), llvmlite.__version__, os.environ.get("NUMBA_OPT")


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


def _link(key: str, object_file: bytes) -> None:
    """Load an object file into this process."""
    import llvmlite.binding as llvm

    _linker().add_object_file(llvm.ObjectFileRef.from_data(object_file))
    _linker().finalize_object()
    _loaded.add(key)


def _compile(key: str, source: str, generator: CodeGenerator) -> bytes:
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


def _on_threads(work: Callable[[CodeGenerator], None], generators: Iterable[CodeGenerator]) -> None:
    """Call `work` with each generator, the first on this thread and the others on new ones."""
    first, *others = generators
    threads = []
    for generator in others:
        thread = threading.Thread(target=work, args=(generator,), name="tilewise compiler", daemon=True)
        with contextlib.suppress(RuntimeError):  # At exit no thread starts, and this one does all the work.
            thread.start()
            threads.append(thread)
    work(first)
    for thread in threads:
        thread.join()


def _compile_all(sources: dict[str, str], threads: int) -> None:
    """Compile, store and link some sources, on at most so many threads."""
    with compiling(), explain_version_errors():
        waiting = [(key, source) for key, source in sources.items() if key not in _loaded]
        waiting.sort(key=lambda pair: len(pair[1]), reverse=True)
        remaining = iter(waiting)  # The threads share this, and so take the longest sources first.
        outcomes: dict[str, bytes | BaseException] = {}

        def work(generator: CodeGenerator) -> None:
            for key, source in remaining:
                try:
                    outcomes[key] = _compile(key, source, generator)
                except BaseException as error:
                    outcomes[key] = error

        count = max(min(threads, len(waiting)), 1)
        while len(_idle_generators) < count:
            _, cpu, features = processor()
            _idle_generators.append(CodeGenerator(cpu, features))
        _linker()  # This also prepares LLVM to read inline assembly.
        _on_threads(work, _idle_generators[:count])
        for key, outcome in outcomes.items():
            if isinstance(outcome, BaseException):
                raise outcome
            cache.write(key, outcome)
            _link(key, outcome)


def _look_up(routine: Routine) -> tuple[str, str | None]:
    """Link a routine if the cache has it. Return its key, and its source if it must be compiled."""
    source = functools.cache(lambda: routine.source(current_target()))
    name = cache.digest(type(routine).__qualname__, repr(routine), _GENERATORS, *_settings())
    key = cache.fetch(name, lambda: cache.digest(source(), *_settings()).encode()).decode()
    if key not in _loaded and (object_file := cache.read(key)):
        _link(key, object_file)
    return key, None if key in _loaded else source()


def _address(routine: Routine, name: str, postponed: dict[str, str] | None) -> int:
    """Return the address of a routine's function, or add its uncompiled source to `postponed` and give 0."""
    key = _keys.get((type(routine), routine))
    if key is None:
        with compiling(), explain_version_errors():
            key, source = _look_up(routine)
            if source is not None:
                if postponed is not None:
                    postponed[key] = source
                    return 0
                _compile_all({key: source}, 1)
            _keys[type(routine), routine] = key
    return _address_of_symbol(f"{name}.{key}")


@functools.cache
def _address_of_symbol(symbol: str) -> int:
    with compiling():
        return _linker().get_function_address(symbol)


def load(routine: Routine, name: str) -> int:
    """Return the address of one of a routine's functions."""
    return _address(routine, name, None)


def load_or_postpone(routine: Routine, name: str) -> int:
    """Do as `load` does. But inside `side_by_side`, return 0 for a routine that is yet to be compiled."""
    return _address(routine, name, _postponed.get())


def side_by_side(make: Callable[[], _T], threads: int) -> _T:
    """Return `make()`, having compiled all the routines that it needs at once.

    A first call of `make` finds which are yet to be compiled. If there are any, it is called again.
    """
    sources: dict[str, str] = {}
    token = _postponed.set(sources)
    try:
        result = make()
        if not sources:
            return result
        _compile_all(sources, threads)
        _postponed.set(None)
        return make()
    finally:
        _postponed.reset(token)

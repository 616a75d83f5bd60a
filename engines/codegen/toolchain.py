"""Finds the machine code of a routine in the kernel cache, or else compiles it, several routines at once.

A routine is the key of one module of code, such as a kernel. It is a hashable value whose `repr` shows all
that its source depends on, apart from the toolchain's settings.

The cache has two entries for a routine. One, under a hash of its source, is the machine code. The other,
under a hash of the routine's `repr` and of the files that generate it, names the first. So a warm cache does
not write the source again.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from ...memory import system
from ...primitives.scalar import expression
from . import cache
from .compile_lock import compiling

_T = TypeVar("_T")
_Source = TypeVar("_Source")
_Loaded = TypeVar("_Loaded")


def hash_of_generators(*folders: Path) -> str:
    """Return a hash of the files that write source: those in some folders, and those that all engines use.

    Where there are no files, it is new in each process.
    """
    shared = (Path(module).parent for module in (__file__, expression.__file__, system.__file__))
    contents = [path.read_bytes() for folder in (*folders, *shared) for path in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(contents) or os.urandom(16)).hexdigest()


def _on_threads(work: Callable[[_T], None], tools: Sequence[_T]) -> None:
    """Call `work` with each tool, the first on this thread and the others on new ones."""
    first, *others = tools
    threads = []
    for tool in others:
        thread = threading.Thread(target=work, args=(tool,), name="tilewise compiler", daemon=True)
        with contextlib.suppress(RuntimeError):  # At exit no thread starts, and this one does all the work.
            thread.start()
            threads.append(thread)
    work(first)
    for thread in threads:
        thread.join()


class Toolchain(Generic[_Source, _Loaded]):
    """A toolchain loads routines for one target. A subclass says how to write, compile and load them."""

    def __init__(self, generators: str) -> None:
        self.generators = generators  # from `hash_of_generators`
        self.loaded: dict[str, _Loaded] = {}  # by the key of its source; the code is never freed
        # Routines of two classes may be equal as tuples.
        self._by_routine: dict[tuple[type, Hashable], _Loaded] = {}
        # Inside `side_by_side`, the sources that are yet to be compiled, by their keys.
        self._postponed = contextvars.ContextVar[dict[str, _Source] | None]("postponed", default=None)

    def settings(self) -> tuple[object, ...]:
        """Return all that machine code depends on, apart from its routine."""
        raise NotImplementedError

    def write(self, routine: Any) -> _Source:
        """Return the source of a routine. Its `str` shows all of it."""
        raise NotImplementedError

    def compilers(self, count: int) -> Sequence[Callable[[str, _Source], bytes]]:
        """Return one function for each of so many threads, which compiles a source, given with its key."""
        raise NotImplementedError

    def link(self, key: str, machine_code: bytes) -> _Loaded:
        """Make some machine code ready to run in this process."""
        raise NotImplementedError

    def _compile_all(self, sources: dict[str, _Source], threads: int) -> None:
        """Compile, store and link some sources, on at most so many threads."""
        with compiling():
            waiting = [(key, source) for key, source in sources.items() if key not in self.loaded]
            waiting.sort(key=lambda pair: len(str(pair[1])), reverse=True)
            remaining = iter(waiting)  # The threads share this, and so take the longest sources first.
            outcomes: dict[str, bytes | BaseException] = {}

            def work(compile_source: Callable[[str, _Source], bytes]) -> None:
                for key, source in remaining:
                    try:
                        outcomes[key] = compile_source(key, source)
                    except BaseException as error:
                        outcomes[key] = error

            _on_threads(work, self.compilers(max(min(threads, len(waiting)), 1)))
            for key, outcome in outcomes.items():
                if isinstance(outcome, BaseException):
                    raise outcome
                cache.write(key, outcome)
                self.loaded[key] = self.link(key, outcome)

    def _look_up(self, routine: Hashable) -> tuple[str, _Source | None]:
        """Link a routine if the cache has it. Return its key, and its source if it must be compiled."""
        source, settings = functools.cache(lambda: self.write(routine)), self.settings()
        name = cache.digest(type(routine).__qualname__, repr(routine), self.generators, *settings)
        key = cache.fetch(name, lambda: cache.digest(source(), *settings).encode()).decode()
        if key not in self.loaded and (machine_code := cache.read(key)):
            self.loaded[key] = self.link(key, machine_code)
        return key, None if key in self.loaded else source()

    def _load(self, routine: Hashable, postponed: dict[str, _Source] | None) -> _Loaded | None:
        loaded = self._by_routine.get((type(routine), routine))
        if loaded is None:
            with compiling():
                key, source = self._look_up(routine)
                if source is not None:
                    if postponed is not None:
                        postponed[key] = source
                        return None
                    self._compile_all({key: source}, 1)
                loaded = self._by_routine[type(routine), routine] = self.loaded[key]
        return loaded

    def load(self, routine: Hashable) -> _Loaded:
        """Return a routine's code, ready to run."""
        loaded = self._load(routine, None)
        assert loaded is not None
        return loaded

    def load_or_postpone(self, routine: Hashable) -> _Loaded | None:
        """Do as `load` does. But inside `side_by_side`, return None for code that is yet to be compiled."""
        return self._load(routine, self._postponed.get())

    def side_by_side(self, make: Callable[[], _T], threads: int) -> _T:
        """Return `make()`, having compiled all the routines that it needs at once.

        A first call of `make` finds which are yet to be compiled. If there are any, it is called again.
        """
        sources: dict[str, _Source] = {}
        token = self._postponed.set(sources)
        try:
            result = make()
            if not sources:
                return result
            self._compile_all(sources, threads)
            self._postponed.set(None)
            return make()
        finally:
            self._postponed.reset(token)

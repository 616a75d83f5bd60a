"""From the caller's arrays to an executable and back.

What depends only on the operands' signature (kinds, shapes, strides, types, devices) is worked out once,
as a `Prepared` call. A repeated call then only reads addresses.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..memory.arrays import MEMORY, NUMPY, Library, library_of
from ..memory.desc import MemoryDesc, is_strided, origin
from ..memory.errors import Error, InvalidArguments
from ..memory.storage import Buffer, Memory
from ..primitives.attributes import NUMBERS, as_number
from ..primitives.nodes import scalar_type
from .engine import Engine
from .factories import engine as engine_for
from .streams import Stream

CACHED_CALLS = 512
CACHED_OPERANDS = 1 << 17


class Names:
    """What errors call each operand. A name that ends in "[]" stands for a list."""

    def __init__(self, *names: str, count: int = 0) -> None:
        self._names, self._count = names, count

    def __getitem__(self, index: int) -> str:
        for name in self._names:
            if name.endswith("[]") and index < self._count:
                return f"{name[:-2]}[{index}]"
            if index == 0 and not name.endswith("[]"):
                return name
            index -= self._count if name.endswith("[]") else 1
        return "an operand"


def _is_number(value: Any, operands: Sequence[Any]) -> bool:
    """A NumPy scalar counts as a number, unless there is no array beside it."""
    return not isinstance(value, np.generic) or not all(isinstance(other, NUMBERS) for other in operands)


class Arguments:
    """The operands and outputs of one call, inspected."""

    __slots__ = ("holders", "inputs", "keys", "names", "values", "words")

    def __init__(self, operands: Sequence[Any], outs: Sequence[Any], names: Any) -> None:
        self.values = values = (*operands, *outs)
        self.inputs, self.names = len(operands), names
        keys: list[Any] = []
        words: list[Any] = []
        holders: list[Any] = []
        self.keys, self.words, self.holders = keys, words, holders
        try:
            for value in values:
                kind = type(value)
                if kind is np.ndarray:
                    library = NUMPY
                elif isinstance(value, NUMBERS) and len(words) < self.inputs and _is_number(value, operands):
                    number = as_number(value)
                    keys.append((None, scalar_type(number)))
                    words.append(number)
                    holders.append(None)
                    continue
                else:
                    library = library_of(kind)
                key, address, holder = library.inspect(value)
                if len(words) >= self.inputs:
                    library.claim(holder)
                keys.append((library, key))
                words.append(address)
                holders.append(holder)
        except Error as error:
            raise self.blame(len(words), error) from None

    def name(self, index: int) -> str:
        return self.names[index] if index < self.inputs else getattr(self.names, "output", "out")

    def blame(self, index: int, error: Error) -> Error:
        return type(error)(f"{self.name(index)}: {error}")

    def retained(self) -> list[Any]:
        """What keeps every address valid beyond this call."""
        kept: list[Any] = []
        for (library, _), holder in zip(self.keys, self.holders, strict=True):
            try:
                kept.append(library and library.retain(holder))
            except Error as error:
                raise self.blame(len(kept), error) from None
        return kept

    def describe(self) -> tuple[list[Any], list[Any]]:
        """The descriptor or number of each value, and the device or None of each."""
        terms, devices = [], []
        for index, (library, key) in enumerate(self.keys):
            try:
                term, device = (self.words[index], None) if library is None else _describe(library, key)
            except Error as error:
                raise self.blame(index, error) from None
            terms.append(term)
            devices.append(device)
        if not any(devices[: self.inputs]):
            raise InvalidArguments("at least one operand must be an array")
        return terms, devices

    def engine(self, devices: Sequence[Any], engine: Engine | None = None) -> Engine:
        """The engine that reaches every value."""
        placed = [(index, device) for index, device in enumerate(devices) if device is not None]
        reason = "the primitive is"
        if engine is None:
            first, device = next((pair for pair in placed if isinstance(pair[1], Engine)), placed[0])
            engine, reason = as_engine(device), f"{self.name(first)} is"
        for index, device in placed:
            if not engine.reaches(device):
                raise InvalidArguments(
                    f"{self.name(index)} is on {as_engine(device)!r}, but {reason} on {engine!r}; "
                    "move data between engines with tw.reorder(src, out=...)"
                )
        return engine


@functools.lru_cache(maxsize=1024)
def _describe(library: Library, key: Any) -> tuple[MemoryDesc, Any]:
    return library.describe(key)


def as_engine(device: Any) -> Engine:
    return device if isinstance(device, Engine) else engine_for(*device)


class Prepared:
    """A call for one signature. `executable` takes a word for each operand, and then for each result."""

    def __init__(
        self, arguments: Arguments, executable: Any, results: Sequence[MemoryDesc], engine: Engine
    ) -> None:
        self.executable, self.engine = executable, engine
        self.shortcut: Any = None  # see `shortcut`; False if it has none
        libraries = [library for library, _ in arguments.keys]
        terms, devices = arguments.describe()
        # An array's address is that of its element 0, which is not its lowest if it runs backwards.
        self.origins = [
            (index, origin(term))
            for index, (library, term) in enumerate(zip(libraries, terms, strict=True))
            if library not in (None, MEMORY) and term.offset
        ]
        self._first = next((i for i, library in enumerate(libraries) if library is not None), 0)
        self.library = libraries[self._first] if libraries else MEMORY
        self._results = () if len(arguments.values) > arguments.inputs else results
        self.allocators = [
            self.library.allocator(desc, devices[self._first]) if is_strided(desc) else None
            for desc in self._results
        ]
        self._libraries = libraries
        self.asynchronous = type(engine.stream) is not Stream
        distinct = {library for library in libraries if library is not None}
        self.self_ordered = len(distinct) == 1 and self.library.stream_ordered

    def _words(self, arguments: Arguments) -> list[Any]:
        words = arguments.words
        for index, offset in self.origins:
            words[index] -= offset
        return words

    def _stream_libraries(self, arguments: Arguments) -> list[Any]:
        """The libraries whose streams the operands live on, the one that decides first."""
        found = (
            holder.library if library is MEMORY else library
            for library, holder in zip(self._libraries, arguments.holders, strict=True)
        )
        return sorted(dict.fromkeys(filter(None, found)), key=lambda library: not library.stream_ordered)

    def __call__(
        self, arguments: Arguments, stream: Any = None, events: list[Any] | None = None
    ) -> Sequence[Any]:
        """Run, and return the results that were not given as outputs."""
        engine = self.engine
        others: Sequence[Stream] = ()
        own_order = stream is None and self.self_ordered
        if stream is not None:
            stream = engine.as_stream(stream)
        elif not self.asynchronous:
            stream = engine.stream
        elif own_order:
            stream = engine.stream_of(self.library)
        else:
            streams = [engine.stream_of(library) for library in self._stream_libraries(arguments)]
            stream = streams[0] if streams else engine.stream
            others = [other for other in streams[1:] if other.handle != stream.handle]
        words = self._words(arguments) if self.origins else arguments.words
        results = []
        for desc, allocator in zip(self._results, self.allocators):  # noqa: B905
            if allocator is None:
                buffer = engine.allocate(desc.nbytes, stream)
                result, address = Memory(desc, engine, buffer), buffer.address
            else:
                result, address = allocator()
            results.append(result)
            words.append(address)
        for other in others:
            stream.wait(other.record())
        self.executable.run(words, stream, events)
        for other in others:
            other.wait(stream.record())
        if self.asynchronous and not own_order:
            engine.keep_alive(arguments.holders, stream)
        if None in self.allocators:
            like = arguments.values[self._first]
            for index, desc in enumerate(self._results):
                if self.allocators[index] is None and is_strided(desc):
                    results[index] = self.library.adopt(results[index], like)
        return results

    def bind(self, arguments: Arguments, stream: Any = None) -> Callable[[], None]:
        engine = self.engine
        run = self.executable.bind(self._words(arguments))
        libraries = self._stream_libraries(arguments) if self.asynchronous else []
        # Whatever the call touches lives as long as this buffer, which notes the streams that it ran on.
        held = engine.at(0, 0)
        held.owner = arguments.retained(), arguments.values, self
        if stream is not None or not libraries:
            stream = engine.stream if stream is None else engine.as_stream(stream)
            _note(engine, held, arguments.holders, stream)
            bound = functools.partial(run, stream)
            vars(bound)["held"] = held
            return bound
        stream_of, library, seen = engine.stream_of, libraries[0], held.streams

        def on_current_stream() -> None:
            current = stream_of(library)
            if current.handle not in seen:
                _note(engine, held, arguments.holders, current)
            run(current)

        return on_current_stream


def _note(engine: Engine, held: Buffer, holders: Sequence[Any], stream: Stream) -> None:
    engine.keep_alive([held, *(holder for holder in holders if isinstance(holder, Buffer))], stream)


class CallCache:
    """Prepared calls by key. The oldest go when there are too many, or they have too many operands."""

    def __init__(self) -> None:
        self.entries: dict[Any, Any] = {}
        self._sizes: dict[Any, int] = {}
        self._total = 0
        self._lock = threading.Lock()

    def store(self, key: Any, entry: Any, operands: int) -> None:
        if not self._lock.acquire(blocking=False):  # never wait: a forked child may inherit it held
            return
        try:
            self._total += operands - self._sizes.get(key, 0)
            self.entries[key], self._sizes[key] = entry, operands
            while len(self._sizes) > CACHED_CALLS or (self._total > CACHED_OPERANDS and len(self._sizes) > 1):
                oldest = next(iter(self._sizes))
                self._total -= self._sizes.pop(oldest)
                del self.entries[oldest]
        finally:
            self._lock.release()

"""Engine factories, by kind. A device's libraries are imported only when its factory is asked."""

from __future__ import annotations

import importlib
from types import ModuleType

from ..memory.checks import integer
from ..memory.errors import DeviceError, InvalidArguments
from .backend import Backend
from .codegen.compile_lock import compiling
from .engine import Engine


class EngineFactory:
    """A factory counts and creates the engines of one kind.

    To add a kind, subclass this, set `kind`, and pass an instance to `tw.register_engine_factory`.
    """

    kind: str

    def count(self) -> int:
        """Return how many engines of this kind there are, which is 0 if it is not available."""
        raise NotImplementedError

    def create(self, index: int = 0) -> Engine:
        """Return the engine of one device. The built-in factories give the same object each time."""
        raise NotImplementedError


class _BuiltInFactory(EngineFactory):
    """Keeps one engine for each device. `<kind>/engine.py` has `device_count()` and `open_device(index)`."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._engines: dict[int, Engine] = {}

    def _module(self) -> ModuleType:
        try:
            return importlib.import_module(f".{self.kind}.engine", __package__)
        except ImportError as error:
            raise DeviceError(
                f"the {self.kind} engine needs the extra tilewise[{self.kind}]: {error}"
            ) from error

    def count(self) -> int:
        try:
            with compiling():  # The lock is held because this imports the device's libraries.
                return int(self._module().device_count())
        except DeviceError:
            return 0

    def create(self, index: int = 0) -> Engine:
        index = integer(index, "the index of an engine")
        if index in self._engines:
            return self._engines[index]
        with compiling():
            count = self._module().device_count()
            if not 0 <= index < count:
                raise InvalidArguments(f"there is no {self.kind} engine {index!r}; the count is {count}")
            if index not in self._engines:  # Another thread may have opened it meanwhile.
                self._engines[index] = self._module().open_device(index)
            return self._engines[index]


FACTORIES: dict[str, EngineFactory] = {kind: _BuiltInFactory(kind) for kind in ("cpu", "cuda", "opencl")}


def engine_factory(kind: str) -> EngineFactory:
    """Return the factory of one kind of engine: "cpu", "cuda", "opencl", or one that has been registered."""
    if not isinstance(kind, str) or kind not in FACTORIES:
        raise InvalidArguments(f"unknown engine kind {kind!r}; the kinds are {' '.join(FACTORIES)}")
    return FACTORIES[kind]


def register_engine_factory(factory: EngineFactory) -> None:
    """Add a new kind of engine, which `tw.engine(factory.kind)` then gives. The kind must not be taken."""
    if not isinstance(factory, EngineFactory) or not isinstance(getattr(factory, "kind", None), str):
        raise InvalidArguments("a factory is an instance of a tw.EngineFactory with a kind")
    if FACTORIES.setdefault(factory.kind, factory) is not factory:
        raise InvalidArguments(f"the engine kind {factory.kind!r} is already taken")


def engine(kind: str = "cpu", index: int = 0) -> Engine:
    """Return the engine of one device, such as `tw.engine("cuda", 1)`.

    This is short for `engine_factory(kind).create(index)`.
    """
    return engine_factory(kind).create(index)


Backend.lookup = engine

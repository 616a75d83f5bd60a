"""How a call's results, and what it changes, are made from the graph's outputs and the host's values."""

from __future__ import annotations

import collections
import copy
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...functions import reorder
from ...memory.storage import Memory
from ..symbols import Symbol
from .effects import Effect
from .host import Register
from .lifting import Lifter
from .proxies import Callee, Proxy
from .trees import IMMUTABLE
from .values import Array, Number, Selection, Storage, real_view

Make = Callable[[Sequence[Any], Sequence[Any]], Any]  # from the outputs and the values


def _overlap(a: Any, b: Any) -> bool:
    if type(a) is not type(b) and not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return False
    return a is b if type(a) is Memory else bool(np.may_share_memory(a, b) and np.shares_memory(a, b))


def _rebuilt(kind: type, names: Sequence[str], values: Sequence[Any]) -> Any:
    found: Any = object.__new__(kind)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(found, name, value)
    return found


def _emptied(mapping: dict[Any, Any]) -> dict[Any, Any]:
    (empty := copy.copy(mapping)).clear()
    if isinstance(empty, collections.defaultdict):
        empty.default_factory = Callee.real(empty.default_factory)
    return empty


def _refilled(empty: dict[Any, Any], keys: Sequence[Any], values: Sequence[Any]) -> Any:
    found = copy.copy(empty)
    for key, value in zip(keys, values, strict=True):
        found[key] = value
    return found


def _copy_back(real: Any, value: Any) -> None:
    real[...] = value


class Results:
    """`outputs` starts with those that are written in place, into `outs`."""

    def __init__(self, lifter: Lifter, returned: Any) -> None:
        self._lifter, self._tracer = lifter, lifter.tracer
        self.outputs: list[Symbol] = []
        self.outs: list[Register] = []
        self.registers: list[Register] = []
        self._made: dict[int, tuple[Any, Make]] = {}
        self._arrays: list[Array] = []
        effects = [*self._writes(), *lifter.finish()]
        self._collect([returned, *(effect.value for effect in effects)], set())
        make = self._template(returned)
        changes = [
            (each.apply, self._value(each.target), self._template(each.value, True)) for each in effects
        ]
        self.finish: Make = functools.partial(_finish, make, changes) if changes else make

    def _writes(self) -> list[Effect]:
        tracer, later = self._tracer, []
        for storage in (each for each in tracer.sources if each.version):
            source = storage.source
            assert source is not None and storage.symbol is not None
            for other in tracer.sources:
                if other is not storage and tracer.host.derive(_overlap, source, other.source).pin():
                    tracer.refuse(
                        "it writes to an array that overlaps another; pass one array and slice it inside"
                    )
            if getattr(source.value.dtype, "isnative", True):
                self.outputs.append(storage.symbol)
                self.outs.append(source)
            else:
                later.append(Effect(_copy_back, source, Array(tracer, Storage(storage.symbol))))
        return later

    def _parts(self, value: Any) -> dict[Any, Any] | None:
        """What is in a container or a record that the function made."""
        if (
            type(value) in (Array, Number, Selection, Callee)
            or isinstance(value, Proxy)
            or issubclass(type(value), IMMUTABLE)
        ):
            return None
        if isinstance(value, list | tuple | dict):
            return dict(value) if isinstance(value, dict) else dict(enumerate(value))
        if type(value) is types.SimpleNamespace or type(value) in self._lifter.classes:
            slots = (
                name
                for kind in type(value).__mro__
                for name in getattr(kind, "__slots__", ())
                if name[:2] != "__"
            )
            return {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})
        return None

    def _collect(self, value: Any, seen: set[int]) -> None:
        if id(value) not in seen:
            seen.add(id(value))
            self._arrays += [value] * (type(value) is Array)
            for part in (self._parts(value) or {}).values():
                self._collect(part, seen)

    def _value(self, register: Register) -> Make:
        place, _ = len(self.registers), register.value
        self.registers.append(register)
        return lambda outputs, values: values[place]

    def _output(self, symbol: Symbol) -> Make:
        place = len(self.outputs)
        self.outputs.append(symbol)
        return lambda outputs, values: outputs[place]

    def _template(self, value: Any, fresh: bool = False) -> Make:
        if id(value) not in self._made:
            origin = None if fresh or type(value) is Array else self._lifter.origins.get(id(value))
            self._made[id(value)] = value, self._value(origin) if origin else self._new(value)
        return self._made[id(value)][1]

    def _new(self, value: Any) -> Make:
        kind = type(value)
        if kind is Array:
            return self._array(value)
        if kind in (Number, Selection):
            return self._value(value.known(""))
        if (parts := self._parts(value)) is not None:
            keys, makes = list(self._tracer.concrete(list(parts))), list(map(self._template, parts.values()))
            if isinstance(value, dict):
                build: Any = functools.partial(_refilled, _emptied(value), keys)
            elif isinstance(value, list | tuple):
                build = getattr(kind, "_make", kind)
            else:
                build = (
                    (lambda items: kind(**dict(zip(keys, items, strict=True))))
                    if kind is types.SimpleNamespace
                    else functools.partial(_rebuilt, kind, keys)
                )
            return lambda outputs, values: build([make(outputs, values) for make in makes])
        if kind is np.ndarray:
            return lambda outputs, values: value.copy("K")
        if kind is not Callee and not issubclass(kind, IMMUTABLE):
            self._tracer.refuse(
                f"a {kind.__name__} cannot be a result; return arrays and numbers, or containers of them"
            )
        real = Callee.real(value)
        return lambda outputs, values: real

    def _array(self, array: Array) -> Make:
        storage, steps, tracer = array.storage, array.steps, self._tracer
        has_views = tracer.array_class is not Memory
        if storage.source is not None and (has_views or not steps):
            source = self._value(storage.source)
            return lambda outputs, values: real_view(source(outputs, values), steps)
        if steps and has_views and sum(other.storage is storage for other in self._arrays) > 1:
            whole = self._whole(storage)
            return lambda outputs, values: real_view(whole(outputs, values), steps)
        make = self._whole(array.detached().storage if steps else storage)
        if not array.scalar or tracer.array_class is not np.ndarray:
            return make if array.scalar in (None, np.generic) else lambda *given: _item(make(*given))
        return (
            (lambda *given: make(*given)[()])
            if array.scalar is np.generic
            else lambda *given: make(*given).item()
        )

    def _whole(self, storage: Storage) -> Make:
        if id(storage) not in self._made:
            if storage.symbol is None and self._tracer.array_class is np.ndarray:
                assert storage.known is not None
                make = self._value(self._tracer.host.source(np.copy, storage.known))
            else:
                make = self._output(self._tracer.contents(storage))
            self._made[id(storage)] = storage, make
        return self._made[id(storage)][1]


def _item(array: Any) -> Any:
    return (
        reorder(array, out=np.empty((), array.desc.dtype.numpy)) if type(array) is Memory else array
    ).item()


def _finish(
    make: Make, changes: Sequence[tuple[Any, Make, Make]], outputs: Sequence[Any], values: Sequence[Any]
) -> Any:
    for apply, target, value in changes:
        apply(target(outputs, values), value(outputs, values))
    return make(outputs, values)

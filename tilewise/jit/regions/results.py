"""How the values that live on after a region are made from the graph's outputs and the host's registers."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...graphs.symbols import Symbol
from ...primitives.graph import views
from . import layouts
from .host import Register, straight_line
from .tracer import Tracer
from .trees import leaves, rebuilt
from .values import (
    Method,
    Number,
    Opaque,
    RegionIterator,
    Selection,
    Storage,
    TracedArray,
    is_whole_key,
    real_view,
    takes_all,
)


def _stand_ins(values: Sequence[Any]) -> Iterator[Any]:
    for leaf in leaves(list(values)):
        yield from _stand_ins([leaf.owner]) if type(leaf) is Method else [leaf]


def _computed(values: Sequence[Any]) -> list[TracedArray]:
    arrays = {id(leaf): leaf for leaf in _stand_ins(values) if type(leaf) is TracedArray}
    return [array for array in arrays.values() if not array.storage.source]


def obstacle(values: Sequence[Any]) -> str:
    """Return why a region cannot end with these values live, or "" if it can."""
    if any(type(leaf) in (Selection, RegionIterator) for leaf in _stand_ins(values)):
        return "the number of elements that a mask selects is not known"
    storages = {array.storage for array in _computed(values)}
    if any(storage.layout is None for storage in storages):
        return "the layout that NumPy gives the result is not known"
    if any(partner in storages for storage in storages for partner in storage.partners):
        return "NumPy may give a view or a copy"
    return ""


def _is_gapless(view: TracedArray) -> bool:
    """Return whether a view has its elements side by side, so that no code can tell it from a new array."""
    *others, last = view.steps
    if not others and isinstance(last, views.Slice) and layouts.is_row_major(view.storage.layout):
        first, *rest = last.key
        if type(first) is int or (isinstance(first, views.SliceItem) and first.step == 1):
            return is_whole_key(rest)
    return all(map(takes_all, view.steps))


def _copy_where(target: Any, values: Any, where: Any) -> None:
    np.copyto(target, values, where=where)


class Results:
    """`finish(outputs, found)` gives the live values, from the graph's outputs and those of `registers`."""

    def __init__(self, tracer: Tracer, values: Sequence[Any]) -> None:
        self._tracer = tracer
        self.written = [storage for storage in tracer.sources.written if storage.is_written]
        self.outputs: list[tuple[Symbol, str | None]] = [(_symbol_of(each), None) for each in self.written]
        self.registers: list[Register] = []
        self._roots = [Register(tuple, ()), Register(tuple, ())]
        self._steps: list[Register] = []
        self._made: dict[int, tuple[Any, Register]] = {}
        self._owners = collections.Counter(array.storage for array in _computed(values))
        for target, chosen, where in tracer.sources.masked_writes:
            self._call(_copy_where, self._value(target), self._output(chosen), self._output(where))
        wanted = list(map(self._value, values))
        self.finish = straight_line(self._roots, self._steps, wanted)

    def _call(self, function: Callable[..., Any], *args: Any) -> Register:
        self._steps.append(Register(function, args))
        return self._steps[-1]

    def _found(self, register: Register) -> Register:
        self.registers.append(register)
        return self._call(operator.getitem, self._roots[1], len(self.registers) - 1)

    def _output(self, symbol: Symbol, layout: layouts.DimOrder = None) -> Register:
        self.outputs.append((symbol, layouts.tag_of(layout) if layout else None))
        return self._call(operator.getitem, self._roots[0], len(self.outputs) - 1)

    def _once(self, value: Any, make: Callable[[Any], Register]) -> Register:
        """Return the one register of an object, so that two names for it stay names for one object."""
        if id(value) not in self._made:
            self._made[id(value)] = value, make(value)
        return self._made[id(value)][1]

    def _value(self, value: Any) -> Any:
        if type(value) in (Number, Opaque):
            return self._found(value.register)
        if type(value) is Method:
            return self._call(getattr, self._value(value.owner), value.name)
        if type(value) in (list, tuple, dict, slice):
            return self._once(value, lambda container: rebuilt(container, self._call, self._value))
        return self._once(value, self._array) if type(value) is TracedArray else value

    def _array(self, array: TracedArray) -> Register:
        if array.is_scalar:
            return self._call(operator.getitem, self._output(array.symbol), ())
        if (
            array.steps
            and self._owners[array.storage] == 1
            and not array.storage.blank
            and _is_gapless(array)
        ):
            return self._output(array.symbol, array.layout)
        return real_view(self._once(array.storage, self._whole), array.steps, self._call)

    def _whole(self, storage: Storage) -> Register:
        if storage.source:
            return self._found(storage.source)
        if storage.blank:
            function, *args = storage.blank
            return self._call(function, *map(self._value, args))
        return self._output(_symbol_of(storage), storage.layout)


def _symbol_of(storage: Storage) -> Symbol:
    assert storage.symbol is not None
    return storage.symbol

"""The state of a region that is being built: its graph, its registers, and the stand-ins between the two."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...graphs.symbols import Symbol
from ...graphs.trace import Trace
from ...memory.dtypes import data_type
from ...primitives import ops
from ...primitives.graph.dataflow import live_nodes
from . import sizes, ufuncs
from .cupy import is_array, is_cupy_array
from .host import Host, Register
from .sources import Sources
from .trees import leaves, mapped, rebuilt
from .values import (
    Method,
    Number,
    Opaque,
    RegionIterator,
    Selection,
    Storage,
    TracedArray,
    class_of,
    decline,
    is_number,
)

_NUMBERS = {int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")}


def with_keywords(function: Any, names: tuple[str, ...], *values: Any) -> Any:
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _stored(dtype: np.dtype[Any], number: Any) -> Any:
    holder = np.empty((), dtype)
    holder[...] = number
    return holder[()]


class Tracer:
    """What the rules build on. `dispatch.Dispatcher` adds the choice of a rule for each call."""

    def __init__(self, host: Host, is_forced: bool) -> None:
        self.host, self.trace = host, Trace()
        self.sources = Sources(host, self.trace)
        self.is_forced = is_forced  # whatever can be a kernel is one
        self.is_on_gpu = False
        self.depth = 0  # of calls; those that a rule makes are deeper than 1
        self.small_operations = 0  # on arrays, which NumPy works out
        self.uncounted: set[int] = set()  # nodes that cost NumPy no pass of their own
        self.lines: dict[tuple[types.CodeType, int], None] = {}  # of the source, in the order that they ran
        self._wrapped: dict[Register, Any] = {}

    @property
    def array_class(self) -> type:
        return sys.modules["cupy"].ndarray if self.is_on_gpu else np.ndarray

    def wrapped(self, register: Register) -> Any:
        """Return what the builder holds for something that the host has worked out."""
        value = register.value
        if value is None or value is ... or type(value) is bool:
            return register.pin()
        if register not in self._wrapped:
            if is_array(value):
                self._wrapped[register] = self._source(register)
            else:
                self._wrapped[register] = (
                    Number(self, register) if type(value) in _NUMBERS else Opaque(register)
                )
        return self._wrapped[register]

    def _source(self, register: Register) -> TracedArray:
        """Return the one stand-in of a real array, which a variable and a temporary may both hold."""
        for other, known in self._wrapped.items():
            if other.value is register.value and self.host.check(operator.is_, other, register):
                return known
        self.is_on_gpu |= is_cupy_array(register.value)
        return TracedArray(self, Storage(None, register))

    def is_real(self, value: Any) -> bool:
        """Return whether the host can work a value out, which may be a list, a slice and so on."""
        unreal = (Selection, Method, RegionIterator)
        return all(
            leaf.is_real if type(leaf) is TracedArray else type(leaf) not in unreal for leaf in leaves(value)
        )

    def argument(self, value: Any) -> Any:
        """Return a real value as the argument of a register: another register, or a constant."""
        if type(value) in (TracedArray, Number, Opaque):
            return value.register
        if type(value) in (list, tuple, dict, slice) and any(map(is_stand_in, leaves(value))):
            return rebuilt(value, self.host.derive, self.argument)
        return value

    def derived(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return the result of a function of numbers. It is a constant if they are."""
        if not any(map(is_stand_in, leaves(args))):
            return function(*args)
        register = self.host.derive(function, *map(self.argument, args))
        self.host.calls_numpy |= isinstance(register.value, np.generic) or any(
            isinstance(x, np.dtype) for x in args
        )
        return self.wrapped(register)

    def on_host(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return NumPy's own result for real operands."""
        arrays = [leaf for leaf in leaves((list(args), kwargs)) if type(leaf) is TracedArray]
        for array in arrays:
            self.sources.check_read(array.storage)
            if array.dtype.hasobject:
                decline("an array of objects runs their own code")
        given = map(self.argument, (*args, *kwargs.values()))
        call = (with_keywords, function, tuple(kwargs)) if kwargs else (function,)
        self.host.calls_numpy = True
        found = self.host.make(*call, *given)
        self.small_operations += bool(arrays) or is_array(found.value)
        return self.unpacked(found)

    def unpacked(self, register: Register) -> Any:
        """Return a result of NumPy's, which may be several arrays."""
        if type(register.value) not in (tuple, list):
            return self.wrapped(register)
        items = (
            self.host.derive(operator.getitem, register, n) for n in range(self.host.check(len, register))
        )
        return type(register.value)(map(self.wrapped, items))

    def concrete(self, value: Any) -> Any:
        """Return an option, such as an axis, with each of its numbers pinned."""
        return mapped(lambda leaf: leaf.register.pin() if type(leaf) is Number else leaf, value)

    def origins(self, array: TracedArray) -> list[Register]:
        """Return the real arrays on whose shapes that of an array depends."""
        if array.storage.source:
            return [array.storage.source]
        nodes = set(live_nodes(self.trace.flow, [array.symbol.node]))
        return [register for register in self.sources.arrays if self.sources.symbols[register].node in nodes]

    def contents(self, storage: Storage) -> Symbol:
        if storage.source:
            self.sources.check_read(storage)
            storage.is_final |= storage.is_partly_written
            if storage.symbol is None:
                storage.symbol = self.sources.feed(storage.source)
        assert storage.symbol is not None
        return storage.symbol

    def symbol(self, value: Any) -> Any:
        """Return an operand of a node: a symbol, or a Python number that never changes."""
        if not is_number(value):
            return self.array(value).symbol
        if type(value) is not Number:
            return value.item() if isinstance(value, np.generic) else value
        if isinstance(value.register.value, np.generic):
            return self.symbol(self.derived(np.generic.item, value))
        return self.sources.feed(value.register)

    def tensor(self, operand: Any, dtype: Any) -> Symbol:
        if not getattr(operand, "is_number", True):
            return operand
        return ops.convert(self.trace.value_of(operand), data_type(dtype))

    def array(self, value: Any, dtype: Any = None) -> TracedArray:
        """Return what NumPy would read something as. `dtype` applies if it is not an array already."""
        if type(value) is TracedArray:
            return value
        if is_number(value):
            number = self.derived(_as_scalar, value, dtype and np.dtype(dtype))
            own = np.dtype(type(number.register.value if type(number) is Number else number))
            return TracedArray(self, Storage(self.tensor(self.symbol(number), own)))
        if type(value) not in (list, tuple, range) or self.is_on_gpu:
            decline("an operand is not an array")
        if self.is_real(value) and not self.is_large(list(leaves(value))):
            return self.on_host(np.asarray, (value, dtype), {})
        parts = [self.array(item, dtype) for item in value]
        return np.stack(parts if dtype is None else [part.astype(dtype) for part in parts])  # type: ignore[return-value]

    def stored(self, value: Any, dtype: np.dtype[Any]) -> Any:
        """Return a value as an assignment converts it."""
        if is_number(value):
            return self.derived(_stored, dtype, value)
        return TracedArray(self, Storage(ufuncs.converted(self, self.array(value, dtype), dtype)))

    def is_large(self, values: Sequence[Any]) -> bool:
        """Return whether an operation on some values is for a kernel."""
        arrays = [value for value in values if type(value) is TracedArray]
        if not all(array.is_real and class_of(array) is np.ndarray for array in arrays):
            return True
        return sizes.is_large(self.host, arrays, 0 if self.is_forced else sizes.LARGE)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the result of one of NumPy's functions."""
        raise NotImplementedError

    def operate(self, ufunc: Any, python: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Return the result of an operator. Between numbers it keeps Python's meaning."""
        raise NotImplementedError


def _as_scalar(number: Any, dtype: Any) -> Any:
    return np.asarray(number, dtype)[()]


def is_stand_in(value: Any) -> bool:
    return type(value) in (TracedArray, Number, Opaque, Selection)

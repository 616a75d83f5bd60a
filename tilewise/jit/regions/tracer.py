"""NumPy's calls within a region. Each is worked out by NumPy as the region starts, or else becomes nodes."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...memory.dtypes import data_type
from ...primitives.graph.pointwise import Move, Pointwise
from ...primitives.operation import Wanted
from ...primitives.planning.partition import live_nodes
from ...tracing import vectorized
from ...tracing.arraylike import called
from ...tracing.symbols import Symbol
from ...tracing.trace import Trace
from . import assignment, creation, functions, layouts, selections, sharing, sizes, ufuncs
from .cupy import is_array, is_cupy_array
from .host import Host, Register
from .sources import Sources
from .trees import leaves, mapped, rebuilt
from .values import Array, Lazy, Method, Number, Opaque, Selection, Storage, class_of, decline, is_number

_NUMBERS = {int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")}
_TAKE_SEQUENCES = {np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack, np.select}
_TAKE_NUMBERS = {np.where, np.isclose}
_ENLARGING = {np.tile, np.repeat, np.meshgrid, np.outer, np.pad}


class _SharingTrace(Trace):
    """A trace in which equal operations are one node, so a mask that is spelled twice is known to be one."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Any, Symbol] = {}

    def apply(self, make: Callable[[int], Pointwise], operands: Sequence[Any], wanted: Wanted) -> Symbol:
        inputs = tuple(map(self.node_of, operands))
        key = make(len(self.flow.infos[inputs[0]].shape)), inputs, wanted
        if key not in self._known:
            self._known[key] = super().apply(make, [Symbol(self, node) for node in inputs], wanted)
        return self._known[key]


def _with_keywords(function: Any, names: tuple[str, ...], *values: Any) -> Any:
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _stored(dtype: np.dtype[Any], number: Any) -> Any:
    holder = np.empty((), dtype)
    holder[...] = number
    return holder[()]


def is_ufunc(function: Any) -> bool:
    return (type(function) is np.ufunc and function.signature is None) or vectorized.is_vectorized(function)


class Tracer:
    def __init__(self, host: Host, is_forced: bool) -> None:
        self.host, self.trace = host, _SharingTrace()
        self.sources = Sources(host, self.trace)
        self.is_forced = is_forced  # whatever can be a kernel is one
        self.is_on_gpu = False
        self.depth = 0  # of calls; those that a rule makes are deeper than 1
        self.small_operations = 0  # on arrays, which NumPy works out
        self.masked_writes: list[assignment.MaskedWrite] = []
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

    def _source(self, register: Register) -> Array:
        """Return the one stand-in of a real array, which a variable and a temporary may both hold."""
        for other, known in self._wrapped.items():
            if other.value is register.value and self.host.check(operator.is_, other, register):
                return known
        self.is_on_gpu |= is_cupy_array(register.value)
        return Array(self, Storage(None, register))

    def is_real(self, value: Any) -> bool:
        """Return whether the host can work a value out, which may be a list, a slice and so on."""
        unreal = (Selection, Method, Lazy)
        return all(
            leaf.is_real if type(leaf) is Array else type(leaf) not in unreal for leaf in leaves(value)
        )

    def argument(self, value: Any) -> Any:
        """Return a real value as the argument of a register: another register, or a constant."""
        if type(value) in (Array, Number, Opaque):
            return value.register
        if type(value) in (list, tuple, dict, slice) and any(map(_is_stand_in, leaves(value))):
            return rebuilt(value, self.host.derive, self.argument)
        return value

    def derived(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return the result of a function of numbers. It is a constant if they are."""
        if not any(map(_is_stand_in, leaves(args))):
            return function(*args)
        register = self.host.derive(function, *map(self.argument, args))
        self.host.calls_numpy |= isinstance(register.value, np.generic) or any(
            isinstance(x, np.dtype) for x in args
        )
        return self.wrapped(register)

    def on_host(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return NumPy's own result for real operands."""
        arrays = [leaf for leaf in leaves((list(args), kwargs)) if type(leaf) is Array]
        for array in arrays:
            self.sources.check_read(array.storage)
            if array.dtype.hasobject:
                decline("an array of objects runs their own code")
        given = map(self.argument, (*args, *kwargs.values()))
        call = (_with_keywords, function, tuple(kwargs)) if kwargs else (function,)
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

    def origins(self, array: Array) -> list[Register]:
        """Return the real arrays on whose shapes that of an array depends."""
        if array.storage.source:
            return [array.storage.source]
        nodes = set(live_nodes(self.trace.flow, [array.symbol.node]))
        return [register for register in self.sources.arrays if self.sources.symbols[register].node in nodes]

    def contents(self, storage: Storage) -> Symbol:
        if storage.source:
            self.sources.check_read(storage)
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
        return self.trace.apply(lambda rank: Move(), [operand], Wanted(data_type(dtype)))

    def array(self, value: Any, dtype: Any = None) -> Array:
        """Return what NumPy would read something as. `dtype` applies if it is not an array already."""
        if type(value) is Array:
            return value
        if is_number(value):
            number = self.derived(_as_scalar, value, dtype and np.dtype(dtype))
            own = np.dtype(type(number.register.value if type(number) is Number else number))
            return Array(self, Storage(self.tensor(self.symbol(number), own)))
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
        return Array(self, Storage(ufuncs.converted(self, self.array(value, dtype), dtype)))

    def is_large(self, values: Sequence[Any]) -> bool:
        """Return whether an operation on some values is for a kernel."""
        arrays = [value for value in values if type(value) is Array]
        if not all(array.is_real and class_of(array) is np.ndarray for array in arrays):
            return True
        return sizes.is_large(self.host, arrays, 0 if self.is_forced else sizes.LARGE)

    def operate(self, ufunc: Any, python: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Return the result of an operator. Between numbers it keeps Python's meaning."""
        if not any(type(x) in (Array, Selection) for x in operands):
            return self.derived(python, *operands)
        if self.is_real(operands) and not self.is_large(operands):
            return self.on_host(python, operands, {})
        if any(type(x) in (list, tuple) for x in operands) and not any(
            map(np.ndim, filter(_is_stand_in, operands))
        ):
            decline("a scalar may repeat a list")
        if ufunc is np.power:
            ufuncs.check_power_operator(self, *operands)
        return self.call(ufunc, *operands)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the result of one of NumPy's functions."""
        self.depth += 1
        try:
            if is_ufunc(function) and len(args) > function.nin:
                args, kwargs = args[: function.nin], {**kwargs, "out": args[function.nin :]}
            out = kwargs.pop("out", None)
            if out is None:
                return self._call(function, args, kwargs)
            return assignment.call_into(self, out, function, args, kwargs)
        finally:
            self.depth -= 1

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = list(leaves((args, kwargs)))
        if function in assignment.WRITES:
            return called(function, assignment.WRITES[function], args, kwargs)
        if any(type(x) is Selection for x in given):
            return selections.call(function, args, kwargs)
        if args and type(args[0]) is Array and sharing.may_share(function, args):
            return sharing.call(self, function, args, kwargs)
        if function in creation.FUNCTIONS:
            return called(function, functools.partial(creation.FUNCTIONS[function], self), args, kwargs)
        sized = functions.sized_operands(function, args, given)
        if self.is_real(given) and not self.is_large(sized):
            if function in _ENLARGING or not functions.is_pure(function, args, kwargs):
                decline("its operands are small")
            return self.on_host(function, args, kwargs)
        if is_ufunc(function):
            found = ufuncs.apply(self, function, *args, **kwargs)
        else:
            is_lone = function in _TAKE_SEQUENCES or (function in _TAKE_NUMBERS and is_number(args[0]))
            operands = args if is_lone else (self.array(args[0]), *args[1:])
            found = called(function, functions.FUNCTIONS.get(function), operands, kwargs)
        return found if self.depth > 1 else self.as_new(found, function, args, kwargs)

    def as_new(self, found: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return a rule's results, each with a storage of its own in the layout that NumPy would give it."""
        found = mapped(lambda x: x.detached(x.is_scalar) if type(x) is Array else x, found)
        results = [each for each in leaves(found) if type(each) is Array]
        if any(each.ndim > 1 for each in results):
            for each, layout in zip(
                results, functions.layouts_of(function, args, kwargs, results), strict=True
            ):
                each.storage.layout = layout if each.ndim > 1 else layouts.row_major(each.ndim)
        if type(function) is np.ufunc or function is np.ndarray.astype:
            for each in results if len(results) == 1 and not kwargs else ():
                each.storage.recipe = function, *(x.frozen() if type(x) is Array else x for x in args)
        if function in creation.BLANKS and self.is_real((args, kwargs)):
            found.storage.blank = (_with_keywords, function, tuple(kwargs), *args, *kwargs.values())
        return found


def _as_scalar(number: Any, dtype: Any) -> Any:
    return np.asarray(number, dtype)[()]


def _is_stand_in(value: Any) -> bool:
    return type(value) in (Array, Number, Opaque, Selection)

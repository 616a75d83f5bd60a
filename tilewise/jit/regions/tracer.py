"""Holds the state of a region that is being built: its graph, its prologue and its stand-ins."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...graphs.symbols import Symbol
from ...graphs.trace import Trace
from ...memory.dtypes import data_type
from ...primitives import ops
from ...primitives.graph.dataflow import live_nodes
from . import sizes
from .cupy import is_array, is_cupy_array
from .encodings import EncodedValue, GraphArray, cast, component_type, components_of, times_wrap, to_plain
from .operands import RegionOperands
from .prologue import Prologue, PythonTerm
from .trees import CONTAINERS, leaves, map_leaves, record_construction
from .values import (
    Method,
    Number,
    NumPyFunction,
    NumPyType,
    Opaque,
    RegionIterator,
    Selection,
    Storage,
    Traced,
    TracedArray,
    class_of,
    decline,
    encoded_type_of,
    is_number,
    is_stand_in,
    number_type,
)

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

SourceLine = tuple[types.CodeType, int]
NodeOperand = Any  # a `GraphArray`, or a Python number that never changes

_NUMBER_CLASSES = {int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdFDmM")}
_NEVER_REAL = (Selection, Method, RegionIterator)


def call_with_keywords(function: NumPyFunction, keywords: tuple[str, ...], *values: object) -> object:
    """Call a function with the last values as keyword arguments, which a term cannot have."""
    positional_count = len(values) - len(keywords)
    kwargs = dict(zip(keywords, values[positional_count:], strict=True))
    return function(*values[:positional_count], **kwargs)


def _assigned_scalar(dtype: NumPyType, number: complex) -> object:
    """Return what an element of a type holds after a number is assigned to it."""
    element = np.empty((), dtype)
    element[...] = number
    return element[()]


def _as_scalar(number: complex, dtype: NumPyType | None) -> object:
    return np.asarray(number, dtype)[()]


def _cast_as_array(number: np.generic, dtype: NumPyType) -> None:
    """Raise if a scalar overflows when it is cast as an array. `np.asarray(date, dtype)` would wrap."""
    np.asarray(number).astype(dtype)


def _component(scalar: np.generic, index: int) -> float:
    """Return a component of a scalar of an encoded type, as a Python number."""
    if isinstance(scalar, np.complexfloating):
        return float(scalar.imag if index else scalar.real)
    return int(scalar.astype(np.int64))


class Tracer:
    """A tracer turns terms into stand-ins, and stand-ins into terms or values of the graph.

    The rules are written on it. `dispatch.Dispatcher` adds the choice of a rule for each call.
    """

    def __init__(self, prologue: Prologue, is_forced: bool, is_queued: bool) -> None:
        self.prologue = prologue
        self.trace = Trace()
        self.operands = RegionOperands(prologue, self.trace)
        self.is_forced = is_forced  # Whatever can be a kernel is one.
        self.is_queued = is_queued  # Its kernels may run long after its prologue; see `rounds.py`.
        self.is_on_gpu = False
        self.call_depth = 0  # 1 within a NumPy call of the user's, and more within those that its rule makes
        self.has_small_operations = False  # The prologue calls NumPy on arrays.
        self.fused_by_numpy: set[int] = set()  # nodes that cost NumPy no pass of their own
        self.lines: dict[SourceLine, None] = {}  # an ordered set of those that have been traced
        self.labelling: Any = None  # a `labels.labelling.Labelling`, once an operand is labelled
        self.lazy_work = 0  # the operations on Dask's arrays, which are not in the graph
        self._stand_ins: dict[PythonTerm, Traced] = {}

    @property
    def array_class(self) -> type:
        """The class that the region's computed arrays will have."""
        return sys.modules["cupy"].ndarray if self.is_on_gpu else np.ndarray

    @property
    def weighs_costs(self) -> bool:
        """Whether a rule should decline what NumPy does more quickly than the CPU's kernels."""
        return not (self.is_forced or self.is_on_gpu)

    def stand_in_for(self, term: PythonTerm) -> Traced:
        """Return what the builder holds for a term. None, `...` and bools are pinned to constants."""
        value = term.value
        if value is None or value is ... or type(value) is bool:
            return term.pin()
        if term not in self._stand_ins:
            if is_array(value):
                self._stand_ins[term] = self._stand_in_for_array(term)
            elif type(value) in _NUMBER_CLASSES:
                self._stand_ins[term] = Number(self, term)
            else:
                self._stand_ins[term] = Opaque(term)
        return self._stand_ins[term]

    def _stand_in_for_array(self, term: PythonTerm) -> TracedArray:
        """Return the one stand-in of a real array, which a variable and a temporary may both hold."""
        for other, stand_in in self._stand_ins.items():
            if other.value is term.value and self.prologue.guard(operator.is_, other, term):
                return stand_in
        self.is_on_gpu |= is_cupy_array(term.value)
        return TracedArray(self, Storage(None, term))

    def stand_ins_for_result(self, term: PythonTerm) -> Traced:
        """Return the stand-in of a result of NumPy's, or a list or a tuple of them if it is several."""
        kind = type(term.value)
        if kind not in (tuple, list):
            return self.stand_in_for(term)
        count = self.prologue.guard(len, term)
        return kind(self.stand_in_for(self.prologue.derive(operator.getitem, term, n)) for n in range(count))

    def is_real(self, value: Traced) -> bool:
        """Return whether the prologue can compute a value, which may be a list, a slice and so on."""
        return all(
            leaf.is_real if type(leaf) is TracedArray else type(leaf) not in _NEVER_REAL
            for leaf in leaves(value)
        )

    def is_large(self, values: Sequence[Traced]) -> bool:
        """Return whether an operation on some values is for a kernel, rather than for the prologue."""
        arrays = [value for value in values if type(value) is TracedArray]
        if not all(array.is_real and class_of(array) is np.ndarray for array in arrays):
            return True
        if any(map(self.may_lag, arrays)):
            return True
        return sizes.is_large(self.prologue, arrays, 0 if self.is_forced else sizes.LARGE)

    def may_lag(self, array: TracedArray) -> bool:
        """Return whether queued kernels are likely to write a real array, so that a kernel should read it."""
        return self.is_queued and self.prologue.guard(sizes.is_within_large_grid, array.storage.source)

    def term_argument(self, value: Traced) -> object:
        """Return a real value as the argument of a term: another term, or a constant."""
        if type(value) in (TracedArray, Number, Opaque):
            return value.term
        if type(value) in CONTAINERS and any(map(is_stand_in, leaves(value))):
            return record_construction(value, self.prologue.derive, self.term_argument)
        return value

    def call_on_numbers(self, function: Callable[..., object], *args: Traced) -> Traced:
        """Return the result of a pure function that reads no array. It is a constant if the arguments are."""
        if not any(map(is_stand_in, leaves(args))):
            return function(*args)
        term = self.prologue.derive(function, *map(self.term_argument, args))
        if isinstance(term.value, np.generic) or any(isinstance(arg, np.dtype) for arg in args):
            self.prologue.calls_numpy = True
        return self.stand_in_for(term)

    def call_in_prologue(
        self, function: NumPyFunction, args: Sequence[Traced], kwargs: Mapping[str, Traced]
    ) -> Traced:
        """Return the result of a call on real operands, which NumPy itself makes at each entry."""
        arrays = [leaf for leaf in leaves((list(args), kwargs)) if type(leaf) is TracedArray]
        for array in arrays:
            self.operands.add_early_read(array.storage)
            if array.dtype.hasobject:
                decline("an array of objects runs their own code")
        self.prologue.calls_numpy = True
        arguments = map(self.term_argument, (*args, *kwargs.values()))
        if kwargs:
            term = self.prologue.derive_fresh(call_with_keywords, function, tuple(kwargs), *arguments)
        else:
            term = self.prologue.derive_fresh(function, *arguments)
        if arrays or is_array(term.value):
            self.has_small_operations = True
        return self.stand_ins_for_result(term)

    def pinned(self, option: Traced) -> Traced:
        """Return an option, such as an axis, with each of its numbers pinned to a constant."""
        return map_leaves(lambda leaf: leaf.term.pin() if type(leaf) is Number else leaf, option)

    def shape_sources(self, array: TracedArray) -> list[PythonTerm]:
        """Return the real arrays on whose shapes that of an array may depend."""
        if array.storage.source:
            return [array.storage.source]
        ancestors = set(live_nodes(self.trace.flow, [part.node for part in components_of(array.value)]))
        return [term for term in self.operands.arrays if self.operands.symbols[term].node in ancestors]

    def read(self, storage: Storage) -> GraphArray:
        """Return a storage's present value in the graph. A real array becomes an input at its first read."""
        if storage.source:
            self.operands.check_read(storage)
            storage.is_read_after_partial_write |= storage.is_partly_written
            if storage.value is None:
                storage.value = self.operands.value_for(storage.source)
        assert storage.value is not None
        return storage.value

    def node_operand(self, value: Traced) -> NodeOperand:
        """Return a traced value as a value of the graph, or as a Python number if it is a constant."""
        if not is_number(value) or encoded_type_of(value) is not None:
            return self.as_array(value).value
        if type(value) is not Number:
            return value.item() if isinstance(value, np.generic) else value
        if isinstance(value.term.value, np.generic):
            return self.node_operand(self.call_on_numbers(np.generic.item, value))
        return self.operands.input_for(value.term)

    def as_plain(self, operand: NodeOperand) -> NodeOperand:
        """Return an encoded value as it lies in memory, and any other operand as it is."""
        if not isinstance(operand, EncodedValue):
            return operand
        first_new_node = len(self.trace.flow.nodes)
        plain = to_plain(operand)
        self.fused_by_numpy.update(range(first_new_node, len(self.trace.flow.nodes)))
        return plain

    def as_tensor(self, operand: NodeOperand, dtype: NumPyType) -> Symbol:
        """Return a number as a tensor of rank 0 and of this type, and a tensor as it is."""
        if isinstance(operand, Symbol) and not operand.is_number:
            return operand
        return ops.convert(self.trace.value_of(operand), data_type(dtype))

    def _scalar_as_tensor(self, scalar: Traced) -> GraphArray:
        """Return a NumPy scalar as a tensor of rank 0."""
        dtype = number_type(scalar)
        if encoded_type_of(scalar) is None:
            return self.as_tensor(self.node_operand(scalar), dtype)
        numbers = (self.call_on_numbers(_component, scalar, n) for n in range(2 if dtype.kind == "c" else 1))
        return EncodedValue(
            dtype, *(self.as_tensor(self.node_operand(x), component_type(dtype)) for x in numbers)
        )

    def _check_converts(self, number: Traced, dtype: DTypeLike | None) -> None:
        """Decline a conversion that NumPy may object to: to a real type, or to a unit that is too fine."""
        if dtype is None:
            return
        kind, dtype = number_type(number).kind, np.dtype(dtype)
        if kind == "c" and dtype.kind not in "cb":
            decline(f"no kernel converts a complex number to {dtype}")
        if kind in "mM" and number_type(number) != dtype and not times_wrap():
            self.call_on_numbers(_cast_as_array, number, dtype)

    def as_array(self, value: Traced, dtype: DTypeLike | None = None) -> TracedArray:
        """Return the array that NumPy would read a value as. `dtype` applies unless it is one already."""
        if type(value) is TracedArray:
            return value
        if is_number(value):
            self._check_converts(value, dtype)
            scalar = self.call_on_numbers(_as_scalar, value, dtype and np.dtype(dtype))
            return TracedArray(self, Storage(self._scalar_as_tensor(scalar)))
        if type(value) not in (list, tuple, range) or self.is_on_gpu:
            decline("an operand is not an array")
        if self.is_real(value) and not self.is_large(list(leaves(value))):
            return self.call_in_prologue(np.asarray, (value, dtype), {})
        items = [self.as_array(item, dtype) for item in value]
        if dtype is not None:
            items = [item.astype(dtype) for item in items]
        stacked: Traced = np.stack(items)
        return stacked

    def as_assigned(self, value: Traced, dtype: NumPyType) -> Traced:
        """Return a value as assigning it to an array of this type converts it."""
        if is_number(value):
            self._check_converts(value, dtype)
            return self.call_on_numbers(_assigned_scalar, dtype, value)
        return TracedArray(self, Storage(cast(self.as_array(value, dtype).value, dtype)))

    def call(self, function: NumPyFunction, *args: Traced, **kwargs: Traced) -> Traced:
        """Return the result of one of NumPy's functions."""
        raise NotImplementedError

    def operate(self, ufunc: np.ufunc, python: Callable[..., Any], operands: Sequence[Traced]) -> Traced:
        """Return the result of an operator, which is `ufunc` on arrays and `python` between numbers."""
        raise NotImplementedError

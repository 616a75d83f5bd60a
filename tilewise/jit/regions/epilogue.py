"""A region's epilogue is the Python code that makes its live values, once the kernels have run.

It builds them from the graph's outputs and the prologue's terms, so that they share memory and identity as
NumPy's would. After `y = x * 2; pair = [y, y[1:]]`, the graph has one output, and the epilogue takes the view
of it and makes the list.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...graphs.symbols import Symbol
from ...primitives.graph import views
from . import layouts
from .cupy import RealArray
from .encodings import EncodedValue, GraphArray, encoded_view
from .labelled import Labelled
from .prologue import PythonTerm, compile_terms
from .tracer import Tracer
from .trees import CONTAINERS, leaves, record_construction
from .values import (
    UNKNOWN_LENGTH,
    Method,
    Number,
    NumPyType,
    Opaque,
    RegionIterator,
    Selection,
    Storage,
    Traced,
    TracedArray,
)
from .view_kinds import apply_views, is_full_key, keeps_every_element


def _reachable(values: Sequence[Traced]) -> Iterator[Traced]:
    """Yield the leaves of some values, with a method's owner in its place, and a labelled value's parts."""
    for leaf in leaves(list(values)):
        if type(leaf) is Method:
            yield from _reachable([leaf.owner])
        else:
            yield leaf
        if isinstance(leaf, Labelled):
            yield from _reachable(leaf.parts)


def _computed_arrays(values: Sequence[Traced]) -> list[TracedArray]:
    """Return the computed arrays that some values hold, each once."""
    arrays = {id(leaf): leaf for leaf in _reachable(values) if type(leaf) is TracedArray}
    return [array for array in arrays.values() if not array.storage.source]


def obstacle_to_ending(live_values: Sequence[Traced]) -> str:
    """Return why a region cannot end with these values live, or "" if it can."""
    if any(type(leaf) in (Selection, RegionIterator) for leaf in _reachable(live_values)):
        return UNKNOWN_LENGTH
    for leaf in _reachable(live_values):
        if isinstance(leaf, Labelled) and leaf.obstacle:
            return leaf.obstacle
    storages = {array.storage for array in _computed_arrays(live_values)}
    if any(storage.layout is None for storage in storages):
        return "the layout that NumPy gives the result is not known"
    if any(alias in storages for storage in storages for alias in storage.possible_aliases):
        return "NumPy may give a view or a copy"
    return ""


def obstacle_to_queuing(tracer: Tracer, live_values: Sequence[Traced]) -> str:
    """Return why a region's kernels cannot wait until after its epilogue, or "" if they can."""
    if tracer.is_on_gpu or tracer.labelling:
        return "its arrays are not NumPy's"
    if tracer.operands.masked_writes or tracer.operands.copied:
        return "NumPy must touch an array that a kernel writes"
    if any(array.is_scalar or array.storage.allocation for array in _computed_arrays(live_values)):
        return "it leaves a scalar that a kernel computes, or an array that NumPy allocates"
    return ""


def _is_gapless(view: TracedArray) -> bool:
    """Return whether a view has its elements side by side, so that no code can tell it from a new array."""
    *earlier, last = view.view_chain
    if not earlier and isinstance(last, views.Slice) and layouts.is_row_major(view.storage.layout):
        outermost, *inner = last.key
        if type(outermost) is int or (isinstance(outermost, views.SliceItem) and outermost.step == 1):
            return is_full_key(inner)
    return all(map(keeps_every_element, view.view_chain))


def _copy_where(target: RealArray, values: RealArray, mask: RealArray) -> None:
    np.copyto(target, values, where=mask)


def _value_of(storage: Storage) -> GraphArray:
    assert storage.value is not None
    return storage.value


def _written_value(storage: Storage) -> GraphArray:
    return _value_of(storage) if storage.interleaved is None else storage.interleaved


def _complex_scalar(dtype: NumPyType, real: RealArray, imag: RealArray) -> object:
    return dtype.type(complex(real, imag))


class Epilogue:
    """An epilogue chooses the outputs of a region's graph, and compiles the code that uses them.

    `function(outputs, inputs)` returns the live values. It takes the arrays that the graph has given for
    `outputs`, and the values that the prologue has given for `inputs`.
    """

    def __init__(self, tracer: Tracer, live_values: Sequence[Traced]) -> None:
        self._tracer = tracer
        self.written = [storage for storage in tracer.operands.written if storage.is_written]
        # Each output has a layout tag or None. The real arrays that the kernels write come first.
        self.outputs: list[tuple[Symbol, str | None]] = []
        self.outputs += ((tracer.as_plain(_written_value(storage)), None) for storage in self.written)
        self.inputs: list[PythonTerm] = []
        self._outputs_parameter = PythonTerm(tuple, ())
        self._inputs_parameter = PythonTerm(tuple, ())
        self._terms: list[PythonTerm] = []
        self._term_by_id: dict[int, tuple[object, PythonTerm]] = {}  # with the object, which keeps its id
        self._arrays_per_storage = collections.Counter(
            array.storage for array in _computed_arrays(live_values)
        )

        if tracer.labelling:
            tracer.labelling.finish([leaf for leaf in _reachable(live_values) if isinstance(leaf, Labelled)])
        for target, values, mask in tracer.operands.masked_writes:
            self.call(_copy_where, self.rebuild(target), self._output(values), self._output(mask))
        results = list(map(self.rebuild, live_values))
        parameters = [self._outputs_parameter, self._inputs_parameter]
        self.function = compile_terms("epilogue", parameters, self._terms, results)

    def call(self, function: Callable[..., object], *args: object) -> PythonTerm:
        """Return the term of a call that the epilogue makes."""
        self._terms.append(PythonTerm(function, args))
        return self._terms[-1]

    def input(self, prologue_term: PythonTerm) -> PythonTerm:
        """Return the epilogue's term for a value that the prologue computes."""
        self.inputs.append(prologue_term)
        return self.call(operator.getitem, self._inputs_parameter, len(self.inputs) - 1)

    def _output(self, value: GraphArray, layout: layouts.DimOrder | None = None) -> PythonTerm:
        """Make a value an output of the graph, and return the term of its array."""
        plain = self._tracer.as_plain(value)
        if plain.ndim > value.ndim:  # The axis of a complex number's parts is the innermost.
            layout = layouts.with_innermost_axis(layout or layouts.row_major(value.ndim))
        self.outputs.append((plain, layouts.tag_of(layout) if layout else None))
        term = self.call(operator.getitem, self._outputs_parameter, len(self.outputs) - 1)
        return self.call(encoded_view, term, value.dtype) if isinstance(value, EncodedValue) else term

    def _once(self, value: object, rebuild: Callable[[Any], PythonTerm]) -> PythonTerm:
        """Return the one term of an object, so that two names for it stay names for one object."""
        if id(value) not in self._term_by_id:
            self._term_by_id[id(value)] = value, rebuild(value)
        _, term = self._term_by_id[id(value)]
        return term

    def rebuild(self, value: Traced) -> object:
        """Return the term that gives what a traced value stands for, or the value if it is a constant."""
        if type(value) in (Number, Opaque):
            return self.input(value.term)
        if type(value) is Method:
            return self.call(getattr, self.rebuild(value.owner), value.name)
        if isinstance(value, Labelled):
            return self._once(value, lambda labelled: labelled.rebuild(self))
        if type(value) in CONTAINERS:
            return self._once(value, self._rebuild_container)
        return self._once(value, self._rebuild_array) if type(value) is TracedArray else value

    def _rebuild_container(self, container: Traced) -> PythonTerm:
        return record_construction(container, self.call, self.rebuild)

    def _rebuild_array(self, array: TracedArray) -> PythonTerm:
        storage = array.storage
        if array.is_scalar and array.dtype.kind == "c":  # To interleave two sums would take another kernel.
            return self.call(_complex_scalar, array.dtype, *map(self._output, array.value.components))
        if array.is_scalar:
            return self.call(operator.getitem, self._output(array.value), ())
        is_sole_view = bool(array.view_chain) and self._arrays_per_storage[storage] == 1
        if is_sole_view and not storage.allocation and _is_gapless(array):
            return self._output(array.value, array.layout)  # The rest of its storage is never seen.
        return apply_views(self._once(storage, self._rebuild_storage), array.view_chain, self.call)

    def _rebuild_storage(self, storage: Storage) -> PythonTerm:
        if storage.source:
            return self.input(storage.source)
        if storage.allocation:
            return self.call(storage.allocation.function, *map(self.rebuild, storage.allocation.args))
        return self._output(_value_of(storage), storage.layout)

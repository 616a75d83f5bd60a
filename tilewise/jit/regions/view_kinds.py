"""What NumPy does for each view node of the graph: how it takes the view, lays it out, and writes through it.

A region holds a view only if its node has a kind here. It declines any other, and NumPy then takes that view.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...memory.errors import Unimplemented
from ...numpy.arraylike import ArrayLike
from ...primitives import ops
from ...primitives.graph import views
from ...primitives.graph.casts import Reinterpret
from ...primitives.graph.pointwise import Pointwise
from ...primitives.ops.complexes import ComplexPart
from ...primitives.ops.tensor import T
from .cupy import RealArray
from .encodings import EncodedValue
from .layouts import REPEATED, UNIT, DimOrder, is_row_major, row_major

ViewChain = tuple[Pointwise, ...]  # the views that lead from a storage to an array
ViewCall = tuple[Any, ...]  # a function, and the arguments that it takes after the array


class ViewKind:
    """The facts of one class of view node. The defaults are the cautious answers."""

    is_writable = False  # whether NumPy allows a write to the view; `write_back` must then be defined

    def numpy_call(self, node: Any) -> ViewCall:
        """Return the call with which NumPy takes this view of a real array."""
        raise NotImplementedError

    def layout(self, node: Any, layout: DimOrder, ndim: int) -> DimOrder | None:
        """Return the layout of the view, which has `ndim` dimensions, or None if it is not known."""
        return None

    def keeps_every_element(self, node: Any) -> bool:
        """Return whether the view has each element of its operand, once."""
        return False

    def fits_any_shape(self, node: Any) -> bool:
        """Return whether the view is valid for any shape of the rank that it was made for."""
        return False

    def write_back(self, node: Any, operand: ArrayLike, before: T, value: T) -> T:
        """Return what `operand` holds once its view holds `value`, where it has held `before`."""
        raise NotImplementedError


def is_full_key(key: Sequence[object]) -> bool:
    """Return whether a parsed key keeps every element, as `[:, None, ...]` does."""
    return all(item in (None, ..., views.SliceItem()) for item in key)


class _SliceKind(ViewKind):
    is_writable = True

    def numpy_call(self, node: views.Slice) -> ViewCall:
        key = tuple(slice(*item) if isinstance(item, views.SliceItem) else item for item in node.key)
        return operator.getitem, key

    def layout(self, node: views.Slice, layout: DimOrder, ndim: int) -> DimOrder:
        sliced, remaining = [], iter(layout)
        indexed_count = sum(item is not None and item is not ... for item in node.key)
        for item in node.key:
            if item is None:
                sliced.append(UNIT)
            elif item is ...:
                sliced += itertools.islice(remaining, len(layout) - indexed_count)
            elif isinstance(item, views.SliceItem):
                sliced.append(next(remaining))
            else:  # An integer drops its dimension.
                next(remaining)
        return (*sliced, *remaining)

    def keeps_every_element(self, node: views.Slice) -> bool:
        return is_full_key(node.key)

    def fits_any_shape(self, node: views.Slice) -> bool:
        return not any(type(item) is int for item in node.key)

    def write_back(self, node: Any, operand: ArrayLike, before: T, value: T) -> T:
        return ops.overlay(before, node.key, value)


class _OneToOneKind(ViewKind):
    is_writable = True

    def keeps_every_element(self, node: Any) -> bool:
        return True


class _TransposeKind(_OneToOneKind):
    def numpy_call(self, node: views.Transpose) -> ViewCall:
        return np.transpose, node.order

    def layout(self, node: views.Transpose, layout: DimOrder, ndim: int) -> DimOrder:
        return tuple(layout[axis] for axis in node.order)

    def fits_any_shape(self, node: views.Transpose) -> bool:
        return True

    def write_back(self, node: Any, operand: ArrayLike, before: T, value: T) -> T:
        return ops.transpose(value, np.argsort(node.order).tolist())


def _reshape_like(array: RealArray, node: views.Reshape) -> RealArray:
    return array.reshape((*array.shape[: node.before], *node.shape, *array.shape[array.ndim - node.after :]))


class _ReshapeKind(_OneToOneKind):
    def numpy_call(self, node: views.Reshape) -> ViewCall:
        return _reshape_like, node

    def layout(self, node: views.Reshape, layout: DimOrder, ndim: int) -> DimOrder | None:
        if not node.shape:  # It only drops dimensions of extent one.
            return layout[: node.before] + layout[len(layout) - node.after :]
        return row_major(ndim) if is_row_major(layout) else None

    def write_back(self, node: Any, operand: ArrayLike, before: T, value: T) -> T:
        return ops.reshape(value, operand.shape)


class _ReinterpretKind(_OneToOneKind):
    def numpy_call(self, node: Reinterpret) -> ViewCall:
        return (operator.methodcaller("view", node.dtype and node.dtype.numpy),)

    def layout(self, node: Reinterpret, layout: DimOrder, ndim: int) -> DimOrder:
        return layout

    def write_back(self, node: Any, operand: ArrayLike, before: T, value: T) -> T:
        return ops.reinterpret(value, before.info.dtype)


class _ComplexPartKind(ViewKind):
    is_writable = True

    def numpy_call(self, node: ComplexPart) -> ViewCall:
        return getattr, "imag" if node.index else "real"

    def layout(self, node: ComplexPart, layout: DimOrder, ndim: int) -> DimOrder:
        return layout

    def fits_any_shape(self, node: ComplexPart) -> bool:
        return True

    def write_back(self, node: Any, operand: ArrayLike, before: Any, value: Any) -> Any:
        real, imag = before.components
        return EncodedValue(before.dtype, *((real, value) if node.index else (value, imag)))


class _BroadcastKind(ViewKind):
    def numpy_call(self, node: views.Broadcast) -> ViewCall:
        return np.broadcast_to, node.shape

    def layout(self, node: views.Broadcast, layout: DimOrder, ndim: int) -> DimOrder:
        padded = (UNIT,) * (ndim - len(layout)) + layout
        return tuple(REPEATED if rank == UNIT else rank for rank in padded)


class _SlidingWindowsKind(ViewKind):
    def numpy_call(self, node: views.SlidingWindows) -> ViewCall:
        return np.lib.stride_tricks.sliding_window_view, node.count, node.axis

    def layout(self, node: views.SlidingWindows, layout: DimOrder, ndim: int) -> DimOrder:
        return *layout, layout[node.axis]


KINDS: dict[type[Pointwise], ViewKind] = {
    views.Slice: _SliceKind(),
    views.Transpose: _TransposeKind(),
    views.Reshape: _ReshapeKind(),
    views.Broadcast: _BroadcastKind(),
    views.SlidingWindows: _SlidingWindowsKind(),
    Reinterpret: _ReinterpretKind(),
    ComplexPart: _ComplexPartKind(),
}


def kind_of(node: Pointwise) -> ViewKind:
    """Return the kind of a view node, or decline the step if it has none."""
    if type(node) not in KINDS:
        raise Unimplemented(f"a region cannot hold the view {node.kind!r}")
    return KINDS[type(node)]


def keeps_every_element(node: Pointwise) -> bool:
    return kind_of(node).keeps_every_element(node)


def apply_views(array: Any, chain: ViewChain, call: Callable[..., Any] = operator.call) -> Any:
    """Return the view of a real array that a chain stands for, with `call(function, *args)` for each call.

    With a `call` that records terms, this takes the term of the array and returns that of the view.
    """
    for node in chain:
        function, *args = kind_of(node).numpy_call(node)
        array = call(function, array, *args)
    return array

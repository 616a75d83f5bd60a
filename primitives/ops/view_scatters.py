"""A scatter into a view, as a scatter into the tensor under it, so that it writes only what it names.

Each view moves the indices one step down. With `x` of shape (2, 8, 16, 64), the slots of
`x[1].reshape(128, 64)` become `(slots // 16, slots % 16)` under the reshape, and then
`(1, slots // 16, slots % 16)` under the slice.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Generic

from ...memory.dtypes import BOOL, F64, S64
from ...memory.errors import Unimplemented
from ..graph.casts import Reinterpret
from ..graph.node import Node, Shape
from ..graph.pointwise import Convert
from ..graph.views import Reshape, Slice, Transpose, matching_runs, resolve_key
from .conversions import convert, reinterpret
from .elementwise import binary, select
from .lookups import gather, iota, scatter_into
from .results import ResultOptions
from .tensor import T
from .views import broadcast_to, reshape, strided_slice, transpose

_AS_INDEX, _AS_BOOL = ResultOptions(S64), ResultOptions(BOOL)


def _index_arithmetic(name: str, a: T, b: T | int) -> T:
    """Apply a binary function to indices. Only one that is out of range can wrap, and that is not used."""
    return binary(name, a, b, overflow="wrap", wanted=_AS_INDEX)


class _Updates(Generic[T]):
    """The terms of a scatter, and where they go in a tensor of some shape.

    `src` has the dimensions of the indices, and then one for each *kept* axis, which has no index.
    `in_range` says which of the caller's indices were valid. No index in `indices` counts from the end.
    """

    def __init__(self, dst: T, indices: Mapping[int, T], place: int, src: T) -> None:
        self.shape = dst.shape
        self.indices: dict[int, T] = {}
        tests: list[T] = []
        for axis, given in indices.items():
            index, extent = convert(given, S64), self.shape[axis]
            is_negative = binary("lt", index, 0, wanted=_AS_BOOL)
            index = select(is_negative, _index_arithmetic("add", index, extent), index, wanted=_AS_INDEX)
            tests += binary("ge", index, 0, wanted=_AS_BOOL), binary("lt", index, extent, wanted=_AS_BOOL)
            self.indices[axis] = index
        self.in_range = tests[0]
        for test in tests[1:]:
            self.in_range = binary("min", self.in_range, test, wanted=_AS_BOOL)

        # The lookup also checks the indices against the view, though nothing uses its value.
        rank = gather(dst, indices, place).ndim
        src = strided_slice(src, (None,) * (rank - src.ndim))
        index_dims = range(place, place + self.in_range.ndim)
        self.src = transpose(src, [*index_dims, *(dim for dim in range(src.ndim) if dim not in index_dims)])

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.indices]

    def _order_kept(self, axes: Sequence[int]) -> None:
        """Put the last dimensions of `src` in the order of these axes, which are all the kept ones."""
        rank = self.in_range.ndim
        self.src = transpose(self.src, [*range(rank), *(rank + self.kept.index(axis) for axis in axes)])

    def _index_fully(self, axis: int) -> None:
        """Give a kept axis the indices 0, 1, 2 and so on, along a new last dimension of the indices."""
        if axis in self.indices:
            return
        self._order_kept([axis, *(other for other in self.kept if other != axis)])
        self.indices = {dim: strided_slice(index, (..., None)) for dim, index in self.indices.items()}
        self.indices[axis] = iota(self.src, self.shape[axis])
        self.in_range = strided_slice(self.in_range, (..., None))

    def _constant(self, index: int) -> T:
        return select(self.in_range, index, index, wanted=_AS_INDEX)

    def under_transpose(self, node: Transpose, shape: Shape) -> None:
        self._order_kept(sorted(self.kept, key=node.order.__getitem__))
        self.indices = {node.order[axis]: index for axis, index in self.indices.items()}

    def under_slice(self, node: Slice, shape: Shape) -> None:
        items = list(resolve_key(node.key, shape))
        axis_items = [item for item in items if item.extent is not None]  # one for each axis of the view
        for axis, item in enumerate(axis_items):
            if item.dim is None or item.step != 1 or item.extent != shape[item.dim]:
                self._index_fully(axis)
        indices = {}
        for axis, item in enumerate(axis_items):
            if item.dim is not None and axis in self.indices:
                scaled = _index_arithmetic("mul", self.indices[axis], item.step)
                indices[item.dim] = _index_arithmetic("add", scaled, item.first)
        for item in items:
            if item.dim is not None and item.extent is None:
                indices[item.dim] = self._constant(item.first)
        self.indices = indices

    def under_reshape(self, node: Reshape, shape: Shape) -> None:
        runs = [run for run in matching_runs(shape, self.shape) if not self.indices.keys().isdisjoint(run[1])]
        for _, axes in runs:
            for axis in axes:
                self._index_fully(axis)
        indices = {}
        for source_axes, axes in runs:
            flat = self.indices[axes[0]]
            for axis in axes[1:]:
                flat = _index_arithmetic("mul", flat, self.shape[axis])
                flat = _index_arithmetic("add", flat, self.indices[axis])
            for axis in reversed(source_axes[1:]):
                indices[axis] = _index_arithmetic("remainder", flat, shape[axis])
                flat = _index_arithmetic("floor_divide", flat, shape[axis])
            indices[source_axes[0]] = flat
        old_extents = [self.shape[axis] for axis in self.kept]
        new_extents = [extent for axis, extent in enumerate(shape) if axis not in indices]
        self.indices = indices
        if new_extents != old_extents:
            # The select broadcasts `src` along the kept axes, with no need to know how many the indices are.
            true = self.src.add_node(Convert(dtype=BOOL), True)
            src = select(broadcast_to(true, old_extents), self.src, self.src)
            self.src = reshape(src, new_extents, before=self.in_range.ndim)

    def written_to(self, name: str, dst: T) -> T:
        """Return `dst` after the scatter. An index that was not valid for the view writes nothing."""
        if not self.indices:  # Only axes of extent 1 were indexed, and the tensor itself has none of those.
            self._index_fully(0)
        (first_axis, first), *others = sorted(self.indices.items(), key=lambda pair: pair[0])
        indices = {first_axis: select(self.in_range, first, -1, wanted=_AS_INDEX), **dict(others)}
        return scatter_into(name, dst, indices, 0, self.src, from_end=False, checks=False)


def scatter_through(
    name: str, tensors: Sequence[T], views: Sequence[Node], indices: Mapping[int, T], place: int, src: T
) -> T:
    """Return the value of `tensors[-1]` after a scatter into `tensors[0]`, which is a view of it.

    Each tensor is the view `views[n]` of the next. The other arguments are those of `scatter_into`.
    """
    base = tensors[-1]
    if not views:
        return scatter_into(name, base, indices, place, src)
    scatter_into(name, tensors[0], indices, place, src)  # This validates the arguments.
    if not base.ndim:
        raise Unimplemented("a view of a value of rank 0 cannot be written")
    if src.info.is_scalar:  # A number has no views. A Python float has all the digits of an f64.
        src = convert(src, F64 if src.info.dtype.is_float else src.info.dtype)
    updates = _Updates(tensors[0], indices, place, src)
    if 0 in tensors[0].shape:
        return scatter_into(name, base, {0: iota(base, 0)}, 0, 0)
    for node, view, viewed in zip(views, tensors, tensors[1:], strict=False):
        if isinstance(node, Transpose):
            updates.under_transpose(node, viewed.shape)
        elif isinstance(node, Slice):
            updates.under_slice(node, viewed.shape)
        elif isinstance(node, Reshape):
            updates.under_reshape(node, viewed.shape)
        elif (
            isinstance(node, Reinterpret) and name == "set" and view.info.dtype.bits == viewed.info.dtype.bits
        ):
            updates.src = reinterpret(convert(updates.src, view.info.dtype), viewed.info.dtype)
        else:
            raise Unimplemented(
                "a scatter writes through slices, transposes and reshapes, and 'set' also through a view "
                f"as a type of the same size, but not through this {node.kind}"
            )
        updates.shape = viewed.shape
    return updates.written_to(name, base)

"""Scatters in a `Graph` or a fused function, which change their destination as they do outside one.

A symbol stands for one array, and a scatter gives it a new node. A view has a `ViewLink` to the symbol that
it was taken from, and the links end at its **root**. A scatter into a view changes the root, and takes the
views between the two again. Any other view of that root is then **stale**, and may be written but not read.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..memory.desc import MemoryDesc, is_strided
from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives import ops
from ..primitives.graph.casts import Alias, Reinterpret
from ..primitives.graph.pointwise import Pointwise
from ..primitives.graph.views import Reshape, Slice, Transpose, matching_runs, resolve_key

_Symbol: TypeAlias = Any  # `symbols.Symbol`, whose module imports this one


class ViewLink(NamedTuple):
    """A link says how a view was taken."""

    base: _Symbol
    view: Pointwise
    base_node: int  # the node that `base` had then


def _chain(symbol: _Symbol) -> tuple[list[_Symbol], list[Pointwise]]:
    """Return the symbols from this one down to its root, and the view that each is of the next."""
    symbols, views = [symbol], []
    while (link := symbols[-1].link) is not None:
        symbols.append(link.base)
        views.append(link.view)
    return symbols, views


def refuse_stale(symbol: _Symbol) -> None:
    """Raise an error if a symbol is a view of something that has been written since it was taken."""
    while symbol.link is not None:
        if symbol.link.base.node != symbol.link.base_node:
            raise Unimplemented(
                "this view was taken before a scatter wrote to its array; take it again after the scatter, "
                "or copy() it before"
            )
        symbol = symbol.link.base


def _refuse_copying_reshape(desc: MemoryDesc, symbols: Sequence[_Symbol], views: Sequence[Pointwise]) -> None:
    """Raise an error if a reshape among the views of a root with this descriptor would be a copy in NumPy."""
    if not any(isinstance(view, Reshape) for view in views) or 0 in symbols[0].shape:
        return
    refusal = Unimplemented("a reshape of this layout is a copy, so the scatter would not reach the array")
    if not is_strided(desc):
        raise refusal
    strides: Any = desc.strides
    for view, base, symbol in reversed(list(zip(views, symbols[1:], symbols, strict=False))):
        if isinstance(view, Transpose):
            strides = [strides[axis] for axis in view.order]
        elif isinstance(view, Slice):
            items = [item for item in resolve_key(view.key, base.shape) if item.extent is not None]
            strides = [0 if item.dim is None else strides[item.dim] * item.step for item in items]
        elif isinstance(view, Reshape):
            base_strides, strides = strides, [0] * symbol.ndim
            for base_axes, axes in matching_runs(base.shape, symbol.shape):
                for outer, inner in itertools.pairwise(base_axes):
                    if base_strides[outer] != base_strides[inner] * base.shape[inner]:
                        raise refusal
                stride = base_strides[base_axes[-1]]
                for axis in reversed(axes):
                    strides[axis] = stride
                    stride *= symbol.shape[axis]


def _take_views_again(symbols: Sequence[_Symbol], views: Sequence[Pointwise]) -> None:
    """Bring each symbol of a chain up to date with its root."""
    for view, base, symbol in reversed(list(zip(views, symbols[1:], symbols, strict=False))):
        taken = base.view(view.dtype) if isinstance(view, Reinterpret | Alias) else base.add_view(view)
        symbol.builder.rebind(symbol, taken.node, ViewLink(base, view, base.node))


def scatter(name: str, dst: _Symbol, indices: Mapping[int, object], place: int, src: object) -> None:
    """Write into a symbol. The arguments are those of `ops.scatter_into`."""
    trace = dst.builder
    symbols, views = _chain(dst)
    root = symbols[-1]
    if root.input_node is not None and trace.feeds[root.input_node] is not None and not root.is_number:
        raise not_an_argument()
    with trace.transaction(keep=True):
        _take_views_again(symbols, views)
        index_values = {axis: trace.value_of(index) for axis, index in indices.items()}
        written = ops.scatter_through(name, symbols, views, index_values, place, trace.value_of(src))
        if views:
            # The indices now hold the extents of the views, so a `Graph` must refuse any other shape.
            ops.reshape(root, root.shape)
            ops.broadcast_to(root, root.shape)
            desc = root.desc if root.input_node is None else trace.flow.inputs[root.input_node]
            _refuse_copying_reshape(desc, symbols, views)
        trace.rebind(root, written.node, None)
        if root.input_node is not None:
            trace.written_inputs[root.input_node] = written.node
        _take_views_again(symbols, views)
        dst.is_written_view = bool(views) and root.input_node is not None


def not_an_argument() -> InvalidArguments:
    """Return the error for a scatter into a real array, which a trace could only read."""
    return InvalidArguments(
        "dst must be an argument, or be computed from one; pass the array in, or start from "
        "np.zeros_like(x, shape=...)"
    )

"""The gradients of lookups and scatters, each of which is the other."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ...memory.dtypes import S64
from ..graph.lookups import Take
from ..graph.scatters import Scatter
from ..graph.views import SliceItem
from .builder import GraphValue
from .conversions import convert
from .elementwise import binary, clip, select, unary
from .gradient_indices import element_count, iota_like
from .gradient_reductions import equals_or_is_nan
from .gradient_shapes import broadcast_like, gradient_type, reshape_like, sum_like
from .gradients import NodeCall, NodeRules
from .results import DEFAULT_RESULT
from .views import WHOLE_AXIS, strided_slice


class _IndexedEntries:
    """The entries of a table that a lookup or a scatter names. That node has checked them, if it is to."""

    def __init__(self, node: Take | Scatter, indices: Sequence[GraphValue]) -> None:
        self._node, self._indices = node, indices

    def read(self, table: GraphValue) -> GraphValue:
        node = self._node
        lookup = Take(node.axes, node.place, from_end=node.from_end, checks=False)
        return DEFAULT_RESULT.add(lookup, table, *self._indices)

    def write(self, name: str, table: GraphValue, terms: GraphValue | float) -> GraphValue:
        node = self._node
        scatter = Scatter(name, node.axes, node.place, node.from_end, checks=False)
        return table.add_node(scatter, table, terms, *self._indices)

    def are_in_range(self, table: GraphValue) -> GraphValue:
        """Return which entries exist, in a shape that broadcasts to what `read` gives."""
        tests: list[GraphValue] = []
        for axis, index in zip(self._node.axes, self._indices, strict=True):
            extent = element_count(table, [axis])
            least = unary("neg", extent) if self._node.from_end else 0
            tests += binary("ge", index, least), binary("lt", index, extent)
        later_axes = table.ndim - len(self._node.axes) - self._node.place
        in_range = functools.reduce(functools.partial(binary, "min"), tests)
        return strided_slice(in_range, (..., *[None] * later_axes))

    def are_last(self, table: GraphValue) -> GraphValue:
        """Return which entries no later index repeats, in a shape that broadcasts to what `read` gives."""
        key = tuple(WHOLE_AXIS if dim in self._node.axes else SliceItem(0, 1) for dim in range(table.ndim))
        owners = convert(broadcast_like(0.0, strided_slice(table, key)), S64)
        entries = self.read(owners)
        positions = reshape_like(iota_like(entries, range(entries.ndim)), entries)
        return binary("eq", self.read(self.write("max", owners, positions)), positions)


def _take(call: NodeCall, position: int) -> GraphValue:
    """The sum is in fixed point, so its bits depend neither on the engine nor on the order of the terms."""
    node, (table, *indices) = call.node, call.operands
    if node.clips:
        lasts = [binary("sub", element_count(table, [axis]), 1) for axis in node.axes]
        indices = [clip(convert(index, S64), 0, last) for index, last in zip(indices, lasts, strict=True)]
    return _IndexedEntries(node, indices).write("sum", broadcast_like(0.0, table), call.diff_dst)


def _scatter(call: NodeCall, position: int) -> GraphValue:
    node, (dst, src, *indices), diff_dst = call.node, call.operands, call.diff_dst
    entries = _IndexedEntries(node, indices)
    if node.name == "set":
        if position == 0:
            return entries.write("set", convert(diff_dst, gradient_type(diff_dst)), 0.0)
        terms = select(entries.are_last(dst), entries.read(diff_dst), 0.0)
    elif node.name in ("min", "max"):  # As in PyTorch, all that tie get equal shares, the old entry too.
        dst_ties = equals_or_is_nan(dst, call.dst)
        src_ties = equals_or_is_nan(convert(src, dst.info.compute_type), entries.read(call.dst))
        tie_counts = entries.write("sum", select(dst_ties, 1.0, 0.0), select(src_ties, 1.0, 0.0))
        shares = binary("div", diff_dst, tie_counts)
        if position == 0:
            return select(dst_ties, shares, 0.0)
        terms = select(src_ties, entries.read(shares), 0.0)
    elif position == 0:
        return diff_dst
    else:
        terms = entries.read(diff_dst)
    return sum_like(terms if node.checks else select(entries.are_in_range(dst), terms, 0.0), src)


RULES: NodeRules = {Take: _take, Scatter: _scatter}

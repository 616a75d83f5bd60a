"""Rewrites a lookup of a few entries of a computed table, so that only those entries are computed.

A table has to be in memory. For a cross entropy that would be all the log probabilities, of which one in each
row is read. So `(x - shift)[rows, labels]` becomes `x[rows, labels] - broadcast(shift)[rows, labels]`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ..graph.catalogued import BinaryFunction, UnaryFunction
from ..graph.dataflow import Dataflow
from ..graph.lookups import Take
from ..graph.pointwise import Convert, Pointwise
from ..graph.rewritten import RewrittenGraph, with_replacements
from ..graph.views import Broadcast, Reshape, Slice, Transpose

_MIN_GAIN = 8  # how many times fewer elements must be computed
_MAX_DEPTH = 8  # A value that is further from the table is stored, which bounds the number of lookups.


def _is_plain_view(flow: Dataflow, number: int) -> bool:
    node = flow.nodes[number]
    if type(node) not in (Broadcast, Reshape, Slice, Transpose):
        return False
    return flow.infos[number].compute_type is flow.infos[flow.sources[number][0]].compute_type


def _is_elementwise(flow: Dataflow, number: int) -> bool:
    """Return whether a value is a function of floats that depends on no position, and that cannot raise."""
    if type(flow.nodes[number]) not in (Convert, UnaryFunction, BinaryFunction):
        return False
    infos = [flow.infos[value] for value in (number, *flow.sources[number])]
    if not infos[0].shape:
        return False
    return all(info.is_scalar or (info.dtype.is_float and not info.dtype.is_packed) for info in infos)


def _stored_instead(flow: Dataflow, value: int, depth: int = 0) -> set[int]:
    """Return the values that must be in memory for an early lookup of a value, other than inputs."""
    is_view = _is_plain_view(flow, value)
    if is_view or (depth < _MAX_DEPTH and _is_elementwise(flow, value)):
        depth += 0 if is_view else 1
        return set().union(*(_stored_instead(flow, source, depth) for source in flow.sources[value]))
    return set() if value in flow.inputs else {value}


def _reads_few_computed_entries(graph: RewrittenGraph, number: int) -> bool:
    flow, node = graph.flow, graph.flow.nodes[number]
    if not isinstance(node, Take) or not (node.checks or node.clips):
        return False
    table = computed = flow.sources[number][0]
    while _is_plain_view(flow, computed):
        (computed,) = flow.sources[computed]
    if not _is_elementwise(flow, computed) or any(computed == output for output, _ in graph.outputs):
        return False
    entries = min(math.prod(flow.infos[value].shape) for value in (table, computed))
    work = sum(math.prod(flow.infos[value].shape) for value in (number, *_stored_instead(flow, table)))
    return entries >= _MIN_GAIN * max(work, 1)


def _add_early_lookup(flow: Dataflow, take: Take, table: int, indices: Sequence[int]) -> int:
    def entries(value: int, views: tuple[Pointwise, ...], depth: int) -> int:
        """Return what the lookup reads of a value, which these views turn into a table, from the first."""
        node, info, sources = flow.nodes[value], flow.infos[value], flow.sources[value]
        if isinstance(node, Pointwise) and _is_plain_view(flow, value):
            return entries(sources[0], (node, *views), depth)
        if isinstance(node, Pointwise) and depth < _MAX_DEPTH and _is_elementwise(flow, value):
            operands = [
                entries(source, (Broadcast(info.shape), *views), depth + 1)
                if flow.infos[source].shape
                else source
                for source in sources
            ]
            return flow.add(replace(node, dtype=info.dtype, layout=None), *operands)
        for view in views:
            value = flow.add(replace(view, dtype=info.compute_type), value)
        unnarrowed = replace(take, dtype=info.compute_type, layout=None, min_compute_type=None)
        return flow.add(unnarrowed, value, *indices)

    info = take.infer([flow.infos[source] for source in (table, *indices)])
    as_looked_up = Convert(dtype=info.dtype, layout=info.layout, min_compute_type=take.min_compute_type)
    return flow.add(as_looked_up, entries(table, (), 0))


def with_early_lookups(graph: RewrittenGraph) -> RewrittenGraph:
    """Return a graph with the same inputs and results, in which no large table is computed for few reads."""

    def add(flow: Dataflow, number: int, sources: Sequence[int]) -> int:
        node = graph.flow.nodes[number]
        assert isinstance(node, Take)
        return _add_early_lookup(flow, node, sources[0], sources[1:])

    chosen = [number for number in range(len(graph.flow.nodes)) if _reads_few_computed_entries(graph, number)]
    return with_replacements(graph, chosen, add)

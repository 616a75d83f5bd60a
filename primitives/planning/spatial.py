"""Replaces each pool and resampling by the nodes that compute it, now that shapes and layouts are known."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ...memory.dtypes import F32, F64, data_type
from ..graph.dataflow import Dataflow, live_nodes
from ..graph.indexing import IndexMap, broadcast_map, shifted_map
from ..graph.joins import BlockPadding, Zero
from ..graph.lookups import Lookup
from ..graph.node import Shape
from ..graph.pointwise import Convert, Pointwise
from ..graph.rewritten import RewrittenGraph, with_replacements
from ..graph.spatial import PoolNode, ResampleNode, SpatialGradient, SpatialNode
from .band_passes import PassBuilder
from .cost import Machine
from .pooling import add_pool, add_pool_gradient
from .resampling import add_resampling, add_resampling_gradient

Bounds = Sequence[tuple[int, int]]  # the start and the stop of some indices along each axis


def _whole(shape: Shape) -> Bounds:
    return [(0, extent) for extent in shape]


def _bounds_read(at: IndexMap, reader: Bounds, shape: Shape) -> Bounds:
    """Return the indices of a tensor that are read by an index map, from some indices of its reader."""
    starts = shifted_map([start for start, _ in reader])
    extents = [stop - start for start, stop in reader]
    bounds = []
    for index, extent in zip(at, shape, strict=True):
        if index.quotients or extent == 1 or 0 in extents:
            bounds.append((0, extent))
        else:
            least, greatest = index.substituted(starts).span(extents)
            bounds.append((least, greatest + 1))
    return bounds


def _needed_bounds(graph: RewrittenGraph, number: int) -> Bounds:
    """Return bounds on the indices of a value that the outputs depend on, which a crop makes narrower."""
    flow = graph.flow
    needed = {output: _whole(flow.infos[output].shape) for output, _ in graph.outputs}
    for reader in range(len(flow.nodes) - 1, number, -1):
        if reader not in needed:
            continue
        node, info = flow.nodes[reader], flow.infos[reader]
        has_maps = (
            isinstance(node, Pointwise) and not isinstance(node, Lookup | SpatialNode) and not info.seams
        )
        for position, source in enumerate(flow.sources[reader]):
            shape = flow.infos[source].shape
            bounds = _bounds_read(info.maps[position], needed[reader], shape) if has_maps else _whole(shape)
            pairs = zip(bounds, needed.get(source, bounds), strict=True)
            needed[source] = [(min(a[0], b[0]), max(a[1], b[1])) for a, b in pairs]
    return needed.get(number) or _whole(flow.infos[number].shape)


def _is_read_in_order(graph: RewrittenGraph, number: int) -> bool:
    """Return whether all that follows from a value is elementwise, and in its layout.

    Only then is a band computed in its readers' kernel. Walked in another order, its taps would be gathers.
    """
    flow, own = graph.flow, graph.flow.infos[number]
    identity = broadcast_map(len(own.shape), len(own.shape))
    followers = {number}
    for reader in live_nodes(flow, [output for output, _ in graph.outputs]):
        node, info = flow.nodes[reader], flow.infos[reader]
        positions = [n for n, source in enumerate(flow.sources[reader]) if source in followers]
        if not positions or isinstance(node, SpatialNode):
            continue
        if not isinstance(node, Pointwise) or isinstance(node, Lookup) or info.seams:
            return False
        if (info.shape, info.layout) != (own.shape, own.layout) or any(
            info.maps[n] != identity for n in positions
        ):
            return False
        followers.add(reader)
    written = [desc for output, desc in graph.outputs if output in followers]
    return all(desc.layout == own.desc.layout for desc in written)


def _before_widening(flow: Dataflow, number: int) -> int:
    """Return the floats that a value is an exact copy of. A band widens its taps itself."""
    while type(flow.nodes[number]) is Convert:
        (source,) = flow.sources[number]
        wide, narrow = flow.infos[number].compute_type, flow.infos[source].compute_type
        if (
            flow.infos[source].is_scalar
            or wide not in (F32, F64)
            or not narrow.is_float
            or narrow.bits > wide.bits
        ):
            break
        number = source
    return number


def _add_nodes(
    graph: RewrittenGraph, machine: Machine, flow: Dataflow, number: int, sources: Sequence[int]
) -> int:
    """Add to `flow` the nodes that compute the value `number` of a graph."""
    node, info = graph.flow.nodes[number], graph.flow.infos[number]
    assert isinstance(node, SpatialNode)
    passes, working_type = PassBuilder(flow, node.label, machine), data_type(info.mode.float_register)
    whole = _whole(info.shape)
    if isinstance(node, SpatialGradient):
        sources = [_before_widening(flow, sources[0]), *sources[1:]]
    bounds = _needed_bounds(graph, number) if isinstance(node, ResampleNode) else whole
    if isinstance(node, PoolNode):
        value = add_pool(passes, node, sources[0], working_type)
    elif isinstance(node, ResampleNode):
        cropped = [None if part == axis else part for part, axis in zip(bounds, whole, strict=True)]
        value = add_resampling(passes, node, sources[0], working_type, cropped)
    elif isinstance(node, SpatialGradient) and isinstance(node.forward, PoolNode):
        value = add_pool_gradient(passes, node.forward, sources, info.shape, working_type)
    else:
        assert isinstance(node, SpatialGradient) and isinstance(node.forward, ResampleNode)
        value = add_resampling_gradient(passes, node.forward, sources[0], info.shape, working_type)

    if flow.infos[value].compute_type is not info.compute_type:
        value = flow.add(Convert(dtype=info.compute_type), value)
    if passes.computes_band(value) and not _is_read_in_order(graph, number):
        value = passes.stored(value)
    if bounds != whole:  # Nothing reads the padding, which only gives the value its shape.
        widths = tuple(
            (start, extent - stop) for (start, stop), extent in zip(bounds, info.shape, strict=True)
        )
        value = flow.add(BlockPadding(widths), value, flow.add(Zero(), value))
    if (flow.infos[value].dtype, flow.infos[value].layout) == (info.dtype, info.layout):
        return value
    return flow.add(
        Convert(dtype=info.dtype, layout=info.layout, min_compute_type=node.min_compute_type), value
    )


def with_bands(graph: RewrittenGraph, machine: Machine) -> RewrittenGraph:
    """Return a graph with the same inputs and results, and with no `SpatialNode`."""
    chosen = {number for number, node in enumerate(graph.flow.nodes) if isinstance(node, SpatialNode)}
    return with_replacements(graph, chosen, functools.partial(_add_nodes, graph, machine))

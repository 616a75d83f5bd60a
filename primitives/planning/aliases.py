"""Takes the bytes of an input or an output as another type, where a graph would split or join elements."""

from __future__ import annotations

import copy
from typing import cast

from ...memory.desc import MemoryDesc, is_strided, placed, retyped
from ..graph.casts import Alias
from ..graph.custom import Custom
from ..graph.dataflow import Dataflow
from ..graph.indexing import Linear, aligned, compose
from ..graph.node import Input
from ..graph.pointwise import Convert
from ..graph.views import ViewNode
from .places import offset_in


def _read(flow: Dataflow, number: int) -> tuple[int, MemoryDesc] | None:
    """The input whose bytes an alias has, and where its own elements lie in that buffer."""
    node = flow.sources[number][1]
    shape, held = flow.infos[node].shape, flow.infos[node].compute_type
    at = aligned(len(shape), len(shape))
    while isinstance(flow.nodes[node], ViewNode) and flow.infos[flow.sources[node][0]].compute_type is held:
        (source,), (inner,) = flow.sources[node], flow.infos[node].maps
        node, at = source, compose(inner, at, flow.infos[source].shape)
    desc = flow.inputs.get(node)
    if not isinstance(desc, MemoryDesc) or not is_strided(desc) or desc.dtype is not held or 0 in shape:
        return None
    start, terms = offset = offset_in(desc, at).within(shape)
    if offset.quotients:
        return None
    strides = [dict(cast(Linear, terms)).get(dim, 0) for dim in range(len(shape))]
    found = retyped(placed(shape, held, strides, start), flow.infos[number].compute_type)
    return (node, found) if found else None


def written(flow: Dataflow, node: int, desc: MemoryDesc) -> tuple[int, MemoryDesc]:
    """The value to store for an output, and where: if that is an alias, what it has the bytes of."""
    number, held = node, flow.infos[node].compute_type
    while type(flow.nodes[number]) is Convert and flow.infos[flow.sources[number][0]].compute_type is held:
        (number,) = flow.sources[number]
    if isinstance(flow.nodes[number], Alias) and desc.dtype is held:
        source = flow.sources[number][1]
        if found := retyped(desc, flow.infos[source].dtype):
            return source, found
    return node, desc


def resolved(flow: Dataflow) -> tuple[Dataflow, dict[int, int]]:
    """The graph with each alias as a further input, or else as a move; and the input that each lies in."""
    numbers = [number for number, node in enumerate(flow.nodes) if isinstance(node, Alias)]
    plain, homes = copy.copy(flow) if numbers else flow, dict[int, int]()
    pairs = zip(flow.nodes, flow.sources, strict=True)
    passed = {source for node, sources in pairs if isinstance(node, Custom) for source in sources}  # whole
    for number in numbers:
        info = flow.infos[number]
        if found := number not in passed and _read(plain, number):
            homes[number], plain.inputs[number] = homes.get(found[0], found[0]), found[1]
        kept = slice(0 if found else 1)
        plain.nodes[number], plain.sources[number] = (
            Input() if found else Convert(),
            flow.sources[number][kept],
        )
        plain.infos[number] = info._replace(maps=info.maps[kept])
    return plain, homes

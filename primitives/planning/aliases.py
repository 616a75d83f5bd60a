"""Reads and writes memory as another type, where a graph would otherwise split or join elements.

An `Alias` node is a view of some bytes as a type of another size, such as f32 as u8. It has two sources: a
fallback that computes its value by splitting or joining elements, and the original whose bytes it has. If the
original lies in an input, or the alias goes to an output, the kernel needs no such arithmetic: it accesses
the same buffer under another descriptor.
"""

from __future__ import annotations

import copy
from typing import cast

from ...memory.desc import MemoryDesc, desc_from_byte_strides, is_strided, retyped
from ..graph.casts import Alias
from ..graph.custom import Custom
from ..graph.dataflow import Dataflow
from ..graph.indexing import LinearTerms, broadcast_map, compose
from ..graph.node import Input
from ..graph.pointwise import Convert
from ..graph.views import ViewNode
from .offsets import offset_in


def unalias_output(flow: Dataflow, node: int, desc: MemoryDesc) -> tuple[int, MemoryDesc]:
    """Return the value to write for an output, and its descriptor.

    For an alias those are its original and the same bytes in the original's type, if the layout allows that.
    Any other output is returned as it is.
    """
    number, dtype = node, flow.infos[node].compute_type
    while type(flow.nodes[number]) is Convert and flow.infos[flow.sources[number][0]].compute_type is dtype:
        (number,) = flow.sources[number]
    if isinstance(flow.nodes[number], Alias) and desc.dtype is dtype:
        _, original = flow.sources[number]
        original_desc = retyped(desc, flow.infos[original].dtype)
        if original_desc is not None:
            return original, original_desc
    return node, desc


def resolve_aliases(flow: Dataflow) -> tuple[Dataflow, dict[int, int]]:
    """Return the graph without aliases, and the input in whose buffer each one that is read in place lies.

    An alias that can be read in place becomes a further input. Any other becomes a copy of its fallback.
    """
    aliases = [number for number, node in enumerate(flow.nodes) if isinstance(node, Alias)]
    if not aliases:
        return flow, {}
    # A user's kernel is passed whole arguments, and so cannot take an alias inside another's buffer.
    passed_whole: set[int] = set()
    for node, sources in zip(flow.nodes, flow.sources, strict=True):
        if isinstance(node, Custom):
            passed_whole.update(sources)
    resolved = copy.copy(flow)
    aliased_inputs: dict[int, int] = {}
    for number in aliases:
        info = flow.infos[number]
        location = None if number in passed_whole else _locate_in_input(resolved, number)
        if location is None:
            resolved.nodes[number] = Convert()
            resolved.sources[number] = flow.sources[number][:1]
            resolved.infos[number] = info._replace(maps=info.maps[:1])
        else:
            source, desc = location
            aliased_inputs[number] = aliased_inputs.get(source, source)  # that may be an earlier alias
            resolved.inputs[number] = desc
            resolved.nodes[number] = Input()
            resolved.sources[number] = ()
            resolved.infos[number] = info._replace(maps=())
    return resolved, aliased_inputs


def _locate_in_input(flow: Dataflow, alias: int) -> tuple[int, MemoryDesc] | None:
    """Return the input that has an alias's bytes and the alias's descriptor in that buffer, or None.

    The original must be an input, or a view of one that strides can express.
    """
    _, node = flow.sources[alias]
    shape, dtype = flow.infos[node].shape, flow.infos[node].compute_type
    at = broadcast_map(len(shape), len(shape))
    while isinstance(flow.nodes[node], ViewNode) and flow.infos[flow.sources[node][0]].compute_type is dtype:
        (source,) = flow.sources[node]
        at = compose(flow.infos[node].maps[0], at, flow.infos[source].shape)
        node = source
    desc = flow.inputs.get(node)
    if not isinstance(desc, MemoryDesc) or not is_strided(desc) or desc.dtype is not dtype or 0 in shape:
        return None
    offset = offset_in(desc, at).simplified_for(shape)
    if offset.quotients:
        return None
    weights = dict(cast(LinearTerms, offset.terms))
    strides = [weights.get(dim, 0) for dim in range(len(shape))]
    original_desc = desc_from_byte_strides(shape, dtype, strides, offset.start)
    alias_desc = retyped(original_desc, flow.infos[alias].compute_type)
    return None if alias_desc is None else (node, alias_desc)

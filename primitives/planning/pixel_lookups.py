"""Rewrites a lookup of whole pixels, as in a colour map, so that each pixel is fetched once.

`palette[indices]` has the palette's channels as its innermost axis, which is too short for the lanes of a
vector. So the channels of each entry are first packed into 32-bit words, in a small table of their own. The
lookup fetches those, with a lane for each index. Its result is a concat of the channels, which placement
weaves into whole pixels.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from ...memory.dtypes import U32, DataType
from ...memory.tags import row_major
from ..graph.dataflow import Dataflow
from ..graph.formulas import ElementFormula
from ..graph.joins import Join
from ..graph.lookups import Take
from ..graph.pointwise import Convert
from ..graph.rewritten import RewrittenGraph, with_replacements
from ..graph.views import Slice
from ..scalar.elements import Element, Source, stored
from .boxes import MAX_WAYS
from .placement import MIN_WOVEN_ELEMENTS

_WORD_BYTES = 4
_MAX_WORDS = 4  # of a pixel; a longer one fills enough of a vector by itself
_MIN_READS_PER_ENTRY = 4  # from which packing the table pays


def _packed(*channels: Source) -> Element:
    shifted = [
        channel.as_element().bits.resized("i32") << (channel.dtype.bits * n)
        for n, channel in enumerate(channels)
    ]
    return stored(functools.reduce(operator.or_, shifted), U32)


def _unpacked(word: Source, dtype: DataType, position: int) -> Element:
    return stored((word.as_element().bits >> (dtype.bits * position)).resized(f"i{dtype.bits}"), dtype)


def _looks_up_pixels(flow: Dataflow, number: int) -> bool:
    """Return whether a node reads many short, whole entries of a small table, and lays them out in order."""
    node, info = flow.nodes[number], flow.infos[number]
    if not isinstance(node, Take) or not node.checks:
        return False
    table = flow.infos[flow.sources[number][0]]
    dtype, rank = table.compute_type, len(table.shape)
    if sorted(node.axes) != list(range(rank - 1)) or node.place or dtype.is_packed:
        return False
    if info.layout != row_major(len(info.shape)).tag:
        return False
    channels, elements = table.shape[-1], math.prod(info.shape)
    return (
        1 < channels <= min(MAX_WAYS, _MAX_WORDS * max(_WORD_BYTES // dtype.width, 1))
        and elements >= MIN_WOVEN_ELEMENTS
        and elements >= _MIN_READS_PER_ENTRY * math.prod(table.shape)
    )


def _add_pixel_lookup(old: Dataflow, flow: Dataflow, number: int, sources: Sequence[int]) -> int:
    node = old.nodes[number]
    assert isinstance(node, Take)
    table, *indices = sources
    dtype = flow.infos[table].compute_type
    planes = [flow.add(Slice((..., n), dtype=dtype), table) for n in range(flow.infos[table].shape[-1])]
    take = replace(node, dtype=None, layout=None, min_compute_type=None)
    per_word = _WORD_BYTES // dtype.width
    channels = []
    if per_word <= 1:
        channels = [flow.add(take, plane, *indices) for plane in planes]
    else:
        for start in range(0, len(planes), per_word):
            in_word = planes[start : start + per_word]
            word = flow.add(
                take, flow.add(ElementFormula(node.label, _packed, dtype=U32), *in_word), *indices
            )
            for position in range(len(in_word)):
                options = ("dtype", dtype), ("position", position)
                channels.append(flow.add(ElementFormula(node.label, _unpacked, options, dtype=dtype), word))
    pixels = flow.add(Join(-1), *(flow.add(Slice((..., None)), channel) for channel in channels))
    info = node.infer([flow.infos[source] for source in sources])
    return flow.add(
        Convert(dtype=info.dtype, layout=info.layout, min_compute_type=node.min_compute_type), pixels
    )


def with_pixel_lookups(graph: RewrittenGraph) -> RewrittenGraph:
    """Return a graph with the same inputs and results, in which lookups of pixels fetch whole words."""
    old = graph.flow
    feeds_rows: set[int] = set()  # A kernel with rows could not take in the concat.
    for number in reversed(range(len(old.nodes))):
        if old.infos[number].domain or number in feeds_rows:
            feeds_rows.update(old.sources[number])
    chosen = [n for n in range(len(old.nodes)) if n not in feeds_rows and _looks_up_pixels(old, n)]
    return with_replacements(graph, chosen, functools.partial(_add_pixel_lookup, old))

"""Outputs that are written over an input, as by `u[1:-1] = v`.

The value of such an output is the input under a chain of overlays, and only their patches are written. If a
kernel would read an element that has been overwritten, the patches are stored first and then copied in.
Either way the write costs what it touches, and not a pass over the whole tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ..graph.dataflow import Dataflow
from ..graph.joins import Overlay
from ..graph.pointwise import Convert
from ..graph.views import Slice, ViewNode
from .cost import reads_of


def _overlay_under(flow: Dataflow, number: int) -> int | None:
    """Return the overlay that a value is, or is a view of. A write through a view is undone by such views."""
    while isinstance(flow.nodes[number], ViewNode):
        (number,) = flow.sources[number]
    return number if isinstance(flow.nodes[number], Overlay) else None


def partial_updates(flow: Dataflow, values: Sequence[int]) -> frozenset[int]:
    """Return those values that may leave elements as they are. A kernel that reduces would write them all."""
    return frozenset(number for number in values if _overlay_under(flow, number) is not None)


def copies(flow: Dataflow, outputs: Sequence[int], updated: Collection[int]) -> frozenset[int]:
    """Return the outputs that are copies of `updated` inputs, and so can be read while those are written."""
    moves = (number for number in outputs if type(flow.nodes[number]) is Convert)
    return frozenset(number for number in moves if flow.sources[number][0] in updated)


def read_again(
    flow: Dataflow, live: Sequence[int], outputs: Sequence[int], values: Sequence[int]
) -> set[int]:
    """Return those values that are best written where they belong, and then read from there.

    The others are read by nothing, or are whole and are read only by a kernel that can also write them.
    """
    read = {source for number in live for source in flow.sources[number]}.intersection(values)
    reads = reads_of(flow, live, outputs) if read else {}
    return {number for number in read if flow.infos[number].seams or reads[number].ways > 1}


def patches(flow: Dataflow, number: int, updated: Collection[int]) -> Iterator[int]:
    """Yield the values to store, so that writing this one reads nothing else of the `updated` inputs."""
    pending, seen = [(number, False)], set[tuple[int, bool]]()
    while pending:
        number, is_base = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        viewed, is_part = number, False
        while isinstance(flow.nodes[viewed], ViewNode):
            is_part |= isinstance(flow.nodes[viewed], Slice)
            (viewed,) = flow.sources[viewed]
        # A patch that is a part of an overlay reads an earlier write, as in `u[0] = 1; u[:, 0] = u[:, 1]`.
        if isinstance(flow.nodes[viewed], Overlay) and (is_base or not is_part):
            base, patch = flow.sources[viewed]
            pending += (base, True), (patch, False)
        elif viewed not in flow.inputs or (viewed in updated and not is_base):
            yield number

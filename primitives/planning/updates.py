"""Outputs that are written over an input, as by `u[1:-1] = v`.

The value of such an output is the input under a chain of overlays, and only their patches are written. If a
kernel would read an element that has been overwritten, the patches are stored first and copied in at the end.
Either way the write costs what it touches, and not a pass over the whole tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ..graph.dataflow import Dataflow
from ..graph.joins import Overlay
from ..graph.views import View


def _overlay_under(flow: Dataflow, number: int) -> int | None:
    """Return the overlay that a value is, or is a view of. A write through a view is undone by such views."""
    while isinstance(flow.nodes[number], View):
        (number,) = flow.sources[number]
    return number if isinstance(flow.nodes[number], Overlay) else None


def partial_updates(flow: Dataflow, values: Sequence[int]) -> frozenset[int]:
    """Return those values that may leave elements as they are. A kernel that reduces would write them all."""
    return frozenset(number for number in values if _overlay_under(flow, number) is not None)


def patches(flow: Dataflow, number: int, updated: Collection[int]) -> Iterator[int]:
    """Yield the values to store, so that writing this one reads nothing else of the `updated` inputs."""
    pending, seen = [(number, False)], set[tuple[int, bool]]()
    while pending:
        number, is_base = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        if (overlay := _overlay_under(flow, number)) is not None:
            base, patch = flow.sources[overlay]
            pending += (base, True), (patch, False)
            continue
        viewed = number
        while isinstance(flow.nodes[viewed], View):
            (viewed,) = flow.sources[viewed]
        if viewed not in flow.inputs or (viewed in updated and not is_base):
            yield number

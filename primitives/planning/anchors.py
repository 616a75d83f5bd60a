"""Which values can share a kernel with the reductions that they come from.

Such a kernel walks one frame. A value is anchored in it if it has one element for each row of the frame, or
for each of its elements, and only reads reductions of that same row.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from ..graph.dataflow import Dataflow
from ..graph.indexing import Domain, Index, IndexMap, block_counts, compose


class Anchor(NamedTuple):
    domain: Domain
    at: IndexMap  # from the frame's indices to the value's


def anchor_of(flow: Dataflow, number: int, anchors: Mapping[int, Anchor]) -> tuple[Anchor | None, list[int]]:
    """A node's anchor, and those of its anchored sources that cannot stay in its kernel."""
    info, sources = flow.infos[number], flow.sources[number]
    if info.domain is not None:
        if info.domain.is_empty:
            return None, []
        elements = Anchor(info.domain, info.domain.elements)
        return Anchor(info.domain, info.place), [s for s in sources if anchors.get(s, elements) != elements]
    held = [(source, at) for source, at in zip(sources, info.maps, strict=False) if source in anchors]
    best: tuple[Anchor | None, list[int]] = None, [source for source in sources if source in anchors]
    for source, _ in () if info.seams or not flow.nodes[number].folds_along else held:
        domain, own_place = anchors[source]
        options = (
            (own_place, flow.infos[source].shape),
            (domain.elements, domain.shape),
            (domain.rows, block_counts(*domain)),
        )
        for at, shape in options:
            extra = len(info.shape) - len(shape)
            if info.shape != (1,) * extra + shape:
                continue
            place = (Index(),) * extra + at
            strays = [
                s for s, own in held if anchors[s] != (domain, compose(own, place, flow.infos[s].shape))
            ]
            if len(strays) < len(best[1]):
                best = Anchor(domain, place), strays
    return best


def anchored(flow: Dataflow, roots: Iterable[int], stored: Container[int]) -> dict[int, Anchor] | None:
    """The anchors of all that `roots` compute, or None if those cannot be one kernel."""
    reached, pending = set[int](), list(roots)
    while pending:
        number = pending.pop()
        if number not in reached and number not in stored and number not in flow.inputs:
            reached.add(number)
            domain = flow.infos[number].domain
            pending += () if domain and domain.is_empty else flow.sources[number]
    anchors: dict[int, Anchor] = {}
    for number in sorted(reached):
        anchor, strays = anchor_of(flow, number, anchors)
        if strays:
            return None
        if anchor:
            anchors[number] = anchor
    return anchors

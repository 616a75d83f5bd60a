"""Decides which values can share a kernel with the reductions that they come from.

A kernel that reduces walks one domain, a row at a time. A value that depends on a reduction is *anchored* in
that domain if it has one element for each row or for each element of the domain, and if each of its elements
reads only the reductions of its own row.

For a square matrix x, `x - max(x, axis=1, keepdims=True)` is anchored in the domain of the maximum. Without
`keepdims` it is not, since element (i, j) would read the maximum of row j. The maximum must then be stored.

A scan anchors its readers in the same way, but what it reads, like what a scatter writes, is never anchored.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from ..graph.dataflow import Dataflow
from ..graph.indexing import Domain, Index, IndexMap, RowKind, block_counts, compose
from ..graph.node import Shape


class Anchor(NamedTuple):
    """The domain in which a value is anchored, and how that indexes it."""

    domain: Domain
    at: IndexMap  # from the domain's indices to the value's


def anchor_of(flow: Dataflow, number: int, anchors: Mapping[int, Anchor]) -> tuple[Anchor | None, list[int]]:
    """Return a value's anchor, if any, and its conflicts: the anchored sources that cannot be in its kernel.

    `anchors` has those of its sources. Of the anchors that the value could have, the first with the fewest
    conflicts is taken.
    """
    info, sources = flow.infos[number], flow.sources[number]
    if info.domain is not None and info.domain.kind is not RowKind.FOLD:
        anchor = None if info.domain.kind is RowKind.SCATTER else Anchor(info.domain, info.result_map)
        return anchor, [source for source in sources if source in anchors]
    if info.domain is not None:  # a reduction, whose input must be indexed as the domain's elements
        if info.domain.has_empty_rows:
            return None, []
        elementwise = Anchor(info.domain, info.domain.element_map)
        conflicts = [source for source in sources if source in anchors and anchors[source] != elementwise]
        return Anchor(info.domain, info.result_map), conflicts

    best, best_conflicts = None, [source for source in sources if source in anchors]
    if info.seams or not flow.nodes[number].may_fuse_with_reduction:
        return best, best_conflicts
    anchored_reads = [
        (source, at) for source, at in zip(sources, info.maps, strict=False) if source in anchors
    ]
    for anchored_source, _ in anchored_reads:
        for anchor in _candidates(info.shape, anchors[anchored_source], flow.infos[anchored_source].shape):
            conflicts = [
                source
                for source, at in anchored_reads
                if anchors[source] != (anchor.domain, compose(at, anchor.at, flow.infos[source].shape))
            ]
            if len(conflicts) < len(best_conflicts):
                best, best_conflicts = anchor, conflicts
    return best, best_conflicts


def _candidates(shape: Shape, source_anchor: Anchor, source_shape: Shape) -> Iterator[Anchor]:
    """Yield the anchors that a value of `shape` could have in the domain of one of its sources.

    It may be indexed as that source, as the domain's elements or as its rows, after any leading extents of 1.
    """
    domain = source_anchor.domain
    options = (
        (source_anchor.at, source_shape),
        (domain.element_map, domain.shape),
        (domain.row_map, block_counts(domain.shape, domain.block)),
    )
    for at, indexed_shape in options:
        leading = len(shape) - len(indexed_shape)
        if shape == (1,) * leading + indexed_shape:
            yield Anchor(domain, (Index(),) * leading + at)


def kernel_anchors(flow: Dataflow, roots: Iterable[int], stored: Container[int]) -> dict[int, Anchor] | None:
    """Return the anchors of the values that a kernel computes for `roots`, or None if any has a conflict."""
    computed: set[int] = set()
    pending = list(roots)
    while pending:
        number = pending.pop()
        if number not in computed and number not in stored and number not in flow.inputs:
            computed.add(number)
            domain = flow.infos[number].domain
            if not (domain and domain.has_empty_rows):  # a reduction over empty rows reads nothing
                pending += flow.sources[number]
    anchors: dict[int, Anchor] = {}
    for number in sorted(computed):
        anchor, conflicts = anchor_of(flow, number, anchors)
        if conflicts:
            return None
        if anchor:
            anchors[number] = anchor
    return anchors

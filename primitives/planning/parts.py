"""Cuts a stage's domain into parts, each of which has one program.

The whole domain is first tried as one part. If placement asks for smaller parts, each of those is tried in
turn. For `concat([a, b]) + c` with 4 elements in a and 6 in b, that leaves `a[i] + c[i]` for i < 4, and
`b[i] + c[4 + i]` for i < 6.

Parts that would alternate along a short innermost axis are woven (interleaved), and halves that read the same
elements may be paired; see `subdivision.py`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from ...memory.desc import MemoryDesc
from ..graph.dataflow import Dataflow
from ..graph.indexing import Domain, RowKind
from ..graph.node import InputSpec
from .constraints import CannotFuseError
from .lowering import Apply
from .placement import MAX_WOVEN_STORES, Part, StageOutput, Store
from .subdivision import MustSubdivideError, PartLoops

SPARE_PARTS = 32  # how many parts the partition allows a kernel, beyond one for each input of its concats


def _can_pair(error: MustSubdivideError, outputs: Sequence[StageOutput]) -> bool:
    """Return whether a part is to be cut into two halves that one program could compute."""
    if error.cut_loop is None or len(error.parts) != 2 or 2 * len(outputs) > MAX_WOVEN_STORES:
        return False
    first, second = error.parts
    if len(first.ways) > 1 or any(output.desc.dtype.is_packed for output in outputs):
        return False
    return first.shape == second.shape


def _subdivide(
    part: Part, loops: PartLoops, error: MustSubdivideError, outputs: Sequence[StageOutput], may_pair: bool
) -> Sequence[PartLoops]:
    """Return the loops to try in place of a part that placement has refused."""
    if loops.is_paired:  # Each half is subdivided by itself, as their seams may differ.
        return loops.single_ways()
    if error.cut_loop is not None and part.should_weave(error.cut_loop, outputs):
        return [loops.unroll(error.cut_loop)]
    if may_pair and _can_pair(error, outputs):
        first, second = error.parts
        return [first._replace(ways=first.ways + second.ways, is_paired=True)]
    return error.parts


def _terms_needed(part: Part, stores: Sequence[Store]) -> set[int]:
    needed = {store.term for store in stores}
    for number in reversed(range(len(part.terms))):
        term = part.terms[number]
        if number in needed and isinstance(term, Apply):
            needed.update(term.inputs)
    return needed


def _halves_share_a_read(part: Part, stores: Sequence[Store], stored: Mapping[int, InputSpec]) -> bool:
    """Return whether both ways of a paired part read the same elements of a tensor that is as large."""
    for number in _terms_needed(part, stores[::2]) & _terms_needed(part, stores[1::2]):
        node, at = part.origins[number]
        spec = stored.get(node)
        if at is not None and isinstance(spec, MemoryDesc) and math.prod(spec.shape) >= math.prod(part.shape):
            return True
    return False


def _max_parts(flow: Dataflow) -> int:
    """Return how many parts a stage may have, which is well above what the partition aims for."""
    intervals = sum(len(seams.boundaries) + 1 for info in flow.infos for seams in info.seams)
    return 4 * SPARE_PARTS + intervals


def cut_into_parts(
    flow: Dataflow,
    stored: Mapping[int, InputSpec],
    domain: Domain,
    outputs: Sequence[StageOutput],
    reduces: bool,
    pairs_halves: bool,
) -> Iterator[tuple[Part, list[Store]]]:
    """Yield the parts of a domain, each with what it stores to every output in every way.

    An output that updates an input is left out of the parts in which it keeps its value. Raise
    `CannotFuseError` if there would be too many parts.
    """
    pending = [] if 0 in domain.shape else [PartLoops.over(domain)]
    count, max_parts = 1, None
    while pending:
        loops = pending.pop()
        part = Part(flow, stored, loops, reduces)
        try:
            is_write = domain.kind is RowKind.SCATTER
            stores = part.place_write(outputs[0]) if is_write else part.place_outputs(domain, outputs)
        except MustSubdivideError as error:
            smaller = _subdivide(part, loops, error, outputs, may_pair=pairs_halves and not reduces)
            pending += reversed(smaller)
            count += len(smaller) - 1
            if max_parts is None:  # it takes a walk over the graph, which most stages never need
                max_parts = _max_parts(flow)
            if count > max_parts:
                raise CannotFuseError(store=error.culprits) from None
            continue
        needed = [store for store in stores if not part.is_redundant(store, outputs[store.output])]
        gains_nothing = loops.is_paired and not _halves_share_a_read(part, stores, stored)
        if len(loops.ways) > 1 and (gains_nothing or part.is_too_large_to_weave or len(needed) < len(stores)):
            pending += loops.single_ways()
        elif needed:
            yield part, needed

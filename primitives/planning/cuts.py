"""Chooses the values of a dataflow graph that are stored, so that what lies between them fits in kernels."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...memory.desc import MemoryDesc, is_dense
from ...memory.lazy import cached_property
from ..graph.custom import Custom
from ..graph.dataflow import Dataflow, live_nodes
from ..graph.indexing import IndexMap, aligned, term_count
from ..graph.joins import Join
from ..graph.lookups import Lookup
from ..graph.quantization import Scaling
from ..graph.views import ViewNode
from . import cost as prices
from .anchors import Anchor, anchor_of
from .cost import Machine
from .placement import SPARE_PARTS

# A kernel's budget, in units of about one load or one cheap operation. It bounds the time to compile,
# the number of kernel arguments, and the depth to which placement recurses.
BUDGET = 96
# Each view that divides its indices can triple the terms of an index map, and the time that placement takes.
_MOST_TERMS = 48


class Separations(NamedTuple):
    """What placement has found that one kernel cannot do."""

    plain: frozenset[int] = frozenset()  # nodes to store, row-major
    loose: frozenset[int] = frozenset()  # nodes to compute in a kernel that has no reduction
    held: frozenset[int] = frozenset()  # nodes to store, in their own layout
    late: frozenset[int] = frozenset()  # outputs to write after all else has been read
    early: frozenset[int] = frozenset()  # nodes to store over an input, just before they are first read


class Cone(NamedTuple):
    """What computing a value takes in any one part.

    A node is computed again for each index map that it is reached by. So only nodes that are indexed as the
    value itself is are listed, and shared. Whatever lies behind another map is charged to the node that has
    it.
    """

    costs: dict[int, int]
    seams: dict[int, dict[Any, int]]  # how many each node brings along each axis
    joined: dict[int, int]  # the inputs of every concat, however it is reached
    works: dict[int, int]  # the instructions that each node takes for an element

    @staticmethod
    def read(number: int, is_scalar: bool = False) -> Cone:
        """Return the cone of a value that is in memory, or is a number."""
        return Cone({number: 1 if is_scalar else 2}, {}, {}, {number: 0 if is_scalar else prices.LOAD})

    @property
    def work(self) -> int:
        return sum(self.works.values())

    @property
    def weight(self) -> int:
        return sum(self.costs.values())

    @property
    def multiplies(self) -> bool:
        """Whether the parts outgrow the graph: seams along one axis add up, and across axes they multiply."""
        parts = math.prod(count + 1 for count in _total(self.seams.values()).values())
        return parts > sum(self.joined.values()) + SPARE_PARTS

    @property
    def fits(self) -> bool:
        return self.weight <= BUDGET and not (self.seams and self.multiplies)


def _total(counts: Iterable[dict[Any, int]]) -> dict[Any, int]:
    total = collections.Counter[Any]()
    for each in counts:
        total.update(each)
    return total


def union(cones: Sequence[Cone]) -> Cone:
    return Cone(
        *({key: value for part in parts for key, value in part.items()} for parts in zip(*cones, strict=True))
    )


class Cuts:
    """The stored values of a graph, and the cone of each computed one. `add` takes the nodes in order."""

    def __init__(self, flow: Dataflow, outputs: Sequence[int], apart: Separations, machine: Machine) -> None:
        self.flow, self.apart, self._outputs, self._machine = flow, apart, outputs, machine
        self.live = live_nodes(flow, outputs)
        self.stored = {*apart.plain, *apart.held, *apart.early}
        self.cones: dict[int, Cone] = {}
        self._anchors: dict[int, Anchor] = {}
        self._divided: dict[int, IndexMap] = {}  # a value's longest map to memory, if that has quotients

    @cached_property
    def _reads(self) -> dict[int, prices.Reads]:
        return prices.reads_of(self.flow, self.live, self._outputs, self.apart.early)

    def cone(self, number: int) -> Cone:
        if number in self.stored or number not in self.cones:
            return Cone.read(number, self.flow.infos[number].is_scalar)
        return self.cones[number]

    def _own_cone(self, number: int) -> Cone:
        node, sources, info = self.flow.nodes[number], self.flow.sources[number], self.flow.infos[number]
        cost = node.cost(info, [self.flow.infos[source] for source in sources])
        work = prices.instructions(node, cost)
        cones, rank = list(map(self.cone, sources)), len(info.shape)
        if isinstance(node, Lookup):  # its table is in memory
            cones[0] = Cone.read(sources[0])
        if info.seams:  # each part reads just one input
            joined, seams = union(cones).joined, {}
            if isinstance(node, Join):
                own = {node.axis % rank - rank: len(sources) - 1}
                seams[number] = _total([own, *(s for c in cones for s in c.seams.values())])
                joined[number] = len(sources)
            cost += max(cone.weight for cone in cones)
            return Cone({number: cost}, seams, joined, {number: max(cone.work for cone in cones)})
        behind = dict[Any, int]()
        for position, (cone, at) in enumerate(zip(cones, info.maps, strict=True)):
            if at != aligned(len(at), rank) and not info.domain and sources[position] not in self._anchors:
                cost += cone.weight
                work += cone.work
                if not isinstance(node, ViewNode):  # whose seams mostly coincide, and are left to placement
                    behind |= {(number, position, axis): n for axis, n in _total(cone.seams.values()).items()}
                cones[position] = Cone({}, {}, cone.joined, {})
        return union([*cones, Cone({number: cost}, {number: behind} if behind else {}, {}, {number: work})])

    def _bound_index_maps(self, number: int) -> None:
        """Store each input whose map to memory would have too many terms, once composed with this node's."""
        info, composed = self.flow.infos[number], list[IndexMap]()
        for source, at in zip(self.flow.sources[number], info.maps, strict=False):
            inner = None if source in self.stored else self._divided.get(source)
            through = at if inner is None else tuple(index.through(at) for index in inner)
            if inner is not None and term_count(through) > max(_MOST_TERMS, term_count(inner)):
                self.stored.add(source)
                through = at
            if any(index.quotients for index in through):
                composed.append(through)
        if composed and not info.domain:
            self._divided[number] = max(composed, key=term_count)

    def _is_worth_storing(self, number: int) -> bool:
        """Return whether to store a value, rather than compute it for each way that it is read."""
        node, info, cone = self.flow.nodes[number], self.flow.infos[number], self.cones[number]
        if prices.is_movement(node) or number in self._anchors or number == self.live[-1]:
            return False
        reads = self._reads[number]
        computed = self.computed_for(number) - self.stored if reads.ways > 1 else ()
        seams = sum(len(self.flow.infos[each].seams) for each in computed)
        return prices.storing_pays(self._machine, info, reads, cone.work, seams, number in self._outputs)

    def worth_sharing(self, groups: Sequence[Sequence[int]]) -> set[int]:
        """Return the values that several kernels compute, and that it would be quicker to store.

        `groups` has the values that each kernel writes.
        """
        kernels = collections.defaultdict[int, set[int]](set)  # that compute each value
        for place, group in enumerate(groups):
            for number in group:
                kernels[number].add(place)
        found = set()
        for number in reversed([number for number in self.live if number in self.cones]):
            info, count = self.flow.infos[number], len(kernels[number])
            if count > 1 and number not in self.stored and not prices.is_movement(self.flow.nodes[number]):
                reads = prices.Reads(count, count * math.prod(info.shape))
                work, is_output = self.cones[number].work, number in self._outputs
                if prices.storing_pays(self._machine, info, reads, work, 0, is_output):
                    found.add(number)
            is_own = number in found or number in self.stored
            for source in self.flow.sources[number]:
                kernels[source] |= {len(groups) + number} if is_own else kernels[number]
        return found

    def computed_for(self, number: int) -> set[int]:
        """Return the values that a kernel computes or reads in order to compute this one."""
        found, pending = {number}, list(self.flow.sources[number])
        while pending:
            if (source := pending.pop()) not in found:
                found.add(source)
                pending += () if source in self.stored else self.flow.sources[source]
        return found

    def _anchor(self, number: int) -> tuple[Anchor | None, list[int]]:
        sources = (source for source in self.flow.sources[number] if source not in self.stored)
        held = {source: self._anchors[source] for source in sources if source in self._anchors}
        return (None, list(held)) if number in self.apart.loose else anchor_of(self.flow, number, held)

    def _detach(self, number: int) -> None:
        """Store what a value takes from whole rows, which is small, so that any kernel can compute it."""
        anchor = self._anchors.pop(number, None)
        if anchor is None or number in self.stored:
            return
        if not anchor.domain.varies(anchor.at):
            self.stored.add(number)
            return
        for source in self.flow.sources[number]:
            self._detach(source)

    def _store_table(self, number: int) -> None:
        """A view that converts nothing can be looked through."""
        infos, sources = self.flow.infos, self.flow.sources
        while isinstance(self.flow.nodes[number], ViewNode) and number not in self.stored:
            source = infos[sources[number][0]]
            if source.is_scalar or source.compute_type is not infos[number].compute_type:
                break
            (number,) = sources[number]
        if number in self.cones:
            self.stored.add(number)

    def add(self, number: int) -> None:
        """Store as few of a node's inputs as make it fit."""
        node, sources, info = self.flow.nodes[number], self.flow.sources[number], self.flow.infos[number]
        computed = [source for source in sources if source in self.cones]
        if isinstance(node, Custom):
            specs = {source: self.flow.inputs.get(source) for source in sources}
            loose = [s for s, spec in specs.items() if isinstance(spec, MemoryDesc) and not is_dense(spec)]
            self.stored.update([number], computed, loose)
            return
        for stray in self._anchor(number)[1] if self._anchors else ():
            self._detach(stray)
        for source, at in zip(sources, info.maps, strict=True):
            in_blocks = isinstance(node, Scaling) and any(index.quotients for index in at)
            if in_blocks and source in self.cones and source not in self._anchors:
                self.stored.add(source)  # or it would be computed again for each element of a block
        self._bound_index_maps(number)
        if isinstance(node, Lookup):
            self._store_table(sources[0])
        computed.sort(key=lambda source: self.cone(source).weight)
        while not (cone := self._own_cone(number)).fits and computed:
            if cone.weight <= BUDGET:
                chosen = {source for source in computed if self.cone(source).seams}
            elif info.seams:  # all that are too heavy at once, as there may be thousands
                spare = BUDGET - node.cost(info, ())
                chosen = {source for source in computed if self.cone(source).weight > spare}
            else:
                chosen = set()
            self.stored.update(chosen or computed[-1:])
            computed = [source for source in computed if source not in self.stored]
        self.cones[number] = cone
        if (self._anchors or info.domain) and (anchor := self._anchor(number)[0]):
            self._anchors[number] = anchor
        if self._is_worth_storing(number):
            self.stored.add(number)

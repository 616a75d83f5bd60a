"""Cuts a dataflow graph into the groups of nodes that each become one kernel."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...memory.desc import MemoryDesc, is_dense
from ..graph.custom import Custom
from ..graph.dataflow import Dataflow
from ..graph.indexing import Frame, IndexMap, aligned
from ..graph.joins import Join
from ..graph.lookups import Lookup
from ..graph.node import Info
from ..graph.pointwise import Scaling
from ..graph.views import View
from .anchors import Anchor, anchor_of, anchored
from .placement import SPARE_PARTS

# A kernel's budget, in units of about one load or one cheap operation. It bounds the time to compile,
# the number of kernel arguments, and the depth to which placement recurses.
BUDGET = 96
MAX_OUTPUTS = 8
_MANY = 1 << 14  # lookups, which take longer than another launch


class Group(NamedTuple):
    """A kernel. Without a frame, it stores one node for later kernels, or writes outputs of one shape."""

    stores: tuple[int, ...]
    outputs: tuple[int, ...] = ()
    frame: Frame | None = None  # of its reductions
    places: Mapping[int, IndexMap] = {}  # of those nodes that the frame does not index as its own elements


class Separations(NamedTuple):
    """What placement has found that one kernel cannot do."""

    plain: frozenset[int] = frozenset()  # nodes to store, row-major
    loose: frozenset[int] = frozenset()  # nodes to compute in a kernel that has no reduction


class _Cone(NamedTuple):
    """What computing a value takes in any one part.

    A node is computed again for each index map that it is reached by. So only nodes that are indexed as the
    value itself is are listed, and shared. Whatever lies behind another map is charged to the node that has
    it.
    """

    costs: dict[int, int]
    seams: dict[int, dict[Any, int]]  # how many each node brings along each axis
    joined: dict[int, int]  # the inputs of every concat, however it is reached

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


def _union(cones: Sequence[_Cone]) -> _Cone:
    return _Cone(
        *({key: value for part in parts for key, value in part.items()} for parts in zip(*cones, strict=True))
    )


def _repeats(source: Info, reader: Info) -> bool:
    """Whether each of many elements would be computed many times over."""
    count = math.prod(source.shape)
    return count >= _MANY and 8 * count <= math.prod(reader.shape) and not reader.seams


class _Partition:
    def __init__(self, flow: Dataflow, apart: Separations) -> None:
        self.flow, self.stored, self.cones = flow, set(apart.plain), dict[int, _Cone]()
        self.apart, self._anchors = apart, dict[int, Anchor]()
        self._looked_up = set[int]()  # the values that take a lookup to compute

    def cone(self, number: int) -> _Cone:
        if number in self.stored or number not in self.cones:
            return _Cone({number: 1 if self.flow.infos[number].is_scalar else 2}, {}, {})
        return self.cones[number]

    def _own_cone(self, number: int) -> _Cone:
        node, sources, info = self.flow.nodes[number], self.flow.sources[number], self.flow.infos[number]
        cost = node.cost(info, [self.flow.infos[source] for source in sources])
        cones, rank = list(map(self.cone, sources)), len(info.shape)
        if isinstance(node, Lookup):  # its table is in memory
            cones[0] = _Cone({sources[0]: 2}, {}, {})
        if info.seams:  # each part reads just one input
            joined, seams = _union(cones).joined, {}
            if isinstance(node, Join):
                own = {node.axis % rank - rank: len(sources) - 1}
                seams[number] = _total([own, *(s for c in cones for s in c.seams.values())])
                joined[number] = len(sources)
            return _Cone({number: cost + max(cone.weight for cone in cones)}, seams, joined)
        behind = dict[Any, int]()
        for position, (cone, at) in enumerate(zip(cones, info.maps, strict=True)):
            if at != aligned(len(at), rank) and not info.frame and sources[position] not in self._anchors:
                cost += cone.weight
                if not isinstance(node, View):  # whose seams mostly coincide, and are left to placement
                    behind |= {(number, position, axis): n for axis, n in _total(cone.seams.values()).items()}
                cones[position] = _Cone({}, {}, cone.joined)
        return _union([*cones, _Cone({number: cost}, {number: behind} if behind else {}, {})])

    def _anchor(self, number: int) -> tuple[Anchor | None, list[int]]:
        sources = (source for source in self.flow.sources[number] if source not in self.stored)
        held = {source: self._anchors[source] for source in sources if source in self._anchors}
        return (None, list(held)) if number in self.apart.loose else anchor_of(self.flow, number, held)

    def _detach(self, number: int) -> None:
        """Store what a value takes from whole rows, which is small, so that any kernel can compute it."""
        anchor = self._anchors.pop(number, None)
        if anchor is None or number in self.stored:
            return
        if not anchor.frame.varies(anchor.at):
            self.stored.add(number)
            return
        for source in self.flow.sources[number]:
            self._detach(source)

    def _store_table(self, number: int) -> None:
        """A view that converts nothing can be looked through."""
        infos, sources = self.flow.infos, self.flow.sources
        while isinstance(self.flow.nodes[number], View) and number not in self.stored:
            source = infos[sources[number][0]]
            if source.is_scalar or source.held is not infos[number].held:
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
            if source in self._looked_up and _repeats(self.flow.infos[source], info):
                self.stored.add(source)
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
        if isinstance(node, Lookup) or self._looked_up.intersection(sources) - self.stored:
            self._looked_up.add(number)
        if (self._anchors or info.frame) and (anchor := self._anchor(number)[0]):
            self._anchors[number] = anchor


def live_nodes(flow: Dataflow, roots: Sequence[int]) -> list[int]:
    live = set(roots)
    for number in reversed(range(len(flow.nodes))):
        if number in live:
            live.update(flow.sources[number])
    return sorted(live)


class _Gathering:
    """Puts stored nodes and outputs into groups, each of which comes at the last node that it computes."""

    def __init__(self, cuts: _Partition, outputs: Sequence[int], reduces: bool) -> None:
        self._cuts, self._outputs, self._reduces = cuts, outputs, reduces

    def _roots(self, group: Group) -> list[int]:
        return [*group.stores, *(self._outputs[index] for index in group.outputs)]

    def _cone(self, group: Group) -> _Cone:
        cuts = self._cuts
        own = (
            cuts.cones[n] if n in group.stores and n in cuts.cones else cuts.cone(n)
            for n in self._roots(group)
        )
        return _union(list(own))

    def framed(self, group: Group) -> Group | None:
        """The group with the frame that it needs, if any. None if it cannot be one kernel."""
        flow, roots = self._cuts.flow, self._roots(group)
        if not self._reduces or any(isinstance(flow.nodes[n], Custom) for n in group.stores):
            return group
        anchors = anchored(flow, roots, self._cuts.stored.difference(group.stores))
        if not anchors:
            return None if anchors is None else group._replace(frame=None)
        frame = next(iter(anchors.values())).frame
        kept_out = self._cuts.apart.loose | self._cuts.apart.plain.intersection(roots[len(group.stores) :])
        for root in roots:
            if root in kept_out or (
                anchors[root].frame != frame if root in anchors else flow.infos[root].shape != frame.shape
            ):
                return None
        return group._replace(
            frame=frame, places={root: anchors[root].at for root in roots if root in anchors}
        )

    def _joined(self, a: Group, b: Group) -> Group | None:
        both = Group(a.stores + b.stores, a.outputs + b.outputs)
        return self.framed(both) if len(self._roots(both)) <= MAX_OUTPUTS and self._cone(both).fits else None

    def groups(self) -> list[Group]:
        found = [self._alone(Group((number,))) for number in self._cuts.stored]
        latest: dict[Any, int] = {}  # for each frame or shape, the last group that writes outputs of it
        for index in sorted(range(len(self._outputs)), key=self._outputs.__getitem__):
            group = self._alone(Group((), (index,)))
            key = group.frame or self._cuts.flow.infos[self._outputs[index]].shape
            if key in latest and (joined := self._joined(found[latest[key]], group)):
                found[latest[key]] = joined
            else:
                latest[key] = len(found)
                found.append(group)
        found.sort(key=lambda group: (max(self._roots(group)), not group.stores))
        return self._around_reductions(found) if self._reduces else found

    def _alone(self, group: Group) -> Group:
        framed = self.framed(group)
        assert framed is not None, "strays were stored as each node was added"
        return framed

    def _around_reductions(self, groups: Sequence[Group]) -> list[Group]:
        """Join neighbours that walk one frame, and outputs that read what such a kernel reads anyway."""
        found: list[Group] = []
        for group in groups:
            for place in reversed(range(max(len(found) - MAX_OUTPUTS, 0), len(found))):
                earlier = found[place]
                movable = not earlier.stores or place == len(found) - 1
                able = all(each.frame or not each.stores for each in (earlier, group))
                if not (movable and able and (earlier.frame or group.frame)):
                    continue
                related = self._cone(earlier).costs.keys() & self._cone(group).costs.keys()
                if related and (joined := self._joined(earlier, group)) and joined.frame:
                    group = joined
                    del found[place]
            found.append(group)
        return found


def partition(flow: Dataflow, outputs: Sequence[int], apart: Separations) -> list[Group]:
    """Groups in an order that runs. A value that several of them need is stored only if it must be."""
    cuts, live = _Partition(flow, apart), live_nodes(flow, outputs)
    for number in live:
        if number not in flow.inputs:
            cuts.add(number)
    return _Gathering(cuts, outputs, any(flow.infos[number].frame for number in live)).groups()

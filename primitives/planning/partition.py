"""Puts the stored values and the outputs of a dataflow graph into groups, which each become one kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..graph.custom import Custom
from ..graph.dataflow import Dataflow
from ..graph.indexing import Domain, IndexMap
from .anchors import anchored
from .cost import Machine
from .cuts import Cone, Cuts, Separations, union

MAX_OUTPUTS = 8


class FusionGroup(NamedTuple):
    """A kernel. Without a frame, it stores nodes of one shape for later kernels, or writes such outputs."""

    stores: tuple[int, ...]
    outputs: tuple[int, ...] = ()
    domain: Domain | None = None  # of its reductions
    places: Mapping[int, IndexMap] = {}  # of those nodes that the frame does not index as its own elements


class _Gathering:
    """Puts stored nodes and outputs into groups, each of which comes at the last node that it computes."""

    def __init__(self, cuts: Cuts, outputs: Sequence[int], reduces: bool) -> None:
        self._cuts, self._outputs, self._reduces = cuts, outputs, reduces

    def _roots(self, group: FusionGroup) -> list[int]:
        return [*group.stores, *(self._outputs[index] for index in group.outputs)]

    def _cone(self, group: FusionGroup) -> Cone:
        cuts = self._cuts
        own = (
            cuts.cones[n] if n in group.stores and n in cuts.cones else cuts.cone(n)
            for n in self._roots(group)
        )
        return union(list(own))

    def framed(self, group: FusionGroup) -> FusionGroup | None:
        """The group with the frame that it needs, if any. None if it cannot be one kernel."""
        flow, roots = self._cuts.flow, self._roots(group)
        if not self._reduces or any(isinstance(flow.nodes[n], Custom) for n in group.stores):
            return group
        anchors = anchored(flow, roots, self._cuts.stored.difference(group.stores))
        if not anchors:
            return None if anchors is None else group._replace(domain=None)
        domain = next(iter(anchors.values())).domain
        kept_out = self._cuts.apart.loose | self._cuts.apart.plain.intersection(roots[len(group.stores) :])
        for root in roots:
            if root in kept_out or (
                anchors[root].domain != domain if root in anchors else flow.infos[root].shape != domain.shape
            ):
                return None
        return group._replace(
            domain=domain, places={root: anchors[root].at for root in roots if root in anchors}
        )

    def _joined(self, a: FusionGroup, b: FusionGroup) -> FusionGroup | None:
        both = FusionGroup(a.stores + b.stores, a.outputs + b.outputs)
        return self.framed(both) if len(self._roots(both)) <= MAX_OUTPUTS and self._cone(both).fits else None

    def groups(self) -> list[FusionGroup]:
        found = [self._alone(FusionGroup((number,))) for number in self._cuts.stored]
        apart = self._cuts.apart
        # An early output has been stored in its place by the end, which leaves its own group nothing to do.
        late = apart.late.union(index for index, node in enumerate(self._outputs) if node in apart.early)
        found += self._of_outputs([index for index in range(len(self._outputs)) if index not in late])
        found.sort(key=self._turn)
        found = self._around_reductions(found) if self._reduces else found
        return self._with_stores_joined(found) + self._of_outputs(sorted(late))

    def _turn(self, group: FusionGroup) -> tuple[int, int]:
        """Return when a group runs. One that overwrites an input waits, as others may still read that."""
        cuts, last = self._cuts, max(self._roots(group))
        if group.stores and last in cuts.apart.early:
            return next((number for number in cuts.live if last in cuts.flow.sources[number]), last), -1
        return last, not group.stores

    def _of_outputs(self, indices: Sequence[int]) -> list[FusionGroup]:
        found: list[FusionGroup] = []
        latest: dict[Any, int] = {}  # for each frame or shape, the last group that writes outputs of it
        for index in sorted(indices, key=self._outputs.__getitem__):
            group = self._alone(FusionGroup((), (index,)))
            key = group.domain or self._cuts.flow.infos[self._outputs[index]].shape
            if key in latest and (joined := self._joined(found[latest[key]], group)):
                found[latest[key]] = joined
            else:
                latest[key] = len(found)
                found.append(group)
        return found

    def _with_stores_joined(self, groups: Sequence[FusionGroup]) -> list[FusionGroup]:
        """Join neighbours that store values of one shape from the same tensors, which are then read once."""
        found: list[FusionGroup] = []
        for group in groups:
            joined = self._joined(found[-1], group) if found and self._are_alike(found[-1], group) else None
            if joined and not joined.domain:
                found[-1] = joined
            else:
                found.append(group)
        return found

    def _are_alike(self, earlier: FusionGroup, later: FusionGroup) -> bool:
        cuts, stores = self._cuts, earlier.stores + later.stores
        if earlier.domain or later.domain or earlier.outputs or later.outputs:
            return False
        first = cuts.flow.infos[stores[0]]
        for number in stores:
            info = cuts.flow.infos[number]
            if number not in cuts.cones or (info.shape, info.layout) != (first.shape, first.layout):
                return False
        before, after = (set().union(*map(cuts.computed_for, each.stores)) for each in (earlier, later))
        shared = [number for number in before & after if not cuts.flow.infos[number].is_scalar]
        return bool(shared) and after.isdisjoint(earlier.stores) and cuts.apart.plain.isdisjoint(stores)

    def _alone(self, group: FusionGroup) -> FusionGroup:
        framed = self.framed(group)
        assert framed is not None, "strays were stored as each node was added"
        return framed

    def _around_reductions(self, groups: Sequence[FusionGroup]) -> list[FusionGroup]:
        """Join neighbours that walk one frame, and outputs that read what such a kernel reads anyway."""
        found: list[FusionGroup] = []
        for group in groups:
            for place in reversed(range(max(len(found) - MAX_OUTPUTS, 0), len(found))):
                earlier = found[place]
                movable = not earlier.stores or place == len(found) - 1
                able = all(each.domain or not each.stores for each in (earlier, group))
                if not (movable and able and (earlier.domain or group.domain)):
                    continue
                related = self._cone(earlier).costs.keys() & self._cone(group).costs.keys()
                if related and (joined := self._joined(earlier, group)) and joined.domain:
                    group = joined
                    del found[place]
            found.append(group)
        return found


def _cut(
    flow: Dataflow, outputs: Sequence[int], apart: Separations, machine: Machine
) -> tuple[Cuts, list[FusionGroup]]:
    cuts = Cuts(flow, outputs, apart, machine)
    for number in cuts.live:
        if number not in flow.inputs:
            cuts.add(number)
    return cuts, _Gathering(cuts, outputs, any(flow.infos[number].domain for number in cuts.live)).groups()


def partition(
    flow: Dataflow, outputs: Sequence[int], apart: Separations, machine: Machine
) -> list[FusionGroup]:
    """Return groups in an order that runs. A value is stored only if it must be, or if that is quicker."""
    cuts, groups = _cut(flow, outputs, apart, machine)
    written = [[*group.stores, *(outputs[index] for index in group.outputs)] for group in groups]
    if len(groups) > 1 and (shared := cuts.worth_sharing(written)):
        _, groups = _cut(flow, outputs, apart._replace(held=apart.held | shared), machine)
    return groups

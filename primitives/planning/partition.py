"""Gathers the stored values and the outputs of a dataflow graph into fusion groups, one for each kernel.

The values that a group writes are its *roots*. It computes all that lies between those and what is in memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..graph.custom import Custom
from ..graph.dataflow import Dataflow
from ..graph.indexing import Domain, IndexMap
from ..graph.node import Shape
from ..graph.scatters import IndexedWrite
from .anchors import kernel_anchors
from .cones import Cone, merge_cones
from .constraints import FusionConstraints
from .cost import Machine
from .cuts import Cuts, fits_one_kernel

_MAX_ROOTS = 8


class FusionGroup(NamedTuple):
    """A fusion group is what one kernel writes.

    A group that does not reduce has no `domain`. Its roots have one shape, and are either all stored for
    later kernels or all outputs.
    """

    stores: tuple[int, ...]  # the nodes that it stores for later kernels
    outputs: tuple[int, ...] = ()  # the positions of the outputs that it writes
    domain: Domain | None = None  # that of its reductions
    # From the domain's indices to those of each anchored root. Any other root has the domain's own indices.
    index_maps: Mapping[int, IndexMap] = {}


def partition(
    flow: Dataflow, outputs: Sequence[int], constraints: FusionConstraints, machine: Machine
) -> list[FusionGroup]:
    """Return fusion groups in an order that runs. A value is stored only if it must be, or if that pays."""
    cuts = Cuts(flow, outputs, constraints, machine)
    grouper = _Grouper(cuts, outputs)
    groups = grouper.groups()
    if len(groups) == 1:
        return groups
    # Only once there are groups can it be seen that several of them compute the same value.
    shared = cuts.worth_sharing([grouper.roots(group) for group in groups])
    if not shared:
        return groups
    constraints = constraints._replace(stored=constraints.stored | shared)
    return _Grouper(Cuts(flow, outputs, constraints, machine), outputs).groups()


class _Grouper:
    """Starts with a group for each stored value and each output, and merges those that gain by it."""

    def __init__(self, cuts: Cuts, outputs: Sequence[int]) -> None:
        self._cuts = cuts
        self._flow = cuts.flow
        self._constraints = cuts.constraints
        self._outputs = outputs
        self._has_reductions = any(cuts.flow.infos[number].domain for number in cuts.live)

    def groups(self) -> list[FusionGroup]:
        """Return the groups in the order in which they run."""
        # An early update has been stored in its place by the end, which leaves its own group nothing to do.
        early = [n for n, node in enumerate(self._outputs) if node in self._constraints.early_updates]
        written_last = self._constraints.late_outputs.union(early)
        groups = [self._single(FusionGroup((number,))) for number in self._cuts.stored]
        groups += self._output_groups([n for n in range(len(self._outputs)) if n not in written_last])
        groups.sort(key=self._run_order)
        if self._has_reductions:
            groups = self._merge_around_reductions(groups)
        return self._merge_sibling_stores(groups) + self._output_groups(sorted(written_last))

    def roots(self, group: FusionGroup) -> list[int]:
        """Return the nodes that a group writes: those that it stores, and then its outputs."""
        return [*group.stores, *(self._outputs[position] for position in group.outputs)]

    def _cone(self, group: FusionGroup) -> Cone:
        cuts, cones = self._cuts, []
        for root in self.roots(group):
            is_computed_here = root in group.stores and root in cuts.cones
            cones.append(cuts.cones[root] if is_computed_here else cuts.cone_for_reader(root))
        return merge_cones(cones)

    def _run_order(self, group: FusionGroup) -> tuple[int, int]:
        """Return a key that sorts a group to its last root, with stores before outputs.

        An early update waits until just before its first reader, as others may still read what it overwrites.
        """
        last = max(self.roots(group))
        if group.stores and last in self._constraints.early_updates:
            readers = (number for number in self._cuts.live if last in self._flow.sources[number])
            return next(readers, len(self._flow.nodes)), -1
        return last, 0 if group.stores else 1

    def _has_kernels_to_itself(self, number: int) -> bool:
        return isinstance(self._flow.nodes[number], Custom | IndexedWrite)

    def _with_domain(self, group: FusionGroup) -> FusionGroup | None:
        """Return the group with the domain of its reductions, if any, or None if it cannot be one kernel."""
        flow = self._flow
        if not self._has_reductions or any(map(self._has_kernels_to_itself, group.stores)):
            return group
        roots = self.roots(group)
        anchors = kernel_anchors(flow, roots, self._cuts.stored.difference(group.stores))
        if anchors is None:
            return None
        if not anchors:
            return group
        domain = next(iter(anchors.values())).domain
        # An output that is also stored row-major is copied from there, by a kernel that does not reduce.
        copied_outputs = self._constraints.row_major.intersection(roots[len(group.stores) :])
        for root in roots:
            if root in self._constraints.outside_reductions or root in copied_outputs:
                return None
            if root in anchors and anchors[root].domain != domain:
                return None
            if root not in anchors and flow.infos[root].shape != domain.shape:
                return None
        index_maps = {root: anchors[root].at for root in roots if root in anchors}
        return group._replace(domain=domain, index_maps=index_maps)

    def _single(self, group: FusionGroup) -> FusionGroup:
        """Do as `_with_domain` does for a group with one root, which can always be one kernel."""
        with_domain = self._with_domain(group)
        assert with_domain is not None, "conflicting sources were detached as each node was added"
        return with_domain

    def _merge(self, earlier: FusionGroup, later: FusionGroup) -> FusionGroup | None:
        """Return the group that writes the roots of two others, or None if that cannot be one kernel."""
        both = FusionGroup(earlier.stores + later.stores, earlier.outputs + later.outputs)
        if len(self.roots(both)) > _MAX_ROOTS or not fits_one_kernel(self._cone(both)):
            return None
        return self._with_domain(both)

    def _output_groups(self, positions: Sequence[int]) -> list[FusionGroup]:
        """Return groups for some outputs, merging those of one domain or shape while they fit."""
        groups: list[FusionGroup] = []
        latest: dict[Domain | Shape, int] = {}  # the last of the groups for each domain or shape
        for position in sorted(positions, key=self._outputs.__getitem__):
            group = self._single(FusionGroup((), (position,)))
            key = group.domain or self._flow.infos[self._outputs[position]].shape
            merged = self._merge(groups[latest[key]], group) if key in latest else None
            if merged:
                groups[latest[key]] = merged
            else:
                latest[key] = len(groups)
                groups.append(group)
        return groups

    def _merge_around_reductions(self, groups: Sequence[FusionGroup]) -> list[FusionGroup]:
        """Merge nearby groups that reduce one domain, and outputs that read what those read anyway."""
        result: list[FusionGroup] = []
        for group in groups:
            for position in reversed(range(max(len(result) - _MAX_ROOTS, 0), len(result))):
                earlier = result[position]
                # Merging delays the earlier group, which must not then pass one that may read what it stores.
                can_be_delayed = not earlier.stores or position == len(result) - 1
                if not (can_be_delayed and self._may_share_a_reduction(earlier, group)):
                    continue
                merged = self._merge(earlier, group)
                if merged and merged.domain:
                    group = merged
                    del result[position]
            result.append(group)
        return result

    def _may_share_a_reduction(self, earlier: FusionGroup, later: FusionGroup) -> bool:
        """Return whether two groups' cones meet, one reduces, and the other reduces or stores nothing."""
        if not (earlier.domain or later.domain):
            return False
        if any(group.stores and not group.domain for group in (earlier, later)):
            return False
        return not self._cone(earlier).costs.keys().isdisjoint(self._cone(later).costs)

    def _merge_sibling_stores(self, groups: Sequence[FusionGroup]) -> list[FusionGroup]:
        """Merge neighbours that store values of one shape from the same tensors, which are then read once."""
        result: list[FusionGroup] = []
        for group in groups:
            merged = None
            if result and self._are_siblings(result[-1], group):
                merged = self._merge(result[-1], group)
            if merged and not merged.domain:
                result[-1] = merged
            else:
                result.append(group)
        return result

    def _are_siblings(self, earlier: FusionGroup, later: FusionGroup) -> bool:
        """Return whether two groups only store, in one shape and layout, and share a tensor that they use."""
        if earlier.domain or later.domain or earlier.outputs or later.outputs:
            return False
        cuts, infos = self._cuts, self._flow.infos
        stores = earlier.stores + later.stores
        first = infos[stores[0]]
        for number in stores:
            info = infos[number]
            if number not in cuts.cones or self._has_kernels_to_itself(number):
                return False
            if (info.shape, info.layout) != (first.shape, first.layout):
                return False
        earlier_needs = set[int]().union(*map(cuts.values_needed_for, earlier.stores))
        later_needs = set[int]().union(*map(cuts.values_needed_for, later.stores))
        return (
            any(not infos[number].is_scalar for number in earlier_needs & later_needs)
            and later_needs.isdisjoint(earlier.stores)
            and self._constraints.row_major.isdisjoint(stores)
        )

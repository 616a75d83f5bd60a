"""Chooses the values of a dataflow graph that are stored, so that what lies between them fits in kernels.

To store a value is to cut the graph there: one kernel writes the value to memory, and later kernels read it.
A value is stored if a constraint says so, if its reader could not be one kernel with it, or if the cost model
finds that quicker than computing it again.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Sequence

from ...memory.desc import MemoryDesc, is_dense
from ...memory.lazy import cached_property
from ..graph.custom import Custom
from ..graph.dataflow import Dataflow, live_nodes
from ..graph.indexing import IndexMap, broadcast_map, term_count
from ..graph.joins import Join
from ..graph.lookups import Iota, Lookup
from ..graph.pointwise import Stored
from ..graph.quantization import Scaling
from ..graph.scatters import IndexedWrite
from ..graph.views import ViewNode
from .anchors import Anchor, anchor_of
from .cones import Cone, SeamCounts, add_seam_counts, merge_cones
from .constraints import FusionConstraints
from .cost import Machine, Reads, count_reads, instructions, is_movement, storing_pays

# The most that a kernel's cone may cost, in units of about one load or one cheap operation. It bounds the
# time to compile, the number of kernel arguments, and the depth to which placement recurses.
BUDGET = 96
# Each view that divides its indices can triple the terms of an index map, and the time that placement takes.
_MAX_INDEX_TERMS = 48


def fits_one_kernel(cone: Cone) -> bool:
    return cone.total_cost <= BUDGET and not (cone.seams and cone.has_too_many_parts)


class Cuts:
    """The values of a graph that are stored, and the cone of each value that is computed."""

    def __init__(
        self, flow: Dataflow, outputs: Sequence[int], constraints: FusionConstraints, machine: Machine
    ) -> None:
        self.flow = flow
        self.constraints = constraints
        self._outputs = outputs
        self._machine = machine
        self.live = live_nodes(flow, outputs)
        self.stored = {*constraints.row_major, *constraints.stored, *constraints.early_updates}
        self.cones: dict[int, Cone] = {}  # for every live value but the inputs and the custom kernels
        self._anchors: dict[int, Anchor] = {}
        # For each value that reaches memory by index maps with quotients, the one with the most terms.
        self._longest_maps: dict[int, IndexMap] = {}
        for number in self.live:
            if number not in flow.inputs:
                self._add(number)

    def cone_for_reader(self, number: int) -> Cone:
        """Return what a value takes in a kernel that uses it, which is only a load if it is in memory."""
        if number in self.stored or number not in self.cones:
            return Cone.of_read(number, self.flow.infos[number].is_scalar)
        return self.cones[number]

    def values_needed_for(self, number: int) -> set[int]:
        """Return the values that a kernel computes or reads in order to compute this one, and this one."""
        needed, pending = {number}, list(self.flow.sources[number])
        while pending:
            source = pending.pop()
            if source not in needed:
                needed.add(source)
                if source not in self.stored:
                    pending += self.flow.sources[source]
        return needed

    def worth_sharing(self, kernel_roots: Sequence[Sequence[int]]) -> set[int]:
        """Return the values that several kernels compute, and that it would be quicker to store.

        `kernel_roots` has the values that each kernel writes.
        """
        users = collections.defaultdict[int, set[int]](set)  # the kernels that need each value
        for kernel, roots in enumerate(kernel_roots):
            for number in roots:
                users[number].add(kernel)
        shared = set()
        for number in reversed(self.live):
            if number not in self.cones:
                continue
            info, count = self.flow.infos[number], len(users[number])
            if count > 1 and number not in self.stored and not is_movement(self.flow.nodes[number]):
                reads = Reads(count, count * math.prod(info.shape))
                work = self.cones[number].total_instructions
                if storing_pays(self._machine, info, reads, work, seams=0, is_output=number in self._outputs):
                    shared.add(number)
            if number in shared or number in self.stored:
                computed_by = {len(kernel_roots) + number}  # a kernel of its own, under an unused number
            else:
                computed_by = users[number]
            for source in self.flow.sources[number]:
                users[source] |= computed_by
        return shared

    def _add(self, number: int) -> None:
        """Store as few of a node's inputs as let one kernel compute it, and then itself if that pays."""
        node, info = self.flow.nodes[number], self.flow.infos[number]
        if isinstance(node, Custom):
            self._store_around_custom_kernel(number)
            return
        if self._anchors:
            _, conflicts = self._find_anchor(number)
            for source in conflicts:
                self._detach_from_reductions(source)
        if isinstance(node, Scaling):
            self._store_block_scales(number)
        self._bound_index_maps(number)
        if isinstance(node, Lookup):
            for table in self.flow.sources[number][: len(node.table_axes)]:
                self._store_table(table)
        self.cones[number] = self._store_inputs_until_it_fits(number)
        if self._anchors or info.domain:
            anchor, _ = self._find_anchor(number)
            if anchor:
                self._anchors[number] = anchor
        if isinstance(node, IndexedWrite):
            self._store_write(number)
        elif isinstance(node, Stored) or self._is_worth_storing(number):
            self.stored.add(number)

    def _store_write(self, number: int) -> None:
        """Store a write. If its base is a write that nothing else reads, the two share their memory."""
        self.stored.add(number)
        base, constraints = self.flow.sources[number][0], self.constraints
        if isinstance(self.flow.nodes[base], IndexedWrite):
            reads = sum(self.flow.sources[reader].count(base) for reader in self.live)
            required = {*self._outputs, *constraints.row_major, *constraints.stored}
            if reads == 1 and base not in required:
                self.stored.discard(base)

    def _store_around_custom_kernel(self, number: int) -> None:
        """Store the result and the inputs of a user's kernel, which takes only dense tensors in memory."""
        self.stored.add(number)
        for source in self.flow.sources[number]:
            spec = self.flow.inputs.get(source)
            if source in self.cones or (isinstance(spec, MemoryDesc) and not is_dense(spec)):
                self.stored.add(source)

    def _find_anchor(self, number: int) -> tuple[Anchor | None, list[int]]:
        """Do as `anchor_of` does, given the values that are stored so far and the constraints."""
        source_anchors = {
            source: self._anchors[source]
            for source in self.flow.sources[number]
            if source in self._anchors and source not in self.stored
        }
        if number in self.constraints.outside_reductions:
            return None, list(source_anchors)
        return anchor_of(self.flow, number, source_anchors)

    def _detach_from_reductions(self, number: int) -> None:
        """Let any kernel compute a value, by storing the results of the reductions and scans it needs."""
        anchor = self._anchors.pop(number, None)
        if anchor is None or number in self.stored:
            return
        if self.flow.infos[number].domain or not anchor.domain.varies(anchor.at):
            self.stored.add(number)
            return
        for source in self.flow.sources[number]:
            self._detach_from_reductions(source)

    def _store_block_scales(self, number: int) -> None:
        """Store a scaling's per-block inputs, which would be computed again for each element of a block."""
        for source, at in zip(self.flow.sources[number], self.flow.infos[number].maps, strict=True):
            is_per_block = any(index.quotients for index in at)
            if is_per_block and source in self.cones and source not in self._anchors:
                self.stored.add(source)

    def _bound_index_maps(self, number: int) -> None:
        """Store each input whose map to memory would have too many terms, once composed with this node's."""
        info = self.flow.infos[number]
        with_quotients = []
        for source, at in zip(self.flow.sources[number], info.maps, strict=False):
            to_memory = at
            if source in self._longest_maps and source not in self.stored:
                inner = self._longest_maps[source]
                composed = tuple(index.substituted(at) for index in inner)
                if term_count(composed) > max(_MAX_INDEX_TERMS, term_count(inner)):
                    self.stored.add(source)
                else:
                    to_memory = composed
            if any(index.quotients for index in to_memory):
                with_quotients.append(to_memory)
        if with_quotients and not info.domain:
            self._longest_maps[number] = max(with_quotients, key=term_count)

    def _store_table(self, number: int) -> None:
        """Make sure that a lookup's table is in memory, or is a view of that which converts nothing."""
        infos, sources = self.flow.infos, self.flow.sources
        while isinstance(self.flow.nodes[number], ViewNode) and number not in self.stored:
            source = infos[sources[number][0]]
            if source.is_scalar or source.compute_type is not infos[number].compute_type:
                break
            (number,) = sources[number]
        if number in self.cones:
            self.stored.add(number)

    def _store_inputs_until_it_fits(self, number: int) -> Cone:
        """Store a node's computed inputs until its cone fits one kernel or none is left; return the cone."""
        node, info = self.flow.nodes[number], self.flow.infos[number]
        candidates = [source for source in self.flow.sources[number] if source in self.cones]
        candidates.sort(key=lambda source: self.cone_for_reader(source).total_cost)
        cone = self._build_cone(number)
        while not fits_one_kernel(cone) and candidates:
            if cone.total_cost <= BUDGET:  # so it has too many parts
                chosen = {source for source in candidates if self.cone_for_reader(source).seams}
            elif info.seams:  # store all that are too costly at once, as a concat may have thousands
                allowed = BUDGET - node.cost(info, ())
                chosen = {
                    source for source in candidates if self.cone_for_reader(source).total_cost > allowed
                }
            else:
                chosen = set()
            costliest = candidates[-1]
            self.stored.update(chosen or [costliest])
            candidates = [source for source in candidates if source not in self.stored]
            cone = self._build_cone(number)
        return cone

    def _build_cone(self, number: int) -> Cone:
        """Return the cone of a computed value, given the values that are stored so far."""
        node, sources, info = self.flow.nodes[number], self.flow.sources[number], self.flow.infos[number]
        cost = node.cost(info, [self.flow.infos[source] for source in sources])
        work = instructions(node, cost)
        cones = list(map(self.cone_for_reader, sources))
        table_count = (
            len(node.table_axes) if isinstance(node, Lookup) else int(isinstance(node, IndexedWrite))
        )
        cones[:table_count] = map(Cone.of_read, sources[:table_count])  # They are in memory by then.
        if info.seams:
            return self._cone_with_seams(number, cost, cones)
        hidden_seams: dict[Hashable, int] = {}
        for position, (cone, at) in enumerate(zip(cones, info.maps, strict=True)):
            if (
                at == broadcast_map(len(at), len(info.shape))
                or info.domain
                or sources[position] in self._anchors
            ):
                continue
            # An input behind another index map is shared with nothing, and is charged to this node.
            cost += cone.total_cost
            work += cone.total_instructions
            if not isinstance(
                node, ViewNode
            ):  # the seams of views mostly coincide, and are left to placement
                for axis, count in cone.total_seams.items():
                    hidden_seams[number, position, axis] = count
            cones[position] = Cone({}, {}, cone.concat_inputs, {})
        seams: dict[int, SeamCounts] = {number: hidden_seams} if hidden_seams else {}
        return merge_cones([*cones, Cone({number: cost}, seams, {}, {number: work})])

    def _cone_with_seams(self, number: int, cost: int, input_cones: Sequence[Cone]) -> Cone:
        """Return the cone of a concat, a pad or an overlay. Each of its parts reads just one input."""
        node, rank = self.flow.nodes[number], len(self.flow.infos[number].shape)
        concat_inputs = merge_cones(input_cones).concat_inputs
        seams = {}
        if isinstance(node, Join):
            own_seams: SeamCounts = {node.axis % rank - rank: len(input_cones) - 1}
            input_seams = [counts for cone in input_cones for counts in cone.seams.values()]
            seams[number] = add_seam_counts([own_seams, *input_seams])
            concat_inputs[number] = len(input_cones)
        cost += max(cone.total_cost for cone in input_cones)
        work = max(cone.total_instructions for cone in input_cones)
        return Cone({number: cost}, seams, concat_inputs, {number: work})

    @cached_property
    def _reads(self) -> dict[int, Reads]:
        copies = (number for number in self.live if isinstance(self.flow.nodes[number], Stored))
        return count_reads(self.flow, self.live, self._outputs, self.constraints.early_updates.union(copies))

    def _is_worth_storing(self, number: int) -> bool:
        """Return whether to store a value, rather than compute it for each index map that it is read by."""
        node = self.flow.nodes[number]
        if is_movement(node) or isinstance(node, Iota) or number in self._anchors or number == self.live[-1]:
            return False
        reads, seams = self._reads[number], 0
        if reads.index_maps > 1:
            computed = self.values_needed_for(number) - self.stored
            seams = sum(len(self.flow.infos[value].seams) for value in computed)
        info, work = self.flow.infos[number], self.cones[number].total_instructions
        return storing_pays(self._machine, info, reads, work, seams, is_output=number in self._outputs)

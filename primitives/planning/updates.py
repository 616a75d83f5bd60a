"""Constraints for updates: outputs that are written over an input, as by `u[1:-1] = v` or a scatter.

The value of an update is its input under overlays and writes, and only their patches are written. An update
has a *hazard* if a kernel could read an element that has already been overwritten, as in `u[1:] = u[:-1]`.
The patches are then stored first, and copied in afterwards. Either way the write costs what it touches, and
not a pass over the whole tensor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from ..graph.dataflow import Dataflow, live_nodes
from ..graph.joins import Overlay
from ..graph.pointwise import Convert
from ..graph.scatters import IndexedWrite
from ..graph.views import Slice, ViewNode
from .constraints import FusionConstraints
from .cost import count_reads
from .plan import Plan
from .problem import PlanningProblem


def initial_constraints(
    flow: Dataflow, outputs: Sequence[int], updates: Mapping[int, int]
) -> FusionConstraints:
    """Return the constraints that updates need before anything is planned. For `updates`, see `plan`."""
    if not updates:
        return FusionConstraints()
    inputs = list(flow.inputs)
    updated_inputs = [inputs[source] for source in updates.values()]
    new_values = [outputs[position] for position in updates]
    # A kernel that reduces writes every element, even those that an overlay leaves as they are.
    overlays = [node for node in new_values if isinstance(flow.nodes[_under_views(flow, node)[0]], Overlay)]
    # An output that copies an updated input is stored, so that it can be read while the input is written.
    copies = [
        node
        for node in outputs
        if type(flow.nodes[node]) is Convert and flow.sources[node][0] in updated_inputs
    ]
    writes = [node for node in new_values if isinstance(flow.nodes[node], IndexedWrite)]
    return FusionConstraints(
        outside_reductions=frozenset(overlays),
        stored=frozenset(copies),
        early_updates=_early_updates(flow, outputs, new_values).union(writes),
    )


def find_hazards(problem: PlanningProblem, plan: Plan) -> set[int]:
    """Return the positions of the updates that a plan cannot write straight over their inputs."""
    return {
        output
        for output, source in problem.updates.items()
        if (source, problem.first_output + output) not in plan.in_place
    }


def avoid_hazards(
    problem: PlanningProblem, hazards: Collection[int], constraints: FusionConstraints
) -> FusionConstraints:
    """Return constraints under which the patches of some updates are stored, and those are written last."""
    nodes = problem.output_nodes
    updated_inputs = [problem.input_nodes[source] for source in problem.updates.values()]
    patches = (_patches_to_store(problem.flow, nodes[output], updated_inputs) for output in hazards)
    stored = constraints.stored.union(*patches)
    if stored == constraints.stored:
        late = set(hazards)
    else:  # with the new patches stored, an early update may still be written before its readers
        late = {output for output in hazards if nodes[output] not in constraints.early_updates}
    return constraints._replace(
        stored=stored,
        late_outputs=constraints.late_outputs | late,
        early_updates=constraints.early_updates.difference(nodes[output] for output in late),
    )


def _under_views(flow: Dataflow, number: int) -> tuple[int, bool]:
    """Return the value under any chain of views, and whether one of those is a slice.

    A write through a view gives an overlay under the views that undo it.
    """
    is_sliced = False
    while isinstance(flow.nodes[number], ViewNode):
        is_sliced |= isinstance(flow.nodes[number], Slice)
        (number,) = flow.sources[number]
    return number, is_sliced


def _early_updates(flow: Dataflow, outputs: Sequence[int], new_values: Sequence[int]) -> frozenset[int]:
    """Return those of the updates' values that are best written over their inputs, and then read from there.

    The others are read by nothing, or replace every element and are read only by a kernel that can also write
    them.
    """
    live = live_nodes(flow, outputs)
    read_values = {source for number in live for source in flow.sources[number]}.intersection(new_values)
    if not read_values:
        return frozenset()
    reads = count_reads(flow, live, outputs)
    return frozenset(node for node in read_values if flow.infos[node].seams or reads[node].index_maps > 1)


def _patches_to_store(flow: Dataflow, update: int, updated_inputs: Collection[int]) -> Iterator[int]:
    """Yield the values to store, so that writing an update reads nothing else of the updated inputs."""
    pending = [(update, False)]  # each value, and whether it is the base of an overlay rather than a patch
    seen: set[tuple[int, bool]] = set()
    while pending:
        number, is_base = pending.pop()
        if (number, is_base) in seen:
            continue
        seen.add((number, is_base))
        viewed, is_sliced = _under_views(flow, number)
        # A patch that is a slice of an overlay reads an earlier write, as in `u[0] = 1; u[:, 0] = u[:, 1]`.
        if isinstance(flow.nodes[viewed], Overlay) and (is_base or not is_sliced):
            base, patch = flow.sources[viewed]
            pending += [(base, True), (patch, False)]
        elif isinstance(flow.nodes[number], IndexedWrite) and (is_base or number == update):
            base, *values_and_indices = flow.sources[number]
            pending += [(base, True), *((source, False) for source in values_and_indices)]
        elif viewed not in flow.inputs or (viewed in updated_inputs and not is_base):
            yield number

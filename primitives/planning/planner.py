"""The top of the planner: partition the graph, build a stage for each group, and retry if one fails."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...memory.desc import MemoryDesc
from ..graph.dataflow import Dataflow
from .cost import CPU, Machine
from .partition import partition
from .plan import Plan
from .problem import PlanningProblem
from .splitting import split
from .stages import PlanBuilder
from .updates import avoid_hazards, find_hazards, initial_constraints


def plan(
    flow: Dataflow,
    outputs: Sequence[tuple[int, MemoryDesc]],
    machine: Machine = CPU,
    updates: Mapping[int, int] = {},
) -> Plan:
    """Return the plan that computes `outputs`, each of which is a value and the descriptor to write it in.

    `updates` maps the position of an output to the position of the input whose memory it will be given. Only
    the elements that change are then written.

    The partition sees no strides, so it may fuse more than one kernel can do. Building the stages finds that
    out, and the graph is then partitioned again under stricter constraints.
    """
    constraints = initial_constraints(flow, [node for node, _ in outputs], updates)
    problem = PlanningProblem(flow, outputs, updates)
    while True:
        groups = partition(problem.flow, problem.output_nodes, constraints, machine)
        builder = PlanBuilder(problem, constraints, machine)
        errors = builder.add_stages(groups)
        if errors:
            stricter = constraints.avoiding(errors)
        else:
            candidate = builder.finish()
            hazards = find_hazards(problem, candidate)
            if hazards <= constraints.late_outputs:  # nothing more can be done for one that is written last
                return split(candidate)
            stricter = avoid_hazards(problem, hazards, constraints)
        assert stricter != constraints, "row-major operands lie along any rows"
        constraints = stricter

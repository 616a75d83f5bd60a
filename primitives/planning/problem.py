"""What the planner is asked for, rewritten into the form that it works on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...memory.desc import MemoryDesc
from ..graph.dataflow import Dataflow
from .aliases import resolve_aliases, unalias_output
from .padding import with_explicit_padding


class PlanningProblem:
    """A graph and its outputs, with aliases resolved and with dense padding made part of the graph.

    Inputs and outputs are identified by their positions in the call. As arguments of the plan, the inputs
    keep those numbers, and the outputs follow from `first_output`.
    """

    def __init__(
        self, flow: Dataflow, outputs: Sequence[tuple[int, MemoryDesc]], updates: Mapping[int, int]
    ) -> None:
        # These describe the caller's own graph, to which the finished plan refers.
        self.input_nodes = list(flow.inputs)
        self.input_specs = list(flow.inputs.values())
        self.first_output = len(flow.inputs)
        self.last_node = len(flow.nodes) - 1
        self.requested_descs = [desc for _, desc in outputs]

        outputs = [unalias_output(flow, node, desc) for node, desc in outputs]
        if len(outputs) == 1 and not any(info.domain for info in flow.infos):
            flow, padded_output = with_explicit_padding(flow, *outputs[0])
            outputs = [padded_output]
        # `aliased_inputs` maps each alias that is read in place to the input node whose buffer it lies in.
        self.flow, self.aliased_inputs = resolve_aliases(flow)
        self.output_nodes = [node for node, _ in outputs]
        self.output_descs = [desc for _, desc in outputs]  # as the kernels write them

        # An output that is written as another type than was asked for never lies on an input.
        self.retyped_outputs = {
            output
            for output, desc in enumerate(self.output_descs)
            if desc.dtype is not self.requested_descs[output].dtype
        }
        self.updates = {
            output: source for output, source in updates.items() if output not in self.retyped_outputs
        }

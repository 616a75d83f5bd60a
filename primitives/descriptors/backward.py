"""The record of another operation's backward pass, whose graph comes from the reverse pass of `ops`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from ...memory.desc import MemoryDesc
from ...memory.dtypes import F32, F64
from ...memory.errors import InvalidArguments
from ...memory.lazy import cached_property
from ..graph.dataflow import Dataflow, live_nodes
from ..graph.promotion import spec_of
from ..graph.rewritten import RewrittenGraph
from ..ops import GraphBuilder, GraphValue
from ..ops.gradient_rules import gradients_of
from ..ops.results import DEFAULT_RESULT, resolve_destination
from .attributes import DescOrNumber, checked_tensor, set_frozen_fields
from .operation import Operation


class _OperandBuilder(GraphBuilder[GraphValue]):
    """A builder that notes the descriptor or the number of each input, the rules' own constants included."""

    def __init__(self, op: Operation) -> None:
        super().__init__(op._min_compute_type)
        self.operands: dict[int, DescOrNumber] = {}

    def operand(self, operand: DescOrNumber) -> GraphValue:
        value = self.input(spec_of(operand))
        self.operands[value.node] = operand
        return value

    _add_constant = operand  # type: ignore[assignment]


class _BackwardGraph(NamedTuple):
    """The graph of a backward pass, without the nodes and the inputs that no gradient needs."""

    graph: RewrittenGraph
    operands: tuple[DescOrNumber, ...]
    # For `diff_dst` and each tensor of the forward operation, whether it is among the operands.
    is_read: tuple[bool, ...]


def _pruned(flow: Dataflow, roots: Sequence[int]) -> tuple[Dataflow, dict[int, int]]:
    """Return a graph of just the values that some roots need, and the number of each in that graph."""
    pruned, numbers = Dataflow(), dict[int, int]()
    for number in live_nodes(flow, roots):
        if number in flow.inputs:
            numbers[number] = pruned.input(flow.inputs[number])
        else:
            numbers[number] = pruned.append(flow.nodes[number], *(numbers[n] for n in flow.sources[number]))
    return pruned, numbers


@dataclass(frozen=True, eq=False, repr=False)
class Backward(Operation):
    """Compute the gradients of the floating tensors among `op.inputs`, from that of the result of `op`.

    `diff_dst` describes that gradient, and is `op.dst` by default. `dst` has a descriptor for each floating
    input, in a tuple if there are several, or None for one whose gradient is not wanted. By default, each
    gradient has the type and the layout of its input.

    `execute` takes `diff_dst` and then `op.inputs`. This record's own `inputs` leaves out those whose values
    are not needed, such as the sources of a concat, and `execute` accepts that shorter list too.
    """

    kind = "backward"
    attr = None

    op: Operation
    dst: MemoryDesc | Sequence[MemoryDesc | None] | None = None
    _: KW_ONLY
    diff_dst: MemoryDesc | None = None

    def __post_init__(self) -> None:
        op = self.op
        if not isinstance(op, Operation) or isinstance(op, Backward):
            raise InvalidArguments(f"op must be a forward operation such as tw.Softmax(...), not {op!r:.200}")
        diff_dst = op.dst if self.diff_dst is None else checked_tensor(self.diff_dst, "diff_dst")
        set_frozen_fields(self, diff_dst=None if diff_dst == op.dst else diff_dst)
        set_frozen_fields(self, dst=self._completed_dst())
        _ = self._backward  # This refuses what has no gradient.

    def _completed_dst(self) -> MemoryDesc | tuple[MemoryDesc | None, ...]:
        builder = GraphBuilder[GraphValue]()
        infos = [builder.input(desc).info for desc in self.op.inputs if desc.dtype.is_float]
        if not infos:
            raise InvalidArguments(f"this {self.op.kind} has no floating input, and so no gradient")
        given: Sequence[Any] = [DEFAULT_RESULT] * len(infos)
        if self.dst is not None:
            given = self.dst if isinstance(self.dst, list | tuple) else [self.dst]
            wanted = [desc for desc in given if desc is not None]
            if len(given) != len(infos) or not wanted or not all(isinstance(x, MemoryDesc) for x in wanted):
                raise InvalidArguments(
                    f"dst must have a MemoryDesc or None for each of the {len(infos)} floating inputs, "
                    f"and not only None; it is {self.dst!r:.200}"
                )
            if not all(desc.dtype.is_float for desc in wanted):
                raise InvalidArguments("a gradient must have a floating type")
        descs = [x and resolve_destination(x, info) for x, info in zip(given, infos, strict=True)]
        return tuple(descs) if len(descs) > 1 else descs[0]

    @cached_property
    def _destinations(self) -> tuple[MemoryDesc | None, ...]:
        """An entry of `dst` for each floating input of `op`, even if there is only one."""
        return self.dst if isinstance(self.dst, tuple) else (self.dst,)

    @cached_property
    def _backward(self) -> _BackwardGraph:
        op, builder = self.op, _OperandBuilder(self.op)
        diff_dst = builder.operand(self.diff_dst or op.dst)
        values = [builder.operand(operand) for operand in op.operands]
        result = op._add_result(values)
        tensors = [value for value in values if not value.info.is_scalar]
        floating = [value for value in tensors[: len(op.inputs)] if value.info.dtype.is_float]
        arguments = [value for value, desc in zip(floating, self._destinations, strict=True) if desc]

        # No gradient is narrowed until it is stored, since its descriptor may be wider than its input's.
        types = [value.info.dtype for value in (diff_dst, result, *tensors)] + [x.dtype for x in self.outputs]
        builder.min_compute_type = F64 if F64 in types else F32
        gradients = [gradient.node for gradient in gradients_of([result], [diff_dst], arguments)]

        flow, numbers = _pruned(builder.flow, gradients)
        outputs = [(numbers[number], desc) for number, desc in zip(gradients, self.outputs, strict=True)]
        operands = tuple(operand for number, operand in builder.operands.items() if number in numbers)
        is_read = [value.node in numbers for value in (diff_dst, *tensors)]
        if op.reads_dst and not is_read[-1]:  # What the destination held is asked for only if it is needed.
            is_read.pop()
        return _BackwardGraph(RewrittenGraph(flow, outputs, range(len(numbers))), operands, tuple(is_read))

    @property
    def list_name(self) -> str:
        """The list is "scan" or "reduction" if the pass has such a kernel, and else "elementwise"."""
        stage = next((stage for stage in self.plan.stages if stage.row_tasks), None)
        if stage is None:
            return "elementwise"
        return "scan" if stage.scan_tasks else "reduction"

    @cached_property
    def operands(self) -> tuple[DescOrNumber, ...]:
        return self._backward.operands

    @cached_property
    def outputs(self) -> tuple[MemoryDesc, ...]:
        return tuple(desc for desc in self._destinations if desc is not None)

    def arrays_of_call(self, inputs: Sequence[Any], dst: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        is_read, descs = self._backward.is_read, self._destinations
        if len(inputs) != len(self.inputs):
            if len(inputs) != len(is_read):
                raise InvalidArguments(
                    f"this backward takes diff_dst and {len(is_read) - 1} inputs, or just the "
                    f"{len(self.inputs)} tensors that it reads, not {len(inputs)} in all"
                )
            inputs = [array for array, is_needed in zip(inputs, is_read, strict=True) if is_needed]
        outs = dst if isinstance(dst, list | tuple) else (dst,)
        if [out is None for out in outs] != [desc is None for desc in descs]:
            raise InvalidArguments(
                f"dst must have {len(descs)} entries: an array for each gradient, or None as in the operation"
            )
        return inputs, [out for out in outs if out is not None]

    @property
    def _graph(self) -> RewrittenGraph:
        return self._backward.graph

"""The finished form of a trace, which is planned and run for whatever shapes it is given."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..engines.backend import Backend
from ..engines.calls.arguments import Arguments, ImplicitOperand
from ..engines.calls.compiled import CompiledCall
from ..engines.calls.site import CallSite
from ..engines.engine import Engine
from ..engines.executable import Executable
from ..engines.graphs import compile_graph
from ..functions.calling import destination
from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments
from ..memory.lazy import cached_property
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.node import InputSpec, Node
from ..primitives.graph.promotion import spec_of
from ..primitives.ops.results import ResultOptions, resolve_destination


class Runnable(CompiledCall):
    """A runnable is a dataflow with its outputs, which can be called on arrays.

    `feeds` has an entry for each input of the dataflow: None if the caller passes it, and else how to get it.
    `outputs` has the node of each output, and the type and layout that are asked of it. Without an `engine`,
    a call runs where its operands are. `holes` are the places among the results where a call returns None.
    `updates` has, for each output that is always written over an input, the place of that input.
    """

    def __init__(
        self,
        flow: Dataflow,
        feeds: Sequence[ImplicitOperand | None],
        outputs: list[tuple[int, ResultOptions]],
        engine: Engine | None,
        holes: tuple[int, ...] = (),
        updates: Mapping[int, int] = {},
    ) -> None:
        super().__init__(feeds, CallSite(len(flow.nodes), holes))
        self.flow = flow
        self.outputs = outputs
        self.engine = engine
        self.updates = updates
        # The nodes of the inputs that the caller passes.
        self.passed_inputs = [node for node, feed in zip(flow.inputs, feeds, strict=True) if feed is None]
        self.result_count = len(outputs) + len(holes)
        self._input_names = [
            getattr(flow.nodes[node], "name", "") or f"input {n}" for n, node in enumerate(flow.inputs)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Runnable, (self.flow, self.feeds, self.outputs, self.engine, self.site.holes, self.updates)

    @property
    def structure(self) -> tuple[object, ...]:
        """All that the plans depend on, but for `sizes`. Traces that capture other values may share it."""
        nodes, _ = self._outline
        sources = tuple(self.flow.as_added(number)[1] for number in range(len(nodes)))
        return nodes, sources, tuple(self.outputs), self.site.holes

    @property
    def sizes(self) -> tuple[int, ...]:
        """The extents and the indices that the nodes hold."""
        return self._outline[1]

    @cached_property
    def _outline(self) -> tuple[tuple[Node | None, ...], tuple[int, ...]]:
        return self.flow.outline()

    def operand_name(self, head: object, count: int, index: int) -> str:
        return self._input_names[index]

    def checked_outs(self, outs: Sequence[object]) -> list[object]:
        """Return the arrays among `outs`, having checked that there is one for each result, or none."""
        holes = tuple(place for place, out in enumerate(outs) if out is None)
        # The outputs that are updates of an input come first. The rest may be left for the call to allocate.
        allowed_counts = 0, len(self.updates), self.result_count
        if len(outs) not in allowed_counts or (outs and holes != self.site.holes):
            unless = ", or None where that is None" if self.site.holes else ""
            raise InvalidArguments(
                f"out must have one array for each of the {self.result_count} results{unless}"
            )
        return [out for out in outs if out is not None]

    def all_outs(self, operands: Sequence[Any], outs: Sequence[object]) -> list[object]:
        """Return every array that a call with these operands and this `out` is given to write."""
        return self.checked_outs(outs)

    def run_shortcut(self, operands: Sequence[Any], outs: Sequence[object]) -> Sequence[Any] | None:
        """Return the outputs of a call by a shortcut that is not in `shortcuts`, or None if there is none."""
        return None

    def inspect(self, head: Hashable, operands: Sequence[Any], outs: Sequence[Any]) -> Arguments:
        if len(operands) != len(self.passed_inputs):
            raise InvalidArguments(f"the graph takes {len(self.passed_inputs)} inputs, not {len(operands)}")
        return super().inspect(head, operands, self.all_outs(operands, outs))

    def build(
        self,
        head: object,
        arguments: Arguments,
        terms: list[Any],
        devices: list[Any],
        sizes: Sequence[int] = (),
    ) -> Executable:
        engine = arguments.engine(devices, self.engine)
        flow = self.infer([spec_of(term) for term in terms[: arguments.operand_count]], sizes)
        return self.compile(flow, self.output_descs(flow, terms[arguments.operand_count :]), engine)

    def infer(self, specs: Sequence[InputSpec], sizes: Sequence[int] = ()) -> Dataflow:
        """Return the dataflow for other inputs, which must have the types that were declared."""
        for name, spec, node in zip(self._input_names, specs, self.flow.inputs, strict=True):
            declared = self.flow.infos[node]
            if declared.is_scalar == isinstance(spec, MemoryDesc):
                raise InvalidArguments(f"{name} must be {'a number' if declared.is_scalar else 'a tensor'}")
            if isinstance(spec, MemoryDesc) and spec.dtype.canonical is not declared.dtype:
                raise InvalidArguments(f"{name} has type {spec.dtype}, but the graph has {declared.dtype}")
        return self.flow.with_inputs(specs, sizes)

    def output_descs(self, flow: Dataflow, outs: Sequence[MemoryDesc] = ()) -> list[MemoryDesc]:
        """Return the descriptor of each output of an inferred dataflow. `outs` gives the first few."""
        missing = len(self.outputs) - len(outs)
        given: list[MemoryDesc | None] = [*outs, *[None] * missing]
        return [
            resolve_destination(destination(wanted.dtype, wanted.layout, out), flow.infos[node])
            for (node, wanted), out in zip(self.outputs, given, strict=True)
        ]

    def compile(self, flow: Dataflow, output_descs: Sequence[MemoryDesc], engine: Backend) -> Executable:
        """Plan an inferred dataflow, and generate its kernels."""
        outputs = [(node, desc) for (node, _), desc in zip(self.outputs, output_descs, strict=True)]
        return compile_graph(flow, outputs, engine, "graph", updates=self.updates)

"""A finished trace, which plans and runs for whatever shapes it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.node import Spec
from ..primitives.graph.promotion import spec_of
from ..primitives.ops.results import ResultOptions, resolve


class Runnable(CompiledCall):
    """A dataflow with its outputs, as a call.

    `holes` are the places among its results where it gives None. `updates` has, for each output that is
    always written over an input, the place of that input.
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
        self.flow, self.outputs, self.engine, self.updates = flow, outputs, engine, updates
        self.passed = [node for node, feed in zip(flow.inputs, feeds, strict=True) if feed is None]
        self.result_count = len(outputs) + len(holes)
        self._names = [
            getattr(flow.nodes[node], "name", "") or f"input {n}" for n, node in enumerate(flow.inputs)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Runnable, (self.flow, self.feeds, self.outputs, self.engine, self.site.holes, self.updates)

    @property
    def structure(self) -> tuple[Any, ...]:
        """All that its plans depend on. Traces that differ only in the values that they captured share it."""
        nodes = [None if number in self.flow.inputs else node for number, node in enumerate(self.flow.nodes)]
        return tuple(nodes), tuple(self.flow.sources), tuple(self.outputs), self.site.holes

    def operand_name(self, head: Any, count: int, index: int) -> str:
        return self._names[index]

    def written(self, outs: Sequence[Any]) -> list[Any]:
        """Return the arrays among `outs`, having checked that there is one for each result, or none."""
        holes = [place for place, each in enumerate(outs) if each is None]
        # The outputs that are not updates of an input follow those that are, and may be left to the call.
        counts = 0, len(self.updates), self.result_count
        if len(outs) not in counts or (outs and tuple(holes) != self.site.holes):
            unless = ", or None where that is None" if self.site.holes else ""
            raise InvalidArguments(
                f"out must have one array for each of the {self.result_count} results{unless}"
            )
        return [each for each in outs if each is not None]

    def inspect(self, head: Any, operands: Sequence[Any], outs: Sequence[Any]) -> Arguments:
        if len(operands) != len(self.passed):
            raise InvalidArguments(f"the graph takes {len(self.passed)} inputs, not {len(operands)}")
        return super().inspect(head, operands, self.written(outs))

    def build(self, head: Any, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        engine = arguments.engine(devices, self.engine)
        flow = self.infer([spec_of(term) for term in terms[: arguments.inputs]])
        return self.generate(flow, self.results(flow, terms[arguments.inputs :]), engine)

    def infer(self, specs: Sequence[Spec]) -> Dataflow:
        """Return the dataflow for other inputs, which must have the types that were declared."""
        for name, spec, node in zip(self._names, specs, self.flow.inputs, strict=True):
            declared = self.flow.infos[node]
            if declared.is_scalar == isinstance(spec, MemoryDesc):
                raise InvalidArguments(f"{name} must be {'a number' if declared.is_scalar else 'a tensor'}")
            if isinstance(spec, MemoryDesc) and spec.dtype.canonical is not declared.dtype:
                raise InvalidArguments(f"{name} has type {spec.dtype}, but the graph has {declared.dtype}")
        return self.flow.with_inputs(specs)

    def results(self, flow: Dataflow, outs: Sequence[MemoryDesc] = ()) -> list[MemoryDesc]:
        """Return the descriptor of each output. The first few may be given."""
        given: Sequence[MemoryDesc | None] = [*outs, *[None] * (len(self.outputs) - len(outs))]
        return [
            resolve(destination(wanted.dtype, wanted.layout, out), flow.infos[node])
            for (node, wanted), out in zip(self.outputs, given, strict=True)
        ]

    def generate(self, flow: Dataflow, results: Sequence[MemoryDesc], engine: Backend) -> Executable:
        outputs = [(node, desc) for (node, _), desc in zip(self.outputs, results, strict=True)]
        return compile_graph(flow, outputs, engine, "graph", updates=self.updates)

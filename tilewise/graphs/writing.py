"""The finished form of a trace that writes some of its arguments.

To the call site, each such argument is an input and also one of the first arrays of `out`. The caller sees
none of that: it passes each array once, and gets what the function returned.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..engines.calls.arguments import Arguments, ImplicitOperand
from ..engines.calls.prepared import PreparedCall
from ..engines.calls.shortcut import Shortcuts
from ..engines.engine import Engine
from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments
from ..primitives.graph.dataflow import Dataflow
from ..primitives.ops.results import ResultOptions
from .runnable import Runnable


class WritingRunnable(Runnable):
    """A writing runnable has its `updates` as its first outputs.

    `returned` has, for each result that the caller gets, its position among the outputs, or None for a hole.
    """

    def __init__(
        self,
        flow: Dataflow,
        feeds: Sequence[ImplicitOperand | None],
        outputs: list[tuple[int, ResultOptions]],
        engine: Engine | None,
        returned: tuple[int | None, ...],
        updates: Mapping[int, int],
    ) -> None:
        super().__init__(flow, feeds, outputs, engine, (), updates)
        self.returned = returned
        self.result_count = len(returned)
        inputs = list(flow.inputs)
        self._written = [self.passed_inputs.index(inputs[place]) for place in updates.values()]
        # These take the written arguments among `out`, so `self.shortcuts`, which callers try, stays empty.
        self._own_shortcuts = Shortcuts()

    def __reduce__(self) -> tuple[Any, ...]:
        return WritingRunnable, (
            self.flow,
            self.feeds,
            self.outputs,
            self.engine,
            self.returned,
            self.updates,
        )

    @property
    def structure(self) -> tuple[object, ...]:
        return *super().structure, *self.updates.values()

    def output_name(self, head: object, index: int) -> str:
        return self._input_names[self.updates[index]] if index in self.updates else "out"

    def checked_outs(self, outs: Sequence[object]) -> list[object]:
        is_new = [output is not None and output not in self.updates for output in self.returned]
        if outs and [out is not None for out in outs] != is_new:
            raise InvalidArguments(
                f"out must have one array for each of the {self.result_count} results, "
                "or None where that is None or an argument"
            )
        return [out for out in outs if out is not None]

    def all_outs(self, operands: Sequence[Any], outs: Sequence[object]) -> list[object]:
        return [*(operands[place] for place in self._written), *self.checked_outs(outs)]

    def prepare(self, head: Hashable, arguments: Arguments) -> PreparedCall:
        return self.prepare_for(self._own_shortcuts, head, head, arguments)

    def run_shortcut(self, operands: Sequence[Any], outs: Sequence[object]) -> Sequence[Any] | None:
        if len(operands) != len(self.passed_inputs):
            return None
        outs = self.all_outs(operands, outs)
        outputs = self._own_shortcuts.run(None, operands, outs[0] if len(outs) == 1 else outs)
        return [outputs] if outputs is not None and len(self.outputs) == 1 else outputs

    def output_descs(self, flow: Dataflow, outs: Sequence[MemoryDesc] = ()) -> list[MemoryDesc]:
        specs: list[Any] = list(flow.inputs.values())
        return super().output_descs(flow, outs or [specs[place] for place in self.updates.values()])

    def with_holes(self, results: Sequence[Any]) -> list[Any]:
        return [None if output is None else results[output] for output in self.returned]

    def as_return_value(self, results: Sequence[Any]) -> Any:
        return super().as_return_value(results) if self.returned else None

"""Regions. A region is a run of ATen operations as one call, which plans for whatever shapes it is given."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ..engines.calls.arguments import Arguments, ImplicitOperand
from ..engines.calls.compiled import CompiledCall
from ..engines.calls.site import CallSite
from ..engines.executable import Executable
from ..engines.graphs import compile_graph
from ..memory.desc import MemoryDesc
from ..memory.tags import Layout
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.node import InputSpec
from ..primitives.graph.promotion import spec_of
from .builder import AtenBuilder
from .rules import WRITES
from .tensors import GUARDED_TENSORS, cuda_temporary
from .translation import Script, ScriptStep, translate

# The step that gives an output, and the order of its dimensions in memory, from the outermost. The order is
# None for an output whose tensor the caller passes: a write, or a result that takes over an operand's memory.
# Those come before the other outputs, and writes come first.
RegionOutput = tuple[int, tuple[int, ...] | None]


class AtenRegion(CompiledCall):
    """A region is called with a script's inputs, and then the tensors that it writes.

    It returns its one output, or a tuple of several. The numbers in the script are implicit operands.
    """

    __name__ = "fused"  # what the code that FX generates calls it
    adapter = GUARDED_TENSORS

    def __init__(
        self,
        steps: Sequence[ScriptStep],
        outputs: Sequence[RegionOutput],
        specs: Sequence[InputSpec],
        device: torch.device,
    ) -> None:
        self._arguments = steps, outputs, specs, device
        trial = AtenBuilder(specs)  # A trial translation finds the constants, and the size of the graph.
        translate(steps, trial)
        feeds = [*[None] * len(specs), *map(ImplicitOperand, trial.constants)]
        super().__init__(feeds, CallSite(len(trial.flow.nodes)))
        self._steps = steps
        self._outputs = outputs
        self._input_count = len(specs)
        # A write is to its first argument, of which only the elements that change are stored.
        writes = [steps[step] for step, _ in outputs if steps[step].name in WRITES]
        self.updates = {output: write.args[0].place for output, write in enumerate(writes)}

    def __call__(self, *values: Any) -> Any:
        return self.run(values[: self._input_count], values[self._input_count :])

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_region, self._arguments

    def operand_name(self, head: Any, count: int, index: int) -> str:
        return "a tensor"

    def dataflow(
        self, specs: Sequence[InputSpec], outs: Sequence[MemoryDesc] = ()
    ) -> tuple[Dataflow, list[tuple[int, MemoryDesc]]]:
        """Translate the script for some inputs. Return the dataflow, and each output's node and descriptor.

        `outs` gives the descriptors of the first few outputs. The others are dense.
        """
        constants = [feed.value for feed in self.feeds if feed]
        builder = AtenBuilder(specs, constants)
        values = translate(self._steps, builder)
        assert len(builder.constants) == len(constants), "which numbers a rule uses depends on no shape"
        outputs = []
        for index, (step, order) in enumerate(self._outputs):
            value = values[step]
            if index < len(outs):
                desc = outs[index]
            else:
                desc = MemoryDesc(value.shape, value.dtype, Layout(order).tag if order else None)
            outputs.append((value.node, desc))
        return builder.flow, outputs

    def build(self, head: Any, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        specs = list(map(spec_of, terms[: self._input_count]))
        flow, outputs = self.dataflow(specs, terms[arguments.operand_count :])
        engine = arguments.engine(devices)
        # A PyTorch program never waits on our engine. So a bad index asserts, as it does in eager PyTorch.
        executable = compile_graph(flow, outputs, engine, "graph", fatal=True, updates=self.updates)
        return executable._replace(allocate=cuda_temporary) if engine.kind == "cuda" else executable


_regions = weakref.WeakValueDictionary[str, AtenRegion]()


def _shared_region(
    steps: Sequence[ScriptStep],
    outputs: Sequence[RegionOutput],
    specs: Sequence[InputSpec],
    device: torch.device,
) -> AtenRegion:
    key = repr((steps, outputs, device, [getattr(spec, "dtype", None) for spec in specs]))
    return _regions.get(key) or _regions.setdefault(key, AtenRegion(steps, outputs, specs, device))


def region_of(script: Script, outputs: Sequence[RegionOutput]) -> AtenRegion:
    """Return the region for a script and its outputs. Equal layers of a model share one, and so its plans."""
    return _shared_region(script.steps, outputs, script.specs(), script.device)

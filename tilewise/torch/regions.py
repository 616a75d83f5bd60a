"""A run of ATen operations as one call, which plans its kernels for whatever shapes it is given."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from ..engines.calls.arguments import Arguments, ImplicitOperand
from ..engines.calls.compiled import CompiledCall
from ..engines.calls.site import CallSite
from ..engines.executable import Executable
from ..engines.graphs import compile_graph
from ..memory.desc import MemoryDesc
from ..memory.tags import Layout
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.node import Spec
from ..primitives.graph.promotion import spec_of
from .tensors import GUARDED
from .terms import AtenBuilder
from .translation import Script, ScriptStep, translated

Output = tuple[int, tuple[int, ...] | None]  # a step, and the order of its dimensions or None if it writes


class AtenRegion(CompiledCall):
    """A region takes a script's inputs and then the tensors to write. It gives a tuple or one result."""

    __name__ = "fused"
    adapter = GUARDED

    def __init__(self, steps: Sequence[ScriptStep], outputs: Sequence[Output], specs: Sequence[Spec]) -> None:
        trial = AtenBuilder(specs)
        translated(steps, trial)
        super().__init__(
            [*[None] * len(specs), *map(ImplicitOperand, trial.constants)], CallSite(len(trial.flow.nodes))
        )
        self._steps, self._outputs, self._count = steps, outputs, len(specs)
        # A write is a `copy_` into an input, of which only the elements that change are stored.
        writes = [steps[step] for step, order in outputs if order is None]
        self.updates = {index: write.args[0].place for index, write in enumerate(writes)}

    def __call__(self, *values: Any) -> Any:
        return self.run(values[: self._count], values[self._count :])

    def operand_name(self, head: Any, count: int, index: int) -> str:
        return "a tensor"

    def graph(
        self, specs: Sequence[Spec], outs: Sequence[MemoryDesc] = ()
    ) -> tuple[Dataflow, list[tuple[int, MemoryDesc]]]:
        constants = [feed.value for feed in self.feeds if feed]
        values = translated(self._steps, builder := AtenBuilder(specs, constants))
        assert len(builder.constants) == len(constants), "which numbers a rule uses depends on no shape"
        terms = [(values[step], order and Layout(order).tag) for step, order in self._outputs]
        descs = [*outs, *(MemoryDesc(x.shape, x.dtype, tag or None) for x, tag in terms[len(outs) :])]
        return builder.flow, [(x.node, desc) for (x, _), desc in zip(terms, descs, strict=True)]

    def build(self, head: Any, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        flow, outputs = self.graph(list(map(spec_of, terms[: self._count])), terms[arguments.inputs :])
        # A PyTorch program never waits on our engine. So a bad index asserts, as it does in eager PyTorch.
        engine = arguments.engine(devices)
        return compile_graph(flow, outputs, engine, "graph", fatal=True, updates=self.updates)


_regions = weakref.WeakValueDictionary[str, AtenRegion]()


def region_of(script: Script, outputs: Sequence[Output]) -> AtenRegion:
    """A model's layers share their regions, and so their plans."""
    specs = script.specs()
    key = repr((script.steps, outputs, script.device, [getattr(spec, "dtype", None) for spec in specs]))
    return _regions.get(key) or _regions.setdefault(key, AtenRegion(script.steps, outputs, specs))

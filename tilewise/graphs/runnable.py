"""A finished trace, which plans and runs for whatever shapes it is given."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..engines.backend import Backend
from ..engines.calls.arguments import Arguments, Feed, completed
from ..engines.calls.prepared import Prepared
from ..engines.calls.shortcut import Shortcuts
from ..engines.calls.site import Site
from ..engines.engine import Engine
from ..engines.executable import Executable
from ..engines.graphs import compile_graph
from ..functions.calling import destination
from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments
from ..primitives.descriptors.operation import Wanted, resolve, spec_of
from ..primitives.graph.dataflow import Dataflow


class Runnable:
    def __init__(
        self,
        flow: Dataflow,
        feeds: list[Feed | None],
        outputs: list[tuple[int, Wanted]],
        engine: Engine | None,
        holes: tuple[int, ...] = (),  # where it gives None among its results
        updates: Mapping[
            int, int
        ] = {},  # for an output that is always written over an input, that one's place
    ) -> None:
        self.updates = updates
        self.flow, self.feeds, self.outputs, self.engine = flow, feeds, outputs, engine
        self.passed = [node for node, feed in zip(flow.inputs, feeds, strict=True) if feed is None]
        self._names = [
            getattr(flow.nodes[node], "name", "") or f"input {n}" for n, node in enumerate(flow.inputs)
        ]
        self.site, self.returned = Site(len(flow.nodes), holes), len(outputs) + len(holes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runnable, (self.flow, self.feeds, self.outputs, self.engine, self.site.holes)

    @property
    def structure(self) -> tuple[Any, ...]:
        """All that its plans depend on. Traces that differ only in the values that they captured share it."""
        nodes = [None if number in self.flow.inputs else node for number, node in enumerate(self.flow.nodes)]
        return tuple(nodes), tuple(self.flow.sources), tuple(self.outputs), self.site.holes

    def with_holes(self, results: Sequence[Any]) -> list[Any]:
        remaining = iter(results)
        return [None if place in self.site.holes else next(remaining) for place in range(self.returned)]

    def arguments(
        self, inputs: Sequence[Any], outs: Sequence[Any], inspected: Arguments | None = None
    ) -> Arguments:
        """With those that the graph supplies itself. If there are none, what was `inspected` serves."""
        if len(inputs) != len(self.passed):
            raise InvalidArguments(f"the graph takes {len(self.passed)} inputs, not {len(inputs)}")
        if outs and [each is None for each in outs] != [n in self.site.holes for n in range(self.returned)]:
            unless = ", or None where that is None" * bool(self.site.holes)
            raise InvalidArguments(f"out must have one array for each of the {self.returned} results{unless}")
        outs = [each for each in outs if each is not None]
        if len(inputs) < len(self.feeds):
            return Arguments(completed(inputs, self.feeds), outs, self._names.__getitem__)
        return inspected or Arguments(inputs, outs, self._names.__getitem__)

    def prepared(self, head: Hashable, arguments: Arguments, shortcuts: Shortcuts | None) -> Prepared:
        build = functools.partial(self._build, arguments)
        return self.site.prepared(head, arguments, build, shortcuts, self.feeds)

    def _build(self, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        engine = arguments.engine(devices, self.engine)
        flow = self.infer([spec_of(term) for term in terms[: arguments.inputs]])
        return self.generate(flow, self.results(flow, terms[arguments.inputs :]), engine)

    def infer(self, specs: Sequence[Any]) -> Dataflow:
        for name, spec, node in zip(self._names, specs, self.flow.inputs, strict=True):
            declared = self.flow.infos[node]
            if declared.is_scalar == isinstance(spec, MemoryDesc):
                raise InvalidArguments(f"{name} must be {'a number' if declared.is_scalar else 'a tensor'}")
            if isinstance(spec, MemoryDesc) and spec.dtype.canonical is not declared.dtype:
                raise InvalidArguments(f"{name} has type {spec.dtype}, but the graph has {declared.dtype}")
        return self.flow.with_inputs(specs)

    def results(self, flow: Dataflow, outs: Sequence[MemoryDesc] = ()) -> list[MemoryDesc]:
        given: Sequence[MemoryDesc | None] = [*outs, *[None] * (len(self.outputs) - len(outs))]
        pairs = zip(self.outputs, given, strict=True)
        return [resolve(destination(*wanted, out), flow.infos[node]) for (node, wanted), out in pairs]

    def generate(self, flow: Dataflow, results: Sequence[MemoryDesc], engine: Backend) -> Executable:
        outputs = [(node, desc) for (node, _), desc in zip(self.outputs, results, strict=True)]
        return compile_graph(flow, outputs, engine, "graph", updates=self.updates)

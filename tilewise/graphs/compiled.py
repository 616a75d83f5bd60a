"""A compiled graph: a sequence of kernels for each signature of its inputs."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..engines.calls.compiled import outs_of
from ..engines.engine import Engine, checked_engine
from ..engines.executable import Executable
from ..functions.calling import TensorOrNumber
from ..memory.arrays import Array
from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.promotion import NUMBER_KINDS, as_number, number_kind, scalar_type
from .profile import Profile, Profiler
from .runnable import Runnable


@dataclass(frozen=True)
class Kernel:
    """One launch. `node` is the last that it computes, and `type` names its implementation."""

    node: int
    name: str
    type: str
    engine: Engine
    nbytes: int
    source: Callable[[], str] = field(repr=False, compare=False)  # gives the generated code
    plan: Callable[[], str] = field(repr=False, compare=False)  # gives the expression and the boxes


def _kernels(executable: Executable) -> list[Kernel]:
    engine = checked_engine(executable.engine)
    return [
        Kernel(
            stage.node,
            stage.name,
            launcher.name,
            engine,
            stage.nbytes,
            functools.partial(launcher.source, stage),
            stage.__str__,
        )
        for stage, launcher in zip(executable.plan.stages, executable.launchers, strict=True)
    ]


class CompiledGraph:
    """What `Graph.compile` gives. Any number of threads may execute it at once."""

    def __init__(self, graph: Runnable) -> None:
        self.engine = graph.engine
        self.profiling = False  # while true, each execute waits for its kernels and times them
        self._graph, flow = graph, graph.flow
        self._numbers = [
            (n, number_kind(flow.infos[node].dtype))
            for n, node in enumerate(self._graph.passed)
            if flow.infos[node].is_scalar
        ]
        self._profiler = Profiler()
        # Until the next `execute`: the graph as last inferred, and its kernels if they have been made.
        self._reshaped: tuple[Dataflow, Executable | None] = flow, None

    def _current(self) -> Executable:
        if self._graph.site.latest is not None:
            return self._graph.site.latest.executable()
        flow, executable = self._reshaped
        if executable is None:
            executable = self._graph.generate(flow, self._graph.results(flow), checked_engine(self.engine))
            self._reshaped = flow, executable
        return executable

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels, in order, for the inputs last given to `reshape` or `execute`."""
        return _kernels(self._current())

    def reshape(self, *inputs: MemoryDesc | Sequence[int]) -> list[MemoryDesc]:
        """The outputs' descriptors, given a descriptor or a shape for each tensor input. Nothing runs."""
        specs = dict(self._graph.flow.inputs)
        tensors = [node for node in self._graph.passed if isinstance(specs[node], MemoryDesc)]
        if len(inputs) != len(tensors):
            raise InvalidArguments(f"the graph has {len(tensors)} tensor inputs, not {len(inputs)}")
        for node, given in zip(tensors, inputs, strict=True):
            info = self._graph.flow.infos[node]
            if not isinstance(given, MemoryDesc):
                same_rank = len(MemoryDesc(given, info.dtype).shape) == len(info.shape)
                given = MemoryDesc(given, info.dtype, info.layout if same_rank else None)
            specs[node] = given
        flow = self._graph.infer(list(specs.values()))
        results = self._graph.results(flow)
        self._reshaped, self._graph.site.latest = (flow, None), None
        return self._graph.with_holes(results)

    def execute(
        self, *inputs: TensorOrNumber, out: Array | Sequence[Array] | None = None, stream: object = None
    ) -> Any:
        """Run on an array or a number for each input. Gives the output, or a tuple if there are several."""
        result = (
            None if self.profiling or stream is not None else self._graph.shortcuts.run(None, inputs, out)
        )
        if result is not None:
            return result
        started = time.perf_counter()
        arguments = self._graph.inspect(None, self._as_declared(inputs), outs_of(out))
        prepared = self._graph.prepare(None, arguments)
        events: list[Any] | None = [] if self.profiling else None
        results = prepared(arguments, stream, events)
        if events is not None:
            seconds = [end.seconds_since(start) for start, end in events[bool(prepared.executable().check) :]]
            self._profiler.add(_kernels(prepared.executable()), seconds, time.perf_counter() - started)
        return self._graph.returned(results)

    def profile(self, reset: bool = False) -> Profile:
        """What was measured while `profiling` was on."""
        profile = self._profiler.summary()
        if reset:
            self._profiler = Profiler()
        return profile

    def __str__(self) -> str:
        plan = self._current().plan
        flow = self._graph.flow.with_inputs(list[Any](plan.args[: plan.inputs]))
        steps = [f"kernel {n}: {k.name} by {k.type}, ends at %{k.node}" for n, k in enumerate(self.kernels)]
        return "\n".join([flow.listing([node for node, _ in self._graph.outputs]), *steps])

    def __repr__(self) -> str:
        summary = self._graph.flow.summary([node for node, _ in self._graph.outputs])
        return f"<compiled graph on {self.engine!r} {summary}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledGraph, (self._graph,)

    def _as_declared(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Give each number the kind of its example, so that passing 2 for 2.0 changes no type."""
        values = list(inputs)
        for index, kind in self._numbers if len(inputs) == len(self._graph.passed) else ():
            if type(values[index]) is not kind:
                name = (
                    getattr(self._graph.flow.nodes[self._graph.passed[index]], "name", "") or f"input {index}"
                )
                number = as_number(values[index], name)
                if number is None or NUMBER_KINDS.index(type(number)) > NUMBER_KINDS.index(kind):
                    raise InvalidArguments(f"{name} must be of type {kind.__name__}, not {number!r}")
                scalar_type(number)  # refuses an integer too large to convert
                values[index] = kind(number)
        return values

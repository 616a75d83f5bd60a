"""The compiled graph that a user executes, inspects and profiles."""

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
    """A kernel is one launch of a compiled graph."""

    node: int  # the number of the last node that it computes
    name: str  # its operations, such as "mul+relu"
    type: str  # the name of its implementation, such as "cpu:vector"
    engine: Engine
    nbytes: int  # the memory that it reads and writes
    source: Callable[[], str] = field(repr=False, compare=False)  # returns the generated code
    plan: Callable[[], str] = field(repr=False, compare=False)  # returns the program and the boxes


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


def _bind_graph(
    graph: Runnable, operands: Sequence[object], outs: Sequence[object], stream: object
) -> Callable[[], None]:
    """Return a function that runs a graph on these arrays.

    A device's copy of a captured NumPy array is replaced when the array changes, and is then bound again.
    """
    mirrors = {
        place: feed.function
        for place, feed in enumerate(graph.feeds)
        if feed and feed.function and not feed.operands
    }

    def bind() -> tuple[Sequence[object], Callable[[], None]]:
        arguments = graph.inspect(None, operands, outs)
        if len(arguments.values) - arguments.operand_count < len(graph.outputs):
            raise InvalidArguments("bind needs out=, with an array for each result")
        return arguments.values, graph.bind_call(arguments, stream)

    latest = bind()
    if not mirrors:
        return latest[1]

    def refresh_and_run() -> None:
        nonlocal latest
        values, run = latest
        if any(mirror() is not values[place] for place, mirror in mirrors.items()):
            _, run = latest = bind()
        run()

    return refresh_and_run


class CompiledGraph:
    """A compiled graph, as `Graph.compile` returns it, runs on inputs of any shapes and layouts that fit it.

    Any number of threads may execute it at once.
    """

    def __init__(self, graph: Runnable) -> None:
        self.engine = graph.engine
        self.profiling = False  # While this is true, each `execute` waits for its kernels and times them.
        self._graph = graph
        # The position of each number among the inputs of `execute`, and its kind: bool, int or float.
        self._number_kinds = [
            (position, number_kind(graph.flow.infos[node].dtype))
            for position, node in enumerate(graph.passed_inputs)
            if graph.flow.infos[node].is_scalar
        ]
        self._profiler = Profiler()
        # Until the next `execute`: the graph as last inferred, and its kernels if they have been made.
        self._reshaped: tuple[Dataflow, Executable | None] = graph.flow, None

    def _current_executable(self) -> Executable:
        """Return the executable for the inputs last given to `reshape` or `execute`."""
        graph = self._graph
        if graph.site.latest is not None:
            return graph.site.latest.executable()
        flow, executable = self._reshaped
        if executable is None:
            executable = graph.compile(flow, graph.output_descs(flow), checked_engine(self.engine))
            self._reshaped = flow, executable
        return executable

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels, in order, for the inputs last given to `reshape` or `execute`."""
        return _kernels(self._current_executable())

    def reshape(self, *inputs: MemoryDesc | Sequence[int]) -> list[MemoryDesc]:
        """Return the outputs' descriptors, given a descriptor or a shape for each tensor input.

        Nothing runs. An input that is given as a shape keeps its declared layout if it keeps its rank.
        """
        graph = self._graph
        specs = dict(graph.flow.inputs)
        tensors = [node for node in graph.passed_inputs if isinstance(specs[node], MemoryDesc)]
        if len(inputs) != len(tensors):
            raise InvalidArguments(f"the graph has {len(tensors)} tensor inputs, not {len(inputs)}")
        for node, given in zip(tensors, inputs, strict=True):
            declared = graph.flow.infos[node]
            if not isinstance(given, MemoryDesc):
                same_rank = len(MemoryDesc(given, declared.dtype).shape) == len(declared.shape)
                given = MemoryDesc(given, declared.dtype, declared.layout if same_rank else None)
            specs[node] = given
        flow = graph.infer(list(specs.values()))
        descs = graph.output_descs(flow)
        self._reshaped = flow, None
        graph.site.latest = None
        return graph.with_holes(descs)

    def execute(
        self, *inputs: TensorOrNumber, out: Array | Sequence[Array] | None = None, stream: object = None
    ) -> Any:
        """Run on an array or a number for each input. Return the output, or a tuple if there are several."""
        if not self.profiling and stream is None:
            result = self._graph.shortcuts.run(None, inputs, out)
            if result is not None:
                return result
            outputs = self._graph.run_shortcut(inputs, outs_of(out))
            if outputs is not None:
                return self._graph.as_return_value(outputs)
        started = time.perf_counter()
        arguments = self._graph.inspect(None, self._with_declared_kinds(inputs), outs_of(out))
        prepared = self._graph.prepare(None, arguments)
        events: list[Any] | None = [] if self.profiling else None  # a (start, end) pair for each launch
        results = prepared(arguments, stream, events)
        if events is not None:
            executable = prepared.executable()
            if executable.check:  # The first launch only checks the inputs, and is not among the kernels.
                events = events[1:]
            seconds = [end.seconds_since(start) for start, end in events]
            self._profiler.add(_kernels(executable), seconds, time.perf_counter() - started)
        return self._graph.as_return_value(results)

    def bind(
        self, *inputs: TensorOrNumber, out: Array | Sequence[Array] | None = None, stream: object = None
    ) -> Callable[[], None]:
        """Return a function of no arguments that does as `execute` would with these arguments.

        They are checked once, here, and kept alive. Each call runs on whatever the arrays hold at that time.
        It allocates no result, so `out` is needed unless the graph only writes its inputs.
        """
        outs = outs_of(out)
        run = _bind_graph(self._graph, self._with_declared_kinds(inputs), outs, stream)

        def bound() -> None:
            if self.profiling:
                self.execute(*inputs, out=outs, stream=stream)
            else:
                run()

        return bound

    def profile(self, reset: bool = False) -> Profile:
        """Return what was measured while `profiling` was on. With `reset`, start again from zero."""
        profile = self._profiler.summary()
        if reset:
            self._profiler = Profiler()
        return profile

    def __str__(self) -> str:
        plan = self._current_executable().plan
        flow = self._graph.flow.with_inputs(list[Any](plan.args[: plan.inputs]))
        lines = [flow.listing([node for node, _ in self._graph.outputs])]
        for number, kernel in enumerate(self.kernels):
            lines.append(f"kernel {number}: {kernel.name} by {kernel.type}, ends at %{kernel.node}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        summary = self._graph.flow.summary([node for node, _ in self._graph.outputs])
        return f"<compiled graph on {self.engine!r} {summary}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledGraph, (self._graph,)

    def _with_declared_kinds(self, inputs: Sequence[TensorOrNumber]) -> list[TensorOrNumber]:
        """Convert each number to the kind of its example, so that passing 2 for 2.0 changes no type."""
        values = list(inputs)
        if len(inputs) != len(self._graph.passed_inputs):  # `inspect` reports that.
            return values
        for position, kind in self._number_kinds:
            if type(values[position]) is kind:
                continue
            node = self._graph.flow.nodes[self._graph.passed_inputs[position]]
            name = getattr(node, "name", "") or f"input {position}"
            number = as_number(values[position], name)
            # A bool may widen to an int, and an int to a float, but no number may narrow.
            if number is None or NUMBER_KINDS.index(type(number)) > NUMBER_KINDS.index(kind):
                raise InvalidArguments(f"{name} must be of type {kind.__name__}, not {number!r}")
            scalar_type(number)  # This refuses an integer that is too large to convert.
            values[position] = kind(number)
        return values

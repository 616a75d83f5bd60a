"""`Graph`, with which a user builds a graph one operation at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..engines.engine import Engine, checked_engine, implementation_for_stage
from ..engines.factories import engine as engine_for
from ..memory.desc import MemoryDesc
from ..memory.dtypes import TypeName
from ..memory.errors import Error, InvalidArguments
from ..primitives.descriptors.attributes import checked_tensor
from ..primitives.graph.promotion import NUMBERS, as_number, scalar_type
from ..primitives.planning import planner
from ..primitives.planning.rewrites import plannable
from .compiled import CompiledGraph
from .symbols import Symbol
from .trace import Trace


def _values_in(result: Symbol | tuple[Symbol | None, ...]) -> list[Symbol]:
    """Return the values that a function returned, by themselves or in a tuple that may also hold None."""
    return [value for value in result if value is not None] if isinstance(result, tuple) else [result]


def _with_lists_unpacked(arguments: Iterable[object]) -> Iterator[object]:
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from argument
        else:
            yield argument


class Graph:
    """A graph collects operations on tensors and numbers, and compiles them to as few kernels as it can.

    Each operation rounds to its own type, so the results are those of the array functions called in turn.

    >>> import tilewise as tw
    >>> graph = Graph()
    >>> x = graph.input(tw.MemoryDesc((4, 8), "f32"), "x")
    >>> graph.output(graph.add(tw.eltwise, "relu", graph.add(tw.binary, "mul", x, 2.0)))
    >>> [kernel.name for kernel in graph.compile().kernels]
    ['mul+relu']
    """

    def __init__(self, engine: Engine | None = None) -> None:
        self.engine = None if engine is None else checked_engine(engine)
        self._trace = Trace(self)

    def input(self, desc: MemoryDesc, name: str = "") -> Symbol:
        """Add a tensor that is passed to `execute`. Its shape and layout there may differ from `desc`."""
        return self._trace.input(checked_tensor(desc, "an input"), name)

    def scalar(self, example: float = 0.0, name: str = "") -> Symbol:
        """Add a number that is passed to `execute`. It is a bool, an integer or a float, as `example` is."""
        if not isinstance(example, NUMBERS):
            raise InvalidArguments(f"example must be a number, not {example!r}")
        return self._trace.input(scalar_type(as_number(example, "example")), name)

    def supports(self, function: Callable[..., Any], *args: Any, **options: Any) -> bool:
        """Return whether the engine can fuse this call at all. Tensors may be given as descriptors."""
        return self._why_unsupported(function, args, options) is None

    def validate(self, function: Callable[..., Any], *args: Any, **options: Any) -> str | None:
        """Return why this call cannot be added to this graph, or None if it can. The graph is unchanged."""
        try:
            with self._trace.transaction(keep=False):
                self.add(function, *args, **options)
        except Error as error:
            return str(error)
        return self._why_unsupported(function, args, options)

    def add(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Add a call of an array function or a CustomKernel on values of this graph. Return its result."""
        if not callable(function):
            raise InvalidArguments(f"expected an array function such as tw.binary, not {function!r}")
        operands = _with_lists_unpacked((*args, *options.values()))
        if not any(isinstance(operand, Symbol) and operand.builder is self._trace for operand in operands):
            raise InvalidArguments("no operand is a value of this graph")
        with self._trace.transaction(keep=True):
            try:
                result = function(*args, **options)
            except TypeError as error:
                raise InvalidArguments(str(error)) from error
            for value in _values_in(result):
                self._trace.checked_value(value)  # This refuses anything that is not a value of this graph.
            return result

    def output(self, value: Symbol, dtype: TypeName | None = None, layout: str | None = None) -> None:
        """Make `value` the next result of `execute`, in another type or layout if one is given."""
        self._trace.output(value, dtype, layout)

    def compile(self, engine: Engine | None = None) -> CompiledGraph:
        """Compile the graph as it is now, for `engine`, or else the graph's own, or else the CPU."""
        if engine is None:
            engine = self.engine or engine_for("cpu")
        compiled = CompiledGraph(self._trace.snapshot(checked_engine(engine)))
        _ = compiled.kernels  # Asking for the kernels compiles them.
        return compiled

    def __str__(self) -> str:
        return self._trace.flow.listing([node for node, _ in self._trace.outputs])

    def __repr__(self) -> str:
        return f"<graph {self._trace.flow.summary([node for node, _ in self._trace.outputs])}>"

    def _why_unsupported(
        self, function: Callable[..., Any], args: Sequence[object], options: dict[str, object]
    ) -> str | None:
        """Plan a call by itself in a trial graph. Return why the engine cannot run it, or None if it can."""
        trial = Graph(self.engine)

        def to_trial(value: object) -> object:
            """Replace each value or descriptor in an argument by an input of the trial graph."""
            if isinstance(value, list | tuple):
                return type(value)(map(to_trial, value))
            if isinstance(value, Symbol):
                return trial._trace.input(value.info.dtype if value.is_number else value.desc)
            return trial.input(value) if isinstance(value, MemoryDesc) else value

        try:
            trial_args = [to_trial(value) for value in args]
            trial_options = {name: to_trial(value) for name, value in options.items()}
            result = trial.add(function, *trial_args, **trial_options)
            outputs = [(value.node, value.desc) for value in _values_in(result)]
            engine = self.engine or engine_for("cpu")
            graph = plannable(trial._trace.flow, outputs, engine.machine)
            for stage in planner.plan(graph.flow, graph.outputs).stages:
                if stage.custom is None:
                    implementation_for_stage(stage, engine)
        except Error as error:
            return str(error)
        return None

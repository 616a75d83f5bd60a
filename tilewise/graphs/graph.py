"""Graphs, built an operation at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..engines.engine import Engine, checked_engine, choose
from ..engines.factories import engine as engine_for
from ..memory.desc import MemoryDesc
from ..memory.dtypes import TypeName
from ..memory.errors import Error, InvalidArguments
from ..primitives.descriptors.attributes import tensor
from ..primitives.graph.promotion import NUMBERS, as_number, scalar_type
from ..primitives.planning import planner
from .compiled import CompiledGraph
from .symbols import Symbol
from .trace import Trace


def _several(result: Any) -> list[Any]:
    return [value for value in result if value is not None] if isinstance(result, tuple) else [result]


class Graph:
    """Operations on values, which compile to as few kernels as they can.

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
        """A tensor that is passed to `execute`. Its shape and layout there may differ from these."""
        return self._trace.input(tensor(desc, "an input"), name)

    def scalar(self, example: float = 0.0, name: str = "") -> Symbol:
        """A number that is passed to `execute`, of the same kind as `example`."""
        if not isinstance(example, NUMBERS):
            raise InvalidArguments(f"example must be a number, not {example!r}")
        return self._trace.input(scalar_type(as_number(example, "example")), name)

    def supports(self, function: Callable[..., Any], *args: Any, **options: Any) -> bool:
        """Whether the engine can fuse this call at all. Tensors may be given as descriptors."""
        return self._unsupported(function, args, options) is None

    def validate(self, function: Callable[..., Any], *args: Any, **options: Any) -> str | None:
        """Why this call cannot be added to this graph, or None if it can. The graph is left unchanged."""
        try:
            with self._trace.transaction(keep=False):
                self.add(function, *args, **options)
        except Error as error:
            return str(error)
        return self._unsupported(function, args, options)

    def add(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Add a call of an array function or a CustomKernel on values of this graph."""
        if not callable(function):
            raise InvalidArguments(f"expected an array function such as tw.binary, not {function!r}")
        values = [
            x for arg in (*args, *options.values()) for x in (arg if isinstance(arg, list | tuple) else [arg])
        ]
        if not any(isinstance(value, Symbol) and value.builder is self._trace for value in values):
            raise InvalidArguments("no operand is a value of this graph")
        with self._trace.transaction(keep=True):
            try:
                result = function(*args, **options)
            except TypeError as error:
                raise InvalidArguments(str(error)) from error
            for value in _several(result):
                self._trace.own(value)
            return result

    def output(self, value: Symbol, dtype: TypeName | None = None, layout: str | None = None) -> None:
        """Make `value` the next result."""
        self._trace.output(value, dtype, layout)

    def compile(self, engine: Engine | None = None) -> CompiledGraph:
        """Compile the graph as it is now, for `engine`, or else the graph's own, or else the CPU."""
        chosen = checked_engine(self.engine or engine_for("cpu") if engine is None else engine)
        compiled = CompiledGraph(self._trace.snapshot(chosen))
        _ = compiled.kernels  # which compiles them
        return compiled

    def __str__(self) -> str:
        return self._trace.flow.listing([node for node, _ in self._trace.outputs])

    def __repr__(self) -> str:
        return f"<graph {self._trace.flow.summary([node for node, _ in self._trace.outputs])}>"

    def _unsupported(self, function: Any, args: Sequence[Any], options: dict[str, Any]) -> str | None:
        trial = Graph(self.engine)

        def stand_in(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(stand_in, value))
            if isinstance(value, Symbol):
                return trial._trace.input(value.info.dtype if value.is_number else value.desc)
            return trial.input(value) if isinstance(value, MemoryDesc) else value

        try:
            result = trial.add(function, *map(stand_in, args), **{k: stand_in(v) for k, v in options.items()})
            for stage in planner.plan(
                trial._trace.flow, [(value.node, value.desc) for value in _several(result)]
            ).stages:
                if stage.custom is None:
                    choose(stage, self.engine or engine_for("cpu"))
        except Error as error:
            return str(error)
        return None

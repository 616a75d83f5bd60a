"""A trace is the graph that a user's code is building, with the source of each input and the list of outputs.

The caller passes some inputs. Each other input has a **feed**, which supplies it at every call: a constant, a
captured array, or a number that Python computes from other numbers. While `lambda x, n: x * (n + 1)` is
traced, `x` and `n` are passed, 1 is fed as a constant, and `n + 1` is fed as a function of those two.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ..engines.backend import Backend
from ..engines.calls.arguments import Arguments, ImplicitOperand, operand_names_of
from ..engines.engine import Engine
from ..functions.calling import result_options
from ..memory.dlpack import HOST
from ..memory.dtypes import DataType, TypeName
from ..memory.errors import GradientNeeded, InvalidArguments
from ..primitives.descriptors.operations import MAX_INPUTS
from ..primitives.graph.node import InputSpec, Node
from ..primitives.graph.promotion import NUMBERS, number_kind, scalar_type
from ..primitives.ops import GraphBuilder, GraphValue
from ..primitives.ops.results import DEFAULT_RESULT, ResultOptions, resolve_destination
from .mirror import Mirror
from .runnable import Runnable
from .symbols import Symbol
from .writes import ViewLink, refuse_stale
from .writing import WritingRunnable

MAX_OPERATIONS = 10_000


class OuterTracer(Protocol):
    """Another library's tracer, under which a trace is built. Its sizes are `Size`s within the trace."""

    def owns(self, operand: object) -> bool:
        """Return whether an operand is one of its tensors or symbolic numbers."""

    def spec_of(self, operand: Any) -> InputSpec:
        """Describe one of those."""

    def size(self, number: Any) -> Any:
        """Return the `Size` for one of its symbolic integers, and any other integer as it is."""

    def in_symbols(self, tree: Any) -> Any:
        """Return a shape with its own symbolic integers, which are what a user's code must see."""


class Trace(GraphBuilder[Symbol]):
    """A trace is the builder behind a `Graph`, a fused function and a region of `jit`."""

    value_class = Symbol

    def __init__(
        self,
        graph: object = None,
        min_compute_type: DataType | None = None,
        engine: Backend | None = None,
        outer: OuterTracer | None = None,
    ) -> None:
        super().__init__(min_compute_type)
        self.graph = graph  # the user's `Graph`, if there is one
        self._engine = engine  # where a fused function's arguments are, if that is known
        self.outer = outer
        self.feeds: dict[int, ImplicitOperand | None] = {}  # by input node; None if the caller passes it
        self.outputs: list[tuple[int, ResultOptions]] = []
        self.holes: list[int] = []  # the places of a function's results that are None
        self.saw_shapes = False  # whether what was built may depend on more than ranks and types
        self.written_inputs: dict[int, int] = {}  # the latest value of each input that a scatter has written
        self._returned_inputs: dict[int, int] = {}  # for each output that is such an input itself, its node
        self.rebind_count = 0
        # What each symbol was before it was rebound. This is None outside any transaction.
        self._undo_log: list[tuple[Symbol, int, ViewLink | None]] | None = None
        self._operation_count = 0
        self._is_inside_operation = False

    def input(self, spec: InputSpec, name: str = "", feed: ImplicitOperand | None = None) -> Symbol:
        if len(self.feeds) >= 2 * MAX_INPUTS:
            raise InvalidArguments(f"a graph is limited to {MAX_INPUTS} tensors and as many numbers")
        if not isinstance(name, str):
            raise InvalidArguments(f"name must be a string, not {name!r}")
        value = super().input(spec, name)
        value.input_node = value.node
        self.feeds[value.node] = feed
        return value

    def checked_value(self, value: object) -> Symbol:
        symbol = super().checked_value(value)
        if self.rebind_count:
            refuse_stale(symbol)
        return symbol

    def rebind(self, symbol: Symbol, node: int, link: ViewLink | None) -> None:
        """Give a symbol another value, as a write does. This must be done within a transaction."""
        assert self._undo_log is not None
        self._undo_log.append((symbol, symbol.node, symbol.link))
        symbol.node, symbol.link = node, link
        self.rebind_count += 1

    def _add_constant(self, number: float) -> Symbol:
        return self.input(scalar_type(number), repr(number), ImplicitOperand(number))

    def value_of(self, operand: object) -> Symbol:
        """Return an operand as a value of this graph. An array from outside becomes a constant input too."""
        if isinstance(operand, (GraphValue, *NUMBERS)):
            return super().value_of(operand)
        key = f"object {id(operand)}"  # The feed keeps it alive.
        if key not in self._constants:
            self._constants[key] = self.input(
                self._spec_of(operand), "constant", ImplicitOperand(operand)
            ).node
        symbol = Symbol(self, self._constants[key])
        symbol.input_node = symbol.node
        return symbol

    def _spec_of(self, captured: Any) -> InputSpec:
        if self.outer is not None and self.outer.owns(captured):
            return self.outer.spec_of(captured)
        try:
            (desc,), _ = Arguments([captured], (), operand_names_of("a constant")).describe()
        except GradientNeeded:  # Whatever runs the graph records that gradient, or else refuses the tensor.
            return self._spec_of(captured.detach())
        return desc

    def derived_number(self, function: Callable[..., Any], operands: Sequence[object]) -> Symbol:
        """Return an input that Python computes at each call, by applying `function` to other numbers."""
        values = list(map(self.value_of, operands))
        try:  # Applying the function to ones shows whether it returns a bool, an integer or a float.
            example = function(*(number_kind(value.info.dtype)(1) for value in values))
        except TypeError as error:
            raise InvalidArguments(str(error)) from error
        feed = ImplicitOperand(None, function, tuple(value.node for value in values))
        return self.input(scalar_type(example), getattr(function, "__name__", "checked"), feed)

    def add(self, node: Node, *operands: object) -> Symbol:
        if self._is_inside_operation:
            return super().add(node, *operands)
        return self.apply(functools.partial(self.add, node), operands)

    def apply(self, operation: Callable[..., Any], operands: Sequence[object]) -> Any:
        """Return `operation(*operands)`, with each operand as a value of this graph.

        The whole counts as one operation towards the limit, and adds all its nodes or none.
        """
        with self.transaction(keep=True):
            if self._operation_count >= MAX_OPERATIONS:
                raise InvalidArguments(f"a graph is limited to {MAX_OPERATIONS} operations")
            self._operation_count += 1
            self._is_inside_operation = True
            try:
                return operation(*map(self.value_of, operands))
            finally:
                self._is_inside_operation = False

    def output(self, value: object, dtype: TypeName | None, layout: str | None) -> None:
        """Make a value of this graph the next output."""
        symbol = self.checked_value(value)
        wanted = result_options(dtype, layout)
        resolve_destination(wanted, symbol.info)  # This refuses a layout that does not fit.
        if wanted == DEFAULT_RESULT and symbol.is_written_view:
            raise InvalidArguments(
                "returning the view that was scattered into would copy all of it; "
                "return the argument itself, nothing, or a copy()"
            )
        if wanted == DEFAULT_RESULT and symbol.input_node in self.written_inputs:
            self._returned_inputs[len(self.outputs)] = symbol.input_node
        self.outputs.append((symbol.node, wanted))

    def snapshot(self, engine: Engine | None, updates: Mapping[int, int] = {}) -> Runnable:
        """Return the graph as it is now, ready to run. For `engine` and `updates`, see `Runnable`."""
        if self.written_inputs:
            return self._writing_snapshot(engine)
        if not self.outputs:
            raise InvalidArguments("the graph has no output; mark one with output()")
        feeds = self._feeds_by_place(engine or self._engine)
        return Runnable(copy.copy(self.flow), feeds, list(self.outputs), engine, tuple(self.holes), updates)

    def _writing_snapshot(self, engine: Engine | None) -> WritingRunnable:
        """Return a graph whose first outputs are the inputs that it writes."""
        written = list(self.written_inputs)
        outputs = [(node, DEFAULT_RESULT) for node in self.written_inputs.values()]
        returned: list[int | None] = []
        for position, (node, wanted) in enumerate(self.outputs):
            # In a `Graph`, an input may have been written again since it was made an output.
            input_node = self._returned_inputs.get(position, -1)
            if self.written_inputs.get(input_node) == node:
                returned.append(written.index(input_node))
            else:
                returned.append(len(outputs))
                outputs.append((node, wanted))
        for place in self.holes:
            returned.insert(place, None)
        updates = {output: list(self.feeds).index(node) for output, node in enumerate(written)}
        feeds = self._feeds_by_place(engine or self._engine)
        return WritingRunnable(copy.copy(self.flow), feeds, outputs, engine, tuple(returned), updates)

    def _feeds_by_place(self, engine: Backend | None) -> list[ImplicitOperand | None]:
        """Return the feeds as a call takes them: they name their operands by place among the inputs."""
        places = {node: place for place, node in enumerate(self.feeds)}
        feeds: list[ImplicitOperand | None] = []
        for feed in self.feeds.values():
            if feed is None:
                feeds.append(None)
            elif type(feed.value) is np.ndarray and engine and not engine.reaches(HOST):
                # The engine cannot read a captured NumPy array, so it is fed a copy.
                feeds.append(ImplicitOperand(None, functools.partial(Mirror(engine), feed.value)))
            else:
                feeds.append(feed._replace(operands=tuple(places[node] for node in feed.operands)))
        return feeds

    @contextlib.contextmanager
    def transaction(self, keep: bool) -> Iterator[None]:
        """Undo what the block adds if it raises, or if it is not to be kept."""
        node_count = len(self.flow.nodes)
        constant_count = len(self._constants)
        composite_count = len(self.composite_calls)
        operation_count = self._operation_count
        written_inputs = self.written_inputs.copy()
        outer_log, undo_log = self._undo_log, list[tuple[Symbol, int, ViewLink | None]]()
        self._undo_log = undo_log
        is_kept = False
        try:
            yield
            is_kept = keep
        finally:
            self._undo_log = outer_log
            if is_kept and outer_log is not None:
                outer_log += undo_log
            if not is_kept:
                for symbol, old_node, link in reversed(undo_log):
                    symbol.node, symbol.link = old_node, link
                self.written_inputs = written_inputs
                for node in range(node_count, len(self.flow.nodes)):
                    self.feeds.pop(node, None)
                while len(self._constants) > constant_count:
                    self._constants.popitem()
                self.flow.truncate(node_count)
                del self.composite_calls[composite_count:]
                self._operation_count = operation_count
                self.saw_shapes = True  # A user's code may catch the error, and so learn about a shape.

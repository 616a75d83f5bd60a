"""The graph that a user's code builds, with what it must be passed and what it gives."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..engines.backend import Backend
from ..engines.calls.arguments import Arguments, ImplicitOperand, named
from ..engines.engine import Engine
from ..functions.calling import destination
from ..memory.dlpack import HOST
from ..memory.dtypes import DataType
from ..memory.errors import InvalidArguments
from ..primitives.descriptors.operations import MAX_INPUTS
from ..primitives.graph.node import Node, Spec
from ..primitives.graph.promotion import NUMBERS, number_kind, scalar_type
from ..primitives.ops import GraphBuilder, GraphValue
from ..primitives.ops.results import ResultOptions, resolve
from .mirror import Mirror
from .runnable import Runnable
from .symbols import Symbol

MAX_OPERATIONS = 10_000


class Trace(GraphBuilder[Symbol]):
    """The builder behind a `Graph`, a fused function and a region of `jit`."""

    value_class = Symbol

    def __init__(
        self, graph: object = None, carry: DataType | None = None, home: Backend | None = None
    ) -> None:
        super().__init__(carry)
        self.graph = graph  # the user's `Graph`, if there is one
        self.home = home  # the engine of a function's arguments
        self.feeds: dict[int, ImplicitOperand | None] = {}  # for each input, None if the caller passes it
        self.outputs: list[tuple[int, ResultOptions]] = []
        self.holes: list[int] = []  # the places of a function's results that are None
        self.saw_shapes = False  # whether what was built may depend on more than ranks and types
        self._operations = 0
        self._is_inside_operation = False

    def input(self, spec: Spec, name: str = "", feed: ImplicitOperand | None = None) -> Symbol:
        if len(self.feeds) >= 2 * MAX_INPUTS:
            raise InvalidArguments(f"a graph is limited to {MAX_INPUTS} tensors and as many numbers")
        if not isinstance(name, str):
            raise InvalidArguments(f"name must be a string, not {name!r}")
        value = super().input(spec, name)
        self.feeds[value.node] = feed
        return value

    def _add_constant(self, number: float) -> Symbol:
        return self.input(scalar_type(number), repr(number), ImplicitOperand(number))

    def value_of(self, operand: Any) -> Symbol:
        """Return an operand as a value of this graph. An array from outside becomes a constant input too."""
        if isinstance(operand, (GraphValue, *NUMBERS)):
            return super().value_of(operand)
        (desc,), _ = Arguments([operand], (), named("a constant")).describe()
        return self.input(desc, "constant", ImplicitOperand(operand))

    def derived(self, function: Callable[..., Any], operands: Sequence[Any]) -> Symbol:
        """Return a number that Python computes from other numbers at each call."""
        values = list(map(self.value_of, operands))
        try:
            example = function(*(number_kind(value.info.dtype)(1) for value in values))
        except TypeError as error:
            raise InvalidArguments(str(error)) from error
        feed = ImplicitOperand(None, function, tuple(value.node for value in values))
        return self.input(scalar_type(example), getattr(function, "__name__", "checked"), feed)

    def add(self, node: Node, *operands: Any) -> Symbol:
        if self._is_inside_operation:
            return super().add(node, *operands)
        return self.apply(functools.partial(self.add, node), operands)

    def apply(self, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Return `operation(*values)`. It counts as one operation, and adds all its nodes or none."""
        with self.transaction(keep=True):
            if self._operations >= MAX_OPERATIONS:
                raise InvalidArguments(f"a graph is limited to {MAX_OPERATIONS} operations")
            self._operations += 1
            self._is_inside_operation = True
            try:
                return operation(*map(self.value_of, operands))
            finally:
                self._is_inside_operation = False

    def output(self, value: Any, dtype: Any, layout: Any) -> None:
        value, wanted = self.own(value), destination(dtype, layout)
        resolve(wanted, value.info)  # which refuses a layout that does not fit
        self.outputs.append((value.node, wanted))

    def snapshot(self, engine: Engine | None, updates: Mapping[int, int] = {}) -> Runnable:
        """Return the graph as it is now, ready to run. For `updates`, see `Runnable`."""
        if not self.outputs:
            raise InvalidArguments("the graph has no output; mark one with output()")
        home, places = engine or self.home, {node: place for place, node in enumerate(self.feeds)}
        feeds: list[ImplicitOperand | None] = []
        for feed in self.feeds.values():
            if feed is None:
                feeds.append(None)
            elif type(feed.value) is np.ndarray and home and not home.reaches(HOST):
                feeds.append(ImplicitOperand(None, functools.partial(Mirror(home), feed.value)))
            else:
                feeds.append(feed._replace(operands=tuple(places[node] for node in feed.operands)))
        return Runnable(copy.copy(self.flow), feeds, list(self.outputs), engine, tuple(self.holes), updates)

    @contextlib.contextmanager
    def transaction(self, keep: bool) -> Iterator[None]:
        """Undo what the block adds if it raises, or if it is not to be kept."""
        nodes, constants, operations = len(self.flow.nodes), len(self._constants), self._operations
        is_kept = False
        try:
            yield
            is_kept = keep
        finally:
            if not is_kept:
                for node in range(nodes, len(self.flow.nodes)):
                    self.feeds.pop(node, None)
                while len(self._constants) > constants:
                    self._constants.popitem()
                self.flow.truncate(nodes)
                self._operations = operations
                self.saw_shapes = True  # A user's code may catch the error, and so learn about a shape.

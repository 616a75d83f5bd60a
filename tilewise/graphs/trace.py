"""A graph under construction, as its values and the tracer see it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..engines.backend import Backend
from ..engines.calls.arguments import Arguments, Feed, named
from ..engines.engine import Engine
from ..functions.calling import destination
from ..memory.dlpack import HOST
from ..memory.dtypes import DataType
from ..memory.errors import InvalidArguments
from ..primitives.descriptors.attributes import NUMBERS, as_number
from ..primitives.descriptors.operation import Wanted, resolve
from ..primitives.descriptors.operations import MAX_INPUTS
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.node import Node, Spec
from ..primitives.graph.pointwise import Pointwise, add_pointwise
from ..primitives.graph.promotion import number_kind, scalar_type
from .mirror import Mirror
from .runnable import Runnable
from .symbols import Symbol

MAX_NODES = 10_000


class Trace:
    def __init__(
        self, graph: object = None, carry: DataType | None = None, home: Backend | None = None
    ) -> None:
        self.graph, self.carry = graph, carry  # with `carry`, values are not narrowed, as in `fuse`
        self.home = home  # the engine of a function's arguments
        self.flow = Dataflow()
        self.feeds: dict[int, Feed | None] = {}  # by node; a function's operands are nodes too
        self.outputs: list[tuple[int, Wanted]] = []
        self.holes: list[int] = []  # the results of a function that are None
        self.operations = 0
        self.saw_shapes = False  # whether what was built may depend on more than ranks and types
        self._constants: dict[str, int] = {}

    def feed(self, spec: Spec, name: str = "", feed: Feed | None = None) -> Symbol:
        if len(self.feeds) >= 2 * MAX_INPUTS:
            raise InvalidArguments(f"a graph is limited to {MAX_INPUTS} tensors and as many numbers")
        if not isinstance(name, str):
            raise InvalidArguments(f"name must be a string, not {name!r}")
        node = self.flow.input(spec, name)
        self.feeds[node] = feed
        return Symbol(self, node)

    def own(self, value: Any) -> int:
        if not isinstance(value, Symbol) or value.trace is not self:
            raise InvalidArguments(f"{value!r:.80} is not a value of this graph")
        return value.node

    def node_of(self, value: Any) -> int:
        """The node of a value. A number or an array from outside becomes a constant input."""
        if isinstance(value, Symbol):
            return self.own(value)
        if not isinstance(value, NUMBERS):
            (desc,), _ = Arguments([value], (), named("a constant")).describe()
            return self.feed(desc, "constant", Feed(value)).node
        number = as_number(value)
        if (name := repr(number)) not in self._constants:
            self._constants[name] = self.feed(scalar_type(number), name, Feed(number)).node
        return self._constants[name]

    def derived(self, function: Callable[..., Any], operands: Sequence[Any]) -> Symbol:
        """A number that Python computes from other numbers at each call."""
        nodes = tuple(map(self.node_of, operands))
        try:
            example = function(*(number_kind(self.flow.infos[node].dtype)(1) for node in nodes))
        except TypeError as error:
            raise InvalidArguments(str(error)) from error
        return self.feed(
            scalar_type(example), getattr(function, "__name__", "checked"), Feed(None, function, nodes)
        )

    def append(self, add: Callable[[list[int]], int], operands: Sequence[Any]) -> Symbol:
        """One operation, which `add` makes from the operands' nodes."""
        with self.transaction(keep=True):
            if self.operations >= MAX_NODES:
                raise InvalidArguments(f"a graph is limited to {MAX_NODES} operations")
            self.operations += 1
            return Symbol(self, add(list(map(self.node_of, operands))))

    def note(self, node: Node, operands: Sequence[Any]) -> Symbol:
        return self.append(lambda inputs: self.flow.add(node, *inputs), operands)

    def apply(self, make: Callable[[int], Pointwise], operands: Sequence[Any], wanted: Wanted) -> Symbol:
        def add(inputs: list[int]) -> int:
            node = make(len(self.flow.infos[inputs[0]].shape))
            if wanted.layout not in (None, "any"):
                node = dataclasses.replace(node, layout=wanted.layout)
            return add_pointwise(self.flow, node, inputs, wanted.dtype, self.carry)

        return self.append(add, operands)

    def extend(self, add: Callable[[Dataflow, int], Sequence[int]], value: Symbol) -> list[Symbol]:
        """One operation with several results."""
        nodes: list[int] = []

        def first(inputs: list[int]) -> int:
            nodes.extend(add(self.flow, *inputs))
            return nodes[0]

        self.append(first, [value])
        return [Symbol(self, node) for node in nodes]

    def output(self, value: Any, dtype: Any, layout: Any) -> None:
        node, wanted = self.own(value), destination(dtype, layout)
        resolve(wanted, self.flow.infos[node])
        self.outputs.append((node, wanted))

    def snapshot(self, engine: Engine | None, updates: Mapping[int, int] = {}) -> Runnable:
        if not self.outputs:
            raise InvalidArguments("the graph has no output; mark one with output()")
        places = {node: place for place, node in enumerate(self.feeds)}
        feeds = [f and f._replace(operands=tuple(places[n] for n in f.operands)) for f in self.feeds.values()]
        if (home := engine or self.home) and not home.reaches(HOST):
            feeds = [
                Feed(None, functools.partial(Mirror(home), f.value))
                if f and type(f.value) is np.ndarray
                else f
                for f in feeds
            ]
        return Runnable(copy.copy(self.flow), feeds, list(self.outputs), engine, tuple(self.holes), updates)

    @contextlib.contextmanager
    def transaction(self, keep: bool) -> Iterator[None]:
        nodes, constants, operations = len(self.flow.nodes), len(self._constants), self.operations
        done = False
        try:
            yield
            done = keep
        finally:
            if not done:
                for node in range(nodes, len(self.flow.nodes)):
                    self.feeds.pop(node, None)
                while len(self._constants) > constants:
                    self._constants.popitem()
                self.flow.truncate(nodes)
                self.operations, self.saw_shapes = operations, True  # an error that is caught tells of shapes

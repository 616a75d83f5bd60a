"""The calls that keys stand for, which the custom operations run, describe and differentiate.

A key's data names one of four kinds of call: an array function, a fused function's stored graph, the
gradient of another call, or a fused function itself (`python_calls.py`). Every backward pass comes from
`graphs/autograd.py`, as it does for an eager call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..engines.calls.arguments import with_implicit_operands
from ..engines.calls.cache import Cache
from ..engines.calls.compiled import outs_of
from ..functions import calling
from ..graphs.autograd import DifferentiableGraph, FedGraph, array_function_graph, trace_array_function
from ..graphs.keys import from_data, read_key, reading_a_key, to_data, write_key
from ..graphs.stored import trace_from_data
from ..graphs.trace import Trace
from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives.graph.node import input_info
from .symbols import SymbolTable

ResultPresence = tuple[bool, ...] | None  # which of a tuple of results are not None; None for a lone result


class GraphRun(NamedTuple):
    """The graph that a call ran, and what it ran on."""

    graph: DifferentiableGraph
    inputs: Sequence[Any]
    places: Sequence[int | None]  # of each operand of the call among the inputs, or None if it is not one


def _passed_places(graph: FedGraph) -> list[int | None]:
    return [place for place, feed in enumerate(graph.feeds) if feed is None]


def presence_of(trace: Trace, is_single: bool) -> ResultPresence:
    count = len(trace.outputs) + len(trace.holes)
    return None if is_single else tuple(place not in trace.holes for place in range(count))


def with_absent_results(results: Sequence[Any], presence: ResultPresence) -> Any:
    """Return tensors as the function does: one by itself, or a tuple with None for each absent result."""
    if presence is None:
        return results[0]
    remaining = iter(results)
    return tuple([next(remaining) if is_present else None for is_present in presence])


class RecordedCall:
    """A recorded call is what a key stands for. Its operands are tensors and numbers."""

    presence: ResultPresence = None  # of its latest results
    has_ticket = False  # whether a ticket follows its results; see `python_calls.py`
    needs_python = False  # whether replaying its kernels would not do what running it does

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        """Do the call on real tensors, and return what the function does."""
        raise NotImplementedError

    def trace(self, operands: Sequence[Any], table: SymbolTable) -> tuple[Trace, bool]:
        """Return the call's trace for a tracer's operands, and whether it gives one array, not a tuple."""
        raise NotImplementedError

    def graph_run(self, operands: Sequence[Any]) -> GraphRun:
        """Return what the backward pass of an earlier call needs. Its ticket follows its operands."""
        raise NotImplementedError

    def check_writing(self, operands: Sequence[Any]) -> None:
        """Raise an error if a call with `out=` must not be recorded."""

    def describe(self, operands: Sequence[Any], table: SymbolTable) -> list[MemoryDesc]:
        """Return the descriptor of each result that is not None."""
        trace, is_single = self.trace(operands, table)
        self.presence = presence_of(trace, is_single)
        return trace.snapshot(None).output_descs(trace.flow)


class ArrayFunctionCall(RecordedCall):
    """A call of an array function, whose key has its head. The operands of a scatter lack `dst`."""

    def __init__(self, data: dict[str, Any]) -> None:
        function = calling.FUNCTIONS[data["name"]]
        options = [data["options"][keyword] for keyword in function.option_keywords]
        self._head = from_data([data["name"], data["dtype"], data["layout"], data["operands"], *options])
        self._writes_first_operand = function.write_in_graph is not None

    @staticmethod
    def key_of(head: calling.Head) -> str:
        name, dtype, layout, operand_names, *options = to_data(head)
        keywords = calling.FUNCTIONS[name].option_keywords
        data = {"call": "function", "name": name, "dtype": dtype, "layout": layout, "operands": operand_names}
        return write_key(data | {"options": dict(zip(keywords, options, strict=True))})

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        return calling.run(self._head, (out, *operands) if self._writes_first_operand else operands, out)

    def trace(self, operands: Sequence[Any], table: SymbolTable) -> tuple[Trace, bool]:
        return trace_array_function(self._head, list(map(table.spec_of, operands)))

    def graph_run(self, operands: Sequence[Any]) -> GraphRun:
        graph = array_function_graph(self._head, operands)
        return GraphRun(graph, with_implicit_operands(operands, graph.feeds), _passed_places(graph))


class StoredGraphCall(RecordedCall):
    """A call of a fused function's trace, which its key holds.

    The operands are the trace's passed inputs, and then the sizes that its nodes take from dynamic shapes.
    """

    def __init__(self, data: dict[str, Any]) -> None:
        self._name, self._data = data["name"], data["trace"]
        # For each passed input, the extents that it must have, with None for any. A number has no list.
        self._shapes: list[list[int | None] | None] = data["shapes"]
        self.presence = from_data(data["presence"])
        self._graphs = Cache[FedGraph]()  # by sizes

    def _check_shapes(self, operands: Sequence[Any]) -> None:
        for operand, recorded in zip(operands, self._shapes, strict=False):
            if recorded is None:
                continue
            shape = operand.shape
            if len(shape) != len(recorded) or any(
                wanted is not None and extent != wanted
                for extent, wanted in zip(shape, recorded, strict=True)
            ):
                raise InvalidArguments(
                    f"{self._name} was recorded for the shape {tuple(recorded)}, but is given {tuple(shape)}"
                )

    def trace(self, operands: Sequence[Any], table: SymbolTable) -> tuple[Trace, bool]:
        count = len(self._shapes)
        specs, sizes = list(map(table.spec_of, operands[:count])), list(map(table.size, operands[count:]))
        with reading_a_key():
            self._check_shapes(operands)
            return trace_from_data(self._data, specs, sizes), self.presence is None

    def graph_run(self, operands: Sequence[Any]) -> GraphRun:
        count = len(self._shapes)
        sizes = tuple(operands[count:])
        graph = self._graphs.get(sizes)
        if graph is None:
            trace, _ = self.trace(operands, SymbolTable(None))
            with reading_a_key():
                graph = self._graphs.add(sizes, FedGraph(trace))
        self._check_shapes(operands)
        inputs = with_implicit_operands(operands[:count], graph.feeds)
        return GraphRun(graph, inputs, _passed_places(graph) + [None] * len(sizes))

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        graph, inputs, _ = self.graph_run(operands)
        outs = outs_of(out)
        if outs and tuple(target is not None for target in outs) != (self.presence or (True,)):
            raise InvalidArguments(f"{self._name}: out must have one array for each result that is not None")
        results = graph.run(inputs, [target for target in outs if target is not None])
        return with_absent_results(results, self.presence)


class GradientCall(RecordedCall):
    """The backward pass of another call, which gives the gradient of each of its wanted operands.

    It takes that call's operands and its ticket, and then the gradient of each result that has one.
    """

    def __init__(self, data: dict[str, Any]) -> None:
        self._forward = look_up(data["of"])
        self._wanted: list[int] = data["wanted"]  # positions among the operands
        self._has_diff_dst = tuple(map(bool, data["given"]))
        self.needs_python = self._forward.needs_python

    @staticmethod
    def key_of(forward_key: str, wanted: Sequence[int], has_diff_dst: Sequence[bool]) -> str:
        return write_key({"call": "gradient", "wanted": wanted, "given": has_diff_dst, "of": forward_key})

    def describe(self, operands: Sequence[Any], table: SymbolTable) -> list[MemoryDesc]:
        return [input_info(table.spec_of(operands[position])).desc for position in self._wanted]

    def _backward(self, forward: GraphRun, diff_dsts: Sequence[Any]) -> GraphRun:
        """Return the backward pass, given a gradient or None for each result."""
        wanted_places = [forward.places[position] for position in self._wanted]
        is_wanted = tuple(place in wanted_places for place in range(len(forward.inputs)))
        graph = forward.graph.backward(forward.inputs, is_wanted, tuple(x is not None for x in diff_dsts))
        passed = [*forward.inputs, *(x for x in diff_dsts if x is not None)]
        places = [*forward.places, *range(len(forward.inputs), len(passed))]
        return GraphRun(graph, with_implicit_operands(passed, graph.feeds), places)

    def _split(self, operands: Sequence[Any]) -> tuple[GraphRun, list[Any]]:
        """Return the run of the forward call, and a gradient or None for each of its results."""
        count = len(operands) - sum(self._has_diff_dst)
        given = iter(operands[count:])
        diff_dsts = [next(given) if is_given else None for is_given in self._has_diff_dst]
        return self._forward.graph_run(operands[:count]), diff_dsts

    def graph_run(self, operands: Sequence[Any]) -> GraphRun:
        forward, diff_dsts = self._split(operands)
        order = self._in_order_of_operands(range(len(self._wanted)), forward)
        if list(order) != sorted(order):
            raise Unimplemented("the gradients of these captured parameters cannot be differentiated again")
        return self._backward(forward, diff_dsts)

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        forward, diff_dsts = self._split(operands)
        try:
            graph, inputs, _ = self._backward(forward, diff_dsts)
        except InvalidArguments:
            # Where autograd has no gradient for a result, a compiled backward pass has zeros. Those must not
            # reach an operation that has no gradient.
            diff_dsts = [x if x is not None and x.any() else None for x in diff_dsts]
            graph, inputs, _ = self._backward(forward, diff_dsts)
        return self._in_order_of_operands(graph.run(inputs), forward)

    def _in_order_of_operands(self, gradients: Sequence[Any], forward: GraphRun) -> tuple[Any, ...]:
        """Sort gradients that are in the order of the graph's inputs."""
        places: list[Any] = [forward.places[position] for position in self._wanted]
        by_place = dict(zip(sorted(places), gradients, strict=True))
        return tuple(by_place[place] for place in places)


_KINDS: dict[str, Any] = {
    "function": ArrayFunctionCall,
    "graph": StoredGraphCall,
    "gradient": GradientCall,
    "python": lambda data: from_data(data["function"]),
}
_calls: dict[str, RecordedCall] = {}


def look_up(key: str) -> RecordedCall:
    """Return the call that a key stands for."""
    call = _calls.get(key)
    if call is None:
        with reading_a_key():
            data = read_key(key)
            call = _calls[key] = _KINDS[data["call"]](data)
    return call

"""Records a call of an array function or a fused function in PyTorch's autograd.

The backward pass comes from the graph that ran, and is given the very operands that it ran on, captured ones
included. The user's function is not run again, as what it reads may have changed by then.

Importing this module does not import PyTorch.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..engines.calls.arguments import with_implicit_operands
from ..engines.calls.cache import Cache, Entry
from ..functions import calling
from ..functions.elementwise import reorder
from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments
from ..memory.lazy import cached_property
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.node import InputSpec
from ..primitives.graph.promotion import NUMBERS, spec_of
from .runnable import Runnable
from .symbols import Symbol
from .trace import OuterTracer, Trace

Flags = tuple[bool, ...]


class DifferentiableGraph(Entry):
    """A differentiable graph is a trace with all its inputs passed. It adds backward passes on demand.

    It holds none of the values that the trace captured, so equal traces can share one.
    """

    def __init__(self, trace: Trace, snapshot: Runnable) -> None:
        self._flow = snapshot.flow
        self._composite_calls = list(trace.composite_calls)
        self._min_compute_type = trace.min_compute_type
        self._outputs = list(trace.outputs)
        self._backward_passes = Cache[FedGraph]()

    @cached_property
    def forward(self) -> Runnable:
        return Runnable(self._flow, [None] * len(self._flow.inputs), self._outputs, None)

    def run(self, operands: Sequence[Any], outs: Sequence[Any] = ()) -> Sequence[Any]:
        results = self.forward.run(operands, outs)
        return results if len(self._outputs) > 1 else [results]

    def backward(self, operands: Sequence[Any], is_wanted: Flags, has_diff_dst: Flags) -> FedGraph:
        """Return the graph of the wanted inputs' gradients, for a call that had these operands.

        It takes this graph's inputs, and then the gradient of each output that has one.
        """
        key: Hashable = is_wanted, has_diff_dst
        if graph := self._backward_passes.get(key):
            return graph
        arguments = self.forward.inspect(None, detached(operands), ())
        key_with_shapes = key, *arguments.geometry
        if graph := self._backward_passes.get(key_with_shapes):
            return graph
        terms, _ = arguments.describe()
        trace = self._backward_trace(self.forward.infer(list(map(spec_of, terms))), is_wanted, has_diff_dst)
        return self._backward_passes.add(key_with_shapes if trace.saw_shapes else key, FedGraph(trace))

    def _backward_trace(self, flow: Dataflow, is_wanted: Flags, has_diff_dst: Flags) -> Trace:
        from ..primitives.ops.gradient_rules import gradients_of

        output_descs = self.forward.output_descs(flow)
        trace = Trace(min_compute_type=self._min_compute_type)
        trace.flow, trace.composite_calls = flow, list(self._composite_calls)
        trace.feeds = dict.fromkeys(flow.inputs)
        inputs = [Symbol(trace, node) for node in flow.inputs]
        results = [Symbol(trace, node) for node, _ in self._outputs]
        diff_dsts = [
            trace.input(MemoryDesc(desc.shape, desc.dtype), "diff_dst") if is_given else None
            for desc, is_given in zip(output_descs, has_diff_dst, strict=True)
        ]
        arguments = [value for value, wanted in zip(inputs, is_wanted, strict=True) if wanted]
        for gradient in trace.apply(lambda: gradients_of(results, diff_dsts, arguments), ()):
            trace.output(gradient, None, None)
        return trace


class FedGraph(DifferentiableGraph):
    """A graph that only our own operations have built, with the feeds of the constants that they added."""

    def __init__(self, trace: Trace, is_single: bool = False) -> None:
        snapshot = trace.snapshot(None)
        super().__init__(trace, snapshot)
        self.feeds = snapshot.feeds
        self.is_single = is_single  # whether an array function returns its result by itself


@functools.cache
def _autograd_function() -> Any:
    torch = sys.modules["torch"]

    class TilewiseCall(torch.autograd.Function):  # type: ignore[name-defined, misc]
        @staticmethod
        def forward(context: Any, graph: DifferentiableGraph, run: Any, *operands: Any) -> tuple[Any, ...]:
            results = tuple(run(operands))
            if not all(map(torch.is_tensor, results)):
                raise InvalidArguments(
                    "a tensor needs a gradient, which a packed or blocked result cannot have"
                )
            context.set_materialize_grads(False)
            context.graph = graph
            context.save_for_backward(*(x if torch.is_tensor(x) else None for x in operands))
            # Autograd would not notice a later write to an array of another library.
            context.others = [None if torch.is_tensor(x) else private_copy(x) for x in operands]
            return results

        @staticmethod
        def backward(context: Any, *diff_dsts: Any) -> tuple[Any, ...]:
            is_wanted, given = context.needs_input_grad[2:], [x for x in diff_dsts if x is not None]
            if not given:
                return (None,) * len(context.needs_input_grad)
            pairs = zip(context.saved_tensors, context.others, strict=True)
            operands = [other if tensor is None else tensor for tensor, other in pairs]
            graph = context.graph.backward(operands, is_wanted, tuple(x is not None for x in diff_dsts))
            operands = list(with_implicit_operands([*operands, *given], graph.feeds))
            # Gradients are on here only if the caller has asked for a graph of this pass too.
            gradients = iter(
                run_recorded(graph, operands) if torch.is_grad_enabled() else graph.run(operands)
            )
            return None, None, *(next(gradients) if wanted else None for wanted in is_wanted)

    return TilewiseCall


def private_copy(operand: Any) -> Any:
    """Return a number as it is, and a copy of an array."""
    return operand if isinstance(operand, NUMBERS) else reorder(operand)


def run_recorded(
    graph: DifferentiableGraph,
    operands: Sequence[Any],
    run: Callable[[Sequence[Any]], Sequence[Any]] | None = None,
) -> tuple[Any, ...]:
    """Return the results of a graph, which autograd records. `run` may compute them in the graph's place."""
    return _autograd_function().apply(graph, run or graph.run, *operands)


def are_tensors_or_numbers(operands: Sequence[Any]) -> bool:
    is_tensor = sys.modules["torch"].is_tensor
    return all(is_tensor(x) or isinstance(x, NUMBERS) for x in operands)


def detached(operands: Sequence[Any]) -> list[Any]:
    """Return some operands without their gradients."""
    return list(map(_without_gradient, operands))


def _without_gradient(operand: Any) -> Any:
    return operand.detach() if needs_gradient(operand) else operand


def needs_gradient(operand: object) -> bool:
    return bool(getattr(operand, "requires_grad", False))


def trace_array_function(
    head: calling.Head, specs: Sequence[InputSpec], outer: OuterTracer | None = None
) -> tuple[Trace, bool]:
    """Return a call of an array function as a trace, and whether it gives one array rather than a tuple."""
    trace = Trace(outer=outer)
    returned = calling.run_generally(head, [trace.input(spec) for spec in specs], None)
    is_single = not isinstance(returned, list)
    for result in [returned] if is_single else returned:
        trace.output(result, None, None)
    return trace, is_single


_array_functions = Cache[FedGraph]()


def array_function_graph(head: calling.Head, operands: Sequence[Any]) -> FedGraph:
    """Return the graph of a call of an array function, on tensors and numbers."""
    arguments = calling.inspect(head, detached(operands))
    key: Hashable = head, *arguments.kinds
    graph = _array_functions.get(key)
    if graph is None:
        terms, _ = arguments.describe()
        trace, is_single = trace_array_function(head, list(map(spec_of, terms)))
        graph = FedGraph(trace, is_single)
        if not trace.saw_shapes:
            _array_functions.add(key, graph)
    return graph


def record_array_function(head: calling.Head, operands: Sequence[Any]) -> Any:
    """Run an array function, and record it in autograd. Return its result, or None if that cannot be done."""
    if not are_tensors_or_numbers(operands):
        return None
    graph = array_function_graph(head, operands)

    def run(all_operands: Sequence[Any]) -> Sequence[Any]:
        results = calling.run(head, all_operands[: len(operands)], None)
        return [results] if graph.is_single else results

    results = run_recorded(graph, with_implicit_operands(operands, graph.feeds), run)
    return results[0] if graph.is_single else results

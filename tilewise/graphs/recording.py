"""Hands a call of an array function or a fused function to a tracer of PyTorch's, as a custom operation.

Under `make_fx` and fake tensors, inspecting an operand raises `TracerActive`. Dynamo never runs a call, but
reads it, and is given other code to read.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..functions import calling
from ..memory.adapters import torch_internals
from ..primitives.graph.node import Spec

if TYPE_CHECKING:
    from .trace import Trace

_originals: list[Any] = []


def read_by_dynamo(original: Any, substitute: Callable[..., Any]) -> None:
    """Unlike asking whether Dynamo is at work, this costs other calls nothing, and needs no import."""
    torch_internals.let_dynamo_read(original, substitute)
    _originals.append(original.__code__)


def run_by_dynamo(function: Callable[..., str]) -> Callable[..., str]:
    """It is `torch.compiler.assume_constant_result`, without the import."""
    torch_internals.let_dynamo_run(function)
    return function


def registered(
    key: str, run: Callable[..., Any], trace: Callable[[Sequence[Spec]], tuple[Trace, bool]]
) -> str:
    """`trace` gives the call as a graph, and whether it has a lone result."""
    from ..torch.custom_ops import Description, RecordedCall, register

    def describe(specs: Sequence[Spec]) -> Description:
        traced, single = trace(specs)
        graph = traced.snapshot(None)

        def results(specs: Sequence[Spec]) -> Any:
            given = graph.flow.inputs | dict(zip(graph.passed, specs, strict=True))
            return graph.results(graph.flow.with_inputs(list(given.values())))

        form = tuple(place not in traced.holes for place in range(graph.result_count))
        return Description(results, None if single else form, not traced.saw_shapes)

    return register(key, RecordedCall(run, describe))


def record(key: Callable[[], str], operands: Sequence[Any], out: Any) -> Any:
    """The call's result, or None if it has operands that PyTorch cannot hold."""
    from ..torch.custom_ops import can_record, recorded

    _hide_originals()
    return recorded(key(), operands, out) if can_record(operands, out) else None


@run_by_dynamo
def _hide_originals() -> str:
    from ..torch.custom_ops import hide_from_dynamo

    hide_from_dynamo(_originals)
    return ""


def between_graphs(call: Callable[[], Any]) -> Any:
    return sys.modules["torch"].compiler.disable(call)()


def _trace_function(head: calling.Head, specs: Sequence[Spec]) -> tuple[Trace, bool]:
    from .trace import Trace

    trace = Trace()
    found = calling.run_generally(head, [trace.input(spec) for spec in specs], None)
    for result in found if isinstance(found, list) else [found]:
        trace.output(result, None, None)
    return trace, not isinstance(found, list)


@run_by_dynamo
def _function_key(head: calling.Head) -> str:
    def run(operands: Sequence[Any], out: Any) -> Any:
        return calling.run(head, operands, out)

    return registered(f"tw.{head[0]}{head[1:]}", run, functools.partial(_trace_function, head))


def _record_function(head: calling.Head, operands: Sequence[Any], out: Any) -> Any:
    return record(lambda: _function_key(head), operands, out)


def _run_under_dynamo(*call: Any) -> Any:
    found = _record_function(*call)
    return between_graphs(lambda: calling.run(*call)) if found is None else found


calling.RECORDER["function"] = _record_function
read_by_dynamo(calling.run, _run_under_dynamo)

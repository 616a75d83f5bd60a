"""Hands a call of an array function or a fused function to a PyTorch tracer, as one custom operation.

A call is first **registered** under a string key, with a way to run it and a way to infer its results. The
tracer then **records** a custom operation that holds only that key. There are two ways to get here:

- `make_fx` and fake tensors run our code. Inspecting an operand raises `TracerActive`, and the caller then
  records the call.
- Dynamo does not run our code, but reads its bytecode. It is given a substitute to read, which records.

Importing this module does not import PyTorch.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

from ..functions import calling
from ..memory.adapters import torch_internals
from ..memory.desc import MemoryDesc
from ..memory.errors import GradientNeeded, TracerActive, Unimplemented
from ..primitives.graph.node import InputSpec

if TYPE_CHECKING:
    from .trace import Trace

_substituted_code: list[CodeType] = []  # of each function in whose place Dynamo reads another


def read_by_dynamo(original: Callable[..., Any], substitute: Callable[..., Any]) -> None:
    """Make Dynamo read `substitute` wherever it meets a call of `original`.

    Unlike asking whether Dynamo is at work, this costs ordinary calls nothing, and needs no import.
    """
    torch_internals.let_dynamo_read(original, substitute)
    _substituted_code.append(original.__code__)


def run_by_dynamo(function: Callable[..., str]) -> Callable[..., str]:
    """Make Dynamo run a function while it traces, and take the result for a constant.

    This is `torch.compiler.assume_constant_result`, without the import.
    """
    torch_internals.let_dynamo_run(function)
    return function


def register_call(
    key: str,
    run: Callable[[Sequence[Any], Any], Any],
    trace: Callable[[Sequence[InputSpec]], tuple[Trace, bool]],
    may_write: bool = False,
) -> str:
    """Register a call under `key`, and return the key.

    `run(operands, out)` does the call. `trace(specs)` returns the call as a graph, and whether its result is
    a single array rather than a tuple. With `may_write`, the call is refused if that graph writes an operand,
    since the tracer would not know of the write.
    """
    from ..torch.custom_ops import CallDescription, RecordedCall, register

    def refuse_writes(specs: Sequence[InputSpec]) -> None:
        traced, _ = trace(specs)
        if traced.written_inputs:
            raise Unimplemented("PyTorch cannot record a fused function that writes an argument")

    def describe(specs: Sequence[InputSpec]) -> CallDescription:
        traced, is_single = trace(specs)
        graph = traced.snapshot(None)

        def infer_results(specs: Sequence[InputSpec]) -> list[MemoryDesc]:
            inputs = graph.flow.inputs | dict(zip(graph.passed_inputs, specs, strict=True))
            return graph.output_descs(graph.flow.with_inputs(list(inputs.values())))

        is_present = tuple(place not in traced.holes for place in range(graph.result_count))
        return CallDescription(infer_results, None if is_single else is_present, not traced.saw_shapes)

    return register(key, RecordedCall(run, describe, refuse_writes if may_write else None))


def record_call(register: Callable[[], str], operands: Sequence[object], out: object) -> Any:
    """Record a call in the active tracer, and return its result. `register()` returns the call's key.

    Return None, and register nothing, if the call has operands that PyTorch's graph cannot hold.
    """
    from ..torch.custom_ops import call_as_custom_op, can_record

    _hide_substituted_code()
    return call_as_custom_op(register(), operands, out) if can_record(operands, out) else None


@run_by_dynamo
def _hide_substituted_code() -> str:
    """Keep Dynamo from compiling our own code when it runs a call that it could not record."""
    from ..torch.custom_ops import hide_from_dynamo

    hide_from_dynamo(_substituted_code)
    return ""  # Dynamo expects a constant.


def run_between_graphs(call: Callable[[], Any]) -> Any:
    """Make Dynamo break its graph, and return `call()`, run as ordinary Python."""
    return sys.modules["torch"].compiler.disable(call)()


def _trace_array_function(head: calling.Head, specs: Sequence[InputSpec]) -> tuple[Trace, bool]:
    from .trace import Trace

    trace = Trace()
    returned = calling.run_generally(head, [trace.input(spec) for spec in specs], None)
    is_single = not isinstance(returned, list)
    for result in [returned] if is_single else returned:
        trace.output(result, None, None)
    return trace, is_single


@run_by_dynamo
def _register_array_function(head: calling.Head) -> str:
    def run(operands: Sequence[Any], out: Any) -> Any:
        return calling.run(head, operands, out)

    return register_call(f"tw.{head[0]}{head[1:]}", run, functools.partial(_trace_array_function, head))


@run_by_dynamo
def _register_writing_function(head: calling.Head) -> str:
    def run(operands: Sequence[Any], out: Any) -> Any:
        return calling.run(head, (out, *operands), out)

    return register_call(f"tw.{head[0]}{head[1:]}", run, functools.partial(_trace_array_function, head))


def _record_array_function(head: calling.Head, operands: Sequence[object], out: object) -> Any:
    if calling.FUNCTIONS[head[0]].write_in_graph is not None:
        # If `dst` were an operand too, PyTorch would have to keep its old values, and so copy it.
        return record_call(lambda: _register_writing_function(head), operands[1:], out)
    return record_call(lambda: _register_array_function(head), operands, out)


def _run_under_dynamo(head: calling.Head, operands: Sequence[object], out: object) -> Any:
    """Stand in for `calling.run` in the code that Dynamo reads."""
    result = _record_array_function(head, operands, out)
    if result is None:
        return run_between_graphs(lambda: calling.run(head, operands, out))
    return result


def _record_in_autograd(head: calling.Head, operands: Sequence[object], out: object) -> Any:
    from .autograd import record_array_function

    return record_array_function(head, operands, _trace_array_function) if out is None else None


calling.RECORDERS.update({TracerActive: _record_array_function, GradientNeeded: _record_in_autograd})
read_by_dynamo(calling.run, _run_under_dynamo)

"""Hands a call of an array function or a fused function to a PyTorch tracer, as one custom operation.

The tracer **records** an operation that holds the call's key (`keys.py`). There are two ways to get here:

- `make_fx` and fake tensors run our code. Inspecting an operand raises `TracerActive`, and the caller then
  records the call.
- Dynamo does not run our code, but reads its bytecode. It is given a substitute to read, which records.

Importing this module does not import PyTorch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, TypeVar

from ..functions import calling
from ..memory.adapters import torch_internals
from ..memory.errors import GradientNeeded, TracerActive

_Function = TypeVar("_Function", bound=Callable[..., Any])

_substituted_code: list[CodeType] = []  # of each function in whose place Dynamo reads another


def read_by_dynamo(original: Callable[..., Any], substitute: Callable[..., Any]) -> None:
    """Make Dynamo read `substitute` wherever it meets a call of `original`.

    Unlike asking whether Dynamo is at work, this costs ordinary calls nothing, and needs no import.
    """
    torch_internals.let_dynamo_read(original, substitute)
    _substituted_code.append(original.__code__)


def run_by_dynamo(function: _Function) -> _Function:
    """Make Dynamo run a function while it traces, and take the result for a constant.

    This is `torch.compiler.assume_constant_result`, without the import.
    """
    torch_internals.let_dynamo_run(function)
    return function


def can_record(operands: Sequence[object], out: object) -> bool:
    """Return whether PyTorch's graph can hold a call's operands. Ask this before recording the call."""
    from ..torch.custom_ops import can_hold

    _hide_substituted_code()
    return can_hold(operands, out)


@run_by_dynamo
def _hide_substituted_code() -> str:
    """Keep Dynamo from compiling our own code when it runs a call that it could not record."""
    from ..torch.custom_ops import hide_from_dynamo

    hide_from_dynamo(_substituted_code)
    return ""  # Dynamo expects a constant.


def run_between_graphs(call: Callable[[], Any]) -> Any:
    """Make Dynamo break its graph, and return `call()`, run as ordinary Python."""
    return sys.modules["torch"].compiler.disable(call)()


@run_by_dynamo
def _array_function_key(head: calling.Head) -> str:
    from ..torch.recorded_calls import ArrayFunctionCall

    return ArrayFunctionCall.key_of(head)


def _record_array_function(head: calling.Head, operands: Sequence[object], out: object) -> Any:
    """Record a call in the active tracer. Return its result, or None if it cannot be recorded."""
    from ..torch.custom_ops import call_as_custom_op

    if calling.FUNCTIONS[head[0]].write_in_graph is not None:
        # If `dst` were an operand too, PyTorch would have to keep its old values, and so copy it.
        operands = operands[1:]
    return call_as_custom_op(_array_function_key(head), operands, out) if can_record(operands, out) else None


def _run_under_dynamo(head: calling.Head, operands: Sequence[object], out: object) -> Any:
    """Stand in for `calling.run` in the code that Dynamo reads."""
    result = _record_array_function(head, operands, out)
    if result is None:
        return run_between_graphs(lambda: calling.run(head, operands, out))
    return result


def _record_in_autograd(head: calling.Head, operands: Sequence[object], out: object) -> Any:
    from .autograd import record_array_function

    return record_array_function(head, operands) if out is None else None


calling.RECORDERS.update({TracerActive: _record_array_function, GradientNeeded: _record_in_autograd})
read_by_dynamo(calling.run, _run_under_dynamo)

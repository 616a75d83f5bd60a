"""Hands a call of a fused function to a PyTorch tracer. `graphs/recording.py` has the two ways to get here.

`torch.compile` gets a call of the Python function itself, which reads what it captures every time. A tracer
whose graph may outlive the function, such as `torch.export`, gets the function's trace as it is now.

Importing this module does not import PyTorch.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..graphs.recording import can_record, run_between_graphs, run_by_dynamo
from ..graphs.trace import OuterTracer, Trace
from ..primitives.graph.node import InputSpec
from .libraries import is_torch_module
from .nesting import Structure, flatten, unflatten
from .reuse import FinishedTrace
from .tracing import Layouts, ResultTypes, trace_function

# Dynamo passes only constants to the functions that it runs for us, so a string, its token, names a `Fused`.
BY_TOKEN = weakref.WeakValueDictionary[str, Any]()


class FusedForm:
    """A form of call is a fused function with all of a call but its leaves and `out`."""

    def __init__(
        self, token: str, structure: Structure, keywords: Sequence[str], dtype: ResultTypes, layout: Layouts
    ) -> None:
        self._fused = BY_TOKEN[token]
        self._structure, self._keywords = structure, keywords
        self._dtype: Any = tuple(dtype) if type(dtype) is list else dtype
        self._layout: Any = tuple(layout) if type(layout) is list else layout
        self.name: str = self._fused.__name__

    def _arguments(self, leaves: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        args, values = unflatten(self._structure, iter(leaves))
        return args, dict(zip(self._keywords, values, strict=True))

    def run(self, leaves: Sequence[Any], out: Any) -> Any:
        args, kwargs = self._arguments(leaves)
        return self._fused(*args, dtype=self._dtype, layout=self._layout, out=out, **kwargs)

    def run_a_trace(self, leaves: Sequence[Any], run: Callable[[FinishedTrace], Any]) -> Any:
        """Return `run(trace)` for the trace that serves a call on these leaves."""
        fused = self._fused
        arguments = fused._inspect(leaves, (), *self._arguments(leaves))
        call_form = (self._dtype, self._layout), self._structure, *self._keywords
        return fused._run_a_trace(run, fused._current_traces(), arguments, call_form)

    def trace(self, specs: Sequence[InputSpec], outer: OuterTracer) -> tuple[Trace, bool]:
        form = self._structure, self._keywords, self._dtype, self._layout
        return trace_function(self._fused._function, specs, None, *form, outer)

    def module_tensor(self, name: str) -> Any:
        """Return a parameter or a buffer of the module whose method this is."""
        return _attribute(self._fused._owner(), name)

    def modules(self) -> Iterable[Any]:
        """Return that module, and all that it holds."""
        return self._fused._owner().modules()


def _attribute(owner: Any, dotted_name: str) -> Any:
    for name in dotted_name.split("."):
        owner = getattr(owner, name)
    return owner


def record_fused_call(
    token: str, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: ResultTypes, layout: Layouts, out: Any
) -> Any:
    """Record a function's trace in PyTorch's active tracer. Return its result, or None if that cannot be."""
    from ..torch.freezing import record_trace

    leaves: list[Any] = []
    structure = flatten((args, tuple(kwargs.values())), leaves)
    if not can_record(leaves, out):
        return None
    return record_trace(FusedForm(token, structure, tuple(kwargs), dtype, layout), leaves, out)


def run_fused_under_dynamo(
    token: str,
    owner: Any,
    /,
    *args: Any,
    dtype: ResultTypes = None,
    layout: Layouts = None,
    out: Any = None,
    **kwargs: Any,
) -> Any:
    """Stand in for a call of a fused function, or of a method of `owner`, in the code that Dynamo reads."""
    import torch

    from ..torch.custom_ops import call_as_custom_op, needs_gradients
    from ..torch.freezing import record_trace_later

    leaves: list[Any] = []
    structure = flatten((args, tuple(kwargs.values())), leaves)
    tensors = [(name, _attribute(owner, name)) for name in _module_tensor_names(token)]
    operands = leaves + [tensor for _, tensor in tensors]
    if not can_record(operands, out):
        return run_between_graphs(
            lambda: BY_TOKEN[token](*args, dtype=dtype, layout=layout, out=out, **kwargs)
        )
    has_ticket = needs_gradients(operands)
    names = tuple([(name, needs_gradients([tensor])) for name, tensor in tensors])
    key = _python_call_key(
        token, structure, tuple(kwargs), dtype, layout, names, torch.is_grad_enabled(), has_ticket
    )
    if _is_exporting():
        return record_trace_later(key, operands, out)
    return call_as_custom_op(key, operands, out, has_ticket)


@run_by_dynamo
def _is_exporting() -> bool:
    return sys.modules["torch"].compiler.is_exporting()


@run_by_dynamo
def _module_tensor_names(token: str) -> tuple[str, ...]:
    """Return the names of the parameters and the buffers that a fused method of a module can reach."""
    fused = BY_TOKEN[token]
    owner = fused._owner and fused._owner()
    if not is_torch_module(owner):
        return ()
    watch = fused._current_traces().watch
    tensors = *owner.named_parameters(), *owner.named_buffers()
    return tuple(name for name, tensor in tensors if watch.has_seen(tensor))


@run_by_dynamo
def _python_call_key(
    token: str,
    structure: Structure,
    keywords: Sequence[str],
    dtype: ResultTypes,
    layout: Layouts,
    module_tensors: Sequence[tuple[str, bool]],
    gradients_are_on: bool,
    has_ticket: bool,
) -> str:
    from ..torch.python_calls import PythonCall

    form = FusedForm(token, structure, keywords, dtype, layout)
    return PythonCall(form, dict(module_tensors), gradients_are_on, has_ticket).new_key()

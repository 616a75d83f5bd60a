"""Records a fused function as its trace, for a graph that may outlive the function.

The numbers that the function captured go into the key. The tensors become further operands, so that the
tracer treats them as it would in any other operation: a parameter stays a parameter, and anything else
becomes a constant of the program. An array of another library is copied to such a tensor.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..functions.elementwise import reorder
from ..graphs.keys import to_data, write_key
from ..graphs.stored import trace_data
from ..graphs.trace import Trace
from ..memory.adapters import torch_internals
from ..memory.desc import is_strided
from ..memory.errors import GradientNeeded
from ..memory.symbolic import Size
from ..primitives.graph.promotion import NUMBERS
from .custom_ops import call_as_custom_op, can_hold
from .python_calls import CallableForm, refuse_writes
from .recorded_calls import look_up, presence_of
from .symbols import SymbolTable, infer_on_symbols
from .traced import hint


def _as_tensor(array: Any, desc: Any, device: torch.device) -> torch.Tensor:
    """Return a copy of another library's array, as a real tensor."""
    with torch_internals.without_dispatch_modes():
        dtype = getattr(torch, desc.dtype.long_name)
        return reorder(array, out=torch.empty_strided(desc.shape, desc.strides, dtype=dtype, device=device))


def _known_to_tracer(operand: Any) -> Any:
    """Return an operand as it is, unless it is a real tensor where the tracer takes only fake ones."""
    mode = torch_internals.dispatch_mode(torch_internals.DispatchModeKey.FAKE)
    is_real = isinstance(operand, torch.Tensor) and not torch_internals.is_fake(operand)
    if is_real and mode is not None and not mode.allow_non_fake_inputs:
        return torch.ops.aten.lift_fresh_copy.default(operand)
    return operand


def _pass_captured(trace: Trace, table: SymbolTable, device: torch.device) -> list[Any]:
    """Turn the captured arrays and symbolic numbers of a trace into passed inputs, and return them."""
    captured = []
    for node, feed in trace.feeds.items():
        if feed is None or feed.function is not None or isinstance(feed.value, NUMBERS):
            continue
        if table.owns(feed.value):
            captured.append(feed.value)
        elif is_strided(desc := trace.flow.infos[node].desc) and not desc.dtype.is_packed:
            captured.append(_as_tensor(feed.value, desc, device))
        else:  # No tensor can hold it, so it stays in this process.
            continue
        trace.feeds[node] = None
    return captured


def _required_shape(operand: Any, saw_shapes: bool) -> list[int | None] | None:
    """Return the extents that a trace holds for, with None for each that may change."""
    if not isinstance(operand, torch.Tensor):
        return None
    return [hint(n) if saw_shapes and statically_known_true(n == hint(n)) else None for n in operand.shape]


def record_trace(
    form: CallableForm, leaves: Sequence[Any], out: Any, stand_ins: Mapping[int, Any] = {}
) -> Any:
    """Trace a fused function on a tracer's operands, record that trace as a call, and return its result.

    `stand_ins` has the tracer's own tensor for some that the function may capture, by their ids.
    """
    tensors = [x for x in (*leaves, *(out if isinstance(out, list | tuple) else [out])) if torch.is_tensor(x)]

    def freeze(table: SymbolTable) -> tuple[Any, ...]:
        trace, is_single = form.trace(list(map(table.spec_of, leaves)), table)
        refuse_writes(trace.written_inputs)
        captured = _pass_captured(trace, table, tensors[0].device)
        sizes: list[Size] = []
        data = {"presence": to_data(presence_of(trace, is_single)), "trace": trace_data(trace, sizes)}
        return data, captured, sizes, trace.saw_shapes

    data, captured, sizes, saw_shapes = infer_on_symbols(freeze)
    passed = [*leaves, *(_known_to_tracer(stand_ins.get(id(x), x)) for x in captured)]
    if not can_hold(passed, out):
        raise GradientNeeded("a captured tensor needs a gradient, which a call with out= does not record")
    shapes = [_required_shape(operand, saw_shapes) for operand in passed]
    key = write_key({"call": "graph", "name": form.name, "shapes": shapes, **data})
    return call_as_custom_op(key, [*passed, *sizes], out)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def record_trace_later(key: str, operands: Sequence[Any], out: Any) -> Any:
    """Do as `record_trace` does, for the key of a `PythonCall`.

    A strict export has Dynamo put this function into its graph, and then traces that graph.
    """
    call: Any = look_up(key)
    leaves, tensors = call.split(operands)
    return record_trace(
        call.form, leaves, out, dict(zip(map(id, call.module_tensors()), tensors, strict=True))
    )

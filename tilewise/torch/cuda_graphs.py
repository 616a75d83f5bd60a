"""Replays a graph of ATen operations as a CUDA graph, for `mode="reduce-overhead"`.

PyTorch's own CUDA graph trees do the recording, as they do for Inductor. So the same rules hold for a caller:
a new size records again, and a later call may overwrite the results of an earlier one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..memory.adapters import torch_internals
from .traced import hint, stride_order, traced_value

ListCall = Callable[[list[Any]], Any]  # takes a list of inputs, and empties it
_ALIGNMENT = 16  # The trees copy an input that is not aligned to this, and would lose a write to it.


def _is_plain_operation(node: fx.Node) -> bool:
    """Return whether a node is no custom or higher-order operation, whose Python a replay would skip."""
    if not isinstance(node.target, torch_internals.OperatorBase):
        return True
    return isinstance(node.target, torch_internals.OpOverload) and node.target.namespace in ("aten", "prims")


def _is_plain_input(value: object) -> bool:
    """Return whether an input is a size, or a tensor that can be copied to where the recording reads it.

    >>> x = torch.ones(4, 6)
    >>> [_is_plain_input(view) for view in (x.T, x[:, -1:], x[:, ::2], x.expand(3, 4, 6), x.unfold(1, 3, 1))]
    [True, True, True, True, False]
    """
    if not isinstance(value, torch.Tensor):
        return isinstance(value, int | torch.SymInt)
    order = stride_order(value) if value.layout is torch.strided else None
    if order is None:
        return False
    span = 1  # of the dimensions inside the next one. Windows that overlap cannot be copied to.
    for dim in reversed(order):
        extent, stride = hint(value.shape[dim]), hint(value.stride(dim))
        if 0 < stride < span:
            return False
        span += (extent - 1) * stride
    return True


def _device_to_record_on(module: fx.GraphModule) -> torch.device | None:
    """Return the one CUDA device that a graph runs on, or None if the graph cannot be replayed."""
    nodes = module.graph.nodes
    devices = {value.device for value in map(traced_value, nodes) if isinstance(value, torch.Tensor)}
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        return None
    inputs = map(traced_value, module.graph.find_nodes(op="placeholder"))
    if not all(map(_is_plain_operation, nodes)) or not all(map(_is_plain_input, inputs)):
        return None
    if torch_internals.first_uncapturable_node(module) is not None:
        return None
    return devices.pop()


def compile_for_replay(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    compile: Callable[[fx.GraphModule, Sequence[Any]], ListCall],
) -> ListCall:
    """Return `compile(module, inputs)` for a graph without gradients, as a CUDA graph if it can be one."""
    device, context = _device_to_record_on(module), torch_internals.TracingContext.try_get()
    if device is None or context is None:
        return compile(module, inputs)
    written = tuple(torch_internals.written_inputs(module.graph))  # `compile` hides some of the writes.
    run = compile(module, inputs)
    replay = torch_internals.record_in_graph_tree(
        run,
        [0 if isinstance(value, torch.SymInt) else value for value in inputs],  # It looks for the sizes.
        tuple(context.fw_metadata.static_input_indices),
        device_index=device.index,
        is_backward=False,
        is_inference=True,
        stack_traces=[None] * len(module.graph.output_node().args[0]),
        placeholders=tuple(torch_internals.describe_placeholders(module.graph)),
        mutated_input_idxs=written,
    )

    def run_or_replay(inputs: list[Any]) -> Any:
        if any(inputs[place].data_ptr() % _ALIGNMENT for place in written):
            return run(inputs)
        return replay(inputs)

    torch_internals.take_arguments_in_a_list(run_or_replay)
    return run_or_replay


def forget_recordings() -> None:
    """Free the recorded CUDA graphs and their memory."""
    if torch.cuda.is_initialized():
        torch_internals.reset_graph_trees()

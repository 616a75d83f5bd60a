"""Replays a graph of ATen operations as a CUDA graph, for `mode="reduce-overhead"`.

PyTorch's own CUDA graph trees do the recording, as they do for Inductor. So the same rules hold for a caller:
a new size records again, and a later call may overwrite the results of an earlier one.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

from ..memory.adapters import torch_internals
from .generated import ListCall
from .layer_operators import NAMESPACE
from .traced import hint, stride_order, traced_value

_PLAIN_NAMESPACES = "aten", "prims", NAMESPACE
_ALIGNMENT = 16  # The trees copy an input that is not aligned to this, and would lose a write to it.


def _is_plain_operation(node: fx.Node) -> bool:
    """Return whether a node is no custom or higher-order operation, whose Python a replay would skip."""
    if not isinstance(node.target, torch_internals.OperatorBase):
        return True
    return isinstance(node.target, torch_internals.OpOverload) and node.target.namespace in _PLAIN_NAMESPACES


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


def device_to_record_on(module: fx.GraphModule) -> torch.device | None:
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


class RecordingOptions(NamedTuple):
    """What PyTorch's trees must be told of a graph to record it."""

    inputs: list[int | None]  # 0 for each size, and None for each tensor
    static_inputs: tuple[int, ...]  # the places of those whose addresses stay the same
    options: dict[str, Any]


def describe_recording(graph: fx.Graph, device: torch.device, direction: str) -> RecordingOptions:
    """Describe an "inference", a "forward" or a "backward" graph, before its writes are rewritten."""
    if direction == "backward":  # The saved values are where the recorded forward graph has put them.
        static_inputs = range(torch_internals.count_saved_values(graph.owning_module))
    else:
        static_inputs = torch_internals.TracingContext.get().fw_metadata.static_input_indices
    values = map(traced_value, graph.find_nodes(op="placeholder"))
    options = {
        "device_index": device.index,
        "is_backward": direction == "backward",
        "is_inference": direction == "inference",
        "stack_traces": [None] * len(graph.output_node().args[0]),
        "placeholders": tuple(torch_internals.describe_placeholders(graph)),
        "mutated_input_idxs": tuple(torch_internals.written_inputs(graph)),
    }
    return RecordingOptions(
        [None if torch.is_tensor(x) else 0 for x in values], tuple(static_inputs), options
    )


class ReplayedGraph:
    """A replayed graph is run once, recorded at its second call with each size, and then replayed."""

    def __init__(self, run: ListCall, recording: RecordingOptions) -> None:
        self._run, self._recording = run, recording
        self._written = recording.options["mutated_input_idxs"]
        self._replay = torch_internals.record_in_graph_tree(
            run, recording.inputs, recording.static_inputs, **recording.options
        )

    def __call__(self, inputs: list[Any]) -> Any:
        if any(inputs[place].data_ptr() % _ALIGNMENT for place in self._written):
            return self._run(inputs)
        return self._replay(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplayedGraph, (self._run, self._recording)


def forget_recordings() -> None:
    """Free the recorded CUDA graphs and their memory."""
    if torch.cuda.is_initialized():
        torch_internals.reset_graph_trees()

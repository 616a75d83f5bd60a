"""Looks after the inputs of a backward graph.

Those are the values that the forward graph has saved for it, and the gradients of the results.
`allow_recomputation` makes the first fewer, `save_old_values` keeps them from being overwritten, and
`CheckedBackward` checks both kinds at run time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from ..memory.adapters import torch_internals
from ..memory.errors import InvalidArguments
from .generated import ListCall
from .traced import traced_value

aten = torch.ops.aten


def allow_recomputation(joint: fx.GraphModule) -> None:
    """Give each `detach` of a joint graph the spelling that PyTorch's partitioner may repeat.

    Autograd detaches a result that it saves. The partitioner would have to save all those, such as the f32
    result of a softmax, though the backward pass could compute it from the 16-bit source.
    """
    for node in joint.graph.find_nodes(op="call_function", target=aten.detach.default):
        with joint.graph.inserting_before(node):
            alias = joint.graph.call_function(aten.alias.default, node.args)
        node.replace_all_uses_with(alias, propagate_meta=True)
        joint.graph.erase_node(node)


def _storage_id(node: fx.Node) -> int | None:
    """Return a number that is the same for nodes that share memory, or None for no strided tensor."""
    value = traced_value(node)
    is_strided = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return torch_internals.storage_id(value) if is_strided else None


def _writes(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=aten.copy_.default))


def _overwritten_storages(graph: fx.Graph, joint: fx.Graph) -> set[int | None]:
    """Return the storages of the inputs that the graph writes, or that AOTAutograd writes once it has run."""
    # AOTAutograd describes each input and output in `meta`. An output may be the new value of an input.
    written_afterwards = [getattr(desc, "mutated_input", None) for desc in joint.output_node().meta["desc"]]
    inputs = [node for node in graph.find_nodes(op="placeholder") if "desc" in node.meta]
    targets = [node for node in inputs if node.meta["desc"] in written_afterwards]
    targets += [write.args[0] for write in _writes(graph)]
    return set(map(_storage_id, targets)) - {None}


def _copy_of_storage(x: torch.Tensor) -> torch.Tensor:
    """Copy a tensor so that `as_strided` reads the same from it, within the tensor or around it."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def save_old_values(
    joint: fx.GraphModule, forward: fx.GraphModule, backward: fx.GraphModule, result_count: int
) -> None:
    """Make the forward graph save a copy of each input that it both overwrites and saves for the backward.

    The saved values follow the first `result_count` outputs. Such inputs are among them because PyTorch's
    partitioner recomputes cheap values from the inputs, whether or not those are overwritten.
    """
    graph = forward.graph
    overwritten = _overwritten_storages(graph, joint.graph)
    output = graph.output_node()
    outputs = list(output.args[0])
    descs = output.meta.get("desc", [])  # The partitioner drops them if it saves a generator's state.
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    reads_storage = any("as_strided" in str(node.target) for node in backward.graph.nodes)
    for place in reversed(range(result_count, len(outputs))):  # backwards, as outputs may be inserted
        value = outputs[place]
        if _storage_id(value) not in overwritten:
            continue
        with graph.inserting_before(min([output, *_writes(graph)])):  # whichever comes first
            copy = graph.call_function(_copy_of_storage if reads_storage else aten.clone.default, (value,))
        copy.meta["val"] = traced_value(value).clone()
        placeholder = placeholders[value.name]
        writes = [write for write in _writes(backward.graph) if write.args[0] is placeholder]
        if not writes:
            outputs[place] = copy
            continue
        # The backward graph writes this input too, so it needs the input itself beside the old values.
        outputs.insert(place, copy)
        descs[place:place] = descs[place : place + 1]
        with backward.graph.inserting_before(placeholder):
            old_values = backward.graph.placeholder(f"old_{placeholder.name}")
        old_values.meta["val"] = traced_value(copy)
        placeholder.replace_all_uses_with(old_values, lambda user, writes=writes: user not in writes)
    output.args = (tuple(outputs),)
    forward.recompile()
    backward.recompile()


class _TracedInput(NamedTuple):
    """What a backward graph takes for granted of a strided tensor that it reads."""

    device: torch.device
    is_conj: bool
    is_neg: bool


def _readable(value: Any, traced: _TracedInput) -> Any:
    """Return an input as a kernel can read it: dense, and without a lazy flag that was not traced."""
    if not isinstance(value, torch.Tensor):
        return value
    # Attention saves the state of its generator, whose device the tracer does not know.
    if value.device != traced.device and value.ndim and value.numel() and traced.device.type != "meta":
        raise InvalidArguments(
            f"a tensor of the backward pass is on {value.device}, but it was on {traced.device} when traced"
        )
    value = value.to_dense()
    value = value if traced.is_conj else value.resolve_conj()
    return value if traced.is_neg else value.resolve_neg()


class CheckedBackward:
    """A backward graph that checks its own inputs, since Dynamo does not guard them.

    A gradient may be lazily negated or conjugated, and a hook may have changed a saved tensor. The
    caller's autocast is ignored, since the casts that are wanted are already in the graph.
    """

    def __init__(self, run: ListCall, graph: fx.Graph) -> None:
        self._run = run
        self._traced = {
            place: _TracedInput(value.device, value.is_conj(), value.is_neg())
            for place, value in enumerate(map(traced_value, graph.find_nodes(op="placeholder")))
            if isinstance(value, torch.Tensor) and value.layout is torch.strided
        }
        self._are_readable: Callable[[list[Any]], bool] | None = None  # The first call makes it.

    def __call__(self, inputs: list[Any]) -> Any:
        with torch_internals.without_autocast():
            if not (self._are_readable and self._are_readable(inputs)):
                self._make_readable(inputs)
            return self._run(inputs)

    def _make_readable(self, inputs: list[Any]) -> None:
        """Replace each input with one that a kernel can read, and guard for later inputs that are like those.

        The guard is one native call, which ignores sizes and strides and keeps no tensor alive.
        """
        for place, traced in self._traced.items():
            inputs[place] = _readable(inputs[place], traced)
        places = [place for place in self._traced if isinstance(inputs[place], torch.Tensor)]
        tensors = [inputs[place] for place in places]
        any_sizes = [[None] * tensor.ndim for tensor in tensors]
        guards = torch_internals.TensorGuards(
            *tensors, dynamic_dims_sizes=any_sizes, dynamic_dims_strides=any_sizes
        )
        self._are_readable = lambda inputs: guards.check(*map(inputs.__getitem__, places))

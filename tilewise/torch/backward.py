"""What a backward graph is given: the values that were saved for it, and the gradients of the results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..memory.adapters import torch_internals
from ..memory.errors import InvalidArguments
from .translation import example

aten = torch.ops.aten


def _storage(node: fx.Node) -> int | None:
    """Return a number that is the same for the nodes that share memory."""
    value = example(node)
    is_strided = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return torch_internals.storage_id(value) if is_strided else None


def _writes(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=aten.copy_.default))


def _overwritten(graph: fx.Graph) -> set[int | None]:
    """Return the storages of the inputs that the graph writes, or that AOTAutograd writes once it has run."""
    written_afterwards = [getattr(desc, "mutated_input", None) for desc in graph.output_node().meta["desc"]]
    inputs = [node for node in graph.find_nodes(op="placeholder") if "desc" in node.meta]
    targets = [node for node in inputs if node.meta["desc"] in written_afterwards]
    targets += [write.args[0] for write in _writes(graph)]
    return set(map(_storage, targets)) - {None}


def _copy_of_storage(x: torch.Tensor) -> torch.Tensor:
    """Copy a tensor so that `as_strided` reads the same from it, within the tensor or around it."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def save_old_values(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """Save a copy of each input that the forward graph both overwrites and saves after its `results`.

    The partitioner recomputes cheap values from the inputs, whether or not those are overwritten.
    """
    graph, overwritten = forward.graph, _overwritten(forward.graph)
    output = graph.output_node()
    saved, descs = list(output.args[0]), output.meta["desc"]
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    reads_storage = any("as_strided" in str(node.target) for node in backward.graph.nodes)
    for place, value in reversed(list(enumerate(saved))[results:]):
        if _storage(value) not in overwritten:
            continue
        with graph.inserting_before(min([output, *_writes(graph)])):
            copy = graph.call_function(_copy_of_storage if reads_storage else aten.clone.default, (value,))
        copy.meta["val"] = example(value).clone()
        given = placeholders[value.name]
        writes = [write for write in _writes(backward.graph) if write.args[0] is given]
        if not writes:
            saved[place] = copy
            continue
        # The backward graph writes this input too, so it needs the input itself beside the old values.
        saved.insert(place, copy)
        descs.insert(place, descs[place])
        with backward.graph.inserting_before(given):
            old = backward.graph.placeholder(f"old_{given.name}")
        old.meta["val"] = example(copy)
        given.replace_all_uses_with(old, lambda user, writes=writes: user not in writes)
    output.args = (tuple(saved),)
    forward.recompile()
    backward.recompile()


def _plain(given: Any, traced: torch.Tensor) -> Any:
    """Return an input as a kernel can read it: dense, and without a lazy flag that was not traced."""
    if not isinstance(given, torch.Tensor):
        return given
    # Attention saves the state of its generator, whose device the tracer does not know.
    if given.device != traced.device and given.ndim and given.numel() and not traced.is_meta:
        raise InvalidArguments(
            f"a tensor of the backward pass is on {given.device}, but it was on {traced.device} when traced"
        )
    given = given.to_dense()
    given = given if traced.is_conj() else given.resolve_conj()
    return given if traced.is_neg() else given.resolve_neg()


class CheckedBackward:
    """Runs a backward graph, whose inputs Dynamo does not guard.

    A gradient may be lazily negated or conjugated, and a hook may have changed a saved tensor. The
    caller's autocast is ignored, since the casts that are wanted are already in the graph.
    """

    def __init__(self, run: Callable[[list[Any]], Any], graph: fx.Graph) -> None:
        self._run = run
        # Dynamo wraps this object, and copies only the instance's attributes.
        torch_internals.take_arguments_in_a_list(self)
        self._traced = {
            place: value
            for place, value in enumerate(map(example, graph.find_nodes(op="placeholder")))
            if isinstance(value, torch.Tensor) and value.layout is torch.strided
        }
        self._are_plain: Callable[[list[Any]], bool] = lambda inputs: False

    def __call__(self, inputs: list[Any]) -> Any:
        with torch_internals.without_autocast():
            if not self._are_plain(inputs):
                self._make_plain(inputs)
            return self._run(inputs)

    def _make_plain(self, inputs: list[Any]) -> None:
        """Later inputs are compared with these in one native call, which keeps no tensor alive."""
        for place, traced in self._traced.items():
            inputs[place] = _plain(inputs[place], traced)
        places = [place for place in self._traced if isinstance(inputs[place], torch.Tensor)]
        tensors = [inputs[place] for place in places]
        any_sizes = [[None] * tensor.ndim for tensor in tensors]
        guards = torch_internals.TensorGuards(
            *tensors, dynamic_dims_sizes=any_sizes, dynamic_dims_strides=any_sizes
        )
        self._are_plain = lambda inputs: guards.check(*map(inputs.__getitem__, places))

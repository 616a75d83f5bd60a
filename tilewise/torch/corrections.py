"""Mends the calls in Dynamo's graph that AOTAutograd would trace to another result or kernel than eager's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from ..memory.adapters import torch_internals
from .resampling import interpolate
from .traced import stride_order

# The types that eager PyTorch accepts for some functions, which the tracer replaces with formulas for any.
_ACCEPTED_TYPES: dict[Any, Callable[[torch.dtype], bool]] = {
    functional.hardshrink: lambda dtype: dtype.is_floating_point,
    functional.softshrink: lambda dtype: dtype.is_floating_point,
    functional.one_hot: lambda dtype: dtype is torch.int64,
}
# An operation whose name holds one of these reads memory through strides that it is passed.
_READING_STRIDES = "as_strided", "triton_kernel_wrapper"


def _target_name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _predicted_tensors(node: fx.Node) -> dict[fx.Node, torch.Tensor]:
    """Return the fake tensor that Dynamo predicts for each of a node's inputs that is a strided tensor."""
    values = {source: source.meta.get("example_value") for source in node.all_input_nodes}
    return {
        source: value
        for source, value in values.items()
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
    }


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Do a dropout. If it drops nothing, return the very input, so that a write to the result reaches it."""
    if training and p == 1:  # Eager PyTorch multiplies, and so keeps a NaN. The traced GPU kernel would not.
        zero = input.new_zeros(())
        return input.mul_(zero) if inplace else input * zero
    dropped = functional.dropout(input, p, training, inplace)
    return dropped if training and p != 0 else input


def _fusible_dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """Do a dropout out of place. One in place is traced as a draw of floats, which stays with PyTorch."""
    dropped = _dropout(input, p, training)
    return input.copy_(dropped) if inplace and dropped is not input else dropped


def _builtin_dropout(input: torch.Tensor, p: float, train: bool) -> Any:
    return _dropout(input, p, train)


def _multilabel_margin_loss(
    input: torch.Tensor,
    target: torch.Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> torch.Tensor:
    """Return the loss as eager PyTorch defines it, where a row's labels end at its first -1.

    PyTorch's own decomposition takes each later place for the label 0.
    """
    if size_average is not None or reduce is not None:
        reduction = torch_internals.legacy_reduction_name(size_average, reduce, emit_warning=False)
    if torch.is_autocast_enabled(input.device.type) and input.dtype is not torch.float64:
        input = input.float()
    if not input.ndim:
        input, target = input[None], target[None]
    classes = torch.arange(input.shape[-1], device=input.device)
    is_end = target == -1
    # From here on the last two axes are the place in a row's labels, and the class.
    is_listed = (is_end.cumsum(-1) == 0)[..., None]
    is_label = (is_listed & (target[..., None] == classes)).any(-2, keepdim=True)
    margins = 1 - input.gather(-1, target.masked_fill(is_end, 0))[..., None] + input[..., None, :]
    losses = torch.where(is_listed & ~is_label & (margins > 0), margins, 0).sum((-2, -1)) / input.shape[-1]
    return {"none": losses, "mean": losses.mean(), "sum": losses.sum()}[reduction]


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """Return the one-hot rows, with the labels passed through a lookup that refuses any out of range."""
    if num_classes == -1:
        return functional.one_hot(input)
    classes = torch.arange(num_classes, device=input.device)
    return (functional.embedding(input, classes[:, None]) == classes).long()


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Do attention, with a mask that repeats along the keys written out, as a GPU's fused kernels need.

    Transformers passes such a mask only while it is traced, where an eager call has none.
    """
    is_dense = attn_mask is not None and attn_mask.layout is torch.strided and not attn_mask.is_nested
    if is_dense and attn_mask.is_cuda and attn_mask.ndim and attn_mask.stride(-1) == 0:
        distinct = [slice(1) if stride == 0 else slice(None) for stride in attn_mask.stride()[:-1]]
        attn_mask = attn_mask[tuple(distinct)].contiguous().expand(attn_mask.shape)
    return functional.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.dropout: _dropout,
    torch.dropout: _builtin_dropout,
    functional.interpolate: interpolate,
    functional.one_hot: _one_hot,
    functional.multilabel_margin_loss: _multilabel_margin_loss,
}


def _one_by_one(foreach: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run an in-place `foreach` for each place in its lists in turn, so that each sees the earlier writes."""

    def item_at(arg: Any, place: int) -> Any:
        """Return a list of one item of an argument that has an item for each place, or else all of it."""
        is_list = isinstance(arg, list | tuple) or (isinstance(arg, torch.Tensor) and arg.ndim == 1)
        return arg[place : place + 1] if is_list else arg

    for place in range(len(args[0])):
        foreach(
            *(item_at(arg, place) for arg in args),
            **{key: item_at(arg, place) for key, arg in kwargs.items()},
        )
    return args[0]


def _is_foreach_on_shared_memory(node: fx.Node) -> bool:
    """Return whether a node is an in-place `foreach` that writes memory which it uses at another place."""
    name, tensors = _target_name(node), _predicted_tensors(node)
    if not (name.startswith("_foreach_") and name.endswith("_") and node.args):
        return False
    places: dict[int, set[int | None]] = {}  # where in the lists each storage is used; None is everywhere
    written = set()
    for position, arg in enumerate((*node.args, *node.kwargs.values())):
        items = enumerate(arg) if isinstance(arg, list | tuple) else [(None, arg)]
        for place, item in items:
            if isinstance(item, fx.Node) and item in tensors:
                storage = torch_internals.storage_id(tensors[item])
                places.setdefault(storage, set()).add(place)
                if position == 0:  # The first list is the one that is written.
                    written.add(storage)
    return any(len(places[storage]) > 1 for storage in written)


def _expect_stride_order(x: torch.Tensor, predicted: list[int] | None) -> None:
    """Leave the function to eager PyTorch if AOTAutograd traces another stride order than Dynamo predicted.

    Dynamo has turned each `x.stride()` into its prediction, which for a few operations is not what eager
    PyTorch gives. The strides that are passed on may then be meant for either layout.
    """
    if torch_internals.is_fake(x) and stride_order(x) != predicted:
        raise torch_internals.SkipFrame("it reads through strides that the tracer has predicted wrongly")


def _correct_call(node: fx.Node) -> None:
    accepts = _ACCEPTED_TYPES.get(node.target)
    if accepts and not all(accepts(value.dtype) for value in _predicted_tensors(node).values()):
        raise torch_internals.SkipFrame("eager PyTorch refuses the type of an argument")
    if node.target is functional.dropout and not torch_internals.inductor_config.fallback_random:
        node.target = _fusible_dropout
    elif node.target in _REPLACEMENTS:
        node.target = _REPLACEMENTS[node.target]
    elif _is_foreach_on_shared_memory(node):
        node.target = functools.wraps(node.target)(functools.partial(_one_by_one, node.target))
    elif any(fragment in _target_name(node) for fragment in _READING_STRIDES):
        with node.graph.inserting_before(node):
            for source, value in _predicted_tensors(node).items():
                node.graph.call_function(_expect_stride_order, (source, stride_order(value)))


def correct_calls(module: fx.GraphModule) -> None:
    """Mend the module's graph, and the graphs inside it, such as a checkpoint's.

    `SkipFrame` tells Dynamo to leave the whole function to eager PyTorch.
    """
    for submodule in module.modules():
        if isinstance(submodule, fx.GraphModule):
            for node in list(submodule.graph.nodes):
                if node.op in ("call_function", "call_method"):
                    _correct_call(node)
            submodule.recompile()

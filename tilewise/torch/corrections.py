"""Mends the calls in Dynamo's graph that AOTAutograd would trace to another result than eager's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from ..memory.adapters import torch_internals
from .sizes import nesting

# The tracer replaces these with formulas that take any type.
_ACCEPTED_TYPES: dict[Any, Callable[[torch.dtype], bool]] = {
    functional.hardshrink: lambda dtype: dtype.is_floating_point,
    functional.softshrink: lambda dtype: dtype.is_floating_point,
    functional.one_hot: lambda dtype: dtype is torch.int64,
}
_READING_STRIDES = "as_strided", "triton_kernel_wrapper"  # parts of names


def _name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _examples(node: fx.Node) -> dict[fx.Node, torch.Tensor]:
    """Return the dense tensor that Dynamo predicts for each of a node's inputs that is one."""
    values = {source: source.meta.get("example_value") for source in node.all_input_nodes}
    return {
        source: value
        for source, value in values.items()
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
    }


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """A dropout that drops nothing returns its very input, so that a write to the result reaches that."""
    dropped = functional.dropout(input, p, training, inplace)
    return dropped if training and p != 0 else input


def _builtin_dropout(input: torch.Tensor, p: float, train: bool) -> Any:
    return _dropout(input, p, train)


def _multilabel_margin_loss(
    input: torch.Tensor,
    target: torch.Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> torch.Tensor:
    """A row's labels end at its first -1. PyTorch's decomposition takes each later place for the label 0."""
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
    """The labels go through a lookup, which refuses one that names no class."""
    if num_classes == -1:
        return functional.one_hot(input)
    classes = torch.arange(num_classes, device=input.device)
    return (functional.embedding(input, classes[:, None]) == classes).long()


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.dropout: _dropout,
    torch.dropout: _builtin_dropout,
    functional.one_hot: _one_hot,
    functional.multilabel_margin_loss: _multilabel_margin_loss,
}


def _one_by_one(foreach: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run an in-place `foreach` for each place in its lists in turn, so that each sees the earlier writes."""

    def part(arg: Any, place: int) -> Any:
        is_list = isinstance(arg, list | tuple) or (isinstance(arg, torch.Tensor) and arg.ndim == 1)
        return arg[place : place + 1] if is_list else arg

    for place in range(len(args[0])):
        foreach(*(part(arg, place) for arg in args), **{key: part(arg, place) for key, arg in kwargs.items()})
    return args[0]


def _is_foreach_on_shared_memory(node: fx.Node) -> bool:
    """Tell whether it is an in-place `foreach` that uses the memory that it writes at another place too."""
    name, examples = _name(node), _examples(node)
    if not (name.startswith("_foreach_") and name.endswith("_") and node.args):
        return False
    places: dict[int, set[int | None]] = {}  # by storage; None is every place
    written = set()
    for position, arg in enumerate((*node.args, *node.kwargs.values())):
        for place, item in enumerate(arg) if isinstance(arg, list | tuple) else [(None, arg)]:
            if isinstance(item, fx.Node) and item in examples:
                storage = torch_internals.storage_id(examples[item])
                places.setdefault(storage, set()).add(place)
                if position == 0:
                    written.add(storage)
    return any(len(places[storage]) > 1 for storage in written)


def _expect_nesting(x: torch.Tensor, predicted: list[int] | None) -> None:
    """Dynamo has turned each `x.stride()` into what it predicts, which for a few operations is not eager's.

    The strides that are passed on may then be meant for either layout, and only eager PyTorch can tell.
    """
    if torch_internals.is_fake(x) and nesting(x) != predicted:
        raise torch_internals.SkipFrame("it reads through strides that the tracer has predicted wrongly")


def _correct(node: fx.Node) -> None:
    accepts = _ACCEPTED_TYPES.get(node.target)
    if accepts and not all(accepts(value.dtype) for value in _examples(node).values()):
        raise torch_internals.SkipFrame("eager PyTorch refuses the type of an argument")
    if node.target in _REPLACEMENTS:
        node.target = _REPLACEMENTS[node.target]
    elif _is_foreach_on_shared_memory(node):
        node.target = functools.wraps(node.target)(functools.partial(_one_by_one, node.target))
    elif any(part in _name(node) for part in _READING_STRIDES):
        with node.graph.inserting_before(node):
            for source, value in _examples(node).items():
                node.graph.call_function(_expect_nesting, (source, nesting(value)))


def correct(module: fx.GraphModule) -> None:
    """Mend the module's graph, and the graphs inside it, such as a checkpoint's.

    `SkipFrame` tells Dynamo to leave the whole function to eager PyTorch.
    """
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in list(part.graph.nodes):
                if node.op in ("call_function", "call_method"):
                    _correct(node)
            part.recompile()

"""Arguments that overlap one that the function writes.

AOTAutograd compiles a graph for the overlaps of its first call, and Dynamo does not guard them all. So a
graph that writes compares them at each call, and leaves a call with other overlaps to eager PyTorch.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import fx

from ..memory.adapters import torch_internals


class _Span(NamedTuple):
    """The bytes of its storage between the first and the last element of an argument."""

    start: int
    stop: int
    place: int


def _span(x: torch.Tensor, place: int) -> _Span:
    first, strides = x.storage_offset(), x.stride()
    last = first + sum(map(operator.mul, x.shape, strides)) - sum(strides)
    return _Span(first * x.itemsize, (last + 1) * x.itemsize, place)


def _overlaps(args: Sequence[Any], tensors: Sequence[int], written: Set[int]) -> list[list[Any]]:
    """Describe each run of arguments whose spans meet, if one of them is written."""
    by_storage = collections.defaultdict[int, list[int]](list)
    for place in tensors:
        by_storage[torch_internals.storage_id(args[place])].append(place)
    runs: list[list[_Span]] = []
    for places in by_storage.values():
        if len(places) == 1 or written.isdisjoint(places):
            continue
        end = 0
        for span in sorted(_span(args[place], place) for place in places if args[place].numel()):
            if span.start >= end:
                runs.append([])
            runs[-1].append(span)
            end = max(end, span.stop)
    return [
        [(span, args[span.place].shape, args[span.place].stride()) for span in run]
        for run in runs
        if len(run) > 1 and any(span.place in written for span in run)
    ]


def _written(count: int) -> set[int]:
    """Return the places of the arguments that the graph which AOTAutograd has just compiled may write."""
    context = torch_internals.TracingContext.try_get()
    if context is None:  # Dynamo is not the caller, so AOTAutograd has left no record
        return set(range(count))
    inputs = context.fw_metadata.input_info
    written = {place for place, info in enumerate(inputs) if info.mutates_data}
    is_renumbered = len(inputs) != count  # it has merged arguments that overlap, or taken a subclass apart
    return set(range(count)) if written and is_renumbered else written


def watching_overlap(fast: Callable[..., Any], eager: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Return a function that calls `fast` where its arguments overlap as `inputs` do, and else `eager`."""
    tensors = [n for n, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.layout is torch.strided]
    tensors = [place for place in tensors if not inputs[place].is_nested]
    written = _written(len(inputs))
    if not written or len(tensors) < 2:
        return fast
    traced = _overlaps(inputs, tensors, written)
    pick, storage = operator.itemgetter(*tensors), torch_internals.storage_id

    def run(*args: Any) -> Any:
        are_apart = len(set(map(storage, pick(args)))) == len(tensors)
        found = [] if are_apart else _overlaps(args, tensors, written)
        return fast(*args) if found == traced else eager(*args)

    return run

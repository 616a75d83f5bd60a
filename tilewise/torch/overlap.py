"""Guards against arguments that overlap one that the function writes.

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
    """A span is the bytes of a storage from an argument's first element to the end of its last."""

    start: int
    stop: int
    place: int  # of the argument


def _span(tensor: torch.Tensor, place: int) -> _Span:
    first, strides = tensor.storage_offset(), tensor.stride()
    last = first + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)  # each index at extent - 1
    return _Span(first * tensor.itemsize, (last + 1) * tensor.itemsize, place)


def _overlaps(args: Sequence[Any], tensor_places: Sequence[int], written: Set[int]) -> list[list[Any]]:
    """Return each cluster of arguments whose spans overlap, if one of them is written.

    A cluster is a list of spans, each with its tensor's shape and strides. The spans [0, 8), [4, 12) and
    [12, 16) of one storage give one cluster, of the first two.
    """
    by_storage = collections.defaultdict[int, list[int]](list)
    for place in tensor_places:
        by_storage[torch_internals.storage_id(args[place])].append(place)
    clusters: list[list[_Span]] = []
    for places in by_storage.values():
        if len(places) == 1 or written.isdisjoint(places):
            continue
        end = 0
        for span in sorted(_span(args[place], place) for place in places if args[place].numel()):
            if span.start >= end:
                clusters.append([])
            clusters[-1].append(span)
            end = max(end, span.stop)
    overlaps = []
    for cluster in clusters:
        if len(cluster) > 1 and any(span.place in written for span in cluster):
            overlaps.append([(span, args[span.place].shape, args[span.place].stride()) for span in cluster])
    return overlaps


def written_places(count: int) -> set[int]:
    """Return the places of those among `count` arguments that the graph being compiled may write."""
    context = torch_internals.TracingContext.try_get()
    if context is None:  # Dynamo is not the caller, so AOTAutograd has left no record.
        return set(range(count))
    inputs = context.fw_metadata.input_info
    written = {place for place, info in enumerate(inputs) if info.mutates_data}
    is_renumbered = len(inputs) != count  # It has merged arguments that overlap, or taken a subclass apart.
    return set(range(count)) if written and is_renumbered else written


def with_overlap_guard(
    compiled: Callable[..., Any], eager: fx.GraphModule, inputs: Sequence[Any], written: Set[int]
) -> Callable[..., Any]:
    """Return a function that calls `compiled` if its arguments overlap as `inputs` do, and else `eager`."""
    tensor_places = [
        place
        for place, value in enumerate(inputs)
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
    ]
    if not written or len(tensor_places) < 2:
        return compiled
    traced_overlaps = _overlaps(inputs, tensor_places, written)
    pick_tensors = operator.itemgetter(*tensor_places)
    storage_id = torch_internals.storage_id

    def run(*args: Any) -> Any:
        share_no_storage = len(set(map(storage_id, pick_tensors(args)))) == len(tensor_places)
        overlaps = [] if share_no_storage else _overlaps(args, tensor_places, written)
        return compiled(*args) if overlaps == traced_overlaps else eager(*args)

    return run

"""The zeros that fill a blocked tensor's last blocks."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator

from ...memory.desc import MemoryDesc, factors, has_spare_half
from ..graph.dataflow import Dataflow
from ..graph.indexing import identity
from ..graph.joins import Padding, Zero
from ..graph.node import Shape
from ..graph.pointwise import Convert
from .boxes import OperandView
from .placement import MOST_WOVEN, WOVEN_SIZE
from .places import offset_in, view_of

_FEW = 4  # the most values in a block that is written whole, with its zeros


def padding(desc: MemoryDesc) -> Iterator[tuple[Shape, OperandView]]:
    """The ranges of a tensor's buffer that must be zero."""
    shape, padded, rank = desc.shape, desc.padded_shape, len(desc.shape)
    for dim in range(rank):
        if padded[dim] > shape[dim]:
            extents = (*shape[:dim], padded[dim] - shape[dim], *padded[dim + 1 :])
            view = view_of(offset_in(desc, identity([shape[dim] * (d == dim) for d in range(rank)])), extents)
            assert isinstance(view, OperandView)
            yield extents, view
    if has_spare_half(desc):
        yield (), OperandView(math.prod(padded), ())


def with_padding(flow: Dataflow, node: int, desc: MemoryDesc) -> tuple[Dataflow, tuple[int, MemoryDesc]]:
    """An output with its zeros as elements, if they lie between every few values. The graph is then a copy.

    Three channels in nChw16c are then written a whole block at a time, and not in two passes.
    """
    gaps = [whole - extent for extent, whole in zip(desc.shape, desc.padded_shape, strict=True)]
    dims = [dim for dim, gap in enumerate(gaps) if gap]
    if len(dims) != 1 or desc.dtype.is_packed or math.prod(desc.shape) < WOVEN_SIZE:
        return flow, (node, desc)
    size = desc.padded_shape[dims[0]]
    if (
        factors(desc, dims[0])[0] != (size, desc.dtype.width)
        or size > MOST_WOVEN
        or desc.shape[dims[0]] > _FEW
    ):
        return flow, (node, desc)
    flow = copy.copy(flow)
    value = flow.append(Convert(dtype=desc.dtype), node)
    padded = flow.append(Padding(tuple((0, gap) for gap in gaps)), value, flow.append(Zero(), value))
    whole = MemoryDesc(desc.padded_shape, desc.dtype, desc.layout, strides=desc.strides, offset=desc.offset)
    return flow, (padded, whole)

"""The zeros that fill the last blocks of a tensor in a blocked layout."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator

from ...memory.desc import MemoryDesc, dimension_digits, has_spare_half_byte
from ..graph.dataflow import Dataflow
from ..graph.indexing import shifted_map
from ..graph.joins import BlockPadding, Zero
from ..graph.node import Shape
from ..graph.pointwise import Convert
from .boxes import OperandView
from .offsets import offset_in, view_of
from .placement import MAX_WOVEN_STORES, MIN_WOVEN_ELEMENTS

_MAX_VALUES_AMONG_ZEROS = 4  # in a block that is written whole, together with its zeros


def padding_ranges(desc: MemoryDesc) -> Iterator[tuple[Shape, OperandView]]:
    """Yield the shape and the place of each range of a tensor's buffer that must be zero. None overlap.

    Seventeen channels in nChw16c are padded to 32, which leaves a range of 15:

    >>> [shape for shape, _ in padding_ranges(MemoryDesc((2, 17, 5, 5), "f32", "nChw16c"))]
    [(2, 15, 5, 5)]
    """
    shape, padded, rank = desc.shape, desc.padded_shape, len(desc.shape)
    for dim in range(rank):
        if padded[dim] > shape[dim]:
            extents = (*shape[:dim], padded[dim] - shape[dim], *padded[dim + 1 :])
            starts = [shape[dim] if other == dim else 0 for other in range(rank)]
            view = view_of(offset_in(desc, shifted_map(starts)), extents)
            assert isinstance(view, OperandView)
            yield extents, view
    if has_spare_half_byte(desc):
        yield (), OperandView(math.prod(padded), ())


def with_explicit_padding(
    flow: Dataflow, node: int, desc: MemoryDesc
) -> tuple[Dataflow, tuple[int, MemoryDesc]]:
    """Make an output's padding part of its value, if zeros lie between every few of its elements.

    Return a copy of the graph that pads the value, and the output's new node and descriptor; or else all
    three as they were. Three channels in nChw16c are then written a whole block at a time, and not in two
    passes.
    """
    gaps = [padded - extent for extent, padded in zip(desc.shape, desc.padded_shape, strict=True)]
    padded_dims = [dim for dim, gap in enumerate(gaps) if gap]
    if len(padded_dims) != 1 or desc.dtype.is_packed or math.prod(desc.shape) < MIN_WOVEN_ELEMENTS:
        return flow, (node, desc)
    (dim,) = padded_dims
    block_size = desc.padded_shape[dim]
    is_one_innermost_block = dimension_digits(desc, dim)[0] == (block_size, desc.dtype.width)
    if (
        not is_one_innermost_block
        or block_size > MAX_WOVEN_STORES
        or desc.shape[dim] > _MAX_VALUES_AMONG_ZEROS
    ):
        return flow, (node, desc)
    flow = copy.copy(flow)
    value = flow.append(Convert(dtype=desc.dtype), node)
    zero = flow.append(Zero(), value)
    padded_value = flow.append(BlockPadding(tuple((0, gap) for gap in gaps)), value, zero)
    padded_desc = MemoryDesc(
        desc.padded_shape, desc.dtype, desc.layout, strides=desc.strides, offset=desc.offset
    )
    return flow, (padded_value, padded_desc)

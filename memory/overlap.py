"""Tests of whether tensors at given addresses share memory, and of whether one tensor overlaps itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from .desc import MemoryDesc, is_strided, sorted_loops
from .dlpack import unsigned_view
from .symbolic import with_fixed_sizes

# The candidates that NumPy may try before an overlap is assumed. Its type stubs allow only -1 and 0.
_MAX_WORK: Any = 10_000
_MAX_ENUMERATED = 1 << 22  # the most elements whose offsets are listed to decide self-overlap
_LOWEST_ADDRESS = 4096  # of the imaginary arrays that NumPy compares, so that neither has a null pointer


def intersecting_spans(
    addresses: Sequence[Any],
    spans: Sequence[tuple[int, int]],
    inputs: int,
    in_place: Container[tuple[int, int]],
) -> Iterator[tuple[int, int]]:
    """Yield (tensor, output) for each tensor whose range of bytes intersects that of an output.

    Tensor n covers [low, high) from `addresses[n]`, where that pair is `spans[n]`. A `high` of 0 marks an
    empty tensor or a number. The outputs are numbered from `inputs`. A pair that is in `in_place` and has one
    address is left out.

    >>> list(intersecting_spans([1000, 2000, 1040], [(0, 64), (0, 64), (0, 64)], 2, ()))
    [(0, 2)]
    """
    if len(spans) == inputs + 1:  # one output, as is usual: compare it with each input
        output_address = addresses[inputs]
        output_low, output_high = spans[inputs]
        if not output_high:
            return
        for n in range(inputs):
            address = addresses[n]
            low, high = spans[n]
            if (
                high
                and address + low < output_address + output_high
                and output_address + output_low < address + high
                and (address != output_address or (n, inputs) not in in_place)
            ):
                yield n, inputs
        return
    # Sweep up the addresses, and keep the (end, number) of each range that has begun and may not have ended.
    open_inputs: list[tuple[int, int]] = []
    open_outputs: list[tuple[int, int]] = []
    ranges = (
        (address + low, address + high, n)
        for n, (address, (low, high)) in enumerate(zip(addresses, spans, strict=False))
        if high
    )
    for start, end, number in sorted(ranges):
        open_outputs = [entry for entry in open_outputs if entry[0] > start]
        pairs = [(number, output) for _, output in open_outputs]
        if number < inputs:
            open_inputs.append((end, number))
        else:
            open_inputs = [entry for entry in open_inputs if entry[0] > start]
            pairs += [(source, number) for _, source in open_inputs]
            open_outputs.append((end, number))
        for pair in pairs:
            if addresses[pair[0]] != addresses[pair[1]] or pair not in in_place:
                yield pair


def share_memory(a: MemoryDesc, a_address: int, b: MemoryDesc, b_address: int) -> bool:
    """Return whether two tensors whose ranges of bytes intersect may have a byte in common.

    Two columns of one matrix do not. No memory is read, so the addresses may be a device's.
    """
    gapless = all(desc.nbytes == math.prod(desc.shape) * desc.dtype.width for desc in (a, b))
    if gapless or not (is_strided(a) and is_strided(b)):
        return True
    base = min(a_address, b_address) - _LOWEST_ADDRESS
    first = unsigned_view(a, a_address - base, readonly=True, owner=None)
    second = unsigned_view(b, b_address - base, readonly=True, owner=None)
    return np.may_share_memory(first, second, _MAX_WORK)


def overlaps_itself(desc: MemoryDesc) -> bool:
    """Return whether two indices share memory. A large tensor whose strides interleave is assumed to."""
    loops = sorted_loops(desc)
    if not desc.nbytes or not _strides_interleave(loops, desc.dtype.width):
        return False
    loops = with_fixed_sizes(loops)
    shortest_stride, _ = loops[0]
    if shortest_stride == 0 or math.prod(desc.padded_shape) > _MAX_ENUMERATED:
        return True
    offsets = functools.reduce(np.add.outer, (stride * np.arange(extent) for stride, extent in loops))
    return bool((np.diff(np.sort(offsets, axis=None)) < desc.dtype.width).any())


def _strides_interleave(loops: Sequence[tuple[int, int]], width: int) -> bool:
    """Return whether any of the sorted loops steps less far than the loops inside it reach."""
    reach = width
    for stride, extent in loops:
        if stride < reach:
            return True
        reach += stride * (extent - 1)
    return False

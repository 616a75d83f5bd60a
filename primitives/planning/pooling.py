"""Writes a pool, or its gradient, as passes of bands."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...memory.dtypes import S32, U8, DataType
from ..graph.bands import BandRule
from ..graph.indexing import WHOLE
from ..graph.node import Shape
from ..graph.reductions import Reduce
from ..graph.spatial import PoolNode
from ..graph.views import Slice, SliceItem
from ..scalar import bands, pooling
from ..scalar.pooling import PoolAxis, PoolTaps
from .band_passes import MAX_UNROLLED, AxisBand, PassBuilder, index_register, passes_of

_MIN_REDUCED_WINDOW = 32  # elements, from which windows that tile the source are the rows of a reduction


def _forward_bands(node: PoolNode, shape: Shape) -> list[AxisBand]:
    """Return the band of each axis that is pooled, from the last axis to the first.

    In that order, the first greatest along each axis is the first in the whole window.
    """
    result = []
    for dim, axis in enumerate(node.windows, len(shape) - len(node.windows)):
        extent = shape[dim]
        if extent >= axis.window * axis.dilation:
            count, step = axis.window, axis.dilation
        else:  # Every window reads the whole axis.
            count, step = int(extent), 1
        register = index_register(extent, axis.span, axis.stride, axis.before * step, axis.after)
        taps = PoolTaps(axis, count, step, node.count_padding)
        rule = BandRule(pooling.first_element, pooling.is_in_window, taps, register, step)
        own_extent = axis.result_extent(extent, node.ceil_mode)
        result.append(AxisBand(dim, rule, extent, own_extent, count, count <= MAX_UNROLLED, axis.stride))
    return result[::-1]


def _taps_of(band: AxisBand) -> PoolTaps:
    assert isinstance(band.rule.options, PoolTaps)
    return band.rule.options


def _tiles_the_source(axis: PoolAxis, band: AxisBand) -> bool:
    """Return whether the windows along an axis lie side by side from its start, and inside it."""
    is_adjacent = axis.stride == axis.window or band.own_extent == 1
    is_inside = band.own_extent * axis.window <= band.read_extent
    return axis.before == 0 and axis.dilation == 1 and is_adjacent and is_inside


def _add_block_reduction(
    passes: PassBuilder, node: PoolNode, source: int, forward: Sequence[AxisBand], working_type: DataType
) -> int:
    key = [SliceItem(0, band.own_extent * _taps_of(band).axis.window) for band in forward[::-1]]
    covered = passes.flow.add(Slice((..., *key)), source)
    block = tuple(WHOLE if band.own_extent == 1 else _taps_of(band).axis.window for band in forward[::-1])
    return passes.flow.add(Reduce(node.name, block=block, min_compute_type=working_type), covered)


def add_pool(passes: PassBuilder, node: PoolNode, source: int, working_type: DataType) -> int:
    """Add the nodes of a pool, and return its value before any conversion."""
    flow = passes.flow
    info = flow.infos[source]
    forward = _forward_bands(node, info.shape)
    is_large = math.prod(axis.window for axis in node.windows) >= _MIN_REDUCED_WINDOW
    if is_large and all(_tiles_the_source(_taps_of(band).axis, band) for band in forward):
        return _add_block_reduction(passes, node, source, forward, working_type)
    if node.name == "max":
        return passes.add_passes(bands.greatest, info.compute_type, source, forward)
    total = passes.add_passes(bands.weighted_sum, working_type, source, forward)
    sizes: list[int] = []
    for band in forward:
        later_axes = [None] * (len(info.shape) - 1 - band.axis)
        sizes += (
            flow.add(Slice((SliceItem(), *later_axes)), passes.indices(band)),
            passes.size(band, "read_extent"),
        )
    register = max(band.rule.register for band in forward)
    axes = tuple(map(_taps_of, forward))
    return passes.formula(pooling.mean, working_type, total, *sizes, axes=axes, register=register)


def _transposed(band: AxisBand, rule: BandRule) -> AxisBand:
    """Return the band from a pool's results back to its source, in which the taps are windows."""
    axis = _taps_of(band).axis
    count = int(min(-(-axis.span // axis.stride), band.own_extent))
    rule = rule._replace(first=pooling.first_window, step=1)
    return AxisBand(
        band.axis, rule, band.own_extent, band.read_extent, count, count <= MAX_UNROLLED, advance=1
    )


def _with_table_of_weights(passes: PassBuilder, band: AxisBand, dtype: DataType) -> AxisBand:
    """Store a band's weights, unless it has so many taps that they might outgrow the tensor."""
    return band._replace(weights=passes.weights(band, dtype)) if band.is_unrolled else band


def add_pool_gradient(
    passes: PassBuilder, node: PoolNode, inputs: Sequence[int], shape: Shape, working_type: DataType
) -> int:
    """Add the nodes of a pool's gradient. A max pool first finds again where each window has its greatest."""
    diff_dst, source = inputs[0], inputs[-1]
    info, forward = passes.flow.infos[source], _forward_bands(node, shape)
    if node.name == "mean":
        backward = [_transposed(band, band.rule._replace(weight=pooling.share_of_mean)) for band in forward]
        backward = [_with_table_of_weights(passes, band, working_type) for band in backward]
        return passes.add_passes(bands.weighted_sum, working_type, diff_dst, backward)

    steps = []
    for in_pass in passes_of(forward):
        source = passes.in_layout(source, info.layout)
        place_type = U8 if in_pass[0].is_unrolled else S32
        steps.append((in_pass, passes.add_pass(bands.place_of_greatest, place_type, [source], in_pass)))
        source = passes.add_pass(bands.greatest, info.compute_type, [source], in_pass)
    for in_pass, places in reversed(steps):
        backward = []
        for position, band in enumerate(in_pass):
            taps = _taps_of(band)._replace(
                place_unit=math.prod(later.tap_count for later in in_pass[position + 1 :])
            )
            rule = band.rule._replace(weight=pooling.place_in_window, options=taps)
            backward.append(_with_table_of_weights(passes, _transposed(band, rule), S32))
        tables = [passes.in_layout(value, info.layout) for value in (diff_dst, places)]
        diff_dst = passes.add_pass(bands.routed_sum, working_type, tables, backward)
    return diff_dst

"""Writes a resampling, or its gradient, as passes of bands."""

from __future__ import annotations

from collections.abc import Sequence

from ...memory.dtypes import F64, S32, U8, DataType
from ..graph.axes import checked_axis
from ..graph.bands import BandRule
from ..graph.lookups import Take
from ..graph.node import Shape
from ..graph.pointwise import Convert
from ..graph.spatial import ResampleNode
from ..graph.views import Slice, SliceItem
from ..scalar import bands, filters
from ..scalar.elements import Element, floating
from ..scalar.filters import Filter
from .band_passes import MAX_UNROLLED, AxisBand, PassBuilder


def _ceil_div(n: int, divisor: int) -> int:
    return (n + divisor - 1) // divisor


def _band(
    filter: Filter, axis: int, rule: BandRule, read_extent: int, own_extent: int, reach: int
) -> AxisBand:
    """Return a band with taps enough for a filter's `reach`. With antialiasing, no count is compiled in."""
    count = min(_ceil_div(reach, own_extent), read_extent)
    is_unrolled = not filter.antialias and count <= MAX_UNROLLED
    return AxisBand(
        axis, rule, read_extent, own_extent, count, is_unrolled, _ceil_div(read_extent, own_extent)
    )


def _forward_band(filter: Filter, axis: int, extent: int, size: int) -> AxisBand:
    rule = BandRule(filters.first_element, filters.weight_of_element, filter, "i64")
    return _band(filter, axis, rule, extent, size, filter.reach(extent, size))


def _resized_axes(
    node: ResampleNode, shape: Shape, even_if_equal: bool = False
) -> list[tuple[int, int, int]]:
    """Return each axis whose extent changes, with the old extent and the new one, the last axis first."""
    sizes = {checked_axis(axis, len(shape)): size for axis, size in zip(node.axes, node.size, strict=True)}
    dims = [dim for dim in sorted(sizes, reverse=True) if even_if_equal or shape[dim] != sizes[dim]]
    return [(dim, shape[dim], sizes[dim]) for dim in dims]


def _in_cheapest_order(axis_bands: Sequence[AxisBand]) -> list[AxisBand]:
    """Shrink the first axes first, and grow them last, so that the most data meets the longest rows."""
    shrinking = [band for band in axis_bands if band.own_extent < band.read_extent]
    return [*shrinking[::-1], *(band for band in axis_bands if band.own_extent >= band.read_extent)]


def _in_pillows_order(axis_bands: Sequence[AxisBand]) -> Sequence[AxisBand]:
    """Take the last axis first, unless an image loses over twice as many rows as columns, as Pillow 13 does.

    Each pass rounds to bytes, so the order is part of the result.
    """
    if len(axis_bands) != 2:
        return axis_bands
    lost_columns, lost_rows = (band.read_extent - band.own_extent for band in axis_bands)
    return axis_bands[::-1] if lost_rows > 2 * lost_columns and lost_rows > 0 else axis_bands


def _share(weight: Element, total: Element) -> Element:
    return floating(weight.value / total.value)


def _totals(passes: PassBuilder, filter: Filter, band: AxisBand) -> int:
    """Add the vector of the sums of each sample's weights, for a forward band."""
    sizes = [passes.size(band, field) for field in ("origin", "read_extent", "own_extent", "tap_count")]
    inputs = passes.indices(band), passes.stored(passes.first_taps(band)), *sizes
    return passes.stored(passes.formula(filters.total, F64, *inputs, filter=filter))


def _cropped(filter: Filter, band: AxisBand, start: int, stop: int) -> tuple[AxisBand, SliceItem]:
    """Return a forward band that computes only some results, and the elements of the source that it reads."""
    extent, size = band.read_extent, band.own_extent

    def first_tap(o: int) -> int:
        return ((2 * o + 1) * extent - filter.reach(extent, size) + size) // (2 * size)

    # One element on either side allows for the rounding of the kernel's own arithmetic.
    low = max(min(first_tap(start), extent - band.tap_count) - 1, 0)
    high = min(max(first_tap(stop - 1), 0) + band.tap_count + 1, extent)
    return band._replace(results=(start, stop), origin=low), SliceItem(low, high)


def add_resampling(
    passes: PassBuilder,
    node: ResampleNode,
    source: int,
    working_type: DataType,
    needed: Sequence[tuple[int, int] | None],
) -> int:
    """Add the nodes of a resampling, and return its value before any conversion.

    `needed` has for each axis the start and the stop of the results to compute, or None for all.
    """
    flow, filter = passes.flow, node.filter
    info = flow.infos[source]
    is_in_fixed_point = node.is_in_fixed_point(info.compute_type, node.dtype or info.dtype)
    key = [SliceItem(*results) if results else SliceItem() for results in needed]
    forward = []
    # A photograph that happens to have the wanted width or height runs the same kernels as any other.
    for axis, extent, size in _resized_axes(node, info.shape, even_if_equal=is_in_fixed_point):
        band, results = _forward_band(filter, axis, extent, size), needed[axis]
        if results:
            band, key[axis] = _cropped(filter, band, *results)
        weights = passes.weights(band)
        if filter.antialias:
            weights = passes.formula(_share, F64, weights, _totals(passes, filter, band))
        if is_in_fixed_point:
            weights = passes.formula(filters.in_fixed_point, S32, weights)
        else:
            weights = flow.add(Convert(dtype=working_type), weights)
        forward.append(band._replace(weights=weights))
    if any(needed):
        source = flow.add(Slice(tuple(key), dtype=info.compute_type, layout=info.layout), source)

    if is_in_fixed_point:  # The result is stored alike in either order, so what follows has the same kernels.
        return passes.stored(
            passes.add_passes(bands.fixed_point_sum, U8, source, _in_pillows_order(forward)), info.layout
        )
    if filter.method == "nearest":
        return passes.add_passes(bands.pick, info.compute_type, source, forward)
    return passes.add_passes(bands.weighted_sum, working_type, source, _in_cheapest_order(forward))


def add_resampling_gradient(
    passes: PassBuilder, node: ResampleNode, diff_dst: int, shape: Shape, working_type: DataType
) -> int:
    """Add the nodes of the gradient of a resampling whose source has this shape. Its taps are samples."""
    flow, filter = passes.flow, node.filter
    rule = BandRule(filters.first_sample, filters.weight_in_sample, filter, "i64")
    backward = []
    for axis, extent, size in _resized_axes(node, shape):
        band = _band(filter, axis, rule, size, extent, filter.reach(extent, size))
        weights = passes.weights(band)
        if filter.antialias:
            totals = _totals(passes, filter, _forward_band(filter, axis, extent, size))
            at_taps = flow.add(Take((0,), 0, clips=True, checks=False), totals, passes.tap_indices(band))
            weights = passes.formula(_share, F64, weights, at_taps)
        backward.append(band._replace(weights=flow.add(Convert(dtype=working_type), weights)))
    return passes.add_passes(bands.weighted_sum, working_type, diff_dst, _in_cheapest_order(backward))

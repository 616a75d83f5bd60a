"""The gradients of scans and of rolling windows."""

from __future__ import annotations

import math

from ...memory.dtypes import F64, S64
from ..graph.axes import checked_axis
from ..graph.indexing import RowKind
from ..graph.views import SliceItem
from .builder import GraphValue
from .conversions import convert
from .elementwise import binary, select, unary
from .gradient_indices import indices_along
from .gradient_movement import pad_axis
from .gradient_reductions import equals_or_is_nan
from .gradient_shapes import broadcast_like, gradient_type
from .gradients import NodeCall, no_gradient
from .lookups import scatter_into
from .scans import rolling, running
from .views import flip, slice_axis


def scan_gradient(call: NodeCall) -> GraphValue:
    """Return the gradient of the source of a `Reduce` that scans its rows."""
    name, (src,), diff_dst = call.node.name, call.operands, call.diff_dst
    axis = checked_axis(call.node.axis[0], src.ndim)
    reverse, dtype = call.node.row_kind is RowKind.REVERSE_SCAN, gradient_type(src)

    def scanned(name: str, x: GraphValue, backwards: bool = False) -> GraphValue:
        return running(name, x, axis, reverse=reverse != backwards, min_compute_type=dtype)

    if name == "sum":
        return scanned("sum", diff_dst, backwards=True)
    if name == "prod":
        # A prefix with no zero passes its gradient to all its elements, and one with one zero just to that.
        is_zero = binary("eq", src, 0.0)
        factors = select(is_zero, 1.0, src)
        zero_count = scanned("sum", select(is_zero, 1.0, 0.0))
        terms = binary("mul", diff_dst, scanned("prod", factors))
        with_none, with_one = (
            scanned("sum", select(binary("eq", zero_count, count), terms, 0.0), backwards=True)
            for count in (0.0, 1.0)
        )
        of_zeros = select(binary("eq", zero_count, 1.0), with_one, 0.0)
        return select(is_zero, of_zeros, binary("div", with_none, factors))
    # As in PyTorch's `cummax`, each prefix passes its gradient to the latest element that equals its extreme.
    indices = {dim: indices_along(src, dim) for dim in range(src.ndim)}
    candidates = select(equals_or_is_nan(src, call.dst), indices[axis], S64.bounds[1] if reverse else 0)
    indices[axis] = scanned("min" if reverse else "max", candidates)
    return scatter_into("sum", broadcast_like(0.0, src), indices, 0, diff_dst, from_end=False, checks=False)


def _sum_over_readers(terms: GraphValue, window: int, axis: int) -> GraphValue:
    """Give each element the sum of a term for each window that holds it."""
    backwards = flip(terms, [axis])
    total, nan_count = (
        rolling("sum", x, window, axis, min_count=0)
        for x in (backwards, select(unary("isnan", backwards), 1.0, 0.0))
    )
    return flip(
        select(nan_count, math.nan, total), [axis]
    )  # A rolling sum skips NaN, but a gradient may not.


def _of_window_extremes(
    name: str, src: GraphValue, diff_dst: GraphValue, window: int, axis: int
) -> GraphValue:
    """Divide each window's gradient evenly among its extremes, in a logarithmic number of steps.

    A window of an even length is two of half that length, and one of an odd length is a shorter one and an
    element. So a window of 11 is built from those of 1, 2, 4, 5 and 10. The extremes and the counts of their
    ties are found on the way up, and the gradient for each tie is handed down the same way.
    """
    padded = pad_axis(src, axis, window - 1, 0, math.nan)
    extremes, ties = {1: padded}, {1: broadcast_like(1.0, padded)}  # of each whole window, by its length
    lengths = [window]
    while lengths[-1] > 1:
        lengths.append(lengths[-1] - 1 if lengths[-1] % 2 else lengths[-1] // 2)

    def halves(length: int) -> list[tuple[int, int, int]]:
        """Return the length of each part of a window, and how many elements lie before and after the part."""
        first = length - 1 if length % 2 else length // 2
        return [(first, 0, length - first), (length - first, first, 0)]

    def part(values: dict[int, GraphValue], length: int, before: int, after: int) -> GraphValue:
        return slice_axis(values[length], axis, SliceItem(before, -after or None))

    def where_extreme(x: GraphValue, length: int, half: tuple[int, int, int]) -> GraphValue:
        return select(binary("eq", part(extremes, *half), extremes[length]), x, 0.0)

    for length in reversed(lengths[:-1]):
        extremes[length] = binary(f"f{name}", *(part(extremes, *half) for half in halves(length)))
        ties[length] = binary(
            "add", *(where_extreme(part(ties, *half), length, half) for half in halves(length))
        )
    shares = {window: binary("div", diff_dst, ties[window])}
    for length in lengths[:-1]:
        for half in halves(length):
            shorter, before, after = half
            share = pad_axis(where_extreme(shares[length], length, half), axis, before, after)
            shares[shorter] = binary("add", shares[shorter], share) if shorter in shares else share
    return slice_axis(shares[1], axis, SliceItem(window - 1))


def _of_window_moments(call: NodeCall, count: GraphValue, axis: int) -> GraphValue:
    """A window adds `weight * (x - mean)` to each element, and the two products are summed apart, in f64."""
    window, (src, _, ddof) = call.node.window, call.operands
    src, count = convert(src, F64), convert(count, F64)
    weight = binary("div", call.diff_dst, binary("sub", count, ddof))
    if call.node.name == "var":
        weight = binary("mul", weight, 2.0)
    else:
        weight = select(binary("eq", call.dst, 0.0), 0.0, binary("div", weight, call.dst))
    is_void = unary("isnan", call.dst)
    weighted_mean = binary("mul", weight, rolling("mean", src, window, axis, min_count=1))
    weights, weighted_means = (
        _sum_over_readers(select(is_void, 0.0, terms), window, axis) for terms in (weight, weighted_mean)
    )
    return binary("sub", binary("mul", src, weights), weighted_means)


def rolling_gradient(call: NodeCall, position: int) -> GraphValue | None:
    """A window with too few numbers passes on no gradient, and a NaN that was skipped gets none."""
    if position == 2:
        raise no_gradient(f"the ddof of {call.node.label}")
    if position == 1:
        return None
    name, window, (src, min_count, _) = call.node.name, call.node.window, call.operands
    axis = checked_axis(call.node.axis[0], src.ndim)
    is_nan = unary("isnan", src)
    count = rolling("sum", select(is_nan, 0.0, 1.0), window, axis, min_count=0)
    has_too_few = binary("lt", count, min_count)
    if name in ("min", "max"):
        gradient = _of_window_extremes(name, src, select(has_too_few, 0.0, call.diff_dst), window, axis)
    elif name in ("var", "std"):
        gradient = _of_window_moments(call, count, axis)
    else:
        terms = call.diff_dst if name == "sum" else binary("div", call.diff_dst, count)
        gradient = _sum_over_readers(select(has_too_few, 0.0, terms), window, axis)
    return select(is_nan, 0.0, gradient)

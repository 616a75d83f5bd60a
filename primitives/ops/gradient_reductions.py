"""The gradients of the reductions, along axes or within blocks."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..graph.axes import checked_axes
from ..graph.reductions import Reduce
from ..scalar.functions import formulas
from .builder import GraphValue
from .conversions import convert
from .elementwise import binary, select, unary
from .gradient_indices import broadcast_over_blocks, element_count
from .gradient_shapes import broadcast_like, formula, gradient_type
from .gradients import NodeCall, no_gradient
from .reductions import accumulate
from .views import WHOLE_AXIS, strided_slice


class _ReducedRows:
    """The rows of a reduction's source. A value *for each row* has the shape of the reduction's result."""

    def __init__(self, call: NodeCall) -> None:
        self.node: Reduce = call.node
        self.src, self.dst, self.diff_dst = call.operands[0], call.dst, call.diff_dst
        self._axes = checked_axes(self.node.axis, self.src.ndim)

    def reduce(self, name: str, x: GraphValue) -> GraphValue:
        """Reduce another tensor of the source's shape, over the same rows."""
        node, dtype = self.node, gradient_type(x)
        return accumulate(
            name, x, node.axis, keepdims=node.keepdims, block=node.block, min_compute_type=dtype
        )

    def spread(self, for_each_row: GraphValue) -> GraphValue:
        """Return a view that broadcasts to the source, and gives each element the value for its row."""
        if self.node.block is not None:
            return broadcast_over_blocks(for_each_row, self.node.block, self.src)
        if self.node.keepdims:
            return for_each_row
        key = tuple(None if dim in self._axes else WHOLE_AXIS for dim in range(self.src.ndim))
        return strided_slice(for_each_row, key)

    def length(self) -> GraphValue:
        """Return the number of elements in each row. The blocks at an edge may have fewer than the rest."""
        if self.node.block is None:
            return element_count(self.src, self._axes)
        return self.reduce("sum", broadcast_like(1.0, self.src))


def equals_or_is_nan(x: GraphValue, extreme: GraphValue) -> GraphValue:
    """Return which elements an extreme may have come from, given that NaN wins."""
    return binary("max", binary("eq", x, extreme), unary("isnan", x))


def _sum(rows: _ReducedRows) -> GraphValue:
    return broadcast_like(rows.spread(rows.diff_dst), rows.src)


def _mean(rows: _ReducedRows) -> GraphValue:
    return broadcast_like(rows.spread(binary("div", rows.diff_dst, rows.length())), rows.src)


def _prod(rows: _ReducedRows) -> GraphValue:
    """An element's gradient is the product of the others, which is 0 if any of those is."""
    is_zero = binary("eq", rows.src, 0.0)
    factors = select(is_zero, 1.0, rows.src)
    zeros = select(is_zero, 1.0, 0.0)
    others = binary("div", rows.spread(rows.reduce("prod", factors)), factors)
    has_other_zero = binary("gt", rows.spread(rows.reduce("sum", zeros)), zeros)
    return binary("mul", rows.spread(rows.diff_dst), select(has_other_zero, 0.0, others))


def _deviations_over_freedom(rows: _ReducedRows) -> tuple[GraphValue, GraphValue]:
    """Return each element's distance from its row's mean, and `diff_dst` over the degrees of freedom."""
    deviations = rows.src
    for _ in range(2):  # The second mean is what rounding took from the first.
        deviations = binary("sub", deviations, rows.spread(rows.reduce("mean", deviations)))
    freedom = rows.length()
    if rows.node.ddof:
        freedom = binary("max", binary("sub", freedom, float(rows.node.ddof)), 0.0)
    return deviations, binary("div", rows.diff_dst, freedom)


def _var(rows: _ReducedRows) -> GraphValue:
    deviations, factor = _deviations_over_freedom(rows)
    return binary("mul", deviations, rows.spread(binary("mul", factor, 2.0)))


def _over_result(rows: _ReducedRows, x: GraphValue) -> GraphValue:
    """Divide by each row's result. As in PyTorch, a row whose result is 0 gives 0."""
    result = convert(rows.dst, gradient_type(x))
    return binary("div", x, rows.spread(select(binary("eq", result, 0.0), math.inf, result)))


def _std(rows: _ReducedRows) -> GraphValue:
    deviations, factor = _deviations_over_freedom(rows)
    return binary("mul", _over_result(rows, deviations), rows.spread(factor))


def _norm(rows: _ReducedRows) -> GraphValue:
    return binary("mul", _over_result(rows, rows.src), rows.spread(rows.diff_dst))


def _logsumexp(rows: _ReducedRows) -> GraphValue:
    """The gradient is a softmax. `exp(src - dst)` would have the rounding error of a large `dst`."""
    peak = rows.spread(rows.reduce("peak", rows.src))
    weights = formula("logsumexp_backward", formulas.softmax_weight, rows.src, peak)
    reciprocal = formula("logsumexp_backward", formulas.reciprocal_of_total, rows.reduce("sum", weights))
    return binary("mul", binary("mul", weights, rows.spread(reciprocal)), rows.spread(rows.diff_dst))


def _shared_among_ties(rows: _ReducedRows, candidates: GraphValue) -> GraphValue:
    """Divide a row's gradient evenly among the candidates that equal its result, as PyTorch's `amax` does."""
    is_tied = equals_or_is_nan(candidates, rows.spread(rows.dst))
    share = binary("div", rows.diff_dst, rows.reduce("sum", select(is_tied, 1.0, 0.0)))
    return select(is_tied, rows.spread(share), 0.0)


def _extreme(rows: _ReducedRows) -> GraphValue:
    return _shared_among_ties(rows, rows.src)


def _absmax(rows: _ReducedRows) -> GraphValue:
    return binary("mul", _shared_among_ties(rows, unary("abs", rows.src)), unary("sign", rows.src))


def _below(rows: _ReducedRows) -> GraphValue:
    return unary("neg", _shared_among_ties(rows, unary("neg", rows.src)))


_RULES: dict[str, Callable[[_ReducedRows], GraphValue]] = {
    "sum": _sum,
    "mean": _mean,
    "prod": _prod,
    "var": _var,
    "std": _std,
    "norm": _norm,
    "logsumexp": _logsumexp,
    "min": _extreme,
    "max": _extreme,
    "absmax": _absmax,
    # The reductions that only serve other operations.
    "peak": _extreme,
    "magnitude": _absmax,
    "above": _extreme,
    "below": _below,
}


def reduction_gradient(call: NodeCall) -> GraphValue:
    """Return the gradient of the source of a `Reduce` that folds its rows."""
    if call.node.name not in _RULES:
        raise no_gradient(call.node.label)
    return _RULES[call.node.name](_ReducedRows(call))

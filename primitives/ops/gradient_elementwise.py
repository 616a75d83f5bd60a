"""The gradients of the nodes that compute each element from one element of each operand."""

from __future__ import annotations

from typing import Any

from ...memory.dtypes import E8M0
from ..graph.axes import checked_axis
from ..graph.catalogued import BinaryFunction, UnaryFunction, UnaryGradient
from ..graph.pointwise import Convert, WeightedSum, Where
from ..graph.quantization import Dequantize, DynamicScale, Quantize
from ..graph.randomness import StochasticQuantize
from ..scalar.functions import derivatives
from .builder import GraphValue
from .elementwise import binary, select, unary, unary_backward
from .gradient_shapes import broadcast_like, formula, gradient_type, sum_like
from .gradients import NodeCall, NodeRules, no_gradient
from .quantization import dequantize
from .reductions import accumulate


def _given_parameters(call: NodeCall, first: int) -> list[GraphValue | None]:
    """Return the optional parameters of a node, which start at the operand `first`, with None for a gap."""
    remaining = iter(call.operands[first:])
    return [next(remaining) if is_present else None for is_present in call.node.has_parameter]


def _parameters_or_defaults(call: NodeCall, first: int) -> list[Any]:
    pairs = zip(_given_parameters(call, first), call.node.entry.defaults, strict=False)
    return [default if value is None else value for value, default in pairs]


def _parameter_place(call: NodeCall, position: int) -> int:
    """Return which of a node's optional parameters is the one at `position` among those that are present."""
    return [place for place, is_present in enumerate(call.node.has_parameter) if is_present][position]


def _unary(call: NodeCall, position: int) -> GraphValue | None:
    name, x = call.node.name, call.operands[0]
    if name == "mantissa":
        return binary("ldexp", call.diff_dst, unary("neg", unary("exponent", x)))
    if call.node.entry.slope is None:
        return None
    if position == 0:
        return unary_backward(name, call.diff_dst, x, *_given_parameters(call, 1))
    derivative = derivatives.PARAMETER_SLOPES[name][_parameter_place(call, position - 1)]
    slope = formula(f"{name}_backward", derivative, x, *_parameters_or_defaults(call, 1))
    return sum_like(binary("mul", call.diff_dst, slope), call.operands[position])


def _unary_gradient(call: NodeCall, position: int) -> GraphValue | None:
    node, (gradient, x) = call.node, call.operands[:2]
    if position == 0:
        return unary_backward(
            node.name, call.diff_dst, x, *_given_parameters(call, 2), from_dst=node.from_dst
        )
    if position > 1:
        raise no_gradient(f"the {('alpha', 'beta')[_parameter_place(call, position - 2)]} of {node.label}")
    derivative = (derivatives.CURVATURES_FROM_DST if node.from_dst else derivatives.CURVATURES).get(node.name)
    if derivative is None:
        return broadcast_like(0.0, x)
    curvature = formula(f"{node.label}_backward", derivative, x, *_parameters_or_defaults(call, 2))
    return binary("mul", binary("mul", call.diff_dst, gradient), curvature)


def _extreme(call: NodeCall, position: int) -> GraphValue:
    """As in PyTorch, `min` and `max` halve a tie, while `fmin` and `fmax` give it to the first operand."""
    name, (a, b), diff_dst = call.node.name, call.operands, call.diff_dst
    if name in ("fmin", "fmax"):
        takes_a = binary("max", binary("le" if name == "fmin" else "ge", a, b), unary("isnan", b))
        return select(takes_a, 0.0, diff_dst) if position else select(takes_a, diff_dst, 0.0)
    own, other = (b, a) if position else (a, b)
    share = select(binary("eq", a, b), binary("mul", diff_dst, 0.5), diff_dst)
    return select(binary("gt" if name == "min" else "lt", own, other), 0.0, share)


def _binary_before_sum(call: NodeCall, position: int) -> GraphValue | None:
    """Return the gradient of an operand as if it had been broadcast to the result's shape."""
    name, (a, b), diff_dst = call.node.name, call.operands, call.diff_dst
    if name == "add":
        return diff_dst
    if name == "sub":
        return unary("neg", diff_dst) if position else diff_dst
    if name == "mul":
        return binary("mul", diff_dst, a if position else b)
    if name == "div":  # The square of b could leave the range where the gradient does not.
        of_a = binary("div", diff_dst, b)
        return unary("neg", binary("mul", of_a, binary("div", a, b))) if position else of_a
    if name == "ldexp":
        return binary("ldexp", diff_dst, b)
    if name in ("min", "max", "fmin", "fmax"):
        return _extreme(call, position)
    derivative = None if call.node.entry.gives_bool else derivatives.BINARY_SLOPES[name][position]
    return derivative and binary("mul", diff_dst, formula(f"{name}_backward", derivative, a, b))


def _binary(call: NodeCall, position: int) -> GraphValue | None:
    gradient = _binary_before_sum(call, position)
    if gradient is None:
        return None
    is_broadcast = call.operands[1 - position].ndim > 0  # or may be, for other shapes
    return sum_like(gradient, call.operands[position]) if is_broadcast else gradient


def _select(call: NodeCall, position: int) -> GraphValue | None:
    if position == 0:
        return None
    choices = (call.diff_dst, 0.0) if position == 1 else (0.0, call.diff_dst)
    return sum_like(select(call.operands[0], *choices), call.operands[position])


def _weighted_sum(call: NodeCall, position: int) -> GraphValue:
    count = len(call.node.has_parameter)
    if position < count:
        scale = _given_parameters(call, count)[position]
        return call.diff_dst if scale is None else binary("mul", call.diff_dst, scale)
    term = call.operands[_parameter_place(call, position - count)]
    return sum_like(binary("mul", call.diff_dst, term), call.operands[position])


def _sum_to_scale(terms: GraphValue, node: Dequantize, scale: GraphValue) -> GraphValue:
    """Sum over all the places at which `dequantize` reads each of its scales."""
    if not scale.ndim or (node.axis is None and node.block is None):
        return sum_like(terms, scale)
    if node.axis is None:
        return accumulate("sum", terms, block=node.block, min_compute_type=gradient_type(terms))
    other_axes = [dim for dim in range(terms.ndim) if dim != checked_axis(node.axis, terms.ndim)]
    return accumulate("sum", terms, other_axes, min_compute_type=gradient_type(terms))


def _dequantize(call: NodeCall, position: int) -> GraphValue:
    node, (src, scale, *zero_point) = call.node, call.operands
    grouping = {"axis": node.axis, "block": node.block}
    if position == 1:
        centred = dequantize(src, broadcast_like(1.0, scale), *zero_point, **grouping)
        return _sum_to_scale(binary("mul", call.diff_dst, centred), node, scale)
    of_src = dequantize(call.diff_dst, scale, **grouping)
    if position == 0:
        return of_src
    total = unary("neg", _sum_to_scale(of_src, node, scale))
    return sum_like(total, zero_point[0]) if scale.ndim else broadcast_like(total, zero_point[0])


def _dynamic_scale(call: NodeCall, position: int) -> GraphValue | None:
    """A scale that is a power of two is a step function. Any other is merely rounded."""
    return None if call.dst.info.dtype is E8M0 else binary("div", call.diff_dst, call.node.steps)


RULES: NodeRules = {
    Convert: lambda call, position: call.diff_dst,
    UnaryFunction: _unary,
    UnaryGradient: _unary_gradient,
    BinaryFunction: _binary,
    Where: _select,
    WeightedSum: _weighted_sum,
    Quantize: lambda call, position: None,
    StochasticQuantize: lambda call, position: None,
    Dequantize: _dequantize,
    DynamicScale: _dynamic_scale,
}

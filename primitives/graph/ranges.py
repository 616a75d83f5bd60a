"""Range analysis: bounds each integer in a graph, from its inputs' types, to find those that may overflow.

The product of two s32 inputs lies within 2**62 of zero, and so fits its compute type, s64. A product of three
may not. `exactness.py` rewrites the graphs that have such a value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..scalar.overflow import RANGE_RULES, IntegerRange, holds, max_magnitude, span, total_range
from .catalogued import BinaryFunction, UnaryFunction
from .dataflow import Dataflow
from .lookups import Iota, Take
from .node import Node, Shape, ValueInfo
from .pointwise import Convert, Pointwise, WeightedSum, Where
from .reductions import Reduce

# Bounds on a tensor's number of elements. All usual shapes get the first, so that they can share a recipe.
_USUAL_MAX_SIZE = 1 << 31
_MAX_SIZE = (1 << 63) - 1


def must_be_exact(node: Node, info: ValueInfo) -> bool:
    """Return whether a node's value is an integer that is not narrowed, so readers take it as exact."""
    if info.compute_type.is_float:
        return False
    if isinstance(node, Reduce):
        return node.name in ("sum", "prod", "min", "max", "absmax")
    return isinstance(node, Pointwise) and node.min_compute_type is not None and not node.always_narrows


def moved_positions(node: Node, input_count: int) -> Sequence[int]:
    """Return the positions of the inputs that a node copies its elements from. One that computes has none."""
    if isinstance(node, Where):
        return 1, 2
    if isinstance(node, Take):
        return (0,)
    return range(input_count) if isinstance(node, Convert) else ()


def _size_bound(shape: Shape) -> int:
    return _USUAL_MAX_SIZE if math.prod(shape) <= _USUAL_MAX_SIZE else _MAX_SIZE


def _unary_range(node: UnaryFunction, input_ranges: Sequence[IntegerRange]) -> IntegerRange | None:
    if node.name in ("ceil", "floor", "round", "trunc", "clip", "clip_v2"):
        return span(*input_ranges)
    low, high = input_ranges[0]
    if node.name == "relu" and len(input_ranges) == 1:  # It has no slope for negative numbers.
        return 0, high
    magnitude = max_magnitude((low, high))
    by_name = {
        "abs": (0, magnitude),
        "neg": (-high, -low),
        "square": (0, magnitude**2),
        "sign": (max(low, -1), 1),
    }
    return by_name.get(node.name)


def _weighted_sum_range(node: WeightedSum, input_ranges: Sequence[IntegerRange]) -> IntegerRange:
    scales = iter(input_ranges[len(node.has_parameter) :])
    total = (0, 0)
    for term, has_scale in zip(input_ranges, node.has_parameter, strict=False):
        product = RANGE_RULES["mul"](term, next(scales)) if has_scale else term
        total = RANGE_RULES["add"](total, product)
    return total


def _reduction_range(node: Reduce, source: ValueInfo, source_range: IntegerRange) -> IntegerRange | None:
    if node.name in ("sum", "prod"):
        return total_range(node.name, source_range, _size_bound(source.shape))
    if node.name in ("argmin", "argmax"):
        return 0, _size_bound(source.shape)
    if node.name in ("min", "max"):
        return source_range
    return (0, max_magnitude(source_range)) if node.name == "absmax" else None


def _exact_range(
    node: Node, info: ValueInfo, inputs: Sequence[ValueInfo], input_ranges: Sequence[IntegerRange]
) -> IntegerRange | None:
    """Return the range of a node's value before it saturates or wraps, or None if only its type bounds it."""
    if isinstance(node, Iota):
        return 0, _size_bound(info.shape)
    if isinstance(node, Reduce):
        return None if inputs[0].compute_type.is_float else _reduction_range(node, inputs[0], input_ranges[0])
    if not info.mode.in_integers:
        return None
    if isinstance(node, BinaryFunction):
        return RANGE_RULES[node.name](*input_ranges) if node.name in RANGE_RULES else None
    if isinstance(node, UnaryFunction):
        has_float_parameter = any(source.compute_type.is_float for source in inputs)
        return None if has_float_parameter else _unary_range(node, input_ranges)
    if isinstance(node, WeightedSum):
        return _weighted_sum_range(node, input_ranges)
    moved = [input_ranges[position] for position in moved_positions(node, len(inputs))]
    return span(*moved) if moved else None


def analyse_ranges(flow: Dataflow) -> tuple[list[IntegerRange], set[int]]:
    """Return each value's range, and the values that must be exact but may not fit their compute types.

    The range of a float is only a placeholder.
    """
    ranges: list[IntegerRange] = []
    overflowing = set()
    for number, (node, sources, info) in enumerate(zip(flow.nodes, flow.sources, flow.infos, strict=True)):
        if info.compute_type.is_float:
            ranges.append((0, 0))
            continue
        exact = _exact_range(node, info, [flow.infos[n] for n in sources], [ranges[n] for n in sources])
        if exact is not None and holds(info.compute_type, exact):
            ranges.append(exact)
            continue
        ranges.append(info.compute_type.bounds)
        if exact is not None and must_be_exact(node, info):
            overflowing.add(number)
    return ranges, overflowing

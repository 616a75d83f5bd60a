"""The range of each integer in a graph, from its inputs' types, and so which may overflow what carries it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..scalar.overflow import RANGES, IntegerRange, holds, reach, span, total_range
from . import lookups
from .catalogued import BinaryFunction, UnaryFunction
from .dataflow import Dataflow
from .node import Node, Shape, ValueInfo
from .pointwise import Convert, Pointwise, WeightedSum, Where
from .reductions import Reduce

_FEW, _MANY = 1 << 31, (1 << 63) - 1  # elements. One bound for all usual shapes lets them share a recipe.


def is_carried(node: Node, info: ValueInfo) -> bool:
    """Return whether a node's value is an integer that is meant to be exact, and is not narrowed."""
    if info.compute_type.is_float:
        return False
    if isinstance(node, Reduce):
        return node.name in ("sum", "prod", "min", "max", "absmax")
    return isinstance(node, Pointwise) and node.carry is not None and not node.narrows


def moved_positions(node: Node, count: int) -> Sequence[int]:
    """Return the positions of the inputs that a node only picks its elements from, if it is such a node."""
    if isinstance(node, Where):
        return 1, 2
    if isinstance(node, lookups.Take):
        return (0,)
    return range(count) if isinstance(node, Convert) else ()


def _most_elements(shape: Shape) -> int:
    return _FEW if math.prod(shape) <= _FEW else _MANY


def _of_unary(node: UnaryFunction, ranges: Sequence[IntegerRange]) -> IntegerRange | None:
    x = ranges[0]
    if node.name in ("ceil", "floor", "round", "trunc", "clip", "clip_v2"):
        return span(*ranges)
    if node.name == "relu" and not ranges[1:]:
        return 0, x[1]
    known = {
        "abs": (0, reach(x)),
        "neg": (-x[1], -x[0]),
        "square": (0, reach(x) ** 2),
        "sign": (max(x[0], -1), 1),
    }
    return known.get(node.name)


def _of_weighted_sum(node: WeightedSum, ranges: Sequence[IntegerRange]) -> IntegerRange:
    scales, total = iter(ranges[len(node.given) :]), (0, 0)
    for term, scaled in zip(ranges, node.given, strict=False):
        total = RANGES["add"](total, RANGES["mul"](term, next(scales)) if scaled else term)
    return total


def _of_reduction(node: Reduce, source: ValueInfo, of: IntegerRange) -> IntegerRange | None:
    if node.name in ("sum", "prod"):
        return total_range(node.name, of, _most_elements(source.shape))
    if node.name in ("argmin", "argmax"):
        return 0, _most_elements(source.shape)
    return {"min": of, "max": of, "absmax": (0, reach(of))}.get(node.name)


def _exact_range(
    node: Node, info: ValueInfo, inputs: Sequence[ValueInfo], ranges: Sequence[IntegerRange]
) -> IntegerRange | None:
    """Return the range of a node's value before it saturates or wraps, or None if only its type tells."""
    if isinstance(node, lookups.Iota):
        return 0, _most_elements(info.shape)
    if isinstance(node, Reduce):
        return None if inputs[0].compute_type.is_float else _of_reduction(node, inputs[0], ranges[0])
    if not info.mode.exact:
        return None
    if isinstance(node, BinaryFunction):
        return RANGES[node.name](*ranges) if node.name in RANGES else None
    if isinstance(node, UnaryFunction):
        return None if any(each.compute_type.is_float for each in inputs) else _of_unary(node, ranges)
    if isinstance(node, WeightedSum):
        return _of_weighted_sum(node, ranges)
    moved = [ranges[position] for position in moved_positions(node, len(ranges))]
    return span(*moved) if moved else None


def ranges_of(flow: Dataflow) -> tuple[list[IntegerRange], set[int]]:
    """Return each value's range, and the carried values that may not fit. A float's range means nothing."""
    ranges, overflowing = list[IntegerRange](), set[int]()
    for number, (node, sources, info) in enumerate(zip(flow.nodes, flow.sources, flow.infos, strict=True)):
        if info.compute_type.is_float:
            ranges.append((0, 0))
            continue
        exact = _exact_range(node, info, [flow.infos[n] for n in sources], [ranges[n] for n in sources])
        fits = exact is not None and holds(info.compute_type, exact)
        ranges.append(exact if exact is not None and fits else info.compute_type.bounds)
        if exact is not None and not fits and is_carried(node, info):
            overflowing.add(number)
    return ranges, overflowing

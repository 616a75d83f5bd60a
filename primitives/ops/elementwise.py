"""The operations in which each element of the result comes from one element of each operand."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from ...memory.dtypes import BOOL
from ...memory.errors import InvalidArguments
from ..graph.catalogued import BinaryFunction, UnaryFunction, UnaryGradient
from ..graph.pointwise import WeightedSum, Where
from ..graph.promotion import result_type
from ..scalar.functions import formulas
from ..scalar.functions.catalogue import binary_name, unary_name
from .conversions import convert, copy
from .gradient_shapes import formula, sum_like
from .gradients import with_gradient
from .results import DEFAULT_RESULT, ResultOptions
from .tensor import T, Tensor

_Item = TypeVar("_Item")

# A longer sum is a chain of nodes, so that the partition can choose how many of those go in one kernel.
_TERMS_IN_A_NODE = 8


def presence_flags(operands: Sequence[object]) -> tuple[bool, ...]:
    """Return a flag for each optional operand, which says whether it is given."""
    return tuple(operand is not None for operand in operands)


def without_none(operands: Sequence[_Item | None]) -> list[_Item]:
    """Return the optional operands that are given, in order."""
    return [operand for operand in operands if operand is not None]


def _narrowed_if_bool(operand: T | float) -> T | float:
    """Narrow a bool whose compute type is an integer, since a bitwise function would see all of its bits.

    For example, the sum of two true values has the dtype bool, but is 2 until it is narrowed.
    """
    if isinstance(operand, Tensor) and operand.info.dtype is BOOL and operand.info.compute_type is not BOOL:
        return convert(operand, BOOL)
    return operand


def unary(
    name: str,
    src: T,
    alpha: T | float | None = None,
    beta: T | float | None = None,
    *,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Apply a function of the catalogue. `alpha` and `beta` are numbers, and None stands for a default."""
    node = UnaryFunction(unary_name(name), has_parameter=presence_flags((alpha, beta)))
    operands = without_none((src, alpha, beta))
    if node.entry.integers_only:
        operands = [_narrowed_if_bool(operand) for operand in operands]
        if node.entry.depends_on_width and wanted.dtype and not wanted.dtype.is_float:
            # Bits are inverted within the operand's type, whichever type is asked for.
            return copy(src.add_node(node, *operands), wanted=wanted)
    return wanted.add(node, *operands)


def unary_backward(
    name: str,
    diff_dst: T,
    data: T,
    alpha: T | float | None = None,
    beta: T | float | None = None,
    *,
    from_dst: bool = False,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Return the gradient with respect to the source of `unary`, from `diff_dst`, that of its result.

    `data` is the source of the forward function, or with `from_dst` its result.
    """
    node = UnaryGradient(unary_name(name), from_dst, has_parameter=presence_flags((alpha, beta)))
    return wanted.add(node, *without_none((diff_dst, data, alpha, beta)))


def binary(
    name: str,
    a: T | float,
    b: T | float,
    *,
    overflow: str = "saturate",
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Apply a function of the catalogue to two operands, which broadcast.

    `overflow` says whether an integer result that does not fit its type should "saturate" or "wrap".
    """
    if not isinstance(overflow, str) or overflow not in ("saturate", "wrap"):
        raise InvalidArguments(f"overflow is 'saturate' or 'wrap', not {overflow!r}")
    node = BinaryFunction(binary_name(name), wrap=overflow == "wrap")
    if node.entry.integers_only:
        a, b = _narrowed_if_bool(a), _narrowed_if_bool(b)
    return wanted.add(node, a, b)


def select(condition: T | float, a: T | float, b: T | float, *, wanted: ResultOptions = DEFAULT_RESULT) -> T:
    """Take `a` where the condition is not zero, and `b` elsewhere. All three broadcast."""
    return wanted.add(Where(), condition, a, b)


def _clip_gradient(
    diff_dst: T, dst: T, src: T, low: T | float | None, high: T | float | None
) -> dict[str, Any]:
    """As in PyTorch, an element on a bound keeps all its gradient, which `max` and `min` would halve."""
    bounds = -math.inf if low is None else low, math.inf if high is None else high

    def share_of(operand: Any, position: int) -> T:
        choice = formula("clip_backward", formulas.clip_choice, src, *bounds)
        return sum_like(select(binary("eq", choice, position), diff_dst, 0.0), operand)

    return {
        "src": lambda: share_of(src, 0),
        "low": lambda: share_of(low, 1),
        "high": lambda: share_of(high, 2),
    }


@with_gradient(_clip_gradient)
def clip(
    src: T, low: T | float | None, high: T | float | None, *, wanted: ResultOptions = DEFAULT_RESULT
) -> T:
    """Raise each element to `low`, and then lower it to `high`. A bound that is None does not apply."""
    if low is not None:
        src = binary("max", src, low, wanted=wanted)
    if high is not None:
        src = binary("min", src, high, wanted=wanted)
    return src


def weighted_sum(
    srcs: Sequence[T],
    scales: Sequence[T | float | None] | None = None,
    *,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Add tensors of one shape from the first to the last, each times its scale if it has one."""
    terms = list(zip(srcs, scales or [None] * len(srcs), strict=True))
    promoted_type = result_type([src.info for src in srcs])
    working_type = wanted.working_type(*srcs, *(scales or ()))
    sum_so_far: list[tuple[T, T | float | None]] = []  # as one unscaled term, once there is one
    for start in range(0, len(terms), _TERMS_IN_A_NODE):
        sources, factors = zip(*sum_so_far, *terms[start : start + _TERMS_IN_A_NODE], strict=True)
        node = WeightedSum(has_parameter=presence_flags(factors), dtype=promoted_type)
        operands = without_none((*sources, *factors))
        if start + _TERMS_IN_A_NODE < len(terms):  # More terms follow, so this node is not narrowed.
            partial = dataclasses.replace(
                node, dtype=wanted.dtype or promoted_type, min_compute_type=working_type
            )
            sum_so_far = [(srcs[0].add_node(partial, *operands), None)]
    return wanted.add(node, *operands)

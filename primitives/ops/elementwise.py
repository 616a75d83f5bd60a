"""The operations in which each element of the result comes from one element of each operand."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ...memory.dtypes import BOOL
from ...memory.errors import InvalidArguments
from ..graph.catalogued import BinaryFunction, UnaryFunction, UnaryGradient
from ..graph.pointwise import WeightedSum, Where
from ..graph.promotion import result_type
from ..scalar.functions.catalogue import binary_name, unary_name
from .conversions import convert, copy
from .results import NATURAL, ResultOptions
from .tensor import T, Tensor

_TERMS_IN_A_NODE = 8  # of a sum; the partition puts several nodes in a kernel


def present(operands: Sequence[Any]) -> tuple[bool, ...]:
    """Return a flag for each optional operand, which says whether it is given."""
    return tuple(operand is not None for operand in operands)


def without_none(operands: Sequence[Any]) -> list[Any]:
    return [operand for operand in operands if operand is not None]


def _as_one_bit(operand: Any) -> Any:
    """Narrow a bool that is carried as an integer, since a function of bits would see all of that."""
    is_carried = (
        isinstance(operand, Tensor) and operand.info.dtype is BOOL and operand.info.compute_type is not BOOL
    )
    return convert(operand, BOOL) if is_carried else operand


def unary(
    name: str,
    src: T,
    alpha: T | float | None = None,
    beta: T | float | None = None,
    *,
    wanted: ResultOptions = NATURAL,
) -> T:
    """Apply a function of the catalogue. `alpha` and `beta` are numbers, and None stands for a default."""
    node = UnaryFunction(unary_name(name), given=present((alpha, beta)))
    operands = without_none((src, alpha, beta))
    if node.row.integers_only:
        operands = list(map(_as_one_bit, operands))
        if node.row.own_type and wanted.dtype and not wanted.dtype.is_float:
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
    wanted: ResultOptions = NATURAL,
) -> T:
    """Return the gradient of `unary` for its source. `data` is that source, or with `from_dst` the result."""
    node = UnaryGradient(unary_name(name), from_dst, given=present((alpha, beta)))
    return wanted.add(node, *without_none((diff_dst, data, alpha, beta)))


def binary(
    name: str, a: T | float, b: T | float, *, overflow: str = "saturate", wanted: ResultOptions = NATURAL
) -> T:
    """Apply a function of the catalogue to two operands, which broadcast."""
    if not isinstance(overflow, str) or overflow not in ("saturate", "wrap"):
        raise InvalidArguments(f"overflow is 'saturate' or 'wrap', not {overflow!r}")
    node = BinaryFunction(binary_name(name), overflow == "wrap")
    if node.row.integers_only:
        a, b = _as_one_bit(a), _as_one_bit(b)
    return wanted.add(node, a, b)


def select(condition: T | float, a: T | float, b: T | float, *, wanted: ResultOptions = NATURAL) -> T:
    """Take `a` where the condition is not zero, and `b` elsewhere. All three broadcast."""
    return wanted.add(Where(), condition, a, b)


def clip(src: T, low: T | float | None, high: T | float | None, *, wanted: ResultOptions = NATURAL) -> T:
    """Raise each element to `low`, and then lower it to `high`. A bound that is None does not apply."""
    if low is not None:
        src = binary("max", src, low, wanted=wanted)
    if high is not None:
        src = binary("min", src, high, wanted=wanted)
    return src


def weighted_sum(
    srcs: Sequence[T], scales: Sequence[T | float | None] | None = None, *, wanted: ResultOptions = NATURAL
) -> T:
    """Add tensors of one shape from the first to the last, each times its scale if it has one."""
    terms = list(zip(srcs, scales or [None] * len(srcs), strict=True))
    natural = result_type([src.info for src in srcs])
    working = wanted.working_type(*srcs, *(scales or ()))
    earlier: list[tuple[T, T | float | None]] = []  # the sum so far, as one term
    for start in range(0, len(terms), _TERMS_IN_A_NODE):
        sources, factors = zip(*earlier, *terms[start : start + _TERMS_IN_A_NODE], strict=True)
        node = WeightedSum(given=present(factors), dtype=natural)
        operands = without_none((*sources, *factors))
        if start + _TERMS_IN_A_NODE < len(terms):
            partial = dataclasses.replace(node, dtype=wanted.dtype or natural, carry=working)
            earlier = [(srcs[0].add_node(partial, *operands), None)]
    return wanted.add(node, *operands)

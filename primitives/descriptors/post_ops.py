"""The steps that an `Attr` puts around an operation: dequantising, the post-ops, and quantising."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...memory.desc import MemoryDesc
from ...memory.dtypes import F32, F64, S8, DataType
from ...memory.errors import InvalidArguments
from .. import ops
from ..graph.pointwise import Convert, Pointwise
from ..ops import GraphValue, ResultOptions
from ..ops.elementwise import without_none
from ..ops.tensor import T, first_tensor
from .attributes import Attr, DescOrNumber, PostOp, Scale


@dataclass(frozen=True)
class _Unrounded(ResultOptions):
    """What is asked of a step that others follow. `dtype` is the type of the very last result."""

    step_type: DataType | None = None

    def add(self, node: Pointwise, *operands: T | float) -> T:
        first = first_tensor(*operands)
        if type(node) is Convert:  # It would only round.
            return first
        carry = None if node.wraps else first.carry
        node = dataclasses.replace(node, dtype=self.step_type or node.dtype, carry=carry)
        return first.add_node(node, *operands)


def _operands_of_step(step: Scale | PostOp | None) -> tuple[Any, ...]:
    """Return a step's operands, with None for each that is optional and absent."""
    if isinstance(step, Scale):
        return step.value, step.zero_point
    return () if step is None else step.terms


def operands_of(attr: Attr) -> list[DescOrNumber]:
    """Return the tensors and constants of all the steps, in the order in which those run."""
    steps = [*attr.src, *attr.post_ops, attr.dst]  # type: ignore[misc]
    return without_none([operand for step in steps for operand in _operands_of_step(step)])


def working_type(operands: Sequence[DescOrNumber], wanted: ResultOptions) -> DataType:
    """Return the type in which floats pass from one step to the next."""
    types = [operand.dtype.canonical for operand in operands if isinstance(operand, MemoryDesc)]
    return F64 if F64 in (wanted.dtype, *types) else F32


def _add_post_op(
    post_op: PostOp, result: GraphValue, operands: Sequence[Any], dst: GraphValue, wanted: ResultOptions
) -> GraphValue:
    if post_op.kind == "eltwise":
        return ops.unary(post_op.name, result, *operands, wanted=wanted)
    if post_op.kind == "binary":
        return ops.binary(post_op.name, result, *operands, wanted=wanted)
    scale, zero_point = operands
    if zero_point is not None:
        dst = ops.binary("sub", dst, zero_point, wanted=wanted)
    return ops.weighted_sum([result, dst], [None, scale], wanted=wanted)


def add_with_attr(
    add_operation: Callable[[Iterator[GraphValue], ResultOptions], GraphValue],
    operands: Sequence[GraphValue],
    attr: Attr,
    attr_operands: Sequence[GraphValue],
    wanted: ResultOptions,
) -> GraphValue:
    """Add an operation with the steps around it, and round only the last result.

    `attr_operands` are the values for `operands_of(attr)`, and then the destination if a post-op reads it.
    """
    remaining = iter(attr_operands)

    def values_of(step: Scale | PostOp) -> list[Any]:
        return [None if operand is None else next(remaining) for operand in _operands_of_step(step)]

    operands = list(operands)
    for index, scale in enumerate(attr.src):  # type: ignore[arg-type]
        if scale is not None:
            operands[index] = ops.dequantize(
                operands[index], *values_of(scale), axis=scale.axis, block=scale.block, wanted=_Unrounded()
            )

    # If the result is a float, or is quantised, every step is floating. Otherwise integers stay exact.
    dtype = wanted.dtype or (S8 if attr.dst else None)
    is_floating = attr.dst is not None or (dtype is not None and dtype.is_float)
    floating_type = operands[0].carry if is_floating else None
    result = add_operation(iter(operands), _Unrounded(dtype, step_type=floating_type or dtype))

    shape, natural = result.shape, result.info.dtype
    dst = [*operands, *attr_operands][-1]
    for post_op in attr.post_ops:
        result = _add_post_op(post_op, result, values_of(post_op), dst, _Unrounded(step_type=floating_type))
        if result.shape != shape:
            raise InvalidArguments(f"the operand of {post_op} does not broadcast to the result's {shape}")

    if attr.dst is None:
        return ops.convert(result, dtype or natural)
    axis, block = attr.dst.axis, attr.dst.block
    return ops.quantize(result, *values_of(attr.dst), axis=axis, block=block, wanted=ResultOptions(dtype))

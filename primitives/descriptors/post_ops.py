"""Adds to a graph the *steps* that an `Attr` puts around an operation: dequantise, post-ops and quantise.

Only the last result is narrowed. The values between steps stay in their wide compute types.
"""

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
class _Unnarrowed(ResultOptions):
    """The options for a step that others follow, whose value is therefore not narrowed unless it wraps.

    `dtype` is the type of the very last result. An operation may choose its arithmetic by that.
    """

    step_type: DataType | None = None  # the dtype of this step's own value, or None to let the step choose

    def add(self, node: Pointwise, *operands: T | float) -> T:
        first = first_tensor(*operands)
        if type(node) is Convert:  # A copy would only narrow the value or lay it out.
            return first
        min_compute_type = None if node.wraps else first.min_compute_type
        node = dataclasses.replace(
            node, dtype=self.step_type or node.dtype, min_compute_type=min_compute_type
        )
        return first.add_node(node, *operands)


def _operands_of_step(step: Scale | PostOp | None) -> tuple[DescOrNumber | None, ...]:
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
    """Apply a post-op to the result so far. `operands` has a value or None for each of its `terms`."""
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
    """Add an operation with the steps around it, and narrow only the last result.

    `add_operation` adds the operation itself, from values for its `operands` and the options for its result.
    `attr_operands` are the values for `operands_of(attr)`, and then the destination if a post-op reads it.
    """
    remaining = iter(attr_operands)

    def take_values(step: Scale | PostOp) -> list[Any]:
        """Take the next of `attr_operands` for each operand that a step has, and give None for the rest."""
        return [None if operand is None else next(remaining) for operand in _operands_of_step(step)]

    operands = list(operands)
    for index, scale in enumerate(attr.src):  # type: ignore[arg-type]
        if scale is not None:
            operands[index] = ops.dequantize(
                operands[index], *take_values(scale), axis=scale.axis, block=scale.block, wanted=_Unnarrowed()
            )

    # If the result is a float, or is quantised, every step is floating. Otherwise integers stay exact.
    dtype = wanted.dtype or (S8 if attr.dst else None)
    is_floating = attr.dst is not None or (dtype is not None and dtype.is_float)
    floating_type = operands[0].min_compute_type if is_floating else None
    result = add_operation(iter(operands), _Unnarrowed(dtype, step_type=floating_type or dtype))

    shape, operation_type = result.shape, result.info.dtype
    dst = [*operands, *attr_operands][-1]  # It is the destination if a sum reads that, and else is not used.
    for post_op in attr.post_ops:
        result = _add_post_op(
            post_op, result, take_values(post_op), dst, _Unnarrowed(step_type=floating_type)
        )
        if result.shape != shape:
            raise InvalidArguments(f"the operand of {post_op} does not broadcast to the result's {shape}")

    if attr.dst is None:
        return ops.convert(result, dtype or operation_type)
    axis, block = attr.dst.axis, attr.dst.block
    return ops.quantize(result, *take_values(attr.dst), axis=axis, block=block, wanted=ResultOptions(dtype))

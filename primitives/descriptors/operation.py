"""What all operations share: their destination, their attributes, and their way into a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from ...memory.desc import MemoryDesc, overlaps_itself
from ...memory.dtypes import F32, F64, S8, DataType
from ...memory.errors import InvalidArguments
from ...memory.lazy import cached_property
from ..graph.dataflow import Dataflow
from ..graph.node import Info, Spec
from ..graph.pointwise import (
    BinaryFunction,
    Dequantize,
    Move,
    Pointwise,
    Quantize,
    UnaryFunction,
    WeightedSum,
    add_pointwise,
)
from ..graph.promotion import scalar_type
from ..planning import planner
from ..planning.plan import Plan, accumulating
from .attributes import Attr, DescOrNumber, PostOp, Record, Scale, settle


class Wanted(NamedTuple):
    """A destination of which only the type or the layout may be given."""

    dtype: DataType | None = None
    layout: str | None = None


def spec_of(operand: Any) -> Spec:
    return operand if isinstance(operand, MemoryDesc) else scalar_type(operand)


def wanted(dst: Any) -> Wanted:
    if isinstance(dst, MemoryDesc):
        return Wanted(dst.dtype.canonical)
    if dst is not None and not isinstance(dst, Wanted):
        raise InvalidArguments(f"dst must be a MemoryDesc or None, not {dst!r}")
    return dst or Wanted()


def resolve(dst: Any, info: Info) -> MemoryDesc:
    """The destination for a value: `dst` itself, if that is complete and fits."""
    if not isinstance(dst, MemoryDesc):
        dtype, layout = wanted(dst)
        return MemoryDesc(info.shape, dtype or info.dtype, info.layout if layout in (None, "any") else layout)
    if dst.shape != info.shape:
        raise InvalidArguments(f"the destination has shape {dst.shape}, but the result has {info.shape}")
    if dst.layout == "any":
        return MemoryDesc(dst.shape, dst.dtype, info.layout)
    if overlaps_itself(dst):
        raise InvalidArguments(f"the destination overlaps itself: shape {dst.shape}, strides {dst.strides}")
    return dst


class Operation(Record):
    """The base of all operations. After construction, `dst` is always a complete descriptor."""

    kind: ClassVar[str]
    dst: Any
    attr: Any

    def _sources(self) -> Sequence[DescOrNumber]:
        raise NotImplementedError

    def _parameters(self) -> Sequence[Any]:
        return ()

    def _node(self) -> Pointwise:
        """The node of the operation itself, which takes the sources and the parameters that are present."""
        raise NotImplementedError

    def _settle(self, **fields: Any) -> None:
        wanted(self.dst)
        if not isinstance(self.attr, Attr | None):
            raise InvalidArguments(f"attr must be a tw.Attr, not {self.attr!r}")
        settle(self, **fields, attr=None if self.attr == Attr() else self.attr)
        attr: Any = self.attr
        if attr and len(attr.src) > len(self._sources()):
            raise InvalidArguments(
                f"attr has {len(attr.src)} source scales for {len(self._sources())} sources"
            )
        if self.reads_dst:  # the destination is an operand, so it must be complete before the graph is
            others = [post_op for post_op in attr.post_ops if post_op.kind != "sum"]
            plain = dataclasses.replace(self, attr=dataclasses.replace(attr, post_ops=others))
            settle(self, dst=plain.dst)
        flow, result = self._graph
        settle(self, dst=resolve(self.dst, flow.infos[result]))

    @property
    def list_name(self) -> str:
        """Which of an engine's lists serves it."""
        return self.kind

    @property
    def reads_dst(self) -> bool:
        return bool(self.attr) and any(post_op.kind == "sum" for post_op in self.attr.post_ops)

    @cached_property
    def operands(self) -> tuple[DescOrNumber, ...]:
        """Every tensor and constant that the operation reads, in the order in which its graph takes them."""
        attr: Any = self.attr or Attr()
        terms = [*self._sources(), *self._parameters()]
        for step in (*attr.src, *attr.post_ops, attr.dst):
            if step is not None:
                terms += (step.value, step.zero_point) if isinstance(step, Scale) else step.terms
        return (*(term for term in terms if term is not None), *[self.dst] * self.reads_dst)

    @cached_property
    def inputs(self) -> tuple[MemoryDesc, ...]:
        """The tensors to pass to `execute`: the sources, and then those that `attr` names."""
        operands = self.operands[: len(self.operands) - self.reads_dst]
        return tuple(operand for operand in operands if isinstance(operand, MemoryDesc))

    @cached_property
    def _graph(self) -> tuple[Dataflow, int]:
        flow = Dataflow()
        numbers, dtype = [flow.input(spec_of(operand)) for operand in self.operands], wanted(self.dst).dtype
        if self.attr is None:
            return flow, add_pointwise(flow, self._node(), numbers, dtype, None)
        return flow, self._add_with_attr(flow, numbers, dtype or (S8 if self.attr.dst else None))

    @cached_property
    def plan(self) -> Plan:
        flow, result = self._graph
        plan = planner.plan(flow, [(result, self.dst)])
        return accumulating(plan) if self.kind == "sum" and not self.attr else plan

    def _add_with_attr(self, flow: Dataflow, operands: Sequence[int], dtype: DataType | None) -> int:
        attr, remaining = self.attr, iter(operands)
        inside = F64 if F64 in (dtype, *(flow.infos[operand].held for operand in operands)) else F32
        path = inside if attr.dst or (dtype and dtype.is_float) else dtype

        def take(terms: Sequence[Any]) -> list[int]:
            return [next(remaining) for term in terms if term is not None]

        def step(node: Pointwise, *inputs: int) -> int:
            return flow.add(
                dataclasses.replace(node, dtype=path if path is inside else None, carry=inside), *inputs
            )

        sources, parameters = take(self._sources()), take(self._parameters())
        for index, scale in enumerate(attr.src):
            if scale is not None:
                node = Dequantize(scale.axis, scale.block, carry=inside)
                sources[index] = flow.add(node, sources[index], *take((scale.value, scale.zero_point)))
        core, inputs = self._node().spelled_out(flow, [*sources, *parameters], dtype, inside)
        result = inputs[0]
        if type(core) is not Move:
            carry = None if getattr(core, "wrap", False) else inside
            result = flow.add(dataclasses.replace(core, dtype=path or core.dtype, carry=carry), *inputs)
        shape, natural = flow.infos[result].shape, flow.infos[result].dtype
        for post_op in attr.post_ops:
            result = _add_post_op(post_op, step, result, take(post_op.terms), operands[-1])
            if flow.infos[result].shape != shape:
                raise InvalidArguments(f"the operand of {post_op} does not broadcast to the result's {shape}")
        if attr.dst is None:
            return flow.add(Move(dtype=dtype or natural), result)
        last = Quantize(attr.dst.axis, attr.dst.block, dtype=dtype)
        return flow.add(last, result, *take((attr.dst.value, attr.dst.zero_point)))


def present(terms: Sequence[Any]) -> tuple[bool, ...]:
    return tuple(term is not None for term in terms)


def _add_post_op(post_op: PostOp, step: Callable[..., int], result: int, terms: list[int], dst: int) -> int:
    if post_op.kind == "eltwise":
        return step(UnaryFunction(post_op.name, given=present(post_op.terms)), result, *terms)
    if post_op.kind == "binary":
        return step(BinaryFunction(post_op.name), result, *terms)
    scaled, shifted = present(post_op.terms)
    held = step(BinaryFunction("sub"), dst, terms.pop()) if shifted else dst
    return step(WeightedSum(given=(False, scaled)), result, held, *terms)

"""What all operation records share: their destination, their attributes, and their graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from ...memory.desc import MemoryDesc
from ...memory.errors import InvalidArguments
from ...memory.lazy import cached_property
from ..graph.promotion import spec_of
from ..ops import GraphBuilder, GraphValue
from ..ops.results import NATURAL, ResultOptions, resolve, type_of
from ..planning import planner
from ..planning.plan import Plan, accumulating
from .attributes import Attr, DescOrNumber, Record, settle
from .post_ops import add_with_attr, operands_of, working_type


def _items(field: Any) -> tuple[Any, ...]:
    """Return the operands in a field, which holds a tuple of them, one, or None."""
    if isinstance(field, tuple):
        return field
    return () if field is None else (field,)


class Operation(Record):
    """The base of all operations. After construction, `dst` is always a complete descriptor.

    A subclass is a record of the arguments of one function of `ops`, which its fields are named after.
    """

    kind: ClassVar[str]
    _function: ClassVar[Callable[..., Any]]
    # The fields that hold operands, in the order in which `execute` takes them. The others are options.
    _source_fields: ClassVar[tuple[str, ...]] = ("src",)
    _parameter_fields: ClassVar[tuple[str, ...]] = ()
    dst: Any
    attr: Any

    def _settle(self, **fields: Any) -> None:
        """Store the checked form of some fields, and build the graph, which validates the whole."""
        if not isinstance(self.dst, MemoryDesc | ResultOptions | None):
            raise InvalidArguments(f"dst must be a MemoryDesc or None, not {self.dst!r}")
        if not isinstance(self.attr, Attr | None):
            raise InvalidArguments(f"attr must be a tw.Attr, not {self.attr!r}")
        attr: Any = None if self.attr == Attr() else self.attr
        settle(self, **fields, attr=attr, dst=NATURAL if self.dst is None else self.dst)
        sources = len(self._operands_in(self._source_fields))
        if attr and len(attr.src) > sources:
            raise InvalidArguments(f"attr has {len(attr.src)} source scales for {sources} sources")
        if attr and self.reads_dst:  # The destination is an operand, so it must be complete before the graph.
            others = [post_op for post_op in attr.post_ops if post_op.kind != "sum"]
            plain = dataclasses.replace(self, attr=dataclasses.replace(attr, post_ops=others))
            settle(self, dst=plain.dst)
        settle(self, dst=resolve(self.dst or NATURAL, self._result.info))

    @property
    def list_name(self) -> str:
        """The name of the implementation list that serves this operation."""
        return self.kind

    @property
    def reads_dst(self) -> bool:
        return bool(self.attr) and any(post_op.kind == "sum" for post_op in self.attr.post_ops)

    def _operands_in(self, fields: tuple[str, ...]) -> list[DescOrNumber]:
        return [operand for field in fields for operand in _items(getattr(self, field))]

    @cached_property
    def operands(self) -> tuple[DescOrNumber, ...]:
        """Every tensor and constant that the operation reads, in the order in which its graph takes them."""
        operands = self._operands_in(self._source_fields + self._parameter_fields)
        if self.attr:
            operands += operands_of(self.attr)
        if self.reads_dst:
            operands.append(self.dst)
        return tuple(operands)

    @cached_property
    def inputs(self) -> tuple[MemoryDesc, ...]:
        """The tensors to pass to `execute`: the sources, and then those that `attr` names."""
        operands = self.operands[:-1] if self.reads_dst else self.operands
        return tuple(operand for operand in operands if isinstance(operand, MemoryDesc))

    @cached_property
    def plan(self) -> Plan:
        result = self._result
        plan = planner.plan(result.builder.flow, [(result.node, self.dst)])
        return accumulating(plan) if self.kind == "sum" and not self.attr else plan

    @cached_property
    def _result(self) -> GraphValue:
        """The result, in a graph of its own that has an input for each of the `operands`."""
        wanted = type_of(self.dst)
        builder = GraphBuilder[GraphValue](working_type(self.operands, wanted) if self.attr else None)
        values = [builder.input(spec_of(operand)) for operand in self.operands]
        if self.attr is None:
            return self._add(iter(values), wanted)
        count = len(self._operands_in(self._source_fields + self._parameter_fields))
        return add_with_attr(self._add, values[:count], self.attr, values[count:], wanted)

    def _add(self, values: Iterator[GraphValue], wanted: ResultOptions) -> GraphValue:
        """Call the function of `ops`, with the next value of a graph in place of each operand."""
        arguments = self.__getstate__()
        del arguments["dst"], arguments["attr"]
        for field in self._source_fields + self._parameter_fields:
            if isinstance(arguments[field], tuple):
                arguments[field] = [next(values) for _ in arguments[field]]
            elif arguments[field] is not None:
                arguments[field] = next(values)
        return type(self)._function(**arguments, wanted=wanted)

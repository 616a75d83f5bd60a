"""The base class of the operation records, which turns a record into a graph, and the graph into a plan.

A record's *operands* are all the tensors and numbers that it reads. Its *sources* are the main ones, which an
`Attr` may dequantise. Its *parameters* are the other operands among its fields, such as alpha or a bias.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from ...memory.desc import MemoryDesc
from ...memory.dtypes import DataType
from ...memory.errors import InvalidArguments
from ...memory.lazy import cached_property
from ..graph.promotion import spec_of
from ..graph.rewritten import RewrittenGraph
from ..ops import GraphBuilder, GraphValue
from ..ops.results import DEFAULT_RESULT, ResultOptions, resolve_destination, type_option_of
from ..planning import planner
from ..planning.cost import CPU, Machine
from ..planning.plan import Plan, accumulate_in_output
from ..planning.scatters import with_indexed_writes
from ..planning.spatial import with_bands
from .attributes import Attr, DescOrNumber, Record, set_frozen_fields
from .post_ops import add_with_attr, operands_of, working_type


def _as_tuple(field: tuple[DescOrNumber, ...] | DescOrNumber | None) -> tuple[DescOrNumber, ...]:
    """Return the operands in a field, which holds a tuple of them, one, or None."""
    if isinstance(field, tuple):
        return field
    return () if field is None else (field,)


class Operation(Record):
    """An operation is a validated, immutable and hashable description of work, which knows no engine.

    Pass one to `engine.primitive_desc` to find an implementation. Its `repr` is the call that makes it.

    Every operation takes `dst` and `attr`. If `dst` is None, the operation chooses the result's type and
    layout, and if it has the layout "any", just the layout. After construction, `dst` is always a complete
    descriptor.
    """

    kind: ClassVar[str]
    # The function of `ops` that adds the operation to a graph. A subclass's fields are its arguments.
    _function: ClassVar[Callable[..., Any]]
    # The fields that hold operands, in the order in which `execute` takes them. The others are options.
    _source_fields: ClassVar[tuple[str, ...]] = ("src",)
    _parameter_fields: ClassVar[tuple[str, ...]] = ()
    dst: Any
    attr: Any

    def _finish_init(self, **fields: object) -> None:
        """Store some validated fields, validate the rest by building the graph, and fix `dst`."""
        if not isinstance(self.dst, MemoryDesc | ResultOptions | None):
            raise InvalidArguments(f"dst must be a MemoryDesc or None, not {self.dst!r}")
        if not isinstance(self.attr, Attr | None):
            raise InvalidArguments(f"attr must be a tw.Attr, not {self.attr!r}")
        attr: Any = None if self.attr == Attr() else self.attr
        set_frozen_fields(self, **fields, attr=attr, dst=DEFAULT_RESULT if self.dst is None else self.dst)
        source_count = len(self._operands_in(self._source_fields))
        if attr and len(attr.src) > source_count:
            raise InvalidArguments(f"attr has {len(attr.src)} source scales for {source_count} sources")
        if attr and self.reads_dst:
            # The destination is an input of the graph, so it must be complete before that is built. It is
            # taken from the same operation without the post-ops that read it.
            others = [post_op for post_op in attr.post_ops if post_op.kind != "sum"]
            without_sums = dataclasses.replace(self, attr=dataclasses.replace(attr, post_ops=others))
            set_frozen_fields(self, dst=without_sums.dst)
        set_frozen_fields(self, dst=resolve_destination(self.dst or DEFAULT_RESULT, self._result.info))

    @property
    def list_name(self) -> str:
        """The name of the implementation list that serves this operation."""
        return self.kind

    @property
    def reads_dst(self) -> bool:
        """Whether a `PostOp.sum` reads what the destination held before."""
        return bool(self.attr) and any(post_op.kind == "sum" for post_op in self.attr.post_ops)

    @property
    def outputs(self) -> tuple[MemoryDesc, ...]:
        """The tensors that the operation writes. Only one whose `dst` is a tuple has several."""
        return (self.dst,)

    def arrays_of_call(self, inputs: Sequence[Any], dst: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return an array for each of `inputs` and for each of `outputs`, from the arguments of `execute`."""
        return inputs, (dst,)

    def _operands_in(self, fields: tuple[str, ...]) -> list[DescOrNumber]:
        return [operand for field in fields for operand in _as_tuple(getattr(self, field))]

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

    @property
    def plan(self) -> Plan:
        """The stages that compute the operation on the CPU. Print it to see their loops."""
        return self.plan_for(CPU)

    def plan_for(self, machine: Machine) -> Plan:
        """Return the stages that compute the operation on a kind of machine."""
        if machine not in self._plans:
            graph = with_indexed_writes(with_bands(self._graph, machine), machine)
            plan = planner.plan(graph.flow, graph.outputs, machine)
            is_plain_sum = self.kind == "sum" and not self.attr
            self._plans[machine] = accumulate_in_output(plan) if is_plain_sum else plan
        return self._plans[machine]

    @property
    def _graph(self) -> RewrittenGraph:
        flow = self._result.builder.flow
        return RewrittenGraph(flow, [(self._result.node, self.dst)], range(len(flow.nodes)))

    @cached_property
    def _plans(self) -> dict[Machine, Plan]:
        return {}

    @cached_property
    def _result(self) -> GraphValue:
        """The operation's result, in a graph of its own that has an input for each of the `operands`."""
        builder = GraphBuilder[GraphValue](self._min_compute_type)
        return self._add_result([builder.input(spec_of(operand)) for operand in self.operands])

    @property
    def _min_compute_type(self) -> DataType | None:
        """That of the operation's graph, which is None unless `attr` puts several steps in it."""
        return working_type(self.operands, type_option_of(self.dst)) if self.attr else None

    def _add_result(self, values: Sequence[GraphValue]) -> GraphValue:
        """Add the operation and its `attr` to the graph of some values, one for each of the `operands`."""
        wanted = type_option_of(self.dst)
        if self.attr is None:
            return self._add_to_graph(iter(values), wanted)
        count = len(self._operands_in(self._source_fields + self._parameter_fields))
        return add_with_attr(self._add_to_graph, values[:count], self.attr, values[count:], wanted)

    def _add_to_graph(self, values: Iterator[GraphValue], wanted: ResultOptions) -> GraphValue:
        """Call `_function` on the fields, with the next of these values in place of each operand."""
        arguments = self.__getstate__()
        del arguments["dst"], arguments["attr"]
        for field in self._source_fields + self._parameter_fields:
            if isinstance(arguments[field], tuple):
                arguments[field] = [next(values) for _ in arguments[field]]
            elif arguments[field] is not None:
                arguments[field] = next(values)
        return type(self)._function(**arguments, wanted=wanted)

"""Operations: validated, immutable descriptions of work that know no engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

from ..memory.desc import MemoryDesc, overlaps_itself
from ..memory.dtypes import F32, F64, S8, DataType
from ..memory.errors import InvalidArguments
from ..memory.lazy import cached_property
from ..memory.tags import row_major
from . import planner
from .activations import activation_name, check_backward, parameters
from .attributes import Attr, Record, Scale, Term, binary_name, settle, tensor, term
from .nodes import Dataflow, Info, Node, checked_axis, result_type, scalar_type
from .plan import Plan, accumulating

MAX_INPUTS = 65_536
_SUM_TERMS = 8  # in one node; the partition puts several nodes in a kernel


class Wanted(NamedTuple):
    """A destination of which only the type or the layout may be given."""

    dtype: DataType | None = None
    layout: str | None = None


def spec_of(operand: Any) -> MemoryDesc | DataType:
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

    def _sources(self) -> Sequence[Term]:
        raise NotImplementedError

    def _parameters(self) -> Sequence[Any]:
        return ()

    def _core(
        self, flow: Dataflow, sources: list[int], given: list[int | None], dtype: Any, carry: Any
    ) -> Node:
        """The node of the operation itself, without its type. It may add others before it."""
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
    def reads_dst(self) -> bool:
        return bool(self.attr) and any(post_op.kind == "sum" for post_op in self.attr.post_ops)

    @cached_property
    def operands(self) -> tuple[Term, ...]:
        """Every tensor and constant that the operation reads, in the order in which `emit` takes them."""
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
        numbers = [flow.input(spec_of(operand)) for operand in self.operands]
        return flow, self.emit(flow, numbers, wanted(self.dst).dtype)

    @cached_property
    def plan(self) -> Plan:
        flow, result = self._graph
        plan = planner.plan(flow, [(result, self.dst)])
        return accumulating(plan) if self.kind == "sum" and not self.attr else plan

    def emit(self, flow: Dataflow, operands: Sequence[int], dtype: Any, carry: DataType | None = None) -> int:
        """Add the operation to a graph. With `carry`, a result whose type is left open is not narrowed."""
        attr: Any = self.attr or Attr()
        remaining = iter(operands)
        inside = F64 if F64 in (carry, dtype, *(flow.infos[operand].held for operand in operands)) else F32

        def take(terms: Sequence[Any]) -> list[Any]:
            return [None if term is None else next(remaining) for term in terms]

        def scaling(kind: str, source: int, scale: Scale) -> Node:
            inputs = (source, *_present(take((scale.value, scale.zero_point))))
            return Node(kind, inputs, axis=scale.axis, block=scale.block)

        sources, given = take(self._sources()), take(self._parameters())
        for index, scale in enumerate(attr.src):
            if scale is not None:
                sources[index] = flow.add(scaling("dequantize", sources[index], scale)._replace(carry=inside))
        dtype = dtype or (S8 if attr.dst else None)
        node = self._core(flow, sources, given, dtype, inside)
        if self.attr is None:
            narrow = dtype is not None or node.wrap
            return flow.add(node._replace(dtype=dtype or node.dtype, carry=None if narrow else carry))
        result, path = sources[0], inside if attr.dst or (dtype and dtype.is_float) else dtype
        if node.kind != "reorder":
            result = flow.add(node._replace(dtype=path or node.dtype, carry=None if node.wrap else inside))
        shape, natural = flow.infos[result].shape, flow.infos[result].dtype
        for post_op in attr.post_ops:
            for step in _post_op_nodes(flow, post_op, result, take(post_op.terms), operands[-1]):
                result = flow.add(step._replace(dtype=path if path is inside else None, carry=inside))
            if flow.infos[result].shape != shape:
                raise InvalidArguments(f"the operand of {post_op} does not broadcast to the result's {shape}")
        last = scaling("quantize", result, attr.dst) if attr.dst else Node("reorder", (result,))
        if dtype is None and carry and not attr.dst:
            return result
        return flow.add(last._replace(dtype=dtype or natural))


def _present(values: Sequence[int | None]) -> tuple[int, ...]:
    return tuple(value for value in values if value is not None)


def _with_parameters(kind: str, name: str, sources: Sequence[int], given: Sequence[int | None]) -> Node:
    return Node(kind, (*sources, *_present(given)), name, given=tuple(value is not None for value in given))


def _post_op_nodes(flow: Dataflow, post_op: Any, result: int, terms: list[Any], dst: int) -> Iterator[Node]:
    """The nodes of a post-op. Each is added to the graph before the next is asked for."""
    if post_op.kind == "eltwise":
        yield _with_parameters("eltwise", post_op.name, [result], terms)
    elif post_op.kind == "binary":
        yield Node("binary", (result, *terms), post_op.name)
    else:
        scale, zero_point = terms
        if zero_point is not None:
            yield Node("binary", (dst, zero_point), "sub")
            dst = len(flow.nodes) - 1
        yield _with_parameters("sum", "", [result, dst], [None, scale])


def checked_sources(srcs: Any, name: str = "srcs") -> Sequence[Any]:
    if not isinstance(srcs, list | tuple) or not srcs:
        raise InvalidArguments(f"{name} must be a list or a tuple of at least one tensor")
    if len(srcs) > MAX_INPUTS:
        raise InvalidArguments(f"{name} has {len(srcs)} tensors, which is over the limit of {MAX_INPUTS}")
    return srcs


def _tensors(descs: Any) -> tuple[MemoryDesc, ...]:
    return tuple(tensor(desc, f"srcs[{index}]") for index, desc in enumerate(checked_sources(descs)))


@dataclass(frozen=True, eq=False, repr=False)
class Reorder(Operation):
    """Copy a tensor to another layout, type or engine.

    An undecided layout is row-major or, with `attr`, that of the source.
    """

    kind = "reorder"
    src: MemoryDesc
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        self._settle(src=tensor(self.src, "src"))

    def _sources(self) -> Sequence[Term]:
        return (self.src,)

    def _core(
        self, flow: Dataflow, sources: list[int], given: list[int | None], dtype: Any, carry: Any
    ) -> Node:
        return Node(
            "reorder", tuple(sources), layout=None if self.attr else row_major(len(self.src.shape)).tag
        )


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Operation):
    """Join tensors along an axis."""

    kind = "concat"
    srcs: Sequence[MemoryDesc]
    axis: int = 0
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        srcs = _tensors(self.srcs)
        self._settle(srcs=srcs, axis=checked_axis(self.axis, len(srcs[0].shape)))

    def _sources(self) -> Sequence[Term]:
        return self.srcs

    def _core(
        self, flow: Dataflow, sources: list[int], given: list[int | None], dtype: Any, carry: Any
    ) -> Node:
        return Node("concat", tuple(sources), axis=self.axis)


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Operation):
    """Add tensors of one shape, each times its scale, from the first to the last."""

    kind = "sum"
    srcs: Sequence[MemoryDesc]
    scales: Sequence[float] | None = None
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        srcs = _tensors(self.srcs)
        scales = sum_scales(self.scales, len(srcs))
        self._settle(srcs=srcs, scales=scales and tuple(term(scale, "a scale") for scale in scales))

    def _sources(self) -> Sequence[Term]:
        return self.srcs

    def _parameters(self) -> Sequence[Any]:
        return self.scales or [None] * len(self.srcs)

    def _core(
        self, flow: Dataflow, sources: list[int], given: list[int | None], dtype: Any, carry: Any
    ) -> Node:
        natural = result_type([flow.infos[source] for source in sources])
        node = _with_parameters("sum", "", sources[:_SUM_TERMS], given[:_SUM_TERMS])
        for start in range(_SUM_TERMS, len(sources), _SUM_TERMS):
            total = flow.add(node._replace(dtype=dtype or natural, carry=carry))
            more = slice(start, start + _SUM_TERMS)
            node = _with_parameters("sum", "", [total, *sources[more]], [None, *given[more]])
        return node._replace(dtype=natural)


def sum_scales(scales: Any, count: int) -> tuple[Any, ...] | None:
    if scales is None:
        return None
    is_vector = isinstance(scales, Sequence) or (
        getattr(scales, "ndim", 0) == 1 and hasattr(scales, "tolist")
    )
    if not is_vector or len(scales) != count:
        raise InvalidArguments(f"scales must have one number for each of the {count} sources")
    return tuple(scales.tolist() if hasattr(scales, "tolist") else scales)


@dataclass(frozen=True, eq=False, repr=False)
class Eltwise(Operation):
    """Apply a function to each element."""

    kind = "eltwise"
    name: str
    src: MemoryDesc
    dst: MemoryDesc | None = None
    alpha: float | None = None
    beta: float | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        self._settle(src=tensor(self.src, "src"), **_function(self))

    def _sources(self) -> Sequence[Term]:
        return (self.src,)

    def _parameters(self) -> Sequence[Any]:
        return self.alpha, self.beta

    def _core(
        self, flow: Dataflow, sources: list[int], given: list[int | None], dtype: Any, carry: Any
    ) -> Node:
        return _with_parameters("eltwise", self.name, sources, given)


def _function(op: Eltwise | EltwiseBackward) -> dict[str, Any]:
    given = (
        None if value is None else term(value, name)
        for name, value in (("alpha", op.alpha), ("beta", op.beta))
    )
    alpha, beta = parameters(op.name, *given)
    return {"name": activation_name(op.name), "alpha": alpha, "beta": beta}


@dataclass(frozen=True, eq=False, repr=False)
class EltwiseBackward(Operation):
    """The gradient of an eltwise function. `data` is its source, or with `from_dst` its result."""

    kind = "eltwise_backward"
    name: str
    diff_dst: MemoryDesc
    data: MemoryDesc
    dst: MemoryDesc | None = None
    alpha: float | None = None
    beta: float | None = None
    attr: Attr | None = None
    _: KW_ONLY
    from_dst: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.from_dst, bool):
            raise InvalidArguments(f"from_dst is True or False, not {self.from_dst!r}")
        function = _function(self)
        check_backward(self.name, self.from_dst, function["alpha"])
        self._settle(diff_dst=tensor(self.diff_dst, "diff_dst"), data=tensor(self.data, "data"), **function)

    def _sources(self) -> Sequence[Term]:
        return self.diff_dst, self.data

    def _parameters(self) -> Sequence[Any]:
        return self.alpha, self.beta

    def _core(
        self, flow: Dataflow, sources: list[int], given: list[int | None], dtype: Any, carry: Any
    ) -> Node:
        return _with_parameters("backward", self.name, sources, given)._replace(from_dst=self.from_dst)


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Operation):
    """Combine two tensors, or a tensor and a number, broadcasting as NumPy does."""

    kind = "binary"
    name: str
    a: Term
    b: Term
    dst: MemoryDesc | None = None
    attr: Attr | None = None
    _: KW_ONLY
    overflow: str = "saturate"

    def __post_init__(self) -> None:
        if not isinstance(self.overflow, str) or self.overflow not in ("saturate", "wrap"):
            raise InvalidArguments(f"overflow is 'saturate' or 'wrap', not {self.overflow!r}")
        self._settle(name=binary_name(self.name), a=term(self.a, "a"), b=term(self.b, "b"))

    def _sources(self) -> Sequence[Term]:
        return self.a, self.b

    def _core(
        self, flow: Dataflow, sources: list[int], given: list[int | None], dtype: Any, carry: Any
    ) -> Node:
        return Node("binary", tuple(sources), self.name, wrap=self.overflow == "wrap")


@dataclass(frozen=True, eq=False, repr=False)
class Select(Operation):
    """Take `a` where the condition is not zero and `b` elsewhere, broadcasting all three."""

    kind = "select"
    condition: Term
    a: Term
    b: Term
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        self._settle(condition=term(self.condition, "condition"), a=term(self.a, "a"), b=term(self.b, "b"))

    def _sources(self) -> Sequence[Term]:
        return self.condition, self.a, self.b

    def _core(
        self, flow: Dataflow, sources: list[int], given: list[int | None], dtype: Any, carry: Any
    ) -> Node:
        return Node("select", tuple(sources))

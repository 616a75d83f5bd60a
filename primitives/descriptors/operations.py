"""Operations: validated, immutable descriptions of work that know no engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...memory.desc import MemoryDesc
from ...memory.errors import InvalidArguments
from .. import ops
from ..graph.axes import as_axes, checked_axis
from ..graph.indexing import as_block
from ..graph.promotion import as_number
from ..ops.reductions import DEFAULT_EPS, checked_eps, checked_flag
from ..scalar.functions.catalogue import binary_name, check_backward, parameters, unary_name
from .attributes import Attr, DescOrNumber, tensor, term
from .operation import Operation

MAX_INPUTS = 65_536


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
    _function = ops.reorder

    src: MemoryDesc
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        self._settle(src=tensor(self.src, "src"))


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Operation):
    """Join tensors along an axis."""

    kind = "concat"
    _function = ops.concat
    _source_fields = ("srcs",)

    srcs: Sequence[MemoryDesc]
    axis: int = 0
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        srcs = _tensors(self.srcs)
        self._settle(srcs=srcs, axis=checked_axis(self.axis, len(srcs[0].shape)))


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Operation):
    """Add tensors of one shape, each times its scale, from the first to the last."""

    kind = "sum"
    _function = ops.weighted_sum
    _source_fields = ("srcs",)
    _parameter_fields = ("scales",)

    srcs: Sequence[MemoryDesc]
    scales: Sequence[float] | None = None
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        srcs = _tensors(self.srcs)
        scales = sum_scales(self.scales, len(srcs))
        self._settle(srcs=srcs, scales=scales and tuple(term(scale, "a scale") for scale in scales))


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
    _function = ops.unary
    _parameter_fields = ("alpha", "beta")

    name: str
    src: MemoryDesc
    dst: MemoryDesc | None = None
    alpha: float | None = None
    beta: float | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        self._settle(src=tensor(self.src, "src"), **_checked_function(self))


def _checked_function(op: Eltwise | EltwiseBackward) -> dict[str, Any]:
    given = (
        None if value is None else term(value, name)
        for name, value in (("alpha", op.alpha), ("beta", op.beta))
    )
    alpha, beta = parameters(op.name, *given)
    return {"name": unary_name(op.name), "alpha": alpha, "beta": beta}


@dataclass(frozen=True, eq=False, repr=False)
class EltwiseBackward(Operation):
    """The gradient of an eltwise function. `data` is its source, or with `from_dst` its result."""

    kind = "eltwise_backward"
    _function = ops.unary_backward
    _source_fields = ("diff_dst", "data")
    _parameter_fields = ("alpha", "beta")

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
        function = _checked_function(self)
        check_backward(self.name, self.from_dst, function["alpha"])
        self._settle(diff_dst=tensor(self.diff_dst, "diff_dst"), data=tensor(self.data, "data"), **function)


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Operation):
    """Combine two tensors, or a tensor and a number, broadcasting as NumPy does."""

    kind = "binary"
    _function = ops.binary
    _source_fields = ("a", "b")

    name: str
    a: DescOrNumber
    b: DescOrNumber
    dst: MemoryDesc | None = None
    attr: Attr | None = None
    _: KW_ONLY
    overflow: str = "saturate"

    def __post_init__(self) -> None:
        self._settle(name=binary_name(self.name), a=term(self.a, "a"), b=term(self.b, "b"))


@dataclass(frozen=True, eq=False, repr=False)
class Select(Operation):
    """Take `a` where the condition is not zero and `b` elsewhere, broadcasting all three."""

    kind = "select"
    _function = ops.select
    _source_fields = ("condition", "a", "b")

    condition: DescOrNumber
    a: DescOrNumber
    b: DescOrNumber
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        self._settle(condition=term(self.condition, "condition"), a=term(self.a, "a"), b=term(self.b, "b"))


class _OverRows(Operation):
    list_name = "reduction"


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(_OverRows):
    """Reduce along some axes, all of them by default, or within each block."""

    kind = "reduction"
    _function = ops.reduce

    name: str
    src: MemoryDesc
    axis: int | Sequence[int] | None = None
    dst: MemoryDesc | None = None
    attr: Attr | None = None
    _: KW_ONLY
    keepdims: bool = False
    block: Sequence[int] | None = None
    ddof: float = 0

    def __post_init__(self) -> None:
        self._settle(
            src=tensor(self.src, "src"),
            axis=as_axes(self.axis),
            keepdims=checked_flag(self.keepdims, "keepdims"),
            block=as_block(self.block),
            ddof=as_number(self.ddof, "ddof"),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(_OverRows):
    """exp(src) over its sum along some axes, or the logarithm of that."""

    kind = "softmax"
    _function = ops.softmax

    src: MemoryDesc
    axis: int | Sequence[int] | None = -1
    dst: MemoryDesc | None = None
    attr: Attr | None = None
    _: KW_ONLY
    log: bool = False

    def __post_init__(self) -> None:
        self._settle(src=tensor(self.src, "src"), axis=as_axes(self.axis), log=checked_flag(self.log, "log"))


@dataclass(frozen=True, eq=False, repr=False)
class Normalization(_OverRows):
    """A "layer_norm" or an "rms_norm" along some axes. By default, their `eps` are 1e-5 and 1e-6."""

    kind = "normalization"
    _function = ops.normalize
    _parameter_fields = ("eps", "weight", "bias")

    name: str
    src: MemoryDesc
    weight: DescOrNumber | None = None
    bias: DescOrNumber | None = None
    dst: MemoryDesc | None = None
    attr: Attr | None = None
    _: KW_ONLY
    axis: int | Sequence[int] | None = -1
    eps: DescOrNumber | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in DEFAULT_EPS:
            raise InvalidArguments(
                f"unknown normalization {self.name!r}; the names are {' '.join(DEFAULT_EPS)}"
            )
        given = {name: term(x, name) for name in ("weight", "bias") if (x := getattr(self, name)) is not None}
        eps = DEFAULT_EPS[self.name] if self.eps is None else checked_eps(term(self.eps, "eps"))
        self._settle(src=tensor(self.src, "src"), axis=as_axes(self.axis), eps=eps, **given)

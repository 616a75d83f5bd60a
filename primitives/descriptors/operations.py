"""The public operation records: validated, immutable descriptions of work that know no engine.

Each record validates its own fields, and leaves shapes and types to the function of `ops` that it stands for.
Records are pickled by the names of their fields, which therefore never change.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...memory.desc import MemoryDesc
from ...memory.errors import InvalidArguments
from ...memory.lazy import cached_property
from .. import ops
from ..graph.axes import as_axes, checked_axis
from ..graph.indexing import as_block
from ..graph.promotion import as_number
from ..graph.rewritten import RewrittenGraph
from ..ops.reductions import checked_flag
from ..scalar.functions.catalogue import binary_name, check_backward, checked_parameters, unary_name
from . import norms
from .attributes import Attr, DescOrNumber, checked_operand, checked_tensor
from .operation import Operation

MAX_INPUTS = 65_536  # the most tensors that one concat, sum or graph may read


def checked_sources(srcs: object, name: str = "srcs") -> Sequence[Any]:
    """Return a list or a tuple of sources, having checked its length. Its items are not looked at."""
    if not isinstance(srcs, list | tuple) or not srcs:
        raise InvalidArguments(f"{name} must be a list or a tuple of at least one tensor")
    if len(srcs) > MAX_INPUTS:
        raise InvalidArguments(f"{name} has {len(srcs)} tensors, which is over the limit of {MAX_INPUTS}")
    return srcs


def _checked_tensors(descs: object) -> tuple[MemoryDesc, ...]:
    return tuple(checked_tensor(desc, f"srcs[{index}]") for index, desc in enumerate(checked_sources(descs)))


@dataclass(frozen=True, eq=False, repr=False)
class Reorder(Operation):
    """Copy a tensor to another layout, type or engine. A conversion rounds to nearest, and saturates.

    If `dst` leaves the layout open, the result is row-major or, with `attr`, has the layout of the source.
    """

    kind = "reorder"
    _function = ops.reorder

    src: MemoryDesc
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        self._finish_init(src=checked_tensor(self.src, "src"))


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Operation):
    """Join tensors along an axis. All their other extents must be equal."""

    kind = "concat"
    _function = ops.concat
    _source_fields = ("srcs",)

    srcs: Sequence[MemoryDesc]
    axis: int = 0
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        srcs = _checked_tensors(self.srcs)
        self._finish_init(srcs=srcs, axis=checked_axis(self.axis, len(srcs[0].shape)))


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Operation):
    """Add tensors of one shape, from the first to the last.

    `scales`, if given, has a number for each source, by which that source is multiplied.
    """

    kind = "sum"
    _function = ops.weighted_sum
    _source_fields = ("srcs",)
    _parameter_fields = ("scales",)

    srcs: Sequence[MemoryDesc]
    scales: Sequence[float] | None = None
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        srcs = _checked_tensors(self.srcs)
        scales = sum_scales(self.scales, len(srcs))
        if scales is not None:
            scales = tuple(checked_operand(scale, "a scale") for scale in scales)
        self._finish_init(srcs=srcs, scales=scales)


def sum_scales(scales: Any, count: int) -> tuple[Any, ...] | None:
    """Return a sum's scales, given as a sequence or as an array of rank 1, as a tuple of `count` items."""
    if scales is None:
        return None
    is_array = hasattr(scales, "tolist")
    is_vector = isinstance(scales, Sequence) or (is_array and getattr(scales, "ndim", 0) == 1)
    if not is_vector or len(scales) != count:
        raise InvalidArguments(f"scales must have one number for each of the {count} sources")
    return tuple(scales.tolist() if is_array else scales)


@dataclass(frozen=True, eq=False, repr=False)
class Eltwise(Operation):
    """Apply the function `name` to each element, as `tw.eltwise` does.

    `alpha` and `beta` are the parameters of the functions that take them, and None stands for a default.
    """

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
        self._finish_init(src=checked_tensor(self.src, "src"), **_checked_function(self))


def _checked_function(op: Eltwise | EltwiseBackward) -> dict[str, Any]:
    """Return the validated forms of the fields `name`, `alpha` and `beta`."""
    alpha = None if op.alpha is None else checked_operand(op.alpha, "alpha")
    beta = None if op.beta is None else checked_operand(op.beta, "beta")
    alpha, beta = checked_parameters(op.name, alpha, beta)
    return {"name": unary_name(op.name), "alpha": alpha, "beta": beta}


@dataclass(frozen=True, eq=False, repr=False)
class EltwiseBackward(Operation):
    """Compute the gradient with respect to the source of an `Eltwise` with the same name and parameters.

    `diff_dst` is the gradient with respect to its result. `data` is its source, or with `from_dst` its
    result.
    """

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
        self._finish_init(
            diff_dst=checked_tensor(self.diff_dst, "diff_dst"),
            data=checked_tensor(self.data, "data"),
            **function,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Operation):
    """Compute `name(a, b)` for each element, as `tw.binary` does. The operands broadcast as in NumPy.

    An operand that is a number is a constant, and is not passed to `execute`. `overflow` says whether an
    integer result that does not fit its type should "saturate" or "wrap".
    """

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
        self._finish_init(
            name=binary_name(self.name), a=checked_operand(self.a, "a"), b=checked_operand(self.b, "b")
        )


@dataclass(frozen=True, eq=False, repr=False)
class Select(Operation):
    """Take `a` where the condition is not zero, and `b` elsewhere. All three broadcast as in NumPy.

    An operand that is a number is a constant, and is not passed to `execute`.
    """

    kind = "select"
    _function = ops.select
    _source_fields = ("condition", "a", "b")

    condition: DescOrNumber
    a: DescOrNumber
    b: DescOrNumber
    dst: MemoryDesc | None = None
    attr: Attr | None = None

    def __post_init__(self) -> None:
        self._finish_init(
            condition=checked_operand(self.condition, "condition"),
            a=checked_operand(self.a, "a"),
            b=checked_operand(self.b, "b"),
        )


class _ReducingOperation(Operation):
    """The base of the operations that reduce, which share one list of implementations."""

    list_name = "reduction"


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(_ReducingOperation):
    """Apply the reduction `name` along some axes, which are all of them by default, or within each `block`.

    With `keepdims`, the reduced axes stay, with an extent of 1. "var" and "std" divide by the number of
    elements less `ddof`.
    """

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
        self._finish_init(
            src=checked_tensor(self.src, "src"),
            axis=as_axes(self.axis),
            keepdims=checked_flag(self.keepdims, "keepdims"),
            block=as_block(self.block),
            ddof=as_number(self.ddof, "ddof"),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(_ReducingOperation):
    """Divide `exp(src)` by its sum along some axes. With `log`, give the logarithm of that."""

    kind = "softmax"
    _function = ops.softmax

    src: MemoryDesc
    axis: int | Sequence[int] | None = -1
    dst: MemoryDesc | None = None
    attr: Attr | None = None
    _: KW_ONLY
    log: bool = False

    def __post_init__(self) -> None:
        self._finish_init(
            src=checked_tensor(self.src, "src"), axis=as_axes(self.axis), log=checked_flag(self.log, "log")
        )


@dataclass(frozen=True, eq=False, repr=False)
class Normalization(_ReducingOperation):
    """Normalise a tensor, and then multiply by `weight` and add `bias`, where those are given.

    The name "layer_norm" gives `(src - mean) / sqrt(variance + eps)` along `axis`, where `eps` is 1e-5 by
    default. The name "rms_norm" gives `src / sqrt(mean(src ** 2) + eps)`, where it is 1e-6.

    "batch_norm" and "group_norm" are like "layer_norm", but take no `axis`, and have a weight and a bias for
    each channel of axis 1. A batch norm normalises each channel, by `mean` and `var` if those are given. With
    `statistics`, it also writes those that it finds, and `execute` takes `dst=(result, mean, var)`. A group
    norm normalises each of the `groups` of channels in each sample.
    """

    kind = "normalization"
    _function = norms.add_norm
    _parameter_fields = ("eps", "weight", "bias", "mean", "var")

    name: str
    src: MemoryDesc
    weight: DescOrNumber | None = None
    bias: DescOrNumber | None = None
    dst: MemoryDesc | None = None
    attr: Attr | None = None
    _: KW_ONLY
    axis: int | Sequence[int] | None = -1
    eps: DescOrNumber | None = None
    groups: int | None = None
    mean: DescOrNumber | None = None
    var: DescOrNumber | None = None
    statistics: bool = False

    def __post_init__(self) -> None:
        self._finish_init(**norms.checked_fields(self))
        if self.statistics and (self.mean is not None or self.reads_dst or (self.attr and self.attr.src)):
            raise InvalidArguments("statistics goes with no given mean, no source scale and no PostOp.sum")

    @cached_property
    def outputs(self) -> tuple[MemoryDesc, ...]:
        statistics = norms.batch_statistics(self) if self.statistics else ()
        return (*super().outputs, *(value.info.desc for value in statistics))

    def arrays_of_call(self, inputs: Sequence[Any], dst: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        if not self.statistics:
            return inputs, (dst,)
        if not isinstance(dst, list | tuple) or len(dst) != 3:
            raise InvalidArguments("with statistics, dst is a tuple of the result, the mean and the variance")
        return inputs, dst

    @property
    def _graph(self) -> RewrittenGraph:
        values = self._result, *(norms.batch_statistics(self) if self.statistics else ())
        return super()._graph._replace(
            outputs=[(x.node, desc) for x, desc in zip(values, self.outputs, strict=True)]
        )


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Operation):
    """Give each element the "sum", "prod", "min" or "max" of itself and those before it along an axis.

    With `reverse`, it takes those after it instead.
    """

    kind = "scan"
    _function = ops.scan

    name: str
    src: MemoryDesc
    axis: int = -1
    dst: MemoryDesc | None = None
    attr: Attr | None = None
    _: KW_ONLY
    reverse: bool = False

    def __post_init__(self) -> None:
        src = checked_tensor(self.src, "src")
        axis = checked_axis(self.axis, len(src.shape))
        self._finish_init(src=src, axis=axis, reverse=checked_flag(self.reverse, "reverse"))

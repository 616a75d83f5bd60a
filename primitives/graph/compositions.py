"""Operations that stand for several nodes: reductions, and the pointwise steps around them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...memory.dtypes import BOOL, E8M0, F32, F64, S8, U8, DataType, data_type
from ...memory.errors import InvalidArguments
from ...memory.tags import row_major
from ..descriptors.attributes import NUMBERS, as_number
from ..scalar import normalization
from ..scalar.elements import Element, Source, floating, largest_finite
from ..scalar.expression import Value, fma
from ..scalar.functions import formulas
from ..scalar.reductions import REDUCTIONS, is_long, reduction_name
from .dataflow import Dataflow
from .indexing import aligned, along, as_block
from .node import Info, Mode
from .pointwise import Move, Pointwise, Quantize, ShapeAndMaps, broadcasting, checked_axis
from .reductions import Axes, Reduce, Statistic, as_axes, checked_axes

Spelled = tuple[Pointwise, Sequence[int]]


def _floating(dtype: DataType) -> DataType:
    return dtype if dtype.is_float else F32


@dataclass(frozen=True)
class _Floating(Pointwise):
    """It has the type of its first input, or f32 for an integer."""

    def _type(self, sources: Sequence[Info]) -> DataType:
        return _floating(sources[0].dtype)

    def _is_exact(self, dtype: DataType, held: Sequence[DataType]) -> bool:
        return False


@dataclass(frozen=True)
class Formula(_Floating):
    """A step of the operation `name`."""

    name: str
    function: Callable[..., Value]
    options: tuple[Any, ...] = ()
    _geometry = broadcasting

    @property
    def label(self) -> str:
        return self.name

    def lower(self, mode: Mode, *inputs: Source) -> Element:
        return floating(self.function(*(x.real(mode.real) for x in inputs), *self.options))


class _Steps:
    """Adds the inner nodes of one operation, none of which is narrowed."""

    def __init__(self, flow: Dataflow, name: str, source: int, axis: Axes, carry: DataType) -> None:
        self._flow, self._name, self._axis = flow, name, axis
        self._carry = F64 if is_long(flow.infos[source].dtype) else carry

    def reduce(self, name: str, source: int) -> int:
        return self._flow.add(Reduce(name, self._axis, True, carry=self._carry), source)

    def statistic(self, field: str, source: int, eps: int, short: bool) -> int:
        node = Statistic(self._name, self._axis, True, carry=self._carry, field=field, short=short)
        return self._flow.add(node, source, eps)

    def apply(self, function: Callable[..., Value], *inputs: int) -> int:
        return self._flow.add(Formula(self._name, function, carry=self._carry), *inputs)


def flag(value: Any, name: str) -> bool:
    if as_number(value, name) not in (0, 1):
        raise InvalidArguments(f"{name} is True or False, not {value!r}")
    return bool(value)


@dataclass(frozen=True)
class Reducing(Pointwise):
    """A reduction, and the rounding of its result."""

    node: Reduce

    @staticmethod
    def checked(name: Any, axis: Any, keepdims: Any, block: Any, ddof: Any) -> Reducing:
        name, ddof = reduction_name(name), as_number(ddof, "ddof")
        if block is not None and axis is not None:
            raise InvalidArguments("pass axis or block, not both")
        if ddof is None or not 0 <= ddof < 1 << 63:
            raise InvalidArguments(f"ddof must be a count, not {ddof!r}")
        if ddof and not REDUCTIONS[name].takes_ddof:
            raise InvalidArguments(f"{name} takes no ddof")
        return Reducing(Reduce(name, as_axes(axis), flag(keepdims, "keepdims"), as_block(block), ddof))

    def spelled_out(
        self, flow: Dataflow, inputs: Sequence[int], dtype: DataType | None, carry: DataType
    ) -> Spelled:
        return Move(), [flow.add(replace(self.node, carry=carry), *inputs)]


@dataclass(frozen=True)
class Sharing(Pointwise):
    """Softmax, or its logarithm."""

    axis: Axes
    log: bool

    def spelled_out(
        self, flow: Dataflow, inputs: Sequence[int], dtype: DataType | None, carry: DataType
    ) -> Spelled:
        (x,), name = inputs, "log_softmax" if self.log else "softmax"
        steps = _Steps(flow, name, x, self.axis, carry)
        peak, natural = steps.reduce("peak", x), _floating(flow.infos[x].dtype)
        if self.log:
            return Formula(name, formulas.log_share), [x, peak, steps.reduce("log_mass", x)]
        weight = steps.apply(
            formulas.quick_weight if (dtype or natural).bits <= 16 else formulas.weight, x, peak
        )
        return Formula(name, operator.mul), [weight, steps.apply(formulas.share, steps.reduce("sum", weight))]


@dataclass(frozen=True)
class Normalizing(Pointwise):
    """Its inputs are a source, eps, and whichever of a weight and a bias are given."""

    name: str
    axis: Axes

    def spelled_out(
        self, flow: Dataflow, inputs: Sequence[int], dtype: DataType | None, carry: DataType
    ) -> Spelled:
        (x, eps, *terms), steps = inputs, _Steps(flow, self.name, inputs[0], self.axis, carry)
        if flow.infos[eps].shape:
            raise InvalidArguments(f"eps is a number, not of shape {flow.infos[eps].shape}")
        held = flow.infos[x].held
        short = held.is_float and max(held.bits, (dtype or held).bits) <= 16
        formula: Callable[..., Value]
        if self.name == "layer_norm":
            fields = ["scale", "mean", "rest", "factor"]
            formula = normalization.short_layer_normalized if short else normalization.layer_normalized
        else:
            fields, formula = ["scale", "factor"], normalization.rms_normalized
        unit = steps.apply(formula, x, *(steps.statistic(field, x, eps, short) for field in fields))
        return Affine(self.name, self.axis, given=self.given), [unit, *terms]


@dataclass(frozen=True)
class Affine(_Floating):
    """Times a weight, plus a bias. One with a dimension for each axis lies along those; others broadcast."""

    name: str
    axis: Axes

    @property
    def label(self) -> str:
        return self.name

    def _geometry(self, inputs: Sequence[Info]) -> ShapeAndMaps:
        shape, rank = inputs[0].shape, len(inputs[0].shape)
        axes, maps = checked_axes(self.axis, rank), [aligned(rank, rank)]
        names = (name for name, there in zip(("weight", "bias"), self.given, strict=True) if there)
        for name, (own, *_) in zip(names, inputs[1:], strict=True):
            dims = axes if len(own) == len(axes) else range(rank - len(own), rank)
            if len(own) > rank or any(n not in (1, shape[dim]) for n, dim in zip(own, dims, strict=True)):
                raise InvalidArguments(
                    f"{name} has shape {own}; expected {tuple(shape[dim] for dim in axes)}, "
                    f"or one of another rank that broadcasts to {shape}"
                )
            maps.append(tuple(map(along, dims)))
        return shape, maps

    def lower(self, mode: Mode, *inputs: Source) -> Element:
        x = inputs[0].real(mode.real)
        weight, bias = (
            None if term is None else term.real(mode.real) for term in self._parameters(inputs[1:])
        )
        if bias is None:
            return floating(x if weight is None else x * weight)
        return floating(x + bias if weight is None else fma(x, weight, bias))


@dataclass(frozen=True)
class FoundScale(_Floating):
    kind = "scale"
    steps: float
    rounding: str

    def lower(self, mode: Mode, *inputs: Source) -> Element:
        return formulas.scale([x.real(mode.real) for x in inputs], self.steps, mode.result, self.rounding)


@dataclass(frozen=True)
class DynamicQuantization:
    axis: int | None
    block: tuple[int, ...] | None
    symmetric: bool
    scale_dtype: DataType
    rounding: str

    @staticmethod
    def checked(
        axis: Any, block: Any, symmetric: Any, scale_dtype: Any, rounding: Any
    ) -> DynamicQuantization:
        axis, scale_dtype = as_axes(axis), data_type(scale_dtype).canonical
        if isinstance(axis, tuple):
            raise InvalidArguments(
                f"axis must be an integer, not {axis!r}; block= gives scales along several"
            )
        if block is not None and axis is not None:
            raise InvalidArguments("pass axis or block, not both")
        if not scale_dtype.is_float:
            raise InvalidArguments(f"scale_dtype must be a floating type or e8m0, not {scale_dtype}")
        if not isinstance(rounding, str | None) or rounding not in (None, "nearest", "up", "down"):
            raise InvalidArguments(f"scale_rounding is 'nearest', 'up' or 'down', not {rounding!r}")
        rounding = rounding or ("up" if scale_dtype is E8M0 else "nearest")
        return DynamicQuantization(axis, as_block(block), flag(symmetric, "symmetric"), scale_dtype, rounding)

    def add(self, flow: Dataflow, x: int, dtype: DataType | None, layout: str | None) -> list[int]:
        """The codes, the scales and, unless they are symmetric, the zero points."""
        dtype, rank = (dtype or S8).canonical, len(flow.infos[x].shape)
        if dtype in (BOOL, E8M0):
            raise InvalidArguments(f"codes cannot be of type {dtype}")
        if dtype.is_float and not self.symmetric:
            raise InvalidArguments(f"a zero point needs integer codes, not {dtype}")
        kept = None if self.axis is None else checked_axis(self.axis, rank)
        axes = None if kept is None else tuple(dim for dim in range(rank) if dim != kept)
        carry = F64 if F64 in (dtype, self.scale_dtype) else F32
        reaches = [
            flow.add(Reduce(name, axes, block=self.block, carry=carry), x)
            for name in (("magnitude",) if self.symmetric else ("above", "below"))
        ]
        low, high = (0, largest_finite(dtype)) if dtype.is_float else dtype.bounds
        plain = row_major(len(flow.infos[reaches[0]].shape)).tag
        steps = float(high if self.symmetric else high - low)
        found = [flow.add(FoundScale(steps, self.rounding, dtype=self.scale_dtype, layout=plain), *reaches)]
        if not self.symmetric:
            whole = dtype if not dtype.is_packed else S8 if low else U8
            point = Formula("scale", formulas.zero_point, (low, high), dtype=whole, layout=plain)
            found.append(flow.add(point, reaches[1], found[0]))
        return [flow.add(Quantize(self.axis, self.block, dtype=dtype, layout=layout), x, *found), *found]


def checked_eps(eps: Any) -> Any:
    if isinstance(eps, NUMBERS) and not 0 <= as_number(eps, "eps") < math.inf:
        raise InvalidArguments(f"eps must be finite and not negative, not {eps!r}")
    return eps

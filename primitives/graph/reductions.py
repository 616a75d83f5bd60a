"""The node whose every element comes from a whole row of its input: some axes, or a block."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY

from ...memory.dtypes import BOOL, F32, F64, DataType
from ...memory.errors import InvalidArguments
from ...memory.tags import Layout, parse_layout
from ..scalar.arithmetic import accumulator
from ..scalar.elements import Element, Source, floating, stored
from ..scalar.expression import Operand, Recorder
from ..scalar.normalization import layer_statistics, rms_statistics
from ..scalar.reductions import INGREDIENTS, REDUCTIONS, Row
from .axes import Axes, checked_axes
from .indexing import WHOLE, Domain, aligned, block_counts, full_block
from .node import ComputeMode, Node, ValueInfo

_TABLE = REDUCTIONS | INGREDIENTS
_ROW_COST = 4  # of walking a row


class Reduce(Node):
    """Its value is never narrowed. Floats are at least as wide as `carry`."""

    name: str
    axis: Axes = None
    keepdims: bool = False
    block: tuple[int, ...] | None = None
    ddof: float = 0
    carry: DataType = F32
    empty: bool = False  # placement sets it for rows that have no elements

    @property
    def label(self) -> str:
        return f"reduce_{self.name}"

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        (source,), row = inputs, _TABLE[self.name]
        if source.layout is None:
            raise InvalidArguments("src must be a tensor, not a number")
        rank, dims = len(source.shape), range(len(source.shape))
        if self.block is None:
            axes = checked_axes(self.axis, rank)
            block = tuple(WHOLE if dim in axes else 1 for dim in dims)
            left = [dim for dim in dims if self.keepdims or dim not in axes]
        else:
            block, left = full_block(self.block, source.shape), list(dims)
        domain, counts = Domain.of(source.shape, block), block_counts(source.shape, block)
        if row.needs_elements and domain.is_empty:
            axis = next(dim for dim in dims if block[dim] == WHOLE and not source.shape[dim])
            raise InvalidArguments(
                f"an empty {self.name} has no value: axis {axis} of {source.shape} is empty"
            )
        dtype, found = row.type(source.dtype), row.type(source.compute_type)
        wide = F64 in (self.carry, source.compute_type) or row.doubles(source.dtype)
        held = (F64 if wide else F32) if found.is_float else found if found is BOOL else accumulator(found)
        order = tuple(left.index(dim) for dim in parse_layout(source.layout, rank).order if dim in left)
        return ValueInfo(
            tuple(counts[dim] for dim in left),
            dtype,
            ComputeMode(held, "f64" if wide else "f32"),
            Layout(order).tag,
            (aligned(rank, rank),),
            domain=domain,
            place=tuple(domain.rows[dim] for dim in left),
        )

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x = inputs[0].exact()
        return _TABLE[self.name].form(x, Row(x.value.builder, mode.real, mode.result, self.ddof, self.empty))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        (source,) = inputs
        dtype = source.compute_type if source.compute_type.is_float else source.dtype
        return _ROW_COST + _usual_operations(self, info.mode, dtype) // 8  # most of them run once a row


@functools.lru_cache(maxsize=1024)
def _usual_operations(node: Reduce, mode: ComputeMode, dtype: DataType) -> int:
    """Count the operations of a reduction, without those that only rescaled rows take."""
    recorder = Recorder()
    result = node.lower(mode, stored(recorder.input(Operand(dtype)), dtype))
    program, _ = recorder.finish([result.bits], [Operand(result.dtype)])
    usual = program.needed(program.results, (), (), always=True)
    return sum(program.code[n].op not in ("input", "const", "bitcast") for n in usual)


class Statistic(Reduce):
    """One of the `Statistics` that the norm `name` takes from a row. Its inputs are the source and eps.

    Those of one norm record the same folds, so a kernel runs each once.
    """

    _: KW_ONLY
    field: str
    short: bool = False

    @property
    def label(self) -> str:
        return self.name

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        source, eps = inputs
        carry = F64 if eps.compute_type is F64 else self.carry
        info = Reduce("mean", self.axis, self.keepdims, carry=carry).infer([source])
        return info._replace(maps=(*info.maps, ()))

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x = inputs[0].exact()
        if self.empty:  # there is no element to normalise
            return floating(x.real(mode.real).like(0.0))
        row, eps = Row(x.value.builder, mode.real, mode.result, 0, False), inputs[1].real(mode.real)
        if self.name == "layer_norm":
            statistics = layer_statistics(x, eps, row, self.short)
        else:
            statistics = rms_statistics(x, eps, row)
        return floating(getattr(statistics, self.field))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return _ROW_COST

"""The nodes that compute each element from a whole *row* of their input: some axes, or a block.

The arithmetic of each reduction is in `scalar/reductions.py`. These nodes decide shapes and types.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, replace

from ...memory.dtypes import BOOL, F32, F64, S32, DataType
from ...memory.errors import InvalidArguments
from ...memory.tags import Layout, parse_layout
from ..scalar.arithmetic import accumulator
from ..scalar.elements import Element, Source, floating
from ..scalar.normalization import layer_statistics, rms_statistics
from ..scalar.reductions import INTERNAL_REDUCTIONS, REDUCTIONS, Row
from ..scalar.rolling import ROLLING, rolling_result
from .axes import Axes, checked_axes
from .indexing import WHOLE, Domain, RowKind, block_counts, broadcast_map, full_block
from .node import FREE_OPERATIONS, ComputeMode, Node, Shape, ValueInfo, program_for_cost, type_for_cost

_ENTRIES = REDUCTIONS | INTERNAL_REDUCTIONS
_ROW_COST = 4  # what walking a row adds to `Node.cost`
_ROLLING_COST = 32
# Most of a reduction's basic operations run only once a row, so each counts for less than a pointwise one.
_OPERATIONS_PER_COST_UNIT = 8


class Reduce(Node):
    """Applies the reduction `name` to each row of its one input.

    A row is all the elements along `axis`, or else one `block`. For an input of shape (4, 70), `axis=1` gives
    the shape (4,), and `block=(32,)` gives (4, 3).

    If `row_kind` is a scan, each element gets the reduction of its row up to it, and the shape stays.

    The value is never narrowed: its compute type is f32, f64, s64, u64 or bool.
    """

    name: str
    axis: Axes = None
    keepdims: bool = False  # whether the reduced axes stay, with an extent of 1
    block: tuple[int, ...] | None = None
    ddof: float = 0  # what a variance subtracts from the row's length
    min_compute_type: DataType = F32  # floats are at least as wide as this type
    empty: bool = False  # whether the rows have no elements; placement sets this
    row_kind: RowKind = RowKind.FOLD

    @property
    def label(self) -> str:
        return f"reduce_{self.name}" if self.row_kind is RowKind.FOLD else f"scan_{self.name}"

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        (source,) = inputs
        entry = _ENTRIES[self.name]
        if source.layout is None:
            raise InvalidArguments("src must be a tensor, not a number")
        rank = len(source.shape)
        block, kept_dims = self._block_and_kept_dims(source.shape)
        domain = Domain.of(source.shape, block, self.row_kind)
        counts, result_map = block_counts(source.shape, block), domain.row_map
        if self.row_kind is not RowKind.FOLD:
            counts, result_map, kept_dims = source.shape, domain.element_map, list(range(rank))
        elif entry.needs_elements and domain.has_empty_rows:
            axis = next(dim for dim in range(rank) if block[dim] == WHOLE and not source.shape[dim])
            raise InvalidArguments(
                f"an empty {self.name} has no value: axis {axis} of {source.shape} is empty"
            )
        source_order = parse_layout(source.layout, rank).order
        order = tuple(kept_dims.index(dim) for dim in source_order if dim in kept_dims)
        return ValueInfo(
            shape=tuple(counts[dim] for dim in kept_dims),
            dtype=entry.result_type(source.dtype),
            mode=self._compute_mode(source),
            layout=Layout(order).tag,
            maps=(broadcast_map(rank, rank),),
            domain=domain,
            result_map=tuple(result_map[dim] for dim in kept_dims),
        )

    def _block_and_kept_dims(self, shape: Shape) -> tuple[tuple[int, ...], list[int]]:
        """Return the block that is one row of an input, and those of its dimensions that the result has."""
        dims = range(len(shape))
        if self.block is not None:
            return full_block(self.block, shape), list(dims)
        axes = checked_axes(self.axis, len(shape))
        block = tuple(WHOLE if dim in axes else 1 for dim in dims)
        return block, [dim for dim in dims if self.keepdims or dim not in axes]

    def _compute_mode(self, source: ValueInfo) -> ComputeMode:
        entry = _ENTRIES[self.name]
        needs_f64 = F64 in (self.min_compute_type, source.compute_type) or entry.needs_f64(source.dtype)
        result = entry.result_type(source.compute_type)
        if result.is_float:
            result = F64 if needs_f64 else F32
        elif result is not BOOL:
            result = accumulator(result)
        return ComputeMode(result, "f64" if needs_f64 else "f32")

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x = inputs[0].as_element()
        return _ENTRIES[self.name].compute(x, self._row(x, mode.float_register, mode.result))

    def _row(self, x: Element, float_register: str, result_type: DataType) -> Row:
        op = "fold" if self.row_kind is RowKind.FOLD else "prefix"
        return Row(x.value.builder, float_register, result_type, self.ddof, self.empty, op=op)

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        (source,) = inputs
        operations = _usual_operation_count(self, info.mode, type_for_cost(source))
        return _ROW_COST + operations // _OPERATIONS_PER_COST_UNIT


@functools.lru_cache(maxsize=1024)
def _usual_operation_count(node: Reduce, mode: ComputeMode, input_type: DataType) -> int:
    """Count a reduction's basic operations, without those that run only for a row that must be rescaled."""
    program = program_for_cost(node, mode, [input_type])
    usual = program.needed(program.results, (), (), always=True)
    return sum(program.code[n].op not in FREE_OPERATIONS for n in usual)


class Statistic(Reduce):
    """Computes one of the `Statistics` that a norm takes from each row. The inputs are x and eps.

    `name` is "layer_norm" or "rms_norm". The statistics of one norm all record the same folds, so a kernel
    that computes several of them runs each fold once.
    """

    _: KW_ONLY
    field: str  # the name of a field of `Statistics`
    is_short: bool = False  # whether the norm is from and to floats of at most 16 bits, which saves a fold

    @property
    def label(self) -> str:
        return self.name

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        source, eps = inputs
        min_compute_type = F64 if eps.compute_type is F64 else self.min_compute_type
        info = Reduce("mean", self.axis, self.keepdims, min_compute_type=min_compute_type).infer([source])
        eps_map = ()
        return info._replace(maps=(*info.maps, eps_map))

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x = inputs[0].as_element()
        if self.empty:  # There is no element to normalise, so any value will do.
            return floating(x.as_float(mode.float_register).like(0.0))
        row = Row(x.value.builder, mode.float_register, mode.result, 0, self.empty)
        eps = inputs[1].as_float(mode.float_register)
        if self.name == "layer_norm":
            statistics = layer_statistics(x, eps, row, self.is_short)
        else:
            statistics = rms_statistics(x, eps, row)
        return floating(getattr(statistics, self.field))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return _ROW_COST


class Rolling(Reduce):
    """Applies a rolling reduction along one axis. The inputs are x, and the numbers min_count and ddof.

    The value has the type of x if that is a float of at least 16 bits, f32 for a narrower one, and else f64.
    """

    _: KW_ONLY
    window: int

    @property
    def label(self) -> str:
        return f"rolling_{self.name}"

    @property
    def without_extents(self) -> Node:
        return replace(self, window=1)

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        source, *numbers = inputs
        if any(number.shape for number in numbers):
            raise InvalidArguments("min_count and ddof are numbers, not tensors")
        needs_f64 = ROLLING[self.name].is_moment or not source.dtype.is_float
        min_compute_type = F64 if needs_f64 else self.min_compute_type
        info = Reduce("mean", self.axis, min_compute_type=min_compute_type, row_kind=RowKind.SCAN).infer(
            [source]
        )
        assert info.domain is not None
        return info._replace(
            dtype=info.dtype if source.dtype.is_float else F64,
            maps=(*info.maps, (), ()),
            domain=info.domain._replace(window=self.window),
        )

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x, ddof = (source.as_float(mode.float_register) for source in (inputs[0], inputs[2]))
        min_count = inputs[1].to(S32).value  # An f32 could not tell the counts of a long window apart.
        return floating(rolling_result(self.name, x, min_count, ddof))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return _ROLLING_COST

"""What every node of a dataflow says of itself: what it yields, how it is computed, and what that costs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, dataclass_transform

from ...memory.desc import MemoryDesc, byte_strides
from ...memory.dtypes import DataType
from ...memory.tags import row_major
from ..scalar.elements import Element, Source, stored
from ..scalar.expression import Operand, Recorder
from .indexing import Domain, Index, IndexMap

Shape = tuple[int, ...]
Spec = MemoryDesc | DataType  # of an input: a tensor's descriptor, or the type that stands for a number


class ComputeMode(NamedTuple):
    """How a value is computed."""

    result: DataType  # as it is carried
    real: str = "f32"  # the register of floating arithmetic
    exact: bool = False  # it is computed in integers instead


class Seams(NamedTuple):
    """Cuts the values of an index into intervals, of which the first is all that lies before `at[0]`."""

    of: Index
    at: tuple[int, ...]


class RangeLimit(NamedTuple):
    """What an input's integers must lie in. `engines/graphs.py` has it checked."""

    source: int  # which of the node's
    low: int
    high: int
    # From an integer that does not, and `high`. A GPU numbers these, so those that are alike must be equal.
    error: Callable[[int, int], Exception]
    on_gpus: bool = True  # or else the CPU alone checks it


class ValueInfo(NamedTuple):
    """What is known of a node's value."""

    shape: Shape
    dtype: DataType  # as promotion sees it
    mode: ComputeMode
    layout: str | None  # None for a Python number
    maps: tuple[IndexMap, ...] = ()  # from this value's indices to each input's
    seams: tuple[Seams, ...] = ()  # if each element reads just one input, those that decide which
    domain: Domain | None = None  # of a reduction: its input, cut into rows
    place: IndexMap = ()  # and from that input's indices to its own

    @property
    def compute_type(self) -> DataType:
        return self.mode.result

    @property
    def is_scalar(self) -> bool:
        return self.layout is None

    @property
    def desc(self) -> MemoryDesc:
        return MemoryDesc(self.shape, self.dtype, self.layout)


def input_info(spec: Spec) -> ValueInfo:
    if isinstance(spec, DataType):
        return ValueInfo((), spec, ComputeMode(spec), None)
    spread = any(not step and extent > 1 for step, extent in zip(byte_strides(spec), spec.shape, strict=True))
    # A stride-0 broadcast has no layout to pass on.
    layout = row_major(len(spec.shape)).tag if spread else spec.layout
    return ValueInfo(spec.shape, spec.dtype.canonical, ComputeMode(spec.dtype.canonical), layout)


@dataclass_transform()
class Node:
    """One operation, free of shapes and of its place in a graph. A node is never changed once it is made.

    Each subclass is a dataclass of its annotated fields. They all share the comparison, the hash and the
    `repr` that are written here, since generating those for each would be a fifth of the time to import.
    """

    kind: ClassVar[str]
    # Whether it may share a kernel with a reduction, whose spare lanes compute on values that are not there.
    folds_along: ClassVar[bool] = True
    # Whether its value follows from its inputs alone, which a user's own code need not.
    is_pure: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, repr=False)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    @property
    def label(self) -> str:
        return self.kind

    @property
    def lowered(self) -> Node:
        """Without the extents that only its geometry needs, so that one lowering serves them all."""
        return self

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        """Validate the inputs, and describe the value."""
        raise NotImplementedError

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        """One element, from those that the index maps pick."""
        raise NotImplementedError

    def pick(self, intervals: Iterator[int]) -> int:
        """The input to read, from the interval that the element lies in for each of its `ValueInfo.seams`."""
        raise NotImplementedError

    def limits(self, inputs: Sequence[ValueInfo]) -> Sequence[RangeLimit]:
        return ()

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        """In units of about one cheap operation. A carried integer seldom outgrows its own type by much."""
        return _cost(
            self, info.mode, tuple(i.compute_type if i.compute_type.is_float else i.dtype for i in inputs)
        )


@functools.lru_cache(maxsize=1024)
def _cost(node: Node, mode: ComputeMode, dtypes: tuple[DataType, ...]) -> int:
    recorder = Recorder()
    result = node.lower(mode, *(stored(recorder.input(Operand(dtype)), dtype) for dtype in dtypes))
    program, _ = recorder.finish([result.bits], [Operand(result.dtype)])
    return max(sum(op not in ("input", "const", "bitcast") for op, *_ in program.code) // 4, 1)


class Input(Node):
    kind = "input"
    name: str = ""

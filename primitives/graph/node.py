"""The base class of a dataflow's nodes, and the records that describe a node's value.

A node is one operation on tensors, and a *value* is its result. The node answers three questions:

- `infer`: are these inputs valid, and what shape, type, layout and index maps does the value have?
- `lower`: how is one element of the value computed from elements of the inputs?
- `cost`: how much work is that?

A value has two types. Its `dtype` is the one that users see, and that promotion works on. Its *compute type*
is the one in which a kernel holds it, and may be wider: inside `fuse`, the sum of two f16 tensors has the
dtype f16 and the compute type f32. To *narrow* a value is to round or saturate it to its dtype.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, dataclass_transform

from ...memory.desc import MemoryDesc, byte_strides
from ...memory.dtypes import BOOL, DataType
from ...memory.tags import row_major
from ..scalar.elements import Element, Source, stored
from ..scalar.program import Operand, Program, Recorder
from .indexing import Domain, Index, IndexMap

Shape = tuple[int, ...]
# What describes an input of a graph: a tensor's descriptor, or the type that stands for a Python number.
InputSpec = MemoryDesc | DataType

FREE_OPERATIONS = ("input", "const", "bitcast")  # the basic operations that `Node.cost` does not count
_OPERATIONS_PER_COST_UNIT = 4


class ComputeMode(NamedTuple):
    """The types in which a node computes its value."""

    result: DataType  # the value's compute type
    float_register: str = "f32"  # "f32" or "f64": the register type of any floating arithmetic
    in_integers: bool = False  # whether the node uses exact integer arithmetic instead


class Seams(NamedTuple):
    """The boundaries along one index at which a node changes from one input to another.

    They cut the index's values into numbered intervals. With `boundaries=(2, 5)`, interval 0 is all that lies
    below 2, interval 1 is 2 to 4, and interval 2 is 5 and above.
    """

    along_index: Index  # in terms of the value's own indices
    boundaries: tuple[int, ...]  # in ascending order


class RangeLimit(NamedTuple):
    """A node's requirement that every element of one integer input lies in `[low, high]`.

    `engines/graphs.py` has it checked at run time.
    """

    position: int  # of that input, among the node's
    low: int
    high: int
    # Makes the exception, from the offending integer and `high`. A GPU engine gives each distinct maker a
    # code, so two that make the same errors must compare equal.
    error: Callable[[int, int], Exception]
    on_gpus: bool = True  # if false, only the CPU checks the limit


class ValueInfo(NamedTuple):
    """What `Node.infer` has found out about a node's value."""

    shape: Shape
    dtype: DataType  # the type that users and promotion see; see also `compute_type`
    mode: ComputeMode
    layout: str | None  # the tag that the value has by default if it is stored, or None for a Python number
    maps: tuple[IndexMap, ...] = ()  # for each input, the map from this value's indices to that input's
    seams: tuple[Seams, ...] = ()  # if each element comes from just one input, these decide which
    # Only a reduction, a scan or a write has the last two.
    # Its `maps` start from the domain's indices, and not from its own.
    domain: Domain | None = None  # the input's shape, cut into rows
    result_map: IndexMap = ()  # from the domain's indices to this value's: where each row's result goes

    @property
    def compute_type(self) -> DataType:
        """The type in which a kernel holds the value, which may be wider than `dtype`."""
        return self.mode.result

    @property
    def is_scalar(self) -> bool:
        """Whether the value is a Python number, which is passed by value. A tensor of rank 0 is not one."""
        return self.layout is None

    @property
    def desc(self) -> MemoryDesc:
        """The descriptor of a new tensor with this value's shape, dtype and layout."""
        return MemoryDesc(self.shape, self.dtype, self.layout)


# What a node infers if it only checks its inputs, so that nothing ever reads its value.
NO_VALUE = ValueInfo((), BOOL, ComputeMode(BOOL), "")


def input_info(spec: InputSpec) -> ValueInfo:
    """Describe a value that is in memory, or a number that is passed at run time."""
    if isinstance(spec, DataType):
        return ValueInfo((), spec, ComputeMode(spec), None)
    strides_and_extents = zip(byte_strides(spec), spec.shape, strict=True)
    is_broadcast = any(not stride and extent > 1 for stride, extent in strides_and_extents)
    # A stride-0 broadcast has no layout to pass on.
    layout = row_major(len(spec.shape)).tag if is_broadcast else spec.layout
    return ValueInfo(spec.shape, spec.dtype.canonical, ComputeMode(spec.dtype.canonical), layout)


@dataclass_transform()
class Node:
    """A node is one operation, which knows neither its inputs' shapes nor its place in a graph.

    Each subclass is a dataclass of its annotated fields, and an instance is never changed once it is made.
    All share the comparison, the hash and the `repr` that are written here, since generating those for each
    subclass would take a fifth of the time to import the library.
    """

    kind: ClassVar[str]  # the default `label`
    # Whether the node may be anywhere in a kernel that reduces. The spare lanes of such a kernel lie past the
    # end of a row, and compute on arbitrary values. A lookup or an `arange` may still feed the reduction.
    may_fuse_with_reduction: ClassVar[bool] = True
    # Whether the value follows from the inputs alone. That of a user's own code need not.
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
        """The node's name in a graph's listing and in the names of kernels."""
        return self.kind

    @property
    def without_extents(self) -> Node:
        """The node to lower in place of this one, which lacks the fields that only its index maps need.

        Lowering is cached by node, so one lowering then serves all extents.
        """
        return self

    def with_sizes(self, replace: Callable[[int], int]) -> Node:
        """Return the node with `replace(n)` for each extent and index `n` among its fields, in order.

        A user's code often computes those from a shape, so a recipe may leave them open as it does the shape.
        A node that does this must plan rightly when they are `Size`s.
        """
        return self

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        """Validate the inputs, and describe the value."""
        raise NotImplementedError

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        """Record the computation of one element, from the elements that the index maps pick of the inputs.

        A node with seams gets only the input that `pick_input` chose. The caller converts the result to
        `mode.result`.
        """
        raise NotImplementedError

    def pick_input(self, intervals: Iterator[int]) -> int:
        """Return the position of the input that an element comes from. Only a node with seams is asked.

        `intervals` gives the interval that the element lies in, for each of `ValueInfo.seams`. Take no more
        of them than the answer needs, since each may make placement cut a loop.
        """
        raise NotImplementedError

    def limits(self, inputs: Sequence[ValueInfo]) -> Sequence[RangeLimit]:
        """Return the ranges that the elements of the inputs must lie in."""
        return ()

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        """Estimate the work for one element, in units of about one cheap node."""
        return _counted_cost(self, info.mode, tuple(map(type_for_cost, inputs)))


def type_for_cost(info: ValueInfo) -> DataType:
    """Return the type at which an input is priced. A wide integer seldom outgrows its dtype by much."""
    return info.compute_type if info.compute_type.is_float else info.dtype


def program_for_cost(node: Node, mode: ComputeMode, input_types: Sequence[DataType]) -> Program:
    """Lower a node on its own, so that its basic operations can be counted."""
    recorder = Recorder()
    inputs = [stored(recorder.input(Operand(dtype)), dtype) for dtype in input_types]
    result = node.lower(mode, *inputs)
    program, _ = recorder.finish([result.bits], [Operand(result.dtype)])
    return program


@functools.lru_cache(maxsize=1024)
def _counted_cost(node: Node, mode: ComputeMode, input_types: tuple[DataType, ...]) -> int:
    program = program_for_cost(node, mode, input_types)
    operations = sum(instruction.op not in FREE_OPERATIONS for instruction in program.code)
    return max(operations // _OPERATIONS_PER_COST_UNIT, 1)


class Template(Node):
    """A template stands for the node `resolve(*inputs, *options)`, which depends on its inputs' `ValueInfo`s.

    A gradient must have the shape of some value, though it reads none of that value's elements. A `Broadcast`
    would store the extents, and so tie the graph to them. A template takes the value as a further input. The
    dataflow puts the `Broadcast` in its place, and does so again whenever it is inferred from other inputs.
    So the planner never meets a template, and does not count its further inputs as read.
    """

    resolve: Callable[..., Node]
    options: tuple[Hashable, ...] = ()
    read_count: int = 1  # how many of the inputs, from the first, are those of the resolved node


class Input(Node):
    """A tensor or a number that the caller passes. It has no inputs, and `Dataflow.input` describes it."""

    kind = "input"
    name: str = ""

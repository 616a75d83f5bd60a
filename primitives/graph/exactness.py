"""Rewrites a graph so that each integer intermediate is exact, or else fails a check.

`fuse` computes integers in s64 or u64, and a step that overflows those saturates. That is right where the
value only goes on to saturate into a result. For any other use the step wraps instead, which keeps its low
bits right, and a *flag* records where it has overflowed. Sums, products and bitwise functions pass wrapped
values and their flags on. A mask drops the flag, and any use that needs the exact value checks it:

    a * b + c          the product wraps and its flag is checked; the sum saturates into the result
    a * b + c & 255    both wrap, and nothing is checked

The pass has three steps:

1. `ranges.py` finds the values that may overflow. A graph that has none is left as it is.
2. `_UseAnalysis` walks back from the outputs. It finds what each reader needs of a value (a `_Use`), and so
   the ways in which that value must be computed (its `_IntegerForm`s).
3. `_ExactRewriter` copies the graph, with each value once in each of its forms. The nodes that it adds are in
   `overflows.py`.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import replace

from ...memory.dtypes import BOOL, S64, U64, DataType
from ..scalar.overflow import holds
from .casts import Truncate
from .catalogued import BinaryFunction, CatalogueNode
from .dataflow import Dataflow
from .node import Input, Node
from .overflows import (
    AssertNoOverflow,
    ConversionOverflowFlag,
    OverflowFlag,
    ReductionOverflowFlag,
    WrappingStep,
    can_wrap,
    is_mask,
)
from .pointwise import Convert, Pointwise, WeightedSum, Where
from .ranges import analyse_ranges, moved_positions, must_be_exact
from .reductions import Reduce
from .rewritten import GraphOutputs, RewrittenGraph, extend_origins
from .views import ViewNode

# Functions whose low bits depend only on the low bits of their operands.
_MODULAR = ("add", "sub", "mul", "neg", "square", "squared_diff", "bitwise_and", "bitwise_or", "bitwise_xor")
# Functions that always wrap into their own type, and so need only the low bits of their first operand.
_MODULAR_IN_FIRST = ("left_shift", "invert")
# Functions that give the same whether their operands saturate first or their result does afterwards.
_MONOTONIC = ("min", "max", "fmin", "fmax", "clip", "clip_v2", "relu", "ceil", "floor", "round", "trunc")


class _IntegerForm(enum.Enum):
    """How a value that may overflow is computed. A value may be needed in several forms."""

    SATURATED = enum.auto()  # to its compute type, as the original graph has it
    OTHER_SIGNEDNESS = enum.auto()  # saturated to u64 in place of s64, or the reverse
    WRAPPED = enum.auto()  # to its compute type, with a flag


class _Use(enum.Enum):
    """What a reader needs of a value."""

    SATURATED = enum.auto()  # the form of that name
    OTHER_SIGNEDNESS = enum.auto()  # likewise
    EXACT = enum.auto()  # the wrapped form, with a check that its flag is false
    LOW_BITS = enum.auto()  # the wrapped form, whatever its flag
    LOW_BITS_AND_FLAG = enum.auto()  # the wrapped form, and its flag to pass on

    @property
    def form(self) -> _IntegerForm:
        """The form that serves this use."""
        if self is _Use.SATURATED:
            return _IntegerForm.SATURATED
        if self is _Use.OTHER_SIGNEDNESS:
            return _IntegerForm.OTHER_SIGNEDNESS
        return _IntegerForm.WRAPPED


class _UseAnalysis:
    """Finds the values that may be inexact, and what each of their readers needs.

    Most methods are about one edge: the input at `position` of the node whose value is `number`.
    """

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._ranges, self.overflowing = analyse_ranges(flow)
        # The values that may overflow, and those that may pass on the overflow of an input.
        self._inexact: set[int] = set()
        for number in range(len(flow.nodes)):
            if number in self.overflowing or self._may_inherit_overflow(number):
                self._inexact.add(number)

    def _may_inherit_overflow(self, number: int) -> bool:
        return self._must_be_exact(number) and any(
            self._passes_low_bits(number, position) or self._passes_saturation(number, position)
            for position, source in enumerate(self._flow.sources[number])
            if source in self._inexact
        )

    def _must_be_exact(self, number: int) -> bool:
        return must_be_exact(self._flow.nodes[number], self._flow.infos[number])

    def _keeps_compute_type(self, number: int, position: int) -> bool:
        source = self._flow.sources[number][position]
        return self._flow.infos[source].compute_type is self._flow.infos[number].compute_type

    def _passes_low_bits(self, number: int, position: int) -> bool:
        """Return whether a node can work on a wrapped input, and give a wrapped value with a flag."""
        node = self._flow.nodes[number]
        if isinstance(node, CatalogueNode):
            return node.name in _MODULAR or (node.name == "remainder" and position == 0)
        if isinstance(node, Reduce):
            return node.name in ("sum", "prod")
        if isinstance(node, Where):
            is_data = position > 0
            return is_data and number not in self.overflowing and self._keeps_compute_type(number, position)
        if isinstance(node, ViewNode) or type(node) is Convert:
            return self._keeps_compute_type(number, position)
        return isinstance(node, WeightedSum)

    def _passes_saturation(self, number: int, position: int) -> bool:
        """Return whether a node can work on a saturated input, and give its own value saturated."""
        node, input_count = self._flow.nodes[number], len(self._flow.sources[number])
        if isinstance(node, CatalogueNode | Reduce):
            is_leaky_relu = node.name == "relu" and input_count > 1
            is_monotonic = node.name in _MONOTONIC and not is_leaky_relu
        else:
            is_monotonic = position in moved_positions(node, input_count)
        return is_monotonic and self._keeps_compute_type(number, position)

    def _needs_only_low_bits(self, number: int, position: int) -> bool:
        """Return whether a node's value is exactly right even if this input has wrapped."""
        node, compute_type = self._flow.nodes[number], self._flow.infos[number].compute_type
        if compute_type.is_float or compute_type is BOOL:
            return False
        if isinstance(node, Reduce):
            return node.name in ("wrapping_sum", "wrapping_prod")
        if not isinstance(node, CatalogueNode):
            return isinstance(node, Truncate)
        if node.name in _MODULAR_IN_FIRST:
            return position == 0
        if node.name == "bitwise_and":
            mask = self._flow.sources[number][1 - position]
            least_mask, _ = self._ranges[mask]
            if mask not in self._inexact and least_mask == 0:  # A negative mask would keep the high bits.
                return True
        return isinstance(node, BinaryFunction) and node.wrap and node.name in _MODULAR

    def _saturating_use(self, source: int) -> _Use:
        """Return the use for a reader that would be content with a saturated value.

        A mask is read as exact all the same, since only its wrapped form can drop the flag of its operand.
        """
        return _Use.EXACT if is_mask(self._flow.nodes[source]) else _Use.SATURATED

    def use_by_conversion(self, source: int, dtype: DataType) -> _Use:
        """Return what an output or an `astype` of this type needs of a value."""
        if dtype.is_float or source not in self._inexact:  # A float needs the value, however large it is.
            return _Use.EXACT
        node, compute_type = self._flow.nodes[source], self._flow.infos[source].compute_type
        # Saturating to the compute type first does no harm if that covers all that the conversion tells
        # apart. For a bool, that is zero and a number on either side of it.
        if holds(compute_type, (-1, 1) if dtype is BOOL else dtype.bounds):
            return self._saturating_use(source)
        return _Use.OTHER_SIGNEDNESS if can_wrap(node) and not is_mask(node) else _Use.EXACT

    def use_by_node(self, number: int, form: _IntegerForm, position: int) -> _Use:
        """Return what a node needs of one of its inputs, in order to be computed in this form."""
        source = self._flow.sources[number][position]
        if source not in self._inexact:
            return _Use.EXACT
        if self._needs_only_low_bits(number, position):
            return _Use.LOW_BITS
        if type(self._flow.nodes[number]) is Convert and not self._must_be_exact(number):
            return self.use_by_conversion(source, self._flow.infos[number].compute_type)
        if number in self._inexact:
            if form is _IntegerForm.WRAPPED and self._passes_low_bits(number, position):
                return _Use.LOW_BITS_AND_FLAG
            if form is _IntegerForm.SATURATED and self._passes_saturation(number, position):
                return self._saturating_use(source)
        return _Use.EXACT

    def form_for(self, source: int, use: _Use) -> _IntegerForm:
        """Return the form of a value that serves a use. A value that is always exact has just one form."""
        return use.form if source in self._inexact else _IntegerForm.SATURATED

    def needed_forms(self, outputs: GraphOutputs) -> list[set[_IntegerForm]]:
        """Return the forms in which each value is needed, for the outputs and for the graph's checks."""
        flow = self._flow
        forms: list[set[_IntegerForm]] = [set() for _ in flow.nodes]
        for number, desc in outputs:
            forms[number].add(self.form_for(number, self.use_by_conversion(number, desc.dtype)))
        for number in reversed(range(len(flow.nodes))):
            sources = flow.sources[number]
            # A node with limits stays even if nothing reads it, so that they are still checked.
            if not forms[number] and flow.nodes[number].limits([flow.infos[source] for source in sources]):
                forms[number].add(_IntegerForm.SATURATED)
            for form in forms[number]:
                for position, source in enumerate(sources):
                    forms[source].add(self.form_for(source, self.use_by_node(number, form, position)))
        return forms


class _ExactRewriter:
    """Builds the new graph, `flow`, by adding each value of the old one in the forms that are needed."""

    def __init__(self, old: Dataflow, analysis: _UseAnalysis) -> None:
        self._old = old
        self._analysis = analysis
        self.flow = Dataflow()
        # Both map the old graph's numbers to the new one's.
        self._values: dict[tuple[int, _IntegerForm], int] = {}
        self._flags: dict[int, int] = {}  # of those values whose wrapped form has one

    def read(self, source: int, use: _Use) -> int:
        """Return the new value that serves a use of an old one, and add the check that this use may need."""
        if use is _Use.EXACT and source in self._flags:
            self.flow.append(AssertNoOverflow(), self._flags[source])
        return self._values[source, self._analysis.form_for(source, use)]

    def add(self, number: int, form: _IntegerForm) -> None:
        """Add one form of an old value. The forms that it reads must have been added."""
        node, sources = self._old.nodes[number], self._old.sources[number]
        compute_type = self._old.infos[number].compute_type
        uses = [self._analysis.use_by_node(number, form, position) for position in range(len(sources))]
        inputs = list(map(self.read, sources, uses))
        if isinstance(node, Input):
            value = self.flow.input(self._old.inputs[number], node.name)
        elif form is _IntegerForm.SATURATED:
            value = self.flow.append(node, *inputs)
        elif form is _IntegerForm.OTHER_SIGNEDNESS:
            value = self._add_in_other_signedness(node, compute_type, inputs)
        else:
            input_flags = {
                position: self._flags[source]
                for position, source in enumerate(sources)
                if uses[position] is _Use.LOW_BITS_AND_FLAG and source in self._flags
            }
            must_fit = compute_type if number in self._analysis.overflowing else None
            value, flag = self._add_wrapped(node, must_fit, inputs, input_flags)
            if flag is not None:
                self._flags[number] = flag
        self._values[number, form] = value

    def _add_in_other_signedness(self, node: Node, compute_type: DataType, inputs: Sequence[int]) -> int:
        assert isinstance(node, Pointwise)
        other_type = U64 if compute_type is S64 else S64
        return self.flow.append(replace(node, dtype=other_type, min_compute_type=None), *inputs)

    def _add_wrapped(
        self, node: Node, must_fit: DataType | None, inputs: Sequence[int], input_flags: dict[int, int]
    ) -> tuple[int, int | None]:
        """Add the wrapped form of a node, and return its value and its flag, if it has one.

        `must_fit` is the node's compute type if the node itself may overflow that, and else None.
        `input_flags` has the flags that it inherits, by the position of their inputs.
        """
        if isinstance(node, Reduce):
            return self._add_wrapped_reduction(node, must_fit, inputs[0], input_flags.get(0))
        assert isinstance(node, Pointwise)
        add = self.flow.add
        if must_fit and not can_wrap(node):
            # Such a node picks from an s64 and a u64, so one of those types holds each element. It is checked
            # at once, by testing whether its value in the other type would fit.
            other = self._add_in_other_signedness(node, must_fit, inputs)
            add(AssertNoOverflow(), add(ConversionOverflowFlag(must_fit), other))
            return add(node, *inputs), None
        if not must_fit and not input_flags:
            return add(node, *inputs), None
        if isinstance(node, Convert):  # The flag of a view is the same view of its input's flag.
            return add(node, *inputs), add(node, input_flags[0])
        value = add(WrappingStep(node) if can_wrap(node) else node, *inputs)
        flag = add(OverflowFlag(node, must_fit, tuple(input_flags)), *inputs, *input_flags.values())
        return value, flag

    def _add_wrapped_reduction(
        self, node: Reduce, must_fit: DataType | None, source: int, source_flag: int | None
    ) -> tuple[int, int | None]:
        """Do as `_add_wrapped` does. A row is flagged if its result overflows, or any element is flagged."""
        add = self.flow.add
        flag = None
        if must_fit:
            test = ReductionOverflowFlag(
                node.name, node.axis, node.keepdims, node.block, row_kind=node.row_kind, must_fit=must_fit
            )
            flag = add(test, source)
        if source_flag is not None:
            inherited = add(replace(node, name="any"), source_flag)
            flag = inherited if flag is None else add(BinaryFunction("max"), flag, inherited)
        if node.name in ("sum", "prod"):
            return add(replace(node, name=f"wrapping_{node.name}"), source), flag
        if flag is not None:  # No other reduction has a form that wraps, so it is checked at once.
            add(AssertNoOverflow(), flag)
        return add(node, source), None


def with_exact_integers(flow: Dataflow, outputs: GraphOutputs) -> RewrittenGraph:
    """Return a graph with the same inputs and results, in which no intermediate saturates unnoticed."""
    unchanged = RewrittenGraph(flow, outputs, range(len(flow.nodes)))
    if not any(map(must_be_exact, flow.nodes, flow.infos)):
        return unchanged
    analysis = _UseAnalysis(flow)
    if not analysis.overflowing:
        return unchanged
    needed_forms = analysis.needed_forms(outputs)
    if all(forms <= {_IntegerForm.SATURATED} for forms in needed_forms):
        return unchanged

    rewriter = _ExactRewriter(flow, analysis)
    origins: list[int] = []
    for number, forms in enumerate(needed_forms):
        if number in flow.inputs:  # An input stays even if nothing reads it.
            forms.add(_IntegerForm.SATURATED)
        for form in _IntegerForm:  # in a fixed order, which a set has not
            if form in forms:
                rewriter.add(number, form)
        extend_origins(origins, rewriter.flow, number)
    new_outputs = [
        (rewriter.read(number, analysis.use_by_conversion(number, desc.dtype)), desc)
        for number, desc in outputs
    ]
    extend_origins(origins, rewriter.flow, len(flow.nodes) - 1)
    return RewrittenGraph(rewriter.flow, new_outputs, origins)

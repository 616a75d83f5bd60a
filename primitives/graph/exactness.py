"""Rewrites a graph so that each carried integer is exact, or else fails a check.

`fuse` carries integers in 64 bits, and a step that passes those saturates. That is right where the value only
goes on to saturate into a result. For any other use the step wraps instead, which keeps its low bits right,
and a flag notes where it has overflowed. Sums, products and bitwise functions pass wrapped values and their
flags on. A mask drops the flag, and any use that needs the whole value checks it:

    a * b + c          the product wraps and its flag is checked; the sum saturates into the result
    a * b + c & 255    both wrap, and nothing is checked

A graph whose ranges show that no step can overflow is left as it is.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import replace

from ...memory.desc import MemoryDesc
from ...memory.dtypes import BOOL, S64, U64, DataType
from ..scalar.overflow import holds
from .casts import Truncate
from .catalogued import BinaryFunction, CatalogueNode
from .dataflow import Dataflow
from .node import Input, Node
from .overflows import (
    MASKS,
    AssertNoOverflow,
    ConversionOverflowFlag,
    OverflowFlag,
    ReductionOverflowFlag,
    WrappingStep,
    can_wrap,
)
from .pointwise import Convert, Pointwise, WeightedSum, Where
from .ranges import is_carried, moved_positions, ranges_of
from .reductions import Reduce
from .rewritten import RewrittenGraph
from .views import ViewNode

# Functions whose low bits depend only on those of all their operands, or of the first.
_MODULAR = ("add", "sub", "mul", "neg", "square", "squared_diff", "bitwise_and", "bitwise_or", "bitwise_xor")
_MODULAR_IN_FIRST = ("left_shift", "invert")
# Functions that give the same whether their operands saturate first or their result does afterwards.
_MONOTONIC = ("min", "max", "fmin", "fmax", "clip", "clip_v2", "relu", "ceil", "floor", "round", "trunc")


class _IntegerForm(enum.Enum):
    """How a value that may overflow is computed. A value may be needed in several forms."""

    SATURATED = enum.auto()  # as the graph has it
    OTHER_CARRIER = enum.auto()  # saturated to u64 in place of s64, or the reverse
    WRAPPED = enum.auto()  # and with a flag


class _Use(enum.Enum):
    """What a reader needs of a value."""

    SATURATED = enum.auto()
    OTHER_CARRIER = enum.auto()
    EXACT = enum.auto()
    LOW_BITS = enum.auto()
    LOW_BITS_AND_FLAG = enum.auto()

    @property
    def form(self) -> _IntegerForm:
        return _IntegerForm.__members__.get(self.name, _IntegerForm.WRAPPED)


def _other_carrier(held: DataType) -> DataType:
    return U64 if held is S64 else S64


def _is_mask(node: Node) -> bool:
    return isinstance(node, BinaryFunction) and node.name in MASKS


class _Uses:
    """Finds the values that may be inexact, and what each reader needs of them."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._ranges, self.overflowing = ranges_of(flow)
        self.doubtful: set[int] = set()  # those that may overflow, or may hand on the overflow of an input
        for number, sources in enumerate(flow.sources):
            handed_on = (
                source in self.doubtful
                and (self._passes_low_bits(number, n) or self._is_monotonic(number, n))
                for n, source in enumerate(sources)
            )
            if number in self.overflowing or (self._is_carried(number) and any(handed_on)):
                self.doubtful.add(number)

    def _is_carried(self, number: int) -> bool:
        return is_carried(self._flow.nodes[number], self._flow.infos[number])

    def _keeps_carrier(self, number: int, position: int) -> bool:
        infos = self._flow.infos
        return infos[self._flow.sources[number][position]].compute_type is infos[number].compute_type

    def _passes_low_bits(self, number: int, position: int) -> bool:
        """Return whether the low bits of a carried value need only those of this input."""
        node = self._flow.nodes[number]
        if isinstance(node, CatalogueNode):
            return node.name in _MODULAR or (node.name == "remainder" and position == 0)
        if isinstance(node, Reduce):
            return node.name in ("sum", "prod")
        if isinstance(node, Where):
            return position > 0 and number not in self.overflowing and self._keeps_carrier(number, position)
        if isinstance(node, ViewNode) or type(node) is Convert:
            return self._keeps_carrier(number, position)
        return isinstance(node, WeightedSum)

    def _is_monotonic(self, number: int, position: int) -> bool:
        node, count = self._flow.nodes[number], len(self._flow.sources[number])
        if isinstance(node, CatalogueNode | Reduce):
            leaks = node.name == "relu" and count > 1
            return node.name in _MONOTONIC and not leaks and self._keeps_carrier(number, position)
        return position in moved_positions(node, count) and self._keeps_carrier(number, position)

    def _takes_low_bits(self, number: int, position: int) -> bool:
        """Return whether a node's whole value needs only the low bits of this input."""
        node, sources, held = (
            self._flow.nodes[number],
            self._flow.sources[number],
            self._flow.infos[number].compute_type,
        )
        if held.is_float or held is BOOL:
            return False
        if isinstance(node, Reduce):
            return node.name in ("wrapping_sum", "wrapping_prod")
        if not isinstance(node, CatalogueNode):
            return isinstance(node, Truncate)
        if node.name in _MODULAR_IN_FIRST:
            return position == 0
        if node.name == "bitwise_and":
            mask = sources[1 - position]
            if mask not in self.doubtful and self._ranges[mask][0] == 0:
                return True
        return isinstance(node, BinaryFunction) and node.wrap and node.name in _MODULAR

    def _saturating(self, source: int) -> _Use:
        """A mask's value is wanted whole, as only its wrapped form can drop a flag."""
        return _Use.EXACT if _is_mask(self._flow.nodes[source]) else _Use.SATURATED

    def of_conversion(self, source: int, dtype: DataType) -> _Use:
        """Return what a result or an `astype` needs. A float needs the value, however large."""
        node, held = self._flow.nodes[source], self._flow.infos[source].compute_type
        if dtype.is_float or source not in self.doubtful:
            return _Use.EXACT
        if holds(held, (-1, 1) if dtype is BOOL else dtype.bounds):
            return self._saturating(source)
        return _Use.OTHER_CARRIER if can_wrap(node) and not _is_mask(node) else _Use.EXACT

    def of_input(self, number: int, form: _IntegerForm, position: int) -> _Use:
        """Return what a node needs of one of its inputs, to be computed in this form."""
        node, source = self._flow.nodes[number], self._flow.sources[number][position]
        if source not in self.doubtful:
            return _Use.EXACT
        if self._takes_low_bits(number, position):
            return _Use.LOW_BITS
        if not self._is_carried(number):
            converts = type(node) is Convert
            return (
                self.of_conversion(source, self._flow.infos[number].compute_type) if converts else _Use.EXACT
            )
        if (
            number in self.doubtful
            and form is _IntegerForm.WRAPPED
            and self._passes_low_bits(number, position)
        ):
            return _Use.LOW_BITS_AND_FLAG
        if (
            number in self.doubtful
            and form is _IntegerForm.SATURATED
            and self._is_monotonic(number, position)
        ):
            return self._saturating(source)
        return _Use.EXACT

    def form_for(self, source: int, use: _Use) -> _IntegerForm:
        return use.form if source in self.doubtful else _IntegerForm.SATURATED

    def forms(self, outputs: Sequence[tuple[int, MemoryDesc]]) -> list[set[_IntegerForm]]:
        """Return the forms in which each value is needed, for the outputs and for the graph's checks."""
        flow = self._flow
        forms = [set[_IntegerForm]() for _ in flow.nodes]
        for node, desc in outputs:
            forms[node].add(self.form_for(node, self.of_conversion(node, desc.dtype)))
        for number, sources in reversed(list(enumerate(flow.sources))):
            if not forms[number] and flow.nodes[number].limits([flow.infos[source] for source in sources]):
                forms[number].add(_IntegerForm.SATURATED)
            for form in forms[number]:
                for position, source in enumerate(sources):
                    forms[source].add(self.form_for(source, self.of_input(number, form, position)))
        return forms


class _ExactRewriter:
    """Adds each value to a new graph, in the forms that are needed."""

    def __init__(self, flow: Dataflow, uses: _Uses) -> None:
        self._old, self._uses, self.flow = flow, uses, Dataflow()
        self._values: dict[tuple[int, _IntegerForm], int] = {}
        self._flags: dict[int, int] = {}  # of the old graph's values, in their wrapped form

    def read(self, source: int, use: _Use) -> int:
        if use is _Use.EXACT and source in self._flags:
            self.flow.append(AssertNoOverflow(), self._flags[source])
        return self._values[source, self._uses.form_for(source, use)]

    def add(self, number: int, form: _IntegerForm) -> None:
        node, sources, held = (
            self._old.nodes[number],
            self._old.sources[number],
            self._old.infos[number].compute_type,
        )
        uses = [self._uses.of_input(number, form, position) for position in range(len(sources))]
        inputs = list(map(self.read, sources, uses))
        if isinstance(node, Input):
            value = self.flow.input(self._old.inputs[number], node.name)
        elif form is _IntegerForm.SATURATED:
            value = self.flow.append(node, *inputs)
        elif form is _IntegerForm.OTHER_CARRIER:
            value = self._in_other_carrier(node, held, inputs)
        else:
            flags = {
                position: self._flags[source]
                for position, (source, use) in enumerate(zip(sources, uses, strict=True))
                if use is _Use.LOW_BITS_AND_FLAG and source in self._flags
            }
            value, flag = self._wrapped(
                node, held if number in self._uses.overflowing else None, inputs, flags
            )
            if flag is not None:
                self._flags[number] = flag
        self._values[number, form] = value

    def _in_other_carrier(self, node: Node, held: DataType, inputs: Sequence[int]) -> int:
        assert isinstance(node, Pointwise)
        return self.flow.append(replace(node, dtype=_other_carrier(held), carry=None), *inputs)

    def _wrapped(
        self, node: Node, carrier: DataType | None, inputs: Sequence[int], flags: dict[int, int]
    ) -> tuple[int, int | None]:
        """Return a value and its flag. `carrier` is its type, if the node itself may overflow that."""
        if isinstance(node, Reduce):
            return self._wrapped_total(node, carrier, inputs[0], flags.get(0))
        assert isinstance(node, Pointwise)
        add = self.flow.add
        if carrier and not can_wrap(node):  # it picks from an s64 and a u64, so one of those holds its value
            add(
                AssertNoOverflow(),
                add(ConversionOverflowFlag(carrier), self._in_other_carrier(node, carrier, inputs)),
            )
            return add(node, *inputs), None
        if not carrier and not flags:
            return add(node, *inputs), None
        if isinstance(node, Convert):
            return add(node, *inputs), add(node, flags[0])
        value = add(WrappingStep(node) if can_wrap(node) else node, *inputs)
        return value, add(OverflowFlag(node, carrier, tuple(flags)), *inputs, *flags.values())

    def _wrapped_total(
        self, node: Reduce, carrier: DataType | None, source: int, inherited: int | None
    ) -> tuple[int, int | None]:
        add, flags = self.flow.add, []
        if carrier:
            flags.append(
                add(
                    ReductionOverflowFlag(node.name, node.axis, node.keepdims, node.block, carrier=carrier),
                    source,
                )
            )
        if inherited is not None:
            flags.append(add(replace(node, name="any"), inherited))
        flag = add(BinaryFunction("max"), *flags) if len(flags) == 2 else next(iter(flags), None)
        if node.name in ("sum", "prod"):
            return add(replace(node, name=f"wrapping_{node.name}"), source), flag
        if flag is not None:
            add(AssertNoOverflow(), flag)
        return add(node, source), None


def with_exact_integers(flow: Dataflow, outputs: Sequence[tuple[int, MemoryDesc]]) -> RewrittenGraph:
    """Return a graph with the same inputs and results, in which no intermediate saturates unnoticed."""
    unchanged = RewrittenGraph(flow, outputs, range(len(flow.nodes)))
    if not any(map(is_carried, flow.nodes, flow.infos)):
        return unchanged
    uses = _Uses(flow)
    forms = uses.forms(outputs) if uses.overflowing else []
    if all(each <= {_IntegerForm.SATURATED} for each in forms):
        return unchanged
    rewriter, origins = _ExactRewriter(flow, uses), list[int]()
    for number, needed in enumerate(forms):
        for form in _IntegerForm:
            if form in needed or (form is _IntegerForm.SATURATED and number in flow.inputs):
                rewriter.add(number, form)
        origins += [number] * (len(rewriter.flow.nodes) - len(origins))
    results = [(rewriter.read(node, uses.of_conversion(node, desc.dtype)), desc) for node, desc in outputs]
    origins += [len(flow.nodes) - 1] * (len(rewriter.flow.nodes) - len(origins))
    return RewrittenGraph(rewriter.flow, results, origins)

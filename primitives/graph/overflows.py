"""The nodes that `exactness.py` adds, which compute an integer with wrap-around and detect its overflow.

A *step* is a node of the original graph that may overflow its 64 bits, or that reads a value which may have.
Its *flag* is a bool tensor that is true wherever the wrapped value may differ from the exact one.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TypeGuard

from ...memory.dtypes import BOOL, S64, DataType
from ...memory.errors import IntegerOverflow
from ..scalar import arithmetic, overflow
from ..scalar.elements import Element, Source, boolean
from ..scalar.expression import Value, branch, select
from ..scalar.functions.catalogue import BINARY
from .catalogued import BinaryFunction, UnaryFunction
from .node import NO_VALUE, ComputeMode, Node, RangeLimit, ValueInfo
from .pointwise import Pointwise, WeightedSum, Where, broadcast_inputs
from .reductions import Reduce

_MASKS = ("bitwise_and", "remainder")


def is_mask(step: Node) -> TypeGuard[BinaryFunction]:
    """Return whether a step may keep only the low bits of an operand, as `x & 255` and `x % 256` do."""
    return isinstance(step, BinaryFunction) and step.name in _MASKS


def can_wrap(step: Node) -> bool:
    """Return whether a step has a form that wraps, so that it can go in a `WrappingStep`."""
    if isinstance(step, UnaryFunction):
        return step.name in ("abs", "neg", "square")
    return isinstance(step, BinaryFunction | WeightedSum)


def _as_binary(step: Pointwise, inputs: Sequence[Source]) -> tuple[str, Element, Element]:
    """Return the name and the operands of a binary function that computes the same as a step."""
    assert isinstance(step, BinaryFunction | UnaryFunction)
    x = inputs[0].as_element()
    if isinstance(step, BinaryFunction):
        return step.name, x, inputs[1].as_element()
    if step.name == "square":
        return "mul", x, x
    if step.name == "neg":
        return "sub", arithmetic.literal(x, 0), x
    return "prelu", x, arithmetic.literal(x, -1)  # which is abs


class WrappingStep(Pointwise):
    """Computes `step` on the same inputs, but keeps the low 64 bits where the step itself would saturate."""

    step: Pointwise

    @property
    def label(self) -> str:
        return self.step.label

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return self.step.infer(inputs)

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        wrap = True
        if isinstance(self.step, WeightedSum):
            terms = self.step.integer_terms(inputs)
            total = arithmetic.literal(terms[0][0], 0)
            for term, scale in terms:
                product = term if scale is None else arithmetic.multiply(term, scale, mode.result, wrap)
                total = arithmetic.add(total, product, mode.result, wrap)
            return total
        name, a, b = _as_binary(self.step, inputs)
        integer_form = BINARY[name].integer_form
        assert integer_form is not None
        return integer_form(a, b, mode.result, wrap)


class _PointwiseFlag(Pointwise):
    """The base of the nodes that compute a flag from inputs that broadcast."""

    kind = "check"
    _shape_and_maps = broadcast_inputs

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return super().infer(inputs)._replace(dtype=BOOL, mode=ComputeMode(BOOL, in_integers=True))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 2  # A flag shares most of its work with its step, or is skipped behind a mask.


class OverflowFlag(_PointwiseFlag):
    """Computes the flag of `step`, which is true where the step overflows or depends on a flagged operand.

    The inputs are the step's own, and then the flags of those at the positions `flagged`.
    """

    step: Pointwise
    must_fit: DataType | None  # the step's compute type, or None if the step itself cannot overflow that
    flagged: tuple[int, ...]

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        operand_count = len(inputs) - len(self.flagged)
        operands, flag_inputs = inputs[:operand_count], inputs[operand_count:]
        flags = {position: flag.truth() for position, flag in zip(self.flagged, flag_inputs, strict=True)}
        causes = self._inherited_flags(operands, flags) if flags else []
        if self.must_fit and isinstance(self.step, WeightedSum):
            causes.append(overflow.weighted_sum_overflows(self.step.integer_terms(operands), self.must_fit))
        elif self.must_fit:
            causes.append(overflow.overflows(*_as_binary(self.step, operands), self.must_fit))
        return boolean(functools.reduce(operator.or_, causes))

    def _inherited_flags(self, operands: Sequence[Source], flags: dict[int, Value]) -> list[Value]:
        """Return the operands' flags, cleared wherever they do not affect the step's value.

        A select needs only the flag of the operand that it chooses, and a mask that keeps just the low bits
        needs none. A Python number comes at run time, so only the kernel can tell whether a mask is such a
        one. If it is, a branch skips all the work on the flag.
        """
        false = next(iter(flags.values())).like(0)
        if isinstance(self.step, Where):
            alternatives = (flags.get(position, false).resized("i32") for position in (1, 2))
            return [~select(operands[0].truth(), *alternatives).eq(0)]
        if not is_mask(self.step) or len(flags) == 2:
            return list(flags.values())
        ((position, flag),) = flags.items()
        mask = operands[1 - position].as_element()
        needs_high_bits = mask.value < 0 if mask.low < 0 else false
        if self.step.name == "remainder":
            is_power_of_two = (mask.value & (mask.value - 1)).eq(0)
            needs_high_bits = needs_high_bits | ~is_power_of_two
        return [~branch(needs_high_bits, flag.resized("i32"), false.resized("i32")).eq(0)]


class ConversionOverflowFlag(_PointwiseFlag):
    """Computes a flag that is true where its one input, an integer, is outside the range of `must_fit`."""

    must_fit: DataType

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return boolean(overflow.does_not_fit(inputs[0].as_element(), self.must_fit))


class ReductionOverflowFlag(Reduce):
    """Computes a flag for each row of its one input, which is true if the row's reduction overflows.

    `name` is "sum", "prod" or "absmax".
    """

    must_fit: DataType = S64  # the reduction's compute type

    @property
    def label(self) -> str:
        return "check"

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return super().infer(inputs)._replace(dtype=BOOL, mode=ComputeMode(BOOL))

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x = inputs[0].as_element()
        row = self._row(x, mode.float_register, self.must_fit)
        return boolean(overflow.total_overflows(self.name, x, row, self.must_fit))


def _overflow_error(flag: int, high: int) -> Exception:
    return IntegerOverflow(
        "an integer intermediate does not fit s64, or u64 beside a u64 operand; keep its low bits with a "
        "mask, saturate it with astype, or compute in floats"
    )


class AssertNoOverflow(Node):
    """Asserts at run time that its one input, a flag, is false throughout. It has no value."""

    kind = "check"

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return NO_VALUE

    def limits(self, inputs: Sequence[ValueInfo]) -> Sequence[RangeLimit]:
        return [RangeLimit(position=0, low=0, high=0, error=_overflow_error)]

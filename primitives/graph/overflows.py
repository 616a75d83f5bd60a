"""The nodes that compute a carried integer with wrap-around, and that tell where it has overflowed.

Such a node's bool is a *flag*: it is true wherever the wrapped value may differ from the exact one.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from ...memory.dtypes import BOOL, S64, DataType
from ...memory.errors import IntegerOverflow
from ..scalar import arithmetic, overflow
from ..scalar.elements import Element, Source, boolean
from ..scalar.expression import Value, branch, select
from ..scalar.functions.catalogue import BINARY
from ..scalar.reductions import Row
from .catalogued import BinaryFunction, UnaryFunction
from .node import ComputeMode, Node, RangeLimit, ValueInfo
from .pointwise import Pointwise, WeightedSum, Where, broadcasting
from .reductions import Reduce

MASKS = ("bitwise_and", "remainder")  # functions whose value may need only the low bits of an operand


def can_wrap(step: Node) -> bool:
    """Return whether `WrappingStep` takes this node."""
    if isinstance(step, UnaryFunction):
        return step.name in ("abs", "neg", "square")
    return isinstance(step, BinaryFunction | WeightedSum)


def _as_binary(step: Pointwise, inputs: Sequence[Source]) -> tuple[str, Element, Element]:
    """Return the name and the operands of the binary function that a step computes."""
    assert isinstance(step, BinaryFunction | UnaryFunction)
    x = inputs[0].exact()
    if isinstance(step, BinaryFunction):
        return step.name, x, inputs[1].exact()
    if step.name == "square":
        return "mul", x, x
    return (
        ("sub", arithmetic.literal(x, 0), x)
        if step.name == "neg"
        else ("prelu", x, arithmetic.literal(x, -1))
    )


def _terms(step: WeightedSum, inputs: Sequence[Source]) -> list[tuple[Element, Element | None]]:
    scales = iter(inputs[len(step.given) :])
    pairs = zip(inputs, step.given, strict=False)
    return [(term.exact(), next(scales).exact() if scaled else None) for term, scaled in pairs]


class WrappingStep(Pointwise):
    """A step whose value keeps its low 64 bits, where the step itself would saturate."""

    step: Pointwise

    @property
    def label(self) -> str:
        return self.step.label

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return self.step.infer(inputs)

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        if isinstance(self.step, WeightedSum):
            terms = _terms(self.step, inputs)
            products = (x if s is None else arithmetic.multiply(x, s, mode.result, True) for x, s in terms)
            zero = arithmetic.literal(terms[0][0], 0)
            return functools.reduce(lambda a, b: arithmetic.add(a, b, mode.result, True), products, zero)
        name, a, b = _as_binary(self.step, inputs)
        whole = BINARY[name].whole
        assert whole is not None
        return whole(a, b, mode.result, True)


class _Flagging(Pointwise):
    kind = "check"
    _geometry = broadcasting

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return super().infer(inputs)._replace(dtype=BOOL, mode=ComputeMode(BOOL, exact=True))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 2  # it shares most of its work with the step, or a mask has it skipped


class OverflowFlag(_Flagging):
    """A step's flag. Its inputs are the step's, and then the flags of those at the positions `flagged`."""

    step: Pointwise
    carrier: DataType | None  # that the step's own value may overflow, if any
    flagged: tuple[int, ...]

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        count = len(inputs) - len(self.flagged)
        operands = inputs[:count]
        flags = {position: flag.truth() for position, flag in zip(self.flagged, inputs[count:], strict=True)}
        causes = self._inherited(operands, flags) if flags else []
        if self.carrier and isinstance(self.step, WeightedSum):
            causes.append(overflow.weighted_sum_overflows(_terms(self.step, operands), self.carrier))
        elif self.carrier:
            causes.append(overflow.overflows(*_as_binary(self.step, operands), self.carrier))
        return boolean(functools.reduce(operator.or_, causes))

    def _inherited(self, operands: Sequence[Source], flags: dict[int, Value]) -> list[Value]:
        """Return the operands' flags, as far as they matter to the step's value.

        A Python number comes at run time, so only the kernel can tell that a mask keeps just the low bits.
        It then skips all the work on the flag behind that mask.
        """
        never = next(iter(flags.values())).like(0)
        if isinstance(self.step, Where):
            chosen = (flags.get(position, never).resized("i32") for position in (1, 2))
            return [~select(operands[0].truth(), *chosen).eq(0)]
        if not isinstance(self.step, BinaryFunction) or self.step.name not in MASKS:
            return list(flags.values())
        if len(flags) == 2:
            return list(flags.values())
        ((position, flag),) = flags.items()
        other = operands[1 - position].exact()
        matters = other.value < 0 if other.low < 0 else never
        if self.step.name == "remainder":  # by a power of two
            matters = matters | ~(other.value & other.value - 1).eq(0)
        return [~branch(matters, flag.resized("i32"), never.resized("i32")).eq(0)]


class ConversionOverflowFlag(_Flagging):
    """Whether `carrier` does not hold its input."""

    carrier: DataType

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return boolean(overflow.is_lost(inputs[0].exact(), self.carrier))


class ReductionOverflowFlag(Reduce):
    """Whether the "sum", the "prod" or the "absmax" of a row does not fit `carrier`."""

    carrier: DataType = S64

    @property
    def label(self) -> str:
        return "check"

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return super().infer(inputs)._replace(dtype=BOOL, mode=ComputeMode(BOOL))

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x = inputs[0].exact()
        row = Row(x.value.builder, mode.real, self.carrier, 0, self.empty)
        return boolean(overflow.total_overflows(self.name, x, row, self.carrier))


def _overflowed(found: int, high: int) -> Exception:
    return IntegerOverflow(
        "an integer intermediate does not fit s64, or u64 beside a u64 operand; keep its low bits with a "
        "mask, saturate it with astype, or compute in floats"
    )


class AssertNoOverflow(Node):
    """The check that a flag is false throughout. It has no value."""

    kind = "check"

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return ValueInfo((), BOOL, ComputeMode(BOOL), "")

    def limits(self, inputs: Sequence[ValueInfo]) -> Sequence[RangeLimit]:
        return [RangeLimit(0, 0, 0, _overflowed)]

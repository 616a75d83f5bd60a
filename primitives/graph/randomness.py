"""The nodes that use random bits: dropout, and the conversions that round stochastically."""

from __future__ import annotations

from collections.abc import Sequence

from ...memory.dtypes import BOOL, S64, U32, U64, DataType
from ...memory.errors import InvalidArguments
from ..scalar.elements import Element, Source, floating
from ..scalar.expression import Value, select
from ..scalar.philox import random_word
from ..scalar.stochastic import round_stochastically, round_to_whole
from .formulas import FloatingNode
from .node import ComputeMode, Node, ValueInfo
from .pointwise import Pointwise
from .quantization import Quantize

_RANDOM_WORD_COST = 8  # see `Node.cost`


def check_seed_info(info: ValueInfo) -> None:
    """Raise an error unless a value can be a seed."""
    if info.dtype.is_float or info.dtype is BOOL:
        raise InvalidArguments(f"seed must be an integer, not of type {info.dtype}")
    if info.shape:
        raise InvalidArguments(f"seed must be a number or a tensor of rank 0, not of shape {info.shape}")


def _random_word(seed: Source, index: Source) -> Value:
    """Return an element's random bits. A negative seed stands for its 64 bits in two's complement."""
    bits = seed.to(U64 if seed.dtype is U64 else S64).bits
    return random_word(bits, index.as_element().bits)


class RandomNode(Pointwise):
    """The base of the nodes that have random bits for each element. The first input is their only data.

    The last input is the seed. After that, `lower` is given the element's row-major index in the value.
    """

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        check_seed_info(inputs[-1])
        return super().infer(inputs)

    def _data_inputs(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        return inputs[:1]

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        index = ValueInfo((), S64, ComputeMode(S64), "")
        return Node.cost(self, info, [*inputs, index]) + _RANDOM_WORD_COST


class Dropout(RandomNode, FloatingNode):
    """Gives 0 where the random word is under a threshold, and elsewhere x times a scale.

    The inputs are x, the threshold, the scale and the seed. No word reaches the threshold of 2**32 that would
    drop everything, so a scale of 0 does that.
    """

    kind = "dropout"

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x, threshold, scale, seed, index = inputs
        factor = scale.as_float(mode.float_register)
        is_dropped = _random_word(seed, index).ult(threshold.to(U32).bits) | factor.eq(0)
        return floating(select(is_dropped, 0.0, x.as_float(mode.float_register) * factor))


class StochasticConvert(RandomNode):
    """Rounds x stochastically to `dtype`, and saturates. The inputs are x and the seed."""

    kind = "stochastic_round"

    @property
    def always_narrows(self) -> bool:
        return True

    def _computes_in_integers(self, dtype: DataType, operand_types: Sequence[DataType]) -> bool:
        return False

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x, seed, index = inputs
        return round_stochastically(x.as_element(), mode.result, _random_word(seed, index))


class StochasticQuantize(RandomNode, Quantize):
    """Does as `Quantize` does, but rounds stochastically. The seed follows the inputs of that."""

    kind = "stochastic_quantize"

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        x, scale, *zero_point, seed, index = inputs
        word, quotient = _random_word(seed, index), self.quotient(mode, x, scale)
        if mode.result.is_float:
            return round_stochastically(self.code(mode, quotient, *zero_point), mode.result, word)
        return self.code(mode, round_to_whole(quotient, word), *zero_point)

"""Elements that lie close together, which a thread moves in whole aligned pieces and sorts in registers."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...primitives.scalar.expression import Value
from .code import Tensor, fields, load_pieces, load_shifted

Strand = tuple[int, int]  # an operand, and one of its ways


class Window(NamedTuple):
    """Strands of one tensor. Lane n of each lies its distance plus n steps from the first one's lane 0.

    The three channels of BGR pixels, read as RGB, are at distances of 0, -1 and -2, with a step of 3. A piece
    may hold bytes that belong to no strand, even past the tensor's ends. Being aligned, it is on their page.
    """

    strands: tuple[Strand, ...]
    distances: tuple[int, ...]  # in elements, as is the step
    step: int
    piece: int  # in bytes
    skew: int | None  # of that lane 0 within its piece, in address units. None if items differ

    def _places(self, lanes: int) -> list[int]:
        return [distance + lane * self.step for lane in range(lanes) for distance in self.distances]

    def load(self, tensor: Tensor, offset: Value, lanes: int) -> list[Value]:
        """Lane 0 of each strand, then lane 1 of each, and so on."""
        code, number, bits, width = tensor.code, tensor.number, tensor.bits, tensor.operand.dtype.width
        places = self._places(lanes)
        if self.skew is None:
            low, high = min(places), max(places)
            words = load_shifted(code, number, tensor.address(offset) + low * width, (high + 1 - low) * width)
            elements = fields([words], bits)
            return [elements[place - low] for place in places]
        each, start = 8 * self.piece // bits, tensor.address(offset - self.skew)

        @functools.cache
        def piece(index: int) -> list[Value]:
            return fields(load_pieces(code, number, start + index * self.piece, bits, each), bits)

        return [piece(at // each)[at % each] for at in (place + self.skew // width for place in places)]

    def store(
        self, tensor: Tensor, offset: Value, results: Mapping[Strand, Sequence[Value]], lanes: int
    ) -> None:
        """The strands fill it, and the first lies lowest."""
        values = [results[strand][lane] for lane in range(lanes) for strand in self.strands]
        placed = dict(zip(self._places(lanes), values, strict=True))
        tensor.store_pieces(offset, [placed[place] for place in range(len(values))])

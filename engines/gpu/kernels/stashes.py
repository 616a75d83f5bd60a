"""The stash, which keeps a long row in shared memory from pass to pass. `teams` defines the terms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ....primitives.scalar.expression import Value
from .code import SHARED_MEMORY, GpuCode
from .slots import Slot
from .tensors import Chunk, GlobalTensor, load_chunks, pack_chunks, unpack_elements


class RowStash:
    """A stash keeps the start of a long row in shared memory, for the inputs that several passes read.

    The first pass that reads such an input fills its stash, and later passes read from there. A thread reads
    back only what it wrote itself, so no barrier is needed. In a cluster, each block keeps its own spans.
    """

    def __init__(self, code: GpuCode, tensors: Mapping[int, GlobalTensor], length: int, start: int) -> None:
        """Lay out `length` elements of each of `tensors` in shared memory, from the byte `start` on."""
        self._code, self._tensors = code, tensors
        self._starts: dict[int, int] = {}
        self.end = start
        for operand, tensor in tensors.items():
            self._starts[operand] = self.end
            self.end += length * tensor.bits // 8
        self._filled: set[int] = set()
        self._pending_stores: list[tuple[Value, Chunk]] = []

    def serves(self, operand: int, slot: Slot) -> bool:
        """Return whether a slot is stashed. Only the spans that a pass walks without masks are."""
        return operand in self._starts and slot.in_row is None

    def _address(self, operand: int, slot: Slot) -> Value:
        return slot.place_in_block * (self._tensors[operand].bits // 8) + self._starts[operand]

    def load(self, operand: int, slot: Slot) -> list[Value]:
        """Load a slot from the stash. If that is still to be filled, load it from global memory instead."""
        tensor, lanes = self._tensors[operand], len(slot.lanes)
        if operand in self._filled:
            (chunk,) = load_chunks(
                self._code, SHARED_MEMORY, self._address(operand, slot), tensor.bits, lanes
            )
        else:
            (chunk,) = tensor.load_vector(slot.offsets[operand], lanes)
            self._pending_stores.append((self._address(operand, slot), chunk))
        return unpack_elements([chunk], tensor.bits)

    def store_loaded(self) -> None:
        """Stash what `load` took from global memory. This is a separate step to keep the loads together."""
        for shared_address, chunk in self._pending_stores:
            self._code.store(SHARED_MEMORY, shared_address, chunk)
        self._pending_stores.clear()

    def overwrite(self, operand: int, slot: Slot, values: Sequence[Value]) -> None:
        """Put other integers of the same size in the place of an input's slot."""
        (chunk,) = pack_chunks(values, self._tensors[operand].bits)
        self._code.store(SHARED_MEMORY, self._address(operand, slot), chunk)

    def mark_filled(self, operands: set[int]) -> None:
        """Record that a pass has read these operands from end to end."""
        self._filled |= operands

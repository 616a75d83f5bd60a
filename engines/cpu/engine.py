"""The engine of the host's processor."""

from __future__ import annotations

from ..engine import Engine
from .folds.batches import piece_length
from .implementations import IMPLEMENTATIONS, REDUCTIONS


class CpuEngine(Engine):
    kind = "cpu"
    name = "the host's processor"
    piece_length = staticmethod(piece_length)

    def __init__(self, index: int) -> None:
        super().__init__(index, IMPLEMENTATIONS)
        self._lists["reduction"] = (*REDUCTIONS, None)


def device_count() -> int:
    return 1


def open_device(index: int) -> Engine:
    return CpuEngine(index)

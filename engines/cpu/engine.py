"""The engine of the host's processor."""

from __future__ import annotations

from ..engine import Engine
from .implementations import IMPLEMENTATIONS


class CpuEngine(Engine):
    kind = "cpu"
    name = "the host's processor"


def device_count() -> int:
    return 1


def open_device(index: int) -> Engine:
    return CpuEngine(index, IMPLEMENTATIONS)

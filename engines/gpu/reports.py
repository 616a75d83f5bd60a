"""The errors that kernels find while the host goes on, which a later call or wait raises."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from typing import Any

from ...memory import system
from ...memory.errors import DeviceError, ReportedOutOfRange, ReportedOverflow, ReportedValue
from ...primitives.graph.reporting import split_tag

REPORT_BYTES = 16
_KINDS = {IndexError: ReportedOutOfRange, OverflowError: ReportedOverflow, ValueError: ReportedValue}


class Reports:
    """An engine's report: a tag, which is 0 until a kernel stores one, and the value that the kernel found.

    Kernels only ever set it, and the host clears it. So a CUDA graph can report at every replay.
    """

    address = 0  # that kernels are given
    flag: Any  # its first item is true while there may be a report; the quickest calls read just that

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._codes: dict[Callable[[int, int], Exception], int] = {}
        self._lock = threading.RLock()
        atexit.register(self.raise_any)  # Python prints an error that no call was left to raise
        system.at_fork(after_in_child=self._forget)

    def code_of(self, error: Callable[[int, int], Exception]) -> int:
        """Return the number, which is never 0, by which a kernel names the error of a `RangeLimit`."""
        with self._lock:
            return self._codes.setdefault(error, len(self._codes) + 1)

    def raise_any(self) -> None:
        """Raise what has been reported. While there is nothing, this waits for no work."""
        if not (self.flag[0] and self._has_arrived()):
            return
        with self._lock:
            tag, found = self._take()
            errors = list(self._codes)
        if tag:  # or else another thread has taken it
            code, high = split_tag(tag)
            error = errors[code - 1](found, high)
            kind = next((own for base, own in _KINDS.items() if isinstance(error, base)), DeviceError)
            raise kind(f"an earlier kernel on {self._engine!r} reported: {error}")

    def _has_arrived(self) -> bool:
        """Return whether a report has reached the host, given that the flag is true."""
        return True

    def _take(self) -> tuple[int, int]:
        """Return the report and clear it, once no queued work is left that could set it again."""
        raise NotImplementedError

    def _forget(self) -> None:
        """Stop reading the driver's memory, which a forked child may not have."""
        self.flag = [0]

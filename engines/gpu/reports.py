"""Errors that a kernel finds after its call has returned, such as an index out of range.

The kernel stores a *report* in 16 bytes that its engine keeps for the purpose. The next call or wait on that
engine finds the report, clears it, and raises the error.
"""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from typing import Any

from ...memory import system
from ...memory.errors import DeviceError, ReportedOutOfRange, ReportedOverflow, ReportedValue
from ...primitives.graph.reporting import split_tag

REPORT_BYTES = 16
# Each of these is both a DeviceError and the error that the CPU would have raised.
_REPORTED_ERRORS = {
    IndexError: ReportedOutOfRange,
    OverflowError: ReportedOverflow,
    ValueError: ReportedValue,
}


class Reports:
    """An engine's `Reports` hold its one report, and raise that as an error.

    The report is two 64-bit words: a tag, which is 0 until a kernel stores one, and the value that the kernel
    found. Kernels only ever set it, and the host clears it. So a CUDA graph can report at every replay.
    """

    address = 0  # of the report on the device, which kernels are given
    # The first item is true while there may be a report. The fast path of a call reads only that.
    flag: list[int] | memoryview

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._error_codes: dict[Callable[[int, int], Exception], int] = {}
        self._lock = threading.RLock()
        atexit.register(self.raise_any)  # Python prints an error that no call was left to raise
        system.at_fork(after_in_child=self._disable)

    def code_of(self, error: Callable[[int, int], Exception]) -> int:
        """Return the number, which is never 0, by which a kernel names the error of a `RangeLimit`."""
        with self._lock:
            return self._error_codes.setdefault(error, len(self._error_codes) + 1)

    def raise_any(self) -> None:
        """Raise the error that has been reported, if any. If there is none, wait for no work."""
        if not (self.flag[0] and self._has_arrived()):
            return
        with self._lock:
            tag, value = self._read_and_clear()
            error_makers = list(self._error_codes)
        if not tag:  # another thread has taken the report
            return
        code, high = split_tag(tag)
        error = error_makers[code - 1](value, high)
        matches = (reported for base, reported in _REPORTED_ERRORS.items() if isinstance(error, base))
        error_type = next(matches, DeviceError)
        raise error_type(f"an earlier kernel on {self._engine!r} reported: {error}")

    def _has_arrived(self) -> bool:
        """Return whether a report has reached the host, given that the flag is true."""
        return True

    def _read_and_clear(self) -> tuple[int, int]:
        """Return the report and clear it, once no queued work is left that could set it again."""
        raise NotImplementedError

    def _disable(self) -> None:
        """Stop reading the driver's memory, which a forked child may not have."""
        self.flag = [0]

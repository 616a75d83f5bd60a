"""Keeps kernels on their callers' threads, while another scheduler has a thread on every core."""

from __future__ import annotations

import ctypes
import threading

from ....memory import system
from .threads import POOL_ADDRESS, POOL_THREAD_LIMIT, get_num_threads

_limit = ctypes.c_int64.from_address(POOL_ADDRESS + 8 * POOL_THREAD_LIMIT)


class _SerialKernels:
    """While any thread is in this context, the pool's limit is one thread."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._usual_limit = 1

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._usual_limit = get_num_threads()
                _limit.value = 1
            self._callers += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers and _limit.value == 1:  # Otherwise the user has set another limit.
                _limit.value = self._usual_limit


one_thread_for_each_caller = _SerialKernels()
system.at_fork(after_in_child=one_thread_for_each_caller.reset)

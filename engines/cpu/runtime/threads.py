"""The memory of the driver's pool, and how many threads it may use."""

from __future__ import annotations

import ctypes
import numbers
import os

from ....memory import cpython, system
from ....memory.errors import InvalidArguments
from . import openmp

MAX_THREADS = 256
# The pool is a header and a seat for each thread, in words. Those that threads contend for have own lines.
LIMIT, BUSY, HEADER, SEAT = 0, 16, 32, 32

_pool = (ctypes.c_int64 * (HEADER + SEAT * MAX_THREADS + 16))()
cpython.keep_forever(_pool)  # workers outlive the interpreter
_SKEW = -ctypes.addressof(_pool) % 128 // 8
POOL = ctypes.addressof(_pool) + 8 * _SKEW
_requested: int | None = None


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads for each CPU primitive, those already created included.

    None restores the default: TILEWISE_NUM_THREADS, or else the CPUs that the process may run on, within its
    container's quota.
    """
    global _requested
    if count is not None and (not isinstance(count, numbers.Integral) or count is True or count < 1):
        raise InvalidArguments(f"the thread count must be a positive integer, not {count!r}")
    _requested = count
    _pool[_SKEW + LIMIT] = min(count or _default_threads(), MAX_THREADS)


def get_num_threads() -> int:
    """The most threads that a CPU primitive uses."""
    if not _pool[_SKEW + LIMIT]:
        set_num_threads(_requested)
    return int(_pool[_SKEW + LIMIT])


def _default_threads() -> int:
    text = os.environ.get("TILEWISE_NUM_THREADS")
    if not text:
        return system.usable_cpus(openmp.pinned_cpus())
    if not text.isdecimal() or int(text) < 1:
        raise InvalidArguments(f"TILEWISE_NUM_THREADS must be a positive integer, not {text!r}")
    return int(text)


def _forget_workers() -> None:
    started = _pool[_SKEW + LIMIT]
    ctypes.memset(_pool, 0, ctypes.sizeof(_pool))
    if started:
        get_num_threads()


system.at_fork(after_in_child=_forget_workers)

"""The memory of the driver's pool of threads, and the limit on how many it may use."""

from __future__ import annotations

import ctypes
import numbers
import os

from ....memory import cpython, system
from ....memory.errors import InvalidArguments
from . import openmp

MAX_THREADS = 256
# The pool is an array of 64-bit words: a header, and then a seat for each thread (see `driver.py`).
POOL_HEADER_WORDS, SEAT_WORDS = 32, 32
POOL_THREAD_LIMIT, POOL_BUSY = 0, 16  # words of the header; the limit is 0 until it is first needed
_ALIGNMENT = 128  # bytes, so that the words that threads contend for have cache lines of their own

_pool_memory = (ctypes.c_int64 * (POOL_HEADER_WORDS + SEAT_WORDS * MAX_THREADS + _ALIGNMENT // 8))()
cpython.keep_forever(_pool_memory)  # Workers outlive the interpreter.
_PADDING_WORDS = -ctypes.addressof(_pool_memory) % _ALIGNMENT // 8
POOL_ADDRESS = ctypes.addressof(_pool_memory) + 8 * _PADDING_WORDS
_LIMIT_INDEX = _PADDING_WORDS + POOL_THREAD_LIMIT
_requested_threads: int | None = None


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads for each CPU primitive, those already created included.

    None restores the default: TILEWISE_NUM_THREADS, or else the CPUs that the process may run on, within its
    container's quota.
    """
    global _requested_threads
    if count is not None and (not isinstance(count, numbers.Integral) or count is True or count < 1):
        raise InvalidArguments(f"the thread count must be a positive integer, not {count!r}")
    _requested_threads = count
    _pool_memory[_LIMIT_INDEX] = min(count or _default_threads(), MAX_THREADS)


def get_num_threads() -> int:
    """Return the most threads that a CPU primitive uses. See `set_num_threads`."""
    if not _pool_memory[_LIMIT_INDEX]:
        set_num_threads(_requested_threads)
    return int(_pool_memory[_LIMIT_INDEX])


def _default_threads() -> int:
    text = os.environ.get("TILEWISE_NUM_THREADS")
    if not text:
        return system.usable_cpus(openmp.pinned_cpus())
    if not text.isdecimal() or int(text) < 1:
        raise InvalidArguments(f"TILEWISE_NUM_THREADS must be a positive integer, not {text!r}")
    return int(text)


def _forget_workers() -> None:
    """Clear the pool in a forked child, which has none of the workers, and set its limit afresh."""
    had_limit = _pool_memory[_LIMIT_INDEX]
    ctypes.memset(_pool_memory, 0, ctypes.sizeof(_pool_memory))
    if had_limit:
        get_num_threads()


system.at_fork(after_in_child=_forget_workers)

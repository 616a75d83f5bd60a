"""PyTorch's OpenMP threads, on which calls with its tensors run.

They spin for milliseconds after each of its operations, so any other threads would have to fight them for
the cores. GNU's, Intel's and LLVM's libraries all have GNU's entry point.

A forked child has the library's record of the threads but not the threads, and would wait for them for ever.
So they are ended before a fork. A child whose parent did not see to that never uses the library.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import Any

from ...memory import system

# The words that the driver is given: three functions, and the id of the one process that may call them.
PARALLEL, SIZE, MEMBER, PROCESS = range(4)
_FUNCTIONS = "GOMP_parallel", "omp_get_max_threads", "omp_get_thread_num", "omp_pause_resource_all"
_SOFT_PAUSE = 1

_words = (ctypes.c_int64 * 4)()
_paused = False


if not ("torch" in sys.modules and system.is_forked()):
    _words[PROCESS] = os.getpid()


@functools.cache
def _functions(module: str) -> list[Any]:
    """A library's symbols include those of the libraries that it was linked with."""
    library = ctypes.CDLL(module)
    return (
        [getattr(library, name) for name in _FUNCTIONS]
        if all(hasattr(library, n) for n in _FUNCTIONS)
        else []
    )


def _loaded_functions() -> list[Any]:
    module = getattr(sys.modules.get("torch._C"), "__file__", None)
    return _functions(module) if module else []


def team() -> int:
    """The address of the words, or 0 if PyTorch is not loaded or has no OpenMP."""
    if not (functions := _loaded_functions()):
        return 0
    _words[:PROCESS] = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions[:PROCESS]]
    return ctypes.addressof(_words)


def _before_fork() -> None:
    """Only the forking thread's own team matters, as no other thread will be in the child."""
    global _paused
    functions = _loaded_functions()
    _paused = _words[PROCESS] == os.getpid() and not (functions and functions[-1](_SOFT_PAUSE))


def _in_child() -> None:
    _words[PROCESS] = os.getpid() if _paused else 0


system.at_fork(before=_before_fork, after_in_child=_in_child)

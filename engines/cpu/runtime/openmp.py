"""PyTorch's OpenMP threads, on which calls with its tensors run.

They spin for milliseconds after each of its operations, so any other threads would have to fight them for
the cores. GNU's, Intel's and LLVM's libraries all have GNU's entry point.

A runtime that pins its threads also pins the thread that loads it. Workers of our own would inherit that one
place, so then every call runs on the team, whatever its arrays are.

A forked child has the library's record of the threads but not the threads, and would wait for them for ever.
So they are ended before a fork. A child whose parent did not see to that never uses the library.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys

from ....memory import system

# The words that the driver is given: three functions, the id of the one process that may call them, and
# whether the team is pinned.
PARALLEL, SIZE, MEMBER, PROCESS, PINNED = range(5)
_FOR_THE_DRIVER = "GOMP_parallel", "omp_get_max_threads", "omp_get_thread_num"
_SOFT_PAUSE = 1

_words = (ctypes.c_int64 * 5)()
_paused = False


@functools.cache
def _runtime_for(module: str | None) -> ctypes.CDLL | None:
    """Find the OpenMP runtime as the dynamic linker does for PyTorch's extension `module`.

    A preloaded runtime comes first. A library's symbols include those of the libraries it was linked with.
    """
    for library in (system.global_symbols(), ctypes.CDLL(module) if module else None):
        if all(hasattr(library, name) for name in (*_FOR_THE_DRIVER, "omp_pause_resource_all")):
            return library
    return None


def _runtime() -> ctypes.CDLL | None:
    return _runtime_for(getattr(sys.modules.get("torch._C"), "__file__", None))


if not (_runtime() and system.is_forked()):
    _words[PROCESS] = os.getpid()


def team() -> int:
    """Return the address of the words, or 0 if there is no OpenMP runtime whose team we should join."""
    runtime = _runtime()
    if runtime is None or not ("torch" in sys.modules or pinned_cpus()):
        return 0
    functions = (getattr(runtime, name) for name in _FOR_THE_DRIVER)
    _words[:PROCESS] = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    _words[PINNED] = bool(pinned_cpus())
    return ctypes.addressof(_words)


def pinned_cpus() -> int:
    """Count the CPUs over which the runtime pins its threads, as under OMP_PROC_BIND, or else return 0."""
    runtime = _runtime()
    if runtime is None or _words[PROCESS] != os.getpid() or not runtime.omp_get_proc_bind():
        return 0
    return int(runtime.omp_get_num_procs())


def _before_fork() -> None:
    """Only the forking thread's own team matters, as no other thread will be in the child."""
    global _paused
    runtime = _runtime()
    _paused = _words[PROCESS] == os.getpid() and not (runtime and runtime.omp_pause_resource_all(_SOFT_PAUSE))


def _in_child() -> None:
    _words[PROCESS] = os.getpid() if _paused else 0


system.at_fork(before=_before_fork, after_in_child=_in_child)

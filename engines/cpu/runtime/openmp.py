"""Finds PyTorch's OpenMP threads, on which calls with its tensors run.

Those threads spin for milliseconds after each of PyTorch's operations, so any other threads would have to
fight them for the cores. GNU's, Intel's and LLVM's OpenMP runtimes all have GNU's entry point.

A runtime that pins its threads also pins the thread that loads it. Workers of our own would inherit that one
place, so then every call runs on the OpenMP team, whatever its arrays are.

A forked child has the runtime's record of the threads but not the threads, and would wait for them for ever.
So they are ended before a fork. A child whose parent did not see to that never uses the runtime.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys

from ....memory import system

# The words of the record that tells the driver about the team: the addresses of three functions, the id of
# the one process that may call them, and whether the team is pinned.
PARALLEL, GET_MAX_THREADS, GET_THREAD_NUM, PROCESS, IS_PINNED, _RECORD_WORDS = range(6)
_DRIVER_FUNCTIONS = "GOMP_parallel", "omp_get_max_threads", "omp_get_thread_num"
_OMP_PAUSE_SOFT = 1

_record = (ctypes.c_int64 * _RECORD_WORDS)()
_child_may_use_runtime = False  # It is set before each fork.


@functools.cache
def _runtime_for(module: str | None) -> ctypes.CDLL | None:
    """Find the OpenMP runtime as the dynamic linker does for PyTorch's extension `module`.

    A preloaded runtime comes first. A library's symbols include those of the libraries it was linked with.
    """
    for library in (system.global_symbols(), ctypes.CDLL(module) if module else None):
        if all(hasattr(library, name) for name in (*_DRIVER_FUNCTIONS, "omp_pause_resource_all")):
            return library
    return None


def _runtime() -> ctypes.CDLL | None:
    return _runtime_for(getattr(sys.modules.get("torch._C"), "__file__", None))


if not (_runtime() and system.is_forked()):
    _record[PROCESS] = os.getpid()


def team() -> int:
    """Return the address of the driver's record, or 0 if there is no OpenMP team that we should join."""
    runtime = _runtime()
    if runtime is None or not (sys.modules.get("torch") or pinned_cpus()):
        return 0
    functions = (getattr(runtime, name) for name in _DRIVER_FUNCTIONS)
    _record[:PROCESS] = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    _record[IS_PINNED] = bool(pinned_cpus())
    return ctypes.addressof(_record)


def pinned_cpus() -> int:
    """Count the CPUs over which the runtime pins its threads, as under OMP_PROC_BIND, or else return 0."""
    runtime = _runtime()
    if runtime is None or _record[PROCESS] != os.getpid() or not runtime.omp_get_proc_bind():
        return 0
    return int(runtime.omp_get_num_procs())


def _before_fork() -> None:
    """End the forking thread's team. No other team matters, as no other thread will be in the child."""
    global _child_may_use_runtime
    runtime = _runtime()
    if _record[PROCESS] != os.getpid():
        _child_may_use_runtime = False
    else:
        error = 0 if runtime is None else runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)
        _child_may_use_runtime = not error


def _in_child() -> None:
    _record[PROCESS] = os.getpid() if _child_may_use_runtime else 0


system.at_fork(before=_before_fork, after_in_child=_in_child)

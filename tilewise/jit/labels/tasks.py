"""Holds the function that Dask calls for each chunk, in a thread of this process or on a worker."""

from __future__ import annotations

import hashlib
import linecache
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ...engines.cpu.runtime import recycling
from ...engines.cpu.runtime.serial import one_thread_for_each_caller
from ..function import Jitted

_FUNCTIONS_KEPT = 256
_functions: dict[str, Callable[..., Any]] = {}  # by their source, once each has been called
_first_call = threading.Lock()


def _jitted(text: str) -> Callable[..., Any]:
    """Return the function of some source, which `jit` finds again as it finds a notebook's cell."""
    filename = f"<tilewise chunk {hashlib.sha1(text.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    namespace: dict[str, Any] = {"__name__": "tilewise_chunk"}
    exec(compile(text, filename, "exec"), namespace)
    return Jitted(namespace["chunk"], "tilewise_chunk")


def _call(text: str, args: Sequence[object]) -> object:
    """Call the function of some source. Other threads wait for its first call, rather than compile it too."""
    function = _functions.get(text)
    if function is None:
        with _first_call:
            function = _functions.get(text)
            if function is None:
                function = _jitted(text)
                result = function(*args)
                if len(_functions) >= _FUNCTIONS_KEPT:
                    _functions.clear()
                _functions[text] = function
                return result
    return function(*args)


def _is_on_worker() -> bool:
    """Return whether this thread is running a task of a `dask.distributed` worker."""
    worker = sys.modules.get("distributed.worker")
    return worker is not None and hasattr(worker.thread_state, "execution_state")


def run_on_chunks(text: str, constants: Sequence[object], *chunks: object) -> object:
    """Return the result of the function that `chunks.py` has written, for one chunk of each operand.

    Dask gives each task one core, so the kernels take no more.
    """
    with one_thread_for_each_caller:
        result = _call(text, (*chunks, *constants))
    if _is_on_worker():  # A worker spills chunks to stay within its memory, which must then be given back.
        recycling.release_unused()
    return result

"""The lock around compilers, which also keeps signals out of them."""

from __future__ import annotations

import contextlib
import logging  # noqa: F401  (first, so that a fork takes its lock after ours: compilers need it)
import signal
import threading
from collections.abc import Iterator
from typing import Any

from ...memory import system

_lock = threading.RLock()
# A child must not inherit a compiler's locks, so a fork waits too.
system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """One thread compiles at a time, and Python's signal handlers wait until it has finished.

    A handler that raised would leave Numba half imported or a library half built, or be lost in a callback
    from LLVM. One that called Tilewise would enter the compiler twice.
    """
    handlers: dict[Any, Any] = {}
    pending: dict[Any, None] = {}
    postponing = True

    def stand_in(number: int, frame: Any) -> None:
        if postponing:
            pending[number] = None
        else:  # another handler has raised before this one could be put back
            handlers[number](number, frame)

    try:
        with contextlib.suppress(ValueError):  # handlers run, and are set, only on the main thread
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, stand_in)
        with _lock:
            yield
    finally:
        postponing = False
        with contextlib.ExitStack() as steps:  # last to first, and each even if another raises
            for number in reversed(pending):
                steps.callback(handlers[number], number, None)
            for number, handler in handlers.items():
                if signal.getsignal(number) is stand_in:
                    steps.callback(signal.signal, number, handler)

"""The lock that is held while a compiler runs, which also postpones signal handlers."""

from __future__ import annotations

import contextlib
import logging  # noqa: F401  (first, so that a fork takes its lock after ours: compilers need it)
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from ...memory import system

_lock = threading.RLock()
# A child must not inherit a compiler's locks while they are held, so a fork waits for the compile too.
system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Let one thread compile at a time, and make Python's signal handlers wait until it has finished.

    A handler that raised would leave Numba half imported or a library half built, or be lost in a callback
    from LLVM. One that called Tilewise would enter the compiler twice.
    """
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}  # the user's, by signal
    pending: dict[int, None] = {}  # the signals that have arrived, as an ordered set
    postponing = True
    number: int

    def postpone(number: int, frame: FrameType | None) -> None:
        if postponing:
            pending[number] = None
            return
        # The compile has ended, but the user's handler is not yet back. It may raise, so put it back first.
        if signal.getsignal(number) is postpone:
            signal.signal(number, handlers[number])
        handlers[number](number, frame)

    try:
        with contextlib.suppress(ValueError):  # handlers run, and are set, only on the main thread
            for number in signal.valid_signals():
                handler = signal.getsignal(number)
                if callable(handler):
                    handlers[number] = handler
                    signal.signal(number, postpone)
        with _lock:
            yield
    finally:
        postponing = False
        # Put the handlers back, and then run those of the pending signals. An exit stack takes its steps from
        # last to first, and takes each even if another raises.
        with contextlib.ExitStack() as steps:
            for number in reversed(pending):
                steps.callback(handlers[number], number, None)
            for number, handler in handlers.items():
                if signal.getsignal(number) is postpone:
                    steps.callback(signal.signal, number, handler)

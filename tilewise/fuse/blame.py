"""Names the user's own line in an error that tracing raised."""

from __future__ import annotations

import sys
import traceback

from ..memory.errors import Error

_LIBRARIES = {"tilewise", "numpy", "scipy", "numba", "cupy", "torch", "pandas", *sys.stdlib_module_names}


def add_line(error: Error, or_caller: bool = False) -> None:
    """The innermost that is not a library's, or else that of the call. Lifted code has no module's name."""
    frames = [*traceback.walk_stack(sys._getframe(1))][::-1] * or_caller + [
        *traceback.walk_tb(error.__traceback__)
    ]
    own = [
        (frame, line)
        for frame, line in frames
        if str(dict.get(frame.f_globals, "__name__")).partition(".")[0] not in _LIBRARIES
    ]
    for place in traceback.StackSummary.extract(iter(own[-1:])):
        if "\n  at " not in str(error):
            error.args = (f"{error}\n  at {place.filename}, line {place.lineno}: {place.line}",)

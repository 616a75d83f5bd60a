"""Names the user's own line in an error that tracing raised."""

from __future__ import annotations

import sys
import traceback

from ..memory.errors import Error

_LIBRARIES = {"tilewise", "numpy", "scipy", "numba", "cupy", "torch", "pandas", *sys.stdlib_module_names}


def add_line(error: Error) -> None:
    """The innermost that is not a library's. Lifted code has no module's name."""
    own = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(dict.get(frame.f_globals, "__name__")).partition(".")[0] not in _LIBRARIES
    ]
    for place in traceback.StackSummary.extract(iter(own[-1:])):
        if f"\n  at {place.filename}" not in str(error):
            error.args = (f"{error}\n  at {place.filename}, line {place.lineno}: {place.line}",)

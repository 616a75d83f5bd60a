"""Adds the user's own line of source to an error that tracing raised."""

from __future__ import annotations

import sys
import traceback
from types import FrameType

from ..memory.errors import Error

_LIBRARIES = {"tilewise", "numpy", "scipy", "numba", "cupy", "torch", "pandas", *sys.stdlib_module_names}


def _is_in_library(frame: FrameType) -> bool:
    # The globals may be of a subclass of `dict`, whose methods must not run, and may have no `__name__`.
    module = str(dict.get(frame.f_globals, "__name__"))
    return module.partition(".")[0] in _LIBRARIES


def add_users_line(error: Error) -> None:
    """Append the innermost line of an error's traceback that is not a library's, if there is one."""
    users_frames = [
        (frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not _is_in_library(frame)
    ]
    if "\n  at " in str(error):  # A fused function that this one called has added it.
        return
    for place in traceback.StackSummary.extract(iter(users_frames[-1:])):
        error.args = (f"{error}\n  at {place.filename}, line {place.lineno}: {place.line}",)

"""Tests and silences NumPy's handling of floating-point errors, at every entry of a region.

`np.geterr` and `np.errstate` each take a microsecond. NumPy keeps its *state* as an immutable object in a
context variable, so what they make of each state is remembered.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

_QUIET_MODES = {"ignore", "warn"}
_STATES_KEPT = 16
_Result = TypeVar("_Result")


def _find_state_variable() -> contextvars.ContextVar[Any]:
    """Return the context variable that holds NumPy's state. It is the one that `np.seterr` sets."""
    context = contextvars.Context()
    context.run(np.seterr, all="ignore")
    (variable,) = context
    return variable


_state = _find_state_variable()


@functools.lru_cache(maxsize=_STATES_KEPT)
def _is_quiet(present_state: object) -> bool:
    return _QUIET_MODES.issuperset(np.geterr().values())


@functools.lru_cache(maxsize=_STATES_KEPT)
def _silent_form(present_state: object) -> object:
    with np.errstate(all="ignore"):
        return _state.get()


def is_quiet() -> bool:
    """Return whether NumPy would at most warn of a floating-point error."""
    return _is_quiet(_state.get())


def silenced(function: Callable[[object], _Result]) -> Callable[[object], _Result]:
    """Return a function that runs another as if under `np.errstate(all="ignore")`."""

    def run_silently(argument: object) -> _Result:
        token = _state.set(_silent_form(_state.get()))
        try:
            return function(argument)
        finally:
            _state.reset(token)

    return run_silently

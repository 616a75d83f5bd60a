"""Defines what the region builder knows of the stand-ins in `labels/`, which it imports only on demand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...memory.errors import Unimplemented
from .prologue import PythonTerm


class Labelled:
    """This is the base of the stand-ins for what xarray, pandas and Dask give."""

    library: Any  # the adapter, which does Python's operations on it
    python_class: type  # of what it stands for
    obstacle = ""  # why a region cannot end while it is live

    @property
    def parts(self) -> Sequence[Any]:
        """The stand-ins from which the epilogue makes it."""
        return ()

    def rebuild(self, epilogue: Any) -> PythonTerm:
        """Return the term of an `epilogue.Epilogue` that gives what it stands for."""
        raise NotImplementedError

    def __bool__(self) -> bool:
        raise Unimplemented("Python needs a value that a kernel computes")

"""Gives what is exported the package's own name, which outlasts any move of a module."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class _Home(str):
    """Reads as the package in pickles and tracebacks, but finds the defining module in `sys.modules`.

    That is where `inspect` and `typing` look for a class's source and for the names in its annotations.
    """

    module: str

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.module)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.module)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def publish(package: str, exported: Iterable[Any]) -> None:
    for value in exported:
        if value.__module__ == package:  # Two threads may both be the first to ask for it.
            continue
        home, line = _Home(package), vars(value).get("__firstlineno__")
        home.module = value.__module__
        value.__module__ = home if isinstance(value, type) else package
        if line is not None:  # which Python 3.13 forgets when the module is set
            value.__firstlineno__ = line

"""Writes a Python function as text, and defines it. Shortcuts, recipes and `jit`'s replays are made this way.

No text of a user's may enter the source. Any object that the function needs is bound to a name instead.

>>> source = FunctionSource("scaled", "x")
>>> source.add(f"return x * {source.constant(2.5)}")
>>> source.define()(4)
10.0
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any


def _compile(text: str, name: str) -> types.CodeType:
    return compile(text, f"<{name}>", "exec")


_compile_cached = functools.lru_cache(maxsize=512)(_compile)


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class FunctionSource:
    """The source of one function, to which lines are added until it is defined."""

    def __init__(self, name: str, *parameters: str) -> None:
        self.lines: list[str] = []  # of the body, without its indentation
        self.names: dict[str, Any] = {}  # the function's globals
        self._name = name
        self._header = f"def {name}({', '.join(parameters)}):"

    def add(self, *lines: str) -> None:
        self.lines += lines

    def constant(self, value: object) -> str:
        """Bind an object to a new global of the function, and return that name."""
        name = f"c{len(self.names)}"
        self.names[name] = value
        return name

    def assign(self, expression: str) -> str:
        """Add a line that assigns an expression to a new variable, and return the variable's name."""
        name = f"t{len(self.lines)}"
        self.add(f"{name} = {expression}")
        return name

    def return_none_on(self, errors: str) -> None:
        """Make the function return None if a line so far raises `errors`, the text of an except clause."""
        self.lines = ["try:", *indented(self.lines), f"except {errors}: return None"]

    def define(self, *, text_recurs: bool = True) -> Callable[..., Any]:
        """Compile the function and return it. If the same text may recur, its compiled code is cached."""
        text = "\n".join([self._header, *indented(self.lines)])
        code = _compile_cached(text, self._name) if text_recurs else _compile(text, self._name)
        scope = self.names.copy()
        exec(code, scope)
        return scope.pop(self._name)  # so that the function and its globals form no cycle

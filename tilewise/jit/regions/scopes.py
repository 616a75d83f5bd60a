"""Where the builder finds and assigns names: in the frame that has entered a region, or in a helper."""

from __future__ import annotations

import ast
import operator
from collections.abc import Sequence
from typing import Any

from ..python.source import FunctionNode, own_nodes
from ..python.steps import is_temporary
from .host import Register
from .tracer import Tracer
from .values import decline

_CELLS = operator.attrgetter("variables.__closure__")
_TEMPORARIES = operator.attrgetter("temporaries")
_FUNCTION = operator.attrgetter("function")
_GLOBALS = operator.attrgetter("__globals__")
_BUILTINS = operator.attrgetter("__builtins__")
_CLOSURE = operator.attrgetter("__closure__")
_CONTENTS = operator.attrgetter("cell_contents")
UNBOUND: Any = object()  # what a name has after `del`


def check_name(name: str) -> str:
    if name.startswith("__") and not name.endswith("__"):
        decline("a private name is spelled differently in a class")
    return name


class Scope:
    """The names of a function. `assigned` has those that the region has given a value."""

    def __init__(self, tracer: Tracer, function: Register, frame: FrameScope) -> None:
        self.tracer, self._function, self.frame = tracer, function, frame
        self.code = function.value.__code__
        self.assigned: dict[str, Any] = {}

    def load(self, name: str) -> Any:
        if check_name(name) not in self.assigned:
            return self._found(name)
        if self.assigned[name] is UNBOUND:
            decline(f"{name} has no value")
        return self.assigned[name]

    def store(self, name: str, value: Any) -> None:
        self.assigned[check_name(name)] = value

    def _found(self, name: str) -> Any:
        host = self.tracer.host
        names = host.derive(_GLOBALS, self._function)
        if name not in names.value and not host.check(operator.contains, names, name):
            names = host.derive(_BUILTINS, self._function)
        return self.tracer.wrapped(host.derive(operator.getitem, names, name))

    def _in_cell(self, cell: Register) -> Any:
        return self.tracer.wrapped(self.tracer.host.derive(_CONTENTS, cell))


class FrameScope(Scope):
    """The variables and the temporaries of the running function."""

    def __init__(self, tracer: Tracer) -> None:
        frame = tracer.host.frame
        super().__init__(tracer, tracer.host.derive(_FUNCTION, frame), self)
        self.variables: Sequence[str] = frame.value.variables.__code__.co_freevars

    def _found(self, name: str) -> Any:
        host = self.tracer.host
        if is_temporary(name):
            return self.tracer.wrapped(
                host.derive(operator.getitem, host.derive(_TEMPORARIES, host.frame), name)
            )
        if name in self.variables:
            return self._in_cell(self.cell(name))
        return super()._found(name)

    def cell(self, name: str) -> Register:
        host = self.tracer.host
        return host.derive(operator.getitem, host.derive(_CELLS, host.frame), self.variables.index(name))

    def store(self, name: str, value: Any) -> None:
        if not (is_temporary(name) or name in self.variables):
            decline("it assigns a global")
        super().store(name, value)


class HelperScope(Scope):
    """The names of a function that a region takes in whole."""

    def __init__(self, caller: Scope, function: Register, definition: FunctionNode) -> None:
        super().__init__(caller.tracer, function, caller.frame)
        self._free = self.code.co_freevars
        nodes = list(own_nodes(definition))
        if any(isinstance(node, ast.Global | ast.Nonlocal | ast.Yield | ast.YieldFrom) for node in nodes):
            decline("a helper is a generator, or assigns names that are not its own")
        # Reading a local that has no value must not find a global of the same name.
        self.assigned = dict.fromkeys((*self.code.co_varnames, *self.code.co_cellvars), UNBOUND)

    def _found(self, name: str) -> Any:
        if name not in self._free:
            return super()._found(name)
        host = self.tracer.host
        cell = host.derive(operator.getitem, host.derive(_CLOSURE, self._function), self._free.index(name))
        if name in self.frame.assigned and host.check(operator.is_, cell, self.frame.cell(name)):
            return self.frame.load(name)  # the cell does not yet have what the region has assigned
        return self._in_cell(cell)


class InnerScope(Scope):
    """The names of a comprehension, which has its own targets and sees those of the scope around it."""

    def __init__(self, outer: Scope) -> None:
        super().__init__(outer.tracer, outer._function, outer.frame)
        self._outer = outer

    def _found(self, name: str) -> Any:
        return self._outer.load(name)

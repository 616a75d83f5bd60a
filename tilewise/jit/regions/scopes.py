"""Finds and assigns names for the builder: in the frame that enters a region, a helper or a comprehension."""

from __future__ import annotations

import ast
import operator
from collections.abc import Sequence

from ..python.source import FunctionNode, nodes_in_scope
from ..python.steps import FOREVER, is_temporary
from .prologue import PythonTerm
from .spellings import Inline
from .tracer import Tracer
from .values import Traced, decline

UNBOUND = object()  # what a name has after `del`, or before it is first assigned

# Each getter is made once, since terms are shared only if they have the same function.
_get_variable_cells = Inline("{0}.variables.__closure__", has_fixed_class=True)
_get_temporaries = Inline("{0}.temporaries", has_fixed_class=True)
_get_function = Inline("{0}.function", has_fixed_class=True)
_get_globals = Inline("{0}.__globals__")
_get_builtins = Inline("{0}.__builtins__")
_get_closure = Inline("{0}.__closure__")
_get_cell = Inline("{0}[{1}]", has_fixed_class=True)
_get_cell_contents = Inline("{0}.cell_contents")


def check_not_private(name: str) -> str:
    """Return a name, or decline one such as `__x`, which Python mangles inside a class."""
    if name.startswith("__") and not name.endswith("__"):
        decline("a private name is spelled differently in a class")
    return name


class Scope:
    """A scope holds the names of one function while it is traced. It assigns nothing in the real frame."""

    def __init__(self, tracer: Tracer, function: PythonTerm, frame_scope: FrameScope) -> None:
        self.tracer = tracer
        self.code = function.value.__code__
        self.frame_scope = frame_scope  # the outermost scope of the region
        self.assigned: dict[str, Traced] = {}  # the names that the region has given a value
        self._function = function

    def load(self, name: str) -> Traced:
        if name == FOREVER:
            decline("Python runs a while loop")
        if check_not_private(name) not in self.assigned:
            return self._load_unassigned(name)
        if self.assigned[name] is UNBOUND:
            decline(f"{name} has no value")
        return self.assigned[name]

    def store(self, name: str, value: Traced) -> None:
        self.assigned[check_not_private(name)] = value

    def _load_unassigned(self, name: str) -> Traced:
        """Return the value that a name had before the region. Here it is a global or a builtin."""
        prologue = self.tracer.prologue
        namespace = prologue.derive(_get_globals, self._function)
        # A builtin needs a guard that no global has come to hide it.
        if name not in namespace.value and not prologue.guard(operator.contains, namespace, name):
            namespace = prologue.derive(_get_builtins, self._function)
        return self.tracer.stand_in_for(prologue.derive(operator.getitem, namespace, name))

    def _load_cell(self, cell: PythonTerm) -> Traced:
        return self.tracer.stand_in_for(self.tracer.prologue.derive(_get_cell_contents, cell))


class FrameScope(Scope):
    """A frame's scope has the variables and the temporaries of the running twin."""

    def __init__(self, tracer: Tracer) -> None:
        frame = tracer.prologue.frame
        super().__init__(tracer, tracer.prologue.derive(_get_function, frame), self)
        self.variables: Sequence[str] = frame.value.variables.__code__.co_freevars  # in the order of cells

    def _load_unassigned(self, name: str) -> Traced:
        prologue = self.tracer.prologue
        if is_temporary(name):
            temporaries = prologue.derive(_get_temporaries, prologue.frame)
            return self.tracer.stand_in_for(prologue.derive(operator.getitem, temporaries, name))
        if name in self.variables:
            return self._load_cell(self.cell(name))
        return super()._load_unassigned(name)

    def cell(self, name: str) -> PythonTerm:
        """Return the term of the cell that holds a variable."""
        prologue = self.tracer.prologue
        cells = prologue.derive(_get_variable_cells, prologue.frame)
        return prologue.derive(_get_cell, cells, self.variables.index(name))

    def store(self, name: str, value: Traced) -> None:
        if not (is_temporary(name) or name in self.variables):
            decline("it assigns a global")
        super().store(name, value)


class HelperScope(Scope):
    """A helper's scope has the names of a function that a region inlines."""

    def __init__(self, caller: Scope, function: PythonTerm, definition: FunctionNode) -> None:
        super().__init__(caller.tracer, function, caller.frame_scope)
        nodes = nodes_in_scope(definition)
        if any(isinstance(node, ast.Global | ast.Nonlocal | ast.Yield | ast.YieldFrom) for node in nodes):
            decline("a helper is a generator, or assigns names that are not its own")
        # Reading a local that has no value must not find a global of the same name.
        self.assigned = dict.fromkeys((*self.code.co_varnames, *self.code.co_cellvars), UNBOUND)

    def _load_unassigned(self, name: str) -> Traced:
        if name not in self.code.co_freevars:
            return super()._load_unassigned(name)
        prologue, frame_scope = self.tracer.prologue, self.frame_scope
        closure = prologue.derive(_get_closure, self._function)
        cell = prologue.derive(_get_cell, closure, self.code.co_freevars.index(name))
        if name in frame_scope.assigned and prologue.guard(operator.is_, cell, frame_scope.cell(name)):
            return frame_scope.load(name)  # The cell does not yet have what the region has assigned.
        return self._load_cell(cell)


class ComprehensionScope(Scope):
    """A comprehension's scope has its own targets, and sees the names of the scope around it."""

    def __init__(self, outer: Scope) -> None:
        super().__init__(outer.tracer, outer._function, outer.frame_scope)
        self._outer = outer

    def _load_unassigned(self, name: str) -> Traced:
        return self._outer.load(name)

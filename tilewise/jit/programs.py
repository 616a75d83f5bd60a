"""A function as it is prepared for `jit`: its twin, and the regions that have been built at its steps."""

from __future__ import annotations

import types
from typing import Any

from ..engines.calls.cache import Cache, Entry
from .python.liveness import mark_live_names
from .python.source import NoSource, body_of, definition_of
from .python.steps import cut
from .python.twin import FRAME, compile_twin
from .regions.builder import Variant, build

_VARIANTS = 16  # that are kept for one step
# A function that names one of these may see its own variables, of which a region stores only some.
_INTROSPECTIVE = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "breakpoint"}


class PreparedFunction(Entry):
    """`twin` is None if the function is to run as it is, and `obstacle` then says why."""

    def __init__(self, function: types.FunctionType, package: str, is_forced: bool) -> None:
        self.code, self.package, self.is_forced = function.__code__, package, is_forced
        self.twin: types.CodeType | None = None
        self.obstacle, self.has_source = "", True
        self._variants: dict[int, tuple[Variant, ...]] = {}
        try:
            definition = definition_of(function)
            if seen := _INTROSPECTIVE.intersection(self.code.co_names):
                self.obstacle = f"it may look at its own variables, through {min(seen)}"
                return
            body = cut(body_of(definition))
            mark_live_names(definition, body)
            self.twin = compile_twin(function, definition, body)
        except NoSource as error:
            self.obstacle, self.has_source = str(error), False
        except (SyntaxError, RecursionError) as error:  # the twin nests more deeply than the function
            if isinstance(error, SyntaxError) and "nested" not in error.msg:
                raise
            self.obstacle = "it is nested too deeply"
        else:
            self.place_of_frame = self.twin.co_freevars.index(FRAME)
            self._blocks = {step.number: block for block in body.walk() for step in block.steps}

    def variant(self, frame: Any, number: int) -> tuple[Variant, list[Any] | None]:
        """Return what to do at a step of a frame, and the values that its region takes."""
        known = self._variants.get(number, ())
        for variant in known:
            found = variant.replay(frame)
            if found is not None:
                if variant is not known[0]:
                    self._variants[number] = variant, *(other for other in known if other is not variant)
                return variant, found
        variant = build(frame, self._blocks[number], number, self.package, self.is_forced)
        self._variants[number] = variant, *known[: _VARIANTS - 1]
        return variant, variant.replay(frame)


_programs = Cache[PreparedFunction]()


def program_of(function: types.FunctionType, package: str, is_forced: bool) -> PreparedFunction:
    """Return the program of a function, which all closures of its code share."""
    key = id(function.__code__), package, is_forced
    return _programs.get(key) or _programs.add(key, PreparedFunction(function, package, is_forced))

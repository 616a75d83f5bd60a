"""`explain`, which tells by source line what a call has run as kernels, what in NumPy, and why."""

from __future__ import annotations

import collections
import linecache
import sys
import types
from collections.abc import Callable
from typing import Any

from .frames import ForcedFrame, JitCall, TwinFrame
from .programs import PreparedFunction
from .python.callees import unwrapped
from .regions.builder import Variant

_FunctionPlace = tuple[str, int, str]  # a file, and the first line and the name of a function


class ExplainedCall(JitCall):
    """A call that notes what happens at each line."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}  # of the regions, in the order of their first run
        self._kernels = collections.defaultdict[_FunctionPlace, dict[int, set[int]]](dict)
        self._reasons = collections.defaultdict[_FunctionPlace, dict[int, dict[str, None]]](dict)

    def twin(
        self, function: types.FunctionType, program: PreparedFunction, caller: TwinFrame | None
    ) -> Callable[..., Any]:
        if program.obstacle:
            self.note_reason(program.code, program.code.co_firstlineno, program.obstacle)
        return super().twin(function, program, caller)

    def new_frame(
        self, function: types.FunctionType, program: PreparedFunction, caller: TwinFrame | None
    ) -> TwinFrame:
        return _ExplainedFrame(self, function, program, caller)

    def note_region(self, variant: Variant) -> None:
        number = self._numbers.setdefault(variant.serial, len(self._numbers) + 1)
        for code, line in variant.lines:
            self._kernels[_place(code)].setdefault(line, set()).add(number)

    def note_reason(self, code: types.CodeType, line: int, reason: str) -> None:
        self._reasons[_place(code)].setdefault(line, {})[reason] = None

    def text(self) -> str:
        lines = [f"{len(self._numbers)} regions ran as kernels, {self.regions} times in all."]
        for place in sorted(self._kernels.keys() | self._reasons.keys()):
            (filename, _, name), kernels, reasons = place, self._kernels[place], self._reasons[place]
            lines += "", f"{name}, in {filename}"
            for line in sorted(kernels.keys() | reasons.keys()):
                lines.append(f"{line:5}  {linecache.getline(filename, line).strip()}")
                if line in kernels:
                    lines.append(f"{'':9}kernels: region {', '.join(map(str, sorted(kernels[line])))}")
                lines += (f"{'':9}NumPy: {reason}" for reason in reasons.get(line, ()))
        return "\n".join(lines)


def _place(code: types.CodeType) -> _FunctionPlace:
    return code.co_filename, code.co_firstlineno, code.co_qualname


class _ExplainedFrame(ForcedFrame):
    """A frame in which each statement has its own gate asked, whatever that of its section says."""

    call: ExplainedCall

    def __init__(
        self, call: JitCall, function: types.FunctionType, program: PreparedFunction, caller: TwinFrame | None
    ) -> None:
        super().__init__(call, function, program, caller)
        self.IS_FORCED = call.is_forced

    def passes(self, elements: int, spreads: bool, *values: Any) -> bool:
        if super().passes(elements, spreads, *values):
            return True
        self.call.note_reason(self.program.code, sys._getframe(1).f_lineno, "its arrays are small")
        return False

    def follow(self, callee: Any, is_warm: bool) -> Any:
        return super().follow(unwrapped(callee) or callee, is_warm)  # a jitted helper is explained too

    def enter(self, variant: Variant, found: list[Any] | None) -> str:
        reason = super().enter(variant, found)
        if not reason:
            self.call.note_region(variant)
        for code, line in variant.lines if reason else ():
            self.call.note_reason(code, line, reason)
        if variant.stop[1]:
            self.call.note_reason(self.program.code, *variant.stop)
        return reason

"""Records, for `explain`, what each source line of a call has run as kernels, what in NumPy, and why."""

from __future__ import annotations

import collections
import linecache
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from .frames import ForcedFrame, JitCall, TwinFrame
from .prepared import PreparedFunction
from .python.attributes import UserObject
from .python.callees import unwrapped
from .regions.builder import Variant
from .regions.prologue import RegionInputs

_FunctionKey = tuple[str, int, str]  # a function's file, first line and name
_INDENT = " " * 9


def _function_key(code: types.CodeType) -> _FunctionKey:
    return code.co_filename, code.co_firstlineno, code.co_qualname


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


class ExplainedCall(JitCall):
    """An explained call records what happens at each line."""

    def __init__(self) -> None:
        self._region_numbers: dict[
            int, int
        ] = {}  # by the variant's serial, from 1 in the order of first runs
        # For each function and line: the regions that covered it, and an ordered set of reasons.
        self._regions = collections.defaultdict[_FunctionKey, dict[int, set[int]]](dict)
        self._reasons = collections.defaultdict[_FunctionKey, dict[int, dict[str, None]]](dict)

    def bind_twin(
        self, function: types.FunctionType, prepared: PreparedFunction, caller: TwinFrame | None
    ) -> Callable[..., Any]:
        if prepared.obstacle:
            self.record_reason(prepared.code, prepared.code.co_firstlineno, prepared.obstacle)
        return super().bind_twin(function, prepared, caller)

    def new_frame(
        self, function: types.FunctionType, prepared: PreparedFunction, caller: TwinFrame | None
    ) -> TwinFrame:
        return _ExplainedFrame(self, function, prepared, caller)

    def count_region(self, variant: Variant) -> None:
        super().count_region(variant)
        number = self._region_numbers.setdefault(variant.serial, len(self._region_numbers) + 1)
        for code, line in variant.lines:
            self._regions[_function_key(code)].setdefault(line, set()).add(number)

    def note_unqueued(self, code: types.CodeType, line: int, reason: str) -> None:
        if reason:
            self.record_reason(code, line, reason, "no waves")

    def record_reason(self, code: types.CodeType, line: int, reason: str, label: str = "NumPy") -> None:
        """Record why NumPy has run some of a line, or whatever else the label says of it."""
        self._reasons[_function_key(code)].setdefault(line, {})[f"{label}: {reason}"] = None

    def report(self) -> str:
        """Return the text that `explain` gives."""
        regions, times = _counted(len(self._region_numbers), "region"), _counted(self.regions_run, "time")
        lines = [f"{regions} ran as kernels, {times} in all."]
        if self.wave_runs:
            lines.append(f"Rounds of a loop ran together in waves, {_counted(self.wave_runs, 'time')}.")
        for function in sorted(self._regions.keys() | self._reasons.keys()):
            lines += "", *self._report_function(function)
        return "\n".join(lines)

    def _report_function(self, function: _FunctionKey) -> Iterator[str]:
        filename, _, name = function
        regions, reasons = self._regions[function], self._reasons[function]
        yield f"{name}, in {filename}"
        for line in sorted(regions.keys() | reasons.keys()):
            yield f"{line:5}  {linecache.getline(filename, line).strip()}"
            if line in regions:
                yield f"{_INDENT}kernels: region {', '.join(map(str, sorted(regions[line])))}"
            for reason in reasons.get(line, ()):
                yield f"{_INDENT}{reason}"


class _ExplainedFrame(ForcedFrame):
    """An explained frame passes the gate of every section, so that each statement's gate gives its reason."""

    call: ExplainedCall

    def __init__(
        self,
        call: JitCall,
        function: types.FunctionType,
        prepared: PreparedFunction,
        caller: TwinFrame | None,
    ) -> None:
        super().__init__(call, function, prepared, caller)
        self.IS_FORCED = call.is_forced

    def gate_passes(self, threshold: int, may_broadcast: bool, *values: object) -> bool:
        if super().gate_passes(threshold, may_broadcast, *values):
            return True
        self.call.record_reason(self.prepared.code, sys._getframe(1).f_lineno, "its arrays are small")
        return False

    def follow(self, callee: UserObject, is_stepwise: bool) -> UserObject:
        return super().follow(unwrapped(callee) or callee, is_stepwise)  # A jitted helper is explained too.

    def run_region(self, variant: Variant, inputs: RegionInputs | None) -> str:
        reason = super().run_region(variant, inputs)
        if reason:
            for code, line in variant.lines:
                self.call.record_reason(code, line, reason)
        if variant.stop_reason:
            self.call.record_reason(self.prepared.code, variant.stop_line, variant.stop_reason)
        return reason

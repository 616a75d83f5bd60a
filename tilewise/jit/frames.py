"""What a twin calls as it runs: the state of one call of a jitted function, and of each frame within that.

Nothing here outlives the call, so what runs as a kernel does not depend on earlier calls.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..memory.lazy import cached_property
from .programs import PreparedFunction, program_of
from .python.attributes import class_attribute
from .python.callees import Wrapper, is_followed, is_users
from .python.gates import FEWEST, WORK
from .python.looks import large_size, part, peek
from .regions.builder import Variant

_FIRST_PAUSE, _GROWTH = 8, 8  # of the rounds that a loop runs cold, after one in which no kernel ran
_ELEMENTS_PER_HELPER = 1 << 17  # over which a pass takes about twice as long as to follow an idle helper
_MOST_VARIANTS = 8  # at one step within one call, beyond which NumPy is quicker than building more


class JitCall:
    """One call of a jitted function."""

    is_forced = os.environ.get("TILEWISE_FORCE_KERNELS") == "1"
    regions = 0  # that have run
    is_borrowed = False  # the jitted function is a library's, and someone else has wrapped it
    idle_helpers = 0  # of that library, which have been followed since a region last ran

    @cached_property
    def variants(self) -> dict[tuple[PreparedFunction, int], set[int]]:
        """The serial numbers of the variants that have been met at each step."""
        return {}

    def new_frame(
        self, function: types.FunctionType, program: PreparedFunction, caller: TwinFrame | None
    ) -> TwinFrame:
        return (ForcedFrame if self.is_forced else TwinFrame)(self, function, program, caller)

    def twin(
        self, function: types.FunctionType, program: PreparedFunction, caller: TwinFrame | None
    ) -> Callable[..., Any]:
        """Return a function's twin, for one call."""
        if program.twin is None:
            return function
        closure: tuple[types.CellType, ...] = (types.CellType(self.new_frame(function, program, caller)),)
        if cells := function.__closure__:
            closure = cells[: program.place_of_frame] + closure + cells[program.place_of_frame :]
        twin = types.FunctionType(program.twin, function.__globals__, None, function.__defaults__, closure)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin


class TwinFrame:
    """One run of a twin. A region has done the steps before `at`, and none starts before `quiet`."""

    FOREVER, KEYS, MISSING, IS_FORCED = itertools.repeat(None), np.s_, (NameError, IndexError), False
    large_size, peek, part = staticmethod(large_size), staticmethod(peek), staticmethod(part)
    variables: Callable[[], Any]
    _size = sys.maxsize  # of the array with which the latest gate has passed
    _least = 0  # the size that is worth another try, which doubles with each that fails

    def __init__(
        self, call: JitCall, function: types.FunctionType, program: PreparedFunction, caller: TwinFrame | None
    ) -> None:
        self.call = call
        self.function = function
        self.program = program
        self.caller = caller
        self.at = self.quiet = 0
        self.earlier = call.regions
        self.temporaries: dict[str, Any] = {}

    def passes(self, elements: int, spreads: bool, *values: Any) -> bool:
        """Return whether the gate of a statement passes."""
        size = sys.maxsize if self.IS_FORCED else large_size(elements, spreads, *values)
        if size <= self._least:
            return False
        self._size = size
        return True

    def leaves(self, number: int) -> bool:
        """Run any region that starts at a step, and return whether the step is left to Python."""
        if self._size > self._least:
            met = self.call.variants.setdefault((self.program, number), set())
            if len(met) < _MOST_VARIANTS or self.IS_FORCED:
                variant, found = self.program.variant(self, number)
                met.add(variant.serial)
                self.quiet = variant.retry
                has_failed = self.enter(variant, found)
                self._least = min(2 * self._least or FEWEST, WORK) if has_failed else 0
        return self.at <= number

    def enter(self, variant: Variant, found: list[Any] | None) -> str:
        """Run a variant's region. If that does not run, return why."""
        if variant.region is None or found is None:
            return "a kernel would not be quicker"
        reason = variant.region.run(self, found)
        if not reason:
            self.at = variant.end
            self.call.regions += 1
            self.call.idle_helpers = 0
        return reason

    def runs(self, iterable: Iterable[Any]) -> Iterator[list[Any]]:
        """Yield a loop's items in runs, each with whether it is for the warm body.

        After a round in which no kernel ran, ever longer runs are cold, so a scalar loop pays almost nothing.
        """
        call, items, pause = self.call, itertools.chain(iterable), _FIRST_PAUSE
        for item in items:
            earlier = call.regions
            self.at = self.quiet = self._least = 0
            yield [(item,), True]
            if call.regions > earlier or call.is_forced:
                pause = _FIRST_PAUSE
            else:
                yield [itertools.islice(items, pause), False]
                pause *= _GROWTH

    @staticmethod
    def cold_run(iterable: Iterable[Any]) -> list[list[Any]]:
        """Return all of a loop's items as one run for the cold body."""
        return [[iterable, False]]

    def follow(self, callee: Any, is_warm: bool) -> Any:
        """Return what to call in place of a callee: its twin, if it has one."""
        kind = type(callee)
        if kind is types.FunctionType:
            if not self._is_worth_following(callee, is_warm) or self._is_idle_in(callee):
                return callee
            return self.call.twin(callee, program_of(callee, self.program.package, self.call.is_forced), self)
        if kind is types.BuiltinFunctionType:
            return callee
        return through(callee, lambda each: self.follow(each, is_warm))

    def _is_worth_following(self, function: types.FunctionType, is_warm: bool) -> bool:
        """Return whether to run a function's twin, in which a region may start.

        Most helpers of a library only check their input. So the larger the array, the more are tried.
        """
        call = self.call
        if not call.is_borrowed:
            return is_followed(function, self.program.package)
        if is_users(function) or function is vars(self.function).get("__wrapped__"):
            return True
        if not is_warm or not is_followed(function, self.program.package):
            return False
        call.idle_helpers += 1
        return call.is_forced or self._size >= (call.idle_helpers - 1) * _ELEMENTS_PER_HELPER

    def _is_idle_in(self, function: types.FunctionType) -> bool:
        """Return whether a call would be recursive, and no kernel has run since the last of that function."""
        frame: TwinFrame | None = self
        is_wrapper = "__wrapped__" in vars(function)  # whose code serves all that one decorator has wrapped
        while frame and frame.earlier == self.call.regions:
            if frame.function is function or (frame.program.code is function.__code__ and not is_wrapper):
                return True
            frame = frame.caller
        return False


class ForcedFrame(TwinFrame):
    """A frame whose gates all pass."""

    IS_FORCED = True

    @staticmethod
    def large_size(elements: int, spreads: bool, *values: Any) -> int:
        return sys.maxsize


def through(callee: Any, replace: Callable[[Any], Any]) -> Any:
    """Return a method, a partial or a callable object, with the function inside it replaced."""
    kind = type(callee)
    if kind is types.MethodType:
        return types.MethodType(replace(callee.__func__), callee.__self__)
    if kind is functools.partial:
        return functools.partial(replace(callee.func), *callee.args, **callee.keywords)
    if issubclass(kind, Wrapper):
        return callee
    method = class_attribute(kind, "__call__")
    return types.MethodType(replace(method), callee) if type(method) is types.FunctionType else callee

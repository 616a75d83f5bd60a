"""Holds the state of one call of a jitted function, and of each run of a twin within that call.

`python/twin.py` shows the code that uses it. Nothing here outlives the call, so what runs as a kernel does
not depend on earlier calls.
"""

from __future__ import annotations

import collections
import functools
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..memory.lazy import cached_property
from .labels.callbacks import calls_back, with_callbacks
from .prepared import PreparedFunction, prepare
from .python.attributes import UserObject, class_attribute
from .python.callees import Wrapper, is_helper, is_user_function
from .python.gates import ENTRY_WORK, MIN_THRESHOLD
from .python.masks import indices_pay, take_selected
from .python.probes import large_size, peek, subarray
from .python.twin import LoopBody
from .regions.builder import Variant
from .regions.cupy import RealArray
from .regions.prologue import RegionInputs
from .regions.region import NOT_QUICKER
from .regions.sizes import LARGE_GRID

# Some items of a loop, and whether they are for its gated body. It is a list so that the twin can pop both,
# and so keep no item alive.
LoopBatch = list[Iterable[object] | bool]

_FIRST_UNGATED_BATCH = 8  # iterations that a loop runs with no gates, after one in which no kernel ran
_BATCH_GROWTH = 8
_ELEMENTS_PER_HELPER = 1 << 17  # over which a pass takes about twice as long as to follow an idle helper
_MAX_VARIANTS_PER_CALL = 8  # at one step, beyond which NumPy is quicker than building more


class _StepHistory:
    """A history records what one call has met at one step.

    A try that fails is mostly followed by more. So after the second in a row the next try is skipped, after
    the third the next three are, and so on, unless the gate has seen a larger array.
    """

    skips_left = 0
    next_skips = 0  # after another failure
    gate_size = 0  # at the latest failure
    retry_step = 0  # that the variant which failed has given

    def __init__(self) -> None:
        self.serials: set[int] = set()  # of the variants

    def record_failure(self, gate_size: int, retry_step: int) -> None:
        self.skips_left, self.next_skips = self.next_skips, 2 * self.next_skips + 1
        self.gate_size, self.retry_step = gate_size, retry_step


class JitCall:
    """A jit call is the state that all the frames within one call of a jitted function share."""

    is_forced = os.environ.get("TILEWISE_FORCE_KERNELS") == "1"  # whether to ignore the sizes of arrays
    regions_run = 0
    grid_bytes = 0  # of the operands of those regions whose gate has seen a `LARGE_GRID` of NumPy's
    grid_reductions = 0  # the number of such regions that reduce, which no queue would take
    wave_runs = 0  # the times that queued rounds have run in waves
    is_third_party = False  # The jitted function is a library's, and someone else has wrapped it.
    idle_helpers = 0  # of that library, which have been met since a region last ran

    @cached_property
    def histories(self) -> dict[tuple[PreparedFunction, int], _StepHistory]:
        """The history of each step, by its function and its number."""
        return collections.defaultdict(_StepHistory)

    def count_region(self, variant: Variant) -> None:
        """Take note that a variant's region has run as kernels."""
        self.regions_run += 1
        self.idle_helpers = 0

    def note_unqueued(self, code: types.CodeType, line: int, reason: str) -> None:
        """Take note of why a queue of rounds has had to run before a line."""

    def new_frame(
        self, function: types.FunctionType, prepared: PreparedFunction, caller: TwinFrame | None
    ) -> TwinFrame:
        return (ForcedFrame if self.is_forced else TwinFrame)(self, function, prepared, caller)

    def bind_twin(
        self, function: types.FunctionType, prepared: PreparedFunction, caller: TwinFrame | None
    ) -> Callable[..., Any]:
        """Return a function's twin with a new frame, for one run, or the function if it has no twin."""
        if prepared.twin is None:
            return function
        closure: tuple[types.CellType, ...] = (types.CellType(self.new_frame(function, prepared, caller)),)
        if cells := function.__closure__:
            closure = cells[: prepared.frame_cell_index] + closure + cells[prepared.frame_cell_index :]
        twin = types.FunctionType(prepared.twin, function.__globals__, None, function.__defaults__, closure)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin


class TwinFrame:
    """A frame is the state of one run of a twin."""

    # The twin has the user's globals, so it reaches all else that it needs through its frame.
    FOREVER = itertools.repeat(None)  # what a `while` loop runs over
    KEYS = np.s_
    PROBE_ERRORS = (NameError, IndexError)  # of a gate that reads an unbound name, or a key out of range
    IS_FORCED = False
    large_size = staticmethod(large_size)
    indices_pay = staticmethod(indices_pay)
    peek = staticmethod(peek)
    subarray = staticmethod(subarray)

    variables: types.FunctionType  # set by the twin: a lambda whose closure has a cell for each variable
    _gate_size = sys.maxsize  # of the array with which the latest gate has passed
    _backoff_size = 0  # An array must be larger to be worth another try. It doubles with each that fails.

    def __init__(
        self,
        call: JitCall,
        function: types.FunctionType,
        prepared: PreparedFunction,
        caller: TwinFrame | None,
    ) -> None:
        self.call = call
        self.function = function
        self.prepared = prepared
        self.caller = caller
        self.next_step = 0  # The twin skips the steps before this one, since a region has done them.
        self.retry_step = 0  # No region is tried before this step.
        self.regions_at_start = call.regions_run
        self.temporaries: dict[str, object] = {}

    def gate_passes(self, threshold: int, may_broadcast: bool, *values: object) -> bool:
        """Return whether the gate of a statement passes, given the values at its paths."""
        size = sys.maxsize if self.IS_FORCED else large_size(threshold, may_broadcast, *values)
        if size <= self._backoff_size:
            return False
        self._gate_size = size
        return True

    def leaves_to_python(self, step_number: int) -> bool:
        """Run any region that starts at a step, and return whether Python must still run the step."""
        if self._gate_size <= self._backoff_size:
            return True
        history = self.call.histories[self.prepared, step_number]
        if len(history.serials) >= _MAX_VARIANTS_PER_CALL and not self.IS_FORCED:
            return True
        if history.skips_left and self._gate_size <= history.gate_size:
            history.skips_left -= 1
            self.retry_step = history.retry_step
        else:
            variant, inputs = self.prepared.variant_for(self, step_number)
            history.serials.add(variant.serial)
            self.retry_step = variant.retry_step
            if not self.run_region(variant, inputs):
                self._backoff_size = history.skips_left = history.next_skips = 0
                return False
            if self._gate_size < sys.maxsize:  # The gate knows no size if it is forced, or on a GPU.
                history.record_failure(self._gate_size, variant.retry_step)
        self._backoff_size = min(2 * self._backoff_size or MIN_THRESHOLD, ENTRY_WORK)
        return True

    def run_region(self, variant: Variant, inputs: RegionInputs | None) -> str:
        """Run a variant's region and return "", or else return why it did not run."""
        if variant.region is None or inputs is None:
            return NOT_QUICKER
        reason = variant.region.run(self, inputs)
        if not reason:
            self.next_step = variant.next_step
            self.call.count_region(variant)
            if self._gate_size >= LARGE_GRID and not variant.region.is_on_gpu:
                self.call.grid_bytes += sum(getattr(operand, "nbytes", 0) for operand in inputs[0])
                self.call.grid_reductions += variant.region.reduces
        return reason

    def take_selected(self, array: RealArray, mask: RealArray) -> RealArray:
        """Return `array[mask]`. That counts as a region, so that a loop around it keeps its gates."""
        self.call.regions_run += 1
        return take_selected(array, mask)

    def batches(self, iterable: Iterable[object], body: LoopBody | None) -> Iterator[LoopBatch]:
        """Yield a loop's items in batches, each for its gated body or for its body as written.

        After a gated iteration in which no kernel ran, the next 8 run as written. After another such, the
        next 64 do, and so on. So a scalar loop pays almost nothing. After one that has read more than the
        cache holds, the next are queued, and the twin gets only those that it must finish.
        """
        call = self.call
        items = itertools.chain(iterable)  # which calls the user's `__iter__` only once
        if type(iterable) is not range and iterable is not self.FOREVER:
            body = None  # Its iterator may look at the arrays.
        rounds = None
        ungated_count = _FIRST_UNGATED_BATCH
        for item in items:
            regions_before, bytes_before = call.regions_run, call.grid_bytes
            reductions_before = call.grid_reductions
            self.next_step = self.retry_step = self._backoff_size = 0
            yield [(item,), True]
            if body and call.grid_bytes > bytes_before and call.grid_reductions == reductions_before:
                from .rounds import QueuedRounds  # It imports the CPU engine, which a small call never needs.

                rounds = rounds or QueuedRounds(self, self.prepared, body, call)
                if unfinished := rounds.run_after(call.grid_bytes - bytes_before, items):
                    self.retry_step = self._backoff_size = 0
                    self.next_step = unfinished.next_step
                    yield [(unfinished.item,), True]
            if call.regions_run > regions_before or call.is_forced:
                ungated_count = _FIRST_UNGATED_BATCH
            else:
                yield [itertools.islice(items, ungated_count), False]
                ungated_count *= _BATCH_GROWTH

    @staticmethod
    def one_batch(iterable: Iterable[object], body: LoopBody | None) -> list[LoopBatch]:
        """Return all of a loop's items as one batch for its body as written."""
        return [[iterable, False]]

    def follow(self, callee: UserObject, is_stepwise: bool) -> UserObject:
        """Return what to call in place of a callee: its twin if that is worth running, or else itself."""
        kind = type(callee)
        if kind is types.FunctionType:
            if not self._is_worth_following(callee, is_stepwise) or self._is_idle_recursion(callee):
                return callee
            prepared = prepare(callee, self.prepared.package, self.call.is_forced)
            return self.call.bind_twin(callee, prepared, self)
        if kind is types.BuiltinFunctionType:
            return callee
        if is_stepwise and kind is types.MethodType and calls_back(callee):
            return with_callbacks(callee, functools.partial(self.follow, is_stepwise=True))
        return with_inner_function(callee, lambda function: self.follow(function, is_stepwise))

    def _is_worth_following(self, function: types.FunctionType, is_stepwise: bool) -> bool:
        """Return whether to run a function's twin, in which a region may start.

        Most helpers of a third party's function only check their input. So the larger the array, the more of
        them are tried.
        """
        call = self.call
        if not call.is_third_party:
            return is_helper(function, self.prepared.package)
        if is_user_function(function) or function is vars(self.function).get("__wrapped__"):
            return True
        if not is_stepwise or not is_helper(function, self.prepared.package):
            return False
        call.idle_helpers += 1
        return call.is_forced or self._gate_size >= (call.idle_helpers - 1) * _ELEMENTS_PER_HELPER

    def _is_idle_recursion(self, function: types.FunctionType) -> bool:
        """Return whether a function is already running, and no region has run since it was called."""
        frame: TwinFrame | None = self
        is_wrapper = "__wrapped__" in vars(function)  # whose code serves all that one decorator has wrapped
        while frame and frame.regions_at_start == self.call.regions_run:
            if frame.function is function or (frame.prepared.code is function.__code__ and not is_wrapper):
                return True
            frame = frame.caller
        return False


class ForcedFrame(TwinFrame):
    """A forced frame passes all its gates."""

    IS_FORCED = True

    @staticmethod
    def large_size(threshold: int, may_broadcast: bool, *values: object) -> int:
        return sys.maxsize


def with_inner_function(callee: UserObject, replace: Callable[[UserObject], UserObject]) -> UserObject:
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

"""Builds the variant for a step, from the values that a frame holds there.

A *variant* is what to do at one step for all the frames that pass its guards: run a certain region, or none.
A step gets another variant for each new type, rank or outcome of a branch.

The builder traces the steps twice. The *survey* goes on until a step is declined, and records each point at
which a region could end. The second tracing stops at the best of those points, and gives the region.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...memory.errors import Error
from ...primitives.graph.node import Input
from ...primitives.graph.reporting import checks_of
from ..python.source import NoSource
from ..python.steps import Block, NameSet, Step, is_temporary
from ..python.twin import RESULT, RETURNED
from .dispatch import Dispatcher
from .epilogue import Epilogue, obstacle_to_ending, obstacle_to_queuing
from .gains import is_work
from .prologue import Prologue, PrologueFunction
from .region import FrameState, Region
from .scopes import UNBOUND, FrameScope
from .statements import Interpreter, Return
from .tracer import SourceLine, Tracer
from .values import Traced, decline

_MAX_NODES = 600  # which compile in about a second
_serials = itertools.count()


class Variant(NamedTuple):
    """A variant says what happens at a step, for the frames that its prologue accepts."""

    serial: int  # which tells it from every other
    prologue: PrologueFunction
    region: Region | None
    next_step: int  # the first step that the region leaves to Python
    retry_step: int  # the first step at which another region may start
    lines: Sequence[SourceLine]  # that the region covers
    stop_line: int  # of the step at which the survey stopped
    stop_reason: str  # why that step was declined, or "" if none was


class BuildOptions(NamedTuple):
    """These say how the variants of a function are built."""

    package: str  # of the jitted function; its other functions count as helpers
    is_forced: bool  # whether all that can be a kernel is one
    is_queued: bool  # whether the kernels are left in a queue


class _RegionEnd(NamedTuple):
    """A region could end at this point. Ends compare as tuples, and the greatest is the best."""

    work: int  # the nodes so far that spare NumPy a pass
    negated_scalars: int  # minus the nodes of rank 0 so far, which Python computes more cheaply
    step_count: int


def _reason_for(error: Exception) -> str:
    """Return what `explain` says of an error. The advice after a `;` is for users of `fuse`."""
    if isinstance(error, Error | NoSource):
        return str(error).partition(";")[0].replace("is not traced", "has no rule")
    return f"the rules met {type(error).__name__}: {error}"


class _StepTracing:
    """A tracing runs steps of one block on stand-ins, one at a time, into a graph of its own."""

    def __init__(
        self, prologue: Prologue, block: Block, steps: Sequence[Step], options: BuildOptions
    ) -> None:
        prologue.rewind()
        self.tracer = Dispatcher(prologue, options.is_forced, options.is_queued)
        self._block = block
        self._steps = steps
        self._scope = FrameScope(self.tracer)
        self._interpreter = Interpreter(self._scope, options.package)
        self.step_count = 0  # that have been traced
        self.has_returned = False  # by a `return` inside a compound statement

    def advance(self) -> None:
        """Trace the next step, or raise if it is declined."""
        try:
            self._interpreter.execute(self._steps[self.step_count].node)
        except Return as returned:
            self._scope.store(RESULT, returned.value)
            self.has_returned = True
        self.step_count += 1

    @property
    def is_over(self) -> bool:
        """Whether no step is left to trace. Python runs a `return` that is a step of its own."""
        if self.has_returned or self.step_count == len(self._steps):
            return True
        return isinstance(self._steps[self.step_count].node, ast.Return)

    def step_number_after(self, count: int) -> int:
        """Return the number of the step that follows the first `count`."""
        return self._steps[count].number if count < len(self._steps) else self._block.end

    def _live_names(self) -> NameSet:
        if self.has_returned:
            return self._block.live_at_return | {RESULT}
        if self.step_count == len(self._steps):
            return self._block.live_at_end
        return self._steps[self.step_count].live

    def _live_values(self) -> dict[str, Traced]:
        """Return the names that the region has assigned and must store, with their values."""
        live, assigned = self._live_names(), self._scope.assigned
        return {name: value for name, value in assigned.items() if name in live and value is not UNBOUND}

    def obstacle(self) -> str:
        """Return why a region cannot end after the steps so far, or "" if it can."""
        live_values = list(self._live_values().values())
        if self.tracer.is_queued and (obstacle := obstacle_to_queuing(self.tracer, live_values)):
            return obstacle
        return obstacle_to_ending(live_values)

    def finish(self) -> Region | None:
        """Return the region of the steps so far, or None if it would compute nothing."""
        live_values, variables = self._live_values(), self._scope.variables
        epilogue = Epilogue(self.tracer, list(live_values.values()))
        if not (epilogue.outputs or self.tracer.lazy_work or self.tracer.is_queued):
            return None
        dead = [name for name in variables if name in self._scope.assigned and name not in live_values]
        temporaries_at_entry = self._steps[0].live & _temporaries_in(self._steps)
        dead += temporaries_at_entry - self._live_names()
        return Region(self.tracer, epilogue, list(live_values), dead, variables)


def _temporaries_in(steps: Sequence[Step]) -> set[str]:
    names = (node for step in steps for node in ast.walk(step.node) if isinstance(node, ast.Name))
    return {node.id for node in names if is_temporary(node.id)}


def _reason_to_stop(tracer: Tracer, work: int, has_new_nodes: bool) -> str:
    """Return why the step that has just been traced must be left out after all, or "" if it may stay."""
    flow = tracer.trace.flow
    if tracer.has_small_operations and not (work or tracer.is_queued):
        return "its operands are small"
    if tracer.lazy_work and (tracer.operands.written or tracer.operands.masked_writes):
        return "Dask must copy its operands before they are written"
    if len(flow.nodes) > _MAX_NODES:
        return "the region has grown too long"
    if tracer.is_on_gpu and has_new_nodes and checks_of(flow):
        return "it would have to check values on the GPU"
    return ""


def _possible_ends(survey: _StepTracing) -> Iterator[_RegionEnd]:
    """Yield the points at which a region could end, and raise at the step that is declined."""
    flow = survey.tracer.trace.flow
    work = scalars = 0
    while not survey.is_over:
        first_new_node, lazy_work = len(flow.nodes), survey.tracer.lazy_work
        survey.advance()
        new_nodes = range(first_new_node, len(flow.nodes))
        work += sum(is_work(flow, n) for n in new_nodes) + survey.tracer.lazy_work - lazy_work
        scalars += sum(not flow.infos[n].shape and not isinstance(flow.nodes[n], Input) for n in new_nodes)
        if reason := _reason_to_stop(survey.tracer, work, bool(new_nodes)):
            survey.step_count -= 1
            decline(reason)
        if not survey.obstacle():
            yield _RegionEnd(work, -scalars, survey.step_count)


def _run_survey(survey: _StepTracing) -> tuple[list[_RegionEnd], str]:
    """Return the possible ends, the first of which is before any step, and why there are no more, or ""."""
    ends = [_RegionEnd(0, 0, 0)]
    reason = ""
    try:
        for end in _possible_ends(survey):
            ends.append(end)
    except Exception as error:  # Python will run the step, and raise if it must.
        reason = _reason_for(error)
    if not reason and ends[-1].step_count < survey.step_count:
        reason = survey.obstacle()
    return ends, reason


def _retry_step(survey: _StepTracing, ends: Sequence[_RegionEnd], stop_step: Step) -> int:
    """Return the first step at which another region is worth a try, after a survey that was cut short."""
    last_end = ends[-1].step_count
    if last_end < survey.step_count:
        # The steps since the last possible end may start a region, if need be once NumPy has made the first.
        retry_step = survey.step_number_after(max(last_end, 1))
    else:
        retry_step = stop_step.number + 1
    # A loop may be a region by itself, and so may a step that has had to wait for this region's writes.
    operands = survey.tracer.operands
    has_waited = operands.masked_writes or operands.is_step_deferred
    if max(ends).work and (isinstance(stop_step.node, ast.For) or has_waited):
        retry_step = min(retry_step, stop_step.number)
    return retry_step


def _queued_end(ends: Sequence[_RegionEnd], steps: Sequence[Step], block: Block) -> _RegionEnd:
    """Return where a queued region ends. Python runs no step between two of those, so it takes all it can.

    It ends between statements if it can. If it ended within `u[:, 0] = u[:, 1]`, the next region would be
    handed `u[:, 1]` as an array of its own, which overlaps `u` and would have to be copied.
    """
    inner_steps = {step for statement in block.statements for step in statement.steps[1:]}
    inner_counts = {count for count, step in enumerate(steps) if step in inner_steps}
    between = [end for end in ends[1:] if end.step_count not in inner_counts]
    return (between or ends)[-1]


def build_variant(frame: FrameState, block: Block, step_number: int, options: BuildOptions) -> Variant:
    """Return the variant for a frame at one of a block's steps."""
    prologue = Prologue(frame)
    steps = [step for step in block.steps if step.number >= step_number]
    try:
        with np.errstate(all="ignore"):
            return _build(prologue, block, steps, options)
    finally:
        prologue.release()


def _build(prologue: Prologue, block: Block, steps: Sequence[Step], options: BuildOptions) -> Variant:
    survey = _StepTracing(prologue, block, steps, options)
    ends, reason = _run_survey(survey)
    stop_step = steps[min(survey.step_count, len(steps) - 1)]
    retry_step = _retry_step(survey, ends, stop_step) if reason else block.end

    best_end = _queued_end(ends, steps, block) if options.is_queued else max(ends)
    tracing = _StepTracing(prologue, block, steps, options)
    region = None
    if best_end.step_count if options.is_queued else best_end.work:
        try:
            for _ in range(best_end.step_count):
                tracing.advance()
            region = tracing.finish()
        except Error as error:
            reason = _reason_for(error)
    return Variant(
        serial=next(_serials),
        prologue=prologue.compile(region.input_terms if region else []),
        region=region,
        next_step=RETURNED if tracing.has_returned else tracing.step_number_after(best_end.step_count),
        retry_step=retry_step,
        lines=list(tracing.tracer.lines),
        stop_line=stop_step.node.lineno,
        stop_reason=reason,
    )

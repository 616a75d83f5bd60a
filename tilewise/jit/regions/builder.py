"""Builds the region that starts at a step, from the values that a frame holds there.

It goes on until a step is declined, and notes each point at which a region could end. Then it goes over the
steps again, up to the best of those points.
"""

from __future__ import annotations

import ast
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...memory.errors import Error
from ...primitives.graph.node import Input
from ...primitives.graph.reporting import checks_of
from ..python.source import NoSource
from ..python.steps import Block, Step
from ..python.twin import RESULT, RETURNED
from .dispatch import Dispatcher
from .gains import is_work
from .host import Host
from .region import Region
from .results import Results, obstacle
from .scopes import UNBOUND, FrameScope
from .statements import Interpreter, Return
from .values import decline

_MOST_NODES = 600  # which compile in about a second
_serials = itertools.count()
Line = tuple[types.CodeType, int]


class Variant(NamedTuple):
    """What happens at a step, for the frames that `replay` accepts."""

    serial: int  # which tells it from every other
    replay: Callable[[Any], list[Any] | None]
    region: Region | None
    end: int  # the first step that the region leaves to Python
    retry: int  # the first step at which another region may start
    lines: Sequence[Line]  # that the region covers
    stop: tuple[int, str]  # the line of the step that was declined, and why


class _RegionEnd(NamedTuple):
    """A point at which a region could end. The greatest is the best."""

    work: int  # nodes that spare NumPy a pass
    fewer_scalars: int  # less the nodes after the last of those, which Python computes more cheaply
    steps: int


def _reason(error: Exception) -> str:
    if isinstance(error, Error | NoSource):
        return str(error).partition(";")[0].replace("is not traced", "has no rule")
    return f"the rules met {type(error).__name__}: {error}"


class _Pass:
    """One run of the builder over some steps."""

    def __init__(
        self, host: Host, block: Block, steps: Sequence[Step], package: str, is_forced: bool
    ) -> None:
        host.rewind()
        self.tracer, self._block, self._steps = Dispatcher(host, is_forced), block, steps
        self.scope = FrameScope(self.tracer)
        self._interpreter = Interpreter(self.scope, package)
        self.done, self.has_returned = 0, False

    def advance(self) -> None:
        try:
            self._interpreter.execute(self._steps[self.done].node)
        except Return as returned:
            self.scope.store(RESULT, returned.value)
            self.has_returned = True
        self.done += 1

    @property
    def is_over(self) -> bool:
        return (
            self.has_returned
            or self.done == len(self._steps)
            or isinstance(self._steps[self.done].node, ast.Return)
        )

    @property
    def live(self) -> frozenset[str]:
        if self.has_returned:
            return self._block.live_at_return | {RESULT}
        return self._steps[self.done].live if self.done < len(self._steps) else self._block.live_at_end

    @property
    def kept(self) -> dict[str, Any]:
        """The names that the region has assigned and must store, with their values."""
        live, assigned = self.live, self.scope.assigned
        return {name: value for name, value in assigned.items() if name in live and value is not UNBOUND}

    def region(self, temporaries: Sequence[str]) -> Region | None:
        kept = self.kept
        results = Results(self.tracer, list(kept.values()))
        if not results.outputs:
            return None
        dead = [name for name in self.scope.variables if name in self.scope.assigned and name not in kept]
        dead += [name for name in temporaries if name not in self.live]
        return Region(self.tracer, results, list(kept), dead, self.scope.variables)


def _cuts(survey: _Pass) -> Iterator[_RegionEnd]:
    """Yield the points at which a region could end, and raise at the step that is declined."""
    tracer, flow = survey.tracer, survey.tracer.trace.flow
    work = scalars = 0
    while not survey.is_over:
        start = len(flow.nodes)
        survey.advance()
        added = range(start, len(flow.nodes))
        work += sum(is_work(flow, number) for number in added)
        scalars += sum(not flow.infos[n].shape and not isinstance(flow.nodes[n], Input) for n in added)
        problem = ""
        if tracer.small_operations and not work:
            problem = "its operands are small"
        elif len(flow.nodes) > _MOST_NODES:
            problem = "the region has grown too long"
        elif tracer.is_on_gpu and added and checks_of(flow):
            problem = "it would have to check values on the GPU"
        if problem:
            survey.done -= 1
            decline(problem)
        if not obstacle(list(survey.kept.values())):
            yield _RegionEnd(work, -scalars, survey.done)


def build(frame: Any, block: Block, number: int, package: str, is_forced: bool) -> Variant:
    """Return what to do at the step of a block that has this number."""
    host = Host(frame)
    try:
        with np.errstate(all="ignore"):
            return _build(
                host, block, [step for step in block.steps if step.number >= number], package, is_forced
            )
    finally:
        host.release()


def _build(host: Host, block: Block, steps: Sequence[Step], package: str, is_forced: bool) -> Variant:
    def number_after(count: int) -> int:
        return steps[count].number if count < len(steps) else block.end

    survey, cuts, reason = _Pass(host, block, steps, package, is_forced), [_RegionEnd(0, 0, 0)], ""
    try:
        for cut in _cuts(survey):
            cuts.append(cut)
    except Exception as error:  # Python will run the step, and raise if it must
        reason = _reason(error)
    last = cuts[-1].steps
    if last < survey.done and not reason:
        reason = obstacle(list(survey.kept.values()))
    stop = min(survey.done, len(steps) - 1)
    retry = number_after(last) if 0 < last < survey.done else steps[stop].number + 1
    if not reason:
        retry = block.end
    elif max(cuts).work and isinstance(steps[stop].node, ast.For):  # which may be a region by itself
        retry = min(retry, steps[stop].number)
    best, region, final = max(cuts), None, _Pass(host, block, steps, package, is_forced)
    if best.work:
        try:
            for _ in range(best.steps):
                final.advance()
            region = final.region([name for name in steps[0].live if name in _consumed(steps)])
        except Error as error:
            reason = _reason(error)
    end = RETURNED if final.has_returned else number_after(best.steps)
    replay = host.replay(region.wanted if region else [])
    return Variant(
        next(_serials),
        replay,
        region,
        end,
        retry,
        list(final.tracer.lines),
        (steps[stop].node.lineno, reason),
    )


def _consumed(steps: Sequence[Step]) -> set[str]:
    """Return the temporaries that some steps read."""
    names = (node for step in steps for node in ast.walk(step.node) if isinstance(node, ast.Name))
    return {node.id for node in names if node.id.startswith("~")}

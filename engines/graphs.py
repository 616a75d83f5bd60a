"""Compiles a dataflow, so that a value that fails one of its checks raises an error on every engine.

A GPU cannot look before it writes without making the call wait. Its kernels test the values as they use them,
and report to the engine, which raises later. The CPU looks first, in a pass of its own, so that it raises
while nothing is written. But it tests for overflow as a GPU does where the call makes the results itself,
which keeps ordinary arithmetic on 64-bit integers to one pass.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..memory.desc import MemoryDesc
from ..memory.symbolic import later
from ..primitives.graph.dataflow import Dataflow, live_nodes
from ..primitives.graph.exactness import with_exact_integers
from ..primitives.graph.node import RangeLimit
from ..primitives.graph.overflows import AssertNoOverflow
from ..primitives.graph.reporting import RangeCheck, checks_of, with_reports
from ..primitives.graph.rewritten import RewrittenGraph
from ..primitives.planning import planner
from ..primitives.planning.plan import Plan, ScalarArgument, Stage
from .backend import Backend
from .executable import Executable
from .launcher import Launcher
from .prepass import deferred_prepass, prepass
from .streams import Stream

_UNREAD = ctypes.c_uint64()  # where the CPU's kernels report after a pass has already looked
SuppliedWords = tuple[tuple[int, int], ...]  # places among a stage's arguments, and the word for each
Planning = Callable[[Dataflow, Sequence[tuple[int, MemoryDesc]]], Plan]


class _Reporting(Launcher):
    """A stage that takes some words that are the same for every call: an address, bounds and codes."""

    def __init__(self, launcher: Launcher, words: SuppliedWords) -> None:
        self.name, self._launcher = launcher.name, launcher
        self._words = [(place, word % 2**64) for place, word in words]

    def _completed(self, words: Sequence[Any]) -> list[Any]:
        completed = list(words)
        for place, word in self._words:
            completed[place] = word
        return completed

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        self._launcher.launch(self._completed(words), stream)

    def bind(self, words: Sequence[Any]) -> Callable[[Stream], None]:
        return self._launcher.bind(self._completed(words))

    def source(self, stage: Stage) -> str:
        return self._launcher.source(stage)


class _Confirming(_Reporting):
    """A stage on the CPU that reports to a word of the call's own. The call's inputs follow its arguments.

    A spare lane may report too, so a report only starts the pass that looks at those inputs, and may raise.
    """

    def __init__(
        self, launcher: Launcher, words: SuppliedWords, address: int, count: int, look: Launcher
    ) -> None:
        super().__init__(launcher, words)
        self._address, self._count, self._look = address, count, look

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        own, tag = self._completed(words[: self._count]), ctypes.c_uint64()
        own[self._address] = ctypes.addressof(tag)
        self._launcher.launch(own, stream)
        if tag.value:
            self._look.launch(words[self._count :], stream)

    def bind(self, words: Sequence[Any]) -> Callable[[Stream], None]:
        return functools.partial(self.launch, words)


class _ReportingPlan(NamedTuple):
    """A plan whose reporting stages take numbers that no caller passes."""

    plan: Plan
    limits: Sequence[RangeLimit]
    supplied: dict[int, int]  # for each argument that is such a number, its place in `_numbers`


def _plan(graph: RewrittenGraph, planning: Planning) -> Plan:
    """Plan a graph, and name each stage's last node as the caller's own graph does."""
    plan = planning(graph.flow, graph.outputs)
    return plan._replace(stages=tuple(each._replace(node=graph.origins[each.node]) for each in plan.stages))


def _plan_with_reports(
    graph: RewrittenGraph, checks: Sequence[RangeCheck], planning: Planning, fatal: bool = False
) -> _ReportingPlan:
    """Plan the graph with its reports, and then leave it the inputs and outputs of the graph without."""
    reporting, limits = with_reports(graph, checks, fatal)
    plan, given, outputs = _plan(reporting, planning), len(graph.flow.inputs), len(graph.outputs)
    added = plan.inputs - given

    def renumbered(arg: int) -> int:
        return arg if arg < given else arg - added

    args, supplied = [*plan.args[:given], *plan.args[plan.inputs :]], {}
    for number, arg in enumerate(args):
        if isinstance(arg, ScalarArgument) and arg.source >= given:
            args[number], supplied[number] = arg.dtype, arg.source - given
    stages = tuple(stage._replace(args=tuple(map(renumbered, stage.args))) for stage in plan.stages)
    pairs = ((source, renumbered(target)) for source, target in plan.in_place)
    in_place = frozenset(pair for pair in pairs if pair[1] < given + outputs)
    return _ReportingPlan(Plan(tuple(args), given, outputs, stages, in_place), limits, supplied)


def _numbers(address: int, limits: Sequence[RangeLimit], code_of: Callable[[Any], int]) -> list[int]:
    """Return the inputs that `with_reports` has added to a graph."""
    return [address, *(number for each in limits for number in (each.low, each.high, code_of(each.error)))]


def _words(stage: Stage, supplied: dict[int, int], numbers: Sequence[int]) -> SuppliedWords:
    return tuple((place, numbers[supplied[arg]]) for place, arg in enumerate(stage.args) if arg in supplied)


def _supplying(executable: Executable, supplied: dict[int, int], numbers: Sequence[int]) -> Executable:
    launchers = []
    for launcher, stage in zip(executable.launchers, executable.plan.stages, strict=True):
        words = _words(stage, supplied, numbers)
        launchers.append(later(_Reporting, launcher, words) if words else launcher)
    return executable._replace(launchers=launchers)


def _confirming(
    executable: Executable, supplied: dict[int, int], numbers: Sequence[int], look: Launcher
) -> Executable:
    plan, launchers, stages = executable.plan, [], []
    for launcher, stage in zip(executable.launchers, plan.stages, strict=True):
        if words := _words(stage, supplied, numbers):
            address = [supplied.get(arg) for arg in stage.args].index(0)
            launcher = later(_Confirming, launcher, words, address, len(stage.args), look)
            stage = stage._replace(args=(*stage.args, *range(plan.inputs)))
        launchers.append(launcher)
        stages.append(stage)
    return executable._replace(plan=plan._replace(stages=tuple(stages)), launchers=launchers)


def _for_a_gpu(
    graph: RewrittenGraph,
    checks: Sequence[RangeCheck],
    planning: Planning,
    engine: Backend,
    label: str,
    fatal: bool,
) -> Executable:
    """A spare thread reads the last element again, so no output may lie on what a tested value comes from."""
    (plan, limits, supplied), flow = _plan_with_reports(graph, checks, planning, fatal), graph.flow
    tested, inputs = set(live_nodes(flow, [check.tested for check in checks])), list(flow.inputs)
    in_place = frozenset(pair for pair in plan.in_place if inputs[pair[0]] not in tested)
    numbers = _numbers(engine.reports.address, limits, engine.reports.code_of)
    return _supplying(engine.generate(plan._replace(in_place=in_place), label), supplied, numbers)


def _for_the_cpu(
    graph: RewrittenGraph, checks: Sequence[RangeCheck], planning: Planning, engine: Backend, label: str
) -> Executable:
    flow = graph.flow
    overflows = [check for check in checks if isinstance(flow.nodes[check.node], AssertNoOverflow)]
    others = [check for check in checks if not isinstance(flow.nodes[check.node], AssertNoOverflow)]
    first = prepass(flow, others, engine) if others else None
    if not overflows:
        return engine.generate(_plan(graph, planning), label)._replace(check=first)
    plan, limits, supplied = _plan_with_reports(graph, overflows, planning)
    executable, whole = engine.generate(plan, label), deferred_prepass(flow, engine)
    numbers = _numbers(ctypes.addressof(_UNREAD), limits, lambda error: 1)
    quicker = _confirming(executable, supplied, numbers, whole)._replace(check=first)
    return _supplying(executable, supplied, numbers)._replace(check=whole, for_new_results=quicker)


def compile_graph(
    flow: Dataflow,
    outputs: Sequence[tuple[int, MemoryDesc]],
    engine: Backend,
    label: str,
    fatal: bool = False,
    updates: Mapping[int, int] = {},
) -> Executable:
    """Return what computes these values of a graph, and checks every `RangeLimit` of its nodes.

    With `fatal`, a check that fails on CUDA is a device-side assert, which any library's next wait raises.
    For `updates`, see `planner.plan`.
    """
    planning = functools.partial(planner.plan, machine=engine.machine, updates=updates)
    graph = with_exact_integers(flow, outputs)
    checks = [check for check in checks_of(graph.flow) if check.limit.on_gpus or not engine.asynchronous]
    if not checks:
        return engine.generate(_plan(graph, planning), label)
    if engine.asynchronous:
        return _for_a_gpu(graph, checks, planning, engine, label, fatal)
    return _for_the_cpu(graph, checks, planning, engine, label)

"""Compiles a dataflow, so that a value that fails one of its range checks raises an error on every engine.

A **check** says that some integers, such as a gather's indices, lie in a range. It is tested in two ways:

- A **prepass** (`prepass.py`) reads the values before any kernel runs, and raises while nothing is written.
- With **reports**, the kernels test the values as they use them, and store a tag at a given address if one
  fails. That address, and the bounds and error code of each limit, are extra inputs that no caller passes.

A GPU cannot run a prepass without making the call wait, so it reports to the engine, which raises later. The
CPU runs a prepass. But where the call allocates the results itself, it tests overflows and indices with
reports too, which keeps arithmetic on 64-bit integers, and lookups, to one reading of the data.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..memory.desc import MemoryDesc
from ..memory.symbolic import call_on_replay
from ..primitives.graph.dataflow import Dataflow, live_nodes
from ..primitives.graph.lookups import Take
from ..primitives.graph.node import RangeLimit
from ..primitives.graph.overflows import AssertNoOverflow
from ..primitives.graph.reporting import RangeCheck, checks_of, with_reports
from ..primitives.graph.rewritten import RewrittenGraph
from ..primitives.graph.scatters import IndexedWrite
from ..primitives.planning import planner
from ..primitives.planning.plan import Plan, ScalarArgument, Stage
from ..primitives.planning.rewrites import plannable
from .backend import Backend
from .executable import Executable
from .launcher import Launcher
from .prepass import deferred_prepass, prepass
from .streams import Stream

_IGNORED_REPORT = ctypes.c_uint64()  # where the CPU's kernels report once a prepass has tested their inputs
_ADDRESS_INPUT = 0  # The address is the first of the extra inputs.
_MANY_INDICES, _SHORT_ENTRY = 1 << 12, 8  # A prepass over fewer, or for longer entries, costs little.

ExtraWords = tuple[tuple[int, int], ...]  # places among a stage's arguments, and the word for each
Planner = Callable[[Dataflow, Sequence[tuple[int, MemoryDesc]]], Plan]


class _ReportingLauncher(Launcher):
    """Launches a stage that reports, with the words of its extra inputs filled in."""

    def __init__(self, launcher: Launcher, extra_words: ExtraWords) -> None:
        self.name = launcher.name
        self._launcher = launcher
        self._extra_words = [(place, word % 2**64) for place, word in extra_words]  # as unsigned bits

    def _filled_in(self, words: Sequence[Any]) -> list[Any]:
        filled = list(words)
        for place, word in self._extra_words:
            filled[place] = word
        return filled

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        self._launcher.launch(self._filled_in(words), stream)

    def bind(self, words: Sequence[Any]) -> Callable[[Stream], None]:
        return self._launcher.bind(self._filled_in(words))

    def source(self, stage: Stage) -> str:
        return self._launcher.source(stage)


class _ConfirmingLauncher(_ReportingLauncher):
    """Launches a reporting stage on the CPU, and runs the prepass afterwards if the stage has reported.

    A spare lane may report too, so only the prepass can tell whether to raise. Its words, which are the
    call's inputs, follow the stage's own. Each launch has its own place to report to.
    """

    def __init__(
        self,
        launcher: Launcher,
        extra_words: ExtraWords,
        address_place: int,
        arg_count: int,
        confirm: Launcher,
    ) -> None:
        super().__init__(launcher, extra_words)
        self._address_place = address_place
        self._arg_count = arg_count
        self._confirm = confirm

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        tag = ctypes.c_uint64()
        stage_words = self._filled_in(words[: self._arg_count])
        stage_words[self._address_place] = ctypes.addressof(tag)
        self._launcher.launch(stage_words, stream)
        if tag.value:
            self._confirm.launch(words[self._arg_count :], stream)

    def bind(self, words: Sequence[Any]) -> Callable[[Stream], None]:
        return functools.partial(self.launch, words)


class _ReportingPlan(NamedTuple):
    """A plan that has the inputs and outputs of the caller's graph, but whose stages take extra inputs."""

    plan: Plan
    limits: Sequence[RangeLimit]
    extra_args: dict[int, int]  # for each argument that is an extra input, its index in `_extra_inputs`


def _plan(graph: RewrittenGraph, make_plan: Planner) -> Plan:
    """Plan a graph, and number each stage's last node as the caller's own graph does."""
    plan = make_plan(graph.flow, graph.outputs)
    return plan._replace(
        stages=tuple(stage._replace(node=graph.origins[stage.node]) for stage in plan.stages)
    )


def _plan_with_reports(
    graph: RewrittenGraph, checks: Sequence[RangeCheck], make_plan: Planner, fatal: bool = False
) -> _ReportingPlan:
    """Plan a graph with reports for these checks, and then hide the inputs and outputs that those add.

    The extra inputs leave the plan's inputs, so later arguments move down. Extra outputs become temporaries.
    """
    reporting_graph, limits = with_reports(graph, checks, fatal)
    plan = _plan(reporting_graph, make_plan)
    inputs, outputs = len(graph.flow.inputs), len(graph.outputs)
    extra_count = plan.inputs - inputs

    def renumbered(arg: int) -> int:
        return arg if arg < inputs else arg - extra_count

    args = [*plan.args[:inputs], *plan.args[plan.inputs :]]
    extra_args = {}
    for number, arg in enumerate(args):
        if isinstance(arg, ScalarArgument) and arg.source >= inputs:
            args[number] = arg.dtype  # so that the executable does not look for it among the call's words
            extra_args[number] = arg.source - inputs
    stages = tuple(stage._replace(args=tuple(map(renumbered, stage.args))) for stage in plan.stages)
    pairs = ((source, renumbered(target)) for source, target in plan.in_place)
    in_place = frozenset((source, target) for source, target in pairs if target < inputs + outputs)
    return _ReportingPlan(Plan(tuple(args), inputs, outputs, stages, in_place), limits, extra_args)


def _extra_inputs(address: int, limits: Sequence[RangeLimit], code_of: Callable[[Any], int]) -> list[int]:
    """Return the values of the inputs that `with_reports` has added to a graph."""
    values = [address]
    for limit in limits:
        values += limit.low, limit.high, code_of(limit.error)
    return values


def _extra_words(stage: Stage, extra_args: dict[int, int], values: Sequence[int]) -> ExtraWords:
    return tuple(
        (place, values[extra_args[arg]]) for place, arg in enumerate(stage.args) if arg in extra_args
    )


def _with_extra_inputs(
    executable: Executable, extra_args: dict[int, int], values: Sequence[int]
) -> Executable:
    """Return an executable whose reporting stages are given the values of their extra inputs."""
    launchers = []
    for launcher, stage in zip(executable.launchers, executable.plan.stages, strict=True):
        words = _extra_words(stage, extra_args, values)
        launchers.append(call_on_replay(_ReportingLauncher, launcher, words) if words else launcher)
    return executable._replace(launchers=launchers)


def _with_confirmation(
    executable: Executable, extra_args: dict[int, int], values: Sequence[int], confirm: Launcher
) -> Executable:
    """Do as `_with_extra_inputs` does, and make each stage that has reported launch `confirm`."""
    plan = executable.plan
    launchers, stages = [], []
    for launcher, stage in zip(executable.launchers, plan.stages, strict=True):
        if words := _extra_words(stage, extra_args, values):
            address_place = [extra_args.get(arg) for arg in stage.args].index(_ADDRESS_INPUT)
            launcher = call_on_replay(
                _ConfirmingLauncher, launcher, words, address_place, len(stage.args), confirm
            )
            stage = stage._replace(args=(*stage.args, *range(plan.inputs)))
        launchers.append(launcher)
        stages.append(stage)
    return executable._replace(plan=plan._replace(stages=tuple(stages)), launchers=launchers)


def _compile_for_gpu(
    graph: RewrittenGraph,
    checks: Sequence[RangeCheck],
    make_plan: Planner,
    engine: Backend,
    label: str,
    fatal: bool,
) -> Executable:
    """Return an executable that reports every failed check to the engine."""
    plan, limits, extra_args = _plan_with_reports(graph, checks, make_plan, fatal)
    # A spare thread reads the last element again, so no output may overwrite what a tested value comes from.
    tested_nodes = set(live_nodes(graph.flow, [check.tested for check in checks]))
    input_nodes = list(graph.flow.inputs)
    in_place = frozenset(
        (source, target) for source, target in plan.in_place if input_nodes[source] not in tested_nodes
    )
    values = _extra_inputs(engine.reports.address, limits, engine.reports.code_of)
    return _with_extra_inputs(engine.generate(plan._replace(in_place=in_place), label), extra_args, values)


def _is_worth_reporting(flow: Dataflow, check: RangeCheck) -> bool:
    """Return whether a prepass for a check would add much to the work, and kernels are safe without one."""
    node, info = flow.nodes[check.node], flow.infos[check.node]
    if not isinstance(node, Take | IndexedWrite):
        return isinstance(node, AssertNoOverflow)
    indices = math.prod(flow.infos[check.tested].shape)
    elements = math.prod(info.domain.shape if info.domain else info.shape)
    return indices >= _MANY_INDICES and indices * _SHORT_ENTRY >= elements


def _compile_for_cpu(
    graph: RewrittenGraph, checks: Sequence[RangeCheck], make_plan: Planner, engine: Backend, label: str
) -> Executable:
    """Return an executable with a prepass. Its form for new results leaves the reported checks out of that.

    Both forms run the same kernels.
    """
    flow = graph.flow
    reported = [check for check in checks if _is_worth_reporting(flow, check)]
    others = [check for check in checks if check not in reported]
    partial_prepass = prepass(flow, others, engine) if others else None
    if not reported:
        return engine.generate(_plan(graph, make_plan), label)._replace(check=partial_prepass)
    plan, limits, extra_args = _plan_with_reports(graph, reported, make_plan)
    executable = engine.generate(plan, label)
    full_prepass = deferred_prepass(flow, engine)
    values = _extra_inputs(ctypes.addressof(_IGNORED_REPORT), limits, lambda error: 1)
    checks_after = _with_confirmation(executable, extra_args, values, full_prepass)
    checks_before = _with_extra_inputs(executable, extra_args, values)
    return checks_before._replace(
        check=full_prepass, for_new_results=checks_after._replace(check=partial_prepass)
    )


def _ready_to_plan(
    flow: Dataflow, outputs: Sequence[tuple[int, MemoryDesc]], engine: Backend, updates: Mapping[int, int]
) -> tuple[RewrittenGraph, list[RangeCheck], Planner]:
    """Return a graph as it is rewritten for an engine, the checks that the engine makes, and its planner."""
    graph = plannable(flow, outputs, engine.machine)
    checks = [check for check in checks_of(graph.flow) if check.limit.on_gpus or not engine.asynchronous]
    return graph, checks, functools.partial(planner.plan, machine=engine.machine, updates=updates)


def compile_graph(
    flow: Dataflow,
    outputs: Sequence[tuple[int, MemoryDesc]],
    engine: Backend,
    label: str,
    fatal: bool = False,
    updates: Mapping[int, int] = {},
) -> Executable:
    """Return an executable that computes these values of a graph, and checks every `RangeLimit` of its nodes.

    With `fatal`, a check that fails on CUDA is a device-side assert, which any library's next wait raises.
    For `updates`, see `planner.plan`.
    """
    graph, checks, make_plan = _ready_to_plan(flow, outputs, engine, updates)
    if not checks:
        return engine.generate(_plan(graph, make_plan), label)
    if engine.asynchronous:
        return _compile_for_gpu(graph, checks, make_plan, engine, label, fatal)
    return _compile_for_cpu(graph, checks, make_plan, engine, label)


def plan_for_gpu(
    flow: Dataflow,
    outputs: Sequence[tuple[int, MemoryDesc]],
    engine: Backend,
    fatal: bool = False,
    updates: Mapping[int, int] = {},
) -> Plan:
    """Return the plan whose kernels `compile_graph` would compile for a GPU, given the same arguments."""
    graph, checks, make_plan = _ready_to_plan(flow, outputs, engine, updates)
    return _plan_with_reports(graph, checks, make_plan, fatal).plan if checks else _plan(graph, make_plan)

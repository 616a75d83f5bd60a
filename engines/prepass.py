"""The prepass, in which the CPU tests the values that a graph checks before any of its kernels writes.

It is a graph of its own, which reduces each tested value to its minimum and maximum.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..memory.desc import MemoryDesc
from ..memory.dtypes import S64
from ..memory.symbolic import call_on_replay
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.node import InputSpec, RangeLimit
from ..primitives.graph.pointwise import Convert
from ..primitives.graph.reductions import Reduce
from ..primitives.graph.reporting import RangeCheck, checks_of
from ..primitives.planning import planner
from .backend import Backend
from .executable import Launch, as_launch
from .launcher import Launcher
from .streams import Stream


class _Prepass(Launcher):
    """`find_extremes` takes the graph's inputs, and writes a minimum and a maximum in s64 for each limit."""

    def __init__(self, find_extremes: Launch, limits: Sequence[RangeLimit]) -> None:
        self._find_extremes = find_extremes
        self._limits = limits

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        extremes = np.empty((len(self._limits), 2), np.int64)
        start = extremes.ctypes.data
        addresses = range(start, start + extremes.nbytes, extremes.itemsize)
        self._find_extremes([*words, *addresses], stream)
        for limit, (least, greatest) in zip(self._limits, extremes.tolist(), strict=True):
            if least < limit.low:
                raise limit.error(least, limit.high)
            if greatest > limit.high:
                raise limit.error(greatest, limit.high)


def prepass(flow: Dataflow, checks: Sequence[RangeCheck], engine: Backend) -> Launcher:
    """Return a launcher that takes the graph's inputs, and raises the error of the first check that fails."""
    flow = copy.copy(flow)
    outputs = []
    for check in checks:
        tested = check.tested
        info = flow.infos[tested]
        if info.is_scalar:  # Only a tensor can be reduced.
            tested = flow.append(Convert(dtype=info.compute_type), tested)
        for reduction in ("min", "max"):
            outputs.append((flow.append(Reduce(reduction), tested), MemoryDesc((), S64)))
    find_extremes = engine.generate(planner.plan(flow, outputs), "")
    return call_on_replay(_Prepass, as_launch(find_extremes), [check.limit for check in checks])


class _DeferredPrepass(Launcher):
    def __init__(self, bare_flow: Dataflow, specs: Sequence[InputSpec], engine: Backend) -> None:
        self._bare_flow = bare_flow
        self._specs = specs
        self._engine = engine

    @functools.cached_property
    def _prepass(self) -> Launcher:
        flow = self._bare_flow.with_inputs(self._specs)
        return prepass(flow, checks_of(flow), self._engine)

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        self._prepass.launch(words, stream)


def deferred_prepass(flow: Dataflow, engine: Backend) -> Launcher:
    """Return the prepass for all of a graph's checks, which is compiled only if it is ever launched."""
    bare_flow = Dataflow()  # It has no infos, whose sizes would keep a recording's tape alive.
    bare_flow.nodes, bare_flow.sources = flow.nodes, flow.sources
    return call_on_replay(_DeferredPrepass, bare_flow, tuple(flow.inputs.values()), engine)

"""The pass in which the CPU looks at what a graph checks, before any of its kernels writes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..memory.desc import MemoryDesc
from ..memory.dtypes import S64
from ..memory.symbolic import later
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.node import RangeLimit, Spec
from ..primitives.graph.pointwise import Convert
from ..primitives.graph.reductions import Reduce
from ..primitives.graph.reporting import RangeCheck, checks_of
from ..primitives.planning import planner
from .backend import Backend
from .executable import Launch, runner
from .launcher import Launcher
from .streams import Stream


class _Prepass(Launcher):
    """`find` writes the least and the greatest value that each limit applies to."""

    def __init__(self, find: Launch, limits: Sequence[RangeLimit]) -> None:
        self._find, self._limits = find, limits

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        found = np.empty((len(self._limits), 2), np.int64)
        start = found.ctypes.data
        self._find([*words, *range(start, start + found.nbytes, 8)], stream)
        for limit, (least, greatest) in zip(self._limits, found.tolist(), strict=True):
            if least < limit.low or greatest > limit.high:
                raise limit.error(least if least < limit.low else greatest, limit.high)


def prepass(flow: Dataflow, checks: Sequence[RangeCheck], engine: Backend) -> Launcher:
    """Return a launcher that takes the graph's inputs, and raises the error of the first check that fails."""
    flow, ends = copy.copy(flow), list[int]()
    for check in checks:
        info = flow.infos[check.tested]
        tensor = (
            flow.append(Convert(dtype=info.compute_type), check.tested) if info.is_scalar else check.tested
        )
        ends += (flow.append(Reduce(name), tensor) for name in ("min", "max"))
    find = engine.generate(planner.plan(flow, [(end, MemoryDesc((), S64)) for end in ends]), "")
    return later(_Prepass, runner(find), [check.limit for check in checks])


class _Deferred(Launcher):
    def __init__(self, nodes: Dataflow, specs: Sequence[Spec], engine: Backend) -> None:
        self._nodes, self._specs, self._engine = nodes, specs, engine

    @functools.cached_property
    def _prepass(self) -> Launcher:
        flow = self._nodes.with_inputs(self._specs)
        return prepass(flow, checks_of(flow), self._engine)

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        self._prepass.launch(words, stream)


def deferred_prepass(flow: Dataflow, engine: Backend) -> Launcher:
    """Return the pass over all of a graph's checks, which is compiled only if it is ever launched."""
    nodes = Dataflow()  # without the infos, whose sizes would keep a recording's tape alive
    nodes.nodes, nodes.sources = flow.nodes, flow.sources
    return later(_Deferred, nodes, tuple(flow.inputs.values()), engine)

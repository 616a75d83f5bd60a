"""Compiles a dataflow, with a pass before it that finds an index out of range while nothing is written."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..memory.desc import MemoryDesc
from ..memory.dtypes import S64
from ..memory.symbolic import later
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.node import Limit
from ..primitives.graph.pointwise import Move
from ..primitives.graph.reductions import Reduce
from ..primitives.planning import planner
from .backend import Backend
from .executable import Executable, Launch, runner
from .launcher import Launcher
from .streams import Stream


class _Check(Launcher):
    """`find` writes the least and the greatest value that each limit applies to."""

    def __init__(self, find: Launch, limits: Sequence[Limit]) -> None:
        self._find, self._limits = find, limits

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        found = np.empty((len(self._limits), 2), np.int64)
        start = found.ctypes.data
        self._find([*words, *range(start, start + found.nbytes, 8)], stream)
        for (_, low, high, error), (least, greatest) in zip(self._limits, found.tolist(), strict=True):
            if least < low or greatest > high:
                raise error(least if least < low else greatest, low, high)


def _check(flow: Dataflow, engine: Backend) -> Launcher | None:
    pending = [
        (sources[limit.source], limit)
        for node, sources in zip(flow.nodes, flow.sources, strict=True)
        for limit in node.limits([flow.infos[source] for source in sources])
    ]
    flow, ends, limits = copy.copy(flow), list[int](), []
    for source, limit in dict.fromkeys(pending):
        info = flow.infos[source]
        least, greatest = info.held.bounds
        if 0 not in info.shape and (least < limit.low or greatest > limit.high):
            tensor = flow.add(Move(dtype=info.held), source) if info.is_scalar else source
            ends += (flow.add(Reduce(name), tensor) for name in ("min", "max"))
            limits.append(limit)
    if not limits:
        return None
    find = engine.generate(planner.plan(flow, [(end, MemoryDesc((), S64)) for end in ends]), "")
    return later(_Check, runner(find), limits)


def compile_graph(
    flow: Dataflow, outputs: Sequence[tuple[int, MemoryDesc]], engine: Backend, label: str
) -> Executable:
    """An engine that queues its work could not tell of a bad index without waiting, and does not look."""
    executable = engine.generate(planner.plan(flow, outputs), label)
    return executable if engine.asynchronous else executable._replace(check=_check(flow, engine))

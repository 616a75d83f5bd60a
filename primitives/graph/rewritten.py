"""The result of a pass that rewrites a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...memory.desc import MemoryDesc
from .dataflow import Dataflow

# The values that a graph writes: the number of each, and the descriptor of the memory that it goes to.
GraphOutputs = Sequence[tuple[int, MemoryDesc]]


class RewrittenGraph(NamedTuple):
    """A graph that is planned in place of the caller's, with its outputs."""

    flow: Dataflow
    outputs: GraphOutputs
    # For each value, the number of the value in the caller's graph that it was added for. Stages are
    # reported under those numbers.
    origins: Sequence[int]


def extend_origins(origins: list[int], flow: Dataflow, origin: int) -> None:
    """Give this origin to each value of a new graph that has none yet."""
    origins.extend([origin] * (len(flow.nodes) - len(origins)))

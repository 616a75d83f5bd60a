"""What a pass over a graph gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...memory.desc import MemoryDesc
from .dataflow import Dataflow


class RewrittenGraph(NamedTuple):
    """A graph that stands for the caller's, and the values to write."""

    flow: Dataflow
    outputs: Sequence[tuple[int, MemoryDesc]]
    origins: Sequence[int]  # for each node, the one of the caller's graph that it serves

"""The rewrites that turn a front end's graph into one that the planner takes."""

from __future__ import annotations

from ..graph.dataflow import Dataflow
from ..graph.exactness import with_exact_integers
from ..graph.rewritten import GraphOutputs, RewrittenGraph
from .cost import Machine
from .early_lookups import with_early_lookups
from .pixel_lookups import with_pixel_lookups
from .scatters import with_indexed_writes
from .spatial import with_bands


def plannable(flow: Dataflow, outputs: GraphOutputs, machine: Machine) -> RewrittenGraph:
    """Return a graph with the same inputs and results, in which every node is one that can be placed."""
    graph = with_bands(with_exact_integers(flow, outputs), machine)
    return with_pixel_lookups(with_indexed_writes(with_early_lookups(graph), machine))

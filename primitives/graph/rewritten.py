"""The result of a pass that rewrites a graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ...memory.desc import MemoryDesc
from .dataflow import Dataflow
from .node import Input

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


def with_replacements(
    graph: RewrittenGraph, numbers: Collection[int], add: Callable[[Dataflow, int, Sequence[int]], int]
) -> RewrittenGraph:
    """Return a copy of a graph in which the values `numbers` are made by `add(flow, number, sources)`."""
    if not numbers:
        return graph
    old, flow = graph.flow, Dataflow()
    new_numbers: list[int] = []
    origins: list[int] = []
    for number, node in enumerate(old.nodes):
        sources = [new_numbers[source] for source in old.sources[number]]
        if isinstance(node, Input):
            new_numbers.append(flow.input(old.inputs[number], node.name))
        else:
            new_numbers.append(
                add(flow, number, sources) if number in numbers else flow.append(node, *sources)
            )
        extend_origins(origins, flow, graph.origins[number])
    return RewrittenGraph(flow, [(new_numbers[number], desc) for number, desc in graph.outputs], origins)

"""The cost model, which prices computing, moving bytes and launching in one unit of time.

The unit is a femtosecond, so that every price is an integer and stays exact on a `Size`. A price depends only
on the graph and on the kind of machine, never on a clock or the thread count, so a call is always planned
alike.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from ..graph.dataflow import Dataflow
from ..graph.indexing import aligned
from ..graph.node import Node, ValueInfo
from ..graph.pointwise import Convert

PICOSECOND, NANOSECOND, MICROSECOND = 10**3, 10**6, 10**9
LOAD = 2  # instructions, for a vector that is in the cache but need not be aligned
_INSTRUCTIONS_PER_COST = 4  # see `Node.cost`
_MOST_READS = 16  # the ways of reading one value that are told apart


class Machine(NamedTuple):
    """What things take on a kind of engine, with all of its cores at work."""

    instruction: int  # for each byte of the element that it computes
    cached_byte: int
    memory_byte: int
    cache_bytes: int  # the largest tensor that a kernel finds in the cache
    launch: int  # of a kernel, with the allocation of its result
    program: int  # compiling one, spread over the ten thousand calls that may follow

    def computing(self, instructions: int, elements: int, width: int) -> int:
        """Return the time of so many instructions on each of some elements of `width` bytes."""
        return instructions * elements * width * self.instruction

    def moving(self, nbytes: int) -> int:
        """Return the time to read or to write a tensor."""
        return nbytes * (self.cached_byte if nbytes <= self.cache_bytes else self.memory_byte)


# These are round figures for two AVX2 cores and for an H100. Only the ratios within one record matter.
CPU = Machine(3 * PICOSECOND, 12 * PICOSECOND, 40 * PICOSECOND, 4 << 20, 5 * MICROSECOND, 3 * MICROSECOND)
GPU = Machine(10, 200, 350, 16 << 20, 8 * MICROSECOND, 8 * MICROSECOND)


def is_movement(node: Node) -> bool:
    """Return whether a node only says which element of its inputs to take, as a view or a join does."""
    return isinstance(node, Convert)


def instructions(node: Node, cost: int) -> int:
    """Return about how many instructions an element takes, for a node whose `Node.cost` is given."""
    if is_movement(node):
        return 0
    return cost if cost == 1 else cost * _INSTRUCTIONS_PER_COST


class Reads(NamedTuple):
    """How a value is read, if each operation that reads it is computed once for each of its own elements."""

    ways: int  # the different index maps by which it is reached
    elements: int  # how many are read in all


def reads_of(
    flow: Dataflow, live: Sequence[int], outputs: Sequence[int], stored: Container[int] = ()
) -> dict[int, Reads]:
    """Return how each live value is read, looking through views and joins to what computes on it.

    In `y = v[1:] - v[:-1] + v[1:] ** 2`, with n elements in v, that is read in two ways and 2 * (n - 1)
    times. A view or a join that is `stored` reads its inputs once, however it is read itself.
    """
    # For each value, the elements that are read along each path of views and joins.
    paths: dict[int, dict[Any, int]] = {number: {} for number in live}
    for number in outputs:
        paths[number][()] = math.prod(flow.infos[number].shape)
    for number in reversed(live):
        node, info = flow.nodes[number], flow.infos[number]
        passed = {(): math.prod(info.shape)} if number in stored else paths[number]
        for position, source in enumerate(flow.sources[number]):
            step = _step(flow, number, position)
            own = passed if is_movement(node) else {(): _evaluations(info, flow.infos[source])}
            for path, elements in own.items():
                if info.seams:  # each of its elements reads just one of its inputs
                    elements = min(elements, math.prod(flow.infos[source].shape))
                known, longer = paths[source], (step, path) if step else path
                if longer in known:
                    known[longer] = max(known[longer], elements)
                elif len(known) < _MOST_READS:
                    known[longer] = elements
    return {number: Reads(len(each), sum(each.values())) for number, each in paths.items()}


def _evaluations(reader: ValueInfo, source: ValueInfo) -> int:
    """Return how often an operation needs its input. One that is constant along a row counts once a row."""
    shape = list(reader.domain.shape if reader.domain else reader.shape)
    own = list(source.shape)
    while shape and (not own or own.pop() == 1):
        shape.pop()
    return math.prod(shape)


def _step(flow: Dataflow, number: int, position: int) -> Any:
    """Return what tells a node's index map from others, or None if it reads its input at its own indices."""
    node, info = flow.nodes[number], flow.infos[number]
    if not is_movement(node) or position >= len(info.maps):
        return None
    at = info.maps[position]
    return None if at == aligned(len(at), len(info.shape)) else (node, position)


def storing_pays(
    machine: Machine, info: ValueInfo, reads: Reads, work: int, seams: int, is_output: bool
) -> bool:
    """Return whether to store a value, rather than to compute it again wherever it is read.

    `work` is the instructions that an element takes. Each of its `seams` gives every kernel that reads it in
    several ways more programs to compile. An output is written in any case, so storing it adds only a read.
    """
    elements = math.prod(info.shape)
    repeats = reads.elements - elements
    if work <= 2 * LOAD or repeats <= 0:  # so little work hides behind the loads of what reads it
        return False
    again = machine.computing(work - LOAD, repeats, info.compute_type.width)
    again += (reads.ways - 1) * seams * machine.program
    passes = 1 if is_output else 2
    return again > passes * machine.moving(elements * info.compute_type.width) + machine.launch

"""The cost model, which prices computing, moving bytes and launching in one unit of time.

The unit is a femtosecond, so that every price is an integer and stays exact on a `Size`. A price depends only
on the graph and on the kind of machine, never on a clock or the thread count, so a call is always planned
alike.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from ..graph.dataflow import Dataflow
from ..graph.indexing import broadcast_map
from ..graph.node import Node, ValueInfo
from ..graph.pointwise import Convert

PICOSECOND, NANOSECOND, MICROSECOND = 10**3, 10**6, 10**9
LOAD_INSTRUCTIONS = 2  # for a vector that is in the cache but need not be aligned
_INSTRUCTIONS_PER_COST = 4  # see `Node.cost`
_MAX_INDEX_MAPS = 16  # how many index maps to one value are told apart


class Machine(NamedTuple):
    """The times that things take on a kind of engine, with all of its cores at work."""

    instruction: int  # one instruction, for each byte of the element that it computes
    cached_byte: int  # reading or writing a byte of a tensor that fits the cache
    memory_byte: int  # likewise, of a larger tensor
    cache_bytes: int  # the size of the largest tensor that a kernel finds in the cache
    launch: int  # launching a kernel, with the allocation of its result
    program: int  # compiling a program, spread over the ten thousand calls that may follow
    writes_in_order: bool = False  # whether a scatter's kernel takes the updates of each row in turn
    # Whether halves that read the same elements share a program. The CPU finds those in its cache.
    pairs_halves: bool = False
    min_run: int = 1  # the elements that must lie side by side for a loop over taps to take whole vectors

    def compute_time(self, instructions: int, elements: int, width: int) -> int:
        """Return the time of so many instructions on each of some elements of `width` bytes."""
        return instructions * elements * width * self.instruction

    def transfer_time(self, nbytes: int) -> int:
        """Return the time to read or to write a tensor."""
        return nbytes * (self.cached_byte if nbytes <= self.cache_bytes else self.memory_byte)


# These are round figures for two AVX2 cores and for an H100. Only the ratios within one record matter.
CPU = Machine(
    instruction=3 * PICOSECOND,
    cached_byte=12 * PICOSECOND,
    memory_byte=40 * PICOSECOND,
    cache_bytes=4 << 20,
    launch=5 * MICROSECOND,
    program=3 * MICROSECOND,
    writes_in_order=True,
    min_run=16,
)
GPU = Machine(
    instruction=10,
    cached_byte=200,
    memory_byte=350,
    cache_bytes=16 << 20,
    launch=8 * MICROSECOND,
    program=8 * MICROSECOND,
    pairs_halves=True,
)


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

    index_maps: int  # by how many different ones it is reached
    elements: int  # how many are read in all


def count_reads(
    flow: Dataflow, live: Sequence[int], outputs: Sequence[int], stored: Container[int] = ()
) -> dict[int, Reads]:
    """Return how each live value is read, looking through views and joins to what computes on it.

    In `y = v[1:] - v[:-1] + v[1:] ** 2`, with n elements in v, v is read by two index maps and 2 * (n - 1)
    times. A view or a join that is `stored` reads its inputs once, however it is read itself.
    """
    # For each value, how many elements are read along each path. A path is a linked list of the views and
    # joins that lie between the value and a reader that computes, and so stands for one index map.
    paths: dict[int, dict[Hashable, int]] = {number: {} for number in live}
    for number in outputs:
        paths[number][()] = math.prod(flow.infos[number].shape)
    for number in reversed(live):
        node, info = flow.nodes[number], flow.infos[number]
        for position, source in enumerate(flow.sources[number]):
            link = _path_link(flow, number, position)
            if not is_movement(node):
                reader_paths: dict[Hashable, int] = {(): _evaluations(info, flow.infos[source])}
            elif number in stored:
                reader_paths = {(): math.prod(info.shape)}
            else:
                reader_paths = paths[number]
            source_paths = paths[source]
            for reader_path, elements in reader_paths.items():
                if info.seams:  # each of its elements reads just one of its inputs
                    elements = min(elements, math.prod(flow.infos[source].shape))
                path = (link, reader_path) if link else reader_path
                if path in source_paths:
                    source_paths[path] = max(source_paths[path], elements)
                elif len(source_paths) < _MAX_INDEX_MAPS:
                    source_paths[path] = elements
    return {number: Reads(len(by_path), sum(by_path.values())) for number, by_path in paths.items()}


def _evaluations(reader: ValueInfo, source: ValueInfo) -> int:
    """Return how often an operation needs its input, which is not again along the last axes that broadcast.

    A reader of shape (500, 300) needs a column of shape (500, 1) 500 times, but a vector of shape (300,) for
    each of its 150,000 elements.
    """
    shape = reader.domain.shape if reader.domain else reader.shape
    for skipped in range(min(len(shape), len(source.shape))):
        if source.shape[-1 - skipped] != 1:
            return math.prod(shape[: len(shape) - skipped])
    return 1


def _path_link(flow: Dataflow, number: int, position: int) -> tuple[Node, int] | None:
    """Return a key for the index map from a view or a join to an input, or None if it changes no index."""
    node, info = flow.nodes[number], flow.infos[number]
    if not is_movement(node) or position >= len(info.maps):
        return None
    at = info.maps[position]
    return None if at == broadcast_map(len(at), len(info.shape)) else (node, position)


def storing_pays(
    machine: Machine, info: ValueInfo, reads: Reads, work: int, seams: int, is_output: bool
) -> bool:
    """Return whether to store a value, rather than to compute it again wherever it is read.

    `work` is the instructions that an element takes. Each of its `seams` gives every kernel that reads it by
    several index maps more programs to compile. An output is written in any case, so storing it adds only a
    read.
    """
    elements, width = math.prod(info.shape), info.compute_type.width
    repeats = reads.elements - elements
    if work <= 2 * LOAD_INSTRUCTIONS or repeats <= 0:  # so little work hides behind its readers' loads
        return False
    recomputing = machine.compute_time(work - LOAD_INSTRUCTIONS, repeats, width)
    recomputing += (reads.index_maps - 1) * seams * machine.program
    transfers = 1 if is_output else 2
    return recomputing > transfers * machine.transfer_time(elements * width) + machine.launch

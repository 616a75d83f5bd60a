"""Estimates of what it takes to compute a value inside a kernel.

The cone of a value is the value with all that is computed for it, down to what is read from memory. It is
measured in three ways: its *cost*, which is `Node.cost` and stands for the size of the program; its
*instructions*, which stand for the time that an element takes; and its *seams*, which cut a kernel into
parts.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from .cost import LOAD_INSTRUCTIONS
from .parts import SPARE_PARTS

# How many seams lie along each axis. An axis of the value itself is numbered from the end, from -1. An axis
# that lies behind an index map is (node, position of its input, that input's axis).
SeamCounts = Mapping[Hashable, int]
_SCALAR_COST, _LOAD_COST = 1, 2


class Cone(NamedTuple):
    """What computing a value takes in any one part. Each field is keyed by node, so cones can be merged.

    A node is computed again for each index map that it is reached by. So only the nodes that are indexed as
    the value itself is have entries, and count once however many readers they have. Whatever lies behind
    another index map is charged to the node that has that map.
    """

    costs: dict[int, int]
    seams: dict[int, SeamCounts]
    concat_inputs: dict[int, int]  # how many inputs every concat has, by whatever index map it is reached
    instructions: dict[int, int]

    @staticmethod
    def of_read(number: int, is_scalar: bool = False) -> Cone:
        """Return the cone of a value that is in memory, or is a number."""
        if is_scalar:
            return Cone({number: _SCALAR_COST}, {}, {}, {number: 0})
        return Cone({number: _LOAD_COST}, {}, {}, {number: LOAD_INSTRUCTIONS})

    @property
    def total_cost(self) -> int:
        return sum(self.costs.values())

    @property
    def total_instructions(self) -> int:
        return sum(self.instructions.values())

    @property
    def total_seams(self) -> SeamCounts:
        return add_seam_counts(self.seams.values())

    @property
    def has_too_many_parts(self) -> bool:
        """Whether the parts outgrow the graph: seams along one axis add up, and across axes they multiply."""
        parts = math.prod(count + 1 for count in self.total_seams.values())
        return parts > sum(self.concat_inputs.values()) + SPARE_PARTS


def add_seam_counts(counts: Iterable[SeamCounts]) -> SeamCounts:
    total = collections.Counter[Hashable]()
    for by_axis in counts:
        total.update(by_axis)
    return total


def merge_cones(cones: Sequence[Cone]) -> Cone:
    """Return the cone of several values that are computed together, in which shared nodes count once."""
    merged = Cone({}, {}, {}, {})
    for cone in cones:
        merged.costs.update(cone.costs)
        merged.seams.update(cone.seams)
        merged.concat_inputs.update(cone.concat_inputs)
        merged.instructions.update(cone.instructions)
    return merged

"""What the partition must keep in separate kernels, and the error by which placement asks for more."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class CannotFuseError(Exception):
    """A fusion group cannot become one kernel until the graph is cut further.

    `store` has candidates to store row-major, the best first; one of them is stored on each attempt. All the
    nodes of `outside_reductions` must be computed by kernels that do not reduce.
    """

    def __init__(self, store: Sequence[int] = (), outside_reductions: Sequence[int] = ()) -> None:
        self.store = store
        self.outside_reductions = outside_reductions


class FusionConstraints(NamedTuple):
    """The rules that a partition must obey, beyond those that it finds for itself."""

    row_major: frozenset[int] = frozenset()  # nodes to store in row-major order, which any kernel can read
    outside_reductions: frozenset[int] = frozenset()  # nodes to compute in a kernel that does not reduce
    stored: frozenset[int] = frozenset()  # nodes to store in their own layout
    late_outputs: frozenset[int] = frozenset()  # positions of outputs to write after all else has been read
    early_updates: frozenset[int] = frozenset()  # nodes to store over an input, just before their first use

    def avoiding(self, errors: Sequence[CannotFuseError]) -> FusionConstraints:
        """Return these constraints with what each error asks for."""
        row_major = set(self.row_major)
        for error in errors:
            untried = [node for node in error.store if node not in self.row_major]
            row_major.update(untried[:1])
        outside_reductions = self.outside_reductions.union(*(error.outside_reductions for error in errors))
        return self._replace(row_major=frozenset(row_major), outside_reductions=outside_reductions)

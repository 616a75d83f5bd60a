"""What tells one kernel from another, and how its parameters and its buffer are laid out."""

from __future__ import annotations

from typing import Any, NamedTuple

from .....primitives.scalar.expression import Program, bits_of
from .....primitives.scalar.phases import phases_of
from .trees import LEVELS

# The step's parameters. Then come the extents along a row, and for each operand its stride between rows, its
# prefetch distance and its strides along a row. The operands' slots are followed by the number of the tile's
# first row, that of its piece, and the buffer.
ROWS, TILE, BATCH, LENGTH, LAST, PIECES, ELEMENTS, SPAN, GRAIN, HEADER = range(10)
_COMPACT_GROUP = 2


class Folds(NamedTuple):
    """What `Along` and `Across` are keyed by."""

    program: Program
    steps: tuple[int | None, ...]  # of each operand from lane to lane; see `Lanes`
    depth: int  # the loops along a row
    lanes: int  # that the program runs on
    register: int  # the lanes of a tree
    merged: int  # the elements of a row that are merged in registers, and stand as one in the buffer
    dealt: bool  # a vector holds its even elements and then its odd ones; see `lanes.dealt`
    group: int  # the vectors that go through the tree at once
    deep: bool  # a row may be more than one group
    length: int  # of a row, or 0 if it comes at run time
    narrow: bool  # all the rows are one vector, across
    kept: tuple[tuple[int, int], ...]  # see `Phases.worth_keeping`
    fetched: tuple[int, ...]  # the operands that it prefetches
    streams: bool  # its outputs may bypass the cache

    @property
    def across(self) -> bool:
        """Whether each lane is a row, which the subclass says."""
        raise NotImplementedError

    def compact(self) -> Folds:
        """Return the key that a guarded pass is written with. Its code is short, as it seldom runs."""
        vectors = self.group * self.merged
        return self._replace(
            lanes=self.register,
            merged=1,
            dealt=False,
            group=min(vectors, _COMPACT_GROUP),
            deep=self.deep or vectors > _COMPACT_GROUP,
            kept=(),
            fetched=(),
        )

    def areas(self, batch: Any, length: Any) -> dict[Any, Any]:
        """The bytes of each part of the buffer. The planner gives it integers, and the kernel its values."""
        phases, code, lanes = phases_of(self.program), self.program.code, self.register
        room = self.room(batch)
        sizes: dict[Any, Any] = {}
        for fold in phases.folds:
            key, parts = (self, lanes) if fold.guard is None else (self.compact(), 2 * lanes)
            for item, type in enumerate(fold.types):
                counts = {"total": room, "part": 0 if self.across else parts * lanes}
                if fold.combiner.ordered:
                    counts["leaves"] = key.group * room if self.across else (key.group + 1) * lanes
                    counts["stack"] = (LEVELS * key.deep) * (room if self.across else lanes)
                sizes |= {(name, fold.number, item): n * size_of(type) for name, n in counts.items()}
        for phase in phases.passes:
            sizes |= {
                ("row", n): room * size_of(code[n].type)
                for n in (*phases.row_values(phase.roots), *phase.guards)
            }
        for n, _ in self.kept:
            count = length * room if self.across else batch * self.pitch(length)
            sizes["kept", n] = count * size_of(code[n].type)
        return sizes

    def room(self, batch: Any) -> Any:
        """For one value of each row. The spare vector keeps such arrays out of each other's cache sets."""
        return batch + self.lanes * (not self.narrow) if self.across else self.register

    def pitch(self, length: Any) -> Any:
        return (length // self.lanes + 2) * self.lanes


def size_of(type: str) -> int:
    return max(bits_of(type) // 8, 1)

"""Scans: the order in which their partials are merged, and what an engine must know of a program with some.

A *prefix* is the partial of an element and all those before it. It is merged in the tree in which a fold
would merge those elements (Sklansky's order): an element is merged with its *sibling* subtree at each level
where that lies before it, from the smallest level up. So each prefix has the bits of a reduction, whatever
the engine, and the prefix sums of numbers that are not negative never fall.

A *suffix* is the mirror image, in the same tree. A rolling window is a suffix and a prefix: cut the row into
*blocks* as long as the window, and every window has the end of one block and the start of the next (van Herk,
and Gil and Werman). With blocks `abc def`, the window that ends at `e` is the suffix `c` and the prefix `de`.
No element outside a window takes part in its result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from .expression import ScalarBuilder, Value
from .phases import Fold, varying_values
from .program import Program

_T = TypeVar("_T")
SOURCES = ("input", "item")  # the operations whose values a kernel supplies


class Scanned(NamedTuple, Generic[_T]):
    """Some consecutive elements that have been scanned among themselves."""

    prefixes: list[_T]
    total: _T


def join_scanned(merge: Callable[[_T, _T], _T], runs: Sequence[Scanned[_T]]) -> Scanned[_T]:
    """Return the scan of a power of two of runs, each of which has been scanned by itself.

    >>> join_scanned(lambda a, b: f"({a}+{b})", [Scanned([x], x) for x in "abcd"]).prefixes
    ['a', '(a+b)', '((a+b)+c)', '((a+b)+(c+d))']
    """
    if len(runs) == 1:
        return runs[0]
    half = len(runs) // 2
    first, second = join_scanned(merge, runs[:half]), join_scanned(merge, runs[half:])
    later_prefixes = [merge(first.total, prefix) for prefix in second.prefixes]
    return Scanned([*first.prefixes, *later_prefixes], merge(first.total, second.total))


def scan_elements(merge: Callable[[_T, _T], _T], elements: Sequence[_T]) -> Scanned[_T]:
    """Return the scan of a power of two of elements."""
    return join_scanned(merge, [Scanned([element], element) for element in elements])


def mirrored(merge: Callable[[_T, _T], _T]) -> Callable[[_T, _T], _T]:
    """Return the merge for elements that are listed from the last to the first."""
    return lambda later, earlier: merge(earlier, later)


class Scans:
    """The scans of one program, none of which reads another. `scans_of` caches these."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.prefixes = self._instructions_of("prefix")
        self.suffixes = self._instructions_of("suffix")
        varies = varying_values(program)
        read_for_each_element = set(program.results)
        for number, instruction in enumerate(program.code):
            if varies[number]:
                read_for_each_element.update(instruction.args)
        # The values that are the same for a whole row, and that a kernel may compute once for each.
        self.row_values = sorted(number for number in read_for_each_element if not varies[number])

    def _instructions_of(self, wanted_op: str) -> list[Fold]:
        code = self.program.code
        return [
            Fold(literal, args, tuple(code[arg].type for arg in args), number, guard=None)
            for number, (op, _, args, literal) in enumerate(code)
            if op == wanted_op
        ]

    def evaluate(
        self,
        builder: ScalarBuilder,
        roots: Iterable[int],
        values: MutableMapping[int, Any],
        read: Callable[[int], Any],
    ) -> list[Value]:
        """Return the values of `roots` for one element, by `Program.compute`.

        `read` gives an input from its number among the operands. `values` must have the partial of each scan
        that the roots need, under the number of its instruction.
        """

        def supply(number: int) -> Any:
            op, _, args, literal = self.program.code[number]
            return values[args[0]][literal] if op == "item" else read(self.program.outputs + literal)

        return self.program.compute(builder, list(roots), values, supply, SOURCES)


scans_of = functools.lru_cache(maxsize=1024)(Scans)

"""The passes over a row that a program with folds takes. Each runs all the folds that it can.

A fold is guarded if its `item` instructions have a second argument, a truth that is one for the row. The
program uses such an item only where the guard is true. Guarded folds get passes of their own, between the
usual ones, and a kernel skips such a pass for the rows that do not need it. Their combiners are ordered.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, MutableMapping
from typing import NamedTuple

from .combiners import COMBINERS, Combiner
from .expression import Program, ScalarBuilder, Value

_SOURCES = ("input", "index", "count", "span", "item")  # whose values a kernel supplies
_WORTH_KEEPING = 5  # operations, for which a load and a store are the cheaper


class Fold(NamedTuple):
    name: str
    leaves: tuple[int, ...]  # the instructions that give an element's own partial
    types: tuple[str, ...]
    number: int
    guard: int | None

    @property
    def combiner(self) -> Combiner:
        return COMBINERS[self.name]


class Phase(NamedTuple):
    folds: tuple[Fold, ...]
    outputs: tuple[int, ...]  # only the last writes any, so they may lie on the inputs
    roots: tuple[int, ...]  # the instructions that those take for each element

    @property
    def guards(self) -> tuple[int, ...]:
        """A row needs the pass if any of these is true. Every row needs a pass that has none."""
        return tuple(sorted({fold.guard for fold in self.folds if fold.guard is not None}))


def _guards(program: Program) -> dict[int, int]:
    """Return the guard of each fold whose items all have the same one, which is known before the fold."""
    named: dict[int, set[int | None]] = {}
    for op, _, args, _ in program.code:
        if op == "item":
            named.setdefault(args[0], set()).add(args[1] if len(args) > 1 else None)
    return {
        fold: guard
        for fold, (guard, *others) in named.items()
        if not others and guard is not None and guard < fold
    }


class Phases:
    """A value either varies along the row, or is one for the whole of it."""

    def __init__(self, program: Program) -> None:
        self.program, code = program, program.code
        self.varies: list[bool] = []
        guards = _guards(program)
        # When each value is known: after so many usual passes, and then so many guarded ones.
        ready: list[tuple[int, int]] = []
        folds: dict[tuple[int, int], list[Fold]] = {}
        for number, (op, _, args, literal) in enumerate(code):
            guard = guards.get(number)
            awaited = args if guard is None else (*args, guard)
            usual, guarded = max((ready[arg] for arg in awaited), default=(0, 0))
            if op == "fold":
                usual, guarded = (usual + 1, 0) if guard is None else (usual, guarded + 1)
                fold = Fold(literal, args, tuple(code[a].type for a in args), number, guard)
                folds.setdefault((usual, guarded), []).append(fold)
            ready.append((usual, guarded))
            read = op == "index" or (op == "input" and program.operands[program.outputs + literal].varies)
            self.varies.append(read or (op != "fold" and any(self.varies[arg] for arg in args)))
        self.passes = [
            Phase(tuple(each), (), tuple(leaf for fold in each for leaf in fold.leaves))
            for _, each in sorted(folds.items())
        ]
        self.folds = [fold for phase in self.passes for fold in phase.folds]
        self.row_outputs = [n for n in range(program.outputs) if not program.operands[n].varies]
        if spread := tuple(n for n in range(program.outputs) if n not in self.row_outputs):
            self.passes.append(Phase((), spread, tuple(program.results[n] for n in spread)))
        # A stage of a split row may have just a guarded pass, and so seldom reads an element.
        self.all_guarded = bool(self.passes) and all(phase.guards for phase in self.passes)
        # The passes that a kernel is shaped for.
        self.usual = [phase for phase in self.passes if not phase.guards] or self.passes

    @functools.cached_property
    def usual_work(self) -> int:
        """The number of instructions that the usual passes take for each element."""
        roots = [root for phase in self.usual for root in phase.roots]
        return sum(self.varies[n] for n in self.needed(roots, self.of_the_row))

    @functools.cached_property
    def skipped_work(self) -> int:
        """The number of instructions that only the rows with a true guard take."""
        if len(self.usual) == len(self.passes):
            return 0
        return len(self.program.code) - len(self.program.needed(self.program.results, (), (), always=True))

    def needed(self, roots: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The instructions that give `roots`, in order, down to those that are known or supplied."""
        return self.program.needed(roots, known, _SOURCES)

    def evaluate(
        self,
        builder: ScalarBuilder,
        roots: Iterable[int],
        values: MutableMapping[int, Value],
        supply: Callable[[int], Value],
    ) -> list[Value]:
        """Add to `values` whatever `roots` lack."""
        return self.program.compute(builder, list(roots), values, supply, _SOURCES)

    @functools.cached_property
    def of_the_row(self) -> frozenset[int]:
        """The values that are one for the row, literals apart."""
        return frozenset(
            n for n, (op, *_) in enumerate(self.program.code) if not self.varies[n] and op != "const"
        )

    def row_values(self, roots: Iterable[int], kept: Iterable[int] = ()) -> list[int]:
        """Those of them that the elements of `roots` read."""
        return [n for n in self.needed(roots, {*self.of_the_row, *kept}) if n in self.of_the_row]

    def operand(self, number: int) -> int | None:
        """The operand that an instruction reads, if it is an input."""
        op, _, _, literal = self.program.code[number]
        return self.program.outputs + literal if op == "input" else None

    def reads(self, phase: Phase) -> set[int]:
        """The operands that a pass reads, unless it has kept what they give."""
        found = map(self.operand, self.needed(phase.roots, self.of_the_row))
        return {operand for operand in found if operand is not None}

    def worth_keeping(self, slow: Container[int]) -> dict[int, int]:
        """The values that a later pass should load rather than compute again, and the pass that stores each.

        `slow` are the operands that take long to read.
        """

        def effort(number: int) -> int:
            op = self.program.code[number].op
            free = 0 if op in ("const", "bitcast") or not self.varies[number] else 1
            return (
                _WORTH_KEEPING * free
                if op in ("exp2", "div", "sqrt") or self.operand(number) in slow
                else free
            )

        first: dict[int, int] = {}
        kept: dict[int, int] = {}
        for position, phase in enumerate(self.passes):
            if phase.guards:
                continue
            seen = {*self.of_the_row, *first}
            for number in self.needed(phase.roots, seen):
                if number in first and number not in kept and self.program.code[number].type != "i1":
                    again = (n for n in self.needed([number], {*self.of_the_row, *kept}) if n not in kept)
                    if sum(map(effort, again)) >= _WORTH_KEEPING:
                        kept[number] = first[number]
            for number in self.needed(phase.roots, {*self.of_the_row, *kept}):
                if self.varies[number]:
                    first.setdefault(number, position)
        return kept


phases_of = functools.lru_cache(maxsize=1024)(Phases)

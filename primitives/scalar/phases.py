"""Orders the folds of a program into passes over the row.

A pass reads the row once, and runs every fold whose inputs are known by then. Softmax takes three: the first
folds the maximum, the second folds the sum of exp(x - maximum), and the last writes the outputs. Each value
of such a program either varies along the row, or is a row value, which is the same for all its elements.

A fold is guarded if its `item` instructions have a second argument, the guard, which is an i1 row value. The
program uses such an item only where the guard is true. Guarded folds get passes of their own, between the
usual ones, and a kernel skips such a pass for the rows that do not need it. Their combiners are ordered.

Values are identified throughout by the numbers of their instructions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, MutableMapping
from typing import NamedTuple

from .combiners import Combiner, combiner_named
from .expression import ScalarBuilder, Value
from .program import Program, Role

_SOURCES = ("input", "index", "count", "span", "item")  # the operations whose values a kernel supplies
_FREE_OPERATIONS = ("const", "bitcast")
_SLOW_OPERATIONS = ("exp2", "div", "sqrt", "fetch", "random")
_STORE_AND_LOAD_COST = 5  # in simple operations


class Fold(NamedTuple):
    """A fold merges the partials of a row's elements into one. A prefix or a suffix has the same fields."""

    name: str  # of its combiner
    leaves: tuple[int, ...]  # the values that make up the partial of a single element
    types: tuple[str, ...]  # the register types of those
    number: int  # of its own instruction
    guard: int | None

    @property
    def combiner(self) -> Combiner:
        return combiner_named(self.name)


class Phase(NamedTuple):
    """A phase is one pass over the row, which either runs folds or writes outputs."""

    folds: tuple[Fold, ...]
    outputs: tuple[int, ...]  # only the last pass writes any, so they may share memory with the inputs
    roots: tuple[int, ...]  # the values that the folds or the outputs take for each element

    @property
    def guards(self) -> tuple[int, ...]:
        """The guards of the folds. A row needs the pass if any is true, and always if there are none."""
        return tuple(sorted({fold.guard for fold in self.folds if fold.guard is not None}))


def _guards_of_folds(program: Program) -> dict[int, int]:
    """Return the guard of each fold whose items all have the same one, if that is known before the fold."""
    item_guards: dict[int, set[int | None]] = {}
    for op, _, args, _ in program.code:
        if op == "item":
            item_guards.setdefault(args[0], set()).add(args[1] if len(args) > 1 else None)
    return {
        fold: guard
        for fold, (guard, *others) in item_guards.items()
        if not others and guard is not None and guard < fold
    }


def varying_values(program: Program) -> list[bool]:
    """Return for each instruction whether its value varies along the row."""
    varies: list[bool] = []
    for op, _, args, literal in program.code:
        if op == "input":
            varies.append(program.operands[program.outputs + literal].varies)
        elif op == "fold":
            varies.append(False)
        else:
            varies.append(op in ("index", "prefix", "suffix") or any(varies[arg] for arg in args))
    return varies


def _folding_passes(program: Program) -> list[Phase]:
    """Return the passes that run the folds, with each fold in the earliest pass that can have it."""
    guards = _guards_of_folds(program)
    # A time (u, g) is the end of the g-th guarded pass after the u-th usual pass.
    known_at: list[tuple[int, int]] = []
    folds_at: dict[tuple[int, int], list[Fold]] = {}
    for number, (op, _, args, literal) in enumerate(program.code):
        guard = guards.get(number)
        awaited = args if guard is None else (*args, guard)
        time = max((known_at[arg] for arg in awaited), default=(0, 0))
        if op == "fold":
            usual, guarded = time
            time = (usual + 1, 0) if guard is None else (usual, guarded + 1)
            types = tuple(program.code[arg].type for arg in args)
            folds_at.setdefault(time, []).append(Fold(literal, args, types, number, guard))
        known_at.append(time)
    passes = []
    for _, folds in sorted(folds_at.items()):
        leaves = tuple(leaf for fold in folds for leaf in fold.leaves)
        passes.append(Phase(tuple(folds), outputs=(), roots=leaves))
    return passes


class Phases:
    """The passes of one program, and what an engine needs to know about them. `phases_of` caches these."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.varies = varying_values(program)
        self.passes = _folding_passes(program)
        self.folds = [fold for phase in self.passes for fold in phase.folds]
        # The outputs that have one element for each row. The others take a last pass.
        self.row_outputs = [n for n in range(program.outputs) if not program.operands[n].varies]
        varying_outputs = tuple(n for n in range(program.outputs) if program.operands[n].varies)
        if varying_outputs:
            self.passes.append(Phase((), varying_outputs, tuple(program.results[n] for n in varying_outputs)))
        # A stage of a split row may have just a guarded pass, and so seldom reads an element.
        self.all_guarded = bool(self.passes) and all(phase.guards for phase in self.passes)
        # The passes that a kernel is tuned for: those without guards, if there are any.
        self.usual_passes = [phase for phase in self.passes if not phase.guards] or self.passes

    @functools.cached_property
    def usual_work(self) -> int:
        """The number of instructions that the usual passes take for each element."""
        roots = [root for phase in self.usual_passes for root in phase.roots]
        return sum(self.varies[n] for n in self.needed(roots, self.all_row_values))

    @functools.cached_property
    def skipped_work(self) -> int:
        """The number of instructions that only the rows with a true guard take."""
        if len(self.usual_passes) == len(self.passes):
            return 0
        return len(self.program.code) - len(self.program.needed(self.program.results, (), (), always=True))

    def needed(self, roots: Iterable[int], known: Container[int] = ()) -> list[int]:
        """Return `roots` and what they depend on, in order, back to the values known or supplied."""
        return self.program.needed(roots, known, _SOURCES)

    def evaluate(
        self,
        builder: ScalarBuilder,
        roots: Iterable[int],
        values: MutableMapping[int, Value],
        supply: Callable[[int], Value],
    ) -> list[Value]:
        """Return the values of `roots` by `Program.compute`. `supply` gives those of the `_SOURCES`."""
        return self.program.compute(builder, list(roots), values, supply, _SOURCES)

    @functools.cached_property
    def all_row_values(self) -> frozenset[int]:
        """All the row values, except for constants."""
        return frozenset(
            n for n, (op, *_) in enumerate(self.program.code) if not self.varies[n] and op != "const"
        )

    def row_values(self, roots: Iterable[int], kept: Iterable[int] = ()) -> list[int]:
        """Return the row values that are read to compute `roots` for an element, if `kept` are loaded."""
        return [n for n in self.needed(roots, {*self.all_row_values, *kept}) if n in self.all_row_values]

    def operand(self, number: int) -> int | None:
        """Return the operand that an instruction reads, or None if it is not an `input`."""
        op, _, _, literal = self.program.code[number]
        return self.program.outputs + literal if op == "input" else None

    def reads(self, phase: Phase) -> set[int]:
        """Return the operands that a pass reads for each element, if no earlier pass has kept a value."""
        operands = map(self.operand, self.needed(phase.roots, self.all_row_values))
        return {operand for operand in operands if operand is not None}

    def worth_keeping(self, slow: Container[int]) -> dict[int, int]:
        """Return the values that a later pass should load, not compute again, and the pass that stores each.

        `slow` are the operands that take long to read. In softmax, the second pass stores the exponentials.
        """
        first_pass: dict[int, int] = {}  # of each varying value that the passes so far compute
        kept: dict[int, int] = {}
        for position, phase in enumerate(self.passes):
            if phase.guards:
                continue
            for number in self.needed(phase.roots, {*self.all_row_values, *first_pass}):
                if number not in first_pass or number in kept or self.program.code[number].type == "i1":
                    continue
                if self._is_address(number):
                    continue
                if self._cost_to_recompute(number, kept, slow) >= _STORE_AND_LOAD_COST:
                    kept[number] = first_pass[number]
            for number in self.needed(phase.roots, {*self.all_row_values, *kept}):
                if self.varies[number]:
                    first_pass.setdefault(number, position)
        return kept

    def _is_address(self, number: int) -> bool:
        """Return whether an instruction gives a table or a counter, neither of which is read from memory."""
        operand = self.operand(number)
        return operand is not None and self.program.operands[operand].role is not Role.ELEMENT

    def _cost_to_recompute(self, root: int, kept: dict[int, int], slow: Container[int]) -> int:
        """Return the cost for each element of computing a value from the row values and the `kept` ones."""
        cost = 0
        for number in self.needed([root], {*self.all_row_values, *kept}):
            op = self.program.code[number].op
            if number in kept or op in _FREE_OPERATIONS or not self.varies[number]:
                continue
            is_slow = op in _SLOW_OPERATIONS or self.operand(number) in slow
            cost += _STORE_AND_LOAD_COST if is_slow else 1
        return cost


phases_of = functools.lru_cache(maxsize=1024)(Phases)

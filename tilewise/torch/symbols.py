"""Runs our shape inference on PyTorch's symbolic integers.

Inference runs on a `Size` for each of them, which notes what is computed and compared. Those notes are then
evaluated on the symbols themselves, which gives PyTorch both the results' sizes and the guards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..memory.symbolic import Size, Tape, parts_of
from .sizes import expression, hint

# A bound beyond this only says that a tensor fits the address space, and the call itself checks that. As a
# guard it would make `torch.export` refuse a dimension that has no maximum.
_LARGEST_GUARDED = 1 << 32


class _SymbolTable:
    """The sizes that stand for some symbolic integers, and the way back from those to the symbols."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._sizes: dict[Any, Any] = {}  # by expression
        self._symbols: dict[int, Any] = {}  # by the number of an atom that is an input

    def _size(self, number: Any) -> Any:
        if isinstance(number, int) or hint(number) < 2:  # inference treats 0 and 1 apart anyway
            return int(number)
        if expression(number) not in self._sizes:
            self._symbols[len(self._tape.atoms)] = number
            self._sizes[expression(number)] = self._tape.input(hint(number))
        return self._sizes[expression(number)]

    def layout(self, shape: Sequence[Any], strides: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Return a shape and its strides in sizes. A dense stride is the product of an inner dimension's."""
        for dim in sorted(range(len(shape)), key=lambda dim: hint(strides[dim])):
            product = self._size(shape[dim]) * self._size(strides[dim])
            self._sizes.setdefault(expression(shape[dim] * strides[dim]), product)
        return [tuple(map(self._size, shape)), tuple(map(self._size, strides))]

    def _atom(self, number: int) -> Any:
        _, call, item = self._tape.atoms[number]
        if call is None:
            return self._symbols[number]
        found = call.function(*self.evaluated(call.args))
        return found if item is None else found[item]

    def _polynomial(self, terms: Iterable[tuple[tuple[int, ...], int]]) -> Any:
        return sum(coefficient * math.prod(map(self._atom, atoms)) for atoms, coefficient in terms)

    def evaluated(self, tree: Any) -> Any:
        """Return `tree` with a symbolic integer in place of each size."""
        if isinstance(tree, Size):
            return self._polynomial(tree.terms.items())
        if (found := parts_of(tree)) is None:
            return tree
        make, parts = found
        return make(*map(self.evaluated, parts))

    def guard(self) -> None:
        """Repeat each comparison on the symbols. PyTorch guards those that it cannot prove."""
        for terms, (low, high, excluded) in self._tape.guards.items():
            value = self._polynomial(terms)
            conditions = [value != hole for hole in excluded if low <= hole <= high]
            if low == high:
                conditions.append(value == low)
            if -_LARGEST_GUARDED < low < high:
                conditions.append(value >= low)
            if low < high < _LARGEST_GUARDED:
                conditions.append(value <= high)
            for condition in conditions:
                bool(condition)


def on_symbols(infer: Callable[[Sequence[Any]], Any], geometry: Sequence[Sequence[Any]]) -> Any:
    """Return `infer(geometry)`, where `geometry` has a shape and then strides for each tensor."""
    with Tape() as tape:
        table = _SymbolTable(tape)
        layouts = map(table.layout, geometry[::2], geometry[1::2])
        found = infer([part for layout in layouts for part in layout])
    table.guard()
    return table.evaluated(found)

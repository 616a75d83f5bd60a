"""Runs our shape inference on PyTorch's symbolic integers.

Inference runs on a `Size` for each of them, whose tape records what is computed and compared (see
`memory/symbolic.py`). The tape is then evaluated on the symbols themselves, which gives PyTorch both the
results' sizes and the guards. If a concat of extents `s0` and `s1` gives the `Size` a + b, PyTorch gets
`s0 + s1`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..memory.symbolic import Size, Tape, parts_of
from .traced import expression, hint

# A bound beyond this only says that a tensor fits the address space, and the call itself checks that. As a
# guard it would make `torch.export` refuse a dimension that has no maximum.
_LARGEST_GUARDED = 1 << 32


class _SymbolTable:
    """A symbol table maps PyTorch's symbolic integers to `Size`s on one tape, and back."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._sizes: dict[Any, Any] = {}  # the `Size` for each SymPy expression
        self._symbols: dict[int, Any] = {}  # the `SymInt` for each atom that is an input of the tape

    def _size(self, number: Any) -> Any:
        if isinstance(number, int) or hint(number) < 2:  # Inference treats 0 and 1 apart anyway.
            return int(number)
        if expression(number) not in self._sizes:
            self._symbols[len(self._tape.atoms)] = number
            self._sizes[expression(number)] = self._tape.input(hint(number))
        return self._sizes[expression(number)]

    def geometry_of(self, shape: Sequence[Any], strides: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Return a tensor's shape and its strides, with a `Size` for each symbolic integer.

        A dense stride becomes the product of an inner dimension's extent and stride, and not a new input.
        """
        for dim in sorted(range(len(shape)), key=lambda dim: hint(strides[dim])):
            product = self._size(shape[dim]) * self._size(strides[dim])
            self._sizes.setdefault(expression(shape[dim] * strides[dim]), product)
        return [tuple(map(self._size, shape)), tuple(map(self._size, strides))]

    def _atom(self, number: int) -> Any:
        _, call, item = self._tape.atoms[number]
        if call is None:
            return self._symbols[number]
        result = call.function(*self.in_symbols(call.args))
        return result if item is None else result[item]

    def _polynomial(self, terms: Iterable[tuple[tuple[int, ...], int]]) -> Any:
        return sum(coefficient * math.prod(map(self._atom, atoms)) for atoms, coefficient in terms)

    def in_symbols(self, tree: Any) -> Any:
        """Return `tree` with a symbolic integer in place of each `Size`."""
        if isinstance(tree, Size):
            return self._polynomial(tree.terms.items())
        container = parts_of(tree)
        if container is None:
            return tree
        make, parts = container
        return make(*map(self.in_symbols, parts))

    def add_guards(self) -> None:
        """Repeat each comparison on the symbols. PyTorch guards those that it cannot prove."""
        for terms, (low, high, excluded) in self._tape.guards.items():
            value = self._polynomial(terms)
            conditions = [value != number for number in excluded if low <= number <= high]
            if low == high:
                conditions.append(value == low)
            if -_LARGEST_GUARDED < low < high:
                conditions.append(value >= low)
            if low < high < _LARGEST_GUARDED:
                conditions.append(value <= high)
            for condition in conditions:
                bool(condition)  # Testing a `SymBool` is what adds the guard.


def infer_on_symbols(infer: Callable[[Sequence[Any]], Any], geometry: Sequence[Sequence[Any]]) -> Any:
    """Return `infer(geometry)`, where `geometry` has a shape and then strides for each tensor."""
    with Tape() as tape:
        table = _SymbolTable(tape)
        in_sizes = []
        for shape, strides in zip(geometry[::2], geometry[1::2], strict=True):
            in_sizes += table.geometry_of(shape, strides)
        result = infer(in_sizes)
    table.add_guards()
    return table.in_symbols(result)

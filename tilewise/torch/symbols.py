"""Runs our shape inference on PyTorch's symbolic integers.

Inference runs on a `Size` for each of them, whose tape records what is computed and compared (see
`memory/symbolic.py`). The tape is then evaluated on the symbols themselves, which gives PyTorch both the
results' sizes and the guards. If a concat of extents `s0` and `s1` gives the `Size` a + b, PyTorch gets
`s0 + s1`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from ..memory.desc import MemoryDesc
from ..memory.symbolic import Size, Tape, parts_of
from ..primitives.graph.node import InputSpec
from ..primitives.graph.promotion import scalar_type
from .traced import SYMBOLIC_NUMBERS, expression, hint

# A bound beyond this only says that a tensor fits the address space, and the call itself checks that. As a
# guard it would make `torch.export` refuse a dimension that has no maximum.
_LARGEST_GUARDED = 1 << 32


_SAMPLE_NUMBERS = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}  # one of each symbolic type
_T = TypeVar("_T")


class SymbolTable:
    """A symbol table maps PyTorch's symbolic integers to `Size`s on one tape, and back.

    Without a tape it gives plain integers, which makes PyTorch guard their very values.
    """

    def __init__(self, tape: Tape | None) -> None:
        self._tape: Any = tape
        self._sizes: dict[Any, Any] = {}  # the `Size` for each SymPy expression
        self._symbols: dict[int, Any] = {}  # the `SymInt` for each atom that is an input of the tape

    def size(self, number: Any) -> Any:
        if not isinstance(number, torch.SymInt):
            return number
        if hint(number) < 2 or self._tape is None:  # Inference treats 0 and 1 apart anyway.
            return int(number)
        if expression(number).is_number:  # A guard has fixed it.
            return hint(number)
        if expression(number) not in self._sizes:
            self._symbols[len(self._tape.atoms)] = number
            self._sizes[expression(number)] = self._tape.input(hint(number))
        return self._sizes[expression(number)]

    def owns(self, operand: object) -> bool:
        return isinstance(operand, (torch.Tensor, *SYMBOLIC_NUMBERS))

    def spec_of(self, operand: Any) -> InputSpec:
        """Describe a number, or a tensor with a `Size` for each symbolic integer.

        A dense stride becomes the product of an inner dimension's extent and stride, and not a new input.
        """
        if not isinstance(operand, torch.Tensor):
            return scalar_type(_SAMPLE_NUMBERS.get(type(operand), operand))
        shape, strides = operand.shape, operand.stride()
        for dim in sorted(range(len(shape)), key=lambda dim: hint(strides[dim])):
            product = self.size(shape[dim]) * self.size(strides[dim])
            self._sizes.setdefault(expression(shape[dim] * strides[dim]), product)
        return MemoryDesc(tuple(map(self.size, shape)), operand.dtype, strides=tuple(map(self.size, strides)))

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


def infer_on_symbols(infer: Callable[[SymbolTable], _T]) -> _T:
    """Return `infer(table)`, which works on the table's `Size`s, with symbolic integers in their place.

    If a user's function fails on symbolic sizes, as it does if it hashes one, it is given plain integers.
    """
    with Tape() as tape:
        table = SymbolTable(tape)
        try:
            result = infer(table)
        except Exception:
            if not tape.atoms:
                raise
        else:
            table.add_guards()
            return table.in_symbols(result)
    return infer(SymbolTable(None))

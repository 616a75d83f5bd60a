"""The operands and outputs of one call, inspected."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...memory.adapters.adapter import Adapter
from ...memory.arrays import NUMPY, adapter_of
from ...memory.errors import Error, InvalidArguments
from ...primitives.graph.promotion import NUMBERS, as_number, scalar_type
from ..backend import Backend

OperandNames = Callable[[int], str]  # what errors call each operand


def named(*names: str, count: int = 0) -> OperandNames:
    """A name that ends in "[]" stands for a list of `count`."""

    def name(index: int) -> str:
        each = [
            f"{name[:-2]}[{n}]" if "[" in name else name
            for name in names
            for n in range(count if "[" in name else 1)
        ]
        return each[index]

    return name


class ImplicitOperand(NamedTuple):
    """An operand that the caller does not pass: a constant, or a function of earlier numbers."""

    value: Any = None
    function: Callable[..., Any] | None = None
    operands: tuple[int, ...] = ()


def completed(passed: Sequence[Any], feeds: Sequence[ImplicitOperand | None]) -> Sequence[Any]:
    """All operands, from one that is passed for each None."""
    values: list[Any] = []
    remaining = iter(passed)
    for feed in feeds:
        if feed is None or feed.function is None:
            values.append(next(remaining) if feed is None else feed.value)
            continue
        numbers = [values[operand] for operand in feed.operands]
        try:
            values.append(feed.function(*map(as_number, numbers)))
        except (ArithmeticError, TypeError) as error:
            raise InvalidArguments(
                f"{getattr(feed.function, '__name__', 'a check')} of the numbers {numbers} failed: {error}"
            ) from error
    return values


def _is_number(value: Any, operands: Sequence[Any]) -> bool:
    """A NumPy scalar counts as a number, unless there is no array beside it."""
    return not isinstance(value, np.generic) or not all(isinstance(other, NUMBERS) for other in operands)


class Arguments:
    """`kinds` has each value's library, kind and rank, and `geometry` each array's shape and strides."""

    __slots__ = ("geometry", "holders", "inputs", "kinds", "names", "output", "values", "words")

    def __init__(
        self,
        operands: Sequence[Any],
        outs: Sequence[Any],
        names: OperandNames,
        output: str = "out",
        known_adapter: Adapter | None = None,
    ) -> None:
        self.values = values = (*operands, *outs)
        self.inputs, self.names, self.output = (inputs := len(operands)), names, output
        kinds: list[Any] = []
        geometry: list[Any] = []
        words: list[Any] = []
        holders: list[Any] = []
        self.kinds, self.geometry, self.words, self.holders = kinds, geometry, words, holders
        known = None
        try:
            for value in values:
                if type(value) is known:
                    pass
                elif isinstance(value, NUMBERS) and len(words) < inputs and _is_number(value, operands):
                    number = as_number(value)
                    kinds.append((None, scalar_type(number), 0))
                    words.append(number)
                    holders.append(None)
                    continue
                else:
                    adapter = known_adapter or (NUMPY if type(value) is np.ndarray else adapter_of(value))
                    known, inspect = (
                        None if isinstance(value, np.generic) else type(value),
                        adapter.inspector(value),
                    )
                kind, shape, strides, address, holder = inspect(value)
                if len(words) >= inputs:
                    adapter.claim(holder)
                kinds.append((adapter, kind, len(shape)))
                geometry += shape, strides
                words.append(address)
                holders.append(holder)
        except Error as error:
            raise self._blamed(len(words), error) from None

    def name(self, index: int) -> str:
        return self.names(index) if index < self.inputs else self.output

    def _blamed(self, index: int, error: Error) -> Error:
        return type(error)(f"{self.name(index)}: {error}")

    def retained(self) -> list[Any]:
        """What keeps every address valid beyond this call."""
        kept: list[Any] = []
        for (adapter, *_), holder in zip(self.kinds, self.holders, strict=True):
            try:
                kept.append(adapter and adapter.retain(holder))
            except Error as error:
                raise self._blamed(len(kept), error) from None
        return kept

    def describe(self, geometry: Sequence[Any] = ()) -> tuple[list[Any], list[Any]]:
        """The descriptor or number of each value, and the device or None of each."""
        found, known, sizes = list[Any](), dict[Any, Any](), iter(geometry or self.geometry)
        for (adapter, kind, _), word in zip(self.kinds, self.words, strict=True):
            key = adapter and (adapter, kind, next(sizes), next(sizes))
            try:
                found.append(
                    known.get(key) or known.setdefault(key, adapter.describe(*key[1:]))
                    if key
                    else (word, None)
                )
            except Error as error:
                raise self._blamed(len(found), error) from None
        if not any(device for _, device in found[: self.inputs]):
            raise InvalidArguments("at least one operand must be an array")
        return [term for term, _ in found], [device for _, device in found]

    def engine(self, devices: Sequence[Any], engine: Backend | None = None) -> Backend:
        """The engine that reaches every value."""
        placed = [(index, device) for index, device in enumerate(devices) if device is not None]
        first = None
        if engine is None:
            first, device = next((pair for pair in placed if isinstance(pair[1], Backend)), placed[0])
            engine = as_engine(device)
        for index, device in placed:
            if not engine.reaches(device):
                raise InvalidArguments(
                    f"{self.name(index)} is on {as_engine(device)!r}, but "
                    f"{'the primitive' if first is None else self.name(first)} is on {engine!r}; "
                    "move data between engines with tw.reorder(src, out=...)"
                )
        return engine


def as_engine(device: Any) -> Backend:
    return device if isinstance(device, Backend) else Backend.lookup(*device)

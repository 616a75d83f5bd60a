"""Inspects the operands and outputs of one call.

The **values** of a call are its operands, followed by the arrays that were passed as `out`. Each value has a
**word**, which is the address of an array's element 0, or a number itself. An array also has a **holder**,
the object that keeps its address valid.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...memory.adapters.adapter import Adapter
from ...memory.arrays import NUMPY, adapter_of
from ...memory.errors import Error, InvalidArguments
from ...primitives.graph.promotion import NUMBERS, as_number, scalar_type
from ..backend import Backend

OperandNames = Callable[[int], str]  # gives what errors call the operand at an index
Geometry = Sequence[Sequence[int]]  # the shape and then the strides of each array, in one flat sequence


def operand_names_of(*names: str, count: int = 0) -> OperandNames:
    """Return the names of a call's operands. A name that ends in "[]" stands for a list of `count` of them.

    >>> operand_name = operand_names_of("srcs[]", "scale", count=2)
    >>> [operand_name(index) for index in range(3)]
    ['srcs[0]', 'srcs[1]', 'scale']
    """

    def operand_name(index: int) -> str:
        expanded: list[str] = []
        for name in names:
            if "[" in name:
                expanded += (f"{name[:-2]}[{item}]" for item in range(count))
            else:
                expanded.append(name)
        return expanded[index]

    return operand_name


class ImplicitOperand(NamedTuple):
    """An operand that the caller does not pass: a constant, or a function of earlier numbers."""

    value: Any = None  # the constant, if there is no function
    function: Callable[..., Any] | None = None
    operands: tuple[int, ...] = ()  # the indices of the operands that the function takes


Feeds = Sequence[ImplicitOperand | None]  # where each operand comes from; None means from the caller


def with_implicit_operands(passed: Sequence[Any], feeds: Feeds) -> Sequence[Any]:
    """Return all the operands of a call, given those that the caller passed.

    >>> feeds = [None, ImplicitOperand(10), ImplicitOperand(function=max, operands=(0, 1))]
    >>> with_implicit_operands([3], feeds)
    [3, 10, 10]
    """
    operands: list[Any] = []
    remaining = iter(passed)
    for feed in feeds:
        if feed is None:
            operands.append(next(remaining))
        elif feed.function is None:
            operands.append(feed.value)
        else:
            numbers = [operands[index] for index in feed.operands]
            try:
                operands.append(feed.function(*map(as_number, numbers)))
            except (ArithmeticError, TypeError) as error:
                name = getattr(feed.function, "__name__", "a check")
                raise InvalidArguments(f"{name} of the numbers {numbers} failed: {error}") from error
    return operands


def _counts_as_number(value: object, operands: Sequence[object]) -> bool:
    """Return whether a scalar is taken as a number. A NumPy scalar is an array if no other operand is one."""
    return not isinstance(value, np.generic) or not all(isinstance(other, NUMBERS) for other in operands)


class Arguments:
    """The values of one call, with what their adapters say about them.

    Creating this also **claims** each output: its adapter refuses it if it must not be written, and
    otherwise takes it that it is about to be.

    Attributes:
        values: the operands, and then the outputs.
        inputs: the number of operands.
        kinds: for each value, (adapter, kind, rank), where the kind is all that stays the same when only
            sizes change, such as the type and the device. For a number it is (None, its type, 0).
        geometry: the shape and the strides of each array. Numbers have no entries.
        words: the word of each value.
        holders: the holder of each array, and None for each number.
    """

    __slots__ = (
        "_operand_names",
        "_output_names",
        "geometry",
        "holders",
        "kinds",
        "operand_count",
        "values",
        "words",
    )

    def __init__(
        self,
        operands: Sequence[Any],
        outs: Sequence[Any],
        operand_names: OperandNames,
        output_names: OperandNames = lambda index: "out",
        known_adapter: Adapter | None = None,
    ) -> None:
        self.values = values = (*operands, *outs)
        self.operand_count = inputs = len(operands)
        self._operand_names = operand_names
        self._output_names = output_names
        kinds: list[Any] = []
        geometry: list[Sequence[int]] = []
        words: list[Any] = []
        holders: list[Any] = []
        self.kinds = kinds
        self.geometry = geometry
        self.words = words
        self.holders = holders
        array_class = None  # of the latest array; the next of that class reuses `adapter` and `inspect`
        try:
            for value in values:  # `len(words)` is the index of the value
                if type(value) is not array_class:
                    if (
                        isinstance(value, NUMBERS)
                        and len(words) < inputs
                        and _counts_as_number(value, operands)
                    ):
                        number = as_number(value)
                        kinds.append((None, scalar_type(number), 0))
                        words.append(number)
                        holders.append(None)
                        continue
                    adapter = known_adapter or (NUMPY if type(value) is np.ndarray else adapter_of(value))
                    array_class = None if isinstance(value, np.generic) else type(value)
                    inspect = adapter.inspector(value)
                kind, shape, strides, address, holder = inspect(value)
                if len(words) >= inputs:
                    adapter.claim(holder)
                kinds.append((adapter, kind, len(shape)))
                geometry += shape, strides
                words.append(address)
                holders.append(holder)
        except Error as error:
            raise self._naming_value(len(words), error) from None

    def name(self, index: int) -> str:
        """Return what errors call the value at an index."""
        if index < self.operand_count:
            return self._operand_names(index)
        return self._output_names(index - self.operand_count)

    def _naming_value(self, index: int, error: Error) -> Error:
        """Return the same kind of error, with the name of the value that caused it in front."""
        return type(error)(f"{self.name(index)}: {error}")

    def retain(self) -> list[object]:
        """Return objects that keep every array's address valid beyond this call."""
        owners: list[object] = []
        for (adapter, _, _), holder in zip(self.kinds, self.holders, strict=True):
            try:
                owners.append(adapter.retain(holder) if adapter else None)
            except Error as error:
                raise self._naming_value(len(owners), error) from None
        return owners

    def describe(self, geometry: Geometry = ()) -> tuple[list[Any], list[Any]]:
        """Return the **terms** of the call, and the device of each value.

        The term of an array is its descriptor. The term of a number is that number, and its device is None.
        If `geometry` is given, it replaces the arrays' own; a recording passes one that holds `Size`s.
        """
        terms: list[Any] = []
        devices: list[Any] = []
        described: dict[Hashable, tuple[Any, Any]] = {}  # so that equal arrays are described once
        remaining = iter(geometry or self.geometry)
        for (adapter, kind, _), word in zip(self.kinds, self.words, strict=True):
            if adapter is None:
                terms.append(word)
                devices.append(None)
                continue
            shape, strides = next(remaining), next(remaining)
            key = adapter, kind, shape, strides
            try:
                description = described.get(key)
                if description is None:
                    description = described[key] = adapter.describe(kind, shape, strides)
            except Error as error:
                raise self._naming_value(len(terms), error) from None
            desc, device = description
            terms.append(desc)
            devices.append(device)
        if not any(devices[: self.operand_count]):
            raise InvalidArguments("at least one operand must be an array")
        return terms, devices

    def engine(self, devices: Sequence[Any], engine: Backend | None = None) -> Backend:
        """Return the engine that the call runs on, having checked that it reaches every array.

        That is `engine` if one is given, or else the engine of the first `Memory`, or else that of the first
        array's device.
        """
        arrays = [(index, device) for index, device in enumerate(devices) if device is not None]
        chooser = None  # the index of the value that chose the engine
        if engine is None:
            on_engines = [(index, device) for index, device in arrays if isinstance(device, Backend)]
            chooser, device = (on_engines or arrays)[0]
            engine = as_engine(device)
        for index, device in arrays:
            if not engine.reaches(device):
                other = "the primitive" if chooser is None else self.name(chooser)
                raise InvalidArguments(
                    f"{self.name(index)} is on {as_engine(device)!r}, but {other} is on {engine!r}; "
                    "move data between engines with tw.reorder(src, out=...)"
                )
        return engine


def as_engine(device: Backend | tuple[str, int]) -> Backend:
    """Return the engine of a device, which is an engine already or a (kind, index) pair."""
    return device if isinstance(device, Backend) else Backend.lookup(*device)

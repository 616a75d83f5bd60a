"""A traced function's arguments and results, which may be nested."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from ..memory.errors import InvalidArguments


def flatten(value: Any, leaves: list[Any]) -> Any:
    """Move the operands in an argument to `leaves`, and give what is left: nesting, strings and None."""
    if isinstance(value, (list, tuple)):
        return (type(value), *[flatten(item, leaves) for item in value])
    if value is None or isinstance(value, str):
        return value
    leaves.append(value)
    return ...


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(structure, tuple):
        kind, *items = structure
        build: Any = getattr(kind, "_make", kind)  # a named tuple keeps its fields
        return build([unflatten(item, leaves) for item in items])
    return next(leaves) if structure is ... else structure


def leaf_names(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
    """Each operand is named after the parameter that it came in."""
    declared = []
    with contextlib.suppress(ValueError):  # a built-in function may have no signature
        declared = [
            p.name for p in inspect.signature(function).parameters.values() if p.kind < p.VAR_POSITIONAL
        ]
    labels = [*(declared[n] if n < len(declared) else f"argument {n}" for n in range(len(args))), *kwargs]
    names = []
    for label, value in zip(labels, (*args, *kwargs.values()), strict=True):
        leaves: list[Any] = []
        nested = isinstance(flatten(value, leaves), tuple)
        names += [f"{label}[{n}]" if nested else label for n in range(len(leaves))]
    return names


def each(option: Any, count: int, name: str) -> Sequence[Any]:
    """An option that is given for all results at once, or for each."""
    if not isinstance(option, list | tuple):
        return [option] * count
    if len(option) != count:
        raise InvalidArguments(f"{name} has {len(option)} entries for {count} results")
    return option

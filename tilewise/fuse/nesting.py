"""Separates the operands in a fused function's arguments from the lists and tuples that hold them.

The **leaves** of an argument are its arrays and numbers, which become inputs of the graph. Its **structure**
is everything else: the nesting, strings and None. A structure can be hashed, so it is part of a trace's key.

>>> leaves = []
>>> structure = flatten([1.5, ("sum", 2), None], leaves)
>>> leaves, structure
([1.5, 2], (<class 'list'>, Ellipsis, (<class 'tuple'>, 'sum', Ellipsis), None))
>>> unflatten(structure, iter("ab"))
['a', ('sum', 'b'), None]
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

# A leaf is `...`, and a list or a tuple is `(its class, *the structures of its items)`.
Structure = Any


def flatten(value: object, leaves: list[Any]) -> Structure:
    """Append the leaves of an argument to `leaves`, and return its structure."""
    if isinstance(value, (list, tuple)):
        return (type(value), *[flatten(item, leaves) for item in value])
    if value is None or isinstance(value, str):
        return value
    leaves.append(value)
    return ...


def unflatten(structure: Structure, leaves: Iterator[object]) -> Any:
    """Return the argument that has this structure, taking its leaves from an iterator."""
    if isinstance(structure, tuple):
        kind, *items = structure
        build: Any = getattr(kind, "_make", kind)  # A named tuple is built from a list by `_make`.
        return build([unflatten(item, leaves) for item in items])
    return next(leaves) if structure is ... else structure


def positional_parameters(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in function may have no signature.
        return []
    return [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]


def leaf_names(
    function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
) -> list[str]:
    """Return a name for each leaf of a call, after the parameter that holds it, such as "x" or "pair[1]"."""
    labels = positional_parameters(function)[: len(args)]
    labels += [f"argument {position}" for position in range(len(labels), len(args))]
    labels += kwargs
    names = []
    for label, value in zip(labels, (*args, *kwargs.values()), strict=True):
        leaves: list[object] = []
        is_nested = isinstance(flatten(value, leaves), tuple)
        names += [f"{label}[{n}]" if is_nested else label for n in range(len(leaves))]
    return names

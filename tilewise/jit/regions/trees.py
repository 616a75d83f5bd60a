"""Treats lists, tuples, dicts and slices as trees. Anything else is a leaf, even a subclass of those."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias, TypeVar

Tree: TypeAlias = Any  # a leaf, or one of the containers, whose items are trees
CONTAINERS = (list, tuple, dict, slice)
_Result = TypeVar("_Result")


def _children(container: Tree) -> Iterator[Tree]:
    if type(container) is slice:
        return iter((container.start, container.stop, container.step))
    return iter(container.values() if type(container) is dict else container)


def leaves(tree: Tree) -> Iterator[Any]:
    """Yield the leaves of a tree, in order.

    >>> list(leaves([1, {"key": (2, slice(3, 4))}]))
    [1, 2, 3, 4, None]
    """
    if type(tree) in CONTAINERS:
        for child in _children(tree):
            yield from leaves(child)
    else:
        yield tree


def map_leaves(function: Callable[[Any], object], tree: Tree) -> Tree:
    """Return a tree of the same form, with a function applied to each leaf and to each bound of a slice."""
    if type(tree) is slice:
        return slice(*map(function, (tree.start, tree.stop, tree.step)))
    if type(tree) is dict:
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, item) for item in tree)
    return function(tree)


def make_tuple(*items: object) -> tuple[object, ...]:
    """Return the arguments as a tuple."""
    return items


def make_list(*items: object) -> list[object]:
    """Return the arguments as a list."""
    return list(items)


def _make_dict(keys: tuple[Hashable, ...], *values: object) -> dict[Hashable, object]:
    return dict(zip(keys, values, strict=True))


def record_construction(
    container: Tree, record_call: Callable[..., _Result], convert_item: Callable[[Tree], object]
) -> _Result:
    """Return `record_call(function, *args)` for a call that makes a like container of converted items."""
    items = map(convert_item, _children(container))
    if type(container) is slice:
        return record_call(slice, *items)
    if type(container) is dict:
        return record_call(_make_dict, tuple(container), *items)
    return record_call(make_tuple if type(container) is tuple else make_list, *items)

"""The rules for `np.add.at` and its kin, and for `a[indices] = b`, which write to their first operand."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..memory.dtypes import S64
from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives import ops
from ..primitives.graph.views import SliceItem
from .arraylike import ArrayLike, NumPyFunction, Operand, Rule, Traced, first_traced
from .subscripts import axes_per_item, is_mask, parse_key


def indexed_view(traced: Traced, a: Operand, indices: object) -> tuple[Operand, dict[int, Operand], int]:
    """Return the view that a key's slices give, its index for each other axis, and where the indices go.

    For `a[1:, i, 0]` those are `a[1:]`, `{1: i, 2: 0}` and 1. `traced` is any array of the graph.
    """
    items = parse_key(traced, indices)
    places = [place for place, item in enumerate(items) if isinstance(item, ArrayLike | int)]
    if not places or any(map(is_mask, items)):
        raise Unimplemented("ufunc.at is traced with integers and arrays of them, and with no mask")
    # Each new axis of the view counts too.
    axis_counts = [
        1 if item is None else count for item, count in zip(items, axes_per_item(items, a.ndim), strict=True)
    ]
    index_by_axis = {sum(axis_counts[:place]): items[place] for place in places}
    key = tuple(SliceItem() if place in places else item for place, item in enumerate(items))
    if isinstance(a, ArrayLike) and any(item not in (SliceItem(), ...) for item in key):
        a = ops.strided_slice(a, key)
    are_adjacent = places[-1] - places[0] < len(places)
    return a, index_by_axis, min(index_by_axis) if are_adjacent else 0


def _at(name: str, a: Operand, indices: object, b: Operand) -> None:
    traced = first_traced(a, indices, b)
    traced.scatter(name, *indexed_view(traced, a, indices), traced.as_array(b))


def assign(a: Traced, key: object, b: Operand) -> None:
    """Do `a[key] = b`, where the key has an array of indices."""
    items = parse_key(a, key)
    if not any(isinstance(item, ArrayLike) for item in items) or any(map(is_mask, items)):
        raise InvalidArguments(
            "a fused function assigns only by an array of indices; write np.where, or use tw.jit"
        )
    _at("set", a, key, b)


def _subtract_at(a: Operand, indices: object, b: Operand) -> None:
    b = first_traced(a, indices, b).as_array(b)
    if b.info.is_scalar or b.is_float:
        _at("sum", a, indices, -b)
    else:  # An unsigned type has no negatives.
        _at("sum", a, indices, ops.binary("sub", 0, b, wanted=ops.ResultOptions(S64)))


WRITES: dict[NumPyFunction, Rule] = {
    np.add.at: partial(_at, "sum"),
    np.subtract.at: _subtract_at,
    np.minimum.at: partial(_at, "min"),
    np.maximum.at: partial(_at, "max"),
}

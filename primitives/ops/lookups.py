"""The operations that use a value as an index, or an index as a value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...memory.errors import InvalidArguments
from ..graph.axes import checked_axis
from ..graph.lookups import Iota, SearchSorted, Take
from ..graph.scatters import Scatter
from .results import DEFAULT_RESULT, ResultOptions
from .tensor import T, first_tensor
from .views import WHOLE_AXIS, strided_slice


def iota(like: T, count: int) -> T:
    """Return the s64 vector `0, 1, ..., count - 1`, in the graph that `like` belongs to."""
    return like.add_node(Iota(count))


def gather(
    src: T,
    indices: Mapping[int, T | float],
    place: int,
    *,
    clips: bool = False,
    from_end: bool = True,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Index several axes at once. `indices` maps each axis to an integer tensor, and those broadcast.

    Their dimensions go at `place` among the axes that are left. An index that is out of range is an error,
    or with `clips` is clamped to the axis. Otherwise, with `from_end`, a negative one counts from the end.
    """
    if src.info.is_scalar:
        raise InvalidArguments("src must be a tensor, not a number")
    return wanted.add(Take(tuple(indices), place, clips=clips, from_end=from_end), src, *indices.values())


def take(
    src: T,
    indices: T | float,
    axis: int = 0,
    *,
    clips: bool = False,
    from_end: bool = True,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Replace one axis by the dimensions of its indices. The options are those of `gather`."""
    axis = axis if src.info.is_scalar else checked_axis(axis, src.ndim)
    return gather(src, {axis: indices}, axis, clips=clips, from_end=from_end, wanted=wanted)


def indices_along_axis(indices: T, axis: int, extents: Sequence[int]) -> dict[int, T]:
    """Return `indices` for one axis, and the first `extents[dim]` positions for each other one."""
    by_axis = {}
    for dim, extent in enumerate(extents):
        if dim == axis:
            by_axis[dim] = indices
        else:  # The new axes after it make the vector broadcast along `dim`.
            new_axes = [None] * (len(extents) - dim - 1)
            by_axis[dim] = strided_slice(iota(indices, extent), (WHOLE_AXIS, *new_axes))
    return by_axis


def take_along_axis(src: T, indices: T, axis: int, extents: Sequence[int], *, from_end: bool = True) -> T:
    """Look up along one axis. For `axis=1` of a matrix, `result[i, j]` is `src[i, indices[i, j]]`."""
    return gather(src, indices_along_axis(indices, axis, extents), 0, from_end=from_end)


def search_sorted(table: T, values: T, *, after_equals: bool = False) -> T:
    """Count the entries of a sorted vector that come before each value. NaN comes last.

    With `after_equals`, the entries that equal a value are counted too.
    """
    return DEFAULT_RESULT.add(SearchSorted(axes=(0,), after_equals=after_equals), table, values)


SCATTERS = ("set", "sum", "min", "max")


def scatter_name(name: object) -> str:
    """Return a user's name for a scatter, or raise if there is none of that name."""
    if not isinstance(name, str) or name not in SCATTERS:
        raise InvalidArguments(f"unknown scatter {name!r}; the scatters are {' '.join(SCATTERS)}")
    return name


def scatter_into(
    name: str,
    dst: T,
    indices: Mapping[int, T | float],
    place: int,
    src: T | float,
    *,
    from_end: bool = True,
    checks: bool = True,
) -> T:
    """Return the value of `dst` after `src` has been written to what `gather` would read.

    The name may also be "wrapping_sum", for integers, or "ordered_sum", with which the CPU adds f32 or f64 in
    turn as NumPy does. That is quicker than "sum", but a GPU has other bits for it. "racing_sum" and
    "racing_set" are "ordered_sum" and "set" on the CPU. CUDA does them in one pass, in an order that may
    change from run to run. Without `checks`, an index that is out of range is no error, and its terms are
    left out.
    """
    node = Scatter(name, tuple(indices), place, from_end, checks)
    return first_tensor(dst, src, *indices.values()).add_node(node, dst, src, *indices.values())


def scatter(name: str, dst: T, indices: T | float, src: T | float, axis: int = 0) -> T:
    """Return the value of `dst` after `src` has been written to what `take` would read."""
    name = scatter_name(name)
    axis = axis if dst.info.is_scalar else checked_axis(axis, dst.ndim)
    return scatter_into(name, dst, {axis: indices}, axis, src)

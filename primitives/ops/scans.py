"""The operations that give each element a reduction of those up to it: scans and rolling windows."""

from __future__ import annotations

from typing import Any

from ...memory.checks import integer
from ...memory.dtypes import F32, DataType
from ...memory.errors import InvalidArguments
from ..graph.indexing import RowKind
from ..graph.promotion import NUMBERS, as_number
from ..graph.reductions import Reduce, Rolling
from ..scalar.rolling import MAX_WINDOW, ROLLING, rolling_name
from .conversions import copy
from .reductions import checked_flag
from .results import DEFAULT_RESULT, ResultOptions
from .tensor import T

SCANS = ("sum", "prod", "min", "max")


def running(name: str, src: T, axis: int, *, reverse: bool = False, min_compute_type: DataType = F32) -> T:
    """Scan, and do not narrow the result. This is to `scan` as `accumulate` is to `reduce`.

    So the name may also be "wrapping_sum" or "wrapping_prod".
    """
    row_kind = RowKind.REVERSE_SCAN if reverse else RowKind.SCAN
    axes = (integer(axis, "axis"),)
    return src.add_node(Reduce(name, axes, min_compute_type=min_compute_type, row_kind=row_kind), src)


def scan(
    name: str, src: T, axis: int = -1, *, reverse: bool = False, wanted: ResultOptions = DEFAULT_RESULT
) -> T:
    """Reduce each element with all those before it along an axis, or with `reverse` all those after it."""
    if not isinstance(name, str) or name not in SCANS:
        raise InvalidArguments(f"unknown scan {name!r}; the scans are {' '.join(SCANS)}")
    reverse = checked_flag(reverse, "reverse")
    prefixes = running(name, src, axis, reverse=reverse, min_compute_type=wanted.working_type(src))
    return copy(prefixes, wanted=wanted)


def checked_window(name: str, window: int, min_count: Any, ddof: Any) -> int:
    """Validate the options of `rolling`, and return the window. A value of a graph cannot be validated."""
    name, window = rolling_name(name), integer(window, "window")
    if not 1 <= window <= MAX_WINDOW:
        raise InvalidArguments(f"window must be from 1 to {MAX_WINDOW}, not {window}")
    if isinstance(min_count, NUMBERS) and not 0 <= integer(min_count, "min_count") <= window:
        raise InvalidArguments(f"min_count must be from 0 to the window, {window}, not {min_count}")
    if isinstance(ddof, NUMBERS):
        if not 0 <= as_number(ddof, "ddof") < 1 << 63:
            raise InvalidArguments(f"ddof must be a count, not {ddof!r}")
        if ddof and not ROLLING[name].is_moment:
            raise InvalidArguments(f"{name} takes no ddof")
    return window


def rolling(
    name: str,
    src: T,
    window: int,
    axis: int = -1,
    *,
    min_count: T | int | None = None,
    ddof: T | float = 0,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Reduce the last `window` elements up to each along an axis, without those that are NaN.

    The result is NaN where fewer than `min_count` are left, which by default is the whole window.
    """
    window = checked_window(name, window, min_count, ddof)
    node = Rolling(name, (integer(axis, "axis"),), min_compute_type=wanted.working_type(src), window=window)
    return copy(src.add_node(node, src, window if min_count is None else min_count, ddof), wanted=wanted)

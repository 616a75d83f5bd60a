"""The operations that use random bits, which depend only on a seed and on each element's row-major index."""

from __future__ import annotations

from typing import Any

from ...memory.tags import row_major
from ..graph.randomness import Dropout, StochasticConvert
from .gradients import with_gradient
from .results import DEFAULT_RESULT, ResultOptions
from .tensor import T


def _dropout_gradient(diff_dst: T, dst: T, src: T, threshold: T, scale: T, seed: T) -> dict[str, Any]:
    """Drop the same elements of the gradient. Their bits are computed again, so no mask is stored."""
    return {"src": dropout(diff_dst, threshold, scale, seed=seed)}


@with_gradient(_dropout_gradient)
def dropout(
    src: T, threshold: T | float, scale: T | float, *, seed: T | int, wanted: ResultOptions = DEFAULT_RESULT
) -> T:
    """Return 0 for each element whose 32 random bits are under `threshold`, and the others times `scale`.

    A scale of 0 drops every element.
    """
    return wanted.add(Dropout(), src, threshold, scale, seed)


def _rounding_gradient(diff_dst: T, dst: T, src: T, seed: T) -> dict[str, Any]:
    return {"src": diff_dst}


@with_gradient(_rounding_gradient)
def stochastic_reorder(src: T, *, seed: T | int, wanted: ResultOptions = DEFAULT_RESULT) -> T:
    """Do as `reorder` does, but round each element up or down at random, so that it is right on average."""
    return wanted.add(StochasticConvert(layout=row_major(src.ndim).tag), src, seed)

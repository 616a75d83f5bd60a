"""Reads `array[mask]` by way of indices, where no region can hold the result and that is quicker.

NumPy copies what a mask selects one run of elements, or one row, at a time. For a mask with short runs, to
find the indices and `take` them is about three times as quick, and gives the same array.

>>> x = np.arange(50_000.0)
>>> indices_pay(x, x % 3 == 0), take_selected(x, x % 3 == 0)[:3]
(True, array([0., 3., 6.]))
"""

from __future__ import annotations

import numpy as np

from ..regions.cupy import RealArray
from .attributes import UserObject

_MIN_MASK_SIZE = 1 << 12
_MIN_INDEXED_BYTES = 4  # of an element or a row, so that the indices take at most twice the result's memory
_MIN_SAMPLED_SIZE = 1 << 15  # of a mask of single elements, for its sample to take little time beside it
_SAMPLE_SIZE = 512  # pairs of neighbours
_MIN_SAMPLED_RUNS = 4  # With fewer, most of the time goes into scanning the mask.
_LONG_RUN = 16  # elements, which NumPy copies as quickly as `take` does


def _has_short_runs(mask: RealArray) -> bool:
    """Estimate from a sample whether a flat mask selects many runs of few elements."""
    step = mask.size // _SAMPLE_SIZE | 1
    sample, following = mask[:-1:step], mask[1::step]
    runs = np.count_nonzero(sample > following)
    return bool(runs >= _MIN_SAMPLED_RUNS and runs * _LONG_RUN > np.count_nonzero(sample))


def indices_pay(array: UserObject, key: UserObject) -> bool:
    """Return whether `array[key]` reads NumPy's own array at a mask, and `take_selected` would be quicker."""
    if type(key) is not np.ndarray or type(array) is not np.ndarray or key.size < _MIN_MASK_SIZE:
        return False
    if key.dtype.kind != "b" or key.shape != array.shape[: key.ndim] or array.dtype.kind not in "biufc":
        return False
    is_dense = array.flags.c_contiguous and array.flags.aligned and key.flags.c_contiguous
    if not is_dense or array.nbytes < key.size * _MIN_INDEXED_BYTES:
        return False
    return array.ndim > key.ndim or (key.size >= _MIN_SAMPLED_SIZE and _has_short_runs(key.reshape(-1)))


def take_selected(array: RealArray, mask: RealArray) -> RealArray:
    """Return `array[mask]`, for operands that `indices_pay` has accepted."""
    (indices,) = mask.reshape(-1).nonzero()
    return array.reshape(mask.size, *array.shape[mask.ndim :]).take(indices, axis=0)

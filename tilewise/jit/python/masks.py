"""Reads `array[mask]` by way of indices, where no region can hold the result and that is quicker.

NumPy copies what a mask selects one run of elements, or one row, at a time. For a mask with short runs, to
find the indices and `take` them is about three times as quick, and gives the same array.

>>> x = np.arange(8192.0)
>>> is_masked_read(x, x % 3 == 0), masked_read(x, x % 3 == 0)[:3]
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


def is_masked_read(array: UserObject, key: UserObject) -> bool:
    """Return whether `array[key]` is NumPy's own, with a large mask that fits the array's first axes."""
    if type(key) is not np.ndarray or type(array) is not np.ndarray or key.size < _MIN_MASK_SIZE:
        return False
    return key.dtype.kind == "b" and key.shape == array.shape[: key.ndim] and array.dtype.kind in "biufc"


def _has_short_runs(mask: RealArray) -> bool:
    """Estimate from a sample whether a flat mask selects many runs of few elements."""
    step = mask.size // _SAMPLE_SIZE | 1
    sample, following = mask[:-1:step], mask[1::step]
    runs = np.count_nonzero(sample > following)
    return bool(runs >= _MIN_SAMPLED_RUNS and runs * _LONG_RUN > np.count_nonzero(sample))


def masked_read(array: RealArray, mask: RealArray) -> RealArray:
    """Return `array[mask]`, for operands that `is_masked_read` has accepted."""
    is_dense = array.flags.c_contiguous and array.flags.aligned and mask.flags.c_contiguous
    if is_dense and array.nbytes >= mask.size * _MIN_INDEXED_BYTES:
        flat_mask, row_shape = mask.reshape(-1), array.shape[mask.ndim :]
        if row_shape or (mask.size >= _MIN_SAMPLED_SIZE and _has_short_runs(flat_mask)):
            return array.reshape(mask.size, *row_shape).take(flat_mask.nonzero()[0], axis=0)
    return array[mask]

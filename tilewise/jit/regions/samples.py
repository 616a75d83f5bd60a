"""Estimates from a sample how many elements a mask selects. Only NumPy's work depends on that."""

from __future__ import annotations

from typing import Any

import numpy as np

from .host import Register
from .values import TracedArray

_SAMPLE = 256  # elements
_RARE = 16  # NumPy is quicker if a mask selects fewer than one element in so many
_RARE_ROWS = 4  # or fewer than one row in so many, since it copies each row at once
_DEEPEST = 6  # operations between a real array and the mask
# Multiples of the golden ratio spread evenly, and never fall in step with an array's rows.
_PLACES = np.arange(_SAMPLE) * (5**0.5 - 1) / 2 % 1


def _sample(array: Any) -> Any:
    return array.flat[(_PLACES * array.size).astype(np.intp)]


def _is_rare(sample: Any, one_in: int) -> bool:
    return bool(np.count_nonzero(sample) * one_in < _SAMPLE)


def _sampled(array: TracedArray, depth: int) -> Register | None:
    tracer = array.tracer
    if array.is_real:
        return tracer.host.derive(_sample, array.register)
    if array.steps or not array.storage.recipe or depth == _DEEPEST:
        return None
    function, *operands = array.storage.recipe
    args = []
    for each in operands:
        args.append(_sampled(each, depth + 1) if type(each) is TracedArray else tracer.argument(each))
        if args[-1] is None:
            return None
    tracer.host.calls_numpy = True
    return tracer.host.derive(function, *args)


def may_be_rare(mask: TracedArray, selects_rows: bool) -> bool:
    """Return whether a mask selects few elements, or is computed in a way that cannot be sampled."""
    sample = _sampled(mask, 0)
    return sample is None or mask.tracer.host.check(_is_rare, sample, _RARE_ROWS if selects_rows else _RARE)

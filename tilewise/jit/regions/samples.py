"""Estimates from a sample whether a mask is *rare*: whether it selects few elements.

NumPy's work on `x[mask]` shrinks with the selection and a kernel's does not, so NumPy keeps a rare mask.
A mask that the graph computes does not exist yet. So for `x > 0`, the prologue samples `x` and compares that.
"""

from __future__ import annotations

import numpy as np

from .cupy import RealArray
from .prologue import PythonTerm
from .values import TracedArray

_SAMPLE_SIZE = 256  # elements
_RARE_ELEMENTS = 16  # NumPy is quicker if a mask selects fewer than one element in so many,
_RARE_ROWS = 4  # or fewer than one row in so many, since it copies each row at once.
_MAX_DEPTH = 6  # operations between a real array and the mask
# Multiples of the golden ratio spread evenly, and never fall in step with an array's rows.
_SAMPLE_FRACTIONS = np.arange(_SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1


def _take_sample(array: RealArray) -> RealArray:
    return array.flat[(_SAMPLE_FRACTIONS * array.size).astype(np.intp)]


def _is_rare(sample: RealArray, one_in: int) -> bool:
    return bool(np.count_nonzero(sample) * one_in < _SAMPLE_SIZE)


def _sample_term(array: TracedArray, depth: int) -> PythonTerm | None:
    """Return the term of a sample of an array, or None unless it follows elementwise from real arrays."""
    tracer, producer = array.tracer, array.storage.producer
    if array.is_real:
        return tracer.prologue.derive(_take_sample, array.term)
    if array.view_chain or producer is None or depth == _MAX_DEPTH:
        return None
    args = []
    for operand in producer.args:
        is_array = type(operand) is TracedArray
        argument = _sample_term(operand, depth + 1) if is_array else tracer.term_argument(operand)
        if argument is None:
            return None
        args.append(argument)
    tracer.prologue.calls_numpy = True
    return tracer.prologue.derive(producer.function, *args)


def may_be_rare(mask: TracedArray, selects_rows: bool) -> bool:
    """Return whether a mask selects few elements, or is computed in a way that cannot be sampled."""
    sample = _sample_term(mask, 0)
    one_in = _RARE_ROWS if selects_rows else _RARE_ELEMENTS
    return sample is None or mask.tracer.prologue.guard(_is_rare, sample, one_in)

"""The rules for NumPy's sums of products, in the cases where memory is the limit and not arithmetic.

Those are the products in which each result has a few terms, or in which one operand has an element for every
term, as in a matrix times a vector. A true matrix product is for BLAS.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..memory.dtypes import BOOL, F16
from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives import ops
from .arraylike import OUTSIDE, Integers, NumPyFunction, Operand, Rule, Traced, as_traced_arrays
from .creation import arange

MAX_UNROLLED_TERMS = 8  # the most terms of a matrix product that is written out, such as a colour matrix's
MAX_TAPS = 64  # the most weights of a convolution, each of which is a term that is written out

_TOO_MANY_TERMS = f"a product of two matrices is not traced beyond {MAX_UNROLLED_TERMS} terms; {OUTSIDE}"
_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"  # the subscripts of one operand of `einsum`, or of its result
Label = str | int  # a letter, or the place of an axis within `...`, counted from the end


def _factors(*values: Operand) -> list[Traced]:
    """Return the operands of a sum of products. With NumPy's types, all are cast to that of the result."""
    factors = as_traced_arrays(*values)
    if not factors[0].has_numpy_types:
        return factors
    dtype = np.result_type(*(factor.dtype for factor in factors))
    if dtype in (BOOL.numpy, F16.numpy):
        raise Unimplemented("NumPy has a way of its own for this product")
    return [factor.astype(dtype, copy=False) for factor in factors]


def _added(terms: Iterable[Traced]) -> Traced:
    return functools.reduce(operator.add, terms)


def _summed(products: Traced, axis: Integers) -> Traced:
    """Sum along some axes, and keep the type that the products have, as adding them one by one would."""
    if products.has_numpy_types:
        return np.sum(products, axis, dtype=products.dtype)
    return ops.relabel(np.sum(products, axis), products.info.dtype)


def _matmul_term(a: Traced, b: Traced, k: int) -> Traced:
    """Return column `k` of `a` times row `k` of `b`, in the shape of their matrix product."""
    if b.ndim == 1:
        return a[..., k] * b[k]
    if a.ndim == 1:
        return a[..., k] * b[..., k, :]
    return a[..., k, None] * b[..., k, None, :]


def _matmul(a: Operand, b: Operand) -> Traced:
    """Write a short matrix product out as a sum of terms. A long one with a vector is a reduction."""
    a, b = _factors(a, b)
    summed_axis_of_b = -1 if b.ndim == 1 else -2
    if not a.ndim or not b.ndim or a.coarse_shape[-1] != b.coarse_shape[summed_axis_of_b]:
        raise InvalidArguments(f"the shapes {a.shape} and {b.shape} have no matrix product")
    if 0 < a.coarse_shape[-1] <= MAX_UNROLLED_TERMS:
        return _added(_matmul_term(a, b, k) for k in range(a.coarse_shape[-1]))
    if b.ndim == 1:
        return _summed(a * b, -1)
    if a.ndim == 1:
        return _summed(a[:, None] * b, -2)
    if a.coarse_shape[-2] > 1 and b.coarse_shape[-1] > 1:
        raise Unimplemented(_TOO_MANY_TERMS)
    return _summed(a[..., None] * b[..., None, :, :], -2)


def _dot(a: Operand, b: Operand) -> Traced:
    a, b = as_traced_arrays(a, b)
    if b.ndim > 2 and a.ndim > 1:
        raise Unimplemented(f"np.dot is traced with a vector or a matrix on the right; {OUTSIDE}")
    return _matmul(a, b) if a.ndim and b.ndim else a * b


def _inner(a: Operand, b: Operand) -> Traced:
    a, b = as_traced_arrays(a, b)
    if b.ndim > 2 and a.ndim:
        raise Unimplemented(f"np.inner is traced with a vector or a matrix on the right; {OUTSIDE}")
    return _dot(a, b.T if a.ndim else b)


def _vdot(a: Operand, b: Operand) -> Traced:
    return _matmul(*(ops.reshape(x, (-1,)) for x in as_traced_arrays(a, b)))


def _vecdot(x1: Operand, x2: Operand, *, axis: int = -1) -> Traced:
    a, b = (np.moveaxis(x, axis, -1) for x in _factors(x1, x2))
    if a.coarse_shape[-1] != b.coarse_shape[-1]:
        raise InvalidArguments(f"the vectors have {a.coarse_shape[-1]} and {b.coarse_shape[-1]} elements")
    return _summed(a * b, -1)


def _matvec(x1: Operand, x2: Operand) -> Traced:
    matrix, vector = as_traced_arrays(x1, x2)
    if matrix.ndim < 2 or not vector.ndim:
        raise InvalidArguments(f"a matrix and a vector cannot have the ranks {matrix.ndim} and {vector.ndim}")
    return _vecdot(matrix, vector[..., None, :])


def _vecmat(x1: Operand, x2: Operand) -> Traced:
    vector, matrix = as_traced_arrays(x1, x2)
    return _matvec(matrix.mT, vector)


def _labels(term: str, ellipsis_rank: int) -> list[Label]:
    """Return the label of each axis that a term of `einsum` stands for.

    >>> _labels("i...j", 2)
    ['i', -2, -1, 'j']
    """
    before, ellipsis, after = term.partition("...")
    return [*before, *range(-ellipsis_rank if ellipsis else 0, 0), *after]


def _parse_subscripts(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    """Return the labels of each operand of `einsum`, and those of its result."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(_TERM, term) for term in (*terms, right)):
        raise InvalidArguments(f"{subscripts!r} are not the subscripts of {len(ranks)} operands")
    ellipsis_ranks = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    inputs = list(map(_labels, terms, ellipsis_ranks))
    if list(map(len, inputs)) != list(ranks):
        raise InvalidArguments(f"{subscripts!r} do not fit operands of the ranks {list(ranks)}")
    if not arrow:  # The result has the letters that occur once, in the order of their codes.
        right = "..." + "".join(
            sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        )
    output = _labels(right, max(ellipsis_ranks))
    used = {label for labels in inputs for label in labels}
    drops_ellipsis = max(ellipsis_ranks) > 0 and "..." not in right
    if drops_ellipsis or len(set(output)) < len(output) or not used.issuperset(output):
        raise InvalidArguments(f"the result of {subscripts!r} does not follow from its operands")
    return inputs, output


def _is_matrix_product(factors: Sequence[Traced], inputs: Sequence[list[Label]], output: list[Label]) -> bool:
    """Return whether each result has many terms, and there are more in all than any operand has elements."""
    extents: dict[Label, int] = {}
    for factor, labels in zip(factors, inputs, strict=True):
        for label, extent in zip(labels, factor.coarse_shape, strict=True):
            extents[label] = extents.get(label, 1) if extent == 1 else extent
    term_count = math.prod(extent for label, extent in extents.items() if label not in output)
    largest = max(math.prod(factor.coarse_shape) for factor in factors)
    return term_count > MAX_UNROLLED_TERMS and math.prod(extents.values()) > largest


def _einsum(subscripts: Any, *operands: Operand, optimize: object = False) -> Traced:
    """Give every operand an axis for each label, with the summed ones last. Multiply those, and sum."""
    if not isinstance(subscripts, str):
        raise Unimplemented(f"np.einsum is traced with its subscripts as a string; {OUTSIDE}")
    factors = _factors(*operands)
    inputs, output = _parse_subscripts(subscripts, [factor.ndim for factor in factors])
    if any(len(set(labels)) < len(labels) for labels in inputs):
        raise Unimplemented(f"np.einsum is not traced along a diagonal; {OUTSIDE}")
    order = list(dict.fromkeys([*output, *(label for labels in inputs for label in labels)]))
    summed_axes = tuple(range(len(output), len(order)))
    if len(factors) > 1 and summed_axes and _is_matrix_product(factors, inputs, output):
        raise Unimplemented(_TOO_MANY_TERMS)
    if len(factors) == 1 and not summed_axes and factors[0].has_numpy_types:
        raise Unimplemented("NumPy gives a view")

    aligned = []
    for factor, labels in zip(factors, inputs, strict=True):
        if labels:
            ordered = np.transpose(factor, [labels.index(label) for label in order if label in labels])
            factor = ordered[tuple(slice(None) if label in labels else None for label in order)]
        aligned.append(factor)
    products = functools.reduce(operator.mul, aligned)
    return _summed(products, summed_axes) if summed_axes else products


def _overhanging_sums(a: Traced, v: Traced, count: int) -> Traced:
    """Return the correlations at which from `count` weights down to one lie before the start of `a`.

    Those weights are left out, rather than multiplied by zero, since they may be infinite.
    """
    taps = len(v)
    windows = ops.sliding_windows(ops.pad(a[: taps - 1], [(count, 0)], a.assignable(0)), 0, taps)
    is_inside = arange(a, count)[:, None] + arange(a, taps) >= count
    products = windows * v
    return _summed(np.where(is_inside, products, products.assignable(0)), -1)


def _correlation(a: Traced, v: Traced, mode: str) -> Traced:
    """Return `np.correlate` of a vector and some weights that are no more than its elements."""
    taps = len(v)
    overhangs = {"valid": (0, 0), "same": (taps // 2, (taps - 1) // 2), "full": (taps - 1, taps - 1)}
    if not isinstance(mode, str) or mode not in overhangs:
        raise InvalidArguments(f"mode is 'valid', 'same' or 'full', not {mode!r}")
    if taps > MAX_TAPS:
        raise Unimplemented(f"a convolution is not traced beyond {MAX_TAPS} weights; {OUTSIDE}")
    ops.sliding_windows(a, 0, taps)  # This refuses a later call whose vector is too short.
    before, after = overhangs[mode]
    # Each weight is a slice and not an element, which `fuse` would not let widen the result.
    pieces = [_added(a[k : k + 1 - taps or None] * v[k : k + 1] for k in range(taps))]
    if before:
        pieces.insert(0, _overhanging_sums(a, v, before))
    if after:
        pieces.append(_overhanging_sums(a[::-1], v[::-1], after)[::-1])
    return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]


def _vectors(a: Operand, v: Operand) -> list[Traced]:
    vectors = _factors(a, v)
    if any(x.ndim != 1 or 0 in x.coarse_shape for x in vectors):
        raise InvalidArguments(f"expected two vectors with elements, not {[x.shape for x in vectors]}")
    return vectors


def _correlate(a: Operand, v: Operand, mode: str = "valid") -> Traced:
    a, v = _vectors(a, v)
    return (
        _correlation(a, v, mode)
        if a.coarse_shape >= v.coarse_shape
        else _correlation(v, a, mode)[::-1].copy()
    )


def _convolve(a: Operand, v: Operand, mode: str = "full") -> Traced:
    a, v = _vectors(*(x if x.ndim else ops.copy(x)[None] for x in as_traced_arrays(a, v)))
    return (
        _correlation(a, v[::-1], mode) if a.coarse_shape >= v.coarse_shape else _correlation(v, a[::-1], mode)
    )


def _outer_of(ufunc: np.ufunc, a: Operand, b: Operand) -> Traced:
    a, b = as_traced_arrays(a, b)
    return ufunc(a[(..., *[None] * b.ndim)] if a.ndim else a, b)


MATRIX_PRODUCTS: dict[NumPyFunction, Rule] = {np.matmul: _matmul, np.dot: _dot}
PRODUCTS: dict[NumPyFunction, Rule] = {
    np.inner: _inner,
    np.vdot: _vdot,
    np.vecdot: _vecdot,
    np.linalg.vecdot: _vecdot,
    np.einsum: _einsum,
    np.correlate: _correlate,
    np.convolve: _convolve,
}
if hasattr(np, "matvec"):  # NumPy has these from 2.2 on.
    PRODUCTS |= {np.matvec: _matvec, np.vecmat: _vecmat}


def outer_rules(ufuncs: Iterable[np.ufunc]) -> dict[NumPyFunction, Rule]:
    """Return a rule for the method `outer` of each of these ufuncs that has two operands."""
    return {ufunc.outer: functools.partial(_outer_of, ufunc) for ufunc in ufuncs if ufunc.nin == 2}

"""The rules for NumPy's functions that sort values into bins or sets: `bincount`, `histogram` and `isin`.

A rounding would move a value that lies on an edge. So each step here has just the type that NumPy gives it,
in `fuse` too.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from ..memory.dtypes import BOOL, F64, S64, DataType, data_type
from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives import ops
from ..primitives.graph.promotion import NUMBERS, number_kind
from .arraylike import OUTSIDE, NumPyFunction, Operand, Rule, Traced, first_traced, narrowed

MAX_COMPARED_ELEMENTS = 16  # of a set, with each of which `isin` compares. It searches a larger one.

_NO_BIN = -1


def _typed(name: str, a: Operand, b: Operand, dtype: DataType) -> Traced:
    """Apply a binary function, and round its result to a type."""
    return ops.binary(name, a, b, wanted=ops.ResultOptions(dtype))


def _numpy_type(a: Traced) -> np.dtype[Any]:
    """Return NumPy's type for the values of an array. An integer keeps the width that `fuse` holds it in."""
    if a.info.is_scalar:
        return np.dtype(number_kind(a.info.dtype))
    dtype = a.info.dtype if a.is_float else a.info.compute_type
    if hasattr(np, dtype.long_name):
        return dtype.numpy
    return np.dtype(np.float32 if dtype.is_float else np.int8)


def _in_common_type(*arrays: Traced) -> list[Traced]:
    """Return some arrays in the type in which NumPy compares them."""
    dtype = data_type(np.result_type(*map(_numpy_type, arrays)))
    if dtype.is_float and not any(a.is_float for a in arrays):
        raise Unimplemented("no integer type holds both signed values and those of a u64; use astype")
    return [narrowed(narrowed(a, data_type(_numpy_type(a))), dtype) for a in arrays]


def _as_exact_array(traced: Traced, value: Operand) -> Traced:
    """Return an operand as an array. Numbers in a list keep all their digits, which `fuse`'s would not."""
    if not isinstance(value, list | tuple) or first_traced(value) is None:
        return traced.as_array(value)
    return np.stack(_in_common_type(*(_as_exact_array(traced, item) for item in value)))


def _checked_weights(a: Traced, weights: Operand) -> Traced:
    """Return the weights of an array's elements. This ties no trace to the shapes at hand."""
    weights = a.as_array(weights)
    if weights.info.shape != a.info.shape:
        raise InvalidArguments(f"the weights have shape {weights.shape}, but the values have {a.shape}")
    ops.require_mask_fits(a, weights, 0)
    return weights


def _zeros(like: Traced, count: int, dtype: DataType) -> Traced:
    return ops.convert(ops.broadcast_to(ops.convert(like.as_array(0), dtype), (count,)), dtype)


def _bincount(x: Operand, weights: Operand = None, minlength: int = 0) -> Traced:
    """Count into `minlength` bins. A value that would need more is an index that is out of range."""
    x = first_traced(x, weights).as_array(x)
    if x.ndim != 1 or x.is_float:
        raise InvalidArguments(
            f"np.bincount takes a vector of integers, not {x.info.dtype} of shape {x.shape}"
        )
    if operator.index(minlength) < 1:
        raise Unimplemented("the length of np.bincount depends on values; pass a minlength above them all")
    indices = {0: ops.convert(x, S64) if x.info.dtype is BOOL else x}
    if weights is None:
        return ops.scatter_into("wrapping_sum", _zeros(x, minlength, S64), indices, 0, 1, from_end=False)
    weights = _checked_weights(x, weights)
    return ops.scatter_into("sum", _zeros(x, minlength, F64), indices, 0, weights, from_end=False)


def _example_of(bound: Operand) -> Any:
    """Return a number that NumPy promotes as it would this end of a range."""
    if isinstance(bound, NUMBERS):
        return bound
    if bound.ndim:
        raise InvalidArguments(f"the ends of a range are numbers, not of shape {bound.shape}")
    return number_kind(bound.info.dtype)(1) if bound.info.is_scalar else _numpy_type(bound).type(1)


class _EvenBins:
    """Bins of one width, whose edges are computed just as `np.linspace` computes them."""

    def __init__(self, a: Traced, count: int, ends: Any) -> None:
        if count < 1 or (ends is not None and len(ends) != 2):
            raise InvalidArguments("a histogram needs at least one bin, and a range with two ends")
        ends = (np.min(a), np.max(a)) if ends is None else ends
        self._ends = [end if isinstance(end, NUMBERS) else a.as_array(end) for end in ends]
        examples = list(map(_example_of, self._ends))
        edge_type = np.result_type(*examples, _numpy_type(a))
        self._count = count
        self._edge_type = data_type(edge_type) if edge_type.kind == "f" else F64
        self._step_type = data_type(np.linspace(type(examples[0])(0), type(examples[1])(1), 2).dtype)

        first, last = (ops.convert(a.as_array(end), self._step_type) for end in self._ends)
        margin = ops.select(ops.binary("eq", first, last), 0.5, 0.0)  # NumPy widens a range of one point.
        self._first = _typed("sub", first, margin, self._step_type)
        self._last = _typed("add", last, margin, self._step_type)
        width = _typed("sub", self._last, self._first, self._step_type)
        self._step = _typed("div", width, count, self._step_type)
        positions = ops.iota(a, count + 1)
        self.edges = ops.select(ops.binary("eq", positions, count), self._last_edge(), self._edge(positions))
        self._validate(a, examples)

    def _validate(self, a: Traced, examples: list[Any]) -> None:
        if all(isinstance(end, NUMBERS) for end in self._ends):
            try:
                np.histogram_bin_edges(np.empty(0, _numpy_type(a)), self._count, tuple(examples))
            except ValueError as error:
                raise InvalidArguments(str(error)) from None
        else:
            is_valid = (self.edges[1:] > self.edges[:-1]) & (abs(self.edges[1:]) < math.inf)
            ops.require(is_valid, "the range of a histogram must be finite, and wide enough for its bins")

    def _edge(self, position: Traced) -> Traced:
        """Return the lower edge of the bin at a position."""
        offset = _typed("mul", ops.convert(position, self._step_type), self._step, self._step_type)
        return ops.convert(_typed("add", offset, self._first, self._step_type), self._edge_type)

    def _last_edge(self) -> Traced:
        return ops.convert(self._last, self._edge_type)

    def _is_inside(self, a: Traced, x: Traced) -> Traced:
        """Return whether each value is in the range. `x` is `a` in the type of the edges."""
        tests = []
        for name, end, edge in zip(("ge", "le"), self._ends, (self._first, self._last), strict=True):
            is_exact = not a.is_float and isinstance(_example_of(end), int | np.integer)
            tests.append(
                ops.binary(name, *((a, end) if is_exact else (x, ops.convert(edge, self._edge_type))))
            )
        return tests[0] & tests[1]

    def bin_of(self, a: Traced) -> Traced:
        """Return the bin of each value. An estimate is out by at most one, which the edges then show."""
        x = narrowed(narrowed(a, data_type(_numpy_type(a))), self._edge_type)
        first, step = ops.convert(self._first, F64), ops.convert(self._step, F64)
        estimate = ops.unary(
            "floor", _typed("div", _typed("sub", ops.convert(x, F64), first, F64), step, F64)
        )
        position = ops.clip(estimate, 0.0, self._count - 1.0)
        following = _typed("add", position, 1.0, F64)
        position = ops.select(
            ops.binary("lt", x, self._edge(position)),
            _typed("sub", position, 1.0, F64),
            ops.select(ops.binary("ge", x, self._edge(following)), following, position),
        )
        position = ops.binary("min", position, self._count - 1.0)  # The last bin has its upper edge too.
        index_type = data_type("s32") if self._count < 1 << 31 else S64
        return ops.convert(ops.select(self._is_inside(a, x), position, _NO_BIN), index_type)


def _bin_among_edges(a: Traced, edges: Traced) -> Traced:
    if edges.ndim != 1:
        raise InvalidArguments(f"the edges of a histogram are a vector, not of shape {edges.shape}")
    ops.require(a.as_array(edges[1:] >= edges[:-1]), "the edges of a histogram must rise")
    x, edges = _in_common_type(a, edges)
    position = _typed("sub", ops.search_sorted(edges[:-1], x, after_equals=True), 1, S64)
    return ops.select(ops.binary("le", x, edges[-1]), position, _NO_BIN)


def _histogram(
    a: Operand, bins: Operand = 10, range: Any = None, density: bool | None = None, weights: Operand = None
) -> tuple[Traced, Traced]:
    a = first_traced(a, bins, weights).as_array(a)
    if isinstance(bins, str):
        raise Unimplemented(f"the number of bins that {bins!r} gives depends on values; pass a count")
    if weights is not None:
        weights = _checked_weights(a, weights)
    if a.info.dtype is BOOL or (weights is not None and weights.info.dtype is BOOL):
        raise Unimplemented("a histogram is not traced on bools; use astype")
    if isinstance(bins, list | tuple) or getattr(bins, "ndim", 0) > 0:
        edges = _as_exact_array(a, bins)
        index = _bin_among_edges(a, edges)
    else:
        even_bins = _EvenBins(a, operator.index(bins), range)
        edges, index = even_bins.edges, even_bins.bin_of(a)

    dtype = S64 if weights is None else weights.info.dtype
    wraps = weights is None or (a.has_numpy_types and not dtype.is_float)
    zeros: Traced = np.zeros_like(edges[1:], dtype.numpy).astype(dtype.numpy)
    terms = 1 if weights is None else weights
    float_sum = "ordered_sum" if a.has_numpy_types else "sum"
    name = "wrapping_sum" if wraps else float_sum
    counts = ops.scatter_into(name, zeros, {0: index}, 0, terms, from_end=False, checks=False)
    if density:
        widths = ops.convert(
            _typed("sub", edges[1:], edges[:-1], edges.info.dtype if edges.is_float else F64), F64
        )
        counts = ops.convert(counts, F64) / widths / np.sum(counts)
    return counts, edges


def _is_among_sorted(x: Traced, members: Traced) -> Traced:
    return ops.take(members, ops.search_sorted(members, x), clips=True) == x


def _isin(
    element: Operand,
    test_elements: Operand,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Traced:
    """Compare with each member of a small set, and search a large one. No kernel sorts, so NumPy must."""
    is_real = (
        isinstance(test_elements, np.ndarray | list | tuple | range) and first_traced(test_elements) is None
    )
    if is_real:
        test_elements = np.unique(test_elements)
    traced = first_traced(element, test_elements)
    x, members = _in_common_type(*(_as_exact_array(traced, value) for value in (element, test_elements)))
    members = ops.reshape(members, (-1,))
    (count,) = members.coarse_shape
    if not count:
        is_member = np.zeros_like(x, bool)
    elif count <= MAX_COMPARED_ELEMENTS:
        is_member = functools.reduce(operator.or_, (x == members[n] for n in range(count)))
    else:
        if not is_real:
            is_sorted = (members[:-1] <= members[1:]) | (members[1:] != members[1:])  # NaN sorts last.
            advice = f"np.isin needs over {MAX_COMPARED_ELEMENTS} test elements to be sorted; {OUTSIDE}"
            ops.require(is_sorted, advice)
        is_member = _is_among_sorted(x, members)
    return ~is_member if invert else is_member


COUNTS: dict[NumPyFunction, Rule] = {np.bincount: _bincount, np.histogram: _histogram, np.isin: _isin}

"""Holds the rules of sums of products. They are those of `fuse`, less the cases for BLAS."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ...numpy import products
from ...numpy.arraylike import apply_rule, as_traced_arrays, first_traced
from ...primitives.graph.reductions import Reduce
from .cupy import RealArray
from .values import NumPyFunction, RegionRule, Traced, TracedArray, decline

_SHARED = products.MATRIX_PRODUCTS | products.PRODUCTS
_CONVOLUTIONS = (np.convolve, np.correlate)
_ROW_PRODUCTS = (np.vecdot, np.linalg.vecdot, np.vdot)


def _summed_products(function: NumPyFunction, args: Sequence[Traced], kwargs: dict[str, Traced]) -> Traced:
    """Apply a shared rule. If that has a reduction, NumPy multiplies and sums in a single pass too."""
    tracer = first_traced(*args).tracer
    nodes = tracer.trace.flow.nodes
    first_new_node = len(nodes)
    result = apply_rule(function, _SHARED[function], args, kwargs)
    new_nodes = range(first_new_node, len(nodes))
    if any(isinstance(nodes[n], Reduce) for n in new_nodes):
        tracer.fused_by_numpy.update(n for n in new_nodes if nodes[n].label == "mul")
    return result if result.ndim else result.detached(is_scalar=True)


def _matrix_product(function: NumPyFunction, a: Traced, b: Traced) -> Traced:
    """Return a product that has a few terms, two vectors, or a vector and a matrix that is not in memory."""
    a, b = as_traced_arrays(a, b)
    if not (a.ndim and b.ndim):
        decline("NumPy has a way of its own for this product")
    matrices = [x for x in (a, b) if x.ndim > 1]
    is_long = a.coarse_shape[-1] > products.MAX_UNROLLED_TERMS
    if is_long and matrices and (len(matrices) > 1 or matrices[0].is_real):
        decline("BLAS does a matrix product")
    return _summed_products(function, (a, b), {})


def _row_product(function: NumPyFunction, a: Traced, b: Traced, /, **options: Traced) -> Traced:
    return _summed_products(function, as_traced_arrays(a, b), options)


def _einsum(subscripts: Traced, /, *operands: Traced, optimize: Traced = False) -> Traced:
    if not all(type(operand) is TracedArray for operand in operands) or type(optimize) is not bool:
        decline("np.einsum has a rule only for subscripts and arrays")
    result = _summed_products(np.einsum, (subscripts, *operands), {})
    if optimize and (result.ndim != 1 or len({operand.dtype for operand in operands}) > 1):
        decline("NumPy may choose other steps, with other types or another layout")
    return result


def _is_too_long(vector: RealArray) -> bool:
    return vector.size > products.MAX_TAPS


def _convolution(function: NumPyFunction, a: Traced, v: Traced, *args: Traced, **kwargs: Traced) -> Traced:
    a, v = as_traced_arrays(a, v)
    tracer, nodes = a.tracer, a.tracer.trace.flow.nodes
    if all(not x.is_real or tracer.prologue.guard(_is_too_long, x.term) for x in (v, a)) and v.is_real:
        decline(f"a convolution has more than {products.MAX_TAPS} weights")
    first_new_node = len(nodes)
    result = apply_rule(function, _SHARED[function], (a, v, *args), kwargs)
    # NumPy's one loop takes about as long as a pass for each weight.
    tracer.fused_by_numpy.update(n for n in range(first_new_node, len(nodes)) if nodes[n].label != "mul")
    return result


FUNCTIONS: dict[NumPyFunction, RegionRule] = {
    **{function: functools.partial(_matrix_product, function) for function in _SHARED},
    **{function: functools.partial(_row_product, function) for function in _ROW_PRODUCTS},
    **{function: functools.partial(_convolution, function) for function in _CONVOLUTIONS},
    np.einsum: _einsum,
}

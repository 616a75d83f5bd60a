"""Holds the rules of `tw.scan`, `tw.rolling` and `tw.scatter`, which keep their own types within a region."""

from __future__ import annotations

import functools
import operator

import numpy as np

from ...functions import lookups, scans
from ...numpy.arraylike import narrowed
from ...primitives.graph.axes import checked_axis
from ...primitives.ops.lookups import scatter_name
from . import layouts, scatters, sharing
from .operands import is_ordinary_type
from .values import NumPyFunction, RegionRule, Storage, Traced, TracedArray, class_of, decline


def _check_is_large(array: Traced) -> None:
    if type(array) is not TracedArray or not array.tracer.is_large([array]):
        decline("its operands are small")


def _along_axis(
    function: NumPyFunction, name: str, src: TracedArray, *args: Traced, **kwargs: Traced
) -> Traced:
    """Return `tw.scan` or `tw.rolling`. Given a value of the graph, each adds its own nodes."""
    _check_is_large(src)
    tracer, nodes = src.tracer, src.tracer.trace.flow.nodes
    if "layout" in kwargs or not layouts.is_row_major(src.layout) or not tracer.is_real((args, kwargs)):
        decline("the layout of its result is not known")
    source = src.symbol
    first_new_node = len(nodes)
    result = function(name, source, *tracer.pinned(args), **tracer.pinned(kwargs))
    dtype = result.info.dtype
    if not hasattr(np, dtype.long_name) or not is_ordinary_type(dtype.numpy):
        decline(f"NumPy has no type {dtype}")
    result = narrowed(result, dtype)
    tracer.fused_by_numpy.update(set(range(first_new_node, len(nodes))) - {result.node})  # It is a kernel.
    return TracedArray(tracer, Storage(result))


def _scatter(name: str, dst: TracedArray, indices: Traced, src: Traced, axis: int = 0) -> TracedArray:
    sharing.check_writable(dst)
    _check_is_large(indices)
    tracer = dst.tracer
    if tracer.is_on_gpu:
        decline("it would have to check values on the GPU")
    if dst.dtype.kind in "cmM" or not (type(src) is TracedArray or class_of(src) in (int, float)):
        decline("tw.scatter has no rule for these operands")
    terms = src.symbol if type(src) is TracedArray else tracer.node_operand(src)
    axis = checked_axis(operator.index(axis), dst.ndim)
    scatters.scatter(scatter_name(name), dst, {axis: indices}, axis, terms)
    tracer.fused_by_numpy.add(dst.after_views(0).symbol.node)
    return dst


FUNCTIONS: dict[NumPyFunction, RegionRule] = {
    scans.scan: functools.partial(_along_axis, scans.scan),
    scans.rolling: functools.partial(_along_axis, scans.rolling),
    lookups.scatter: _scatter,
}

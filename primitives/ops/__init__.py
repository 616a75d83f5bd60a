"""Every tensor operation, defined once.

An operation is a function that adds nodes to a graph, and returns the `Tensor` of its result. It checks its
options, and converts no operand to another type. Four front ends call these functions, once they have dealt
with their own spellings and rules for types: the array functions, the descriptors, NumPy's functions and
ATen's operations.

Many operations take `wanted`, a `ResultOptions`, which asks for the type or the layout of the result.

>>> from tilewise import MemoryDesc
>>> x = GraphBuilder().input(MemoryDesc((4, 6), "f32"))
>>> reduce("max", binary("mul", transpose(x, (1, 0)), 2.0), axis=1).shape
(6,)
"""

from .builder import GraphBuilder, GraphValue
from .checks import require, require_mask_fits
from .conversions import alias, cast, convert, copy, reinterpret, relabel, reorder
from .custom import call_function, call_kernel
from .elementwise import binary, clip, select, unary, unary_backward, weighted_sum
from .lookups import gather, iota, scatter, scatter_into, search_sorted, take, take_along_axis
from .movement import concat, extend, overlay, pad, repeat, roll, tile
from .powers import constant_power, power
from .quantization import dequantize, quantize, quantize_dynamic
from .randomness import dropout
from .reductions import accumulate, normalize, reduce, softmax
from .results import ResultOptions
from .scans import rolling, running, scan
from .spatial import pool, pool_backward, resample, resample_backward
from .tensor import Tensor
from .view_scatters import scatter_through
from .views import (
    broadcast_to,
    flip,
    reshape,
    slice_axis,
    sliding_windows,
    strided_slice,
    swap_axes,
    transpose,
)
from .windows import window_extremes, wrapping_window_sums

__all__ = [
    "GraphBuilder",
    "GraphValue",
    "ResultOptions",
    "Tensor",
    "accumulate",
    "alias",
    "binary",
    "broadcast_to",
    "call_function",
    "call_kernel",
    "cast",
    "clip",
    "concat",
    "constant_power",
    "convert",
    "copy",
    "dequantize",
    "dropout",
    "extend",
    "flip",
    "gather",
    "iota",
    "normalize",
    "overlay",
    "pad",
    "pool",
    "pool_backward",
    "power",
    "quantize",
    "quantize_dynamic",
    "reduce",
    "reinterpret",
    "relabel",
    "reorder",
    "repeat",
    "require",
    "require_mask_fits",
    "resample",
    "resample_backward",
    "reshape",
    "roll",
    "rolling",
    "running",
    "scan",
    "scatter",
    "scatter_into",
    "scatter_through",
    "search_sorted",
    "select",
    "slice_axis",
    "sliding_windows",
    "softmax",
    "strided_slice",
    "swap_axes",
    "take",
    "take_along_axis",
    "tile",
    "transpose",
    "unary",
    "unary_backward",
    "weighted_sum",
    "window_extremes",
    "wrapping_window_sums",
]  # fmt: skip

"""Decides whether the kernels of a region would be quicker than NumPy, by the planner's cost model.

The answer follows from the graph and the shapes alone. A larger shape never turns it from yes to no.
Throughout, a node is given by its number in the dataflow.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from ...memory.dtypes import F16
from ...primitives.graph import views
from ...primitives.graph.catalogued import CatalogueNode
from ...primitives.graph.checks import AssertAll
from ...primitives.graph.dataflow import Dataflow, live_nodes
from ...primitives.graph.formulas import Formula
from ...primitives.graph.indexing import RowKind
from ...primitives.graph.joins import Join, Overlay
from ...primitives.graph.node import Input, Node
from ...primitives.graph.pointwise import Convert, Where
from ...primitives.graph.reductions import Reduce, Rolling
from ...primitives.graph.scatters import Scatter, index_shape_of
from ...primitives.ops.complexes import ComplexPart
from ...primitives.planning.cost import CPU, MICROSECOND, NANOSECOND, PICOSECOND, Machine, instructions

_ENTRY_TIME = 12 * MICROSECOND  # to pass the operands of a region, and to assign its results
_NUMPY_CALL_TIME = MICROSECOND
# These three are in units of the model's time to move the bytes of a result.
_NUMPY_LOOP_COST = 5  # of one of NumPy's loops, on one core
_SLOW_LOOP_COST = 2  # the extra for a loop that is far from the speed of memory
_PARALLEL_PASS_GAIN = 1  # of a pass that fuses nothing, but has all the cores and needs no new pages
_PARALLEL_PASS_BYTES = 24 << 20  # from which a pass has that gain
_HIDDEN_INSTRUCTIONS = 8  # which NumPy's loops hide behind their loads as well as a kernel does
# NumPy computes these one element at a time, and so takes this many times as long as a kernel's vectors do.
_SCALAR_LOOPS = ("complex_div", "complex_exp", "complex_log", "complex_sqrt", "complex_pow")
_SCALAR_LOOP_FACTOR = 8
_QUICK_REDUCTIONS = ("sum", "wrapping_sum", "mean", "min", "max", "any", "all")  # in NumPy, of a whole array
_COPYING_VIEWS = (views.Roll, views.Repeat, views.TileView)  # views in a graph, but copies in NumPy
# These are the times that a kernel saves on each element, where NumPy's loop is not bound by memory.
_FLOAT_SCAN_GAIN = NANOSECOND  # Each of NumPy's steps waits for the one before.
_WINDOW_GAIN = 200 * PICOSECOND  # for each element of each window
_COUNTING_GAIN = 300 * PICOSECOND  # Threads count into tables of their own.
_INDEXED_WRITE_GAIN = 500 * PICOSECOND  # of an assignment to rows, or by several indices
_GENERAL_AT_GAIN = 8 * NANOSECOND  # of `ufunc.at` on rows, by several indices, or with a cast
_SCATTER_LAUNCHES = 5  # of a scatter that combines its terms, or of any on a GPU


def computing_time(machine: Machine, flow: Dataflow, number: int, elements: int) -> int:
    """Return the time to compute so many elements of a node, or 0 if loading them hides it."""
    node, info = flow.nodes[number], flow.infos[number]
    if isinstance(node, Input | Reduce | Scatter | AssertAll) or info.is_scalar:
        return 0
    inputs = [flow.infos[source] for source in flow.sources[number]]
    count = instructions(node, node.cost(info, inputs))
    return (
        machine.compute_time(count, elements, info.compute_type.width) if count > _HIDDEN_INSTRUCTIONS else 0
    )


def is_work(flow: Dataflow, number: int) -> bool:
    """Return whether NumPy would pass over memory for a node."""
    node = flow.nodes[number]
    is_view = isinstance(node, views.ViewNode) and not isinstance(node, _COPYING_VIEWS)
    has_dimensions = any(flow.infos[value].shape for value in (number, *flow.sources[number]))
    return has_dimensions and not is_view and not isinstance(node, Input)


def _is_slow_in_numpy(flow: Dataflow, number: int) -> bool:
    """Return whether NumPy's loop for a node is far from the speed of memory, even with nothing to fuse."""
    node, info = flow.nodes[number], flow.infos[number]
    if isinstance(node, Reduce):
        return bool(info.shape) or node.name not in _QUICK_REDUCTIONS
    is_transposing = type(node) is Convert and isinstance(
        flow.nodes[flow.sources[number][0]], views.Transpose
    )
    computes_in_halves = not isinstance(node, Convert) and info.dtype is F16
    return is_transposing or isinstance(node, Where) or computes_in_halves


def _keeps_up_with_numpy(flow: Dataflow, number: int) -> bool:
    """Return whether a kernel for just one node is as quick as NumPy's loop, even on one core."""
    node = flow.nodes[number]
    if any(isinstance(other, ComplexPart) for other in flow.nodes):  # The parts must be shuffled.
        return False
    if isinstance(node, Reduce):
        return node.name in ("sum", "mean") and flow.infos[number].dtype.is_float
    if type(node) is Convert:  # It may be a copy, but must not be a fill.
        source = flow.sources[number][0]
        return isinstance(flow.nodes[source], Input) and flow.infos[source].shape == flow.infos[number].shape
    return isinstance(node, CatalogueNode)


def _scatter_gain(flow: Dataflow, number: int, node: Scatter) -> int:
    """Return the time that a scatter saves. NumPy is as quick on a vector, with terms of its own type."""
    dst, src, *indices = (flow.infos[source] for source in flow.sources[number])
    kept_extents = [extent for axis, extent in enumerate(dst.shape) if axis not in node.axes]
    updates = math.prod(index_shape_of(indices)) * math.prod(kept_extents)
    if not node.from_end and len(dst.shape) == 1:  # as in `np.bincount`
        return updates * _COUNTING_GAIN
    if node.name == "set":
        return updates * _INDEXED_WRITE_GAIN if len(dst.shape) > 1 else 0
    return updates * _GENERAL_AT_GAIN if len(dst.shape) > 1 or src.dtype is not dst.dtype else 0


def _scan_gain(flow: Dataflow, number: int, node: Reduce) -> int:
    """Return the time that a scan or a rolling window saves. NumPy is as quick on a vector of integers."""
    info = flow.infos[number]
    if isinstance(node, Rolling):
        return math.prod(info.shape) * node.window * _WINDOW_GAIN
    is_quick = len(info.shape) == 1 and node.name.startswith("wrapping")
    return 0 if is_quick else math.prod(info.shape) * _FLOAT_SCAN_GAIN


def _launch_count(node: Node, is_on_gpu: bool) -> int:
    """Return the launches that a node needs, other than that of a kernel which stores an output."""
    if isinstance(node, Scatter):
        return 2 if node.name == "set" and not is_on_gpu else _SCATTER_LAUNCHES  # One tests the indices.
    return int(isinstance(node, Reduce) and not is_on_gpu)


def _time_saved(flow: Dataflow, number: int, is_pass: bool, saves_pass: bool) -> int:
    """Return the time that NumPy spends on a node, and that a kernel does not.

    `is_pass` tells whether NumPy has a loop just for this node, and `saves_pass` whether a kernel fuses it.
    """
    node, sources = flow.nodes[number], flow.sources[number]
    if isinstance(node, Scatter):
        return _scatter_gain(flow, number, node) if is_pass else 0
    if (isinstance(node, Reduce) and node.row_kind is not RowKind.FOLD) or isinstance(node, Rolling):
        return _scan_gain(flow, number, node) if is_pass else 0
    touched: Sequence[int] = [number]
    if isinstance(node, Overlay):
        touched = sources[1:]  # the patch
    elif isinstance(node, Reduce):
        touched = [number, *sources]
    infos = [flow.infos[value] for value in touched]
    elements = max(math.prod(info.shape) for info in infos)
    nbytes = elements * max(info.dtype.width for info in infos)
    moving_time = CPU.transfer_time(nbytes)
    cost = _NUMPY_LOOP_COST if saves_pass else 0
    if is_pass and not saves_pass and nbytes >= _PARALLEL_PASS_BYTES and _keeps_up_with_numpy(flow, number):
        cost += _PARALLEL_PASS_GAIN
    if is_pass and _is_slow_in_numpy(flow, number):
        cost += _SLOW_LOOP_COST
    slowness = _SCALAR_LOOP_FACTOR if isinstance(node, Formula) and node.name in _SCALAR_LOOPS else 1
    return cost * moving_time + slowness * computing_time(CPU, flow, number, elements)


def _work_behind(flow: Dataflow, number: int, fused_by_numpy: Collection[int]) -> int:
    """Return the work that a value is a view of. Of two interleaved parts, the last stands for both."""
    while flow.sources[number]:
        if number in fused_by_numpy and isinstance(flow.nodes[number], Join):
            number = flow.sources[number][-1]
        elif is_work(flow, number):
            break
        else:
            number = flow.sources[number][0]
    return number


def _nodes_needing_a_pass(
    flow: Dataflow, outputs: Sequence[int], fused_by_numpy: Collection[int]
) -> set[int]:
    """Return the nodes for which a kernel passes over memory, as NumPy does: what it stores or reduces."""
    numbers = {number for number, node in enumerate(flow.nodes) if isinstance(node, Reduce)}
    bases = [flow.sources[n][0] for n, node in enumerate(flow.nodes) if isinstance(node, Scatter)]
    for output in (*outputs, *bases):
        number = _work_behind(flow, output, fused_by_numpy)
        numbers.add(number)
        while isinstance(flow.nodes[number], Overlay):  # whose patch NumPy may have written in place
            number = flow.sources[number][1]
            numbers.add(_work_behind(flow, number, fused_by_numpy) if number in fused_by_numpy else number)
    return numbers


def kernels_pay(
    flow: Dataflow, outputs: Sequence[int], fused_by_numpy: Collection[int], is_on_gpu: bool
) -> bool:
    """Return whether to run a graph as kernels. NumPy takes no pass for the nodes `fused_by_numpy`."""
    steps = [n for n in live_nodes(flow, outputs) if is_work(flow, n)]
    work = [n for n in steps if n not in fused_by_numpy]
    launches = sum(_launch_count(flow.nodes[number], is_on_gpu) for number in steps)
    if is_on_gpu:  # where a launch of CuPy's takes about as long as the entry of a region
        return len(work) > max(len(outputs), launches)
    saved_passes = set(work) - _nodes_needing_a_pass(flow, outputs, fused_by_numpy)
    saved = sum(_time_saved(flow, n, n not in fused_by_numpy, n in saved_passes) for n in steps)
    launches = max(len(outputs), launches)
    return saved > 0 and saved + len(work) * _NUMPY_CALL_TIME > _ENTRY_TIME + launches * CPU.launch

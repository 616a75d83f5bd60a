"""Decides whether the kernels of a region would be quicker than NumPy, by the planner's cost model.

The answer follows from the graph and the shapes alone. A larger shape never turns it from yes to no.
Throughout, a node is given by its number in the dataflow.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from ...memory.dtypes import F16
from ...primitives.graph import views
from ...primitives.graph.dataflow import Dataflow, live_nodes
from ...primitives.graph.joins import Overlay
from ...primitives.graph.node import Input
from ...primitives.graph.pointwise import Convert, Where
from ...primitives.graph.reductions import Reduce
from ...primitives.planning.cost import CPU, MICROSECOND, Machine, instructions

_ENTRY_TIME = 12 * MICROSECOND  # to pass the operands of a region, and to assign its results
_NUMPY_CALL_TIME = MICROSECOND
# These two are in units of the model's time to move the bytes of a result.
_NUMPY_LOOP_COST = 5  # of one of NumPy's loops, on one core
_SLOW_LOOP_COST = 2  # the extra for a loop that is far from the speed of memory
_HIDDEN_INSTRUCTIONS = 8  # which NumPy's loops hide behind their loads as well as a kernel does
_QUICK_REDUCTIONS = ("sum", "wrapping_sum", "mean", "min", "max", "any", "all")  # in NumPy, of a whole array
_COPYING_VIEWS = (views.Roll, views.Repeat, views.TileView)  # views in a graph, but copies in NumPy


def computing_time(machine: Machine, flow: Dataflow, number: int, elements: int) -> int:
    """Return the time to compute so many elements of a node, or 0 if loading them hides it."""
    node, info = flow.nodes[number], flow.infos[number]
    if isinstance(node, Input | Reduce) or info.is_scalar:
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


def _time_saved(flow: Dataflow, number: int, needs_pass: bool) -> int:
    """Return the time that NumPy spends on a node, and that a kernel does not."""
    node, sources = flow.nodes[number], flow.sources[number]
    touched: Sequence[int] = [number]
    if isinstance(node, Overlay):
        touched = sources[1:]  # the patch
    elif isinstance(node, Reduce):
        touched = [number, *sources]
    infos = [flow.infos[value] for value in touched]
    elements = max(math.prod(info.shape) for info in infos)
    moving_time = CPU.transfer_time(elements * max(info.dtype.width for info in infos))
    cost = 0 if needs_pass else _NUMPY_LOOP_COST
    if _is_slow_in_numpy(flow, number):
        cost += _SLOW_LOOP_COST
    return cost * moving_time + computing_time(CPU, flow, number, elements)


def _nodes_needing_a_pass(flow: Dataflow, outputs: Sequence[int]) -> set[int]:
    """Return the nodes for which a kernel passes over memory, as NumPy does: outputs and reductions."""
    numbers = {number for number, node in enumerate(flow.nodes) if isinstance(node, Reduce)}
    for number in outputs:
        while not is_work(flow, number) and flow.sources[number]:  # An output may be a view of the work.
            number = flow.sources[number][0]
        numbers.add(number)
        while isinstance(flow.nodes[number], Overlay):  # whose patch NumPy may have written in place
            number = flow.sources[number][1]
            numbers.add(number)
    return numbers


def kernels_pay(
    flow: Dataflow, outputs: Sequence[int], fused_by_numpy: Collection[int], is_on_gpu: bool
) -> bool:
    """Return whether to run a graph as kernels. NumPy takes no pass for the nodes `fused_by_numpy`."""
    work = [n for n in live_nodes(flow, outputs) if is_work(flow, n) and n not in fused_by_numpy]
    if is_on_gpu:  # where a launch of CuPy's takes about as long as the entry of a region
        return len(work) > len(outputs)
    needing_a_pass = _nodes_needing_a_pass(flow, outputs)
    saved = sum(_time_saved(flow, number, number in needing_a_pass) for number in work)
    launches = max(len(outputs), sum(isinstance(flow.nodes[number], Reduce) for number in work))
    return saved > 0 and saved + len(work) * _NUMPY_CALL_TIME > _ENTRY_TIME + launches * CPU.launch

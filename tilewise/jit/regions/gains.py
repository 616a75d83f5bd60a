"""Whether the kernels of a region would be quicker than NumPy, by the planner's cost model.

The answer follows from the graph and the shapes alone. A larger shape never turns it from yes to no.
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

_ENTRY = 12 * MICROSECOND  # to pass the operands of a region, and to assign its results
_NUMPY_CALL = MICROSECOND
_PASSES = 5  # over the bytes of a result, in the time that one of NumPy's loops takes on one core
_CHEAP = 8  # instructions, which NumPy's loops hide behind their loads as well as a kernel does
_QUICK_REDUCTIONS = ("sum", "wrapping_sum", "mean", "min", "max", "any", "all")  # of a whole array
_COPYING_VIEWS = (views.Roll, views.Repeat, views.TileView)


def computing_time(machine: Machine, flow: Dataflow, number: int, elements: int) -> int:
    """Return the time to compute so many elements of a node, if that is more than it takes to load them."""
    node, info = flow.nodes[number], flow.infos[number]
    if isinstance(node, Input | Reduce) or info.is_scalar:
        return 0
    inputs = [flow.infos[source] for source in flow.sources[number]]
    count = instructions(node, node.cost(info, inputs))
    return machine.computing(count, elements, info.compute_type.width) if count > _CHEAP else 0


def is_work(flow: Dataflow, number: int) -> bool:
    """Return whether NumPy would pass over memory for a node."""
    node = flow.nodes[number]
    is_view = isinstance(node, views.ViewNode) and not isinstance(node, _COPYING_VIEWS)
    has_elements = any(flow.infos[each].shape for each in (number, *flow.sources[number]))
    return has_elements and not is_view and not isinstance(node, Input)


def _is_awkward(flow: Dataflow, number: int) -> bool:
    """Return whether NumPy's loop for a node is far from the speed of memory, even with nothing to fuse."""
    node, info = flow.nodes[number], flow.infos[number]
    if isinstance(node, Reduce):
        return bool(info.shape) or node.name not in _QUICK_REDUCTIONS
    is_copy = type(node) is Convert and isinstance(flow.nodes[flow.sources[number][0]], views.Transpose)
    return is_copy or isinstance(node, Where) or (not isinstance(node, Convert) and info.dtype is F16)


def _saved(flow: Dataflow, number: int, is_stored: bool) -> int:
    """Return the time that NumPy spends on a node, and that a kernel does not."""
    infos = [flow.infos[each] for each in (number, *flow.sources[number])]
    if isinstance(flow.nodes[number], Overlay):
        infos = infos[2:]
    elif not isinstance(flow.nodes[number], Reduce):
        infos = infos[:1]
    elements = max(math.prod(info.shape) for info in infos)
    passes = 2 * _is_awkward(flow, number) + (0 if is_stored else _PASSES)
    moving = CPU.moving(elements * max(info.dtype.width for info in infos))
    return passes * moving + computing_time(CPU, flow, number, elements)


def _stored(flow: Dataflow, outputs: Sequence[int]) -> set[int]:
    """Return the nodes for which a kernel takes a pass, as NumPy does: its outputs and its reductions."""
    found = {number for number, node in enumerate(flow.nodes) if isinstance(node, Reduce)}
    for number in outputs:
        while not is_work(flow, number) and flow.sources[number]:
            number = flow.sources[number][0]
        found.add(number)
        while isinstance(flow.nodes[number], Overlay):  # whose patch NumPy may have written in place
            number = flow.sources[number][1]
            found.add(number)
    return found


def kernels_pay(flow: Dataflow, outputs: Sequence[int], uncounted: Collection[int], is_on_gpu: bool) -> bool:
    """Return whether to run a graph as kernels. NumPy takes no pass of its own for the `uncounted` nodes."""
    work = [
        number for number in live_nodes(flow, outputs) if is_work(flow, number) and number not in uncounted
    ]
    if is_on_gpu:  # where a launch of CuPy's takes about as long as the entry of a region
        return len(work) > len(outputs)
    stored = _stored(flow, outputs)
    saved = sum(_saved(flow, number, number in stored) for number in work)
    launches = max(len(outputs), sum(isinstance(flow.nodes[number], Reduce) for number in work))
    return saved > 0 and saved + len(work) * _NUMPY_CALL > _ENTRY + launches * CPU.launch

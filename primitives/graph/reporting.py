"""Puts a graph's range checks inside its kernels, which then report an element that fails one.

A check has no result that anything reads, so no kernel would compute it. It is therefore attached to an
*edge*, which is a value on its way to a reader. A `ReportingNode` on that edge passes the value on unchanged,
and tests the checked value beside it. An index is usually tested on its own edge, into the lookup.

Kernels compute only the elements that reach an output, and a check must see them all. So it needs a
*complete* edge, along which every element is sure to pass. A check that finds none gets an extra output.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...memory.dtypes import BOOL, S64, U64
from ..scalar.elements import Element, Source
from ..scalar.expression import Value, report
from .casts import Alias
from .dataflow import Dataflow, live_nodes
from .indexing import broadcast_map, loop_index
from .joins import Join, Zero
from .lookups import Iota, Lookup
from .node import ComputeMode, Node, RangeLimit, Shape, ValueInfo
from .pointwise import Convert, Pointwise
from .rewritten import RewrittenGraph, extend_origins
from .scatters import IndexedWrite
from .views import Repeat, Reshape, Roll, TileView, ViewNode

# A report's *tag* has the code of the error in this many low bits, and the limit's `high` above them.
_CODE_BITS = 16
# To compute all the elements of one of these nodes is to read all the elements of its inputs.
_REARRANGING = Join, Repeat, Reshape, Roll, TileView
_Dims = frozenset[int]


class RangeCheck(NamedTuple):
    """One `RangeLimit` of one node of a graph."""

    node: int  # the number of the node that has the limit
    tested: int  # the number of the value that must lie within it
    limit: RangeLimit


def _known_bounds(flow: Dataflow, number: int) -> tuple[int, int]:
    """Return the bounds of a value's compute type, or tighter ones if the value is a view of an `Iota`."""
    source = number
    while isinstance(flow.nodes[source], ViewNode):
        source = flow.sources[source][0]
    node = flow.nodes[source]
    return (0, node.count - 1) if isinstance(node, Iota) else flow.infos[number].compute_type.bounds


def checks_of(flow: Dataflow) -> list[RangeCheck]:
    """Return the graph's checks, without duplicates and without those that cannot fail."""
    checks: dict[tuple[int, RangeLimit], RangeCheck] = {}
    for number, (node, sources) in enumerate(zip(flow.nodes, flow.sources, strict=True)):
        for limit in node.limits([flow.infos[source] for source in sources]):
            tested = sources[limit.position]
            least, greatest = _known_bounds(flow, tested)
            if 0 not in flow.infos[tested].shape and (least < limit.low or greatest > limit.high):
                checks.setdefault((tested, limit), RangeCheck(number, tested, limit))
    return list(checks.values())


def split_tag(tag: int) -> tuple[int, int]:
    """Return the error's code and the limit's `high`, which a `ReportingNode` has packed into a tag."""
    return tag & ((1 << _CODE_BITS) - 1), tag >> _CODE_BITS


class ReportingNode(Node):
    """Gives its first input unchanged, and reports any element of its second that is out of bounds.

    The second input broadcasts to the first. The other four are numbers: the address to report to, the lower
    and the upper bound, and the code of the error.
    """

    kind = "check"
    fatal: bool  # whether a report on CUDA also fails a device-side assert

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        passed = inputs[0]
        maps = tuple(broadcast_map(len(info.shape), len(passed.shape)) for info in inputs)
        return ValueInfo(passed.shape, passed.dtype, ComputeMode(passed.compute_type), passed.layout, maps)

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        passed, tested, *numbers = (source.as_element() for source in inputs)
        address, low, high, code = (number.value for number in numbers)
        element = tested.to(S64).value.resized("i64", signed=True)
        is_outside = (element < low) | (element > high)
        tag = (high << _CODE_BITS) | code

        def with_report(value: Value) -> Value:
            return report(value, is_outside, address, tag, element, self.fatal)

        # A reader may use either the number or its bits, and the other is then dropped as dead code.
        return replace(passed, value=with_report(passed.value), bits=with_report(passed.bits))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 1


class _Edge(NamedTuple):
    """A value on its way to a reader. The outputs count as the inputs of one more node, after the last."""

    reader: int
    position: int  # among the reader's inputs
    source: int


def _dims_read_in_full(flow: Dataflow, number: int, full_dims: _Dims) -> Iterator[tuple[int, _Dims]]:
    """Yield the position of each input that a node is sure to read, and the dimensions that it reads in full.

    `full_dims` has the node's own dimensions that are computed from end to end. For example, `t[i][:, :1]`
    computes only dimension 0 of `t[i]` in full, but that is enough to read all of the vector `i`.
    """
    node, info = flow.nodes[number], flow.infos[number]
    shapes = [flow.infos[source].shape for source in flow.sources[number]]
    if any(0 in shape for shape in (info.shape, *shapes)):
        return
    is_complete = len(full_dims) == len(info.shape)
    if is_complete and (info.domain or isinstance(node, _REARRANGING)):
        for position, shape in enumerate(shapes):
            yield position, frozenset(range(len(shape)))
    elif isinstance(node, Pointwise) and not isinstance(node, Alias | Zero) and not info.seams:
        # An input's dimension is read in full if its index is just the counter of a full dimension of the
        # same extent. A lookup's table and the optional parameters are left out.
        full_extents = {loop_index(dim): info.shape[dim] for dim in full_dims}
        first = len(node.table_axes) if isinstance(node, Lookup) else 0
        for position in range(first, len(shapes) - sum(node.has_parameter)):
            dims = [
                dim
                for dim, (extent, index) in enumerate(zip(shapes[position], info.maps[position], strict=True))
                if full_extents.get(index) == extent or extent == 1
            ]
            yield position, frozenset(dims)


def _complete_edges(flow: Dataflow, outputs: Sequence[int]) -> list[_Edge]:
    """Return, in order, the edges along which kernels are sure to pass every element of a tensor."""
    infos = flow.infos
    edges = [_Edge(len(flow.nodes), position, output) for position, output in enumerate(outputs)]
    # For each value that is sure to be computed, the most dimensions that one reader takes in full.
    full_dims = {output: frozenset(range(len(infos[output].shape))) for output in outputs}
    for number in live_nodes(flow, outputs):
        if isinstance(flow.nodes[number], IndexedWrite):  # It is always stored.
            full_dims[number] = frozenset(range(len(infos[number].shape)))
    for number in reversed(range(len(flow.nodes))):
        if number not in full_dims:
            continue
        for position, dims in _dims_read_in_full(flow, number, full_dims[number]):
            source = flow.sources[number][position]
            full_dims[source] = max(dims, full_dims.get(source, dims), key=len)
            # A check on the base of a write would make it copy that, rather than write it in place.
            is_base = position == 0 and isinstance(flow.nodes[number], IndexedWrite)
            if len(dims) == len(infos[source].shape) and not is_base:
                edges.append(_Edge(number, position, source))
    return sorted(
        edge for edge in edges if not infos[edge.source].is_scalar and 0 not in infos[edge.source].shape
    )


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent == other or extent == 1 for extent, other in pairs)


def _edge_for(check: RangeCheck, flow: Dataflow, edges: Sequence[_Edge]) -> _Edge | None:
    """Return the first of the edges, from the check's own onwards, that the tested value broadcasts to."""
    first = bisect.bisect_left(edges, (check.node, check.limit.position))
    for index in range(first, len(edges)):
        if _broadcasts_to(flow.infos[check.tested].shape, flow.infos[edges[index].source].shape):
            return edges[index]
    return None


def with_reports(
    graph: RewrittenGraph, checks: Sequence[RangeCheck], fatal: bool
) -> tuple[RewrittenGraph, list[RangeLimit]]:
    """Return a copy of the graph with these checks inside it, and the distinct limits of the checks.

    After the original inputs, the copy takes the address to report to, and then `low`, `high` and the error's
    code for each limit. After the original outputs, it has one for each check that found no edge.
    """
    old = graph.flow
    edges = _complete_edges(old, [number for number, _ in graph.outputs])
    checks_on: dict[_Edge | None, list[RangeCheck]] = {}
    for check in checks:
        checks_on.setdefault(_edge_for(check, old, edges), []).append(check)

    new = Dataflow()
    new_numbers = {number: new.input(spec) for number, spec in old.inputs.items()}
    origins = list(old.inputs)
    address = new.input(U64)
    limits = list(dict.fromkeys(check.limit for check in checks))
    bounds_and_code = {limit: (new.input(S64), new.input(S64), new.input(S64)) for limit in limits}

    def attach(check: RangeCheck, value: int) -> int:
        tested = new_numbers[check.tested]
        return new.append(ReportingNode(fatal), value, tested, address, *bounds_and_code[check.limit])

    def read(edge: _Edge) -> int:
        value = new_numbers[edge.source]
        for check in checks_on.get(edge, ()):
            value = attach(check, value)
        return value

    for number, (node, sources) in enumerate(zip(old.nodes, old.sources, strict=True)):
        if number not in old.inputs:
            inputs = [read(_Edge(number, position, source)) for position, source in enumerate(sources)]
            new_numbers[number] = new.append(node, *inputs)
            extend_origins(origins, new, number)
    outputs = [
        (read(_Edge(len(old.nodes), position, number)), desc)
        for position, (number, desc) in enumerate(graph.outputs)
    ]
    for check in checks_on.get(None, ()):
        # Nothing reads this output, so it is stored as bools, which is cheap.
        extra = attach(check, new.append(Convert(dtype=BOOL), new_numbers[check.tested]))
        outputs.append((extra, new.infos[extra].desc))
    extend_origins(origins, new, len(old.nodes) - 1)
    return RewrittenGraph(new, outputs, [graph.origins[origin] for origin in origins]), limits

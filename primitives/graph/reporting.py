"""Puts a graph's checks inside its kernels, which then report a value that fails one.

A check has no result that anything reads. So it rides on a value that is computed anyway: a `ReportingNode`
passes that value on, and tests the checked one beside it. An index rides on itself, on its way to the lookup.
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
from .dataflow import Dataflow
from .indexing import aligned, along
from .joins import Join, Zero
from .lookups import Iota, Lookup
from .node import ComputeMode, Node, RangeLimit, Shape, ValueInfo
from .pointwise import Convert, Pointwise
from .rewritten import RewrittenGraph
from .views import Repeat, Reshape, Roll, TileView, ViewNode

_CODE_BITS = 16  # at the low end of a tag; the limit's `high` is above them
_REARRANGING = Join, Repeat, Reshape, Roll, TileView  # all their elements take all those of their inputs
Dims = frozenset[int]


class RangeCheck(NamedTuple):
    """One limit of one node."""

    node: int
    tested: int  # the value that it applies to
    limit: RangeLimit


def _bounds(flow: Dataflow, number: int) -> tuple[int, int]:
    """Return what a value's type holds, or the ends of a range that it is a view of, as in a gather."""
    source = number
    while isinstance(flow.nodes[source], ViewNode):
        source = flow.sources[source][0]
    node = flow.nodes[source]
    return (0, node.count - 1) if isinstance(node, Iota) else flow.infos[number].compute_type.bounds


def checks_of(flow: Dataflow) -> list[RangeCheck]:
    """Return the graph's checks, but for repeats and those that cannot fail."""
    found: dict[tuple[int, RangeLimit], RangeCheck] = {}
    for number, (node, sources) in enumerate(zip(flow.nodes, flow.sources, strict=True)):
        for limit in node.limits([flow.infos[source] for source in sources]):
            tested = sources[limit.source]
            least, greatest = _bounds(flow, tested)
            if 0 not in flow.infos[tested].shape and (least < limit.low or greatest > limit.high):
                found.setdefault((tested, limit), RangeCheck(number, tested, limit))
    return list(found.values())


def split_tag(tag: int) -> tuple[int, int]:
    """Return the code and the `high` that a `ReportingNode` has put in a tag."""
    return tag & (1 << _CODE_BITS) - 1, tag >> _CODE_BITS


class ReportingNode(Node):
    """Its first input, unchanged. It reports where its second, which broadcasts to that, is out of bounds.

    The other inputs are numbers: the address to report to, the two bounds, and the code of the error.
    """

    kind = "check"
    fatal: bool  # see `report`

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        shape, dtype, mode, layout, *_ = inputs[0]
        maps = tuple(aligned(len(info.shape), len(shape)) for info in inputs)
        return ValueInfo(shape, dtype, ComputeMode(mode.result), layout, maps)

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        passed, tested, *numbers = (source.exact() for source in inputs)
        address, low, high, code = (number.value for number in numbers)
        found = tested.to(S64).value.resized("i64", signed=True)
        outside, tag = (found < low) | (found > high), high << _CODE_BITS | code

        def reported(value: Value) -> Value:
            return report(value, outside, address, tag, found, self.fatal)

        return replace(passed, value=reported(passed.value), bits=reported(passed.bits))

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 1


class _Edge(NamedTuple):
    """A value on its way to a node. Outputs count as the inputs of one more node, after the last."""

    reader: int
    position: int
    source: int


def _dims_read_in_full(flow: Dataflow, number: int, full: Dims) -> Iterator[tuple[int, Dims]]:
    """Give each input that a node is sure to read, and its dimensions that are then read from end to end.

    `full` has those of the node itself. `t[i][:, :1]` reads only dimension 0 of `t[i]` in full, and that
    takes all of `i`.
    """
    node, info = flow.nodes[number], flow.infos[number]
    shapes = [flow.infos[source].shape for source in flow.sources[number]]
    if any(0 in shape for shape in (info.shape, *shapes)):
        return
    if len(full) == len(info.shape) and (info.domain or isinstance(node, _REARRANGING)):
        yield from ((position, frozenset(range(len(shape)))) for position, shape in enumerate(shapes))
    elif isinstance(node, Pointwise) and not isinstance(node, Alias | Zero) and not info.seams:
        walks = {along(dim): info.shape[dim] for dim in full}
        for position in range(1 if isinstance(node, Lookup) else 0, len(shapes) - sum(node.given)):
            pairs = enumerate(zip(shapes[position], info.maps[position], strict=True))
            dims = (dim for dim, (extent, index) in pairs if walks.get(index) == extent or extent == 1)
            yield position, frozenset(dims)


def _whole_edges(flow: Dataflow, outputs: Sequence[int]) -> list[_Edge]:
    """Return, in order, the edges along which kernels are sure to pass every element of a tensor."""
    infos = flow.infos
    edges = [_Edge(len(flow.nodes), position, node) for position, node in enumerate(outputs)]
    full = {node: frozenset(range(len(infos[node].shape))) for node in outputs}
    for number in reversed(range(len(flow.nodes))):
        for position, dims in _dims_read_in_full(flow, number, full[number]) if number in full else ():
            source = flow.sources[number][position]
            full[source] = max(dims, full.get(source, dims), key=len)
            if len(dims) == len(infos[source].shape):
                edges.append(_Edge(number, position, source))
    return sorted(e for e in edges if not infos[e.source].is_scalar and 0 not in infos[e.source].shape)


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(own == other or own == 1 for own, other in pairs)


def _carrier(flow: Dataflow, edges: Sequence[_Edge], check: RangeCheck) -> _Edge | None:
    """Return the first edge, from the check's own on, that has a place for each tested element."""
    for place in range(bisect.bisect_left(edges, (check.node, check.limit.source)), len(edges)):
        if _broadcasts(flow.infos[check.tested].shape, flow.infos[edges[place].source].shape):
            return edges[place]
    return None


def with_reports(
    graph: RewrittenGraph, checks: Sequence[RangeCheck], fatal: bool
) -> tuple[RewrittenGraph, list[RangeLimit]]:
    """Return the graph with these checks inside it, and their distinct limits.

    After its own inputs it takes the address, and then the bounds and the code of each limit. After its own
    outputs it has one for each check that nothing else could carry.
    """
    flow, outputs, earlier = graph
    edges = _whole_edges(flow, [node for node, _ in outputs])
    carried: dict[_Edge | None, list[RangeCheck]] = {}
    for check in checks:
        carried.setdefault(_carrier(flow, edges, check), []).append(check)

    new = Dataflow()
    numbers = {node: new.input(spec) for node, spec in flow.inputs.items()}
    origins, address = list(numbers), new.input(U64)
    limits = dict.fromkeys(check.limit for check in checks)
    bounds_and_codes = {limit: [new.input(S64) for _ in range(3)] for limit in limits}

    def reporting(value: int, check: RangeCheck) -> int:
        return new.append(
            ReportingNode(fatal), value, numbers[check.tested], address, *bounds_and_codes[check.limit]
        )

    def read(edge: _Edge) -> int:
        value = numbers[edge.source]
        for check in carried.get(edge, ()):
            value = reporting(value, check)
        return value

    for number, (node, sources) in enumerate(zip(flow.nodes, flow.sources, strict=True)):
        if number not in flow.inputs:
            numbers[number] = new.append(node, *(read(_Edge(number, *each)) for each in enumerate(sources)))
            origins += [number] * (len(new.nodes) - len(origins))
    end = len(flow.nodes)
    results = [(read(_Edge(end, position, node)), desc) for position, (node, desc) in enumerate(outputs)]
    for check in carried.get(None, ()):
        unread = reporting(new.append(Convert(dtype=BOOL), numbers[check.tested]), check)
        results.append((unread, new.infos[unread].desc))
    origins += [end - 1] * (len(new.nodes) - len(origins))
    return RewrittenGraph(new, results, [earlier[origin] for origin in origins]), list(limits)

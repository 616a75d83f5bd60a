"""Writes a trace as the data of a key, and builds it again from that.

The data has an entry for each value of the dataflow, in order. That of an input has its name and its type,
with its feed if it has one. That of a node has the node and its sources. `lambda x: x * 0.5` has

    {"input": "x", "type": "f32"}
    {"input": "0.5", "type": "f32", "constant": 0.5}
    {"node": {"class": "node.BinaryFunction", "fields": {"name": "mul", ...}}, "sources": [0, 1]}

It holds no shapes, so the trace is built for those of each call.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..engines.calls.arguments import Arguments, ImplicitOperand, operand_names_of
from ..memory.desc import MemoryDesc
from ..memory.dtypes import data_type
from ..memory.errors import InvalidArguments
from ..memory.symbolic import Size
from ..primitives.graph.node import InputSpec, Node
from ..primitives.graph.promotion import NUMBERS
from ..primitives.ops.builder import CompositeCall
from .keys import from_data, to_data
from .trace import Trace


def _value_data(trace: Trace, number: int, sizes: list[Size]) -> dict[str, Any]:
    node: Any
    node, sources = trace.flow.as_added(number)
    if number not in trace.feeds:
        return {"node": to_data(node, sizes), "sources": list(sources)}
    data: dict[str, Any] = {"input": node.name, "type": str(trace.flow.infos[number].dtype)}
    feed = trace.feeds[number]
    if feed is None:
        return data | {"is_number": trace.flow.infos[number].is_scalar}
    if feed.function is None:
        return data | {"constant": to_data(feed.value)}
    return data | {"function": to_data(feed.function), "sources": list(feed.operands)}


def _composite_data(call: CompositeCall, sizes: list[Size]) -> Any:
    operation, rule, args, kwargs, results, is_single = call
    return to_data((operation, rule, args, tuple(kwargs.items()), results, is_single), sizes)


def trace_data(trace: Trace, sizes: list[Size]) -> dict[str, Any]:
    """Return a trace that writes no input as data. Each `Size` that its nodes hold is appended to `sizes`."""
    return {
        "values": [_value_data(trace, number, sizes) for number in range(len(trace.flow.nodes))],
        "outputs": to_data(tuple(trace.outputs)),
        "holes": list(trace.holes),
        "composites": [_composite_data(call, sizes) for call in trace.composite_calls],
        "min_compute_type": to_data(trace.min_compute_type),
    }


def _add_input(trace: Trace, data: dict[str, Any], passed: Iterator[InputSpec]) -> None:
    name, dtype = data["input"], data_type(data["type"])
    if "function" in data:
        trace.input(dtype, name, ImplicitOperand(None, from_data(data["function"]), tuple(data["sources"])))
    elif "constant" in data:
        value = from_data(data["constant"])
        spec: InputSpec = dtype
        if not isinstance(value, NUMBERS):
            (spec,), _ = Arguments([value], (), operand_names_of(name)).describe()
        trace.input(spec, name, ImplicitOperand(value))
    else:
        spec = next(passed)
        if data["is_number"] == isinstance(spec, MemoryDesc):
            raise InvalidArguments(f"{name} must be {'a number' if data['is_number'] else 'a tensor'}")
        if isinstance(spec, MemoryDesc) and spec.dtype.canonical is not dtype:
            raise InvalidArguments(f"{name} has type {spec.dtype}, but the call was recorded for {dtype}")
        trace.input(spec, name)


def trace_from_data(data: dict[str, Any], specs: Sequence[InputSpec], sizes: Sequence[int]) -> Trace:
    """Return the trace that `trace_data` was given, for these passed inputs and these sizes."""
    trace = Trace(min_compute_type=from_data(data["min_compute_type"]))
    passed = iter(specs)
    for value in data["values"]:
        if "input" in value:
            _add_input(trace, value, passed)
            continue
        node = from_data(value["node"], sizes)
        if not isinstance(node, Node):
            raise TypeError(f"{node!r} is not a node")
        trace.flow.append(node, *value["sources"])
    trace.outputs = list(from_data(data["outputs"]))
    trace.holes = list(data["holes"])
    for fields in data["composites"]:
        call = CompositeCall(*from_data(fields, sizes))
        trace.composite_calls.append(call._replace(kwargs=dict(call.kwargs)))
    return trace

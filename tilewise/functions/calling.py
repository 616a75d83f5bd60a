"""What every array function does with its operands: it runs on arrays, or adds to the graph of its values.

An array function packs its options into a **head**, and calls `run(head, operands, out)`. For
`tw.eltwise("elu", x, 0.5, dtype="f16")` those are:

    head = ("eltwise", "f16", None, ("src", "alpha"), "elu")  # name, dtype, layout, operand names, options
    operands = (x, 0.5)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..engines.calls.arguments import Arguments, named
from ..engines.calls.compiled import CompiledCall, outs_of
from ..engines.calls.shortcut import Shortcuts
from ..engines.executable import Executable
from ..engines.graphs import compile_graph
from ..engines.transfer import across_engines
from ..memory.arrays import Array
from ..memory.desc import MemoryDesc, integer
from ..memory.dtypes import data_type
from ..memory.errors import Error, InvalidArguments, add_context
from ..primitives.descriptors.operation import Operation
from ..primitives.graph.indexing import as_block
from ..primitives.graph.promotion import spec_of
from ..primitives.ops import GraphBuilder, GraphValue
from ..primitives.ops.results import NATURAL, ResultOptions, resolve, type_of


class Symbolic(GraphValue):
    """A value of a user's graph. An array function that is given one adds nodes instead of running."""

    def apply(self, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Return `operation(*operands)`, with each operand as a value of this graph."""
        raise NotImplementedError

    def checked(self, check: Callable[[Any], Any]) -> Any:
        """Return this value, passed through `check` at each execution if it is a number."""
        raise NotImplementedError


TensorLike = Array | Symbolic | np.generic
TensorOrNumber = TensorLike | float
Head = tuple[Any, ...]
_T = TypeVar("_T")


class ArrayFunction(NamedTuple):
    """An array function is a function of `ops`, and perhaps the record that describes one call of that.

    Both take the operands and the options by the same keywords. With a record, a call on arrays goes
    through the engine's implementation list. Without one, it is compiled as a graph.
    """

    operation: Callable[..., Any]
    record: Callable[..., Operation] | None
    options: tuple[str, ...] = ()  # the keywords of the options in a head
    keywords: Mapping[str, str] = {}  # of the operands whose names in errors differ
    # For a function of several results, this refuses descriptors of `out` that do not go with the options.
    check_outs: Callable[..., None] | None = None


FUNCTIONS: dict[str, ArrayFunction] = {}
RECORDER: dict[str, Callable[..., Any]] = {}  # which `graphs.recording` fills


def destination(dtype: Any, layout: Any, out: MemoryDesc | None = None) -> Any:
    """Return what `dtype=`, `layout=` and `out=` ask for: `ResultOptions`, or the descriptor of `out`."""
    if not isinstance(layout, str | None):
        raise InvalidArguments(f"layout must be a tag such as 'nhwc' or 'aBcd16b', not {layout!r}")
    wanted = ResultOptions(None if dtype is None else data_type(dtype), layout)
    if out is None:
        return wanted
    if wanted.dtype not in (None, out.dtype.canonical):
        raise InvalidArguments(f"dtype is {wanted.dtype}, but out has {out.dtype}")
    if layout not in (None, "any"):
        asked, found = (MemoryDesc(out.shape, out.dtype, tag) for tag in (layout, out.layout))
        if asked != found:
            raise InvalidArguments(f"layout is {layout!r}, but out has {out.layout!r}")
    return out


def checked(function: str, check: Callable[..., _T], *args: Any) -> _T:
    """Return the result of a check that comes before the call. Its errors name the function too."""
    try:
        return check(*args)
    except Error as error:
        add_context(error, f"tw.{function}")
        raise


def axis_option(function: str, axis: Any) -> int:
    """Return an axis as a plain integer. In a head, 1.0 would be taken for the 1 of an earlier call."""
    return axis if type(axis) is int else checked(function, integer, axis, "axis")


def block_option(function: str, block: Any) -> tuple[int, ...] | None:
    return None if block is None else checked(function, as_block, block)


def refuse_out(out: Any) -> None:
    if out is not None:
        raise InvalidArguments("out= has no meaning inside a graph; return the value instead")


def _list_length(names: Sequence[str], count: int) -> int:
    """Return the length of each operand that is a list, such as "srcs[]". A call has only lists, or none."""
    return count // len(names)


def _keywords(head: Head, operands: Sequence[Any]) -> dict[str, Any]:
    """Return the keyword arguments of a function's operation, and of its record."""
    name, _, _, operand_names, *options = head
    function, length = FUNCTIONS[name], _list_length(operand_names, len(operands))
    arguments = dict(zip(function.options, options, strict=True))
    for place, operand_name in enumerate(operand_names):
        if operand_name.endswith("[]"):
            arguments[operand_name.removesuffix("[]")] = operands[place * length : (place + 1) * length]
        else:
            arguments[function.keywords.get(operand_name, operand_name)] = operands[place]
    return arguments


def _add_to_graph(head: Head, wanted: ResultOptions, *operands: GraphValue) -> Any:
    return FUNCTIONS[head[0]].operation(**_keywords(head, operands), wanted=wanted)


def _compile_as_graph(head: Head, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
    name, dtype, layout, *_ = head
    operands, outs = terms[: arguments.inputs], terms[arguments.inputs :]
    builder, first = GraphBuilder[GraphValue](), destination(dtype, layout, *outs[:1])
    returned = _add_to_graph(head, type_of(first), *(builder.input(spec_of(each)) for each in operands))
    results = returned if isinstance(returned, list) else [returned]
    if check_outs := FUNCTIONS[name].check_outs:
        check_outs(outs, results)
    destinations = [first, *outs[1:], *[NATURAL] * len(results)]
    outputs = [(x.node, resolve(dst, x.info)) for x, dst in zip(results, destinations, strict=False)]
    return compile_graph(builder.flow, outputs, arguments.engine(devices), name)


class _FunctionCalls(CompiledCall):
    """The calls of all the array functions, which their heads tell apart."""

    def operand_name(self, head: Head, count: int, index: int) -> str:
        return named(*head[3], count=_list_length(head[3], count))(index)

    def build(self, head: Head, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        name, dtype, layout, *_ = head
        record = FUNCTIONS[name].record
        if record is None:
            return _compile_as_graph(head, arguments, terms, devices)
        dst = destination(dtype, layout, *terms[arguments.inputs :])
        op = record(**_keywords(head, terms[: arguments.inputs]), dst=dst)
        return across_engines(op, arguments, devices) or arguments.engine(devices).implement(op)


def run_generally(head: Head, operands: Sequence[Any], out: Any) -> Any:
    """Do a call for which there is no shortcut: one on the values of a graph, or on a new kind of array."""
    name, dtype, layout, *_ = head
    for operand in operands:
        if isinstance(operand, Symbolic):
            refuse_out(out)
            return operand.apply(functools.partial(_add_to_graph, head, destination(dtype, layout)), operands)
    takes_several = out is None or FUNCTIONS[name].check_outs is not None
    return _calls.run_generally(head, operands, outs_of(out) if takes_several else (out,))


_calls = _FunctionCalls()
_calls.shortcuts = Shortcuts(
    caller=lambda head: f"tw.{head[0]}",
    general=run_generally,
    record=lambda *call: RECORDER["function"](*call),
)
run = _calls.shortcuts.run

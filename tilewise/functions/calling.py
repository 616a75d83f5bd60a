"""The dispatch that all array functions share.

Given arrays, an array function compiles a kernel and runs it. Given the values of a graph, it adds nodes to
that graph instead.

Each function packs its options into a **head**, a hashable tuple that keys the caches, and calls
`run(head, operands, out)`. For `tw.eltwise("elu", x, 0.5, dtype="f16")` those are:

    head = ("eltwise", "f16", None, ("src", "alpha"), "elu")  # name, dtype, layout, operand names, options
    operands = (x, 0.5)

A head is a bare tuple because one is built and hashed at every call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..engines.calls.arguments import Arguments, operand_names_of
from ..engines.calls.compiled import CompiledCall, outs_of
from ..engines.calls.shortcut import Shortcuts
from ..engines.executable import Executable
from ..engines.graphs import compile_graph
from ..engines.transfer import transfer_for
from ..memory.arrays import Array
from ..memory.checks import integer
from ..memory.desc import MemoryDesc
from ..memory.dtypes import TypeName, data_type
from ..memory.errors import Error, InvalidArguments, add_context
from ..primitives.descriptors.operation import Operation
from ..primitives.graph.axes import Axes, as_axes
from ..primitives.graph.indexing import as_block
from ..primitives.graph.promotion import spec_of
from ..primitives.ops import GraphBuilder, GraphValue
from ..primitives.ops.reductions import AxisOption
from ..primitives.ops.results import DEFAULT_RESULT, ResultOptions, resolve_destination, type_option_of


class Symbolic(GraphValue):
    """A value of a user's graph. An array function that is given one adds nodes instead of running."""

    def apply(self, operation: Callable[..., Any], operands: Sequence[object]) -> Any:
        """Return `operation(*operands)`, with each operand as a value of this graph."""
        raise NotImplementedError

    def scatter(self, name: str, dst: object, indices: Mapping[int, object], place: int, src: object) -> Any:
        """Write to `dst` in place, and return it. The arguments are those of `ops.scatter_into`."""
        raise NotImplementedError

    def checked(self, check: Callable[[Any], object]) -> Symbolic:
        """Return this value, passed through `check` at each execution if it is a number."""
        raise NotImplementedError


TensorLike = Array | Symbolic | np.generic
TensorOrNumber = TensorLike | float
Head = tuple[Any, ...]
_T = TypeVar("_T")


class ArrayFunction(NamedTuple):
    """An array function's entry in `FUNCTIONS`, which says how to turn a head and operands into work.

    `operation` and `describe` take the operands and the options by the same keywords.
    """

    # The function of `ops` that adds the nodes to a graph.
    operation: Callable[..., Any]
    # This makes the `Operation`, such as `tw.Binary`, with which a call on arrays goes through the engine's
    # implementation list. If it is None, the call is compiled as a graph.
    describe: Callable[..., Operation] | None
    # The keyword of each option in a head.
    option_keywords: tuple[str, ...] = ()
    # The keyword of each operand that error messages call by another name.
    operand_keywords: Mapping[str, str] = {}
    # Only a function of several results has this. It refuses descriptors of `out` that do not suit them.
    check_outs: Callable[..., None] | None = None
    # Only a function that is given its first operand as `out`, and writes just the elements that change, has
    # this. It does the write in a user's graph, given a value of that graph and then the usual keywords.
    write_in_graph: Callable[..., Any] | None = None


FUNCTIONS: dict[str, ArrayFunction] = {}  # The module that defines a function adds its entry.

# What records a call in PyTorch's active tracer or in its autograd, by the error that asks for that.
# `graphs/recording.py` adds the entries.
RECORDERS: dict[type[Error], Callable[[Head, Sequence[Any], Any], Any]] = {}


def result_options(dtype: TypeName | None, layout: str | None) -> ResultOptions:
    """Validate a user's `dtype=` and `layout=`, and return what they ask of a result."""
    if not isinstance(layout, str | None):
        raise InvalidArguments(f"layout must be a tag such as 'nhwc' or 'aBcd16b', not {layout!r}")
    return ResultOptions(None if dtype is None else data_type(dtype), layout)


def destination(
    dtype: TypeName | None, layout: str | None, out: MemoryDesc | None = None
) -> MemoryDesc | ResultOptions:
    """Return the descriptor of `out`, which `dtype` and `layout` must agree with, or else those options."""
    wanted = result_options(dtype, layout)
    if out is None:
        return wanted
    if wanted.dtype not in (None, out.dtype.canonical):
        raise InvalidArguments(f"dtype is {wanted.dtype}, but out has {out.dtype}")
    if layout not in (None, "any"):
        # Tags are compared through descriptors, since several tags may spell one layout.
        requested = MemoryDesc(out.shape, out.dtype, layout)
        actual = MemoryDesc(out.shape, out.dtype, out.layout)
        if requested != actual:
            raise InvalidArguments(f"layout is {layout!r}, but out has {out.layout!r}")
    return out


def validated(function: str, check: Callable[..., _T], *args: object) -> _T:
    """Return `check(*args)`, and name the array function `function` in any error that it raises."""
    try:
        return check(*args)
    except Error as error:
        add_context(error, f"tw.{function}")
        raise


def axis_option(function: str, axis: int) -> int:
    """Return an axis as a Python integer. In a head, 1.0 would be taken for the 1 of an earlier call."""
    return axis if type(axis) is int else validated(function, integer, axis, "axis")


def axes_option(function: str, axis: AxisOption) -> Axes:
    """Return one axis, several or None in the form that a head holds."""
    return axis if axis is None or type(axis) is int else validated(function, as_axes, axis)


def block_option(function: str, block: Sequence[int] | None) -> tuple[int, ...] | None:
    """Return the extents of a block in the form that a head holds."""
    return None if block is None else validated(function, as_block, block)


def refuse_out(out: object) -> None:
    """Raise an error if an operation inside a graph was given `out=`."""
    if out is not None:
        raise InvalidArguments("out= has no meaning inside a graph; return the value instead")


def _list_length(names: Sequence[str], count: int) -> int:
    """Return the length of each operand that is a list, such as "srcs[]". A call has only lists, or none."""
    return count // len(names)


def _keyword_arguments(head: Head, operands: Sequence[object]) -> dict[str, Any]:
    """Return the options and the operands of a call, by the keywords of its `ArrayFunction`."""
    name, _, _, operand_names, *options = head
    function = FUNCTIONS[name]
    length = _list_length(operand_names, len(operands))
    arguments = dict(zip(function.option_keywords, options, strict=True))
    for place, operand_name in enumerate(operand_names):
        if operand_name.endswith("[]"):
            arguments[operand_name.removesuffix("[]")] = operands[place * length : (place + 1) * length]
        else:
            arguments[function.operand_keywords.get(operand_name, operand_name)] = operands[place]
    return arguments


def _add_to_graph(head: Head, wanted: ResultOptions, *operands: GraphValue) -> GraphValue | list[GraphValue]:
    return FUNCTIONS[head[0]].operation(**_keyword_arguments(head, operands), wanted=wanted)


def _compile_as_graph(head: Head, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
    """Compile a call that no `Operation` describes. `dtype=` and `layout=` apply to its first result."""
    name, dtype, layout, *_ = head
    operands, outs = terms[: arguments.operand_count], terms[arguments.operand_count :]
    first_destination = destination(dtype, layout, outs[0] if outs else None)

    builder = GraphBuilder[GraphValue]()
    inputs = [builder.input(spec_of(operand)) for operand in operands]
    returned = _add_to_graph(head, type_option_of(first_destination), *inputs)
    results = returned if isinstance(returned, list) else [returned]
    check_outs = FUNCTIONS[name].check_outs
    if check_outs is not None:
        check_outs(outs, results)

    destinations = [first_destination, *outs[1:]]
    destinations += [DEFAULT_RESULT] * (len(results) - len(destinations))
    outputs = [
        (x.node, resolve_destination(dst, x.info)) for x, dst in zip(results, destinations, strict=False)
    ]
    updates = {0: 0} if FUNCTIONS[name].write_in_graph else {}
    return compile_graph(builder.flow, outputs, arguments.engine(devices), name, updates=updates)


class _FunctionCalls(CompiledCall):
    """The one call site of all the array functions, whose heads tell them apart."""

    def operand_name(self, head: Head, count: int, index: int) -> str:
        _, _, _, operand_names, *_ = head
        return operand_names_of(*operand_names, count=_list_length(operand_names, count))(index)

    def output_name(self, head: Head, index: int) -> str:
        return "dst" if FUNCTIONS[head[0]].write_in_graph else "out"

    def build(self, head: Head, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        name, dtype, layout, operand_names, *_ = head
        describe = FUNCTIONS[name].describe
        if describe is None or "seed" in operand_names:  # No `Operation` rounds stochastically.
            return _compile_as_graph(head, arguments, terms, devices)
        dst = destination(dtype, layout, *terms[arguments.operand_count :])
        op = describe(**_keyword_arguments(head, terms[: arguments.operand_count]), dst=dst)
        return transfer_for(op, arguments, devices) or arguments.engine(devices).implement(op)


def run_generally(head: Head, operands: Sequence[object], out: object) -> Any:
    """Do a call for which there is no shortcut: one on the values of a graph, or on a new kind of array."""
    name, dtype, layout, *_ = head
    for operand in operands:
        if isinstance(operand, Symbolic):
            if write := FUNCTIONS[name].write_in_graph:
                return write(operand, **_keyword_arguments(head, operands))
            refuse_out(out)
            operation = functools.partial(_add_to_graph, head, result_options(dtype, layout))
            return operand.apply(operation, operands)
    if out is None or FUNCTIONS[name].check_outs is not None:
        return _calls.run_general_path(head, operands, outs_of(out))
    # A function of one result must not unpack a list, which is then refused as not being an array.
    return _calls.run_general_path(head, operands, (out,))


def inspect(head: Head, operands: Sequence[object]) -> Arguments:
    """Return the arguments of a call that has no `out=`."""
    return _calls.inspect(head, operands, ())


_calls = _FunctionCalls()
_calls.shortcuts = Shortcuts(caller=lambda head: f"tw.{head[0]}", general=run_generally, recorders=RECORDERS)
run = _calls.shortcuts.run

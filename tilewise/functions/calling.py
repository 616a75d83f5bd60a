"""What every array function does with its operands: run a prepared call, or add to a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..engines.calls.arguments import Arguments, OperandNames
from ..engines.calls.shortcut import Shortcuts
from ..engines.calls.site import Build, Site
from ..engines.executable import Executable
from ..engines.transfer import across_engines
from ..memory.arrays import Array
from ..memory.desc import MemoryDesc
from ..memory.dtypes import data_type
from ..memory.errors import Error, InvalidArguments, add_context
from ..primitives.descriptors.operation import Operation, Wanted
from ..primitives.graph import pointwise as nodes
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.indexing import as_block
from ..primitives.graph.node import Info


class Symbolic:
    """A value of a graph. An array function that is given one adds a node instead of running."""

    @property
    def info(self) -> Info:
        raise NotImplementedError

    def apply(self, make: Callable[[int], nodes.Pointwise], operands: Sequence[Any], wanted: Wanted) -> Any:
        """Add `make(rank)`, for the rank of the first operand."""
        raise NotImplementedError

    def extend(self, add: Callable[[Dataflow, int], Sequence[int]]) -> list[Any]:
        """The values of the nodes that `add` makes from this value's."""
        raise NotImplementedError

    def checked(self, check: Callable[[Any], Any]) -> Any:
        """This value, passed through `check` at each execution if it is a number."""
        raise NotImplementedError


TensorLike = Array | Symbolic | np.generic
TensorOrNumber = TensorLike | float
_T = TypeVar("_T")


class ArrayFunction(NamedTuple):
    """Each part takes the function's options last."""

    names: Callable[..., OperandNames]  # from the number of operands
    operation: Callable[..., Operation]  # from a destination and the operands' descriptors or numbers
    node: Callable[..., nodes.Pointwise]  # from the first operand's rank


FUNCTIONS: dict[str, ArrayFunction] = {}
RECORDER: dict[str, Callable[..., Any]] = {}  # which `tracing.recording` fills
_site, _shortcuts = Site(), Shortcuts(lambda head: f"tw.{head[0]}", lambda *call: RECORDER["function"](*call))
run = _shortcuts.run


def destination(dtype: Any, layout: Any, out: MemoryDesc | None = None) -> Any:
    """What `dtype=`, `layout=` and `out=` ask for together."""
    if not isinstance(layout, str | None):
        raise InvalidArguments(f"layout must be a tag such as 'nhwc' or 'aBcd16b', not {layout!r}")
    wanted = Wanted(None if dtype is None else data_type(dtype), layout)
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
    """A check that comes before the call, with the same context in its errors."""
    try:
        return check(*args)
    except Error as error:
        add_context(error, f"tw.{function}")
        raise


def block_option(function: str, block: Any) -> tuple[int, ...] | None:
    return None if block is None else checked(function, as_block, block)


def refuse_out(out: Any) -> None:
    if out is not None:
        raise InvalidArguments("out= has no meaning inside a graph; return the value instead")


def outs_of(out: Any) -> tuple[Any, ...]:
    return () if out is None else tuple(out) if isinstance(out, (list, tuple)) else (out,)


def call(head: tuple[Any, ...], arguments: Arguments, build: Build) -> Sequence[Any]:
    return _site.prepared(head, arguments, build, _shortcuts)(arguments)


def generally(head: tuple[Any, ...], operands: Sequence[Any], out: Any) -> Any:
    name, dtype, layout, *options = head
    function = FUNCTIONS[name]
    for operand in operands:
        if isinstance(operand, Symbolic):
            refuse_out(out)
            wanted = destination(dtype, layout)
            return operand.apply(lambda rank: function.node(rank, *options), operands, wanted)
    outs = () if out is None else (out,)
    arguments = Arguments(operands, outs, lambda index: function.names(len(operands), *options)(index))

    def build(terms: list[Any], devices: list[Any]) -> Executable:
        dst = destination(dtype, layout, *terms[len(operands) :])
        op = function.operation(dst, terms[: len(operands)], *options)
        return across_engines(op, arguments, devices) or arguments.engine(devices).implement(op)

    return call(head, arguments, build)[0]


def filled(terms: Sequence[Any], given: Sequence[bool]) -> list[Any]:
    remaining = iter(terms)
    return [next(remaining) if there else None for there in given]

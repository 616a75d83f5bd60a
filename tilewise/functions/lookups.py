"""The array function that looks up. Its operands and result are as for the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..engines.calls.arguments import Arguments, named
from ..engines.executable import Executable
from ..engines.graphs import compile_graph
from ..memory.arrays import Array
from ..memory.dtypes import TypeName
from ..primitives.descriptors.attributes import tensor
from ..primitives.descriptors.operation import resolve, spec_of
from ..primitives.graph.dataflow import Dataflow
from ..primitives.graph.lookups import Take
from ..primitives.graph.pointwise import checked_axis
from .calling import Symbolic, TensorLike, TensorOrNumber, call, destination, refuse_out, run


def _node(axis: Any, rank: int) -> Take:
    return Take((checked_axis(axis, rank),), checked_axis(axis, rank))


def _generally(head: tuple[Any, ...], operands: Sequence[Any], out: Any) -> Any:
    _, dtype, layout, axis, _ = head
    for operand in operands:
        if isinstance(operand, Symbolic):
            refuse_out(out)
            return operand.apply(lambda rank: _node(axis, rank), operands, destination(dtype, layout))
    arguments = Arguments(operands, () if out is None else (out,), named("src", "indices"))

    def build(terms: list[Any], devices: list[Any]) -> Executable:
        flow, src = Dataflow(), tensor(terms[0], "src")
        result = flow.add(_node(axis, len(src.shape)), flow.input(src), flow.input(spec_of(terms[1])))
        dst = resolve(destination(dtype, layout, *terms[2:]), flow.infos[result])
        return compile_graph(flow, [(result, dst)], arguments.engine(devices), "take")

    return call(head, arguments, build)[0]


def take(
    src: TensorLike,
    indices: TensorOrNumber,
    axis: int = 0,
    *,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """The entries of `src` at `indices` along `axis`. A negative index counts from the end.

    For one out of range the CPU raises an `IndexError` and writes nothing, and a GPU raises it at a later
    call or wait.

    >>> take(np.array([[1, 2], [3, 4], [5, 6]]), np.array([2, -3]))
    array([[5, 6],
           [1, 2]])
    """
    return run(("take", dtype, layout, axis, type(axis)), (src, indices), out, _generally)

"""From an expression over elements to a program. It knows no extent, so it is done once for all shapes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ...memory.dtypes import DataType
from ..graph.lookups import LookupTable
from ..graph.node import ComputeMode, Node
from ..scalar.elements import Element, Scalar, stored
from ..scalar.expression import Operand, Program, Recorder, Role, constant


class Apply(NamedTuple):
    node: Node
    mode: ComputeMode
    inputs: tuple[int, ...]  # earlier terms


Lowered = Operand | Apply  # an Operand is read


@functools.lru_cache(maxsize=1024)
def lower(
    terms: tuple[Lowered, ...], results: tuple[tuple[int, Operand], ...]
) -> tuple[Program, tuple[int, ...]]:
    """The program that stores each (term, operand) of `results`, and the term that each of its inputs reads.

    A number is an input for each type that it is asked for in.
    """
    recorder, values, reads = Recorder(), list[Any](), list[int]()

    @functools.cache
    def read(term: int, operand: Operand, dtype: DataType) -> Element:
        reads.append(term)
        return stored(recorder.input(operand._replace(dtype=dtype)), dtype)

    for number, term in enumerate(terms):
        if isinstance(term, Apply):
            values.append(term.node.lower(term.mode, *(values[n] for n in term.inputs)).to(term.mode.result))
        elif term.is_scalar:
            values.append(Scalar(term.dtype, functools.partial(read, number, term)))
        elif term.role is Role.TABLE:
            reads.append(number)
            values.append(LookupTable(term.dtype, recorder.input(term), term.entries))
        else:
            values.append(read(number, term, term.dtype))
    stores = [values[term].to(output.dtype).bits for term, output in results]
    program, kept = recorder.finish(stores, [output for _, output in results])
    return program, tuple(reads[index] for index in kept)


@functools.cache
def zeros(dtype: DataType) -> Program:
    recorder = Recorder()
    return recorder.finish([constant(recorder, Operand(dtype).register, 0)], [Operand(dtype)])[0]

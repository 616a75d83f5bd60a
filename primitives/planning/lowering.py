"""Turns the expression for one element into a program.

The expression is a list of terms, each of which either reads an operand or applies a node to earlier terms.
Terms hold no extent and no stride, so one lowering is cached for all shapes.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ...memory.dtypes import DataType
from ..graph.lookups import LookupTable
from ..graph.node import ComputeMode, Node
from ..scalar.elements import Element, Scalar, stored
from ..scalar.expression import constant
from ..scalar.program import Operand, Program, Recorder, Role


class Apply(NamedTuple):
    """A term that applies a node to the values of earlier terms."""

    node: Node
    mode: ComputeMode
    inputs: tuple[int, ...]  # the positions of those terms


Term = Operand | Apply  # an Operand is a term that reads it


@functools.lru_cache(maxsize=1024)
def lower(
    terms: tuple[Term, ...], results: tuple[tuple[int, Operand], ...]
) -> tuple[Program, tuple[int, ...]]:
    """Return the program that stores each (term, output) of `results`, and the term of each of its inputs.

    The host converts numbers, so a number becomes a separate input for each type in which a node asks for it.
    """
    recorder = Recorder()
    values: list[Any] = []  # for each term an Element, a Scalar or a LookupTable, as its readers expect
    input_terms: list[int] = []

    @functools.cache
    def read(number: int, operand: Operand, dtype: DataType) -> Element:
        input_terms.append(number)
        return stored(recorder.input(operand._replace(dtype=dtype)), dtype)

    for number, term in enumerate(terms):
        if isinstance(term, Apply):
            element = term.node.lower(term.mode, *(values[n] for n in term.inputs))
            values.append(element.to(term.mode.result))
        elif term.is_scalar:
            values.append(Scalar(term.dtype, functools.partial(read, number, term)))
        elif term.role is Role.TABLE:
            input_terms.append(number)
            values.append(LookupTable(term.dtype, recorder.input(term), term.entries))
        else:
            values.append(read(number, term, term.dtype))
    stored_bits = [values[number].to(output.dtype).bits for number, output in results]
    program, live_inputs = recorder.finish(stored_bits, [output for _, output in results])
    return program, tuple(input_terms[index] for index in live_inputs)


@functools.cache
def zeros_program(dtype: DataType) -> Program:
    """Return the program that stores an element whose bits are all zero."""
    recorder, output = Recorder(), Operand(dtype)
    program, _ = recorder.finish([constant(recorder, output.register, 0)], [output])
    return program

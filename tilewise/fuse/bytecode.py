"""Finds, from a function's bytecode, the names and the constants through which it can reach other objects."""

from __future__ import annotations

import dis
import functools
import re
from types import CodeType
from typing import NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
# These reach an object by no name that can be followed: an import, or a class pattern's positional fields.
_HIDDEN_LOADS = ("IMPORT_NAME", "MATCH_CLASS")
# These could turn an array into a number or a decision: a branch, `not`, `in`, a subscript, a loop and `@`.
# The pattern is matched with an instruction's name and argument, as in "BINARY_OP @".
_READING_INSTRUCTIONS = re.compile(
    r"\w*_IF_(TRUE|FALSE)|UNARY_NOT|CONTAINS_OP|BINARY_SUBSCR|GET_ITER|BINARY_OP [@\[]"
)


class CodeReferences(NamedTuple):
    """The references of some code include those of all the functions that are defined inside it."""

    constants: list[object]
    globals: set[str]
    attributes: set[str]  # every other name that it uses
    may_read_arrays: bool  # whether it could turn an array into a number or a decision
    has_hidden_loads: bool  # whether it reaches objects other than by those names


@functools.lru_cache(maxsize=256)
def references_of(outermost: CodeType) -> CodeReferences:
    """Return what a function's code refers to.

    >>> references = references_of((lambda x: np.exp(x) * settings.gain).__code__)
    >>> sorted(references.globals), sorted(references.attributes), references.may_read_arrays
    (['np', 'settings'], ['exp', 'gain'], False)
    """
    codes = [outermost]
    constants: list[object] = []
    instructions: list[dis.Instruction] = []
    for code in codes:  # The list grows as nested functions are found.
        codes += [value for value in code.co_consts if isinstance(value, CodeType)]
        constants += [value for value in code.co_consts if not isinstance(value, CodeType)]
        instructions += dis.get_instructions(code)
    with_names = [op for op in instructions if op.opcode in dis.hasname]
    return CodeReferences(
        constants=constants,
        globals={op.argval for op in with_names if op.opname in _GLOBAL_LOADS},
        attributes={op.argval for op in with_names if op.opname not in _GLOBAL_LOADS},
        may_read_arrays=any(_READING_INSTRUCTIONS.match(f"{op.opname} {op.argrepr}") for op in instructions),
        has_hidden_loads=any(op.opname in _HIDDEN_LOADS for op in instructions),
    )

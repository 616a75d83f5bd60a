"""What can be told of a function from its instructions."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

_READS = "LOAD_GLOBAL", "LOAD_DEREF"


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*dis.get_instructions(code), *itertools.chain.from_iterable(map(_instructions, inner))]


def names_in(code: types.CodeType) -> Iterator[str]:
    return (op.argval for op in _instructions(code) if op.opcode in dis.hasname)


@functools.lru_cache(maxsize=1024)
def tests_identity(code: types.CodeType) -> bool:
    """Whether it has an `is` or a `case` that a stand-in for a class would fail."""
    return any(
        b.opname == "MATCH_CLASS" or (b.opname == "IS_OP" and a.opname != "LOAD_CONST")
        for a, b in itertools.pairwise(_instructions(code))
    )


def only_appends(code: types.CodeType, name: str) -> bool:
    pairs = itertools.pairwise(_instructions(code))
    return all(b.argval == "append" for a, b in pairs if a.argval == name and a.opname in _READS)


def reads_outside(method: Any) -> bool:
    """Whether it is a function that someone wrote, rather than generated, and that reads a variable."""
    code = (
        getattr(inspect.unwrap(method), "__code__", None) if isinstance(method, types.FunctionType) else None
    )
    if code is None or code.co_filename.startswith("<string"):
        return False
    return any(op.opname in _READS for op in _instructions(code))

"""A user's `numba.vectorize` function, as a node."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..engines.cpu.compiler import numba_internals
from ..memory.dtypes import data_type
from ..memory.errors import Unimplemented
from ..primitives.graph.foreign import ForeignFunction


def is_vectorized(function: Any) -> bool:
    return type(function).__name__ == "DUFunc"


def loop_for(function: Any, kinds: Sequence[Any]) -> ForeignFunction:
    """The loop that a call would run on operands of these dtypes, or `int` and `float` for Python numbers."""
    function(
        *(kind(1) if isinstance(kind, type) else np.empty(0, kind) for kind in kinds)
    )  # which compiles it
    return _foreign(function, function.ufunc.resolve_dtypes((*kinds, None)))


@functools.lru_cache(maxsize=256)
@numba_internals()
def _foreign(function: Any, loop: tuple[np.dtype[Any], ...]) -> ForeignFunction:
    import numba

    *parameters, result = types = tuple(map(data_type, loop))
    signature, dispatcher = (
        numba.from_dtype(loop[-1])(*map(numba.from_dtype, loop[:-1])),
        function._dispatcher,
    )
    compiled = next(each for each in dispatcher.overloads.values() if each.signature.args == signature.args)
    if not _definition(compiled):  # it came from Numba's cache, which keeps only machine code
        options = {"error_model": "numpy", "fastmath": dispatcher.targetoptions.get("fastmath", False)}
        (compiled,) = numba.njit(signature, **options)(dispatcher.py_func).overloads.values()
    if "%excinfo" in _definition(compiled).partition("\n")[2]:
        raise Unimplemented(
            f"{function.__name__} can raise an error or allocate, which a kernel cannot; "
            "return NaN in place of raising, or call it outside the function"
        )
    # Numba numbers its names in the order of compiling, which would defeat the disk cache.
    module, name = compiled.library.get_llvm_str(), compiled.fndesc.llvm_func_name
    symbol = "user_" + hashlib.sha256(f"{module}{types}".replace(name[3:], "").encode()).hexdigest()[:16]
    module = module.replace(name, symbol).replace(name[3:], symbol)
    return ForeignFunction(function.__name__, symbol, module, tuple(parameters), result)


def _definition(compiled: Any) -> str:
    name = re.escape(compiled.fndesc.llvm_func_name)
    found = re.search(rf'^define [^@\n]*@"?{name}"?\(.*?^}}', compiled.library.get_llvm_str(), re.M | re.S)
    return found[0] if found else ""

"""What a watch knows about libraries, whose code it does not follow as it does a user's.

A library's function is **pure** here if its result depends on its arguments alone. Code **reads** an array
if it turns the elements into a Python number or a decision, which a trace would then hold as a constant.
"""

from __future__ import annotations

import re
import sys
import types
from typing import Any

import numpy as np

_LIBRARIES = {"numpy", "ml_dtypes", "torch", "cupy", "jax", "tilewise", *sys.stdlib_module_names}
# All functions of these modules are pure, apart from those that `UNPREDICTABLE_NAMES` matches.
_PURE_MODULES = set("builtins math _operator _functools functools itertools ml_dtypes tilewise".split())
# A function may use these modules. Their attributes are taken never to change.
TRUSTED_MODULES = {"numpy", "torch", "cupy", "jax", "operator", *_PURE_MODULES}
# NumPy's functions that dispatch on arrays are pure, and so are these, which make an array or a setting.
_NUMPY_CONSTRUCTORS = {"array", "asarray", "arange", "ones", "zeros", "full", "eye", "dtype", "errstate"}
_NumPyDispatcher = type(np.concatenate)

# What has one of these names uses state outside the program, or reaches objects by names that are computed.
UNPREDICTABLE_NAMES = re.compile(
    r"rand.*|get_num_threads|engine.*|open|input|print|[gs]etattr|attrgetter|methodcaller|vars|dir|globals|eval"
    r"|exec|type|__(dict|class|import|globals|getattribute)__"
)
# These functions and attributes only make other arrays, or give an array's shape or type.
NON_READING_NAMES = {"astype", "clip", "round", "where", "concatenate", "shape", "ndim", "size", "dtype"}
# These may read an array: every other attribute of NumPy's, and some of PyTorch's and CuPy's.
READING_NAMES = {*dir(np.ndarray), "numpy", "get", "reduce", "equal", "allclose", "is_nonzero"}
READING_NAMES -= NON_READING_NAMES


def library_of(module_name: object) -> str:
    """Return the library that a module belongs to, or "" if it is taken for the user's own."""
    root = str(module_name).partition(".")[0]
    return root if root in _LIBRARIES else ""


def is_torch_module(value: object) -> bool:
    """Return whether a value is a `torch.nn.Module`, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _defining_library(function: Any) -> str:
    if isinstance(function, types.FunctionType):  # Its `__module__` may have been copied from another's.
        return library_of(function.__globals__["__name__"])
    return library_of(getattr(function, "__module__", None) or "builtins")


def _is_numeric_type(value: object) -> bool:
    """Return whether a value is a class such as `np.float32`, or one that describes such a class."""
    return isinstance(value, type) and (issubclass(value, np.generic) or value.__name__ in ("finfo", "iinfo"))


def is_pure(function: object) -> bool:
    """Return whether a library's function or class is known to be pure."""
    name = getattr(function, "__name__", "")
    is_memoised = vars(type(function)).get("cache_clear")  # It wraps a function that may be anyone's.
    if not name or UNPREDICTABLE_NAMES.fullmatch(name) or is_memoised:
        return False
    if _is_numeric_type(function):
        return True
    library = _defining_library(function)
    if library == "numpy":
        return isinstance(function, _NumPyDispatcher) or name in _NUMPY_CONSTRUCTORS
    # Another library's closure may hold anything, such as a user's function that it decorates.
    return library == "tilewise" or (library in _PURE_MODULES and not getattr(function, "__closure__", None))


def may_read_arrays(function: object) -> bool:
    """Return whether a library's pure function or class could read an array that it is given."""
    if _defining_library(function) == "tilewise" or _is_numeric_type(function):
        return False
    name = getattr(function, "__name__", "")
    return name not in NON_READING_NAMES and name != "abs"

"""Recognises CuPy's arrays and functions. A function follows the rule of its namesake in NumPy or SciPy."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

RealArray: TypeAlias = Any  # an actual array of NumPy's or CuPy's, as opposed to a stand-in

_NAMESAKE_MODULES = {"cupy": "numpy", "cupy.linalg": "numpy.linalg", "cupyx.scipy.special": "scipy.special"}


def is_cupy_array(value: object) -> bool:
    return "cupy" in sys.modules and type(value) is getattr(sys.modules["cupy"], "ndarray", None)


def is_array(value: object) -> bool:
    """Return whether a value is an array of NumPy or CuPy. A subclass, with its own operators, is not."""
    return type(value) is np.ndarray or is_cupy_array(value)


@functools.cache
def _namesakes_in(module: str) -> dict[int, Callable[..., Any]]:
    """Return the namesake of each function in one of CuPy's modules, by the id of that function."""
    in_cupy = vars(sys.modules[module])
    in_numpy = vars(importlib.import_module(_NAMESAKE_MODULES[module]))
    return {
        id(in_cupy[name]): in_numpy[name]
        for name in sorted(in_cupy.keys() & in_numpy.keys())
        if callable(in_cupy[name]) and in_cupy[name] is not in_numpy[name]
    }


def namesake(function: object) -> Callable[..., Any] | None:
    """Return NumPy's or SciPy's function for one of CuPy's, and None for anything else."""
    if sys.modules.get("cupy"):
        for module in _NAMESAKE_MODULES:
            counterpart = _namesakes_in(module).get(id(function)) if sys.modules.get(module) else None
            if counterpart is not None:
                return counterpart
    return None

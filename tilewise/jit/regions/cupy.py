"""CuPy's arrays and functions, which follow the rules of their namesakes in NumPy and SciPy."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import numpy as np

_NAMESAKES = {"cupy": "numpy", "cupy.linalg": "numpy.linalg", "cupyx.scipy.special": "scipy.special"}


def is_cupy_array(value: Any) -> bool:
    return "cupy" in sys.modules and type(value) is getattr(sys.modules["cupy"], "ndarray", None)


def is_array(value: Any) -> bool:
    """Return whether a value is an array of NumPy or CuPy. A subclass, with its own operators, is not."""
    return type(value) is np.ndarray or is_cupy_array(value)


@functools.cache
def _namesakes(module: str) -> dict[int, Any]:
    ours, theirs = vars(sys.modules[module]), vars(importlib.import_module(_NAMESAKES[module]))
    names = (name for name in ours.keys() & theirs.keys() if callable(ours[name]))
    return {id(ours[name]): theirs[name] for name in sorted(names) if ours[name] is not theirs[name]}


def namesake(function: Any) -> Any:
    """Return NumPy's or SciPy's function for one of CuPy's, and None for anything else."""
    if "cupy" in sys.modules:
        for module in _NAMESAKES:
            if module in sys.modules and (found := _namesakes(module).get(id(function))) is not None:
                return found
    return None

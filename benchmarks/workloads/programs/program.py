"""The record that describes one benchmark program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

SIZES = ("tiny", "cache", "large")


@dataclass(frozen=True)
class Program:
    """A program, its kind, and the maker of its arguments.

    `make(rng, size)` returns a fresh tuple of arguments. Size "tiny" has a few hundred elements, "cache"
    has a working set of up to about 2 MB, and "large" is well past a cache of 32 MB.

    A program's outcome is what it returns and what it leaves in its arguments. Two correct implementations
    agree on each array to 1e-6 in float64 and 1e-3 in float32. Fields pass through zero, so the error is
    measured against the array's largest magnitude. Where a threshold or chaos lets the last bit decide an
    element, `may_differ` is the share of an array's elements that may miss this bound.
    """

    function: Callable[..., Any]
    kind: str
    make: Callable[[np.random.Generator, str], tuple]
    may_differ: float = 0.0

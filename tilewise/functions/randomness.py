"""Dropout, and the seeds that it and stochastic rounding take.

`elementwise.py` describes operands and results.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..memory.arrays import Array
from ..memory.dtypes import TypeName
from ..memory.errors import InvalidArguments
from ..primitives.graph.promotion import NUMBERS, as_number
from ..primitives.graph.randomness import check_seed_info
from ..primitives.ops import randomness
from .calling import FUNCTIONS, ArrayFunction, Symbolic, TensorLike, TensorOrNumber, run, validated

FUNCTIONS["dropout"] = ArrayFunction(randomness.dropout, None)


def _signed_seed(seed: object) -> int:
    """Validate a seed, and return the s64 that has its bits, so that one kernel serves every seed."""
    number = as_number(seed, "seed")
    if type(number) is not int or not -(1 << 63) <= number < 1 << 64:
        raise InvalidArguments(f"seed must be an integer that fits 64 bits, not {seed!r}")
    return number - (1 << 64) if number >= 1 << 63 else number


def _checked_probability(p: object) -> float:
    number = as_number(p, "p")
    if number is None or not 0 <= number <= 1:
        raise InvalidArguments(f"p must be a probability from 0 to 1, not {p!r}")
    return float(number)


def _drop_threshold(p: object) -> float:
    """Return the number that a dropped element's random word is under. A kernel gets it rounded to a u32."""
    return _checked_probability(p) * 2.0**32


def _keep_scale(p: object) -> float:
    """Return the factor for the elements that are kept, or 0 if none is."""
    kept_share = 1 - _checked_probability(p)
    return 1 / kept_share if kept_share else 0.0


def _at_each_call(function: str, compute: Callable[[Any], float], number: object) -> Any:
    """Return `compute(number)`. For a number of a graph, that is computed whenever the graph runs."""
    return number.checked(compute) if isinstance(number, Symbolic) else validated(function, compute, number)


def _seed_operand(function: str, seed: object) -> Any:
    """Validate a seed as far as the graph does not, and return the operand that stands for it."""
    if isinstance(seed, Symbolic):
        validated(function, check_seed_info, seed.info)
    elif not (seed is None or isinstance(seed, (*NUMBERS, str, list, tuple))):
        return seed  # It is an array.
    return _at_each_call(function, _signed_seed, seed)


def rounding_seed(function: str, rounding: str, seed: object) -> dict[str, Any]:
    """Validate `rounding=` and `seed=`. Return the operands that they add to a call, by name."""
    if not isinstance(rounding, str) or rounding not in ("nearest", "stochastic"):
        raise InvalidArguments(f"tw.{function}: rounding is 'nearest' or 'stochastic', not {rounding!r}")
    if (rounding == "stochastic") != (seed is not None):
        raise InvalidArguments(f"tw.{function}: rounding='stochastic' and seed= go together")
    return {} if seed is None else {"seed": _seed_operand(function, seed)}


def dropout(
    src: TensorLike,
    p: float | Symbolic,
    *,
    seed: TensorOrNumber,
    dtype: TypeName | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """Set each element to 0 with the probability `p`, and multiply the others by `1 / (1 - p)`.

    Which elements are dropped depends only on `seed` and on their row-major indices. The seed is a 64-bit
    integer, as a number or an array of rank 0.

    >>> dropout(np.ones(8, np.float32), 0.5, seed=0)
    array([0., 2., 2., 2., 2., 0., 2., 0.], dtype=float32)
    """
    if isinstance(p, Symbolic) and not p.info.is_scalar:
        raise InvalidArguments("tw.dropout: p must be a number, not a tensor")
    threshold, scale = (_at_each_call("dropout", compute, p) for compute in (_drop_threshold, _keep_scale))
    operands = src, threshold, scale, _seed_operand("dropout", seed)
    return run(("dropout", dtype, layout, ("src", "threshold", "scale", "seed")), operands, out)

"""The rules for ATen's scans. `rules.py` says what a rule is."""

from __future__ import annotations

import functools
from typing import Any

from ..primitives import ops
from .builder import AtenBuilder, AtenRule, AtenValue, widened
from .layer_operators import NAMESPACE


def _accumulate(
    name: str, builder: AtenBuilder, x: AtenValue, dim: int, dtype: Any = None, reverse: bool = False
) -> AtenValue:
    """Return the running sums or products of elements that are first cast to the result. Integers wrap."""
    x = builder.cast(x, builder.types.result)
    if not x.ndim:
        return x
    if not x.dtype.is_float:
        return ops.running(f"wrapping_{name}", x, dim, reverse=reverse)
    return ops.running(name, x, dim, reverse=reverse, min_compute_type=widened(builder.types.common))


def _extremes(name: str, builder: AtenBuilder, x: AtenValue, dim: int) -> AtenValue:
    return ops.running(name, x, dim) if x.ndim else x


# The scans that round at each step.
ACCUMULATIONS: dict[str, AtenRule] = {
    "cumsum.default": functools.partial(_accumulate, "sum"),
    "cumprod.default": functools.partial(_accumulate, "prod"),
    f"{NAMESPACE}.reverse_cumsum": functools.partial(_accumulate, "sum", reverse=True),
}
SCANS: dict[str, AtenRule] = {
    **ACCUMULATIONS,
    **{f"{NAMESPACE}.cum{name}": functools.partial(_extremes, name) for name in ("max", "min")},
}

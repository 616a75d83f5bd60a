"""The operators that stand in a traced graph for layers of ours which have no ATen operation of their own.

Each has a rule, so its kernel in Python runs only where a graph is not translated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..functions.randomness import dropout

NAMESPACE = "tilewise_layers"
_library = torch.library.Library(NAMESPACE, "DEF")


def _define(schema: str, kernel: Any, fake_kernel: Any = None) -> Any:
    """Register an operator, and return its overload. Without `fake_kernel`, `kernel` serves tracing too."""
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake_kernel or kernel, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _keep_mask(seed: torch.Tensor, size: Sequence[int], p: float) -> torch.Tensor:
    """Return whether a dropout keeps each element of a tensor with this size."""
    return dropout(seed.new_ones(size, dtype=torch.float32), p, seed=seed) != 0


keep_mask = _define(
    "keep_mask(Tensor seed, SymInt[] size, float p) -> Tensor",
    _keep_mask,
    lambda seed, size, p: seed.new_empty(size, dtype=torch.bool),
)

"""The operations that give no value, and raise an error when their operands are wrong."""

from __future__ import annotations

from ..graph.checks import AssertAll, AssertMaskShape
from .tensor import Tensor


def require(condition: Tensor, message: str, *, on_gpus: bool = True) -> None:
    """Make the graph raise `InvalidArguments(message)` unless every element of a bool tensor is true.

    Without `on_gpus`, only the CPU checks.
    """
    condition.add_node(AssertAll(message, on_gpus), condition)


def require_mask_fits(src: Tensor, mask: Tensor, axis: int) -> None:
    """Make the graph refuse shapes in which `mask` differs from the dimensions of `src` from `axis` on."""
    src.add_node(AssertMaskShape(axis), src, mask)

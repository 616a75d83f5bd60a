"""The rule for a dropout's mask. `substitutions.py` gives it a seed, and multiplies the source by it.

A product is what eager PyTorch computes, so a NaN or an infinity that is dropped gives NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..memory.dtypes import F32
from ..primitives import ops
from .builder import AtenBuilder, AtenRule, AtenValue
from .layer_operators import NAMESPACE

_WORDS = 2.0**32  # how many values an element's random word can have


def _keep_mask(builder: AtenBuilder, seed: AtenValue, size: Sequence[int], p: float) -> AtenValue:
    ones = ops.broadcast_to(builder.cast(1.0, F32), size)
    return ops.dropout(ones, p * _WORDS, 1.0, seed=seed)


DROPOUT: dict[str, AtenRule] = {f"{NAMESPACE}.keep_mask": _keep_mask}

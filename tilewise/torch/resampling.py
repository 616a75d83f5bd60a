"""Replaces `interpolate` with an operator of ours, and has the rules that translate that and its gradient.

This is done in Dynamo's graph. AOTAutograd would turn the call into lookups before any decomposition of ours
saw it, and its gradient into a scatter for each of them. Those are several times as slow as PyTorch's own
kernels, and give other values for bytes and for some scale factors. So where a rule declines, the operator
runs those kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_and
from torch.nn import functional

from ..memory.adapters import torch_internals
from ..memory.errors import Unimplemented
from ..primitives import ops
from .builder import AtenBuilder, AtenRule, AtenValue, widened
from .eager import TensorTraits, eager_results
from .layer_operators import NAMESPACE, aten_resampling, image_format, resample
from .traced import hint, stride_order

# Our method for each `mode` that filters.
_METHODS = {
    **dict.fromkeys(("linear", "bilinear", "trilinear"), "linear"),
    "bicubic": "cubic",
    "lanczos": "lanczos",
}
_MAX_DENOMINATOR = 1 << 10  # A scale factor with a greater one, as 0.6 has in binary, is no exact ratio.
_MAX_NEAREST_SIZE = 1 << 22  # Past this, PyTorch's places in f32 may round to the next element.


def _filter_options(
    x: AtenValue, mode: str, antialias: bool, align_corners: bool, scales: Sequence[float] | None
) -> dict[str, Any]:
    """Return the keywords of `ops.resample`, or decline if that is another function than PyTorch's."""
    if mode not in _METHODS:
        raise Unimplemented("which element is nearest depends on how PyTorch rounds")
    if align_corners or scales:
        raise Unimplemented("it aligns the corners, or its scale factor gives no whole size")
    if not x.dtype.is_float:
        raise Unimplemented("PyTorch rounds integers in its own way")
    return {"method": _METHODS[mode], "antialias": antialias}


def _resample(builder: AtenBuilder, x: AtenValue, size: Sequence[int], *options: Any) -> AtenValue:
    return ops.resample(x, size, **_filter_options(x, *options), wanted=ops.ResultOptions(widened(x.dtype)))


def _resample_backward(builder: AtenBuilder, x: AtenValue, size: Sequence[int], *options: Any) -> AtenValue:
    return ops.resample_backward(x, size, **_filter_options(x, *options))


RESAMPLINGS: dict[str, AtenRule] = {
    f"{NAMESPACE}.resample": _resample,
    f"{NAMESPACE}.resample_backward": _resample_backward,
}


def _is_plain_image(x: torch.Tensor) -> bool:
    """Return whether AOTAutograd is tracing a tensor that has elements, with no subclass or transform."""
    if type(x) is not torch_internals.FunctionalTensor or torch_internals.are_transforms_active():
        return False
    if torch_internals.is_in_a_dual_level(torch.autograd.forward_ad):
        return False
    return x.device.type in ("cpu", "cuda") and stride_order(x) is not None and 0 not in map(hint, x.shape)


def _exactly_scaled(extents: Sequence[Any], scales: Sequence[float]) -> list[Any] | None:
    """Return the scaled extents, or None if one is not whole. PyTorch then places its samples otherwise.

    All the axes share one guard, so changing sizes take at most two graphs.
    """
    ratios = [scale.as_integer_ratio() for scale in scales]
    if any(denominator > _MAX_DENOMINATOR for _, denominator in ratios):
        return None
    fractions = [(extent * above, below) for extent, (above, below) in zip(extents, ratios, strict=True)]
    if not sym_and(*(above % below == 0 for above, below in fractions)):
        return None
    return [above // below for above, below in fractions]


def _repeat_count(extent: Any, size: Any) -> int | None:
    """Return how often both of PyTorch's nearest modes give each element, if that is the same for all.

    They multiply an index by `extent / size` in f32, so they miss an element if that is rounded down, as
    1 / 41 is.
    """
    count = hint(size) // hint(extent)
    if not count or not statically_known_true(size == count * extent):
        return None
    return count if float(np.float32(1 / count)) >= 1 / count and size <= _MAX_NEAREST_SIZE else None


def _repeated(x: torch.Tensor, size: Sequence[Any]) -> torch.Tensor | None:
    """Return a nearest resampling as a broadcast, whose gradient is a sum, or None if it is no broadcast."""
    counts = list(map(_repeat_count, x.shape[2:], size))
    if None in counts:
        return None
    # The channels move to where they are in memory, so that the gradient has the source's layout.
    channels = 1 if image_format(x) is torch.contiguous_format else x.ndim - 1
    counts.insert(channels - 1, 1)
    x = x.movedim(1, channels)
    pairs = list(zip(x.shape, (1, *counts), strict=True))
    spaced = x.view([n for extent in x.shape for n in (extent, 1)])
    broadcast = spaced.expand([n for pair in pairs for n in pair])
    return broadcast.reshape([extent * count for extent, count in pairs]).movedim(channels, 1)


def _eager_result(x: torch.Tensor, mode: str, antialias: bool) -> TensorTraits | None:
    """Return what eager PyTorch gives for a small tensor like this one, or None if it refuses the type."""
    size = [4 if hint(extent) == 3 else 3 for extent in x.shape[2:]]  # An unchanged size is only copied.
    arguments = {"self": x, "output_size": size} | ({"align_corners": False} if mode in _METHODS else {})
    try:
        return eager_results(aten_resampling(mode, antialias, len(size)), arguments)[0]
    except Unimplemented:
        return None


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """Do as `functional.interpolate` does, whose own trace validates the call and tells the result's type."""
    expected = functional.interpolate(
        input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    if mode == "area" or not _is_plain_image(input) or stride_order(expected) is None:
        return expected
    x, size, scales = input.to(expected.dtype), expected.shape[2:], None  # Autocast may change the type.
    if scale_factor is not None and not recompute_scale_factor:
        factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * len(size)
        scales = list(map(float, factors))
        if exact_size := _exactly_scaled(x.shape[2:], scales):
            size, scales = exact_size, None
    eager = _eager_result(x, mode, antialias)
    if antialias and eager is None:
        return expected  # That is not decomposed, so it raises eager's error.
    memory_format = image_format(eager or expected)
    if mode not in _METHODS and not scales and eager is not None:
        repeated = _repeated(x, size)
        if repeated is not None:
            return repeated.clone(memory_format=memory_format)
    if (align_corners or scales) and x.is_cuda and torch.are_deterministic_algorithms_enabled():
        return expected  # The gradient of PyTorch's own kernel would be refused.
    result = resample(x, size, mode, antialias, bool(align_corners), scales)
    return result.contiguous(memory_format=memory_format)

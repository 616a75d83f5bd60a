"""The operands of a layer, its results by PyTorch's autograd in f64, and the check against those.

The functions that check take NumPy's arrays or PyTorch's tensors, and import PyTorch for neither.
"""

import math

import numpy as np

from ..workloads.layer_cases import DROPPED, GROUPS, PADDING, POOL_STRIDES, WINDOW, ZOOM, Layer
from ..workloads.table import EPS, Tensor
from .data import POISON, Array, random_block, tile, view
from .devices import Host
from .reference import WrongResult

TOLERANCE = 1e-3  # of a result's greatest magnitude. A peer may add millions of terms in turn, in f32.


def buffers(layer: Layer, device: Host, offset: int) -> dict[str, Array]:
    """The bytes of each input and output, by name. The outputs are poisoned."""
    raw = {
        name: device.empty(tensor.nbytes, offset) for name, tensor in (layer.inputs | layer.outputs).items()
    }
    for seed, (name, tensor) in enumerate(layer.inputs.items()):
        tile(raw[name], device.upload(random_block(tensor, seed)))
    for name in layer.outputs:
        raw[name][:] = POISON
    return raw


def logical(raw: Array, tensor: Tensor) -> Array:
    """Bytes as an array of the logical shape, which is a copy if the layout is blocked."""
    if not isinstance(raw, np.ndarray):
        from ..peers.pytorch import typed

        return typed(raw, tensor)
    stored = view(raw, tensor)
    return stored if tensor.strided else stored.transpose(np.argsort(tensor.storage[1])).reshape(tensor.shape)


def expected(layer: Layer, raw: dict[str, Array]) -> list[Array]:
    """The layer's outputs, as PyTorch's tensors. Those of dropout are as if it dropped nothing."""
    import torch
    from torch.nn import functional

    inputs = {
        name: torch.as_tensor(logical(raw[name], x)).double().contiguous() for name, x in layer.inputs.items()
    }
    diff_dst = inputs.pop("diff_dst", None)
    src, *parameters = operands = [x.requires_grad_(layer.is_backward) for x in inputs.values()]
    pooling = WINDOW, POOL_STRIDES.get(layer.op), PADDING
    dst = {
        "copy": lambda: src,
        "max_pool": lambda: functional.max_pool2d(src, *pooling),
        "mean_pool": lambda: functional.avg_pool2d(src, *pooling, count_include_pad=False),
        "resample": lambda: functional.interpolate(src, scale_factor=ZOOM, mode="bilinear"),
        "group_norm": lambda: functional.group_norm(src, GROUPS, *parameters, EPS),
        "batch_norm": lambda: functional.batch_norm(src, None, None, *parameters, training=True, eps=EPS),
        "dropout": lambda: src / (1 - DROPPED),
    }[layer.op]()
    return [x.float() for x in (torch.autograd.grad(dst, operands, diff_dst) if layer.is_backward else [dst])]


def check(layer: Layer, found: list[Array], wanted: list[Array]) -> None:
    """Raise `WrongResult` unless the outputs are as wanted.

    Each peer drops other elements. So after the gradient of a dropout comes its forward result.
    """
    if layer.op == "dropout":
        is_kept = found[-1] != 0
        count = math.prod(layer.dst.shape)
        share = 1 - int(is_kept.sum()) / count
        if abs(share - DROPPED) > 6 * math.sqrt(DROPPED * (1 - DROPPED) / count):
            raise WrongResult(f"it drops {share:.2%} of the elements")
        found, wanted = found[:1], [wanted[0] * is_kept]
    for name, got, want in zip(layer.outputs, found, wanted, strict=True):
        error = float(abs(got - want).max() / abs(want).max())
        if not error <= TOLERANCE:
            raise WrongResult(f"{name} is off by {error:.2g} of its greatest value")

"""Pieces of a transformer in plain PyTorch, each with large arguments that are the same at every making."""

from collections.abc import Callable
from typing import Any

import torch


def rms_norm(x, weight, eps=1e-6):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rotary(q, cos, sin):
    first, second = q.chunk(2, dim=-1)
    return q * cos + torch.cat((-second, first), dim=-1) * sin


def swiglu(both):
    gate, up = both.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def adamw(weight, gradient, mean, square, step=10, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, decay=0.01):
    weight.mul_(1 - lr * decay)
    mean.lerp_(gradient, 1 - betas[0])
    square.mul_(betas[1]).addcmul_(gradient, gradient, value=1 - betas[1])
    denominator = (square.sqrt() / (1 - betas[1] ** step) ** 0.5).add_(eps)
    weight.addcdiv_(mean, denominator, value=-lr / (1 - betas[0] ** step))


def _random(*shapes: tuple[int, ...]) -> Callable[[Any, str], list[torch.Tensor]]:
    def make(dtype: Any, device: str) -> list[torch.Tensor]:
        generator, scale = torch.Generator(device).manual_seed(0), 8 if device == "cuda" else 1
        sizes = [(shape[0] * (scale if shape[0] == shapes[0][0] else 1), *shape[1:]) for shape in shapes]
        return [torch.rand(size, generator=generator, device=device).to(dtype) for size in sizes]

    return make


CASES = {
    "RMS norm": (rms_norm, _random((6007, 4096), (4096,))),
    "rotary embedding": (rotary, _random((3, 32, 2011, 128), (2011, 128), (2011, 128))),
    "SwiGLU": (swiglu, _random((2011, 2 * 11008))),
    "AdamW": (adamw, _random(*[(4099, 4096)] * 4)),
}

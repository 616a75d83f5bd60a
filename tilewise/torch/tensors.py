"""The tensors of a compiled graph, whose devices and flags were checked on their way in."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..memory.adapters import torch_internals
from ..memory.adapters.adapter import Allocator
from ..memory.adapters.torch import LARGE_BYTES, TorchAdapter
from ..memory.desc import MemoryDesc
from ..memory.dlpack import HOST, Device
from ..memory.symbolic import later

_empty_strided = torch_internals.empty_strided_on_cpu


class _Guarded(TorchAdapter):
    """Between two matrix products no code is in the cache, so each question takes microseconds.

    The type is still checked, as an operation of PyTorch's may give another one than was traced.
    """

    inline_before = ""
    inline = """
        if v#.dtype is not dtype#: return None
        shape#, strides#, w# = v#.shape, v#.stride(), v#.data_ptr()"""
    inline_after = "if high# and not w#: return None"

    def allocator(self, desc: MemoryDesc, device: Device) -> Allocator:
        if device != HOST or desc.nbytes >= LARGE_BYTES:
            return super().allocator(desc, device)
        return later(
            functools.partial, _empty, desc.shape, desc.strides, getattr(torch, desc.dtype.long_name)
        )


def _empty(shape: Any, strides: Any, dtype: Any) -> tuple[Any, int]:
    tensor = _empty_strided(shape, strides, dtype)
    return tensor, tensor.data_ptr()


GUARDED = _Guarded()


def sized(device: torch.device, *sizes: int) -> torch.Tensor:
    """A tensor that is there only for its shape and its device."""
    return torch.empty_strided(sizes, [0] * len(sizes), dtype=torch.bool, device=device)

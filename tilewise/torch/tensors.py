"""The adapter for the tensors inside a compiled graph, and the other tensors that regions need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from ..engines.streams import Stream
from ..memory.adapters import torch_internals
from ..memory.adapters.adapter import Allocator
from ..memory.adapters.torch import LARGE_BYTES, TorchAdapter
from ..memory.desc import MemoryDesc
from ..memory.dlpack import HOST, Device
from ..memory.storage import Buffer
from ..memory.symbolic import call_on_replay


class _GuardedTensorAdapter(TorchAdapter):
    """An adapter whose shortcuts skip the checks of a tensor's device and flags.

    Those were checked when the graph's inputs came in. Skipping them pays because, between two matrix
    products, none of this code is in the processor's cache, so each query of a tensor takes microseconds.
    The type is still checked, as an operation of PyTorch's may give another one than was traced.
    """

    inline_before = ""
    inline = """
        if v#.dtype is not dtype#: return None
        shape#, strides#, w# = v#.shape, v#.stride(), v#.data_ptr()"""
    inline_after = "if high# and not w#: return None"

    def allocator(self, desc: MemoryDesc, device: Device) -> Allocator:
        # The quick allocator for CUDA takes the current device, and only a sole one is sure to be that.
        if device == HOST and desc.nbytes < LARGE_BYTES:
            empty = torch_internals.empty_strided_on_cpu
        elif device != HOST and torch.cuda.device_count() == 1:
            empty = torch_internals.empty_strided_on_cuda
        else:
            return super().allocator(desc, device)
        dtype = getattr(torch, desc.dtype.long_name)
        return call_on_replay(functools.partial, _allocate, empty, desc.shape, desc.strides, dtype)


def _allocate(
    empty: Callable[..., torch.Tensor], shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> tuple[torch.Tensor, int]:
    tensor = empty(shape, strides, dtype)
    return tensor, tensor.data_ptr()


GUARDED_TENSORS = _GuardedTensorAdapter()


def cuda_temporary(nbytes: int, stream: Stream) -> Buffer:
    """Return a region's temporary from PyTorch's allocator, so that a model's memory is all in one pool.

    The stream is PyTorch's current one, which is the one that the allocator orders its reuse on.
    """
    tensor = torch.empty(nbytes, dtype=torch.uint8, device=stream.engine.index)
    return Buffer(tensor.data_ptr(), nbytes, tensor)


def size_tensor(device: torch.device, *sizes: int) -> torch.Tensor:
    """Return a tensor that only passes a shape and a device to a region. It takes at most one byte."""
    return torch.empty_strided(sizes, [0] * len(sizes), dtype=torch.bool, device=device)

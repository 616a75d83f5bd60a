"""Operands: aligned bytes, seeded contents, and typed views of them."""

from typing import Any

import numpy as np

from ..workloads.table import DTYPES, PACKED, Tensor

Array = Any  # A NumPy, CuPy or PyTorch array.

PERIOD = 16381  # A prime, so that the repeated block lines up with no extent or tile.
POISON = 0x7F  # Repeated, this byte is NaN or near the largest value of every signed type.


def empty(nbytes: int, offset: int = 0) -> np.ndarray:
    """Bytes that start `offset` past a 64-byte boundary."""
    raw = np.empty(nbytes + 64 + offset, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    return raw[start : start + nbytes]


def random_block(tensor: Tensor, seed: int) -> np.ndarray:
    """The bytes that repeat through a tensor's buffer."""
    return np.random.default_rng(seed).uniform(*tensor.span, PERIOD).astype(DTYPES[tensor.dtype]).view("B")


def tile(raw: Array, block: Array) -> Array:
    """Fill `raw` with repeats of `block`."""
    tail = len(raw) % len(block)
    raw[: len(raw) - tail].reshape(len(raw) // len(block), len(block))[:] = block
    raw[len(raw) - tail :] = block[:tail]
    return raw


def view(raw: Array, tensor: Tensor, dtype: Any = None) -> Array:
    """Bytes as an array of the logical shape; in memory order where strides cannot express the layout."""
    flat = raw.view(DTYPES[tensor.dtype] if dtype is None else dtype)
    if tensor.dtype in PACKED:
        return flat
    split, order = tensor.storage
    stored = flat.reshape([split[axis] for axis in order])
    if not tensor.strided:
        return stored
    inverse = [order.index(axis) for axis in range(len(order))]
    return stored.permute(inverse) if hasattr(stored, "permute") else stored.transpose(inverse)

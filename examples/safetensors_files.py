"""Reads and writes safetensors files, a tensor at a time.

The safetensors package would not do: it gives NumPy no fp8, and writes a file only all at once.
"""

import contextlib
import fnmatch
import json
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
from ml_dtypes import bfloat16
from tqdm import tqdm

import tilewise as tw


class StoredTensor(NamedTuple):
    """A tensor as it lies in a file."""

    dtype: str  # as safetensors names it, such as "BF16"
    shape: list[int]
    raw: np.ndarray  # its bytes


Tensors = dict[str, StoredTensor]  # by name
FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": bfloat16}
# What the formats in use call their codes and scales.
_QUANTISED = re.compile(r"(\.qweight|\.weight_packed|weight[._](scale|scale_inv|absmax)|\.SCB|_proj_scales)$")


def size_of(dtype, shape):
    """Return a tensor's size in bytes. The first number in a type's name is its bits, as in F8_E4M3."""
    bits = 8 if dtype == "BOOL" else int(re.search(r"\d+", dtype)[0])
    return math.prod(shape) * bits // 8


def refuse_lfs_pointer(path: Path) -> None:
    """Refuse the few lines that a clone without Git LFS has in place of a large file."""
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read(path):
    """Return a file's metadata and its `Tensors`, whose bytes lie in a read-only memory map."""
    refuse_lfs_pointer(path)
    try:
        file = safetensors.safe_open(path, "numpy")  # It checks that the tensors fill the rest of the file.
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file ({error})") from None
    with file:
        metadata = file.metadata() or {}
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        types = {name: (tensor.get_dtype(), tensor.get_shape()) for name, tensor in slices.items()}
    mapped = np.memmap(path, np.uint8, "r")
    start = mapped.size - sum(size_of(dtype, shape) for dtype, shape in types.values())
    tensors = {}
    for name, (dtype, shape) in types.items():
        end = start + size_of(dtype, shape)
        tensors[name] = StoredTensor(dtype, shape, mapped[start:end])
        start = end
    return metadata, tensors


def quantisable(tensors, keep):
    """Return the names of the matrices that may be quantised. Refuse a source that is quantised already."""
    for name, (dtype, *_) in tensors.items():
        if re.match("F[468](_|$)", dtype) or _QUANTISED.search(name):
            raise ValueError(f"it is quantised already, as {name} of type {dtype} shows")
    for pattern in keep:
        if not fnmatch.filter(tensors, pattern):
            raise ValueError(f"--keep {pattern} matches no tensor")
    return [
        name
        for name, (dtype, shape, _) in tensors.items()
        if dtype in FLOATS and len(shape) > 1 and 0 not in shape
        if not any(fnmatch.fnmatch(name, pattern) for pattern in keep)
    ]


@tw.fuse
def _norms(matrix, restored):
    """Return the norm of the error, and that of the matrix."""
    error = (restored.astype("f64") - matrix).astype("f64")
    return tw.reduce("norm", error), tw.reduce("norm", matrix.astype("f64"))


def finite_peak(name: str, matrix: np.ndarray) -> float:
    """Return a tensor's largest magnitude, or refuse the tensor if that is not finite."""
    peak = float(tw.reduce("absmax", matrix, dtype="f32"))
    if not math.isfinite(peak):
        raise ValueError(f"{name} holds an infinity or a NaN; pass --keep {name}")
    return peak


def report(name, shape, matrix, restored):
    """Print a tensor's error, or refuse it if `restored` would not be finite in its own type."""
    finite_peak(name, matrix)
    if not np.isfinite(np.float32(tw.reduce("absmax", restored, dtype=matrix.dtype))):
        raise ValueError(
            f"{name} would come back with a value that {matrix.dtype} cannot hold; pass --keep {name}"
        )
    error, size = _norms(matrix, restored)
    tqdm.write(f"{name:<48} {'x'.join(map(str, shape)):>16}  RMS error {error / (size or 1):.3%}")


def progress(tensors):
    """Return a progress bar that counts the bytes of these tensors."""
    return tqdm(total=sum(tensor.raw.size for tensor in tensors.values()), unit="B", unit_scale=True)


@contextlib.contextmanager
def writer(path, metadata, contents):
    """Create a file, and yield `write(name, array)`. `contents` has each tensor's (type, shape)."""

    def element_bytes(name):
        dtype, shape = contents[name]
        return size_of(dtype, shape) / max(math.prod(shape), 1)

    header = {}
    start = 0
    # Wide types go first, so that every tensor is aligned.
    for name in sorted(contents, key=element_bytes, reverse=True):
        dtype, shape = contents[name]
        end = start + size_of(dtype, shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        start = end
    # A file is the header's length in 8 bytes, the header, padded to a multiple of 8, and then the tensors.
    text = json.dumps({"__metadata__": metadata, **header}).encode()
    text += b" " * (-len(text) % 8)

    def write(name, array):
        file.seek(8 + len(text) + header[name]["data_offsets"][0])
        file.write(array.reshape(-1).view(np.uint8))

    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        yield write
        file.flush()
        os.fsync(file.fileno())

"""Safetensors files, a tensor at a time. The package gives NumPy no fp8, and writes only all at once."""

import contextlib
import fnmatch
import json
import math
import os
import re
from pathlib import Path

import numpy as np
import safetensors
from ml_dtypes import bfloat16
from tqdm import tqdm

import tilewise as tw

Tensors = dict[str, tuple[str, list[int], np.ndarray]]  # each tensor's type, shape and bytes, by its name
FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": bfloat16}
# What the formats in use call their codes and scales.
_QUANTISED = re.compile(r"(\.qweight|\.weight_packed|weight[._](scale|scale_inv|absmax)|\.SCB|_proj_scales)$")


def size_of(dtype, shape):
    """A type's name has its bits, as in F8_E4M3."""
    return math.prod(shape) * (8 if dtype == "BOOL" else int(re.search(r"\d+", dtype)[0])) // 8


def refuse_lfs_pointer(path: Path) -> None:
    """Refuse the few lines that a clone without Git LFS has in place of a large file."""
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read(path):
    """The metadata, and each tensor's (type, shape, bytes) in a read-only memory map."""
    refuse_lfs_pointer(path)
    try:
        file = safetensors.safe_open(path, "numpy")  # It checks that the tensors fill the rest of the file.
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file ({error})") from None
    with file:
        metadata, parts = file.metadata() or {}, {name: file.get_slice(name) for name in file.offset_keys()}
        described = {name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()}
    mapped, tensors = np.memmap(path, np.uint8, "r"), {}
    start = mapped.size - sum(size_of(*each) for each in described.values())
    for name, each in described.items():
        tensors[name] = *each, mapped[start : (start := start + size_of(*each))]
    return metadata, tensors


def wanted(tensors, keep):
    """The names of the matrices that may be quantised. A source that already is, is refused."""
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
def _measure(matrix, restored):
    pair = (x.astype("f64") for x in (restored.astype("f64") - matrix, matrix))
    return tuple(tw.reduce("norm", x) for x in pair)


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
    error, size = _measure(matrix, restored)
    tqdm.write(f"{name:<48} {'x'.join(map(str, shape)):>16}  RMS error {error / (size or 1):.3%}")


def progress(tensors):
    return tqdm(total=sum(raw.size for *_, raw in tensors.values()), unit="B", unit_scale=True)


@contextlib.contextmanager
def writer(path, metadata, contents):
    """Give `write(name, array)`. `contents` has each tensor's (type, shape)."""
    header, end = {}, 0
    sizes = {name: size_of(*each) for name, each in contents.items()}
    # Wide types go first, so that every tensor is aligned.
    for name in sorted(contents, key=lambda name: -sizes[name] / max(math.prod(contents[name][1]), 1)):
        dtype, shape = contents[name]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + sizes[name]]}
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

"""Quantise a safetensors checkpoint, or restore one, a tensor at a time.

Each f32, f16 or bf16 tensor of rank 2 or more is taken as a matrix with a row for each output channel. It
keeps its name, and NAME.scale holds a matrix of symmetric f32 scales, one for each block. Other tensors are
copied. The metadata key "tilewise" records the scheme and each tensor's type, shape and block.

    int8  a block is a row; stored as I8
    int4  a block is --group values of a row; stored as U8 (rows, ceil(columns / 2)), low half first
    fp8   a block is --group by --group; stored as F8_E4M3
"""

import argparse
import contextlib
import fnmatch
import json
import math
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors
from ml_dtypes import bfloat16
from tqdm import tqdm

import tilewise as tw

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": bfloat16}
# Tilewise's type, its name in the file, and its largest value.
SCHEMES = {"int8": ("s8", "I8", 127), "int4": ("s4", "U8", 7), "fp8": ("f8_e4m3", "F8_E4M3", 448)}


def read(source):
    """The metadata, and each tensor's (type, shape, bytes) in a read-only memory map."""
    if source.startswith("hf:"):
        from huggingface_hub import hf_hub_download

        source = hf_hub_download(source.removeprefix("hf:"), "model.safetensors")
    with safetensors.safe_open(source, "numpy") as file:  # this validates the header
        metadata = file.metadata() or {}
    mapped = np.memmap(source, np.uint8, "r")
    start = 8 + int.from_bytes(mapped[:8], "little")
    header = json.loads(mapped[8:start].tobytes())
    header.pop("__metadata__", None)
    return metadata, {
        name: (entry["dtype"], entry["shape"], mapped[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


@contextlib.contextmanager
def writer(path, metadata, contents):
    """Give `write(name, array)`. `contents` has each tensor's (type, shape, size in bytes).

    The file takes its name only once it is complete.
    """
    header, end = {}, 0
    # Wide types go first, so that every tensor is aligned.
    for name in sorted(contents, key=lambda name: -contents[name][2] / max(math.prod(contents[name][1]), 1)):
        dtype, shape, nbytes = contents[name]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + nbytes]}
        end += nbytes
    text = json.dumps({"__metadata__": metadata, **header}).encode()
    text += b" " * (-len(text) % 8)

    def write(name, array):
        file.seek(8 + len(text) + header[name]["data_offsets"][0])
        file.write(array.reshape(-1).view(np.uint8))

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        with open(Path(folder, path.name), "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            yield write
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def progress(tensors):
    with tqdm(total=sum(raw.size for *_, raw in tensors.values()), unit="B", unit_scale=True) as bar:
        for name, (*_, raw) in tensors.items():
            yield name, raw
            bar.update(raw.size)


def codes_desc(scheme, shape):
    """A quantised tensor as a matrix. Each row starts on a byte."""
    rows, columns = shape[0], math.prod(shape[1:])
    stride = columns + columns % 2 if scheme == "int4" else columns
    return tw.MemoryDesc((rows, columns), SCHEMES[scheme][0], strides=(stride, 1))


def block_scales(matrix, block, largest):
    peaks = tw.eltwise("abs", matrix, dtype="f32")
    for axis in (1, 0):
        peaks = np.maximum.reduceat(peaks, np.arange(0, matrix.shape[axis], block[axis]), axis)
    scales = peaks / np.float32(largest)
    return np.where(scales == 0, np.float32(1), scales)  # any scale will do for a block of zeros


def relative_error(matrix, restored):
    def norm(x):
        return math.sqrt(np.einsum("ij,ij->", x, x, dtype=np.float64))

    return norm(tw.binary("sub", restored, matrix, out=restored)) / (
        norm(tw.reorder(matrix, dtype="f32")) or 1
    )


def quantise(source, target, scheme, group, keep):
    metadata, tensors = read(source)
    if "tilewise" in metadata:
        raise ValueError("it is quantised already")
    _, stored_type, largest = SCHEMES[scheme]
    contents, records = {}, {}
    for name, (dtype, shape, raw) in tensors.items():
        contents[name] = dtype, shape, raw.size
        if dtype not in FLOATS or len(shape) < 2 or 0 in shape or any(fnmatch.fnmatch(name, p) for p in keep):
            continue
        if f"{name}.scale" in tensors:
            raise ValueError(f"the name {name}.scale is taken; pass --keep {name}")
        rows, columns = shape[0], math.prod(shape[1:])
        block = {"int8": (1, columns), "int4": (1, group), "fp8": (group, group)}[scheme]
        stored_shape = [rows, -(-columns // 2)] if scheme == "int4" else shape
        grid = [-(-rows // block[0]), -(-columns // block[1])]
        contents[name] = stored_type, stored_shape, math.prod(stored_shape)
        contents[f"{name}.scale"] = "F32", grid, 4 * math.prod(grid)
        records[name] = {"dtype": dtype, "shape": shape, "block": block}

    metadata["tilewise"] = json.dumps({"scheme": scheme, "tensors": records})
    with writer(target, metadata, contents) as write:
        for name, raw in progress(tensors):
            if name not in records:
                write(name, raw)
                continue
            dtype, shape, block = records[name].values()
            matrix = raw.view(FLOATS[dtype]).reshape(shape[0], -1)
            scales = block_scales(matrix, block, largest)
            if not np.isfinite(scales).all():
                raise ValueError(f"{name} holds an infinity or a NaN; pass --keep {name}")
            stored = np.zeros(contents[name][2], np.uint8)
            codes = tw.engine().create_memory(codes_desc(scheme, shape), stored)
            tw.quantize(matrix, scales, block=block, out=codes)
            write(name, stored)
            write(f"{name}.scale", scales)
            error = relative_error(matrix, tw.dequantize(codes, scales, block=block).numpy())
            tqdm.write(f"{name:<48} {'x'.join(map(str, shape)):>16}  RMS error {error:.3%}")


def restore(source, target):
    metadata, tensors = read(source)
    if "tilewise" not in metadata:
        raise ValueError("this program did not quantise it")
    described = json.loads(metadata.pop("tilewise"))
    records = described["tensors"]
    scales = {name: tensors.pop(f"{name}.scale") for name in records}
    contents = {name: (dtype, shape, raw.size) for name, (dtype, shape, raw) in tensors.items()}
    for name, record in records.items():
        dtype, shape = record["dtype"], record["shape"]
        contents[name] = dtype, shape, math.prod(shape) * np.dtype(FLOATS[dtype]).itemsize

    with writer(target, metadata, contents) as write:
        for name, raw in progress(tensors):
            if name not in records:
                write(name, raw)
                continue
            (dtype, shape, block), (_, grid, scale) = records[name].values(), scales[name]
            codes = tw.engine().create_memory(codes_desc(described["scheme"], shape), raw)
            scale = scale.view(np.float32).reshape(grid)
            write(name, tw.dequantize(codes, scale, block=block, dtype=FLOATS[dtype], layout="ab").numpy())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("action", choices=[*SCHEMES, "restore"])
    add("source", help="a file, or hf:REPOSITORY for its model.safetensors on Hugging Face")
    add("target", type=Path)
    add("--group", type=int, default=128, metavar="N", help="for int4 and fp8 (default: %(default)s)")
    add("--keep", action="append", default=[], metavar="GLOB", help="copy these tensors as they are")
    args = parser.parse_args()
    if args.group < 1:
        parser.error("--group must be at least 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # unwinding removes the partial file
    try:
        if args.target.exists() and Path(args.source).exists() and args.target.samefile(args.source):
            raise ValueError("the target would replace it")
        if args.action == "restore":
            restore(args.source, args.target)
        else:
            quantise(args.source, args.target, args.action, args.group, args.keep)
    except (OSError, ValueError, safetensors.SafetensorError, tw.Error) as error:
        sys.exit(f"cannot convert {args.source}: {error}")
    print(f"wrote {args.target}, {args.target.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()

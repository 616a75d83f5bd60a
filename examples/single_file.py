"""Quantises any safetensors file to a format of our own, and restores one.

Each f32, f16 or bf16 tensor of rank 2 or more is taken as a matrix with a row for each output channel, of
each expert if it has rank 3 and "expert" in its name. It keeps its name, and NAME.scale holds a matrix of
symmetric f32 scales, one for each block. Other tensors are copied. The metadata key "tilewise" records the
scheme and each tensor's type, shape and block, and for experts the number of rows.

    int8  a block is a row, or a group of values in one; stored as I8
    int4  a block is a group of values in a row; stored as U8 (rows, ceil(columns / 2)), low half first
    fp8   a block is a group by a group; stored as F8_E4M3
"""

import json
import math

import numpy as np
from safetensors_files import FLOATS, progress, quantisable, read, report, writer

import tilewise as tw

# Tilewise's type, and its name in the file.
SCHEMES = {"int8": ("s8", "I8"), "int4": ("s4", "U8"), "fp8": ("f8_e4m3", "F8_E4M3")}
DEFAULT_GROUP = 128


def matrix_shape(record):
    """Return the rows and columns of a tensor, from its record in the metadata."""
    rows = record.get("rows", record["shape"][0])
    return rows, math.prod(record["shape"]) // rows


def codes_in(raw, scheme, record):
    """Return the bytes `raw` as a Memory that holds a matrix of codes. Each row starts on a byte."""
    rows, columns = matrix_shape(record)
    stride = columns + columns % 2 if scheme == "int4" else columns
    return tw.engine().create_memory(
        tw.MemoryDesc((rows, columns), SCHEMES[scheme][0], strides=(stride, 1)), raw
    )


def plan_file(tensors, scheme, group, keep):
    """Return the (type, shape) of each tensor to write, and the metadata's record of each quantised one."""
    _, stored_type = SCHEMES[scheme]
    chosen = set(quantisable(tensors, keep))
    contents, records = {}, {}
    for name, (dtype, shape, _) in tensors.items():
        contents[name] = dtype, shape
        if name not in chosen:
            continue
        if f"{name}.scale" in tensors:
            raise ValueError(f"the name {name}.scale is taken; pass --keep {name}")
        experts = {"rows": shape[0] * shape[1]} if len(shape) == 3 and "expert" in name else {}
        rows, columns = matrix_shape({"shape": shape} | experts)
        width = group or (columns if scheme == "int8" else DEFAULT_GROUP)
        block = (width, width) if scheme == "fp8" else (1, width)
        contents[name] = stored_type, [rows, -(-columns // 2)] if scheme == "int4" else shape
        contents[f"{name}.scale"] = "F32", [-(-rows // block[0]), -(-columns // block[1])]
        records[name] = {"dtype": dtype, "shape": shape, "block": block} | experts
    return contents, records


def quantise(source, target, scheme, group, keep):
    """Write the file `source` to `target` in a scheme, but copy the tensors that match a glob in `keep`."""
    metadata, tensors = read(source)
    if "tilewise" in metadata:
        raise ValueError("it is quantised already")
    if scheme not in SCHEMES:
        raise ValueError(f"{scheme} is written only from a model's folder")
    contents, records = plan_file(tensors, scheme, group, keep)
    metadata["tilewise"] = json.dumps({"scheme": scheme, "tensors": records})
    with writer(target, metadata, contents) as write, progress(tensors) as bar:
        for name, (dtype, shape, raw) in tensors.items():
            stored = raw
            if record := records.get(name):
                matrix = raw.view(FLOATS[dtype]).reshape(matrix_shape(record))
                block = record["block"]
                stored = np.zeros(math.prod(contents[name][1]), np.uint8)
                codes = codes_in(stored, scheme, record)
                scales = np.empty(contents[f"{name}.scale"][1], np.float32)
                tw.quantize_dynamic(matrix, block=block, out=(codes, scales))
                report(name, shape, matrix, tw.dequantize(codes, scales, block=block).numpy())
                write(f"{name}.scale", scales)
            write(name, stored)
            bar.update(raw.size)


def restore(source, target):
    """Write the file `source`, which `quantise` made, to `target` in its original types."""
    metadata, tensors = read(source)
    if "tilewise" not in metadata:
        raise ValueError("this program did not quantise it")
    described = json.loads(metadata.pop("tilewise"))
    records = described["tensors"]
    scales = {name: tensors.pop(f"{name}.scale") for name in records}
    contents = {name: (dtype, shape) for name, (dtype, shape, _) in tensors.items()}
    contents |= {name: (record["dtype"], record["shape"]) for name, record in records.items()}

    with writer(target, metadata, contents) as write, progress(tensors) as bar:
        for name, (*_, raw) in tensors.items():
            values = raw
            if record := records.get(name):
                codes = codes_in(raw, described["scheme"], record)
                scale = scales[name].raw.view(np.float32).reshape(scales[name].shape)
                dtype = FLOATS[record["dtype"]]
                values = tw.dequantize(codes, scale, block=record["block"], dtype=dtype, layout="ab").numpy()
            write(name, values)
            bar.update(raw.size)

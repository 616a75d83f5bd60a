"""Describes the compressed-tensors format: its schemes, its entry in config.json, and a weight's tensors."""

from typing import Any, NamedTuple

import numpy as np

import tilewise as tw

Block = tuple[int, int]  # the rows and columns that share a scale; -1 is a whole row
FP8_MAX, FP4_MAX = 448, 6


class Scheme(NamedTuple):
    """A scheme is one way to store a weight, as codes and scales."""

    format: str  # its name in config.json
    codes: str  # the codes' type, as Tilewise names it
    scales: str | None = None  # the scales' type in the file, if it is not the weight's
    group: int | None = None  # how many values share a scale, if the format fixes that

    @property
    def bits(self) -> int:
        return 8 if self.codes in ("s8", "f8_e4m3") else 4

    @property
    def is_integer(self) -> bool:
        return self.codes in ("s8", "s4")


SCHEMES = {
    "int8": Scheme("pack-quantized", "s8"),
    "int4": Scheme("pack-quantized", "s4"),
    "fp8": Scheme("float-quantized", "f8_e4m3"),
    "mxfp4": Scheme("mxfp4-pack-quantized", "f4_e2m1", "U8", 32),
    "nvfp4": Scheme("nvfp4-pack-quantized", "f4_e2m1", "F8_E4M3", 16),
}


def settings(name: str, block: Block, ignored: list[str]) -> dict[str, Any]:
    """Return the quantization_config of config.json."""
    scheme = SCHEMES[name]
    weights = {
        "num_bits": scheme.bits,
        "type": "int" if scheme.is_integer else "float",
        "symmetric": True,
    }
    if block[1] < 0:
        weights |= {"strategy": "channel"}
    elif name == "fp8":
        weights |= {"strategy": "block", "block_structure": block}
    else:
        weights |= {"strategy": "tensor_group" if name == "nvfp4" else "group", "group_size": block[1]}
    if scheme.scales:
        weights["scale_dtype"] = "torch.uint8" if name == "mxfp4" else "torch.float8_e4m3fn"
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": scheme.format,
        "config_groups": {"group_0": {"targets": ["Linear"], "format": scheme.format, "weights": weights}},
        "ignore": ignored,
    }


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def tensor_types(name: str, block: Block, dtype: str, shape: list[int]) -> dict[str, tuple[str, list[int]]]:
    """Return the type and shape of each tensor that stands for a weight, by the suffix of its key."""
    scheme = SCHEMES[name]
    rows, columns = shape
    grid = [_ceil_div(rows, block[0]), _ceil_div(columns, block[1]) if block[1] > 0 else 1]
    tensors = {"_scale": (scheme.scales or dtype, grid)}
    if name == "fp8":
        tensors[""] = "F8_E4M3", shape
    elif scheme.is_integer:
        tensors["_packed"] = "I32", [rows, _ceil_div(columns * scheme.bits, 32)]
        tensors["_shape"] = "I64", [2]
    else:
        tensors["_packed"] = "U8", [rows, columns // 2]
    if name == "nvfp4":
        tensors["_global_scale"] = "F32", [1]
    return tensors


@tw.fuse
def _nvfp4(weight, global_scale):
    return tw.quantize_dynamic(weight * global_scale, block=(16,), dtype="f4_e2m1", scale_dtype="f8_e4m3")[:2]


def _packed_integers(codes: np.ndarray | tw.Memory, bits: int) -> np.ndarray:
    """Return signed codes as the format stores them: offset to be unsigned, in rows of whole 32-bit words."""
    rows, columns = codes.shape
    words = np.zeros((rows, _ceil_div(columns * bits, 32)), np.int32)
    desc = tw.MemoryDesc(codes.shape, f"u{bits}", strides=(words.shape[1] * 32 // bits, 1))
    tw.binary("add", codes, 1 << (bits - 1), out=tw.engine().create_memory(desc, words))
    return words


def quantised(
    name: str, block: Block, weight: np.ndarray, peak: float | None
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the tensors that `tensor_types` describes, and the values that they stand for.

    For nvfp4, `peak` is the largest magnitude among the weights that share this one's global scale.
    """
    scheme = SCHEMES[name]
    if name == "nvfp4":  # One factor lifts the blocks' scales into the range of fp8.
        global_scale = np.float32([min(FP8_MAX * FP4_MAX / peak, 2.0**100) if peak else 1])
        codes, scales = _nvfp4(weight, global_scale)
        values = tw.dequantize(
            codes, tw.binary("div", scales, global_scale, dtype="f32"), block=block
        ).numpy()
        return {"_packed": codes.as_bytes().numpy(), "_scale": scales, "_global_scale": global_scale}, values

    if name == "mxfp4":
        options = {"scale_dtype": "e8m0"}
    else:  # Readers multiply in the weight's type. A scale that was rounded up to it never clips.
        options = {"scale_dtype": weight.dtype, "scale_rounding": "up"}
    codes, scales, _ = tw.quantize_dynamic(weight, block=block, dtype=scheme.codes, layout="ab", **options)
    values = np.asarray(tw.dequantize(codes, scales, block=block))
    if name == "fp8":
        return {"_scale": scales, "": codes}, values
    if name == "mxfp4":
        return {"_scale": scales, "_packed": codes.as_bytes().numpy()}, values
    words = _packed_integers(codes, scheme.bits)
    return {"_packed": words, "_scale": scales, "_shape": np.int64(weight.shape)}, values

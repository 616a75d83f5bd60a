"""The compressed-tensors format: its schemes, its part of config.json, and the tensors for one weight."""

from typing import Any, NamedTuple

import numpy as np

import tilewise as tw

Block = tuple[int, int]  # the rows and columns that share a scale; -1 is a whole row


class Scheme(NamedTuple):
    format: str
    codes: str  # Tilewise's type
    scales: str | None = None  # their type in the file, if not the weight's
    group: int | None = None  # if the format fixes it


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
        "num_bits": 8 if "8" in name else 4,
        "type": "int" if "int" in name else "float",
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


def parts(name: str, block: Block, dtype: str, shape: list[int]) -> dict[str, tuple[str, list[int]]]:
    """Return the type and shape of each tensor that stands for a weight, by the suffix of its key."""
    scheme, (rows, columns) = SCHEMES[name], shape
    grid = [-(-rows // block[0]), -(-columns // block[1]) if block[1] > 0 else 1]
    found = {"_scale": (scheme.scales or dtype, grid)}
    if name == "fp8":
        return found | {"": ("F8_E4M3", shape)}
    if "int" in name:
        return found | {"_packed": ("I32", [rows, -(-columns * int(name[-1]) // 32)]), "_shape": ("I64", [2])}
    found["_packed"] = "U8", [rows, columns // 2]
    return found | ({"_global_scale": ("F32", [1])} if name == "nvfp4" else {})


@tw.fuse
def _nvfp4(weight, lift):
    return tw.quantize_dynamic(weight * lift, block=(16,), dtype="f4_e2m1", scale_dtype="f8_e4m3")[:2]


def quantised(
    name: str, block: Block, weight: np.ndarray, peak: float | None
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the tensors of `parts`, and the values that they stand for.

    For nvfp4, `peak` is the largest magnitude among the weights that share this one's global scale.
    """
    if name == "nvfp4":  # one factor lifts the blocks' scales into the range of fp8
        lift = np.float32([min(448 * 6 / peak, 2.0**100) if peak else 1])
        codes, scales = _nvfp4(weight, lift)
        values = tw.dequantize(codes, tw.binary("div", scales, lift, dtype="f32"), block=block).numpy()
        return {"_packed": codes.as_bytes().numpy(), "_scale": scales, "_global_scale": lift}, values
    # Readers multiply in the weight's type. A scale that was rounded up to it never clips.
    options = (
        {"scale_dtype": "e8m0"} if name == "mxfp4" else {"scale_dtype": weight.dtype, "scale_rounding": "up"}
    )
    codes, scales, _ = tw.quantize_dynamic(
        weight, block=block, dtype=SCHEMES[name].codes, layout="ab", **options
    )
    values = np.asarray(tw.dequantize(codes, scales, block=block))
    if "int" not in name:
        stored = {"": codes} if name == "fp8" else {"_packed": codes.as_bytes().numpy()}
        return {"_scale": scales} | stored, values
    # Each row is whole 32-bit words of unsigned codes.
    (rows, columns), bits = weight.shape, int(name[-1])
    words = np.zeros((rows, -(-columns * bits // 32)), np.int32)
    desc = tw.MemoryDesc(weight.shape, f"u{bits}", strides=(words.shape[1] * 32 // bits, 1))
    tw.binary("add", codes, 1 << bits - 1, out=tw.engine().create_memory(desc, words))
    return {"_packed": words, "_scale": scales, "_shape": np.int64(weight.shape)}, values

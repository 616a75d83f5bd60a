"""Quantised formats that other tools define, each as a fused function. docs/formats.md describes them.

A writer rounds to the nearest, and gives the same bytes as the format's own tools. A u8 holds two halves.
"""

import numpy as np

import tilewise as tw


def _inverse(scale):
    """Return 1 / scale, or 0 for a block that is all zeros."""
    return np.where(scale == 0, 0.0, 1 / scale)


def _round_away(x):
    """Round halves away from zero. Adding exactly 0.5 would also round up the float just below a half."""
    return np.trunc(x + np.copysign(0.49999997, x))


# Microscaling, in "f8_e4m3", "f8_e5m2" or "f4_e2m1". Scales are rounded "down", the OCP's rule, or "up".


@tw.fuse
def write_mx(x, element="f8_e4m3", rounding="down"):
    codes, scales, _ = tw.quantize_dynamic(
        x, block=(32,), dtype=element, scale_dtype="e8m0", scale_rounding=rounding
    )
    return codes.view("u8"), scales.view("u8")


@tw.fuse
def read_mx(codes, scales, element="f8_e4m3"):
    return tw.dequantize(codes.view(element), scales.view("e8m0"), block=(32,))


@tw.fuse
def write_nvfp4(x, global_scale):
    """Return NVFP4 codes and block scales. `global_scale` is usually the tensor's absmax / (448 * 6)."""
    scales = (tw.reduce("absmax", x, block=(16,)) / 6 / global_scale).clip(2**-6, 448).astype("f8_e4m3")
    factors = 1 / global_scale / scales
    codes = tw.dequantize(x, factors, block=(16,), dtype="f4_e2m1")  # It multiplies a block by its factor.
    return codes.view("u8"), scales.view("u8")


@tw.fuse
def read_nvfp4(codes, scales, global_scale):
    return tw.dequantize(codes.view("f4_e2m1"), scales.view("f8_e4m3") * global_scale, block=(16,))


@tw.fuse
def swizzle(scales):
    """Arrange block scales for Blackwell's tensor cores: a grid of tiles, each 128x4 scales in 512 bytes."""
    rows, columns = scales.shape
    padded = np.pad(scales, ((0, -rows % 128), (0, -columns % 4)))
    grid = len(padded) // 128, padded.shape[1] // 4
    return padded.reshape(grid[0], 4, 32, grid[1], 4).transpose(0, 3, 2, 1, 4).reshape(*grid, 512)


@tw.fuse
def unswizzle(tiles):
    """Undo `swizzle`. The matrix that is returned keeps its padding."""
    return tiles.reshape(len(tiles), -1, 32, 4, 4).transpose(0, 3, 2, 1, 4).reshape(128 * len(tiles), -1)


@tw.fuse
def write_gpt_oss(experts):
    """Turn experts [E, N, K] into blocks [E, N, K/32, 16] and scales [E, N, K/32]."""
    blocks, scales = write_mx(experts.reshape(*experts.shape[:2], -1, 32), "f4_e2m1")
    return blocks, scales[..., 0]


@tw.fuse
def read_gpt_oss(blocks, scales):
    return read_mx(blocks, scales[..., None], "f4_e2m1").reshape(*blocks.shape[:2], -1).astype("bf16")


# GGUF. A writer gives a row of bytes for each block. A reader takes rows of blocks, and gives flat values.


def _blocks(x, size):
    """Cut the last axis into blocks. GGUF has no block that runs from one row into the next."""
    if x.shape[-1] % size:
        raise ValueError(f"rows of {x.shape[-1]} are not whole blocks of {size}")
    return x.reshape(-1, size)


@tw.fuse
def write_q8_0(x):
    """Store each 32 values in 34 bytes: an f16 scale, which GGUF calls `d`, and then an s8 code for each."""
    x = _blocks(x, 32)
    d = tw.reduce("absmax", x, 1, keepdims=True) / 127
    codes = _round_away(x * _inverse(d)).astype("s8")
    return np.concatenate([d.astype("f16").view("u8"), codes.view("u8")], 1)


@tw.fuse
def read_q8_0(blocks):
    blocks = _blocks(blocks, 34)
    return (blocks[:, 2:].view("s8") * blocks[:, :2].view("f16").astype("f32")).ravel()


@tw.fuse
def write_q4_0(x):
    """Store each 32 values in 18 bytes: an f16 scale, and then codes `n` and `n + 16` in byte `n`."""
    x = _blocks(x, 32)
    d = np.take_along_axis(x, abs(x).argmax(1, keepdims=True), 1).astype("f32") / -8
    codes = np.minimum(np.trunc(x * _inverse(d) + 8.5), 15)
    return np.concatenate([d.astype("f16").view("u8"), (codes[:, :16] + 16 * codes[:, 16:]).astype("u8")], 1)


def _halves(packed):
    """Return the low halves of the last axis's bytes, and then their high halves, on a new axis before it."""
    return (packed[..., None, :] >> np.uint8([[0], [4]])) & 15


@tw.fuse
def read_q4_0(blocks):
    blocks = _blocks(blocks, 18)
    return ((_halves(blocks[:, 2:]) - 8) * blocks[:, None, :2].view("f16").astype("f32")).ravel()


@tw.fuse
def read_q4_k(blocks):
    """Read 256 values from each 144 bytes: two f16 factors, 8 scales and 8 minima of 6 bits, and codes."""
    blocks = _blocks(blocks, 144)
    d, dmin = (blocks[:, at : at + 2].view("f16").astype("f32") for at in (0, 2))
    # Four scales are the low 6 bits of a. Four more join a's high bits to halves of c. Minima use b likewise.
    a, b, c = (blocks[:, at : at + 4] for at in (4, 8, 12))
    scales = d * np.concatenate([a & 63, (c & 15) | (a >> 6 << 4)], 1)
    minima = dmin * np.concatenate([b & 63, (c >> 4) | (b >> 6 << 4)], 1)
    codes = _halves(blocks[:, 16:].reshape(-1, 4, 32)).reshape(-1, 8, 32)
    return (tw.dequantize(codes, scales[..., None], block=(32,)) - minima[..., None]).ravel()


# GPTQ and AWQ. A weight is [K, N], and each group of its rows has f16 scales and 4-bit zero points.
# A writer takes it as [groups, rows, N], and gives qweight, qzeros and scales.


def _asymmetric(groups):
    return tw.quantize_dynamic(groups, block=(-1, 1), symmetric=False, dtype="u4", scale_dtype="f16")


@tw.fuse
def write_gptq(groups):
    """Return GPTQ's qweight, qzeros and scales.

    The format stores each zero point less one, so it cannot hold 0. A group that would have 0 gets 1 instead,
    and a scale that fits its largest value in the 14 steps left.
    """
    _, scales, zeros = _asymmetric(groups)
    wider = (groups.max(1, keepdims=True).astype("f32") / 14).clip(2**-24, 65504)
    scales = np.where(zeros == 0, wider, scales).astype("f16")
    zeros = np.maximum(zeros, 1).astype("u8")
    codes = tw.quantize(groups, scales, zeros, block=(-1, 1), dtype="u4")
    words = codes.reshape(-1, 8, groups.shape[2]).mT.view("s32")[..., 0]
    return words, (zeros[:, 0] - 1).astype("u4").view("s32"), scales[:, 0]


@tw.fuse
def read_gptq(qweight, qzeros, scales, g_idx):
    """Return the weight [K, N]. `g_idx` has the group of each of its rows."""
    shifts = np.arange(0, 32, 4, np.int32)[:, None]
    codes = ((qweight[:, None] >> shifts) & 15).reshape(len(g_idx), -1)
    zeros = ((qzeros.view("u4") + 1) & 15).astype("u8")
    return (codes - zeros[g_idx]) * scales[g_idx]


@tw.fuse
def write_awq(groups):
    """Return AWQ's qweight, qzeros and scales. A word holds eight columns, as 0, 2, 4, 6, 1, 3, 5, 7."""
    codes, scales, zeros = _asymmetric(groups)
    matrices = codes.reshape(-1, groups.shape[2]), zeros[:, 0]
    words = (x.astype("u4").reshape(len(x), -1, 4, 2).mT.reshape(len(x), -1).view("s32") for x in matrices)
    return *words, scales[:, 0]


@tw.fuse
def read_awq(qweight, qzeros, scales):
    shifts = np.int32([0, 16, 4, 20, 8, 24, 12, 28])
    codes, zeros = (((x[..., None] >> shifts) & 15).reshape(len(x), -1) for x in (qweight, qzeros))
    return tw.dequantize(codes, scales, zeros.astype("u8"), block=(len(codes) // len(scales), 1), dtype="f16")


# bitsandbytes' NF4, on flat blocks of 64. The levels are those of the QLoRA paper.

NF4 = np.float32([
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
])  # fmt: skip


@tw.fuse
def write_nf4(x):
    x = x.reshape(-1, 64)
    absmax = tw.reduce("absmax", x, 1, dtype="f32")
    codes = np.searchsorted((NF4[:-1] + NF4[1:]) / 2, x * _inverse(absmax[:, None]))
    return (codes[:, ::2] * 16 + codes[:, 1::2]).astype("u8").ravel(), absmax


@tw.fuse
def read_nf4(packed, absmax):
    codes = packed.reshape(-1, 32).view("u4").reshape(-1, 32, 2)[..., ::-1]
    return (tw.take(NF4, codes) * absmax[:, None, None]).ravel()


# ONNX Runtime's MatMulNBits, with 4 bits. A weight is [K, N].


@tw.fuse
def write_nbits(blocks):
    """Turn [K/block, block, N] into codes [N, K/block, block/2], scales [N, K/block] and packed zeros."""
    low, high = np.minimum(blocks.min(1, keepdims=True), 0), np.maximum(blocks.max(1, keepdims=True), 0)
    scales = (high - low) / 15
    zeros = _round_away(np.where(scales == 0, 0.0, -low / scales)).clip(0, 15)
    codes = _round_away(blocks * _inverse(scales) + zeros).astype("u4").transpose(2, 0, 1)
    zeros = np.pad(zeros[:, 0].T, ((0, 0), (0, len(blocks) % 2)), constant_values=8)
    return codes.view("u8"), scales[:, 0].T, zeros.astype("u4").view("u8")


@tw.fuse
def read_nbits(codes, scales, zeros):
    zeros = zeros.view("u4")[:, : scales.shape[1], None]
    return ((codes.view("u4") - zeros) * scales[..., None]).reshape(len(codes), -1).T

"""The workload table: what is computed, on which tensors. It names no library."""

import math
import re
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

# A 4-bit tensor is seen as its packed bytes.
DTYPES = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "s64": np.dtype(np.int64),
    "s32": np.dtype(np.int32),
    "s16": np.dtype(np.int16),
    "s8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "s4": np.dtype(np.uint8),
    "f4_e2m1": np.dtype(np.uint8),
    "e8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
PACKED = ("s4", "f4_e2m1")

# Activation, matrix, weights, images.
SIZES = {
    "cache": ((1, 128, 28, 28), (256, 256), (64, 64, 3, 3), (1, 3, 224, 224)),
    "large": ((32, 256, 56, 56), (4096, 4096), (1024, 1024, 3, 3), (64, 3, 224, 224)),
    "gpu": ((256, 256, 56, 56), (16384, 8192), (4096, 4096, 3, 3), (1024, 3, 224, 224)),
}
TOKENS = {"cache": 32, "large": 8192, "gpu": 32768}  # Rows of WIDTH, for the reductions.
WIDTH, VOCABULARY, EPS = 4096, 128_256, 1e-5

NHWC = "acdb"
SUM_SCALES = (0.5, 0.25, -1.5, 2.0)
GROUP = 128  # Elements along an axis that share a block scale.
STEP = 0.05  # The scale that the fused residual row quantizes with.


@dataclass(frozen=True)
class Tensor:
    """A logical shape, a type, a oneDNN letter tag, and the range that random values come from."""

    shape: tuple[int, ...]
    dtype: str = "f32"
    layout: str = "abcd"
    span: tuple[float, float] = (-3, 3)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize // (2 if self.dtype in PACKED else 1)

    @property
    def strided(self) -> bool:
        return self.layout.isalpha() and self.dtype not in PACKED

    @property
    def storage(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The split and order for which `logical.reshape(split).transpose(order)` is in memory order.

        Shape (2, 32, 5, 5) as aBcd16b has split (2, 2, 16, 5, 5) and order (0, 1, 3, 4, 2).
        """
        factors = [(ord(c.lower()) - ord("a"), int(n or 0)) for n, c in re.findall(r"(\d*)(\D)", self.layout)]
        extents = [
            block or self.shape[axis] // math.prod(n for other, n in factors if other == axis and n)
            for axis, block in factors
        ]
        by_axis = sorted(range(len(factors)), key=lambda i: factors[i][0])
        return tuple(extents[i] for i in by_axis), tuple(by_axis.index(i) for i in range(len(factors)))


@dataclass(frozen=True)
class Row:
    """One workload. Each peer has a spelling for each `op`; scales and biases are sources like any other."""

    name: str
    op: str
    srcs: tuple[Tensor, ...]
    dst: Tensor
    extended: bool = False
    axes: tuple[int, ...] = ()  # That a reduction is along.
    block: tuple[int, int] = (1, 1)  # That shares a scale.
    more: tuple[Tensor, ...] = ()  # Further results, which are timed. Only `dst` is checked.

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.srcs, self.dst, *self.more))


def _reorder(name: str, src: Tensor, **changes: str) -> Row:
    return Row(f"reorder {name}", "reorder", (src,), replace(src, **changes))


def _concat(name: str, dst: Tensor, count: int) -> Row:
    first, extent, *rest = dst.shape
    widths = [part.size for part in np.array_split(np.arange(extent), count) if part.size]
    return Row(f"concat {name}", "concat", tuple(replace(dst, shape=(first, w, *rest)) for w in widths), dst)


def copy(size: str) -> Row:
    """The row whose fastest result is the limit for all others."""
    a = Tensor(SIZES[size][0])
    return Row("copy f32", "reorder", (a,), a)


def core(size: str) -> list[Row]:
    """Rows for which oneDNN has an optimised kernel, given AVX-512."""
    activation, matrix, weights, images = SIZES[size]
    a, a16, nhwc = Tensor(activation), Tensor(activation, "bf16"), Tensor(activation, layout=NHWC)
    m, channels = Tensor(matrix, layout="ab"), activation[1]
    scale = Tensor((channels,), layout="a", span=(0.02, 0.04))
    return [
        _reorder("f32 nchw to nhwc", a, layout=NHWC),
        _reorder("f32 nhwc to nchw", nhwc, layout="abcd"),
        _reorder("f32 nchw to nChw16c", a, layout="aBcd16b"),
        _reorder("bf16 nchw to nhwc", a16, layout=NHWC),
        _reorder("f32 to bf16", a, dtype="bf16"),
        _reorder("f32 ab to ba", m, layout="ba"),
        _reorder("f32 oihw to OIhw16i16o", Tensor(weights), layout="ABcd16b16a"),
        _reorder("f32 ab to s8 BA16a64b4a", replace(m, span=(-140, 140)), dtype="s8", layout="BA16a64b4a"),
        _reorder("u8 nhwc to f32 nchw", Tensor(images, "u8", NHWC, (0, 256)), dtype="f32", layout="abcd"),
        Row("quantize f32 nchw to s8 nhwc", "quantize_channels", (a, scale), replace(nhwc, dtype="s8")),
        _concat("4 f32 nchw", a, 4),
        _concat("4 f32 nhwc", nhwc, 4),
        Row("sum 4 f32", "sum", (a,) * 4, a),
        Row("sum 4 bf16", "sum", (a16,) * 4, a16),
        Row("relu f32", "relu", (a,), a),
        Row("gelu_erf f32", "gelu_erf", (a,), a),
        Row("gelu_erf bf16", "gelu_erf", (a16,), a16),
        Row("tanh f32", "tanh", (a,), a),
        Row("swish f32", "swish", (a,), a),
        Row("add f32", "add", (a, a), a),
        Row("add channel bias f32", "add", (a, Tensor((1, channels, 1, 1))), a),
        Row("add nchw and nhwc f32", "add", (a, nhwc), a),
    ]


def extended(size: str) -> list[Row]:
    """Rows that stay out of every mean against oneDNN."""
    activation, matrix, _, images = SIZES[size]
    a, m, m16 = Tensor(activation), Tensor(matrix, layout="ab"), Tensor(matrix, "bf16", "ab")
    groups = Tensor((matrix[0], matrix[1] // GROUP), layout="ab", span=(0.3, 0.6))
    blocks = replace(groups, shape=(matrix[0] // GROUP, matrix[1] // GROUP))
    channel = Tensor((1, activation[1], 1, 1), span=(0.5, 1.5))
    pixels = Tensor(images, "u8", NHWC, (0, 256))
    mean, std = Tensor((1, 3, 1, 1), span=(100, 130)), Tensor((1, 3, 1, 1), span=(50, 60))
    rows = [
        _reorder("f32 to f16", a, dtype="f16"),
        _reorder("bf16 to f8_e4m3", replace(a, dtype="bf16"), dtype="f8_e4m3"),
        Row("quantize f32 to s4 groups", "quantize_groups", (m, groups), replace(m, dtype="s4")),
        Row("dequantize f8 blocks to bf16", "dequantize_blocks", (replace(m, dtype="f8_e4m3"), blocks), m16),
        _concat("600 narrow f32", m, 600),
        Row("fused u8 BGR to f16 RGB nchw", "normalise", (pixels, mean, std), Tensor(images, "f16")),
        Row("fused swish(a) * b bf16", "swiglu", (m16, m16), m16),
        Row("fused residual relu to s8", "residual", (a, channel, channel, a), replace(a, dtype="s8")),
    ]
    return [replace(row, extended=True) for row in rows]


def reductions(size: str) -> list[Row]:
    activation, _, _, (batch, _, *picture) = SIZES[size]
    tokens, channels = TOKENS[size], Tensor(activation[1:2], layout="a")
    r, r16 = (Tensor((tokens, WIDTH), dtype, "ab") for dtype in ("f32", "bf16"))
    logits = Tensor((tokens * WIDTH // VOCABULARY, VOCABULARY), "bf16", "ab")
    weight, weight16 = (Tensor((WIDTH,), dtype, "a", (0.5, 1.5)) for dtype in ("f32", "bf16"))
    classes = Tensor((batch, 19, *picture))

    def total(name: str, axes: tuple[int, ...]) -> Row:
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(r.shape))
        return Row(f"sum {name} f32", "total", (r,), replace(r, shape=shape), axes=axes)

    def total_of_maps(name: str, axes: tuple[int, ...]) -> Row:
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(activation))
        return Row(f"sum {name} f32", "total", (Tensor(activation),), Tensor(shape), axes=axes)

    def rows_of(length: int, dtype: str) -> Tensor:
        return Tensor((max(tokens * WIDTH // length, 1), length), dtype, "ab")

    def softmax_of_rows(length: int, dtype: str) -> Row:
        rows = rows_of(length, dtype)
        return Row(f"softmax {dtype}, rows of {length:,}", "softmax", (rows,), rows, axes=(1,))

    def layer_norm_of_rows(length: int, dtype: str) -> Row:
        rows, weights = rows_of(length, dtype), Tensor((length,), dtype, "a", (0.5, 1.5))
        return Row(f"layer norm {dtype}, rows of {length:,}", "layer_norm", (rows, weights, weights), rows)

    def moments(name: str, layout: str) -> Row:
        src = Tensor(activation, layout=layout)
        return Row(
            f"channel mean, variance f32 {name}",
            "moments",
            (src,),
            channels,
            axes=(0, 2, 3),
            more=(channels,),
        )

    def dynamic(name: str, block: tuple[int, int], codes: str = "f8_e4m3", scales: str = "f32") -> Row:
        found = Tensor((-(-tokens // block[0]), WIDTH // block[1]), scales, "ab")
        return Row(f"dynamic {name}", "dynamic", (r16,), replace(r, dtype=codes), block=block, more=(found,))

    by_row = dynamic("fp8, a scale a row", (1, WIDTH))
    return [
        total("of all", (0, 1)),
        total("along rows", (1,)),
        total("down columns", (0,)),
        total_of_maps("of each map", (2, 3)),
        total_of_maps("of each channel", (0, 2, 3)),
        moments("nchw", "abcd"),
        moments("nChw16c", "aBcd16b"),
        Row("argmax bf16 vocabulary", "argmax", (logits,), Tensor(logits.shape[:1], "s64", "a"), axes=(1,)),
        Row("softmax f32", "softmax", (r,), r, axes=(1,)),
        *(softmax_of_rows(length, "f32") for length in (197, 3584, 151_936)),
        Row("softmax bf16", "softmax", (r16,), r16, axes=(1,)),
        Row("softmax bf16 vocabulary", "softmax", (logits,), logits, axes=(1,)),
        *(softmax_of_rows(length, "bf16") for length in (1001, 151_936)),
        Row("softmax 19 channels f32", "softmax", (classes,), classes, axes=(1,)),
        Row("layer norm f32", "layer_norm", (r, weight, weight), r),
        Row("layer norm bf16", "layer_norm", (r16, weight16, weight16), r16),
        layer_norm_of_rows(5120, "bf16"),
        Row("RMS norm bf16", "rms_norm", (r16, weight16), r16),
        by_row,
        dynamic("fp8, groups of 128", (1, GROUP)),
        dynamic("fp8, 128x128 blocks", (min(GROUP, tokens), GROUP)),
        dynamic("MXFP4, groups of 32", (1, 32), "f4_e2m1", "e8m0"),
        replace(
            by_row,
            name="fused add, RMS norm, fp8",
            op="add_norm_fp8",
            srcs=(r16, r16, weight16),
            more=(*by_row.more, r16),
        ),
    ]

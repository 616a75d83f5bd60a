"""A ragged problem for each family of GPU kernel, and the kernel that it is meant to reach."""

import tilewise as tw

D = tw.MemoryDesc
RAGGED = (3, 36, 10, 14)


def reorder(shape, src, dst, attr=None):
    return tw.Reorder(D(shape, *src), D(shape, *dst), attr)


# name: (operation, class of its first kernel, an access that the kernel has)
FAMILIES = {
    "vector": (tw.Eltwise("gelu", D(RAGGED, "bf16")), "VectorKernel", "CONTIGUOUS"),
    "bias": (tw.Binary("add", D(RAGGED, "f32"), D((36, 1, 1), "f16")), "VectorKernel", "CONSTANT"),
    "scalar": (tw.Binary("mul", D((1001,), "f64"), 0.5), "VectorKernel", "SCALAR"),
    "strided": (
        tw.Reorder(D((37, 21), "f32", strides=(50, -2)), D((37, 21), "f16")),
        "VectorKernel",
        "STRIDED",
    ),
    "unaligned": (tw.Reorder(D((333,), "f32", strides=(1.25,))), "VectorKernel", "UNALIGNED"),
    "unweave": (reorder((3, 3, 10, 14), ("u8", "nhwc"), ("f32", "nchw")), "VectorKernel", "BUNDLE"),
    "weave": (reorder((3, 3, 10, 14), ("f32", "nchw"), ("f16", "nhwc")), "VectorKernel", "BUNDLE"),
    "bgr": (
        tw.Reorder(D((3, 3, 140), "u8", strides=(420, -1, 3)), D((3, 3, 140), "f16")),
        "VectorKernel",
        "BUNDLE",
    ),
    "coalesced": (reorder((3, 3, 172, 172), ("u8", "nchw"), ("u8", "nhwc")), "VectorKernel", "BUNDLE"),
    "coalesced blocks": (
        reorder((2, 3, 367, 369), ("f16", "nchw"), ("f32", "nChw16c")),
        "VectorKernel",
        "BUNDLE",
    ),
    "tiles": (reorder(RAGGED, ("f32", "nchw"), ("f32", "nhwc")), "TransposeKernel", "TRANSPOSED"),
    "odd tiles": (reorder((131, 67), ("bf16", "ab"), ("f8_e4m3", "ba")), "TransposeKernel", "TRANSPOSED"),
    "staggered tiles": (
        reorder((2, 197, 1001), ("u8", "acb"), ("u8", "abc")),
        "TransposeKernel",
        "TRANSPOSED",
    ),
    "staggered sum": (
        tw.Binary("add", D((301, 999), "f32", "ba"), D((301, 999), "f16"), D((301, 999), "bf16")),
        "TransposeKernel",
        "TRANSPOSED",
    ),
    "wide tiles": (reorder((70, 66), ("f64", "ab"), ("f64", "ba")), "TransposeKernel", "TRANSPOSED"),
    "two wide tiles": (
        tw.Binary("lt", D((70, 96), "f64", "ba"), D((70, 96), "f64", "ba"), D((70, 96), "bool")),
        "TransposeKernel",
        "TRANSPOSED",
    ),
    "weights": (
        reorder((40, 33, 3, 3), ("f32", "oihw"), ("f32", "OIhw16i16o")),
        "TransposeKernel",
        "TRANSPOSED",
    ),
    "half bytes": (reorder((3, 5), ("u4", "ab"), ("u4", "ba")), "VectorKernel", "STRIDED"),
    "groups": (
        reorder((9, 96), ("f32",), ("s4",), tw.Attr(dst=tw.Scale(D((9, 3), "f16"), block=(1, 32)))),
        "VectorKernel",
        "CONSTANT",
    ),
    "sweep": (
        tw.Pooling("mean", D((37, 3, 9, 13), "f32"), (3, 3), stride=2, padding=1),
        "SweepKernel",
        "STRIDED",
    ),
    "sweep of vectors": (tw.Pooling("max", D(RAGGED, "f16", "nhwc"), (2, 3)), "SweepKernel", "CONTIGUOUS"),
    "table": (tw.Concat([D((1 + n % 5, 301), "f32") for n in range(40)]), "VectorKernel", "STRIDED"),
    "columns": (tw.Concat([D((301, 1 + n % 5), "f32") for n in range(40)], 1), "VectorKernel", "STRIDED"),
    "table of tiles": (
        tw.Concat([D((2, 20, 9, 8), "f32")] * 3, 1, D((2, 60, 9, 8), "f32", "nhwc")),
        "TransposeKernel",
        "TRANSPOSED",
    ),
}


# name: (operation, what its first kernel has on CUDA)
TEAMS = {
    "short rows": (tw.Softmax(D((1001, 3), "f32")), {"across": True, "team_size": 1, "slots": 3}),
    "part of a warp": (
        tw.Reduction("var", D((77, 104), "bf16"), 1),
        {"member_size": 8, "team_size": 8, "lanes": 8},
    ),
    "odd rows": (
        tw.Normalization("layer_norm", D((9, 1001), "f16"), D((1001,), "f32")),
        {"lanes": 8, "ragged": True, "walked_spans": 0},
    ),
    "short odd rows": (tw.Softmax(D((77, 197), "bf16")), {"lanes": 8, "ragged": True, "member_size": 8}),
    "every second": (
        tw.Normalization("rms_norm", D((2, 50_257), "bf16", strides=(100_514, 2))),
        {"stashed_inputs": (1,), "lanes": 1},
    ),
    "held": (tw.Softmax(D((5, 5120), "bf16"), log=True), {"team_size": 256, "walked_spans": 0}),
    "whole spans": (tw.Reduction("var", D((5, 3136), "f32"), 1), {"team_size": 32, "walked_spans": 8}),
    "walked": (tw.Reduction("argmax", D((3, 40_008), "bf16"), 1), {"walked_spans": 256, "stashed_spans": 0}),
    "ragged": (
        tw.Reduction("var", D((3, 40_003), "bf16", strides=(40_008, 1)), 1),
        {"ragged": True, "lanes": 8, "stashed_spans": 0},
    ),
    "ragged, with indices": (tw.Reduction("argmin", D((1, 50_257), "f16"), 1), {"ragged": True, "lanes": 8}),
    "ragged and stashed": (
        tw.Normalization("layer_norm", D((1, 70_001), "f32"), D((70_001,), "bf16")),
        {"ragged": True, "lanes": 4, "stashed_inputs": (1,)},
    ),
    "stashed": (tw.Softmax(D((3, 70_004), "f32")), {"stashed_inputs": (1,), "cluster_blocks": 8}),
    "past the stash": (tw.Softmax(D((33, 250_001), "f64"), log=True), {"cluster_blocks": 8, "threads": 1024}),
    "odd and stashed": (
        tw.Normalization("rms_norm", D((2, 50_257), "bf16")),
        {"stashed_inputs": (1,), "lanes": 8, "cluster_blocks": 4},
    ),
    "pieces": (tw.Reduction("sum", D((300_003,), "f32")), {"exact_fit": True}),
    "columns": (tw.Softmax(D((300, 44), "f32"), 0), {"across": True, "lanes": 4, "team_size": 32}),
    "blocked": (
        tw.Reduction("var", D((3, 32, 9, 11), "f32", "nChw16c"), (0, 2, 3)),
        {"across": True, "walked_spans": 64},
    ),
    "blocks": (tw.Reduction("absmax", D((300, 200), "f64"), block=(128, 128)), {"ranks": (1, 2)}),
    "half bytes": (
        tw.Normalization(
            "rms_norm", D((9, 96), "f32"), dst=D((9, 96), "s4"), attr=tw.Attr(dst=tw.Scale(0.3))
        ),
        {"lanes": 4},
    ),
}


def _scan(name, axis=-1, **options):
    return lambda library, x: library.scan(name, x, axis, **options)


def _rolling(name, window, axis=-1):
    return lambda library, x: library.rolling(name, x, window, axis)


def _scatter(name):
    return lambda library, *operands: library.scatter(name, *operands)


# name: (a call on `tw` or on `ops`, its source, what its last kernel has on CUDA)
SCANS = {
    "short scans": (_scan("max"), D((301, 19), "s16"), {"team_size": 4, "levels": 0}),
    "walked scans": (_scan("sum"), D((7, 3002), "f64"), {"lanes": 2, "swaps": 0, "levels": 4}),
    "swapped scans": (_scan("sum", reverse=True), D((5, 1001), "f32"), {"lanes": 1, "swaps": 2}),
    "scanned columns": (_scan("sum", 0), D((333, 70), "f32"), {"across": True, "lanes": 2, "team_size": 8}),
    "scanned pieces": (_scan("sum"), D((70_001,), "f32"), {"kernels": 2}),
    "windows": (_rolling("std", 30), D((9, 202), "f64"), {"lanes": 2, "swaps": 1, "kernels": 1}),
    "windows of columns": (_rolling("mean", 7, 0), D((51, 70), "bf16"), {"across": True, "kernels": 1}),
    "long windows": (_rolling("max", 1100), D((2, 2500), "f32"), {"kernels": 2}),
}

# name: (a call, its operands, the merges of its kernels in turn, the lanes of the last)
SCATTERS = {
    "tokens": (
        _scatter("set"),
        [D((99, 40), "f16"), D((37,), "s32"), D((37, 40), "f32")],
        ["set", "max", "set"],
        4,
    ),
    "copies": (
        _scatter("sum"),
        [D((50,), "f64"), D((300_003,), "s64"), D((300_003,), "f64")],
        ["max", "add"],
        1,
    ),
    "owners": (
        _scatter("min"),
        [D((999, 5), "s8"), D((3, 33), "s16"), D((5,), "s8")],
        ["set", "max", "set"],
        1,
    ),
}

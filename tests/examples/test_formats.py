"""The recipes of examples/formats.py give the bytes of each format's own tools."""

import numpy as np
import pytest
from conftest import need

for module in ("torch", "bitsandbytes", "compressed_tensors", "gguf", "onnx", "onnxruntime", "torchao"):
    need(module)
from benchmarks.workloads.format_references import PAIRS, stored  # noqa: E402
from examples import formats  # noqa: E402


def matrix(rows, columns):
    """Rows of many sizes, blocks of zeros along both axes, and peaks and halves that tie."""
    rng = np.random.default_rng(rows)
    x = rng.standard_normal((rows, columns), np.float32) * np.float32(2) ** rng.integers(-6, 6, (rows, 1))
    x[3] = x[40, :64] = x[:128, 5] = 0
    x[7] = rng.integers(-254, 255, columns) / 2
    x[7, ::32], x[7, 9::32] = 127, -127
    x[8], x[9] = -x[7], abs(x[9])
    return x.astype(np.float32)


@pytest.mark.parametrize("name", PAIRS)
def test_a_recipe_gives_the_bytes_of_its_reference(name):
    for shape in [(128, 64), (384, 1120)]:
        _, ours, theirs, arguments = PAIRS[name](matrix(*shape))
        found, expected = stored(ours(*arguments)), stored(theirs(*arguments))
        assert [len(each) for each in found] == [len(each) for each in expected]
        for got, want in zip(found, expected, strict=True):
            np.testing.assert_array_equal(np.frombuffer(got, np.uint8), np.frombuffer(want, np.uint8))


def test_gptq_holds_groups_with_no_negative_value():
    """Engines add one to a stored zero point and do not wrap it, so 15 would be read as 16."""
    groups = abs(np.random.default_rng(0).standard_normal((2, 32, 8))).astype(np.float16)
    groups[0, :, 1], groups[0, 0, 2], groups[0, :, 3], groups[1, :, ::2] = 0, -0.01, 3, -groups[1, :, ::2]
    qweight, qzeros, scales = map(np.asarray, formats.write_gptq(groups))
    shifts = np.arange(0, 32, 4)
    zeros = (qzeros >> shifts & 15) + 1
    codes = (qweight[:, None] >> shifts[:, None] & 15).reshape(groups.shape)
    assert zeros.max() == 15
    errors = abs((codes - zeros[:, None]) * scales[:, None] - groups).max(1)
    assert (errors <= abs(groups).max(1) / 27).all()  # half of one of 14 steps, and the scale's rounding


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("write_q4_0", (2, 48), "f4"),
        ("write_q8_0", (32, 3), "f4"),
        ("read_q4_0", (9, 34), "u1"),
        ("read_q8_0", (17, 18), "u1"),
        ("read_q4_k", (2, 216), "u1"),
    ],
)
def test_a_gguf_block_never_spans_rows(name, shape, dtype):
    with pytest.raises(ValueError, match=f"rows of {shape[1]} are not whole blocks"):
        getattr(formats, name)(np.ones(shape, dtype))


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_gguf_is_read_in_the_shape_that_its_package_gives(name):
    gguf = need("gguf")
    kind = gguf.GGMLQuantizationType[name.upper()]
    rows = gguf.quantize(matrix(128, 64), kind)
    np.testing.assert_array_equal(getattr(formats, f"read_{name}")(rows), gguf.dequantize(rows, kind).ravel())

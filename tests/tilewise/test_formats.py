"""The recipes of examples/formats.py give the bytes of each format's own tools."""

import numpy as np
import pytest
from conftest import need

for module in ("torch", "bitsandbytes", "compressed_tensors", "gguf", "onnx", "onnxruntime", "torchao"):
    need(module)
from benchmarks.format_references import PAIRS, stored  # noqa: E402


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

"""On the CPU, a costly function of many 8- or 16-bit elements is a table, with the bits of the function."""

import ml_dtypes
import numpy as np
import pytest

import tilewise as tw
from tilewise.engines.cpu.tabulation import MIN_TABULATED_ELEMENTS

SHAPE = 1031, 2053
FUNCTIONS = {
    "bf16": (lambda x, y: tw.eltwise("gelu", x * y), ml_dtypes.bfloat16, "bf16"),
    "f16": (lambda x, y: np.sin(np.exp(x) * y) + np.tanh(x), np.float16, "f64"),
    "gamma": (lambda x, y: 255 * (x / 255) ** y, np.uint8, "u8"),
    "signed": (lambda x, y: np.sin(x / y) * np.exp(x / 99), np.int8, "f32"),
}


def codes(dtype):
    """Every code of a type, many times over."""
    width = np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(0, 256**width, SHAPE, f"u{width}").view(dtype)


def in_small_parts(function, x, *numbers, **options):
    return np.concatenate([function(part, *numbers, **options) for part in np.array_split(x, 4)])


def is_table(function, *args, **options):
    kernels = function.compile(*args, **options).kernels
    return any(kernel.source().startswith("; A table") for kernel in kernels)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_table_has_the_bits_of_its_function_for_any_number(name):
    function, source, dtype = FUNCTIONS[name]
    x, fused = codes(source), tw.fuse(function)
    assert x.size // 2 < MIN_TABULATED_ELEMENTS <= x[1:, 1:].size
    assert is_table(fused, x, 2.2, dtype=dtype) and not is_table(fused, x[:9], 2.2, dtype=dtype)
    for view, number in ((x, 2.2), (x, 0.5), (x[1:], 3.0), (x[2:], 1.7), (x[::-1, :0:-1], 2.2), (x.T, 2.2)):
        found = fused(view, number, dtype=dtype, layout="ab")
        assert found.tobytes() == in_small_parts(fused, view, number, dtype=dtype, layout="ab").tobytes()


def test_a_table_serves_in_place_and_when_bound():
    x = codes(ml_dtypes.bfloat16)
    expected = in_small_parts(lambda part: tw.eltwise("mish", part), x)
    cpu, op = tw.engine("cpu"), tw.Eltwise("mish", tw.MemoryDesc(x.shape, "bf16"))
    cpu.primitive_desc(op).create().bind(x, dst=x)()
    assert x.tobytes() == expected.tobytes()


def test_padding_stays_zero_beside_a_table():
    x = tw.reorder(codes(ml_dtypes.bfloat16)[None], layout="aBc16b")
    found = tw.eltwise("mish", tw.eltwise("exp", x))
    expected = in_small_parts(
        lambda part: tw.eltwise("mish", tw.eltwise("exp", part)), codes(x.desc.dtype.numpy)
    )
    assert found.tobytes() == tw.reorder(expected[None], layout="aBc16b").tobytes()


def test_cheap_functions_and_those_of_two_tensors_are_computed():
    x = codes(ml_dtypes.bfloat16)
    assert not is_table(tw.fuse(lambda x: x**2.0), x)
    assert not is_table(tw.fuse(lambda x, y: np.sin(x) * np.tanh(y)), x, x[0])

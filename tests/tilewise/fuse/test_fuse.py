"""Python functions that are traced into one kernel."""

import collections
import math

import ml_dtypes
import numpy as np
import pytest
from conftest import need
from support import assert_same, fetch, peak_bytes, put, sample

import tilewise as tw
from tilewise.engines.cpu.kernels.compute import Compute
from tilewise.engines.cpu.schedule import jobs


@tw.fuse
def normalise(pixels, mean, std):
    """Centre and scale."""
    return (pixels - mean) / std


def images():
    pixels = sample((2, 96, 96, 3), np.uint8)[..., ::-1].transpose(0, 3, 1, 2)
    mean, std = np.float32([12, 11, 10])[:, None, None], np.float32([5, 6, 7])[:, None, None]
    return normalise, (pixels, mean, std), {"dtype": "f16", "layout": "nchw"}, (pixels - mean) / std, 2**-11


def gate():
    a, b = (sample((256, 256), ml_dtypes.bfloat16, seed) for seed in range(2))
    wide = a.astype(np.float64)
    exact = wide / (1 + np.exp(-wide)) * b.astype(np.float64)
    return tw.fuse(lambda a, b: tw.eltwise("swish", a) * b), (a, b), {}, exact, 2**-8


def residual():
    x, skip, scale, shift = sample((2, 64, 28, 28)), sample((2, 64, 28, 28), seed=1), *sample((2, 64, 1, 1))
    function = tw.fuse(lambda x, s, t, r, step: tw.quantize(tw.eltwise("relu", x * s + t + r), step))
    return function, (x, scale, shift, skip, 2.0), {}, np.rint((x * scale + shift + skip) / 2).clip(0, 127), 0


@pytest.mark.parametrize("workload", [images, gate, residual])
def test_the_benchmarked_chains_are_one_kernel(engine, workload):
    function, args, options, exact, tolerance = workload()
    args = [
        put(engine, arg, "nhwc" if arg.dtype == np.uint8 else None) if np.ndim(arg) else arg for arg in args
    ]
    assert len(function.compile(*args, **options).kernels) == 1
    found = fetch(function(*args, **options)).astype(np.float64)
    np.testing.assert_allclose(found, exact, rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize("workload", [images, gate, residual])
def test_the_benchmarked_chains_have_no_temporaries(workload):
    function, args, options, exact, tolerance = workload()
    out = function(*args, **options)
    assert out.flags.c_contiguous
    assert peak_bytes(lambda: function(*args, out=out)) < out.nbytes / 10
    np.testing.assert_allclose(out.astype(np.float64), exact, rtol=tolerance, atol=1e-5)


def test_new_shapes_and_numbers_compile_only_a_handful_of_kernels(monkeypatch):
    used, address = set(), jobs._step_address
    monkeypatch.setattr(jobs, "_step_address", lambda key: used.add(key) or address(key))
    function, rng = tw.fuse(lambda x, bias, gain: np.maximum(x * gain + bias, 0)), np.random.default_rng(0)
    for step in range(200):
        x = sample(tuple(rng.integers(1, 60, 1 + step % 3)))
        bias, gain = sample(x.shape[-1]), step / 4
        assert_same(function(x, bias, gain), np.maximum(x * gain + bias, 0))
    assert 1 <= sum(isinstance(key, Compute) for key in used) <= 5


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: (1 - x) * (2 + y) / 4 - -x + +y + 8 / (abs(y) + 1),
        lambda x, y: x**2 + y**3 + abs(x) ** 0.5 + 2 ** (y / 4),
        lambda x, y: np.where((x > 0) & ~(y <= 1) | (x == y) ^ (x != 1), x, y * (x >= y) * (y < 0)),
        lambda x, y: np.exp(x / 4) + np.tanh(y) + np.sqrt(np.square(x)) + np.log(np.fabs(y) + 1),
        lambda x, y: np.clip(x, -1, y) + np.minimum(x, 2) + y.clip(max=1) + np.maximum(np.float32(1), y),
        lambda x, y: np.floor(x) + 10 * np.ceil(y) + np.rint(x) + np.sign(y) + np.round(y),
        lambda x, y: np.exp2(x) + np.log2(y * y + 1) + np.log10(x * x + 1) + np.reciprocal(y * y + 1),
        lambda x, y: np.logical_xor(np.logical_and(x, y), np.logical_or(np.isnan(x), np.logical_not(y))),
        lambda x, y: np.concatenate([x / len(x), y.astype(x.dtype, copy=False) / y.size], axis=-1),
    ],
)
def test_numpy_spellings(formula):
    x, y = sample((4, 50)) / 4, sample((4, 50), seed=1) / 4
    found, expected = tw.fuse(formula)(x, y), formula(x, y)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_nothing_narrows_before_the_result_or_an_astype(engine):
    x = np.arange(256, dtype=np.uint8)
    function = tw.fuse(
        lambda p: ((p - 128) * 2 + 256, p - 128, (p - 128).astype("u8") + 0, p / 2, 1 / (p + 1))
    )
    wide = x.astype(np.int16)
    expected = [(wide * 2).clip(0, 255).astype(np.uint8), wide - 128, (wide - 128).clip(0)]
    expected += [x / np.float32(2), 1 / (wide + np.float32(1))]
    results = function(put(engine, x), dtype=[None, "s16", "s16", None, None])
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted)
    half = np.full(20, 60000, np.float16)
    assert_same(tw.fuse(lambda a: (a + a) / 4)(put(engine, half)), half / 2)


def test_a_traced_type_equals_each_of_its_spellings():
    def check(x):
        assert all(x.dtype == spelling for spelling in ("f32", "float32", np.float32, np.dtype("f4")))
        assert x.dtype != np.float16
        return x.astype(np.float16).astype(x.dtype)

    x = np.full(20, 2049, np.float32)
    assert_same(tw.fuse(check)(x), x - 1)
    assert tw.fuse(check).compile(x).reshape((2, 3)) == [tw.MemoryDesc((2, 3), "f32")]


@pytest.mark.parametrize(("dtype", "name"), [("u1", "u8"), ("i2", "s16"), ("u4", "u32"), ("f2", "f16")])
def test_numpy_reads_a_traced_type_rightly_and_it_is_still_its_short_name(dtype, name):
    def check(x):
        assert np.dtype(x.dtype) == np.zeros(1, x.dtype).dtype == dtype
        assert (str(x.dtype), f"{x.dtype}", x.dtype[:1], "is " + x.dtype) == (
            name,
            name,
            name[0],
            f"is {name}",
        )
        assert isinstance(x.dtype, str) and x.dtype in {name} and tw.MemoryDesc((), x.dtype).dtype == name
        return x / float((np.finfo if x.dtype.is_float else np.iinfo)(x.dtype).max)

    largest = (np.finfo if name[0] == "f" else np.iinfo)(dtype).max
    assert tw.fuse(check)(np.full(3, largest, dtype)).tolist() == [1] * 3


class Layer:
    def __init__(self, gain):
        self.gain = gain

    @tw.fuse
    def forward(self, x, shift=0.0):
        return x * self.gain + shift

    @tw.fuse
    def double(x):
        return x * 2


def test_a_method_reads_its_own_object():
    x, layers = sample(20), [Layer(3.0), Layer(5.0)]
    for _ in range(3):
        for layer in layers:
            assert_same(layer.forward(x), x * layer.gain)
            assert_same(layer.forward(x, x, out=np.empty_like(x)), x * layer.gain + x)
    assert_same(layers[0].double(x), x * 2)


def test_an_f64_operand_makes_all_the_arithmetic_f64():
    x, y = sample(20) / 8, np.ones(20)
    found = tw.fuse(lambda x, y, n: np.exp(x) * y / np.sqrt(n))(x, y, 3)
    np.testing.assert_allclose(found, np.exp(x.astype(np.float64)) / math.sqrt(3), rtol=1e-14)


def test_numbers_are_run_time_values(traces):
    @tw.fuse
    def blend(a, b, weight, *, flip=False):
        return np.where(~flip, a, b) * (1 - weight) + b / (1 / weight)

    a, b = sample(20), sample(20, seed=1)
    for weight, flip in [(0.5, False), (0.25, True), (2.0, False)]:
        assert_same(blend(a, b, weight, flip=flip), (b if flip else a) * (1 - weight) + b * weight)
    assert len(traces) == 1
    with pytest.raises(tw.InvalidArguments, match=r"blend: .*division by zero"):
        blend(a, b, 0.0, flip=False)


def test_arguments_may_be_nested_and_arrays_captured():
    Pair = collections.namedtuple("Pair", "left right")
    a, b, captured = sample(20), sample(20, seed=1), sample(20, seed=2)
    function = tw.fuse(
        lambda pair, more, name, none: captured * tw.binary(name, pair.left, pair.right) + sum(more)
    )
    for name, combine in [("min", np.minimum), ("max", np.maximum), ("max", np.maximum)]:
        captured += 1
        assert_same(function(Pair(a, b), [a, 2.0], name, None), captured * combine(a, b) + a + 2)


def test_fused_functions_nest_and_keep_their_names():
    x, both = sample(20), tw.fuse(lambda a: (a + 0.75, a - 1))
    outer = tw.fuse(lambda a: normalise(*both(a, dtype=["s8", None]), 2.0))
    assert_same(outer(x), np.ones(20, np.float32))
    assert len(outer.compile(x).kernels) == 1
    assert (normalise.__name__, normalise.__doc__) == ("normalise", "Centre and scale.")


def test_several_results_of_different_shapes_and_in_place(engine):
    x, bias = sample((4, 20)), sample(20, seed=1)
    first, second = put(engine, x), put(engine, bias)
    results = tw.fuse(lambda x, bias: (x + bias, bias * 2))(first, second, out=(first, second))
    assert results == (first, second)
    assert_same(first, x + bias)
    assert_same(second, bias * 2)


def test_many_results_may_overwrite_the_arguments_in_any_order():
    x, double = sample((30, 20)), tw.fuse(lambda rows: [row * 2 for row in rows])
    expected = np.roll(x, 7, 0) * 4
    double(list(x), out=list(x))
    double(list(x), out=[*x[7:], *x[:7]])
    assert_same(x, expected)
    with pytest.raises(tw.InvalidArguments, match="outputs overlap"):
        double(list(x), out=[*x[1:], x[5, ::-1]])
    assert_same(x, expected)


def test_a_result_may_depend_on_numbers_alone():
    _, number = tw.fuse(lambda x, n: (x, n * 2))(sample(20), 1.5)
    assert_same(number, np.array(3, np.float32))


def test_torch_tensors_as_arguments_and_constants():
    torch = need("torch")
    x, weight = torch.arange(20.0), torch.full((20,), 2.0)
    assert torch.equal(
        tw.fuse(lambda a: (weight - a) * weight + weight / (a + 1))(x), (2 - x) * 2 + weight / (x + 1)
    )
    with pytest.raises(tw.Unimplemented, match="torch's sin"):
        tw.fuse(lambda a: torch.sin(a))(x)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x, n: x if x > 0 else -x, "np.where"),
        (lambda x, n: x if n else -x, "np.where"),
        (lambda x, n: max(x, 0), "np.maximum"),
        (lambda x, n: x * math.exp(n), "np.exp"),
        (lambda x, n: tw.concat([x, x], n), "closure"),
        (lambda x, n: x.argsort(), r"\.argsort is not traced.*outside"),
        (lambda x, n: np.median(x), "np.median is not traced.*outside"),
        (lambda x, n: np.sort(x), "np.sort is not traced; do it outside"),
        (lambda x, n: x[x > 0], "np.where"),
        (lambda x, n: x.__setitem__(0, 1), "tw.jit"),
        (lambda x, n: np.subtract.accumulate(x), "np.subtract.accumulate"),
        (lambda x, n: np.where(x), "np.where is not traced in this form"),
        (lambda x, n: np.exp(x, out=x), "with options"),
        (lambda x, n: np.asarray(x), "no number yet"),
        (lambda x, n: x >> 1, "integers"),
        (lambda x, n: x & 1, "integers"),
        (lambda x, n: np.outer(x, x) @ np.outer(x, x), "outside"),
        (lambda x, n: tw.reorder(x, out=x), "return the value"),
        (lambda x, n: normalise(x, n, n, out=x), "return the value"),
        (lambda x, n: None, "must return values"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write_instead(function, advice):
    with pytest.raises(tw.Error, match=f"^<lambda>: .*{advice}(.*\n  at .*test_fuse.py, line|.*None)"):
        tw.fuse(function)(sample(20), 0)


def test_errors_name_the_parameter():
    x = sample(20)
    with pytest.raises(tw.InvalidArguments, match=r"^normalise: std: .*complex"):
        normalise(x, 1.0, std=x.astype(complex))
    with pytest.raises(tw.InvalidArguments, match="one array for each of the 1 results"):
        normalise(x, 1.0, 2.0, out=(x, x))


@pytest.mark.parametrize("ufunc", [np.floor, np.ceil])
def test_the_floor_and_ceiling_of_a_bool_are_integers(ufunc):
    flags = np.array([True, False])
    assert_same(tw.fuse(lambda x: ufunc(x) + ufunc(x))(flags), np.array([2, 0], np.int64))

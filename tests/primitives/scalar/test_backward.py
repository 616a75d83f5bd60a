"""Gradients, against PyTorch's autograd in f64."""

import numpy as np
import oracle
import pytest
from conftest import need
from harness import assert_all, get, put

import tilewise as tw
from tilewise.primitives.scalar.functions.catalogue import UNARY

# Each function in PyTorch's terms, and the parameters to try.
FUNCTIONS = {
    "abs": (lambda F, x: x.abs(), [()]),
    "clip": (lambda F, x, a, b: x.clamp(a, b), [(-1.5, 2.25)]),
    "clip_v2": (lambda F, x, a, b: F.hardtanh(x, a, b), [(-1.5, 2.25)]),
    "elu": (lambda F, x, a=1.0: F.elu(x, a), [(0.25,), ()]),
    "exp": (lambda F, x: x.exp(), [()]),
    "gelu_erf": (lambda F, x: F.gelu(x), [()]),
    "gelu_tanh": (lambda F, x: F.gelu(x, approximate="tanh"), [()]),
    "hardsigmoid": (lambda F, x, a=1 / 6, b=0.5: (a * x + b).clamp(0, 1), [(), (0.25, 0.375)]),
    "hardswish": (lambda F, x, a=1 / 6, b=0.5: x * (a * x + b).clamp(0, 1), [(), (0.25, 0.375)]),
    "linear": (lambda F, x, a, b: a * x + b, [(-1.5, 2.0)]),
    "log": (lambda F, x: x.log(), [()]),
    "log10": (lambda F, x: x.log10(), [()]),
    "log2": (lambda F, x: x.log2(), [()]),
    "logistic": (lambda F, x: x.sigmoid(), [()]),
    "mish": (lambda F, x: F.mish(x), [()]),
    "pow": (lambda F, x, a, b: a * x**b, [(0.5, 3.0), (2.0, -1.5), (1.0, 1.0), (1.0, 0.0), (1.0, 2.0)]),
    "relu": (lambda F, x, a=0.0: F.leaky_relu(x, a), [(), (0.125,)]),
    "soft_relu": (lambda F, x, a=1.0: -F.logsigmoid(-a * x) / a, [(), (2.5,), (-1.0,)]),
    "sqrt": (lambda F, x: x.sqrt(), [()]),
    "square": (lambda F, x: x * x, [()]),
    "swish": (lambda F, x, a=1.0: x * (a * x).sigmoid(), [(), (1.75,)]),
    "tanh": (lambda F, x: x.tanh(), [()]),
}
SMOOTH = "sin cos tan asin acos atan sinh cosh asinh acosh atanh exp2 expm1 log1p erf erfc"
FUNCTIONS |= {
    name: (lambda F, x, name=name: getattr(x, name)(), [()])
    for name in [*SMOOTH.split(), "deg2rad", "rad2deg", "reciprocal", "neg"]
}
FUNCTIONS["cbrt"] = (lambda F, x: x.sign() * x.abs() ** (1 / 3), [()])
# What brings any number into a function's domain.
DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt"), abs),
    **dict.fromkeys(("asin", "acos", "atanh"), lambda x: 0.99 * np.sin(x)),
    "acosh": lambda x: abs(x) + 1.01,
}
FROM_DST = ["clip_v2", "elu", "exp", "logistic", "relu", "sqrt", "tanh"]
CASES = [(name, "src") for name in FUNCTIONS] + [(name, "dst") for name in FROM_DST]


def test_every_function_with_a_gradient_is_tried():
    assert {name for name, entry in UNARY.items() if entry.slope} == FUNCTIONS.keys()
    assert {name for name, entry in UNARY.items() if entry.slope_from_dst} == set(FROM_DST)


def check_gradient(engine, name, form, given, real):
    torch, rng = need("torch"), np.random.default_rng(0)
    values = np.concatenate([rng.normal(0, 3, 2000), rng.uniform(-60, 60, 501), [np.nan]])
    values = oracle.convert(DOMAINS.get(name, np.positive)(values), real)
    incoming = oracle.convert(rng.normal(0, 1, values.size), real)
    x = torch.tensor(values, requires_grad=True)
    y = FUNCTIONS[name][0](torch.nn.functional, x, *given)
    (expected,) = torch.autograd.grad(y, x, torch.tensor(incoming))
    expected = np.where(np.isnan(values), np.nan, expected.numpy())
    data = values if form == "src" else oracle.convert(y.detach().numpy(), real)
    keywords = {form: put(engine, data, real), **dict(zip(("alpha", "beta"), given, strict=False))}
    found = get(tw.eltwise_backward(name, put(engine, incoming, real), **keywords))
    tolerance = (1e-6 if real == "f32" else 1e-14) * (abs(expected) + abs(incoming))
    right = (abs(found - expected) <= tolerance) | np.isnan(found) & np.isnan(expected)
    assert_all(right, f"{name}{given} in {real}", found=found, expected=expected, src=values)


@pytest.mark.parametrize(("name", "form"), CASES)
def test_gradients_agree_with_pytorch(engine, name, form):
    choices = FUNCTIONS[name][1]
    if engine.kind != "cpu" and name in oracle.ELEMENTARY and name not in ("sin", "asinh", "erf"):
        return  # these slopes are made of functions that are swept on each engine
    for given in choices if engine.kind == "cpu" else choices[:1]:
        check_gradient(engine, name, form, given, "f32")
    if engine.kind == "cpu":
        check_gradient(engine, name, form, choices[0], "f64")


@pytest.mark.parametrize("name", ["gelu_erf", "gelu_tanh", "hardswish", "mish", "relu", "soft_relu", "swish"])
def test_slopes_reach_their_limits(engine, name):
    src = put(engine, [np.inf, 2.0**100, -(2.0**100), -np.inf], "f32")
    assert get(tw.eltwise_backward(name, put(engine, [2.0] * 4, "f32"), src=src)).tolist() == [2, 2, 0, 0]


def test_a_gradient_may_change_layout_and_type(engine):
    x, incoming = np.random.default_rng(0).integers(-9, 9, (2, 2, 19, 35)).astype(float)
    src, diff_dst = put(engine, x, "bf16", "aBc16b"), put(engine, incoming, "f32", "acb")
    result = tw.eltwise_backward("square", diff_dst, src=src, dtype="f16", layout="abc")
    assert (result.dtype, result.desc.layout) == ("f16", "abc")
    assert (get(result) == 2 * x * incoming).all()


@pytest.mark.parametrize(
    ("name", "form", "alpha"), [("round", "src", None), ("gelu", "dst", None), ("relu", "dst", -1.0)]
)
def test_a_gradient_that_cannot_be_known_is_refused(name, form, alpha):
    x = np.ones(3, np.float32)
    with pytest.raises(tw.InvalidArguments, match="gradient"):
        tw.eltwise_backward(name, x, alpha=alpha, **{form: x})


@pytest.mark.parametrize("real", ["f32", "f64"])
def test_the_hard_gates_are_flat_at_their_corners_and_not_beside_them(engine, real):
    inside = float(np.nextafter(oracle.FLOATS[real].numpy(3), 0))
    src, ones = put(engine, [-3, 3, -inside, inside] * 9, real), put(engine, [1] * 36, real)
    for name, slopes in [("hardsigmoid", [0, 0, 1 / 6, 1 / 6]), ("hardswish", [0, 1, -0.5, 1.5])]:
        np.testing.assert_allclose(get(tw.eltwise_backward(name, ones, src=src)), slopes * 9, rtol=1e-6)
        assert not get(tw.eltwise(name, src))[::4].any()

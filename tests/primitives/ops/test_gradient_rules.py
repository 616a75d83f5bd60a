"""Every rule of the reverse pass, against finite differences in f64 and against PyTorch's autograd."""

import contextlib
import math

import numpy as np
import pytest
from conftest import need
from gradient_cases import CASES, arguments_of, as_list, assert_as_differences
from harness import budget, preferring, sample
from support import fetch, put

import tilewise as tw
from tilewise.functions import reductions as tw_norms
from tilewise.fuse.vjp import vjp
from tilewise.primitives.scalar.functions.catalogue import BINARY, UNARY

CPU = tw.engine("cpu")


@pytest.fixture
def interpreted():
    """Runs the stages in NumPy, which compiles nothing. The tests that take an engine compile them."""
    with preferring(CPU, "reference"):
        yield


def gradients_on(engine, function, diff_dsts, args):
    found = vjp(function)([put(engine, g) for g in diff_dsts], *[put(engine, x) for x in args])
    return list(map(fetch, found))


def assert_as_finite_differences(function, args, engine=CPU, context=""):
    with preferring(CPU, "reference"):
        diff_dsts = arguments_of([np.shape(y) for y in as_list(function(*args))], seed=1)
    gradients = gradients_on(engine, function, diff_dsts, args)
    with preferring(CPU, "reference"):
        assert_as_differences(gradients, function, diff_dsts, args, context)


def assert_as_pytorch(torch, ours, theirs, *args, engine=CPU, tolerance=1e-12):
    args = [np.array(x, np.float64) for x in args]
    tensors = [torch.tensor(x, requires_grad=True) for x in args]
    result = theirs(*tensors)
    (diff_dst,) = arguments_of([result.shape], seed=1)
    expected = torch.autograd.grad(result, tensors, torch.tensor(diff_dst), materialize_grads=True)
    for found, wanted in zip(gradients_on(engine, ours, [diff_dst], args), expected, strict=True):
        np.testing.assert_allclose(found, wanted.numpy(), tolerance, tolerance, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_a_rule_agrees_with_finite_differences(name, interpreted):
    function, *shapes = CASES[name]
    assert_as_finite_differences(function, arguments_of(shapes))


def test_compiled_rules_agree_with_finite_differences(engine):
    for name in sample(engine, list(CASES), 3, 1):
        function, *shapes = CASES[name]
        assert_as_finite_differences(function, arguments_of(shapes), engine, name)


SLOPED = [name for name, entry in UNARY.items() if entry.slope]


def in_domain(name):
    """Some numbers that lie within a function's domain, and on none of its kinks."""
    x = np.array([-3.3, -0.7, -0.2, 0.3, 0.9, 2.6])
    if name in ("asin", "acos", "atanh"):
        return x / 4
    return abs(x) + 1 if name in ("log", "log2", "log10", "log1p", "sqrt", "acosh", "pow") else x


@pytest.mark.parametrize("name", SLOPED)
def test_a_unary_function_by_its_source_and_its_parameters(name, interpreted):
    parameters = [np.array(0.35), np.array(0.6)][: len(UNARY[name].defaults)]
    assert_as_finite_differences(lambda *args: tw.eltwise(name, *args), [in_domain(name), *parameters])


def test_a_beta_without_an_alpha(interpreted):
    assert_as_finite_differences(lambda x, b: tw.eltwise("pow", x, beta=b), [in_domain("pow"), np.array(1.7)])


@pytest.mark.parametrize("name", SLOPED)
def test_the_gradient_of_eltwise_backward(name, interpreted):
    parameters = dict(zip(("alpha", "beta"), (0.35, 0.6)[: len(UNARY[name].defaults)], strict=False))
    forms = ["src", "dst"] if UNARY[name].slope_from_dst else ["src"]

    def backward(g, x):
        return [tw.eltwise_backward(name, g, **{form: x}, **parameters) for form in forms]

    assert_as_finite_differences(backward, [np.arange(6.0) - 2.5, in_domain(name)])


FLOATING = [
    name
    for name, entry in BINARY.items()
    if not (entry.integers_only or entry.gives_bool or entry.second_is_integer)
]


@pytest.mark.parametrize("name", FLOATING)
def test_a_binary_function_that_broadcasts(name, interpreted):
    a, b = arguments_of([(3, 1, 4), (2, 1)])
    assert_as_finite_differences(lambda a, b: tw.binary(name, a, b) + a, [abs(a) if name == "pow" else a, b])


def test_the_channel_norms(interpreted):
    def norms(x, weight, bias):
        return [*tw_norms.batch_norm(x, weight, bias), tw_norms.group_norm(x, 2, weight, bias)]

    assert_as_finite_differences(norms, arguments_of([(2, 4, 3), (4,), (4,)]))


def test_gradients_of_gradients(interpreted):
    def loss(x, w):
        hidden = np.concatenate([np.tanh(x * w), x[:, ::2] ** 2], 1)
        return tw.softmax(hidden).repeat(2, 0).reshape(-1).mean() + (hidden.var(0) ** 2).sum()

    first = vjp(loss)
    assert_as_finite_differences(lambda x, w: first(1.0, x, w), arguments_of([(2, 3), (3,)]))


A, B = [1.0, 2, 2, 0, 0, -1, math.nan, 1], [2.0, 2, 1, 0, 3, 0, 1, math.nan]
TIED = [[1.0, 3, 3, -3, 0, 3], [0, 0, 0, 0, 0, 0], [2, 0, -1, 2, 4, 1], [2, 0, 5, 0, 4, 5]]
TARGETS = np.array([1, 1, 0, 1, 3, 3])
# Our function, PyTorch's, and arguments that lie on the kinks.
KINKS = {
    "minimum": (np.minimum, lambda torch, a, b: a.minimum(b), A, B),
    "maximum": (np.maximum, lambda torch, a, b: a.maximum(b), A, B),
    "fmin": (np.fmin, lambda torch, a, b: a.fmin(b), A, B),
    "fmax": (np.fmax, lambda torch, a, b: a.fmax(b), A, B),
    "power": (np.power, lambda torch, a, b: a**b, [0, 0, 0, 1, 2, 3], [0, 1, 2.5, 3, 0, 1]),
    "copysign": (np.copysign, lambda torch, a, b: a.copysign(b), A[:6], [-1, 1, -0.0, 2, -2, -3]),
    "clip": (np.clip, lambda torch, *args: torch.clamp(*args), [0, 1, 2, 3, 4, 2], [1] * 5 + [5], [3] * 6),
    "sinc": (np.sinc, lambda torch, x: x.sinc(), A[:6]),
    "max": (lambda x: x.max(1), lambda torch, x: x.amax(1), TIED),
    "min": (lambda x: x.min(), lambda torch, x: x.min(), TIED),
    "absmax": (lambda x: tw.reduce("absmax", x, 1), lambda torch, x: x.abs().amax(1), TIED),
    "prod": (lambda x: x.prod(1), lambda torch, x: x.prod(1), TIED),
    "std": (lambda x: x.std(1, ddof=1), lambda torch, x: x.std(1), TIED),
    "norm": (lambda x: tw.reduce("norm", x, 1), lambda torch, x: x.norm(dim=1), TIED),
    "cumprod": (lambda x: x.cumprod(1), lambda torch, x: x.cumprod(1), TIED),
    "cummax": (lambda x: tw.scan("max", x), lambda torch, x: x.cummax(1)[0], TIED),
    "reversed cummin": (
        lambda x: tw.scan("min", x, reverse=True),
        lambda torch, x: x.flip(1).cummin(1)[0].flip(1),
        TIED,
    ),
    "rolling max": (
        lambda x: tw.rolling("max", x, 5)[:, 4:],
        lambda torch, x: x.unfold(1, 5, 1).amax(2),
        TIED,
    ),
    "scatter max": (
        lambda x, terms: tw.scatter("max", x, TARGETS, terms),
        lambda torch, x, terms: x.scatter_reduce(0, torch.tensor(TARGETS), terms, "amax"),
        [3, 3, 1, -1],
        TIED[0],
    ),
    "masked softmax": (tw.softmax, lambda torch, x: x.softmax(-1), [[1, -math.inf, 2], [900, 901, -900]]),
}


@pytest.mark.parametrize("name", KINKS)
def test_a_kink_has_pytorchs_gradient(name, torch, interpreted):
    ours, theirs, *args = KINKS[name]
    assert_as_pytorch(torch, ours, lambda *tensors: theirs(torch, *tensors), *args)


def test_a_rolling_sum_keeps_a_gradient_that_is_nan_to_its_window(interpreted):
    diff_dst = np.array([5, 1, 1, math.nan, 1, 1, 1])
    (found,) = vjp(tw.rolling)(diff_dst, "sum", np.ones(7), 2)
    np.testing.assert_array_equal(found, [1, 2, math.nan, math.nan, 2, 2, 1])


def test_interp_has_the_slope_to_the_right_of_a_knot(interpreted):
    knots = {"xp": np.array([0.0, 1, 3]), "fp": np.array([0.0, 2, 3])}
    (found,) = vjp(np.interp)(1.0, np.array([-1.0, 0, 1, 2, 4]), **knots)
    assert found.tolist() == [0, 2, 0.5, 0.5, 0]


@pytest.mark.parametrize(("mean", "scale"), [(1e5, 1), (0, 1e25)])
def test_a_norm_in_f32_is_accurate_under_a_large_mean_or_scale(quick_engine, torch, mean, scale):
    x, diff_dst, weight, bias = arguments_of([(5, 300), (5, 300), (300,), (300,)])
    arrays = [a.astype(np.float32) for a in (diff_dst, x * scale + mean, weight, bias)]
    seed, *tensors = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays)
    result = torch.nn.functional.layer_norm(tensors[0], (300,), *tensors[1:])
    found = vjp(tw.layer_norm)(*(put(quick_engine, a) for a in arrays))
    for ours, theirs in zip(found, torch.autograd.grad(result, tensors, seed), strict=True):
        assert abs(fetch(ours) - theirs.numpy()).max() <= 1e-6 * theirs.abs().max().item()


def test_a_variance_in_f32_is_accurate_under_a_large_mean(interpreted):
    x = (arguments_of([(300,)])[0] + 1e5).astype(np.float32)
    (found,) = vjp(np.var)(150.0, x)
    np.testing.assert_allclose(found, x - x.mean(dtype=np.float64), atol=1e-6)


# The steps of the random graphs, each for us and for PyTorch. Both operands are matrices that broadcast.
STEPS = [
    (lambda a, b: a * b, lambda a, b: a * b),
    (lambda a, b: a - b, lambda a, b: a - b),
    (lambda a, b: a / (b * b + 1), lambda a, b: a / (b * b + 1)),
    (lambda a, b: np.maximum(a, b), lambda a, b: a.maximum(b)),
    (lambda a, b: np.where(b > 0.1, a, np.sin(b)), lambda a, b: a.where(b > 0.1, b.sin())),
    (lambda a, b: np.tanh(a), lambda a, b: a.tanh()),
    (lambda a, b: a.clip(-0.5, 0.7), lambda a, b: a.clamp(-0.5, 0.7)),
    (lambda a, b: a.sum(0, keepdims=True), lambda a, b: a.sum(0, keepdim=True)),
    (lambda a, b: a.mean(1)[:, None] + b, lambda a, b: a.mean(1)[:, None] + b),
    (lambda a, b: a.var(1, keepdims=True), lambda a, b: a.var(1, keepdim=True, correction=0)),
    (lambda a, b: b - a.max(0), lambda a, b: b - a.amax(0)),
    (lambda a, b: tw.softmax(a, 0), lambda a, b: a.softmax(0)),
    (lambda a, b: tw.rms_norm(a, eps=0.1), lambda a, b: a / ((a * a).mean(1, keepdim=True) + 0.1).sqrt()),
    (lambda a, b: a.cumsum(1), lambda a, b: a.cumsum(1)),
    (lambda a, b: a.T, lambda a, b: a.T),
    (lambda a, b: a[::-1], lambda a, b: a.flip(0)),
    (lambda a, b: a[-1:] * b, lambda a, b: a[-1:] * b),
    (lambda a, b: np.roll(a, 2, 1), lambda a, b: a.roll(2, 1)),
    (lambda a, b: np.tile(a, (1, 2))[:, ::2], lambda a, b: a.tile(1, 2)[:, ::2]),
    (lambda a, b: a.T.reshape(a.shape), lambda a, b: a.T.reshape(a.shape)),
    (lambda a, b: np.concatenate([a, a * a])[1::2], lambda a, b: need("torch").cat([a, a * a])[1::2]),
]


def random_graph(rng, side):
    """A function of three matrices: ours for the side 0, and PyTorch's for 1."""
    picks = [(rng.integers(len(STEPS)), *rng.integers(n // 2, n + 3, 2)) for n in range(rng.integers(3, 10))]

    def function(*values):
        values = list(values)
        for step, first, second in picks:
            values.append(STEPS[step][side](values[first], values[second]))
        return values[-1] + values[-2] * values[-3]

    return function


def test_random_graphs_agree_with_pytorch(engine, torch):
    compiled = budget(engine, 2, 1)
    for seed in range(budget(engine, 20, 1)):
        ours, theirs = (random_graph(np.random.default_rng(seed), side) for side in (0, 1))
        n = (1, 5, 18, 37)[seed % 4 - 1]
        args = arguments_of([(n, n), (1, n), (n, n if seed % 2 else 1)], seed)
        with contextlib.nullcontext() if seed < compiled else preferring(CPU, "reference"):
            assert_as_pytorch(torch, ours, theirs, *args, engine=engine, tolerance=1e-9)

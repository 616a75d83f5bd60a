"""Each function is within its bound, and has the right special values."""

import math

import numpy as np
import oracle
import pytest
from harness import (
    assert_all,
    assert_same,
    assert_within_bound,
    budget,
    get,
    get_codes,
    put,
)
from oracle import FLOATS
from values import SPECIALS, all_pairs, edges, sweep

import tilewise as tw
from tilewise.primitives.scalar.functions import catalogue
from tilewise.primitives.scalar.functions.catalogue import UNARY

PARAMETERS = {
    "clip": [(-1.5, 2.25), (0.0, math.inf)],
    "clip_v2": [(-1.5, 2.25)],
    "elu": [(0.3,), (-2.0,)],
    "hardsigmoid": [(0.2, 0.4)],
    "hardswish": [(0.2, 0.4)],
    "linear": [(-1.7, 0.3), (0.0, 2.0)],
    "pow": [(1.0, 2.0), (1.5, 3.0), (2.0, -1.0), (1.0, 0.5), (1.0, 0.0), (-1.5, -2.7), (1.0, 41.0)],
    "relu": [(0.1,), (0.0,), (-2.0,)],
    "soft_relu": [(2.5,), (-1.0,), (0.1,)],
    "swish": [(1.702,), (-0.5,), (0.0,), (0.05,)],
}


def test_every_function_has_an_exact_form():
    assert set(UNARY) == {*oracle.FUNCTIONS, *oracle.ELEMENTARY, *oracle.AS_NUMPY, *oracle.WHOLE_FUNCTIONS}
    pairs = {*oracle.ELEMENTARY_PAIRS, *oracle.AS_NUMPY_PAIRS, *oracle.WHOLE_PAIRS}
    assert set(catalogue.BINARY) == {*oracle.ARITHMETIC, *oracle.COMPARISONS, *pairs}


@pytest.mark.parametrize("real", ["f32", "f64"])
def test_exact_powers_have_exact_logarithms(engine, real):
    twos = np.arange(-149, 128) if real == "f32" else np.arange(-1074, 1024)
    tens = np.arange(-37, 39) if real == "f32" else np.arange(-307, 309)
    powers = np.ldexp(1.0, twos)
    assert_same(get(tw.fuse(np.log2)(put(engine, powers, real))), twos)
    assert_same(get(tw.fuse(np.exp2)(put(engine, twos, real))), powers)
    nearest = oracle.convert(np.array([float(f"1e{n}") for n in tens]), real)
    assert_same(get(tw.fuse(np.log10)(put(engine, nearest, real))), tens)


@pytest.mark.parametrize("real", ["f32", "f64"])
def test_zeros_have_the_sign_that_numpy_gives(engine, real):
    values = np.tile([0.0, -0.0, 0.25, -0.25, 0.75, -0.75], 23)
    for ufunc in (np.ceil, np.floor, np.rint, np.sign, np.negative, np.fabs):
        assert_same(get(tw.fuse(ufunc)(put(engine, values, real))), ufunc(values), ufunc, signed_zeros=True)
    zeros = np.tile([0.0, -0.0], 35)
    for name in ("elu", "gelu_erf", "gelu_tanh", "hardswish", "mish", "sqrt", "swish", "tanh"):
        assert_same(get(tw.eltwise(name, put(engine, zeros, real))), zeros, name, signed_zeros=True)


def test_min_and_max_of_opposite_zeros_give_the_first(engine):
    a, b = np.tile([0.0, -0.0], 35), np.tile([-0.0, 0.0], 35)
    for name in ("min", "max"):
        found = get(tw.binary(name, put(engine, a, "f32"), put(engine, b, "f32")))
        assert_same(found, a, name, signed_zeros=True)


def test_a_half_float_is_compared_with_a_number_in_f32(engine):
    half = put(engine, [3.140625] * 20, "f16")
    assert not get(tw.binary("eq", half, 3.14)).any() and get(tw.binary("eq", half, 3.140625)).all()


@pytest.mark.parametrize("real", ["f32", "f64"])
@pytest.mark.parametrize("name", list(oracle.FUNCTIONS))
def test_functions_are_within_their_bounds(engine, name, real):
    count = budget(engine, 1, 1) * (100_000 if real == "f32" else 1000 if name == "gelu_erf" else 10_000)
    values = sweep(real, count)
    src, choices = put(engine, values, real), [(), *PARAMETERS.get(name, [])]
    for given in choices if engine.kind == "cpu" else choices[1:] or choices:
        found, exact = get(tw.eltwise(name, src, *given)), oracle.precisely(name, values, given, real)
        assert_within_bound(found, name, exact, real, f"{name}{given}", src=values)
        assert_all(np.isnan(found[np.isnan(values)]), f"{name}{given} of NaN")


@pytest.mark.parametrize("real", ["f32", "f64"])
@oracle.quietly
def test_binary_pow_is_within_its_bound(engine, real):
    rng, reach = np.random.default_rng(2), math.log(FLOATS[real].largest)
    bases = np.concatenate([rng.uniform(0.5, 2, 20_000), np.exp(rng.uniform(-reach, reach, 20_000))])
    exponents = rng.uniform(-reach, reach, bases.size) / np.log(bases)  # results of every size
    grid = all_pairs(*[np.concatenate([SPECIALS, edges(real)[::5]])] * 2)
    a, b = (oracle.convert(np.concatenate(pair), real) for pair in zip((bases, exponents), grid, strict=True))
    found = get(tw.binary("pow", put(engine, a, real), put(engine, b, real)))
    exact = oracle.ARITHMETIC["pow"][0](a.astype(np.longdouble), b.astype(np.longdouble))
    assert_within_bound(found, "pow", exact, real, binary=True, a=a, b=b)


def test_a_huge_power_of_a_base_near_one_is_within_its_bound(engine):
    rng = np.random.default_rng(0)
    a = np.concatenate([rng.uniform(1.3, 1.45, 20_000), rng.uniform(0.68, 0.76, 20_000)])
    b = rng.uniform(600, 705, a.size) / np.log(a)
    found = get(tw.binary("pow", put(engine, a, "f64"), put(engine, b, "f64")))
    assert_within_bound(found, "pow", a.astype(np.longdouble) ** b, "f64", binary=True, a=a, b=b)


@pytest.mark.parametrize("name", [name for name in oracle.ARITHMETIC if name != "pow"])
@oracle.quietly
def test_binary_functions_are_within_their_bounds(engine, name):
    a = sweep("f32", 2000)
    b = np.random.default_rng(3).permutation(a)
    found = get(tw.binary(name, put(engine, a, "f32"), put(engine, b, "f32")))
    exact = oracle.ARITHMETIC[name][0](a.astype(np.longdouble), b.astype(np.longdouble))
    assert_within_bound(found, name, exact, "f32", binary=True, a=a, b=b)


def test_pow_overflows_before_alpha_scales_it(engine):
    src = put(engine, [2.0**42, 2.0**43], "f32")
    assert get(tw.eltwise("pow", src, 0.25, 3.0)).tolist() == pytest.approx([2.0**124, math.inf], rel=1e-6)


@pytest.mark.parametrize("name", ["exp", "gelu_erf", "swish"])
def test_a_result_does_not_depend_on_its_position(engine, name):
    values = oracle.convert(np.random.default_rng(3).normal(0, 4, 203), "f32")
    src = put(engine, values, "f32")
    whole = get_codes(tw.eltwise(name, src))
    for start, length in ((1, 202), (5, 67), (190, 13), (7, 1)):
        assert_same(get_codes(tw.eltwise(name, src.view((length,), (start,)))), whole[start : start + length])

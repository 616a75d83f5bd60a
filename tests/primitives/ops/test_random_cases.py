"""Dropout and stochastic rounding, through the public functions and on every engine."""

import re

import ml_dtypes
import numpy as np
import oracle
import pytest
import random_oracle
from harness import assert_same, get, preferring, put, sample
from support import fetch, normal
from support import put as put_array

import tilewise as tw
from tilewise.engines.codegen import cache
from tilewise.functions.randomness import dropout
from tilewise.fuse.vjp import vjp

SEEDS = [0, 7, -1, 40_000, 2**31, 2**40 + 3, -(2**63), 2**63, 2**64 - 1]


def stochastic(seed):
    return {"rounding": "stochastic", "seed": seed}


def assert_same_bits(found, expected):
    found = fetch(found) if isinstance(found, tw.Memory) else found
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((), None), ((0, 3), None), ((5,), None), ((4100,), None), ((37, 91), "ba"), ((2, 19, 5, 6), "aBcd16b")],
)
def test_dropout_depends_only_on_the_seed_and_the_index(quick_engine, shape, layout):
    x = normal(shape)
    for seed in SEEDS:
        assert_same_bits(
            dropout(put_array(quick_engine, x, layout), 0.3, seed=seed), random_oracle.dropout(x, 0.3, seed)
        )


def test_views_threads_and_implementations_give_the_same_bits():
    base, cpu, threads = normal((6, 301, 203)), tw.engine("cpu"), tw.get_num_threads()
    unaligned = np.frombuffer(b"\0" + base[0].tobytes(), np.float32, offset=1)
    views = [base, base[:, :, 1:], base[::-1, ::2, ::-1], base.transpose(1, 0, 2), base.T, unaligned]
    views += [np.broadcast_to(base[0, 0], (9, 203))]
    try:
        for count, x in enumerate(views):
            tw.set_num_threads(1 + count % 3)
            assert np.array_equal(dropout(x, 0.5, seed=11), random_oracle.dropout(x, 0.5, 11))
    finally:
        tw.set_num_threads(threads)
    for suffix in ("strided", "reference"):
        with preferring(cpu, suffix):
            assert_same_bits(dropout(base[0], 0.5, seed=11), random_oracle.dropout(base[0], 0.5, 11))
    expected = random_oracle.dropout(base, 0.5, 11)
    assert dropout(base, 0.5, seed=11, out=base) is base
    assert_same_bits(base, expected)


def test_a_large_odd_tensor(quick_engine):
    x, bias = normal((1031, 1029)), normal(1029)
    fused = tw.fuse(lambda x, bias, seed: dropout(x + bias, 0.1, seed=seed))
    found = fused(put_array(quick_engine, x), put_array(quick_engine, bias), 5)
    assert_same_bits(found, random_oracle.dropout(x + bias, 0.1, 5))
    assert abs((fetch(found) == 0).mean() - 0.1) < 0.002


@pytest.mark.parametrize("start", [3, 2**32 - 300, 2**34 - 300, 2**34 - 299, 2**40 + 2])
def test_a_slice_of_the_result_keeps_its_indices(engine, start):
    @tw.fuse
    def window(one, seed):
        return dropout(np.broadcast_to(one, (2**41,)), 0.5, seed=seed)[start : start + 600]

    expected = 2 * (random_oracle.words_at(9, start + np.arange(600)) >= 2**31).astype(np.float32)
    assert_same_bits(window(put_array(engine, np.ones(1, np.float32)), 9), expected)


def test_views_and_joins_around_dropout(quick_engine):
    def formula(drop, x):
        dropped = drop(np.concatenate([x, x[::-1]], axis=1))
        return dropped.reshape(-1, 8)[::-1].T + drop(x[0, :40])

    x = normal((4, 40))
    fused = tw.fuse(lambda x: formula(lambda y: dropout(y, 0.25, seed=3), x))
    assert_same_bits(
        fused(put_array(quick_engine, x)), formula(lambda y: random_oracle.dropout(y, 0.25, 3), x).copy()
    )


def test_dropped_elements_are_zero_and_the_ends_of_p_work(quick_engine):
    x = np.resize(np.array([np.nan, np.inf, -np.inf, -1, -0.0, 1e-45, 3], np.float32), 700)
    for p in (0, 0.0, 1e-12, 0.5, 1 - 1e-12, 1, 1.0):
        assert_same(
            fetch(dropout(put_array(quick_engine, x), p, seed=1)), random_oracle.dropout(x, p, 1), p, True
        )


def test_the_threshold_is_exact():
    word = int(random_oracle.words(4, (1,))[0])
    assert dropout(np.ones(1), word / 2**32, seed=4)[0] > 0
    assert dropout(np.ones(1), (word + 1) / 2**32, seed=4)[0] == 0


def test_types_of_dropout(quick_engine):
    x = np.arange(1, 201)
    for source, result in (("f64", "f64"), ("bf16", "bf16"), ("u8", "f32")):
        found = dropout(put(quick_engine, x, source), 0.1, seed=2)
        exact = random_oracle.dropout(x.astype(float if source == "f64" else np.float32), 0.1, 2)
        assert str(found.dtype) == result
        assert_same(get(found), oracle.convert(exact.astype(float), result))


def test_a_seed_may_be_a_tensor(quick_engine):
    x = normal(100)
    for seed in (np.uint64(2**64 - 5), np.int64(-5), np.int32(-5), np.uint8(200)):
        found = dropout(put_array(quick_engine, x), 0.5, seed=put_array(quick_engine, np.array(seed)))
        assert_same_bits(found, random_oracle.dropout(x, 0.5, int(seed)))
        assert_same_bits(dropout(x, np.float32(0.5), seed=seed), fetch(found))
    computed = tw.fuse(lambda x, seeds: dropout(x, 0.5, seed=seeds[1] + 1))
    found = computed(put_array(quick_engine, x), put_array(quick_engine, np.array([3, 2**40])))
    assert_same_bits(found, random_oracle.dropout(x, 0.5, 2**40 + 1))


def test_new_seeds_and_probabilities_compile_nothing(monkeypatch, traces):
    x, fused = normal(300), tw.fuse(lambda x, p, seed: dropout(x, p, seed=seed + 1))
    dropout(x, 0.5, seed=1), fused(x, 0.5, 1)
    monkeypatch.setattr(cache, "fetch", lambda *args: pytest.fail("a kernel was compiled"))
    for seed, p in zip(range(2, 9), np.linspace(0, 1, 7).tolist(), strict=True):
        assert_same_bits(fused(x, p, seed), random_oracle.dropout(x, p, seed + 1))
    assert len(traces) == 1
    for seed in SEEDS[:-1]:
        assert_same_bits(fused(x, 0.2, seed), dropout(x, 0.2, seed=seed + 1))


def test_in_a_graph_and_under_jit(forced):
    x, graph = normal((30, 50)), tw.Graph()
    src, p, seed = graph.input(tw.MemoryDesc(x.shape, "f32")), graph.scalar(), graph.scalar(0)
    dropped = graph.add(dropout, src, p, seed=seed)
    graph.output(graph.add(tw.reorder, dropped, dtype="bf16", **stochastic(seed + 1)))

    def step(x, p, seed):
        return tw.reorder(dropout(x * 1, p, seed=seed), dtype="bf16", **stochastic(seed + 1))

    compiled, jitted = graph.compile(), tw.jit(step)
    for number in SEEDS[:-1]:
        assert_same_bits(compiled.execute(x, 0.3, number), step(x, 0.3, number))
        assert_same_bits(jitted(x, 0.3, number), step(x, 0.3, number))
    for function in (compiled.execute, jitted):
        with pytest.raises(tw.InvalidArguments, match="p must be a probability"):
            function(x, 1.5, 0)


@pytest.mark.parametrize("shape", [(40, 256), (21, 77), (2, 300_001)])
def test_dropout_fuses_with_a_norm(quick_engine, shape):
    x, residual = normal(shape), normal(shape, seed=1)
    fused = tw.fuse(lambda x, residual, seed: tw.layer_norm(dropout(x, 0.1, seed=seed) + residual))
    arguments = put_array(quick_engine, x), put_array(quick_engine, residual), 6
    expected = tw.layer_norm(random_oracle.dropout(x, 0.1, 6) + residual)
    np.testing.assert_allclose(fetch(fused(*arguments)), expected, atol=1e-5)
    assert len(fused.compile(*arguments).kernels) == 1 or shape[1] > 1000


@pytest.mark.parametrize(
    ("formula", "kernels"),
    [
        (lambda drop, x: drop(tw.softmax(x)), 1),
        (lambda drop, x: drop(x).sum(axis=0), 1),
        (lambda drop, x: np.cumsum(drop(x), axis=1), 1),
        (lambda drop, x: drop(np.cumsum(x, axis=1)), 1),
        (lambda drop, x: drop(x.sum(axis=1)), 2),
        (lambda drop, x: (x * drop(x[:, :1])).sum(axis=1), 2),
    ],
)
def test_dropout_around_reductions_and_scans(quick_engine, formula, kernels):
    x, fused = normal((35, 70)), tw.fuse(lambda x: formula(lambda y: dropout(y, 0.4, seed=8), x))
    expected = formula(lambda y: random_oracle.dropout(y, 0.4, 8), x)
    np.testing.assert_allclose(fetch(fused(put_array(quick_engine, x))), expected, atol=1e-4)
    assert len(fused.compile(put_array(quick_engine, x)).kernels) == kernels


def test_new_shapes_are_served_by_a_recipe(plannings):
    for rows in range(20, 50):
        x = normal((rows, 33))
        assert_same_bits(dropout(x.T, 0.5, seed=1, layout="ab"), random_oracle.dropout(x.T, 0.5, 1).copy())
    assert len(plannings) < 10


CONVERSIONS = [("f32", "bf16"), ("f32", "f16"), ("f64", "f32"), ("bf16", "f8_e4m3"), ("f32", "f4_e2m1")]
CONVERSIONS += [("f32", "s8"), ("f64", "s64"), ("s64", "bf16"), ("f32", "e8m0"), ("f16", "u4")]


def test_stochastic_reorder(engine):
    for source, target in sample(engine, CONVERSIONS, len(CONVERSIONS), 2):
        check_conversion(engine, source, target)


def check_conversion(engine, source, target):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((20, 50)) * 2.0 ** rng.integers(-30, 30, (20, 1))
    values[0, :7] = 0, -0.0, np.inf, -np.inf, np.nan, 3.4e38, 1e-40
    values = oracle.convert(values, source)
    found = tw.reorder(put(engine, values, source), dtype=target, **stochastic(2**63 + 1))
    assert_same(
        get(found), oracle.convert(random_oracle.rounded(values, target, 2**63 + 1), target), "", True
    )


def test_reorder_takes_its_type_from_out_and_is_row_major():
    x, out = normal((30, 40)).T, np.empty((30, 40), np.float16).T
    expected = random_oracle.rounded(x, "f16", 3).astype(np.float16)
    assert_same_bits(tw.reorder(x, out=out, **stochastic(3)), expected)
    assert tw.reorder(x, dtype="f16", **stochastic(3)).flags.c_contiguous
    assert_same_bits(tw.reorder(x, **stochastic(3)), x)
    assert tw.reorder(np.array([2**62 + 1, -300]), dtype="u64", **stochastic(3)).tolist() == [2**62 + 1, 0]


@pytest.mark.parametrize(("dtype", "zero"), [("s8", None), ("u4", 7), ("s32", 2**30 + 1), ("f8_e5m2", None)])
def test_stochastic_quantize(quick_engine, dtype, zero):
    x, scales = normal((12, 64)) * 9, np.float32([[0.3, 1e-4]] * 12)
    found = tw.quantize(
        put_array(quick_engine, x),
        put_array(quick_engine, scales),
        zero,
        dtype=dtype,
        block=(32,),
        **stochastic(5),
    )
    codes = random_oracle.rounded(x / scales.repeat(32, axis=1), dtype, 5) + (zero or 0)
    assert_same(get(found), oracle.convert(codes.clip(-57344, 57344) if dtype[0] == "f" else codes, dtype))


@pytest.mark.parametrize("options", [{"block": (32,)}, {"axis": 0, "symmetric": False, "dtype": "u8"}])
def test_stochastic_quantize_dynamic(quick_engine, options):
    x = put_array(quick_engine, normal((12, 64)))
    nearest, scales, zeros = tw.quantize_dynamic(x, **options)
    codes, same_scales, _ = tw.quantize_dynamic(x, **options, **stochastic(5))
    static = {name: option for name, option in options.items() if name != "symmetric"}
    assert_same_bits(same_scales, fetch(scales))
    assert_same_bits(codes, fetch(tw.quantize(x, scales, zeros, **static, **stochastic(5))))
    assert 0.15 < (fetch(codes) != fetch(nearest)).mean() < 0.35


def test_stochastic_codes_go_into_a_cache():
    @tw.fuse
    def store(cache, slots, keys, seed):
        tw.scatter("set", cache, slots, tw.quantize(keys, 0.1, **stochastic(seed)))

    cache, slots, keys = np.zeros((9, 64), np.int8), np.array([7, 2, 4]), normal((3, 64))
    store(cache, slots, keys, 3)
    assert_same_bits(cache[slots], tw.quantize(keys, 0.1, **stochastic(3)))


def test_an_adam_step_in_bf16_is_one_kernel(engine):
    def adam(weight, gradient, mean, square, rate):
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.999 * square + 0.001 * gradient * gradient
        return weight - rate * mean / (np.sqrt(square) + 1e-8), mean, square

    @tw.fuse
    def step(*operands, seed):
        return [tw.reorder(x, dtype="bf16", **stochastic(seed + n)) for n, x in enumerate(adam(*operands))]

    arrays = [abs(normal((24, 100), ml_dtypes.bfloat16, seed)) for seed in range(4)]
    operands = *(put_array(engine, x) for x in arrays), 1e-3
    assert len(step.compile(*operands, seed=20).kernels) == 1
    exact = adam(*(x.astype(np.float32) for x in arrays), 1e-3)
    for n, found in enumerate(step(*operands, seed=20)):
        assert_same(get(found), random_oracle.rounded(exact[n], "bf16", 20 + n))


def test_small_updates_add_up():
    step = tw.fuse(lambda weights, seed: tw.reorder(weights + 1e-3, **stochastic(seed)))
    weights = np.ones(4096, ml_dtypes.bfloat16)
    for seed in range(200):
        step(weights, seed, out=weights)
    assert abs(weights.astype(float).mean() - 1.2) < 0.003


@pytest.mark.parametrize(
    ("p", "seed", "message"),
    [
        (-0.1, 0, "p must be a probability from 0 to 1, not -0.1"),
        (1.01, 0, "p must be a probability"),
        (np.nan, 0, "p must be a probability"),
        (None, 0, "p must be a probability"),
        (np.ones(3), 0, "p must be a number"),
        (0.5, 1.0, "seed must be an integer"),
        (0.5, True, "seed must be an integer"),
        (0.5, None, "seed must be an integer"),
        (0.5, "7", "seed must be a number"),
        (0.5, 2**64, "64 bits"),
        (0.5, -(2**63) - 1, "64 bits"),
        (0.5, np.array(1.0), "seed must be an integer, not of type f64"),
        (0.5, np.arange(3), "seed must be a number or a tensor of rank 0, not of shape (3,)"),
    ],
)
def test_bad_probabilities_and_seeds_are_refused(p, seed, message):
    x, fused = normal(3), tw.fuse(lambda x, p, seed: dropout(x, p, seed=seed))
    dropout(x, 0.5, seed=0), fused(x, 0.5, 0)
    for call in (lambda: dropout(x, p, seed=seed), lambda: fused(x, p, seed)):
        with pytest.raises(tw.InvalidArguments, match=re.escape(message)):
            call()


@pytest.mark.parametrize("function", [tw.reorder, tw.quantize, tw.quantize_dynamic])
def test_rounding_and_seed_go_together(function):
    operands = (normal(3), 0.5) if function is tw.quantize else (normal(3),)
    for options, message in (
        ({"rounding": "stochastic"}, "go together"),
        ({"seed": 1}, "go together"),
        ({"rounding": "up", "seed": 1}, "rounding is 'nearest' or 'stochastic', not 'up'"),
        (stochastic(0.5), "seed must be an integer"),
        (stochastic(np.arange(3)), "seed must be a number or a tensor of rank 0"),
    ):
        with pytest.raises(tw.InvalidArguments, match=f"tw.{function.__name__}: .*{message}"):
            function(*operands, **options)


def test_under_torch_compile(torch):
    def step(x, p, seed):
        return tw.reorder(dropout(x + 1, p, seed=seed), dtype="bf16", **stochastic(seed + 1)) * 2

    torch.compiler.reset()
    x, compiled = torch.randn(5, 40), torch.compile(step, backend="eager", fullgraph=True)
    for seed in (1, 2, 3, torch.tensor(4)):
        assert torch.equal(compiled(x, 0.25, seed), step(x, 0.25, seed))


def test_the_gradient_of_dropout_drops_the_same_elements(quick_engine):
    x, diff_dst = normal((30, 50)), normal((30, 50), seed=1)
    arrays = put_array(quick_engine, diff_dst, "ba"), put_array(quick_engine, x)
    for p, seed in ((0.3, 5), (0.6, 2**63 + 5), (1, 5)):
        (found,) = vjp(dropout)(*arrays, p, seed=seed)
        assert_same_bits(found, random_oracle.dropout(diff_dst, p, seed))
    (found,) = vjp(tw.fuse(lambda x, seed: dropout(x * x, 0.5, seed=seed)))(*arrays, 7)
    assert_same(fetch(found), random_oracle.dropout(diff_dst, 0.5, 7) * 2 * x)


def test_the_gradient_of_a_stochastic_conversion_is_that_of_a_plain_one():
    x, diff_dst = normal(100), normal(100, ml_dtypes.bfloat16, seed=1)
    (found,) = vjp(tw.reorder)(diff_dst, x, dtype="bf16", **stochastic(3))
    assert_same_bits(found, diff_dst.astype(np.float32))
    with pytest.raises(tw.InvalidArguments, match="has no gradient"):
        vjp(tw.reorder)(x, x, dtype="s8", **stochastic(3))

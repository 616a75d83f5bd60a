"""Reductions inside fused functions and graphs: their values, their kernels, and their refusals."""

import pickle

import numpy as np
import pytest
from harness import budget
from strategies import for_random, tags
from support import Sevens, assert_same, fetch, put, registered, sample

import tilewise as tw

D = tw.MemoryDesc
X = np.random.default_rng(0).normal(size=(37, 256)).astype(np.float32)


def add_norm_fp8(x, skip, weight):
    total = x + skip
    return total, *tw.quantize_dynamic(tw.rms_norm(total, weight), block=(-1,), dtype="f8_e4m3")


def by_hand(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_a_residual_add_a_norm_and_dynamic_scales_are_one_kernel(engine):
    fused, weight = tw.fuse(add_norm_fp8), X[0] + 2
    arguments = [put(engine, each) for each in (X, X[::-1], weight)]
    (kernel,) = fused.compile(*arguments).kernels
    assert kernel.nbytes == 3 * X.nbytes + X.size + weight.nbytes + 4 * len(X)
    expected = add_norm_fp8(X, X[::-1], weight)
    for _ in range(3):
        *found, zero_point = fused(*arguments)
        assert zero_point is None
        for one, other in zip(found, expected, strict=False):
            assert fetch(one).tobytes() == other.tobytes()


def test_a_result_that_is_none_keeps_its_place():
    fused = tw.fuse(lambda x: (x + 1, None, x + 2))
    a, b = np.zeros_like(X), np.zeros_like(X)
    for call in (fused, fused.compile(X).execute) * 2:
        np.testing.assert_equal(call(X), (X + 1, None, X + 2))
        assert [id(each) for each in call(X, out=(a, None, b))] == [id(a), id(None), id(b)]
        for out in ((a, b, None), (a, b), (a, X.copy(), b)):
            with pytest.raises(tw.InvalidArguments, match="None where that is None"):
                call(X, out=out)
    np.testing.assert_equal((a, b), (X + 1, X + 2))


def test_a_softmax_by_hand_is_one_kernel(engine):
    fused, x = tw.fuse(by_hand), put(engine, X)
    assert len(fused.compile(x).kernels) == 1
    np.testing.assert_allclose(fetch(fused(x)), by_hand(X.astype(float)), rtol=2e-6)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: (x.mean(0), x.var(0), x.max(0)), 1),
        (lambda x: (x - x.mean(0)) / x.std(0, ddof=1), 1),
        (lambda x: np.sqrt((x * x).sum(1)) + 1, 1),
        (lambda x: (x * 2, np.ptp(x * 2, 1)), 1),
        (lambda x: np.concatenate([x, -x]).max(1), 1),
        (lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True), 1),
        (lambda x: (np.count_nonzero(x > 0, 1), (x > 2).any(1), np.all(x < 2, axis=1), x.argmin(axis=1)), 1),
        (lambda x: (np.add.reduce(x), np.maximum.reduce(x), np.logaddexp.reduce(x), np.prod(x, 0)), 1),
        (lambda x: (np.linalg.norm(x, 1, 1), np.linalg.vector_norm(x, ord=np.inf, axis=1)), 1),
        (lambda x: x.max(1).min(), 2),
        (lambda x: np.concatenate([x, -x], 1).max(1), 2),
        (lambda x: by_hand(x).sum(0), 2),
        (lambda x: x - x.mean(0) - x.mean(1, keepdims=True), 2),
    ],
)
def test_numpys_spellings(function, kernels):
    fused = tw.fuse(function)
    found, expected = (each if isinstance(each, tuple) else (each,) for each in (fused(X), function(X)))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=2e-5, atol=2e-6, strict=True)
    assert len(fused.compile(X).kernels) == kernels


def test_scales_for_groups_after_a_norm_store_only_what_a_row_has():
    fused = tw.fuse(lambda x: tw.quantize_dynamic(tw.layer_norm(x), block=(128,)))
    np.testing.assert_equal(fused(X), tw.quantize_dynamic(tw.layer_norm(X), block=(128,)))
    first, second = fused.compile(X).kernels
    assert first.nbytes + second.nbytes < 2.3 * X.nbytes


def random_function(random, shape):
    """Steps on small whole numbers, which every order of arithmetic gets exactly."""
    steps, probes = [], [np.zeros(shape), np.zeros(shape[1:])]
    while len(steps) < 9:
        a, b = (len(probes) - 1 - min(int(random.expovariate(0.4)), len(probes) - 1) for _ in range(2))
        axis = random.choice((None, -1, -1, 0, (0, -1))) if probes[a].ndim else None
        name, keepdims = random.choice(("sum", "max", "min", "argmax")), random.random() < 0.7
        step = random.choice(
            (
                lambda v, a=a, b=b: np.clip(v[a] - v[b], -50, 50),
                lambda v, a=a, b=b: np.maximum(v[a], -v[b]),
                lambda v, a=a, b=b, axis=axis: np.concatenate([v[a], v[b]], axis if type(axis) is int else 0),
                *[
                    lambda v, a=a, n=name, ax=axis, k=keepdims: np.clip(
                        getattr(v[a], n)(ax, keepdims=k) * 1.0, -99, 99
                    )
                ]
                * 3,
            )
        )
        try:
            probe = np.asarray(step(probes))
        except (ValueError, TypeError):
            continue
        if probe.size < 20_000 and (probe.ndim or random.random() < 0.3):
            steps.append(step)
            probes.append(probe)
    wanted = [*random.sample(range(2, len(probes)), random.randint(0, 3)), -1]

    def function(*values):
        values = list(values)
        for step in steps:
            values.append(step(values))
        return [values[n] for n in wanted]

    return function


def test_random_functions_agree_with_numpy(engine):
    def check(random):
        shape = tuple(random.choice((1, 3, 8, 8, 17, 32)) for _ in range(random.randint(2, 3)))
        function, arrays = random_function(random, shape), (sample(shape), sample(shape[1:], seed=1))
        memories = [put(engine, each, tags(random, each.shape)) for each in arrays]
        fused = tw.fuse(function)
        for found, expected in zip(fused(*memories), function(*arrays), strict=True):
            np.testing.assert_array_equal(fetch(found), expected, str(fused.compile(*memories)))

    for_random(budget(engine, 12, 1), check, "functions")


def test_a_graph_rounds_each_operation_and_takes_several_results():
    x, graph = X.astype(np.float16), tw.Graph()
    value = graph.add(tw.softmax, graph.input(D(x.shape, "f16")))
    assert graph.supports(tw.quantize_dynamic, value, block=(-1,))
    assert "axis 2" in graph.validate(tw.reduce, "sum", value, 2)
    for result in (*graph.add(tw.quantize_dynamic, value, block=(-1,), symmetric=False), value.max(1)):
        graph.output(result)
    compiled = pickle.loads(pickle.dumps(graph.compile()))
    assert len(compiled.kernels) == 1
    shares = tw.softmax(x)
    np.testing.assert_equal(
        compiled.execute(x), (*tw.quantize_dynamic(shares, block=(-1,), symmetric=False), shares.max(1))
    )


def test_a_new_row_count_is_replayed(engine, plannings):
    fused, weight = tw.fuse(add_norm_fp8), put(engine, X[0])
    whole = put(engine, np.tile(X, (6, 1)))
    expected = [
        fetch(each)
        for each in (*fused(whole, whole, weight)[:3], tw.softmax(whole), tw.reduce("var", whole, 1))
    ]
    planned = 0
    for rows in range(20, 200, 3):
        part = put(engine, np.tile(X, (6, 1))[:rows])
        before = len(plannings)
        found = (*fused(part, part, weight)[:3], tw.softmax(part), tw.reduce("var", part, 1))
        planned += len(plannings) - before
        for one, other in zip(found, expected, strict=True):
            assert fetch(one).tobytes() == other[:rows].tobytes()
    assert planned <= 9, "of 180 calls"


def test_a_growing_row_is_replayed_too(plannings):
    x = sample((4, 3000))
    for length in range(1, 3000, 7):
        part = x[:, :length].copy()
        assert_same(tw.reduce("sum", part, 1), part.sum(1))
        assert_same(tw.reduce("max", part, block=(32,)), np.maximum.reduceat(part, range(0, length, 32), 1))
    assert len(plannings) < 150


def test_weights_lie_along_the_axes_or_broadcast():
    x, weight = X[:32].reshape(4, 8, 8, 32), sample((8,))
    plain = tw.layer_norm(x, axis=1)
    assert_same(tw.layer_norm(x, weight, axis=1), plain * weight[:, None, None])
    assert_same(tw.layer_norm(x, weight[:, None, None], axis=1), plain * weight[:, None, None])
    assert_same(tw.layer_norm(x, None, 2.0, axis=1), plain + 2)


def test_the_operations_have_a_list_of_their_own():
    cpu, src = tw.engine("cpu"), D(X.shape, "f32")
    *entries, last = cpu.reduction_implementation_list()
    assert last is None
    operations = (
        tw.Reduction("var", src, (0,), ddof=1),
        tw.Softmax(src, log=True),
        tw.Normalization("rms_norm", src, D((256,), "f16")),
    )
    for op, name in zip(operations, ("cpu:columns", "cpu:rows", "cpu:rows"), strict=True):
        assert cpu.primitive_desc(op).name == name
        assert all(entry.name in tw.explain(op, cpu) for entry in entries)
        assert op == pickle.loads(pickle.dumps(op)) == eval(repr(op), vars(tw))
    with registered(cpu, "reduction", Sevens()):
        assert tw.reduce("sum", X) == tw.softmax(X).max() == 7
        assert tw.eltwise("abs", X).max() == abs(X).max()
    with registered(cpu, "elementwise", Sevens()):
        assert tw.reduce("max", X) == X.max()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda out: tw.reduce("median", X, 1, out=out), "unknown reduction 'median'.*logsumexp"),
        (lambda out: tw.reduce("peak", X, 1, out=out), "unknown reduction"),
        (lambda out: tw.reduce("sum", X, 2, out=out), "axis 2 is out of range for rank 2"),
        (lambda out: tw.reduce("sum", X, (1, -1), out=out), "names a dimension twice"),
        (lambda out: tw.reduce("sum", X, 1.0, out=out), "axis must be an integer"),
        (lambda out: tw.reduce("sum", X, "1", out=out), "axis must be"),
        (lambda out: tw.reduce("sum", X, 1, block=(2,), out=out), "axis or block"),
        (lambda out: tw.reduce("sum", X, block=(0,), out=out), "sizes of at least 1"),
        (lambda out: tw.reduce("sum", X, block=(1, 1, 2), out=out), "more sizes"),
        (lambda out: tw.reduce("sum", X, 1, ddof=1, out=out), "sum takes no ddof"),
        (lambda out: tw.reduce("var", X, 1, ddof=-1, out=out), "ddof must be"),
        (lambda out: tw.reduce("sum", X, 1, keepdims="no", out=out), "keepdims"),
        (lambda out: tw.reduce("sum", X, 0, out=out), r"has shape \(37,\), but the result has \(256,\)"),
        (lambda out: tw.reduce("max", X[:, :0], 1, out=out), "an empty max has no value: axis 1"),
        (lambda out: tw.reduce("argmin", X[:, :0], 1, out=out), "an empty argmin"),
        (lambda out: tw.reduce("sum", 2.0), "must be an array"),
        (lambda out: tw.softmax(out, 1, out=out), "tw.softmax: axis 1"),
        (lambda out: tw.layer_norm(out, X[0], out=out), r"weight has shape \(256,\); expected \(37,\)"),
        (lambda out: tw.layer_norm(out, None, X, out=out), "bias has shape"),
        (lambda out: tw.layer_norm(out, None, "b", out=out), "bias"),
        (lambda out: tw.rms_norm(out, eps=-1.0, out=out), "eps must be"),
        (lambda out: tw.rms_norm(out, eps=np.float32(-1), out=out), "eps must be"),
        (lambda out: tw.fuse(lambda x: np.linalg.norm(x, np.inf, [0, 1]))(X), "Frobenius"),
        (lambda out: tw.rms_norm(out, eps=out, out=out), "eps is a number"),
        (lambda out: tw.quantize_dynamic(X, axis=(0, 1)), "axis must be an integer"),
        (lambda out: tw.quantize_dynamic(X, scale_dtype="s8"), "scale_dtype must be"),
        (lambda out: tw.quantize_dynamic(X, scale_rounding="even"), "scale_rounding is"),
        (lambda out: tw.quantize_dynamic(X, symmetric=False, dtype="f8_e4m3"), "integer codes"),
        (lambda out: tw.quantize_dynamic(X, dtype="bool"), "codes cannot be"),
        (
            lambda out: tw.quantize_dynamic(X, axis=0, scale_dtype="f16", out=(X.astype("i1"), out)),
            "out has f32",
        ),
        (lambda out: tw.fuse(lambda x: x.sum(1, out=x))(X), "out= has no meaning"),
        (lambda out: tw.fuse(lambda x: x.max(dim=1))(X), r"\.max is not traced in this form"),
        (lambda out: tw.fuse(lambda x: np.linalg.norm(x, 2))(X), "Frobenius"),
        (lambda out: tw.fuse(lambda x, axis: x.sum(axis))(X, 1), "closure"),
    ],
)
def test_bad_requests_are_refused_by_name(call, words):
    out = np.full(37, 7, np.float32)
    tw.reduce("sum", X, 1, out=out.copy())  # so that a shortcut is there to be wrongly taken
    with pytest.raises(tw.Error, match=words):
        call(out)
    assert (out == 7).all()

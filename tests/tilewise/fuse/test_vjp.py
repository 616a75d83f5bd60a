"""What `vjp` takes, gives and refuses, how it fuses, and what a call costs."""

import functools
import pickle

import ml_dtypes
import numba
import numpy as np
import pytest
from gradient_cases import arguments_of
from harness import preferring
from support import assert_same, count_calls, fetch, put, sample

import tilewise as tw
from tilewise.engines.cpu import compiler
from tilewise.functions.randomness import dropout
from tilewise.fuse.vjp import vjp

X, G, ROW = sample((4, 6)), sample((4, 6), seed=1), sample((6,), seed=2)


@tw.fuse
def product(a, b):
    return a * b


@pytest.fixture
def interpreted():
    with preferring(tw.engine("cpu"), "reference"):
        yield


def test_each_gradient_has_the_type_and_the_layout_of_its_argument(engine):
    a, b, diff_dst = (
        sample((2, 20, 3), np.float16),
        sample((20, 3), ml_dtypes.bfloat16),
        sample((2, 20, 3)) % 3,
    )
    args = put(engine, a, "aBc16b"), put(engine, b, "ba")
    of_a, of_b = vjp(product)(put(engine, diff_dst), *args)
    assert [of_a.desc, of_b.desc] == [x.desc for x in args]
    assert_same(of_a, (diff_dst * b).astype(a.dtype))
    assert_same(of_b, (diff_dst * a).sum(0).astype(b.dtype))


def test_the_layout_follows_the_argument_from_call_to_call(interpreted):
    for x in (X, np.asfortranarray(X), X):
        assert vjp(product)(G, x, 2.0)[0].strides == x.strides


def test_pytorchs_tensors_give_tensors(torch):
    found = vjp(product)(*map(torch.tensor, (G, X, X)))
    assert len(found) == 2 and all(torch.equal(x, torch.tensor(G * X)) for x in found)


def test_only_floating_arrays_among_the_positional_arguments_get_a_gradient(interpreted):
    def function(mode, codes, pair, gain, unused, *, offset):
        return (pair[0] * codes + pair[1] * gain) * offset if mode == "on" else None

    codes = X.astype(np.int8)
    found = vjp(function)(G, "on", codes, [X, X], 3.0, ROW, offset=ROW)
    for ours, expected in zip(found, (G * ROW * X, G * ROW * 3, ROW * 0), strict=True):
        assert_same(ours, expected)


def test_an_array_function_takes_its_options(interpreted):
    reduce = vjp(tw.reduce)
    assert_same(reduce(ROW, "sum", X, 0)[0], np.broadcast_to(ROW, X.shape))
    assert_same(reduce(G[:, :1], "sum", X, axis=[1], keepdims=True, dtype="f64")[0], G[:, :1] + 0 * X)
    first, second = vjp(tw.concat)(G, [X[:, :2], X[:, 2:]], 1)
    assert_same(np.hstack([first, second]), G)
    with pytest.raises(tw.InvalidArguments, match="axis"):
        reduce(ROW, "sum", X, 0.0)
    with pytest.raises(tw.InvalidArguments, match="axis"):
        reduce(ROW, "sum", X, {0})


def test_numbers_and_seeds_are_run_time_values(interpreted, traces):
    backward = vjp(dropout)
    for p, seed in (0.5, 1), (0.25, 2), (0.75, 3):
        assert_same(backward(G, X, p, seed=seed)[0], dropout(G, p, seed=seed))
    assert len(traces) <= 1


def test_several_results_take_a_tuple_with_none_or_numbers(interpreted):
    backward = vjp(lambda x: (x * 2, x.argmax(), None, x.sum()))
    assert_same(backward((G, None, None, 3.0), X)[0], G * 2 + 3)
    assert_same(backward([None] * 4, X)[0], X * 0)


def test_out_takes_the_gradients(interpreted):
    outs = np.empty((6, 4), np.float64).T, np.empty(6, np.float32)
    for _ in range(2):
        found = vjp(product)(G, X, ROW, out=outs)
        assert found[0] is outs[0] and found[1] is outs[1]
        assert_same(outs[1], (G * X).sum(0))
        in_place = G.copy()
        for out in in_place, (in_place,):
            assert vjp(product)(in_place, X, 2.0, out=out)[0] is in_place
        assert_same(in_place, G * 4)


def test_no_argument_is_written(interpreted):
    dst, rows = X.copy(), np.array([1, 1])
    of_dst, of_src = vjp(tw.scatter)(G, "set", dst, rows, X[:2])
    assert_same(dst, X)
    assert_same(of_dst, G * np.float32([[1], [0], [1], [1]]))
    assert_same(of_src, np.stack([G[1] * 0, G[1]]))


def test_an_index_out_of_range_is_an_error(interpreted):
    with pytest.raises(IndexError, match="index 4 is out of range"):
        vjp(tw.take)(G[:1], X, np.array([4]))


def test_empty_arrays_and_arrays_of_rank_0(interpreted):
    of_a, of_b = vjp(lambda a, b: (a * b).mean(0))(np.ones(6, np.float32), X[:0], ROW)
    assert of_a.shape == (0, 6) and not of_b.any()
    assert_same(vjp(product)(np.array(2.0), np.array(3.0), 5)[0], np.array(10.0))


def test_a_short_gradient_is_rounded_only_once(interpreted):
    ones = np.ones((4099, 2), np.float16)
    found = vjp(lambda x, b: (x + b) * 1e5 * 1e-5)(ones, ones, ones[0])
    assert found[1].tolist() == [4100, 4100]


def test_what_the_function_captures_is_read_at_every_call(interpreted):
    class Layer:
        gain = 2.0

        @tw.fuse
        def forward(self, x):
            return x * self.gain

    layer = Layer()
    backward = vjp(layer.forward)
    for layer.gain in (2.0, 2.0, 3.0):
        assert_same(backward(G, X)[0], G * layer.gain)


def test_a_wrapper_does_not_inherit_the_gradient_of_what_it_wraps(interpreted):
    vjp(product)
    doubled = tw.fuse(functools.wraps(product)(lambda a, b: 2 * product(a, b)))
    assert_same(vjp(doubled)(G, X, 1.0)[0], G * 2)


def test_a_product_is_kept_and_can_be_pickled():
    assert vjp(product) is vjp(product) and repr(vjp(product)) == "<vjp(product)>"
    assert pickle.loads(pickle.dumps(vjp(tw.softmax))) is vjp(tw.softmax)


def test_inside_fuse_only_the_arguments_count(interpreted):
    @tw.fuse
    def function(g, x):
        squared = x * x
        return *vjp(lambda y: y * y + y * x + squared)(g, x), *vjp(product)(g, x, x)

    for found, expected in zip(function(G, X), (G * X * 3, G * X, G * X), strict=True):
        assert_same(found, expected)


def test_a_training_step_shares_its_forward_pass(interpreted):
    def loss(w, x):
        return tw.softmax(x * w, log=True)[:, 0].sum()

    @tw.fuse
    def step(w, x, rate):
        (gradient,) = vjp(loss)(1.0, w, x=x)
        return loss(w, x), w - rate * gradient

    w, x = arguments_of([(4, 6), (4, 6)])
    before, w = step(w, x, -0.1)
    assert step(w, x, -0.1)[0] > before
    assert sum("reduce_peak" in kernel.name for kernel in step.compile(w, x, 0.1).kernels) == 1


def test_a_graph_takes_a_product_and_other_shapes(interpreted):
    graph = tw.Graph()
    g, x, b = (graph.input(tw.MemoryDesc(shape, "f16")) for shape in ((4,), (4, 6), (1, 6)))
    graph.output(vjp(lambda x, b: (x * b).mean(1))(g, x, b)[1])
    compiled = pickle.loads(pickle.dumps(graph.compile()))
    x = sample((2, 4), np.float16)
    assert_same(compiled.execute(np.float16([4, 8]), x, x), x * np.float16([[1], [2]]))


def shape_free(x, b):
    joined = np.concatenate([x * b, x[1::2]]).reshape(-1)
    return joined.mean() + tw.layer_norm(x, b).var(0).sum() + tw.scan("max", x)[:, 0].sum()


def test_one_trace_serves_other_shapes_and_other_broadcasts(interpreted, traces):
    shapes = [((4, 6), (1, 6)), ((3, 5), (3, 5)), ((7, 2), (7, 1)), ((1, 9), (1, 1)), ((4, 7), (1, 7))]
    backward = vjp(shape_free)
    found = [backward(1.0, *arguments_of(pair)) for pair in shapes]
    assert len(traces) == 1
    for pair, gradients in zip(shapes, found, strict=True):
        for ours, afresh in zip(gradients, vjp(shape_free)(1.0, *arguments_of(pair)), strict=True):
            assert_same(ours, afresh)


def test_a_new_shape_is_replayed_and_compiles_nothing(plannings, monkeypatch):
    backward = vjp(lambda x, b: ((x - b) ** 2).mean())

    def check(rows):
        x = sample((rows, 40))
        np.testing.assert_allclose(backward(1.0, x, x[0])[0], (x - x[0]) * 2 / x.size, 1e-6)

    for rows in (40, 41, 42):
        check(rows)
    plannings.clear()
    monkeypatch.setattr(compiler.TOOLCHAIN, "_look_up", None)
    for rows in (43, 44, 45):
        check(rows)
    assert not plannings


def test_a_repeated_call_costs_about_what_a_fused_call_does():
    by_hand = tw.fuse(lambda g, a, b: (g * b, g * a))
    backward, of_binary = vjp(product), vjp(tw.binary)
    calls = (lambda: by_hand(G, X, X), lambda: backward(G, X, X), lambda: of_binary(G, "mul", X, X))
    for call in calls * 2:
        call()
    fused, ours, with_options = map(count_calls, calls)
    assert ours <= fused + 1 and with_options <= fused + 8


WIDE = np.ones((64, 512), np.float32)
# A function with its arguments, how many kernels its gradient has, and how often they cross a whole tensor.
FUSED = {
    "softmax": (tw.softmax, [WIDE], 1, 3),
    "gated": (lambda a, b: tw.eltwise("swish", a) * b, [WIDE, WIDE], 1, 5),
    "bias and gelu": (lambda x, bias: tw.eltwise("gelu", x + bias), [WIDE, WIDE[0]], 1, 3),
    "layer norm": (tw.layer_norm, [WIDE, WIDE[0], WIDE[0]], 2, 5),
    "rotation": (lambda x: x + np.concatenate([-x[:, 256:], x[:, :256]], 1), [WIDE], 1, 2),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_backward_pass_is_fused(name, interpreted):
    function, args, count, passes = FUSED[name]
    kernels = vjp(function).compile(WIDE, *args).kernels
    assert (len(kernels), round(sum(k.nbytes for k in kernels) / WIDE.nbytes)) == (count, passes)


def test_the_gradient_of_a_lookup_has_the_same_bits_on_every_engine(engine):
    table, diff_dst = (x.astype(np.float32) for x in arguments_of([(5, 3), (400, 3)]))
    indices = np.arange(400) % 4
    with preferring(tw.engine("cpu"), "reference"):
        (expected,) = vjp(tw.take)(diff_dst[::-1], table, indices[::-1])
    (found,) = vjp(tw.take)(*(put(engine, x) for x in (diff_dst, table, indices)))
    assert_same(fetch(found), expected)
    np.testing.assert_allclose(expected[:4], diff_dst.astype(float).reshape(100, 4, 3).sum(0), 1e-6)


def cube(x):
    return x**3


COPY = tw.CustomKernel("my_copy", lambda desc: desc, lambda src, dst, stream: None)
REFUSED = {
    "quantize, whose result is s8, has no gradient": lambda: vjp(tw.quantize)(G, X, 0.5),
    "quantize has no gradient": lambda: vjp(tw.quantize)(G, X, 0.5, dtype="f8_e4m3"),
    "argmax, whose result is s64, has no": lambda: vjp(tw.reduce)(1.0, "argmax", X),
    "gt, whose result is bool, has no": lambda: vjp(lambda x: np.where(x > 0, 1.0, 2.0))(G, X),
    "round has no gradient": lambda: vjp(tw.eltwise)(G, "round", X),
    "floor has no gradient": lambda: vjp(lambda x: np.floor(x) * 2)(G, X),
    "my_copy has no gradient": lambda: vjp(lambda x: COPY(x) + x)(G, X),
    "cube has no gradient": lambda: vjp(lambda x: numba.vectorize(["f4(f4)"])(cube)(x) + x)(G, X),
    "a view of s32 as f32 has no": lambda: vjp(lambda x: (x.view("s32") & -2).view("f32") + x)(G, X),
    "no floating array": lambda: vjp(product)(G, X.astype(int), 2.0),
    r"diff_dst has shape \(6,\), but the result has \(4, 6\)": lambda: vjp(product)(ROW, X, X),
    "for each of 1 results": lambda: vjp(product)((G, G), X, X),
    r"diff_dst\[1\] must be None": lambda: vjp(lambda x: (x, None))((G, G), X),
    "must return values": lambda: vjp(lambda x: 3)(G, X),
    "vjp takes a function": lambda: vjp("relu"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_gradient_is_refused_by_name(message):
    with pytest.raises(tw.InvalidArguments, match=message):
        REFUSED[message]()


def test_what_has_no_gradient_may_lie_off_the_path(interpreted):
    function = vjp(lambda x, other: x * np.floor(x) + tw.dequantize(tw.quantize(x, 0.5), 0.5) + COPY(other))
    assert_same(function(G, X, other=X)[0], G * X)

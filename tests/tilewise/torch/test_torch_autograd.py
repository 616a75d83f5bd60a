"""Array functions and fused functions record their gradients in PyTorch's autograd."""

import gc
import weakref

import numpy as np
import pytest
from conftest import need

import tilewise as tw

torch = need("torch")
need("tilewise.torch")
F = torch.nn.functional


def tensors(device, *shapes):
    generator = torch.manual_seed(0)
    values = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    return [x.to(device).requires_grad_() for x in values]


def assert_same_gradients(ours, theirs, inputs):
    found, expected = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(found, expected)
    diff_dst = torch.randn_like(expected)
    gradients = [torch.autograd.grad(result, inputs, diff_dst) for result in (found, expected)]
    torch.testing.assert_close(*gradients)


@tw.fuse
def gated(x, weight):
    return tw.rms_norm(tw.eltwise("swish", x) * x[::-1] * 0.5, weight)


def picks(x):
    return torch.tensor([0, -1, 2, 0], device=x.device)


def views(x, tile):
    return tile(x[1:-1, ::2].T.reshape(-1), (2,))


def first_half(x, w):
    return (x[: len(x) // 2] * w).mean(0) / len(x)


CALLS = {
    "eltwise": (lambda x, w: tw.eltwise("gelu", x * w), lambda x, w: F.gelu(x * w)),
    "binary": (lambda x, w: tw.binary("mul", x, w), torch.mul),
    "a number": (lambda x, w: tw.binary("pow", x + w, 3), lambda x, w: (x + w) ** 3),
    "one tensor twice": (lambda x, w: tw.binary("mul", x, x) + w, lambda x, w: x * x + w),
    "concat": (lambda x, w: tw.concat([x, x * w], 1), lambda x, w: torch.cat([x, x * w], 1)),
    "reduce": (lambda x, w: tw.reduce("std", x, 0) * w, lambda x, w: x.std(0, correction=0) * w),
    "layer_norm": (tw.layer_norm, lambda x, w: F.layer_norm(x, w.shape, w)),
    "batch_norm": (
        lambda x, w: tw.batch_norm(x, w)[0],
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
    ),
    "one of several results": (lambda x, w: tw.batch_norm(x)[2] * w, lambda x, w: x.var(0, correction=0) * w),
    "pool": (lambda x, w: tw.pool("max", x * w, 2), lambda x, w: F.max_pool1d(x * w, 2)),
    "scan": (lambda x, w: tw.scan("sum", x * w), lambda x, w: (x * w).cumsum(-1)),
    "take": (lambda x, w: tw.take(x * w, picks(x)), lambda x, w: (x * w)[picks(x)]),
    "views": (tw.fuse(lambda x, w: views(x * w, np.tile)), lambda x, w: views(x * w, torch.tile)),
    "a shape is read": (tw.fuse(first_half), first_half),
    "fused": (gated, lambda x, w: F.rms_norm(F.silu(x) * x.flip(0) * 0.5, w.shape, w, 1e-6)),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradients_are_pytorchs_for_changing_shapes(device, name):
    for rows, columns in (5, 6), (7, 10), (5, 6):
        assert_same_gradients(*CALLS[name], tensors(device, (rows, columns), (columns,)))


def test_an_extent_of_one_is_summed_over_whichever_shape_came_first(device):
    for shapes in ((3, 4), (3, 4)), ((3, 1), (1, 4)), ((3, 4), (3, 1)):
        assert_same_gradients(*CALLS["binary"], tensors(device, *shapes))


@pytest.mark.parametrize("name", ["layer_norm", "fused"])
def test_gradients_pass_through_torch_compile(device, name):
    ours, theirs = CALLS[name]
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: ours(x.sin(), w).cos(), backend="tilewise")
    assert_same_gradients(compiled, lambda x, w: theirs(x.sin(), w).cos(), tensors(device, (5, 6), (6,)))


def test_the_backward_pass_uses_what_the_forward_pass_captured():
    settings, table = {"scale": 2.0}, np.array([1.0, 10.0])
    scaled = tw.fuse(lambda x, n: x * x * settings["scale"] * table * (n + 1))
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    first = scaled(x, 0)
    settings["scale"], table[0] = 3.0, 5.0
    second = scaled(x, 1)
    settings["scale"], table[0] = 7.0, 7.0
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [4, 40]
    assert torch.autograd.grad(second.sum(), x)[0].tolist() == [60, 120]


def test_a_gradient_can_be_differentiated_again(device):
    curve = tw.fuse(lambda x, w: np.tanh(x * w) * x)
    assert torch.autograd.gradgradcheck(curve, tensors(device, (2, 3), (3,)))


def test_dropout_drops_the_same_elements_of_the_gradient(device):
    x = torch.ones(1000, device=device, requires_grad=True)
    result = tw.dropout(x, 0.5, seed=3)
    result.sum().backward()
    assert torch.equal(x.grad, result) and 400 < result.count_nonzero() < 600


def test_a_gradient_has_its_tensors_type_and_integers_have_none():
    x = torch.tensor([1.0, 3.0], dtype=torch.bfloat16, requires_grad=True)
    squares, place = tw.fuse(lambda x: (x * x, x.argmax()))(x, dtype=("f32", None))
    squares.sum().backward()
    assert x.grad.dtype is torch.bfloat16 and x.grad.tolist() == [2, 6] and not place.requires_grad


def test_an_overwritten_operand_is_noticed_and_a_finished_pass_keeps_nothing():
    x = torch.ones(3, requires_grad=True)
    hidden = x * 2
    result = tw.eltwise("square", hidden)
    hidden += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()

    alive = weakref.ref(hidden)
    result = gated(hidden, x)
    result.sum().backward()
    del hidden, result
    gc.collect()
    assert alive() is None


CAPTURING = {
    "as it is": lambda x, w: x * w,
    "twice": lambda x, w: (x + w) * w,
    "through a view": lambda x, w: x * w.T,
    "through arithmetic": lambda x, w: x * (1 + w.exp()),
    "on the left": lambda x, w: w * x,
}


@pytest.mark.parametrize("name", CAPTURING)
def test_a_captured_parameter_gets_its_gradient_though_it_was_traced_without(device, name):
    x, weight = tensors(device, (3, 3), (3, 3))
    plain = CAPTURING[name]
    fused = tw.fuse(lambda x: plain(x, weight))
    with torch.no_grad():
        assert not fused(x).requires_grad and not fused(x).requires_grad
    for _ in range(2):
        assert_same_gradients(lambda x, w: fused(x), plain, [x, weight])
        assert_same_gradients(lambda w: fused(x.detach()), lambda w: plain(x.detach(), w), [weight])
        with torch.no_grad():
            weight += 1


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tw.eltwise("relu", x, out=torch.empty(4)),
        lambda x: tw.binary("add", x, np.ones(4, np.float32)),
        lambda x: tw.reorder(x, "A8a"),
        lambda x: tw.scatter("set", torch.zeros(9), torch.arange(4), x),
        lambda x: gated(x, x, out=torch.empty(4)),
        lambda x: tw.fuse(lambda y: y * x)(torch.ones(4), out=torch.empty(4)),
        lambda x: tw.fuse(lambda y: y * x)(np.ones(4, np.float32)),
        lambda x: tw.fuse(lambda y: y * x).compile(torch.ones(4)).execute(torch.ones(4)),
        lambda x: tw.fuse(lambda y, at, x: tw.scatter("set", y, at, x))(torch.zeros(9), torch.arange(4), x),
    ],
)
def test_a_gradient_that_would_be_lost_is_refused(call):
    with pytest.raises(tw.InvalidArguments, match="needs a gradient"):
        call(torch.ones(4, requires_grad=True))

"""Array functions and fused functions record their gradients under PyTorch's tracers."""

import gc

import numpy as np
import pytest
from conftest import need

import tilewise as tw

torch = need("torch")
need("tilewise.torch")
from test_torch_autograd import CALLS, assert_same_gradients, gated, tensors  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from tilewise.torch import python_calls  # noqa: E402


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    torch.compiler.reset()
    return torch.compile(lambda *args: function(*args), backend=backend, fullgraph=fullgraph, **options)


@pytest.mark.parametrize("name", CALLS)
def test_gradients_are_pytorchs_for_changing_shapes(device, name):
    ours, theirs = CALLS[name]
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(ours, counter, dynamic=True)
    counts = []
    for rows, columns in (5, 6), (7, 10):
        assert_same_gradients(fast, theirs, tensors(device, (rows, columns), (columns,)))
        counts.append(counter.frame_count)
    assert counts[1] - counts[0] == (name == "a shape is read")  # `len` needs a plain integer.


def test_every_back_end_has_the_gradients(device):
    def both(functions):
        return lambda x, w: functions[1](functions[0](x, w), w)

    ours, theirs = map(both, zip(CALLS["fused"], CALLS["layer_norm"], strict=True))
    # On the CPU, Inductor needs a C++ compiler, and spends a quarter of a minute on trying it out.
    for backend in ["tilewise", "eager"] + ["inductor"] * (device != "cpu"):
        assert_same_gradients(compiled(ours, backend), theirs, tensors(device, (5, 6), (6,)))


@pytest.mark.parametrize("name", ["layer_norm", "fused"])
def test_make_fx_records_both_passes(device, name):
    def step(function):
        return lambda x, w: torch.autograd.grad(function(x, w).sin().sum(), (x, w))

    ours, theirs = map(step, CALLS[name])
    graph = make_fx(ours, tracing_mode="symbolic")(*tensors(device, (5, 6), (6,)))
    inputs = tensors(device, (7, 10), (10,))
    torch.testing.assert_close(graph(*(x.detach() for x in inputs)), theirs(*inputs))


def test_a_function_that_reads_a_shape_is_compiled_once():
    def heads(x):
        rows, columns = x.shape
        return (x.reshape(rows, 2, columns // 2) * columns**-0.5).sum(1) / rows

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(tw.fuse(heads), counter, dynamic=True)
    for shape in (5, 6), (7, 10), (9, 8):
        assert_same_gradients(fast, heads, tensors("cpu", shape))
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["layer_norm", "fused"])
def test_gradients_and_operands_may_have_any_strides(device, name):
    ours, theirs = CALLS[name]
    fast = compiled(ours, "eager")  # Unlike the others, it passes a gradient on as it is.
    x, w, wide = tensors(device, (6, 5), (1,), (6, 10))
    for diff_dst in wide.T[::2], wide[0, 0].expand(5, 6), wide[0, :6].expand(5, 6):
        found, expected = (torch.autograd.grad(f(x.T, w.expand(6)), (x, w), diff_dst) for f in (fast, theirs))
        torch.testing.assert_close(found, expected)


def test_a_gradient_is_laid_out_as_the_tracer_was_told():
    def step(x, w):
        return torch.autograd.grad(gated(x, w), (x, w), torch.ones_like(x))

    wide, w = tensors("cpu", (6, 10), (6,))
    for x in wide.T, wide.T[::2], wide[:, :1].T, w.expand(5, 6):
        x = x.detach().requires_grad_()
        graph = make_fx(step, tracing_mode="fake")(x, w)
        told = [node.meta["val"].stride() for node in graph.graph.output_node().args[0]]
        assert told == [gradient.stride() for gradient in graph(x.detach(), w.detach())]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_integers_and_unused_results_have_no_gradients(device, backend):
    several = tw.fuse(lambda x, at, n: (x[at] * n, x.argmax(), None, x * x))
    fast = compiled(lambda x, at, n: (*several(x, at, n), tw.eltwise("floor", x)), backend)
    (x,) = tensors(device, (3,))
    for n in 2, 3:
        picked, place, *_ = fast(x, torch.tensor([0, 2, 0], device=device), n)
        assert torch.autograd.grad(picked.sum(), x)[0].tolist() == [2 * n, 0, n] and not place.requires_grad
    with pytest.raises(tw.InvalidArguments, match="floor has no gradient"):
        fast(x, torch.tensor([0], device=device), 3)[-1].sum().backward()


def test_autocast_gives_what_it_does_eagerly(device):
    def function(x, w):
        return tw.layer_norm(gated(x @ w, w[0]))

    inputs = [x.detach().float().requires_grad_() for x in tensors(device, (5, 6), (6, 6))]
    outcomes = []
    for each in compiled(function), function:
        with torch.autocast(device, torch.bfloat16):
            result = each(*inputs)
        outcomes.append((result, *torch.autograd.grad(result[:, 0].sum(), inputs)))
    torch.testing.assert_close(*outcomes, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("backend", ["tilewise", "eager"])
def test_each_backward_pass_uses_what_its_forward_pass_captured(backend):
    settings, table, runs = {"scale": 2.0, "squares": True}, np.array([1.0, 10.0]), []

    @tw.fuse
    def scaled(x):
        runs.append(None)
        return (x * x if settings["squares"] else x) * settings["scale"] * table

    fast, x = compiled(scaled, backend), torch.ones(2, dtype=torch.float64, requires_grad=True)
    first = fast(x)
    settings["scale"], settings["squares"], table[0] = 3.0, False, 5.0
    second = fast(x)
    settings["scale"], table[0] = 7.0, 7.0
    runs.clear()
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [4, 40]
    assert torch.autograd.grad(second.sum(), x)[0].tolist() == [15, 30]
    assert not runs


def test_a_write_to_a_captured_tensor_is_noticed_and_no_pass_leaves_anything_kept():
    table, x = torch.ones(2), torch.ones(2, requires_grad=True)
    fast = compiled(tw.fuse(lambda x: x * table))
    gc.collect()
    before = len(python_calls._kept_runs)
    finished, abandoned, spoilt = fast(x), fast(x), fast(x)
    finished.sum().backward()
    assert len(python_calls._kept_runs) == before + 2
    del abandoned
    assert len(python_calls._kept_runs) == before + 1
    table += 1
    with pytest.raises(tw.InvalidArguments, match="modified by an inplace operation"):
        spoilt.sum().backward()


def test_a_traced_gradient_can_be_differentiated_again(device):
    curve = tw.fuse(lambda x, w: tw.eltwise("tanh", x * w) * x)
    inputs = tensors(device, (2, 3), (3,))
    assert torch.autograd.gradgradcheck(make_fx(lambda x, w: curve(x, w))(*inputs), inputs)


class Affine(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.inner = torch.nn.LayerNorm(6, device=device, dtype=torch.float64)
        self.unused, self.gain = map(torch.nn.Parameter, tensors(device, (6,), (6,)))

    def plain(self, x):
        return (x + self.inner.bias) * self.inner.weight * self.gain * self.gain

    fused = tw.fuse(plain)

    def forward(self, x):
        return self.fused(x)


@pytest.mark.parametrize("backend", ["tilewise", "eager"])
def test_a_methods_parameters_get_their_gradients_without_a_break(device, backend):
    model, (x,) = Affine(device), tensors(device, (5, 6))
    fast = compiled(model, backend)

    def check(*inputs):
        assert_same_gradients(lambda *_: fast(x), lambda *_: model.plain(x), inputs)

    model.gain.requires_grad_(False)
    check(x, *model.inner.parameters())
    model.gain.requires_grad_(True)
    if torch.__version__ < "2.12":  # That has no guard on whether a parameter needs a gradient.
        torch.compiler.reset()
    check(x, model.gain, *model.inner.parameters())
    model.gain = torch.nn.Parameter(model.gain.detach() + 1)
    check(model.gain)
    fast(x).sum().backward()
    assert model.unused.grad is None


@pytest.mark.parametrize("trains", [False, True])
def test_a_method_sees_the_parameters_that_compiled_code_gives_its_module(device, trains):
    model, (x, gain) = Affine(device), tensors(device, (5, 6), (6,))
    own = model.requires_grad_(False).gain

    def call(x, gain):
        return torch.func.functional_call(model, {"gain": gain + 1}, (x,))

    with torch.set_grad_enabled(trains):
        check = (
            assert_same_gradients
            if trains
            else lambda f, g, args: torch.testing.assert_close(f(*args), g(*args))
        )
        check(compiled(call), lambda x, gain: x * (gain + 1) ** 2, [x, gain])
    assert model.gain is own


def test_a_bound_method_may_be_kept_apart_from_its_module():
    model, (x,) = Affine("cpu"), tensors("cpu", (5, 6))
    fast = compiled(model.fused)
    assert_same_gradients(lambda *_: fast(x), lambda *_: model.plain(x), [x, model.gain])


@pytest.mark.parametrize("derive", [lambda w: w, lambda w: w.exp()], ids=["itself", "derived"])
def test_any_other_captured_parameter_gets_its_gradient_between_graphs(device, derive):
    x, w = tensors(device, (5, 6), (6,))
    fused = tw.fuse(lambda x: x * derive(w))
    fast = compiled(lambda x: fused(x.sin()).cos(), fullgraph=False)
    assert_same_gradients(lambda x, w: fast(x), lambda x, w: (x.sin() * derive(w)).cos(), [x, w])
    x = x.detach()
    assert_same_gradients(lambda w: fast(x), lambda w: (x.sin() * derive(w)).cos(), [w])


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_captured_tensor_that_comes_to_need_a_gradient_is_refused(needs_gradient):
    w, x = torch.ones(2), torch.ones(2, requires_grad=needs_gradient)
    fast = compiled(tw.fuse(lambda x: x * w.exp()))
    fast(x)
    w.requires_grad_()
    with pytest.raises(tw.InvalidArguments, match="not those with which it was compiled"):
        fast(x)

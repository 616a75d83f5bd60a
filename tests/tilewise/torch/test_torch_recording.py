"""Our own functions as custom operations, under PyTorch's tracers."""

import numpy as np
import pytest
from children import python, script
from conftest import need

import tilewise as tw

torch = need("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

gated = tw.fuse(lambda a, b, k: (tw.eltwise("swish", a) * b * k, a.sum(-1)))


class Scaled(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    @tw.fuse
    def scale(self, x):
        return x * self.factor

    def forward(self, x):
        return self.scale(x + 1)


def into(x):
    out = torch.empty_like(x, dtype=torch.int8)
    tw.quantize(x, 0.01, out=out)
    return out + 1


CALLS = {
    "binary": lambda x: tw.binary("div", x + 1, x.shape[0]) + 1,
    "eltwise": lambda x: tw.eltwise("relu", x.T, 0.1, dtype=torch.float16),
    "reorder": lambda x: tw.reorder(x.T, dtype="bf16").view(-1),
    "concat": lambda x: tw.sum([tw.concat([x, x[1:]])] * 2, [1, 2.5]),
    "reductions": lambda x: (tw.reduce("sum", x, block=(2, 3)), tw.layer_norm(tw.softmax(x), x[0])),
    "quantize_dynamic": lambda x: tw.quantize_dynamic(x, block=(-1,))[:2],
    "take": lambda x: tw.take(x, (x[:, 0] > 0.5).long(), 1),
    "scans": lambda x: (tw.scan("sum", x, 0), tw.rolling("max", x, 3, min_count=1)),
    "scatter": lambda x: tw.scatter("sum", x + 1, (x[:, 0] > 0.5).long(), x),
    "out": into,
    "fused": lambda x: gated(x, x[0], k=2.0),
    "shaped": tw.fuse(lambda x: x.reshape(x.shape[0], 2, 3) * 2),
}


def traced(function, tracer, x):
    if tracer in ("real", "symbolic"):
        return make_fx(lambda x: function(x), tracing_mode=tracer)(x)
    if tracer == "export":
        return exported(function, x).module()
    torch.compiler.reset()
    return torch.compile(function, backend=tracer, fullgraph=True)


@pytest.mark.parametrize("tracer", ["aot_eager", "real", "symbolic", "export"])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_recorded(name, tracer, device):
    fast = traced(CALLS[name], tracer, torch.rand(5, 6, device=device))
    fixed = tracer in ("real", "export")
    for rows in (5,) if fixed else (5, 7, 12):
        x = torch.rand(rows, 6, device=device)
        torch.testing.assert_close(fast(x), CALLS[name](x), rtol=0, atol=0, check_stride=True)
    assert tracer == "aot_eager" or "tilewise.call" in fast.code


@pytest.mark.parametrize("name", CALLS)
def test_fake_results_are_laid_out_as_real_ones(name):
    x = torch.rand(6, 5).T
    with torch._subclasses.FakeTensorMode() as mode:
        fake = CALLS[name](mode.from_tensor(x))
    for found, expected in zip(*map(torch.utils._pytree.tree_leaves, (fake, CALLS[name](x))), strict=True):
        assert (found.shape, found.stride(), found.dtype) == (
            expected.shape,
            expected.stride(),
            expected.dtype,
        )


def exported(function, *args, **options):
    module = type("Calls", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    return torch.export.export(module, args, **options)


def test_an_exported_call_that_writes_refuses_a_tensor_that_needs_a_gradient():
    module = exported(lambda x: tw.eltwise("square", x, out=torch.empty(2)), torch.ones(2)).module()
    with pytest.raises(tw.InvalidArguments, match="needs a gradient"):
        module(torch.ones(2, requires_grad=True))


def test_each_object_has_its_own_fused_method():
    torch.compiler.reset()
    for factor in (2.0, 3.0):
        fast = torch.compile(Scaled(factor), backend="aot_eager", fullgraph=True)
        assert fast(torch.ones(3)).tolist() == [2 * factor] * 3


@pytest.mark.parametrize("tracer", ["aot_eager", "real"])
def test_a_jitted_function_is_traced_through(tracer):
    inner, x = tw.jit(lambda x: x.sin() * 2), torch.rand(5)
    torch.testing.assert_close(traced(lambda x: inner(x) + 1, tracer, torch.ones(5))(x), x.sin() * 2 + 1)


@pytest.mark.filterwarnings("error:Dynamo")
def test_what_pytorch_cannot_hold_runs_between_graphs():
    def function(x):
        packed = tw.quantize(tw.binary("add", x + 1, np.ones(6, np.float32)), 1.0, dtype="s4")
        return tw.dequantize(packed, 1.0, out=torch.empty_like(x)) * 2

    torch.compiler.reset()
    fast = torch.compile(function, backend="aot_eager")
    assert fast(torch.ones(6)).tolist() == [6] * 6
    with pytest.raises(tw.InvalidArguments, match="do not broadcast"):
        fast(torch.ones(5))
    with pytest.raises(tw.InvalidArguments, match="needs a gradient"):
        fast(torch.ones(6, requires_grad=True))


def test_the_very_first_call_may_be_under_torch_compile():
    code = """
        import tilewise as tw, torch
        fast = torch.compile(lambda x: tw.softmax(x + 1), backend="eager", fullgraph=True)
        print(fast(torch.ones(2)).tolist())
    """
    assert python("-c", script(code))[0] == "[0.5, 0.5]\n"

"""An exported program that holds our calls is saved, and runs in a process that lacks the user's code."""

import enum
import functools

import numpy as np
import pytest
from children import python, script
from conftest import need

import tilewise as tw

torch = need("torch")
need("tilewise.torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

TABLE = np.arange(12, dtype=np.float32)[::-2]
gated = tw.fuse(lambda a, b, k: (tw.eltwise("swish", a) * b * (k + 1), None, a.sum(-1)))


def places(x):
    return (x[:, 0] > 0.5).long()


def into(x):
    codes, total = torch.empty_like(x, dtype=torch.int8), torch.empty_like(x[:, 0])
    tw.quantize(x, 0.01, out=codes)
    return codes, gated(x, x, 2, out=(torch.empty_like(x), None, total))[2]


def scaled_by(factor):
    return tw.fuse(lambda x: np.where(x > 0.5, x * factor + TABLE, -np.inf))


@tw.fuse
def heads(x):
    rows, columns = x.shape
    return tw.softmax(x.reshape(rows, 2, columns // 2) * columns**-0.5) / rows


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(1, 2, 6))
        self.register_buffer("shift", torch.arange(6.0))

    @tw.fuse
    def normalize(self, x):
        return tw.rms_norm(x, 1 + self.weight) * self.weight + self.shift

    def forward(self, x):
        return self.normalize(x.sin())


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        # PyTorch 2.11 cannot trace an attribute that has `__get__`.
        self.function = function if isinstance(function, torch.nn.Module) else functools.partial(function)

    def forward(self, x):
        results = torch.utils._pytree.tree_leaves(self.function(x))
        return [result for result in results if result is not None]


CALLS = {
    "elementwise": lambda x: (
        tw.binary("div", tw.eltwise("elu", x, 0.5, dtype=torch.float64), x.shape[0]),
        tw.select(x > 0.5, tw.eltwise_backward("tanh", x, src=x), 1),
        tw.reorder(x.T, dtype=np.float16),
    ),
    "joins": lambda x: tw.sum([tw.concat([x, x[1:]])] * 2, [1, 2.5]),
    "reductions": lambda x: (tw.reduce("var", x, 0, ddof=1), tw.layer_norm(tw.softmax(x), x[0])),
    "channels": lambda x: (tw.batch_norm(x), tw.group_norm(tw.rms_norm(x), 2)),
    "quantization": lambda x: (
        tw.quantize_dynamic(x, block=(-1,), scale_dtype=torch.bfloat16),
        tw.dequantize(tw.quantize(x, 0.1), 0.1),
    ),
    "lookups": lambda x: tw.scatter("sum", x + 1, places(x), tw.take(x, places(x))),
    "scans": lambda x: (tw.scan("sum", x), tw.rolling("max", x, 3, min_count=1)),
    "spatial": lambda x: tw.resample(tw.pool("max", x, 2), 5),
    "dropout": lambda x: tw.dropout(x, 0.5, seed=3),
    "out": into,
    "several results": lambda x: gated(x, x[0], k=2.0, dtype=["f64", None, None]),
    "captures": scaled_by(3),
    "captures a tensor of the model": lambda x: tw.fuse(lambda y: y * x.cos() / x.shape[0])(x + 1),
    "reads shapes": heads,
    "vjp": lambda x: tw.vjp(tw.layer_norm)(x, x * x, x[0]),
    "method": Norm(),
}
TRAINED = ["reductions", "several results", "reads shapes", "method"]
COMPILED = {"reads shapes": "tilewise", "method": "aot_eager", "out": "tilewise"}
DYNAMIC = ({0: torch.export.Dim("rows", min=3, max=1000)},)

CHILD = """
    import json, pathlib, sys, torch, tilewise.torch

    def outcome(module, x, trains):
        x = x.clone().requires_grad_(trains)
        results = module(x)
        if trains:
            results += torch.autograd.grad(results[0].square().sum(), [x, *module.parameters()])
        return results

    folder = pathlib.Path(sys.argv[1])
    inputs, jobs = torch.load(folder / "jobs")
    found = {}
    for name, (trains, backend) in jobs.items():
        try:
            module = torch.export.load(folder / f"{name}.pt2").module()
            module = torch.compile(module, backend=backend, fullgraph=True) if backend else module
            found[name] = [outcome(module, x, trains) for x in inputs]
        except tilewise.Error as error:
            found[name] = f"{type(error).__name__}: {error}"
    torch.save(found, folder / "found")
"""


def doubling_kernel():
    def double(src, dst, stream):
        tw.binary("add", src, src, out=dst)

    kernel = tw.CustomKernel("double", lambda src: src, double)
    return tw.fuse(lambda x: kernel(x) + 1)


def exported(function, x, **options):
    return torch.export.export(Calls(function).to(x.device), (x,), **options)


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """A function that gives, for a device, some inputs and what each program gave in one other process."""
    outcomes = {}

    def on(device):
        if device in outcomes:
            return outcomes[device]
        folder, jobs = tmp_path_factory.mktemp("programs"), {}
        example, *inputs = (
            torch.rand(rows, 6, generator=torch.manual_seed(0)).to(device) for rows in (5, 9, 4)
        )

        def save(name, program, trains=False, backend=None):
            torch.export.save(program, folder / f"{name}.pt2")
            jobs[name] = trains, backend

        for name, function in CALLS.items():
            program = exported(function, example, dynamic_shapes=DYNAMIC)
            save(name, program, name in TRAINED)
            if name in COMPILED:
                save(f"{name}, compiled", program.run_decompositions(), name in TRAINED, COMPILED[name])
        save("captures, strict", exported(CALLS["captures"], example, dynamic_shapes=DYNAMIC, strict=True))
        save("kernel", exported(doubling_kernel(), inputs[0]))
        torch.save((inputs, jobs), folder / "jobs")
        python("-c", script(CHILD), folder, cwd=folder)
        return outcomes.setdefault(device, (inputs, torch.load(folder / "found")))

    return on


@pytest.mark.parametrize("job", [*CALLS, *(f"{name}, compiled" for name in COMPILED), "captures, strict"])
def test_a_saved_program_runs_in_another_process(job, device, elsewhere):
    inputs, found = elsewhere(device)
    name = job.partition(",")[0]
    module = Calls(CALLS[name]).to(device)
    assert not isinstance(found[job], str), found[job]
    for x, results in zip(inputs, found[job], strict=True):
        x = x.clone().requires_grad_(name in TRAINED)
        expected = module(x)
        if name in TRAINED:
            expected += torch.autograd.grad(expected[0].square().sum(), [x, *module.parameters()])
        torch.testing.assert_close(results, expected, check_stride=True)


def test_a_users_kernel_runs_only_in_the_process_that_recorded_it(device, elsewhere):
    x = torch.rand(5, 6, device=device)
    torch.testing.assert_close(exported(doubling_kernel(), x).module()(x), [2 * x + 1])
    message = elsewhere(device)[1]["kernel"]
    assert (
        message.startswith("Unimplemented")
        and "doubling_kernel" in message
        and "only in the process" in message
    )


def test_a_program_holds_what_was_captured_when_it_was_exported():
    settings, table, x = {"scale": 2.0}, np.ones(2, np.float32), torch.ones(2)
    program = exported(tw.fuse(lambda x: x * settings["scale"] + table), x)
    settings["scale"], table[0] = 5.0, 5.0
    assert program.module()(x)[0].tolist() == [3, 3]


@pytest.mark.parametrize("strict", [False, True])
def test_a_captured_parameter_stays_a_parameter_of_the_program(strict):
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2))

        @tw.fuse
        def scale(self, x):
            return x * self.weight

        def forward(self, x):
            return self.scale(x)

    module = torch.export.export(Scale(), (torch.ones(2),), strict=strict).module()
    module.weight = torch.nn.Parameter(torch.tensor([2.0, 3.0]))
    result = module(torch.tensor([5.0, 7.0]))
    result.sum().backward()
    assert result.tolist() == [10, 21] and module.weight.grad.tolist() == [5, 7]


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_takes_captured_arrays(mode):
    shift, x = torch.arange(6.0), torch.rand(5, 6)
    function = tw.fuse(lambda x: x * TABLE + shift)
    torch.testing.assert_close(make_fx(lambda x: function(x), tracing_mode=mode)(x)(x), function(x))


@pytest.mark.parametrize(
    "function",
    [lambda x: x / len(x), lambda x: x * {5: 2.0}.get(x.shape[0], 3.0), lambda x: x * x.desc.shape[0]],
)
def test_a_function_that_needs_the_very_extent_fixes_it(function):
    fused, x = tw.fuse(function), torch.rand(5, 6)
    with pytest.raises(Exception, match="Constraints violated"):
        exported(fused, x, dynamic_shapes=DYNAMIC)
    graph = make_fx(lambda x: fused(x), tracing_mode="symbolic")(x)
    torch.testing.assert_close(graph(x), fused(x))
    with pytest.raises(tw.InvalidArguments, match=r"for the shape \(5, .*is given \(7, 6\)"):
        graph(torch.rand(7, 6))


def test_a_recorded_trace_refuses_another_type_or_rank():
    graph = make_fx(lambda x: gated(x, x, 1)[0])(torch.rand(5, 6))
    with pytest.raises(tw.InvalidArguments, match="has type f64"):
        graph(torch.rand(5, 6).double())
    with pytest.raises(tw.InvalidArguments, match="recorded for the shape"):
        graph(torch.rand(6))


def test_options_of_other_classes_are_stored_as_plain_ones():
    name = enum.StrEnum("Name", ["sum"]).sum
    graph = make_fx(lambda x: tw.reduce(name, x, np.int64(0), keepdims=np.True_, dtype=float))(torch.ones(2))
    assert "local" not in graph.code and graph(torch.ones(2)).tolist() == [2.0]

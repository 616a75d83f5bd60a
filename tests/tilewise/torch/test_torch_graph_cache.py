"""A graph that was compiled once is loaded from AOTAutograd's cache, but only where it is still right."""

import pytest
from children import python, script
from conftest import need

torch = need("torch")

from compiling import assert_as_eager, compiled  # noqa: E402

from tilewise.torch import compiler  # noqa: E402


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Turns an empty cache on, and grows by one for each ATen graph that is compiled."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    noted, compile_graph = [], compiler.compile_aten_graph
    monkeypatch.setattr(compiler, "compile_aten_graph", lambda graph: noted.append(0) or compile_graph(graph))
    with torch._functorch.config.patch(enable_autograd_cache=True):
        yield noted
    torch.compiler.reset()


def layer(x, weight, log):
    log[0] = x.detach().sum()
    hidden = torch.nn.functional.dropout(x @ weight, 0.0)
    scores = torch.utils.checkpoint.checkpoint(torch.log_softmax, hidden, -1, use_reentrant=False)
    return scores + torch.tensor([1.0, 2, 3], device=x.device)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_second_compilation_is_loaded_and_serves_other_sizes(device, compilations, needs_gradient, mode):
    for sizes in ((5, 9), (7, 7, 7, 20)):
        compilations.clear()
        fast = compiled(layer, dynamic=True, mode=mode)
        for rows in sizes:
            x, weight = (torch.randn(shape, device=device) for shape in ((rows, 4), (4, 3)))
            assert_as_eager(
                fast, layer, x.requires_grad_(needs_gradient), weight, torch.ones(2, device=device)
            )
        assert len(compilations) == (1 + needs_gradient if rows == 9 else 0)


def test_a_second_process_traces_and_compiles_nothing(tmp_path):
    code = """
        import torch, tilewise.torch
        x = torch.ones(9, requires_grad=True)
        torch.compile(lambda x: (x * 3).square().sum(), backend="tilewise")(x).backward()
        print(x.grad[0].item(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """
    # The path has no C++ compiler either.
    folders = dict.fromkeys(("PATH", "TILEWISE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), tmp_path)
    assert python("-c", script(code), **folders)[0] == "18.0 0\n"
    files = set(tmp_path.rglob("*"))
    assert python("-c", script(code), **folders)[0] == "18.0 1\n"
    assert set(tmp_path.rglob("*")) == files


def test_a_loaded_graph_still_minds_arguments_that_overlap(compilations):
    def function(a, b):
        a.mul_(2)
        return a + b

    def apart(x):
        return x[:50], x[50:].clone()

    def overlapping(x):
        return x[:50], x[1:51]

    for order in ((apart,), (apart, overlapping), (overlapping, apart), (overlapping,)):
        fast = compiled(function)
        for cut in order:
            found, expected = (f(*cut(torch.arange(100.0))) for f in (fast, function))
            assert torch.equal(found, expected)
    assert len(compilations) == 2


def test_a_setting_that_changes_the_result_is_in_the_key(compilations):
    def draw(function):
        torch.manual_seed(0)
        return function(torch.ones(99))

    def function(x):
        return torch.nn.functional.dropout(x, 0.5)

    assert not torch.equal(draw(compiled(function)), draw(function))
    assert torch.equal(draw(compiled(function, options={"fallback_random": True})), draw(function))
    with torch._inductor.config.patch(fallback_random=True):
        assert torch.equal(draw(compiled(function)), draw(function))


def test_a_users_operator_is_traced_afresh(compilations):
    double = torch.library.custom_op(
        "user::double", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    double.register_fake(torch.empty_like)
    for slope in (1.0, 2.0):
        double.register_autograd(lambda context, gradient, slope=slope: gradient * slope)
        x = torch.ones(3, requires_grad=True)
        compiled(lambda x: double(x).sum())(x).backward()
        assert x.grad.tolist() == [slope] * 3


def test_a_graph_with_inner_graphs_runs_without_the_cache(compilations):
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * 2

    for _ in range(2):
        assert_as_eager(compiled(function), function, torch.randn(4))
    assert len(compilations) == 2


def test_a_folder_that_others_can_write_is_not_used(compilations, tmp_path):
    tmp_path.chmod(0o777)
    for _ in range(2):
        compiled(lambda x: x + 1)(torch.ones(3))
    assert len(compilations) == 2 and not (tmp_path / "aotautograd").exists()

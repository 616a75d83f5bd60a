"""Dropout has our own bits, from a seed that PyTorch's generator draws."""

import functools

import pytest
from conftest import need

torch = need("torch")
F = torch.nn.functional
from compiling import compiled, explained  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tilewise.torch.layer_operators import keep_mask  # noqa: E402


def positive(device, *shape):
    return (torch.rand(shape, device=device) + 1).requires_grad_()


def seeded(function, *args):
    torch.manual_seed(1)
    return function(*args)


def twice(x):
    return F.dropout(x, 0.25), F.dropout(x * 1, 0.25, inplace=True)


def test_each_dropout_and_call_has_fresh_bits_which_a_seed_repeats(device):
    fast, x = compiled(twice), positive(device, 200, 101)
    first, second = seeded(fast, x)
    later, _ = fast(x)
    for result in first, second, later:
        torch.testing.assert_close(result, x * (result != 0) / 0.75)
        assert (result == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    for other in second, later, first.roll(1, 0), first.roll(1, 1):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(0.25**2, abs=0.01)
    assert torch.equal(seeded(fast, x)[1], second)
    (gradient,) = torch.autograd.grad(first.sum() + 2 * second.sum(), x)
    torch.testing.assert_close(gradient, ((first != 0) + 2 * (second != 0)) / 0.75)


def test_a_dropout_joins_its_neighbours_and_saves_only_bools(device):
    def block(x, residual):
        return F.dropout(F.dropout(x, 0.1) + residual, 0.2)

    x, saved = positive(device, 16, 64), []
    report = explained(block, x, x.detach() + 1)
    assert [(each.direction, each.operation) for each in report.kept] == [("forward", "randint")]
    assert [call.kernels for call in report.fused] == [1, 1]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype) or x, lambda x: x):
        compiled(block)(x, x.detach() + 1)
    assert saved == [torch.bool] * 2


@pytest.mark.parametrize("is_inside", [False, True], ids=["around the graph", "in the graph"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_same_bits(device, use_reentrant, is_inside):
    def block(x):
        F.dropout(x, 0.3)  # A draw that is not used must not part the graphs with and without gradients.
        return F.dropout(F.dropout(x, 0.5).square(), 0.25)

    run = functools.partial(checkpoint, use_reentrant=use_reentrant)
    fast = compiled(lambda x: run(block, x)) if is_inside else functools.partial(run, compiled(block))
    x = positive(device, 30, 20)
    result = fast(x)
    result.sum().backward()
    assert 150 < result.count_nonzero() < 300
    torch.testing.assert_close(x.grad, 2 * result / x)


def test_sizes_change_without_new_graphs(device):
    fast = compiled(lambda x: F.dropout(x.flatten(0, 1).exp(), 0.5), dynamic=True)
    for count, shape in enumerate([(3, 5, 7), (4, 9, 11), (6, 2, 16)]):
        x = positive(device, *shape)
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            result = fast(x)
        result.sum().backward()
        torch.testing.assert_close(result, (2 * x.exp()).flatten(0, 1) * (result != 0))
        torch.testing.assert_close(x.grad.flatten(0, 1), result)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("p", [0.0, 0.5, 1.0])
def test_what_is_dropped_is_multiplied_by_zero_in_eagers_layout(device, p, inplace):
    def drop(x):
        return F.dropout(x, p, inplace=inplace)

    x = torch.tensor([torch.nan, -1, torch.inf], device=device, dtype=torch.bfloat16).repeat(64, 1).T
    source, expected = x.clone(), drop(x.clone())
    result = compiled(drop)(source)
    assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
    assert (result.data_ptr() == source.data_ptr()) == (inplace or p == 0)
    assert set(result[1].tolist()) == set(expected[1].tolist()) and result[1].signbit().all()
    assert result[0].isnan().all() and set(result[2].isnan().tolist()) == set(expected[2].isnan().tolist())


def test_fallback_random_keeps_eagers_bits(device):
    x = positive(device, 9, 20)
    assert not torch.equal(seeded(compiled(twice), x)[0], seeded(twice, x)[0])
    with torch._inductor.config.patch(fallback_random=True):
        torch.testing.assert_close(seeded(compiled(twice), x), seeded(twice, x))


def test_the_mask_has_the_same_bits_where_it_is_not_translated(device):
    def mask(seed):
        return keep_mask(seed, [7, 9], 0.4)

    seed = torch.tensor(-5, device=device)
    assert torch.equal(compiled(mask)(seed), mask(seed))


def test_a_checkpoint_repeats_a_draw_that_stays_with_pytorch(device):
    def noisy(x, count):
        count.add_(1)
        return torch.utils.checkpoint.checkpoint(lambda x: x * torch.rand_like(x), x, use_reentrant=False)

    x, count = torch.ones(50, device=device, requires_grad=True), torch.zeros((), device=device)
    result = compiled(noisy)(x, count)
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], result) and count == 1

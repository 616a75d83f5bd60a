"""The back end stores little, and reuses memory only where nothing needs it any more."""

import pytest
from conftest import need

torch = need("torch")
from compiling import assert_as_eager, compiled, peak_bytes  # noqa: E402


def test_a_loss_and_an_activation_store_nothing_in_f32(device):
    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits.float(), labels)

    def gated(both, weight):
        gate, up = both.chunk(2, -1)
        return (torch.nn.functional.silu(gate) * up) @ weight

    def step(fast, *args):
        return torch.autograd.grad(fast(*args).sum(), [x for x in args if x.requires_grad])

    x, weight = (torch.randn(n, device=device).bfloat16().requires_grad_() for n in ((99, 2002), (1001, 2)))
    for function, operand in (loss, torch.randint(2002, (99,), device=device)), (gated, weight):
        fast = compiled(function)
        torch.testing.assert_close(step(fast, x, operand), step(function, x, operand), rtol=0.02, atol=0.1)
        assert peak_bytes(device, step, fast, x, operand) < 2.1 * x.nbytes  # the gradients and `gated`


@pytest.mark.parametrize("foreach", [False, True])
def test_a_step_of_an_optimiser_holds_no_copy_of_a_parameter(device, foreach):
    def trained(compile):
        torch.manual_seed(0)
        parameters = [torch.randn(rows, 500, device=device, requires_grad=True) for rows in (301, 200, 99)]
        optimiser = torch.optim.AdamW(parameters, foreach=foreach)
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)

        def step():
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimiser.step()

        step = compile(step)
        step(), step()
        return parameters, peak_bytes(device, step)

    torch.compiler.reset()
    (found, ours), (expected, _) = map(trained, (torch.compile(backend="tilewise"), lambda step: step))
    torch.testing.assert_close(found, expected)
    assert ours < found[-1].nbytes / 4


def residual(x, weight):
    return ((x @ weight).relu() + 1).amax(0).sort().values, ((x @ weight.T) * 2).sin().sort(0).values


def product_is_read_again(x, weight):
    product = x @ weight
    return (product * 2) @ weight + product, (product.T[:9] + 1).sort().values


def reads_across(x, weight):
    square = x[:64] @ weight
    return (square + square.T) @ weight


@pytest.mark.parametrize("function", [residual, product_is_read_again, reads_across])
def test_no_operand_is_overwritten_while_it_is_needed(device, function):
    x, weight = (torch.randint(-2, 3, (rows, 64), device=device).float() for rows in (999, 64))
    assert_as_eager(compiled(function), function, x, weight)


def test_an_activation_takes_over_the_memory_of_a_product(device):
    def layers(x, wide, narrow):
        return (x @ wide).relu() @ narrow

    args, fast = [torch.randn(n, device=device) for n in ((999, 2), (2, 500), (500, 2))], compiled(layers)
    assert_as_eager(fast, layers, *args, rtol=1e-4, atol=1e-4)
    assert peak_bytes(device, fast, *args) < 1.1 * 999 * 500 * 4

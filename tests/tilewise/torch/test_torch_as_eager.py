"""Corners where a traced graph differs from eager PyTorch unless the back end sees to it."""

import pytest
from conftest import need

torch = need("torch")
F = torch.nn.functional
from compiling import assert_as_eager, compiled  # noqa: E402

EXACT = {"rtol": 0, "atol": 0}


def with_breaks(function):
    """Dynamo may leave a part of the function, or all of it, to eager PyTorch."""
    torch.compiler.reset()
    return torch.compile(function, backend="tilewise")


def outcome(function, *args):
    try:
        return function(*args)
    except (RuntimeError, IndexError) as error:
        return error


@pytest.mark.parametrize("update", ["lerp_", "copy_", "add_ to a view"])
def test_a_gradient_uses_an_input_as_it_was_before_it_was_overwritten(device, update):
    def function(x, variance):
        y = x / variance.sqrt()
        with torch.no_grad():
            if update == "lerp_":
                variance.lerp_(x.var(0), 0.5)
            elif update == "copy_":
                variance.copy_(x.sum(0).abs())
            else:
                variance[1:].add_(x[0, 1:] ** 2)
        return y

    x = torch.tensor([[1.0, 2.0], [9.0, -10.0]], device=device, requires_grad=True)
    assert_as_eager(compiled(function), function, x, torch.tensor([4.0, 16.0], device=device))


STRIDED = {
    "roll": lambda x: x.roll(1, 3),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "logsigmoid": F.logsigmoid,
    "batch_norm": lambda x: F.batch_norm(x.transpose(2, 3), None, None, training=True),
    "group_norm": lambda x: F.group_norm(x, 2),
    "flip": lambda x: x.flip(1),
}


@pytest.mark.parametrize("name", STRIDED)
def test_a_result_has_eagers_strides(device, name):
    def function(x):
        y = STRIDED[name](x)
        return y, y.as_strided((8,), (1,)) + 0

    x = torch.arange(192.0, device=device).reshape(2, 8, 3, 4).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(with_breaks(function)(x), function(x), check_stride=True)


def floats(*values, dtype=torch.float32, grad=False):
    return lambda device: torch.tensor(values, dtype=dtype, device=device, requires_grad=grad)


VALUES = {
    "a mean into f16": (lambda x: x.mean(dtype=torch.float16), floats(70000, 1000)),
    "a truncated quotient": (
        lambda x: torch.div(x, 0.3, rounding_mode="trunc"),
        floats(*(n / 16 for n in range(1, 200)), dtype=torch.bfloat16),
    ),
    "a floored quotient": (lambda x: x // 0.3, floats(*(n / 16 for n in range(200)), dtype=torch.float16)),
    "threshold": (lambda x: F.threshold(x, 0.3, 5.0), floats(0.3, 0.9, dtype=torch.bfloat16, grad=True)),
    "hardtanh": (lambda x: F.hardtanh(x, -0.3, 0.3), floats(0.3, -0.3, 0, dtype=torch.bfloat16, grad=True)),
    "smooth_l1 of NaN": (
        lambda x: F.smooth_l1_loss(x, torch.zeros_like(x)),
        floats(float("nan"), 2, grad=True),
    ),
    "a power of bools": (lambda x: (x > 0) ** True, floats(1, -1)),
}


@pytest.mark.parametrize("name", VALUES)
def test_values_and_types_are_eagers(device, name):
    function, make = VALUES[name]
    assert_as_eager(compiled(function), function, make(device), **EXACT)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_spread_of_tiny_and_huge_values_has_a_gradient(device, scale):
    x = torch.tensor([1.0, -2.0, 4.0], device=device) * scale
    wide = x.double().requires_grad_()
    found, expected = compiled(lambda x: x.std())(x.requires_grad_()), wide.std()
    found.backward(), expected.backward()
    torch.testing.assert_close((found, x.grad), (expected.float(), wide.grad.float()), rtol=1e-5, atol=0)


REFUSED = {
    "a bound that does not fit": lambda x, n: n.to(torch.int8).clamp(-1000, 1000),
    "a fill that does not fit": lambda x, n: n.to(torch.int8).masked_fill(n > 2, 1000),
    "softmax of integers": lambda x, n: n.softmax(0),
    "gelu of integers": lambda x, n: F.gelu(n),
    "hardshrink of integers": lambda x, n: F.hardshrink(n),
    "one_hot of floats": lambda x, n: F.one_hot(x, 5),
    "one_hot of no class": lambda x, n: F.one_hot(n, 3),
    "a target over 1": lambda x, n: F.binary_cross_entropy(x, n.float()),
    "a negative power": lambda x, n: n**-2,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_is_refused(name):
    args = torch.tensor([0.2, 0.9]), torch.tensor([4, 2])
    assert isinstance(outcome(REFUSED[name], *args), Exception)
    assert isinstance(outcome(with_breaks(REFUSED[name]), *args), Exception)


def test_a_number_is_still_checked_once_it_has_become_dynamic():
    fast, x = with_breaks(lambda x, n: x**n), torch.tensor([4, 2])
    assert [fast(x, n).tolist() for n in (2, 3)] == [[16, 4], [64, 8]]
    with pytest.raises(RuntimeError, match="negative integer powers"):
        fast(x, -2)


def product(x, w):
    return (x.sin() @ w).sum(1).cos()


def test_a_backward_pass_under_autocast_keeps_its_types(device):
    x, w = torch.randn(64, 64, device=device, requires_grad=True), torch.randn(64, 8, device=device) / 64
    fast = compiled(product)
    (expected,) = torch.autograd.grad(fast(x, w).sum(), x)
    loss = fast(x, w).sum()
    with torch.autocast(device):
        (found,) = torch.autograd.grad(loss, x)
    torch.testing.assert_close(found, expected, **EXACT)


def test_a_gradient_may_be_lazily_negated(device):
    x, fast = torch.linspace(-1, 1, 12, device=device, requires_grad=True), compiled(lambda x: x.sin() * 2)
    for gradient in (x.detach() + 2, torch._neg_view(x.detach() + 2)):
        (found,) = torch.autograd.grad(fast(x), x, gradient)
        torch.testing.assert_close(found, 2 * x.cos() * gradient)


def test_a_saved_tensor_that_a_hook_has_narrowed_is_read_in_its_own_type(device):
    x, fast = torch.linspace(-1, 1, 4096, device=device, requires_grad=True), compiled(lambda x: x.sin() * 2)
    torch.autograd.grad(fast(x).sum(), x)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.half(), lambda saved: saved):
        loss = fast(x).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], 2 * x.cos(), rtol=0, atol=2e-3)


def test_a_rows_labels_end_at_its_first_minus_one(device):
    x = torch.linspace(-1, 1, 12, device=device).view(3, 4).flip(1).requires_grad_()
    target = torch.tensor([[3, 0, -1, 1], [2, -1, -1, -1], [-1, 1, 2, 3]], device=device)

    def function(x, target):
        return F.multilabel_margin_loss(x, target)

    assert_as_eager(compiled(function), function, x, target)


def test_a_write_through_a_dropout_that_drops_nothing_reaches_its_input(device):
    def function(x):
        F.dropout(x, 0.5, training=False).add_(1)
        return x * 2

    assert_as_eager(compiled(function), function, torch.ones(5, device=device))


def test_an_in_place_foreach_sees_its_own_earlier_writes(device):
    def function(a, b):
        torch._foreach_add_([a, b, a], [b, a, b])

    # Eager CUDA runs the places of a list at once, in a race, so the CPU gives the expected values.
    found, expected = torch.arange(8.0, device=device).view(2, 4), torch.arange(8.0).view(2, 4)
    compiled(function)(*found), function(*expected)
    torch.testing.assert_close(found.cpu(), expected, **EXACT)


def test_an_unused_random_draw_advances_the_generator(device):
    def function(x):
        torch.rand_like(x)
        return torch.rand_like(x) + x

    results = []
    for each in (compiled(function), function):
        torch.manual_seed(1)
        results.append(each(torch.zeros(9, device=device)))
    torch.testing.assert_close(*results, **EXACT)


def test_arguments_that_overlap_only_on_a_later_call(device):
    def function(a, b):
        a.mul_(2)
        return a + b

    fast = compiled(function)
    for first, second in (0, 20), (1, 0), (0, 3), (20, 0):
        outcomes = []
        for each in (fast, function):
            base = torch.arange(40.0, device=device)
            outcomes.append((each(base[first : first + 10], base[second : second + 10]), base))
        torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_silu_of_every_16_bit_value(device, dtype):
    x = torch.arange(1 << 16, device=device).to(torch.int16).view(dtype)
    silu = torch.nn.functional.silu
    bounds = {"rtol": torch.finfo(dtype).eps, "atol": max(torch.finfo(dtype).smallest_normal / 1024, 1e-35)}
    assert_as_eager(compiled(silu), silu, x, **bounds)

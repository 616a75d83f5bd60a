"""`torch.compile(backend="tilewise")`, and `tw.jit` on tensors."""

import dataclasses
import itertools

import pytest
from conftest import need
from support import capturing_into, written_elements

import tilewise as tw
from tilewise.primitives.planning import planner

torch = need("torch")
F = torch.nn.functional
from compiling import assert_as_eager, compiled, explained, peak_bytes  # noqa: E402


def rand(device, *shape, dtype=torch.float32, grad=False):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_(grad)


def block(x, w, gain):
    hidden = F.gelu(F.layer_norm(x, x.shape[-1:], gain) @ w)
    first, second = hidden.chunk(2, -1)
    return (torch.cat([-second, first], -1) / x.shape[0]).softmax(-1), hidden.sum(0)


def test_shapes_change_without_new_graphs_and_mostly_without_planning(device, plannings):
    fast, counts = compiled(block, dynamic=True), []
    for rows in range(70, 82):
        args = rand(device, rows, 24, grad=True), rand(device, 24, 38, grad=True), rand(device, 24)
        assert_as_eager(fast, block, *args, rtol=1e-5, atol=1e-4)  # a gradient sums 70 terms of about 1
        counts.append(len(plannings))
        torch.compiler.set_stance("fail_on_recompile")
    assert counts[-1] - counts[3] < counts[0]


@pytest.fixture(autouse=True)
def default_stance():
    yield
    torch.compiler.set_stance("default")


def test_sizes_are_extents_and_numbers(device):
    def function(x, past):
        n = x.shape[0]
        places = torch.arange(past, past + n, device=x.device)
        mask = torch.arange(past + n, device=x.device) <= places[:, None]
        return (
            mask * x[:, :1] + n,
            torch.full((n, 2), past, device=x.device) + x[-1, n // 4],
            x.roll(n // 2, 0)[: n - 2] * 2,
        )

    fast = compiled(function, dynamic=True)
    for n, past in (5, 3), (9, 4), (11, 20), (6, 7), (7, 7):
        assert_as_eager(fast, function, rand(device, n, 8), past)


@pytest.mark.parametrize(
    "bounds",
    [lambda n: (n - 1, -1, -1), lambda n: (-4, 40, n), lambda n: (n, 2 * n, 0.5), lambda n: (0.5, n)],
    ids=["countdown", "step", "float step", "float start"],
)
def test_any_bound_of_a_range_may_be_a_size(device, bounds):
    def function(x):
        return torch.arange(*bounds(x.shape[0]), device=x.device) * x[0]

    fast = compiled(function, dynamic=True)
    for n in (5, 7, 12, 2):
        assert_as_eager(fast, function, rand(device, n))


def test_the_report_tells_what_was_fused_and_what_was_not(device):
    report = explained(lambda x: (x.sin() * 2).logcumsumexp(0).relu(), rand(device, 9, 5, grad=True))
    forward = [(each.operations[:2], each.kernels) for each in report.fused if each.direction == "forward"]
    assert forward[0] == (("sin", "mul"), 1) and forward[1][0][0] == "relu"
    assert {(each.direction, each.operation) for each in report.kept} >= {
        ("forward", "logcumsumexp"),
        ("backward", "logcumsumexp"),
    }
    assert "1 x PyTorch's logcumsumexp: it has no translation" in str(report)


def step(p, g, m, lr):
    m.lerp_(g, 0.1)
    p.mul_(0.99).addcdiv_(m, g.abs() + 1, value=-lr)


def test_writes_go_straight_into_the_inputs(device):
    args, fast = [rand(device, 7, 33) + n for n in range(3)], compiled(step)
    for lr in (0.1, 0.2, 0.3):
        assert_as_eager(fast, step, *args, lr)
    report = explained(step, *args, 0.1)
    assert [each.kernels for each in report.fused] == [1] and "copy_" not in [
        e.operation for e in report.kept
    ]


def shift(x, y):
    x[1:] = x[:-1] * 2


def swap(x, y):
    old = x.clone()
    x.copy_(y * 2)
    y.copy_(old.T)


def read_through_a_diagonal(x, y):
    before = x.diagonal() * 2
    x.add_(1)
    y.sub_(1)
    return before, y[:2] * 1


def keep_the_new_value(x, y):
    changed = x.index_put((torch.tensor([1], device=x.device),), y[0])
    x.copy_(changed)
    return changed


@pytest.mark.parametrize("function", [shift, swap, read_through_a_diagonal, keep_the_new_value])
def test_a_write_comes_after_every_read_of_the_old_values(device, function):
    assert_as_eager(compiled(function), function, rand(device, 70, 70), rand(device, 70, 70) + 1)


def test_a_write_touches_only_the_elements_that_it_names(device, monkeypatch):
    def walls(u):
        u[0] = 0
        u[:, 0] = u[:, 1]

    plans, plan = [], planner.plan
    monkeypatch.setattr(
        planner, "plan", lambda *args, **kwargs: plans.append(plan(*args, **kwargs)) or plans[-1]
    )
    fast, u = compiled(walls), rand(device, 300, 200)
    assert_as_eager(fast, walls, u)
    stored = sum(written_elements(each, arg) for each in plans for arg in range(len(each.args)))
    assert 0 < stored <= 2 * (300 + 200) and peak_bytes(device, fast, u) < u.nbytes / 100


def test_arguments_that_overlap(device):
    def function(a, b):
        a.mul_(2)
        return a + b

    bases = [rand(device, 100) for _ in range(2)]
    found, expected = (f(x[1:], x[:-1]) for f, x in zip((compiled(function), function), bases, strict=True))
    torch.testing.assert_close((found, bases[0]), (expected, bases[1]))


def test_views_and_strides_are_as_in_eager(device):
    def function(x):
        y = x.exp()
        return y, y[1], x.transpose(0, 1)

    x = rand(device, 2, 3, 5, 7).contiguous(memory_format=torch.channels_last)
    y, part, turned = compiled(function)(x)
    assert (
        y.stride() == x.stride() and part.data_ptr() == y[1].data_ptr() and turned.data_ptr() == x.data_ptr()
    )


@torch._inductor.config.patch(fallback_random=True)
def test_random_numbers_keep_their_order(device):
    def function(x):
        return F.dropout(x.exp(), 0.5) + torch.rand_like(x) * torch.randn_like(x)

    results = [(torch.manual_seed(1), f(rand(device, 9, 20)))[1] for f in (compiled(function), function)]
    torch.testing.assert_close(*results)


def test_autocast(device):
    args = rand(device, 21, 24, grad=True), rand(device, 24, 38, grad=True), rand(device, 24)
    with torch.autocast(device, torch.bfloat16):
        assert_as_eager(compiled(block), block, *args, rtol=0.03, atol=0.03)


def test_pytorchs_meaning_where_ours_differs(device):
    def function(x, n):
        limits = x.softmax(-1), x.sign(), x.pow(x.new_zeros(()))
        return (
            *limits,
            n + 100,
            -n,
            n.abs(),
            (n * 0.7).to(torch.int8),
            n.sum(),
            n // 3,
            n.div(3, rounding_mode="trunc"),
        )

    x = torch.tensor([[-torch.inf] * 2, [torch.nan, 1], [torch.inf, 0]], device=device)
    assert_as_eager(
        compiled(function), function, x, torch.tensor([-128, -7, 100], dtype=torch.int8, device=device)
    )


def test_a_16_bit_value_that_is_kept_or_compared_is_rounded(device):
    def function(a, b):
        total = a + b
        return total, (total - a) - b, a * b > 0.25, (a / 3).floor()

    args = [rand(device, 999 + n, dtype=torch.bfloat16)[:999] for n in range(2)]
    found, expected = compiled(function)(*args), function(*args)
    assert found[1].any() and all(torch.equal(found[n], expected[n]) for n in (0, 2, 3))


def test_a_number_that_is_a_modulus_is_rounded_to_16_bits(device):
    def function(x):
        return x % 0.3, x.fmod(0.3)

    x = torch.arange(1, 200, device=device, dtype=torch.bfloat16)
    torch.testing.assert_close(compiled(function)(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize("index", [-1, 9])
def test_a_bad_index_is_an_error_on_the_cpu(index):
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        compiled(F.embedding)(torch.tensor([1, index]), torch.ones(9, 4))


def test_integer_division_by_zero_is_an_error_on_the_cpu():
    with pytest.raises(tw.Error, match="ZeroDivisionError"):
        compiled(lambda a, b: a // b)(torch.arange(3), torch.arange(3))


def test_what_no_engine_holds_stays_with_pytorch(device):
    def function(x):
        return (torch.complex(x, x) * 2).abs() + 1, x.to(torch.float8_e4m3fn).float() * 2, x.cpu() + 1

    assert_as_eager(compiled(function), function, rand(device, 5, 6))


def test_an_optimisers_lists(device):
    models = [torch.nn.Linear(9, 5, device=device) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    optimisers = [torch.optim.AdamW(model.parameters(), foreach=True) for model in models]
    torch.compiler.reset()
    steps = torch.compile(optimisers[0].step, backend="tilewise"), optimisers[1].step
    for _, (model, take) in itertools.product(range(3), zip(models, steps, strict=True)):
        model(rand(device, 4, 9)).square().sum().backward()
        take()
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_a_side_stream_and_a_cuda_graph():
    if not torch.cuda.is_available():
        pytest.skip("there is no cuda device")
    args, fast, side = (
        (rand("cuda", 99, 24), rand("cuda", 24, 38), rand("cuda", 24)),
        compiled(block),
        torch.cuda.Stream(),
    )
    fast(*args), torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        args[0].mul_(-1)
        found = fast(*args)
    side.synchronize()
    torch.testing.assert_close(found, block(*args))
    with capturing_into(graph := torch.cuda.CUDAGraph()):
        found = fast(*args)
    args[0].exp_(), graph.replay()
    torch.testing.assert_close(found, block(*args))


@dataclasses.dataclass
class Batch:
    values: object
    scale: float


def test_jit_takes_tensors_with_gradients_and_anything_that_python_does(device):
    def function(x, scale):
        y = F.silu(Batch(x, scale).values) * scale
        return {"y": y if y.sum() > 0 else -y, "top": y.topk(2).values}

    fast = tw.jit(function)
    for rows, scale in (5, 2.0), (7, -1.5), (9, 0.25):
        assert_as_eager(fast, function, rand(device, rows, 11, grad=True), scale)


def test_jit_runs_our_kernels_on_tensors_in_a_record_and_still_takes_arrays(device, plannings):
    fast = tw.jit(lambda batch: batch.values.sum(0) * batch.scale)
    x = rand(device, 5, 13)
    torch.testing.assert_close(fast(Batch(x, 1.25)), x.sum(0) * 1.25)
    assert plannings
    torch.testing.assert_close(fast(Batch(x.cpu().numpy(), 2.0)), x.cpu().numpy().sum(0) * 2)

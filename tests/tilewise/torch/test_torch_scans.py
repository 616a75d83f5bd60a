"""Scans are translated, and give what eager PyTorch does."""

import pytest
from conftest import need

torch = need("torch")
from compiling import assert_as_eager, compiled, explained  # noqa: E402


def test_a_scan_and_its_gradient_each_join_their_neighbours(device):
    def function(x):
        return (x * 2).cumsum(0) + 1

    x = torch.randn(9, 20, device=device, requires_grad=True)
    assert_as_eager(compiled(function), function, x)
    report = explained(function, x)
    assert [call.kernels for call in report.fused] == [1, 1] and not report.kept


def test_integers_wrap_and_are_cast_before_the_scan(device):
    def scans(n, x):
        return (
            (n > 0).cumsum(1),
            n.cumprod(1),
            n.cumsum(0, dtype=torch.int8),
            x.cumsum(1, dtype=torch.int32),
            n.flip(1).cumsum(1).flip(1),
            n[0, 0].cumsum(0),
        )

    n = torch.arange(-61, 119, 2, device=device, dtype=torch.int8).view(3, 30)
    assert_as_eager(compiled(scans), scans, n, n / 4)
    assert "cumprod" not in [each.operation for each in explained(scans, n, n / 4).kept]


def test_f32_is_accumulated_in_f64_on_the_cpu():
    def scans(x):
        return x.cumsum(1), x.cumprod(1), x.flip(1).cumsum(1).flip(1)

    x = torch.tensor([[1e8, 1, -1e8, 1], [3e38, 3e38, -3e38, -3e38], [1e-30, 1e-30, 1e30, 1e30]])
    assert_as_eager(compiled(scans), scans, x, rtol=1e-6, atol=1e-15)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool], ids=str)
def test_running_extremes_are_translated_if_their_indices_are_unused(device, dtype):
    def extremes(x):
        return x.cummax(1).values, x.cummin(0).values, x.cummin(1)

    x = torch.tensor([[0, -torch.inf, 3, torch.nan, 4], [2, 1, 0, 0, torch.inf]], device=device).to(dtype)
    assert_as_eager(compiled(extremes), extremes, x)
    assert [each.operation for each in explained(extremes, x).kept] == ["cummin"]


def test_lengths_change_without_new_graphs(device):
    def function(x):
        return x.cumsum(-1)

    fast = compiled(function, dynamic=True)
    for count, length in enumerate((5, 40, 3)):
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            x = torch.randint(9, (4, length), device=device).float().requires_grad_()
            assert_as_eager(fast, function, x)

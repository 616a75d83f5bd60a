"""Pools are translated, and give what eager PyTorch does."""

import pytest
from conftest import need

torch = need("torch")
F = torch.nn.functional
from compiling import assert_as_eager, compiled, explained  # noqa: E402


def ties(device, *shape):
    """Few distinct values, with some NaNs and infinities."""
    values = torch.tensor([0, 1, 2, 2, 3, 3] * 4 + [torch.nan, torch.inf, -torch.inf, -torch.inf])
    return values[torch.randint(len(values), shape, generator=torch.Generator().manual_seed(0))].to(device)


MAX_POOLS = {
    "1d": lambda x: F.max_pool1d(x[0, 0], 3, 2, 1, ceil_mode=True),
    "2d": lambda x: F.max_pool2d(x, 3, 2, 1),
    "3d": lambda x: F.max_pool3d(x, (2, 3, 2), (1, 2, 3), (1, 0, 1), (1, 2, 1), ceil_mode=True),
    "adaptive": lambda x: F.adaptive_max_pool2d(x, (4, 2)),
}
AVERAGE_POOLS = {
    "1d": lambda x: F.avg_pool1d(x[0], 3, 2, 1, ceil_mode=True),
    "2d": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "divisor": lambda x: F.avg_pool2d(x, (3, 2), 1, 1, count_include_pad=False, divisor_override=-5),
    "tiling": lambda x: F.avg_pool2d(x, (3, 2)),
    "with a remainder": lambda x: F.avg_pool2d(x, 3),
    "3d": lambda x: F.avg_pool3d(x, 2, padding=(1, 0, 1)),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (4, 2)),
    "adaptive 3d": lambda x: F.adaptive_avg_pool3d(x, (1, 6, None)),
}


@pytest.mark.parametrize("name", MAX_POOLS)
def test_a_max_pool_has_eagers_values_and_strides(device, name):
    pool, x = MAX_POOLS[name], ties(device, 2, 3, 12, 10).contiguous(memory_format=torch.channels_last)
    x = x.contiguous() if name == "3d" else x  # PyTorch refuses that layout without a batch.
    assert assert_as_eager(compiled(pool), pool, x, rtol=0, atol=0).stride() == pool(x).stride()
    assert not explained(pool, x).kept
    assert_as_eager(compiled(pool), pool, x.requires_grad_())
    assert not explained(pool, x).kept


@pytest.mark.parametrize("name", AVERAGE_POOLS)
def test_an_average_pool_and_its_gradient_are_translated(device, name):
    pool, x = AVERAGE_POOLS[name], ties(device, 2, 3, 12, 10).contiguous(memory_format=torch.channels_last)

    def on_the_cpu(x):  # On a GPU, PyTorch 2.11 has a wrong gradient for a padded pool in this layout.
        return pool(x.cpu()).to(device)

    assert assert_as_eager(compiled(pool), on_the_cpu, x.requires_grad_()).stride() == pool(x).stride()
    assert not explained(pool, x).kept


def test_an_adaptive_pool_takes_a_layout_that_a_plain_one_refuses(device):
    def pool(x):
        return F.adaptive_max_pool3d(x, 2)

    assert_as_eager(compiled(pool), pool, ties(device, 3, 4, 2, 6).movedim(-1, 1))


def test_indices_that_are_used_come_from_pytorch(device):
    def pool(x):
        return F.max_pool2d(x, 2, return_indices=True)

    x = ties(device, 2, 3, 8, 6).requires_grad_()
    assert_as_eager(compiled(pool), pool, x)
    assert "max_pool2d_with_indices" in str(explained(pool, x).kept)


def test_a_pool_is_translated_in_inference_mode(device):
    with torch.inference_mode():
        assert not explained(lambda x: F.max_pool2d(x, 3, 2, 1).relu(), ties(device, 2, 8, 16, 16)).kept


def test_pools_serve_changing_sizes_with_one_graph_or_two(device):
    def pools(x):
        return F.avg_pool2d(F.max_pool2d(x, 3, 2, 1), 2, 1), F.adaptive_avg_pool2d(x, 3)

    # PyTorch 2.11 itself guards on whether the stride divides an extent.
    fast = compiled(pools, dynamic=True)
    for count, (height, width) in enumerate([(12, 6), (14, 6), (18, 12), (6, 10)]):
        with torch.compiler.set_stance("fail_on_recompile" if count > 1 else "default"):
            assert_as_eager(fast, pools, ties(device, 2, 4, height, width).requires_grad_())


def test_integers_have_eagers_pools():
    def pools(x):
        return F.max_pool2d(x, 2, padding=1), F.avg_pool2d(x, 2)

    assert_as_eager(compiled(pools), pools, torch.arange(-70, 74).view(2, 8, 9) * 7 % 23 - 30)

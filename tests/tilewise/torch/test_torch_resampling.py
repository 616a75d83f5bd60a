"""`interpolate` is our resampling where the two are the same function, and else PyTorch's own kernel."""

import functools

import pytest
from conftest import need

torch = need("torch")
F = torch.nn.functional
from compiling import assert_as_eager, compiled, explained  # noqa: E402

TRANSLATED = [
    (1, {"mode": "linear", "size": 17}),
    (2, {"mode": "bilinear", "scale_factor": (0.5, 1.5)}),
    (2, {"mode": "bicubic", "scale_factor": (1.1, 1.7), "recompute_scale_factor": True}),
    (2, {"mode": "bicubic", "size": (3, 11), "antialias": True}),
    (3, {"mode": "trilinear", "size": (5, 6, 4)}),
    (2, {"mode": "nearest", "scale_factor": 3}),
    (3, {"mode": "nearest-exact", "size": (8, 12, 4)}),
]
DECLINED = [
    (2, {"mode": "bilinear", "size": 11, "align_corners": True}),
    (1, {"mode": "linear", "scale_factor": 1.7}),
    (2, {"mode": "bilinear", "scale_factor": 0.75, "antialias": True}),
    (1, {"mode": "nearest-exact", "size": 12}),
    (2, {"mode": "nearest", "scale_factor": 1.1}),
    (1, {"mode": "nearest", "scale_factor": 41}),
]


def images(device, *size):
    """Channels-last, if the rank has that layout."""
    x = torch.randn(2, *size, 5, generator=torch.Generator().manual_seed(0)).to(device).movedim(-1, 1)
    return (x if len(size) > 1 else x.contiguous()).requires_grad_()


@pytest.mark.parametrize(("rank", "options"), TRANSLATED + DECLINED, ids=str)
def test_values_strides_and_gradients_are_eagers(device, rank, options):
    def resize(x):
        return F.interpolate(x, **options)

    x = images(device, *(8, 6, 4)[:rank])
    assert assert_as_eager(compiled(resize), resize, x, rtol=1e-5, atol=1e-4).stride() == resize(x).stride()
    assert (rank, options) in DECLINED or not explained(resize, x).kept


def test_sizes_change_without_new_graphs(device):
    def pyramid(x, other):
        return F.interpolate(x, scale_factor=2.0), F.interpolate(x, other.shape[2:], mode="linear") + other

    fast = compiled(pyramid, dynamic=True)
    for count, sizes in enumerate([(7, 12), (9, 16), (11, 11)]):
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert_as_eager(fast, pyramid, *(images(device, size) for size in sizes), rtol=1e-5, atol=1e-4)


def test_a_result_of_the_same_size_is_a_new_tensor(device):
    def resize(x):
        return F.interpolate(x, scale_factor=1).add_(1), F.interpolate(x, 4, mode="bilinear").add_(1)

    assert_as_eager(compiled(resize), resize, images(device, 4, 4).detach())


def test_bytes_are_rounded_as_eager_pytorch_does():
    def resize(x):
        return F.interpolate(x, 7, mode="bilinear")

    assert_as_eager(compiled(resize), resize, (images("cpu", 4, 4).detach() * 99).abs().byte())


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {"mode": "bilinear", "size": 6, "antialias": True}),
        (torch.int32, {"mode": "nearest", "scale_factor": 2}),
        (torch.float32, {"mode": "nearest", "scale_factor": 0.2}),
    ],
    ids=str,
)
def test_what_eager_pytorch_refuses_is_refused(dtype, options):
    def resize(x):
        return F.interpolate(x, **options)

    for function in resize, compiled(resize):
        with pytest.raises(RuntimeError, match=r"not implemented for|greater than 0"):
            function(torch.ones(1, 2, 4, 4, dtype=dtype))


def test_a_transform_still_differentiates_it(device):
    def slope(x):
        resize = functools.partial(F.interpolate, size=7, mode="linear")
        return torch.func.grad(lambda x: resize(x).square().sum())(x)

    assert_as_eager(compiled(slope), slope, images(device, 4).detach())

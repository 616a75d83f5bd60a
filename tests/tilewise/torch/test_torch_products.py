"""The products that stay with PyTorch get operands that its quickest kernels take, and the same results."""

import itertools

import pytest
from conftest import need

torch = need("torch")

from compiling import assert_as_eager, compiled, explained  # noqa: E402

from tilewise.torch import compiler, products  # noqa: E402


@pytest.fixture
def strides(monkeypatch):
    """Pads products of any size on any device. It gains the strides of each product that is compiled."""
    monkeypatch.setattr(products, "_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(products, "_MIN_EXTENT", 2)
    noted, pad = [], products.pad_products

    def pad_and_note(graph):
        pad(graph)
        for node in graph.nodes:
            if node.target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                noted.extend(max(x.meta["val"].stride()) for x in (node, *node.args[-2:]))

    monkeypatch.setattr("tilewise.torch.compiler.pad_products", pad_and_note)
    return noted


def integers(device, *shape):
    """Small integers, whose products and sums are exact in any order."""
    return torch.randint(-2, 3, shape, device=device).half()


@pytest.mark.parametrize("transposed", list(itertools.product((False, True), repeat=2)), ids=str)
def test_a_product_of_any_memory_order_is_aligned_and_gives_a_dense_result(device, strides, transposed):
    a, b = integers(device, 13, 21), integers(device, 21, 11)
    a[0, 0], b[3, 4] = torch.inf, torch.nan
    a, b = (x.T.contiguous().T if flag else x for x, flag in zip((a, b), transposed, strict=True))

    def function(a, b):
        return a @ b, (a @ b).view(-1)[5:] + 1

    found, _ = assert_as_eager(compiled(function), function, a, b, rtol=0, atol=0)
    assert found.is_contiguous() and strides and not any(stride % 8 for stride in strides)


@pytest.mark.parametrize("bias_shape", [(37,), (1,), (1, 37)])
def test_a_linear_layer_has_eagers_gradients_for_changing_lengths(device, strides, bias_shape):
    def head(x, weight, bias):
        return torch.addmm(bias, x, weight.T, beta=2).relu()

    fast = compiled(head)
    for rows in (6, 9, 14):
        args = [integers(device, *shape).requires_grad_() for shape in ((rows, 16), (37, 16), bias_shape)]
        assert_as_eager(fast, head, *args, rtol=2e-3, atol=2e-2)
    assert bias_shape != (37,) or (strides and not any(stride % 8 for stride in strides))


def test_a_product_whose_size_depends_on_values_is_left_as_it_is(device, strides, monkeypatch):
    def function(a, b):
        return a[a[:, 0] > 0] @ b

    monkeypatch.setattr("tilewise.torch.compiler.pad_products", products.pad_products)
    assert_as_eager(compiled(function), function, integers(device, 13, 21), integers(device, 21, 11))


def test_attention_keeps_its_fused_kernel_under_a_mask_that_repeats_along_the_keys(device):
    def attend(x):
        mask = (torch.arange(x.shape[2], device=x.device) >= 0)[:, None].expand(len(x), 1, -1, x.shape[2])
        return torch.nn.functional.scaled_dot_product_attention(x, x, x * 2, attn_mask=mask)

    x = torch.randn(2, 4, 48, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    assert_as_eager(compiled(attend), attend, x, rtol=0.05, atol=0.1)
    assert "scaled_dot_product" in str(explained(attend, x))


def test_convolutions_run_channels_last_and_give_eagers_strides(device, monkeypatch):
    def blocks(x, first, second):
        stem = torch.conv2d(x, first, padding=1).relu()
        hidden = (torch.conv2d(stem, second).clamp(-1, 1) + stem).clamp(-2, 2)
        result = torch.conv2d(hidden, second, second[:, 0, 0, 0])
        return result, hidden, (result + hidden).flatten(1)

    channel_strides, convolve = set(), compiler.convolve_channels_last

    def convolve_and_note(graph):
        convolve(graph)
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
            channel_strides.add(str(node.args[0].meta["val"].stride(1)))

    monkeypatch.setattr(products, "_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(compiler, "convolve_channels_last", convolve_and_note)
    weights, fast = (integers(device, 8, 3, 3, 3), integers(device, 8, 8, 1, 1)), compiled(blocks)
    for shape in (2, 3, 9, 7), (5, 3, 6, 11), (3, 3, 4, 4):
        results = assert_as_eager(fast, blocks, integers(device, *shape), *weights, rtol=0, atol=0)
        assert all(result.is_contiguous() for result in results)
    assert channel_strides == {"1"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "outputs", "is_ours"), [(1, 701, True), (2, 701, False), (1, 9, False)])
def test_a_large_linear_layer_on_one_row_is_a_sum_of_ours(dtype, rows, outputs, is_ours):
    def layer(x, weight, bias):
        return torch.nn.functional.linear(x.sin(), weight, bias).relu(), x @ weight.T

    torch.manual_seed(0)
    args = [
        torch.randint(-3, 4, shape).to(dtype) / 4 for shape in ((1, rows, 203), (outputs, 203), (outputs,))
    ]
    bound = 1e-5 if dtype is torch.float32 else 2**-7
    assert_as_eager(compiled(layer), layer, *args, rtol=bound, atol=bound)
    assert bool(explained(layer, *args).kept) != is_ours

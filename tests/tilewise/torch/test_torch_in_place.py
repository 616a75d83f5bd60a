"""Writes to parts of a compiled function's arguments, such as one token of a cache."""

import random

import pytest
from conftest import need

torch = need("torch")

from compiling import assert_as_eager, compiled, explained, peak_bytes  # noqa: E402

SHAPE = 2, 3, 400, 4, 16  # layers, batch, positions, heads, features


def by_slice(cache, k, position, at):
    cache[1, :, position : position + 1] = k * 2


def by_number(cache, k, position, at):
    cache[0].transpose(0, 1)[position] += k[:, 0]


def by_index(cache, k, position, at):
    cache[1][:, at] = k.sin()


def by_index_copy(cache, k, position, at):
    for layer in cache.unbind():
        layer.index_copy_(1, at, k)


def by_slots(cache, k, position, at):
    cache[1].view(-1, 4, 16).index_put_((at + torch.arange(3, device=at.device) * 400,), k[:, 0] + 1)


def by_scatter(cache, k, position, at):
    cache[0].scatter_add_(1, at.view(1, 1, 1, 1).expand(k.shape), k)


def from_itself(cache, k, position, at):
    cache[1][:, at] = cache[0][:, at] * 2
    cache[0, :, position] = cache[0, :, position + 1]


def and_attend(cache, k, position, at):
    cache[0][:, at], cache[1][:, at] = k, -k
    return cache[0, 0, :, 0] @ k[0, 0, 0]


def and_return_a_view(cache, k, position, at):
    cache[1, :, position] = k[:, 0]
    return cache[1, :, : position + 1]


def between_reads(cache, k, position, at):
    before = cache[0, :, position] * 2
    cache[0][:, at] = k
    after = cache[0, :, position] + 1
    cache[0, :, position].zero_()
    return before, after


WRITES = (
    *(by_slice, by_number, by_index, by_index_copy, by_slots, by_scatter),
    *(from_itself, and_attend, and_return_a_view, between_reads),
)


@pytest.mark.parametrize("function", WRITES)
def test_one_token_costs_no_copy_of_the_cache(device, function):
    cache, k = torch.randn(SHAPE, device=device), torch.randn(3, 1, 4, 16, device=device)
    fast = compiled(function)
    for position in (5, 77, 398):  # The first is a constant, and the others a symbol.
        args = cache, k, position, torch.tensor([position], device=device)
        assert_as_eager(fast, function, *args)
        assert peak_bytes(device, fast, *args) < cache.nbytes / 50


def test_a_type_that_no_rule_writes_is_still_written_in_place(device):
    def function(cache, k, position, at):
        cache[1][:, at] = k
        cache[0, :, position] = k[:, 0]

    cache, k = (torch.randn(shape, device=device, dtype=torch.complex64) for shape in (SHAPE, (3, 1, 4, 16)))
    fast, args = compiled(function), (cache, k, 7, torch.tensor([9], device=device))
    assert_as_eager(fast, function, *args)
    assert peak_bytes(device, fast, *args) < cache.nbytes / 50


@pytest.mark.parametrize("function", [by_slice, by_number, by_index])
def test_a_token_is_written_by_the_kernel_that_computes_it(device, function):
    args = torch.randn(SHAPE), torch.randn(3, 1, 4, 16), 5, torch.tensor([5])
    report = explained(function, *(x.to(device) if torch.is_tensor(x) else x for x in args))
    assert len(report.fused) == 1 and not report.kept


def only_a_part_is_kept(x, at):
    x[0] = x.index_fill(1, at, 7)[0]


def the_old_value_is_read_later(x, at):
    new = x.index_fill(0, at, 7)
    difference = new - x
    x.copy_(new)
    return difference


def no_view_reshapes_the_area(x, at):
    x[:, :3] = x[:, :3].index_fill(0, at, 7).view(-1).roll(1).view(6, 3)


def a_new_tensor_is_returned(x, at):
    new = x[1:].index_fill(0, at, 7)
    x[1:] = new
    return new


@pytest.mark.parametrize(
    "function",
    [only_a_part_is_kept, the_old_value_is_read_later, no_view_reshapes_the_area, a_new_tensor_is_returned],
)
def test_a_functional_scatter_stays_apart_from_its_operand(device, function):
    x, at = torch.randn(6, 5, device=device), torch.tensor([2], device=device)
    fast = compiled(function)
    assert_as_eager(fast, function, x, at)
    result = fast(x, at)
    assert result is None or result.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


VIEWS = "{}", "{}[1]", "{}[:, 1:5]", "{}[:, ::2]", "{}.transpose(0, 2)", "{}.view(36, 6)", "{}.unbind(1)[4]"
STATEMENTS = (
    "{v}[2] = {w}.sum()",
    "{v}[at] = {v}[at - 1] * 2",
    "{v}.index_put_((at,), {v}[:2] + 1, True)",
    "{v}[1:3].mul_(3)",
    "{v}[0].copy_({v}[1])",
    "{v}.index_fill_(-1, at, 5)",
    "{v}[..., 1] += {w}.amax()",
    "seen.append({w} * 2)",
    "seen.append({w}.sort().values)",
    "seen.append({v}.index_fill(0, at, 9))",
)


@pytest.mark.parametrize("seed", range(12))
def test_random_reads_and_writes_keep_their_order(device, seed):
    choose = random.Random(seed).choice
    lines = [
        choose(STATEMENTS).format(**{name: choose(VIEWS).format(choose("xxy")) for name in "vw"})
        for _ in range(7)
    ]
    names = {}
    exec("\n    ".join(["def function(x, y, at):", "seen = []", *lines, "return seen"]), names)
    x, y = torch.randint(9, (2, 6, 6, 6), device=device).double()
    function, at = names["function"], torch.tensor([2, 0], device=device)
    assert_as_eager(compiled(function), function, x.clone(), y.clone(), at)

"""`tw.scatter` and fused functions that write, on PyTorch's tensors and JAX's arrays."""

import numpy as np
import pytest
from conftest import need

import tilewise as tw

torch = need("torch")
need("tilewise.torch")  # It registers the back end, even where the package is not installed.
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402


def store(cache, slots, k):
    tw.scatter("set", cache.reshape(-1, 3), slots, k * 2)


fused_store = tw.fuse(store)


def operands():
    return torch.zeros(4, 2, 3), torch.tensor([1, -1]), torch.ones(2, 3)


@pytest.mark.parametrize("function", [store, fused_store])
def test_a_write_is_seen_by_autograd(function):
    cache, slots, k = operands()
    for _ in range(4):  # The later calls take shortcuts.
        loss = (torch.ones_like(cache, requires_grad=True) * cache).sum()
        function(cache, slots, k)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert cache.view(8, 3)[:, 0].tolist() == [0, 2, 0, 0, 0, 0, 0, 2]
    for args in ((cache.clone().requires_grad_(), slots, k), (cache, slots, k.clone().requires_grad_())):
        with pytest.raises(tw.InvalidArguments, match="grad"):
            function(*args)


def writes_twice(cache, slots, k):
    before = cache * 2 + 1
    store(cache, slots, k)
    between = cache + 1
    tw.scatter("sum", cache, 0, 5.0)
    return before + between + cache


def keeps_old_values(cache, slots, k):
    old = cache.clone()
    store(cache, slots, k)
    return old


@pytest.mark.parametrize("backend", ["tilewise", "aot_eager"])
@pytest.mark.parametrize("function", [writes_twice, keeps_old_values])
def test_a_compiled_scatter_keeps_its_place_among_reads(function, backend):
    torch.compiler.reset()
    compiled, found, expected = (
        torch.compile(function, backend=backend, fullgraph=True),
        operands(),
        operands(),
    )
    for _ in range(2):
        version = found[0]._version
        assert torch.equal(compiled(*found), function(*expected))
        assert torch.equal(found[0], expected[0]) and found[0]._version > version


def test_a_compiled_scatter_does_not_copy_its_destination():
    compiled, args = torch.compile(writes_twice, backend="tilewise", fullgraph=True), operands()
    compiled(*args)
    with torch.profiler.profile() as profile:
        compiled(*args)
    names = {event.name for event in profile.events()}
    assert "tilewise::call_into" in names and names.isdisjoint({"aten::clone", "aten::copy_"})


def test_a_fused_function_that_writes_is_not_recorded():
    def step(cache, slots, k):
        before = cache + 1
        fused_store(cache, slots, k + 1)
        return before + cache

    found, expected = operands(), operands()
    assert torch.equal(torch.compile(step, backend="tilewise")(*found), step(*expected))
    assert torch.equal(found[0], expected[0]) and found[0].any()
    with pytest.raises(tw.Unimplemented, match="cannot record a fused function that writes"):
        make_fx(step)(*operands())


def test_jax_arrays_are_scanned_but_not_written():
    jax = need("jax")
    x = jax.device_put(np.arange(4, dtype=np.float32), jax.devices("cpu")[0])
    sums = tw.rolling("sum", tw.scan("sum", x), 2, min_count=1)
    assert type(sums) is type(x) and sums.tolist() == [0, 1, 4, 9]
    assert tw.scatter("set", np.zeros(4), np.arange(4)[::-1], x).tolist() == [3, 2, 1, 0]
    with pytest.raises(tw.InvalidArguments, match="dst: a JAX array is immutable"):
        tw.scatter("set", x, 0, 1.0)
    with pytest.raises(tw.InvalidArguments, match="table: a JAX array is immutable"):
        tw.fuse(lambda table: tw.scatter("set", table, 0, 1.0))(x)

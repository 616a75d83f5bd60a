"""The gradients of batch norm and group norm, against an exact oracle, PyTorch and finite differences."""

import norm_oracle
import numpy as np
import pytest
from norm_oracle import assert_within, hard_sources
from support import assert_same, fetch, normal, put

import tilewise as tw
from tilewise.functions.reductions import batch_norm, group_norm
from tilewise.fuse.vjp import vjp
from tilewise.primitives.descriptors.backward import Backward


def gradients_of(groups):
    """The gradients of a group norm, or of a batch norm if there are no groups."""

    def norm(x, weight, bias, eps):
        if groups is None:
            return batch_norm(x, weight, bias, eps=eps)[0]
        return group_norm(x, groups, weight, bias, eps=eps)

    return vjp(norm)


@pytest.mark.parametrize("groups", [None, 2])
def test_hard_sources_keep_the_bounds_in_f32(engine, groups):
    check_hard_sources(engine, groups, np.float32)


@pytest.mark.parametrize("groups", [None, 2])
def test_hard_sources_keep_the_bounds_in_f64(quick_engine, groups):
    check_hard_sources(quick_engine, groups, np.float64)


def check_hard_sources(engine, groups, dtype):
    shape, gradients = (3, 6, 5, 7), gradients_of(groups)
    weight, bias = normal((2, 6), dtype)
    for name, x, eps in hard_sources(shape, dtype):
        diff_dst = normal(shape, dtype, seed=1) * (1e-20 if name == "subnormal" else 1)  # or it overflows
        found = gradients(*(put(engine, array) for array in (diff_dst, x, weight, bias)), float(eps))
        for result, expected in zip(
            found, norm_oracle.backward(diff_dst, x, groups, weight, eps), strict=True
        ):
            assert_within(fetch(result), expected, dtype, name)


@pytest.mark.parametrize("groups", [None, 4])
def test_a_blocked_layout_gives_the_same_bits_and_agrees_with_pytorch(torch, groups):
    (diff_dst, x), (weight, bias) = normal((2, 3, 20, 9, 11)), normal((2, 20))
    gradients, functional = gradients_of(groups), torch.nn.functional
    expected = gradients(diff_dst, x, weight, bias, 1e-5)
    tensors = [put(tw.engine("cpu"), array, "nChw16c") for array in (diff_dst, x)]
    found = gradients(*tensors, weight, bias, 1e-5)
    assert found[0].desc == tensors[1].desc
    for result, wanted in zip(found, expected, strict=True):
        assert_same(result, wanted)
    x, weight, bias = (torch.tensor(array, dtype=float, requires_grad=True) for array in (x, weight, bias))
    if groups is None:
        dst = functional.batch_norm(x, None, None, weight, bias, training=True)
    else:
        dst = functional.group_norm(x, groups, weight, bias)
    for result, wanted in zip(
        expected, torch.autograd.grad(dst, (x, weight, bias), torch.tensor(diff_dst)), strict=True
    ):
        torch.testing.assert_close(torch.from_numpy(result), wanted.float())


def with_statistics(x, weight, eps):
    dst, mean, var = batch_norm(x, weight, eps=eps)
    return dst * mean + var


def with_given_statistics(x, weight, bias, mean, var, eps):
    return batch_norm(x, weight, bias, mean=mean, var=var, eps=eps)[0]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, weight, bias, eps: group_norm(x, 2, weight, bias, eps=eps), [(2, 4, 3), 4, (), ()]),
        (with_statistics, [(5, 3), 3, ()]),
        (lambda x: batch_norm(x)[2], [(2, 3, 2)]),
        (with_given_statistics, [(2, 3, 2), 3, 3, 3, 3, ()]),
    ],
    ids=["group", "batch", "variance", "given"],
)
def test_finite_differences(function, shapes):
    rng, fused, step = np.random.default_rng(0), tw.fuse(function), 1e-6
    args = [np.array(rng.uniform(0.5, 2, shape)) for shape in shapes]
    diff_dst = rng.standard_normal(fused(*args).shape)
    for arg, gradient in zip(args, vjp(fused)(diff_dst, *args), strict=True):
        expected = np.empty_like(arg)
        for index in np.ndindex(arg.shape):
            middle, sides = arg[index], []
            for side in (step, -step):
                arg[index] = middle + side
                sides.append((fused(*args) * diff_dst).sum())
            arg[index], expected[index] = middle, (sides[0] - sides[1]) / (2 * step)
        np.testing.assert_allclose(gradient, expected, rtol=0, atol=1e-7, strict=True)


@pytest.mark.parametrize("groups", [None, 2])
def test_the_parameters_of_an_empty_source_get_zeros(groups):
    weight = np.ones(4, np.float32)
    for shape in ((0, 4, 3), (2, 4, 0)):
        x = np.zeros(shape, np.float32)
        for found, expected in zip(
            gradients_of(groups)(x, x, weight, weight, 1e-5), (x, weight * 0, weight * 0), strict=True
        ):
            assert_same(found, expected)


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nChw16c"])
@pytest.mark.parametrize("groups", [None, 32])
def test_the_source_and_diff_dst_are_read_twice(layout, groups):
    src, weight = tw.MemoryDesc((32, 64, 112, 112), "f32", layout), tw.MemoryDesc((64,), "f32")
    op = tw.Normalization("group_norm" if groups else "batch_norm", src, weight, weight, groups=groups)
    passes = [round(stage.nbytes / src.nbytes, 1) for stage in Backward(op).plan.stages]
    assert list(filter(None, passes)) == [2, 3]
    assert len(passes) <= 6


@pytest.mark.parametrize("groups", [None, 4])
def test_the_backward_pass_of_a_descriptor(groups):
    (diff_dst, x), (weight, bias) = normal((2, 3, 20, 9, 11)), normal((2, 20))
    descs = (tw.MemoryDesc(array.shape, "f32") for array in (x, weight, bias))
    op = tw.Normalization(
        "group_norm" if groups else "batch_norm", *descs, groups=groups, statistics=not groups
    )
    out = tuple(map(np.empty_like, (x, weight, bias)))
    tw.engine("cpu").primitive_desc(Backward(op)).create().execute(diff_dst, x, weight, bias, dst=out)
    for found, expected in zip(out, gradients_of(groups)(diff_dst, x, weight, bias, 1e-5), strict=True):
        assert_same(found, expected)


def test_the_array_functions_take_out():
    (diff_dst, x), (weight, bias) = normal((2, 3, 20, 9, 11)), normal((2, 20))
    out = tuple(map(np.empty_like, (x, weight, bias)))
    for groups, call in (
        (4, lambda: vjp(group_norm)(diff_dst, x, 4, weight, bias, out=out)),
        (None, lambda: vjp(batch_norm)((diff_dst, None, None), x, weight, bias, out=out)),
    ):
        call()
        for found, expected in zip(out, gradients_of(groups)(diff_dst, x, weight, bias, 1e-5), strict=True):
            assert_same(found, expected)
    given = vjp(batch_norm)((diff_dst, None, None), x, mean=bias, var=0.25, eps=0.0)
    assert_same(given[0], diff_dst * 2)

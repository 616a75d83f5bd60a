"""A user's `numba.vectorize` function inside a kernel."""

import math

import numba
import numpy as np
import pytest
from same import assert_as_numpy
from support import assert_same, put, sample

import tilewise as tw


@numba.vectorize
def collatz(n):
    """It never ends on 0, which is what a spare lane might hold."""
    steps = 0
    while n != 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps


@numba.vectorize(["f4(f4, f4)", "f8(f8, f8)"])
def huber(x, delta):
    return 0.5 * x * x if abs(x) <= delta else delta * (math.sqrt(x * x) - 0.5 * delta)


@numba.vectorize
def is_even(n, flag):
    return flag and n % 2 == 0


@pytest.mark.parametrize("size", [1, 5, 1001])
def test_branches_and_loops_are_inlined(size):
    n = np.arange(1, 2 * size + 1)[::2]
    fused = tw.fuse(lambda n: collatz(n + 1) * 2)
    assert_same(fused(n), collatz(n + 1) * 2)
    assert len(fused.compile(n).kernels) == 1
    assert_as_numpy(tw.jit(lambda n: (collatz(n).sum(), is_even(collatz(n), n > 3))), n)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_the_loop_is_the_one_that_numba_picks(dtype, forced, regions):
    assert_as_numpy(tw.jit(lambda x, k: huber(x.T, k) + huber(x.T, x[:, 0])), sample((7, 33), dtype), 2.5)
    assert regions


def test_what_a_kernel_cannot_do_is_refused_or_left_to_numba(forced):
    @numba.vectorize
    def checked(x):
        if x < 0:
            raise ValueError("negative")
        return x

    with pytest.raises(tw.Unimplemented, match="checked can raise"):
        tw.fuse(lambda x: checked(x))(sample(9))
    assert_as_numpy(tw.jit(lambda x: checked(abs(x)) + 1), sample(9))
    assert_as_numpy(tw.jit(lambda n: collatz(n[n > 0]).sum()), np.arange(9))


def test_a_gpu_declines_it_with_the_reason(engine):
    x, fused = sample(40), tw.fuse(lambda x: huber(x, x))
    if engine.kind == "cpu":
        assert_same(fused(put(engine, x)), huber(x, x))
        return
    with pytest.raises(tw.Unimplemented, match=r"numba.vectorize compiles for the CPU alone"):
        fused(put(engine, x))

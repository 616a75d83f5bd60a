"""One block of Philox serves four elements. The GPU's kernels are compiled here without a GPU."""

import ml_dtypes
import numpy as np
import pytest
import random_oracle
from conftest import need

import tilewise as tw
from tilewise.engines.cpu.kernels import random_words
from tilewise.engines.gpu.kernels.code import Access
from tilewise.engines.gpu.schedule.choices import Hardware
from tilewise.engines.gpu.schedule.geometry import elementwise_launches
from tilewise.engines.gpu.schedule.team_geometry import team_launches
from tilewise.functions.randomness import dropout

H100 = Hardware(32, 1024, 32, 227 << 10)
PRODUCTS_IN_A_BLOCK = 20


def halved(x):
    return dropout(x, 0.5, seed=1)


def first_gpu_kernel(function, *arrays):
    (stage,) = tw.fuse(function).compile(*arrays)._current_executable().plan.stages
    residues = [0] * len(stage.args)
    teams = (kernel for kernel, _ in team_launches(stage, H100, residues, False))
    return next(iter([*elementwise_launches(stage, residues), *teams]))


def products_in_ptx(kernel):
    need("cuda.bindings")
    from tilewise.engines.cuda import code, compiler, tables

    source = code.CudaCode(90, tables.BoxFinder.NOBODY).kernel_source(kernel)
    assert compiler.to_cubin(source, 90).startswith(b"\x7fELF")
    ptx = compiler.to_ptx(source, 90).decode()
    assert ".local" not in ptx
    return ptx.count("mul.wide.u32")


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (halved, (64, 100), np.float32),
        (halved, (64, 100), ml_dtypes.bfloat16),
        (lambda x: halved(x + x[0]), (1001, 1003), np.float32),
        (lambda x: tw.reorder(x, dtype="bf16", rounding="stochastic", seed=1), (64, 100), np.float32),
    ],
)
def test_a_thread_computes_one_block_for_four_elements(function, shape, dtype):
    kernel = first_gpu_kernel(function, np.zeros(shape, dtype))
    blocks = kernel.lanes * kernel.unroll / 4
    assert blocks >= 1 and 0.8 * blocks <= products_in_ptx(kernel) / PRODUCTS_IN_A_BLOCK <= 1.1 * blocks


def test_a_team_computes_its_blocks_once_for_all_passes():
    kernel = first_gpu_kernel(lambda x: tw.softmax(halved(x)), np.zeros((64, 1024), np.float32))
    assert kernel.lanes == 4 and products_in_ptx(kernel) <= PRODUCTS_IN_A_BLOCK * (kernel.slots + 1)


@pytest.mark.parametrize(
    ("key", "access"),
    [(np.s_[:, 4:], Access.CONTIGUOUS), (np.s_[:, 2:-2], Access.STRIDED), (np.s_[:, ::-1], Access.STRIDED)],
)
def test_lanes_share_a_block_only_if_they_start_on_one(key, access):
    def formula(x):
        return halved(np.broadcast_to(x, (8, 64)))[key]

    kernel = first_gpu_kernel(formula, np.zeros(1, np.float32))
    (counter,) = (n for n, operand in enumerate(kernel.program.operands) if operand.group > 1)
    assert (kernel.lanes, kernel.access[counter]) == (4, access)


@pytest.mark.parametrize("length", [3000, 3001])
def test_the_cpu_needs_no_block_for_each_lane_along_the_last_axis(monkeypatch, length):
    """The subroutine for other lanes is made to give wrong words, in programs that no other test has."""
    monkeypatch.setattr(random_words, "_words_lane_by_lane", lambda code, seed, index: code.number(0, "i32"))
    x = np.ones((3, length), np.float32)
    expected = random_oracle.dropout(x, 0.5, 1)

    @tw.fuse
    def unusual(x):
        return np.maximum(halved(x), -1.0 - x)

    assert np.array_equal(unusual(x), expected)
    assert np.array_equal(tw.fuse(lambda x: unusual(x).sum(axis=1))(x), expected.sum(axis=1))
    assert not unusual(np.ones((64, 64), np.float32).T).any()

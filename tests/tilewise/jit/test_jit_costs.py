"""The short cuts by which a jitted function saves time give NumPy's results, and are taken when they pay."""

import numpy as np
import pytest
from same import assert_as_numpy
from support import peak_bytes, sample

import tilewise as tw
from tilewise.jit import frames
from tilewise.jit.prepared import PreparedFunction
from tilewise.jit.python import masks


@pytest.fixture
def masked_reads(monkeypatch):
    """Grows by one each time that a twin reads through `masks.py`."""
    noted = []
    monkeypatch.setattr(frames, "take_selected", lambda *args: noted.append(0) or masks.take_selected(*args))
    return noted


def selected(x, mask):
    return x[mask], x * x + np.exp(x)


@pytest.mark.parametrize("share", [0, 0.05, 0.5, 1])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("shape", "mask_rank"), [((40_000,), 1), ((5000, 4), 1), ((200, 200), 2), ((70, 80, 3), 2)]
)
def test_a_stored_selection_is_numpys(masked_reads, shape, mask_rank, order, share):
    x = sample(shape, np.float64).copy(order)
    mask = np.random.default_rng(0).random(shape[:mask_rank]) < share
    (got, _), want = tw.jit(selected)(x, mask), x[mask]
    np.testing.assert_array_equal(got, want, strict=True)
    assert got.strides == want.strides and not np.shares_memory(got, x)
    is_dense = x.flags.c_contiguous
    assert len(masked_reads) == (is_dense and (len(shape) > mask_rank or 0 < share < 1))


def test_a_mask_that_does_not_fit_raises_as_in_numpy():
    with pytest.raises(IndexError, match="boolean index did not match"):
        tw.jit(selected)(sample(20_001), sample(20_000) > 0)


def test_a_step_that_keeps_failing_is_seldom_tried(monkeypatch, regions):
    @tw.jit
    def run(x, y):
        for _ in range(100):
            x = np.sqrt(x * x + 1) - np.tanh(x)
            y.sort()
            y *= 1
        return x

    tries, variant_for = [], PreparedFunction.variant_for
    monkeypatch.setattr(PreparedFunction, "variant_for", lambda *args: tries.append(0) or variant_for(*args))
    assert_as_numpy(run, sample(70_000, np.float64), sample(70_000, np.float64))
    assert len(regions) == 100 and len(tries) < 150


def test_the_error_state_is_read_at_every_entry(regions):
    compiled, x = tw.jit(lambda x: np.exp(x) / (x - x)), sample(100_000)
    for _ in range(2):
        with np.errstate(all="ignore"):
            compiled(x)
        with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
            compiled(x)
    assert len(regions) == 2


def test_a_prologue_leaves_the_error_state_as_it_was():
    compiled, x = tw.jit(lambda x, k: np.exp(x) * np.log(k) + x), sample(100_000)
    with np.errstate(over="ignore", under="warn"):
        before = np.geterr()
        compiled(x, np.float32(2))
        assert np.geterr() == before


def distances(image):
    y, x = np.indices(image.shape)
    return np.hypot(x - 20.5, y - 7) * image


def test_a_formula_of_a_grid_stores_no_grid(regions):
    image, compiled = sample((600, 700), np.float64), tw.jit(distances)
    assert_as_numpy(compiled, image)
    assert len(regions) == 1 and peak_bytes(lambda: compiled(image)) < 1.2 * image.nbytes


@pytest.mark.parametrize("shape", [(3, 4), (1, 2000), (0, 5), (30, 1, 50)])
@pytest.mark.parametrize("dtype", [int, np.uint8, np.float32])
def test_a_grid_that_lives_on_is_numpys(either_mode, shape, dtype):
    @tw.jit
    def grid(image):
        planes = np.indices(image.shape, dtype=dtype)
        planes[0] += 1
        return planes, planes[-1], image * planes[1]

    assert_as_numpy(grid, sample(shape))


@pytest.mark.parametrize(("length", "count"), [(1 << 18, 0), (1 << 23, 1)])
def test_one_cheap_operation_is_a_kernel_only_far_beyond_the_cache(regions, length, count):
    assert_as_numpy(tw.jit(lambda x, y: x * y), sample(length, np.float32), sample(length, np.float32, 1))
    assert len(regions) == count


def test_repeated_launches_of_several_stages_keep_their_temporaries_apart(regions):
    @tw.jit
    def mix(u, v):
        for _ in range(20):
            du = np.roll(u, 1, 0) + np.roll(v, 1, 1) - 2 * u
            dv = np.roll(v, -1, 0) - np.roll(u, -1, 1) + 3 * v
            u += du
            v += dv

    assert_as_numpy(mix, *(sample((200, 200), np.int64, seed) for seed in range(2)))
    assert len(regions) == 20


@pytest.mark.parametrize("cells", [37, 1, -5])
def test_a_scatter_wraps_the_columns_of_its_indices(forced, regions, cells):
    @tw.jit
    def deposit(mesh, corner, weight, cells):
        np.add.at(mesh, (corner[:, 0] % cells, (corner[:, 1] + 1) % cells), weight)

    corner = np.random.default_rng(0).integers(-(1 << 40), 1 << 40, (1000, 2))
    assert_as_numpy(deposit, np.zeros((37, 37)), corner, np.arange(1000.0), cells, slack=0)
    assert regions

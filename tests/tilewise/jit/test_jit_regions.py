"""Which parts of a jitted function run as kernels, when they are built again, and what `explain` says."""

import functools
import math
import re

import numpy as np
import pytest
from conftest import need
from same import assert_alike, assert_as_numpy
from support import peak_bytes, sample

import tilewise as tw
from tilewise.jit import prepared
from tilewise.jit.regions import sharing, view_kinds
from tilewise.numpy import rearranging
from tilewise.primitives import ops
from tilewise.primitives.graph import views


@pytest.fixture
def builds(monkeypatch):
    """Grows by one each time that a region is built."""
    noted, build = [], prepared.build_variant
    monkeypatch.setattr(prepared, "build_variant", lambda *args: noted.append(0) or build(*args))
    return noted


def squared(x):
    return x * x


def formula(x, gain):
    y = squared(x) * gain + 1
    for k in range(3):
        y = y + abs(x - k)
    return np.sqrt(y) if gain > 0 else y


def test_statements_helpers_and_a_short_loop_are_one_region(regions):
    assert_as_numpy(tw.jit(formula), sample(100_000), 2.0)
    assert len(regions) == 1


def test_only_what_lives_on_is_stored():
    x, compiled = sample(1 << 20), tw.jit(formula)
    assert peak_bytes(lambda: compiled(x, 2.0)) < 1.1 * x.nbytes


def jacobi(a, b, steps):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.25 * (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2])
        a, b = b, a


def test_time_steps_are_built_once_however_many_there_are(builds, regions):
    compiled, grids = tw.jit(jacobi), [sample((300, 301), np.float64, seed) for seed in range(2)]
    assert_as_numpy(compiled, *grids, 20)
    count = len(builds)
    assert_as_numpy(compiled, *grids, 25)
    assert len(regions) == 45 and len(builds) == count < 5


class Waves:
    def __init__(self, height, speed):
        self.height, self.speed = height, speed

    def damp(self):
        self.speed[1:] -= 0.5 * self.height[1:]
        self.height -= 0.5 * (self.speed + np.roll(self.speed, 1))


@pytest.mark.parametrize("order", "CF")
def test_writes_to_an_objects_arrays_and_the_reads_after_them_are_one_region(regions, order):
    @tw.jit
    def run(height, speed):
        waves = Waves(height, speed)
        for _ in range(20):
            waves.damp()
        return waves.height is height

    assert_as_numpy(run, *(sample((300, 200), np.float64, seed).copy(order) for seed in range(2)), slack=0)
    assert len(regions) == 20


def test_an_object_still_sees_an_update_of_its_attribute(forced):
    class Watched(Waves):
        def __setattr__(self, name, value):
            names.append(name)
            super().__setattr__(name, value)

    names = []
    tw.jit(Waves.damp)(Watched(sample(30), sample(30)))
    assert names == ["height", "speed", "height"]


def test_numbers_offsets_and_shapes_need_no_new_region(builds, regions):
    @tw.jit
    def crop(image, top, left, gain):
        return (image[top : top + 224, left : left + 224].astype("f4") / 255 - image[top, left]) * math.sqrt(
            gain
        )

    for k in range(12):
        assert_as_numpy(crop, sample((400 + k, 500, 3), np.uint8, k), k, 2 * k, k + 0.5)
    assert len(regions) == 12 and len(builds) == 1


def walls(u):
    u[0] = 2 * u[1] - u[2]
    u[:, -1] = u[:, -2]


def mend(x):
    rare = np.isin(x, 20, kind="sort")  # which has no rule, so the mask is one that NumPy has made
    x[rare] = x[rare] * 2 + 1


def sliced_walls(u):
    u[1:, 0] += 2 * u[1:, 1]
    return u * u + u


def test_a_thin_write_leaves_the_rest_of_a_function_to_kernels(regions):
    assert_as_numpy(tw.jit(sliced_walls), sample((600, 600)))
    assert regions


@pytest.mark.parametrize("exponent", [-2.5, -1.5, -0.5, 1.5, 2.5, 7.5])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_power_of_a_half_has_the_special_values_of_pow(forced, regions, exponent, dtype):
    x = np.array([-np.inf, -2, -0.0, 0, 0.3, 1, 2.7, np.inf, np.nan], dtype)
    found = assert_as_numpy(tw.jit(lambda x, exponent: x**exponent), x, exponent)
    assert regions and not np.signbit(found[2])


def scalar_loop(x):
    total = 0.0
    for n in range(len(x)):
        total += x[n, 0] * 2 + x[n, 1]
    return total


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: formula(x, 2.0), 50),
        (lambda x: x + 1, 1 << 20),
        (walls, (600, 600)),
        (mend, 1 << 18),
        (scalar_loop, (9000, 30)),
    ],
)
def test_numpy_runs_what_a_kernel_would_not_speed_up(function, shape, regions):
    assert_as_numpy(tw.jit(function), sample(shape), slack=0)
    assert not regions


def test_a_call_gives_the_same_bits_whatever_came_before():
    def make():
        return tw.jit(lambda x: np.exp(np.sin(x) * 3).sum(-1) / 7)

    rng, fresh, used = np.random.default_rng(0), make(), make()
    inputs = [rng.normal(size=(3, count)) for count in (10, 300, 700, 1000, 1500, 3000, 10_000, 100_000)]
    rising = [fresh(x) for x in inputs]
    assert_alike([used(x) for x in inputs[::-1]][::-1], rising, 0)


class Solver:
    @tw.jit
    def step(self, x, matrix):
        y = squared(x * 2 + 1) - x
        z = y @ matrix
        first = matrix[0, :3] * 2
        return np.tanh(z * 2) + 1, first


def test_explain_tells_by_line_what_ran_where_and_why():
    text = Solver().step.explain(sample((1000, 200)), sample((200, 200)))
    notes = dict(re.findall(r"\d+  (.*)\n((?: {9}.*\n?)+)", text))
    assert text.startswith("2 regions ran as kernels") and f"Solver.step, in {__file__}" in text
    assert "region 1" in notes["y = squared(x * 2 + 1) - x"] and "region 1" in notes["return x * x"]
    assert "NumPy: BLAS does a matrix product" in notes["z = y @ matrix"]
    assert "region 2" in notes["return np.tanh(z * 2) + 1, first"]
    assert "NumPy: its arrays are small" in Solver().step.explain(sample((3, 20)), sample((20, 20)))


def doubled_under_a_flipped_view(x):
    flipped = np.flipud(x)
    x *= 2
    return x * flipped + 1


def test_a_view_whose_rule_gives_a_copy_is_left_to_numpy(forced, monkeypatch):
    def by_reshaping(m):
        return ops.flip(ops.reshape(m, (6, 5)), [0])

    monkeypatch.setitem(rearranging.VIEWS, np.flipud, by_reshaping)
    monkeypatch.setitem(sharing.FUNCTIONS, np.flipud, by_reshaping)
    compiled = tw.jit(doubled_under_a_flipped_view)
    assert_as_numpy(compiled, sample((6, 5)))
    assert "gives a copy" in compiled.explain(sample((6, 5)))


def test_a_view_node_without_a_kind_is_left_to_numpy(forced, monkeypatch):
    monkeypatch.delitem(view_kinds.KINDS, views.Transpose)
    compiled = tw.jit(lambda x: (x * 2).T * x + 1)
    assert_as_numpy(compiled, sample((6, 6)))
    assert "cannot hold the view 'transpose'" in compiled.explain(sample((6, 6)))


def settled(x):
    x = np.tanh(x * 2) + 1
    while x.max() > 1:
        x = x * 0.5 - 0.1
    return x


def test_explain_gives_no_internal_error_as_its_reason_for_a_while_loop():
    text = tw.jit(settled).explain(sample((300, 300)))
    assert "region 1" in text and "KeyError" not in text


def test_explain_looks_into_a_jitted_helper():
    text = tw.jit(lambda x: Solver().step(x, x)).explain(sample((300, 300)))
    assert "BLAS does a matrix product" in text


def repeated(x, counts):
    return np.repeat(x * 2 + 1, counts)


def test_a_long_array_of_counts_is_not_read_item_by_item(forced):
    x, counts = sample(300_000), np.ones(300_000, int)
    compiled = tw.jit(repeated)
    assert_as_numpy(compiled, x, counts)
    assert "more than 16 items" in compiled.explain(x, counts)


TYPES = [*map(str, range(30)), np.float32, np.float64]


def checked_first(x, mode):
    doubled = x * 2 + 1
    wide = next(kind for kind in (np.float16, np.float32, np.float64) if np.dtype(kind).itemsize > 2)
    if x.dtype.type not in TYPES or not all(extent > 0 for extent in x.shape) or any([mode is None]):
        raise ValueError(mode)
    return (doubled * doubled).astype(wide) + 1 if mode.lower().startswith("sq") else abs(doubled) + 1


@pytest.mark.parametrize("mode", ["Square", "other"])
def test_checks_of_the_input_do_not_end_a_region(mode, regions):
    compiled = tw.jit(checked_first)
    assert_as_numpy(compiled, sample(100_000), mode)
    assert len(regions) == 1
    with pytest.raises(ValueError, match=mode):
        compiled(np.ones(100_000, np.int8), mode)


def logged(function):
    @functools.wraps(function)
    def wrapper(x):
        print(end="")
        return function(x)

    return wrapper


@logged
def inner(x):
    return x * x + 2 * x + 1


@logged
def outer(x):
    return inner(x)


def test_two_functions_of_one_decorator_are_not_taken_for_recursion(regions):
    assert_as_numpy(tw.jit(outer), sample(100_000))
    assert len(regions) == 1


def test_a_librarys_function_has_kernels_only_on_large_arrays(regions):
    compiled = tw.jit(need("skimage.color").rgb2gray)
    small, large = (np.ones((side, side, 3), np.uint8) for side in (100, 700))
    assert_as_numpy(compiled, small)
    assert not regions and "runs as it is below" in compiled.explain(small)
    assert_as_numpy(compiled, large, slack=4)
    assert len(regions) == 1

"""A fused function that reads a shape is traced for each one, but its traces share their recipes."""

import random

import numpy as np
import pytest
from harness import assert_same, budget, get, put

import tilewise as tw


def centre(x):
    rows, columns = x.shape
    return x[rows // 4 : -(rows // 4) - 1, columns // 3 :] * 2


def halves(x):
    half = x.shape[1] // 2
    return np.concatenate([-x[:, half:], x[:, :half]], 1) + x[x.shape[0] // 2]


def mirrored_pairs(x):
    rows, columns = x.shape
    return x[: rows // 2 * 2].reshape(rows // 2, 2, columns)[:, :, columns - 2 :: -1].sum(1)


def scaled_by_its_shape(x):
    return x[x.shape[0] % 3 :] * x.shape[1] - len(x)


def branching(x):
    rows, columns = x.shape
    return x[: min(rows, columns)] + 1 if rows % 2 else x[:, rows % 5 :] - 1


@pytest.mark.parametrize("function", [centre, halves, mirrored_pairs, scaled_by_its_shape, branching])
def test_each_shape_gets_its_own_extents_and_indices(quick_engine, function):
    fused, chance = tw.fuse(function), random.Random(0)
    shapes = [(chance.randint(2, 70), chance.randint(5, 90)) for _ in range(budget(quick_engine, 60, 30))]
    for shape in shapes + shapes[::-3]:  # The second calls go by shortcuts.
        x = np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32)
        assert_same(get(fused(put(quick_engine, x, "f32"))), function(x), shape)


def test_a_length_that_sets_a_slice_is_seldom_planned(plannings):
    @tw.fuse
    def rotated(x):
        return np.concatenate([x[len(x) // 2 :], -x[: len(x) // 2]])

    for length in range(200, 300):
        x = np.arange(length, dtype=np.float32)
        assert_same(rotated(x), np.concatenate([x[length // 2 :], -x[: length // 2]]))
    assert len(plannings) < 20

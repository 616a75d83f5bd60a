"""Means, variances and norms keep their bounds from the least subnormal value to the largest finite one."""

import functools
import math
from decimal import Decimal
from fractions import Fraction
from unittest import mock

import numpy as np
import oracle
import pytest
import row_oracle
from harness import assert_all, get, put

import tilewise as tw
from tilewise.primitives.planning.splitting import split
from tilewise.primitives.scalar.phases import phases_of

CPU = tw.engine("cpu")
SPREADS = "mean", "var", "std", "norm"
NORMS = "layer_norm", "rms_norm"
LARGEST = {"f32": float(np.finfo("f4").max), "f64": float(np.finfo("f8").max), "bf16": 2.0**128 - 2.0**120}
LEAST = {"f32": 2.0**-149, "f64": 2.0**-1074, "bf16": 2.0**-133}
SIZES = np.array([1, 2.0**120, 2.0**-100])


@functools.cache
@oracle.quietly
def rows_of(dtype, length):
    """Rows of every size that the type has, shuffled so that those to rescale lie among the others."""
    rng, largest, least = np.random.default_rng(0), LARGEST[dtype], LEAST[dtype]
    top = math.frexp(largest)[1]
    # Squares leave the range around the square roots of its ends, so more of the sizes lie there.
    exponents = [*np.linspace(math.log2(least) + 1, top - 4, 12).astype(int), 0]
    exponents += [sign * top // 2 + shift for sign in (-1, 1) for shift in (-16, -8, -3, 0, 3, 6, 12, 15)]
    rows = [np.ldexp(rng.normal(mean, 1, length), exponent) for exponent in exponents for mean in (0, 5)]
    signs, first = np.resize([1.0, -1.0, -1.0], length), np.arange(length) == 0
    rows += [size * signs for size in (largest, least)]
    rows += [np.full(length, size) for size in (largest, -largest, largest / 3, 1.0, 2.0**-40, least, 0.0)]
    rows += [np.where(first, size, 0.0) for size in (largest, math.sqrt(largest) * 2, least)]
    rows.append(np.where(first, largest * (1 - 2**-7), largest))
    rows.append(np.where(first, math.sqrt(largest) * 2, math.sqrt(least) * 2**25))
    return oracle.convert(rng.permutation(rows), dtype)


def root(fraction):
    return Fraction((Decimal(fraction.numerator) / Decimal(fraction.denominator)).sqrt())


def rounded(fraction):
    return float(fraction) if abs(fraction) <= Fraction(LARGEST["f64"]) else math.inf


@functools.cache
def exact_of(dtype, length, eps):
    """Return each function's results for `rows_of`, from rational arithmetic and roots of 28 digits."""
    found = {name: [] for name in (*SPREADS, *NORMS, "size", "conditioning")}
    for row in rows_of(dtype, length):
        x = list(map(Fraction, row))
        mean, square = sum(x) / length, sum(each * each for each in x) / length
        size, variance = sum(map(abs, x)) / length, square - mean * mean
        values = mean, variance, root(variance), root(square * length), size
        for name, value in zip((*SPREADS, "size"), values, strict=True):
            found[name].append(rounded(value))
        for name, centre, spread in (("rms_norm", 0, square), ("layer_norm", mean, variance)):
            deviation = root(spread + Fraction(eps))
            found[name].append([float((each - centre) / deviation) if deviation else math.nan for each in x])
        found["conditioning"].append(rounded(size / deviation) if variance else 0.0)
    return {name: np.array(values) for name, values in found.items()}


@oracle.quietly
def assert_within_bounds(name, found, dtype, length, eps=0.0):
    """The bounds are the manual's. A subnormal result may be off by two steps of the arithmetic's."""
    every, arithmetic = exact_of(dtype, length, eps), "f64" if dtype == "f64" else "f32"
    exact, unit, levels = every[name], 2.0 ** (-53 if dtype == "f64" else -24), math.log2(length) + 2
    if name == "mean":
        error = (levels + 1) * unit * every["size"]
    elif name in SPREADS:
        error = (1 if name == "norm" else 4) * levels * unit * exact
    else:
        error = (levels + 6) * unit * (abs(exact) + (name == "layer_norm"))
    if name == "layer_norm" and dtype == "bf16":
        error += (levels + 1) * unit * every["conditioning"][:, None]
    right = row_oracle.within(found, exact, error + 2 * LEAST[arithmetic], dtype)
    finite = np.isfinite(found) | ~(abs(exact) <= LARGEST[dtype]) | (name != "mean")
    assert_all(right & finite, (name, dtype, length, eps), found=found, exact=exact)


@tw.fuse
def spreads(x):
    return [tw.reduce(name, x, -1) for name in SPREADS]


def operation(name, src):
    return tw.Normalization(name, src, eps=0) if name in NORMS else tw.Reduction(name, src, 1)


def results_of(x, eps=0.0):
    return dict(zip(SPREADS, spreads(x), strict=True)) | {n: getattr(tw, n)(x, eps=eps) for n in NORMS}


def test_a_norm_of_large_values_is_not_zero_and_a_deviation_of_small_ones_is_not():
    x = np.float32([3e19, -3e19, 3e19, -3e19])
    np.testing.assert_allclose([tw.rms_norm(x), tw.layer_norm(x)], [[1, -1, 1, -1]] * 2, rtol=2e-7)
    np.testing.assert_allclose(
        tw.reduce("std", np.float32([1e-25, -2e-25, 4e-25])), 6**0.5 * 1e-25, rtol=2e-7
    )


@pytest.mark.parametrize(("dtype", "length"), [("f32", 300), ("bf16", 40), ("f64", 3)])
def test_the_bounds_hold_over_the_whole_range(engine, dtype, length):
    x = put(engine, rows_of(dtype, length), dtype)
    for name, found in results_of(x).items():
        assert_within_bounds(name, get(found), dtype, length)
    for eps in (2.0**-17, LEAST[dtype] * 2**10, LARGEST[dtype]):
        for name in NORMS:
            assert_within_bounds(name, get(getattr(tw, name)(x, eps=eps)), dtype, length, eps)


@pytest.mark.parametrize("name", ["mean", "std", "layer_norm"])
@pytest.mark.parametrize("way", ["columns", "pieces"])
def test_a_rescaled_row_has_the_same_bits_however_it_lies(engine, way, name):
    rows, own = rows_of("f32", 300), engine.piece_length
    expected = get(results_of(put(CPU, rows, "f32"))[name])[:-1]

    def piece_length(program, found):
        return 64 if way == "pieces" and found.length > 64 else own(program, found)

    # Descriptors are planned afresh, where an array function would replay the plan for whole rows.
    x = put(engine, rows[:-1], "f32", "ba" if way == "columns" else "ab")
    op = operation(name, x.desc)
    found = engine.create_memory(op.dst)
    with mock.patch.object(engine, "piece_length", piece_length):
        engine.primitive_desc(op).create().execute(x, dst=found)
    np.testing.assert_array_equal(get(found), expected)


def test_threads_change_no_bit_of_a_rescaled_row():
    x = np.tile(rows_of("f32", 300).astype(np.float32), (40, 1))
    try:
        for threads in (1, 3):
            tw.set_num_threads(threads)
            for name, found in results_of(x).items():
                alone = get(results_of(put(CPU, rows_of("f32", 300), "f32"))[name])
                np.testing.assert_array_equal(found, np.concatenate([alone] * 40))
    finally:
        tw.set_num_threads(None)


def test_the_reference_rescales_too():
    x = put(CPU, rows_of("f64", 3), "f64")
    for name in (*SPREADS, *NORMS):
        op = operation(name, x.desc)
        found = CPU.create_memory(op.dst)
        list(CPU.primitive_descs(op))[-1].create().execute(x, dst=found)
        assert_within_bounds(name, get(found), "f64", 3)


def test_each_block_is_rescaled_by_itself():
    rows = rows_of("f32", 300)
    blocks = rows.reshape(-1, 2, 15, 20).transpose(0, 2, 1, 3).reshape(-1, 40).astype(np.float32)
    found = tw.reduce("std", blocks, block=(15, 20)).ravel()
    assert_within_bounds("std", found.astype(float), "f32", 300)


def long_rows(engine, length):
    """One row at three sizes. Scaling by a power of two changes no other bit of a result."""
    row = np.random.default_rng(0).normal(3, 1, length).astype(np.float32)
    return row.astype(float), put(engine, np.outer(SIZES, row), "f32")


def test_rows_long_enough_to_be_split(engine):
    row, x = long_rows(engine, 600_008)
    deviations = get(tw.reduce("std", x, 1))
    np.testing.assert_allclose(deviations[0], row.std(), rtol=1e-6)
    assert deviations.tolist() == (deviations[0] * SIZES).tolist()


def test_rows_that_a_gpu_cannot_hold_are_normalised_in_place(engine):
    row, x = long_rows(engine, 20_000)
    normal = get(tw.layer_norm(x, eps=0, out=x))
    np.testing.assert_allclose(normal[0], (row - row.mean()) / row.std(), atol=1e-6)
    assert (normal == normal[0]).all()


def test_what_is_not_finite_still_spoils_its_row_alone(engine):
    rows = [[np.inf, 1, 2], [-np.inf, np.inf, 0], [np.nan, 0, 0], [1, 2, 3]]
    found = {name: get(x) for name, x in results_of(put(engine, rows, "f64")).items()}
    np.testing.assert_equal(found["mean"], [np.inf, np.nan, np.nan, 2])
    np.testing.assert_equal(found["var"], [np.nan, np.nan, np.nan, 2 / 3])
    np.testing.assert_equal(found["norm"], [np.inf, np.inf, np.nan, math.sqrt(14)])
    assert np.isnan(found["layer_norm"]).tolist() == [[True] * 3] * 3 + [[False] * 3]
    np.testing.assert_equal(found["rms_norm"][0], [np.nan, 0, 0])


def test_a_later_kernel_applies_the_scale_that_an_earlier_one_found():
    grouped = tw.fuse(lambda x: tw.reduce("absmax", tw.layer_norm(x), block=(2,)))
    x = np.float32([[3e38, -3e38, 3e38, -3e38], [100, -100, 100, -100]])
    assert len(grouped.compile(x).kernels) == 2
    np.testing.assert_allclose(grouped(x), 1, rtol=2e-7)


def passes_of(plan):
    return [phases_of(program).passes for stage in plan.stages for program, _ in stage.reduce_tasks]


@pytest.mark.parametrize(
    ("name", "usual"), [("mean", 1), ("var", 1), ("std", 1), *zip(NORMS, (3, 2), strict=True)]
)
def test_an_ordinary_row_takes_no_further_pass(name, usual):
    for dtype in ("f32", "f16"):
        op = operation(name, tw.MemoryDesc((8, 4096), dtype))
        (passes,) = passes_of(op.plan)
        assert sum(not phase.guards for phase in passes) == usual
        assert any(phase.guards for phase in passes) == (dtype == "f32")
        in_pieces = split(op.plan, lambda program, rows: 256 if rows.length > 256 else None)
        unguarded = sum(not phase.guards for passes in passes_of(in_pieces) for phase in passes)
        assert unguarded == 2 * usual - (name in NORMS)

"""Values on which conversions and functions go wrong, and a way to run them without compiling."""

import numpy as np
import oracle
from harness import (
    Arena,
    assert_same,
    dense,
)
from oracle import FLOATS, INTEGERS, TYPES

import tilewise as tw

SMALL = [dtype for dtype in TYPES if oracle.bits_of(dtype) <= 16]
NARROW_FLOATS = [dtype for dtype in SMALL if dtype in FLOATS]
WHOLE = [*INTEGERS, "bool"]
SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0, 2.5]


def every_code(dtype):
    return np.arange(2 if dtype == "bool" else 1 << oracle.bits_of(dtype)).astype(oracle.code_type(dtype))


def random_codes(dtype, count):
    return np.random.default_rng(0).integers(0, 1 << oracle.bits_of(dtype), count, oracle.code_type(dtype))


@oracle.quietly
def with_neighbours(values, real):
    values = np.asarray(values, float).astype(FLOATS[real].numpy)
    around = [values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)]
    return np.concatenate([*around, *map(np.negative, around)]).astype(float)


def edges(dtype):
    if dtype in FLOATS:
        powers = [2.0**n for n in (3, 4, 7, 8, 15, 16, 23, 24, 31, 32, 52, 53, 63, 64, 127, -126, -149)]
        near = [*SPECIALS, 1.5, *(power + step for power in powers for step in (0, -0.5, -1, -1.5, 0.5))]
        extremes = [FLOATS[dtype].largest, float(oracle.ulp(np.array(0.0), dtype))]
        return oracle.convert(with_neighbours([*near, *extremes], "f64" if dtype == "f64" else "f32"), dtype)
    low, high = oracle.limits(dtype)
    powers = [(1 << n) + step for n in (3, 7, 8, 15, 16, 24, 31, 32, 53, 63) for step in (-1, 0, 1)]
    near = {0, 1, 2, 3, 5, 62, 63, 64, 65, 3037000499, 3037000500, high // 3, high - 1, high, *powers}
    return np.array(sorted(n for n in near | {-n for n in near} if low <= n <= high), object)


def all_pairs(a, b):
    return [np.repeat(a, len(b)), np.tile(b, len(a))]


def sweep(real, count):
    """Bit patterns spread over the whole type, and many more where the functions bend or overflow."""
    rng = np.random.default_rng(1)
    reach = 110 if real == "f32" else 760
    parts = [
        rng.normal(0, 3, count),
        rng.uniform(-reach, reach, count // 2),
        1 + rng.normal(0, 0.1, count // 4),
    ]
    parts += [oracle.decode(random_codes(real, count), real), edges(real), np.arange(-60, 60) / 2]
    limits = np.log([FLOATS[real].largest, 2.0 ** FLOATS[real].least_exponent])
    return oracle.convert(np.concatenate([*parts, with_neighbours(limits, real)]), real)


def check(pd, operands, expected, signed_zeros=False):
    """Run one implementation on (values, type) operands."""
    dst = dense(pd.dst_desc.shape, str(pd.dst_desc.dtype))
    arena = Arena([dense(values.shape, dtype, values=values) for values, dtype in operands], dst)
    inputs = {f"operand {n}": values for n, (values, _) in enumerate(operands)}
    assert_same(oracle.decode(arena.run(pd), dst.dtype), expected, arena.describe(pd), signed_zeros, **inputs)


def interpreter(op):
    """The implementation that evaluates the engines' shared expressions without compiling them."""
    return list(tw.engine("cpu").primitive_descs(op))[-1]

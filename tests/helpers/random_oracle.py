"""Philox 4x32-10 in NumPy, and dropout and stochastic rounding by their definitions, in exact fractions."""

import math
from fractions import Fraction

import numpy as np

# name: (bits of precision, the exponent of the least step)
STEPS = {
    "f64": (53, -1074),
    "f32": (24, -149),
    "bf16": (8, -133),
    "f16": (11, -24),
    "f8_e5m2": (3, -16),
    "f8_e4m3": (4, -9),
    "f4_e2m1": (2, -1),
    "e8m0": (1, -127),
}


def philox(counters, key):
    """The blocks for an array of counters, whose last axis has four words."""
    state, key = np.array(counters, np.uint32), np.array(key, np.uint32)
    for _ in range(10):
        products = state[..., ::2] * np.array([0xD2511F53, 0xCD9E8D57], np.uint64)
        mixed = np.ascontiguousarray(products).view(np.uint32)[..., ::-1].copy()
        mixed[..., ::2] ^= state[..., 1::2] ^ key
        state, key = mixed, key + np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
    return state


def words_at(seed, indices):
    indices = np.asarray(indices, np.uint64)
    flat = indices.ravel()
    counters = np.stack([flat // 4, np.zeros_like(flat)], axis=-1).view(np.uint32)
    blocks = philox(counters, np.array([seed % 2**64], np.uint64).view(np.uint32))
    return blocks[np.arange(flat.size), flat % 4].reshape(indices.shape)


def words(seed, shape):
    return words_at(seed, np.arange(math.prod(shape)).reshape(shape))


def dropout(x, p, seed):
    """For f32 or f64."""
    if p == 1:
        return np.zeros_like(x)
    with np.errstate(over="ignore"):
        scaled = x * x.dtype.type(1 / (1 - p))
    return np.where(words(seed, x.shape) < round(p * 2**32), x.dtype.type(0), scaled)


def neighbour(number, dtype, word):
    """The neighbour that a Python number rounds to, in a type without an upper limit."""
    if not math.isfinite(number) or number == 0 or (dtype == "e8m0" and number < 2.0**-127):
        return float(number)
    magnitude, step = abs(Fraction(number)), Fraction(1)
    if dtype in STEPS:
        precision, least = STEPS[dtype]
        length = magnitude.numerator.bit_length() - magnitude.denominator.bit_length() + 1
        step = Fraction(2) ** max(length - precision, least)
    rounded = math.floor(magnitude / step + Fraction(word, 2**32)) * step
    return math.copysign(rounded if rounded < 2**1024 else math.inf, number)


def rounded(values, dtype, seed):
    """The neighbour of each element of an array, as f64."""
    pairs = zip(values.ravel().tolist(), words(seed, values.shape).ravel().tolist(), strict=True)
    return np.array([neighbour(number, dtype, word) for number, word in pairs]).reshape(values.shape)

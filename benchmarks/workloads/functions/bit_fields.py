"""Functions of sensor words and bit fields, and their arguments."""

from typing import NamedTuple

import numpy as np

from .arguments import call_with, grid, odd, random_bytes

CLOUD, SHADOW, SNOW = 1 << 3, 1 << 4, 1 << 5


class Samples(NamedTuple):
    channel: np.ndarray
    counts: np.ndarray
    overrange: np.ndarray


def decode_adc_words(words):
    """Bits 0 to 23 hold a two's complement sample, 24 to 27 the channel, and 31 the overrange flag."""
    counts = (words & 0xFFFFFF).astype(np.int32)
    counts[counts >= 1 << 23] -= 1 << 24
    channel = ((words >> 24) & 0xF).astype(np.uint8)
    return Samples(channel, counts, (words >> 31).astype(bool))


def unpack_12bit(data):
    """Two pixels from every three bytes."""
    first, middle, last = data.reshape(-1, 3).astype(np.uint16).T
    pixels = np.empty(2 * len(first), dtype=np.uint16)
    pixels[0::2] = (first << 4) | (middle >> 4)
    pixels[1::2] = ((middle & 0x0F) << 8) | last
    return pixels


def clear_sky(qa, mask_snow=False):
    """The usable pixels of a Landsat quality band, and their share of the scene."""
    flags = CLOUD | SHADOW
    if mask_snow:
        flags |= SNOW
    confidence = np.right_shift(qa, 8) & 0b11
    clear = np.logical_and(np.bitwise_and(qa, flags) == 0, confidence < 2)
    return clear, np.count_nonzero(clear) / clear.size


def hash_bucket(ids, buckets, seed=0):
    """The SplitMix64 finaliser."""
    z = ids.astype(np.uint64) + np.uint64(seed)
    z ^= z >> np.uint64(30)
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> np.uint64(27)
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return (z % np.uint64(buckets)).astype(np.int64)


CASES = [
    (decode_adc_words, lambda rng, n: call_with(rng.integers(0, 2**32, odd(n), np.uint32))),
    (unpack_12bit, lambda rng, n: call_with(random_bytes(rng, 3 * odd(n / 3)))),
    (clear_sky, lambda rng, n: call_with(rng.integers(0, 2**16, grid(n), np.uint16), mask_snow=True)),
    (hash_bucket, lambda rng, n: call_with(rng.integers(0, 10**12, odd(n)), 100_003, seed=42)),
]

"""Helpers that make the arguments of the functions."""

import math

import numpy as np


def call_with(*args, **kwargs):
    """Return the arguments of a call, as `(args, kwargs)`."""
    return args, kwargs


def odd(n):
    return int(n) | 1


def grid(n):
    """Odd extents, a little wider than high."""
    height = odd(math.sqrt(n * 0.75))
    return height, odd(n / height)


def random_f32(rng, low, high, shape):
    return rng.uniform(low, high, shape).astype(np.float32)


def random_bytes(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)

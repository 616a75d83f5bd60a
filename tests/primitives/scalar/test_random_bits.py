"""Philox, and stochastic rounding for chosen random words, on the evaluator that needs no compiler."""

import numpy as np
import oracle
import pytest
import random_oracle
from harness import assert_same

from tilewise.engines.cpu.array_evaluators import ArrayEvaluator
from tilewise.memory.dtypes import data_type
from tilewise.primitives.scalar.elements import stored
from tilewise.primitives.scalar.expression import Value
from tilewise.primitives.scalar.philox import philox
from tilewise.primitives.scalar.stochastic import round_stochastically

# The lines for philox4x32 with 10 rounds in Random123's tests/kat_vectors: the counter, the key, the block.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


def value_of(array):
    return Value(ArrayEvaluator(), f"i{8 * array.itemsize}", array)


@pytest.mark.parametrize("line", KNOWN_ANSWERS)
def test_philox_gives_the_published_vectors(line):
    words = [int(word, 16) for word in line.split()]
    assert random_oracle.philox(words[:4], words[4:6]).tolist() == words[6:]
    for register, ignored in ((np.uint32, 0), (np.uint64, 0xDEADBEEF << 32)):
        given = [value_of(np.array([word | ignored], register)) for word in words[:6]]
        assert [int(word.ref[0]) % 2**32 for word in philox(given[:4], given[4:])] == words[6:]


def rounded(codes, source, target, words):
    with np.errstate(all="ignore"):
        element = round_stochastically(
            stored(value_of(codes), data_type(source)), data_type(target), value_of(words)
        )
    return oracle.decode(element.bits.ref, target)


def codes_to_round(source, target, rng):
    """Random bit patterns, and numbers in and around the target's range."""
    codes = rng.integers(0, 2 ** oracle.bits_of(source), 150, oracle.code_type(source))
    if source not in oracle.FLOATS:
        shifted = codes >> rng.integers(0, oracle.bits_of(source), codes.size).astype(codes.dtype)
        ends = oracle.encode([*oracle.limits(source), 0, oracle.limits(source)[1] >> 1], source)
        return np.concatenate([codes, shifted, ends])
    least, largest = 1.0, 2.0 ** oracle.bits_of(target)
    if target in oracle.FLOATS:
        least, largest = 2.0 ** random_oracle.STEPS[target][1], oracle.FLOATS[target].largest
    with np.errstate(all="ignore"):
        factors = rng.uniform(-1, 1, 40)
        near = [factors * least, factors * least * 9, factors * 5, (1 + factors / 200) * largest]
        special = [0, -0.0, np.inf, -np.inf, np.nan, -np.nan, largest, -largest, least, least * 2.0**-40]
    return np.concatenate([codes, oracle.encode(np.concatenate([*near, special]), source)])


@pytest.mark.parametrize("source", ["f64", "f32", "bf16", "f16", "s64", "u64", "s32", "u32", "s16"])
@oracle.quietly
def test_rounding_follows_its_definition(source):
    rng = np.random.default_rng(0)
    targets = [*oracle.FLOATS, *(oracle.INTEGERS if source in oracle.FLOATS else ())]
    for target in targets:
        codes = np.tile(codes_to_round(source, target, rng), 3)
        words = rng.integers(0, 2**32, (3, codes.size // 3), np.uint32)
        words[1], words[2] = 0, 2**32 - 1
        values, words = oracle.decode(codes, source), words.ravel()
        neighbours = oracle.each(random_oracle.neighbour, values, target, words.astype(object)).astype(float)
        found = rounded(codes, source, target, words)
        assert_same(found, oracle.convert(neighbours, target), target, True, values=values, words=words)


@pytest.mark.parametrize(
    "target", ["bf16", "f16", "f8_e5m2", "f8_e4m3", "f4_e2m1", "e8m0", "s16", "u8", "s4"]
)
def test_every_representable_value_is_kept(target):
    values = oracle.decode(np.arange(2 ** oracle.bits_of(target)).astype(oracle.code_type(target)), target)
    for source in ("f32", "f64"):
        for word in (0, 2**32 - 1):
            words = np.full(values.size, word, np.uint32)
            assert_same(rounded(oracle.encode(values, source), source, target, words), values, "", True)


@pytest.mark.parametrize("target", ["bf16", "f16", "f8_e5m2", "f8_e4m3", "f4_e2m1", "e8m0", "s8"])
def test_the_mean_over_all_words_is_the_number(target):
    """These numbers have fractions of under 16 bits, so evenly spaced words stand for all."""
    words = np.arange(2**16, dtype=np.uint32) << 16
    tiny = 2.0 ** random_oracle.STEPS.get(target, (0, 0))[1]
    for number in (
        1 + 1235 * 2.0**-15,
        5.3125 + 2.0**-13,
        tiny * 1.375,
        *(() if target == "e8m0" else (-tiny / 64,)),
    ):
        codes = oracle.encode(np.full(words.size, number), "f32")
        assert rounded(codes, "f32", target, words).astype(float).mean() == number

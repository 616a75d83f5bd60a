"""Philox 4x32-10, the counter-based generator that all random bits come from.

It is from Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3" (2011). One call turns
a counter and a key into a *block* of four 32-bit *words*. The element with the row-major index `i` gets word
`i % 4` of the block whose counter is `i // 4`, under the key that is the seed.

A word lies in an i32, or in the low half of an i64 whose upper half is ignored. The second form suits the
vector units, which multiply only the low halves of 64-bit lanes.
"""

from __future__ import annotations

from collections.abc import Sequence

from .expression import Value, select

BLOCK_WORDS = 4
_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85
_LOW_32_BITS = 0xFFFFFFFF


def _multiply(word: Value, multiplier: int) -> tuple[Value, Value]:
    """Return the high word and the low word of a product."""
    if word.type == "i32":
        product = word.builder.apply("mulwide", "i64", (word, word.like(multiplier)))
    else:
        product = (word & _LOW_32_BITS) * multiplier
    return (product >> 32).resized(word.type), product.resized(word.type)


def philox(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Return the block for a counter of four words and a key of two."""
    words = list(counter)
    for number in range(_ROUNDS):
        first_key, second_key = (
            word + number * step for word, step in zip(key, _KEY_INCREMENTS, strict=True)
        )
        first_high, first_low = _multiply(words[0], _MULTIPLIERS[0])
        second_high, second_low = _multiply(words[2], _MULTIPLIERS[1])
        words = [
            second_high ^ words[1] ^ first_key,
            second_low,
            first_high ^ words[3] ^ second_key,
            first_low,
        ]
    return words


def random_block(seed: Value, number: Value, register: str) -> list[Value]:
    """Return the block with an i64 number under an i64 seed, as words in the given type of register."""

    def low_and_high(value: Value) -> list[Value]:
        return [value.resized(register), (value >> 32).resized(register)]

    key = low_and_high(seed)
    zero = key[0].like(0)
    return philox([*low_and_high(number), zero, zero], key)


def pick_word(block: Sequence[Value], index: Value) -> Value:
    """Return the word of a block that belongs to the element with this index."""
    is_even, in_first_pair = (index & 1).eq(0), (index & 2).eq(0)
    return select(in_first_pair, select(is_even, block[0], block[1]), select(is_even, block[2], block[3]))


def random_word(seed: Value, index: Value) -> Value:
    """Return the i32 of random bits for an element's i64 index. The i64 seed must not vary within a kernel.

    This is the basic operation `random`, so that an engine can compute one block for four neighbouring lanes.
    """
    return seed.builder.apply("random", "i32", (seed, index))


def expand_random(seed: Value, index: Value) -> Value:
    """Compute `random` from a whole block. A compiler may find that several indices have the same one."""
    return pick_word(random_block(seed, index // BLOCK_WORDS, "i32"), index)

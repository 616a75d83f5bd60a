"""Computes the basic operation `random` on vectors, with one block of Philox for every four elements.

The ten rounds of a block wait for each other, so the processor is busy only if it has several registers of
blocks at once. That is more than one vector of elements needs. So a subroutine computes a *batch* of
consecutive words into the stack frame, from which the next few vectors load theirs, at any alignment.

That serves where the lanes' indices are consecutive, as they are along the last axis. Strides are run-time
values, so the kernel tests the indices themselves. For any others, it computes a block for each lane.
"""

from __future__ import annotations

import functools

from ....primitives.scalar.expression import Value
from ....primitives.scalar.philox import BLOCK_WORDS, expand_random, pick_word, random_block
from ...codegen.llvm import LlvmBuilder, Variable, typed

_REGISTERS_OF_BLOCKS = 4  # that are computed side by side
_BATCH_WORDS = 256  # A longer batch would waste more where the indices jump.
_NO_INDEX = -(1 << 62)  # lies far from every index


def random_words(code: LlvmBuilder, vector_bytes: int, seed: Value, index: Value) -> Value:
    """Return the random word of each lane's index. The seed is taken from the first lane."""
    if code.lanes == 1:
        return expand_random(seed, index)
    seed, first = code.extract_lane(seed, 0), code.extract_lane(index, 0)
    is_elsewhere = ~(index - code.splat(first)).eq(code.vector_literal(range(code.lanes), "i64"))
    are_consecutive = code.scalars.bitcast_from(is_elsewhere, f"i{code.lanes}").eq(0)
    words = Variable(code, code.undefined_vector("i32"))
    with code.when(are_consecutive):
        words.set(_words_from_batch(code, vector_bytes, seed, first))
    with code.when(~are_consecutive):
        words.set(code.call_subroutine("random_lanes", _words_lane_by_lane, "i32", code.splat(seed), index))
    return words.get()


def _words_lane_by_lane(code: LlvmBuilder, seed: Value, index: Value) -> Value:
    return pick_word(random_block(seed, index // BLOCK_WORDS, "i64"), index).resized("i32")


def _words_from_batch(code: LlvmBuilder, vector_bytes: int, seed: Value, first: Value) -> Value:
    """Return the words from the index `first` on, having computed a new batch if the last one lacks any."""
    scalars = code.scalars
    block_count = _REGISTERS_OF_BLOCKS * vector_bytes // 8
    length = max(_BATCH_WORDS, 4 * code.lanes)
    batch = Value(scalars, "ptr", code.stack(f"[{length} x i32]", vector_bytes))
    start = Variable(scalars, scalars.number(_NO_INDEX), on_entry=True)  # the index of the batch's first word
    with code.when(~(first - start.get()).ult(length - code.lanes + 1)):
        fill = functools.partial(_fill_batch, block_count, length)
        start.set(scalars.call_subroutine(f"random_batch_{length}", fill, "i64", batch, seed, first))
    pointer = _word_pointer(batch, first - start.get())
    return code.assign("i32", f"load {code.llvm_type('i32')}, {pointer}, align 4")


def _word_pointer(batch: Value, offset: Value) -> str:
    assert isinstance(batch.builder, LlvmBuilder)
    return typed(batch.builder.assign("ptr", f"getelementptr i32, {typed(batch)}, {typed(offset)}"))


def _fill_batch(count: int, length: int, code: LlvmBuilder, batch: Value, seed: Value, first: Value) -> Value:
    """Store `length` words, `count` blocks at a time, from the block that has the index `first`.

    Return the index of the first word that is stored.
    """
    blocks, words = code.vectors(count), code.vectors(count * BLOCK_WORDS)
    start = first & -BLOCK_WORDS
    with code.loop(0, code.number(length), words.lanes) as offset:
        block = random_block(blocks.splat(seed), blocks.ramp((start + offset) // BLOCK_WORDS, 1), "i64")
        pairs = [code.shuffle(block[w], block[w + 1], range(2 * count)) for w in (0, 2)]
        # In the i32 lanes of both pairs, word w of block b is at 2 * (w * count + b).
        picks = [2 * (w * count + b) for b in range(count) for w in range(BLOCK_WORDS)]
        in_order = code.shuffle(
            words.bitcast_from(pairs[0], "i32"), words.bitcast_from(pairs[1], "i32"), picks
        )
        code.line(f"store {typed(in_order)}, {_word_pointer(batch, offset)}, align 4")
    return start

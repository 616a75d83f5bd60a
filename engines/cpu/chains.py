"""Launches a chain of stages on NumPy arrays, with as little Python as possible between the stages."""

from __future__ import annotations

import operator
from collections.abc import Callable

from ...memory.cpython import address_of
from ...memory.host import host_bytes
from ..executable import Chain
from ..streams import Stream
from .kernels.code import CACHE_LINE
from .launcher import CpuLauncher, raise_out_of_memory
from .runtime.recycling import MIN_RECYCLED_BYTES


def _place_temporaries(chain: Chain) -> tuple[dict[int, int], int]:
    """Return the offset of each temporary in one block of memory, and the bytes of that block.

    A temporary takes the place of a dead one of its own size, which is likely to be in the cache.
    """
    offsets: dict[int, int] = {}
    sizes: dict[int, int] = {}
    free_offsets: dict[int, list[int]] = {}  # by size
    end = 0
    for link in chain.links:
        for arg, nbytes in link.to_allocate:
            sizes[arg] = nbytes
            if free_offsets.get(nbytes):
                offsets[arg] = free_offsets[nbytes].pop()
            else:
                offsets[arg] = end
                end += (nbytes // CACHE_LINE + 1) * CACHE_LINE
        for arg in link.to_free:
            free_offsets.setdefault(sizes[arg], []).append(offsets[arg])
    return offsets, end


def chain_on_arrays(chain: Chain, stream: Stream) -> Callable[..., None] | None:
    """Return a chain's launch as `Backend.on_arrays` does, or None if a stage takes only addresses."""
    stages = []
    for launcher, args, _, _ in chain.links:
        if type(launcher) is not CpuLauncher:
            return None
        stages.append((launcher.native_call(stream), args))
    offsets, block_bytes = _place_temporaries(chain)
    # An `itemgetter` of one index gives no tuple.
    steps = [(call, operator.itemgetter(*args)) for call, args in stages if call and len(args) > 1]
    if len(steps) < len(stages) or block_bytes >= MIN_RECYCLED_BYTES:
        return lambda *words: chain.launch(words, stream)

    def launch(*arguments: object) -> None:
        words = list(arguments)
        if offsets:
            block = host_bytes(block_bytes)
            start = address_of(block)
            for arg, offset in offsets.items():
                words[arg] = start + offset
        for call, pick_words in steps:
            if call(*pick_words(words)):
                raise_out_of_memory()

    return launch

"""oneDNN's layout tags, parsed rather than listed.

A tag names the dimensions in the order in which they lie in memory, outermost first. A capital letter is a
dimension that is cut into blocks, and the blocks follow as a size and a letter. So in "nChw16c" the channels
are in blocks of 16, and the position within a block varies fastest. "aBcd16b" is the same layout.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from .errors import InvalidArguments

MAX_RANK = 12
MAX_BLOCKS = 12
LETTERS = "abcdefghijkl"

# Each spelling gives its letters in logical order: in "nhwc", n is dimension 0 and c is dimension 1.
_SPELLINGS = [
    *(LETTERS[:rank] for rank in range(MAX_RANK + 1)),
    *(head + space for head in ("nc", "c", "oi", "goi") for space in ("", "w", "hw", "dhw")),
    *("x", "hw", "tn", "tnc", "ldnc", "ldio", "ldgo", "ldigo"),
]
# The spelling for each set of letters. Of two with the same letters, the earlier is taken.
_LOGICAL_ORDER = {"".join(sorted(spelling)): spelling for spelling in reversed(_SPELLINGS)}
_GRAMMAR = re.compile(r"([a-zA-Z]*)((?:[1-9][0-9]{0,8}[a-z])*)")  # the dimensions, and then the blocks


class Layout(NamedTuple):
    """A layout is an order of dimensions and the (dimension, size) blocks inside them, outermost first."""

    order: tuple[int, ...]
    blocks: tuple[tuple[int, int], ...] = ()

    @property
    def tag(self) -> str:
        """The tag in the letters a to l, such as "aBcd16b"."""
        blocked = {dim for dim, _ in self.blocks}
        outer = "".join(LETTERS[dim].upper() if dim in blocked else LETTERS[dim] for dim in self.order)
        return outer + "".join(f"{size}{LETTERS[dim]}" for dim, size in self.blocks)


def row_major(rank: int) -> Layout:
    return Layout(tuple(range(rank)))


def parse_layout(tag: str, rank: int) -> Layout:
    """Return the layout that `tag` gives a tensor of `rank` dimensions.

    >>> parse_layout("nChw16c", 4)
    Layout(order=(0, 1, 2, 3), blocks=((1, 16),))
    """
    if not isinstance(tag, str):
        raise InvalidArguments(f"a layout is a tag such as 'nhwc' or 'aBcd16b', not {tag!r}")
    layout = _parse(tag)
    if len(layout.order) != rank:
        raise InvalidArguments(f"layout {tag!r} has {len(layout.order)} dimensions, the shape has {rank}")
    return layout


@functools.lru_cache(maxsize=1024)
def _parse(tag: str) -> Layout:
    match = _GRAMMAR.fullmatch(tag)
    logical = _LOGICAL_ORDER.get("".join(sorted(match[1].lower()))) if match else None
    if match is None or logical is None:
        raise InvalidArguments(
            f"unknown layout {tag!r}: a tag names each dimension once, outermost first, and then "
            "its blocks, as in 'acdb', 'nhwc' or 'nChw16c'"
        )
    dimensions = match[1]
    blocks = re.findall(r"([0-9]+)([a-z])", match[2])
    if {letter for _, letter in blocks} != {letter.lower() for letter in dimensions if letter.isupper()}:
        raise InvalidArguments(f"in layout {tag!r}, the capital letters must be those that have a block")
    if len(blocks) > MAX_BLOCKS:
        raise InvalidArguments(f"layout {tag!r} has more than {MAX_BLOCKS} blocks")
    return Layout(
        tuple(logical.index(letter) for letter in dimensions.lower()),
        tuple((logical.index(letter), int(size)) for size, letter in blocks if size != "1"),
    )

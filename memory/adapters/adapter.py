"""The base class of adapters. An adapter is what Tilewise knows of one array library.

Inspecting an array gives, besides its shape, its strides and its address:

- its *kind*: a hashable value for all that stays when only sizes change, such as its type and its device;
- its *holder*: the object that keeps the address valid during the call, which is often the array itself.

Only the adapter that gave a kind or a holder knows what is in it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..desc import MemoryDesc
from ..dlpack import Device
from ..storage import Memory

ForeignArray = Any  # an array of the adapter's library
ArrayKind = Any
Holder = Any
# The kind, the shape, the strides in the library's own units, the address of element 0, and the holder.
Inspected = tuple[ArrayKind, tuple[int, ...], tuple[int, ...], int, Holder]
Allocator = Callable[[], tuple[ForeignArray, int]]  # gives a new array and its address


class CallerStream(NamedTuple):
    """A CUDA stream that belongs to the caller's library."""

    handle: int
    # Whether the handle names this one stream, on every thread, for as long as `owner` is kept.
    lasts: bool = True
    owner: Any = None


DEFAULT_STREAM = CallerStream(0)


class Adapter:
    """An adapter reads the arrays of one library, and makes new ones."""

    # Whether the library reuses an array's memory only after the work on its current stream.
    stream_ordered = True

    # These are lines of Python for a shortcut, in which `#` is replaced by the number of the array `v#`. Its
    # class has been checked. A line returns None to leave the call to the general path.
    # What runs once in a call, before `inline` for the first of this library's arrays:
    inline_before = ""
    # What `inspect` does. It checks the kind, and sets `shape#`, `strides#` and the address `w#`:
    inline = """
        found_kind, shape#, strides#, w#, holder# = inspect#(v#)
        if found_kind != kind#: return None"""
    # What `claim` does, for an output:
    inline_claim = "claim#(holder#)"
    # What runs once the prepared call is known, when `high#` is the distance to the end of the last element:
    inline_after = ""

    def inline_names(self, kind: ArrayKind) -> dict[str, object]:
        """Return the globals that the inline lines use, for an array of this kind."""
        return {"inspect#": self.inspect, "claim#": self.claim, "kind#": kind}

    def inspect(self, array: ForeignArray) -> Inspected:
        """Return an array's kind, shape, strides, address and holder, or raise if it cannot be used."""
        raise NotImplementedError

    def inspector(self, array: ForeignArray) -> Callable[[ForeignArray], Inspected]:
        """Return `inspect` for one call's arrays of this class. It may skip checks that they share."""
        return self.inspect

    def describe(
        self, kind: ArrayKind, shape: Sequence[int], strides: Sequence[int]
    ) -> tuple[MemoryDesc, Any]:
        """Return the descriptor of an array that was inspected, and its device or engine."""
        raise NotImplementedError

    def claim(self, holder: Holder) -> None:
        """Tell the library that an array is about to be written, or raise if it must not be."""

    def is_readonly(self, holder: Holder) -> bool:
        return False

    def retain(self, holder: Holder) -> Holder:
        """Return what keeps the address valid beyond this call, for borrowed memory or a bound primitive."""
        return holder

    def lease(self, holder: Holder) -> Any:
        """Return what `verify` needs to check a retained array, or None if its bytes can never move."""
        return None

    def verify(self, leases: Sequence[Any]) -> None:
        """Raise if the retained addresses of some leases cannot be used at present."""

    def allocator(self, desc: MemoryDesc, device: Device) -> Allocator | None:
        """Return a function that allocates a result, or None if the engine does so, for `adopt` to take."""
        return None

    def adopt(self, memory: Memory, like: ForeignArray) -> ForeignArray:
        """Return `memory` as an array of the same library as `like`, if that can take it."""
        return memory

    def current_stream(self, index: int, holder: Holder = None) -> CallerStream:
        """Return the stream that the caller is working on, on GPU `index`."""
        return DEFAULT_STREAM

    def as_stream(self, stream: Any, index: int) -> CallerStream | None:
        """Return a user's stream for GPU `index`, or None if it is not one of this library's."""
        return None

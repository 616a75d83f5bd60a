"""What Tilewise needs of an array library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..desc import MemoryDesc
from ..dlpack import Device
from ..storage import Memory

# What is hashable and stays when only sizes change, such as the type and the device; the shape; the strides,
# in the library's own terms; the address of element 0; and what keeps that address valid.
Inspected = tuple[Any, tuple[int, ...], tuple[int, ...], int, Any]
Allocator = Callable[[], tuple[Any, int]]  # gives a new array and its address


class CallerStream(NamedTuple):
    """A caller's CUDA stream."""

    handle: int
    lasts: bool = True  # the handle names this one stream, on every thread, for as long as `owner` is kept
    owner: Any = None


class Adapter:
    """How to read one library's arrays, and to make new ones."""

    # Whether the library reuses an array's memory only after the work on its current stream.
    stream_ordered = True

    # `inspect` and `claim` as lines of a shortcut, for an array `v#` of a known class; see `inline_names`.
    # They set `shape#`, `strides#` and the address `w#`. In `inline_after`, `high#` is the end of its last
    # element.
    inline_before = ""  # once a call
    inline = """
        found, shape#, strides#, w#, holder# = inspect#(v#)
        if found != kind#: return None"""
    inline_claim = "claim#(holder#)"
    inline_after = ""

    def inline_names(self, kind: Any) -> dict[str, Any]:
        return {"inspect#": self.inspect, "claim#": self.claim, "kind#": kind}

    def inspect(self, array: Any) -> Inspected:
        raise NotImplementedError

    def inspector(self, array: Any) -> Callable[[Any], Inspected]:
        """`inspect` for the arrays of this one's class in one call. It may have checked what they share."""
        return self.inspect

    def describe(self, kind: Any, shape: Sequence[int], strides: Sequence[int]) -> tuple[MemoryDesc, Any]:
        """The descriptor of what was inspected, and its device or engine."""
        raise NotImplementedError

    def claim(self, holder: Any) -> None:
        """Refuse an array that must not be written. Otherwise it is about to be."""

    def is_readonly(self, holder: Any) -> bool:
        return False

    def retain(self, holder: Any) -> Any:
        """What keeps the address valid beyond this call, for borrowed memory or a bound primitive."""
        return holder

    def lease(self, holder: Any) -> Any:
        """What `verify` needs of an array that was retained, or None if its address cannot go bad."""
        return None

    def verify(self, leases: Sequence[Any]) -> None:
        """Refuse to use retained addresses now, if they have gone bad."""

    def allocator(self, desc: MemoryDesc, device: Device) -> Allocator | None:
        """None if the result is the engine's memory, for `adopt` to take."""
        return None

    def adopt(self, memory: Memory, like: Any) -> Any:
        """`memory` as an array of the same kind as `like`."""
        return memory

    def current_stream(self, index: int, holder: Any = None) -> CallerStream:
        """The stream that the caller is working on, on one GPU."""
        return DEFAULT_STREAM

    def as_stream(self, stream: Any, index: int) -> CallerStream | None:
        """`stream`, if it is one of this library's."""
        return None


DEFAULT_STREAM = CallerStream(0)

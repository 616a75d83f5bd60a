"""The interface between the GPU's kernels and the back ends that print them as NVVM IR or OpenCL C.

A kernel is compiled without knowing any shape. At a launch it is given a *position* for each operand, which
says where the operand's box starts, and a list of 32-bit *parameters*, which hold the box's extents and
strides. Positions, offsets and strides are in *address units*: bytes, or half bytes for a packed type.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from ....primitives.scalar.expression import ScalarBuilder, Value
from ....primitives.scalar.program import Program

THREADS = 256  # in a block, unless the kernel says otherwise
VECTOR_BYTES = 16  # the widest load or store
SECTOR_BYTES = 32  # the least that the device reads from memory, or writes to it
SHARED_BYTES = 32 << 10  # the shared memory that every device has for a block
SHARED_MEMORY = None  # names shared memory in `load` and `store`, in place of an operand's number


class Access(enum.Enum):
    """An access says how a thread reads or writes its lanes of one operand."""

    SCALAR = enum.auto()  # the operand is passed by value
    CONSTANT = enum.auto()  # one element serves all the lanes
    CONTIGUOUS = enum.auto()  # with aligned vector loads or stores; a counter rises by 1 from lane to lane
    SHIFTED = enum.auto()  # with aligned vectors that are shifted into place; see `shifts`
    STRIDED = enum.auto()  # an element at a time
    UNALIGNED = enum.auto()  # a byte at a time, as the elements are not aligned to their own size
    BUNDLE = enum.auto()  # through a bundle, as the elements lie close together; see `bundles`
    TRANSPOSED = enum.auto()  # through a tile in shared memory; see `transposes`


class KernelVariable(Protocol):
    """A kernel variable holds a value that a loop or a branch may change."""

    def get(self) -> Value: ...

    def set(self, value: Value) -> None: ...


class GpuCode(ScalarBuilder, Protocol):
    """A `GpuCode` emits the instructions of one thread of a kernel. Each back end implements it."""

    def thread(self) -> Value:
        """Return the number of this thread within its block."""

    def block(self) -> Value:
        """Return the number of this block among those that work on its box."""

    def item_indices(self, count: int) -> list[Value]:
        """Return the indices of the `count` items that this thread takes. Some may be past the last item."""

    def position(self, operand: int) -> Value:
        """Return the i64 address at which an operand's box starts, or the bits of a scalar operand."""

    def next_parameter(self) -> Value:
        """Return the next parameter, an i32. A kernel reads them in the order in which it lists them."""

    def load(self, memory: int | None, address: Value, type: str, count: int) -> list[Value]:
        """Load 1, 2 or 4 integers with one instruction. The byte `address` is aligned to their total size.

        `memory` is the number of an operand, or `SHARED_MEMORY`.
        """

    def store(self, memory: int | None, address: Value, values: Sequence[Value]) -> None:
        """Store 1, 2 or 4 integers with one instruction, under the same rules as `load`."""

    def update_atomically(self, merge: str, memory: int, address: Value, value: Value) -> None:
        """Merge an i32 or an i64 with the one at an address in an operand, as `IndexedWrite` says."""

    def prefetch(self, memory: int, address: Value) -> None:
        """Start to bring the cache line at an address in an operand into the device's cache."""

    def reserve_shared(self, nbytes: int) -> None:
        """Declare the block's shared memory. A kernel does so at most once, before it uses any."""

    def prefer_registers(self, limits: Sequence[int]) -> None:
        """Ask that a thread use no more registers than the first of these limits that its values fit in."""

    def barrier(self) -> None:
        """Wait until every thread of the block has come here, so that their stores to shared memory show."""

    def form_cluster(self, blocks: int, mailboxes: Sequence[tuple[int, Value]]) -> None:
        """Make a *cluster* of every so many blocks, which run at once, and wait until all have started.

        A *mailbox* is 8 bytes of shared memory that count what a block is sent. Each is given as its address
        and the number of bytes that it awaits.
        """

    def send(self, block: Value, address: Value, value: Value, mailbox: int) -> None:
        """Store an i32 or an i64 in the shared memory of the block that has this number in the cluster."""

    def receive(self, mailbox: int) -> None:
        """Wait until this block has been sent all that a mailbox awaits."""

    def when(self, condition: Value) -> AbstractContextManager[None]:
        """Run the code of the `with` block only in the threads for which `condition` holds."""

    def loop(
        self, start: Value, stop: Value, step: int, *, rolled: bool = False
    ) -> AbstractContextManager[Value]:
        """Run the `with` block for each index of a range. The compiler may unroll it unless `rolled`."""

    def variable(self, initial: Value) -> KernelVariable: ...

    def exchange(self, value: Value, bits: Value | int) -> Value:
        """Return `value` as it is in the thread of this warp whose number is this thread's xor `bits`."""


class GpuKernel(Protocol):
    """A GPU kernel is a hashable record of all that decides its code, and so is its own key in a cache.

    Each kind also has a method `launch_geometry`, which returns the number of blocks for a box and the
    parameters that `emit` reads. The first parameter is always a 0, which the engine replaces by the number
    of the launch.
    """

    @property
    def program(self) -> Program: ...

    @property
    def access(self) -> tuple[Access, ...]:
        """The access to each operand of the program."""

    @property
    def threads(self) -> int:
        """The most threads in a block."""

    @property
    def launch_count(self) -> int:
        """How many times the kernel must be launched over each box."""

    def emit(self, code: GpuCode) -> None:
        """Write the body of the kernel."""

    def __hash__(self) -> int: ...


def consecutive_item_indices(code: GpuCode, count: int) -> list[Value]:
    """Return `count` item indices for each thread, such that neighbouring threads take neighbouring items.

    With a count of 2, thread 5 of block 1 takes items 517 and 773.
    """
    return [code.block() * (THREADS * count) + code.thread() + THREADS * n for n in range(count)]

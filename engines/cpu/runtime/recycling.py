"""Keeps the memory of large NumPy results that have been dropped, for the next ones.

The system takes as long to map and clear new pages as a kernel takes to fill them. So a large result is made
under a memory handler of NumPy's (NEP 49), and owns its data like any other array. The handler is native, as
arrays are also freed while an exception is raised and after the interpreter has ended.

A "block" is the memory of one array, and the "shelf" is the list of blocks that have been freed and kept.
A block starts in the middle of 4 KiB, far from where other large arrays do. A load waits for any earlier
store whose address has the same low 12 bits, which can halve the speed of a kernel that writes just ahead of
where it reads.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import math
import mmap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ....memory import cpython
from ....memory.cpython import address_of
from ....memory.errors import OutOfMemory
from ....memory.system import HUGE_PAGES
from ....primitives.scalar.expression import Value, at_most
from ...codegen.llvm import Variable
from .. import compiler
from ..kernels.code import WORD, CpuCode
from ..target import Target

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

MIN_RECYCLED_BYTES = 4 << 20  # Below this, `malloc` does as well.
KEPT_BYTES, KEPT_BLOCKS = 512 << 20, 16  # the limits of the shelf

_LOCK, _BLOCK_COUNT, _TOTAL_BYTES, _BLOCKS = range(4)  # the words of the shelf; its newest block is last
_MALLOC_ADDRESS, _CAPACITY = -2, -1  # the words that lie before a block
_HEADER_BYTES = 2 * WORD
_ALIASING_PERIOD = 4096  # bytes


class _HandlerCode(CpuCode):
    """Writes the handler's functions. The shelf is the context that NumPy passes to each of them."""

    def _handler_function(
        self, name: str, *parameters: str
    ) -> contextlib.AbstractContextManager[list[Value]]:
        return self.function(name, "shelf", *parameters, returns="i64", attributes="nounwind")

    def _return_unless_null(self, block: Value) -> None:
        with self.when(~block.eq(0)):
            self.emit_return(block)

    @contextlib.contextmanager
    def _locked(self, shelf: Value) -> Iterator[None]:
        """Hold the shelf's spin lock."""
        with self.repeat() as proceed_if:
            proceed_if(self.update_word_atomically("xchg", shelf, _LOCK, 1).eq(1))
        yield
        self.update_word_atomically("xchg", shelf, _LOCK, 0)

    def _remove_block(self, shelf: Value, index: Value) -> Value:
        """Take a block off the shelf, which must be locked, and return it."""
        block = self.load_word(shelf, index + _BLOCKS)
        count = self.load_word(shelf, _BLOCK_COUNT) - 1
        with self.loop(index, count) as n:
            self.store_word(shelf, n + _BLOCKS, self.load_word(shelf, n + _BLOCKS + 1))
        self.store_word(shelf, _BLOCK_COUNT, count)
        total_bytes = self.load_word(shelf, _TOTAL_BYTES) - self.load_word(block, _CAPACITY)
        self.store_word(shelf, _TOTAL_BYTES, total_bytes)
        return block

    def emit_malloc(self) -> None:
        """Define `take`, which gives the newest block that is at most half too large, or else a new one."""
        with self._handler_function("take", "nbytes") as (shelf, nbytes):
            best_index, reused = Variable(self, self.number(-1)), Variable(self, self.number(0))
            with self._locked(shelf):
                with self.loop(0, self.load_word(shelf, _BLOCK_COUNT)) as n:
                    spare = self.load_word(self.load_word(shelf, n + _BLOCKS), _CAPACITY) - nbytes
                    with self.when((spare >= 0) & (spare <= nbytes >> 1)):
                        best_index.set(n)
                with self.when(best_index.get() >= 0):
                    reused.set(self._remove_block(shelf, best_index.get()))
            self._return_unless_null(reused.get())
            capacity = nbytes + (at_most(nbytes, KEPT_BYTES) >> 3)  # An eighth is spare, for growing shapes.
            raw = self.call("i64", "malloc", capacity + (_HEADER_BYTES + _ALIASING_PERIOD))
            with self.when(~raw.eq(0)):
                if HUGE_PAGES:
                    page = raw & -mmap.PAGESIZE
                    self.call("i32", "madvise", page, raw + capacity - page, self.number(HUGE_PAGES, "i32"))
                middle = _ALIASING_PERIOD // 2
                block = ((raw + (_HEADER_BYTES + middle - 1)) & -_ALIASING_PERIOD) + middle
                self.store_word(block, _MALLOC_ADDRESS, raw)
                self.store_word(block, _CAPACITY, capacity)
                self._return_unless_null(block)

    def emit_trim(self) -> None:
        """Define `trim`, which frees the oldest blocks until the rest fit in `nbytes`, and are few enough."""
        with self._handler_function("trim", "nbytes") as (shelf, nbytes), self.repeat() as proceed_if:
            oldest = Variable(self, self.number(0))
            with self._locked(shelf):
                too_large = self.load_word(shelf, _TOTAL_BYTES) > nbytes
                too_many = self.load_word(shelf, _BLOCK_COUNT) > KEPT_BLOCKS
                with self.when(too_large | too_many):
                    oldest.set(self._remove_block(shelf, self.number(0)))
            proceed_if(~oldest.get().eq(0))
            self.call("void", "free", self.load_word(oldest.get(), _MALLOC_ADDRESS))

    def emit_free(self) -> None:
        """Define `drop`, which puts a block on the shelf if it can, and then trims the shelf."""
        with self._handler_function("drop", "block", "nbytes") as (shelf, block, _), self.when(~block.eq(0)):
            capacity = self.load_word(block, _CAPACITY)
            is_kept = Variable(self, self.number(0, "i1"))
            with self._locked(shelf):
                count = self.load_word(shelf, _BLOCK_COUNT)
                with self.when((capacity <= KEPT_BYTES) & (count <= KEPT_BLOCKS)):
                    self.store_word(shelf, count + _BLOCKS, block)
                    self.store_word(shelf, _BLOCK_COUNT, count + 1)
                    self.store_word(shelf, _TOTAL_BYTES, self.load_word(shelf, _TOTAL_BYTES) + capacity)
                    is_kept.set(self.number(1, "i1"))
            with self.when(~is_kept.get()):
                self.call("void", "free", self.load_word(block, _MALLOC_ADDRESS))
            self.call_local("i64", "trim", shelf, self.number(KEPT_BYTES))

    def emit_calloc(self) -> None:
        with self._handler_function("clear", "count", "width") as (shelf, count, width):
            block = self.call_local("i64", "take", shelf, count * width)
            with self.when(~block.eq(0)):
                zero = self.number(0, "i32")
                self._return_unless_null(self.call("i64", "memset", block, zero, count * width))

    def emit_realloc(self) -> None:
        with self._handler_function("resize", "block", "nbytes") as (shelf, block, nbytes):
            new_block = self.call_local("i64", "take", shelf, nbytes)
            with self.when(~new_block.eq(0) & ~block.eq(0)):
                self.copy_bytes(new_block, block, at_most(nbytes, self.load_word(block, _CAPACITY)))
                self.call_local("i64", "drop", shelf, block, nbytes)
            self._return_unless_null(new_block)


class _PyDataMemHandler(ctypes.Structure):
    """NumPy's PyDataMem_Handler, followed by what must last as long as it does."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("allocator", ctypes.c_void_p * 5),  # the context, malloc, calloc, realloc and free
        ("shelf", ctypes.c_int64 * (_BLOCKS + KEPT_BLOCKS + 1)),  # It has one block too many until a trim.
        ("capsule_name", ctypes.c_char * 16),
    )


class _HandlerRoutine(NamedTuple):
    """The routine of the handler's functions, whose code depends on whether we ask for huge pages."""

    huge_pages: int = HUGE_PAGES

    def source(self, target: Target) -> str:
        code = _HandlerCode(target)
        code.emit_malloc()
        code.emit_trim()
        code.emit_free()
        code.emit_calloc()
        code.emit_realloc()
        return code.source()


class _Recycler:
    """The loaded handler, in the capsule that NumPy takes."""

    def __init__(self) -> None:
        names = "take", "clear", "resize", "drop", "trim"
        *allocator_functions, trim_address = (compiler.load(_HandlerRoutine(), name) for name in names)
        handler = _PyDataMemHandler(b"tilewise", 1, capsule_name=b"mem_handler")
        cpython.keep_forever(handler)
        address = ctypes.addressof(handler)
        shelf = address + _PyDataMemHandler.shelf.offset
        handler.allocator[:] = shelf, *allocator_functions
        trim = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(trim_address)
        self.trim = functools.partial(trim, shelf)
        self.capsule = cpython.new_capsule(address, address + _PyDataMemHandler.capsule_name.offset, None)
        self.set_handler = cpython.numpy_handler_setter()


_recycler = functools.cache(_Recycler)


def _new_array_under_handler(
    shape: Sequence[int], dtype: DTypeLike, strides: Sequence[int] | None
) -> np.ndarray[Any, Any]:
    _recycler().set_handler(_recycler().capsule)
    return np.ndarray(shape, dtype, None, 0, strides)


def allocate(
    shape: Sequence[int], dtype: DTypeLike, strides: Sequence[int] | None = None
) -> tuple[np.ndarray[Any, Any], int]:
    """Return a new dense array in recycled memory, and its address."""
    try:
        # NumPy's handler is a context variable, so a new context confines ours to this one array.
        array = contextvars.Context().run(_new_array_under_handler, shape, dtype, strides)
    except (MemoryError, ValueError):
        raise OutOfMemory(
            f"cannot allocate {math.prod(shape) * np.dtype(dtype).itemsize} bytes on the host"
        ) from None
    return array, address_of(array)


def release_unused() -> None:
    """Free all the blocks on the shelf."""
    _recycler().trim(0)

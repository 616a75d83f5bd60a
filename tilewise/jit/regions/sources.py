"""The real arrays and numbers that a region's graph reads, and the arrays that it writes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...engines.calls.arguments import Arguments, named
from ...graphs.symbols import Symbol
from ...graphs.trace import Trace
from ...primitives.graph.promotion import scalar_type
from .cupy import is_cupy_array
from .host import Host, Register
from .values import Storage, TracedArray, decline

_MOST_ARRAYS = 24
_THIN = 8  # how many times smaller than a written array some must be, for copies of them to cost little


class MaskedWrite(NamedTuple):
    """A write through a mask to a real array, which NumPy makes from stored values.

    A kernel would also write back what the mask leaves out, which another thread may be changing.
    """

    target: TracedArray
    values: Symbol
    where: Symbol


def _overlap(a: Any, b: Any) -> bool:
    if type(a) is np.ndarray:
        if type(b) is not np.ndarray or (a.flags.owndata and b.flags.owndata and a is not b):
            return False
        return np.may_share_memory(a, b)
    if type(b) is np.ndarray:
        return False
    # CuPy's own test builds arrays on the device.
    (a_low, a_high), (b_low, b_high) = _span(a), _span(b)
    return a_low < b_high and b_low < a_high


def _span(array: Any) -> tuple[int, int]:
    low = high = array.data.ptr
    if array.flags.c_contiguous:
        return low, low + array.nbytes
    for extent, stride in zip(array.shape, array.strides, strict=True):
        low, high = low + min((extent - 1) * stride, 0), high + max((extent - 1) * stride, 0)
    return low, high + array.itemsize


def _are_thin(written: Any, *others: Any) -> bool:
    return sum(each.size for each in others) * _THIN <= written.size


def _is_writable(array: Any) -> bool:
    return type(array) is not np.ndarray or array.flags.writeable


class Sources:
    """A graph reads all its operands before it writes any. These checks keep that from being seen."""

    def __init__(self, host: Host, trace: Trace) -> None:
        self._host, self._trace = host, trace
        self.symbols: dict[Register, Symbol] = {}  # the graph's operands, in order
        self.written: list[Storage] = []
        self.masked_writes: list[MaskedWrite] = []
        self.copied: set[Register] = set()  # operands that overlap a written array, and are copied first

    @property
    def arrays(self) -> list[Register]:
        return [register for register, symbol in self.symbols.items() if not symbol.is_number]

    def feed(self, register: Register) -> Symbol:
        """Return the input of the graph that a register's value is passed as."""
        if register not in self.symbols:
            value = register.value
            if isinstance(value, int | float):
                if type(value) is int:  # whose type follows its range
                    self._host.check(scalar_type, register)
                self.symbols[register] = self._trace.input(scalar_type(value))
                return self.symbols[register]
            if isinstance(value, complex) or not self._is_supported(value.dtype):
                decline(f"no kernel computes in {getattr(value, 'dtype', 'complex')}")
            arrays = self.arrays
            if len(arrays) == _MOST_ARRAYS:
                decline(f"a region reads at most {_MOST_ARRAYS} arrays")
            if arrays and is_cupy_array(arrays[0].value) != is_cupy_array(value):
                decline("one array is on a GPU, and another is not")
            (desc,), _ = Arguments([value], (), named("an array")).describe()
            self.symbols[register] = self._trace.input(desc)
        return self.symbols[register]

    @staticmethod
    def _is_supported(dtype: np.dtype[Any]) -> bool:
        return dtype.kind in "biuf" and dtype.isbuiltin != 2 and dtype.isnative and dtype.itemsize <= 8

    def check_read(self, storage: Storage) -> None:
        """Decline to read a real array, if that would not see a write that the region has made."""
        if storage.is_closed:
            decline("it reads an array that has just been written through a mask")
        for other in self.written:
            if other is not storage and self._host.check(_overlap, storage.source, other.source):
                decline("it reads an array that overlaps one that has just been written")

    def add_write(self, storage: Storage) -> None:
        """Note that a real array is written, or decline if the kernels would overwrite what they read."""
        source = storage.source
        if storage.is_final:
            decline("it writes an array that has just been written in part, and read")
        storage.is_partly_written = False  # a further write reads nothing of the earlier ones
        self.check_read(storage)
        if storage in self.written:
            return
        if not self._host.check(_is_writable, source):
            decline("the array is read-only")
        others = [
            each for each in self.arrays if each is not source and self._host.check(_overlap, each, source)
        ]
        if others and not self._host.check(_are_thin, source, *others):
            decline("it writes to an array that overlaps another that was read")
        self.copied.update(others)
        self.written.append(storage)

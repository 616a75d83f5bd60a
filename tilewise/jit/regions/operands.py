"""Tracks the real arrays and numbers that a region's graph reads, and the real arrays that it writes."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

import numpy as np

from ...engines.calls.arguments import Arguments, operand_names_of
from ...graphs.symbols import Symbol
from ...graphs.trace import Trace
from ...primitives.graph.promotion import scalar_type
from .cupy import RealArray, is_array, is_cupy_array
from .encodings import GraphArray, from_plain, is_encoded, plain_view
from .prologue import Prologue, PythonTerm
from .values import NumPyType, Storage, TracedArray, decline

_MAX_ARRAYS = 24
_CHEAP_COPY_RATIO = 8  # how many times smaller than a written array some must be, for copies to cost little
_USER_DEFINED = 2  # the `isbuiltin` of a type that another package has added to NumPy


class MaskedWrite(NamedTuple):
    """A masked write is a write through a mask to a real array, which NumPy makes from the graph's outputs.

    A kernel would also write back what the mask leaves out, which another thread may be changing.
    """

    target: TracedArray
    values: GraphArray
    mask: Symbol


def is_ordinary_type(dtype: NumPyType) -> bool:
    """Return whether a type is one of NumPy's own bools, integers or floats, in the machine's byte order."""
    return dtype.kind in "biuf" and dtype.isbuiltin != _USER_DEFINED and dtype.isnative


def _may_overlap(a: RealArray, b: RealArray) -> bool:
    if type(a) is np.ndarray:
        if type(b) is not np.ndarray or (a.flags.owndata and b.flags.owndata and a is not b):
            return False
        return np.may_share_memory(a, b)
    if type(b) is np.ndarray:
        return False
    # CuPy's own test builds arrays on the device.
    a_low, a_high = _address_range(a)
    b_low, b_high = _address_range(b)
    return a_low < b_high and b_low < a_high


def _address_range(array: RealArray) -> tuple[int, int]:
    """Return the lowest address of a CuPy array, and that just after its highest."""
    low = high = array.data.ptr
    if array.flags.c_contiguous:
        return low, low + array.nbytes
    for extent, stride in zip(array.shape, array.strides, strict=True):
        reach = (extent - 1) * stride
        low += min(reach, 0)
        high += max(reach, 0)
    return low, high + array.itemsize


def _are_cheap_to_copy(written: RealArray, *others: RealArray) -> bool:
    return sum(array.size for array in others) * _CHEAP_COPY_RATIO <= written.size


def _is_writable(array: RealArray) -> bool:
    return type(array) is not np.ndarray or array.flags.writeable


class RegionOperands:
    """The operands of a region's graph, with the checks that keep its reads and writes in Python's order.

    A graph acts as if it read all its operands before it wrote any. Where two operands overlap, that could be
    seen, so the step is declined or the operand is copied first.
    """

    def __init__(self, prologue: Prologue, trace: Trace) -> None:
        self._prologue = prologue
        self._trace = trace
        self.symbols: dict[PythonTerm, Symbol] = {}  # the graph's inputs, in order
        self.written: list[Storage] = []
        self.masked_writes: list[MaskedWrite] = []
        self.copied: set[PythonTerm] = set()  # operands that overlap a written array, and are copied first
        self.read_early: dict[PythonTerm, None] = {}  # the arrays whose elements the prologue reads, in order
        self.is_step_deferred = False

    def defer(self, reason: str) -> NoReturn:
        """Decline the present step, but let another region start at it after this one has run."""
        self.is_step_deferred = True
        decline(reason)

    @property
    def arrays(self) -> list[PythonTerm]:
        """The operands that are not numbers."""
        return [term for term, symbol in self.symbols.items() if not symbol.is_number]

    def input_for(self, term: PythonTerm) -> Symbol:
        """Return the input of the graph that a term's value is passed as. The first use adds it."""
        if term not in self.symbols:
            is_python_number = isinstance(term.value, int | float)
            self.symbols[term] = self._add_number(term) if is_python_number else self._add_array(term)
        return self.symbols[term]

    def value_for(self, array: PythonTerm) -> GraphArray:
        """Return the value that a real array has before the region writes to it."""
        symbol, dtype = self.input_for(array), array.value.dtype
        return from_plain(symbol, dtype) if is_encoded(dtype) else symbol

    def as_passed(self, term: PythonTerm) -> PythonTerm:
        """Return the term of what the graph is given for an operand. An encoded array is given as a view."""
        is_encoded_array = is_array(term.value) and is_encoded(term.value.dtype)
        return self._prologue.derive(plain_view, term) if is_encoded_array else term

    def _add_number(self, term: PythonTerm) -> Symbol:
        if type(term.value) is int:  # whose type follows its range
            self._prologue.guard(scalar_type, term)
        return self._trace.input(scalar_type(term.value))

    def _add_array(self, term: PythonTerm) -> Symbol:
        value, arrays = self.as_passed(term).value, self.arrays
        if not is_ordinary_type(value.dtype) or value.dtype.itemsize > 8:
            decline(f"no kernel computes in {value.dtype}")
        if len(arrays) == _MAX_ARRAYS:
            decline(f"a region reads at most {_MAX_ARRAYS} arrays")
        if arrays and is_cupy_array(arrays[0].value) != is_cupy_array(value):
            decline("one array is on a GPU, and another is not")
        (desc,), _ = Arguments([value], (), operand_names_of("an array")).describe()
        return self._trace.input(desc)

    def check_read(self, storage: Storage) -> None:
        """Decline to read a real array, if that would not see a write that the region has made."""
        if storage.has_masked_write:
            decline("it reads an array that has just been written through a mask")
        for other in self.written:
            if other is not storage and self._prologue.guard(_may_overlap, storage.source, other.source):
                decline("it reads an array that overlaps one that has just been written")

    def add_early_read(self, storage: Storage) -> None:
        """Record that the prologue reads the elements of a real array, or decline as `check_read` does."""
        assert storage.source is not None
        self.check_read(storage)
        self.read_early[storage.source] = None

    def add_write(self, storage: Storage, by_index: bool = False) -> None:
        """Record that a real array is written, or decline if the kernels would overwrite what they read."""
        source, guard = storage.source, self._prologue.guard
        if storage.is_read_after_partial_write:
            decline("it writes an array that has just been written in part, and read")
        if storage.is_written and storage.is_scattered != by_index:  # The kernels would copy all of it.
            self.defer("it writes an array both by index and through a view")
        storage.is_partly_written = False  # A further write reads nothing of the earlier ones.
        self.check_read(storage)
        if storage in self.written:
            return
        if not guard(_is_writable, source):
            decline("the array is read-only")
        overlapping = [
            term for term in self.arrays if term is not source and guard(_may_overlap, term, source)
        ]
        if overlapping and not guard(_are_cheap_to_copy, source, *overlapping):
            decline("it writes to an array that overlaps another that was read")
        self.copied.update(overlapping)
        self.written.append(storage)

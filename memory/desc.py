"""MemoryDesc: a shape, a type, and a function from index to offset."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .dtypes import DataType, TypeName, data_type
from .errors import InvalidArguments
from .lazy import cached_property
from .symbolic import Size, fixed
from .tags import MAX_RANK, Layout, parse_layout, row_major

Blocks = tuple[tuple[int, int], ...]  # (dimension, size), outermost first
MAX_SIZE = (1 << 63) - 1
_FIELDS = ("shape", "dtype", "padded_shape", "nbytes", "_steps", "_start", "_blocks", "_shares_last_byte")
_fields = operator.attrgetter(*_FIELDS)
_ENUMERABLE = 1 << 22  # the most elements whose offsets are listed to decide self-overlap


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArguments(f"{name} must be an integer, not {value!r}") from None


def integers(values: Any, name: str) -> tuple[int, ...]:
    if not isinstance(values, set | frozenset | dict | bytes):
        with contextlib.suppress(TypeError):
            found: Any = [value if type(value) is Size else operator.index(value) for value in values]
            return tuple(found)
    raise InvalidArguments(f"{name} must be a sequence of integers, not {values!r}")


def checked_shape(shape: Any) -> tuple[int, ...]:
    extents = integers(shape, "shape")
    if len(extents) > MAX_RANK:
        raise InvalidArguments(f"rank {len(extents)} is over the limit of {MAX_RANK}")
    if any(extent < 0 for extent in extents):
        raise InvalidArguments(f"shape {extents} has a negative extent")
    if math.prod(filter(None, extents)) > MAX_SIZE:
        raise InvalidArguments(f"shape {extents} has more elements than fit 63 bits")
    return extents


class MemoryDesc:
    """Describes a tensor: its logical shape, its element type and where each element lies.

    `layout` is a tag such as "nhwc" or "aBcd16b", or "any" to let an operation choose. `strides` and
    `offset` count elements; beside a blocked tag, strides step from one whole block to the next.

    >>> MemoryDesc((2, 17, 5, 5), "bf16", "nChw16c").padded_shape
    (2, 32, 5, 5)
    """

    shape: tuple[int, ...]
    dtype: DataType
    padded_shape: tuple[int, ...]
    nbytes: int  # from the start of the buffer to the end of the last element
    _steps: tuple[int, ...] | None  # the strides in address units: bytes, or half bytes of a packed type
    _start: int  # the offset, likewise
    _blocks: Blocks
    _shares_last_byte: bool  # a packed view, whose last byte may also hold an element of its parent

    def __init__(
        self,
        shape: Iterable[int],
        dtype: TypeName,
        layout: str | None = None,
        *,
        strides: Iterable[float] | None = None,
        offset: int | None = None,
    ) -> None:
        shape, dtype = checked_shape(shape), data_type(dtype)
        undecided = isinstance(layout, str) and layout == "any"
        if undecided and (strides is not None or offset is not None):
            raise InvalidArguments("the layout 'any' takes no strides and no offset")
        order, blocks = (
            row_major(len(shape)) if layout is None or undecided else parse_layout(layout, len(shape))
        )
        if strides is None:
            steps, step = [0] * len(shape), math.prod(size for _, size in blocks) * dtype.width
            for dim in reversed(order):
                steps[dim], step = step, step * max(-(-shape[dim] // _block(blocks, dim)), 1)
        else:
            steps = _checked_strides(strides, len(shape), dtype)
        start = None if offset is None else _units(offset, dtype, "offset")
        self._place(shape, dtype, blocks, tuple(steps), start)
        if undecided:
            vars(self).update(_steps=None, nbytes=0)

    def _place(
        self,
        shape: tuple[int, ...],
        dtype: DataType,
        blocks: Blocks,
        steps: tuple[int, ...],
        start: int | None,
    ) -> None:
        padded, empty = [], 0 in shape
        below, above = 0, math.prod(size for _, size in blocks) * dtype.width
        for dim, (extent, step) in enumerate(zip(shape, steps, strict=True)):
            block = _block(blocks, dim) if blocks else 1
            count = -(-extent // block)
            padded.append(count * block)
            if step < 0:
                below -= 0 if empty else step * (count - 1)
            else:
                above += 0 if empty else step * (count - 1)
        start = below if start is None else start
        if start < below:
            where = (
                f"offset {_elements(start, dtype)} and strides {tuple(_elements(s, dtype) for s in steps)}"
            )
            raise InvalidArguments(f"{where} reach before the buffer")
        end = 0 if empty else start + above
        if any(abs(size) > MAX_SIZE for size in (end, start, above, *steps)):
            raise InvalidArguments(f"a {dtype} tensor of shape {shape} in this layout does not fit 63 bits")
        vars(self).update(
            shape=shape,
            dtype=dtype,
            padded_shape=tuple(padded),
            nbytes=(end + 1) // 2 if dtype.is_packed else end,
            _steps=steps,
            _start=start,
            _blocks=blocks,
            _shares_last_byte=False,
        )

    def _parts(self) -> tuple[Any, tuple[Any, ...]]:
        return _assembled, _fields(self)

    @cached_property
    def _sizes(self) -> tuple[Any, ...]:
        """All that is not a size; the shape; and the offset and the strides."""
        form = self.dtype, self._blocks, self._shares_last_byte
        return form, self.shape, (self._start, *byte_strides(self))

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        if self._steps is None or 0 in self.shape:
            return self.shape, self.dtype, self._steps is None
        # The stride of an extent of 1 is never used, so it takes no part in equality.
        pairs = enumerate(zip(self._steps, self.shape, strict=True))
        used = tuple(step if extent > _block(self._blocks, dim) else 0 for dim, (step, extent) in pairs)
        return self.shape, self.dtype, (used, self._blocks, self._start)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return tuple(_elements(step, self.dtype) for step in byte_strides(self))

    @cached_property
    def offset(self) -> int:
        return _elements(self._start, self.dtype)

    @cached_property
    def layout(self) -> str:
        """The tag of the dense layout that orders and blocks its dimensions as this one does."""
        if self._steps is None:
            return "any"
        rank, steps = len(self.shape), [abs(step) for step in self._steps]
        stepping = [dim for dim in range(rank) if steps[dim]]
        blocked = {dim for dim, _ in self._blocks}
        # An extent of 1 has the stride of the dimension just outside it, so on a tie it goes inside.
        order = sorted(stepping, key=lambda dim: (-steps[dim], self.shape[dim] == 1 or dim in blocked))
        for dim in range(rank):
            if not steps[dim]:
                order.insert(order.index(dim - 1) + 1 if dim else 0, dim)
        return Layout(tuple(order), self._blocks).tag

    def view(self, shape: Iterable[int], offsets: Iterable[int]) -> MemoryDesc:
        """The part of this tensor that starts at index `offsets` and has `shape`, in the same buffer."""
        shape, offsets = checked_shape(shape), integers(offsets, "offsets")
        if not len(shape) == len(offsets) == len(self.shape):
            raise InvalidArguments(
                f"a view of shape {self.shape} needs {len(self.shape)} extents and offsets"
            )
        offset = self.offset
        for dim, (extent, start, whole) in enumerate(zip(shape, offsets, self.shape, strict=True)):
            block = _block(self._blocks, dim)
            if start < 0 or start + extent > whole:
                raise InvalidArguments(f"a view of shape {shape} at {offsets} is outside {self.shape}")
            if start % block or (extent % block and start + extent != whole):
                raise InvalidArguments(f"a view must not cut the blocks of {block} in dimension {dim}")
            offset += start // block * self.strides[dim]
        offset = 0 if 0 in shape else offset
        view = MemoryDesc(shape, self.dtype, self.layout, strides=self.strides, offset=offset)
        vars(view)["_shares_last_byte"] = has_spare_half(view)
        return view

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a MemoryDesc is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("a MemoryDesc is immutable")

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, MemoryDesc)
            and self._identity == other._identity
            and self._shares_last_byte == other._shares_last_byte
        )

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        head = f"MemoryDesc({self.shape}, {self.dtype!r}"
        if self._shares_last_byte:
            return f"{head}, {self.layout!r}).view({self.shape}, {(0,) * len(self.shape)})"
        if self._steps is None or (
            (is_dense(self) or not self.nbytes) and self == MemoryDesc(self.shape, self.dtype, self.layout)
        ):
            return f"{head}, {self.layout!r})"
        tag = f", {self.layout!r}" if self._blocks else ""
        return f"{head}{tag}, strides={self.strides}" + (f", offset={self.offset})" if self.offset else ")")

    def __getstate__(self) -> tuple[Any, ...]:
        strides = None if self._steps is None else self.strides
        return self.shape, str(self.dtype), self.layout, strides, self.offset, self._shares_last_byte

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, layout, strides, offset, shares_last_byte = state
        MemoryDesc.__init__(self, shape, dtype, layout, strides=strides, offset=offset or None)
        vars(self)["_shares_last_byte"] = shares_last_byte


def _units(elements: Any, dtype: DataType, name: str) -> int:
    """`elements` in address units. A field of a NumPy record array has strides such as 1.25 elements."""
    if isinstance(elements, float) and abs(elements) < 2**49 and (elements * dtype.width).is_integer():
        return int(elements * dtype.width)
    return (elements if type(elements) is Size else integer(elements, name)) * dtype.width


def _elements(units: int, dtype: DataType) -> Any:
    return units / dtype.width if units % dtype.width else units // dtype.width


def _checked_strides(strides: Any, rank: int, dtype: DataType) -> list[Any]:
    try:
        steps = list(strides)
    except TypeError:
        raise InvalidArguments(f"strides must be a sequence of integers, not {strides!r}") from None
    if len(steps) != rank:
        raise InvalidArguments(f"{len(steps)} strides were given for {rank} dimensions")
    return [_units(step, dtype, "each of strides") for step in steps]


def _block(blocks: Blocks, dim: int) -> int:
    return math.prod(size for blocked, size in blocks if blocked == dim)


def _assembled(*fields: Any) -> MemoryDesc:
    desc = MemoryDesc.__new__(MemoryDesc)
    vars(desc).update(zip(_FIELDS, fields, strict=True))
    return desc


def placed(
    shape: Sequence[int],
    dtype: DataType,
    steps: Sequence[int],
    start: int | None = None,
    blocks: Blocks = (),
    shares_last_byte: bool = False,
) -> MemoryDesc:
    """A descriptor from strides and an offset in address units. With no offset, it starts its buffer."""
    desc = MemoryDesc.__new__(MemoryDesc)
    desc._place(checked_shape(shape), dtype, blocks, tuple(steps), start)
    vars(desc)["_shares_last_byte"] = shares_last_byte
    return desc


def is_definite(desc: MemoryDesc) -> bool:
    """Whether its layout is other than "any"."""
    return desc._steps is not None


def byte_strides(desc: MemoryDesc) -> tuple[int, ...]:
    """The strides in address units."""
    if desc._steps is None:
        raise InvalidArguments("a descriptor with the layout 'any' has no strides until it is resolved")
    return desc._steps


def origin(desc: MemoryDesc) -> int:
    """Where the element at index 0 lies, in address units."""
    return desc._start


def factors(desc: MemoryDesc, dim: int) -> tuple[tuple[int, int], ...]:
    """The (size, stride) digits of an index along `dim`, innermost first, with strides in address units.

    The last has size 0, as it never wraps. For channels of a 2x32x5x5 u8 nChw16c tensor they are
    ((16, 1), (0, 400)): channel 19 lies at 3 * 1 + 1 * 400.
    """
    digits, stride = [], desc.dtype.width
    for blocked, size in reversed(desc._blocks):
        if blocked == dim:
            digits.append((size, stride))
        stride *= size
    return (*digits, (0, byte_strides(desc)[dim]))


def _loops(desc: MemoryDesc) -> list[tuple[int, int]]:
    """Every (|stride|, extent) loop that walks the padded tensor, the shortest stride first."""
    loops = []
    for dim, extent in enumerate(desc.padded_shape):
        for size, stride in factors(desc, dim):
            loops.append((abs(stride), size or extent))
            extent //= size or 1
    return sorted(loop for loop in loops if loop[1] > 1)


def is_strided(desc: MemoryDesc) -> bool:
    """Whether an array with strides can express the tensor."""
    return not desc._blocks and not desc.dtype.is_packed


def retyped(desc: MemoryDesc, dtype: DataType) -> MemoryDesc | None:
    """The same bytes as another type, with the last extent changed to suit. None unless they are in rows."""
    if desc._blocks or not desc.shape or desc.shape[-1] * desc.dtype.bits % max(dtype.bits, 8):
        return None
    *outer, last = (step * (extent > 1) for step, extent in zip(byte_strides(desc), desc.shape, strict=True))
    old, new = (2 if each.is_packed else 1 for each in (desc.dtype, dtype))  # address units in a byte
    if (desc.shape[-1] > 1 and last != desc.dtype.width) or any(size % old for size in (desc._start, *outer)):
        return None
    shape = *desc.shape[:-1], desc.shape[-1] * desc.dtype.bits // dtype.bits
    return placed(
        shape, dtype, [*(step // old * new for step in outer), dtype.width], desc._start // old * new
    )


def is_dense(desc: MemoryDesc) -> bool:
    """Whether the tensor and its padding fill the buffer from its first byte to its last."""
    if desc._start or desc._shares_last_byte:
        return False
    step = desc.dtype.width
    for stride, extent in _loops(desc):
        if stride != step:
            return False
        step *= extent
    return True


def has_spare_half(desc: MemoryDesc) -> bool:
    """Whether the last byte has an unused upper half, which counts as padding."""
    return desc.dtype.is_packed and math.prod(desc.padded_shape) % 2 == 1 and is_dense(desc)


def first_byte(desc: MemoryDesc) -> int:
    """The offset of the lowest byte that holds an element."""
    if not desc.nbytes:
        return 0
    start = origin(desc)
    for dim, extent in enumerate(desc.padded_shape):
        *inner, (_, stride) = factors(desc, dim)
        start += min(stride, 0) * (extent // math.prod(size for size, _ in inner) - 1)
    return start // 2 if desc.dtype.is_packed else start


def overlaps_itself(desc: MemoryDesc) -> bool:
    """Whether two indices share memory. Large tensors whose strides interleave are assumed to."""
    loops, reach = _loops(desc), desc.dtype.width
    for stride, extent in loops if desc.nbytes else ():
        if stride < reach:
            break
        reach += stride * (extent - 1)
    else:
        return False
    loops = fixed(loops)
    if loops[0][0] == 0 or math.prod(desc.padded_shape) > _ENUMERABLE:
        return True
    offsets = functools.reduce(np.add.outer, (stride * np.arange(extent) for stride, extent in loops))
    return bool((np.diff(np.sort(offsets, axis=None)) < desc.dtype.width).any())

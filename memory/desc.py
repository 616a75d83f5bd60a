"""`MemoryDesc`: a shape, a type, and a function from index to offset.

Users count strides and offsets in elements. Inside Tilewise they are in *address units*: bytes, or half bytes
for a *packed* type, which has two elements in each byte. The functions here give what is not public.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .checks import MAX_SIZE, checked_shape, integer, integers
from .dtypes import DataType, TypeName, data_type
from .errors import InvalidArguments
from .lazy import cached_property
from .symbolic import Size
from .tags import Layout, parse_layout, row_major

Blocks = tuple[tuple[int, int], ...]  # (dimension, size), outermost first
Form = tuple[DataType, Blocks, bool]  # a descriptor's type, its blocks and `_shares_last_byte`
_FIELDS = (
    "shape",
    "dtype",
    "padded_shape",
    "nbytes",
    "_byte_strides",
    "_origin",
    "_blocks",
    "_shares_last_byte",
)
_get_fields = operator.attrgetter(*_FIELDS)
_MAX_FLOAT_STRIDE = 2**49  # a float that is much greater may have lost its fraction of an element


class MemoryDesc:
    """A descriptor of a tensor: its logical shape, its element type and where each element lies.

    `layout` is a tag such as "nhwc" or "aBcd16b", or "any" to let an operation choose; the default is
    row-major. `strides` and `offset` count elements. With a blocked tag, the strides step from one whole
    block to the next. `padded_shape` is the shape rounded up to whole blocks, and `nbytes` is the size of the
    buffer that the tensor needs. A descriptor is immutable and hashable.

    >>> MemoryDesc((2, 17, 5, 5), "bf16", "nChw16c").padded_shape
    (2, 32, 5, 5)
    """

    shape: tuple[int, ...]
    dtype: DataType
    padded_shape: tuple[int, ...]
    nbytes: int  # from the start of the buffer to the end of the last element
    _byte_strides: tuple[int, ...] | None  # in address units; None for the layout "any"
    _origin: int  # the offset of index 0, in address units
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
        is_any = isinstance(layout, str) and layout == "any"
        if is_any and (strides is not None or offset is not None):
            raise InvalidArguments("the layout 'any' takes no strides and no offset")
        order, blocks = (
            row_major(len(shape)) if layout is None or is_any else parse_layout(layout, len(shape))
        )
        if strides is None:
            unit_strides = [0] * len(shape)
            stride = math.prod(size for _, size in blocks) * dtype.width
            for dim in reversed(order):
                unit_strides[dim] = stride
                block_count = -(-shape[dim] // _block_size(blocks, dim))
                stride *= max(block_count, 1)
        else:
            unit_strides = _checked_strides(strides, len(shape), dtype)
        start = None if offset is None else _to_units(offset, dtype, "offset")
        self._set_fields(shape, dtype, blocks, tuple(unit_strides), start)
        if is_any:
            vars(self).update(_byte_strides=None, nbytes=0)

    def _set_fields(
        self,
        shape: tuple[int, ...],
        dtype: DataType,
        blocks: Blocks,
        strides: tuple[int, ...],
        start: int | None,
    ) -> None:
        """Check that the tensor lies in a buffer, and set every field. Sizes are in address units here."""
        padded_shape = []
        is_empty = 0 in shape
        # How far the tensor reaches before index 0, by its negative strides, and after it.
        before = 0
        after = math.prod(size for _, size in blocks) * dtype.width
        for dim, (extent, stride) in enumerate(zip(shape, strides, strict=True)):
            block_size = _block_size(blocks, dim) if blocks else 1
            block_count = -(-extent // block_size)
            padded_shape.append(block_count * block_size)
            reach = 0 if is_empty else stride * (block_count - 1)
            if stride < 0:
                before -= reach
            else:
                after += reach
        if start is None:
            start = before
        if start < before:
            element_strides = tuple(_to_elements(stride, dtype) for stride in strides)
            raise InvalidArguments(
                f"offset {_to_elements(start, dtype)} and strides {element_strides} reach before the buffer"
            )
        end = 0 if is_empty else start + after
        if any(abs(size) > MAX_SIZE for size in (end, start, after, *strides)):
            raise InvalidArguments(f"a {dtype} tensor of shape {shape} in this layout does not fit 63 bits")
        vars(self).update(
            shape=shape,
            dtype=dtype,
            padded_shape=tuple(padded_shape),
            nbytes=(end + 1) // 2 if dtype.is_packed else end,
            _byte_strides=strides,
            _origin=start,
            _blocks=blocks,
            _shares_last_byte=False,
        )

    def _parts(self) -> tuple[Callable[..., MemoryDesc], tuple[object, ...]]:
        """Return how a recipe makes this descriptor again; see `symbolic.parts_of`."""
        return _from_fields, _get_fields(self)

    @cached_property
    def _form_and_geometry(self) -> tuple[Form, tuple[int, ...], tuple[int, ...]]:
        """What a call site reads: all that is not a size; the shape; and the offset before the strides."""
        form = self.dtype, self._blocks, self._shares_last_byte
        return form, self.shape, (self._origin, *byte_strides(self))

    @cached_property
    def _equality_key(self) -> tuple[object, ...]:
        if self._byte_strides is None or 0 in self.shape:
            return self.shape, self.dtype, self._byte_strides is None
        # The stride of a dimension with one element or one block is never used, so it takes no part.
        used_strides = tuple(
            stride if self.shape[dim] > _block_size(self._blocks, dim) else 0
            for dim, stride in enumerate(self._byte_strides)
        )
        return self.shape, self.dtype, (used_strides, self._blocks, self._origin)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """The stride of each dimension, in elements. That of a blocked dimension leads to its next block."""
        return tuple(_to_elements(stride, self.dtype) for stride in byte_strides(self))

    @cached_property
    def offset(self) -> int:
        """How many elements into the buffer the element at index 0 lies."""
        return _to_elements(self._origin, self.dtype)

    @cached_property
    def layout(self) -> str:
        """The tag of the dense layout that orders and blocks its dimensions as this one does."""
        if self._byte_strides is None:
            return "any"
        rank = len(self.shape)
        strides = [abs(stride) for stride in self._byte_strides]
        blocked = {dim for dim, _ in self._blocks}
        order = [dim for dim in range(rank) if strides[dim]]
        # An extent of 1 has the stride of the dimension just outside it, so on a tie it goes inside.
        order.sort(key=lambda dim: (-strides[dim], self.shape[dim] == 1 or dim in blocked))
        for dim in range(rank):
            if not strides[dim]:  # a broadcast dimension goes just inside the one before it
                order.insert(order.index(dim - 1) + 1 if dim else 0, dim)
        return Layout(tuple(order), self._blocks).tag

    def view(self, shape: Iterable[int], offsets: Iterable[int]) -> MemoryDesc:
        """Describe the part of this tensor that starts at index `offsets` and has `shape`, in its buffer.

        In a blocked layout, the part must consist of whole blocks, except at the end of a dimension.

        >>> MemoryDesc((4, 6), "f32").view((2, 3), (1, 2))
        MemoryDesc((2, 3), 'f32', strides=(6, 1), offset=8)
        """
        shape, offsets = checked_shape(shape), integers(offsets, "offsets")
        if not len(shape) == len(offsets) == len(self.shape):
            raise InvalidArguments(
                f"a view of shape {self.shape} needs {len(self.shape)} extents and offsets"
            )
        offset = self.offset
        for dim, (extent, start, full_extent) in enumerate(zip(shape, offsets, self.shape, strict=True)):
            block = _block_size(self._blocks, dim)
            if start < 0 or start + extent > full_extent:
                raise InvalidArguments(f"a view of shape {shape} at {offsets} is outside {self.shape}")
            if start % block or (extent % block and start + extent != full_extent):
                raise InvalidArguments(f"a view must not cut the blocks of {block} in dimension {dim}")
            offset += start // block * self.strides[dim]
        offset = 0 if 0 in shape else offset
        view = MemoryDesc(shape, self.dtype, self.layout, strides=self.strides, offset=offset)
        vars(view)["_shares_last_byte"] = has_spare_half_byte(view)
        return view

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a MemoryDesc is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("a MemoryDesc is immutable")

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, MemoryDesc)
            and self._equality_key == other._equality_key
            and self._shares_last_byte == other._shares_last_byte
        )

    def __hash__(self) -> int:
        return hash(self._equality_key)

    def __repr__(self) -> str:
        head = f"MemoryDesc({self.shape}, {self.dtype!r}"
        if self._shares_last_byte:
            return f"{head}, {self.layout!r}).view({self.shape}, {(0,) * len(self.shape)})"
        if self._byte_strides is None or self._is_given_by_its_tag():
            return f"{head}, {self.layout!r})"
        tag = f", {self.layout!r}" if self._blocks else ""
        offset = f", offset={self.offset}" if self.offset else ""
        return f"{head}{tag}, strides={self.strides}{offset})"

    def _is_given_by_its_tag(self) -> bool:
        return (is_dense(self) or not self.nbytes) and self == MemoryDesc(self.shape, self.dtype, self.layout)

    def __getstate__(self) -> tuple[Any, ...]:
        strides = None if self._byte_strides is None else self.strides
        return self.shape, str(self.dtype), self.layout, strides, self.offset, self._shares_last_byte

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, layout, strides, offset, shares_last_byte = state
        MemoryDesc.__init__(self, shape, dtype, layout, strides=strides, offset=offset or None)
        vars(self)["_shares_last_byte"] = shares_last_byte


def _to_units(elements: Any, dtype: DataType, name: str) -> int:
    """Convert a user's count of elements to address units.

    The count may be a fraction: a field of a NumPy record array has strides such as 1.25 elements.
    """
    if isinstance(elements, float) and abs(elements) < _MAX_FLOAT_STRIDE:
        units = elements * dtype.width
        if units.is_integer():
            return int(units)
    return (elements if type(elements) is Size else integer(elements, name)) * dtype.width


def _to_elements(units: int, dtype: DataType) -> Any:
    """Convert address units to elements, which gives a float if they are not a whole number."""
    return units / dtype.width if units % dtype.width else units // dtype.width


def _checked_strides(strides: Iterable[float], rank: int, dtype: DataType) -> list[int]:
    try:
        element_strides = list(strides)
    except TypeError:
        raise InvalidArguments(f"strides must be a sequence of integers, not {strides!r}") from None
    if len(element_strides) != rank:
        raise InvalidArguments(f"{len(element_strides)} strides were given for {rank} dimensions")
    return [_to_units(stride, dtype, "each of strides") for stride in element_strides]


def _block_size(blocks: Blocks, dim: int) -> int:
    """Return how many indices of a dimension lie in one of its outermost blocks, or 1 if it has none."""
    return math.prod(size for blocked, size in blocks if blocked == dim)


def _from_fields(*fields: object) -> MemoryDesc:
    desc = MemoryDesc.__new__(MemoryDesc)
    vars(desc).update(zip(_FIELDS, fields, strict=True))
    return desc


def desc_from_byte_strides(
    shape: Sequence[int],
    dtype: DataType,
    strides: Sequence[int],
    start: int | None = None,
    blocks: Blocks = (),
    shares_last_byte: bool = False,
) -> MemoryDesc:
    """Return a descriptor from strides and an offset in address units.

    With no offset, the tensor's lowest element is at the start of its buffer.
    """
    desc = MemoryDesc.__new__(MemoryDesc)
    desc._set_fields(checked_shape(shape), dtype, blocks, tuple(strides), start)
    vars(desc)["_shares_last_byte"] = shares_last_byte
    return desc


def is_definite(desc: MemoryDesc) -> bool:
    """Return whether a descriptor's layout is other than "any"."""
    return desc._byte_strides is not None


def byte_strides(desc: MemoryDesc) -> tuple[int, ...]:
    """Return the strides in address units."""
    if desc._byte_strides is None:
        raise InvalidArguments("a descriptor with the layout 'any' has no strides until it is resolved")
    return desc._byte_strides


def origin(desc: MemoryDesc) -> int:
    """Return where in the buffer the element at index 0 lies, in address units."""
    return desc._origin


def dimension_digits(desc: MemoryDesc, dim: int) -> tuple[tuple[int, int], ...]:
    """Return the (size, stride) digits of an index along `dim`, innermost first, in address units.

    The last has size 0, as it never wraps. Here channel 19 lies at 3 * 1 + 1 * 400:

    >>> dimension_digits(MemoryDesc((2, 32, 5, 5), "u8", "nChw16c"), 1)
    ((16, 1), (0, 400))
    """
    digits, stride = [], desc.dtype.width
    for blocked, size in reversed(desc._blocks):
        if blocked == dim:
            digits.append((size, stride))
        stride *= size
    return (*digits, (0, byte_strides(desc)[dim]))


def sorted_loops(desc: MemoryDesc) -> list[tuple[int, int]]:
    """Return the (|stride|, extent) of each loop that walks the padded tensor, the shortest stride first."""
    loops = []
    for dim, extent in enumerate(desc.padded_shape):
        for size, stride in dimension_digits(desc, dim):
            loops.append((abs(stride), size or extent))
            extent //= size or 1
    return sorted(loop for loop in loops if loop[1] > 1)


def is_strided(desc: MemoryDesc) -> bool:
    """Return whether an array with strides can express a tensor: it has no blocks and no packed type."""
    return not desc._blocks and not desc.dtype.is_packed


def retyped(desc: MemoryDesc, dtype: DataType) -> MemoryDesc | None:
    """Describe a tensor's bytes as another type, with the last extent changed to suit.

    Return None unless the last axis is contiguous, starts on a byte, and holds whole bytes and new elements.

    >>> retyped(MemoryDesc((3, 4), "f32"), data_type("u16"))
    MemoryDesc((3, 8), 'u16', 'ab')
    """
    if desc._blocks or not desc.shape:
        return None
    row_bits = desc.shape[-1] * desc.dtype.bits
    if row_bits % max(dtype.bits, 8):
        return None
    pairs = zip(byte_strides(desc), desc.shape, strict=True)
    *outer_strides, last_stride = (stride if extent > 1 else 0 for stride, extent in pairs)
    if desc.shape[-1] > 1 and last_stride != desc.dtype.width:
        return None
    old_units_per_byte = 2 if desc.dtype.is_packed else 1
    new_units_per_byte = 2 if dtype.is_packed else 1
    old_sizes = desc._origin, *outer_strides
    if any(size % old_units_per_byte for size in old_sizes):
        return None
    start, *strides = (size // old_units_per_byte * new_units_per_byte for size in old_sizes)
    shape = *desc.shape[:-1], row_bits // dtype.bits
    return desc_from_byte_strides(shape, dtype, [*strides, dtype.width], start)


def is_dense(desc: MemoryDesc) -> bool:
    """Return whether a tensor and its padding fill the buffer from its first byte to its last."""
    if desc._origin or desc._shares_last_byte:
        return False
    covered = desc.dtype.width
    for stride, extent in sorted_loops(desc):
        if stride != covered:
            return False
        covered *= extent
    return True


def has_spare_half_byte(desc: MemoryDesc) -> bool:
    """Return whether a tensor's last byte has an unused upper half, which counts as padding."""
    return desc.dtype.is_packed and math.prod(desc.padded_shape) % 2 == 1 and is_dense(desc)


def first_byte(desc: MemoryDesc) -> int:
    """Return the offset of the lowest byte that holds an element."""
    if not desc.nbytes:
        return 0
    start = origin(desc)
    for dim, extent in enumerate(desc.padded_shape):
        block_count = extent // _block_size(desc._blocks, dim)
        start += min(byte_strides(desc)[dim], 0) * (block_count - 1)
    return start // 2 if desc.dtype.is_packed else start

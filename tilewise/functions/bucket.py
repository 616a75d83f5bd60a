"""`Bucket` packs many tensors into one flat buffer, as is done with gradients before an all-reduce."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..engines.calls.arguments import Arguments
from ..engines.calls.compiled import CompiledCall
from ..engines.engine import Engine, checked_engine
from ..engines.executable import Executable
from ..memory.adapters.adapter import Adapter
from ..memory.arrays import NUMPY, Array
from ..memory.desc import MemoryDesc
from ..memory.dtypes import TypeName, data_type, promote
from ..memory.errors import InvalidArguments
from ..memory.storage import Memory
from ..primitives.descriptors.operations import Binary, Reorder, checked_sources
from ..primitives.graph.promotion import as_number
from ..primitives.planning.plan import join_plans
from .elementwise import binary, select


class _Packing(CompiledCall):
    """The call that copies each tensor to its slot in a buffer. Its operands may end with a scale."""

    def __init__(self, slots: Sequence[MemoryDesc], flat: MemoryDesc, engine: Engine) -> None:
        super().__init__()
        self._slots, self._flat, self._engine = slots, flat, engine

    def operand_name(self, head: None, count: int, index: int) -> str:
        return f"tensors[{index}]" if index < len(self._slots) else "scale"

    def build(self, head: None, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        scale = terms[len(self._slots)] if arguments.operand_count > len(self._slots) else None
        plans = []
        for index, (desc, slot) in enumerate(zip(terms, self._slots, strict=False)):
            if getattr(desc, "shape", None) != slot.shape:
                raise InvalidArguments(
                    f"tensors[{index}] is {desc}, but the bucket has room for {slot.shape}"
                )
            op = Reorder(desc, slot) if scale is None else Binary("mul", desc, scale, slot)
            plans.append(op.plan)
        return arguments.engine(devices, self._engine).generate(join_plans(plans, self._flat), "pack")


class Bucket:
    """A bucket is one flat `buffer`, with a slot for a tensor of the shape of each of `tensors`.

    The buffer is on their engine, and is an array of the first one's library. Its type is `dtype`, or else
    their promoted type. Each slot is row-major and starts a multiple of `alignment` bytes into the buffer.
    The gaps between slots are zero.

    >>> import numpy as np
    >>> gradients = [np.full((2, 2), 4, np.float32), np.full(3, 8, np.float32)]
    >>> bucket = Bucket(gradients)
    >>> bucket.pack(gradients)
    >>> bucket.scale(1 / 4)[16:19]
    array([2., 2., 2.], dtype=float32)
    """

    def __init__(self, tensors: Sequence[Array], dtype: TypeName | None = None, alignment: int = 64) -> None:
        arguments = Arguments(checked_sources(tensors, "tensors"), (), lambda index: f"tensors[{index}]")
        descs, devices = arguments.describe()
        if None in devices:
            raise InvalidArguments(f"{arguments.name(devices.index(None))} is a number, not a tensor")
        dtype = promote(desc.dtype for desc in descs) if dtype is None else data_type(dtype)
        if not dtype.is_float or dtype.is_packed:
            raise InvalidArguments(f"a bucket holds a floating type of whole bytes, not {dtype}; pass dtype=")
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise InvalidArguments(f"alignment must be a power of two, not {alignment!r}")
        aligned_elements = max(alignment // dtype.width, 1)
        size = 0
        self._slots = []
        for desc in descs:
            self._slots.append(MemoryDesc(desc.shape, dtype, offset=size))
            size += -(-math.prod(desc.shape) // aligned_elements) * aligned_elements  # rounded up
        self.engine = checked_engine(arguments.engine(devices))
        self._flat = MemoryDesc((size,), dtype)
        self._packing = _Packing(self._slots, self._flat, self.engine)
        first_adapter, _, _ = arguments.kinds[0]
        self.buffer = self._allocate(first_adapter, devices[0])
        select(False, self.buffer, 0.0, out=self.buffer)  # This zeroes the buffer on any engine.

    def _allocate(self, adapter: Adapter, device: Any) -> Any:
        if adapter is NUMPY:  # Our own memory starts on a cache line, however small it is.
            return self.engine.create_memory(self._flat).numpy()
        allocator = adapter.allocator(self._flat, device)
        return allocator()[0] if allocator else self.engine.create_memory(self._flat)

    def pack(self, tensors: Sequence[Array], scale: float | None = None) -> None:
        """Copy `tensors` into the buffer in one launch, times `scale` if that is given."""
        if len(checked_sources(tensors, "tensors")) != len(self._slots):
            raise InvalidArguments(f"the bucket holds {len(self._slots)} tensors, not {len(tensors)}")
        factor = () if scale is None else (float(as_number(scale, "scale")),)
        self._packing.run((*tensors, *factor), (self.buffer,))

    def scale(self, factor: float, *, out: Array | None = None) -> Any:
        """Multiply the buffer by `factor`, in place or into `out`, and return the array that was written."""
        return binary(
            "mul", self.buffer, as_number(factor, "factor"), out=self.buffer if out is None else out
        )

    def views(self, buffer: Array | None = None) -> list[Any]:
        """Return a view of each tensor's slot in the buffer, or in another flat array of the same shape."""
        flat: Any = self.buffer if buffer is None else buffer
        shape = getattr(flat, "shape", None)
        if shape != self._flat.shape:
            raise InvalidArguments(f"the buffer must be an array of shape {self._flat.shape}, not {shape}")
        if isinstance(flat, Memory):
            if flat.desc != MemoryDesc(flat.shape, flat.dtype):
                raise InvalidArguments(f"the buffer must be dense, not {flat.desc}")
            descs = (MemoryDesc(slot.shape, flat.dtype, offset=slot.offset) for slot in self._slots)
            return [flat.engine.create_memory(desc, flat) for desc in descs]
        return [
            flat[slot.offset : slot.offset + math.prod(slot.shape)].reshape(slot.shape)
            for slot in self._slots
        ]

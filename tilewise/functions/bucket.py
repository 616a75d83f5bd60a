"""A gradient bucket: many tensors in one flat buffer."""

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
from ..primitives.planning.plan import side_by_side
from .elementwise import binary, select


class _Packing(CompiledCall):
    """The call that copies each tensor to its part of a buffer. A scale may follow the tensors."""

    def __init__(self, parts: Sequence[MemoryDesc], flat: MemoryDesc, engine: Engine) -> None:
        super().__init__()
        self._parts, self._flat, self._engine = parts, flat, engine

    def operand_name(self, head: Any, count: int, index: int) -> str:
        return f"tensors[{index}]" if index < len(self._parts) else "scale"

    def build(self, head: Any, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        scale = terms[len(self._parts)] if arguments.inputs > len(self._parts) else None
        plans = []
        for index, (desc, part) in enumerate(zip(terms, self._parts, strict=False)):
            if getattr(desc, "shape", None) != part.shape:
                raise InvalidArguments(
                    f"tensors[{index}] is {desc}, but the bucket has room for {part.shape}"
                )
            op = Reorder(desc, part) if scale is None else Binary("mul", desc, scale, part)
            plans.append(op.plan)
        return arguments.engine(devices, self._engine).generate(side_by_side(plans, self._flat), "pack")


class Bucket:
    """One flat `buffer`, with room for tensors shaped like `tensors`, on their engine and of their kind.

    Each part is row-major and starts a multiple of `alignment` bytes into it. The gaps are zero.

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
        if not isinstance(alignment, int) or alignment < 1 or alignment & alignment - 1:
            raise InvalidArguments(f"alignment must be a power of two, not {alignment!r}")
        grain, size = max(alignment // dtype.width, 1), 0
        self._parts = []
        for desc in descs:
            self._parts.append(MemoryDesc(desc.shape, dtype, offset=size))
            size += -(-math.prod(desc.shape) // grain) * grain
        self.engine = checked_engine(arguments.engine(devices))
        self._flat = MemoryDesc((size,), dtype)
        self._packing = _Packing(self._parts, self._flat, self.engine)
        self.buffer = self._allocate(arguments.kinds[0][0], devices[0])
        select(False, self.buffer, 0.0, out=self.buffer)

    def _allocate(self, adapter: Adapter, device: Any) -> Any:
        if adapter is NUMPY:  # on a cache line, however small
            return self.engine.create_memory(self._flat).numpy()
        allocator = adapter.allocator(self._flat, device)
        return allocator()[0] if allocator else self.engine.create_memory(self._flat)

    def pack(self, tensors: Sequence[Array], scale: float | None = None) -> None:
        """Copy `tensors` into the buffer in one launch, times `scale` if that is given."""
        if len(checked_sources(tensors, "tensors")) != len(self._parts):
            raise InvalidArguments(f"the bucket holds {len(self._parts)} tensors, not {len(tensors)}")
        factor = () if scale is None else (float(as_number(scale, "scale")),)
        self._packing.run((*tensors, *factor), (self.buffer,))

    def scale(self, factor: float, *, out: Array | None = None) -> Any:
        """Multiply the buffer by `factor`, in place or into `out`, and give the one that was written."""
        return binary(
            "mul", self.buffer, as_number(factor, "factor"), out=self.buffer if out is None else out
        )

    def views(self, buffer: Array | None = None) -> list[Any]:
        """Each tensor's part of the buffer, or of another flat array like it. Nothing is copied."""
        flat: Any = self.buffer if buffer is None else buffer
        shape = getattr(flat, "shape", None)
        if shape != self._flat.shape:
            raise InvalidArguments(f"the buffer must be an array of shape {self._flat.shape}, not {shape}")
        if isinstance(flat, Memory):
            if flat.desc != MemoryDesc(flat.shape, flat.dtype):
                raise InvalidArguments(f"the buffer must be dense, not {flat.desc}")
            descs = (MemoryDesc(part.shape, flat.dtype, offset=part.offset) for part in self._parts)
            return [flat.engine.create_memory(desc, flat) for desc in descs]
        return [
            flat[part.offset : part.offset + math.prod(part.shape)].reshape(part.shape)
            for part in self._parts
        ]

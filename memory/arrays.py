"""Arrays in and out: one adapter for each array library. None of them is imported before the user has."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import dlpack
from .desc import MemoryDesc, from_byte_strides
from .dlpack import HOST, Device
from .dtypes import array_type, data_type
from .errors import InvalidArguments, OutOfMemory
from .storage import Memory, buffer_of

# The data pointer follows the object header in NumPy's C ABI. Reading it there takes a tenth of the
# time of `array.ctypes.data`.
DATA_FIELD = object.__basicsize__
word_at = ctypes.c_size_t.from_address
_LOW_ADDRESSES = 1 << 40  # below this, an address may be an offset from a null pointer


def address_of(array: np.ndarray[Any, Any]) -> int:
    return word_at(id(array) + DATA_FIELD).value


def host_bytes(nbytes: int) -> np.ndarray[Any, Any]:
    """Uninitialised host memory that starts on a cache line."""
    try:
        raw = np.empty(nbytes + 63, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemory(f"cannot allocate {nbytes} bytes on the host") from None
    start = -address_of(raw) % 64
    return raw[start : start + nbytes]


class Library:
    """How to read one library's arrays, and to make new ones."""

    # Whether the library reuses an array's memory only after the work on its current stream.
    stream_ordered = True

    def inspect(self, array: Any) -> tuple[Any, int, Any]:
        """A hashable key for `describe`, the address of element 0, and what keeps that address valid."""
        raise NotImplementedError

    def describe(self, key: Any) -> tuple[MemoryDesc, Device]:
        raise NotImplementedError

    def claim(self, holder: Any) -> None:
        """Refuse an array that must not be written. Otherwise it is about to be."""

    def is_readonly(self, holder: Any) -> bool:
        return False

    def retain(self, holder: Any) -> Any:
        """What keeps the address valid beyond this call, for borrowed memory or a bound primitive."""
        return holder

    def allocator(self, desc: MemoryDesc, device: Device) -> Callable[[], tuple[Any, int]] | None:
        """A function that gives a new array and its address. None: `adopt` takes the engine's memory."""
        return None

    def adopt(self, memory: Memory, like: Any) -> Any:
        """`memory` as an array of the same kind as `like`."""
        return memory

    def current_stream(self, index: int) -> tuple[int, Any]:
        """The handle of the caller's stream on a GPU, and the object that keeps it valid."""
        return 0, None


def _byte_strides(desc: MemoryDesc) -> tuple[int, ...]:
    return tuple(stride * desc.dtype.width for stride in desc.strides)


class _NumPy(Library):
    def inspect(self, array: Any) -> tuple[Any, int, Any]:
        return (array.shape, array.strides, array.dtype), word_at(id(array) + DATA_FIELD).value, array

    def describe(self, key: Any) -> tuple[MemoryDesc, Device]:
        shape, strides, dtype = key
        return from_byte_strides(shape, array_type(dtype), strides), HOST

    def claim(self, holder: Any) -> None:
        if not holder.flags.writeable:
            raise InvalidArguments("it is read-only")

    def is_readonly(self, holder: Any) -> bool:
        return not holder.flags.writeable

    def allocator(self, desc: MemoryDesc, device: Device) -> Callable[[], tuple[Any, int]]:
        shape, dtype, strides, nbytes = desc.shape, desc.dtype.numpy, _byte_strides(desc), desc.nbytes

        def allocate() -> tuple[Any, int]:
            array = np.ndarray(shape, dtype, host_bytes(nbytes) if nbytes >= 4096 else None, 0, strides)
            return array, address_of(array)

        return allocate


class _NumPyScalar(_NumPy):
    def inspect(self, array: Any) -> tuple[Any, int, Any]:
        return super().inspect(np.asarray(array))

    def claim(self, holder: Any) -> None:
        raise InvalidArguments("a NumPy scalar is immutable")


class _Torch(Library):
    def __init__(self) -> None:
        self.torch = sys.modules["torch"]

    def inspect(self, array: Any) -> tuple[Any, int, Any]:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise InvalidArguments(
                "the tensor needs a gradient, which Tilewise would not record; "
                "detach() it, or call under torch.no_grad()"
            )
        if array.layout is not self.torch.strided or array.is_nested:
            raise InvalidArguments("sparse, nested and opaque tensors are not supported; make it dense first")
        try:
            address = array.data_ptr()
        except RuntimeError:
            address = 0
        except ValueError:
            raise InvalidArguments("the tensor has no storage, as its lazy module has not yet run") from None
        if array.is_neg() or (not address and array._is_zerotensor()):
            resolved = array.clone()  # the stored bytes are not the values
            return self.inspect(resolved)[0], resolved.data_ptr(), _Resolved(resolved)
        if 0 < address < _LOW_ADDRESSES and array.storage_offset() and not array.untyped_storage().data_ptr():
            address = 0  # a view into a storage that was freed, as sharded training does
        if not address and array.numel():
            raise InvalidArguments(f"the tensor has no storage of its own (on device {array.device})")
        return (array.shape, array.stride(), array.dtype, array.device), address, array

    def describe(self, key: Any) -> tuple[MemoryDesc, Device]:
        shape, strides, dtype, device = key
        if device.type not in ("cpu", "cuda"):
            raise InvalidArguments(f"no engine runs on PyTorch's device {device}")
        if data_type(dtype).is_packed:
            raise InvalidArguments(
                f"a {dtype} tensor does not give its logical shape; wrap tensor.view(torch.uint8) "
                "with engine.create_memory(desc, ...)"
            )
        place = HOST if device.type == "cpu" else ("cuda", device.index)
        return MemoryDesc(shape, dtype, strides=strides), place

    def claim(self, holder: Any) -> None:
        if type(holder) is _Resolved:
            raise InvalidArguments(
                "the tensor is a lazily negated view or a lazy zero, which cannot be written"
            )
        self.torch._C._increment_version((holder,))  # so that autograd notices a saved tensor changing

    def retain(self, holder: Any) -> Any:
        if type(holder) is _Resolved:
            raise InvalidArguments(
                "a lazily negated view or a lazy zero has no bytes to share; clone() the tensor first"
            )
        return holder.detach()  # an alias, which keeps the storage even after `tensor.data = other`

    def allocator(self, desc: MemoryDesc, device: Device) -> Callable[[], tuple[Any, int]]:
        torch = self.torch
        dtype = getattr(torch, desc.dtype.long_name)
        where = torch.device("cpu") if device == HOST else torch.device(*device)
        shape, strides = desc.shape, desc.strides

        def allocate() -> tuple[Any, int]:
            try:
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=where)
            except RuntimeError as error:
                if "memory" not in str(error):
                    raise
                raise OutOfMemory(str(error)) from None
            return tensor, tensor.data_ptr()

        return allocate

    def current_stream(self, index: int) -> tuple[int, Any]:
        return self.torch._C._cuda_getCurrentRawStream(index), None


class _Resolved:
    """Holds the copy of a tensor with a lazy flag."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class _CuPy(Library):
    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]

    def inspect(self, array: Any) -> tuple[Any, int, Any]:
        return (array.shape, array.strides, array.dtype, array.device.id), array.data.ptr, array

    def describe(self, key: Any) -> tuple[MemoryDesc, Device]:
        shape, strides, dtype, index = key
        return from_byte_strides(shape, array_type(dtype), strides), ("cuda", index)

    def allocator(self, desc: MemoryDesc, device: Device) -> Callable[[], tuple[Any, int]]:
        cupy, strides = self.cupy, _byte_strides(desc)

        def allocate() -> tuple[Any, int]:
            with cupy.cuda.Device(device[1]):
                try:
                    storage = cupy.cuda.alloc(desc.nbytes)
                except MemoryError as error:
                    raise OutOfMemory(str(error)) from None
                return cupy.ndarray(desc.shape, desc.dtype.numpy, storage, strides), storage.ptr

        return allocate

    def current_stream(self, index: int) -> tuple[int, Any]:
        stream = self.cupy.cuda.get_current_stream(index)
        return stream.ptr, stream


class _DLPack(Library):
    stream_ordered = False

    def inspect(self, array: Any) -> tuple[Any, int, Any]:
        imported = dlpack.import_tensor(array)
        return imported[:4], imported.address, imported

    def describe(self, key: Any) -> tuple[MemoryDesc, Device]:
        shape, dtype, strides, device = key
        return MemoryDesc(shape, dtype, strides=strides), device

    def claim(self, holder: Any) -> None:
        if holder.readonly:
            raise InvalidArguments("it is read-only")

    def is_readonly(self, holder: Any) -> bool:
        return bool(holder.readonly)

    def adopt(self, memory: Memory, like: Any) -> Any:
        if not hasattr(like, "__array_namespace__"):
            return memory
        try:
            return like.__array_namespace__().from_dlpack(memory)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArguments(f"a {type(like).__name__} cannot hold {memory.desc}: {error}") from error


class _Jax(_DLPack):
    def __init__(self) -> None:
        self.jax = sys.modules["jax"]

    def inspect(self, array: Any) -> tuple[Any, int, Any]:
        if isinstance(array, self.jax.core.Tracer):
            raise InvalidArguments("a JAX tracer has no data; call Tilewise outside jax.jit")
        if array.is_deleted() or len(array.devices()) != 1:
            raise InvalidArguments("a JAX array must lie whole on one device, and not be deleted")
        if array_type(array.dtype).canonical.is_packed:
            raise InvalidArguments("JAX does not share 4-bit arrays; pass np.asarray(array)")
        return super().inspect(array)

    def claim(self, holder: Any) -> None:
        raise InvalidArguments("a JAX array is immutable; omit out= and use the result")

    def is_readonly(self, holder: Any) -> bool:
        return True

    def adopt(self, memory: Memory, like: Any) -> Any:
        if memory.desc.dtype.bits == 64 and not self.jax.config.jax_enable_x64:  # may change between calls
            raise InvalidArguments(f"JAX would narrow a result of type {memory.dtype}; enable jax_enable_x64")
        if not memory.desc.nbytes:
            return self.jax.numpy.empty(memory.shape, memory.desc.dtype.numpy, device=like.device)
        return self.jax.numpy.from_dlpack(memory)


class _Tilewise(Library):
    """A Memory's address is that of its buffer, and its key has the engine itself."""

    stream_ordered = False

    def inspect(self, array: Any) -> tuple[Any, int, Any]:
        buffer, desc = buffer_of(array), array.desc
        return (desc, desc.layout, array.engine), buffer.address, buffer

    def describe(self, key: Any) -> tuple[MemoryDesc, Device]:
        return key[0], key[-1]

    def claim(self, holder: Any) -> None:
        if holder.readonly:
            raise InvalidArguments("its buffer is read-only, or belongs to an immutable array")


NUMPY: Library = _NumPy()
MEMORY: Library = _Tilewise()
_instance = functools.cache(lambda adapter: adapter())


def _is(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(kind, base)


def _library_of(kind: type) -> Library:
    """The adapter for arrays of the class `kind`."""
    if _is(kind, "numpy.ma", "MaskedArray"):
        raise InvalidArguments("a masked array's mask would be ignored; pass array.filled(...) or array.data")
    if issubclass(kind, np.ndarray):
        return NUMPY
    if issubclass(kind, Memory):
        return MEMORY
    for applies, adapter in (
        (issubclass(kind, np.generic), _NumPyScalar),
        (_is(kind, "torch", "Tensor"), _Torch),
        (_is(kind, "cupy", "ndarray"), _CuPy),
        (_is(kind, "jax", "Array") or kind.__module__.startswith(("jax.", "jaxlib.")), _Jax),
        (hasattr(kind, "__dlpack__"), _DLPack),
    ):
        if applies:
            return _instance(adapter)
    raise InvalidArguments(f"a {kind.__name__} is not an array, a Memory or a number")


library_of: Callable[[type], Library] = functools.lru_cache(maxsize=256)(_library_of)

"""DLPack capsules, read and written through ctypes (see dlpack.h, version 1.1)."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from . import dtypes
from .cpython import capsule_name, capsule_pointer
from .desc import MemoryDesc, byte_strides, is_strided, origin, retyped
from .errors import InvalidArguments

Device = tuple[str, int]  # the kind of engine, and its index
HOST: Device = ("cpu", 0)

# In place of a consumer's stream: no ordering is wanted, as in DLPack; or order with our current stream.
UNORDERED, CURRENT_STREAM = -1, -2
_LEGACY_STREAM = 1  # CUDA's legacy default stream

# The values of DLDeviceType. 3 is pinned host memory, and 13 is managed memory.
_ENGINE_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}
_ROCM_DEVICE_CODES = (10, 11)
_DEVICE_CODES = {"cpu": 1, "cuda": 2}
_READ_ONLY, _IS_COPY = 1, 2  # the flags of a versioned tensor
# The type for each DLDataTypeCode and number of bits.
_TYPES = {
    **{(0, dtype.bits): dtype for dtype in (dtypes.S8, dtypes.S16, dtypes.S32, dtypes.S64)},
    **{(1, dtype.bits): dtype for dtype in (dtypes.U8, dtypes.U16, dtypes.U32, dtypes.U64)},
    **{(2, dtype.bits): dtype for dtype in (dtypes.F16, dtypes.F32, dtypes.F64)},
    (4, 16): dtypes.BF16,
    (6, 8): dtypes.BOOL,
    (10, 8): dtypes.F8_E4M3,
    (12, 8): dtypes.F8_E5M2,
    (14, 8): dtypes.E8M0,
}
_FP4_PAIR = 17, 4, 2  # code, bits and lanes
_TYPE_CODES = {dtype: code for (code, _), dtype in _TYPES.items()}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


def _read_capsule(capsule: object) -> tuple[_DLTensor, int]:
    """Return the tensor in a capsule, which may be changed in place, and its flags."""
    name = capsule_name(capsule)
    pointer = capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _DLTensor.from_address(pointer), 0
    if name != b"dltensor_versioned":
        raise BufferError(f"its capsule is named {name!r}")
    managed = _DLManagedTensorVersioned.from_address(pointer)
    if managed.version[0] != 1:
        raise BufferError(f"its major version is {managed.version[0]}")
    return managed.tensor, managed.flags


class DLPackTensor(NamedTuple):
    """Another library's tensor. The capsule is never consumed, so dropping it releases the tensor."""

    shape: tuple[int, ...]
    dtype: dtypes.DataType
    strides: tuple[int, ...]  # in elements; empty if the producer leaves them out, for row-major
    device: Device
    address: int
    readonly: bool
    capsule: Any


def import_tensor(array: Any) -> DLPackTensor:
    """Borrow `array`. On a GPU, its producer orders pending work before the default stream."""
    try:
        device_type, index = array.__dlpack_device__()
        kind = _ENGINE_KINDS.get(int(device_type))
        if kind is None:
            name = " (ROCm)" if int(device_type) in _ROCM_DEVICE_CODES else ""
            raise BufferError(f"device type {int(device_type)}{name} is neither the CPU nor CUDA")
        options = {"stream": _LEGACY_STREAM} if kind == "cuda" else {}
        try:
            capsule = array.__dlpack__(max_version=(1, 1), **options)
        except TypeError:  # a producer from before DLPack 1.0
            capsule = array.__dlpack__(**options)
        tensor, flags = _read_capsule(capsule)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArguments(f"it cannot be shared through DLPack: {error}") from error
    dtype = _TYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise InvalidArguments(f"DLPack type code {tensor.code} with {tensor.bits} bits is not supported")
    return DLPackTensor(
        tuple(tensor.shape[: tensor.ndim]),
        dtype,
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else (),
        HOST if kind == "cpu" else (kind, int(index)),
        tensor.data + tensor.byte_offset,
        bool(flags & (_READ_ONLY | _IS_COPY)),  # what is written to a copy would be lost
        capsule,
    )


class _ArrayInterfaceHolder:
    """An object from which NumPy makes an array over given memory. The array keeps it, and so `owner`."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def unsigned_view(desc: MemoryDesc, address: int, readonly: bool, owner: object) -> np.ndarray[Any, Any]:
    """Return a NumPy array of unsigned integers over a strided tensor. It keeps `owner` alive."""
    width = desc.dtype.width
    if not desc.nbytes:
        return np.empty(desc.shape, f"u{width}")
    interface = {
        "version": 3,
        "shape": desc.shape,
        "typestr": np.dtype(f"u{width}").str,
        "strides": byte_strides(desc),
        "data": (address + origin(desc), readonly),
    }
    return np.asarray(_ArrayInterfaceHolder(owner, interface))


def exported_desc(desc: MemoryDesc) -> MemoryDesc | None:
    """Return the descriptor of the elements that a capsule of a tensor has, or None if there can be none.

    The elements of an fp4 capsule are pairs, as in PyTorch.
    """
    if desc.dtype is dtypes.F4_E2M1:
        return retyped(desc, dtypes.U8)
    return desc if is_strided(desc) and desc.dtype in _TYPE_CODES else None


def export_tensor(
    desc: MemoryDesc, device: Device, address: int, readonly: bool, owner: object, max_version: Any
) -> Any:
    """Return a capsule for a tensor, which keeps `owner` alive.

    NumPy makes it, over an array that is never read, and the type and device are then corrected.
    That way the deleter is C code, which a consumer may call from any thread and at any time.
    """
    elements = exported_desc(desc)
    if elements is None:
        raise BufferError(
            f"DLPack cannot express {desc}; reorder it to a plain layout of whole bytes, or take as_bytes()"
        )
    capsule = unsigned_view(elements, address, readonly, owner).__dlpack__(max_version=max_version)
    tensor, _ = _read_capsule(capsule)
    if desc.dtype.is_packed:
        tensor.code, tensor.bits, tensor.lanes = _FP4_PAIR
    else:
        tensor.code = _TYPE_CODES[desc.dtype]
    tensor.device_type, tensor.device_id = device_code(device)
    if not desc.nbytes:
        tensor.data = 0
    return capsule


def device_code(device: Device) -> tuple[int, int]:
    """Return DLPack's (device type, index) for a device."""
    kind, index = device
    if kind not in _DEVICE_CODES:
        raise BufferError(f"memory of a {kind} engine cannot be shared through DLPack")
    return _DEVICE_CODES[kind], index


def mark_as_copy(capsule: Any) -> Any:
    """Flag a capsule as holding a copy, and return it. A capsule from before version 1.0 has no flags."""
    if (name := capsule_name(capsule)) == b"dltensor_versioned":
        _DLManagedTensorVersioned.from_address(capsule_pointer(capsule, name)).flags |= _IS_COPY
    return capsule

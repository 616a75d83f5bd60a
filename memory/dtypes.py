"""Element types, their spellings and their promotion.

A 4-bit type is *packed*: two elements share a byte. ml_dtypes keeps one such element in each byte, so each
packed type has an unpacked twin, such as "s4_unpacked", which describes those arrays.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from .errors import InvalidArguments


class DataType(str):
    """An element type. It is a string of its short name, so `desc.dtype == "f32"` holds."""

    kind: str  # "f" floating, "s" signed, "u" unsigned, "b" bool
    bits: int  # as stored
    long_name: str  # as NumPy, ml_dtypes and PyTorch spell it
    canonical: DataType  # the packed type, for an unpacked twin; otherwise the type itself

    @property
    def numpy(self) -> np.dtype[Any]:
        """The dtype of NumPy, or else of ml_dtypes."""
        if hasattr(np, self.long_name):
            return np.dtype(self.long_name)
        import ml_dtypes  # it can take a second to import, which most programs need not pay

        return np.dtype(getattr(ml_dtypes, self.long_name))

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_packed(self) -> bool:
        return self.bits == 4

    @property
    def width(self) -> int:
        """The size of an element in address units: bytes, or half bytes for a packed type."""
        return max(self.bits // 8, 1)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type or bool."""
        bits = 1 if self.kind == "b" else self.canonical.bits
        return (-(1 << bits - 1), (1 << bits - 1) - 1) if self.kind == "s" else (0, (1 << bits) - 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return data_type, (str(self),)


class _TorchType(Protocol):
    """A `torch.dtype`, as the type checker knows it without importing PyTorch."""

    @property
    def is_floating_point(self) -> bool: ...


TypeName = str | np.dtype[Any] | type | _TorchType  # whatever `data_type` takes
_BY_NAME: dict[str, DataType] = {}
_BY_NUMPY_NAME: dict[str, DataType] = {}  # in which a 4-bit type is the unpacked twin


def _define(name: str, kind: str, bits: int, long_name: str) -> DataType:
    dtype = DataType(name)
    dtype.kind, dtype.bits, dtype.long_name, dtype.canonical = kind, bits, long_name, dtype
    _BY_NAME[name] = _BY_NAME[long_name] = _BY_NUMPY_NAME[long_name] = dtype
    if bits == 4:
        unpacked = DataType(f"{name}_unpacked")
        unpacked.kind, unpacked.bits, unpacked.long_name, unpacked.canonical = kind, 8, long_name, dtype
        _BY_NAME[unpacked] = _BY_NUMPY_NAME[long_name] = unpacked
    return dtype


F64 = _define("f64", "f", 64, "float64")
F32 = _define("f32", "f", 32, "float32")
F16 = _define("f16", "f", 16, "float16")
BF16 = _define("bf16", "f", 16, "bfloat16")
F8_E4M3 = _define("f8_e4m3", "f", 8, "float8_e4m3fn")
F8_E5M2 = _define("f8_e5m2", "f", 8, "float8_e5m2")
F4_E2M1 = _define("f4_e2m1", "f", 4, "float4_e2m1fn")
E8M0 = _define("e8m0", "f", 8, "float8_e8m0fnu")
S64, S32, S16, S8 = (_define(f"s{bits}", "s", bits, f"int{bits}") for bits in (64, 32, 16, 8))
U64, U32, U16, U8 = (_define(f"u{bits}", "u", bits, f"uint{bits}") for bits in (64, 32, 16, 8))
S4 = _define("s4", "s", 4, "int4")
U4 = _define("u4", "u", 4, "uint4")
BOOL = _define("bool", "b", 8, "bool")

_TYPE_NAMES = " ".join(dict.fromkeys(dtype.canonical for dtype in _BY_NAME.values()))
_BY_NAME.update(half=F16, double=F64, float4_e2m1fn_x2=F4_E2M1)


def data_type(spec: object) -> DataType:
    """Return the type named by a short or long name, or by a NumPy, ml_dtypes, JAX or PyTorch dtype."""
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        dtype = _BY_NAME.get(str(spec).removeprefix("torch."))
        if dtype is not None:
            return dtype
    elif isinstance(spec, np.dtype | type):
        with contextlib.suppress(TypeError):  # an abstract type, such as np.floating
            return array_type(np.dtype(spec)).canonical
    raise InvalidArguments(f"unknown or unsupported data type {spec!r}; the types are {_TYPE_NAMES}")


def array_type(dtype: np.dtype[Any]) -> DataType:
    """Return the type of a NumPy array's elements as they lie in memory, so unpacked if it has 4 bits."""
    if isinstance(dtype, np.dtype) and dtype.isnative and dtype.name in _BY_NUMPY_NAME:
        return _BY_NUMPY_NAME[dtype.name]
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        raise InvalidArguments(
            f"dtype {dtype.str!r} has another byte order; convert it with a.astype(a.dtype.newbyteorder('='))"
        )
    raise InvalidArguments(f"dtype {dtype} is not supported; the types are {_TYPE_NAMES}")


def category(dtype: DataType) -> int:
    """Return the rank of a type's kind in PyTorch's promotion: 0 for bool, 1 for integers, 2 for floats."""
    return {"b": 0, "f": 2}.get(dtype.kind, 1)


def promote(dtypes: Iterable[DataType]) -> DataType:
    """Return the common type of some types, as PyTorch promotes them.

    A pair that PyTorch refuses gets the narrowest type that holds both, or s64 if no integer type does.

    >>> promote([U8, S8]), promote([F16, BF16]), promote([S64, F16]), promote([U32, S8])
    ('s16', 'f32', 'f16', 's64')
    """
    return functools.reduce(_promote_pair, (dtype.canonical for dtype in dtypes))


def _promote_pair(a: DataType, b: DataType) -> DataType:
    if a is b or category(a) != category(b):
        return max(a, b, key=category)
    if a.is_float:
        if E8M0 in (a, b):
            return F64 if F64 in (a, b) else F32
        if a.bits != b.bits:
            return a if a.bits > b.bits else b
        return F16 if a.bits == 8 else F32  # two formats of one size need the next size
    low, high = min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])
    for dtype in (a, b, S8, S16, S32):
        if dtype.bounds[0] <= low and high <= dtype.bounds[1]:
            return dtype
    return S64

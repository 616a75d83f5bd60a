"""Every use of the C interfaces of CPython and NumPy, and of the layouts of their objects.

Importing this module checks the layouts, so a release that changes them is refused rather than misread.
"""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import numpy as np

TESTED = "CPython 3.11 to 3.14, and NumPy 2.1 to 2.5"

HEADER_BYTES = object.__basicsize__
# The positions of some fields, in 8-byte words: the class of any object, and what follows an array's header.
TYPE = HEADER_BYTES // 8 - 1
DATA, RANK, SHAPE, STRIDES, _BASE, DTYPE, FLAGS = range(TYPE + 1, TYPE + 8)
WRITEABLE = 0x400  # among an array's flags

# In a view of all memory that starts one header in, an array's data pointer is word `id(array) >> 3`.
# Reading it there takes a twentieth of the time of `array.ctypes.data`.
DATA_POINTERS = memoryview((ctypes.c_char * (1 << 62)).from_address(HEADER_BYTES)).cast("B").cast("Q")

# Whether NumPy asks for huge pages, which it does not under NUMPY_MADVISE_HUGEPAGE=0.
NUMPY_ASKS_FOR_HUGE_PAGES: bool = np._core.multiarray._get_madvise_hugepage()  # type: ignore[attr-defined]

_FASTCALL = 0x80  # the convention in which a function gets its arguments as an array and a count
_SET_HANDLER = 304  # the position of `PyDataMem_SetHandler` in NumPy's table of functions
_Object, _Pointer = ctypes.py_object, ctypes.c_void_p


def c_api_function(name: str, result: Any, *parameters: Any) -> Any:
    """Return a function of CPython's C interface, with these ctypes. It is called with the GIL held."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def address_of_function(name: str) -> int | None:
    """Return the address of a function of CPython's C interface, for native code to call."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), _Pointer).value


new_capsule = c_api_function("PyCapsule_New", _Object, _Pointer, _Pointer, _Pointer)
capsule_name = c_api_function("PyCapsule_GetName", ctypes.c_char_p, _Object)
capsule_pointer = c_api_function("PyCapsule_GetPointer", _Pointer, _Object, ctypes.c_char_p)


def keep_forever(value: object) -> None:
    """Keep an object alive even while the interpreter ends, as native threads may still be using it."""
    c_api_function("Py_IncRef", None, _Object)(_Object(value))


def object_with_id(number: int) -> Any:
    """Return the object that has this `id`. The caller must know that it is alive."""
    return ctypes.cast(number, _Object).value


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", _Pointer),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def new_builtin(name: str, address: int, owner: object) -> Callable[..., Any]:
    """Return a built-in function that calls `address` with `owner`, its arguments and their count."""
    method = _PyMethodDef(name.encode(), address, _FASTCALL)
    keep_forever(method)
    new = c_api_function("PyCFunction_NewEx", _Object, _Pointer, _Object, _Pointer)
    return new(ctypes.addressof(method), owner, None)


def numpy_handler_setter() -> Callable[[Any], Any]:
    """Return NumPy's function that sets the allocator of the current context, from a capsule."""
    table = capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return ctypes.PYFUNCTYPE(_Object, _Object)(ctypes.cast(table, ctypes.POINTER(_Pointer))[_SET_HANDLER])


def address_of(array: np.ndarray[Any, Any]) -> int:
    """Return the address of a NumPy array's element 0."""
    return DATA_POINTERS[id(array) >> 3]


def _has_the_known_layout(array: np.ndarray[Any, Any]) -> bool:
    words = (ctypes.c_uint64 * (FLAGS + 1)).from_address(id(array))
    return (
        words[TYPE] == id(type(array))
        and words[DATA] == array.ctypes.data
        and words[RANK] & 0xFFFFFFFF == array.ndim  # a C int, in the low half of its word
        and words[DTYPE] == id(array.dtype)
        and words[FLAGS] & WRITEABLE != 0
    )


if not _has_the_known_layout(np.empty((1, 1))):
    raise ImportError(
        f"Tilewise cannot read the arrays of NumPy {np.__version__} on Python {platform.python_version()}; "
        f"it is tested with {TESTED}"
    )

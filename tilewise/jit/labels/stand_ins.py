"""Defines what the builder of a region holds in place of the objects of xarray, pandas and Dask."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..python.attributes import UserObject
from ..regions import layouts
from ..regions.labelled import Labelled
from ..regions.prologue import PythonTerm
from ..regions.values import Traced, TracedArray, decline
from .libraries import Library

if TYPE_CHECKING:
    from ..regions.epilogue import Epilogue

Dims = tuple[Hashable, ...]
MINIATURE_EXTENT = 3


class Field(NamedTuple):
    """A field is an array with named dimensions. The array is a real one, or a stand-in."""

    dims: Dims
    data: Any


class FieldStructure(NamedTuple):
    """This is what a region's guards fix of a field."""

    key: Hashable  # the name of a Dataset's variable, and otherwise None
    dims: Dims
    dtype: np.dtype[Any]
    layout: layouts.DimOrder
    is_lazy: bool = False  # It is a Dask array.
    is_index: bool = False  # It is a coordinate that has an index.

    def miniature(self) -> np.ndarray[Any, Any]:
        array = layouts.miniature(self.layout, self.dtype)
        array[...] = 1
        return array


Structure = tuple[FieldStructure, ...]


def is_plain_type(dtype: object) -> bool:
    """Return whether a type is a bool, an integer, float32 or float64, in the machine's byte order."""
    return isinstance(dtype, np.dtype) and dtype.char in "?bhilqBHILQfd" and dtype.isnative


class LabelledValue(Labelled):
    """A labelled value stands for an operand or a result, with a stand-in for the array of each field."""

    def __init__(self, library: Library, miniature: PythonTerm, fields: dict[Hashable, Field]) -> None:
        self.library = library
        self.python_class = library.class_for(miniature.value)
        self.miniature = miniature
        self.fields = fields
        self.labels: PythonTerm | None = None  # of a live result: what `assemble` takes, from the prologue

    @property
    def parts(self) -> Sequence[Traced]:
        return [field.data for field in self.fields.values()]

    def rebuild(self, epilogue: Epilogue) -> PythonTerm:
        assert self.labels is not None
        arrays = map(epilogue.rebuild, self.parts)
        return epilogue.call(self.library.assemble, epilogue.input(self.labels), *arrays)


def member_of(owner: UserObject, key: str) -> UserObject:
    return owner[key]


class Member(Labelled):
    """A member stands for a column, a variable or a coordinate that is taken from a real object.

    The library makes a new object each time. So the prologue makes one for all the operands that are this
    member, and the epilogue makes one for each that is live.
    """

    def __init__(self, library: Library, owner: PythonTerm, key: PythonTerm | str) -> None:
        self.library = library
        self.python_class = library.member_class
        self.owner = owner
        self.key = key

    def rebuild(self, epilogue: Epilogue) -> PythonTerm:
        key = self.key if isinstance(self.key, str) else epilogue.input(self.key)
        return epilogue.call(member_of, epilogue.input(self.owner), key)


class ComputedNumber(Labelled):
    """A computed number stands for a Python number that a kernel gives, as pandas may for a reduction."""

    def __init__(self, library: Library, python_class: type, scalar: TracedArray) -> None:
        self.library = library
        self.python_class = python_class
        self.scalar = scalar

    @property
    def parts(self) -> Sequence[Traced]:
        return [self.scalar]

    def rebuild(self, epilogue: Epilogue) -> PythonTerm:
        return epilogue.call(self.python_class, epilogue.rebuild(self.scalar))


class RollingWindows(Labelled):
    """These stand for the result of `rolling`, which the region must go on to reduce."""

    obstacle = "its windows are not reduced at once"

    def __init__(self, source: LabelledValue, miniature: PythonTerm, window: Window) -> None:
        self.library = source.library
        self.python_class = type(miniature.value)
        self.source = source
        self.miniature = miniature
        self.window = window


class Window(NamedTuple):
    """A window says which elements a rolling reduction takes."""

    dim: Hashable
    length: int
    min_count: int
    is_centred: bool


def checked_window(
    dim: Hashable, length: UserObject, min_count: UserObject, is_centred: UserObject
) -> Window:
    """Return a window, or decline options that the libraries refuse or treat in ways of their own."""
    min_count = length if min_count is None else min_count
    if (type(length), type(min_count), type(is_centred)) != (int, int, bool) or not 1 <= min_count <= length:
        decline("a window has no rule with these options")
    return Window(dim, length, min_count, is_centred)

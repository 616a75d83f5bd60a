"""Puts the labels of DataArrays and Datasets on miniatures, and those of a miniature on a result.

A miniature has all its object's attributes and encodings, and a miniature of each coordinate. The operands of
a region have equal indexes, but other coordinates may conflict, as the scalars that `sel` leaves do. So each
of those is filled with the number of the first operand that has an equal one.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from xarray.indexes import PandasIndex

from ..python.attributes import UserObject
from .for_pandas import is_same_index
from .labelling import UnknownLabels, copied, frozen
from .operations import Axes
from .stand_ins import MINIATURE_EXTENT, Structure

_Variables = Mapping[Hashable, Any]


def _variables(value: UserObject) -> _Variables:
    """Return all the variables of an object in their order. A DataArray's own has the key None."""
    return value._variables if type(value) is xr.Dataset else {**value._coords, None: value._variable}


def _coordinates(value: UserObject) -> _Variables:
    if type(value) is xr.DataArray:
        return value._coords
    return {name: variable for name, variable in value._variables.items() if name in value._coord_names}


def data_variables(value: UserObject) -> _Variables:
    """Return the variables that are not coordinates."""
    if type(value) is xr.DataArray:
        return {None: value._variable}
    return {name: variable for name, variable in value._variables.items() if name not in value._coord_names}


def _is_same_index(a: PandasIndex, b: PandasIndex) -> bool:
    return a.coord_dtype == b.coord_dtype and is_same_index(a.index, b.index)


def merged_axes(axes: Axes | None, value: UserObject) -> Axes | None:
    """Return some axes and those of an object, or None if xarray would have to align them."""
    merged, indexes = dict(axes or {}), value._indexes
    sizes = value._dims if type(value) is xr.Dataset else dict(zip(value.dims, value.shape, strict=True))
    if any(type(index) is not PandasIndex or index.dim != name for name, index in indexes.items()):
        return None
    for dim, extent in sizes.items():
        index = indexes.get(dim)
        known_extent, known = merged.get(dim, (extent, None))
        if known_extent != extent or not extent:
            return None
        if known is None:
            merged[dim] = extent, index
        elif index is not None and index is not known and not _is_same_index(index, known):
            return None
    return merged


def _is_same_coordinate(a: xr.Variable, b: xr.Variable) -> bool:
    """Return whether two coordinates are equal, if that takes no loading and no broadcasting."""
    if a.dims != b.dims or a.dtype != b.dtype:
        raise UnknownLabels
    if a._data is b._data:
        return True
    if type(a._data) is not np.ndarray or type(b._data) is not np.ndarray:
        raise UnknownLabels
    return bool(a.equals(b))


def _first_with_equal(operands: Sequence[UserObject], place: int, name: Hashable, own: xr.Variable) -> int:
    """Return the first operand that has the same coordinate without an index as the one at `place`."""
    for earlier, operand in enumerate(operands[:place]):
        other = _coordinates(operand).get(name)
        if other is own or (
            other is not None and name not in operand._indexes and _is_same_coordinate(other, own)
        ):
            return earlier
    return place


def _metadata_key(owner: UserObject) -> Hashable:
    attrs, encoding = owner._attrs, owner._encoding
    return frozen(attrs) if attrs else None, frozen(encoding, is_compared=False) if encoding else None


def labels_key(operands: Sequence[UserObject]) -> Hashable:
    """Return all that `labelled_miniatures` takes from some operands."""
    key: list[Hashable] = []
    described: dict[int, Any] = {}  # by the id of a variable, as operands share their coordinates
    for place, operand in enumerate(operands):
        key.append(_metadata_key(operand) if type(operand) is xr.Dataset else frozen(operand._name))
        coordinates = _coordinates(operand)
        for name, variable in _variables(operand).items():
            if id(variable) not in described:
                units = tuple([extent == 1 for extent in variable.shape])
                described[id(variable)] = type(variable), variable._dims, units, _metadata_key(variable)
            is_plain_coordinate = name in coordinates and name not in operand._indexes
            first = _first_with_equal(operands, place, name, variable) if is_plain_coordinate else None
            key.append((name, first, described[id(variable)]))
    return tuple(key)


def _new(
    kind: Any,
    variables: dict[Hashable, Any],
    indexes: dict[Hashable, Any],
    coordinates: set[Hashable],
    like: UserObject,
) -> UserObject:
    """Return an object of some variables. It has the name, or the attributes and encoding, of `like`."""
    if kind is xr.DataArray:
        variable = variables.pop(None)
        return xr.DataArray._construct_direct(variable, variables, like and like[0], indexes)
    attrs, encoding = copied(like or (None, None))
    return xr.Dataset._construct_direct(variables, coordinates, None, attrs, indexes, encoding)


def _own_labels(value: UserObject) -> tuple[object, ...]:
    return (value._name,) if type(value) is xr.DataArray else (value._attrs, value._encoding)


def _bare_variables(structure: Structure) -> dict[Hashable, Any]:
    return {
        field.key: (xr.IndexVariable if field.is_index else xr.Variable)(field.dims, field.miniature())
        for field in structure
    }


def bare_miniature(kind: type, structure: Structure) -> UserObject:
    """Return a miniature that has no labels."""
    return _new(kind, _bare_variables(structure), {}, set(), None)


def _take_metadata(variable: xr.Variable, source: xr.Variable) -> xr.Variable:
    variable._attrs, variable._encoding = copied(source._attrs), copied(source._encoding)
    return variable


def _labelled_miniature(structure: Structure, operands: Sequence[UserObject], place: int) -> UserObject:
    operand, fields = operands[place], _bare_variables(structure)
    variables, indexes = {}, {}
    for name, real in _variables(operand).items():
        shape = [1 if extent == 1 else MINIATURE_EXTENT for extent in real.shape]
        if name in fields:
            variable = fields[name]
        elif name in operand._indexes:
            indexes[name] = PandasIndex(np.arange(shape[0]), name)
            variable = indexes[name].create_variables()[name]
        else:
            variable = type(real)(real.dims, np.full(shape, _first_with_equal(operands, place, name, real)))
        variables[name] = _take_metadata(variable, real)
    return _new(type(operand), variables, indexes, set(_coordinates(operand)), _own_labels(operand))


def labelled_miniatures(
    structures: Sequence[tuple[type, Structure]], operands: Sequence[UserObject]
) -> list[UserObject]:
    """Return a miniature of each operand, with its labels."""
    return [_labelled_miniature(structure, operands, n) for n, (_, structure) in enumerate(structures)]


class _Origin(NamedTuple):
    """An origin says where a coordinate of a result comes from."""

    place: int  # of the operand
    is_same_object: bool
    is_copy: bool  # It shares no memory with the operand's.
    key: dict[Hashable, slice]  # for the dimensions that `diff` has shortened


def _origin(name: Hashable, result: UserObject, miniatures: Sequence[UserObject]) -> _Origin:
    variable, is_index = _coordinates(result)[name], name in result._indexes
    candidates = {
        place: _coordinates(operand)[name]
        for place, operand in enumerate(miniatures)
        if name in _coordinates(operand) and (name in operand._indexes) == is_index
    }
    key = {dim: slice(1, None) for dim, extent in variable.sizes.items() if extent == MINIATURE_EXTENT - 1}
    for place, candidate in candidates.items():
        if candidate is variable:
            return _Origin(place, True, False, key)
    for place, candidate in candidates.items():
        if np.may_share_memory(candidate.values, variable.values):
            return _Origin(place, False, False, key)
    place = min(candidates) if is_index else int(variable.values.flat[0])
    return _Origin(place, False, not is_index, key)


class _ResultLabels(NamedTuple):
    """A template is a result in miniature, with the origin of each coordinate."""

    kind: type
    variables: _Variables
    indexed: tuple[Hashable, ...]
    own_labels: tuple[object, ...]
    origins: dict[Hashable, _Origin]


def template(result: UserObject, miniatures: Sequence[UserObject], members: Set[int]) -> _ResultLabels:
    """Return the labels of a result in miniature, in terms of those of the operands."""
    origins = {name: _origin(name, result, miniatures) for name in _coordinates(result)}
    return _ResultLabels(
        type(result), _variables(result), tuple(result._indexes), _own_labels(result), origins
    )


def _real_coordinate(
    name: Hashable, example: xr.Variable, origin: _Origin, operand: UserObject
) -> xr.Variable:
    real = operand._coords[name] if type(operand) is xr.DataArray else operand._variables[name]
    if origin.is_same_object:
        return real
    if origin.key:
        real = real.isel(origin.key)
    return _take_metadata(real.copy(deep=origin.is_copy), example)


def assemble(labels: tuple[_ResultLabels, Sequence[UserObject]], *arrays: UserObject) -> UserObject:
    """Return a DataArray or a Dataset of some arrays."""
    (kind, examples, indexed, own_labels, origins), operands = labels
    remaining, variables, indexes = iter(arrays), {}, {}
    for name, example in examples.items():
        if name in origins:
            variables[name] = _real_coordinate(name, example, origins[name], operands[origins[name].place])
        else:
            variables[name] = _take_metadata(xr.Variable(example.dims, next(remaining)), example)
    for name in indexed:
        index, key = operands[origins[name].place]._indexes[name], origins[name].key
        indexes[name] = index.isel(key) if key else index
    return _new(kind, variables, indexes, set(origins), own_labels)

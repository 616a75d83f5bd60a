"""The adapter of xarray's DataArrays and Datasets, whose arrays are NumPy's or Dask's."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar

import numpy as np
import xarray as xr
from xarray.core.options import OPTIONS

from ..python.attributes import UserObject
from ..regions import layouts
from ..regions.trees import map_leaves
from ..regions.values import Traced, decline
from . import rules, xarray_labels
from .chunks import is_dask_array, lazy_structure
from .operations import Arguments, LabelledLibrary
from .rules import FieldTarget
from .stand_ins import Field, FieldStructure, LabelledValue, Structure, Window, checked_window, is_plain_type

_get_options = operator.itemgetter(*(name for name in OPTIONS if not name.startswith(("display", "cmap"))))


def _where(target: FieldTarget, cond: Traced, x: Traced, y: Traced, keep_attrs: Traced = None) -> Traced:
    return rules.select(target, *map(target.aligned, (cond, x, y)))


def _where_method(target: FieldTarget, field: Field, cond: Traced, other: Traced = math.nan) -> Traced:
    return _where(target, cond, field, other)


def _fillna(target: FieldTarget, field: Field, value: Traced) -> Traced:
    return _where(target, Field(field.dims, rules.is_not_null(target, field)), field, value)


def _clip(
    target: FieldTarget, field: Field, min: Traced = None, max: Traced = None, *, keep_attrs: Traced = None
) -> Traced:
    return rules.elementwise(np.clip)(target, field, min, max)


def _clip_function(target: FieldTarget, field: Traced, low: Traced, high: Traced, /) -> Traced:
    """Return `np.clip`, which converts a DataArray to an array, and so takes the bounds by position."""
    if type(field) is not Field or Field in (type(low), type(high)):
        decline("np.clip drops the labels of its bounds")
    return rules.elementwise(np.clip)(target, Field(field.dims, rules.in_memory(field)), low, high)


def _skips_nan(target: FieldTarget, skipna: Traced) -> bool:
    return skipna is None or bool(target.tracer.pinned(skipna))


def _reduction(
    name: str,
    target: FieldTarget,
    field: Field,
    dim: Traced = None,
    *,
    skipna: Traced = None,
    keep_attrs: Traced = None,
) -> Traced:
    return rules.reduce(target, name, field, _skips_nan(target, skipna))


def _spread(
    name: str,
    target: FieldTarget,
    field: Field,
    dim: Traced = None,
    *,
    skipna: Traced = None,
    ddof: Traced = 0,
    keep_attrs: Traced = None,
) -> Traced:
    return rules.reduce(target, name, field, _skips_nan(target, skipna), ddof=ddof)


def _cumsum(
    target: FieldTarget, field: Field, dim: Traced, *, skipna: Traced = None, keep_attrs: Traced = None
) -> Traced:
    if dim not in field.dims:
        decline("it has no rule with these options")
    data = rules.in_memory(field)
    function = np.nancumsum if _skips_nan(target, skipna) and data.dtype.kind == "f" else np.cumsum
    return target.call(function, data, field.dims.index(dim))


def _shift(
    target: FieldTarget, field: Field, shifts: Traced = None, fill_value: Traced = math.nan, **counts: Traced
) -> Traced:
    counts = shifts or counts
    if len(counts) != 1 or not counts.keys() <= set(field.dims):
        decline("it has no rule with these options")
    ((dim, count),) = counts.items()
    return rules.shift(target, field, dim, count, fill_value)


def _diff(target: FieldTarget, field: Field, dim: Traced) -> Traced:
    """Return a difference. Its miniature is shorter by one, which is how `xarray_labels` knows it."""
    data = rules.in_memory(field)
    if dim not in field.dims or target.shape[field.dims.index(dim)] != 2:
        decline("it has no rule with these options")
    target.check_extent(dim, 3)
    axis = field.dims.index(dim)
    return target.call(operator.sub, rules.along(data, axis, 1, None), rules.along(data, axis, None, -1))


def _sign(count: object) -> object:
    return (count > 0) - (count < 0) if type(count) is int else count


def _field_structure(key: Hashable, variable: xr.Variable) -> FieldStructure | None:
    dims, data = variable.dims, variable._data
    if len(set(dims)) < len(dims) or any(type(dim) is not str for dim in dims):
        return None
    if is_dask_array(data):
        return lazy_structure(key, dims, data)
    is_index = type(variable) is xr.IndexVariable
    if is_index and is_plain_type(variable.dtype):
        data = variable.values
    if type(data) is not np.ndarray or not is_plain_type(data.dtype) or not data.size:
        return None
    return FieldStructure(key, dims, data.dtype, layouts.layout_of(data), is_index=is_index)


class _Xarray(LabelledLibrary):
    name = "xarray"
    member_class = xr.DataArray
    array_attributes = ("values", "data")
    methods: ClassVar[Mapping[str, rules.FieldRule]] = {
        **{name: functools.partial(_reduction, name) for name in ("sum", "mean", "min", "max", "count")},
        **{name: functools.partial(_reduction, name, skipna=False) for name in ("any", "all")},
        **{name: functools.partial(_spread, name) for name in ("var", "std")},
        "astype": rules.astype,
        "clip": _clip,
        "cumsum": _cumsum,
        "diff": _diff,
        "fillna": _fillna,
        "isnull": rules.is_null,
        "notnull": rules.is_not_null,
        "shift": _shift,
        "where": _where_method,
    }
    functions: ClassVar[Mapping[int, rules.FieldRule]] = {id(xr.where): _where, id(np.clip): _clip_function}

    merged_axes = staticmethod(xarray_labels.merged_axes)
    miniature = staticmethod(xarray_labels.bare_miniature)
    labels_key = staticmethod(xarray_labels.labels_key)
    labelled_miniatures = staticmethod(xarray_labels.labelled_miniatures)
    template = staticmethod(xarray_labels.template)
    assemble = staticmethod(xarray_labels.assemble)

    def options(self) -> Hashable:
        return _get_options(OPTIONS)

    def fields(self, value: UserObject) -> dict[Hashable, Field]:
        variables = xarray_labels.data_variables(value).items()
        return {key: Field(variable.dims, variable.data) for key, variable in variables}

    def array(self, value: UserObject, key: Hashable) -> UserObject:
        return (value.variable if key is None else value._variables[key]).data

    def structure(self, value: UserObject) -> Structure | None:
        fields = []
        for key, variable in xarray_labels.data_variables(value).items():
            field = _field_structure(key, variable)
            if field is None or (type(value) is xr.Dataset and (type(key) is not str or field.is_index)):
                return None
            fields.append(field)
        return tuple(fields) or None

    def has_member(self, owner: UserObject, key: str, is_attribute: bool) -> bool:
        return key in (owner._variables if type(owner) is xr.Dataset else owner._coords)

    def window(
        self,
        value: LabelledValue,
        dim: Traced = None,
        min_periods: Traced = None,
        center: Traced = False,
        **lengths: Traced,
    ) -> tuple[Window, Arguments]:
        if (dim and lengths) or len(dim or lengths) != 1 or None not in value.fields:
            decline("it has no rule with these options")
        ((dim, length),) = (dim or lengths).items()
        window = checked_window(dim, length, min_periods, center)
        return window, ([{dim: min(length, 2)}], {"center": center})

    def shrunk(self, name: str, args: Sequence[Traced], kwargs: dict[str, Traced]) -> Arguments:
        return map_leaves(_sign, (args, kwargs)) if name == "shift" else (args, kwargs)


LIBRARY = _Xarray()

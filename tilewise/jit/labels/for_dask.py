"""The adapter of Dask's arrays. They have no labels, and NumPy's arrays serve as their miniatures."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import dask.array
import numpy as np

from ..python.attributes import UserObject
from ..regions.tracer import Tracer
from ..regions.values import Traced, decline, is_number
from . import rules
from .chunks import lazy_structure
from .operations import LabelledLibrary
from .stand_ins import Field, Structure


def _where(target: rules.FieldTarget, condition: Traced, x: Traced, y: Traced, /) -> Traced:
    if is_number(condition):
        decline("the condition is not an array")
    return rules.elementwise(np.where)(target, condition, x, y)


def _clip(target: rules.FieldTarget, a: Traced, min: Traced = None, max: Traced = None) -> Traced:
    return rules.elementwise(np.clip)(target, a, min, max)


def _astype(target: rules.FieldTarget, field: Field, dtype: Traced) -> Traced:
    if field.data.dtype == target.dtype:
        decline("Dask gives the same array")
    return rules.astype(target, field, dtype)


def _namesake(callee: UserObject) -> UserObject:
    """Return NumPy's function for one of Dask's that does the same on each chunk, and else the callee."""
    if type(callee) is dask.array.ufunc.ufunc:
        return callee._ufunc
    if callee is dask.array.where:
        return np.where
    return np.clip if callee is dask.array.clip else callee


class _Dask(LabelledLibrary):
    name = "Dask"
    methods: ClassVar[Mapping[str, rules.FieldRule]] = {"astype": _astype, "clip": _clip}
    functions: ClassVar[Mapping[int, rules.FieldRule]] = {id(np.where): _where, id(np.clip): _clip}

    def fields(self, value: UserObject) -> dict[Hashable, Field]:
        return {None: Field(tuple(range(-value.ndim, 0)), value)}

    def structure(self, value: UserObject) -> Structure | None:
        field = lazy_structure(None, *self.fields(value)[None])
        return field and (field,)

    def miniature(self, kind: type, structure: Structure) -> UserObject:
        return structure[0].miniature()

    def class_for(self, miniature: UserObject) -> type:
        return dask.array.Array if type(miniature) is np.ndarray else type(miniature)

    def assemble(self, labels: object, *arrays: UserObject) -> UserObject:
        return arrays[0]

    def has_rule(self, callee: UserObject) -> bool:
        return callee is not np.select and super().has_rule(_namesake(callee))

    def call(
        self, tracer: Tracer, function: Any, args: Sequence[Traced], kwargs: dict[str, Traced]
    ) -> Traced:
        if _namesake(function) is np.clip and (kwargs or len(args) != 3):
            decline("it has no rule with these arguments")
        return super().call(tracer, _namesake(function), args, kwargs)


LIBRARY = _Dask()

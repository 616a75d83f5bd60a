"""The adapter of pandas' Series, and of the columns of its DataFrames."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any

import numpy as np
import pandas as pd
from pandas.core import nanops

from ..python.attributes import UserObject
from ..regions.expressions import UFUNC_OF_OPERATOR
from ..regions.prologue import PythonTerm
from ..regions.tracer import Tracer
from ..regions.values import Method, NumPyType, Traced, decline
from . import pandas_rules, rules
from .labelling import Labelling, copied, frozen
from .operations import Arguments, Axes, LabelledLibrary
from .pandas_rules import ROWS
from .rules import FieldTarget
from .stand_ins import (
    ComputedNumber,
    Field,
    FieldStructure,
    LabelledValue,
    Structure,
    Window,
    checked_window,
    is_plain_type,
)

_OPERATOR_OF_UFUNC = {ufunc: python for python, ufunc in UFUNC_OF_OPERATOR.items()}
_SCALAR_OPTIONS = ["future.python_scalars"] if hasattr(pd.options.future, "python_scalars") else []


def is_same_index(a: pd.Index, b: pd.Index) -> bool:
    """Return whether either of two indexes could stand for the other."""
    if a is b:
        return True
    if type(a) is not type(b) or a.names != b.names or getattr(a, "freq", None) != getattr(b, "freq", None):
        return False
    return a.is_(b) or (type(a) is not pd.MultiIndex and a.dtype == b.dtype and a.equals(b))


class _Pandas(LabelledLibrary):
    name = "pandas"
    member_class = pd.Series
    array_attributes = ("values",)
    rolling_ddof = 1
    methods = pandas_rules.METHODS
    functions = pandas_rules.FUNCTIONS

    def options(self) -> Hashable:
        return nanops._USE_BOTTLENECK, *map(pd.get_option, _SCALAR_OPTIONS)

    def fields(self, value: UserObject) -> dict[Hashable, Field]:
        return {None: Field((ROWS,), value._values)}

    def array(self, value: UserObject, key: Hashable) -> UserObject:
        return value._values

    def structure(self, value: UserObject) -> Structure | None:
        if type(value) is not pd.Series or not value.flags.allows_duplicate_labels:
            return None
        data = value._values
        if type(data) is not np.ndarray or not is_plain_type(data.dtype) or data.size < 2:
            return None
        return (FieldStructure(None, (ROWS,), data.dtype, (1,)),)

    def merged_axes(self, axes: Axes | None, value: UserObject) -> Axes | None:
        if axes is None:
            return {ROWS: (len(value), value.index)}
        return axes if is_same_index(axes[ROWS][1], value.index) else None

    def has_member(self, owner: UserObject, key: str, is_attribute: bool) -> bool:
        if type(owner) is not pd.DataFrame or type(owner.columns) is not pd.Index:
            return False
        if is_attribute and (key in vars(owner) or key in owner._internal_names_set):
            return False
        columns = owner.columns
        return columns.dtype.kind == "O" and key in columns and type(columns.get_loc(key)) is int

    def miniature(self, kind: type, structure: Structure) -> UserObject:
        return pd.Series(structure[0].miniature())

    def labels_key(self, operands: Sequence[UserObject]) -> Hashable:
        return tuple([(frozen(x.name), frozen(x.attrs) if x.attrs else None) for x in operands])

    def labelled_miniatures(
        self, structures: Sequence[tuple[type, Structure]], operands: Sequence[UserObject]
    ) -> list[UserObject]:
        miniatures = super().labelled_miniatures(structures, operands)
        for miniature, operand in zip(miniatures, operands, strict=True):
            miniature.name, miniature.attrs = operand.name, copied(operand.attrs)
        return miniatures

    def template(self, result: UserObject, miniatures: Sequence[UserObject], members: Set[int]) -> object:
        """Return a result's name and attributes, the operand whose index it has, and whether as a view.

        Each column that is taken from a DataFrame has a view of its own, though one operand serves for all.
        """
        place = next((n for n, operand in enumerate(miniatures) if operand.index.is_(result.index)), 0)
        is_view = place in members or miniatures[place].index is not result.index
        return result.name, result.attrs, place, is_view

    def assemble(self, labels: tuple[Any, Sequence[UserObject]], *arrays: UserObject) -> UserObject:
        (name, attrs, place, is_view), operands = labels
        index = operands[place].index.view() if is_view else operands[place].index
        result = pd.Series(arrays[0], index, name=name, copy=False)
        if attrs:
            result.attrs = copied(attrs)
        return result

    def window(
        self, value: LabelledValue, window: Traced, min_periods: Traced = None, center: Traced = False
    ) -> tuple[Window, Arguments]:
        return checked_window(ROWS, window, min_periods, center), ([2], {"center": center})

    def check_is_new(self, example: UserObject, operands: Sequence[LabelledValue]) -> None:
        """Accept any call. Under copy-on-write, a view that pandas gives acts as a copy does."""

    def bare_array(self, tracer: Tracer, owner: Traced, name: str = "") -> Traced:
        if name and self.real_term(tracer, owner) is None:
            decline("pandas gives a read-only view")
        return super().bare_array(tracer, owner, name)

    def call_method(
        self, tracer: Tracer, method: Method, args: Sequence[Traced], kwargs: dict[str, Traced]
    ) -> Traced:
        if method.name == "to_numpy" and not (args or kwargs):
            return self.bare_array(tracer, method.owner, "values")
        return super().call_method(tracer, method, args, kwargs)

    def operate(self, tracer: Tracer, python: Callable[..., Any], operands: Sequence[Traced]) -> Traced:
        """Return the result of an operator or a ufunc. pandas calls a ufunc's operator, if it has one."""
        as_operator = _OPERATOR_OF_UFUNC.get(python, python)  # type: ignore[call-overload]
        if type(as_operator) is np.ufunc:
            return self.apply(
                tracer, python, functools.partial(pandas_rules.ufunc_in_numpy, as_operator), operands, {}
            )
        operands = [self.operand(tracer, operand) for operand in operands]
        fields = [x.fields[None] if type(x) is LabelledValue else x for x in operands]
        if Field in map(type, fields) and as_operator in (
            *pandas_rules.ARITHMETIC,
            *pandas_rules.COMPARISONS,
        ):
            is_large = tracer.prologue.guard(pandas_rules.is_large_for_numexpr, tracer.labelling.axes)
            if is_large and (dtypes := pandas_rules.numexpr_types(as_operator, fields)):
                common, result = dtypes
                rule = functools.partial(pandas_rules.operator_in_numexpr, as_operator, common)
                return self.apply(tracer, functools.partial(_in_type, python, result), rule, operands, {})
        return self.apply(
            tracer, python, functools.partial(pandas_rules.operator_in_numpy, as_operator), operands, {}
        )

    def result(
        self,
        labelling: Labelling,
        miniature: PythonTerm,
        rule: rules.FieldRule,
        args: Sequence[Traced],
        kwargs: dict[str, Traced],
    ) -> Traced:
        """Return the stand-in of a Series, or of the number that a reduction gives."""
        number = miniature.value
        if not isinstance(number, int | float | np.generic):
            return super().result(labelling, miniature, rule, args, kwargs)
        assert labelling.axes is not None
        target = FieldTarget(labelling.tracer, labelling.axes, (), np.asarray(number).dtype)
        scalar = rule(target, args[0].fields[None], **kwargs).detached(is_scalar=True)
        if scalar.dtype.kind == "f":
            rules.require(np.isfinite(scalar), "pandas picks the class of a result that is not finite")
        return scalar if isinstance(number, np.generic) else ComputedNumber(self, type(number), scalar)


def _in_type(function: Callable[..., Any], dtype: NumPyType, *operands: UserObject) -> UserObject:
    """Return an operator's result in the type that numexpr would give, were the miniatures longer."""
    return function(*operands).astype(dtype)


LIBRARY = _Pandas()

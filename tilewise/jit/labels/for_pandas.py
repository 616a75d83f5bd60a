"""The adapter of pandas' Series, and of the columns of its DataFrames.

Where pandas picks a result's type by the values, as `where` does for integers, the rules decline.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from pandas.core import nanops
from pandas.core.computation import expressions

from ..python.attributes import UserObject
from ..regions.expressions import UFUNC_OF_OPERATOR
from ..regions.prologue import PythonTerm
from ..regions.tracer import Tracer
from ..regions.values import Method, NumPyType, Traced, TracedArray, class_of, decline, is_number
from . import rules
from .labelling import Labelling, copied, frozen
from .operations import Arguments, Axes, LabelledLibrary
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

_ROWS = "rows"  # the name of a Series' dimension
_OPERATOR_OF_UFUNC = {ufunc: python for python, ufunc in UFUNC_OF_OPERATOR.items()}
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
_DIVISIONS = (operator.floordiv, operator.mod)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_LOGICAL = (operator.and_, operator.or_, operator.xor)
_SCALAR_OPTIONS = ["future.python_scalars"] if hasattr(pd.options.future, "python_scalars") else []


def is_same_index(a: pd.Index, b: pd.Index) -> bool:
    """Return whether either of two indexes could stand for the other."""
    if a is b:
        return True
    if type(a) is not type(b) or a.names != b.names or getattr(a, "freq", None) != getattr(b, "freq", None):
        return False
    return a.is_(b) or (type(a) is not pd.MultiIndex and a.dtype == b.dtype and a.equals(b))


def _data(target: FieldTarget, operand: Traced) -> Traced:
    """Return an operand as a number, a computed scalar, or an array of the target's length."""
    data = operand.scalar if type(operand) is ComputedNumber else target.aligned(operand)
    if data is None or (type(data) is TracedArray and data.ndim != 1 and not data.is_scalar):
        decline("an operand is neither a number nor a vector")
    return data


def _is_scalar(operand: Traced) -> bool:
    return is_number(operand) or type(operand) is ComputedNumber or getattr(operand, "is_scalar", False)


def _as_python_number(target: FieldTarget, operand: Traced, other: NumPyType) -> Traced:
    """Return an operand as pandas passes it to NumPy, where a scalar takes its type from the `other`."""
    data = _data(target, operand)
    if is_number(data):
        is_numpy_number = issubclass(class_of(data), np.number)
        return target.tracer.call_on_numbers(np.generic.item, data) if is_numpy_number else data
    if not data.is_scalar or data.dtype == bool:
        return data
    if data.dtype.kind == "f" or other.kind == "f":
        return target.converted(data, other if other.kind == "f" else np.dtype(float))
    if data.dtype != other:
        decline("an integer that a kernel computes may not fit the Series' type")
    return data


def _is_large_for_numexpr(axes: Axes) -> bool:
    return expressions.USE_NUMEXPR and axes[_ROWS][0] > expressions._MIN_ELEMENTS


def _numexpr_types(
    python: Callable[..., Any], operands: Sequence[Traced]
) -> tuple[NumPyType, NumPyType] | None:
    """Return the types in which numexpr computes an operator and gives its result, if pandas uses it."""
    examples = []
    for operand in operands:
        data = operand.data if type(operand) is Field else operand
        if type(data) is TracedArray and not data.is_scalar:
            examples.append(np.ones(2, data.dtype))
        else:
            scalar = class_of(operand)(1)
            is_converted = python in _ARITHMETIC and isinstance(scalar, np.number)
            examples.append(scalar.item() if is_converted else scalar)
    if not {x.dtype.name for x in examples if hasattr(x, "dtype")} <= expressions._ALLOWED_DTYPES["evaluate"]:
        return None
    if all(np.asarray(x).dtype == bool for x in examples):
        decline("numexpr has rules of its own for bools")
    names = dict(zip("ab", examples, strict=True))
    symbol = expressions._op_str_mapping[python]
    common, result = (np.dtype(expressions.ne.evaluate(f"a {s} b", names).dtype.str) for s in ("+", symbol))
    return (common if python in _COMPARISONS else result), result


def _operator_in_numexpr(
    python: Callable[..., Any], dtype: NumPyType, target: FieldTarget, a: Traced, b: Traced
) -> Traced:
    a, b = (target.converted(_data(target, operand), dtype) for operand in (a, b))
    if python is operator.pow and dtype.kind != "f":
        decline("numexpr has rules of its own for powers of integers")
    result = target.call(python, a, b)
    if python is operator.pow and is_number(b) and target.holds(operator.eq, b, 0.5):
        return np.where(a == -math.inf, math.inf, np.abs(result))  # NumPy takes a square root.
    return result


def _operator(python: Callable[..., Any], target: FieldTarget, *operands: Traced) -> Traced:
    if len(operands) == 1:
        return target.call(python, _data(target, *operands))
    series = next(operand for operand in operands if type(operand) is Field).data
    if python in _COMPARISONS:  # which pass a NumPy scalar as it is
        a, b = (
            _as_python_number(target, x, series.dtype) if type(x) is ComputedNumber else _data(target, x)
            for x in operands
        )
        return target.call(python, a, b)
    a, b = (_as_python_number(target, operand, series.dtype) for operand in operands)
    if python in _DIVISIONS and not (is_number(b) and target.holds(bool, b)):
        decline("pandas has rules of its own for a division by zero")
    if python in _LOGICAL and any(x.dtype != bool if type(x) is TracedArray else True for x in (a, b)):
        decline("pandas has rules of its own for this operator, unless on bools")
    if python not in (*_ARITHMETIC, *_DIVISIONS, *_LOGICAL):
        decline("this operator has no rule for a Series")
    return target.call(python, a, b)


def _ufunc(ufunc: np.ufunc, target: FieldTarget, *operands: Traced) -> Traced:
    if any(type(operand) is ComputedNumber for operand in operands):
        decline("Python needs a value that a kernel computes")
    return target.call(ufunc, *(_data(target, operand) for operand in operands))


def _is_held_by(dtype: NumPyType, number: UserObject) -> bool:
    """Return whether pandas surely puts a number into an array of a type without changing the type."""
    if isinstance(number, bool | np.bool_) or dtype.kind == "b":
        return isinstance(number, bool | np.bool_) and dtype.kind == "b"
    if dtype.kind != "f":
        return type(number) is int and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    if type(number) not in (int, float, np.float32, np.float64):
        return False
    return bool(number != number or float(dtype.type(number)) == np.asarray(number).item())


def _replacement(target: FieldTarget, field: Field, other: Traced) -> Traced:
    """Return what is to replace some elements of a field, if that keeps its type whatever the values are."""
    dtype, data = field.data.dtype, _data(target, other)
    if is_number(data):
        is_held = target.holds(_is_held_by, dtype, data)
    else:
        is_held = data.dtype == dtype and (type(other) is Field or (_is_scalar(other) and dtype.kind == "f"))
    if not is_held or target.dtype != dtype:
        decline("pandas picks the type of the result by its values")
    return data


def _condition(cond: Traced) -> Traced:
    if type(cond) is not Field and (type(cond) is not TracedArray or cond.ndim != 1):
        decline("the condition is not a vector")
    return cond.data if type(cond) is Field else cond


def _where(target: FieldTarget, field: Field, cond: Traced, other: Traced = math.nan) -> Traced:
    return rules.select(target, _condition(cond), field.data, _replacement(target, field, other))


def _mask(target: FieldTarget, field: Field, cond: Traced, other: Traced = math.nan) -> Traced:
    return rules.select(target, _condition(cond), _replacement(target, field, other), field.data)


def _fillna(target: FieldTarget, field: Field, value: Traced) -> Traced:
    return _where(target, field, rules.is_not_null(target, field), value)


def _clip(target: FieldTarget, field: Field, lower: Traced = None, upper: Traced = None) -> Traced:
    """Return a clip, in which a bound that is NaN does nothing. pandas swaps two numbers that are crossed."""
    low, high = (None if bound is None else _replacement(target, field, bound) for bound in (lower, upper))
    are_scalars = _is_scalar(lower) and _is_scalar(upper)
    if are_scalars and not (is_number(low) and is_number(high) and target.holds(operator.le, low, high)):
        decline("pandas may swap the bounds")
    data = field.data
    if low is not None:
        data = rules.select(target, data < low, low, data)
    if high is not None:  # pandas compares a Series with the values before the lower bound has raised them.
        data = rules.select(target, (data if _is_scalar(upper) else field.data) > high, high, data)
    return data


def _clip_function(target: FieldTarget, field: Traced, low: Traced, high: Traced, /) -> Traced:
    if type(field) is not Field:
        decline("np.clip drops the labels of its bounds")
    return _clip(target, field, low, high)


def _astype(target: FieldTarget, field: Field, dtype: Traced) -> Traced:
    data = field.data
    if data.dtype == target.dtype:
        decline("pandas gives a view")
    if data.dtype.kind == "f" and target.dtype.kind in "iu":
        is_signed = target.dtype.kind == "i"
        is_convertible = np.isfinite(data) if is_signed else np.isfinite(data) & (data >= 0)
        rules.require(is_convertible.detached(), "pandas refuses to convert some values to integers")
    return rules.astype(target, field, dtype)


def _shift(target: FieldTarget, field: Field, periods: Traced = 1) -> Traced:
    return rules.shift(target, field, _ROWS, periods)


def _diff(target: FieldTarget, field: Field, periods: Traced = 1) -> Traced:
    if field.data.dtype.kind != "f":
        decline("pandas subtracts integers in a way of its own")
    return field.data - _shift(target, field, periods)


def _pct_change(target: FieldTarget, field: Field, periods: Traced = 1) -> Traced:
    if field.data.dtype != np.float64:
        decline("numexpr may pick the type of the result")
    return field.data / _shift(target, field, periods) - 1


def _cumsum(target: FieldTarget, field: Field, *, skipna: Traced = True) -> Traced:
    data = rules.in_memory(field)
    if data.dtype.kind == "f" and target.tracer.pinned(skipna):
        return np.where(np.isnan(data), math.nan, np.nancumsum(data))
    return np.cumsum(data)


def _reduction(name: str, target: FieldTarget, field: Field, *, skipna: Traced = True) -> Traced:
    if name in ("any", "all") and field.data.dtype != bool:
        decline(f".{name}() has a rule only for bools")
    return rules.reduce(target, name, field, bool(target.tracer.pinned(skipna)))


def _spread(
    name: str, target: FieldTarget, field: Field, *, skipna: Traced = True, ddof: Traced = 1
) -> Traced:
    return rules.reduce(target, name, field, bool(target.tracer.pinned(skipna)), ddof=ddof)


class _Pandas(LabelledLibrary):
    name = "pandas"
    member_class = pd.Series
    array_attributes = ("values",)
    rolling_ddof = 1
    methods: ClassVar[Mapping[str, rules.FieldRule]] = {
        **{name: functools.partial(_reduction, name) for name in "sum mean min max count any all".split()},
        **{name: functools.partial(_spread, name) for name in ("var", "std")},
        **dict.fromkeys(("isna", "isnull"), rules.is_null),
        **dict.fromkeys(("notna", "notnull"), rules.is_not_null),
        "abs": rules.elementwise(np.abs),
        "astype": _astype,
        "clip": _clip,
        "cumsum": _cumsum,
        "diff": _diff,
        "fillna": _fillna,
        "mask": _mask,
        "pct_change": _pct_change,
        "shift": _shift,
        "where": _where,
    }
    functions: ClassVar[Mapping[int, rules.FieldRule]] = {id(np.clip): _clip_function}

    def options(self) -> Hashable:
        return nanops._USE_BOTTLENECK, *map(pd.get_option, _SCALAR_OPTIONS)

    def fields(self, value: UserObject) -> dict[Hashable, Field]:
        return {None: Field((_ROWS,), value._values)}

    def array(self, value: UserObject, key: Hashable) -> UserObject:
        return value._values

    def structure(self, value: UserObject) -> Structure | None:
        if type(value) is not pd.Series or not value.flags.allows_duplicate_labels:
            return None
        data = value._values
        if type(data) is not np.ndarray or not is_plain_type(data.dtype) or data.size < 2:
            return None
        return (FieldStructure(None, (_ROWS,), data.dtype, (1,)),)

    def merged_axes(self, axes: Axes | None, value: UserObject) -> Axes | None:
        if axes is None:
            return {_ROWS: (len(value), value.index)}
        return axes if is_same_index(axes[_ROWS][1], value.index) else None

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

    def template(self, result: UserObject, miniatures: Sequence[UserObject]) -> object:
        """Return a result's name and attributes, and the operand whose very index it has, if any."""
        places = (place for place, operand in enumerate(miniatures) if operand.index is result.index)
        return result.name, result.attrs, next(places, None)

    def assemble(self, labels: tuple[Any, Sequence[UserObject]], *arrays: UserObject) -> UserObject:
        (name, attrs, place), operands = labels
        index = operands[0].index.view() if place is None else operands[place].index
        result = pd.Series(arrays[0], index, name=name, copy=False)
        if attrs:
            result.attrs = copied(attrs)
        return result

    def window(
        self, value: LabelledValue, window: Traced, min_periods: Traced = None, center: Traced = False
    ) -> tuple[Window, Arguments]:
        return checked_window(_ROWS, window, min_periods, center), ([2], {"center": center})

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
            return self.apply(tracer, python, functools.partial(_ufunc, as_operator), operands, {})
        operands = [self.operand(tracer, operand) for operand in operands]
        fields = [x.fields[None] if type(x) is LabelledValue else x for x in operands]
        if Field in map(type, fields) and as_operator in (*_ARITHMETIC, *_COMPARISONS):
            is_large = tracer.prologue.guard(_is_large_for_numexpr, tracer.labelling.axes)
            if is_large and (dtypes := _numexpr_types(as_operator, fields)):
                common, result = dtypes
                rule = functools.partial(_operator_in_numexpr, as_operator, common)
                return self.apply(tracer, functools.partial(_in_type, python, result), rule, operands, {})
        return self.apply(tracer, python, functools.partial(_operator, as_operator), operands, {})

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

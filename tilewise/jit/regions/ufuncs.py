"""Ufuncs under NumPy's rules: NumPy picks the loop, the operands are cast to it, and integers wrap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...memory.dtypes import data_type
from ...numpy import compounds, rules, vectorized
from ...numpy.arraylike import called, spelled
from ...primitives import ops
from ...primitives.ops import binary, select
from ...primitives.scalar.functions.catalogue import BINARY
from .values import Storage, TracedArray, cast, class_of, decline, is_number

_CHAINED = 8  # the highest power that is multiplied out, which is still within the bound of `pow`
_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."
COMPARISONS = {getattr(np, row.ufunc) for row in BINARY.values() if row.compares}


def _wrapping(name: str) -> Callable[..., Any]:
    return lambda a, b: binary(name, a, b, overflow="wrap")


_subtract, _multiply = _wrapping("sub"), _wrapping("mul")
_ON_INTEGERS: dict[Any, Callable[..., Any] | None] = {
    **{
        getattr(np, row.ufunc): _wrapping(name)
        for name, row in BINARY.items()
        if row.ufunc and not row.compares
    },
    np.negative: lambda a: _subtract(0, a),
    np.absolute: lambda a: select(a < 0, _subtract(0, a), a),
    np.square: lambda a: _multiply(a, a),
    np.reciprocal: None,  # of zero, NumPy's depends on the processor
}


def kind_of(value: Any) -> Any:
    """What promotion goes by: a dtype, or `int` or `float` for a Python number, which widens nothing."""
    if type(value) is TracedArray:
        return value.dtype
    kind = class_of(value)
    return kind if kind in (int, float, complex) else np.dtype(kind)


def example(value: Any) -> Any:
    """Return something of the same type, from which NumPy itself can tell that of a result."""
    if type(value) in (list, tuple):
        return type(value)(map(example, value))
    if type(value) is TracedArray:
        return np.ones((1,) * value.ndim, value.dtype)
    return class_of(value)(1) if is_number(value) else value


def _as(dtype: np.dtype[Any], number: Any) -> Any:
    return (np.asarray(number).astype(dtype) if isinstance(number, np.generic) else dtype.type(number)).item()


def converted(tracer: Any, value: Any, dtype: np.dtype[Any], convert: Callable[..., Any] = _as) -> Any:
    """A symbol of this type, or a number that the type holds exactly."""
    if type(value) is not TracedArray:
        same = dtype == np.float64 and class_of(value) is float
        return tracer.symbol(value if same else tracer.derived(convert, dtype, value))
    return cast(value.symbol, dtype)


def _special_power(dtype: np.dtype[Any], exponent: Any) -> Any:
    if dtype.kind in "iu" and exponent < 0:
        raise ValueError(_NEGATIVE_POWER)
    exponent = _as(dtype, exponent)
    return exponent if 0 < abs(exponent) <= _CHAINED and exponent % 0.5 == 0 else None


def check_power_operator(tracer: Any, base: Any, exponent: Any) -> None:
    """Decline a `**` that NumPy does not hand to `np.power`."""
    if type(base) is not TracedArray:
        return
    if base.dtype == bool or (
        base.is_scalar and is_number(exponent) and tracer.derived(_is_a_half, exponent)
    ):
        decline("NumPy has a shortcut of its own for this power")


def _is_a_half(exponent: Any) -> bool:
    return bool(exponent == 0.5)


def _power(tracer: Any, ufunc: Any, operands: Sequence[Any], dtype: np.dtype[Any]) -> Any:
    base, exponent = converted(tracer, operands[0], dtype), operands[1]
    is_integer = dtype.kind in "iu"
    if type(exponent) is TracedArray:
        if is_integer and exponent.dtype.kind == "i":
            ops.require(exponent.as_array(exponent >= 0), _NEGATIVE_POWER)
    elif constant := tracer.concrete(tracer.derived(_special_power, dtype, exponent)):
        if constant == 0.5 and (ufunc is np.float_power or dtype == np.float16):
            decline("NumPy takes no square root for this power")
        base = cast(base, np.float32) if dtype == np.float16 else base
        return ops.constant_power(base, constant, overflow="wrap" if is_integer else "saturate")
    pair = _with_a_tensor(tracer, [base, converted(tracer, exponent, dtype)], [dtype, dtype])
    base, exponent = map(tracer.trace.value_of, pair)
    return ops.power(base, exponent, data_type(dtype))


def _with_a_tensor(tracer: Any, operands: Sequence[Any], loop: Sequence[np.dtype[Any]]) -> list[Any]:
    """A number takes its type from a tensor, so one whose type no tensor has becomes a tensor itself."""
    pairs = list(zip(operands, loop, strict=False))
    held = {dtype for x, dtype in pairs if not getattr(x, "is_number", True)}
    return [x if dtype in held else tracer.tensor(x, dtype) for x, dtype in pairs]


def apply(tracer: Any, ufunc: Any, *given: Any, dtype: Any = None, casting: Any = "same_kind") -> Any:
    operands = [x if is_number(x) else tracer.array(x) for x in given]
    kinds = list(map(kind_of, operands))
    if vectorized.is_vectorized(ufunc):
        function = vectorized.loop_for(ufunc, kinds)
        pairs = zip(operands, function.parameters, strict=True)
        values = [tracer.trace.value_of(converted(tracer, x, each.numpy)) for x, each in pairs]
        return _results(tracer, [ops.call_function(function, values)], [function.result.numpy])
    signature = {} if dtype is None else {"signature": (*[None] * ufunc.nin, *[np.dtype(dtype)] * ufunc.nout)}
    loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), casting=casting, **signature)
    if any(each.kind in "cmMOSU" or each.itemsize > 8 for each in loop):
        decline(f"{spelled(ufunc)} has no kernel for {loop[0]}")
    if ufunc is np.spacing and loop[0] == np.float16:
        decline("NumPy's spacing of halves is always the step upwards")
    if ufunc in (np.power, np.float_power):
        return _results(tracer, [_power(tracer, ufunc, operands, loop[0])], loop[2:])
    exact = ufunc in COMPARISONS and loop[0].kind in "iu"  # as NumPy compares integers, whatever their range
    inputs = [
        tracer.symbol(x) if exact else converted(tracer, x, each)
        for x, each in zip(operands, loop, strict=False)
    ]
    inputs = inputs if exact else _with_a_tensor(tracer, inputs, loop)
    if ufunc in compounds.UFUNCS:
        parts = [
            TracedArray(tracer, Storage(tracer.tensor(x, each)))
            for x, each in zip(inputs, loop, strict=False)
        ]
        found = compounds.UFUNCS[ufunc](*parts)
        return _results(
            tracer, [each.symbol for each in (found if ufunc.nout > 1 else [found])], loop[ufunc.nin :]
        )
    rule: Any = rules.CATALOGUED.get(ufunc) or rules.ufunc_rule(ufunc)
    rule = _ON_INTEGERS.get(ufunc, rule) if loop[0].kind in "iu" else rule
    found = rule(*inputs) if rule else called(ufunc, None, (), {})
    return _results(tracer, found if ufunc.nout > 1 else [found], loop[ufunc.nin :])


def _results(tracer: Any, symbols: Sequence[Any], dtypes: Sequence[Any]) -> Any:
    found = [
        TracedArray(tracer, Storage(cast(symbol, dtype)))
        for symbol, dtype in zip(symbols, dtypes, strict=True)
    ]
    for array in found:
        array.is_scalar = not (array.ndim or tracer.is_on_gpu)
    return found[0] if len(found) == 1 else tuple(found)

"""Applies ufuncs under NumPy's rules: NumPy picks the loop, the operands are cast to it, and integers wrap.

A *loop* is NumPy's word for one typed version of a ufunc. Here it is the types of its inputs and outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...graphs.symbols import Symbol
from ...memory.dtypes import data_type
from ...numpy import compounds, rules, vectorized
from ...numpy.arraylike import apply_rule, function_name
from ...primitives import ops
from ...primitives.scalar.functions.catalogue import BINARY
from ..python.attributes import UserObject
from . import encoded_ufuncs
from .encodings import TIME_CLASSES, GraphArray, cast, is_encoded
from .tracer import NodeOperand, Tracer
from .values import (
    NumPyType,
    Storage,
    Traced,
    TracedArray,
    class_of,
    decline,
    encoded_type_of,
    is_number,
    number_type,
)

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_MAX_EXPANDED_POWER = 8  # the highest that is multiplied out, which is still within the error bound of `pow`
_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."
_COMPARISONS = {getattr(np, row.ufunc) for row in BINARY.values() if row.gives_bool}


def _wrapping(name: str) -> Callable[..., Symbol]:
    """Return a binary function of the catalogue, in the form that wraps where integers overflow."""
    return lambda a, b: ops.binary(name, a, b, overflow="wrap")


_subtract = _wrapping("sub")
_multiply = _wrapping("mul")
_INTEGER_RULES: dict[np.ufunc, Callable[..., Symbol] | None] = {
    **{
        getattr(np, row.ufunc): _wrapping(name)
        for name, row in BINARY.items()
        if row.ufunc and not row.gives_bool
    },
    np.negative: lambda a: _subtract(0, a),
    np.absolute: lambda a: ops.select(a < 0, _subtract(0, a), a),
    np.square: lambda a: _multiply(a, a),
    np.reciprocal: None,  # NumPy's reciprocal of zero depends on the processor.
}


def promotion_kind(value: Traced) -> NumPyType | type:
    """Return what NumPy promotes a value by: its dtype, or the class of a Python number, which is weak."""
    if type(value) is TracedArray:
        return value.dtype
    kind = class_of(value)
    return kind if kind in (int, float, complex) else number_type(value)


def type_example(value: Traced) -> UserObject:
    """Return a tiny real value of the same type and rank, from which NumPy can tell the type of a result."""
    if type(value) in (list, tuple):
        return type(value)(map(type_example, value))
    if type(value) is TracedArray:
        return np.ones((1,) * value.ndim, value.dtype)
    if class_of(value) in TIME_CLASSES:
        return np.zeros((), number_type(value))[()]
    return class_of(value)(1) if is_number(value) else value


def _as_ufunc_converts(dtype: NumPyType, number: float | np.generic) -> float:
    """Convert a number as a ufunc does: a NumPy scalar is cast, and a Python integer must fit."""
    scalar = np.asarray(number).astype(dtype) if isinstance(number, np.generic) else dtype.type(number)
    return scalar.item()


def converted(
    tracer: Tracer,
    value: Traced,
    dtype: NumPyType,
    convert_number: Callable[[NumPyType, float], float] = _as_ufunc_converts,
) -> NodeOperand:
    """Return a value as a tensor of this type, or as a number that the type holds exactly."""
    if type(value) is TracedArray or is_encoded(dtype) or encoded_type_of(value) is not None:
        return cast(tracer.as_array(value, dtype).value, dtype)
    if dtype == np.float64 and class_of(value) is float:
        return tracer.node_operand(value)
    return tracer.node_operand(tracer.call_on_numbers(convert_number, dtype, value))


def _expandable_exponent(dtype: NumPyType, exponent: float) -> float | None:
    """Return an exponent if it is a small multiple of a half, so that products and a root give the power."""
    if dtype.kind in "iu" and exponent < 0:
        raise ValueError(_NEGATIVE_POWER)
    exponent = _as_ufunc_converts(dtype, exponent)
    return exponent if 0 < abs(exponent) <= _MAX_EXPANDED_POWER and exponent % 0.5 == 0 else None


def _is_a_half(exponent: float) -> bool:
    return bool(exponent == 0.5)


def check_power_operator(tracer: Tracer, base: Traced, exponent: Traced) -> None:
    """Decline a `**` that NumPy does not hand to `np.power`."""
    if type(base) is not TracedArray:
        return
    is_power_of_scalar = base.is_scalar and is_number(exponent)
    if base.dtype == bool or (is_power_of_scalar and tracer.call_on_numbers(_is_a_half, exponent)):
        decline("NumPy has a shortcut of its own for this power")


def _power(tracer: Tracer, ufunc: np.ufunc, base: Traced, exponent: Traced, dtype: NumPyType) -> Symbol:
    """Return `np.power` or `np.float_power`, whose loop has this type."""
    base = converted(tracer, base, dtype)
    is_integer = dtype.kind in "iu"
    if type(exponent) is TracedArray:
        if is_integer and exponent.dtype.kind == "i":
            ops.require(exponent.as_array(exponent >= 0), _NEGATIVE_POWER)
    elif constant := tracer.pinned(tracer.call_on_numbers(_expandable_exponent, dtype, exponent)):
        if constant == 0.5 and (ufunc is np.float_power or dtype == np.float16):
            decline("NumPy takes no square root for this power")
        if dtype == np.float16:
            base = cast(base, np.float32)
        return ops.constant_power(base, constant, overflow="wrap" if is_integer else "saturate")
    operands = _with_typed_numbers(tracer, [base, converted(tracer, exponent, dtype)], [dtype, dtype])
    base, exponent = map(tracer.trace.value_of, operands)
    return ops.power(base, exponent, data_type(dtype))


def _with_typed_numbers(
    tracer: Tracer, operands: Sequence[NodeOperand], dtypes: Sequence[NumPyType]
) -> list[NodeOperand]:
    """Return operands in which a number has become a tensor, if no tensor among them has the type it needs.

    In the graph, a number takes its type from the tensor beside it.
    """
    pairs = list(zip(operands, dtypes, strict=True))
    tensor_types = {dtype for x, dtype in pairs if isinstance(x, Symbol) and not x.is_number}
    return [x if dtype in tensor_types else tracer.as_tensor(x, dtype) for x, dtype in pairs]


def apply(
    tracer: Tracer, ufunc: Any, *given: Traced, dtype: DTypeLike | None = None, casting: str = "same_kind"
) -> Traced:
    """Return the result of an elementwise ufunc, or of a vectorized function of the user's."""
    operands = [x if is_number(x) else tracer.as_array(x) for x in given]
    kinds = list(map(promotion_kind, operands))
    if vectorized.is_vectorized(ufunc):
        function = vectorized.loop_for(ufunc, kinds)
        pairs = zip(operands, function.parameters, strict=True)
        values = [tracer.trace.value_of(converted(tracer, x, parameter.numpy)) for x, parameter in pairs]
        return _as_results(tracer, [ops.call_function(function, values)], [function.result.numpy])

    loop = _resolve_loop(ufunc, kinds, dtype, casting)
    input_types, output_types = loop[: ufunc.nin], loop[ufunc.nin :]
    symbols: Sequence[GraphArray]
    if any(map(is_encoded, loop)):
        symbols = [encoded_ufuncs.apply_loop(tracer, ufunc, operands, loop)]
    elif ufunc in (np.power, np.float_power):
        base, exponent = operands
        symbols = [_power(tracer, ufunc, base, exponent, loop[0])]
    else:
        symbols = _apply_loop(tracer, ufunc, operands, input_types)
    return _as_results(tracer, symbols, output_types)


def _resolve_loop(
    ufunc: Any, kinds: Sequence[NumPyType | type], dtype: DTypeLike | None, casting: str
) -> tuple[NumPyType, ...]:
    """Return the loop that NumPy picks for some operands, or decline if no kernel matches it."""
    options: dict[str, object] = {"casting": casting}
    if dtype is not None:
        options["signature"] = (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout
    loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), **options)
    if any((x.kind in "cmMOSU" or x.itemsize > 8) and not is_encoded(x) for x in loop):
        decline(f"{function_name(ufunc)} has no kernel for {loop[0]}")
    if ufunc is np.spacing and loop[0] == np.float16:
        decline("NumPy's spacing of halves is always the step upwards")
    return loop


def _apply_loop(
    tracer: Tracer, ufunc: np.ufunc, operands: Sequence[Traced], input_types: Sequence[NumPyType]
) -> Sequence[Symbol]:
    """Convert the operands to a loop's types, and return the value of each output of the ufunc."""
    is_integer = input_types[0].kind in "iu"
    if ufunc in _COMPARISONS and is_integer:  # NumPy compares integers exactly, whatever their range.
        inputs = list(map(tracer.node_operand, operands))
    else:
        inputs = [converted(tracer, x, dtype) for x, dtype in zip(operands, input_types, strict=True)]
        inputs = _with_typed_numbers(tracer, inputs, input_types)

    if ufunc in compounds.UFUNCS:  # Such a rule is written in NumPy, on stand-ins.
        tensors = map(tracer.as_tensor, inputs, input_types)
        result = compounds.UFUNCS[ufunc](*[TracedArray(tracer, Storage(tensor)) for tensor in tensors])
        return [array.symbol for array in result] if ufunc.nout > 1 else [result.symbol]
    rule: Callable[..., Any] | None = rules.CATALOGUE_UFUNCS.get(ufunc) or rules.ufunc_rule(ufunc)
    if is_integer:
        rule = _INTEGER_RULES.get(ufunc, rule)
    result = rule(*inputs) if rule else apply_rule(ufunc, None, (), {})  # which raises that there is no rule
    return result if ufunc.nout > 1 else [result]


def _as_results(tracer: Tracer, symbols: Sequence[GraphArray], dtypes: Sequence[NumPyType]) -> Traced:
    """Return a ufunc's outputs as arrays of their types. For rank 0 NumPy gives a scalar, unlike CuPy."""
    arrays = []
    for symbol, dtype in zip(symbols, dtypes, strict=True):
        array = TracedArray(tracer, Storage(cast(symbol, dtype)))
        array.is_scalar = not (array.ndim or tracer.is_on_gpu)
        arrays.append(array)
    return arrays[0] if len(arrays) == 1 else tuple(arrays)

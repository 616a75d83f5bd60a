"""Holds the rules of the ufuncs whose loop has a complex type, a date or a duration.

A rule takes each complex operand as its pair of parts, and any other as one tensor. It returns the same.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...graphs.symbols import Symbol
from ...numpy.arraylike import function_name
from ...primitives.ops import complexes, times
from ...primitives.scalar.functions.complex_parts import MAX_MULTIPLIED_POWER
from .encodings import EncodedValue, GraphArray, cast, components_of, is_encoded, times_need_units, times_wrap
from .tracer import Tracer
from .values import (
    ARRAY_STAND_INS,
    NO_UNIT,
    NumPyType,
    Traced,
    TracedArray,
    class_of,
    decline,
    encoded_type_of,
    is_number,
)

_ComponentRule = Callable[..., Any]

_COMPLEX_RULES: dict[np.ufunc, _ComponentRule] = {
    np.add: complexes.add,
    np.subtract: complexes.subtract,
    np.multiply: complexes.multiply,
    np.true_divide: complexes.divide,
    np.power: complexes.power,
    np.positive: lambda z: z,
    np.negative: complexes.negative,
    np.conjugate: complexes.conjugate,
    np.square: lambda z: complexes.multiply(z, z),
    np.reciprocal: complexes.reciprocal,
    np.absolute: complexes.absolute,
    np.exp: complexes.exp,
    np.log: complexes.log,
    np.log2: lambda z: complexes.scale(complexes.log(z), 1 / math.log(2)),
    np.log10: lambda z: complexes.scale(complexes.log(z), math.log10(math.e)),
    np.sqrt: complexes.sqrt,
    np.equal: complexes.equal,
    np.not_equal: complexes.not_equal,
    np.isnan: complexes.is_nan,
    np.isinf: complexes.is_infinite,
    np.isfinite: complexes.is_finite,
}
_COMPARISONS = {
    np.equal: "eq", np.not_equal: "ne", np.less: "lt", np.less_equal: "le", np.greater: "gt",
    np.greater_equal: "ge",
}  # fmt: skip
# These serve for every loop of their ufunc that has a date or a duration.
_TIME_RULES: dict[np.ufunc, _ComponentRule] = {
    **{ufunc: functools.partial(times.compare, name) for ufunc, name in _COMPARISONS.items()},
    np.add: times.add,
    np.subtract: times.subtract,
    np.positive: lambda ticks: ticks,
    np.negative: times.negative,
    np.absolute: times.absolute,
    np.remainder: times.remainder,
    np.minimum: times.minimum,
    np.maximum: times.maximum,
    np.fmin: times.minimum_skipping_nat,
    np.fmax: times.maximum_skipping_nat,
    np.isnat: times.is_nat,
    np.isnan: times.is_nat,
    np.isfinite: times.is_time,
}
# These serve for one loop, which is given by the kinds of its inputs. "m" is a duration.
_TIME_LOOPS: dict[tuple[np.ufunc, str], _ComponentRule] = {
    **{(np.multiply, kinds): times.multiply for kinds in ("mi", "mf")},
    **{(np.multiply, kinds): lambda factor, ticks: times.multiply(ticks, factor) for kinds in ("im", "fm")},
    **{(np.true_divide, kinds): times.divide for kinds in ("mi", "mf")},
    (np.true_divide, "mm"): times.ratio,
    (np.floor_divide, "mm"): times.floored_ratio,
}
_OVERFLOWING: dict[np.ufunc, str] = {np.add: "add", np.subtract: "sub", np.multiply: "mul"}
_SCALING = (np.multiply, np.true_divide, np.floor_divide)  # for which an integer is not a duration
# `z ** exponent` is another ufunc than `np.power` for these, with other zeros and infinities.
_POWER_SHORTCUTS = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}
_FIRST_NUMPY_WITH_ONLY_THOSE = "2.3.0"


def check_has_units(ufunc: np.ufunc, operands: Sequence[Traced]) -> None:
    """Decline to take a Python integer for a duration, as in `t + 1`, if NumPy warns of that."""
    if ufunc in _SCALING or not any(is_number(x) and class_of(x) is int for x in operands):
        return
    has_time = any(dtype is not None and dtype.kind in "mM" for dtype in map(encoded_type_of, operands))
    if has_time and times_need_units():
        decline(NO_UNIT)


def _require_no_overflow(ufunc: np.ufunc, inputs: Sequence[Symbol], input_types: Sequence[NumPyType]) -> None:
    """Make the region give way to NumPy where that may raise for the overflow of a date or a duration."""
    kinds = [dtype.kind for dtype in input_types]
    if ufunc in _OVERFLOWING and set(kinds) <= {"m", "M", "i"} and not times_wrap():
        ticks = [value for value, kind in zip(inputs, kinds, strict=True) if kind != "i"]
        times.require_fits(_OVERFLOWING[ufunc], *inputs, times=ticks)


def _shortcut_for(exponent: complex) -> np.ufunc | None:
    """Return the ufunc that `**` applies to a complex array, or None if that is not known."""
    shortcut = _POWER_SHORTCUTS.get((type(exponent), exponent))  # type: ignore[arg-type]
    if shortcut is None and exponent in (-1, 0, 0.5, 1, 2):
        return np.power if np.lib.NumpyVersion(np.__version__) >= _FIRST_NUMPY_WITH_ONLY_THOSE else None
    return shortcut or np.power


def power_operator_call(tracer: Tracer, base: Traced, exponent: Traced) -> tuple[Traced, ...]:
    """Return the ufunc that `base ** exponent` stands for, followed by its operands."""
    is_array = type(base) in ARRAY_STAND_INS and not (type(base) is TracedArray and base.is_scalar)
    if not (is_array and base.dtype.kind == "c" and is_number(exponent)):
        return np.power, base, exponent
    ufunc = tracer.prologue.guard(_shortcut_for, tracer.term_argument(exponent))
    if ufunc is None:
        decline("NumPy has a shortcut of its own for this power")
    return (ufunc, base, exponent) if ufunc is np.power else (ufunc, base)


def _multiplied_exponent(dtype: NumPyType, exponent: complex) -> int:
    """Return an exponent if it is an integer for which NumPy multiplies the power out, and else 0."""
    exponent = complex(dtype.type(exponent))
    is_small_integer = exponent.real.is_integer() and abs(exponent.real) <= MAX_MULTIPLIED_POWER
    return int(exponent.real) if is_small_integer and not exponent.imag else 0


def _rule_for(ufunc: np.ufunc, input_types: Sequence[NumPyType]) -> _ComponentRule | None:
    kinds = "".join(dtype.kind for dtype in input_types)
    if "c" in kinds:
        return _COMPLEX_RULES.get(ufunc)
    return _TIME_LOOPS.get((ufunc, kinds), _TIME_RULES.get(ufunc))


def apply_loop(
    tracer: Tracer, ufunc: np.ufunc, operands: Sequence[Traced], loop: Sequence[NumPyType]
) -> GraphArray:
    """Convert the operands to a loop's types, and return the value of the ufunc's one output."""
    *input_types, result_type = loop
    rule: Any = _rule_for(ufunc, input_types[: ufunc.nin])
    if rule is None:
        decline(f"{function_name(ufunc)} has no kernel for {loop[0]}")
    check_has_units(ufunc, operands)
    if ufunc is np.power and is_number(operands[1]):
        exponent = tracer.prologue.guard(_multiplied_exponent, loop[1], tracer.term_argument(operands[1]))
        if exponent:
            rule, operands = functools.partial(complexes.fixed_power, exponent=exponent), operands[:1]

    nodes = tracer.trace.flow.nodes
    first_new_node = len(nodes)
    pairs = zip(operands, input_types, strict=False)
    inputs = [components_of(cast(tracer.as_array(operand, dtype).value, dtype)) for operand, dtype in pairs]
    _require_no_overflow(ufunc, [components[0] for components in inputs], input_types)
    result: Any = rule(*(components if len(components) > 1 else components[0] for components in inputs))
    outputs = result if type(result) is tuple else (result,)
    # NumPy takes all these steps in one loop. That is priced by the bytes of one component, since a kernel
    # spends about half of what it saves on separating and interleaving two.
    tracer.fused_by_numpy.update(n for n in range(first_new_node, len(nodes)) if n != outputs[-1].node)
    return EncodedValue(result_type, *outputs) if is_encoded(result_type) else outputs[0]

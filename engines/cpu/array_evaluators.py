"""The builders with which the reference implementation computes each basic operation on NumPy arrays."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...primitives.planning.rows import Rows
from ...primitives.scalar import composites
from ...primitives.scalar.combiners import COMBINERS, Partial, either
from ...primitives.scalar.expression import ScalarBuilder, Value, bits_of, select
from ...primitives.scalar.phases import Fold
from ...primitives.scalar.scans import mirrored

Lanes = np.ndarray[Any, Any]

_FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor", "lt", "le", "eq")},
    "and": operator.and_,
    "or": operator.or_,
    "div": operator.truediv,
    "udiv": operator.floordiv,
    "shl": operator.lshift,
    "lshr": operator.rshift,
    "ashr": operator.rshift,
    "ult": operator.lt,
    "sqrt": np.sqrt,
    "rint": np.rint,
    "select": np.where,
}
_SIGNED_ARGUMENTS = ("lt", "le", "ashr", "sext", "sitofp")
_SIGNED_RESULT = ("sext", "fptosi")
_MAX_EXPONENT_GAP = 200  # Beyond this, the smaller term of an fma matters only by its sign.


def numpy_dtype(type: str, signed: bool = False) -> np.dtype[Any]:
    """Return the NumPy type that holds a register type."""
    if type == "i1":
        return np.dtype(bool)
    integer_kind = "i" if signed else "u"
    kind = "f" if type[0] == "f" else integer_kind
    return np.dtype(f"{kind}{bits_of(type) // 8}")


def _two_sum(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """Return the rounded sum, and exactly what the rounding lost."""
    total = a + b
    b_rounded = total - a
    return total, (a - (total - b_rounded)) + (b - b_rounded)


def _sum_rounded_to_odd(a: Lanes, b: Lanes) -> Lanes:
    """Return the f64 sum, with its last bit set if it is inexact, so that a later rounding is correct."""
    total, error = _two_sum(a, b)
    inexact_and_even = np.isfinite(error) & (error != 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total)


def _two_product(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """Return the rounded f64 product, and exactly what the rounding lost, by Dekker's method."""

    def split(value: Lanes) -> tuple[Lanes, Lanes]:
        scaled = value * (2**27 + 1)  # Veltkamp's splitting, into halves of 26 bits
        high = scaled - (scaled - value)
        return high, value - high

    (x_high, x_low), (y_high, y_low) = split(x), split(y)
    product = x * y
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


def _fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Return a * b + c with one rounding. It uses no type wider than f64, which not every system has."""
    if a.dtype == np.float32:  # The product is exact in f64.
        return _sum_rounded_to_odd(a.astype(np.float64) * b, c.astype(np.float64)).astype(np.float32)
    # The terms are scaled so that the product is near 1, where its error neither overflows nor underflows.
    (a_fraction, a_exponent), (b_fraction, b_exponent), (c_fraction, c_exponent) = map(np.frexp, (a, b, c))
    scale = a_exponent + b_exponent
    gap = c_exponent - scale
    product, product_error = _two_product(a_fraction, b_fraction)
    addend = np.ldexp(c_fraction, np.clip(gap, -_MAX_EXPONENT_GAP, _MAX_EXPONENT_GAP))
    total, sum_error = _two_sum(product, addend)
    fused = np.ldexp(total + _sum_rounded_to_odd(sum_error, product_error), scale)
    # A product that only overflows must not turn an infinite c into NaN.
    unfused = np.where(np.isfinite(product) & np.isinf(c), c, a * b + c)
    unfused_is_right = ~np.isfinite(total) | (product == 0) | ((gap > _MAX_EXPONENT_GAP) & (c != 0))
    return np.where(unfused_is_right, unfused, fused)


class ArrayEvaluator(ScalarBuilder):
    """A builder that computes each operation at once. The `ref` of each of its values is an array."""

    def iterate(self, count: Value, initial: Value, step: Callable[[Value, Value], Value]) -> Value:
        value = initial
        for counter in range(count.ref.item(0)):
            value = step(count.like(counter), value)
        return value

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        if op in composites.OPERATIONS:
            return composites.expand(op, args, literal)
        if op == "rare":
            condition, usual, *routine_args = args
            return select(condition, literal(*routine_args), usual) if condition.ref.any() else usual
        if op == "report":
            value, condition, address, tag, _ = args
            if condition.ref.any():
                ctypes.c_uint64.from_address(address.ref.item(0)).value = tag.ref.item(0)
            return value
        arrays = [arg.ref.view(numpy_dtype(arg.type, op in _SIGNED_ARGUMENTS)) for arg in args]
        if op == "const":
            result = np.array([literal], numpy_dtype(f"i{bits_of(type)}"))
        elif op == "bitcast":
            result = arrays[0]
        elif op == "fma":
            result = _fma(*arrays)
        elif op in _FUNCTIONS:
            result = _FUNCTIONS[op](*arrays)
        else:  # All that is left are conversions.
            result = arrays[0].astype(numpy_dtype(type, op in _SIGNED_RESULT))
        return Value(self, type, result.view(numpy_dtype(type)))


class ArrayFoldEvaluator(ArrayEvaluator):
    """An evaluator for a program with folds. Its arrays broadcast to the shape (rows, elements of a row)."""

    def __init__(self, rows: Rows, shape: tuple[int, int]) -> None:
        self._shape = shape
        self._supplied = {"index": np.arange(shape[1]), "count": [rows.elements], "span": [rows.span]}

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        if op in self._supplied:
            return Value(self, type, np.array(self._supplied[op], np.uint64))
        if op == "fold":
            return Value(self, type, self._fold(literal, args))
        if op == "item":
            return args[0].ref[literal]
        return super().apply(op, type, args, literal)

    def _fold(self, name: str, leaves: Sequence[Value]) -> Partial:
        """Pad each row with the identity to a power of two, and merge adjacent pairs until one is left."""
        combiner = COMBINERS[name]
        row_count, length = self._shape
        levels = length.bit_length()
        identity = combiner.identity(self, [leaf.type for leaf in leaves])

        def padded(leaf: Value, neutral: Value) -> Value:
            padding = np.broadcast_to(neutral.ref, (row_count, (1 << levels) - length))
            return Value(self, leaf.type, np.hstack([np.broadcast_to(leaf.ref, self._shape), padding]))

        def every_other(partial: Partial, start: int) -> Partial:
            return [Value(self, value.type, value.ref[:, start::2].copy()) for value in partial]

        partial: Partial = list(map(padded, leaves, identity))
        if not combiner.ordered:  # A kernel's accumulator starts from the identity, which may drop a NaN.
            partial = combiner.extend(identity, partial)
        for _ in range(levels):
            partial = combiner.merge(every_other(partial, 0), every_other(partial, 1))
        return partial


class ArrayScanEvaluator(ArrayEvaluator):
    """An evaluator for a program with scans. Its arrays broadcast to the shape (pieces, elements of one)."""

    def scan(self, scan: Fold, leaves: Sequence[Value], present: Lanes, backwards: bool) -> Partial:
        """Return the prefixes, or the suffixes, of the elements that are `present`."""
        length = present.shape[1]
        identity = scan.combiner.identity(self, scan.types)
        partial: Partial = either(Value(self, "i1", present), leaves, identity)
        merge = mirrored(scan.combiner.merge) if backwards else scan.combiner.merge
        positions = np.arange(length)

        def taken(sources: Lanes) -> Partial:
            return [Value(self, x.type, x.ref[:, sources.clip(0, length - 1)].copy()) for x in partial]

        for level in range((length - 1).bit_length()):
            start, is_second = positions >> level << level, (positions >> level) % 2 == 1
            nearest = start + (1 << level) if backwards else start - 1
            has_sibling = ~is_second & (nearest < length) if backwards else is_second
            partial = either(Value(self, "i1", has_sibling), merge(taken(nearest), partial), partial)
        if backwards:
            return either(Value(self, "i1", positions + 1 < length), taken(positions + 1), identity)
        return partial

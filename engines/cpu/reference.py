"""The reference implementation, which interprets a plan with NumPy. It is slow, and needs no compiler.

It takes a "slab" of a box's points at a time, and evaluates each instruction of the program on an array that
has an element for each of those points.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...primitives.planning.boxes import Box, Loop
from ...primitives.planning.plan import Stage
from ...primitives.planning.rows import Rows
from ...primitives.scalar import composites
from ...primitives.scalar.combiners import COMBINERS, Partial
from ...primitives.scalar.expression import ScalarBuilder, Value, bits_of, select
from ...primitives.scalar.program import Operand, Program, Role
from ..launcher import Launcher
from ..streams import Stream

_Array = np.ndarray[Any, Any]

_SLAB_POINTS = 1 << 14
_FUNCTIONS: dict[str, Callable[..., _Array]] = {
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


def _numpy_dtype(type: str, signed: bool = False) -> np.dtype[Any]:
    """Return the NumPy type that holds a register type."""
    if type == "i1":
        return np.dtype(bool)
    integer_kind = "i" if signed else "u"
    kind = "f" if type[0] == "f" else integer_kind
    return np.dtype(f"{kind}{bits_of(type) // 8}")


def _two_sum(a: _Array, b: _Array) -> tuple[_Array, _Array]:
    """Return the rounded sum, and exactly what the rounding lost."""
    total = a + b
    b_rounded = total - a
    return total, (a - (total - b_rounded)) + (b - b_rounded)


def _sum_rounded_to_odd(a: _Array, b: _Array) -> _Array:
    """Return the f64 sum, with its last bit set if it is inexact, so that a later rounding is correct."""
    total, error = _two_sum(a, b)
    inexact_and_even = np.isfinite(error) & (error != 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total)


def _two_product(x: _Array, y: _Array) -> tuple[_Array, _Array]:
    """Return the rounded f64 product, and exactly what the rounding lost, by Dekker's method."""

    def split(value: _Array) -> tuple[_Array, _Array]:
        scaled = value * (2**27 + 1)  # Veltkamp's splitting, into halves of 26 bits
        high = scaled - (scaled - value)
        return high, value - high

    (x_high, x_low), (y_high, y_low) = split(x), split(y)
    product = x * y
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


def _fma(a: _Array, b: _Array, c: _Array) -> _Array:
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


class _ArrayEvaluator(ScalarBuilder):
    """A builder that computes each operation at once. The `ref` of each of its values is an array."""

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
        arrays = [arg.ref.view(_numpy_dtype(arg.type, op in _SIGNED_ARGUMENTS)) for arg in args]
        if op == "const":
            result = np.array([literal], _numpy_dtype(f"i{bits_of(type)}"))
        elif op == "bitcast":
            result = arrays[0]
        elif op == "fma":
            result = _fma(*arrays)
        elif op in _FUNCTIONS:
            result = _FUNCTIONS[op](*arrays)
        else:  # All that is left are conversions.
            result = arrays[0].astype(_numpy_dtype(type, op in _SIGNED_RESULT))
        return Value(self, type, result.view(_numpy_dtype(type)))


class _ArrayFoldEvaluator(_ArrayEvaluator):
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


class _OperandElements:
    """Some elements of one operand, at a flat array of offsets. `word` is the operand's launch word."""

    def __init__(self, operand: Operand, word: int, offsets: _Array) -> None:
        self._operand, self._word = operand, word
        self._half_byte_shifts = (offsets % 2 * 4).astype(np.uint8)
        byte_offsets = offsets // 2 if operand.dtype.is_packed else offsets
        lowest, width = int(byte_offsets.min()), operand.dtype.width
        # For each element, the index in `_bytes` of each of its bytes.
        self._byte_indices = byte_offsets[:, None] - lowest + np.arange(width)
        if not operand.is_scalar:
            span = (ctypes.c_uint8 * (int(byte_offsets.max()) - lowest + width)).from_address(word + lowest)
            self._bytes = np.frombuffer(memoryview(span), np.uint8)

    def read(self) -> _Array:
        """Return the stored bits of the elements. A scalar gives just one."""
        dtype = _numpy_dtype(self._operand.register)
        if self._operand.is_scalar:
            return np.array([self._word], dtype)
        bits = self._bytes[self._byte_indices].view(dtype)[:, 0]
        return (bits >> self._half_byte_shifts) & 0xF if self._operand.dtype.is_packed else bits

    def write(self, bits: _Array) -> None:
        indices = self._byte_indices
        bits = np.ascontiguousarray(np.broadcast_to(bits, len(indices)))
        if self._operand.dtype.is_packed:  # `at` applies both halves of a byte that comes twice.
            np.bitwise_and.at(self._bytes, indices[:, 0], 0xF0 >> self._half_byte_shifts)
            np.bitwise_or.at(self._bytes, indices[:, 0], bits << self._half_byte_shifts)
        else:
            self._bytes[indices] = bits.view(np.uint8).reshape(indices.shape)


def _offsets_at(starts: _Array, loops: Sequence[Loop], points: _Array) -> _Array:
    """Return each operand's offset at some points, which count through the loops from the innermost.

    The first axis of `starts` and of the result goes over the operands.

    >>> _offsets_at(np.array([[0], [500]]), [Loop(3, (4, 40)), Loop(2, (12, 4))], np.arange(5)).tolist()
    [[0, 4, 8, 12, 16], [500, 540, 580, 504, 544]]
    """
    offsets = starts
    for extent, strides in loops:
        points, index = np.divmod(points, extent)
        offsets = offsets + np.multiply.outer(strides, index)
    return offsets


def _input_value(
    evaluator: _ArrayEvaluator, operand: Operand, word: int, offsets: _Array
) -> Value | Callable[[Value], Value]:
    """Return what a program gets from an input at some offsets, which depends on the input's role."""

    def read(element_offsets: _Array) -> Value:
        return Value(evaluator, operand.register, _OperandElements(operand, word, element_offsets).read())

    if operand.role is Role.TABLE:
        return lambda distance: read(offsets + distance.ref.view(np.int64))
    return Value(evaluator, "i64", offsets) if operand.role is Role.COUNTER else read(offsets)


def _interpret_box(program: Program, box: Box, words: Sequence[int], points: _Array) -> None:
    """Run a program at some points of a box."""
    offsets = _offsets_at(np.array(box.offsets)[:, None] + np.zeros_like(points), box.loops, points)
    operands, evaluator = program.operands, _ArrayEvaluator()
    inputs = [
        _input_value(evaluator, operands[n], words[box.args[n]], offsets[n])
        for n in range(program.outputs, len(operands))
    ]
    for n, result in enumerate(program.evaluate(evaluator, inputs)):
        _OperandElements(operands[n], words[box.args[n]], offsets[n]).write(result.ref)


def _interpret_rows(program: Program, rows: Rows, words: Sequence[int], points: _Array, piece: int) -> None:
    """Run a program with folds on one piece of the rows that lie at some points of their box."""
    length = rows.last_length if piece == rows.pieces.extent - 1 else rows.length
    origins = np.array(rows.box.offsets) + piece * np.array(rows.pieces.strides)
    row_starts = _offsets_at(origins[:, None] + np.zeros_like(points), rows.box.loops, points)[..., None]
    # With one loop along a row, the strides of the pieces have already led to this one.
    first_position = piece * rows.length if len(rows.along) > 1 else 0
    element_offsets = _offsets_at(row_starts, rows.along, first_position + np.arange(length)[None])

    evaluator = _ArrayFoldEvaluator(rows, (len(points), length))
    outputs, inputs = [], []
    for n, operand in enumerate(program.operands):
        offsets = element_offsets[n] if operand.varies else row_starts[n]
        elements = _OperandElements(operand, words[rows.box.args[n]], offsets.ravel())
        if n < program.outputs:
            outputs.append((elements, offsets.shape))
        else:
            bits = elements.read() if operand.is_scalar else elements.read().reshape(offsets.shape)
            inputs.append(Value(evaluator, operand.register, bits))
    for (elements, shape), result in zip(outputs, program.evaluate(evaluator, inputs), strict=True):
        elements.write(np.broadcast_to(result.ref, shape).ravel())


def _slabs(count: int, size: int) -> Iterator[_Array]:
    """Return the numbers from 0 to `count`, in arrays of at most `size`."""
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


class ReferenceLauncher(Launcher):
    """A launcher that interprets its stage anew at each launch."""

    def __init__(self, name: str, stage: Stage) -> None:
        self.name, self._stage = name, stage

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        with np.errstate(all="ignore"):
            for program, all_rows in self._stage.reduce_tasks:
                for rows in all_rows:
                    slabs = _slabs(rows.box.size, max(_SLAB_POINTS // rows.length, 1))
                    for points, piece in itertools.product(slabs, range(rows.pieces.extent)):
                        _interpret_rows(program, rows, words, points, piece)
            for program, boxes in self._stage.map_tasks:
                for box in boxes:
                    for points in _slabs(box.size, _SLAB_POINTS):
                        _interpret_box(program, box, words, points)

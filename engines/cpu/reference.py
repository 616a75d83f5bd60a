"""Interprets a plan with NumPy, a slab at a time. It is slow, and needs no compiler."""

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
from ...primitives.scalar.expression import Operand, Program, Role, ScalarBuilder, Value, bits_of, select
from ..launcher import Launcher
from ..streams import Stream

_SLAB = 1 << 14
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor", "lt", "le", "eq")},
    **{"and": operator.and_, "or": operator.or_, "div": operator.truediv, "udiv": operator.floordiv},
    **{"shl": operator.lshift, "lshr": operator.rshift, "ashr": operator.rshift, "ult": operator.lt},
    **{"sqrt": np.sqrt, "rint": np.rint, "select": np.where},
}
_SIGNED = ("lt", "le", "ashr", "sext", "sitofp")


def _dtype(type: str, signed: bool = False) -> np.dtype[Any]:
    return np.dtype(
        bool if type == "i1" else f"{'f' if type[0] == 'f' else 'i' if signed else 'u'}{bits_of(type) // 8}"
    )


def _exact_sum(a: Any, b: Any) -> tuple[Any, Any]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _odd_sum(a: Any, b: Any) -> Any:
    """The f64 sum with its last bit set if any was lost, which a later rounding then takes into account."""
    total, lost = _exact_sum(a, b)
    even = np.isfinite(lost) & (lost != 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(even, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _fma(a: Any, b: Any, c: Any) -> Any:
    """With no type wider than f64, which not every system has. An f64 product is two floats, near 1."""
    if a.dtype == np.float32:
        return _odd_sum(a.astype(np.float64) * b, c.astype(np.float64)).astype(np.float32)
    (x, i), (y, j), (z, k) = map(np.frexp, (a, b, c))
    x1, y1 = (each * (2**27 + 1) - (each * (2**27 + 1) - each) for each in (x, y))  # Veltkamp's upper halves
    lost = x1 * y1 - x * y + x1 * (y - y1) + (x - x1) * y1 + (x - x1) * (y - y1)
    total, rest = _exact_sum(x * y, np.ldexp(z, np.clip(k - i - j, -200, 200)))
    plain = ~np.isfinite(total) | (x * y == 0) | ((k - i - j > 200) & (c != 0))
    return np.where(
        plain,
        np.where(np.isfinite(x * y) & np.isinf(c), c, a * b + c),
        np.ldexp(total + _odd_sum(rest, lost), i + j),
    )


class _Arrays(ScalarBuilder):
    """A builder whose values are arrays."""

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        if op in composites.OPERATIONS:
            return composites.expand(op, args, literal)
        if op == "rare":
            return select(args[0], literal(*args[2:]), args[1]) if args[0].ref.any() else args[1]
        if op == "report":
            value, condition, address, tag, _ = args
            if condition.ref.any():
                ctypes.c_uint64.from_address(address.ref.item(0)).value = tag.ref.item(0)
            return value
        arrays = [arg.ref.view(_dtype(arg.type, op in _SIGNED)) for arg in args]
        if op == "const":
            result = np.array([literal], _dtype(f"i{bits_of(type)}"))
        elif op == "bitcast":
            result = arrays[0]
        elif op == "fma":
            result = _fma(*arrays)
        elif op in _FUNCTIONS:
            result = _FUNCTIONS[op](*arrays)
        else:
            result = arrays[0].astype(_dtype(type, op in ("sext", "fptosi")))
        return Value(self, type, result.view(_dtype(type)))


class _OperandElements:
    """Some elements of one operand, by their offsets."""

    def __init__(self, operand: Operand, word: int, offsets: np.ndarray[Any, Any]) -> None:
        self.operand, self.word, self.packed = operand, word, operand.dtype.is_packed
        self.shifts = (offsets % 2 * 4).astype(np.uint8)
        starts = offsets // 2 if self.packed else offsets
        low, width = int(starts.min()), operand.dtype.width
        self.places = starts[:, None] - low + np.arange(width)
        if not operand.is_scalar:
            span = (ctypes.c_uint8 * (int(starts.max()) - low + width)).from_address(word + low)
            self.memory = np.frombuffer(memoryview(span), np.uint8)

    def read(self) -> np.ndarray[Any, Any]:
        if self.operand.is_scalar:
            return np.array([self.word], _dtype(self.operand.register))
        bits = self.memory[self.places].view(_dtype(self.operand.register))[:, 0]
        return bits >> self.shifts & 0xF if self.packed else bits

    def write(self, bits: np.ndarray[Any, Any]) -> None:
        bits = np.ascontiguousarray(np.broadcast_to(bits, len(self.places)))
        if self.packed:
            np.bitwise_and.at(self.memory, self.places[:, 0], 0xF0 >> self.shifts)
            np.bitwise_or.at(self.memory, self.places[:, 0], bits << self.shifts)
        else:
            self.memory[self.places] = bits.view(np.uint8).reshape(self.places.shape)


def _moved(offsets: np.ndarray[Any, Any], loops: Sequence[Loop], points: np.ndarray[Any, Any]) -> Any:
    """Each operand's offset at some points of the loops."""
    for extent, strides in loops:
        points, index = np.divmod(points, extent)
        offsets = offsets + np.multiply.outer(strides, index)
    return offsets


def _input(builder: _Arrays, operand: Operand, word: int, offsets: np.ndarray[Any, Any]) -> Any:
    def read(places: np.ndarray[Any, Any]) -> Value:
        return Value(builder, operand.register, _OperandElements(operand, word, places).read())

    if operand.role is Role.TABLE:
        return lambda distance: read(offsets + distance.ref.view(np.int64))
    return Value(builder, "i64", offsets) if operand.role is Role.COUNTER else read(offsets)


def _interpret(program: Program, box: Box, words: Sequence[int], points: np.ndarray[Any, Any]) -> None:
    offsets = _moved(np.array(box.offsets)[:, None] + np.zeros_like(points), box.loops, points)
    places = list(zip(program.operands, (words[arg] for arg in box.args), offsets, strict=True))
    builder = _Arrays()
    inputs = [_input(builder, *place) for place in places[program.outputs :]]
    for place, result in zip(places, program.evaluate(builder, inputs), strict=False):
        _OperandElements(*place).write(result.ref)


class _RowArrays(_Arrays):
    """Its arrays have a row for each row, or one for all."""

    def __init__(self, rows: Rows, shape: tuple[int, int]) -> None:
        self._shape = shape
        self._supplied = {"index": np.arange(shape[1]), "count": [rows.elements], "span": [rows.span]}

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        if op in self._supplied:
            return Value(self, type, np.array(self._supplied[op], np.uint64))
        if op == "item":
            return args[0].ref[literal]
        return (
            Value(self, type, self._fold(literal, args))
            if op == "fold"
            else super().apply(op, type, args, literal)
        )

    def _fold(self, name: str, leaves: Sequence[Value]) -> Partial:
        combiner, (count, length) = COMBINERS[name], self._shape
        identity = combiner.identity(self, [leaf.type for leaf in leaves])
        padding = count, (1 << length.bit_length()) - length
        partial: Partial = [
            Value(
                self,
                x.type,
                np.hstack([np.broadcast_to(x.ref, self._shape), np.broadcast_to(none.ref, padding)]),
            )
            for x, none in zip(leaves, identity, strict=True)
        ]
        if not combiner.ordered:
            partial = combiner.extend(identity, partial)
        for _ in range(length.bit_length()):
            partial = combiner.merge(
                *([Value(self, x.type, x.ref[:, n::2].copy()) for x in partial] for n in (0, 1))
            )
        return partial


def _interpret_rows(program: Program, rows: Rows, words: Sequence[int], points: Any, piece: int) -> None:
    length = rows.last if piece == rows.pieces.extent - 1 else rows.length
    starts = np.array(rows.box.offsets) + piece * np.array(rows.pieces.strides)
    starts = _moved(starts[:, None] + np.zeros_like(points), rows.box.loops, points)[..., None]
    every = _moved(starts, rows.along, np.arange(length)[None] + piece * rows.length * (len(rows.along) > 1))
    offsets = [every[n] if operand.varies else starts[n] for n, operand in enumerate(program.operands)]
    elements = list(
        map(_OperandElements, program.operands, (words[arg] for arg in rows.box.args), map(np.ravel, offsets))
    )
    builder, pairs = _RowArrays(rows, (len(points), length)), list(zip(elements, offsets, strict=True))
    inputs = [
        Value(
            builder,
            part.operand.register,
            part.read() if part.operand.is_scalar else part.read().reshape(at.shape),
        )
        for part, at in pairs[program.outputs :]
    ]
    for (part, at), result in zip(pairs, program.evaluate(builder, inputs), strict=False):
        part.write(np.broadcast_to(result.ref, at.shape).ravel())


def _slabs(count: int, size: int) -> Iterator[np.ndarray[Any, Any]]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


class ReferenceLauncher(Launcher):
    def __init__(self, name: str, stage: Stage) -> None:
        self.name, self._stage = name, stage

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        with np.errstate(all="ignore"):
            for program, every in self._stage.reduce_tasks:
                for rows in every:
                    slabs = _slabs(rows.box.size, max(_SLAB // rows.length, 1))
                    for points, piece in itertools.product(slabs, range(rows.pieces.extent)):
                        _interpret_rows(program, rows, words, points, piece)
            for program, boxes in self._stage.map_tasks:
                for box in boxes:
                    for points in _slabs(box.size, _SLAB):
                        _interpret(program, box, words, points)

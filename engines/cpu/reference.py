"""The reference implementation, which interprets a plan with NumPy. It is slow, and needs no compiler.

It takes a "slab" of a box's points at a time, and evaluates each instruction of the program on an array that
has an element for each of those points.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...primitives.planning.boxes import Box, Loop
from ...primitives.planning.plan import Stage
from ...primitives.planning.rows import Rows
from ...primitives.planning.scan_rows import ScanRows
from ...primitives.scalar.expression import Value
from ...primitives.scalar.program import NOWHERE, Operand, Program, Role, TapOffset
from ...primitives.scalar.scans import scans_of
from ..launcher import Launcher
from ..streams import Stream
from .array_evaluators import ArrayEvaluator, ArrayFoldEvaluator, ArrayScanEvaluator, Lanes, numpy_dtype

_SLAB_POINTS = 1 << 14
_MERGES = {"add": np.add, "float_add": np.add, "max": np.maximum}


class _OperandElements:
    """Some elements of one operand, at a flat array of offsets. `word` is the operand's launch word."""

    def __init__(self, operand: Operand, word: int, offsets: Lanes) -> None:
        self._operand, self._word = operand, word
        self._half_byte_shifts = (offsets % 2 * 4).astype(np.uint8)
        byte_offsets = offsets // 2 if operand.dtype.is_packed else offsets
        lowest, width = int(byte_offsets.min()), operand.dtype.width
        # For each element, the index in `_bytes` of each of its bytes.
        self._byte_indices = byte_offsets[:, None] - lowest + np.arange(width)
        if not operand.is_scalar:
            span = (ctypes.c_uint8 * (int(byte_offsets.max()) - lowest + width)).from_address(word + lowest)
            self._bytes = np.frombuffer(memoryview(span), np.uint8)

    def read(self) -> Lanes:
        """Return the stored bits of the elements. A scalar gives just one."""
        dtype = numpy_dtype(self._operand.register)
        if self._operand.is_scalar:
            return np.array([self._word], dtype)
        bits = self._bytes[self._byte_indices].view(dtype)[:, 0]
        return (bits >> self._half_byte_shifts) & 0xF if self._operand.dtype.is_packed else bits

    def write(self, bits: Lanes) -> None:
        indices = self._byte_indices
        bits = np.ascontiguousarray(np.broadcast_to(bits, len(indices)))
        if self._operand.dtype.is_packed:  # `at` applies both halves of a byte that comes twice.
            np.bitwise_and.at(self._bytes, indices[:, 0], 0xF0 >> self._half_byte_shifts)
            np.bitwise_or.at(self._bytes, indices[:, 0], bits << self._half_byte_shifts)
        else:
            self._bytes[indices] = bits.view(np.uint8).reshape(indices.shape)


def _offsets_at(starts: Lanes, loops: Sequence[Loop], points: Lanes) -> Lanes:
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
    evaluator: ArrayEvaluator, operand: Operand, word: int, offsets: Lanes
) -> Value | Callable[..., Value]:
    """Return what a program gets from an input at some offsets, which depends on the input's role."""

    def read(element_offsets: Lanes) -> Value:
        bits = _OperandElements(operand, word, element_offsets.ravel()).read()
        return Value(
            evaluator, operand.register, bits if operand.is_scalar else bits.reshape(element_offsets.shape)
        )

    def fetch(distance: Value, tap: TapOffset | None = None) -> Value:
        return read(offsets + (distance + tap.offset if tap else distance).ref.view(np.int64))

    if operand.role is Role.TABLE:
        return fetch
    return Value(evaluator, "i64", offsets) if operand.role is Role.COUNTER else read(offsets)


def _evaluate(evaluator: ArrayEvaluator, program: Program, words: Sequence[int], offsets: Any) -> list[Value]:
    """Return the results of a program. `words` and `offsets` have an item for each operand."""
    operands = program.operands
    inputs = [
        _input_value(evaluator, operands[n], words[n], offsets[n])
        for n in range(program.outputs, len(operands))
    ]
    return program.evaluate(evaluator, inputs)


def _write(
    program: Program, words: Sequence[int], offsets: Any, results: Sequence[Value], where: Any = True
) -> None:
    for n, result in enumerate(results):
        kept = np.broadcast_to(where, offsets[n].shape)
        bits = np.broadcast_to(result.ref, offsets[n].shape)[kept]
        _OperandElements(program.operands[n], words[n], offsets[n][kept]).write(bits)


def _interpret_box(program: Program, box: Box, words: Sequence[int], points: Lanes) -> None:
    """Run a program at some points of a box. Here and below, `words` has a word for each operand."""
    offsets = _offsets_at(np.array(box.offsets)[:, None] + np.zeros_like(points), box.loops, points)
    _write(program, words, offsets, _evaluate(ArrayEvaluator(), program, words, offsets))


def _interpret_rows(program: Program, rows: Rows, words: Sequence[int], points: Lanes, piece: int) -> None:
    """Run a program with folds on one piece of the rows that lie at some points of their box."""
    length = rows.last_length if piece == rows.pieces.extent - 1 else rows.length
    origins = np.array(rows.box.offsets) + piece * np.array(rows.pieces.strides)
    row_starts = _offsets_at(origins[:, None] + np.zeros_like(points), rows.box.loops, points)[..., None]
    # With one loop along a row, the strides of the pieces have already led to this one.
    first_position = piece * rows.length if len(rows.along) > 1 else 0
    element_offsets = _offsets_at(row_starts, rows.along, first_position + np.arange(length)[None])

    offsets = [
        element_offsets[n] if operand.varies else row_starts[n] for n, operand in enumerate(program.operands)
    ]
    evaluator = ArrayFoldEvaluator(rows, (len(points), length))
    _write(program, words, offsets, _evaluate(evaluator, program, words, offsets))


def _interpret_scans(program: Program, rows: ScanRows, words: Sequence[int], points: Lanes) -> None:
    """Run a program with scans on some pieces. The points count through pieces, blocks and the box."""
    scans, evaluator = scans_of(program), ArrayScanEvaluator()
    block = (points // rows.pieces.extent % rows.blocks.extent)[:, None]
    in_block = (points % rows.pieces.extent)[:, None] * rows.piece_length + np.arange(rows.piece_length)
    loops = (rows.pieces, rows.blocks, *rows.box.loops)
    starts = _offsets_at(np.array(rows.box.offsets)[:, None] + np.zeros_like(points), loops, points)[
        ..., None
    ]
    offsets = _offsets_at(starts, [rows.along], np.arange(rows.piece_length)[None])
    is_in_block = in_block < rows.block_length
    is_in_row = is_in_block & (block * rows.block_length + in_block < rows.length)

    def reader(element_offsets: Lanes, present: Lanes) -> Callable[[int], Any]:
        """Return what reads the inputs. An element that is not there reads the first of all instead."""
        safe = np.where(present, element_offsets, np.array(rows.box.offsets)[:, None, None])
        return lambda n: _input_value(evaluator, program.operands[n], words[n], safe[n])

    values: dict[int, Any] = {}
    is_before = is_in_block & (block > 0)
    read_before = reader(offsets - np.array(rows.blocks.strides)[:, None, None], is_before)
    for scan in scans.suffixes:
        leaves = scans.evaluate(evaluator, scan.leaves, {}, read_before)
        values[scan.number] = evaluator.scan(scan, leaves, is_before, backwards=True)
    read = reader(offsets, is_in_row)
    for scan in scans.prefixes:
        leaves = scans.evaluate(evaluator, scan.leaves, values, read)
        values[scan.number] = evaluator.scan(scan, leaves, is_in_row, backwards=False)
    _write(program, words, offsets, scans.evaluate(evaluator, program.results, values, read), is_in_row)


def _interpret_scatter(program: Program, rows: Rows, merge: str, words: Sequence[int], points: Lanes) -> None:
    """Run a scatter on some of its updates. The points count along a row, and then through the box."""
    row, position = np.divmod(points, rows.length)
    starts = _offsets_at(np.array(rows.box.offsets)[:, None] + np.zeros_like(points), rows.box.loops, row)
    offsets = _offsets_at(starts, rows.along, position)
    *values, distance = _evaluate(ArrayEvaluator(), program, words, offsets)
    distances = np.broadcast_to(distance.ref.view(np.int64), points.shape)
    written = distances != NOWHERE
    for n, value in enumerate(values if written.any() else ()):
        targets, target_of = np.unique((offsets[n] + distances)[written], return_inverse=True)
        elements, bits = (
            _OperandElements(program.operands[n], words[n], targets),
            np.broadcast_to(value.ref, points.shape)[written],
        )
        if merge == "set":
            last_update = np.zeros_like(targets)
            np.maximum.at(last_update, target_of, np.arange(len(bits)))
            elements.write(bits[last_update])
        else:
            merged = elements.read()
            number_type = f"f{merged.itemsize}" if merge == "float_add" else merged.dtype
            _MERGES[merge].at(merged.view(number_type), target_of, bits.view(number_type))
            elements.write(merged)


def _slabs(count: int, size: int) -> Iterator[Lanes]:
    """Return the numbers from 0 to `count`, in arrays of at most `size`."""
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


class ReferenceLauncher(Launcher):
    """A launcher that interprets its stage anew at each launch."""

    def __init__(self, name: str, stage: Stage) -> None:
        self.name, self._stage = name, stage

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        def words_of(box: Box) -> list[int]:
            return [words[arg] for arg in box.args]

        with np.errstate(all="ignore"):
            for program, all_rows in self._stage.reduce_tasks:
                for rows in all_rows:
                    slabs = _slabs(rows.box.size, max(_SLAB_POINTS // rows.length, 1))
                    for points, piece in itertools.product(slabs, range(rows.pieces.extent)):
                        _interpret_rows(program, rows, words_of(rows.box), points, piece)
            for program, all_scan_rows in self._stage.scan_tasks:
                for scan_rows in all_scan_rows:
                    pieces = scan_rows.box.size * scan_rows.blocks.extent * scan_rows.pieces.extent
                    for points in _slabs(pieces, max(_SLAB_POINTS // scan_rows.piece_length, 1)):
                        _interpret_scans(program, scan_rows, words_of(scan_rows.box), points)
            for program, all_rows, merge in self._stage.scatter_tasks:
                for rows in all_rows:
                    for points in _slabs(rows.box.size * rows.length, _SLAB_POINTS):
                        _interpret_scatter(program, rows, merge, words_of(rows.box), points)
            for program, boxes in self._stage.map_tasks:
                for box in boxes:
                    for points in _slabs(box.size, _SLAB_POINTS):
                        _interpret_box(program, box, words_of(box), points)

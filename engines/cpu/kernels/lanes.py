"""Loads and stores vectors whose elements lie any distance apart, or just their first lanes.

It also converts vectors to and from the "evens first" order, in which eight lanes hold the elements
0 2 4 6 1 3 5 7.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....primitives.planning.rows import MAX_LANE_DISTANCE
from ....primitives.scalar.expression import Value, bits_of, select
from ....primitives.scalar.program import Operand, Program, Role
from ...codegen.llvm import typed
from .code import CpuCode, address_units, byte_shift, lanes_of
from .lookups import gather


class LaneAccess(NamedTuple):
    """How one operand lies in memory from one lane to the next.

    A load or a store covers the first `count` lanes, or all if that is None. It touches no byte between the
    elements, or past the last.
    """

    bits: int
    lane_stride: int | None  # in elements, if it is small enough to be a constant of the code
    runtime_stride: Value  # in address units; it is used where `lane_stride` is None
    role: Role = Role.ELEMENT
    uniform_fetch: bool = False  # of a table: all the lanes fetch at one distance

    def address(self, start: Value, index: Value) -> Value:
        """Return the address of the element that lies `index` lanes from `start`."""
        if self.lane_stride is None:
            return start + index * self.runtime_stride
        return start + index * (self.lane_stride * address_units(self.bits))

    def read(self, code: CpuCode, address: Value, count: Value | None) -> Any:
        """Return what a program gets from an input. For a table, that is a function to fetch with."""
        if self.role is Role.TABLE:
            return functools.partial(self._fetch, code, address, count)
        if self.role is Role.COUNTER:
            return code.splat(address) if self.lane_stride == 0 else code.ramp(address, self.runtime_stride)
        return self.load(code, address, count)

    def _fetch(self, code: CpuCode, address: Value, count: Value | None, distance: Value) -> Value:
        """Return the entries at each lane's distance from its own address. Spare lanes take the first's."""
        if self.uniform_fetch and self.bits != 4:
            return self.load(code, address + code.extract_lane(distance, 0), count)
        if self.lane_stride != 0:
            distance += code.ramp(address.like(0), self.runtime_stride)
            if count is not None:
                distance = select(
                    first_lanes_mask(code, count), distance, code.splat(code.extract_lane(distance, 0))
                )
        return gather(code, address, distance, self.bits)

    def load(self, code: CpuCode, address: Value, count: Value | None) -> Value:
        lanes, stride, type = code.lanes, self.lane_stride, f"i{max(self.bits, 8)}"
        if stride == 0:
            return code.splat(code.load_element(address, self.bits))
        if stride == 1 and count is None:
            return code.load_elements(address, self.bits)
        if stride == 1 and count is not None and self.bits == 4:
            stored = masked_load(address >> 1, type, first_lanes_mask(code.vectors(lanes // 2), count >> 1))
            return code.unpack_half_bytes(stored)
        if stride == -1 and count is None:
            return code.reverse_lanes(code.load(self.address(address, address.like(lanes - 1)), type))
        if stride is not None and stride > 0:
            spread = masked_load(address, type, _strided_mask(code, stride, count))
            return code.shuffle(spread, spread, range(0, lanes * stride, stride))
        vector = code.undefined_vector(type)
        for lane in range(lanes):
            index = address.like(lane)
            if count is not None:  # A lane that is not in use reads the first element again.
                index = select(count > lane, index, 0)
            element = code.load_element(self.address(address, index), self.bits)
            vector = code.insert_lane(vector, lane, element)
        return vector

    def store(self, code: CpuCode, address: Value, count: Value | None, value: Value) -> None:
        lanes, stride = code.lanes, self.lane_stride
        if stride == 1:
            stored, shift = code.pack(value, self.bits), byte_shift(self.bits)
            address >>= shift
            if count is None:
                code.store(address, stored)
            else:
                _masked_store(address, stored, first_lanes_mask(code.vectors(lanes >> shift), count >> shift))
        elif stride == -1 and count is None and self.bits != 4:
            code.store(self.address(address, address.like(lanes - 1)), code.reverse_lanes(value))
        elif stride is not None and stride > 1:
            spread = code.shuffle(value, value, [lane // stride for lane in range(lanes * stride)])
            _masked_store(address, spread, _strided_mask(code, stride, count))
        else:
            width = address_units(self.bits)
            buffer = code.stack_buffer(lanes * width)
            code.store(buffer, value)
            with code.scalars.loop(0, address.like(lanes) if count is None else count) as lane:
                element = code.scalars.load(buffer + lane * width, value.type)
                code.store_element(self.address(address, lane), self.bits, element)


def constant_lane_stride(operand: Operand, stride: int, shuffles: bool) -> int | None:
    """Return a stride from lane to lane in elements, or None if it is to be left to run time."""
    width = operand.dtype.width
    if stride == 0:
        return 0
    if not shuffles or operand.role is Role.COUNTER or operand.dtype.is_packed:
        return None
    if stride == width:
        return 1
    if -width <= stride <= MAX_LANE_DISTANCE * width and stride % width == 0:
        return operator.index(stride // width)
    return None


def lane_accesses(
    program: Program, lane_strides: Sequence[int | None], runtime_strides: Sequence[Value]
) -> list[LaneAccess]:
    """Return the access to each operand of a program."""
    constant = [stride == 0 for stride in lane_strides]
    accesses = []
    for n, operand in enumerate(program.operands):
        uniform_fetch = operand.role is Role.TABLE and program.has_invariant_fetches(n, constant)
        accesses.append(
            LaneAccess(operand.dtype.bits, lane_strides[n], runtime_strides[n], operand.role, uniform_fetch)
        )
    return accesses


def each_vector(
    code: CpuCode, lanes: int, length: Value, visit: Callable[[Value, Value | None], None]
) -> None:
    """Visit `length` elements. `visit` gets a vector's index, and its count if it is a short last one."""
    whole = length & -lanes
    with code.loop(0, whole, lanes) as index:
        visit(index, None)
    with code.when(whole < length):
        visit(whole, length - whole)


def first_lanes_mask(code: CpuCode, count: Value, positions: Sequence[int] = ()) -> Value:
    """Return a mask of the first `count` lanes, or of the lanes whose `positions` are under `count`."""
    return code.vector_literal(positions or range(code.lanes), "i32") < code.splat(count.resized("i32"))


def _strided_mask(code: CpuCode, stride: int, count: Value | None) -> Value:
    """Return a mask that is `stride` vectors long, and picks an element for each lane that is in use."""
    wide = code.vectors(code.lanes * stride)
    mask = wide.vector_literal([int(lane % stride == 0) for lane in range(wide.lanes)], "i1")
    return mask if count is None else mask & first_lanes_mask(wide, count * stride)


def masked_load(address: Value, type: str, mask: Value) -> Value:
    code = mask.builder
    assert isinstance(code, CpuCode)
    spelled, name = code.llvm_type(type), f"llvm.masked.load.v{code.lanes}{type}.p0"
    code.declare(f"declare {spelled} @{name}(ptr, i32, {code.llvm_type('i1')}, {spelled})")
    return code.assign(
        type,
        f"call {spelled} @{name}({code.pointer(address)}, i32 1, {typed(mask)}, {spelled} zeroinitializer)",
    )


def _masked_store(address: Value, value: Value, mask: Value) -> None:
    code = mask.builder
    assert isinstance(code, CpuCode)
    name = f"llvm.masked.store.v{lanes_of(value)}{value.type}.p0"
    code.declare(f"declare void @{name}({code.llvm_type(value.type)}, ptr, i32, {code.llvm_type('i1')})")
    code.line(f"call void @{name}({typed(value)}, {code.pointer(address)}, i32 1, {typed(mask)})")


def split_in_half(code: CpuCode, vector: Value) -> tuple[Value, Value]:
    half = lanes_of(vector) // 2
    return code.slice_lanes(vector, 0, half), code.slice_lanes(vector, half, half)


def evens_first_order(lanes: int) -> list[int]:
    """Return the element that each lane holds in the "evens first" order."""
    return [*range(0, lanes, 2), *range(1, lanes, 2)]


def to_evens_first(code: CpuCode, vector: Value) -> Value:
    """Return a vector's even lanes and then its odd ones.

    For 16 bits or fewer those are the low and high halves of each pair, so widening them takes no shuffle.
    Nor then does the first level of a tree, nor narrowing the results.
    """
    bits = bits_of(vector.type)
    if bits > 16:
        return code.shuffle(vector, vector, evens_first_order(code.lanes))
    pairs = code.vectors(code.lanes // 2).bitcast_from(vector, f"i{2 * bits}").resized("i32")
    return code.concatenate([pairs, pairs >> bits]).resized(vector.type)


def from_evens_first(code: CpuCode, vector: Value) -> Value:
    """Undo `to_evens_first`."""
    bits = bits_of(vector.type)
    if bits > 16:
        order = evens_first_order(code.lanes)
        return code.shuffle(vector, vector, [order.index(element) for element in range(code.lanes)])
    evens, odds = split_in_half(code, vector.resized("i32"))
    pairs = (evens | odds << bits).resized(f"i{2 * bits}")
    return code.bitcast_from(pairs, vector.type)

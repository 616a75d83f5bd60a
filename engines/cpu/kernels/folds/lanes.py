"""Loads and stores a vector of an operand whose elements lie any distance apart, or just its first lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .....primitives.scalar.expression import Value, bits_of, select
from ....codegen.llvm import typed
from ..code import CpuCode, lanes_of


class Lanes(NamedTuple):
    """A `count` of None is every lane. No byte between the elements or past the last is touched."""

    bits: int
    step: int | None  # in elements, if it is small and so a part of the code
    stride: Value  # in address units

    def at(self, address: Value, index: Value) -> Value:
        return address + index * (self.stride if self.step is None else self.step * max(self.bits // 8, 1))

    def load(self, code: CpuCode, address: Value, count: Value | None) -> Value:
        lanes, step, type = code.lanes, self.step, f"i{max(self.bits, 8)}"
        if step == 0:
            return code.splat(code.load_element(address, self.bits))
        if step == 1 and count is None:
            return code.load_elements(address, self.bits)
        if step == 1 and count is not None and self.bits == 4:
            pairs = code.vectors(lanes // 2)
            return code.unpacked(_masked_load(address >> 1, type, first_lanes(pairs, count >> 1)))
        if step == -1 and count is None:
            backwards = code.load(self.at(address, address.like(lanes - 1)), type)
            return code.shuffle(backwards, backwards, range(lanes)[::-1])
        if step is not None and step > 0:
            spread = _masked_load(address, type, self._mask(code, step, count))
            return code.shuffle(spread, spread, range(0, lanes * step, step))
        vector = Value(code, type, "poison")
        for lane in range(lanes):
            index = address.like(lane) if count is None else select(count > lane, address.like(lane), 0)
            element = code.load_element(self.at(address, index), self.bits)
            vector = code.assign(type, f"insertelement {typed(vector)}, {typed(element)}, i32 {lane}")
        return vector

    def store(self, code: CpuCode, address: Value, count: Value | None, value: Value) -> None:
        lanes, step = code.lanes, self.step
        if step == 1:
            stored, shift = code.packed(value, self.bits), int(self.bits == 4)
            if count is None:
                code.store(address >> shift, stored)
            else:
                _masked_store(
                    address >> shift, stored, first_lanes(code.vectors(lanes >> shift), count >> shift)
                )
        elif step is not None and step > 1:
            spread = code.shuffle(value, value, [lane // step for lane in range(lanes * step)])
            _masked_store(address, spread, self._mask(code, step, count))
        else:
            scalars, width = code.scalars, max(self.bits // 8, 1)
            code.store(buffer := code.scratch(lanes * width), value)
            with scalars.loop(0, address.like(lanes) if count is None else count) as lane:
                element = scalars.load(buffer + lane * width, value.type)
                code.store_element(self.at(address, lane), self.bits, element)

    @staticmethod
    def _mask(code: CpuCode, step: int, count: Value | None) -> Value:
        wide = code.vectors(code.lanes * step)
        own = wide.numbers([int(lane % step == 0) for lane in range(wide.lanes)], "i1")
        return own if count is None else own & first_lanes(wide, count * step)


def halves(code: CpuCode, value: Value) -> list[Value]:
    half = lanes_of(value) // 2
    return [code.shuffle(value, value, range(at, at + half)) for at in (0, half)]


def dealt(code: CpuCode, value: Value) -> Value:
    """The even lanes and then the odd ones.

    For 16 bits or fewer that is the two halves of each pair, so widening them takes no shuffle. Nor then does
    the first level of a tree, nor narrowing the results.
    """
    bits, pairs = bits_of(value.type), code.vectors(code.lanes // 2)
    if bits > 16:
        return code.shuffle(value, value, dealt_order(code.lanes))
    both = pairs.assign(f"i{2 * bits}", f"bitcast {typed(value)} to {pairs.spell(f'i{2 * bits}')}").resized(
        "i32"
    )
    return code.join([both, both >> bits]).resized(value.type)


def dealt_order(lanes: int) -> list[int]:
    return [*range(0, lanes, 2), *range(1, lanes, 2)]


def undealt(code: CpuCode, value: Value) -> Value:
    bits = bits_of(value.type)
    if bits > 16:
        return code.shuffle(value, value, list(map(dealt_order(code.lanes).index, range(code.lanes))))
    even, odd = halves(code, value.resized("i32"))
    both = (even | odd << bits).resized(f"i{2 * bits}")
    return code.assign(value.type, f"bitcast {typed(both)} to {code.spell(value.type)}")


def first_lanes(code: CpuCode, count: Value, order: Sequence[int] = ()) -> Value:
    return code.numbers(order or range(code.lanes), "i32") < code.splat(count.resized("i32"))


def _masked_load(address: Value, type: str, mask: Value) -> Value:
    code = mask.builder
    assert isinstance(code, CpuCode)
    spelled, name = code.spell(type), f"llvm.masked.load.v{code.lanes}{type}.p0"
    code.declare(f"declare {spelled} @{name}(ptr, i32, {code.spell('i1')}, {spelled})")
    return code.assign(
        type,
        f"call {spelled} @{name}({code.pointer(address)}, i32 1, {typed(mask)}, {spelled} zeroinitializer)",
    )


def _masked_store(address: Value, value: Value, mask: Value) -> None:
    code = mask.builder
    assert isinstance(code, CpuCode)
    name = f"llvm.masked.store.v{lanes_of(value)}{value.type}.p0"
    code.declare(f"declare void @{name}({code.spell(value.type)}, ptr, i32, {code.spell('i1')})")
    code.line(f"call void @{name}({typed(value)}, {code.pointer(address)}, i32 1, {typed(mask)})")

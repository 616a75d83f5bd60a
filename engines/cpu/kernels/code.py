"""The CPU's basic operations: explicit vectors, memory, and the instructions that replace composites."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ....memory.dtypes import F16
from ....primitives.graph.foreign import ForeignFunction
from ....primitives.scalar.composites import high_product
from ....primitives.scalar.expression import Value, bits_of, constant, rarely, select
from ....primitives.scalar.functions.maths import floor
from ...codegen.llvm import LlvmBuilder, typed
from ..compiler import MODULE_BREAK
from ..target import Target

LINE = 64
_PERMUTES = {8: "llvm.x86.avx2.permd", 16: "llvm.x86.avx512.permvar.si.512"}  # by their lanes


class CpuCode(LlvmBuilder):
    """Addresses are i64 values. Those of a packed tensor count half bytes."""

    scalars: CpuCode
    attributes = 'nounwind noinline "min-legal-vector-width"="512"'

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self._modules: dict[str, None] = {}

    def source(self) -> str:
        return MODULE_BREAK.join([super().source(), *self._modules])

    @contextlib.contextmanager
    def function(
        self, name: str, *parameters: str, returns: str = "void", attributes: str = attributes
    ) -> Iterator[list[Value]]:
        """Its parameters are i64. One that `returns` an integer gives 0 unless it has returned earlier."""
        listed = ", ".join(f"i64 %{parameter}" for parameter in parameters)
        header = f"{returns} @{name}.UNIQUE({listed}) {attributes}".rstrip()
        with self.define(header, "ret void" if returns == "void" else f"ret {returns} 0"):
            yield [Value(self, "i64", f"%{parameter}") for parameter in parameters]

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        if op == "call":
            return self._each_lane(literal, type, args)
        if op == "report":
            return self._report(*args[:4])
        if literal is F16 and self.target.has_half:
            if op == "decode":
                return args[0].op("bitcast", "f16").op("fpext", "f32")
            return args[0].op("fptrunc", "f16").op("bitcast", "i16")
        if op == "fma" and type == "f32" and not self.target.has_fma:  # the product is exact in f64
            a, b, c = (arg.resized("f64") for arg in args)
            return (a * b + c).resized("f32")
        if op == "mulhi" and type == "i32" and self.lanes > 1:  # the even lanes, and then the odd ones
            pairs = self.vectors(self.lanes // 2)
            a, b = (pairs.assign("i64", f"bitcast {typed(arg)} to {pairs.spell('i64')}") for arg in args)
            halves = (a & 0xFFFFFFFF) * (b & 0xFFFFFFFF) >> 32 | (a >> 32) * (b >> 32) & -1 << 32
            return self.assign(type, f"bitcast {typed(halves)} to {self.spell(type)}")
        if op == "mulhi" and self.lanes > 1:  # which LLVM would recognise, and do a lane at a time
            return high_product(*args, partial=self.opaque)
        if op == "udiv" and type == "i32" and self.lanes > 1:  # only floats divide in vectors
            return (args[0].op("uitofp", "f64") / args[1].op("uitofp", "f64")).op("fptoui", type)
        if op == "udiv" and type == "i64" and self.lanes > 1 and literal is None:
            return _long_quotient(*args)
        result = super().apply(op, type, args, literal)
        return self._in_step(result) if op == "fma" else result

    def _report(self, value: Value, condition: Value, address: Value, tag: Value) -> Value:
        if self.lanes > 1:
            condition = ~self.scalars.assign(
                f"i{self.lanes}", f"bitcast {typed(condition)} to i{self.lanes}"
            ).eq(0)
            address, tag = self.lane(address, 0), self.lane(tag, 0)
        with self.when(condition):
            self.store(address, tag)
        return value

    def _each_lane(self, function: ForeignFunction, type: str, args: Sequence[Value]) -> Value:
        """A loop over the lanes, into which LLVM inlines the function."""
        scalars, types = self.scalars, [type, *(arg.type for arg in args)]
        slots = [self.stack(self.spell(each), LINE) for each in types]
        for slot, arg in zip(slots[1:], args, strict=True):
            self.line(f"store {typed(arg)}, ptr {slot}, align {LINE}")
        with scalars.loop(0, scalars.number(self.lanes), scalar=True) as lane:
            target, *places = (
                scalars.assign(
                    each, f"getelementptr inbounds {scalars.spell(each)}, ptr {slot}, {typed(lane)}"
                )
                for each, slot in zip(types, slots, strict=True)
            )
            given = [scalars.assign(at.type, f"load {scalars.spell(at.type)}, ptr {at.ref}") for at in places]
            listed = ", ".join(map(typed, given))
            self.line(f"call i32 @{function.symbol}(ptr {target.ref}, ptr null, {listed}) alwaysinline")
        self.declare(f"declare i32 @{function.symbol}(ptr, ptr, {', '.join(map(scalars.spell, types[1:]))})")
        self._modules[function.module] = None
        return self.assign(type, f"load {self.spell(type)}, ptr {slots[0]}, align {LINE}")

    def _in_step(self, value: Value) -> Value:
        """Make the registers of one wide value advance together.

        LLVM would finish one register's whole polynomial before it starts the next, and the processor cannot
        look far enough ahead to overlap them.
        """
        return (
            self.opaque(value) if self.lanes * bits_of(value.type) == 32 * self.target.vector_bytes else value
        )

    def opaque(self, value: Value) -> Value:
        """A vector after an empty instruction on all its registers, which LLVM cannot see through."""
        each = min(self.target.vector_bytes * 8 // bits_of(value.type), lanes := lanes_of(value))
        if not self.target.is_x86 or lanes > 8 * each:
            return value
        parts = [self.shuffle(value, value, range(at, at + each)) for at in range(0, lanes, each)]
        register, count = self.vectors(each), len(parts)
        group = ", ".join([register.spell(value.type)] * count)
        group, ties = (
            f"{{{group}}}" if count > 1 else group,
            ",".join([*["=v"] * count, *map(str, range(count))]),
        )
        tied = register.assign(
            value.type, f'call {group} asm "", "{ties}"({", ".join(map(typed, parts))}) memory(none)'
        )
        if count > 1:
            tied = self.join(
                [register.assign(value.type, f"extractvalue {group} {tied.ref}, {n}") for n in range(count)]
            )
        return Value(value.builder, value.type, tied.ref)

    def pointer(self, address: Value) -> str:
        return f"ptr {self.scalars.assign('ptr', f'inttoptr {typed(address)} to ptr').ref}"

    def load(self, address: Value, type: str) -> Value:
        return self.assign(type, f"load {self.spell(type)}, {self.pointer(address)}, align 1")

    def store(self, address: Value, value: Value) -> None:
        self.line(f"store {typed(value)}, {self.pointer(address)}, align 1")

    def word(self, table: Value, index: Value | int) -> Value:
        return self.scalars.load(table + index * 8, "i64")

    def put(self, table: Value, index: Value | int, value: Value | int) -> None:
        self.store(table + index * 8, table.like(value))

    def exchange(self, op: str, table: Value, index: int, value: Value | int) -> Value:
        return self.assign(
            "i64", f"atomicrmw {op} {self.pointer(table + 8 * index)}, {typed(table.like(value))} seq_cst"
        )

    def scratch(self, nbytes: int) -> Value:
        return self.scalars.assign("i64", f"ptrtoint ptr {self.stack(f'[{nbytes} x i8]', LINE)} to i64")

    def copy_bytes(self, target: Value, source: Value, nbytes: Value) -> None:
        self.declare("declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
        pointers = f"{self.pointer(target)}, {self.pointer(source)}"
        self.line(f"call void @llvm.memcpy.p0.p0.i64({pointers}, {typed(nbytes)}, i1 0)")

    def stream(self, address: Value, value: Value) -> None:
        """Store past the cache, in pieces of 16 bytes: NumPy promises no better alignment."""
        count = lanes_of(value) * bits_of(value.type) // 32
        words = self.vectors(count).assign("i32", f"bitcast {typed(value)} to <{count} x i32>")
        self.declare("!0 = !{i32 1}")
        for start in range(0, count, 4):
            # LLVM would merge a narrowing into the store, which then goes through the cache. A line that gets
            # both kinds of store takes twenty times as long.
            piece = self.opaque(self.shuffle(words, words, range(start, start + 4)))
            self.line(f"store {typed(piece)}, {self.pointer(address + 4 * start)}, align 16, !nontemporal !0")

    def prefetch(self, address: Value, write: bool = False) -> None:
        self.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.line(
            f"call void @llvm.prefetch.p0({self.pointer(address)}, i32 {int(write)}, i32 {2 + write}, i32 1)"
        )

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        mask = f"<{len(picks)} x i32> <{','.join(f'i32 {pick}' for pick in picks)}>"
        return self.vectors(len(picks)).assign(a.type, f"shufflevector {typed(a)}, {typed(b)}, {mask}")

    def join(self, parts: Sequence[Value]) -> Value:
        """Vectors of one length end to end, padded with repeats to a power of two of them."""
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
            parts = [self.shuffle(a, b, range(2 * lanes_of(a))) for a, b in pairs]
        return parts[0]

    def numbers(self, numbers: Sequence[int], type: str) -> Value:
        """A literal with an integer for each lane."""
        return Value(self, type, f"<{','.join(f'{type} {number}' for number in numbers)}>")

    def splat(self, scalar: Value) -> Value:
        first = self.assign(
            scalar.type, f"insertelement {self.spell(scalar.type)} poison, {typed(scalar)}, i32 0"
        )
        return self.shuffle(first, first, [0] * self.lanes)

    def load_element(self, address: Value, bits: int) -> Value:
        if bits == 4:
            return self.scalars.load(address >> 1, "i8") >> ((address & 1) << 2).resized("i8") & 0xF
        return self.scalars.load(address, f"i{bits}")

    def store_element(self, address: Value, bits: int, value: Value) -> None:
        if bits == 4:
            shift = ((address & 1) << 2).resized("i8")
            value = self.scalars.load(address >> 1, "i8") & (value.like(0xF0) >> shift) | value << shift
        self.store(address >> 1 if bits == 4 else address, value)

    def load_elements(self, address: Value, bits: int) -> Value:
        """A vector of consecutive elements. Half bytes start on a byte, and each gets a lane."""
        if bits != 4:
            return self.load(address, f"i{bits}")
        return self.unpacked(self.vectors(self.lanes // 2).load(address >> 1, "i8"))

    def ramp(self, first: Value, stride: Value | int) -> Value:
        return self.splat(first) + self.numbers(range(self.lanes), "i64") * self.splat(first.like(stride))

    def gather(self, base: Value, distances: Value, bits: int) -> Value:
        """The element that lies at each lane's distance from `base`."""
        if bits == 4:
            places = self.splat(base) + distances
            return self.gather(base.like(0), places >> 1, 8) >> ((places & 1) << 2).resized("i8") & 0xF
        spelled, pointers, every = self.spell(f"i{bits}"), self.spell("ptr"), typed(self.number(1, "i1"))
        name = f"llvm.masked.gather.v{self.lanes}i{bits}.v{self.lanes}p0"
        self.declare(f"declare {spelled} @{name}({pointers}, i32, {self.spell('i1')}, {spelled})")
        places = self.assign("ptr", f"getelementptr i8, {self.pointer(base)}, {typed(distances)}")
        return self.assign(
            f"i{bits}", f"call {spelled} @{name}({typed(places)}, i32 1, {every}, {spelled} poison)"
        )

    def entries(self, table: Value, indices: Value, index_bits: int, bits: int) -> Value:
        """A table's entry for each unsigned index at an address. Single loads are quicker than a gather."""
        scalars, vector = self.scalars, Value(self, f"i{bits}", "poison")
        for lane in range(self.lanes):
            index = scalars.load(indices + lane * index_bits // 8, f"i{index_bits}")
            entry = scalars.load(table + index.resized("i64") * (bits // 8), vector.type)
            vector = self.assign(vector.type, f"insertelement {typed(vector)}, {typed(entry)}, i32 {lane}")
        return vector

    def held_table(self, address: Value, entries: int, bits: int) -> list[Value]:
        """A table as 32-bit lanes of a few registers, or none if `look_up` has no instruction for it."""
        each = self.target.vector_bytes // 4
        if each not in _PERMUTES or entries > 4 * each or bits not in (8, 16, 32) or self.lanes % each:
            return []
        table = self.vectors(entries).load(address, f"i{bits}").resized("i32")
        starts = range(0, entries, each)
        return [self.shuffle(table, table, [min(at + n, entries - 1) for n in range(each)]) for at in starts]

    def look_up(self, registers: Sequence[Value], index: Value) -> Value:
        each = lanes_of(registers[0])
        code, parts = self.vectors(each), []
        for start in range(0, self.lanes, each):
            own = self.shuffle(index, index, range(start, start + each))
            found = code.call("i32", _PERMUTES[each], registers[0], own)
            for n, register in enumerate(registers[1:], 1):
                found = select(own < n * each, found, code.call("i32", _PERMUTES[each], register, own))
            parts.append(found)
        return Value(self, "i32", self.join(parts).ref)

    def lane(self, vector: Value, index: int) -> Value:
        return self.scalars.assign(vector.type, f"extractelement {typed(vector)}, i32 {index}")

    def unpacked(self, stored: Value) -> Value:
        """A lane for each half of these bytes."""
        pairs = stored.resized("i16")
        return self.assign("i8", f"bitcast {typed((pairs | pairs << 4) & 0x0F0F)} to {self.spell('i8')}")

    def packed(self, value: Value, bits: int) -> Value:
        """A vector as it is stored."""
        if bits != 4:
            return value
        halves = self.vectors(lanes_of(value) // 2)
        pairs = halves.assign("i16", f"bitcast {typed(value)} to {halves.spell('i16')}")
        return (pairs | pairs >> 4).resized("i8")


def _lane_by_lane(a: Value, b: Value) -> Value:
    return a.builder.apply("udiv", a.type, (a, b), "in integers")


def _long_quotient(a: Value, b: Value) -> Value:
    """Most are under 2**52, where the low bits of 2**52 + n are n, and floats divide exactly."""
    magic = constant(a.builder, "f64", 2.0**52)
    x, y = ((each | magic.recast()).recast() - magic for each in (a, b))
    usual = (floor(x / y) + magic).recast() ^ magic.recast()
    return rarely(~((a | b) >> 52).eq(0), _lane_by_lane, (a, b), usual)


def lanes_of(value: Value) -> int:
    assert isinstance(value.builder, LlvmBuilder)
    return value.builder.lanes

"""The builder of the CPU's LLVM IR, which adds explicit vectors and memory access to the basic operations.

It also replaces some composite operations by instructions that the processor has.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ....memory.dtypes import F16, DataType
from ....primitives.graph.foreign import ForeignFunction
from ....primitives.scalar.composites import high_product
from ....primitives.scalar.expression import Value, bits_of, constant, select
from ....primitives.scalar.functions.maths import floor
from ....primitives.scalar.program import rarely
from ...codegen.llvm import LlvmBuilder, typed
from ..compiler import MODULE_BREAK
from ..target import Target
from .random_words import random_words

CACHE_LINE = 64  # bytes
WORD = 8  # bytes of an address, and of each entry in the tables that native code reads
STREAMING_STORE_BYTES = 16  # NumPy promises no better alignment than this
_MAX_OPAQUE_REGISTERS = 8


class CpuCode(LlvmBuilder):
    """A module of LLVM IR for the CPU, under construction.

    Addresses are i64 values. They count bytes, except in a packed tensor, where they count half bytes.
    """

    scalars: CpuCode
    attributes = 'nounwind noinline "min-legal-vector-width"="512"'

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self._foreign_modules: dict[str, None] = {}  # an ordered set of the modules of users' functions

    def source(self) -> str:
        return MODULE_BREAK.join([super().source(), *self._foreign_modules])

    # Functions

    @contextlib.contextmanager
    def function(
        self, name: str, *parameters: str, returns: str = "void", attributes: str = attributes
    ) -> Iterator[list[Value]]:
        """Define a function, and yield its parameters, which are all i64.

        A function that `returns` an integer gives 0 if it runs to its end.
        """
        listed = ", ".join(f"i64 %{parameter}" for parameter in parameters)
        header = f"{returns} @{name}.UNIQUE({listed}) {attributes}".rstrip()
        with self.define(header, "ret void" if returns == "void" else f"ret {returns} 0"):
            yield [Value(self, "i64", f"%{parameter}") for parameter in parameters]

    def emit_return(self, result: Value) -> None:
        self.line(f"ret {typed(result)}")

    def call_local(self, type: str, name: str, *args: Value) -> Value:
        """Call a function that this module defines with `function`."""
        return self.call(type, f"{name}.UNIQUE", *args, defined=True)

    def call_indirect(self, type: str, address: Value, *args: Value) -> Value:
        """Call the function at an address."""
        callee = self.pointer(address).removeprefix("ptr ")
        return self.call(type, callee, *args, defined=True)

    # The basic operations

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        if op == "call":
            return self._call_for_each_lane(literal, type, args)
        if op == "report":
            return self._report(*args[:4])
        if op == "random":
            return random_words(self, self.target.vector_bytes, *args)
        if literal is F16 and self.target.has_f16_conversions:
            if op == "decode":
                return args[0].op("bitcast", "f16").op("fpext", "f32")
            return args[0].op("fptrunc", "f16").op("bitcast", "i16")
        if op == "fma" and type == "f32" and not self.target.has_fma:  # The product is exact in f64.
            a, b, c = (arg.resized("f64") for arg in args)
            return (a * b + c).resized("f32")
        if op == "saturate" and self.target.vector_bytes == 32 and self.lanes % 16 == 0:
            return self._packed_bytes(args[0], literal)
        if op == "mulhi" and self.lanes > 1:
            return self._vector_high_product(type, *args)
        if op == "udiv" and type == "i32" and self.lanes > 1:  # Only floats have a vector division.
            return (args[0].op("uitofp", "f64") / args[1].op("uitofp", "f64")).op("fptoui", type)
        if op == "udiv" and type == "i64" and self.lanes > 1 and literal is None:
            return _vector_quotient_i64(*args)
        result = super().apply(op, type, args, literal)
        return self._in_lockstep(result) if op == "fma" else result

    def _packed_bytes(self, x: Value, dtype: DataType) -> Value:
        """Do `saturate` with AVX2, whose instructions saturate as they pack.

        Its conversion gives the least i32 for NaN and for whatever is out of range. So only the upper bound,
        and the NaN of a signed type, need operations of their own.
        """
        low, high = dtype.bounds
        if low:
            x = select(x.is_nan(), 0.0, x)
        x = select(x > float(high), float(high), x)
        floats = [self.slice_lanes(x, start, 8) for start in range(0, self.lanes, 8)]
        words = [self.vectors(8).call("i32", "llvm.x86.avx.cvt.ps2dq.256", register) for register in floats]
        packs = []
        for start in range(0, len(words), 4):
            four = (words[start : start + 4] * 2)[:4]  # Two registers are repeated to fill a pack.
            halves = [
                self.vectors(16).call("i16", "llvm.x86.avx2.packssdw", *pair) for pair in (four[:2], four[2:])
            ]
            packed = self.vectors(32).call("i8", f"llvm.x86.avx2.pack{'ss' if low else 'us'}wb", *halves)
            # Each half of a register is packed by itself, which leaves the groups of four out of order.
            order = [4 * group + n for group in (0, 4, 1, 5, 2, 6, 3, 7) for n in range(4)]
            packs.append(self.shuffle(packed, packed, order))
        return Value(self, "i8", self.slice_lanes(self.concatenate(packs), 0, self.lanes).ref)

    def _vector_high_product(self, type: str, a: Value, b: Value) -> Value:
        """Return the upper half of each lane's unsigned product."""
        if type == "i16":  # LLVM would widen an invariant factor outside the loop, and so lose the idiom.
            both = self.opaque(self.concatenate([a, b]))
            halves = (self.slice_lanes(both, start, self.lanes) for start in (0, self.lanes))
            return high_product(*(Value(self, type, half.ref) for half in halves))
        if type != "i32":  # LLVM would recognise the plain formula, and compute it a lane at a time.
            return high_product(a, b, partial=self.opaque)
        pairs = self.vectors(self.lanes // 2)
        a, b = pairs.bitcast_from(a, "i64"), pairs.bitcast_from(b, "i64")
        even_lanes = (a & 0xFFFFFFFF) * (b & 0xFFFFFFFF) >> 32
        odd_lanes = (a >> 32) * (b >> 32) & (-1 << 32)
        return self.bitcast_from(even_lanes | odd_lanes, type)

    def _report(self, value: Value, condition: Value, address: Value, tag: Value) -> Value:
        """Store `tag` at `address` if any lane has the condition, and return `value`."""
        if self.lanes > 1:
            condition = ~self.scalars.bitcast_from(condition, f"i{self.lanes}").eq(0)
            address, tag = self.extract_lane(address, 0), self.extract_lane(tag, 0)
        with self.when(condition):
            self.store(address, tag)
        return value

    def _call_for_each_lane(self, function: ForeignFunction, type: str, args: Sequence[Value]) -> Value:
        """Call a user's scalar function in a loop over the lanes, into which LLVM inlines it.

        The function has Numba's signature: a pointer to the result, one for an exception, and the arguments.
        """
        scalars = self.scalars
        types = [type, *(arg.type for arg in args)]
        arrays = [self.stack(self.llvm_type(element_type), CACHE_LINE) for element_type in types]
        for array, arg in zip(arrays[1:], args, strict=True):
            self.line(f"store {typed(arg)}, ptr {array}, align {CACHE_LINE}")
        with scalars.loop(0, scalars.number(self.lanes), scalar=True) as lane:
            pointers = []
            for element_type, array in zip(types, arrays, strict=True):
                text = f"getelementptr inbounds {scalars.llvm_type(element_type)}, ptr {array}, {typed(lane)}"
                pointers.append(scalars.assign(element_type, text))
            lane_args = [
                scalars.assign(pointer.type, f"load {scalars.llvm_type(pointer.type)}, ptr {pointer.ref}")
                for pointer in pointers[1:]
            ]
            listed = ", ".join(map(typed, lane_args))
            self.line(f"call i32 @{function.symbol}(ptr {pointers[0].ref}, ptr null, {listed}) alwaysinline")
        self.declare(
            f"declare i32 @{function.symbol}(ptr, ptr, {', '.join(map(scalars.llvm_type, types[1:]))})"
        )
        self._foreign_modules[function.module] = None
        return self.assign(type, f"load {self.llvm_type(type)}, ptr {arrays[0]}, align {CACHE_LINE}")

    def _in_lockstep(self, value: Value) -> Value:
        """Make the registers of a vector that takes four of them advance together.

        LLVM would finish one register's whole polynomial before it starts the next, and the processor cannot
        look far enough ahead to overlap them.
        """
        register_bits = 8 * self.target.vector_bytes
        return self.opaque(value) if self.lanes * bits_of(value.type) == 4 * register_bits else value

    def opaque(self, value: Value) -> Value:
        """Return a vector unchanged, after an empty instruction on all its registers.

        LLVM cannot see through that instruction, and so cannot combine what is before it with what is after.
        """
        lanes = lanes_of(value)
        register_lanes = min(self.target.vector_bytes * 8 // bits_of(value.type), lanes)
        if not self.target.is_x86 or lanes > _MAX_OPAQUE_REGISTERS * register_lanes:
            return value
        inputs = [self.slice_lanes(value, start, register_lanes) for start in range(0, lanes, register_lanes)]
        code, count = self.vectors(register_lanes), len(inputs)
        result_type = ", ".join([code.llvm_type(value.type)] * count)
        if count > 1:
            result_type = f"{{{result_type}}}"
        # Each output is a vector register, and is tied to the input that has its number.
        constraints = ",".join(["=v"] * count + [str(n) for n in range(count)])
        listed = ", ".join(map(typed, inputs))
        result = code.assign(value.type, f'call {result_type} asm "", "{constraints}"({listed}) memory(none)')
        if count > 1:
            extract = f"extractvalue {result_type} {result.ref}"
            result = self.concatenate([code.assign(value.type, f"{extract}, {n}") for n in range(count)])
        return Value(value.builder, value.type, result.ref)

    def opaque_word(self, word: Value) -> Value:
        """Do as `opaque` does, for an i64 in a general register."""
        return self.scalars.assign("i64", f'call i64 asm "", "=r,0"({typed(word)}) memory(none)')

    # Memory

    def pointer(self, address: Value) -> str:
        """Convert an address to a pointer, and return that as the text of an operand."""
        pointer = self.scalars.assign("ptr", f"inttoptr {typed(address)} to ptr")
        return f"ptr {pointer.ref}"

    def load(self, address: Value, type: str) -> Value:
        return self.assign(type, f"load {self.llvm_type(type)}, {self.pointer(address)}, align 1")

    def store(self, address: Value, value: Value) -> None:
        self.line(f"store {typed(value)}, {self.pointer(address)}, align 1")

    def load_word(self, table: Value, index: Value | int) -> Value:
        """Return `table[index]`, where `table` is the address of an array of 64-bit words."""
        return self.scalars.load(table + index * WORD, "i64")

    def store_word(self, table: Value, index: Value | int, value: Value | int) -> None:
        self.store(table + index * WORD, table.like(value))

    def update_word_atomically(self, op: str, table: Value, index: int, value: Value | int) -> Value:
        """Apply an `atomicrmw` operation, such as "add" or "xchg", to a word. Return its old value."""
        pointer = self.pointer(table + WORD * index)
        return self.assign("i64", f"atomicrmw {op} {pointer}, {typed(table.like(value))} seq_cst")

    def stack_buffer(self, nbytes: int) -> Value:
        """Return the address of new bytes in the function's frame, which start on a cache line."""
        buffer = self.stack(f"[{nbytes} x i8]", CACHE_LINE)
        return self.scalars.assign("i64", f"ptrtoint ptr {buffer} to i64")

    def copy_bytes(self, dst: Value, src: Value, nbytes: Value) -> None:
        self.declare("declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
        pointers = f"{self.pointer(dst)}, {self.pointer(src)}"
        self.line(f"call void @llvm.memcpy.p0.p0.i64({pointers}, {typed(nbytes)}, i1 0)")

    def store_streaming(self, address: Value, value: Value, nbytes: int = STREAMING_STORE_BYTES) -> None:
        """Store a vector past the cache, `nbytes` at a time. The address must be so aligned."""
        as_i32 = self.vectors(lanes_of(value) * bits_of(value.type) // 32).bitcast_from(value, "i32")
        self.declare("!0 = !{i32 1}")
        for offset in range(0, 4 * lanes_of(as_i32), nbytes):
            # LLVM would merge a narrowing into the store, which then goes through the cache. A line that gets
            # both kinds of store takes twenty times as long.
            chunk = self.opaque(self.slice_lanes(as_i32, offset // 4, nbytes // 4))
            pointer = self.pointer(address + offset)
            self.line(f"store {typed(chunk)}, {pointer}, align {nbytes}, !nontemporal !0")

    def prefetch(self, address: Value, write: bool = False, nearest: bool = False) -> None:
        """Ask for a line in the second-level cache, or in the first with `write` or `nearest`."""
        locality = 3 if write or nearest else 2
        self.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        pointer = self.pointer(address)
        self.line(f"call void @llvm.prefetch.p0({pointer}, i32 {int(write)}, i32 {locality}, i32 1)")

    def load_element(self, address: Value, bits: int) -> Value:
        """Return one element as a scalar. A half byte comes in the low half of a byte."""
        if bits != 4:
            return self.scalars.load(address, f"i{bits}")
        byte = self.scalars.load(address >> 1, "i8")
        return byte >> half_byte_shift(address) & 0xF

    def store_element(self, address: Value, bits: int, value: Value) -> None:
        """Store one element. For a half byte this reads and rewrites the byte, so it is not atomic."""
        if bits != 4:
            self.store(address, value)
            return
        shift = half_byte_shift(address)
        other_half = self.scalars.load(address >> 1, "i8") & (value.like(0xF0) >> shift)
        byte = other_half | (value << shift)
        self.store(address >> 1, byte)

    def load_elements(self, address: Value, bits: int) -> Value:
        """Return a vector of consecutive elements. Half bytes must start on a byte, and each gets a lane."""
        if bits != 4:
            return self.load(address, f"i{bits}")
        return self.unpack_half_bytes(self.vectors(self.lanes // 2).load(address >> 1, "i8"))

    # Lanes

    def slice_lanes(self, vector: Value, start: int, count: int) -> Value:
        return self.shuffle(vector, vector, range(start, start + count))

    def reverse_lanes(self, vector: Value) -> Value:
        return self.shuffle(vector, vector, range(lanes_of(vector))[::-1])

    def concatenate(self, vectors: Sequence[Value]) -> Value:
        """Join vectors of one length end to end. Repeats pad them to a power of two of vectors."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [self.shuffle(a, b, range(2 * lanes_of(a))) for a, b in pairs]
        return vectors[0]

    def unpack_half_bytes(self, stored: Value) -> Value:
        """Return a vector with an i8 lane for each half of these bytes, the low half first."""
        pairs = stored.resized("i16")
        return self.bitcast_from((pairs | pairs << 4) & 0x0F0F, "i8")

    def pack(self, vector: Value, bits: int) -> Value:
        """Return a vector of elements as it is stored, which for half bytes is two in each byte."""
        if bits != 4:
            return vector
        pairs = self.vectors(lanes_of(vector) // 2).bitcast_from(vector, "i16")
        return (pairs | pairs >> 4).resized("i8")


def lanes_of(value: Value) -> int:
    assert isinstance(value.builder, LlvmBuilder)
    return value.builder.lanes


def address_units(bits: int) -> int:
    """Return the distance between the addresses of two neighbouring elements. For half bytes it is 1."""
    return max(bits // 8, 1)


def byte_shift(bits: int) -> int:
    """Return how far to shift an address of such elements to the right, so that it counts bytes."""
    return 1 if bits == 4 else 0


def half_byte_shift(address: Value) -> Value:
    """Return the bit of its byte, 0 or 4, at which the half byte at an address starts."""
    return ((address & 1) << 2).resized("i8")


def _lane_by_lane(a: Value, b: Value) -> Value:
    """Divide with LLVM's own instruction. The literal keeps `CpuCode.apply` from replacing that."""
    return a.builder.apply("udiv", a.type, (a, b), "in integers")


def _vector_quotient_i64(a: Value, b: Value) -> Value:
    """Divide vectors of unsigned 64-bit integers, as floats unless some lane is too large for that.

    Most integers are under 2**52, where the floor of a float quotient is exact. The low bits of the float
    2**52 + n are then n, which gives a quick conversion in both directions.
    """
    magic = constant(a.builder, "f64", 2.0**52)
    dividend = (a | magic.bitcast()).bitcast() - magic
    divisor = (b | magic.bitcast()).bitcast() - magic
    quotient = (floor(dividend / divisor) + magic).bitcast() ^ magic.bitcast()
    too_large = ~((a | b) >> 52).eq(0)
    return rarely(too_large, _lane_by_lane, (a, b), quotient)

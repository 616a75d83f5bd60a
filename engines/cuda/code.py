"""CUDA's basic operations, as NVVM IR."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from ...memory.dtypes import BF16, F8_E4M3, F16
from ...primitives.scalar.expression import Value, bits_of
from ..codegen.llvm import LlvmBuilder, Variable, typed
from ..gpu.kernels.code import THREADS, Divisor, consecutive_items
from ..gpu.kernels.elementwise import KernelKey
from .tables import ENTRY_WORDS, BoxFinder

ENTRY = "tilewise"
_REGISTERS = {"i16": "h", "i32": "r", "i64": "l", "f32": "f", "f64": "d"}
_ROUNDED = {"sqrt": "sqrt.rn.{0}", "rint": "cvt.rni.{0}.{0}", "abs": "abs.{0}"}
_CLAIM = "every index is in range"  # what a failed assert prints
_STATIC_SHARED = 48 << 10  # the most that a kernel may declare; more is asked for at its launch


class CudaCode(LlvmBuilder):
    """The kernel has one argument: positions of 64 bits, and then geometry in words of 32.

    For many boxes that argument only leads to a table in device memory; see `tables`.
    """

    def __init__(self, capability: int, lookup: BoxFinder) -> None:
        super().__init__()
        self._capability, self._lookup = capability, lookup
        self._positions, self._words, self.dynamic_shared = 0, 0, 0
        self._record: Value | None = None

    def kernel(self, kernel: KernelKey) -> str:
        with self.define(f"void @{ENTRY}(%arguments %given) nounwind"), contextlib.ExitStack() as stack:
            self._thread, self._block = (
                self.call("i32", f"llvm.nvvm.read.ptx.sreg.{r}.x") for r in ("tid", "ctaid")
            )
            self._thread &= kernel.threads - 1  # lets the compiler fold a tile's index arithmetic
            if self._lookup is not BoxFinder.NOBODY:
                stack.enter_context(self.when(self._find_box(len(kernel.access))))
            kernel.emit(self)
        shape = f"{{[{self._positions} x i64], [{self._words} x i32]}}"
        entry = f"void (%arguments)* @{ENTRY}"
        self.declare(
            f'!1 = !{{{entry}, !"kernel", i32 1}}\n!2 = !{{{entry}, !"maxntidx", i32 {kernel.threads}}}'
        )
        self.declare("!nvvm.annotations = !{!1, !2}")
        return f"%arguments = type {shape}\n{self.source()}"

    def _find_box(self, operands: int) -> Value:
        """Turn to the record of this block's or this thread's box, and say whether it may have work."""
        table, turn = self.position(0), self.parameter()
        entries, shift = Divisor.read(self), self.parameter().resized("i64")
        by_block = self._lookup is BoxFinder.BLOCK
        lap, slot = entries.split(self._block if by_block else self._block * THREADS + self._thread)
        record, place, count, _ = self.load(0, table + slot.resized("i64") * (4 * ENTRY_WORDS), "i32", 4)
        self._record = start = table + record.resized("i64")
        offsets = itertools.count(-(-operands // 2) * 16, 16)
        words = (word for offset in offsets for word in self.load(0, start + offset, "i32", 4))
        self._geometry = itertools.chain([turn], itertools.islice(words, 1, None))
        if not by_block:
            self._column = place, count, lap
            return self.number(1, "i1")
        first, stop = (count.resized("i64") * (lap + n).resized("i64") >> shift for n in (0, 1))
        self._block = first.resized("i32") + place
        return self._block < stop.resized("i32")

    def items(self, count: int) -> list[Value]:
        if self._lookup is not BoxFinder.THREAD:
            return consecutive_items(self, count)
        first, step, band = self._column
        return [first + (band * count + n) * step for n in range(count)]

    def thread(self) -> Value:
        return self._thread

    def block(self) -> Value:
        return self._block

    def position(self, operand: int) -> Value:
        if self._record is not None:
            return self.load(0, self._record + 8 * operand, "i64", 1)[0]
        self._positions = max(self._positions, operand + 1)
        return self.assign("i64", f"extractvalue %arguments %given, 0, {operand}")

    def parameter(self) -> Value:
        if self._record is not None:
            return next(self._geometry)
        self._words += 1
        return self.assign("i32", f"extractvalue %arguments %given, 1, {self._words - 1}")

    def _pointer(self, memory: int | None, address: Value, spelled: str) -> str:
        if memory is not None:
            pointer = f"{spelled} addrspace(1)*"
            return f"{pointer} {self.assign('', f'inttoptr {typed(address)} to {pointer}').ref}"
        byte = self.assign(
            "", f"getelementptr {self._shared}, {self._shared} addrspace(3)* @tile, i32 0, {typed(address)}"
        )
        pointer = f"{spelled} addrspace(3)*"
        return f"{pointer} {self.assign('', f'bitcast i8 addrspace(3)* {byte.ref} to {pointer}').ref}"

    def load(self, memory: int | None, address: Value, type: str, count: int) -> list[Value]:
        wide = self.vectors(count)
        pointer = self._pointer(memory, address, wide.spell(type))
        loaded = wide.assign(type, f"load {wide.spell(type)}, {pointer}, align {count * bits_of(type) // 8}")
        if count == 1:
            return [Value(self, type, loaded.ref)]
        return [self.assign(type, f"extractelement {typed(loaded)}, i32 {n}") for n in range(count)]

    def store(self, memory: int | None, address: Value, values: Sequence[Value]) -> None:
        type, wide = values[0].type, self.vectors(len(values))
        whole = values[0] if len(values) == 1 else Value(wide, type, "undef")
        for n, value in enumerate(values if len(values) > 1 else ()):
            whole = wide.assign(type, f"insertelement {typed(whole)}, {typed(value)}, i32 {n}")
        pointer = self._pointer(memory, address, wide.spell(type))
        self.line(f"store {typed(whole)}, {pointer}, align {len(values) * bits_of(type) // 8}")

    def reserve_shared(self, nbytes: int) -> None:
        self.dynamic_shared = nbytes * (nbytes > _STATIC_SHARED)
        self._shared = f"[{nbytes - self.dynamic_shared} x i8]"
        linkage, contents = ("external", "") if self.dynamic_shared else ("internal", " undef")
        self.declare(f"@tile = {linkage} addrspace(3) global {self._shared}{contents}, align 16")

    def barrier(self) -> None:
        self.call("void", "llvm.nvvm.barrier0")

    def variable(self, initial: Value) -> Variable:
        return Variable(self, initial)

    def exchange(self, value: Value, bit: int) -> Value:
        if value.type[0] == "f":
            return self.exchange(value.recast(), bit).recast()
        if value.type == "i64":
            low, high = (self.exchange((value >> at).resized("i32"), bit).resized("i64") for at in (0, 32))
            return low | high << 32
        shuffle = f"shfl.sync.bfly.b32 $0, $1, {bit}, 31, -1;"
        return self.assign("i32", f'call i32 asm sideeffect "{shuffle}", "=r,r"({typed(value)}) convergent')

    def _ptx(self, type: str, text: str, *args: Value) -> Value:
        registers = ",".join(_REGISTERS[each] for each in (type, *(arg.type for arg in args)))
        return self.assign(
            type,
            f'call {self.spell(type)} asm "{text}", "={registers}"({", ".join(map(typed, args))}) readnone',
        )

    def _report(self, condition: Value, *words: Value) -> None:
        """One store keeps the two words together. It takes no branch, so the loads around it fly at once."""
        text = "{ .reg .pred p; setp.ne.u32 p, $0, 0; @p st.volatile.global.v2.u64 [$1], {$2, $3}; }"
        operands = ", ".join(map(typed, (condition.resized("i32"), *words)))
        self.line(f'call void asm sideeffect "{text}", "r,l,l,l"({operands})')

    def _text(self, name: str, text: str) -> str:
        """Return a typed pointer to a C string in device memory."""
        array = f"[{len(text) + 1} x i8]"
        self.declare(f'@{name} = internal addrspace(1) constant {array} c"{text}\\00"')
        first = f"getelementptr ({array}, {array} addrspace(1)* @{name}, i64 0, i64 0)"
        return f"i8* addrspacecast (i8 addrspace(1)* {first} to i8*)"

    def _fail_assert(self) -> None:
        """Do what a failed `assert` does in CUDA C: print a line, and fail all later work in the context."""
        claim, place = self._text("claim", _CLAIM), self._text("place", ENTRY)
        self.declare("declare void @__assertfail(i8*, i8*, i32, i8*, i64) noreturn")
        self.call("void", "llvm.nvvm.membar.sys")  # the report is to reach the host first
        self.line(f"call void @__assertfail({claim}, {place}, i32 0, {place}, i64 1)")

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        if op == "report":
            value, condition, *words = args
            self._report(condition, *words)
            if literal:
                with self.when(condition):
                    self._fail_assert()
            return value
        if op == "mulhi":
            return self._ptx(type, f"mul.hi.u{bits_of(type)} $0, $1, $2;", *args)
        if op in _ROUNDED:
            operands = ", ".join(f"${n}" for n in range(len(args) + 1))
            return self._ptx(type, f"{_ROUNDED[op].format(type)} {operands};", *args)
        if op == "exp2":
            return self._ptx(type, "ex2.approx.ftz.f32 $0, $1;", *args)
        if op == "decode" and literal is F16:
            return self._ptx(type, "cvt.f32.f16 $0, $1;", *args)
        if op == "encode" and literal in (F16, BF16) and self._capability >= 80:
            return self._ptx("i32", f"cvt.rn.{literal}x2.f32 $0, $1, $1;", *args).resized("i16")
        if op == "encode" and literal is F8_E4M3 and self._capability >= 89:
            return self._ptx("i16", "cvt.rn.satfinite.e4m3x2.f32 $0, $1, $1;", *args).resized("i8")
        if op == "decode" and literal is F8_E4M3 and self._capability >= 89:
            halves = self._ptx("i32", "cvt.rn.f16x2.e4m3x2 $0, $1;", args[0].resized("i16"))
            return halves.resized("i16").op("decode", "f32", F16)
        return super().apply(op, type, args, literal)

"""CUDA's implementation of `GpuCode`, which prints a kernel as NVVM IR."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ...memory.dtypes import BF16, F8_E4M3, F16, DataType
from ...primitives.scalar.expression import Value, bits_of
from ..codegen.llvm import LlvmBuilder, Variable, typed
from ..gpu.kernels.code import SHARED_MEMORY, THREADS, GpuKernel, consecutive_item_indices
from ..gpu.kernels.indexing import Divisor
from .tables import ENTRY_WORDS, BoxFinder, position_words

KERNEL_NAME = "tilewise"
_ASM_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "f32": "f", "f64": "d"}  # for a register of each type
_PTX_INSTRUCTIONS = {"sqrt": "sqrt.rn.{0}", "rint": "cvt.rni.{0}.{0}", "abs": "abs.{0}"}  # {0} is the type
_ASSERTION = "every index is in range"  # what a failed assert prints
_MAX_STATIC_SHARED = 48 << 10  # the bytes that a kernel may declare; more is asked for at its launch
_GLOBAL_MEMORY = 0  # addresses are absolute here, so any operand's number names all of global memory


class CudaCode(LlvmBuilder):
    """A `CudaCode` prints one kernel, for a compute capability such as 90.

    The kernel has one argument: a struct of 64-bit positions, and then 32-bit parameters. Unless `finder` is
    `NOBODY`, that argument only leads to a table of boxes in device memory; see `tables`.
    """

    def __init__(self, capability: int, finder: BoxFinder) -> None:
        super().__init__()
        self._capability = capability
        self._finder = finder
        self._position_count = 0  # in the argument, as far as it has been read
        self._parameter_count = 0
        self._record: Value | None = None  # the address of this thread's record in a table, once it is found
        self._encoded: dict[str, tuple[DataType, Value]] = {}  # the type and the source of each 16-bit code
        self._properties = {"kernel": 1}  # NVVM's annotations of the kernel
        self.dynamic_shared_bytes = 0  # what the kernel's launch must ask for
        self.register_limits: tuple[int, ...] = ()  # see `compiler.to_cubin`

    def kernel_source(self, kernel: GpuKernel) -> str:
        """Return the NVVM IR of a kernel, without the module's header."""
        signature = f"void @{KERNEL_NAME}(%arguments %given) nounwind"
        with self.define(signature), contextlib.ExitStack() as stack:
            thread = self.call("i32", "llvm.nvvm.read.ptx.sreg.tid.x")
            self._block = self.call("i32", "llvm.nvvm.read.ptx.sreg.ctaid.x")
            self._thread = thread & (kernel.threads - 1)  # lets the compiler fold a tile's index arithmetic
            if self._finder is not BoxFinder.NOBODY:
                stack.enter_context(self.when(self._find_box(len(kernel.access))))
            kernel.emit(self)
        function = f"void (%arguments)* @{KERNEL_NAME}"
        self._properties["maxntidx"] = kernel.threads
        properties = ", ".join(f'!"{name}", i32 {value}' for name, value in self._properties.items())
        self.declare(f"!1 = !{{{function}, {properties}}}")
        self.declare("!nvvm.annotations = !{!1}")
        fields = f"[{self._position_count} x i64], [{self._parameter_count} x i32]"
        return f"%arguments = type {{{fields}}}\n{self.source()}"

    def _find_box(self, operand_count: int) -> Value:
        """Look up the box of this block or thread, and return whether it may have work there.

        From here on, positions and parameters are read from that box's record.
        """
        table = self.position(0)
        launch_number = self.next_parameter()
        entry_count = Divisor.read(self)
        log2_rounds = self.next_parameter().resized("i64")
        by_block = self._finder is BoxFinder.BLOCK
        round_number, entry = entry_count.divide(
            self._block if by_block else self._block * THREADS + self._thread
        )
        entry_address = table + entry.resized("i64") * (4 * ENTRY_WORDS)
        record_offset, *share, _ = self.load(_GLOBAL_MEMORY, entry_address, "i32", ENTRY_WORDS)
        self._record = table + record_offset.resized("i64")
        parameters = self._read_record(self._record, 4 * position_words(operand_count))
        self._record_parameters = itertools.chain([launch_number], itertools.islice(parameters, 1, None))
        if not by_block:
            self._first_item, self._item_distance = share
            self._round_number = round_number
            return self.number(1, "i1")
        index_in_share, box_blocks = share
        share_start, share_stop = (
            (box_blocks.resized("i64") * (round_number + n).resized("i64")) >> log2_rounds for n in (0, 1)
        )
        self._block = share_start.resized("i32") + index_in_share
        return self._block < share_stop.resized("i32")

    def _read_record(self, record: Value, start: int) -> Iterator[Value]:
        """Yield the words of a record from the byte `start` on. They are loaded in fours, on demand."""
        for offset in itertools.count(start, 16):
            yield from self.load(_GLOBAL_MEMORY, record + offset, "i32", 4)

    def item_indices(self, count: int) -> list[Value]:
        if self._finder is not BoxFinder.THREAD:
            return consecutive_item_indices(self, count)
        return [
            self._first_item + (self._round_number * count + n) * self._item_distance for n in range(count)
        ]

    def thread(self) -> Value:
        return self._thread

    def block(self) -> Value:
        return self._block

    def position(self, operand: int) -> Value:
        if self._record is not None:
            return self.load(_GLOBAL_MEMORY, self._record + 8 * operand, "i64", 1)[0]
        self._position_count = max(self._position_count, operand + 1)
        return self.assign("i64", f"extractvalue %arguments %given, 0, {operand}")

    def next_parameter(self) -> Value:
        if self._record is not None:
            return next(self._record_parameters)
        self._parameter_count += 1
        return self.assign("i32", f"extractvalue %arguments %given, 1, {self._parameter_count - 1}")

    def _pointer(self, memory: int | None, address: Value, pointee: str) -> str:
        """Return a typed pointer to the LLVM type `pointee`, in global or in shared memory."""
        if memory is SHARED_MEMORY:
            array, pointer_type = self._shared_type, f"{pointee} addrspace(3)*"
            byte = self.assign(
                "", f"getelementptr {array}, {array} addrspace(3)* @tile, i32 0, {typed(address)}"
            )
            pointer = self.assign("", f"bitcast i8 addrspace(3)* {byte.ref} to {pointer_type}")
        else:
            pointer_type = f"{pointee} addrspace(1)*"
            pointer = self.assign("", f"inttoptr {typed(address)} to {pointer_type}")
        return f"{pointer_type} {pointer.ref}"

    def load(self, memory: int | None, address: Value, type: str, count: int) -> list[Value]:
        builder = self.vectors(count)
        pointee = builder.llvm_type(type)
        pointer = self._pointer(memory, address, pointee)
        loaded = builder.assign(type, f"load {pointee}, {pointer}, align {count * bits_of(type) // 8}")
        if count == 1:
            return [Value(self, type, loaded.ref)]
        return [self.assign(type, f"extractelement {typed(loaded)}, i32 {n}") for n in range(count)]

    def store(self, memory: int | None, address: Value, values: Sequence[Value]) -> None:
        type, builder = values[0].type, self.vectors(len(values))
        if len(values) == 1:
            stored = values[0]
        else:
            stored = Value(builder, type, "undef")
            for n, value in enumerate(values):
                stored = builder.assign(type, f"insertelement {typed(stored)}, {typed(value)}, i32 {n}")
        pointer = self._pointer(memory, address, builder.llvm_type(type))
        self.line(f"store {typed(stored)}, {pointer}, align {len(values) * bits_of(type) // 8}")

    def update_atomically(self, merge: str, memory: int, address: Value, value: Value) -> None:
        operation = "add.f" if merge == "float_add" else f"{merge}.u"
        instruction = f"red.global.{operation}{bits_of(value.type)} [$0], $1;"
        value = value.bitcast() if merge == "float_add" else value
        self._with_side_effects(instruction, address, value)

    def prefetch(self, memory: int, address: Value) -> None:
        self._with_side_effects("prefetch.global.L2 [$0];", address)

    def reserve_shared(self, nbytes: int) -> None:
        if nbytes > _MAX_STATIC_SHARED:
            self.dynamic_shared_bytes = nbytes
            self._shared_type = "[0 x i8]"
            self.declare(f"@tile = external addrspace(3) global {self._shared_type}, align 16")
        else:
            self._shared_type = f"[{nbytes} x i8]"
            self.declare(f"@tile = internal addrspace(3) global {self._shared_type} undef, align 16")

    def prefer_registers(self, limits: Sequence[int]) -> None:
        self.register_limits = tuple(limits)

    def barrier(self) -> None:
        self.call("void", "llvm.nvvm.barrier0")

    def _shared_address(self, offset: Value | int, block: Value | None = None) -> Value:
        """Return the address that PTX takes for a byte of shared memory, in this block or in another."""
        pointer = self._pointer(SHARED_MEMORY, self._thread.like(offset), "i8")
        address = self.assign("i32", f"ptrtoint {pointer} to i32")
        if block is None:
            return address
        return self._inline_ptx("i32", "mapa.shared::cluster.u32 $0, $1, $2;", address, block)

    def form_cluster(self, blocks: int, mailboxes: Sequence[tuple[int, Value]]) -> None:
        # A barrier of the cluster would do in place of mailboxes, but it waits for all of a thread's stores.
        self._properties |= {"cluster_dim_x": blocks, "cluster_dim_y": 1, "cluster_dim_z": 1}
        with self.when(self._thread.eq(0)):
            for mailbox, nbytes in mailboxes:
                address = self._shared_address(mailbox)
                self._with_side_effects("mbarrier.init.shared::cta.b64 [$0], 1;", address)
                self._with_side_effects(
                    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", address, nbytes
                )
            self._with_side_effects("fence.mbarrier_init.release.cluster;")
        self._with_side_effects("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")

    def send(self, block: Value, address: Value, value: Value, mailbox: int) -> None:
        store = (
            f"st.async.shared::cluster.mbarrier::complete_tx::bytes.b{bits_of(value.type)} [$0], $1, [$2];"
        )
        target, counter = (self._shared_address(offset, block) for offset in (address, mailbox))
        self._with_side_effects(store, target, value, counter)

    def receive(self, mailbox: int) -> None:
        wait = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [$0], 0;"
        self._with_side_effects(
            f"{{ .reg .pred p; again: {wait} @!p bra again; }}", self._shared_address(mailbox)
        )

    def variable(self, initial: Value) -> Variable:
        return Variable(self, initial)

    def exchange(self, value: Value, bits: Value | int) -> Value:
        if value.type[0] == "f":
            return self.exchange(value.bitcast(), bits).bitcast()
        if value.type == "i64":  # a shuffle moves 32 bits
            low, high = (
                self.exchange((value >> shift).resized("i32"), bits).resized("i64") for shift in (0, 32)
            )
            return low | (high << 32)
        shuffle, operands = (
            "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;",
            f"{typed(value)}, {typed(value.like(bits))}",
        )
        return self.assign("i32", f'call i32 asm sideeffect "{shuffle}", "=r,r,r"({operands}) convergent')

    def _inline_ptx(self, type: str, instruction: str, *args: Value) -> Value:
        """Return the result, `$0`, of a PTX instruction that has no side effects."""
        constraints = ",".join([_ASM_CONSTRAINTS[type], *(_ASM_CONSTRAINTS[arg.type] for arg in args)])
        operands = ", ".join(map(typed, args))
        return self.assign(
            type, f'call {self.llvm_type(type)} asm "{instruction}", "={constraints}"({operands}) readnone'
        )

    def _with_side_effects(self, instructions: str, *args: Value) -> None:
        """Emit PTX that gives no result, and across which no access to memory may be moved."""
        constraints = ",".join([*(_ASM_CONSTRAINTS[arg.type] for arg in args), "~{memory}"])
        operands = ", ".join(map(typed, args))
        self.line(f'call void asm sideeffect "{instructions}", "{constraints}"({operands}) convergent')

    def _store_report(self, condition: Value, address: Value, tag: Value, value: Value) -> None:
        """Store a report where `condition` holds.

        One store keeps the tag and the value together. It is predicated and takes no branch, so that the
        loads around it can be in flight at once.
        """
        text = "{ .reg .pred p; setp.ne.u32 p, $0, 0; @p st.volatile.global.v2.u64 [$1], {$2, $3}; }"
        operands = ", ".join(map(typed, (condition.resized("i32"), address, tag, value)))
        self.line(f'call void asm sideeffect "{text}", "r,l,l,l"({operands})')

    def _c_string(self, name: str, text: str) -> str:
        """Return a typed pointer to a C string in device memory."""
        array = f"[{len(text) + 1} x i8]"
        self.declare(f'@{name} = internal addrspace(1) constant {array} c"{text}\\00"')
        first = f"getelementptr ({array}, {array} addrspace(1)* @{name}, i64 0, i64 0)"
        return f"i8* addrspacecast (i8 addrspace(1)* {first} to i8*)"

    def _fail_assert(self) -> None:
        """Do what a failed `assert` does in CUDA C: print a line, and fail all later work in the context."""
        assertion, location = self._c_string("claim", _ASSERTION), self._c_string("place", KERNEL_NAME)
        self.declare("declare void @__assertfail(i8*, i8*, i32, i8*, i64) noreturn")
        self.call("void", "llvm.nvvm.membar.sys")  # the report is to reach the host first
        self.line(f"call void @__assertfail({assertion}, {location}, i32 0, {location}, i64 1)")

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        if op == "report":
            result, condition, address, tag, value = args
            self._store_report(condition, address, tag, value)
            if literal:  # the report is fatal
                with self.when(condition):
                    self._fail_assert()
            return result
        if op == "mulhi":
            return self._inline_ptx(type, f"mul.hi.u{bits_of(type)} $0, $1, $2;", *args)
        if op == "mulwide":  # NVVM would multiply in 64 bits, which takes more instructions.
            return self._inline_ptx(type, "mul.wide.u32 $0, $1, $2;", *args)
        if op in _PTX_INSTRUCTIONS:
            return self._inline_ptx(type, f"{_PTX_INSTRUCTIONS[op].format(type)} $0, $1;", *args)
        if op == "larger":
            return self._inline_ptx(type, f"max.{type} $0, $1, $2;", *args)
        if op == "exp2":
            return self._inline_ptx(type, "ex2.approx.ftz.f32 $0, $1;", *args)
        if op == "decode" and literal is F16:
            return self._inline_ptx(type, "cvt.f32.f16 $0, $1;", *args)
        # The conversions below work on pairs, of which only the low half is used, unless two are paired.
        if op == "encode" and literal in (F16, BF16) and self._capability >= 80:
            code = self._inline_ptx("i32", f"cvt.rn.{literal}x2.f32 $0, $1, $1;", *args).resized("i16")
            self._encoded[code.ref] = literal, args[0]
            return code
        if op == "pair" and all(arg.ref in self._encoded for arg in args):
            (low_type, low), (high_type, high) = (self._encoded[arg.ref] for arg in args)
            if low_type is high_type:
                return self._inline_ptx(type, f"cvt.rn.{low_type}x2.f32 $0, $1, $2;", high, low)
        if op == "encode" and literal is F8_E4M3 and self._capability >= 89:
            return self._inline_ptx("i16", "cvt.rn.satfinite.e4m3x2.f32 $0, $1, $1;", *args).resized("i8")
        if op == "decode" and literal is F8_E4M3 and self._capability >= 89:
            halves = self._inline_ptx("i32", "cvt.rn.f16x2.e4m3x2 $0, $1;", args[0].resized("i16"))
            return halves.resized("i16").op("decode", "f32", F16)
        return super().apply(op, type, args, literal)

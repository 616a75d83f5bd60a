"""Three ways to read a vector of entries from a table: a gather, scalar loads, and a permutation."""

from __future__ import annotations

from collections.abc import Sequence

from ....primitives.scalar.expression import Value, select
from ...codegen.llvm import typed
from .code import WORD, CpuCode, half_byte_shift, lanes_of

# The instruction that permutes the 32-bit lanes of a register, by the number of those lanes.
_PERMUTE_INTRINSICS = {8: "llvm.x86.avx2.permd", 16: "llvm.x86.avx512.permvar.si.512"}
_MAX_TABLE_REGISTERS = 4


def gather(code: CpuCode, base: Value, distances: Value, bits: int) -> Value:
    """Return the element that lies at each lane's distance from the address `base`."""
    if bits == 4:
        addresses = code.splat(base) + distances
        whole_bytes = gather(code, base.like(0), addresses >> 1, 8)
        return whole_bytes >> half_byte_shift(addresses) & 0xF
    if not code.target.has_fast_gathers:
        return _load_lane_by_lane(code, base, distances, bits)
    spelled = code.llvm_type(f"i{bits}")
    name = f"llvm.masked.gather.v{code.lanes}i{bits}.v{code.lanes}p0"
    code.declare(
        f"declare {spelled} @{name}({code.llvm_type('ptr')}, i32, {code.llvm_type('i1')}, {spelled})"
    )
    pointers = code.assign("ptr", f"getelementptr i8, {code.pointer(base)}, {typed(distances)}")
    all_lanes = code.number(1, "i1")
    return code.assign(
        f"i{bits}", f"call {spelled} @{name}({typed(pointers)}, i32 1, {typed(all_lanes)}, {spelled} poison)"
    )


def _load_lane_by_lane(code: CpuCode, base: Value, distances: Value, bits: int) -> Value:
    buffer = code.stack_buffer(code.lanes * WORD)
    code.store(buffer, distances)
    vector = code.undefined_vector(f"i{bits}")
    for lane in range(code.lanes):
        entry = code.scalars.load(base + code.load_word(buffer, lane), vector.type)
        vector = code.insert_lane(vector, lane, entry)
    return vector


def load_entries(code: CpuCode, table: Value, indices: Value, index_bits: int, bits: int) -> Value:
    """Return a table's entry for each of the unsigned indices that lie at the address `indices`.

    With the indices in memory, scalar loads are quicker than a gather.
    """
    vector = code.undefined_vector(f"i{bits}")
    for lane in range(code.lanes):
        index = code.scalars.load(indices + lane * index_bits // 8, f"i{index_bits}")
        entry = code.scalars.load(table + index.resized("i64") * (bits // 8), vector.type)
        vector = code.insert_lane(vector, lane, entry)
    return vector


def permutable_lanes(code: CpuCode, bits: int) -> int:
    """Return the lanes of a register that `look_up_in_registers` can permute such entries in, or else 0."""
    lanes = min(code.target.vector_bytes // 4, code.lanes)
    return lanes if lanes in _PERMUTE_INTRINSICS and not code.lanes % lanes and bits in (8, 16, 32) else 0


def load_register_table(code: CpuCode, address: Value, entries: int, bits: int) -> list[Value]:
    """Load a short table into the 32-bit lanes of a few registers, for `look_up_in_registers`.

    Return an empty list if the table does not suit that, or the target lacks the instruction.
    """
    lanes = permutable_lanes(code, bits)
    if entries > _MAX_TABLE_REGISTERS * lanes:
        return []
    table = code.vectors(entries).load(address, f"i{bits}").resized("i32")
    registers = []
    for start in range(0, entries, lanes):
        picks = [min(start + lane, entries - 1) for lane in range(lanes)]
        registers.append(code.shuffle(table, table, picks))
    return registers


def _permuted(code: CpuCode, registers: Sequence[Value], index: Value) -> Value:
    if len(registers) == 1:
        return code.call("i32", _PERMUTE_INTRINSICS[code.lanes], registers[0], index)
    return code.call(
        "i32", f"llvm.x86.avx512.vpermi2var.d.{32 * code.lanes}", registers[0], index, registers[1]
    )


def look_up_in_registers(code: CpuCode, registers: Sequence[Value], indices: Value) -> Value:
    """Return the i32 entry for each lane's index: permute every register, and keep the right one's result."""
    lanes = lanes_of(registers[0])
    one_register = code.vectors(lanes)
    group = 2 if "avx512vl" in code.target.features else 1  # the registers that one instruction permutes
    results = []
    for start in range(0, code.lanes, lanes):
        index = code.slice_lanes(indices, start, lanes)
        entry = _permuted(one_register, registers[:group], index)
        for n in range(group, len(registers), group):
            entry = select(index < n * lanes, entry, _permuted(one_register, registers[n : n + group], index))
        results.append(entry)
    return Value(code, "i32", code.concatenate(results).ref)

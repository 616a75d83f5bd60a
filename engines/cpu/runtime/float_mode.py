"""Gives kernels the default floating-point mode, whatever mode their thread is in.

A thread that flushes subnormals, or rounds another way, would change the results.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ....primitives.scalar.expression import Value
from ..kernels.code import CpuCode

_X86_DEFAULT, _X86_MODE_BITS = 0x1F80, 0xFFC0  # of MXCSR, whose other bits are sticky flags
_ARM_DEFAULT, _ARM_MODE_BITS = 0, -1  # of FPCR


@contextlib.contextmanager
def default_float_mode(code: CpuCode) -> Iterator[None]:
    """Run the code of the block in the default mode, and restore the thread's own mode after it."""
    if not (code.target.is_x86 or code.target.is_arm):
        yield
        return
    in_memory = code.stack_buffer(4)  # x86 moves its mode only to and from memory.

    def move_mxcsr(instruction: str) -> None:
        code.declare(f"declare void @llvm.x86.sse.{instruction}(ptr)")
        code.line(f"call void @llvm.x86.sse.{instruction}({code.pointer(in_memory)})")

    def set_mode(mode: Value) -> None:
        if code.target.is_arm:
            code.call("void", "llvm.aarch64.set.fpcr", mode)
        else:
            code.store(in_memory, mode)
            move_mxcsr("ldmxcsr")

    if code.target.is_arm:
        saved = code.call("i64", "llvm.aarch64.get.fpcr")
        default, mode_bits = _ARM_DEFAULT, _ARM_MODE_BITS
    else:
        move_mxcsr("stmxcsr")
        saved = code.load(in_memory, "i32")
        default, mode_bits = _X86_DEFAULT, _X86_MODE_BITS
    differs = ~(saved & mode_bits).eq(default)
    with code.when(differs):
        set_mode(saved.like(default))
    yield
    with code.when(differs):
        set_mode(saved)

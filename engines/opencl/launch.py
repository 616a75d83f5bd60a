"""Builds a generated kernel and queues it. OpenCL has no pointers in memory, so each box is one launch."""

from __future__ import annotations

import functools
import struct
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ...memory.errors import DeviceError
from ..codegen import cache
from ..codegen.compile_lock import compiling
from ..gpu.kernels.elementwise import KernelKey
from ..gpu.launcher import call_each
from ..gpu.schedule.geometry import Work
from .code import ENTRY, OpenClCode
from .driver import translated

_OPTIONS = ["-cl-std=CL1.2", "-w"]  # a later language and unread warnings would only lengthen a build


def build(engine: Any, source: str, options: Sequence[str], what: str) -> Any:
    program = cl.Program(engine.context, source)
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return program.build(list(options), cache_dir=False)
    except cl.Error as error:  # pyopencl puts the compiler's log in the message
        raise DeviceError(
            f"{what} failed to build; {cache.save_source(cache.digest(source), source)}\n{error}"
        ) from None


class Kernels:
    """A kernel object holds its arguments, so each caller, a signal's handler included, borrows its own."""

    def __init__(self, program: Any, name: str) -> None:
        self._create = functools.partial(cl.Kernel, program, name)
        self.first = self._create()
        self._idle = [self.first]
        (device,) = program.devices
        self.max_group = self.first.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)

    @translated()
    def queue(self, calls: Sequence[tuple[Any, Any, Sequence[Any]]], stream: Any) -> None:
        """Each call is a global range, a local one and the arguments."""
        try:
            native = self._idle.pop()
        except IndexError:
            native = self._create()
        for whole, group, args in calls:
            for index, arg in enumerate(args):
                native.set_arg(index, arg)
            cl.enqueue_nd_range_kernel(stream.handle, native, whole, group)
        self._idle.append(native)


@functools.cache
def _compiled(engine: Any, kernel: KernelKey, group: int) -> Kernels:
    device, source = engine.device, OpenClCode(group).kernel(kernel)
    exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    options = [*_OPTIONS, "-cl-fp32-correctly-rounded-divide-sqrt"] if exact else _OPTIONS
    key = cache.digest(
        source, options, device.name, device.version, device.driver_version, device.platform.version
    )
    with compiling(), translated(), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        binary = cache.fetch(key, lambda: build(engine, source, options, "an OpenCL kernel").binaries[0])
        return Kernels(cl.Program(engine.context, [device], [binary]).build(options), ENTRY)


class OpenClLaunch:
    @translated()
    def __init__(self, engine: Any, kernel: KernelKey, work: Sequence[Work]) -> None:
        self._engine, self._kernel, self._group = (
            engine,
            kernel,
            min(kernel.threads, 1 << engine.device.max_work_group_size.bit_length() - 1),
        )
        # A kernel that needs many registers may not get a whole block in one work group.
        while (native := _compiled(engine, kernel, self._group)).max_group < self._group:
            self._group = 1 << native.max_group.bit_length() - 1
        self._native, self._reports = native, kernel.program.has("report")
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR

        @functools.cache
        def on_device(*words: int) -> Any:
            return cl.Buffer(engine.context, flags, hostbuf=np.array(words, np.uint32))

        self._boxes = [
            (box, (blocks * self._group,), on_device(turn, *words[1:]))
            for turn in range(kernel.passes)
            for box, blocks, words, _ in work
        ]

    def run(self, words: Sequence[int], stream: Any) -> None:
        self.bind(words)(stream)

    def bind(self, words: Sequence[int]) -> Callable[[Any], None]:
        calls = []
        for box, size, geometry in self._boxes:
            args = [geometry]
            for operand, arg, offset in zip(
                self._kernel.program.operands, box.args, box.offsets, strict=True
            ):
                position = words[arg] if operand.is_scalar else offset
                if operand.in_memory:
                    buffer, start = self._engine.locate(words[arg])
                    position = start * (2 if operand.dtype.is_packed else 1) + offset
                    args.append(buffer)
                args.append(struct.pack("q" if position < 0 else "Q", position))
            if self._reports:
                args.append(self._engine.reports.buffer)
            calls.append((size, (self._group,), args))
        queue = functools.partial(self._native.queue, calls)
        return functools.partial(call_each, [queue, self._engine.reports.fetch]) if self._reports else queue

    def source(self) -> str:
        return OpenClCode(self._group).kernel(self._kernel)

"""Builds a generated kernel, and queues it.

OpenCL cannot keep pointers in memory, and so has no table of boxes: each box is one launch.
"""

from __future__ import annotations

import functools
import struct
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ...memory.errors import DeviceError
from ..codegen import cache
from ..codegen.compile_lock import compiling
from ..gpu.kernels.code import GpuKernel
from ..gpu.kernels.indexing import floor_power_of_two
from ..gpu.launcher import BoundLaunch, call_each
from ..gpu.schedule.geometry import BoxWork
from ..gpu.user_kernels import WorkRange
from ..streams import Stream
from .code import KERNEL_NAME, OpenClCode
from .driver import translating_errors

_OPTIONS = ["-cl-std=CL1.2", "-w"]  # a later language and unread warnings would only lengthen a build

KernelCall = tuple[
    WorkRange, WorkRange | None, Sequence[object]
]  # the global and local ranges, and arguments


def build_program(engine: Any, source: str, options: Sequence[str], description: str) -> Any:
    """Return the pyopencl Program of a source. If it fails to build, the error calls it `description`."""
    program = cl.Program(engine.context, source)
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return program.build(list(options), cache_dir=False)
    except cl.Error as error:  # pyopencl puts the compiler's log in the message
        saved = cache.save_source(cache.digest(source), source)
        raise DeviceError(f"{description} failed to build; {saved}\n{error}") from None


class KernelInstances:
    """Kernel instances are the pyopencl Kernel objects for one kernel of a built program.

    Such an object holds its arguments, so each caller borrows one of its own while it queues. A lock would
    not do, as the second caller may be a signal's handler.
    """

    def __init__(self, program: Any, name: str) -> None:
        self._create = functools.partial(cl.Kernel, program, name)
        self.first = self._create()  # for questions about the kernel
        self._idle = [self.first]
        (device,) = program.devices
        self.max_group_size = self.first.get_work_group_info(
            cl.kernel_work_group_info.WORK_GROUP_SIZE, device
        )

    @translating_errors()
    def enqueue(self, calls: Sequence[KernelCall], stream: Stream) -> None:
        try:
            instance = self._idle.pop()
        except IndexError:
            instance = self._create()
        for global_range, local_range, args in calls:
            for index, arg in enumerate(args):
                instance.set_arg(index, arg)
            cl.enqueue_nd_range_kernel(stream.handle, instance, global_range, local_range)
        self._idle.append(instance)


@functools.cache
def _compile_kernel(engine: Any, kernel: GpuKernel, group_size: int) -> KernelInstances:
    """Compile a kernel for work groups of this size, or fetch its binary from the cache on disk."""
    device = engine.device
    source = OpenClCode(group_size).kernel_source(kernel)
    can_round_correctly = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    options = [*_OPTIONS, "-cl-fp32-correctly-rounded-divide-sqrt"] if can_round_correctly else _OPTIONS
    key = cache.digest(
        source, options, device.name, device.version, device.driver_version, device.platform.version
    )
    ignoring_warnings = warnings.catch_warnings(action="ignore", category=cl.CompilerWarning)
    with compiling(), translating_errors(), ignoring_warnings:
        binary = cache.fetch(
            key, lambda: build_program(engine, source, options, "an OpenCL kernel").binaries[0]
        )
        return KernelInstances(cl.Program(engine.context, [device], [binary]).build(options), KERNEL_NAME)


class OpenClLaunch:
    """An OpenCL launch is the `KernelLaunch` of this engine. Each block of the kernel is one work group."""

    @translating_errors()
    def __init__(self, engine: Any, kernel: GpuKernel, work: Sequence[BoxWork]) -> None:
        self._engine, self._kernel = engine, kernel
        self._can_report = kernel.program.has("report")
        self._group_size = min(kernel.threads, floor_power_of_two(engine.device.max_work_group_size))
        self._instances = _compile_kernel(engine, kernel, self._group_size)
        # A kernel that needs many registers may be allowed only a smaller work group than the device's limit.
        while self._instances.max_group_size < self._group_size:
            self._group_size = floor_power_of_two(self._instances.max_group_size)
            self._instances = _compile_kernel(engine, kernel, self._group_size)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR

        @functools.cache  # boxes with equal parameters share a buffer
        def parameter_buffer(*parameters: int) -> Any:
            return cl.Buffer(engine.context, flags, hostbuf=np.array(parameters, np.uint32))

        self._box_launches = [
            (box, (blocks * self._group_size,), parameter_buffer(launch_number, *parameters[1:]))
            for launch_number in range(kernel.launch_count)
            for box, blocks, parameters, _ in work
        ]

    def run(self, words: Sequence[int], stream: Stream) -> None:
        self.bind(words)(stream)

    def bind(self, words: Sequence[int]) -> BoundLaunch:
        operands = self._kernel.program.operands
        calls = []
        for box, global_range, parameter_buffer in self._box_launches:
            args = [parameter_buffer]
            for operand, arg, offset in zip(operands, box.args, box.offsets, strict=True):
                if operand.in_memory:
                    buffer, start = self._engine.locate(words[arg])
                    args.append(buffer)
                    position = start * (2 if operand.dtype.is_packed else 1) + offset
                else:  # a scalar's position is its bits, and a counter's is only its offset
                    position = words[arg] if operand.is_scalar else offset
                args.append(struct.pack("q" if position < 0 else "Q", position))
            if self._can_report:
                args.append(self._engine.reports.buffer)
            calls.append((global_range, (self._group_size,), args))
        enqueue = functools.partial(self._instances.enqueue, calls)
        if self._can_report:
            return functools.partial(call_each, [enqueue, self._engine.reports.enqueue_copy])
        return enqueue

    def source(self) -> str:
        return OpenClCode(self._group_size).kernel_source(self._kernel)

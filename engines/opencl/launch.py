"""Builds a generated kernel and queues it. OpenCL has no pointers in memory, so each box is one launch."""

from __future__ import annotations

import functools
import struct
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ...memory.errors import DeviceError
from .. import cache
from ..gpu.code import THREADS
from ..gpu.geometry import Work
from ..gpu.kernels import Kernel
from .code import ENTRY, OpenClCode
from .driver import translated

# A kernel object holds its arguments, so setting them and queueing it must not be interleaved.
queueing = threading.RLock()


def build(engine: Any, source: str, options: Sequence[str], what: str) -> Any:
    program = cl.Program(engine.context, source)
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return program.build(list(options), cache_dir=False)
    except cl.Error as error:  # pyopencl puts the compiler's log in the message
        raise DeviceError(
            f"{what} failed to build; {cache.save_source(cache.digest(source), source)}\n{error}"
        ) from None


@functools.cache
def _compiled(engine: Any, kernel: Kernel) -> Any:
    device, source = engine.device, OpenClCode().kernel(kernel)
    exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else []
    key = cache.digest(
        source, options, device.name, device.version, device.driver_version, device.platform.version
    )
    with cache.compiling, translated(), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        binary = cache.fetch(key, lambda: build(engine, source, options, "an OpenCL kernel").binaries[0])
        return cl.Kernel(cl.Program(engine.context, [device], [binary]).build(options), ENTRY)


class OpenClLaunch:
    @translated()
    def __init__(self, engine: Any, kernel: Kernel, work: Sequence[Work]) -> None:
        self._engine, self._kernel, self._native = engine, kernel, _compiled(engine, kernel)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR

        @functools.cache
        def on_device(*words: int) -> Any:
            return cl.Buffer(engine.context, flags, hostbuf=np.array(words, np.uint32))

        self._boxes = [
            (box, (blocks * THREADS,), on_device(turn, *words[1:]))
            for turn in range(kernel.passes)
            for box, blocks, words in work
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
                position = words[arg]
                if not operand.is_scalar:
                    buffer, start = self._engine.locate(position)
                    position = start * (2 if operand.dtype.is_packed else 1) + offset
                    args.append(buffer)
                args.append(struct.pack("q" if position < 0 else "Q", position))
            calls.append((size, args))
        return functools.partial(self._queue, calls)

    def _queue(self, calls: Sequence[Any], stream: Any) -> None:
        with queueing, translated():
            for size, args in calls:
                for index, arg in enumerate(args):
                    self._native.set_arg(index, arg)
                cl.enqueue_nd_range_kernel(stream.handle, self._native, size, (THREADS,))

    def source(self) -> str:
        return OpenClCode().kernel(self._kernel)

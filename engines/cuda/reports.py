"""CUDA kernels report straight into pinned memory of the host's."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

from cuda.bindings import driver as cu

from ...memory.errors import DeviceError
from ..gpu.reports import REPORT_BYTES, Reports


class CudaReports(Reports):
    def __init__(self, engine: Any) -> None:
        pinned = engine.context.call(cu.cuMemHostAlloc, REPORT_BYTES, cu.CU_MEMHOSTALLOC_DEVICEMAP)
        self.address = int(engine.context.call(cu.cuMemHostGetDevicePointer, pinned, 0))
        words = (ctypes.c_int64 * 2).from_address(int(pinned))
        words[:] = [0, 0]
        self.flag = memoryview(words).cast("B").cast("q")  # the report itself, as its tag comes first
        super().__init__(engine)

    def _take(self) -> tuple[int, int]:
        """Waiting for the device would spoil a capture, so within one the report is taken as it is."""
        engine = self._engine
        with contextlib.suppress(DeviceError):  # after a fatal report, which names the cause better
            if not (engine.stream.capture() or engine.current_streams(())[0].capture()):
                engine.context.call(cu.cuCtxSynchronize)
        tag, found = self.flag
        self.flag[0] = 0
        return tag, found

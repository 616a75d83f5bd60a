"""Reports on CUDA, which a kernel stores straight into pinned memory on the host."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

from cuda.bindings import driver as cu

from ...memory.errors import DeviceError
from ..gpu.reports import REPORT_BYTES, Reports


class CudaReports(Reports):
    """A `CudaEngine` keeps its report where the host can read it without any call of the driver."""

    def __init__(self, engine: Any) -> None:
        pinned = engine.context.call(cu.cuMemHostAlloc, REPORT_BYTES, cu.CU_MEMHOSTALLOC_DEVICEMAP)
        self.address = int(engine.context.call(cu.cuMemHostGetDevicePointer, pinned, 0))
        words = (ctypes.c_int64 * 2).from_address(int(pinned))
        words[:] = [0, 0]
        self.flag = memoryview(words).cast("B").cast("q")  # the report itself, as its tag comes first
        super().__init__(engine)

    def _read_and_clear(self) -> tuple[int, int]:
        engine = self._engine
        # The wait fails after a fatal report, but the report names the cause better than the driver does.
        with contextlib.suppress(DeviceError):
            # Waiting for the device would spoil a capture, so during one the report is taken as it is.
            if not (engine.stream.capture() or engine.current_streams(())[0].capture()):
                engine.context.call(cu.cuCtxSynchronize)
        tag, value = self.flag
        self.flag[0] = 0
        return tag, value

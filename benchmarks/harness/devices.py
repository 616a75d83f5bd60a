"""Where a worker keeps its operands, checks its results and reads its clock."""

import functools

import numpy as np

from ..workloads.table import DTYPES, Row
from . import data, reference
from .data import Array
from .timing import Call, wall_clock


class Host:
    """Results are compared with the NumPy reference, which the driver computes once and leaves in a file."""

    name = ""

    def empty(self, nbytes: int, offset: int) -> Array:
        return data.empty(nbytes, offset)

    def upload(self, block: np.ndarray) -> Array:
        return block

    def check(self, row: Row, srcs: list[Array], got: Array, path: str) -> None:
        want = np.asarray(np.load(path, mmap_mode="r"))
        reference.check(row, got, want, lambda raw: raw.view(DTYPES[row.dst.dtype]).astype(np.float32))

    def clock(self, run: Call, count: int) -> float:
        return wall_clock(run, count, self.wait)

    def wait(self) -> None:
        """Return once all work has ended."""

    def release(self) -> None:
        """Hand the last row's memory back."""


class OpenCL(Host):
    """Operands start on the host; peers move them."""

    def __init__(self) -> None:
        import tilewise as tw

        self.engine = tw.engine("opencl", 0)
        self.queue = self.engine.runtime.queue
        self.name = self.queue.device.name.strip()

    def wait(self) -> None:
        self.engine.stream.synchronize()
        self.queue.finish()


class Cuda(Host):
    """Results are compared on the device with the PyTorch spelling, which `large` checks against NumPy."""

    def __init__(self) -> None:
        import torch

        self.torch = torch
        self.name = torch.cuda.get_device_name()

    def empty(self, nbytes: int, offset: int) -> Array:
        return self.torch.empty(nbytes + offset, dtype=self.torch.uint8, device="cuda")[offset:]

    def upload(self, block: np.ndarray) -> Array:
        return self.torch.from_numpy(block).to("cuda")

    def check(self, row: Row, srcs: list[Array], got: Array, path: str) -> None:
        from ..peers import pytorch

        want = pytorch.stored_bytes(pytorch.first(pytorch.spell(row)(*map(pytorch.typed, srcs, row.srcs))))
        dtype = pytorch.TYPES[row.dst.dtype]
        reference.check(row, got, want, lambda raw: raw.view(dtype).float(), chunk=2**28)

    def clock(self, run: Call, count: int) -> float:
        start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        run()  # Keeps the device busy while the first timed call is launched.
        start.record()
        for _ in range(count):
            run()
        end.record()
        self.wait()
        return start.elapsed_time(end) / 1000

    def wait(self) -> None:
        self.torch.cuda.synchronize()

    def release(self) -> None:
        self.torch.cuda.empty_cache()


@functools.cache
def device(kind: str) -> Host:
    return {"cpu": Host, "opencl": OpenCL, "cuda": Cuda}[kind]()

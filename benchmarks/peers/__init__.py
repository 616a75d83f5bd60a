"""A peer is a module with `start(setup)`, which gives its version, and `prepare(row, srcs, dst, setup)`.

`srcs` and `dst` are raw bytes on the host or in CUDA tensors. A peer declines a row with NotImplementedError.
The peers of the suites that run NumPy code have `everyday(function)`, which gives their version of it.
A peer of the layers has a second module, with `prepare(layer, raw, setup)`. `raw` holds the bytes of each
input and output by name, and `fetch` gives a list of arrays of the outputs' logical shapes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..harness.data import Array

MODULES = {
    "tilewise": "ours",
    "tilewise-alloc": "ours",
    "oneDNN": "onednn",
    "PyTorch": "pytorch",
    "PyTorch-alloc": "pytorch",
    "torch.compile": "pytorch",
    "NumPy": "ufuncs",
    "NumPy-alloc": "ufuncs",
    "CuPy": "ufuncs",
    "numexpr": "expressions",
    "njit": "loops",
    "pyopencl": "opencl_copy",
}


@dataclass(frozen=True)
class Setup:
    peer: str
    device: str
    threads: int
    offset: int

    @property
    def allocates(self) -> bool:
        return self.peer.endswith("-alloc")


@dataclass(frozen=True)
class Job:
    """`fetch` takes what `run` returned and gives the result's bytes, if they are not in `dst`."""

    run: Callable[[], object]
    fetch: Callable[[Array], Array] | None = None
    implementation: str = ""

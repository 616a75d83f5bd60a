"""Tensor primitives that turn any layout, type and chain of operations into one pass over memory."""

import importlib as _importlib
from typing import TYPE_CHECKING

from .engines.cpu.runtime.threads import get_num_threads, set_num_threads
from .engines.engine import Engine, Implementation, explain
from .engines.factories import EngineFactory, engine, engine_factory, register_engine_factory
from .functions.elementwise import binary, concat, eltwise, eltwise_backward, reorder, select, sum
from .functions.lookups import scatter, take
from .functions.quantization import dequantize, quantize, quantize_dynamic
from .functions.randomness import dropout
from .functions.reductions import batch_norm, group_norm, layer_norm, reduce, rms_norm, softmax
from .functions.scans import rolling, scan
from .functions.spatial import pool, resample
from .graphs import recording as _recording  # noqa: F401  (The import lets PyTorch trace our calls.)
from .memory.desc import MemoryDesc
from .memory.errors import DeviceError, Error, InvalidArguments, OutOfMemory, Unimplemented
from .memory.storage import Memory
from .primitives.descriptors.attributes import Attr, PostOp, Scale
from .primitives.descriptors.operations import (
    Binary,
    Concat,
    Eltwise,
    EltwiseBackward,
    Normalization,
    Reduction,
    Reorder,
    Scan,
    Select,
    Softmax,
    Sum,
)
from .primitives.descriptors.spatial import Pooling, Resampling
from .public import publish as _publish

if TYPE_CHECKING:
    from .functions.bucket import Bucket
    from .fuse.function import fuse
    from .fuse.vjp import vjp
    from .graphs.custom import CustomKernel
    from .graphs.graph import Graph
    from .jit.function import jit
    from .primitives.descriptors.backward import Backward

__version__ = "0.1.0"
__all__ = [
    "Attr",
    "Backward",
    "Binary",
    "Bucket",
    "Concat",
    "CustomKernel",
    "DeviceError",
    "Eltwise",
    "EltwiseBackward",
    "Engine",
    "EngineFactory",
    "Error",
    "Graph",
    "Implementation",
    "InvalidArguments",
    "Memory",
    "MemoryDesc",
    "Normalization",
    "OutOfMemory",
    "Pooling",
    "PostOp",
    "Reduction",
    "Reorder",
    "Resampling",
    "Scale",
    "Scan",
    "Select",
    "Softmax",
    "Sum",
    "Unimplemented",
    "batch_norm",
    "binary",
    "concat",
    "dequantize",
    "dropout",
    "eltwise",
    "eltwise_backward",
    "engine",
    "engine_factory",
    "explain",
    "fuse",
    "get_num_threads",
    "group_norm",
    "jit",
    "layer_norm",
    "pool",
    "quantize",
    "quantize_dynamic",
    "reduce",
    "register_engine_factory",
    "reorder",
    "resample",
    "rms_norm",
    "rolling",
    "scan",
    "scatter",
    "select",
    "set_num_threads",
    "softmax",
    "sum",
    "take",
    "vjp",
]

# The front ends that are imported on first use, with the module of each.
_DEFERRED = {
    "Backward": ".primitives.descriptors.backward",
    "Bucket": ".functions.bucket",
    "CustomKernel": ".graphs.custom",
    "Graph": ".graphs.graph",
    "fuse": ".fuse.function",
    "jit": ".jit.function",
    "vjp": ".fuse.vjp",
}
_publish(__name__, [globals()[name] for name in __all__ if name not in _DEFERRED])

if not TYPE_CHECKING:
    # The first import of a subpackage binds its name here, which would hide the functions `fuse` and `jit`.
    # So the two packages, which are empty, are imported at once, and their names are unbound again.
    for _name in ("fuse", "jit"):
        _importlib.import_module(f".{_name}", __name__)
        globals().pop(_name, None)

    def __getattr__(name):
        if name not in _DEFERRED:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(_importlib.import_module(_DEFERRED[name], __name__), name)
        _publish(__name__, [value])
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*globals(), *_DEFERRED} - {"TYPE_CHECKING"})

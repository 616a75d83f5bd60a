"""Tensor primitives that turn any layout, type and chain of operations into one pass over memory."""

from .engines.cpu.runtime.threads import get_num_threads, set_num_threads
from .engines.engine import Engine, Implementation, explain
from .engines.factories import EngineFactory, engine, engine_factory, register_engine_factory
from .functions.bucket import Bucket
from .functions.elementwise import binary, concat, eltwise, eltwise_backward, reorder, select, sum
from .functions.lookups import take
from .functions.quantization import dequantize, quantize, quantize_dynamic
from .functions.reductions import layer_norm, reduce, rms_norm, softmax
from .fuse.function import fuse
from .graphs.custom import CustomKernel
from .graphs.graph import Graph
from .jit.function import jit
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
    Select,
    Softmax,
    Sum,
)
from .public import publish as _publish

__version__ = "0.1.0"
__all__ = [
    "Attr",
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
    "PostOp",
    "Reduction",
    "Reorder",
    "Scale",
    "Select",
    "Softmax",
    "Sum",
    "Unimplemented",
    "binary",
    "concat",
    "dequantize",
    "eltwise",
    "eltwise_backward",
    "engine",
    "engine_factory",
    "explain",
    "fuse",
    "get_num_threads",
    "jit",
    "layer_norm",
    "quantize",
    "quantize_dynamic",
    "reduce",
    "register_engine_factory",
    "reorder",
    "rms_norm",
    "select",
    "set_num_threads",
    "softmax",
    "sum",
    "take",
]

_publish(__name__, [globals()[name] for name in __all__])

"""PyTorch's tensors and streams."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..desc import MemoryDesc, placed, retyped
from ..dlpack import HOST, Device
from ..dtypes import U8, data_type
from ..errors import InvalidArguments, OutOfMemory, TracerActive, Unimplemented
from ..symbolic import later
from ..system import ask_for_huge_pages
from . import torch_internals
from .adapter import Adapter, Allocator, CallerStream, Inspected
from .torch_internals import IN_A_DUAL_LEVEL

LARGE_BYTES = 4 << 20


class TorchAdapter(Adapter):
    inline_before = f"""
        recorded = dispatch_modes() or has_override(v#) or is_tracing() or {IN_A_DUAL_LEVEL}"""
    inline = """
        if v#.dtype is not dtype# or not (on_cpu# and v#.is_cpu or v#.device == device#): return None
        if v#.is_neg() or v#.requires_grad and is_grad_enabled(): return None
        if recorded: refuse_recording(v#)
        shape#, strides#, w#, storage# = v#.shape, v#.stride(), v#.data_ptr(), v#.untyped_storage()"""
    inline_claim = "increment_version(v#)"
    inline_after = """
        start = storage#.data_ptr()
        if high# and (not start or w# - start + high# > storage#.nbytes()): return None"""

    def __init__(self) -> None:
        self.torch = torch = sys.modules["torch"]
        self._forward_ad = torch.autograd.forward_ad
        # No public call tells of modes. Without any, as is usual, these spare a call the slower questions.
        self._dispatch_modes = torch_internals.count_dispatch_modes
        self._has_override = torch.overrides.has_torch_function_unary
        self._is_tracing = torch_internals.is_jit_tracing
        self._queues: dict[int, CallerStream] = {}

    def inline_names(self, kind: Any) -> dict[str, Any]:
        return {
            "dtype#": kind[0],
            "device#": kind[1],
            "on_cpu#": kind[1].type == "cpu",
            "dispatch_modes": self._dispatch_modes,
            "has_override": self._has_override,
            "is_tracing": self._is_tracing,
            "forward_ad": self._forward_ad,
            "refuse_recording": self._refuse_recording,
            "is_grad_enabled": self.torch.is_grad_enabled,
            "increment_version": self.torch.autograd.graph.increment_version,
        }

    def inspect(self, array: Any) -> Inspected:
        self._refuse_recording(array)
        return self._inspect(array)

    def inspector(self, array: Any) -> Callable[[Any], Inspected]:
        recorded = self._dispatch_modes() or self._has_override(array) or self._is_tracing()
        return (
            self.inspect
            if recorded or torch_internals.is_in_a_dual_level(self._forward_ad)
            else self._inspect
        )

    def _inspect(self, array: Any) -> Inspected:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise InvalidArguments(
                "the tensor needs a gradient, which Tilewise would not record; "
                "detach() it, call under torch.no_grad(), or write it in PyTorch under tw.jit"
            )
        try:
            storage = array.untyped_storage()
            shape, strides, dtype, address = array.shape, array.stride(), array.dtype, array.data_ptr()
            start = storage.data_ptr()
        except (RuntimeError, ValueError):
            start = 0
        if not start or array.is_neg():
            return self._unusual(array)
        reach = array.nbytes if array.is_contiguous() else _reach(shape, strides, dtype)
        if address - start + reach > storage.nbytes():
            raise InvalidArguments(f"the tensor reaches past its storage, which has {storage.nbytes()} bytes")
        return (dtype, array.device), shape, strides, address, array

    def _unusual(self, array: Any) -> Inspected:
        """`inspect`, for a tensor whose stored bytes are missing or are not its values."""
        if array.layout is not self.torch.strided or array.is_nested:
            raise InvalidArguments("sparse, nested and opaque tensors are not supported; make it dense first")
        if self.torch.nn.parameter.is_lazy(array):
            raise InvalidArguments("the tensor has no storage, as its lazy module has not yet run")
        if not array.numel():
            return (array.dtype, array.device), array.shape, array.stride(), 0, array
        if array.is_neg() or torch_internals.is_zero_tensor(array):
            found = self.inspect(array.clone())
            return (*found[:4], _Resolved(found[4]))
        raise InvalidArguments(f"the {type(array).__name__} has no storage of its own (on {array.device})")

    def _refuse_recording(self, tensor: Any) -> None:
        """A kernel on raw addresses would be missing from a trace, and would drop a tangent."""
        if self._dispatch_modes() or self._has_override(tensor):
            keys = torch_internals.DispatchModeKey
            if torch_internals.dispatch_mode(keys.FAKE) or torch_internals.dispatch_mode(keys.FUNCTIONAL):
                raise TracerActive("PyTorch is using fake or functional tensors, which have no data")
            tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
            if tracing and tracing.get_proxy_mode():
                raise TracerActive("make_fx or torch.export is tracing, and would not record this call")
        if self._is_tracing():
            raise Unimplemented("torch.jit.trace is tracing, and would not record this call")
        if (
            torch_internals.is_in_a_dual_level(self._forward_ad)
            and self._forward_ad.unpack_dual(tensor).tangent is not None
        ):
            raise InvalidArguments("the tensor has a forward-mode gradient, which Tilewise would drop")

    def describe(self, kind: Any, shape: Sequence[int], strides: Sequence[int]) -> tuple[MemoryDesc, Any]:
        dtype, device = kind
        if device.type not in ("cpu", "cuda"):
            raise InvalidArguments(f"no engine runs on PyTorch's device {device}")
        if device.type == "cuda" and self.torch.version.hip:
            raise InvalidArguments("the tensor is on a ROCm device, for which there is no engine")
        place, own = HOST if device.type == "cpu" else ("cuda", device.index), data_type(dtype)
        desc = placed(shape, U8 if own.is_packed else own, [stride * dtype.itemsize for stride in strides])
        if not own.is_packed:
            return desc, place
        if dtype is self.torch.float4_e2m1fn_x2 and (halves := retyped(desc, own)):
            return halves, place
        raise InvalidArguments(
            f"a {dtype} tensor gives its logical shape only as pairs along a contiguous last axis; wrap "
            "tensor.view(torch.uint8) with engine.create_memory(desc, ...)"
        )

    def claim(self, holder: Any) -> None:
        if type(holder) is _Resolved:
            raise InvalidArguments(
                "the tensor is a lazily negated view or a lazy zero, which cannot be written"
            )
        self.torch.autograd.graph.increment_version(holder)  # so that autograd notices a saved one changing

    def retain(self, holder: Any) -> Any:
        if type(holder) is _Resolved:
            raise InvalidArguments(
                "a lazily negated view or a lazy zero has no bytes to share; clone() the tensor first"
            )
        return holder.detach()  # an alias, which keeps the storage even after `tensor.data = other`

    def lease(self, holder: Any) -> Any:
        if not holder.numel():
            return None
        storage = holder.untyped_storage()
        start, reach = storage.data_ptr(), _reach(holder.shape, holder.stride(), holder.dtype)
        return storage.data_ptr, start, storage.nbytes, holder.data_ptr() - start + reach, holder

    def verify(self, leases: Sequence[Any]) -> None:
        tensor = leases[0][-1]
        if self._dispatch_modes() or self._has_override(tensor) or self._is_tracing():
            self._refuse_recording(tensor)
        for address, start, nbytes, needed, _ in leases:
            if address() != start or nbytes() < needed:
                raise InvalidArguments(
                    "the storage of a borrowed PyTorch tensor has moved or shrunk; attach or bind it again"
                )

    def allocator(self, desc: MemoryDesc, device: Device) -> Allocator:
        where = self.torch.device("cpu") if device == HOST else self.torch.device(*device)
        dtype = getattr(self.torch, desc.dtype.long_name)
        return later(functools.partial, self._empty, desc.shape, desc.strides, dtype, where)

    def _empty(self, shape: Any, strides: Any, dtype: Any, device: Any) -> tuple[Any, int]:
        try:
            tensor = self.torch.empty_strided(shape, strides, dtype=dtype, device=device)
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
            raise OutOfMemory(str(error)) from None
        try:
            address = tensor.data_ptr()
        except RuntimeError:
            address = 0
        if not address and tensor.numel():
            raise Unimplemented("a transform or a mode of PyTorch gives new tensors no storage")
        if tensor.nbytes >= LARGE_BYTES and tensor.is_cpu:
            ask_for_huge_pages(address, tensor.nbytes)
        return tensor, address

    def current_stream(self, index: int, holder: Any = None) -> CallerStream:
        # The public torch.cuda.current_stream() takes as long as a whole launch.
        handle = torch_internals.current_raw_stream(index)
        return self._queues.get(handle) or self._queue(self.torch.cuda.current_stream(index))

    def as_stream(self, stream: Any, index: int) -> CallerStream | None:
        if not isinstance(stream, self.torch.Stream):
            return None
        if stream.device != self.torch.device("cuda", index):
            raise InvalidArguments(f"the stream is on {stream.device}, not on cuda:{index}")
        fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return self._queue(self.torch.cuda.Stream(**fields))

    def _queue(self, stream: Any) -> CallerStream:
        """PyTorch never destroys its own streams. The id of an external one is its handle."""
        handle = stream.cuda_stream
        if handle and stream.stream_id == handle:
            return CallerStream(handle, False)
        return self._queues.setdefault(handle, CallerStream(handle))


@functools.lru_cache(maxsize=256)
def _reach(shape: Any, strides: Any, dtype: Any) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    return 0 if 0 in shape else (sum(map(operator.mul, shape, strides)) - sum(strides) + 1) * dtype.itemsize


class _Resolved:
    """Holds the copy of a tensor with a lazy flag."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

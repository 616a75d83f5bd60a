"""The adapter for PyTorch's tensors and streams.

A kernel works on raw addresses, where PyTorch cannot see it. So this adapter refuses a tensor if a gradient
or a trace would silently miss the call, or if its storage does not hold its values.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..desc import MemoryDesc, desc_from_byte_strides, retyped
from ..dlpack import HOST, Device
from ..dtypes import U8, data_type
from ..errors import GradientNeeded, InvalidArguments, OutOfMemory, TracerActive, Unimplemented
from ..symbolic import call_on_replay
from ..system import ask_for_huge_pages
from . import torch_internals
from .adapter import Adapter, Allocator, ArrayKind, CallerStream, ForeignArray, Holder, Inspected
from .torch_internals import IN_A_DUAL_LEVEL

LARGE_BYTES = 4 << 20  # the smallest result on the host that asks for huge pages


class TorchAdapter(Adapter):
    """The adapter for PyTorch's tensors, whose kind is their dtype and their device."""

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
        # These quickly tell that no mode or tracer is active, as is usual, which spares a call the slower
        # checks of `_refuse_recording`. No public function tells of dispatch modes.
        self._dispatch_modes = torch_internals.count_dispatch_modes
        self._has_override = torch.overrides.has_torch_function_unary
        self._is_tracing = torch_internals.is_jit_tracing
        self._streams: dict[int, CallerStream] = {}  # PyTorch's own streams, by handle

    def inline_names(self, kind: ArrayKind) -> dict[str, object]:
        dtype, device = kind
        return {
            "dtype#": dtype,
            "device#": device,
            "on_cpu#": device.type == "cpu",
            "dispatch_modes": self._dispatch_modes,
            "has_override": self._has_override,
            "is_tracing": self._is_tracing,
            "forward_ad": self._forward_ad,
            "refuse_recording": self._refuse_recording,
            "is_grad_enabled": self.torch.is_grad_enabled,
            "increment_version": self.torch.autograd.graph.increment_version,
        }

    def inspect(self, array: ForeignArray) -> Inspected:
        self._refuse_recording(array)
        return self._inspect(array)

    def inspector(self, array: ForeignArray) -> Callable[[Any], Inspected]:
        recorded = self._dispatch_modes() or self._has_override(array) or self._is_tracing()
        if recorded or torch_internals.is_in_a_dual_level(self._forward_ad):
            return self.inspect
        return self._inspect

    def _inspect(self, array: ForeignArray) -> Inspected:
        """Do as `inspect` does, when it is known that nothing is recording the call."""
        if array.requires_grad and self.torch.is_grad_enabled():
            raise GradientNeeded(
                "the tensor needs a gradient, which is recorded only if it is passed to an array function "
                "or a fused function, beside only tensors and numbers, and nothing is written; "
                "detach() it, or call under torch.no_grad()"
            )
        try:
            storage = array.untyped_storage()
            shape, strides, dtype, address = array.shape, array.stride(), array.dtype, array.data_ptr()
            start = storage.data_ptr()
        except (RuntimeError, ValueError):
            start = 0
        if not start or array.is_neg():
            return self._inspect_unusual(array)
        reach = array.nbytes if array.is_contiguous() else _byte_span(shape, strides, dtype)
        if address - start + reach > storage.nbytes():
            raise InvalidArguments(f"the tensor reaches past its storage, which has {storage.nbytes()} bytes")
        return (dtype, array.device), shape, strides, address, array

    def _inspect_unusual(self, array: ForeignArray) -> Inspected:
        """Do as `inspect` does, for a tensor whose stored bytes are missing or are not its values."""
        if array.layout is not self.torch.strided or array.is_nested:
            raise InvalidArguments("sparse, nested and opaque tensors are not supported; make it dense first")
        if self.torch.nn.parameter.is_lazy(array):
            raise InvalidArguments("the tensor has no storage, as its lazy module has not yet run")
        if not array.numel():
            return (array.dtype, array.device), array.shape, array.stride(), 0, array
        if array.is_neg() or torch_internals.is_zero_tensor(array):
            kind, shape, strides, address, clone = self.inspect(array.clone())
            return kind, shape, strides, address, _MaterializedCopy(clone)
        raise InvalidArguments(f"the {type(array).__name__} has no storage of its own (on {array.device})")

    def _refuse_recording(self, tensor: ForeignArray) -> None:
        """Raise if a kernel would be missing from a trace, or would drop a forward-mode gradient."""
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

    def describe(
        self, kind: ArrayKind, shape: Sequence[int], strides: Sequence[int]
    ) -> tuple[MemoryDesc, Any]:
        dtype, device = kind
        if device.type not in ("cpu", "cuda"):
            raise InvalidArguments(f"no engine runs on PyTorch's device {device}")
        if device.type == "cuda" and self.torch.version.hip:
            raise InvalidArguments("the tensor is on a ROCm device, for which there is no engine")
        location = HOST if device.type == "cpu" else ("cuda", device.index)
        element_type = data_type(dtype)
        strides = [stride * dtype.itemsize for stride in strides]
        if not element_type.is_packed:
            return desc_from_byte_strides(shape, element_type, strides), location
        pairs = desc_from_byte_strides(shape, U8, strides)  # each of PyTorch's elements is a byte
        if dtype is self.torch.float4_e2m1fn_x2 and (desc := retyped(pairs, element_type)):
            return desc, location
        raise InvalidArguments(
            f"a {dtype} tensor gives its logical shape only as pairs along a contiguous last axis; wrap "
            "tensor.view(torch.uint8) with engine.create_memory(desc, ...)"
        )

    def claim(self, holder: Holder) -> None:
        if type(holder) is _MaterializedCopy:
            raise InvalidArguments(
                "the tensor is a lazily negated view or a lazy zero, which cannot be written"
            )
        self.torch.autograd.graph.increment_version(holder)  # so that autograd notices a saved one changing

    def retain(self, holder: Holder) -> Holder:
        if type(holder) is _MaterializedCopy:
            raise InvalidArguments(
                "a lazily negated view or a lazy zero has no bytes to share; clone() the tensor first"
            )
        return holder.detach()  # an alias, which keeps the storage even after `tensor.data = other`

    def lease(self, holder: Holder) -> Any:
        if not holder.numel():
            return None
        storage = holder.untyped_storage()
        start = storage.data_ptr()
        needed = holder.data_ptr() - start + _byte_span(holder.shape, holder.stride(), holder.dtype)
        # A flat tuple with bound methods, as `verify` runs on every call. It names the fields.
        return storage.data_ptr, start, storage.nbytes, needed, holder

    def verify(self, leases: Sequence[Any]) -> None:
        tensor = leases[0][-1]
        if self._dispatch_modes() or self._has_override(tensor) or self._is_tracing():
            self._refuse_recording(tensor)
        for current_start, start, current_nbytes, needed, _ in leases:
            if current_start() != start or current_nbytes() < needed:
                raise InvalidArguments(
                    "the storage of a borrowed PyTorch tensor has moved or shrunk; attach or bind it again"
                )

    def allocator(self, desc: MemoryDesc, device: Device) -> Allocator:
        where = self.torch.device("cpu") if device == HOST else self.torch.device(*device)
        dtype = getattr(self.torch, desc.dtype.long_name)
        return call_on_replay(functools.partial, self._empty, desc.shape, desc.strides, dtype, where)

    def _empty(
        self, shape: Sequence[int], strides: Sequence[int], dtype: object, device: object
    ) -> tuple[ForeignArray, int]:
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

    def current_stream(self, index: int, holder: Holder = None) -> CallerStream:
        # The public torch.cuda.current_stream() takes as long as a whole launch.
        handle = torch_internals.current_raw_stream(index)
        return self._streams.get(handle) or self._caller_stream(self.torch.cuda.current_stream(index))

    def as_stream(self, stream: Any, index: int) -> CallerStream | None:
        if not isinstance(stream, self.torch.Stream):
            return None
        if stream.device != self.torch.device("cuda", index):
            raise InvalidArguments(f"the stream is on {stream.device}, not on cuda:{index}")
        fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return self._caller_stream(self.torch.cuda.Stream(**fields))

    def _caller_stream(self, stream: Any) -> CallerStream:
        # PyTorch never destroys its own streams, so those last. The id of an external one is its handle.
        handle = stream.cuda_stream
        if handle and stream.stream_id == handle:
            return CallerStream(handle, False)
        return self._streams.setdefault(handle, CallerStream(handle))


@functools.lru_cache(maxsize=256)
def _byte_span(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    if 0 in shape:
        return 0
    last_element = sum(map(operator.mul, shape, strides)) - sum(strides)
    return (last_element + 1) * dtype.itemsize


class _MaterializedCopy:
    """The holder of a lazily negated view or a lazy zero: a copy of it whose bytes are its values."""

    def __init__(self, tensor: ForeignArray) -> None:
        self.tensor = tensor

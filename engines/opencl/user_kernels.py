"""The runtime for a user's own kernels in OpenCL C, and the 2-D images that those may take.

Only a user's kernels work on images. To fill one, a tensor is reordered into a *staging* buffer that has the
bytes of the image, which the driver then copies. Reading an image goes the other way.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from ...memory.checks import integers
from ...memory.desc import MemoryDesc
from ...memory.dtypes import F16, F32, S8, S16, S32, U8, U16, U32, DataType, data_type
from ...memory.errors import InvalidArguments, Unimplemented
from ...memory.storage import Buffer, Memory
from ...primitives.descriptors.operations import Reorder
from ..calls.arguments import Arguments
from ..calls.compiled import CompiledCall
from ..executable import Executable
from ..gpu.user_kernels import (
    IMAGE,
    OPAQUE,
    POINTER,
    BuiltKernel,
    KernelRuntime,
    PointerArgument,
    UserKernel,
    WorkRange,
)
from ..streams import Stream
from ..transfer import transfer_for
from .driver import translating_errors
from .launch import KernelInstances, build_program

_STRUCT_FORMATS = {
    "char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I",
    "long": "q", "ulong": "Q", "float": "f", "double": "d",
}  # fmt: skip
_CHANNEL_TYPES = {
    F32: "FLOAT", F16: "HALF_FLOAT", S8: "SIGNED_INT8", S16: "SIGNED_INT16", S32: "SIGNED_INT32",
    U8: "UNSIGNED_INT8", U16: "UNSIGNED_INT16", U32: "UNSIGNED_INT32",
}  # fmt: skip
_NHWC4 = "acdB4b"  # NHWC, with the channels padded to a multiple of four


def _parameter_kind(type_name: str) -> str:
    """Return the kind of a kernel's parameter from the name that the driver gives its type."""
    type_name = type_name.replace("unsigned ", "u").rstrip("\0")
    if "*" in type_name:
        return POINTER
    if "image2d" in type_name:
        return IMAGE
    return _STRUCT_FORMATS.get(type_name, OPAQUE)


@dataclass(frozen=True)
class Image:
    """An image is a 2-D grid of pixels with four channels each. `handle` is the pyopencl Image."""

    engine: Any
    width: int
    height: int
    dtype: DataType
    handle: Any


class _StagingCall(CompiledCall):
    """A staging call reorders between a user's tensor, which may be on the host, and a staging buffer."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine = engine

    def operand_name(self, head: Any, count: int, index: int) -> str:
        return "src"

    def build(self, head: Any, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        op = Reorder(*terms)
        transfer = transfer_for(op, arguments, devices, self._engine)
        return transfer or arguments.engine(devices, self._engine).implement(op)


class OpenClRuntime(KernelRuntime):
    """The runtime of an OpenCL engine compiles OpenCL C, and has 2-D images too.

    `queue` is the pyopencl CommandQueue of the engine's default stream.
    """

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._staging_call = _StagingCall(engine)
        self.queue = engine.stream.handle
        device = engine.device
        self.max_work_group_size = device.max_work_group_size
        self.max_work_item_sizes = device.max_work_item_sizes
        self.max_image_width, self.max_image_height = device.image2d_max_width, device.image2d_max_height

    @property
    def image_pitch_alignment(self) -> int:
        """The alignment in pixels of the rows of an image over a buffer; 0 if the device has none such."""
        try:
            return self.engine.device.get_info(cl.device_info.IMAGE_PITCH_ALIGNMENT)
        except cl.Error:
            return 0

    @property
    def pool_bytes(self) -> int:
        """The bytes that the engine's pool has taken from the device, whether they are in use or not."""
        return self.engine.pool.managed_bytes

    def create_image(self, width: int, height: int, dtype: Any = "f32") -> Image:
        """Return a new image, whose channels are f32, f16, or an integer type of up to 32 bits."""
        width, height = integers((width, height), "an image's width and height")
        dtype = data_type(dtype)
        if not self.engine.device.image_support or dtype not in _CHANNEL_TYPES:
            raise Unimplemented(f"{self.engine.name} has no images of type {dtype}")
        if not (0 < width <= self.max_image_width and 0 < height <= self.max_image_height):
            limit = f"{self.max_image_width} x {self.max_image_height}"
            raise InvalidArguments(
                f"an image of {width} x {height} is empty or too large; the limit is {limit}"
            )
        pixel_format = cl.ImageFormat(cl.channel_order.RGBA, getattr(cl.channel_type, _CHANNEL_TYPES[dtype]))
        with translating_errors():
            handle = cl.create_image(
                self.engine.context, cl.mem_flags.READ_WRITE, pixel_format, shape=(width, height)
            )
        return Image(self.engine, width, height, dtype, handle)

    def create_tensor_image(self, shape: Any, dtype: Any = "f32") -> Image:
        """Return an image for a tensor of shape (n, c, h, w) in NHWC4: w * ceil(c / 4) wide, n * h high."""
        n, c, h, w = MemoryDesc(shape, dtype, _NHWC4).padded_shape
        return self.create_image(w * c // 4, n * h, dtype)

    def write_image(self, image: Image, src: Any, stream: Any = None) -> None:
        """Fill `image` from pixels of shape (height, width, 4), or from a tensor of shape (n, c, h, w)."""
        stream, staging = self._allocate_staging(image, src, stream)
        self._reorder(src, staging, stream)
        with translating_errors():
            region = {"offset": 0, "origin": (0, 0), "region": (image.width, image.height)}
            cl.enqueue_copy(stream.handle, image.handle, staging.handle, **region)

    def read_image(self, image: Image, out: Any = None, stream: Any = None) -> Any:
        """Copy `image` to `out`, shaped as for `write_image`, or else to a new NumPy array of pixels."""
        if out is None:
            out = np.empty((self._checked_image(image).height, image.width, 4), image.dtype.numpy)
        stream, staging = self._allocate_staging(image, out, stream)
        with translating_errors():
            region = {"offset": 0, "origin": (0, 0), "region": (image.width, image.height)}
            cl.enqueue_copy(stream.handle, staging.handle, image.handle, **region)
        self._reorder(staging, out, stream)
        return out

    def _checked_image(self, image: object) -> Image:
        if not isinstance(image, Image) or image.engine is not self.engine:
            raise InvalidArguments(f"expected an image of {self.engine!r}, not {image!r:.60}")
        return image

    def _allocate_staging(self, image: Image, tensor: object, stream: Any) -> tuple[Stream, Memory]:
        """Return the stream to use, and a staging buffer with the tensor's shape and the image's bytes."""
        image = self._checked_image(image)
        shape = tuple(getattr(tensor, "shape", ()))
        if len(shape) == 4:
            desc = MemoryDesc(shape, image.dtype, _NHWC4)
            n, c, h, w = desc.padded_shape
            pixel_shape: tuple[int, ...] = (n * h, w * c // 4, 4)
        else:
            desc = MemoryDesc(shape, image.dtype)
            pixel_shape = shape
        if pixel_shape != (image.height, image.width, 4):
            raise InvalidArguments(
                f"shape {shape} does not fill an image {image.width} wide and {image.height} high"
            )
        stream = self.engine.stream if stream is None else self.engine.as_stream(stream)
        return stream, Memory(desc, self.engine, self.engine.allocate(desc.nbytes, stream))

    def _reorder(self, src: Any, dst: Any, stream: Any) -> None:
        self._staging_call.run_general_path(None, [src], [dst], stream)

    def convert(self, kind: str, value: Any) -> Any:
        return self._checked_image(value).handle if kind == IMAGE else super().convert(kind, value)

    def _build(
        self, source: str, source_name: str, kernel_name: str, options: tuple[str, ...]
    ) -> BuiltKernel | None:
        flags = [*options, "-cl-kernel-arg-info"]
        program = build_program(self.engine, source, flags, f"the source {source_name!r}")
        if kernel_name not in program.kernel_names.split(";"):
            return None
        instances = KernelInstances(program, kernel_name)
        kernel = instances.first
        type_names = [kernel.get_arg_info(n, cl.kernel_arg_info.TYPE_NAME) for n in range(kernel.num_args)]
        return BuiltKernel(instances, list(map(_parameter_kind, type_names)), instances.max_group_size)

    @translating_errors()
    def _launch(
        self,
        kernel: UserKernel,
        args: list[Any],
        global_range: WorkRange,
        local_range: WorkRange | None,
        stream: Stream,
    ) -> None:
        values = [self._buffer_from(arg.address) if isinstance(arg, PointerArgument) else arg for arg in args]
        kernel.native.enqueue([(global_range, local_range, values)], stream)

    def _buffer_from(self, address: int) -> Any:
        """Return a pyopencl buffer that starts at `address`: a whole one, or else a sub-buffer."""
        native, offset = self.engine.locate(address)
        alignment = self.engine.device.mem_base_addr_align // 8
        if offset % alignment:
            raise InvalidArguments(
                f"a kernel's memory must start a multiple of {alignment} bytes into its buffer"
            )
        if not offset:
            return native
        return cl.Buffer.from_int_ptr(native.int_ptr).get_sub_region(offset, native.size - offset)

    @translating_errors()
    def _map(self, buffer: Buffer, nbytes: int) -> np.ndarray[Any, Any]:
        for mark in buffer.usage.last_marks():
            mark.stream.synchronize()
        native, offset = self.engine.locate(buffer.address)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self.queue, native, flags, offset, (nbytes,), np.uint8)[0]

    @translating_errors()
    def _unmap(self, buffer: Buffer, raw: Any) -> None:
        raw.base.release(self.queue).wait()

"""Users' kernels in OpenCL C, and 2-D images."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from ...memory.desc import MemoryDesc, integers
from ...memory.dtypes import F16, F32, S8, S16, S32, U8, U16, U32, DataType, data_type
from ...memory.errors import InvalidArguments, Unimplemented
from ...memory.storage import Buffer, Memory
from ...primitives.descriptors.operations import Reorder
from ..calls.arguments import Arguments
from ..calls.compiled import CompiledCall
from ..executable import Executable
from ..gpu.user_kernels import IMAGE, OPAQUE, POINTER, KernelRuntime, UserKernel
from ..transfer import across_engines
from .driver import translated
from .launch import Kernels, build

_FORMATS = dict(
    zip(
        ["char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "float", "double"],
        "bBhHiIqQfd",
        strict=True,
    )
)
_CHANNELS = {
    F32: "FLOAT", F16: "HALF_FLOAT", S8: "SIGNED_INT8", S16: "SIGNED_INT16", S32: "SIGNED_INT32",
    U8: "UNSIGNED_INT8", U16: "UNSIGNED_INT16", U32: "UNSIGNED_INT32",
}  # fmt: skip
_NHWC4 = "acdB4b"


@dataclass(frozen=True)
class Image:
    """A 2-D image with four channels a pixel. `handle` is the pyopencl Image."""

    engine: Any
    width: int
    height: int
    dtype: DataType
    handle: Any


class _StagingCall(CompiledCall):
    """The reorder between a user's tensor and the memory that has an image's bytes."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine = engine

    def operand_name(self, head: Any, count: int, index: int) -> str:
        return "src"

    def build(self, head: Any, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        op = Reorder(*terms)
        transfer = across_engines(op, arguments, devices, self._engine)
        return transfer or arguments.engine(devices, self._engine).implement(op)


class OpenClRuntime(KernelRuntime):
    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._staging_call = _StagingCall(engine)
        device, self.queue = engine.device, engine.stream.handle
        self.max_work_group_size, self.max_work_item_sizes = (
            device.max_work_group_size,
            device.max_work_item_sizes,
        )
        self.max_image_width, self.max_image_height = device.image2d_max_width, device.image2d_max_height

    @property
    def image_pitch_alignment(self) -> int:
        """In pixels, for an image over a buffer; 0 if the device has none."""
        try:
            return self.engine.device.get_info(cl.device_info.IMAGE_PITCH_ALIGNMENT)
        except cl.Error:
            return 0

    @property
    def pool_bytes(self) -> int:
        """What the pool has taken from the device, in use or not."""
        return self.engine.pool.managed_bytes

    def create_image(self, width: int, height: int, dtype: Any = "f32") -> Image:
        (width, height), dtype = integers((width, height), "an image's width and height"), data_type(dtype)
        if not self.engine.device.image_support or dtype not in _CHANNELS:
            raise Unimplemented(f"{self.engine.name} has no images of type {dtype}")
        if not (0 < width <= self.max_image_width and 0 < height <= self.max_image_height):
            limit = f"{self.max_image_width} x {self.max_image_height}"
            raise InvalidArguments(
                f"an image of {width} x {height} is empty or too large; the limit is {limit}"
            )
        form = cl.ImageFormat(cl.channel_order.RGBA, getattr(cl.channel_type, _CHANNELS[dtype]))
        with translated():
            handle = cl.create_image(
                self.engine.context, cl.mem_flags.READ_WRITE, form, shape=(width, height)
            )
        return Image(self.engine, width, height, dtype, handle)

    def create_tensor_image(self, shape: Any, dtype: Any = "f32") -> Image:
        """The image for a tensor of shape (n, c, h, w) in NHWC4: w * ceil(c / 4) wide and n * h high."""
        n, c, h, w = MemoryDesc(shape, dtype, _NHWC4).padded_shape
        return self.create_image(w * c // 4, n * h, dtype)

    def write_image(self, image: Image, src: Any, stream: Any = None) -> None:
        """Fill `image` from pixels of shape (height, width, 4), or from a tensor of shape (n, c, h, w)."""
        stream, staging = self._staging(image, src, stream)
        self._reorder(src, staging, stream)
        with translated():
            region = {"offset": 0, "origin": (0, 0), "region": (image.width, image.height)}
            cl.enqueue_copy(stream.handle, image.handle, staging.handle, **region)

    def read_image(self, image: Image, out: Any = None, stream: Any = None) -> Any:
        """Copy `image` to `out`, shaped as for `write_image`, or else to a new NumPy array of pixels."""
        out = np.empty((self._image(image).height, image.width, 4), image.dtype.numpy) if out is None else out
        stream, staging = self._staging(image, out, stream)
        with translated():
            region = {"offset": 0, "origin": (0, 0), "region": (image.width, image.height)}
            cl.enqueue_copy(stream.handle, staging.handle, image.handle, **region)
        self._reorder(staging, out, stream)
        return out

    def _image(self, image: Any) -> Image:
        if not isinstance(image, Image) or image.engine is not self.engine:
            raise InvalidArguments(f"expected an image of {self.engine!r}, not {image!r:.60}")
        return image

    def _staging(self, image: Image, tensor: Any, stream: Any) -> tuple[Any, Memory]:
        """Memory of the tensor's shape whose bytes are the image's."""
        image, shape = self._image(image), tuple(getattr(tensor, "shape", ()))
        desc = MemoryDesc(shape, image.dtype, _NHWC4 if len(shape) == 4 else None)
        padded = desc.padded_shape
        pixels = (padded[0] * padded[2], padded[3] * padded[1] // 4, 4) if len(shape) == 4 else shape
        if pixels != (image.height, image.width, 4):
            raise InvalidArguments(
                f"shape {shape} does not fill an image {image.width} wide and {image.height} high"
            )
        stream = self.engine.stream if stream is None else self.engine.as_stream(stream)
        return stream, Memory(desc, self.engine, self.engine.allocate(desc.nbytes, stream))

    def _reorder(self, src: Any, dst: Any, stream: Any) -> None:
        self._staging_call.run_generally(None, [src], [dst], stream)

    def convert(self, kind: str, value: Any) -> Any:
        return self._image(value).handle if kind == IMAGE else super().convert(kind, value)

    def _build(self, source: str, source_name: str, kernel_name: str, options: tuple[str, ...]) -> Any:
        program = build(self.engine, source, [*options, "-cl-kernel-arg-info"], f"the source {source_name!r}")
        if kernel_name not in program.kernel_names.split(";"):
            return None
        kernels = Kernels(program, kernel_name)
        kernel = kernels.first
        types = [kernel.get_arg_info(n, cl.kernel_arg_info.TYPE_NAME) for n in range(kernel.num_args)]
        types = [name.replace("unsigned ", "u").rstrip("\0") for name in types]
        kinds = [
            POINTER if "*" in name else IMAGE if "image2d" in name else _FORMATS.get(name, OPAQUE)
            for name in types
        ]
        return kernels, kinds, kernels.max_group

    @translated()
    def _launch(self, kernel: UserKernel, args: list[Any], whole: Any, group: Any, stream: Any) -> None:
        natives = [self._from(arg[1]) if isinstance(arg, tuple) else arg for arg in args]
        kernel.native.queue([(whole, group, natives)], stream)

    def _from(self, address: int) -> Any:
        native, offset = self.engine.locate(address)
        alignment = self.engine.device.mem_base_addr_align // 8
        if offset % alignment:
            raise InvalidArguments(
                f"a kernel's memory must start a multiple of {alignment} bytes into its buffer"
            )
        return (
            cl.Buffer.from_int_ptr(native.int_ptr).get_sub_region(offset, native.size - offset)
            if offset
            else native
        )

    @translated()
    def _map(self, buffer: Buffer, nbytes: int) -> np.ndarray[Any, Any]:
        for mark in buffer.usage.last_marks():
            mark.stream.synchronize()
        (native, offset), flags = self.engine.locate(buffer.address), cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self.queue, native, flags, offset, (nbytes,), np.uint8)[0]

    @translated()
    def _unmap(self, buffer: Buffer, raw: Any) -> None:
        raw.base.release(self.queue).wait()

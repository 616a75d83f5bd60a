"""What users call every day and the core table misses: short axes, odd sizes, and numbers as operands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Function = Callable[..., Any]
Made = tuple[tuple[int, ...], str]  # The shape and type of a random array. Its first extent grows on a GPU.


class Case(NamedTuple):
    name: str
    function: Function  # In NumPy's spelling.
    arguments: tuple[Made | float, ...]
    peers: dict[str, Function]  # Each takes its module, the arguments and then the output.
    dtype: str | None = None
    layout: str | None = None
    share: float = 1  # Of the arguments' bytes, that must be read.
    slack: float = 0  # By how much a result may differ from NumPy's.


HEIGHT, WIDTH, COUNT = 2161, 3839, 12_345_677
BGR, BGRA = (((1, HEIGHT, WIDTH, channels), "u8") for channels in (3, 4))
PLANE, FLOATS = ((1, HEIGHT, WIDTH), "u8"), ((COUNT,), "f32")
NV12 = ((1, (HEIGHT - 1) * 3 // 2, WIDTH - 1), "u8")


def grey(image: Any) -> Any:
    return 0.114 * image[..., 0] + 0.587 * image[..., 1] + 0.299 * image[..., 2]


def nv12_to_rgb(frames: Any) -> Any:
    height = frames.shape[1] * 2 // 3
    y = 1.164 * np.maximum(frames[:, :height] - 16.0, 0)
    u, v = (frames[:, height:, n::2].repeat(2, 1).repeat(2, 2) - 128.0 for n in (0, 1))
    return np.stack([y + 1.596 * v, y - 0.391 * u - 0.813 * v, y + 2.018 * u], -1)


def patches(images: Any) -> Any:
    return images.reshape(-1, 3, 16, 14, 16, 14).transpose(0, 2, 4, 1, 3, 5).reshape(-1, 256, 588)


def _opencv(call: Function) -> dict[str, Function]:
    """It takes one image, not a batch."""
    return {"OpenCV": lambda cv2, *arrays: call(cv2, *(array[0] for array in arrays))}


def _colours(code: str) -> dict[str, Function]:
    return _opencv(lambda cv2, image, out: cv2.cvtColor(image, getattr(cv2, code), out))


def _view(name: str, function: Function, made: Made, share: float = 1) -> Case:
    peers = {"NumPy": lambda numpy, x, out: numpy.copyto(out, function(x))}
    return Case(name, function, (made,), peers, share=share)


def _power(made: Made, y: float) -> Case:
    peers = {
        "NumPy": lambda numpy, x, y, out: numpy.square(x, out) if y == 2 else numpy.power(x, y, out),
        "PyTorch": lambda torch, x, y, out: torch.pow(torch.from_numpy(x), y, out=torch.from_numpy(out)),
    }
    return Case(f"{made[1]} ** {y}", lambda x, y: x**y, (made, y), peers, slack=1e-6 * (made[1] == "f32"))


def _division(dtype: str, count: int, divisor: int) -> Case:
    peers = {"NumPy": lambda numpy, x, y, out: numpy.floor_divide(x, y, out)}
    return Case(f"{dtype} // {divisor:,}", lambda x, y: x // y, (((count,), dtype), divisor), peers)


_TRANSPOSE = _opencv(lambda cv2, image, out: cv2.transpose(image, out))
CASES = (
    Case("u8 BGR to RGB", lambda x: x[..., ::-1], (BGR,), _colours("COLOR_BGR2RGB")),
    Case("u8 drop alpha", lambda x: x[..., :3], (BGRA,), _colours("COLOR_BGRA2BGR")),
    Case("u8 mirror", lambda x: x[:, :, ::-1], (BGR,), _opencv(lambda cv2, x, out: cv2.flip(x, 1, out))),
    Case("u8 swap H and W", lambda x: x.swapaxes(1, 2), (BGR,), _TRANSPOSE),
    _view("u8 crop", lambda x: x[:, 101:-100, 203:-201], BGR, 0.81),
    Case("u8 to grey", grey, (BGR,), _colours("COLOR_BGR2GRAY"), "u8", slack=1),
    Case("NV12 to RGB", nv12_to_rgb, (NV12,), _colours("COLOR_YUV2RGB_NV12"), "u8", slack=1),
    Case(
        "u8 planes into HWC",
        lambda *planes: np.stack(planes, -1),
        (PLANE,) * 3,
        _opencv(lambda cv2, *arrays: cv2.merge(arrays[:3], arrays[3])),
    ),
    _view("f32 every second", lambda x: x[::2], FLOATS),
    _view("s16 one channel of 2", lambda x: x[:, 1], ((COUNT, 2), "s16")),
    _view("u8 one channel of 3", lambda x: x[..., 1], BGR),
    _view("f32 one channel of 4", lambda x: x[:, 2], ((COUNT // 3, 4), "f32")),
    *(_power(FLOATS, y) for y in (2.0, -1, -0.5)),
    _power(((COUNT,), "s32"), 2),
    _division("u8", 2 * COUNT, 3),
    _division("s32", COUNT, 7),
    _division("s64", COUNT // 2, 1_000_000_000),
    Case("u8 odd transpose", lambda x: x.mT, (((1, 5003, 4999), "u8"),), {}),
    Case("bf16 odd transpose", lambda x: x.mT, (((1, 3001, 4099), "bf16"),), {}),
    Case("bf16 bias on 7x7", np.add, (((128, 2048, 7, 7), "bf16"), ((1, 2048, 1, 1), "bf16")), {}),
    Case("bf16 14x14 patches", patches, (((96, 3, 224, 224), "bf16"),), {}),
    Case(
        "f32 concat of widths 3, 5, 1, 7, 13",
        lambda *parts: np.concatenate(parts, 1),
        tuple(((300_007, width), "f32") for width in (3, 5, 1, 7, 13)),
        {},
    ),
    Case("f32 3 channels into nChw16c", np.copy, (((16, 3, 223, 223), "f32"),), {}, layout="nChw16c"),
    Case(
        "f32 to s4, odd rows", lambda x, step: x / step, (((3001, 4099), "f32"), ((4099,), "f32")), {}, "s4"
    ),
    Case("u8 to u4 in Ba8b", np.copy, (((4096, 4104), "u8"),), {}, "u4", "Ba8b"),
)

"""The layers of a convolutional network that memory limits, forward and backward. They name no library."""

from dataclasses import dataclass, replace

from .table import Tensor

SHAPES = {"cache": (4, 64, 14, 14), "large": (32, 64, 112, 112), "gpu": (256, 64, 112, 112)}
LAYOUTS = {"nchw": "abcd", "nhwc": "acdb", "nChw16c": "aBcd16b"}
WINDOW, PADDING, POOL_STRIDES = 3, 1, {"max_pool": 2, "mean_pool": 1}
ZOOM, GROUPS, DROPPED = 2, 32, 0.25
NORMS = ("group_norm", "batch_norm")
TITLES = {
    "max_pool": "max pool 3x3, stride 2",
    "mean_pool": "mean pool 3x3",
    "resample": "linear resample by 2",
    "group_norm": "group norm, 32 groups",
    "batch_norm": "batch norm, training",
    "dropout": "dropout",
}


@dataclass(frozen=True)
class Layer:
    """One row. `src` and `dst` are those of the forward pass, and their gradients are like them."""

    name: str
    op: str  # a key of `TITLES`, or "copy"
    src: Tensor
    dst: Tensor
    is_backward: bool = False

    @property
    def channels(self) -> Tensor:
        """A weight, a bias or a statistic of a batch norm."""
        return Tensor(self.src.shape[1:2], layout="a")

    @property
    def inputs(self) -> dict[str, Tensor]:
        tensors = {"src": self.src}
        if self.op in NORMS:
            tensors |= {"weight": self.channels, "bias": self.channels}
        return tensors | ({"diff_dst": self.dst} if self.is_backward else {})

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The results that are checked."""
        if not self.is_backward:
            return {"dst": self.dst}
        return {f"diff_{name}": tensor for name, tensor in self.inputs.items() if name != "diff_dst"}

    @property
    def nbytes(self) -> int:
        """The least that must move: each large tensor once, and in a backward pass `src` if that matters."""
        reads_src_too = self.is_backward and self.op in ("max_pool", *NORMS)
        return self.src.nbytes * (2 if reads_src_too else 1) + self.dst.nbytes


def copy(size: str) -> Layer:
    """The row whose fastest result is the limit for all others."""
    return Layer("copy f32", "copy", Tensor(SHAPES[size]), Tensor(SHAPES[size]))


def _src_and_dst(op: str, src: Tensor) -> tuple[Tensor, Tensor]:
    batch, channels, *plane = src.shape
    if op in POOL_STRIDES:
        plane = [(extent + 2 * PADDING - WINDOW) // POOL_STRIDES[op] + 1 for extent in plane]
    elif op == "resample":  # A smaller batch makes its result as large as the others' source.
        batch //= ZOOM**2
        src, plane = replace(src, shape=(batch, channels, *plane)), [extent * ZOOM for extent in plane]
    return src, replace(src, shape=(batch, channels, *plane))


def layers(size: str, layouts: tuple[str, ...]) -> list[Layer]:
    """Every layer in each of some layouts, but dropout only in the first."""
    return [
        Layer(
            f"{title}, {'backward' if is_backward else 'forward'}, {layout}",
            op,
            *_src_and_dst(op, Tensor(SHAPES[size], layout=LAYOUTS[layout])),
            is_backward,
        )
        for op, title in TITLES.items()
        for is_backward in (False, True)
        for layout in (layouts[:1] if op == "dropout" else layouts)
    ]

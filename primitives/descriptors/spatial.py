"""The public records of pooling and resampling. They are pickled by the names of their fields."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from ...memory.desc import MemoryDesc
from .. import ops
from ..ops.spatial import Padding, PerAxis, pool_node, resample_node
from .attributes import Attr, checked_tensor
from .operation import Operation


@dataclass(frozen=True, eq=False, repr=False)
class Pooling(Operation):
    """Take the "max" or the "mean" of each window of the last axes, as `tw.pool` does."""

    kind = "pooling"
    _function = ops.pool

    name: str
    src: MemoryDesc
    window: PerAxis
    dst: MemoryDesc | None = None
    attr: Attr | None = None
    _: KW_ONLY
    stride: PerAxis | None = None
    padding: Padding = 0
    dilation: PerAxis = 1
    ceil_mode: bool = False
    count_padding: bool = False

    def __post_init__(self) -> None:
        node = pool_node(
            self.name,
            self.window,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            self.count_padding,
        )
        self._finish_init(src=checked_tensor(self.src, "src"), **node.options)


@dataclass(frozen=True, eq=False, repr=False)
class Resampling(Operation):
    """Give some axes, which are the last ones by default, the extents `size`, as `tw.resample` does."""

    kind = "resampling"
    _function = ops.resample

    src: MemoryDesc
    size: PerAxis
    dst: MemoryDesc | None = None
    attr: Attr | None = None
    _: KW_ONLY
    method: str = "linear"
    antialias: bool = False
    axes: PerAxis | None = None

    def __post_init__(self) -> None:
        node = resample_node(self.size, self.method, self.antialias, self.axes)
        self._finish_init(src=checked_tensor(self.src, "src"), **node.options)

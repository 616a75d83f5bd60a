"""The stand-ins: what the builder of a region holds in place of numbers, arrays and other objects."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ...graphs.symbols import Symbol
from ...memory.dtypes import data_type
from ...memory.errors import Unimplemented
from ...numpy.arraylike import ArrayLike, Operators
from ...primitives import ops
from ...primitives.graph import views
from ...primitives.graph.node import Node, ValueInfo
from ...primitives.graph.pointwise import Pointwise
from . import layouts
from .host import NARROW, Register

ViewChain = tuple[Pointwise, ...]  # the views that lead from a storage to an array


def decline(reason: str) -> NoReturn:
    """End the region before the present step, which Python then runs."""
    raise Unimplemented(reason)


class Opaque:
    """An object that is neither a number nor an array."""

    def __init__(self, register: Register) -> None:
        self.register = register


class Method(NamedTuple):
    """A method of a stand-in, or of a list that the region has made."""

    owner: Any
    name: str


class RegionIterator(NamedTuple):
    """A generator, a `zip` or the like, which the region has made and must use up."""

    items: Iterator[Any]


class StandIn(Operators):
    """A stand-in on which the rules can use NumPy's functions and Python's operators."""

    tracer: Any  # the `Tracer` of its region, which is built on this module

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.call(function, *args, **kwargs)

    def operate(self, ufunc: Any, python: Callable[..., Any], *operands: Any) -> Any:
        return self.tracer.operate(ufunc, python, operands)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        decline("this call needs the values of an array")

    def __bool__(self) -> bool:
        decline("Python needs a value that a kernel computes")

    def __index__(self) -> int:
        decline("Python needs a value that a kernel computes")


def _is_narrow(count: int) -> bool:
    return -NARROW <= count <= NARROW


class Number(StandIn):
    """A Python number or a NumPy scalar that may differ from call to call."""

    def __init__(self, tracer: Any, register: Register) -> None:
        self.tracer, self.register = tracer, register

    def __bool__(self) -> bool:
        return self.tracer.host.check(bool, self.register)

    def __index__(self) -> int:
        """Pin the number, unless it may have so many values that each would need a region of its own."""
        count = self.tracer.host.derive(operator.index, self.register)
        if not (count.is_from_shapes or self.tracer.host.check(_is_narrow, count)):
            decline("a count or an offset may change from call to call")
        return count.pin()

    def __float__(self) -> float:
        return float(self.register.pin())


def class_of(value: Any) -> type:
    """Return the class of what a value stands for."""
    if type(value) in (Number, Opaque):
        return type(value.register.value)
    if type(value) is TracedArray and value.is_scalar:
        return value.dtype.type
    if type(value) is TracedArray and value.storage.source:
        return type(value.storage.source.value)
    return value.tracer.array_class if type(value) in (TracedArray, Selection) else type(value)


def is_number(value: Any) -> bool:
    return type(value) is Number or isinstance(value, int | float | complex | np.number | np.bool_)


def _reshaped(array: Any, node: views.Reshape) -> Any:
    return array.reshape((*array.shape[: node.before], *node.shape, *array.shape[array.ndim - node.after :]))


def real_view(array: Any, steps: ViewChain, call: Callable[..., Any] = operator.call) -> Any:
    """Return the view of a real array that some nodes stand for. `call(function, *args)` makes each call."""
    for node in steps:
        if isinstance(node, views.Slice):
            key = tuple(slice(*item) if isinstance(item, views.SliceItem) else item for item in node.key)
            array = call(operator.getitem, array, key)
        elif isinstance(node, views.Transpose):
            array = call(np.transpose, array, node.order)
        elif isinstance(node, views.Reshape):
            array = call(_reshaped, array, node)
        elif isinstance(node, views.Broadcast):
            array = call(np.broadcast_to, array, node.shape)
        elif isinstance(node, views.SlidingWindows):
            array = call(np.lib.stride_tricks.sliding_window_view, array, node.count, node.axis)
        else:
            array = call(operator.methodcaller("view", node.dtype and node.dtype.numpy), array)
    return array


def cast(symbol: Symbol, dtype: Any) -> Symbol:
    """Convert a value as NumPy does, to one of NumPy's types."""
    return ops.cast(symbol, data_type(np.dtype(dtype)))


class Storage:
    """The contents that an array shares with its views: a real array, a value of the graph, or both."""

    def __init__(self, symbol: Symbol | None, source: Register | None = None) -> None:
        self.symbol, self.source = symbol, source
        self.layout: layouts.DimOrder = (
            layouts.row_major(len(symbol.info.shape)) if symbol is not None else None
        )
        self.is_written = False
        self.is_partly_written = False  # of a real array
        self.is_final = False  # it has then been read, so that a further write is for a later region
        self.is_closed = False  # NumPy is to write a real array through a mask, after the kernels
        self.recipe: tuple[Any, ...] = ()  # the elementwise call that has made it, if any
        self.blank: tuple[Any, ...] = ()  # the call that makes it, while it is a mere `np.zeros` or the like
        self.partners: list[Storage] = []  # those with which NumPy may have let it share memory


class TracedArray(StandIn, ArrayLike):
    """An array, or with `is_scalar` a NumPy scalar that a kernel computes."""

    def __init__(self, tracer: Any, storage: Storage, steps: ViewChain = (), is_scalar: bool = False) -> None:
        self.tracer, self.storage, self.steps, self.is_scalar = tracer, storage, steps, is_scalar

    @property
    def is_real(self) -> bool:
        """Whether it is a real array, or a view of one, that the region has not written."""
        return self.storage.source is not None and not self.storage.is_written

    @property
    def register(self) -> Register:
        """The real array. The kernels of the region will not have run when the host holds it."""
        return real_view(self.storage.source, self.steps, self.tracer.host.derive)

    @property
    def symbols(self) -> list[Symbol]:
        """The storage's value, and that after each step."""
        found = [self.tracer.contents(self.storage)]
        for node in self.steps:
            found.append(found[-1].add_view(node))
        return found

    @property
    def symbol(self) -> Symbol:
        return self.symbols[-1]

    @property
    def info(self) -> ValueInfo:
        return self.symbol.info

    @property
    def _sample(self) -> Any:
        """The real array of this call, for what a guard fixes already: its type and its rank."""
        assert self.storage.source is not None
        return real_view(self.storage.source.value, self.steps)

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape in this call, for what does not make the region depend on it."""
        return self._sample.shape if self.storage.source else self.info.shape

    @property
    def shape(self) -> tuple[int, ...]:
        for register in self.tracer.origins(self):
            register.is_shape_pinned = True
        return self.extents

    @property
    def outline(self) -> tuple[int, ...]:
        """The shape, where the region is to depend only on the extents that are narrow."""
        for register in self.tracer.origins(self):
            register.is_outline_pinned = True
        return self.extents

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._sample.dtype if self.storage.source else self.info.dtype.numpy

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def layout(self) -> layouts.DimOrder:
        layout, source = self.storage.layout, self.storage.source
        if source:
            rank = source.value.ndim
            layout = (
                self.tracer.host.check(layouts.layout_of, source) if rank > 1 else layouts.row_major(rank)
            )
        for count, node in enumerate(self.steps, 1):
            layout = layouts.viewed(
                layout, node, TracedArray(self.tracer, self.storage, self.steps[:count]).ndim
            )
        return layouts.row_major(self.ndim) if layout is None and self.ndim < 2 else layout

    def add_view(self, node: Pointwise) -> Any:
        if isinstance(node, views.Reshape) and node.shape and self.storage.source:  # NumPy might copy it
            return self.detached().add_view(node)
        view = TracedArray(
            self.tracer, (self.detached() if self.is_scalar else self).storage, (*self.steps, node)
        )
        if self.storage.source and not _always_fits(node):
            _ = view.register
        stays = self.is_scalar and not isinstance(node, views.Slice)
        return view.detached(is_scalar=True) if not view.ndim and stays else view

    def detached(self, is_scalar: bool = False) -> TracedArray:
        """Return its present values, which no later write changes."""
        return TracedArray(self.tracer, Storage(self.symbol), (), is_scalar and not self.tracer.is_on_gpu)

    def frozen(self) -> TracedArray:
        """Return it as the operand of a recipe, which later writes do not change."""
        return TracedArray(self.tracer, copy.copy(self.storage), self.steps)

    def add_node(self, node: Node, *operands: Any) -> Any:
        symbol = self.tracer.trace.add(node, *map(self.tracer.symbol, operands))
        return TracedArray(self.tracer, Storage(symbol))

    def as_array(self, value: Any, dtype: Any = None) -> Any:
        return self.tracer.array(value, dtype)

    def assignable(self, value: Any) -> Any:
        return self.tracer.stored(value, self.dtype)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        if not copy and not self.is_scalar and np.dtype(dtype) == self.dtype:
            return self
        return self.call(np.ndarray.astype, self, dtype)

    def copy(self, order: str = "C") -> Any:
        return self if self.is_scalar else super().copy(order)

    def __iter__(self) -> Iterator[Any]:
        if self.outline[0] > NARROW:
            decline(f"a loop or a sequence has more than {NARROW} items")
        return map(self.__getitem__, range(self.outline[0]))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.call(operator.setitem, self, key, value)


def is_whole_key(key: Sequence[Any]) -> bool:
    return all(item in (None, ..., views.SliceItem()) for item in key)


def takes_all(node: Pointwise) -> bool:
    """Return whether a view has each element of its operand, once."""
    if isinstance(node, views.Slice):
        return is_whole_key(node.key)
    return not isinstance(node, views.Broadcast | views.SlidingWindows)


def _always_fits(node: Pointwise) -> bool:
    """Return whether a view is valid for any shape of the rank that it was made for."""
    if isinstance(node, views.Slice):
        return not any(type(item) is int for item in node.key)
    return isinstance(node, views.Transpose)


class Selection(StandIn):
    """`array[mask]`, whose length is not known. It is computed for every element, and keeps its mask."""

    def __init__(self, values: TracedArray, mask: TracedArray, axis: int, work: int = 0) -> None:
        self.tracer, self.values, self.mask, self.axis = values.tracer, values, mask, axis
        self.work = work  # the time that an element has taken since it was selected

    @property
    def after(self) -> int:
        """The number of dimensions that follow the mask's."""
        return self.values.ndim - self.axis - self.mask.ndim

    @property
    def where(self) -> Any:
        return self.mask[(..., *[None] * self.after)]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return self.axis + 1 + self.after

    def astype(self, dtype: Any) -> Selection:
        return Selection(self.values.astype(dtype), self.mask, self.axis, self.work)

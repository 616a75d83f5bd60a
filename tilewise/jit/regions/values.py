"""Defines the stand-ins, which the builder of a region holds in place of numbers, arrays and other objects.

A value is *real* if it exists before the kernels run, so that the prologue can find or compute it. An array
that only the graph will give is *computed*. Constants, and the lists, tuples and dicts that the region makes,
are held as they are.

An array's stand-in is a *storage* and a chain of views. A storage is the contents that an array shares with
all its views, as a buffer is in NumPy, and at any moment it is one value of the graph. After `b = a[1:].T`,
`b` has the storage of `a` and the chain (Slice, Transpose). A write to either gives that storage a new value,
which both then read.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from ...graphs.symbols import Symbol
from ...memory.errors import Unimplemented
from ...numpy.arraylike import ArrayLike, Operators
from ...primitives.graph import views
from ...primitives.graph.node import Node, ValueInfo
from ...primitives.graph.pointwise import Pointwise
from . import layouts
from .cupy import RealArray
from .encodings import TIME_CLASSES, EncodedValue, GraphArray, is_encoded
from .labelled import Labelled
from .prologue import NARROW, PythonTerm
from .trees import leaves
from .view_kinds import ViewChain, apply_views, kind_of

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# Whatever the builder holds for a value of the user's: a stand-in, a constant, or a container of those.
Traced: TypeAlias = Any
NumPyFunction = Callable[..., Any]  # a function, a ufunc or a method, of NumPy or Python
RegionRule = Callable[..., Traced]  # takes the arguments of a NumPy function, as traced values
NumPyType = np.dtype[Any]
_Tracer: TypeAlias = Any  # `tracer.Tracer`, whose module imports this one

_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64)

# Reasons that several modules give.
TOO_MANY_ITEMS = f"a loop or a sequence has more than {NARROW} items"
NO_UNIT = "NumPy warns of a date or a duration that has no unit"
UNKNOWN_LENGTH = "the number of elements that a mask selects is not known"


def decline(reason: str) -> NoReturn:
    """End the region before the present step, which Python then runs. `explain` shows the reason."""
    raise Unimplemented(reason)


class Opaque:
    """An opaque value stands for a real object that is neither a number nor an array."""

    def __init__(self, term: PythonTerm) -> None:
        self.term = term


class Method(NamedTuple):
    """A method has been looked up, as on an array, a string or a list, but has not yet been called."""

    owner: Traced
    name: str


class RegionIterator(NamedTuple):
    """A region's iterator is a generator, a `zip` or the like, which the region has made and must use up."""

    items: Iterator[Traced]


class StandIn(Operators):
    """This is the base of the stand-ins on which rules can use NumPy's functions and Python's operators."""

    tracer: _Tracer

    def call(self, function: NumPyFunction, *args: Traced, **kwargs: Traced) -> Traced:
        return self.tracer.call(function, *args, **kwargs)

    def operate(self, ufunc: np.ufunc, python: Callable[..., Any], *operands: Traced) -> Traced:
        return self.tracer.operate(ufunc, python, operands)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        decline("this call needs the values of an array")

    def __bool__(self) -> bool:
        decline("Python needs a value that a kernel computes")

    def __index__(self) -> int:
        decline("Python needs a value that a kernel computes")


def _is_narrow(count: int) -> bool:
    return -NARROW <= count <= NARROW


class Number(StandIn):
    """A number stands for a real Python number or NumPy scalar, which may differ from call to call."""

    def __init__(self, tracer: _Tracer, term: PythonTerm) -> None:
        self.tracer = tracer
        self.term = term

    def __bool__(self) -> bool:
        return self.tracer.prologue.guard(bool, self.term)

    def __index__(self) -> int:
        """Pin the number, or decline if it may take many values, each of which would need its own variant."""
        count = self.tracer.prologue.derive(operator.index, self.term)
        if not (count.is_from_shapes or self.tracer.prologue.guard(_is_narrow, count)):
            decline("a count or an offset may change from call to call")
        return count.pin()

    def __float__(self) -> float:
        return float(self.term.pin())


def class_of(value: Traced) -> type:
    """Return the class of what a value stands for."""
    if type(value) in (Number, Opaque):
        return type(value.term.value)
    if isinstance(value, Labelled):
        return value.python_class
    if type(value) is TracedArray and value.is_scalar:
        return value.dtype.type
    if type(value) is TracedArray and value.storage.source:
        return type(value.storage.source.value)
    return value.tracer.array_class if type(value) in ARRAY_STAND_INS else type(value)


def is_number(value: object) -> bool:
    """Return whether a value is a number that Python holds: a constant or a `Number`."""
    return type(value) is Number or isinstance(value, _NUMBERS)


def number_type(number: Traced) -> NumPyType:
    """Return the type that NumPy gives a number on its own."""
    kind = class_of(number)
    if kind in TIME_CLASSES:
        return (number.term.value if type(number) is Number else number).dtype
    return np.dtype(kind)


def encoded_type_of(value: Traced) -> NumPyType | None:
    """Return the type of an array or a number if that is an encoded one (`encodings.py`), and else None."""
    if type(value) in ARRAY_STAND_INS:
        dtype = value.dtype
    elif is_number(value):
        dtype = number_type(value)
    else:
        return None
    return dtype if is_encoded(dtype) else None


class SavedCall(NamedTuple):
    """A saved call is one on traced values, which NumPy may make later in a prologue or an epilogue."""

    function: NumPyFunction
    args: tuple[Traced, ...]


class Storage:
    """A storage is the contents that an array shares with its views: a real array, a graph value, or both."""

    def __init__(self, value: GraphArray | None, source: PythonTerm | None = None) -> None:
        self.value = value  # at present; None for a real array that the graph has not yet read
        self.source = source  # the real array; None for a computed one
        self.layout = None if value is None else layouts.row_major(value.ndim)  # if computed
        self.is_written = False

        # These apply to a real array.
        self.is_partly_written = False
        self.is_read_after_partial_write = False  # A further write is then for a later region.
        self.is_scattered = False  # It is written by index, and so in no other way.
        self.has_masked_write = False  # NumPy is to write it through a mask, after the kernels.
        # What is stored over a complex one. It overlays the input itself, so that only patches are written.
        self.interleaved: Symbol | None = None

        # These apply to a computed array.
        self.producer: SavedCall | None = None  # the elementwise call that gave it, for `samples.py`
        self.allocation: SavedCall | None = None  # while it is an untouched `np.zeros` or the like
        self.possible_aliases: list[Storage] = []  # those with which NumPy may have let it share memory


class TracedArray(StandIn, ArrayLike):
    """A traced array stands for an array, or with `is_scalar` for a NumPy scalar that a kernel computes.

    Reading its `shape` ties the region to that shape. `coarse_shape` and `unguarded_shape` tie it less.
    """

    def __init__(
        self, tracer: _Tracer, storage: Storage, view_chain: ViewChain = (), is_scalar: bool = False
    ) -> None:
        self.tracer = tracer
        self.storage = storage
        self.view_chain = view_chain
        self.is_scalar = is_scalar

    @property
    def is_real(self) -> bool:
        """Whether this is a real array, or a view of one, that the region has not written."""
        return self.storage.source is not None and not self.storage.is_written

    @property
    def term(self) -> PythonTerm:
        """The term of the real array or view. The prologue holds it before any kernel has written to it."""
        return apply_views(self.storage.source, self.view_chain, self.tracer.prologue.derive)

    @property
    def values_along_chain(self) -> list[GraphArray]:
        """The storage's value in the graph, and then the value after each view."""
        values = [self.tracer.read(self.storage)]
        for node in self.view_chain:
            values.append(values[-1].add_view(node))
        return values

    @property
    def value(self) -> Any:
        """The array's present value in the graph, which is a `GraphArray`."""
        return self.values_along_chain[-1]

    @property
    def symbol(self) -> Symbol:
        """The array's present value, for a rule that knows only of real types. Any other is declined."""
        value = self.value
        if isinstance(value, EncodedValue):
            decline(f"this call has no kernel for {value.dtype}")
        return value

    @property
    def info(self) -> ValueInfo:
        return self.value.info

    @property
    def _real_array(self) -> RealArray:
        """The real array or view of this call. Guards fix only its type and its rank."""
        assert self.storage.source is not None
        return apply_views(self.storage.source.value, self.view_chain)

    @property
    def unguarded_shape(self) -> tuple[int, ...]:
        """The shape in this call. The region must not depend on it, since no guard checks it."""
        return self._real_array.shape if self.storage.source else self.info.shape

    @property
    def shape(self) -> tuple[int, ...]:
        for term in self.tracer.shape_sources(self):
            term.is_shape_pinned = True
        return self.unguarded_shape

    @property
    def coarse_shape(self) -> tuple[int, ...]:
        """The shape, for a use that depends on its narrow extents, and on the others only in being wide."""
        for term in self.tracer.shape_sources(self):
            term.are_narrow_extents_pinned = True
        return self.unguarded_shape

    @property
    def ndim(self) -> int:
        return len(self.unguarded_shape)

    @property
    def dtype(self) -> NumPyType:
        if self.storage.source:
            return self._real_array.dtype
        value = self.value
        return value.dtype if isinstance(value, EncodedValue) else value.info.dtype.numpy

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def layout(self) -> layouts.DimOrder | None:
        """The order in which NumPy would lay the array out, or None if that is not known."""
        layout, source = self.storage.layout, self.storage.source
        if source and source.value.ndim > 1:
            layout = self.tracer.prologue.guard(layouts.layout_of, source)
        elif source:
            layout = layouts.row_major(source.value.ndim)
        for count, node in enumerate(self.view_chain, 1):
            if layout is not None:
                layout = kind_of(node).layout(node, layout, self.after_views(count).ndim)
        return layouts.row_major(self.ndim) if layout is None and self.ndim < 2 else layout

    def after_views(self, count: int) -> TracedArray:
        """Return the array that the first `count` views of the chain give."""
        return TracedArray(self.tracer, self.storage, self.view_chain[:count])

    def last_view(self) -> tuple[TracedArray, Pointwise] | None:
        return (self.after_views(-1), self.view_chain[-1]) if self.view_chain else None

    def add_view(self, node: Pointwise) -> Traced:
        """Return a view that shares this array's storage, except that a reshape of a real array is a copy."""
        kind = kind_of(node)
        if isinstance(node, views.Reshape) and node.shape and self.storage.source:  # NumPy might copy it.
            return self.detached().add_view(node)
        base = self.detached() if self.is_scalar else self
        view = TracedArray(self.tracer, base.storage, (*self.view_chain, node))
        if self.storage.source and not kind.fits_any_shape(node):
            _ = view.term  # The prologue takes the view too, and so fails for a shape that it does not fit.
        stays_scalar = self.is_scalar and not isinstance(node, views.Slice)
        return view.detached(is_scalar=True) if not view.ndim and stays_scalar else view

    def detached(self, is_scalar: bool = False) -> TracedArray:
        """Return the array's present values in a new storage, which no later write to this one changes."""
        return TracedArray(self.tracer, Storage(self.value), (), is_scalar and not self.tracer.is_on_gpu)

    def snapshot(self) -> TracedArray:
        """Return the array as it is now, for a `producer`. Unlike `detached`, it keeps a real array real."""
        return TracedArray(self.tracer, copy.copy(self.storage), self.view_chain)

    def add_node(self, node: Node, *operands: Traced) -> Traced:
        values = list(map(self.tracer.node_operand, operands))
        encoded = next((value for value in values if isinstance(value, EncodedValue)), None)
        value = self.tracer.trace.add(node, *values) if encoded is None else encoded.add_node(node, *values)
        return TracedArray(self.tracer, Storage(value))

    def as_array(self, value: Traced, dtype: DTypeLike | None = None) -> Traced:
        return self.tracer.as_array(value, dtype)

    def assignable(self, value: Traced) -> Traced:
        return self.tracer.as_assigned(value, self.dtype)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Traced:
        if not copy and not self.is_scalar and np.dtype(dtype) == self.dtype:
            return self
        return self.call(np.ndarray.astype, self, dtype)

    def copy(self, order: str = "C") -> Traced:
        return self if self.is_scalar else super().copy(order)

    def __iter__(self) -> Iterator[Traced]:
        count = self.coarse_shape[0]
        if count > NARROW:
            decline(TOO_MANY_ITEMS)
        return map(self.__getitem__, range(count))

    def __setitem__(self, key: Traced, value: Traced) -> None:
        self.call(operator.setitem, self, key, value)


class Selection(StandIn):
    """A selection stands for `array[mask]`, whose length is not known.

    It is computed for every element, selected or not, and keeps its mask. For `x[:, mask]`, where `x` has the
    shape (2, 5, 7, 3) and the mask (5, 7), `axis` is 1, `trailing_rank` is 1, and `ndim` is 3.
    """

    def __init__(self, values: TracedArray, mask: TracedArray, axis: int, time_per_element: int = 0) -> None:
        self.tracer = values.tracer
        self.values = values
        self.mask = mask
        self.axis = axis  # the first dimension that the mask covers
        self.time_per_element = time_per_element  # of all that has been computed on it since it was selected

    @property
    def trailing_rank(self) -> int:
        """The number of dimensions that follow the mask's."""
        return self.values.ndim - self.axis - self.mask.ndim

    @property
    def aligned_mask(self) -> Traced:
        """The mask, with new axes so that it broadcasts against `values`."""
        return self.mask[(..., *[None] * self.trailing_rank)]

    @property
    def dtype(self) -> NumPyType:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return self.axis + 1 + self.trailing_rank

    def astype(self, dtype: DTypeLike) -> Selection:
        return Selection(self.values.astype(dtype), self.mask, self.axis, self.time_per_element)


ARRAY_STAND_INS = (TracedArray, Selection)


def is_stand_in(value: object) -> bool:
    return type(value) in (TracedArray, Number, Opaque, Selection)


def holds_array(tree: Traced) -> bool:
    """Return whether a value is the stand-in of an array, or a container that has one at any depth."""
    return any(type(leaf) in ARRAY_STAND_INS for leaf in leaves(tree))

"""What a function under `jit` holds in place of its numbers and arrays."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ...memory.dtypes import data_type
from ...primitives.graph import views
from ...primitives.graph.casts import Reinterpret, Truncate
from ...primitives.graph.dataflow import Dataflow
from ...primitives.graph.node import Info, Node
from ...primitives.graph.pointwise import Move, Pointwise
from ...primitives.operation import Wanted
from ..arraylike import OPERATORS, OUTSIDE, ArrayLike, Operators
from ..symbols import Symbol
from .host import Register

Chain = tuple[Pointwise, ...]  # the views that lead from a storage to an array
_UNKNOWN = "an array's values are not known until the kernels run"


class Stand(Operators):
    """It stands for something of another class, which is what `isinstance` sees."""

    tracer: Any

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.call(function, *args, **kwargs)

    def operate(self, ufunc: Any, python: Callable[..., Any], *operands: Any) -> Any:
        return self.tracer.operate(ufunc, python, operands)

    def known(self, advice: str) -> Register:
        """Its register, or else a refusal."""
        raise NotImplementedError

    def _read(self, function: Callable[..., Any], *args: Any, advice: str) -> Any:
        return self.tracer.host.derive(function, self.known(advice), *args).pin()

    def __bool__(self) -> bool:
        advice = (
            "write np.where(condition, a, b), &, |, np.minimum or np.maximum, or return it and decide outside"
        )
        return self._read(
            bool, advice=f"so they cannot decide an if, an assert, and, or, bool(), min() or max(); {advice}"
        )

    def __index__(self) -> int:
        return self._read(
            operator.index, advice="so they cannot be a count or an axis; pass that as an argument"
        )

    def __int__(self) -> int:
        return self._read(int, advice="so they give no Python number; use astype(int)")

    def __float__(self) -> float:
        return self._read(float, advice="so they give no Python number; use NumPy's function, not math's")

    def __format__(self, spec: str) -> str:
        return self._read(format, spec, advice="so they cannot be formatted; return them, and do it outside")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        found = np.array(self.known(f"and this call needs them; {OUTSIDE}").pin(), dtype)
        found.flags.writeable = bool(copy)  # a write to it would not be seen
        return found

    def __round__(self, *digits: Any) -> Any:
        return self.call(round, self, *digits)


class Number(Stand):
    """A Python number or a NumPy scalar that may differ from call to call."""

    def __init__(self, tracer: Any, register: Register) -> None:
        self.tracer, self.register = tracer, register

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.register.value)

    def known(self, advice: str) -> Register:
        return self.register

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if callable(getattr(self.register.value, name)):
            return lambda *args, **kwargs: self.call(getattr(self.__class__, name), self, *args, **kwargs)
        found = self.tracer.host.derive(getattr, self.register, name)
        return self.tracer.wrapped(found) if name in ("real", "imag", "T") else found.pin()

    def __getitem__(self, key: Any) -> Any:
        return self.call(operator.getitem, self, key)

    def __hash__(self) -> int:
        return hash(self.register.pin())

    def __repr__(self) -> str:
        return repr(self.register.pin())

    def __str__(self) -> str:
        return str(self.register.pin())

    def __complex__(self) -> complex:
        return complex(self.register.pin())

    def __copy__(self, *_: Any) -> Number:
        return self

    __deepcopy__, __iter__ = __copy__, None


class Ravel(views.Reshape):
    """NumPy's ravel copies whatever has gaps, where its reshape may give a view."""


def real_view(array: Any, steps: Chain) -> Any:
    """The view that some nodes stand for, of a real array."""
    for node in steps:
        if isinstance(node, views.Slice):
            array = array[tuple(slice(*item) if isinstance(item, views.Steps) else item for item in node.key)]
        elif isinstance(node, views.Transpose):
            array = array.transpose(node.order)
        elif isinstance(node, Ravel):
            array = array.ravel()
        elif isinstance(node, views.Reshape):
            array = array.reshape(
                (*array.shape[: node.before], *node.shape, *array.shape[array.ndim - node.after :])
            )
        elif isinstance(node, views.Broadcast):
            array = np.broadcast_to(array, node.shape)
        elif isinstance(node, views.Windows):
            array = np.lib.stride_tricks.sliding_window_view(array, node.count, node.axis)
        else:
            array = array.view(node.dtype and node.dtype.numpy)
    return array


def cast(symbol: Symbol, dtype: Any) -> Symbol:
    """NumPy's conversion."""
    old, new = symbol.info.dtype, data_type(np.dtype(dtype).newbyteorder("="))
    if old is new:
        return symbol
    return symbol.made(Truncate(dtype=new) if new.kind in "su" else Move(dtype=new), symbol)


class Storage:
    """The contents that an array shares with its views: a value of the graph, a register, or both."""

    def __init__(
        self, symbol: Symbol | None, known: Register | None = None, source: Register | None = None
    ) -> None:
        self.symbol, self.known = symbol, known
        self.source = source  # the caller's array, if it is one
        self.version = 0  # how often it has been written
        # Live arrays that NumPy may have made as views or as copies. True if row-major data makes them views.
        self.unsure = weakref.WeakKeyDictionary[Doubt, bool]()


class Doubt:
    """It lives as long as an array whose sharing of memory is not known, or any view of that."""


class Array(Stand, ArrayLike):
    def __init__(
        self, tracer: Any, storage: Storage, steps: Chain = (), doubts: tuple[Doubt, ...] = ()
    ) -> None:
        self.tracer, self.storage, self.steps, self.doubts = tracer, storage, steps, doubts
        self.scalar: type | None = None  # np.generic, or Python's class, if it is not an array at all
        self._register: tuple[int, Register | None] = -1, None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.dtype.type if self.scalar is np.generic else self.scalar or self.tracer.array_class

    @property
    def symbols(self) -> list[Symbol]:
        """The storage's value, and that after each step."""
        found = [self.tracer.contents(self.storage)]
        for node in self.steps:
            found.append(found[-1].made(node, found[-1]))
        return found

    @property
    def symbol(self) -> Symbol:
        return self.symbols[-1]

    @property
    def register(self) -> Register | None:
        storage = self.storage
        if storage.known is None or not self.steps:
            return storage.known
        if self._register[0] != storage.version:
            self._register = storage.version, self.tracer.host.derive(real_view, storage.known, self.steps)
        return self._register[1]

    def known(self, advice: str) -> Register:
        return self.register or self.tracer.refuse(f"{_UNKNOWN}, {advice}")

    @property
    def info(self) -> Info:
        return self.symbol.info

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape, for what does not make the trace depend on it."""
        return self.info.shape if self.storage.symbol is not None else self.known("").value.shape

    @property
    def shape(self) -> tuple[int, ...]:
        self.tracer.trace.saw_shapes |= self.storage.known is None
        return self.extents

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def dtype(self) -> np.dtype[Any]:
        storage = self.storage
        if storage.symbol is None:
            return self.known("").value.dtype
        given = storage.source and storage.source.value.dtype
        return given if isinstance(given, np.dtype) and not given.isnative else self.info.dtype.numpy

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def is_whole(self) -> bool:
        """Whether it has all of its storage's elements, in their order."""
        return all(isinstance(step, views.Reshape) for step in self.steps)

    def viewed(self, node: Pointwise) -> Any:
        doubts = self.doubts
        if isinstance(node, views.Reshape) and node.shape and self.ndim > 1:
            doubts += (self.doubted(self.is_whole),)
        self.tracer.transposed |= isinstance(node, views.Transpose | views.Windows)
        immutable = self.storage.source is None and self.scalar
        view = Array(
            self.tracer, self.detached().storage if immutable else self.storage, (*self.steps, node), doubts
        )
        _ = view.extents  # a bad index is an error now
        stays = self.scalar and not view.ndim and not isinstance(node, views.Slice)
        return view.detached(np.generic) if stays else view

    def doubted(self, if_row_major: bool = False) -> Doubt:
        self.storage.unsure[doubt := Doubt()] = if_row_major
        return doubt

    def detached(self, scalar: type | None = None) -> Array:
        """Its present values, which no later write changes."""
        copy = Array(
            self.tracer, Storage(None if self.storage.symbol is None else self.symbol, self.register)
        )
        copy.scalar = scalar
        return copy

    def _of(self, symbol: Symbol) -> Array:
        return Array(self.tracer, Storage(symbol))

    def made(self, node: Pointwise, *operands: Any) -> Any:
        if isinstance(node, Reinterpret) and not operands[0].dtype.isnative:
            self.tracer.refuse("the bytes of an array of another byte order are not traced; use astype first")
        return self.apply(lambda rank: node, operands, Wanted())

    def apply(self, make: Callable[[int], Pointwise], operands: Sequence[Any], wanted: Wanted) -> Any:
        return self._of(self.tracer.trace.apply(make, list(map(self.tracer.symbol, operands)), wanted))

    def extend(self, add: Callable[[Dataflow, int], Sequence[int]]) -> list[Any]:
        return list(map(self._of, self.symbol.extend(add)))

    def checked(self, check: Callable[[Any], Any]) -> Any:
        return self

    def note(self, node: Node, *operands: Any) -> Any:
        return self._of(self.tracer.trace.note(node, [self.as_array(x).symbol for x in operands]))

    def as_array(self, value: Any, dtype: Any = None) -> Any:
        return self.tracer.array(value, dtype)

    def assignable(self, value: Any) -> Any:
        return self.tracer.stored(value, self.dtype)

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        same = np.empty(0, self.dtype).astype(dtype, casting=casting).dtype == self.dtype
        if same and not copy and not self.scalar:
            return self.call(np.asarray, self, None, order)
        return self.call(np.ndarray.astype, self, dtype, order)

    def conj(self) -> Any:
        return self

    def copy(self, order: str = "C") -> Any:
        return self if self.scalar else super().copy(order)

    def fill(self, value: Any) -> None:
        self[...] = value

    def item(self, *index: Any) -> Any:
        return self.call(np.ndarray.item, self, *index)

    def __copy__(self, *_: Any) -> Any:
        return self.copy("K")

    def __len__(self) -> int:
        return super().__len__() if self.ndim else len(np.empty(()))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.call(operator.setitem, self, key, value)

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if not callable(method := getattr(np.ndarray, name)):
            self.tracer.refuse(f".{name} is not traced; {OUTSIDE}")
        return lambda *args, **kwargs: self.call(method, self, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("shape", "dtype", "real"):
            self.tracer.refuse(f"setting .{name} is not traced; use reshape, view or [...] =")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<traced array of {self.dtype}>" if self.register is None else self._read(repr, advice="")

    def __str__(self) -> str:
        return self._read(str, advice="so they cannot be printed; return them, and do it outside")

    __deepcopy__ = __copy__


class Selection(Stand):
    """`array[mask]`, whose length is not known. It is computed for every element, and keeps its mask."""

    def __init__(self, values: Array, mask: Array, axis: int) -> None:
        self.tracer, self.values, self.mask, self.axis = values.tracer, values, mask, axis

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.tracer.array_class

    @property
    def after(self) -> int:
        """The dimensions that follow the mask's."""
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

    @property
    def size(self) -> Any:
        return np.count_nonzero(np.zeros_like(self.values, bool) | self.where).item()

    def known(self, advice: str = "") -> NoReturn:
        self.tracer.refuse(
            "what a mask selects has a length that depends on values. It can only be computed on, given to "
            "sum, mean, max and their kin, or assigned through the same mask; write np.where(mask, a, b), or "
            "select outside"
        )
        raise AssertionError

    def astype(self, dtype: Any, **options: Any) -> Selection:
        values = self.values.astype(dtype, **options)
        return self if values is self.values else Selection(values, self.mask, self.axis)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if not callable(getattr(np.ndarray, name)) or not hasattr(np, name):
            self.known()
        return lambda *args, **kwargs: self.call(getattr(np, name), self, *args, **kwargs)

    def __len__(self, *_: Any) -> NoReturn:
        self.known()

    __getitem__ = __setitem__ = __iter__ = __len__


def _in_place(ufunc: Any) -> Any:
    """A scalar is replaced, as Python does when this is not implemented."""

    def method(self: Any, other: Any) -> Any:
        return (
            NotImplemented if type(self) is Array and self.scalar else self.call(ufunc, self, other, out=self)
        )

    return method


for _name in OPERATORS.keys() - {"divmod"}:
    for _class in (Array, Selection):
        setattr(_class, f"__i{_name}__", _in_place(OPERATORS[_name]))

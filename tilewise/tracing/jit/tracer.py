"""One run of a function under `jit`. Each NumPy call is worked out by NumPy, or else becomes nodes."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from ...engines.calls.arguments import Arguments, named
from ...memory.dtypes import data_type
from ...memory.errors import Error, InvalidArguments, Unimplemented
from ...primitives.graph.checks import Demand
from ...primitives.graph.pointwise import Move, Pointwise
from ...primitives.graph.promotion import scalar_type
from ...primitives.operation import Wanted
from .. import rearranging, vectorized
from ..arraylike import OUTSIDE, called, indices, spelled
from ..symbols import Symbol
from ..trace import Trace
from . import assignment, functions, selections, ufuncs
from .host import Host, Register
from .proxies import Callee, Proxy
from .trees import IMMUTABLE, leaves, mapped
from .values import Array, Number, Selection, Storage

LARGE = 1 << 14  # elements, from which work on what is known is worth a kernel
_CREATE = (np.zeros, np.ones, np.empty, np.full)
_TAKE_SEQUENCES = {
    *(np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack, np.select, np.result_type),
    *(np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.isscalar, np.iterable),
}


class _SharingTrace(Trace):
    """Equal operations are one node, so a mask that is written twice is known to be the same."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Any, Symbol] = {}

    def apply(self, make: Callable[[int], Pointwise], operands: Sequence[Any], wanted: Wanted) -> Symbol:
        inputs = tuple(map(self.node_of, operands))
        key = make(len(self.flow.infos[inputs[0]].shape)), inputs, wanted, self.carry
        if key not in self._known:
            self._known[key] = super().apply(make, [Symbol(self, node) for node in inputs], wanted)
        return self._known[key]


def _is_literal(value: Any) -> bool:
    return issubclass(type(value), IMMUTABLE)


def _filled(template: Any, *values: Any) -> Any:
    remaining = iter(values)
    return mapped(lambda leaf: next(remaining) if leaf is Register else leaf, template)


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        (value := value.view()).flags.writeable = False
    return value


def _evaluate(function: Any, errors: Any, given: Any) -> Any:
    """The function may not write to its operands, which are shared with other calls."""
    args, kwargs = mapped(_read_only, given)
    with np.errstate(**errors):
        return function(*args, **kwargs)


def _is_row_major(array: Any) -> bool:
    return array.flags.c_contiguous


def _stored(dtype: np.dtype[Any], number: Any) -> Any:
    (holder := np.empty((), dtype))[...] = number
    return holder[()]


class Tracer:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.host, self.trace = Host(args, kwargs), _SharingTrace()
        self.operands: list[Register] = []  # of the graph
        self.sources: list[Storage] = []  # the caller's arrays
        self.array_class: type = np.ndarray
        self.errors = np.geterr()
        self.transposed = False  # NumPy may have given some array another order than row-major
        self.volatile = False  # it has used something whose changes cannot be seen, so it serves one call
        self.refusal: Error | None = None  # even if the function caught it
        self.finished = False
        self._derived: dict[Any, Register] = {}
        self._fed: dict[Register, Symbol] = {}

    def refuse(self, message: str) -> NoReturn:
        error = Unimplemented(message)
        self.refusal = self.refusal or error
        raise error

    def is_number(self, value: Any) -> bool:
        return type(value) is not Array and isinstance(value, int | float | complex | np.number | np.bool_)

    def is_large(self, values: Sequence[Any]) -> bool:
        shapes = (value.extents[::-1] for value in values if type(value) is Array)
        return math.prod(map(max, itertools.zip_longest(*shapes, fillvalue=1))) >= LARGE

    def is_row_major(self, storage: Storage) -> bool:
        """Whether NumPy is sure to have laid it out so. What it computes follows what it is given."""
        own = storage.source or (storage.known if storage.symbol is None else None)
        given = [own] if own else self.operands
        flags = (
            self.host.derive(_is_row_major, each).pin() for each in given if hasattr(each.value, "flags")
        )
        return bool(storage.source or not self.transposed) and all(flags)

    def register(self, value: Any) -> Register | None:
        """How Python works a value out, or None if it cannot. The value may be a list, a slice and so on."""
        if type(value) in (Array, Number):
            return value.register
        if isinstance(value, Proxy):
            return Proxy.register(value)
        if type(value) is Selection:
            return None
        if type(value) not in (list, tuple, dict, slice):
            return self.host.constant(value.copy() if isinstance(value, np.ndarray) else Callee.real(value))
        found = [self.register(x) for x in leaves(value) if not _is_literal(x)]
        template = mapped(lambda x: x if _is_literal(x) else Register, value)
        return None if None in found else self.host.derive(_filled, template, *found)

    def derived(self, function: Callable[..., Any], *args: Any) -> Register:
        """A function of constants and a number, which is worked out once however often it is asked for."""
        registers = [x.register if type(x) is Number else x for x in args]
        key = function, *(x if type(x) is Register else repr(x) for x in registers)
        return self._derived.setdefault(key, self.host.derive(function, *registers))

    def concrete(self, value: Any) -> Any:
        """With real numbers and arrays in it, for which alone the trace then holds."""

        def real(leaf: Any) -> Any:
            if type(leaf) in (Array, Number, Selection):
                return leaf.known(f"and this call needs them; {OUTSIDE}").pin()
            self.volatile |= isinstance(leaf, Proxy)
            return Proxy.register(leaf).value if isinstance(leaf, Proxy) else Callee.real(leaf)

        return mapped(real, value)

    def wrapped(self, register: Register) -> Any:
        """What the function is to hold for something that Python worked out."""
        value = register.value
        if isinstance(value, np.ndarray) and type(value) is not np.ndarray and type(value) is not np.memmap:
            self.refuse(f"a {type(value).__name__} has operators of its own, and is not traced; {OUTSIDE}")
        if isinstance(value, np.ndarray):
            return Array(self, Storage(None, register))
        if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
            count = self.host.derive(len, register).pin()
            items = (self.wrapped(self.host.derive(operator.getitem, register, n)) for n in range(count))
            return getattr(type(value), "_make", type(value))(items)
        is_number = type(value) in (int, float) or isinstance(value, np.number)
        return Number(self, register) if is_number and register.dynamic else register.pin()

    def feed(self, register: Register) -> Symbol:
        if register not in self._fed:
            given = register
            if isinstance(value := register.value, np.ndarray) and not value.dtype.isnative:
                given = self.host.derive(np.ndarray.astype, register, value.dtype.newbyteorder("="))
                given.any_shape = register.any_shape
            if isinstance(value, int | float):
                spec = scalar_type(value)
            elif isinstance(value, np.ndarray) and value.dtype.kind in "cmMOSU":
                self.refuse(f"an array of {value.dtype} is not traced; use real numbers, or {OUTSIDE}")
            else:
                (spec,), _ = Arguments([given.value], (), named("an array")).describe()
            self._fed[register] = self.trace.feed(spec)
            self.operands.append(given)
        return self._fed[register]

    def contents(self, storage: Storage) -> Symbol:
        if storage.symbol is None:
            assert storage.known is not None
            if storage.known.value.ndim or storage.source or storage.known.value.dtype.kind in "cmMOSU":
                storage.symbol = self.feed(storage.known)
            else:
                number = self.symbol(self.wrapped(self.host.derive(np.ndarray.item, storage.known)))
                storage.symbol = self.tensor(number, storage.known.value.dtype)
        return storage.symbol

    def symbol(self, value: Any) -> Any:
        """An operand of a node: a symbol, or a Python number that never changes."""
        if not self.is_number(value):
            return self.array(value).symbol
        if isinstance(value, np.generic):
            value = value.item()
        return self.feed(value.register) if type(value) is Number else value

    def tensor(self, operand: Any, dtype: Any) -> Symbol:
        if not getattr(operand, "is_number", True):
            return operand
        return self.trace.apply(lambda rank: Move(), [operand], Wanted(data_type(dtype)))

    def array(self, value: Any, dtype: Any = None) -> Array:
        """What NumPy would read something as. `dtype` applies if it is not an array already."""
        if type(value) is Array:
            return value
        for leaf in leaves(value):
            kind = leaf.__class__
            if any(hasattr(kind, name) for name in ("__array_ufunc__", "__array_wrap__")) and not (
                issubclass(kind, np.generic) or kind in (np.ndarray, np.memmap, self.array_class)
            ):
                self.refuse(f"a {kind.__name__} has operators of its own, and is not traced; pass its array")
        if (register := self.register(value)) is not None:
            return _borrowing(self.wrapped(self.host.derive(np.asarray, register, dtype)), value)
        if type(value) is Selection:
            value.known()
        parts = [self.array(item, dtype) for item in value]
        return np.stack(parts if dtype is None else [part.astype(dtype) for part in parts])  # type: ignore[return-value]

    def stored(self, value: Any, dtype: np.dtype[Any]) -> Any:
        """A value as an assignment converts it."""
        dtype = dtype.newbyteorder("=")
        if self.is_number(value):
            return self.wrapped(self.derived(_stored, dtype, value))
        return Array(self, Storage(ufuncs.converted(self, self.array(value, dtype), dtype)))

    def operate(self, ufunc: Any, python: Callable[..., Any], operands: Any) -> Any:
        """An operator. Between Python's own numbers and lists it keeps Python's meaning."""
        if not any(
            type(x) is Selection or issubclass(x.__class__, (np.ndarray, self.array_class)) for x in operands
        ):
            if all(type(x) is not Array for x in operands):
                return self.call(python, *operands)
            if all(x.__class__ in (int, float, bool) for x in operands):
                return self._as_python(ufunc, operands)
        if ufunc in (np.equal, np.not_equal) and any(x is None or isinstance(x, str) for x in operands):
            self.refuse("comparing an array with None or a string is not traced; use `is` or isinstance")
        if ufunc is np.power and type(operands[0]) is Array and operands[0].dtype == bool:
            self.refuse("a power of bools is not traced; use astype first")
        return self.call(ufunc, *operands)

    def _as_python(self, ufunc: Any, operands: Sequence[Any]) -> Any:
        """Python's arithmetic on a number that came from an array."""
        lead = next(x for x in operands if type(x) is Array)
        whole = float not in (x.__class__ for x in operands)
        if whole and ufunc in (np.add, np.subtract, np.multiply, np.floor_divide, np.remainder, np.negative):
            operands = [x.astype(np.int64) if type(x) is Array else x for x in operands]
            if ufunc in (np.add, np.subtract, np.multiply):
                nearly = ufunc(*(x * 1.0 for x in operands))
                lead.note(Demand("a Python integer from an array must fit 62 bits"), abs(nearly) < 2.0**62)
        elif ufunc is np.divmod or (whole and ufunc not in (np.true_divide, *ufuncs.COMPARISONS)):
            self.refuse(
                "this arithmetic on a Python number from an array is not traced; leave out int() or .item()"
            )
        if ufunc in (np.true_divide, np.floor_divide, np.remainder):
            lead.note(Demand("division by zero"), operands[1] != 0)
        if ufunc is np.power:
            lead.note(Demand("a power is complex"), np.logical_or(operands[0] >= 0, operands[1] % 1 == 0))
        return self.call(ufunc, *operands).item()

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if self.finished:
            raise InvalidArguments("a value was kept from inside a function under tw.jit; return it instead")
        try:
            args, kwargs = mapped(Callee.real, (args, kwargs))
            if isinstance(function, np.ufunc) or vectorized.is_vectorized(function):
                args, outs = args[: function.nin], args[function.nin :]
                kwargs |= {"out": outs} if outs else {}
            out = kwargs.pop("out", None)
            if out is None or (type(out) is tuple and all(each is None for each in out)):
                return self._call(function, args, kwargs)
            return self._call_into(out if type(out) is tuple else (out,), function, args, kwargs)
        except Error as error:
            self.refusal = self.refusal or error
            raise

    def _call_into(self, outs: Sequence[Any], function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        elementwise = hasattr(function, "nin") or function is np.clip
        where = kwargs.pop("where", True) if elementwise else True
        casting = kwargs.get("casting", "same_kind") if elementwise else "equiv"
        found = self._call(function, args, kwargs)
        values = [x if type(x) is Selection else self.array(x) for x in (found if len(outs) > 1 else [found])]
        if not elementwise and (values[0].dtype, values[0].shape) != (outs[0].dtype, outs[0].shape):
            raise Unimplemented(
                f"out= of {spelled(function)} is traced only with the result's type and shape"
            )
        written = [
            x if out is None else assignment.into(out, x, casting, where)
            for out, x in zip(outs, values, strict=True)
        ]
        return written[0] if len(outs) == 1 else tuple(written)

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given, is_ufunc = list(leaves((args, kwargs))), hasattr(function, "nin") and function is not np.matmul
        if function is not operator.setitem and any(type(x) is Selection for x in given):
            direct = any(type(x) is Selection for x in (*args, *kwargs.values()))
            return selections.call(function, args, kwargs) if direct else self.array(args)
        self.transposed |= kwargs.get("order") == "f" or any(type(x) is str and x == "F" for x in given)
        traced = any(type(x) is Array for x in given)
        if traced and function is operator.getitem and (args[0] is np.r_ or args[0] is np.c_):
            return functions.joined(self, *args)
        if (
            traced
            and getattr(function, "__module__", None) in ("math", "cmath")
            and None in map(self.register, given)
        ):
            self.refuse(
                f"{spelled(function)} needs a number that no kernel has yet found; use NumPy's function"
            )
        rule = (
            functools.partial(ufuncs.apply, self, function) if is_ufunc else functions.FUNCTIONS.get(function)
        )
        if (
            rule
            and args
            and not is_ufunc
            and function not in _TAKE_SEQUENCES
            and (traced or isinstance(args[0], Proxy))
        ):
            lone = function in (np.where, np.isclose, np.allclose) and self.is_number(args[0])
            args = args if lone else (self.array(args[0]), *args[1:])
        if rule:  # a long list or a buffer
            args = [self.array(x) if isinstance(x, Proxy) else x for x in args]
            given = list(leaves((args, kwargs)))
        if args and type(args[0]) is Array and self._shares(function, *args):
            return called(function, rule, args, kwargs)
        known = self.register((list(args), kwargs))
        known = known and self.host.derive(
            _evaluate, np.zeros if function is np.empty else function, self._errors(), known
        )
        if function in _CREATE:
            found = self._created(function, args, kwargs, known)
        elif function is np.arange and known and not known.dynamic and len(known.value) >= LARGE:
            found = self._if_traceable(
                function, functools.partial(rearranging.arange, self.array(0)), args, kwargs
            )
        elif known is None:
            return (
                called(function, rule, args, kwargs)
                if not _is_scalar_type(function)
                else _array_or_scalar(self.array(*args).astype(function, copy=False))
            )
        else:
            found = self._if_traceable(function, rule, args, kwargs) if self.is_large(given) else None
        if found is None:
            return self._eager(function, args, kwargs, known)
        for n, each in enumerate(found if type(found) is tuple else [found]):
            if known and type(each) is Array and not each.steps and each.storage.known is None and each.ndim:
                each.storage.known = (
                    self.host.derive(operator.getitem, known, n) if type(found) is tuple else known
                )
        return found

    def _errors(self) -> dict[str, Any]:
        return {key: value for key, value in np.geterr().items() if value != self.errors[key]}  # type: ignore[literal-required]

    def _shares(self, function: Any, a: Array, key: Any = None, *_: Any) -> bool:
        """Whether the result is a view, or the call a write."""
        if function is operator.getitem:
            return not any(isinstance(x, str) for x in leaves(key)) and selections.is_plain(a, key)
        return function in functions.ALWAYS or (function is np.ndarray.view and a.dtype.names is None)

    def _created(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], known: Register | None
    ) -> Any:
        shape, *rest = args or [kwargs.pop("shape")]
        if known and math.prod(indices(shape)) < LARGE:
            return None
        return functions.created(self, function, shape, *rest, **kwargs)

    def _if_traceable(self, function: Any, rule: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        refusal = self.refusal
        try:
            found = called(function, rule, args, kwargs)
        except Error:
            self.refusal = refusal
            return None
        return found if type(found) is tuple or (type(found) is Array and found.ndim) else None

    def _eager(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], known: Any) -> Any:
        """NumPy's own answer, for operands that do not depend on the arrays that were passed."""
        given = list(leaves((args, kwargs)))
        if any(isinstance(x, types.FunctionType | Iterator) for x in given):  # which cannot be run again
            known = self.host.derive(_evaluate, function, {}, self.concrete((list(args), kwargs)))
        try:
            found = self.wrapped(known)
        except ValueError as error:
            if "read-only" in str(error):
                self.refuse(
                    f"{spelled(function)} writes to its operand; assign through a mask or a slice instead"
                )
            raise
        for result, operand in itertools.product(leaves(found), given):
            if type(result) is type(operand) is Array and np.may_share_memory(
                result.known("").value, operand.known("").value
            ):
                result.doubts += result.doubted(), operand.doubted()
            elif function is np.frombuffer and type(result) is Array:
                _borrowing(result, operand)
        return found


def _array_or_scalar(array: Array) -> Any:
    return array if array.ndim else array[()]


def _borrowing(array: Array, lender: Any) -> Array:
    """A write to what NumPy reads from a buffer or an `__array__` would go to that."""
    if isinstance(lender, Proxy) and not isinstance(lender, list | tuple):
        array.doubts += (array.doubted(),)
    return array


def _is_scalar_type(function: Any) -> bool:
    return isinstance(function, type) and issubclass(function, np.generic)

"""Gives a function stand-ins for all that it can find, so that every read goes through a register.

Its code runs unchanged, in a copy whose globals and closure are lifted. That is how `np.zeros`, `np.asarray`
and `TABLE[indices]` are traced, although NumPy offers no hook for them. What is not understood is handed over
as it is, and the trace then serves only this call.
"""

from __future__ import annotations

import builtins
import collections
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...memory.storage import Memory
from .. import vectorized
from .bytecode import names_in, only_appends, reads_outside, tests_identity
from .effects import Effect, left_behind, refill, setter
from .host import Register
from .libraries import Libraries, for_code, is_users, real_class, root_of
from .proxies import Proxy
from .tracer import Tracer
from .trees import IMMUTABLE, leaves
from .values import Array, Number, Storage

_MISSING = object()
_LONG = 64  # numbers, from which a list is data


def _cell(function: Any, index: int) -> Any:
    try:
        return function.__closure__[index].cell_contents
    except ValueError:
        return _MISSING


def _is_data(value: Any) -> bool:
    """A long list of numbers, or of lists of them."""
    count = 1
    while type(value) in (list, tuple) and value:
        count, value = count * len(value), value[0]
    return count > _LONG and isinstance(value, int | float | np.generic)


class _Globals(dict[str, Any]):
    """It holds only what the function has assigned."""

    def __init__(self, lifter: Lifter, real: dict[str, Any]) -> None:
        self.lifter, self.real, self._read = lifter, real, dict[str, Any]()
        self["__builtins__"] = vars(builtins) | {"__import__": lifter.imported}

    def __missing__(self, name: str) -> Any:
        code, host = sys._getframe(1).f_code, self.lifter.tracer.host
        if name not in self._read:
            register = host.source(self.real.get, name, _MISSING)
            if register.value is _MISSING:
                self._read[name] = self.lifter.libraries.member(
                    vars(builtins)[register.pin() and name], "builtins", name
                )
            elif type(register.value) is list and only_appends(code, name):
                return self.lifter.log(register)
            else:
                self._read[name] = self.lifter.lift(register)
        return for_code(code, self._read[name])


class Lifter:
    def __init__(self, tracer: Tracer, inline: Callable[[Any], Any]) -> None:
        self.tracer, self._host, self._inline = tracer, tracer.host, inline
        self.origins: dict[int, Register] = {}  # by a stand-in's id, what it stands for
        self._seen: dict[int, tuple[Register, Any]] = {}
        self._globals: dict[int, _Globals] = {}
        self._changes: list[Callable[[], Iterator[Effect]]] = []
        self.classes: dict[type, dict[str, Any]] = {}
        self._names: set[str] = set()  # that lifted code uses
        self._logs: set[int] = set()
        self._handed_over: list[Any] = []
        self._tests_identity = False
        self.libraries = Libraries(tracer, self.seen_class)

    def arguments(self, root: Register) -> Any:
        """Those of a call, whose number and names the caller has already matched."""
        keys = root.value if isinstance(root.value, dict) else range(len(root.value))
        found = {key: self._datum(self._host.derive(operator.getitem, root, key), True) for key in keys}
        return found if isinstance(root.value, dict) else list(found.values())

    def _datum(self, register: Register, passed: bool) -> Any:
        """What is held in something, and so may be taken to code that tests its identity."""
        return real_class(self.lift(register, passed))

    def lift(self, register: Register, passed: bool = False) -> Any:
        """`passed` arrays came as arguments, and only kernels read them."""
        value, kind = register.value, type(register.value)
        if kind is int or (kind is float and math.isfinite(value)) or issubclass(kind, np.number):
            return Number(self.tracer, register)
        if issubclass(kind, IMMUTABLE) and not callable(value) and not (kind is bytes and len(value) > _LONG):
            self.seen_class(kind)
            return register.pin()
        if id(value) in self._seen and kind is not tuple:
            earlier, found = self._seen[id(value)]
            self._host.derive(operator.is_, register, earlier).pin()
            register.any_shape = True
            return found
        found = self._lift(register, passed)
        self._seen[id(value)] = register, found
        self.origins[id(found)] = register
        return found

    def _lift(self, register: Register, passed: bool) -> Any:
        value, kind, derive = register.value, type(register.value), self._host.derive

        def part(name: str) -> Any:
            return self.lift(derive(getattr, register, name))

        if kind in (np.ndarray, np.memmap, Memory) or (root_of(kind.__module__), kind.__name__) == (
            "cupy",
            "ndarray",
        ):
            return self._array(register, passed)
        if (
            not isinstance(value, type)
            and any(hasattr(kind, f"__array_{n}__") for n in ("ufunc", "wrap", "namespace"))
            and not vectorized.is_vectorized(value)
        ):
            is_tensor = hasattr(kind, "__dlpack__") and not isinstance(value, np.ndarray)
            advice = (
                "use tw.fuse"
                if is_tensor
                else f"pass {'its .data and .mask' if np.ma.isMA(value) else 'np.asarray() of it'}"
            )
            self.tracer.refuse(f"a {kind.__name__} has operators of its own, which are not NumPy's; {advice}")
        if _is_data(value):
            return Proxy.of(self, register, passed)
        if kind in (list, tuple, dict, collections.OrderedDict) or (
            isinstance(value, tuple) and hasattr(kind, "_make")
        ):
            return self._container(register, passed)
        if kind is slice:
            return slice(*map(part, ("start", "stop", "step")))
        if kind is types.MethodType:
            return types.MethodType(part("__func__"), part("__self__"))
        if kind is functools.partial:
            return functools.partial(part("func"), *part("args"), **part("keywords"))
        if kind is types.FunctionType and is_users(value.__globals__.get("__name__")):
            return self._function(register)
        if self._inline(value):
            return part("__wrapped__")
        if kind is types.ModuleType:
            return (
                Proxy.of(self, register, False)
                if is_users(value.__name__)
                else self.libraries.member(register.pin(), "", "")
            )
        if isinstance(value, type) and is_users(value.__module__):
            return self.seen_class(register.pin())
        if callable(value) and not is_users(kind.__module__):
            owner = getattr(value, "__self__", None)
            if not isinstance(owner, types.ModuleType | types.NoneType | np.ufunc | type):
                self._hand_over(owner)
            module = getattr(value, "__module__", None) or (
                "numpy" if isinstance(owner or value, np.ufunc) else kind.__module__
            )
            return self.libraries.member(register.pin(), module, getattr(value, "__name__", ""))
        readable = (
            hasattr(kind, "__array__")
            or root_of(kind.__module__) == "array"
            or kind in (bytes, bytearray, memoryview)
        )
        plain = all(
            is_users(base.__module__) or base.__module__ in ("abc", "typing") for base in kind.__mro__[:-1]
        )
        if readable or plain or kind is types.SimpleNamespace:
            return Proxy.of(self, register, passed and dataclasses.is_dataclass(value))
        return self._hand_over(value)

    def _hand_over(self, value: Any) -> Any:
        self.tracer.volatile = True
        self._handed_over.append(value)
        return value

    def _array(self, register: Register, passed: bool) -> Array:
        value, tracer = register.value, self.tracer
        on_host = isinstance(value, np.ndarray)
        if not on_host:
            tracer.array_class = type(value)
            self._host.derive(getattr, register, "engine" if type(value) is Memory else "device").pin()
        storage = Storage(None, register, register)
        if not on_host or (passed and value.dtype.kind not in "OSU" and value.dtype.names is None):
            register.any_shape = True
            storage.symbol, storage.known = tracer.feed(register), None
        tracer.sources.append(storage)
        return Array(tracer, storage)

    def _container(self, register: Register, passed: bool) -> Any:
        value, derive = register.value, self._host.derive
        self.tracer.volatile |= id(value) in self._logs
        keys = derive(list, register).pin() if isinstance(value, dict) else range(derive(len, register).pin())
        items = (self._datum(derive(operator.getitem, register, key), passed) for key in keys)
        if isinstance(value, tuple):
            return getattr(self.seen_class(type(value)), "_make", tuple)(items)
        copy = type(value)()
        self._seen[id(value)] = register, copy  # it may hold itself
        copy.update(zip(keys, items, strict=True)) if isinstance(value, dict) else copy.extend(items)
        before = copy.copy()

        def changes() -> Iterator[Effect]:
            flat = ([*x, *x.values()] if isinstance(x, dict) else x for x in (before, copy))
            if len(before) != len(copy) or not all(map(operator.is_, *flat)):
                yield Effect(refill, register, copy.copy())

        self._changes.append(changes)
        return copy

    def _function(self, register: Register) -> Any:
        function, derive = register.value, self._host.derive
        code, real = derive(getattr, register, "__code__").pin(), function.__globals__
        derive(lambda f: f.__globals__ is real, register).pin()
        self._names.update(names_in(code))
        self._tests_identity |= tests_identity(code)
        if id(real) not in self._globals:
            self._globals[id(real)] = _Globals(self, real)
        cells = tuple(
            self._seen.get(id(cell), (0, None))[1] or types.CellType() for cell in function.__closure__ or ()
        )
        copy = types.FunctionType(code, self._globals[id(real)], function.__name__, None, cells)
        self._seen[id(function)] = register, copy  # it may call itself
        for index, (name, own) in enumerate(zip(code.co_freevars, cells, strict=True)):
            self._fill(
                own,
                derive(lambda f, index=index: f.__closure__[index], register),
                derive(_cell, register, index),
                only_appends(code, name),
                code,
            )
        for name in (
            "__defaults__",
            "__kwdefaults__",
            *["__dict__"] * bool(vars(function).keys() - {"__wrapped__"}),
        ):
            setattr(copy, name, self.lift(derive(getattr, register, name)))
        return _with_real_classes(copy) if tests_identity(code) else copy

    def _fill(
        self, own: types.CellType, cell: Register, contents: Register, is_log: bool, code: types.CodeType
    ) -> None:
        """Closures that share a variable share its stand-in."""
        if id(cell.value) in self._seen:
            self._host.derive(operator.is_, cell, self._seen[id(cell.value)][0]).pin()
            if type(own.cell_contents if _is_set(own) else None) is _Log and not is_log:
                self.tracer.volatile, own.cell_contents = True, contents.value
            return
        self._seen[id(cell.value)] = cell, own
        if contents.value is _MISSING:
            contents.pin()
        elif type(contents.value) is list and is_log:
            own.cell_contents = self.log(contents)
        else:
            own.cell_contents = for_code(code, self.lift(contents))
        before = own.cell_contents if _is_set(own) else _MISSING

        def changes() -> Iterator[Effect]:
            if _is_set(own) and own.cell_contents is not before and own.cell_contents is not contents.value:
                yield Effect(setter("cell_contents"), cell, own.cell_contents)

        self._changes.append(changes)

    def log(self, register: Register) -> Any:
        """A list that is only appended to. Like a print, a constant entry is made only when traced."""
        self._logs.add(id(register.value))
        self.tracer.volatile |= id(register.value) in self._seen

        def append(value: Any) -> None:
            if all(issubclass(type(leaf), IMMUTABLE) for leaf in leaves(value)):
                register.value.append(value)
            else:
                self._changes.append(lambda: iter([Effect(list.append, register, value)]))

        return _Log(append)

    def imported(self, *args: Any) -> Any:
        return self.lift(self._host.constant(builtins.__import__(*args)))

    def seen_class(self, kind: type) -> Any:
        """Its own code runs unlifted, so `finish` must see whether any can have."""
        for base in kind.__mro__:
            if is_users(base.__module__):
                self.classes.setdefault(base, dict(vars(base)))
        return kind

    def attribute(self, register: Register, name: str, passed: bool) -> Any:
        found = self._host.derive(getattr, register, name, _MISSING)
        return (
            self._datum(found, passed)
            if found.value is not _MISSING
            else getattr(found.pin() and register.value, name)
        )

    def refuse_deletion(self, name: str) -> None:
        self.tracer.refuse(
            f"deleting .{name} is not traced; set it to None, or delete it outside the function"
        )

    def accessor(self, register: Register, name: str, which: str) -> Any:
        """The lifted getter or setter of a property, if the attribute is one."""
        kind = type(register.value)
        found = inspect.getattr_static(kind, name, None)
        if type(found) is not property or not isinstance(getattr(found, which), types.FunctionType):
            return None
        return self.lift(self._host.derive(getattr, self._host.source(getattr, kind, name), which))

    def special(self, proxy: Proxy, name: str, *args: Any, **kwargs: Any) -> Any:
        register = Proxy.register(proxy)
        kind = type(register.value)
        method = getattr(kind, name)
        if isinstance(method, types.FunctionType) and name != "__array__":
            return self.lift(self._host.source(getattr, kind, name))(proxy, *args, **kwargs)
        if any(type(x) is Array for x in args) and name not in ("__getitem__", "__setitem__"):
            return NotImplemented  # which leaves it to the array
        if name in ("__len__", "__bool__"):
            return self._host.derive(method, register).pin()
        real, (args, kwargs) = self.tracer.concrete(proxy), self.tracer.concrete((args, kwargs))
        return method(real, *args, **kwargs)

    def finish(self) -> list[Effect]:
        """What the function has changed outside itself."""
        for kind, before in self.classes.items():
            self._check_class(kind, before)
        effects = [effect for changes in self._changes for effect in changes()]
        visited: set[int] = set()
        for holder in (*self._handed_over, *self.classes):
            strays = list(left_behind(self._host, holder, visited))
            effects, self.tracer.volatile = effects + strays, self.tracer.volatile or bool(strays)
        if self._tests_identity:
            self._host.derive(_count_distinct, *(register for register, _ in self._seen.values())).pin()
        for register, found in list(self._seen.values()):
            if isinstance(found, Proxy):
                written = Proxy.written(found).items()
                effects += (Effect(setter(name), register, x) for name, x in written)
        for each in self._globals.values():
            if assigned := {name: value for name, value in each.items() if name[:2] != "__"}:
                effects.append(Effect(dict.update, self._host.constant(each.real), assigned))
        for effect, (register, _) in itertools.product(effects, list(self._seen.values())):
            if type(register.value) is type(effect.target.value) and register is not effect.target:
                self._host.derive(operator.is_, register, effect.target).pin()
        return effects

    def _check_class(self, kind: type, before: dict[str, Any]) -> None:
        fields = {
            *getattr(kind, "_fields", ()),
            *getattr(kind, "__dataclass_fields__", ()),
            *getattr(kind, "__slots__", ()),
        }
        by_string = bool(self._names & {"getattr", "vars", "attrgetter"})
        for name, value in dict(vars(kind)).items():
            if name[:2] == "__":
                self.tracer.volatile |= (
                    name != "__annotate_func__" and reads_outside(value) and is_users(value.__module__)
                )
            elif issubclass(kind, enum.Enum):
                self.tracer.volatile |= name in self._names and isinstance(
                    value, types.FunctionType | property | classmethod | staticmethod
                )
            elif name in self._names or (by_string and not callable(value) and name[0] != "_"):
                plain = issubclass(type(value), IMMUTABLE) and before.get(name) is value
                if plain:
                    self._host.source(getattr, kind, name).pin()
                self.tracer.volatile |= not plain and name not in fields


@dataclasses.dataclass
class _Log:
    append: Callable[[Any], None]


def _count_distinct(*values: Any) -> int:
    return len(set(map(id, values)))


def _is_set(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _with_real_classes(function: Any) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(real_class, args), **{key: real_class(value) for key, value in kwargs.items()})

    return call

"""Gives a function stand-ins for all that it can find, so that every read goes through a register.

Its code runs unchanged, in a copy whose globals and closure are lifted. That is how `np.zeros`, `np.asarray`
and `TABLE[indices]` are traced, although NumPy offers no hook for them. What is not understood is handed over
as it is, and the trace then serves only this call.
"""

from __future__ import annotations

import builtins
import collections
import dataclasses
import dis
import enum
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...memory.dtypes import F32, F64
from ...memory.storage import Memory
from .. import vectorized
from ..fuse import Fused
from ..symbols import Symbol
from .host import Register
from .proxies import Callee, Proxy
from .tracer import IMMUTABLE, Tracer, leaves, mapped
from .values import Array, Number, Storage

_LIBRARIES = {"numpy", "cupy", "cupyx", "scipy", "numba", "ml_dtypes", "torch", "jax", "pandas", "tilewise"}
_COMPUTING = {"numpy", "math", "cmath"}  # whose functions are traced, or worked out again at each call
_STATELESS = {
    *(
        "builtins",
        "operator",
        "_operator",
        "functools",
        "_functools",
        "itertools",
        "collections",
        "dataclasses",
    ),
    *("typing", "types", "copy", "numbers", "contextlib", "enum", "abc", "warnings", "ml_dtypes", "tilewise"),
}
_STATEFUL = {
    *("open", "input", "globals", "locals", "eval", "exec", "id", "super", "__import__", "get_num_threads"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "geterr", "seterr"),
    *("save", "savez", "savez_compressed", "savetxt"),
}
_MISSING = object()
_LONG = 64  # numbers, from which a list is data


def _root(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_users(module: Any) -> bool:
    return _root(module) not in _LIBRARIES and _root(module) not in sys.stdlib_module_names


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*dis.get_instructions(code), *itertools.chain.from_iterable(map(_instructions, inner))]


def _tests_identity(code: types.CodeType) -> bool:
    """Whether it has an `is` that a stand-in for a class would fail."""
    return any(
        b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in itertools.pairwise(_instructions(code))
    )


def _only_appends(code: types.CodeType, name: str) -> bool:
    pairs = itertools.pairwise(_instructions(code))
    return all(
        b.argval == "append"
        for a, b in pairs
        if a.argval == name and a.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
    )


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
                self._read[name] = self.lifter.library(
                    vars(builtins)[register.pin() and name], "builtins", name
                )
            elif type(register.value) is list and _only_appends(code, name):
                return self.lifter.log(register)
            else:
                self._read[name] = self.lifter.lift(register)
        return _for(code, self._read[name])


def _for(code: types.CodeType, value: Any) -> Any:
    real = Callee.real(value)
    return real if isinstance(real, type) and real is not type and _tests_identity(code) else value


class _Library(types.ModuleType):
    def __init__(self, lifter: Lifter, real: types.ModuleType) -> None:
        vars(self).update(_lifter=lifter, _real=real)

    def __getattr__(self, name: str) -> Any:
        return _for(
            sys._getframe(1).f_code,
            self._lifter.library(getattr(self._real, name), self._real.__name__, name),
        )


@dataclasses.dataclass
class Effect:
    """`apply(target, value)` is to follow the kernels."""

    apply: Callable[[Any, Any], Any]
    target: Register
    value: Any


class Lifter:
    def __init__(self, tracer: Tracer, inline: Callable[[Any], Any]) -> None:
        self.tracer, self._host, self._inline = tracer, tracer.host, inline
        self.origins: dict[int, Register] = {}  # of each stand-in that is a plain container or function
        self._seen: dict[int, tuple[Register, Any]] = {}
        self._globals: dict[int, _Globals] = {}
        self._changes: list[Callable[[], Iterator[Effect]]] = []
        self.classes: dict[type, dict[str, Any]] = {}
        self._names: set[str] = set()  # that lifted code uses
        self._logs: set[int] = set()

    def arguments(self, root: Register) -> Any:
        """Those of a call, whose number and names the caller has already matched."""
        keys = root.value if isinstance(root.value, dict) else range(len(root.value))
        found = {key: self.lift(self._host.derive(operator.getitem, root, key), True) for key in keys}
        return found if isinstance(root.value, dict) else list(found.values())

    def lift(self, register: Register, passed: bool = False) -> Any:
        """`passed` arrays came as arguments, and only kernels read them."""
        value, kind = register.value, type(register.value)
        if kind in (int, float) or issubclass(kind, np.number):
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

        if kind in (np.ndarray, np.memmap, Memory) or (_root(kind.__module__), kind.__name__) == (
            "cupy",
            "ndarray",
        ):
            return self._array(register, passed)
        if (
            not isinstance(value, type)
            and any(hasattr(kind, f"__array_{n}__") for n in ("ufunc", "wrap", "namespace"))
            and not vectorized.is_vectorized(value)
        ):
            advice = (
                "use tw.fuse"
                if hasattr(kind, "__dlpack__") and not isinstance(value, np.ndarray)
                else "pass np.asarray() of it"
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
        if kind is types.FunctionType and _is_users(value.__globals__.get("__name__")):
            return self._function(register)
        if self._inline(value):
            return part("__wrapped__")
        if kind is types.ModuleType:
            return (
                Proxy.of(self, register, False)
                if _is_users(value.__name__)
                else self.library(register.pin(), "", "")
            )
        if isinstance(value, type) and _is_users(value.__module__):
            return self.seen_class(register.pin())
        if callable(value) and not _is_users(kind.__module__):
            owner = getattr(value, "__self__", None)
            self.tracer.volatile |= not isinstance(owner, types.ModuleType | types.NoneType | np.ufunc | type)
            module = getattr(value, "__module__", None) or (
                "numpy" if isinstance(owner or value, np.ufunc) else kind.__module__
            )
            return self.library(register.pin(), module, getattr(value, "__name__", ""))
        readable = (
            hasattr(kind, "__array__")
            or _root(kind.__module__) == "array"
            or kind in (bytes, bytearray, memoryview)
        )
        plain = all(
            _is_users(base.__module__) or base.__module__ in ("abc", "typing") for base in kind.__mro__[:-1]
        )
        if readable or plain or kind is types.SimpleNamespace:
            return Proxy.of(self, register, passed and dataclasses.is_dataclass(value))
        self.tracer.volatile = True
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
        items = (self.lift(derive(operator.getitem, register, key), passed) for key in keys)
        if isinstance(value, tuple):
            return getattr(self.seen_class(type(value)), "_make", tuple)(items)
        copy = type(value)()
        self._seen[id(value)] = register, copy  # it may hold itself
        copy.update(zip(keys, items, strict=True)) if isinstance(value, dict) else copy.extend(items)
        before = copy.copy()

        def changes() -> Iterator[Effect]:
            flat = ([*x, *x.values()] if isinstance(x, dict) else x for x in (before, copy))
            if len(before) != len(copy) or not all(map(operator.is_, *flat)):
                yield Effect(_refill, register, copy.copy())

        self._changes.append(changes)
        return copy

    def _function(self, register: Register) -> Any:
        function, derive = register.value, self._host.derive
        code, real = derive(getattr, register, "__code__").pin(), function.__globals__
        derive(lambda f: f.__globals__ is real, register).pin()
        self._names.update(op.argval for op in _instructions(code) if op.opcode in dis.hasname)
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
                _only_appends(code, name),
                code,
            )
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(
                copy,
                name,
                self.lift(derive(getattr, register, name))
                if name != "__dict__" or vars(function).keys() - {"__wrapped__"}
                else {},
            )
        return copy

    def _fill(
        self, own: types.CellType, cell: Register, contents: Register, is_log: bool, code: types.CodeType
    ) -> None:
        """Closures that share a variable share its stand-in."""
        if id(cell.value) in self._seen:
            self._host.derive(operator.is_, cell, self._seen[id(cell.value)][0]).pin()
            if type(own.cell_contents if _holds(own) else None) is _Log and not is_log:
                self.tracer.volatile, own.cell_contents = True, contents.value
            return
        self._seen[id(cell.value)] = cell, own
        if contents.value is _MISSING:
            contents.pin()
        elif type(contents.value) is list and is_log:
            own.cell_contents = self.log(contents)
        else:
            own.cell_contents = _for(code, self.lift(contents))
        before = own.cell_contents if _holds(own) else _MISSING

        def changes() -> Iterator[Effect]:
            if _holds(own) and own.cell_contents is not before and own.cell_contents is not contents.value:
                yield Effect(functools.partial(_set, "cell_contents"), cell, own.cell_contents)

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

    def library(self, value: Any, module: str, name: str) -> Any:
        """What a library has under some name. Nothing is taken to replace it."""
        root, tracer = _root(module), self.tracer
        if isinstance(value, types.ModuleType):
            return _Library(self, value)
        if root in ("cupy", "cupyx") and name not in ("ndarray",) and "random" not in module:
            twin = (
                np.linalg
                if module.endswith("linalg")
                else __import__("scipy.special").special
                if "special" in module
                else np
            )
            if name == "get_array_module":
                return lambda *_: _Library(
                    self, sys.modules["cupy"] if tracer.array_class is not np.ndarray else np
                )
            if hasattr(twin, name) and tracer.array_class is not np.ndarray:
                value, root = getattr(twin, name), "numpy"
        if issubclass(type(value), IMMUTABLE) and not callable(value):
            return value
        if name in _STATEFUL or "random" in module:
            tracer.volatile = True
            return (
                Callee(value, self._call_once) if root == "numpy" and not isinstance(value, type) else value
            )
        if value is type:
            return Callee(
                type, lambda _, *args: self.seen_class(args[0].__class__) if len(args) == 1 else type(*args)
            )
        if isinstance(value, type):
            tracer.volatile |= root not in _STATELESS and root not in _COMPUTING
            return (
                Callee(value, tracer.call)
                if value in (int, float) or issubclass(value, np.number | np.bool_)
                else value
            )
        if isinstance(value, Fused):
            return Callee(value, self._call_fused)
        if root in _COMPUTING or isinstance(value, np.ufunc) or vectorized.is_vectorized(value):
            return Callee(value, tracer.call) if type(value).__name__ != "IndexExpression" else value
        tracer.volatile |= root not in _STATELESS or hasattr(value, "cache_clear")
        return value

    def imported(self, *args: Any) -> Any:
        return self.lift(self._host.constant(builtins.__import__(*args)))

    def _call_once(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self.tracer.concrete((args, kwargs))
        return self.tracer.wrapped(self._host.constant(function(*args, **kwargs)))

    def _call_fused(self, function: Fused, *args: Any, **kwargs: Any) -> Any:
        """Under `fuse`'s rules, with its results narrowed to their types."""
        tracer, trace = self.tracer, self.tracer.trace
        given = [x for x in leaves((args, kwargs)) if type(x) is Array]
        args, kwargs = mapped(
            lambda x: tracer.symbol(x) if type(x) in (Array, Number) else Callee.real(x), (args, kwargs)
        )
        trace.carry = F64 if any(x.dtype == np.float64 for x in given) else F32
        try:
            found = function(*args, **kwargs)
        finally:
            trace.carry = None
        tracer.volatile = True  # what it finds elsewhere is not lifted
        return mapped(
            lambda x: Array(tracer, Storage(x.astype(x.info.dtype))) if type(x) is Symbol else x, found
        )

    def seen_class(self, kind: type) -> Any:
        """Its own code runs unlifted, so `finish` must see whether any can have."""
        for base in kind.__mro__:
            if _is_users(base.__module__):
                self.classes.setdefault(base, dict(vars(base)))
        return kind

    def attribute(self, register: Register, name: str, passed: bool) -> Any:
        found = self._host.derive(getattr, register, name, _MISSING)
        return (
            self.lift(found, passed)
            if found.value is not _MISSING
            else getattr(found.pin() and register.value, name)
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
        for register, found in list(self._seen.values()):
            if isinstance(found, Proxy):
                written = Proxy.written(found).items()
                effects += (Effect(functools.partial(_set, name), register, x) for name, x in written)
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
        for name, value in dict(vars(kind)).items():
            if name[:2] == "__":
                code = (
                    getattr(inspect.unwrap(value), "__code__", None)
                    if isinstance(value, types.FunctionType)
                    else None
                )
                self.tracer.volatile |= bool(
                    code
                    and not code.co_filename.startswith("<string")
                    and name != "__annotate_func__"
                    and any(op.opname in ("LOAD_GLOBAL", "LOAD_DEREF") for op in _instructions(code))
                    and _is_users(value.__module__)
                )
            elif name in self._names and not isinstance(value, enum.Enum) and not issubclass(kind, enum.Enum):
                plain = issubclass(type(value), IMMUTABLE) and before.get(name) is value
                if plain:
                    self._host.source(getattr, kind, name).pin()
                self.tracer.volatile |= not plain and name not in fields


@dataclasses.dataclass
class _Log:
    append: Callable[[Any], None]


def _holds(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _refill(real: Any, contents: Any) -> None:
    real.clear()
    real.update(contents) if isinstance(real, dict) else real.extend(contents)


def _set(name: str, real: Any, value: Any) -> None:
    setattr(real, name, value)

"""What a function can find other than in its arguments, and whether that has changed since it was traced.

A trace holds the values that its function captured, so it may serve a later call only while those stand. This
follows each global, closure variable and default, and then each attribute whose name any reached code uses.
That is more than the function reads. Whatever is not known to be safe means tracing at each call.
"""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..graphs.custom import CustomKernel
from ..memory.desc import MemoryDesc

_LIBRARIES = {"numpy", "ml_dtypes", "torch", "cupy", "jax", "tilewise", *sys.stdlib_module_names}
_STATELESS = {
    "builtins",
    "math",
    "_operator",
    "_functools",
    "functools",
    "itertools",
    "ml_dtypes",
    "tilewise",
}
_NUMPY_MAKERS = {"array", "asarray", "arange", "ones", "zeros", "full", "eye", "dtype", "errstate"}
_UNPREDICTABLE = re.compile(
    r"rand.*|get_num_threads|engine.*|open|input|print|[gs]etattr|attrgetter|methodcaller|vars|dir|globals|eval"
    r"|exec|type|__(dict|class|import|globals|getattribute)__"
)
_IMMUTABLE = (int, float, complex, str, bytes, range, slice, types.NoneType, types.EllipsisType, MemoryDesc)
_PLAIN_BASES = {"builtins", "abc", "typing", "enum"}
_NOT_CALLED = {
    "__init__",
    "__new__",
    "__post_init__",
    "__repr__",
    "__getstate__",
    "__setstate__",
    "__setattr__",
}
# What may turn an array into a number or a decision. The names that are left out only make other arrays.
_TRACED = {"astype", "clip", "round", "where", "concatenate", "shape", "ndim", "size", "dtype"}
_READING_NAMES = {*dir(np.ndarray), "numpy", "get", "reduce", "equal", "allclose", "is_nonzero"} - _TRACED
_READING_OPS = re.compile(r"\w*_IF_(TRUE|FALSE)|UNARY_NOT|CONTAINS_OP|BINARY_SUBSCR|GET_ITER|BINARY_OP [@\[]")
_MOST_CHECKS, _SMALL_BYTES = 200, 1 << 14


class _UnknowableError(Exception):
    pass


def _library(module: Any) -> str:
    root = str(module).partition(".")[0]
    return root if root in _LIBRARIES else ""


def _is_layer(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _identities(container: Any) -> list[int]:
    return list(map(id, (*container, *container.values()) if isinstance(container, dict) else container))


class _References(NamedTuple):
    """What some code, and the functions that are defined in it, refer to."""

    constants: list[Any]
    globals: set[str]
    attributes: set[str]
    may_read: bool  # whether it could turn an array into a number or a decision
    hides_state: bool  # whether it reaches objects other than by those names


@functools.lru_cache(maxsize=256)
def _uses(code: types.CodeType) -> _References:
    codes, constants = [code], []
    for each in codes:
        codes += [value for value in each.co_consts if isinstance(value, types.CodeType)]
        constants += [value for value in each.co_consts if not isinstance(value, types.CodeType)]
    instructions = [op for each in codes for op in dis.get_instructions(each)]
    named = [op for op in instructions if op.opcode in dis.hasname]
    return _References(
        constants,
        {op.argval for op in named if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")},
        {op.argval for op in named if op.opname not in ("LOAD_GLOBAL", "LOAD_NAME")},
        any(_READING_OPS.match(f"{op.opname} {op.argrepr}") for op in instructions),
        any(op.opname in ("IMPORT_NAME", "MATCH_CLASS") for op in instructions),
    )


class Watch:
    """Made before a function is traced, so that it sees what the function itself changes too.

    `owner` gives a method's object, which is not kept alive.
    """

    def __init__(self, function: Any, owner: Callable[[], Any] | None) -> None:
        self._owner = owner or object  # which gives one that nothing else is
        self._reads: list[Callable[[], Any]] = []  # each must give the same object again
        self._contents: list[Callable[[], Any]] = []  # and each of these an equal one
        self._seen: dict[int, Any] = {}  # which keeps their ids from being used again
        self._classes: set[type] = set()
        self._names: set[str] = set()
        # Each with the names that have been followed in it, and whether what they give may change.
        self._namespaces: list[tuple[Callable[[], Mapping[str, Any]], set[str], bool]] = []
        self._small_arrays: list[np.ndarray[Any, Any]] = []
        self._compares_bytes = False  # whether some trace depends on what is in those
        self._has_large_arrays = False  # whose contents would take too long to compare
        self._may_read = False  # whether some code could turn an array into a number or a decision
        try:
            self._visit([function])
            if owner is not None:
                self._visit_object(owner)
            self._follow_names()
            self._known = not any(map(_UNPREDICTABLE.fullmatch, self._names))
        except Exception:  # also whatever the user's objects raise on being asked, such as an empty cell
            self._known = False
        if not self._known:  # it will vouch for nothing, so it keeps nothing alive
            self._reads, self._contents, self._small_arrays, self._namespaces, self._seen = [], [], [], [], {}
        self._objects = list(map(operator.call, self._reads))
        self._values = list(map(operator.call, self._contents))
        self._bytes = list(map(np.ndarray.tobytes, self._small_arrays))

    def covers(self, constants: Sequence[Any]) -> bool:
        """Return whether it can vouch for a trace that took these numbers and arrays from outside."""
        numbers = [value for value in constants if isinstance(value, int | float)]
        arrays = [value for value in constants if not isinstance(value, int | float)]
        reads_arrays = self._may_read or not self._names.isdisjoint(_READING_NAMES)
        reads_arrays |= not all(map(self.has_seen, arrays))  # an array that it made may come from another
        if reads_arrays and self._has_large_arrays:
            return False
        # An array that goes straight to the kernel is read there. Arithmetic on one of rank 0 gives a number.
        if reads_arrays or (numbers and any(array.ndim == 0 for array in self._small_arrays)):
            self._compares_bytes = bool(self._small_arrays)
        return self.unchanged()

    def has_seen(self, value: Any) -> bool:
        """Return whether a value existed before the trace, so that the function did not make it."""
        return id(value) in self._seen

    def unchanged(self) -> bool:
        """Return whether everything that the function can reach is known to be as it was."""
        try:
            if not self._known or not all(map(operator.is_, map(operator.call, self._reads), self._objects)):
                return False
        except ValueError:  # a closure variable has been deleted
            return False
        if self._contents and list(map(operator.call, self._contents)) != self._values:
            return False
        return not self._compares_bytes or list(map(np.ndarray.tobytes, self._small_arrays)) == self._bytes

    def _follow(self, read: Callable[[], Any]) -> None:
        value = read()
        self._reads.append(read)
        self._visit([value])

    def _follow_names(self) -> None:
        while pending := [each for each in self._namespaces if self._names - each[1]]:
            for get, done, changes in pending:
                names = self._names - done
                done |= names
                for name in names & get().keys():
                    if changes:
                        self._follow(lambda get=get, name=name: get().get(name))  # type: ignore[misc]
                    elif name not in _TRACED and not isinstance(vars(np).get(name), np.ufunc):
                        self._visit([get()[name]])

    def _add_namespace(self, get: Callable[[], Mapping[str, Any]]) -> None:
        self._namespaces.append((get, set(), True))
        self._contents.append(lambda: len(get()))  # a new attribute may hide another

    def _visit(self, values: Iterable[Any]) -> None:
        for value in values:
            checks = len(self._reads) + len(self._contents)
            if checks > _MOST_CHECKS or len(self._seen) > 10 * _MOST_CHECKS or value is self._owner():
                raise _UnknowableError
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit_one(value)

    def _visit_one(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, enum.Enum):
            self._visit_object(lambda: value)
            self._visit([value.value])
        elif isinstance(
            value, (*_IMMUTABLE, np.number, np.bool_, np.dtype, np.finfo, np.iinfo, CustomKernel)
        ):
            pass
        elif isinstance(value, tuple | frozenset | list | set | dict) and not hasattr(kind, "__missing__"):
            if not isinstance(value, tuple | frozenset):
                self._contents.append(functools.partial(_identities, value))
            if hasattr(value, "__dict__"):
                self._add_namespace(lambda: vars(value))
            self._visit_class(kind)
            self._visit([*value, *(value.values() if isinstance(value, dict) else ())])
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._visit([value.__func__, getattr(value, "__self__", None)])
        elif isinstance(value, property):
            self._visit([value.fget])
        elif isinstance(value, functools.partial):
            self._visit([value.func, value.args, value.keywords])
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, types.FunctionType) and not _library(value.__globals__.get("__name__")):
            self._visit_function(value)
        elif isinstance(value, type) and not _library(value.__module__):
            self._visit_class(value)
            self._visit(getattr(value, name, None) for name in ("__init__", "__new__", "__post_init__"))
        elif hasattr(kind, "__dlpack__"):
            self._visit_array(value)
        elif callable(value) and _library(kind.__module__) and not _is_layer(value):
            self._visit_callable(value)
        elif (kind.__module__, kind.__name__) not in {("torch", "dtype"), ("collections", "_tuplegetter")}:
            self._visit_object(lambda: value)

    def _visit_module(self, module: types.ModuleType) -> None:
        library = _library(module.__name__)
        if not library and "__getattr__" not in vars(module):
            self._add_namespace(lambda: vars(module))
        elif library in {"numpy", "torch", "cupy", "jax", "operator", *_STATELESS}:
            self._namespaces.append((lambda: vars(module), set(), False))
        else:
            raise _UnknowableError

    def _visit_array(self, array: Any) -> None:
        if getattr(array.dtype, "hasobject", False):
            raise _UnknowableError
        self._contents.append(lambda: (array.shape, array.dtype))
        if type(array) is np.ndarray and array.nbytes <= _SMALL_BYTES:
            self._small_arrays.append(array)
        else:
            self._has_large_arrays = True

    def _visit_callable(self, value: Any) -> None:
        """A library's function or class. Its result must depend on its arguments alone."""
        name, module = getattr(value, "__name__", ""), getattr(value, "__module__", None) or "builtins"
        if _library(type(value).__module__) == "tilewise" and hasattr(value, "__wrapped__"):
            return self._visit([value.__wrapped__])  # a fused function
        if isinstance(value, np.ufunc) and getattr(np, name, None) is value:
            return None
        library = _library(value.__globals__["__name__"] if isinstance(value, types.FunctionType) else module)
        on_arrays = isinstance(value, type(np.concatenate)) or name in _NUMPY_MAKERS
        is_type = isinstance(value, type) and (issubclass(value, np.generic) or name in ("finfo", "iinfo"))
        closed = getattr(value, "__closure__", None) and library != "tilewise"
        known = (library in _STATELESS and not closed) or (library == "numpy" and on_arrays) or is_type
        if not known or _UNPREDICTABLE.fullmatch(name) or not name or vars(type(value)).get("cache_clear"):
            raise _UnknowableError
        self._may_read |= not (library == "tilewise" or is_type or name in _TRACED or name == "abs")
        return self._visit([getattr(value, "__self__", None)])

    def _visit_object(self, get: Callable[[], Any]) -> None:
        kind, owner = type(get()), self._owner()
        if _is_layer(get()):
            return self._visit_layer(get)
        bases = {_library(base.__module__) for base in kind.__mro__ if base is not types.SimpleNamespace}
        native = _library(kind.__module__) and kind is not types.SimpleNamespace
        if native or not hasattr(get(), "__dict__") or not bases <= {"", *_PLAIN_BASES}:
            raise _UnknowableError
        if any(value is owner for value in vars(get()).values()):  # holding this would keep that alive
            raise _UnknowableError
        self._add_namespace(lambda: vars(get()))
        return self._visit_class(kind)

    def _visit_layer(self, get: Callable[[], Any]) -> None:
        """Follow a `torch.nn.Module`, which keeps its tensors and children in dictionaries of their own."""
        self._has_large_arrays = True  # PyTorch's own methods reach tensors that no code of the user's names
        self._add_namespace(lambda: vars(get()))
        for table in ("_parameters", "_buffers", "_modules"):
            self._add_namespace(lambda table=table: vars(get())[table])  # type: ignore[misc]
        self._visit_class(type(get()))

    def _visit_class(self, kind: type) -> None:
        for base in (*kind.__mro__, *type(kind).__mro__):
            if not _library(base.__module__) and base not in self._classes:
                self._classes.add(base)
                self._add_namespace(functools.partial(vars, base))
                special = (
                    m for name, m in vars(base).items() if name[:2] == "__" and name not in _NOT_CALLED
                )
                self._visit(method for method in special if isinstance(method, types.FunctionType))

    def _visit_function(self, function: types.FunctionType) -> None:
        uses = _uses(function.__code__)
        if uses.hides_state:
            raise _UnknowableError
        self._visit(uses.constants)
        self._names |= uses.attributes
        self._may_read |= uses.may_read
        self._reads.append(functools.partial(getattr, function, "__code__"))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._follow(functools.partial(getattr, function, name))
        self._namespaces.append((lambda: vars(function), set(), True))
        for name in uses.globals:
            self._follow(functools.partial(function.__globals__.get, name))
        self._visit(vars(builtins).get(name) for name in uses.globals if name not in function.__globals__)
        for cell in function.__closure__ or ():
            self._follow(functools.partial(getattr, cell, "cell_contents"))

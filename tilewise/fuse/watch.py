"""Finds what a function can reach other than its arguments, and tells whether any of that has changed.

A trace holds the values that its function captured, so it may serve a later call only while those stand. A
**watch** follows each global, closure variable and default, and then each attribute whose name any reached
code uses. That is more than the function reads. For `lambda x: x * settings.gain` it checks at each call that

- the function has the same code, and the global `settings` is the same object;
- that object and its class have as many attributes as before, and `gain` is the same object.

If the watch meets anything that is not known to be safe, it gives up, and the function is traced at each
call. `libraries.py` says what is safe in libraries, and what it means to **read** an array.
"""

from __future__ import annotations

import builtins
import enum
import functools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..graphs.custom import CustomKernel
from ..memory.desc import MemoryDesc
from . import libraries
from .bytecode import references_of
from .libraries import is_torch_module, library_of

_MAX_CHECKS = 200  # at each call
_MAX_OBJECTS = 10 * _MAX_CHECKS
_MAX_COMPARED_BYTES = 1 << 14  # of one NumPy array

_IMMUTABLE_CLASSES = (
    *(int, float, complex, str, bytes, range, slice, types.NoneType, types.EllipsisType),
    *(np.number, np.bool_, np.dtype, np.finfo, np.iinfo, MemoryDesc, CustomKernel),
)
# These are immutable too, but go by module and name. The second is the class of a named tuple's fields.
_IMMUTABLE_CLASS_NAMES = {("torch", "dtype"), ("collections", "_tuplegetter")}
# A user's class may derive from classes of these modules, and from the user's own, for which "" stands.
_STATELESS_BASE_MODULES = {"", "builtins", "abc", "typing", "enum"}
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
# Python calls special methods without naming them, so all are followed but these, which only build, print or
# change an object.
_IGNORED_SPECIAL_METHODS = {*_CONSTRUCTORS, "__repr__", "__getstate__", "__setstate__", "__setattr__"}

Getter = Callable[[], Any]  # returns the present value of one thing that is watched


class _UnwatchableError(Exception):
    """The function can reach something whose changes a watch could not see, or too many things."""


class _WatchedNamespace:
    """A namespace is the attributes of one module, class, function or object that a watch has reached."""

    def __init__(self, attributes: Callable[[], Mapping[str, Any]], may_change: bool) -> None:
        self.attributes = attributes  # a function, so that a method's object need not be kept alive
        self.may_change = may_change  # False for a library's module
        self.followed_names: set[str] = set()


def _item_ids(container: Collection[object]) -> list[int]:
    return list(map(id, (*container, *container.values()) if isinstance(container, dict) else container))


def _attribute_getter(attributes: Callable[[], Mapping[str, Any]], name: str) -> Getter:
    return lambda: attributes().get(name)


class Watch:
    """A watch is a list of checks that together show that nothing which a function can reach has changed.

    It is made before the function is traced, so that it also sees what the function itself changes. For a
    method, `owner()` returns the object, which the watch does not keep alive.
    """

    def __init__(self, function: Callable[..., Any], owner: Getter | None) -> None:
        self._owner = owner or object  # `object()` is identical to nothing that can be reached.
        self._identity_getters: list[Getter] = []  # Each must return the same object again.
        self._equality_getters: list[Getter] = []  # Each must return an equal value again.
        self._seen: dict[int, object] = {}  # by id; holding the objects keeps their ids from being reused
        self._classes: set[type] = set()
        self._attribute_names: set[str] = set()  # all that any reached code uses
        self._namespaces: list[_WatchedNamespace] = []
        self._small_arrays: list[np.ndarray[Any, Any]] = []
        self._compares_bytes = False  # whether some trace depends on the elements of the small arrays
        self._has_large_arrays = False  # or others whose elements would take too long to compare
        self._may_read_arrays = False
        try:
            self._visit([function])
            if owner is not None:
                self._visit_object(owner)
            self._follow_attributes()
            self._is_complete = not any(map(libraries.UNPREDICTABLE_NAMES.fullmatch, self._attribute_names))
        except Exception:  # The user's objects may raise anything when they are asked, as an empty cell does.
            self._is_complete = False
        if not self._is_complete:
            self._drop_references()
        self._objects = list(map(operator.call, self._identity_getters))
        self._values = list(map(operator.call, self._equality_getters))
        self._bytes = list(map(np.ndarray.tobytes, self._small_arrays))

    def vouches_for(self, constants: Sequence[object]) -> bool:
        """Return whether a trace that captured these numbers and arrays may be reused while all is unchanged.

        If that trace may depend on the elements of small arrays, compare those too from here on.
        """
        has_numbers = any(isinstance(value, int | float) for value in constants)
        arrays = [value for value in constants if not isinstance(value, int | float)]
        may_hold_elements = (
            self._may_read_arrays
            or not self._attribute_names.isdisjoint(libraries.READING_NAMES)
            # An array that the function made may have been computed from one that it captured.
            or not all(map(self.has_seen, arrays))
        )
        if may_hold_elements and self._has_large_arrays:
            return False
        # An array that goes straight to the kernel is read there. Arithmetic on one of rank 0 gives a number.
        if may_hold_elements or (has_numbers and any(array.ndim == 0 for array in self._small_arrays)):
            self._compares_bytes = bool(self._small_arrays)
        return self.unchanged()

    def has_seen(self, value: object) -> bool:
        """Return whether a value existed before the trace, so that the function did not make it."""
        return id(value) in self._seen

    def unchanged(self) -> bool:
        """Return whether everything that the function can reach is known to be as it was."""
        if not self._is_complete:
            return False
        try:  # This runs at every call, so the loops are left to `map`.
            if not all(map(operator.is_, map(operator.call, self._identity_getters), self._objects)):
                return False
        except ValueError:  # A closure variable has been deleted.
            return False
        if self._equality_getters and list(map(operator.call, self._equality_getters)) != self._values:
            return False
        return not self._compares_bytes or list(map(np.ndarray.tobytes, self._small_arrays)) == self._bytes

    def _drop_references(self) -> None:
        """Let go of all that was reached. A watch that gave up vouches for nothing, and needs none of it."""
        self._identity_getters.clear()
        self._equality_getters.clear()
        self._small_arrays.clear()
        self._namespaces.clear()
        self._seen.clear()

    def _follow(self, getter: Getter) -> None:
        """Check at each call that `getter` returns the object that it does now, and visit that object."""
        value = getter()
        self._identity_getters.append(getter)
        self._visit([value])

    def _follow_attributes(self) -> None:
        """Follow every attribute name in every namespace, until that finds no more of either."""
        while True:
            pending = [space for space in self._namespaces if self._attribute_names - space.followed_names]
            if not pending:
                return
            for namespace in pending:
                self._follow_attributes_in(namespace)

    def _follow_attributes_in(self, namespace: _WatchedNamespace) -> None:
        names = self._attribute_names - namespace.followed_names
        namespace.followed_names |= names
        for name in names & namespace.attributes().keys():
            if namespace.may_change:
                self._follow(_attribute_getter(namespace.attributes, name))
            # In any library, a function that has the name of a ufunc, such as `torch.exp`, only makes arrays.
            elif name not in libraries.NON_READING_NAMES and not isinstance(vars(np).get(name), np.ufunc):
                self._visit([namespace.attributes()[name]])

    def _add_namespace(self, attributes: Callable[[], Mapping[str, Any]]) -> None:
        self._namespaces.append(_WatchedNamespace(attributes, may_change=True))
        self._equality_getters.append(lambda: len(attributes()))  # A new attribute may hide another.

    def _visit(self, values: Iterable[object]) -> None:
        """Add the checks for each value that is new, and for all that can be reached through it."""
        for value in values:
            checks = len(self._identity_getters) + len(self._equality_getters)
            if checks > _MAX_CHECKS or len(self._seen) > _MAX_OBJECTS or value is self._owner():
                raise _UnwatchableError
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit_new(value)

    def _visit_new(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, enum.Enum):  # This comes first, since it may also be an `int` or a `str`.
            self._visit_object(lambda: value)
            self._visit([value.value])
        elif isinstance(value, _IMMUTABLE_CLASSES):
            pass
        elif isinstance(value, tuple | frozenset | list | set | dict) and not hasattr(kind, "__missing__"):
            self._visit_container(value)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._visit([value.__func__, getattr(value, "__self__", None)])
        elif isinstance(value, property):
            self._visit([value.fget])
        elif isinstance(value, functools.partial):
            self._visit([value.func, value.args, value.keywords])
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, types.FunctionType) and not library_of(value.__globals__.get("__name__")):
            self._visit_users_function(value)
        elif isinstance(value, type) and not library_of(value.__module__):
            self._visit_class(value)
            self._visit(getattr(value, name, None) for name in _CONSTRUCTORS)
        elif hasattr(kind, "__dlpack__"):
            self._visit_array(value)
        elif callable(value) and library_of(kind.__module__) and not is_torch_module(value):
            self._visit_library_callable(value)
        elif (kind.__module__, kind.__name__) not in _IMMUTABLE_CLASS_NAMES:
            self._visit_object(lambda: value)

    def _visit_container(self, container: Collection[object]) -> None:
        if not isinstance(container, tuple | frozenset):
            self._equality_getters.append(functools.partial(_item_ids, container))
        if hasattr(container, "__dict__"):  # It is of a subclass, which may have attributes too.
            self._add_namespace(lambda: vars(container))
        self._visit_class(type(container))
        items = list(container)
        if isinstance(container, dict):
            items += container.values()
        self._visit(items)

    def _visit_module(self, module: types.ModuleType) -> None:
        library = library_of(module.__name__)
        if not library and "__getattr__" not in vars(module):
            self._add_namespace(lambda: vars(module))
        elif library in libraries.TRUSTED_MODULES:
            self._namespaces.append(_WatchedNamespace(lambda: vars(module), may_change=False))
        else:
            raise _UnwatchableError

    def _visit_array(self, array: Any) -> None:
        if getattr(array.dtype, "hasobject", False):
            raise _UnwatchableError
        self._equality_getters.append(lambda: (array.shape, array.dtype))
        if type(array) is np.ndarray and array.nbytes <= _MAX_COMPARED_BYTES:
            self._small_arrays.append(array)
        else:
            self._has_large_arrays = True

    def _visit_library_callable(self, function: Any) -> None:
        """Visit a library's function or class, whose result must depend on its arguments alone."""
        if library_of(type(function).__module__) == "tilewise" and hasattr(function, "__wrapped__"):
            self._visit([function.__wrapped__])  # It is a fused function.
        elif isinstance(function, np.ufunc) and getattr(np, function.__name__, None) is function:
            pass
        elif libraries.is_pure(function):
            self._may_read_arrays |= libraries.may_read_arrays(function)
            self._visit([getattr(function, "__self__", None)])
        else:
            raise _UnwatchableError

    def _visit_object(self, get_object: Getter) -> None:
        """Visit an instance, which must keep all its state in its `__dict__`."""
        instance = get_object()
        if is_torch_module(instance):
            self._visit_torch_module(get_object)
            return
        kind = type(instance)
        is_librarys = library_of(kind.__module__) and kind is not types.SimpleNamespace
        bases = {library_of(base.__module__) for base in kind.__mro__ if base is not types.SimpleNamespace}
        if is_librarys or not hasattr(instance, "__dict__") or not bases <= _STATELESS_BASE_MODULES:
            raise _UnwatchableError
        owner = self._owner()
        if any(value is owner for value in vars(instance).values()):  # Holding it would keep the owner alive.
            raise _UnwatchableError
        self._add_namespace(lambda: vars(get_object()))
        self._visit_class(kind)

    def _visit_torch_module(self, get_module: Getter) -> None:
        """Visit a `torch.nn.Module`, which keeps its tensors and children in dictionaries of their own."""
        self._has_large_arrays = True  # PyTorch's own methods reach tensors that no code of the user's names.
        self._add_namespace(lambda: vars(get_module()))
        self._add_namespace(lambda: vars(get_module())["_parameters"])
        self._add_namespace(lambda: vars(get_module())["_buffers"])
        self._add_namespace(lambda: vars(get_module())["_modules"])
        self._visit_class(type(get_module()))

    def _visit_class(self, kind: type) -> None:
        """Visit the user's own among a class, its metaclass and their bases, with their special methods."""
        for base in (*kind.__mro__, *type(kind).__mro__):
            if library_of(base.__module__) or base in self._classes:
                continue
            self._classes.add(base)
            self._add_namespace(functools.partial(vars, base))
            for name, member in vars(base).items():
                is_special = name.startswith("__") and name not in _IGNORED_SPECIAL_METHODS
                if is_special and isinstance(member, types.FunctionType):
                    self._visit([member])

    def _visit_users_function(self, function: types.FunctionType) -> None:
        references = references_of(function.__code__)
        if references.has_hidden_loads:
            raise _UnwatchableError
        self._visit(references.constants)
        self._attribute_names |= references.attributes
        self._may_read_arrays |= references.may_read_arrays
        self._identity_getters.append(functools.partial(getattr, function, "__code__"))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._follow(functools.partial(getattr, function, name))
        self._namespaces.append(_WatchedNamespace(lambda: vars(function), may_change=True))
        for name in references.globals:
            self._follow(functools.partial(function.__globals__.get, name))
        built_ins = [name for name in references.globals if name not in function.__globals__]
        self._visit(map(vars(builtins).get, built_ins))
        for cell in function.__closure__ or ():
            self._follow(functools.partial(getattr, cell, "cell_contents"))

"""Decides which of the functions that a jitted one calls are compiled too.

To *follow* a call is to run the callee's twin in place of the callee, so that regions can start inside it.
A *helper* is a callee that may be followed, or inlined into a region.
"""

from __future__ import annotations

import ast
import builtins
import dis
import functools
import inspect
import os
import site
import sysconfig
import types
from collections.abc import Callable, Mapping
from typing import Any

from .attributes import UserObject

Namespace = Mapping[str, object]  # a function's globals, with None under each name that a local hides

_NEVER_FOLLOWED = {"numpy", "cupy", "tilewise"}
_NUMERICAL_PACKAGES = {"numpy", "cupy", "scipy", "math"}
_BREAK_EVEN_WORK = 1 << 20  # elements times operators, for a third party's function


class Wrapper:
    """A wrapper is a callable that only stands for its `__wrapped__`. What `jit` returns is one."""

    __wrapped__: Callable[..., Any]


def unwrapped(callee: UserObject) -> Callable[..., Any] | None:
    """Return the function inside a jitted one, and None for anything else."""
    return callee.__wrapped__ if issubclass(type(callee), Wrapper) else None


def package_in(module_globals: Mapping[str, object]) -> str:
    """Return the top-level package of the module that has these globals."""
    return str(module_globals.get("__name__", "")).partition(".")[0]


def package_of(function: types.FunctionType) -> str:
    """Return the top-level package in which a Python function is defined."""
    return package_in(function.__globals__)


@functools.cache
def _library_prefixes() -> tuple[str, ...]:
    """Return how the file names of the standard library and of installed packages start."""
    folders = {sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()}
    return ("<frozen", *(os.path.join(folder, "") for folder in folders))


@functools.lru_cache(maxsize=1024)
def _is_user_file(filename: str, module: str) -> bool:
    return not filename.startswith(_library_prefixes()) and module.partition(".")[0] not in _NEVER_FOLLOWED


def is_user_function(function: types.FunctionType) -> bool:
    """Return whether a function is the user's own, rather than one of an installed library."""
    return _is_user_file(function.__code__.co_filename, str(function.__globals__.get("__name__")))


def is_third_party(function: object, calling_package: str) -> bool:
    """Return whether a function belongs to an installed library other than the one that applies `jit`."""
    if type(function) is not types.FunctionType:
        return False
    return not is_user_function(function) and package_of(function) != calling_package


def break_even_size(function: Callable[..., Any]) -> int:
    """Return the size of array from which a third party's function is likely to gain more than it loses.

    Such a function spends long on checking its input, and each check is a little slower in its twin.
    The more arithmetic it has, the sooner kernels make up for that.
    """
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    operators = [op.argrepr for op in dis.get_instructions(code) if op.opname == "BINARY_OP"]
    arithmetic = len(operators) - operators.count("[]")  # Python 3.14 counts a subscript as an operator.
    return _BREAK_EVEN_WORK // (1 + arithmetic)


def is_helper(function: types.FunctionType, package: str) -> bool:
    """Return whether a function is the user's own, or is in `package`, which is the jitted function's."""
    return is_user_function(function) or (package_of(function) == package and package not in _NEVER_FOLLOWED)


def names_library_member(node: ast.expr, namespace: Namespace) -> bool:
    """Return whether an expression names a builtin or a member of a numerical module, as `np.exp` does."""
    root = node
    while isinstance(root, ast.Attribute):
        root = root.value
    if not isinstance(root, ast.Name):
        return False
    if root.id not in namespace:
        return root is node and hasattr(builtins, root.id)
    module = namespace[root.id]
    return type(module) is types.ModuleType and module.__name__.partition(".")[0] in _NUMERICAL_PACKAGES

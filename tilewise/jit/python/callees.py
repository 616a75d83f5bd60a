"""Which of the functions that a jitted one calls are compiled too."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import site
import sysconfig
import types
from collections.abc import Callable, Mapping
from typing import Any

_NEVER = {"numpy", "cupy", "tilewise"}
_WORK_IN_A_LIBRARY = 1 << 20  # elements times operators


class Wrapper:
    """A callable that only stands for its `__wrapped__`, as what `jit` gives does."""

    __wrapped__: Callable[..., Any]


def unwrapped(callee: Any) -> Any:
    """Return the function of a jitted one, and None for anything else."""
    return callee.__wrapped__ if issubclass(type(callee), Wrapper) else None


def package_in(namespace: Mapping[str, Any]) -> str:
    """Return the top-level package of the module that has these globals."""
    return str(namespace.get("__name__", "")).partition(".")[0]


def package_of(function: Any) -> str:
    """Return the top-level package in which a Python function is defined."""
    return package_in(function.__globals__)


@functools.cache
def _installed() -> tuple[str, ...]:
    folders = {sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()}
    return ("<frozen", *(os.path.join(folder, "") for folder in folders))


@functools.lru_cache(maxsize=1024)
def _is_users(filename: str, module: str) -> bool:
    return not filename.startswith(_installed()) and module.partition(".")[0] not in _NEVER


def is_users(function: types.FunctionType) -> bool:
    """Return whether a function is the user's own, rather than one of an installed library."""
    return _is_users(function.__code__.co_filename, str(function.__globals__.get("__name__")))


def is_borrowed(function: Any, caller: str) -> bool:
    """Return whether a function is that of an installed library, other than the package `caller`."""
    return type(function) is types.FunctionType and not is_users(function) and package_of(function) != caller


def fewest_elements(function: Any) -> int:
    """Return the size of array from which a library's function is likely to gain more than it loses.

    Such a function spends long on checking its input, and each check is a little slower in its twin.
    The more arithmetic it has, the sooner kernels make up for that.
    """
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    operators = [each.argrepr for each in dis.get_instructions(code) if each.opname == "BINARY_OP"]
    return _WORK_IN_A_LIBRARY // (1 + len(operators) - operators.count("[]"))


def is_followed(function: types.FunctionType, package: str) -> bool:
    """Return whether a function is the user's own, or is of the same package as the jitted one."""
    return is_users(function) or (package_of(function) == package and package not in _NEVER)

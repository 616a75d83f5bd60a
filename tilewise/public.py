"""Makes the exported classes and functions report `tilewise` as their module.

Pickles and tracebacks then say `tilewise.MemoryDesc`, which stays valid when a module is moved.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class _PublicModuleName(str):
    """A class's `__module__` that is spelt as the package, but hashes as the module that defines the class.

    Pickles and tracebacks use the spelling. `inspect` and `typing` use it as a key of `sys.modules`, to find
    a class's source and the names in its annotations, and so they reach the defining module.
    """

    defining_module: str

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.defining_module)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.defining_module)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def publish(package: str, exported: Iterable[Any]) -> None:
    """Set the `__module__` of each exported class or function to `package`."""
    for value in exported:
        if value.__module__ == package:  # Two threads may both be the first to ask for a deferred name.
            continue
        first_line = vars(value).get("__firstlineno__")
        if isinstance(value, type):
            name = _PublicModuleName(package)
            name.defining_module = value.__module__
            value.__module__ = name
        else:
            value.__module__ = package
        if first_line is not None:  # Python 3.13 forgets it when the module is set.
            value.__firstlineno__ = first_line

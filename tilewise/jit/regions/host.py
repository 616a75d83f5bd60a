"""What Python itself works out each time a region is entered, and what must come out as it did.

Everything that a region finds is read through a register: a variable, a global, an attribute. So is what it
computes from numbers and small arrays. The registers become the replay, a straight-line function that gives
the graph's operands, or None if the region was built for something else. For `x * (GAIN / k)` it reads:

    def replay(r0):
        r2 = c4(r1, c5)  # x
        if type(r2) is not c6 or r2.dtype != c7 or r2.ndim != 2: return None
        ...
        r9 = c10(r8, r5)  # GAIN / k
        if type(r9) is not c11: return None
        return [r2, r9]

Every decision of the builder rests on such a guard, so a call gets the same region whatever came before it.
Only our own names enter the text.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ...engines.codegen.python import FunctionSource
from .cupy import is_array

NARROW = 16  # the largest extent that an outline tells from the next
_UNSET: Any = object()
_BY_VALUE = (int, float, complex, str, bytes, range, tuple, slice, np.generic, np.dtype)


class Register:
    """The value of `function(*args)`, where each argument is another register or a constant."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], value: Any = _UNSET) -> None:
        self.function, self.args, self.value = function, args, value
        self.is_pinned = False  # the region holds for just this value
        self.is_shape_pinned = False
        self.is_outline_pinned = False  # and for just these extents, where they are narrow
        self.is_from_shapes: bool = all(each.is_from_shapes for each in args if type(each) is Register)

    def pin(self) -> Any:
        self.is_pinned = True
        return self.value


def _key(argument: Any) -> object:
    return (type(argument), repr(argument)) if issubclass(type(argument), _BY_VALUE) else id(argument)


def _same(a: Any, b: Any) -> bool:
    """Compare values of one class. Zeros differ by their sign, and NaN is itself."""
    return bool(a == b) if isinstance(a, int | str | np.dtype) else repr(a) == repr(b)


def _raises(function: Callable[..., Any], *args: Any) -> bool:
    try:
        function(*args)
    except Exception:
        return True
    return False


class Host:
    """The registers of one region, in the order in which they were worked out."""

    def __init__(self, frame: Any) -> None:
        self.frame = Register(lambda: None, (), frame)
        self.frame.is_from_shapes = False
        self.calls_numpy = False  # which may then warn
        self._registers: dict[Hashable, Register] = {}
        self._made = 0

    def rewind(self) -> None:
        """Prepare for the same steps to be built again, which then find the same registers."""
        self._made = 0

    def derive(self, function: Callable[..., Any], *args: Any, serial: int = 0) -> Register:
        """Return the register of a call that has no effect. If that raises, so must it for a later frame."""
        key = function, serial, *map(_key, args)
        if key not in self._registers:
            try:
                value = function(*(each.value if type(each) is Register else each for each in args))
            except Exception:
                self.derive(_raises, function, *args, serial=serial).pin()
                raise
            self._registers[key] = Register(function, args, value)
        return self._registers[key]

    def make(self, function: Callable[..., Any], *args: Any) -> Register:
        """Return the register of a call whose result is a new object, distinct from that of an equal call."""
        self._made += 1
        return self.derive(function, *args, serial=self._made)

    def check(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return the result of a call, and let the region hold only for that result."""
        return self.derive(function, *args).pin()

    def replay(self, wanted: Sequence[Register]) -> Callable[[Any], list[Any] | None]:
        """Return the function that gives some registers' values for a frame, or None if a guard fails."""
        function = straight_line([self.frame], list(self._registers.values()), wanted, _differences)
        return np.errstate(all="ignore")(function) if self.calls_numpy else function

    def release(self) -> None:
        """Let go of the call's values, which would otherwise wait in cycles for the garbage collector."""
        for register in (self.frame, *self._registers.values()):
            register.value = _UNSET


def _differences(register: Register, spelled: Callable[[Any], str]) -> Iterator[str]:
    """Yield the tests by which a register's value differs from the one that the region was built for."""
    name, value = spelled(register), register.value
    if (register.is_pinned and not issubclass(type(value), _BY_VALUE)) or type(value) is bool:
        yield f"{name} is not {spelled(value)}"
        return
    yield f"type({name}) is not {spelled(type(value))}"
    if register.is_pinned:
        yield (
            f"{name} != {spelled(value)}"
            if _has_plain_equality(value)
            else f"not same({name}, {spelled(value)})"
        )
    elif is_array(value):
        yield f"{name}.dtype != {spelled(value.dtype)}"
        yield (
            f"{name}.shape != {spelled(value.shape)}"
            if register.is_shape_pinned
            else f"{name}.ndim != {value.ndim}"
        )
        if register.is_outline_pinned and not register.is_shape_pinned:
            for axis, extent in enumerate(value.shape):
                yield f"{name}.shape[{axis}] " + (f"!= {extent}" if extent <= NARROW else f"<= {NARROW}")


def _has_plain_equality(value: Any) -> bool:
    return all(type(each) is int for each in value) if type(value) is tuple else type(value) in (int, str)


def straight_line(
    parameters: Sequence[Register],
    registers: Sequence[Register],
    results: Sequence[Any],
    differences: Callable[..., Iterator[str]] | None = None,
) -> Callable[..., Any]:
    """Return a function that works out registers in order. With guards, it gives None for any error too."""
    variables = {register: f"r{n}" for n, register in enumerate([*parameters, *registers])}
    source = FunctionSource("replay", *(variables[register] for register in parameters))
    source.names["same"] = _same

    def spelled(value: Any) -> str:
        return variables[value] if type(value) is Register else source.constant(value)

    for register in registers:
        arguments = ", ".join(map(spelled, register.args))
        source.add(f"{variables[register]} = {spelled(register.function)}({arguments})")
        if differences:
            source.add(f"if {' or '.join(differences(register, spelled))}: return None")
    source.add(f"return [{', '.join(map(spelled, results))}]")
    if differences:
        source.return_none_on("Exception")
    return source.define()

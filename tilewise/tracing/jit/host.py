"""What Python itself works out at each call of a traced function, and what must come out as it did.

Everything that the function finds is read through a register: an argument, a global, an attribute. So is what
it computes from numbers and small arrays. Those registers become a straight-line function, which gives the
graph's operands, or None if the trace does not hold. For `lambda x, k: x * (GAIN / k)` it reads:

    def replay(r0, r1):
        r3 = c4(r0, c5)  # x
        if type(r3) is not c6 or r3.dtype != c7 or len(r3.shape) != 2: return None
        ...
        r9 = c10(r8, r5)  # GAIN / k
        if type(r9) is not c11: return None
        return r3, r9

Only our own names enter the text.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

Replay = Callable[[tuple[Any, ...], dict[str, Any]], Sequence[Any] | None]
_UNSET: Any = object()


class Register:
    """`function(*args)`, of other registers and constants. It is worked out when it is first needed."""

    def __init__(self, host: Host, function: Callable[..., Any], args: Sequence[Any], dynamic: bool) -> None:
        self._host, self.function, self.args, self._value = host, function, args, _UNSET
        self.dynamic = dynamic  # it may differ from call to call
        self.pinned = False  # the trace holds for just this value
        self.any_shape = False  # it is an array that only kernels read

    @property
    def value(self) -> Any:
        if self._value is _UNSET:
            self._value = self.function(*(x.value if type(x) is Register else x for x in self.args))
            self._host.steps += [self] * self.dynamic
        return self._value

    def pin(self) -> Any:
        self.pinned = True
        return self.value


def _contents(array: Any) -> Any:
    return array.tolist() if array.dtype.hasobject else array.tobytes()


def _same(a: Any, b: Any) -> bool:
    """They are of one class. Zeros differ by their sign, and NaN is itself."""
    if type(a) is list:  # of a dict's keys
        return a == b and list(map(type, a)) == list(map(type, b))
    return repr(a) == repr(b) if isinstance(a, float | np.floating) else bool(a == b)


class Host:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.steps: list[Register] = []
        self.roots = [self.source(lambda given=given: given) for given in (args, kwargs)]
        for root in self.roots:
            _ = root.value

    def derive(self, function: Callable[..., Any], *args: Any) -> Register:
        return Register(self, function, args, any(type(x) is Register and x.dynamic for x in args))

    def source(self, function: Callable[..., Any], *args: Any) -> Register:
        """One that reads something that may change."""
        return Register(self, function, args, True)

    def constant(self, value: Any) -> Register:
        return self.derive(lambda: value)

    def replay(self, wanted: Sequence[Register], shapes: bool) -> Replay:
        """Of this call's values it holds only those that are pinned. It is compiled when first called."""
        names: dict[str, Any] = {"same": _same, "contents": _contents}
        own = {id(register): f"r{n}" for n, register in enumerate(self.steps)}

        def spelled(value: Any) -> str:
            if type(value) is Register and value.dynamic:
                return own[id(value)]
            names[name := f"c{len(names)}"] = value.value if type(value) is Register else value
            return name

        def differences(register: Register) -> Iterator[str]:
            name, value = spelled(register), register.value
            yield f"type({name}) is not {spelled(type(value))}"
            if hasattr(type(value), "__dlpack__"):
                yield f"{name}.dtype != {spelled(value.dtype)}"
                loose = register.any_shape and not shapes
                yield (
                    f"len({name}.shape) != {len(value.shape)}"
                    if loose
                    else f"{name}.shape != {spelled(value.shape)}"
                )
            if register.pinned and isinstance(value, np.ndarray):
                yield f"contents({name}) != {spelled(_contents(value))}"
            elif register.pinned:
                yield f"({name} is not {spelled(value)} and not same({name}, {spelled(value)}))"

        lines = ["def replay(r0, r1):"]
        for step in self.steps[2:]:
            lines.append(f"{spelled(step)} = {spelled(step.function)}({', '.join(map(spelled, step.args))})")
            lines.append(f"if {' or '.join(differences(step))}: return None")
        lines.append(f"return [{', '.join(map(spelled, wanted))}]")
        return functools.partial(
            _run, functools.cache(functools.partial(_defined, "\n    ".join(lines), names))
        )


def _defined(text: str, names: dict[str, Any]) -> Replay:
    exec(_compile(text), scope := names.copy())
    return scope.pop("replay")


_compile = functools.lru_cache(maxsize=256)(functools.partial(compile, filename="<replay>", mode="exec"))


def _run(define: Callable[[], Replay], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any] | None:
    try:
        return define()(args, kwargs)
    except Exception:  # the function itself must meet that error, at its own line
        return None

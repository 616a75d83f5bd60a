"""Integers that note what is computed from them and asked of them, so that planning can be replayed.

Planning is ordinary Python on integers. Given a `Size` in place of an extent or a stride, it runs as usual,
and its result holds polynomials in those. Each comparison that it made is a guard: for any other extents that
pass them all, it would have gone the same way. `engines.calls.recipes` turns both into a function.

Whatever needs a real integer, such as `range`, gets one, and guards that very value. A hash does not, so a
dictionary may fail to find a key that is equal only on replay. Code that plans must stay right if it does,
and must not leave a Size in a cache that outlasts it.

>>> with Tape() as tape:
...     rows = tape.input(100)
...     nbytes, large = rows * 64 * 4, rows * 64 > 8192
>>> nbytes.terms, large, list(tape.guards.values())
({(0,): 256}, False, [Guard(low=-inf, high=128, excluded=frozenset())])
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")
Terms = dict[tuple[int, ...], int]  # the coefficient of each product of atoms, which are numbered
Polynomial = tuple[tuple[tuple[int, ...], int], ...]  # the same, in order
_open: set[Tape] = set()


class Atom(NamedTuple):
    """An integer that is no polynomial: an input, or a call on other sizes, or one of that call's results."""

    value: int
    call: DeferredCall | None = None
    item: int | None = None


class Guard(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    excluded: frozenset[int] = frozenset()


class DeferredCall:
    """A call that is made on replay, once its arguments are known."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, self.args = function, args


class Lazy(DeferredCall):
    """A function that makes its one argument when it is called, rather than on replay."""


class Tape:
    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.guards: dict[Polynomial, Guard] = {}  # in the order in which they came
        self._quotients: dict[Any, Size] = {}

    def __enter__(self) -> Tape:
        _open.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open.discard(self)

    def input(self, value: int, call: DeferredCall | None = None, item: int | None = None) -> Any:
        self.atoms.append(Atom(value, call, item))
        return Size(self, {(len(self.atoms) - 1,): 1}, value)

    def quotient(self, a: Size | int, b: Size | int) -> Size:
        key = tuple(tuple(sorted(_terms(x).items())) for x in (a, b))
        if key not in self._quotients:
            self._quotients[key] = self.input(_value(a) // _value(b), DeferredCall(operator.floordiv, (a, b)))
        return self._quotients[key]

    def require(
        self, size: Size, number: int, low: int | None, high: int | None, excluded: bool = False
    ) -> None:
        """Guard that size - number is in [low, high], or is not 0. 64 * n <= 8192 is kept as n <= 128."""
        key, factor, constant = size.factored()
        constant -= number
        least, greatest, holes = self.guards.get(key) or Guard()
        low, high = (low, high) if factor > 0 else (high, low)
        if low is not None:
            least = max(least, -((constant - low) // factor))
        if high is not None:
            greatest = min(greatest, (high - constant) // factor)
        if excluded and constant % factor == 0:
            holes = holes | {-constant // factor}
        self.guards[key] = Guard(least, greatest, holes)


def _terms(x: Size | int) -> Terms:
    return x.terms if isinstance(x, Size) else {(): x} if x else {}


def _value(x: Size | int) -> int:
    return x.value if isinstance(x, Size) else x


def _comparison(test: Any, if_true: tuple[Any, ...], if_false: tuple[Any, ...]) -> Any:
    def method(self: Size, other: Any) -> Any:
        if type(other) is Size:
            if self.terms == other.terms:
                return test(0, 0)
            self, other = self - other, 0
        if not isinstance(other, int):
            return test(operator.index(self), other) if isinstance(other, float) else NotImplemented
        outcome = test(_value(self), other)
        if type(self) is Size:
            self.tape.require(self, other, *(if_true if outcome else if_false))
        return outcome

    return method


class Size:
    """A polynomial in a tape's atoms, and its value in the call that is being recorded."""

    __slots__ = ("_factored", "tape", "terms", "value")

    def __init__(self, tape: Tape, terms: Terms, value: int) -> None:
        self.tape, self.terms, self.value = tape, terms, value
        self._factored: Any = None

    def factored(self) -> tuple[Polynomial, int, int]:
        """(p, a, b) such that this is a * p + b, where p has no constant and no common factor."""
        if self._factored is None:
            terms = sorted(item for item in self.terms.items() if item[0])
            factor = math.gcd(*[coefficient for _, coefficient in terms]) * (1 if terms[0][1] > 0 else -1)
            self._factored = (
                tuple([(atoms, c // factor) for atoms, c in terms]),
                factor,
                self.terms.get((), 0),
            )
        return self._factored

    def _with(self, terms: Terms, value: int) -> Any:
        if 0 in terms.values():
            terms = {atoms: coefficient for atoms, coefficient in terms.items() if coefficient}
        return Size(self.tape, terms, value) if any(terms) else value

    def __add__(self, other: Any, sign: int = 1) -> Any:
        if type(other) is int and not other:
            return self
        terms = self.terms.copy()
        for atoms, coefficient in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + sign * coefficient
        return self._with(terms, self.value + sign * _value(other))

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, int):
            return (
                self
                if other == 1
                else self._with({a: c * other for a, c in self.terms.items()}, self.value * other)
            )
        if type(other) is not Size:
            return operator.index(self) * other
        terms: Terms = {}
        for (mine, a), (theirs, b) in itertools.product(self.terms.items(), other.terms.items()):
            atoms = tuple(sorted(mine + theirs))
            terms[atoms] = terms.get(atoms, 0) + a * b
        return self._with(terms, self.value * other.value)

    def __floordiv__(self, other: Any) -> Any:
        if isinstance(other, Size):
            return 1 if self.terms == other.terms and other else self.tape.quotient(self, other)
        if other < 2:
            return self if other == 1 else -self // -other
        # (64 * n + 8192 * m + 100) // 8192 is m + (n + 1) // 128.
        rest = {atoms: c for atoms, c in self.terms.items() if atoms and c % other}
        common = math.gcd(other, *rest.values())
        rest = {atoms: c // common for atoms, c in rest.items()}
        whole = {atoms: c // other for atoms, c in self.terms.items() if atoms not in rest}
        if not rest:
            return self._with(whole, self.value // other)
        rest[()] = self.terms.get((), 0) % other // common
        values = (c * math.prod(self.tape.atoms[atom].value for atom in atoms) for atoms, c in rest.items())
        quotient = self.tape.quotient(self._with(rest, sum(values)), other // common)
        return quotient + self._with(whole, self.value // other - quotient.value)

    def __rfloordiv__(self, other: int) -> Any:
        return self.tape.quotient(other, self) if other else 0

    def __sub__(self, other: Any) -> Any:
        return self.__add__(other, -1)

    def __rsub__(self, other: int) -> Any:
        return -self + other

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: int) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[Any, Any]:
        return other // self, other % self

    def __truediv__(self, other: Any) -> float:
        return operator.index(self) / other

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.tape.require(self, self.value, 0, 0)
        return self.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    __radd__, __rmul__ = __add__, __mul__
    __lt__ = _comparison(operator.lt, (None, -1), (0, None))
    __le__ = _comparison(operator.le, (None, 0), (1, None))
    __gt__ = _comparison(operator.gt, (1, None), (None, 0))
    __ge__ = _comparison(operator.ge, (0, None), (None, -1))
    __eq__ = _comparison(operator.eq, (0, 0), (None, None, True))
    __ne__ = _comparison(operator.ne, (None, None, True), (0, 0))


def _pinning(name: str) -> Any:
    return lambda self, *others: getattr(operator.index(self), name)(*map(operator.index, others))


for _name in ("and", "or", "xor", "lshift", "rshift", "pow"):  # no polynomial expresses these
    for _method in (f"__{_name}__", f"__r{_name}__", "bit_length"):
        setattr(Size, _method, _pinning(_method))


def parts_of(tree: Any) -> tuple[Callable[..., Any], Sequence[Any]] | None:
    """How to make again something that may hold sizes: a tuple, a list, or an object with `_parts`."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return (lambda *items: kind(items)), tree
    if isinstance(tree, tuple) and hasattr(kind, "_make"):
        return kind, tree
    return tree._parts() if hasattr(kind, "_parts") else None


def is_symbolic(tree: Any) -> bool:
    if not _open or type(tree) is int:
        return False
    return isinstance(tree, Size | DeferredCall) or any(map(is_symbolic, (parts_of(tree) or (0, ()))[1]))


def _evaluated(tree: Any, leaf: Callable[[Size], int]) -> Any:
    if isinstance(tree, Size):
        return leaf(tree)
    if not is_symbolic(tree):
        return tree
    make, parts = parts_of(tree) or (tree.function, tree.args)
    return make(*(_evaluated(part, leaf) for part in parts))


def fixed(tree: _T) -> _T:
    """`tree` with real integers, for code that is not ours. The recording then holds for just these."""
    return _evaluated(tree, operator.index)


def later(function: Callable[..., _T], *args: Any) -> _T:
    """`function(*args)`, or if they hold sizes a stand-in for it, which can only be passed on."""
    return DeferredCall(function, args) if is_symbolic(args) else function(*args)  # type: ignore[return-value]


def lazily(tree: _T) -> Callable[[], _T]:
    """A function that gives `tree`. A replay then does not pay for making it."""
    return Lazy(lazily, (tree,)) if is_symbolic(tree) else lambda: tree  # type: ignore[return-value]


def computed(function: Callable[..., tuple[int, ...]], *args: Any) -> tuple[int, ...]:
    """`function(*args)`, called again on replay. Its branches then guard nothing."""
    sizes: list[Size] = []
    values = function(*_evaluated(args, lambda size: (sizes.append(size), size.value)[1]))  # type: ignore[func-returns-value]
    call = DeferredCall(function, args)
    return tuple(sizes[0].tape.input(value, call, n) for n, value in enumerate(values)) if sizes else values


def packed(code: str, words: Sequence[int | bytes]) -> bytes:
    """Bytes as they are, and integers as the `struct` type `code`. A replay packs only those that change."""
    fields: list[Any] = []
    for kind, run in itertools.groupby(words, type):
        items = list[Any](run)
        if kind is not Size:
            items = [b"".join(items) if kind is bytes else struct.pack(f"{len(items)}{code}", *items)]
        fields += items
    runs = itertools.groupby(fields, type)
    fields = [field for kind, run in runs for field in (run if kind is Size else [b"".join(run)])]
    if not is_symbolic(fields):
        return b"".join(fields)
    return later(_packer("=" + "".join(f"{len(f)}s" if type(f) is bytes else code for f in fields)), *fields)


_packer = functools.lru_cache(maxsize=256)(lambda layout: struct.Struct(layout).pack)

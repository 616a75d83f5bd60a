"""Symbolic integers, by which one run of the planner is recorded so that it can be replayed for other shapes.

Planning is ordinary Python on integers. Given a `Size` in place of an extent or a stride, it runs as usual,
and its result holds polynomials in those inputs. Each comparison that it makes is recorded on a `Tape` as a
*guard*: for any other inputs that pass all the guards, it would have gone the same way.
`engines.calls.recipes` turns the guards and the result into a function.

The variables of a polynomial are *atoms*: the inputs, and integers that no polynomial expresses, such as
quotients. A *tree* is any value that may hold sizes, inside tuples, lists and descriptors.

Whatever needs a real integer, such as `range`, gets one, and guards that very value. A hash does not, so a
dictionary may fail to find a key that is equal only on replay. Code that plans must stay right if it does,
and must not leave a Size in a cache that outlasts it.

Here `nbytes` is 256 times atom 0, and the comparison holds as it came out for up to 128 rows:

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
# A polynomial: the coefficient of each product of atoms, by their numbers. {(0, 1): 4, (): 3} is 4*a*b + 3.
Terms = dict[tuple[int, ...], int]
Polynomial = tuple[tuple[tuple[int, ...], int], ...]  # the same as sorted pairs, which can be hashed
_open_tapes: set[Tape] = set()


class Atom(NamedTuple):
    """An atom is a variable of the polynomials: an input, or the result of a call on other sizes."""

    value: int  # in the call that is being recorded
    call: DeferredCall | None = None  # None for an input
    item: int | None = None  # which result it is, if the call gives a tuple


class Guard(NamedTuple):
    """The values that a polynomial may have on replay: from `low` to `high` inclusive, but for some."""

    low: float = -math.inf
    high: float = math.inf
    excluded: frozenset[int] = frozenset()


class DeferredCall:
    """A call that is made on replay, once its arguments are known."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function = function
        self.args = args


class Lazy(DeferredCall):
    """The stand-in for `lazily(tree)`. On replay it is a function that builds the tree when it is called."""


class Tape:
    """A tape is the record of one planning: its atoms and its guards. Plan inside `with tape:`."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.guards: dict[Polynomial, Guard] = {}  # in the order in which they were first needed
        self._quotients: dict[tuple[Polynomial, ...], Size] = {}  # by dividend and divisor

    def __enter__(self) -> Tape:
        _open_tapes.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open_tapes.discard(self)

    def input(self, value: int, call: DeferredCall | None = None, item: int | None = None) -> Any:
        """Add an atom, and return it as a `Size`. That is typed as `Any`, so as to pass for an `int`."""
        self.atoms.append(Atom(value, call, item))
        return Size(self, {(len(self.atoms) - 1,): 1}, value)

    def quotient(self, dividend: Size | int, divisor: Size | int) -> Size:
        """Return the atom for `dividend // divisor`, which is the same one each time that it is asked for."""
        key = tuple(sorted(_terms(dividend).items())), tuple(sorted(_terms(divisor).items()))
        if key not in self._quotients:
            call = DeferredCall(operator.floordiv, (dividend, divisor))
            self._quotients[key] = self.input(_value(dividend) // _value(divisor), call)
        return self._quotients[key]

    def require(
        self, size: Size, number: int, low: int | None, high: int | None, nonzero: bool = False
    ) -> None:
        """Guard that `size - number` is from `low` to `high`, where None is no limit, or that it is not 0.

        The guard is put on the factored polynomial, so 64 * n <= 8192 is kept as n <= 128.
        """
        polynomial, factor, constant = size.factored()
        constant -= number
        least, greatest, excluded = self.guards.get(polynomial) or Guard()
        if factor < 0:
            low, high = high, low
        if low is not None:
            least = max(least, -((constant - low) // factor))
        if high is not None:
            greatest = min(greatest, (high - constant) // factor)
        if nonzero and constant % factor == 0:
            excluded = excluded | {-constant // factor}
        self.guards[polynomial] = Guard(least, greatest, excluded)


def _terms(number: Size | int) -> Terms:
    if isinstance(number, Size):
        return number.terms
    return {(): number} if number else {}


def _value(number: Size | int) -> int:
    return number.value if isinstance(number, Size) else number


# What a comparison shows of the difference of its sides, as the last three arguments of `Tape.require`.
_Requirement = tuple[int | None, int | None, bool]
_NEGATIVE: _Requirement = None, -1, False
_NOT_POSITIVE: _Requirement = None, 0, False
_ZERO: _Requirement = 0, 0, False
_NOT_ZERO: _Requirement = None, None, True
_NOT_NEGATIVE: _Requirement = 0, None, False
_POSITIVE: _Requirement = 1, None, False


def _comparison(test: Callable[[Any, Any], bool], if_true: _Requirement, if_false: _Requirement) -> Any:
    """Return a method of `Size` that compares by `test`, and guards the outcome."""

    def method(left: Size, right: Any) -> Any:
        if type(right) is Size:
            if left.terms == right.terms:
                return test(0, 0)
            left, right = left - right, 0  # which is a plain integer if only their constants differ
        if not isinstance(right, int):
            return test(operator.index(left), right) if isinstance(right, float) else NotImplemented
        outcome = test(_value(left), right)
        if type(left) is Size:
            left.tape.require(left, right, *(if_true if outcome else if_false))
        return outcome

    return method


class Size:
    """A size is a polynomial in a tape's atoms, together with its value in the call that is being recorded.

    It acts as an integer. Arithmetic gives a plain `int` whenever all the atoms cancel.
    """

    __slots__ = ("_factored", "tape", "terms", "value")

    def __init__(self, tape: Tape, terms: Terms, value: int) -> None:
        self.tape, self.terms, self.value = tape, terms, value
        self._factored: tuple[Polynomial, int, int] | None = None

    def factored(self) -> tuple[Polynomial, int, int]:
        """Return (p, a, b) such that this is a * p + b.

        The polynomial p has no constant and no common factor, and its first coefficient is positive. So
        6 - 4 * n and 2 * n share the polynomial n, and a guard on either narrows the same range.
        """
        if self._factored is None:
            terms = sorted((atoms, coefficient) for atoms, coefficient in self.terms.items() if atoms)
            coefficients = [coefficient for _, coefficient in terms]
            factor = math.gcd(*coefficients) if coefficients[0] > 0 else -math.gcd(*coefficients)
            polynomial = tuple([(atoms, coefficient // factor) for atoms, coefficient in terms])
            self._factored = polynomial, factor, self.terms.get((), 0)
        return self._factored

    def _result(self, terms: Terms, value: int) -> Any:
        """Return a `Size` on the same tape without the terms that are zero, or `value` if no atom is left."""
        if 0 in terms.values():
            terms = {atoms: coefficient for atoms, coefficient in terms.items() if coefficient}
        return Size(self.tape, terms, value) if any(terms) else value

    def __add__(self, other: Any, sign: int = 1) -> Any:
        if type(other) is int and not other:
            return self
        terms = self.terms.copy()
        for atoms, coefficient in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + sign * coefficient
        return self._result(terms, self.value + sign * _value(other))

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, int):
            if other == 1:
                return self
            scaled = {atoms: coefficient * other for atoms, coefficient in self.terms.items()}
            return self._result(scaled, self.value * other)
        if type(other) is not Size:
            return operator.index(self) * other
        terms: Terms = {}
        for (left_atoms, a), (right_atoms, b) in itertools.product(self.terms.items(), other.terms.items()):
            atoms = tuple(sorted(left_atoms + right_atoms))
            terms[atoms] = terms.get(atoms, 0) + a * b
        return self._result(terms, self.value * other.value)

    def __floordiv__(self, other: Any) -> Any:
        if isinstance(other, Size):
            if self.terms == other.terms and other != 0:
                return 1
            return self.tape.quotient(self, other)
        if other < 2:
            return self if other == 1 else -self // -other
        # The terms that the divisor divides stay a polynomial. The rest, in lowest terms, become a new atom:
        # (64 * n + 8192 * m + 100) // 8192 is m + (n + 1) // 128.
        rest = {atoms: c for atoms, c in self.terms.items() if atoms and c % other}
        divided = {atoms: c // other for atoms, c in self.terms.items() if atoms not in rest}
        if not rest:
            return self._result(divided, self.value // other)
        common = math.gcd(other, *rest.values())
        rest = {atoms: c // common for atoms, c in rest.items()}
        rest[()] = self.terms.get((), 0) % other // common
        values = (c * math.prod(self.tape.atoms[atom].value for atom in atoms) for atoms, c in rest.items())
        quotient = self.tape.quotient(self._result(rest, sum(values)), other // common)
        return quotient + self._result(divided, self.value // other - quotient.value)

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
    __lt__ = _comparison(operator.lt, _NEGATIVE, _NOT_NEGATIVE)
    __le__ = _comparison(operator.le, _NOT_POSITIVE, _POSITIVE)
    __gt__ = _comparison(operator.gt, _POSITIVE, _NOT_POSITIVE)
    __ge__ = _comparison(operator.ge, _NOT_NEGATIVE, _NEGATIVE)
    __eq__ = _comparison(operator.eq, _ZERO, _NOT_ZERO)
    __ne__ = _comparison(operator.ne, _NOT_ZERO, _ZERO)


def _on_fixed_values(name: str) -> Callable[..., Any]:
    """Return a method of `Size` that guards its operands' very values, and then calls that of `int`."""
    return lambda self, *others: getattr(operator.index(self), name)(*map(operator.index, others))


# No polynomial expresses these.
for _name in ("and", "or", "xor", "lshift", "rshift", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Size, _method, _on_fixed_values(_method))
Size.bit_length = _on_fixed_values("bit_length")  # type: ignore[attr-defined]


def parts_of(tree: Any) -> tuple[Callable[..., Any], Sequence[Any]] | None:
    """Return (make, parts) such that `make(*parts)` builds a tree again, or None if it is a leaf.

    Tuples, named tuples and lists have parts, and so does any object with a `_parts` method that gives them.
    """
    kind = type(tree)
    if kind is tuple or kind is list:
        return (lambda *items: kind(items)), tree
    if isinstance(tree, tuple) and hasattr(kind, "_make"):
        return kind, tree
    return tree._parts() if hasattr(kind, "_parts") else None


def is_symbolic(tree: object) -> bool:
    """Return whether a tree holds a `Size` or a deferred call. That is never so while no tape is open."""
    if not _open_tapes or type(tree) is int:
        return False
    if isinstance(tree, Size | DeferredCall):
        return True
    make_and_parts = parts_of(tree)
    return make_and_parts is not None and any(map(is_symbolic, make_and_parts[1]))


def _evaluate(tree: Any, value_of: Callable[[Size], int]) -> Any:
    """Return a tree with `value_of(size)` in place of each size, and with its deferred calls made."""
    if isinstance(tree, Size):
        return value_of(tree)
    if not is_symbolic(tree):
        return tree
    make, parts = parts_of(tree) or (tree.function, tree.args)
    return make(*(_evaluate(part, value_of) for part in parts))


def with_fixed_sizes(tree: _T) -> _T:
    """Return a tree with real integers, for code that is not ours. The recording holds for just those."""
    return _evaluate(tree, operator.index)


def call_on_replay(function: Callable[..., _T], *args: Any) -> _T:
    """Return `function(*args)`, or if those hold sizes a `DeferredCall`, which can only be passed on."""
    if is_symbolic(args):
        return DeferredCall(function, args)  # type: ignore[return-value]
    return function(*args)


def lazily(tree: _T) -> Callable[[], _T]:
    """Return a function that gives `tree`. A replay then builds the tree only if that function is called."""
    if is_symbolic(tree):
        return Lazy(lazily, (tree,))  # type: ignore[return-value]
    return lambda: tree


def call_unguarded(function: Callable[..., tuple[int, ...]], *args: Any) -> tuple[int, ...]:
    """Return `function(*args)`, with its results as new atoms if the arguments hold sizes.

    The function runs on real integers, and is called again on replay, so its branches need no guards.
    """
    tapes: list[Tape] = []

    def unguarded_value(size: Size) -> int:
        tapes.append(size.tape)
        return size.value

    results = function(*_evaluate(args, unguarded_value))
    if not tapes:
        return results
    call = DeferredCall(function, args)
    return tuple(tapes[0].input(value, call, item) for item, value in enumerate(results))


def pack_integers(code: str, words: Sequence[int | bytes]) -> bytes:
    """Join words into bytes: bytes as they are, and integers as the `struct` type `code`.

    What is constant is packed at once, so that a replay packs only the sizes.
    """
    fields: list[Any] = []  # sizes, and the bytes of each whole run of constants between them
    for kind, run in itertools.groupby(words, type):
        items: list[Any] = list(run)
        if kind is Size:
            fields += items
            continue
        data = b"".join(items) if kind is bytes else struct.pack(f"{len(items)}{code}", *items)
        if fields and type(fields[-1]) is bytes:
            fields[-1] += data
        else:
            fields.append(data)
    if not is_symbolic(fields):
        return b"".join(fields)
    layout = "".join(f"{len(field)}s" if type(field) is bytes else code for field in fields)
    return call_on_replay(_packer("=" + layout), *fields)


@functools.lru_cache(maxsize=256)
def _packer(layout: str) -> Callable[..., bytes]:
    return struct.Struct(layout).pack

"""A region's prologue is the Python code that runs at each entry, to find its inputs and check its guards.

The builder reads everything through a *term*: a call whose arguments are constants and other terms. Each
variable, global and attribute is a term, and so is what is computed from numbers and small arrays. A *guard*
is a test that a term has come out as it did when the region was built. Every term is guarded on its class,
and an array on its type and rank too. To *pin* a term is to guard its very value, so that the builder may
treat it as a constant.

For this statement, with a long vector `x` of float32 and a float `k`:

    y = x * (GAIN / k) if k > 0 else x

the prologue does the following, although its real text has only numbered names, one term to a line:

    def prologue(frame):
        k = <the cell of k>.cell_contents
        if type(k) is not float: return None
        if (k > 0) is not True: return None  # pinned, since the builder took one branch
        x = <the cell of x>.cell_contents
        if type(x) is not ndarray or x.dtype != float32 or x.ndim != 1: return None
        gain = frame.function.__globals__["GAIN"]
        if type(gain) is not float: return None
        factor = gain / k
        if type(factor) is not float: return None
        if (x.size >= 1024) is not True: return None  # pinned, since NumPy would keep a small array
        rounded = float32(factor).item()  # as NumPy would convert it
        if type(rounded) is not float: return None
        return [x, rounded]

So `k`, `GAIN` and the length of `x` may change, but a negative `k` gives None, and another variant is built.
Every decision of the builder rests on such a guard, so a call gets the same region whatever came before it.
None of the user's names or values enter the text.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ...engines.codegen.python import FunctionSource
from ..python.attributes import UserObject
from .cupy import is_array
from .encodings import TIME_CLASSES
from .errstate import silenced
from .spellings import has_fixed_class, spelling_of

RegionInputs = list[UserObject]  # the values of the terms that a region needs
PrologueFunction = Callable[[object], RegionInputs | None]  # takes a frame, and gives None if a guard fails

NARROW = 16  # An extent or a count up to this is *narrow*: it may have a variant to itself.
_NO_VALUE = object()
_COMPARED_BY_VALUE = (int, float, complex, str, bytes, range, tuple, slice, np.generic, np.dtype)
_Result = TypeVar("_Result")


class PythonTerm:
    """A term stands for `function(*args)`, where each argument is another term or a constant."""

    def __init__(
        self, function: Callable[..., object], args: Sequence[object], value: object = _NO_VALUE
    ) -> None:
        self.function = function
        self.args = args
        self.value: UserObject = value  # in the call for which the region is being built
        self.is_pinned = False  # The region holds for just this value,
        self.is_shape_pinned = False  # or for just this array's shape,
        self.are_narrow_extents_pinned = False  # or for just its narrow extents, if the others stay wide.
        # Whether it follows from constants and arrays' shapes alone, and so takes few different values.
        self.is_from_shapes: bool = all(arg.is_from_shapes for arg in args if type(arg) is PythonTerm)

    def pin(self) -> UserObject:
        """Return the term's value, and let the region hold only for that value."""
        self.is_pinned = True
        return self.value


def _argument_key(argument: UserObject) -> tuple[type, str] | int:
    """Return what tells one argument from another, even where `==` does not, as for 1 and 1.0."""
    if type(argument) in TIME_CLASSES:  # whose text may not tell its unit
        return type(argument), f"{argument.dtype} {argument!r}"
    if issubclass(type(argument), _COMPARED_BY_VALUE):
        return type(argument), repr(argument)
    return id(argument)


def _is_same_value(a: object, b: object) -> bool:
    """Compare values of one class. Zeros differ by their sign, and NaN equals itself."""
    return bool(a == b) if isinstance(a, int | str | np.dtype) else repr(a) == repr(b)


def _raises(function: Callable[..., object], *args: object) -> bool:
    try:
        function(*args)
    except Exception:
        return True
    return False


class Prologue:
    """A prologue collects the terms of one region, in the order in which the builder has computed them."""

    def __init__(self, frame: object) -> None:
        self.frame = PythonTerm(lambda: None, (), frame)  # the parameter, from which the other terms start
        self.frame.is_from_shapes = False
        self.calls_numpy = False  # If so, its floating-point warnings are silenced.
        self._terms: dict[Hashable, PythonTerm] = {}
        self._fresh_count = 0

    def rewind(self) -> None:
        """Prepare for the same steps to be traced again, so that they find the same terms."""
        self._fresh_count = 0

    def derive(self, function: Callable[..., object], *args: object, serial: int = 0) -> PythonTerm:
        """Return the term of a call that has no side effect. Equal calls with one `serial` share a term.

        If the call raises, so does this, and a guard then requires it to raise for later frames too.
        """
        key = function, serial, *map(_argument_key, args)
        if key not in self._terms:
            try:
                value = function(*(arg.value if type(arg) is PythonTerm else arg for arg in args))
            except Exception:
                self.derive(_raises, function, *args, serial=serial).pin()
                raise
            self._terms[key] = PythonTerm(function, args, value)
        return self._terms[key]

    def derive_fresh(self, function: Callable[..., object], *args: object) -> PythonTerm:
        """Return the term of a call whose result is a new object, distinct from that of an equal call."""
        self._fresh_count += 1
        return self.derive(function, *args, serial=self._fresh_count)

    def guard(self, function: Callable[..., _Result], *args: object) -> _Result:
        """Return the result of a call, and let the region hold only for that result."""
        return self.derive(function, *args).pin()

    def compile(self, inputs: Sequence[PythonTerm]) -> PrologueFunction:
        """Return the function that checks all the guards for a frame, and gives the values of some terms."""
        function = compile_terms(
            "prologue", [self.frame], list(self._terms.values()), inputs, is_guarded=True
        )
        return silenced(function) if self.calls_numpy else function

    def release(self) -> None:
        """Let go of the call's values, which would otherwise wait in cycles for the garbage collector."""
        for term in (self.frame, *self._terms.values()):
            term.value = _NO_VALUE


def _guard_failures(term: PythonTerm, name_of: Callable[[object], str]) -> Iterator[str]:
    """Yield the text of each condition under which a term differs from what the region was built for."""
    name, value = name_of(term), term.value
    if type(value) is bool or (term.is_pinned and not issubclass(type(value), _COMPARED_BY_VALUE)):
        yield f"{name} is not {name_of(value)}"
        return
    if not has_fixed_class(term.function):
        yield f"type({name}) is not {name_of(type(value))}"
    if type(value) in TIME_CLASSES:
        yield f"{name}.dtype != {name_of(value.dtype)}"
    if term.is_pinned and _has_exact_equality(value):
        yield f"{name} != {name_of(value)}"
    elif term.is_pinned:
        yield f"not same({name}, {name_of(value)})"
    elif is_array(value):
        dtype = name_of(value.dtype)
        yield f"({name}.dtype is not {dtype} and {name}.dtype != {dtype})"
        if term.is_shape_pinned:
            yield f"{name}.shape != {name_of(value.shape)}"
            return
        yield f"{name}.ndim != {value.ndim}"
        if term.are_narrow_extents_pinned:
            for axis, extent in enumerate(value.shape):
                comparison = f"!= {extent}" if extent <= NARROW else f"<= {NARROW}"
                yield f"{name}.shape[{axis}] {comparison}"


def _has_exact_equality(value: object) -> bool:
    """Return whether `!=` is enough to guard a value: an integer, a string or a tuple of integers."""
    return all(type(item) is int for item in value) if type(value) is tuple else type(value) in (int, str)


def compile_terms(
    name: str,
    parameters: Sequence[PythonTerm],
    terms: Sequence[PythonTerm],
    results: Sequence[object],
    *,
    is_guarded: bool = False,
) -> Callable[..., Any]:
    """Return a straight-line function that computes terms in order, and gives a list of terms and constants.

    If it `is_guarded`, it gives None instead when a guard fails or a call raises.
    """
    variables = {term: f"r{n}" for n, term in enumerate([*parameters, *terms])}
    source = FunctionSource(name, *(variables[term] for term in parameters))
    source.names["same"] = _is_same_value

    def name_of(value: object) -> str:
        return variables[value] if type(value) is PythonTerm else source.constant(value)

    for term in terms:
        arguments = list(map(name_of, term.args))
        call = spelling_of(term.function, arguments) or f"{name_of(term.function)}({', '.join(arguments)})"
        source.add(f"{variables[term]} = {call}")
        if is_guarded and (failures := " or ".join(_guard_failures(term, name_of))):
            source.add(f"if {failures}: return None")
    source.add(f"return [{', '.join(map(name_of, results))}]")
    if is_guarded:
        source.return_none_on("Exception")
    return source.define()

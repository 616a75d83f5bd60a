"""Records a region's calls on miniatures, and replays them to find the labels of its results."""

from __future__ import annotations

import datetime
import operator
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any, TypeVar

import numpy as np

from ..python.attributes import UserObject
from ..regions.prologue import Prologue, PythonTerm, compile_terms
from ..regions.spellings import Inline
from ..regions.tracer import Tracer, call_with_keywords
from ..regions.trees import leaves
from ..regions.values import Traced, decline
from .chunks import lazy_array
from .libraries import Library
from .stand_ins import Field, LabelledValue, Structure, member_of

_LABELS_KEPT = 64  # for one region
_MAX_ATTRIBUTE_SIZE = 1024  # elements of an array or a list
_EXACT_CLASSES = {int, bool, bytes, type(None), type}
_PRINTED_CLASSES = (float, complex, np.generic, datetime.date, datetime.timedelta)
_Result = TypeVar("_Result")
_get_item = Inline("{0}[{1}]", has_fixed_class=True)


class UnknownLabels(Exception):
    """Some labels cannot be put on a miniature, so the library must do the work itself."""


def frozen(value: UserObject, is_compared: bool = True) -> Hashable:
    """Return a key that is equal for two names or attributes only if either could stand for the other.

    An object of another class counts by its identity, unless it `is_compared` with others by the library.

    >>> frozen({"range": [0, 1]}) == frozen({"range": [0, 1]}) != frozen({"range": [0, 1.0]})
    True
    """
    kind: Any = type(value)
    if kind is str:
        return value
    if kind is dict:
        return kind, *[(frozen(key), frozen(item, is_compared)) for key, item in value.items()]
    if kind in _EXACT_CLASSES:
        return kind, value
    if isinstance(value, _PRINTED_CLASSES):
        return kind, repr(value)
    if isinstance(value, np.dtype) and value.kind in "biufcmMSUO" and value.metadata is None:
        return kind, value.str
    if kind in (tuple, list) and len(value) <= _MAX_ATTRIBUTE_SIZE:
        return kind, *[frozen(item, is_compared) for item in value]
    if kind is np.ndarray and value.size <= _MAX_ATTRIBUTE_SIZE and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()
    if is_compared or kind in (list, np.ndarray):
        raise UnknownLabels
    return object, id(value)


def copied(value: UserObject) -> UserObject:
    """Return an attribute with a copy of each dict, list and array in it."""
    kind = type(value)
    if kind is dict:
        return {key: item if type(item) is str else copied(item) for key, item in value.items()}
    if kind in (tuple, list):
        return kind(map(copied, value))
    return value.copy() if kind is np.ndarray else value


def guard_equal(prologue: Prologue, function: Callable[..., _Result], *args: object) -> _Result:
    """Do as `prologue.guard`, but compare by `==`, which for a tuple is much quicker than by its text."""
    term = prologue.derive(function, *args)
    prologue.guard(operator.eq, term, term.value)
    return term.value


class _ThreadState(threading.local):
    is_in_miniature = False


_thread = _ThreadState()


class _MatchesInMiniature(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _thread.is_in_miniature


class _WarningInMiniature(Warning, metaclass=_MatchesInMiniature):
    """A filter for this matches each warning of a call on miniatures, but none of another thread's."""


def _raising_warnings(function: Callable[..., _Result], *args: object) -> _Result:
    """Make a call on miniatures. If it warns, it raises, so that the library will run and warn for real."""
    _thread.is_in_miniature = True
    try:
        with warnings.catch_warnings(action="error", category=_WarningInMiniature), np.errstate(all="ignore"):
            return function(*args)
    finally:
        _thread.is_in_miniature = False


class _Replay:
    """A replay gives the labels of a region's live results, and remembers them by those of its operands."""

    def __init__(
        self,
        library: Library,
        structures: Sequence[tuple[type, Structure]],
        members: Set[int],
        calls: Callable[..., Sequence[UserObject]],
        expected: Sequence[object],
    ) -> None:
        self._library = library
        self._structures = structures
        self._members = members  # the places of the operands that are taken from other objects
        self._calls = calls
        self._expected = expected  # the outline of each result, from miniatures without labels
        self._known: dict[Hashable, tuple[list[UserObject] | None, object]] = {}

    def __call__(self, *operands: UserObject) -> list[tuple[object, Sequence[UserObject]]] | None:
        """Return each result's template with the operands, or None if the library must do the work."""
        try:
            key = self._library.labels_key(operands)
        except UnknownLabels:
            return None
        known = self._known.get(key)
        if known is None:
            if len(self._known) >= _LABELS_KEPT:
                self._known.clear()
            try:
                known = _raising_warnings(self._templates, operands)
            except Exception:
                known = None, None
            self._known[key] = known
        templates, _ = known
        return None if templates is None else [(template, operands) for template in templates]

    def _templates(self, operands: Sequence[UserObject]) -> tuple[list[UserObject], object]:
        """Return the templates, and the operands' miniatures, which hold each object whose id is in a key."""
        library = self._library
        miniatures = library.labelled_miniatures(self._structures, operands)
        before = library.labels_key(miniatures)
        results = self._calls(*miniatures)
        has_changed_operands = library.labels_key(miniatures) != before
        if has_changed_operands or [_outline(library, result) for result in results] != self._expected:
            raise UnknownLabels
        return [library.template(result, miniatures, self._members) for result in results], miniatures


def _outline(library: Library, miniature: UserObject) -> object:
    fields = library.fields(miniature).items()
    return type(miniature), [(key, dims, data.shape, data.dtype) for key, (dims, data) in fields]


class Labelling:
    """A labelling holds a region's labelled operands, and the calls that were made on their miniatures.

    The operands are of one library, and agree on each dimension that they share, so none needs aligning.
    """

    def __init__(self, tracer: Tracer, library: Library) -> None:
        self.tracer = tracer
        self.library = library
        self.operands: dict[PythonTerm, LabelledValue] = {}
        self.axes: PythonTerm | None = None  # for each dimension, its extent and its index
        self._structures: list[tuple[type, Structure]] = []
        self._calls: list[PythonTerm] = []
        guard_equal(tracer.prologue, library.options)

    def operand(self, term: PythonTerm) -> LabelledValue:
        """Return the stand-in of a real object. The first use guards its structure and its indexes."""
        if term not in self.operands:
            self.operands[term] = self._add_operand(term)
        return self.operands[term]

    def _add_operand(self, term: PythonTerm) -> LabelledValue:
        library, prologue = self.library, self.tracer.prologue
        structure = guard_equal(prologue, library.structure, term)
        if structure is None:
            decline(f"no kernel reads this {type(term.value).__name__}")
        axes = prologue.derive(library.merged_axes, self.axes, term)
        if axes.value is None:
            self.tracer.operands.defer("its labels differ from another operand's")
        self.axes = axes
        fields = {}
        for field in structure:
            array = prologue.derive(library.array, term, field.key)
            data = lazy_array(array) if field.is_lazy else self.tracer.stand_in_for(array)
            fields[field.key] = Field(field.dims, data)
        self._structures.append((type(term.value), structure))
        miniature = PythonTerm(tuple, (), library.miniature(type(term.value), structure))
        return LabelledValue(library, miniature, fields)

    def record(
        self, function: Callable[..., Any], args: Sequence[Traced], kwargs: Mapping[str, Traced]
    ) -> PythonTerm:
        """Make a call whose arguments are miniatures' terms and constants, and return its term."""
        arguments = function, tuple(kwargs), *args, *kwargs.values()
        values = [x.value if type(x) is PythonTerm else x for x in arguments]
        assert not any(type(leaf) is PythonTerm for leaf in leaves(values))
        try:
            result = _raising_warnings(call_with_keywords, *values)
        except Exception:
            decline(f"{self.library.name} raises or warns")
        self._calls.append(PythonTerm(call_with_keywords, arguments, result))
        return self._calls[-1]

    def finish(self, live: Sequence[Traced]) -> None:
        """Let the prologue find the labels of the results among some live values."""
        library, prologue = self.library, self.tracer.prologue
        results = [value for value in dict.fromkeys(live) if type(value) is LabelledValue]
        parameters = [operand.miniature for operand in self.operands.values()]
        calls = compile_terms("labels", parameters, self._calls, [result.miniature for result in results])
        expected = [_outline(library, result.miniature.value) for result in results]
        members = {place for place, term in enumerate(self.operands) if term.function is member_of}
        replay = _Replay(library, self._structures, members, calls, expected)
        labels = prologue.derive(replay, *self.operands)
        if labels.value is None:
            decline(f"{library.name} must work out these labels")
        for index, result in enumerate(results):
            result.labels = prologue.derive(_get_item, labels, index)


def labelling_of(tracer: Tracer, library: Library) -> Labelling:
    """Return a region's labelling, which its first labelled operand starts."""
    if tracer.labelling is None:
        tracer.labelling = Labelling(tracer, library)
    if tracer.labelling.library is not library or tracer.is_on_gpu:
        tracer.operands.defer("its operands are of two libraries")
    return tracer.labelling

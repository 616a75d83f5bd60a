"""The one call site: look a signature up, replay or plan it if it is new, and run it.

A signature has two parts. Calls of one *family* have the same options, libraries, types, devices and ranks,
and differ only in their *geometry*: the shapes and strides. When a family keeps being planned for new ones,
it is planned with a `Size` for each number that changes, which leaves a recipe for all that plan alike.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..backend import Backend
from ..executable import Executable
from .arguments import Arguments, ImplicitOperand
from .cache import Cache, Entry
from .prepared import CallForm, PreparedCall, prepare
from .recipes import Geometry, Recipe, record
from .shortcut import Shortcuts

Build = Callable[[list[Any], list[Any]], Executable]  # from each value's descriptor or number, and its device
_RECIPES = 32  # that a family keeps, and may record before any has served
_RECORDING = 6  # takes about as long as so many plain plannings
_RECORDED_VALUES = 64
GeometryPlaces = frozenset[tuple[int, int]]  # in a geometry: (which tuple, where in it)


class _Family(Entry):
    def __init__(self, weight: int) -> None:
        self.weight = weight
        self.general = True  # see `Executable`
        self.forms: dict[CallForm, CallForm] = {}
        self.recipes: tuple[Recipe, ...] = ()  # the one that served last comes first
        self.planned: tuple[Geometry, ...] = ()  # the latest that no recipe served
        self.changes = collections.Counter[
            GeometryPlaces
        ]()  # how those differed from their nearest forerunners
        self.credit = _RECORDING * _RECIPES  # which recordings spend, and other new geometries earn

    def varying(self, geometry: Geometry) -> GeometryPlaces:
        """What a recipe for this geometry should leave open, or nothing if one would not pay yet.

        The less is open, the quicker it replays. So that is just how it differs from the nearest other.
        """
        differences = (
            frozenset(
                (part, n)
                for part, (now, then) in enumerate(zip(geometry, earlier, strict=True))
                for n in range(len(now))
                if now[n : n + 1] != then[n : n + 1]
            )
            for earlier in self.planned
        )

        def extents(places: GeometryPlaces) -> int:
            return len({geometry[part][n] for part, n in places if part % 2 == 0})

        places = min(differences, key=lambda each: (extents(each), len(each)), default=frozenset[Any]())
        self.planned = (geometry, *self.planned[:7])
        if len(self.changes) >= 4 * _RECIPES:
            self.changes.clear()
        self.changes[places] += 1
        pays = self.credit >= _RECORDING and (extents(places) <= 1 or self.changes[places] >= _RECORDING)
        self.credit = min(self.credit, _RECORDING * _RECIPES) + (-_RECORDING if pays and places else 1)
        return places if pays else frozenset()


class CallSite:
    def __init__(self, size: int = 0, holes: tuple[int, ...] = ()) -> None:
        self.size = size  # of the graph that each of its calls holds
        self.holes = holes  # where its shortcuts put None among the results
        self.serves_new_shapes = True  # whether a shortcut may replay a recipe for a shape that is new
        self._families, self.calls = Cache[_Family](), Cache[PreparedCall]()
        self.latest: PreparedCall | None = None

    def replay(self, key: tuple[Any, ...], asked: bool = False) -> PreparedCall | None:
        """A new call from a recipe. The key is a family and a geometry."""
        family = key[0]
        if asked or self.serves_new_shapes:
            for recipe in (recipes := family.recipes):
                call = recipe(key)
                if call is not None:
                    if recipe is not recipes[0]:
                        family.recipes = (recipe, *(other for other in recipes if other is not recipe))
                    family.credit += 1
                    call.weight = family.weight
                    return self.calls.add(key, call)
        return None

    def prepared(
        self,
        head: Hashable,
        arguments: Arguments,
        build: Build,
        shortcuts: Shortcuts | None = None,
        feeds: Sequence[ImplicitOperand | None] = (),
    ) -> PreparedCall:
        """The call for these arguments and the options `head`. Later ones may find it in `shortcuts`."""
        name = (head, Backend.registrations, arguments.inputs, *arguments.kinds)
        try:
            family = self._families.get(name) or self._families.add(name, _Family(len(name) + self.size))
        except TypeError:  # an option that cannot be hashed, which `build` will name if it is bad
            family, shortcuts = _Family(len(name)), None
        key = self._key(family, arguments)
        self.latest = call = (
            self.calls.get(key) or self.replay(key, True) or self._planned(family, arguments, build)
        )
        if shortcuts is None or not family.general:
            return call
        if shortcut := shortcuts.written(self, family, call.form, arguments, feeds):
            first = arguments.values[feeds.index(None) if None in feeds else 0]
            shortcuts.note(head, first, len(arguments.values) == arguments.inputs, shortcut)
        return call

    def _key(self, family: _Family, arguments: Arguments) -> tuple[Any, ...]:
        if family.general:
            return (family, *arguments.geometry)
        # Generated kernels take numbers at run time. A user's implementation reads them from its operation.
        pairs = zip(arguments.words, arguments.holders, strict=True)
        return (family, *arguments.geometry, *(repr(word) for word, holder in pairs if holder is None))

    def _planned(self, family: _Family, arguments: Arguments, build: Build) -> PreparedCall:
        def plan(geometry: Sequence[Any]) -> PreparedCall:
            terms, devices = arguments.describe(geometry)
            executable = build(terms, devices)
            family.general = executable.general
            return prepare(arguments, terms, devices, executable, family.forms)

        geometry = arguments.geometry
        recordable = family.general and len(arguments.values) <= _RECORDED_VALUES
        if varying := recordable and family.varying(geometry):
            recipe = record(plan, geometry, varying)
            call: PreparedCall = recipe((family, *geometry))
            family.recipes = (recipe, *family.recipes[: _RECIPES - 1])
        else:
            call = plan(geometry)
        call.weight = family.weight
        return self.calls.add(self._key(family, arguments), call)

"""The call site: a cache of prepared calls, which replays a recipe or plans when a call is new.

The key of a call has two parts. Calls of one **family** have the same options, libraries, types, devices and
ranks, and differ only in their **geometry**: the shapes and strides. When a family keeps meeting new
geometries, it is planned with a `Size` for each number that changes. That is a **recording**, and it leaves a
recipe that serves every geometry which plans alike.

A function that reads a shape has a graph, and so a site, for each geometry. Where those graphs differ only in
the extents and indices that their nodes hold, their sites share their families. Those **sizes** then count as
one more shape of the geometry.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from typing import Any

from ..backend import Backend
from ..executable import Executable
from .arguments import Arguments, Feeds, Geometry
from .cache import Cache, Entry
from .prepared import CallForm, PreparedCall, prepare_call
from .recipes import Position, Recipe, record
from .shortcut import Shortcuts

Build = Callable[..., Executable]  # takes what `Arguments.describe` returns, and then any sizes of the site
CallKey = tuple[Any, ...]  # a family, followed by a geometry
Positions = frozenset[Position]

_MAX_RECIPES = 32  # that a family keeps, and that it may record before any has served
_RECORDING_COST = 6  # A recording takes about as long as so many ordinary plannings.
_FULL_CREDIT = _RECORDING_COST * _MAX_RECIPES
_MAX_RECORDED_VALUES = 64  # A call with more operands and outputs is never recorded.
_RECENT_GEOMETRIES = 8  # that a new one is compared with
_MAX_COUNTED_CHANGES = 4 * _MAX_RECIPES


def _differences(geometry: Geometry, earlier: Geometry) -> Positions:
    """Return the positions at which a geometry differs from an earlier one.

    >>> _differences([(5, 64), (256, 4)], [(9, 64), (256, 4)])
    frozenset({(0, 0)})
    """
    positions = set()
    for index, (numbers, earlier_numbers) in enumerate(zip(geometry, earlier, strict=True)):
        for dim, number in enumerate(numbers):
            if dim >= len(earlier_numbers) or number != earlier_numbers[dim]:
                positions.add((index, dim))
    return frozenset(positions)


def _count_extents(geometry: Geometry, positions: Positions) -> int:
    """Return how many distinct extents lie at some positions. Shapes are the even tuples of a geometry."""
    return len({geometry[index][dim] for index, dim in positions if index % 2 == 0})


class _Family(Entry):
    """A family holds the recipes of its calls, and decides when it pays to record another."""

    def __init__(self, weight: int) -> None:
        self.weight = weight
        self.generalises = True  # as its latest executable does
        self.forms: dict[CallForm, CallForm] = {}  # see `prepare_call`
        self.recipes: tuple[Recipe, ...] = ()  # The one that served last comes first.
        # A recording spends its cost from this budget, and any other new geometry earns 1.
        self.credit = _FULL_CREDIT
        self._recent: tuple[Geometry, ...] = ()  # the latest geometries that no recipe served
        # How often a geometry has differed from the nearest of those at just these positions.
        self._change_counts = collections.Counter[Positions]()

    def choose_varying(self, geometry: Geometry) -> Positions:
        """Return the positions that a recipe for a new geometry should leave open, or none to record nothing.

        The less is open, the quicker a recipe replays, so those are just where the geometry differs from the
        nearest recent one. A change of one extent, such as a batch size, is recorded at once. A change of
        several is recorded when it has recurred often enough to have paid for that.
        """
        varying = min(
            (_differences(geometry, earlier) for earlier in self._recent),
            key=lambda positions: (_count_extents(geometry, positions), len(positions)),
            default=frozenset[Position](),
        )
        self._recent = (geometry, *self._recent[: _RECENT_GEOMETRIES - 1])
        if len(self._change_counts) >= _MAX_COUNTED_CHANGES:
            self._change_counts.clear()
        self._change_counts[varying] += 1
        may_recur = _count_extents(geometry, varying) <= 1 or self._change_counts[varying] >= _RECORDING_COST
        self.credit = min(self.credit, _FULL_CREDIT)
        if varying and may_recur and self.credit >= _RECORDING_COST:
            self.credit -= _RECORDING_COST
            return varying
        self.credit += 1
        return frozenset()


class CallSite:
    """A call site caches the families and the prepared calls of one `CompiledCall`."""

    def __init__(self, size: int = 0, holes: tuple[int, ...] = ()) -> None:
        self.node_count = (
            size  # the nodes in the graph that each of its calls holds, which count as their weight
        )
        self.holes = holes  # the places among the results where the call gives None
        self.serves_new_shapes = True  # whether a shortcut may replay a recipe for a geometry that is new
        self.calls = Cache[PreparedCall]()
        self.latest: PreparedCall | None = None  # the call that was looked up last
        self._families = Cache[_Family]()
        self._sizes: tuple[tuple[int, ...], ...] = ()  # as they extend a geometry: a shape, without strides

    def share_recipes(self, other: CallSite, sizes: tuple[int, ...]) -> None:
        """Let a new site share its recipes with the others of a graph, which has these sizes here."""
        self._families, self._sizes = other._families, (sizes, ())

    def replay(self, key: CallKey, from_general_path: bool = False) -> PreparedCall | None:
        """Return a new prepared call from one of its family's recipes, or None if none applies."""
        family = key[0]
        if from_general_path or self.serves_new_shapes:
            recipes, recipe_key = family.recipes, key + self._sizes
            for recipe in recipes:
                call = recipe(recipe_key)
                if call is not None:
                    if recipe is not recipes[0]:
                        family.recipes = (recipe, *(other for other in recipes if other is not recipe))
                    family.credit += 1
                    call.weight = family.weight
                    return self.calls.add(key, call)
        return None

    def prepared_call(
        self,
        head: Hashable,
        arguments: Arguments,
        build: Build,
        shortcuts: Shortcuts | None,
        shortcut_head: Hashable,
        feeds: Feeds,
    ) -> PreparedCall:
        """Return the prepared call for some arguments and the options `head`.

        If it can have a shortcut, leave that in `shortcuts`, under `shortcut_head`, for later calls.
        """
        family_key = (head, Backend.registrations, arguments.operand_count, *arguments.kinds)
        try:
            family = self._families.get(family_key)
            if family is None:
                family = self._families.add(family_key, _Family(len(family_key) + self.node_count))
        except TypeError:  # An option cannot be hashed. If it is invalid too, `build` will say so.
            family = _Family(len(family_key))
            shortcuts = None
        key = self._key(family, arguments)
        call = self.calls.get(key) or self.replay(key, True) or self._plan_call(family, arguments, build)
        self.latest = call
        if shortcuts is None or not family.generalises:
            return call
        if shortcut := shortcuts.find_or_write(self, family, call.form, arguments, feeds):
            first_passed = arguments.values[feeds.index(None) if None in feeds else 0]
            shortcuts.register(
                shortcut_head, first_passed, len(arguments.values) == arguments.operand_count, shortcut
            )
        return call

    def _key(self, family: _Family, arguments: Arguments) -> CallKey:
        if family.generalises:
            return (family, *arguments.geometry)
        # Generated kernels take numbers at run time. A user's implementation reads them from its operation,
        # so they join the key.
        pairs = zip(arguments.words, arguments.holders, strict=True)
        return (family, *arguments.geometry, *(repr(word) for word, holder in pairs if holder is None))

    def _plan_call(self, family: _Family, arguments: Arguments, build: Build) -> PreparedCall:
        """Plan a call that no recipe serves, and cache it. Record the planning if that is likely to pay."""

        def plan(geometry: Geometry) -> PreparedCall:
            terms, devices = arguments.describe(geometry)
            executable = build(terms, devices, geometry[-2]) if self._sizes else build(terms, devices)
            family.generalises = executable.generalises
            return prepare_call(arguments, terms, devices, executable, family.forms)

        geometry = [*arguments.geometry, *self._sizes]
        is_recordable = family.generalises and len(arguments.values) <= _MAX_RECORDED_VALUES
        varying = family.choose_varying(geometry) if is_recordable else None
        if varying:
            recipe = record(plan, geometry, varying)
            call: PreparedCall = recipe((family, *geometry))
            family.recipes = (recipe, *family.recipes[: _MAX_RECIPES - 1])
        else:
            call = plan(geometry)
        call.weight = family.weight
        return self.calls.add(self._key(family, arguments), call)

"""Turns one recorded planning into a function that gives the plan for other extents and strides.

For an add of `(n, 64)` and `(64,)` in f32 it reads, in part:

    def recipe(key):
        _, (a0, i1), g1, g2, g3 = key
        if i1 != 64 or g1 != c0 or g2 != c1 or g3 != c2: return None
        if not 2 <= a0 <= 170: return None
        t0 = 256*a0
        t1 = c3(c4, a0, c5)  # packs the job's table
        ...

Only integers and our own names enter the text.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ...memory.symbolic import DeferredCall, Lazy, Polynomial, Size, Tape, Terms, parts_of
from ..codegen.python import FunctionSource

Geometry = Sequence[Sequence[int]]  # a shape and then strides, for each tensor
Recipe = Callable[[tuple[Any, ...]], Any]  # from anything and then a geometry; None if it does not apply
_LARGEST = 1 << 64


def record(
    plan: Callable[[Geometry], Any], geometry: Geometry, varying: Collection[tuple[int, int]]
) -> Recipe:
    """Run `plan` with a size for each number at a (tuple, position) in `varying`."""
    with Tape() as tape:
        sizes: dict[int, Any] = {}
        given = [list(part) for part in geometry]
        for first in range(0, len(given), 2):
            shape, strides = given[first : first + 2]
            places = [(first, n) for n in range(len(shape))]
            places += sorted(((first + 1, n) for n in range(len(strides))), key=lambda p: abs(strides[p[1]]))
            for part, n in (place for place in places if place in varying):
                value = abs(given[part][n])
                if value < 2:  # planning treats these apart anyway
                    continue
                # A dense stride is the product of another and its extent. Equal numbers are taken to stay so.
                pairs = zip(shape, strides[len(strides) - len(shape) :], strict=False) if part > first else ()
                products = (abs(extent * stride) for extent, stride in pairs)
                size = next((p for p in products if isinstance(p, Size) and p.value == value), None)
                if size is None:
                    size = sizes[value] = sizes[value] if value in sizes else tape.input(value)
                given[part][n] = size if given[part][n] > 0 else -size
        symbolic = [tuple(part) for part in given]
        return _RecipeWriter(tape, symbolic).source(plan(symbolic), guarded=True).define(text_recurs=False)


def _on_demand(source: FunctionSource) -> Recipe:
    """Return a recipe that is compiled when it is first called.

    Its source is written at once, so that no tape outlives its recording.
    """
    recipe = functools.cache(functools.partial(source.define, text_recurs=False))
    return lambda key: recipe()(key)


class _RecipeWriter:
    def __init__(self, tape: Tape, geometry: Sequence[tuple[Any, ...]]) -> None:
        self._tape, self._geometry = tape, geometry
        self._source = FunctionSource("recipe", "key")
        self._source.names |= {"new": tuple.__new__, "partial": functools.partial}
        self._known: dict[Any, Any] = {}  # the variable of each polynomial and call so far
        self._ranges: dict[int, tuple[int, int]] = {}

    def source(self, tree: Any, guarded: bool = False) -> FunctionSource:
        self._unpack(guarded)
        for terms, (low, high, excluded) in list(self._tape.guards.items()) if guarded else ():
            least, greatest = self._range(dict(terms))
            holes = sorted(hole for hole in excluded if max(low, least) <= hole <= min(high, greatest))
            if low > least or high < greatest:
                sides = f"{low} <= " * (low > least), f" <= {high}" * (high < greatest)
                self._source.add(f"if not {self._polynomial(terms).join(sides)}: return None")
            if holes:
                self._source.add(f"if {self._polynomial(terms)} in {tuple(holes)}: return None")
        self._source.add(f"return {self._spelled(tree)}")
        return self._source

    def _unpack(self, guarded: bool) -> None:
        """Name the inputs, and check the rest of the key. A cap on each spares their products a guard."""
        targets, checks = [], []
        for index, part in enumerate(self._geometry):
            if not any(isinstance(number, Size) for number in part):
                targets.append(f"g{index}")
                checks.append((f"g{index}", part))
                continue
            names = [f"i{index}_{n}" for n in range(len(part))]
            targets.append(f"({', '.join(names)},)")
            checks += zip(names, part, strict=True)
        self._source.add(f"_, {', '.join(targets)}, = key")
        self._source.return_none_on("ValueError")
        rest = []
        for name, expected in checks:
            (atoms, sign), *_ = expected.terms.items() if isinstance(expected, Size) else [((), 0)]
            if len(atoms) != 1 or abs(sign) != 1 or atoms[0] in self._ranges:
                rest.append((name, expected))
                continue
            key, value = ((atoms, 1),), self._tape.atoms[atoms[0]].value
            low, high, _ = self._tape.guards.get(key) or (0, math.inf, None)
            low, high = self._ranges[atoms[0]] = int(max(low, 2)), int(min(high, max(value << 10, 1 << 20)))
            self._known[atoms] = name if sign > 0 else self._source.assign(f"-{name}")
            if guarded:
                self._source.add(f"if not {low} <= {self._known[atoms]} <= {high}: return None")
        if guarded and rest:
            differences = [f"{name} != {self._spelled(expected)}" for name, expected in rest]
            self._source.add(f"if {' or '.join(differences)}: return None")

    def _range(self, terms: Terms) -> tuple[int, int]:
        """Bounds of a polynomial. Each atom is its least value plus a rest, which shows that n*m - n > 0."""
        expanded: Terms = {(): 0}
        for atoms, coefficient in terms.items():
            for picks in itertools.product((False, True), repeat=len(atoms)):
                kept = tuple(itertools.compress(atoms, picks))
                least = (self._atom_range(a)[0] for a, picked in zip(atoms, picks, strict=True) if not picked)
                expanded[kept] = expanded.get(kept, 0) + coefficient * math.prod(least)
        base = expanded.pop(())
        spreads = [
            coefficient * math.prod(high - low for low, high in map(self._atom_range, atoms))
            for atoms, coefficient in expanded.items()
        ]
        return base + sum(s for s in spreads if s < 0), base + sum(s for s in spreads if s > 0)

    def _atom_range(self, atom: int) -> tuple[int, int]:
        if atom not in self._ranges:
            call, found = self._tape.atoms[atom].call, (-_LARGEST, _LARGEST)
            if call and call.function is operator.floordiv and not isinstance(call.args[1], Size):
                low, high = self._range(call.args[0].terms)
                found = low // call.args[1], high // call.args[1]
            self._ranges[atom] = found
        return self._ranges[atom]

    def _product(self, atoms: tuple[int, ...]) -> str:
        if atoms not in self._known:
            _, call, item = self._tape.atoms[atoms[-1]]
            if len(atoms) > 1:
                name = self._source.assign(f"{self._product(atoms[:-1])}*{self._product(atoms[-1:])}")
            else:
                name = self._spelled(call) + ("" if item is None else f"[{item}]")
            self._known[atoms] = name
        return self._known[atoms]

    def _polynomial(self, terms: Polynomial) -> str:
        if terms not in self._known:
            text = (
                "".join(f"{c:+}*{self._product(atoms)}" for atoms, c in terms).replace("+1*", "+").lstrip("+")
            )
            self._known[terms] = self._source.assign(text) if terms[1:] else text
        return self._known[terms]

    def _size(self, size: Size) -> str:
        terms, factor, constant = key = size.factored()
        if key not in self._known:
            text = f"{factor}*" * (factor != 1) + self._polynomial(terms) + f"{constant:+}" * bool(constant)
            self._known[key] = text if (factor, constant) == (1, 0) else self._source.assign(text)
        return self._known[key]

    def _spelled(self, tree: Any) -> str:
        if type(tree) is int:
            return str(tree)
        text = self._symbolic(tree)
        return self._source.constant(tree) if text is None else text

    def _symbolic(self, tree: Any) -> str | None:
        """The expression that makes `tree` again, or None if it is the same on every replay."""
        if isinstance(tree, Size):
            return self._size(tree)
        if id(tree) in self._known:
            return self._known[id(tree)]
        if isinstance(tree, Lazy):
            recipe = _on_demand(_RecipeWriter(self._tape, self._geometry).source(*tree.args))
            text = f"partial({self._spelled(recipe)}, key)"
        elif isinstance(tree, DeferredCall):
            args = list(map(self._spelled, tree.args))
            divides = tree.function is operator.floordiv
            text = "//".join(args) if divides else f"{self._spelled(tree.function)}({', '.join(args)})"
        else:
            make, parts = parts_of(tree) or (None, ())
            if not any([self._symbolic(part) for part in parts if type(part) is not int]):  # noqa: C419
                return None
            items = "".join(f"{self._spelled(part)}, " for part in parts)
            text = {"tuple": f"({items})", "list": f"[{items}]"}.get(type(tree).__name__) or (
                f"new({self._spelled(make)}, ({items}))"
                if make is type(tree)
                else f"{self._spelled(make)}({items})"
            )
        self._known[id(tree)] = name = self._source.assign(text)
        self._known[name] = tree  # so that no other object takes its id
        return name

"""Recipes: generated functions that replay one recorded planning for other extents and strides.

`record` runs the planner with a `Size` in place of each number that varies (see `memory/symbolic.py`). The
tape then holds a **guard** for each comparison that the planner made, and the result holds polynomials and
deferred calls. A recipe checks the guards, returns None if one fails, and otherwise builds the result again.

Here a toy planner is recorded for a tensor of shape (100, 64), of which only the first extent varies:

>>> def plan(geometry):
...     rows, columns = geometry[0]
...     return ("small" if rows * columns <= 8192 else "large"), 4 * rows * columns
>>> recipe = record(plan, [(100, 64), (256, 4)], varying={(0, 0)})
>>> recipe((None, (10, 64), (256, 4)))
('small', 2560)
>>> recipe((None, (200, 64), (256, 4))) is None
True

A real recipe, for an add of `(n, 64)` and `(64,)` in f32 on the CPU, reads as follows, with comments added
and some lines left out. The names `c2`, `c3` and so on are globals, which hold all that does not vary.

    def recipe(key):
        try:
            _, (i0_0, i0_1,), g1, g2, g3, = key       # the family, then each shape and its strides
        except ValueError: return None
        if not 2 <= i0_0 <= 170: return None          # the guards on n
        if i0_1 != 64 or g1 != c2 or g2 != c3 or g3 != c4: return None
        t5 = 64*i0_0
        t6 = 32000//t5
        if not t6 <= 299: return None                 # a guard on something computed from n
        t8 = 1408*i0_0
        t9 = 256*i0_0
        t10 = c10(c7, t8, t9, c8, t5, c9, i0_0)       # packs a launch table
        ...
        t21 = partial(c26, key)                       # makes the executable, if it is ever asked for
        t22 = c27(c5, t17, t20, c24, c25, t21)        # PreparedCall(...)
        return t22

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
from .arguments import Geometry

Position = tuple[int, int]  # of a number in a geometry: the index of its tuple, and its index in that tuple
# A recipe takes a key, which is a family followed by a geometry, and returns None if it does not apply.
Recipe = Callable[[tuple[Any, ...]], Any]

_UNBOUNDED = 1 << 64  # the magnitude assumed of an atom about which nothing is known
# A recipe takes an input up to so many times its recorded value, or up to the least cap if that is more.
_CAP_FACTOR = 1 << 10
_LEAST_CAP = 1 << 20


def record(plan: Callable[[Geometry], Any], geometry: Geometry, varying: Collection[Position]) -> Recipe:
    """Run `plan` on a geometry with a `Size` at each position in `varying`, and return its recipe."""
    with Tape() as tape:
        symbolic = _symbolic_geometry(tape, geometry, varying)
        source = _RecipeWriter(tape, symbolic).write(plan(symbolic), with_guards=True)
        return source.define(text_recurs=False)


def _symbolic_geometry(
    tape: Tape, geometry: Geometry, varying: Collection[Position]
) -> list[tuple[Any, ...]]:
    """Return a geometry with a `Size` at each varying position, made from as few inputs as possible.

    Numbers that are equal share an input, and a dense stride is the product of an inner extent and stride.
    The recipe checks that both stay so. If everything varies in shape (5, 7) with strides (28, 4) but the
    last stride, the result is (m, n) and (4*n, 4).
    """
    inputs: dict[int, Size] = {}  # by value
    tuples: list[list[Any]] = [list(numbers) for numbers in geometry]
    for shape_index in range(0, len(tuples), 2):
        stride_index = shape_index + 1
        shape, strides = tuples[shape_index], tuples[stride_index]
        innermost_first = sorted(range(len(strides)), key=lambda dim: abs(strides[dim]))
        positions = [(shape_index, dim) for dim in range(len(shape))]
        positions += [(stride_index, dim) for dim in innermost_first]
        for index, dim in positions:
            number = tuples[index][dim]
            magnitude = abs(number)
            if (index, dim) not in varying or magnitude < 2:  # Planning treats 0 and 1 apart anyway.
                continue
            size = _dense_stride(shape, strides, magnitude) if index == stride_index else None
            if size is None:
                if magnitude not in inputs:
                    inputs[magnitude] = tape.input(magnitude)
                size = inputs[magnitude]
            tuples[index][dim] = size if number > 0 else -size
    return [tuple(numbers) for numbers in tuples]


def _dense_stride(shape: Sequence[Any], strides: Sequence[Any], value: int) -> Size | None:
    """Return a symbolic product of one dimension's extent and stride that has this value, or None."""
    for extent, stride in zip(shape, strides[len(strides) - len(shape) :], strict=False):
        product = abs(extent * stride)
        if isinstance(product, Size) and product.value == value:
            return product
    return None


def _compiled_on_demand(source: FunctionSource) -> Recipe:
    """Return a recipe that is compiled when it is first called.

    Its source is written at once, so that no tape outlives its recording.
    """
    get_recipe = functools.cache(functools.partial(source.define, text_recurs=False))
    return lambda key: get_recipe()(key)


class _RecipeWriter:
    """Writes the source of one recipe.

    An **atom** is a variable of the tape's polynomials: an input, or the result of a call such as a division.
    The methods that return a string return a Python expression, after adding any lines that it needs.
    """

    def __init__(self, tape: Tape, geometry: Sequence[tuple[Any, ...]]) -> None:
        self._tape = tape
        self._geometry = geometry
        self._source = FunctionSource("recipe", "key")
        self._source.names |= {"new": tuple.__new__, "partial": functools.partial}
        self._atom_bounds: dict[int, tuple[int, int]] = {}
        # The expression for everything that has been computed so far, so that nothing is computed twice.
        self._products: dict[tuple[int, ...], str] = {}
        self._polynomials: dict[Polynomial, str] = {}
        self._sizes: dict[tuple[Polynomial, int, int], str] = {}
        self._objects: dict[int, str] = {}  # by id
        self._keep_alive: list[object] = []  # those objects, so that no other takes the id of one

    def write(self, result: object, with_guards: bool = False) -> FunctionSource:
        """Return the source of a recipe that builds `result`. Without guards, it trusts its key."""
        self._read_key(with_guards)
        if with_guards:
            for polynomial, (low, high, excluded) in list(self._tape.guards.items()):
                self._check_guard(polynomial, low, high, excluded)
        self._source.add(f"return {self._expression(result)}")
        return self._source

    def _unpack_key(self) -> list[tuple[str, Any]]:
        """Write the unpacking of the key. Return each variable, with what it held in the recording.

        Tuple 1 of the geometry becomes `g1` if nothing in it varies, and otherwise `i1_0`, `i1_1` and so on.
        """
        targets = []
        variables: list[tuple[str, Any]] = []
        for index, numbers in enumerate(self._geometry):
            if any(isinstance(number, Size) for number in numbers):
                names = [f"i{index}_{dim}" for dim in range(len(numbers))]
                targets.append(f"({', '.join(names)},)")
                variables += zip(names, numbers, strict=True)
            else:
                targets.append(f"g{index}")
                variables.append((f"g{index}", numbers))
        self._source.add(f"_, {', '.join(targets)}, = key")
        self._source.return_none_on("ValueError")
        return variables

    def _read_key(self, with_guards: bool) -> None:
        """Take each input from the first variable that holds it, and check all the other variables."""
        to_check = []
        for name, recorded in self._unpack_key():
            if isinstance(recorded, Size):
                atoms, coefficient = next(iter(recorded.terms.items()))
                if len(atoms) == 1 and abs(coefficient) == 1 and atoms[0] not in self._atom_bounds:
                    variable = name if coefficient > 0 else self._source.assign(f"-{name}")
                    self._define_input(atoms[0], variable, with_guards)
                    continue
            to_check.append((name, recorded))
        if with_guards and to_check:
            differences = [f"{name} != {self._expression(recorded)}" for name, recorded in to_check]
            self._source.add(f"if {' or '.join(differences)}: return None")

    def _define_input(self, atom: int, variable: str, with_guards: bool) -> None:
        """Name an input, and bound it. A cap on each input proves most guards on their products."""
        low, high, _ = self._tape.guards.get((((atom,), 1),)) or (0, math.inf, None)
        cap = max(self._tape.atoms[atom].value * _CAP_FACTOR, _LEAST_CAP)
        low, high = int(max(low, 2)), int(min(high, cap))
        self._atom_bounds[atom] = low, high
        self._products[atom,] = variable
        if with_guards:
            self._source.add(f"if not {low} <= {variable} <= {high}: return None")

    def _check_guard(
        self, polynomial: Polynomial, low: float, high: float, excluded: Collection[int]
    ) -> None:
        """Write the checks of one guard, but for those that the bounds of the inputs already prove."""
        least, greatest = self._bounds(dict(polynomial))
        if low > least or high < greatest:
            condition = self._polynomial(polynomial)
            if low > least:
                condition = f"{low} <= {condition}"
            if high < greatest:
                condition = f"{condition} <= {high}"
            self._source.add(f"if not {condition}: return None")
        reachable = sorted(value for value in excluded if max(low, least) <= value <= min(high, greatest))
        if reachable:
            self._source.add(f"if {self._polynomial(polynomial)} in {tuple(reachable)}: return None")

    def _bounds(self, terms: Terms) -> tuple[int, int]:
        """Return a lower and an upper bound of a polynomial.

        Each atom is first written as its least value plus an excess that is never negative, so that terms can
        cancel. With n = 2 + a and m = 2 + b, n*m - n is 2 + a + 2*b + a*b, which is plainly at least 2.
        """
        in_excesses: Terms = {(): 0}
        for atoms, coefficient in terms.items():
            for takes_excess in itertools.product((False, True), repeat=len(atoms)):
                excesses = tuple(itertools.compress(atoms, takes_excess))
                factor = coefficient
                for atom, is_excess in zip(atoms, takes_excess, strict=True):
                    if not is_excess:
                        factor *= self._bounds_of_atom(atom)[0]
                in_excesses[excesses] = in_excesses.get(excesses, 0) + factor
        least = greatest = in_excesses.pop(())
        for atoms, coefficient in in_excesses.items():
            extreme = coefficient * math.prod(high - low for low, high in map(self._bounds_of_atom, atoms))
            if extreme < 0:
                least += extreme
            else:
                greatest += extreme
        return least, greatest

    def _bounds_of_atom(self, atom: int) -> tuple[int, int]:
        """Return the bounds of an atom. Only inputs and quotients by a constant have useful ones."""
        if atom not in self._atom_bounds:
            call = self._tape.atoms[atom].call
            if call and call.function is operator.floordiv and not isinstance(call.args[1], Size):
                dividend, divisor = call.args
                low, high = self._bounds(dividend.terms)
                self._atom_bounds[atom] = low // divisor, high // divisor
            else:
                self._atom_bounds[atom] = -_UNBOUNDED, _UNBOUNDED
        return self._atom_bounds[atom]

    def _product(self, atoms: tuple[int, ...]) -> str:
        if atoms not in self._products:
            if len(atoms) > 1:
                text = self._source.assign(f"{self._product(atoms[:-1])}*{self._product(atoms[-1:])}")
            else:  # The atom is the result of a call, as the inputs have been named already.
                _, call, item = self._tape.atoms[atoms[0]]
                text = self._expression(call)
                if item is not None:
                    text += f"[{item}]"
            self._products[atoms] = text
        return self._products[atoms]

    def _polynomial(self, polynomial: Polynomial) -> str:
        if polynomial not in self._polynomials:
            text = "".join(f"{coefficient:+}*{self._product(atoms)}" for atoms, coefficient in polynomial)
            text = text.replace("+1*", "+").lstrip("+")
            self._polynomials[polynomial] = self._source.assign(text) if len(polynomial) > 1 else text
        return self._polynomials[polynomial]

    def _size(self, size: Size) -> str:
        factored = size.factored()
        if factored not in self._sizes:
            polynomial, factor, constant = factored
            text = self._polynomial(polynomial)
            if factor != 1:
                text = f"{factor}*{text}"
            if constant:
                text = f"{text}{constant:+}"
            self._sizes[factored] = self._source.assign(text) if factor != 1 or constant else text
        return self._sizes[factored]

    def _expression(self, tree: object) -> str:
        """Return an expression for any part of a result. What holds no `Size` becomes a constant."""
        if type(tree) is int:
            return str(tree)
        text = self._varying_expression(tree)
        return self._source.constant(tree) if text is None else text

    def _varying_expression(self, tree: object) -> str | None:
        """Return the expression that builds `tree` again, or None if it is the same on every replay."""
        if isinstance(tree, Size):
            return self._size(tree)
        if id(tree) not in self._objects:
            text = self._call(tree) if isinstance(tree, DeferredCall) else self._container(tree)
            if text is None:
                return None
            self._objects[id(tree)] = self._source.assign(text)
            self._keep_alive.append(tree)
        return self._objects[id(tree)]

    def _call(self, call: DeferredCall) -> str:
        if isinstance(
            call, Lazy
        ):  # Its value gets a recipe of its own, for a key that has passed the guards.
            recipe = _compiled_on_demand(_RecipeWriter(self._tape, self._geometry).write(*call.args))
            return f"partial({self._expression(recipe)}, key)"
        args = list(map(self._expression, call.args))
        if call.function is operator.floordiv:
            return "//".join(args)
        return f"{self._expression(call.function)}({', '.join(args)})"

    def _container(self, tree: object) -> str | None:
        """Return the expression that builds a tuple, a list or a record, or None if no part of it varies."""
        make, parts = parts_of(tree) or (None, ())
        varying = [self._varying_expression(part) for part in parts if type(part) is not int]
        if not any(varying):
            return None
        items = "".join(f"{self._expression(part)}, " for part in parts)
        if type(tree) is tuple:
            return f"({items})"
        if type(tree) is list:
            return f"[{items}]"
        if make is type(tree):  # a named tuple, for which `tuple.__new__` is quicker than the constructor
            return f"new({self._expression(make)}, ({items}))"
        return f"{self._expression(make)}({items})"

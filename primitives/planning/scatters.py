"""Rewrites each `Scatter` of a graph as writes whose result does not depend on their order.

A sum, a minimum or a maximum first gathers its terms in integer accumulators (`scalar/accumulators.py`). The
destination is written only once those are complete. There are two ways to lay them out:

- If the indices are many, every element of the destination has one. If they are very many, runs of them have
  copies of their own, which threads fill side by side and a reduction then merges.
- If they are few, only the updates have one, so that the work does not grow with the destination. Each index
  writes its own position into a table of *owners*, and equal indices then all use the one that stayed.

"set" is a single write on a machine that writes in order. Elsewhere the owner is made the last of the equal
indices, and only it writes. "ordered_sum" is likewise one pass there, and a "sum" elsewhere. The two
racing scatters are one pass everywhere.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ...memory.dtypes import F32, F64, S64, U32, DataType
from ..graph.dataflow import Dataflow
from ..graph.formulas import ElementFormula
from ..graph.lookups import Iota, Take
from ..graph.node import Shape
from ..graph.pointwise import Convert
from ..graph.reductions import Reduce
from ..graph.rewritten import RewrittenGraph, with_replacements
from ..graph.scatters import Blank, IndexedWrite, Scatter, index_shape_of
from ..graph.views import Reshape, Slice
from ..scalar import accumulators
from ..scalar.accumulators import FixedPoint
from ..scalar.elements import S64_MAX, Element, Source, choose, stored
from ..scalar.reductions import is_long_integer
from .cost import Machine
from .rows import round_up_to_power_of_two

_MAX_TARGETS_PER_INDEX = 2  # up to which every element of the destination has an accumulator
_MIN_INDICES_PER_TARGET = 8  # in the run that one copy serves
_MIN_COPY_LENGTH = 1 << 13
_MAX_COPIES = 64
_MERGE_OF_COPIES = {"max": "max", "add": "wrapping_sum", "float_add": "sum"}


def _owner_number(position: Source) -> Element:
    """Return a position plus 1. A lookup gives 0 for an index that is out of range, which is no owner."""
    return stored(position.as_element().bits.resized("i32") + 1, U32)


def _owner_position(owner: Source) -> Element:
    return stored(owner.as_element().bits.resized("i64") - 1, S64)


def _index_if_owner(index: Source, owner: Source, own_number: Source) -> Element:
    """Return an index as it is for its owner, and one that is out of range for the others."""
    bits = owner.as_element().bits
    return choose(
        bits.eq(own_number.as_element().bits), index, stored(bits.resized("i64").like(S64_MAX), S64), S64
    )


class _Targets(NamedTuple):
    """Where the updates go in some table: its shape, and the arguments of a `Take` or an `IndexedWrite`."""

    shape: Shape
    axes: tuple[int, ...]
    indices: Sequence[int]
    from_end: bool
    checks: bool


class _ScatterRewriter:
    """Adds the nodes for one scatter to a graph. Values are given by their numbers in that."""

    def __init__(self, flow: Dataflow, node: Scatter, sources: Sequence[int], *, machine: Machine) -> None:
        self._flow, self._node, self._machine = flow, node, machine
        self._dst, self._src, *indices = sources
        shape = flow.infos[self._dst].shape
        self._dtype = flow.infos[self._dst].compute_type
        self._in_dst = _Targets(shape, node.axes, indices, node.from_end, node.checks)
        self._index_shape = index_shape_of([flow.infos[index] for index in indices])
        self._index_count = math.prod(self._index_shape)
        self._indexed_extents = tuple(shape[axis] for axis in node.axes)

    def result(self) -> int:
        """Return the destination after the scatter."""
        name, in_order = self._node.name, self._machine.writes_in_order
        if name == "racing_set" or (name == "set" and (in_order or self._index_count <= 1)):
            return self._write("set", self._dst, [self._src], self._in_dst)
        if name == "set":
            return self._written_by_owners(self._src, self._owners(last=True))
        if self._dtype in (F32, F64) and (name == "racing_sum" or (name == "ordered_sum" and in_order)):
            return self._summed_as_they_come()
        if math.prod(self._indexed_extents) <= _MAX_TARGETS_PER_INDEX * self._index_count:
            return self._combined(self._dst, self._in_dst, as_old=lambda table: table)
        if name == "wrapping_sum" and in_order and not self._dtype.is_packed:
            term = self._step(accumulators.wrapped_term, self._dtype, self._src, into=self._dtype)
            return self._write("add", self._dst, [term], self._in_dst)
        return self._combined_by_owners()

    def _step(
        self, function: Callable[..., Element], result: DataType, *inputs: int, **options: Hashable
    ) -> int:
        return self._flow.add(
            ElementFormula("scatter", function, tuple(options.items()), dtype=result), *inputs
        )

    def _write(self, merge: str, base: int, values: Sequence[int], targets: _Targets) -> int:
        node = IndexedWrite(merge, targets.axes, self._node.place, targets.from_end, targets.checks)
        return self._flow.append(node, base, *values, *targets.indices)

    def _read(self, table: int, targets: _Targets, place: int) -> int:
        unnarrowed = self._flow.infos[table].compute_type
        node = Take(targets.axes, place, from_end=targets.from_end, checks=False, dtype=unnarrowed)
        return self._flow.add(node, table, *targets.indices)

    def _summed_as_they_come(self) -> int:
        """Return the destination after one pass that adds floats as they come, in copies if those pay."""
        term = self._flow.add(Convert(dtype=self._dtype), self._src)
        if self._copies(self._in_dst) is None:
            return self._write("float_add", self._dst, [term], self._in_dst)
        (totals,) = self._accumulated("float_add", [term], self._in_dst)
        return self._step(accumulators.plus_unless_zero, self._dtype, self._dst, totals)

    # Owners

    def _own_numbers(self) -> int:
        """Return the number that each index writes to the table of owners."""
        positions = self._flow.add(Reshape(self._index_shape), self._flow.add(Iota(self._index_count)))
        return self._step(_owner_number, U32, positions)

    def _owners(self, last: bool) -> int:
        """Return the number of the owner of each index: the `last` of those that equal it, or any of them."""
        targets = self._in_dst._replace(axes=tuple(range(len(self._indexed_extents))))
        table = self._flow.append(Blank(self._indexed_extents, U32, zeroed=False))
        for merge in ("set", "max") if last else ("set",):
            write = IndexedWrite(merge, targets.axes, 0, targets.from_end, checks=False)
            table = self._flow.append(write, table, self._own_numbers(), *targets.indices)
        return self._read(table, targets, place=0)

    def _written_by_owners(self, values: int, owners: int) -> int:
        """Return the destination after the owners alone have written their values."""
        targets = self._in_dst
        if targets.checks:  # The indices of the write itself are out of range on purpose.
            self._flow.append(Take(targets.axes, 0, from_end=targets.from_end), self._dst, *targets.indices)
        first = self._step(_index_if_owner, S64, targets.indices[0], owners, self._own_numbers())
        unique = targets._replace(indices=[first, *targets.indices[1:]], checks=False)
        return self._write("set", self._dst, [values], unique)

    def _combined_by_owners(self) -> int:
        """Return the destination after a scatter that has an accumulator for each update."""
        place, owners = self._node.place, self._owners(last=False)
        kept = [extent for axis, extent in enumerate(self._in_dst.shape) if axis not in self._node.axes]
        shape = (*kept[:place], self._index_count, *kept[place:])
        positions = self._step(_owner_position, S64, owners)
        by_owner = _Targets(shape, (place,), [positions], from_end=False, checks=False)
        unflatten = Reshape(self._index_shape, before=place, after=len(kept) - place)
        old = self._read(self._dst, self._in_dst, place)
        values = self._combined(old, by_owner, as_old=lambda table: self._flow.add(unflatten, table))
        return self._written_by_owners(values, owners)

    # Accumulators

    def _combined(self, old: int, targets: _Targets, as_old: Callable[[int], int]) -> int:
        """Return `old` combined with its terms. `as_old` gives a table of accumulators the shape of `old`."""
        name, src, dtype = self._node.name, self._src, self._dtype
        src_type = self._flow.infos[src].compute_type
        if name in ("min", "max"):
            least = name == "min"
            key = self._step(
                accumulators.extreme_key, accumulators.key_type(dtype), src, dtype=dtype, least=least
            )
            (greatest,) = self._accumulated("max", [key], targets)
            return self._step(accumulators.with_extreme, dtype, old, as_old(greatest), least=least)
        if dtype.is_float or src_type.is_float:
            is_wide = F64 in (dtype, src_type) or is_long_integer(dtype)
            form = FixedPoint.for_terms("f64" if is_wide else "f32", self._index_count)
            fields = self._step(accumulators.exponent_field, U32, src, form=form)
            (exponents,) = self._accumulated("max", [fields], targets)
            exponent = self._read(exponents, targets, self._node.place)
            limbs = [
                self._step(accumulators.float_limb, S64, src, exponent, form=form, limb=limb)
                for limb in range(form.limbs)
            ]
            totals = map(as_old, [exponents, *self._accumulated("add", limbs, targets)])
            return self._step(accumulators.plus_float_sum, dtype, old, *totals, form=form)
        if name == "sum" and src_type.bits > 32:
            limbs = [self._step(accumulators.half_limb, S64, src, limb=limb) for limb in range(2)]
        else:
            limbs = [self._step(accumulators.whole_limb, S64, src)]
        plus = accumulators.plus_integer_sum if name == "sum" else accumulators.plus_wrapping_sum
        return self._step(plus, dtype, old, *map(as_old, self._accumulated("add", limbs, targets)))

    def _copies(self, targets: _Targets) -> tuple[int, int] | None:
        """Return the indices' longest dimension and the run of it that one copy serves, if copies pay."""
        if not self._index_shape:
            return None
        dim = max(range(len(self._index_shape)), key=self._index_shape.__getitem__)
        extent = self._index_shape[dim]
        target_count = math.prod(targets.shape[axis] for axis in targets.axes)
        least_indices = max(_MIN_INDICES_PER_TARGET * target_count, _MIN_COPY_LENGTH)
        if self._index_count < 4 * least_indices:
            return None
        copies = round_up_to_power_of_two(self._index_count // (2 * least_indices), 2, _MAX_COPIES)
        return dim, round_up_to_power_of_two(-(-extent // copies), 1, 1 << 31)

    def _accumulated(self, merge: str, terms: Sequence[int], targets: _Targets) -> list[int]:
        """Return a table for each limb of the terms, in which those have been merged at their targets."""
        flow, place = self._flow, self._node.place
        dtype = flow.infos[terms[0]].dtype
        shape = targets.shape if len(terms) == 1 else (*targets.shape, len(terms))
        copies = self._copies(targets)
        if copies is None:
            table = self._write(merge, flow.append(Blank(shape, dtype)), terms, targets)
        else:
            dim, length = copies
            blank = flow.append(Blank((-(-self._index_shape[dim] // length), *shape), dtype))
            write = IndexedWrite(
                merge, targets.axes, place, targets.from_end, targets.checks, place + dim, length
            )
            table = flow.append(write, blank, *terms, *targets.indices)
            table = flow.add(Reduce(_MERGE_OF_COPIES[merge], (0,)), table)
            table = flow.add(Convert(dtype=dtype), table)
        if len(terms) == 1:
            return [table]
        return [flow.add(Slice((..., limb)), table) for limb in range(len(terms))]


def with_indexed_writes(graph: RewrittenGraph, machine: Machine) -> RewrittenGraph:
    """Return a graph with the same inputs and results, and with no `Scatter`."""
    scatters = {number for number, node in enumerate(graph.flow.nodes) if isinstance(node, Scatter)}

    def add(flow: Dataflow, number: int, sources: Sequence[int]) -> int:
        node = graph.flow.nodes[number]
        assert isinstance(node, Scatter)
        return _ScatterRewriter(flow, node, sources, machine=machine).result()

    return with_replacements(graph, scatters, add)

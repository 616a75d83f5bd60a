"""Follows index maps from a stage's outputs down to what is in memory, for one part of its domain.

A part is a piece of the domain in which no seam is crossed, so that each concat, pad and overlay reads just
one input, and in which the offset of every operand can be expressed by tracks. It has one expression, and so
one program. Wherever an index crosses a seam or keeps a quotient, placement ends with a `MustSubdivideError`,
and `parts.py` tries smaller parts.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...memory.desc import MemoryDesc
from ...memory.dtypes import S64
from ...memory.symbolic import is_symbolic
from ..graph.dataflow import Dataflow
from ..graph.indexing import Domain, Index, IndexMap, compose, loop_index
from ..graph.joins import BlockPadding
from ..graph.lookups import STRIDE_BIAS, Generated, Lookup
from ..graph.node import ComputeMode, InputSpec, Node, Shape
from ..graph.pointwise import Convert
from ..graph.randomness import RandomNode
from ..graph.reductions import Reduce
from ..graph.scatters import IndexedWrite
from ..scalar.philox import BLOCK_WORDS
from ..scalar.program import Operand, Role
from .boxes import MAX_WAYS, OperandView
from .constraints import CannotFuseError
from .lowering import Apply, Term
from .offsets import MAX_GRAIN, offset_in, table_offsets, view_of
from .subdivision import PartLoops, subdivide_at_seams, subdivide_for_quotient

MIN_WOVEN_ELEMENTS = 4096  # the smallest part for which a woven program is worth compiling
# The most that a woven program may write, compute and read at each point.
MAX_WOVEN_STORES = 16
_MAX_WOVEN_TERMS = 256
_MAX_WOVEN_READS = 48
_MAX_SHORT_TABLE = 256  # entries


class StageOutput(NamedTuple):
    """A value that a stage writes, and where it goes."""

    node: int
    at: IndexMap  # from the domain's indices to the value's
    desc: MemoryDesc
    updated_input: int | None = None  # the input node whose memory this is, if the output is an update


class Store(NamedTuple):
    """A term of a part that is written to one of the stage's outputs."""

    output: int  # its position among the stage's outputs
    term: int
    view: OperandView
    operand: Operand


class Part:
    """A part of a stage's domain, and the expression that is computed there.

    `stored` has the spec of each value that is read rather than computed. `place_outputs` builds the
    expression, as `terms`.
    """

    def __init__(
        self, flow: Dataflow, stored: Mapping[int, InputSpec], loops: PartLoops, reduces: bool
    ) -> None:
        self._flow = flow
        self._stored = stored
        self._loops = loops
        self._reduces = reduces
        self.shape, self.block, self.ways, self.is_paired = loops
        self.terms: list[Term] = []
        # For each term: the node that it stands for, and the index map at which that is read, if it has one.
        self.origins: list[tuple[int, IndexMap | None]] = []
        self.views: dict[int, OperandView] = {}  # for each term that reads an operand
        self._term_of: dict[tuple[int, IndexMap], int] = {}
        self._index_terms: dict[Index, int] = {}  # the counters that `_place_row_major_index` has added
        self._path: list[int] = []  # the nodes from an output down to the one that is being placed

    def index_maps(self, at: IndexMap, shape: Shape) -> list[IndexMap]:
        """Return how this part's loops index a tensor in each way, if the domain indexes it by `at`."""
        return [compose(at, way, shape) for way in self.ways]

    def place_outputs(self, domain: Domain, outputs: Sequence[StageOutput]) -> list[Store]:
        """Build the expression, and return a store for every output in every way.

        Raise `MustSubdivideError` if these loops cannot be one part.
        """
        writes = [
            (position, at)
            for position, output in enumerate(outputs)
            for at in self.index_maps(output.at, output.desc.shape)
        ]
        terms = [self._place(outputs[position].node, at) for position, at in writes]
        stores = []
        for (position, at), term in zip(writes, terms, strict=True):
            output = outputs[position]
            self._path = [output.node]
            ways = 1 if self.is_paired else len(self.ways)
            operand = Operand(output.desc.dtype, varies=domain.varies(output.at), ways=ways)
            stores.append(Store(position, term, self._view(offset_in(output.desc, at)), operand))
        return stores

    def place_write(self, output: StageOutput) -> list[Store]:
        """Do as `place_outputs` does for an `IndexedWrite`. Its stores are its values, and their distance."""
        number, desc = output.node, output.desc
        node, info, sources = self._flow.nodes[number], self._flow.infos[number], self._flow.sources[number]
        assert isinstance(node, IndexedWrite)
        (at,) = self.ways
        self._path = [number]
        inputs = [self._place(sources[n], self._input_map(number, n, at)) for n in range(1, len(sources))]
        count = node.value_count(sources)

        extents = [desc.shape[axis] for axis in node.base_axes]
        table_map = self._with_imaginary_loops(compose(info.result_map, at, desc.shape), node.base_axes)
        table = table_offsets(desc, table_map, self.shape, extents)
        if table is None or desc.dtype.is_packed:
            raise CannotFuseError(store=[number])
        operand = Operand(desc.dtype, role=Role.TABLE, grain=table.grain, ways=count)
        stores = [
            Store(0, term, self._view(table.first_entry + n * desc.dtype.width), operand)
            for n, term in enumerate(inputs[:count])
        ]
        sizes = self._add_size_counters(number, extents, table.strides)
        distance = self._add_term(
            number, None, Apply(node.without_extents, ComputeMode(S64), (*inputs[count:], *sizes))
        )
        return [*stores, Store(0, distance, self._view(Index()), Operand(S64, role=Role.COUNTER))]

    def should_weave(self, loop: int, outputs: Sequence[StageOutput]) -> bool:
        """Return whether to unroll a loop rather than cut it, so that many short runs are written whole."""
        writes_padding = isinstance(self._flow.nodes[outputs[0].node], BlockPadding)
        max_ways = min(MAX_WOVEN_STORES if writes_padding else MAX_WAYS, MAX_WOVEN_STORES // len(outputs))
        if self._reduces or len(self.ways) > 1 or self.shape[loop] > max_ways:
            return False
        for output in outputs:  # each must be contiguous along the loop
            desc = output.desc
            (at,) = self.index_maps(output.at, desc.shape)
            offset = offset_in(desc, at).simplified_for(self.shape)
            if offset.quotients or desc.dtype.is_packed or (loop, desc.dtype.width) not in offset.terms:
                return False
        return math.prod(self.shape) >= MIN_WOVEN_ELEMENTS

    @property
    def is_too_large_to_weave(self) -> bool:
        return len(self.terms) > _MAX_WOVEN_TERMS or len(self.views) > _MAX_WOVEN_READS

    def is_redundant(self, store: Store, output: StageOutput) -> bool:
        """Return whether a store would only copy each element of an updated input onto itself."""
        if output.updated_input is None or self._reduces:
            return False
        compute_type = self._flow.infos[output.updated_input].compute_type
        number = store.term
        while isinstance(term := self.terms[number], Apply):
            if type(term.node) is not Convert or term.mode.result is not compute_type:
                return False
            (number,) = term.inputs
        node, _ = self.origins[number]
        return node == output.updated_input and self.views[number] == store.view

    def first_reader(self, number: int) -> int:
        """Return the node of the first term that takes term `number` as an input."""
        pairs = zip(self.origins, self.terms, strict=True)
        return next(node for (node, _), term in pairs if isinstance(term, Apply) and number in term.inputs)

    def _place(self, node: int, at: IndexMap) -> int:
        """Return the term for the element of a value at `at`, adding it and its inputs if they are new."""
        if (node, at) not in self._term_of:
            self._path.append(node)
            spec = self._stored.get(node)
            if spec is None:
                number = self._add_term(node, at, self._place_inputs(node, at))
            elif isinstance(spec, MemoryDesc):
                varies = self._reduces and Domain(self.shape, self.block).varies(at)
                number = self._add_term(node, at, Operand(spec.dtype, varies=varies), offset_in(spec, at))
            else:
                number = self._add_term(node, at, Operand(spec, is_scalar=True), Index())
            self._path.pop()
            self._term_of[node, at] = number
        return self._term_of[node, at]

    def _add_term(self, node: int, at: IndexMap | None, term: Term, offset: Index | None = None) -> int:
        """Add a term and return its number. A term that reads an operand comes with its `offset`."""
        if offset is not None:
            self.views[len(self.terms)] = self._view(offset)
        self.origins.append((node, at))
        self.terms.append(term)
        return len(self.terms) - 1

    def _add_counter(self, node: int, index: Index, group: int = 1) -> int:
        """Add a term whose value is an index: an operand that lies in no memory, and gives its offset."""
        operand = Operand(S64, varies=self._reduces, role=Role.COUNTER, group=group)
        return self._add_term(node, None, operand, index)

    def _place_row_major_index(self, node: int, at: IndexMap) -> int:
        """Return the counter that numbers a value's elements in row-major order, for their random bits."""
        index = Index()
        for along_axis, extent in zip(at, self._flow.infos[node].shape, strict=True):
            index = index * extent + along_axis
        if index not in self._index_terms:
            self._index_terms[index] = self._add_counter(node, index, BLOCK_WORDS)
        return self._index_terms[index]

    def _view(self, offset: Index) -> OperandView:
        view_or_quotient = view_of(offset, self.shape)
        if isinstance(view_or_quotient, OperandView):
            return view_or_quotient
        raise subdivide_for_quotient(self._loops, view_or_quotient, self._quotient_culprits())

    def _quotient_culprits(self) -> list[int]:
        """Return the nodes whose storing could remove a quotient from the current offset, the best first.

        A view that divides its indices does best on a row-major input, so the inputs of such views come
        first. Failing that, any node on the path is stored, the nearest to memory first.
        """
        path = self._path[::-1]
        divided_inputs = []
        for node, reader in itertools.pairwise(path):
            if any(index.quotients for at in self._flow.infos[reader].maps for index in at):
                divided_inputs.append(node)
        return divided_inputs + path

    def _place_inputs(self, number: int, at: IndexMap) -> Apply:
        """Place what a computed value needs for its element at `at`, and return the term that computes it."""
        node, info, sources = self._flow.nodes[number], self._flow.infos[number], self._flow.sources[number]
        if isinstance(node, Reduce) and info.domain and info.domain.has_empty_rows:
            # There is no element to read. The operand only gives the reduction its input's type.
            unread = self._add_term(number, None, Operand(self._flow.infos[sources[0]].compute_type))
            return Apply(replace(node, empty=True), info.mode, (unread,))
        if info.domain:  # the partition has made sure that this reduces the stage's own domain and row
            (at,) = self.ways
        if self._reduces and not self._fits_among_rows(node, at):
            raise CannotFuseError(store=[number], outside_reductions=[number])
        if isinstance(node, Generated):
            return Apply(node.without_extents, info.mode, (self._add_counter(number, at[0]),))
        if isinstance(node, Lookup):
            return self._place_lookup(number, node, at)
        if info.seams:
            # The intervals are found lazily, so a seam that cannot change the choice does not cut the part.
            intervals = (self._interval(index.substituted(at), seams) for index, seams in info.seams)
            positions: Sequence[int] = [node.pick_input(intervals)]
        else:
            positions = range(len(sources))
        inputs = [self._place(sources[n], self._input_map(number, n, at)) for n in positions]
        if isinstance(node, RandomNode):
            inputs.append(self._place_row_major_index(number, at))
        return Apply(node.without_extents, info.mode, tuple(inputs))

    def _fits_among_rows(self, node: Node, at: IndexMap) -> bool:
        """Return whether a kernel with rows can compute a node. It has counters only along the rows."""
        if isinstance(node, Generated | Lookup | RandomNode):
            return Domain(self.shape, self.block).varies(at)
        return node.may_fuse_with_reduction

    def _input_map(self, number: int, position: int, at: IndexMap) -> IndexMap:
        """Return how this part's loops index one input of a value that they index by `at`."""
        infos = self._flow.infos
        return compose(infos[number].maps[position], at, infos[self._flow.sources[number][position]].shape)

    def _interval(self, index: Index, seams: Sequence[int]) -> int:
        """Return which interval between `seams` an index lies in throughout this part, or subdivide it."""
        if index.quotients:
            index = index.simplified_for(self.shape)
        if index.quotients:
            raise subdivide_for_quotient(self._loops, index.quotients[0], self._path[::-1])
        least, greatest = index.span(self.shape)
        first, last = bisect.bisect_right(seams, least), bisect.bisect_right(seams, greatest)
        if first != last:
            raise subdivide_at_seams(self._loops, index, seams[first:last], self._path[::-1])
        return first

    def _place_lookup(self, number: int, node: Lookup, at: IndexMap) -> Apply:
        """Return the term of a lookup. Its inputs are the tables, the other sources, and their sizes."""
        infos, sources = self._flow.infos, self._flow.sources[number]
        tables, sizes = [], []
        for n, axes in enumerate(node.table_axes):
            table_map = self._input_map(number, n, at)
            table, table_sizes = self._place_table(sources[n], table_map, axes, node)
            tables.append(table)
            sizes += table_sizes
        positions = range(len(tables), len(sources))
        others = [self._place(sources[n], self._input_map(number, n, at)) for n in positions]
        extents = [infos[sources[0]].shape[axis] for axis in node.axes]
        return Apply(node.for_extents(extents), infos[number].mode, (*tables, *others, *sizes))

    def _place_table(
        self, number: int, at: IndexMap, axes: Sequence[int], reader: Lookup
    ) -> tuple[int, list[int]]:
        """Return the term of a lookup's table, and counters for the extent and the stride of each of `axes`.

        The table is a stored value, or a view of one.
        """
        extents = [self._flow.infos[number].shape[axis] for axis in axes]
        at = self._with_imaginary_loops(at, axes)
        base = number
        while base not in self._stored:
            at = self._input_map(base, 0, at)
            (base,) = self._flow.sources[base]
        desc = self._stored[base]
        assert isinstance(desc, MemoryDesc)

        max_grain = max(desc.dtype.width, 1 + desc.dtype.is_packed) if reader.has_loop else MAX_GRAIN
        table = table_offsets(desc, at, self.shape, extents, max_grain)
        if table is None:
            raise CannotFuseError(store=[base, number])
        is_short = reader.reads_anywhere and table.strides == [desc.dtype.width] and not self._reduces
        entries = _short_table_entries(extents[0]) if is_short else 0
        operand = Operand(
            desc.dtype, varies=self._reduces, role=Role.TABLE, grain=table.grain, entries=entries
        )
        term = self._add_term(base, None, operand, table.first_entry)
        return term, self._add_size_counters(base, extents, table.strides)

    def _with_imaginary_loops(self, at: IndexMap, axes: Sequence[int]) -> IndexMap:
        """Index each of `axes` by a loop after the part's own, whose weight in an offset is its stride."""
        rank = len(self.shape)
        return tuple(
            loop_index(rank + axes.index(dim)) if dim in axes else index for dim, index in enumerate(at)
        )

    def _add_size_counters(self, node: int, extents: Sequence[int], strides: Sequence[int]) -> list[int]:
        """Add a counter for the extent of each indexed axis of a table, and then one for its stride."""
        sizes = []
        for extent, stride in zip(extents, strides, strict=True):
            sizes.append(self._add_counter(node, Index(extent)))
            sizes.append(self._add_counter(node, Index(stride + STRIDE_BIAS)))
        return sizes


def _short_table_entries(extent: int) -> int:
    """Return a table's extent if it is worth compiling into a kernel, and otherwise 0.

    That is so for a code book, which has a power of two of entries, and for its midpoints, one fewer.
    """
    if is_symbolic(extent) or not 1 < extent <= _MAX_SHORT_TABLE:
        return 0
    return extent if extent.bit_count() == 1 or (extent + 1).bit_count() == 1 else 0

"""Writes the passes of a fold step, as far as they are the same whichever way the lanes lie."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence

from .....primitives.scalar.combiners import Partial
from .....primitives.scalar.expression import Value, at_most, select
from .....primitives.scalar.phases import Fold, Phase
from ....codegen.llvm import Variable
from ...target import Target
from ..code import CACHE_LINE, STREAMING_STORE_BYTES, CpuCode, byte_shift
from ..cursor import RowCursor
from ..lanes import evens_first_order, from_evens_first, to_evens_first
from .batch import BatchWriter, VectorVisitor
from .key import ALIGNMENT_MASK, FoldKey, stored_bytes
from .trees import FoldTree, StackAddresses, get_partial, set_partial

# The elements from which a run is worth aligning for streaming stores. Its two ends take cached stores, and
# each change between the two kinds costs as much as some hundreds of elements.
LONG_RUN = 48 * CACHE_LINE


class FoldWriter(BatchWriter):
    """Writes a fold step, which takes each batch of a tile through all the passes of a program."""

    # `_emit_pass` sets these for the pass that it is writing.
    phase: Phase
    pass_number: int
    ordered_folds: list[Fold]
    unordered_folds: list[Fold]
    reloaded: list[int]  # the instructions whose values earlier passes have kept
    row_values: Sequence[int]  # the instructions of the row values that the pass reads

    @classmethod
    def source(cls, key: FoldKey, target: Target) -> str:
        code = CpuCode(target)
        with code.function("step", "parameters", "slots") as (parameters, slots):
            cls(key, code, parameters, slots).emit()
        return code.source()

    def __init__(self, key: FoldKey, code: CpuCode, parameters: Value, slots: Value) -> None:
        super().__init__(key, code, parameters, slots)
        self._use_key(key)
        self.trees = {fold: FoldTree(self.tree_vectors, fold, key.across) for fold in self.phases.folds}

    def _use_key(self, key: FoldKey) -> None:
        """Set the key that the next passes are written with, and their vectors."""
        self.key, self.vectors = key, self.code.vectors(key.lanes)
        self.lane_positions: Sequence[int]  # how far along its row each lane is from the first
        if key.across:
            self.lane_positions = [0] * key.lanes
        elif key.evens_first:
            self.lane_positions = evens_first_order(key.lanes)
        else:
            self.lane_positions = range(key.lanes)

    def emit(self) -> None:
        key, code = self.key, self.code
        self.prepare_tile()
        with code.loop(0, self.tile_rows, self.max_batch_rows) as first_row:
            self.batch_rows = at_most(self.tile_rows - first_row, self.max_batch_rows)
            self.batch_starts = self.offset_by_rows(self.tile_starts, first_row)
            for guards, passes in itertools.groupby(self.phases.passes, lambda phase: phase.guards):
                self._use_key(key.compact() if guards else key)
                with code.when(self.any_row_needs(guards)) if guards else contextlib.nullcontext():
                    for phase in passes:
                        self._emit_pass(phase)
            if not any(phase.outputs for phase in self.phases.passes):
                self.store_row_values((), self.phases.row_outputs)

    def _emit_pass(self, phase: Phase) -> None:
        self.phase, self.pass_number = phase, self.phases.passes.index(phase)
        self.ordered_folds = [fold for fold in phase.folds if fold.combiner.ordered]
        self.unordered_folds = [fold for fold in phase.folds if not fold.combiner.ordered]
        self.reloaded = [n for n, kept_by in self.key.kept if kept_by < self.pass_number]
        self.row_values = self.phases.row_values(phase.roots, self.reloaded)
        row_outputs = self.phases.row_outputs if phase.outputs else ()
        self.store_row_values([*self.row_values, *phase.guards], row_outputs)
        self.emit_pass_loops()

    def prepare_tile(self) -> None:
        """Write any code that runs once for a tile, before its first batch."""

    def emit_pass_loops(self) -> None:
        """Write the loops of the present pass, which leave each of its folds' results in a "total" area."""
        raise NotImplementedError

    def offset_by_rows(self, starts: Sequence[Value], rows: Value) -> list[Value]:
        """Return the address of each operand so many rows after its start."""
        return [start + rows * stride for start, stride in zip(starts, self.row_strides, strict=True)]

    # Loops

    def each_vector(self, length: Value, visit: VectorVisitor, head: Value | None = None) -> None:
        """Visit `length` elements in whole vectors, with short ones for a `head` and for the remainder.

        With 16 lanes, a length of 50 and a head of 5, the visits are (0, 5), (5, None), (21, None) and
        (37, 13). The code has only one whole visit and one short one, inside a loop that repeats both.
        """
        code, lanes = self.code, self.key.lanes
        done = Variable(code, length.like(0))
        with code.repeat() as proceed_if:
            start = done.get()
            in_head = code.number(0, "i1") if head is None else start < head
            stop = select(in_head, start, start + ((length - start) & -lanes))
            with code.loop(start, stop, lanes) as index:
                visit(index, None)
            proceed_if(stop < length)
            limit = select(in_head, length if head is None else head, length)
            count = at_most(limit - stop, lanes)
            visit(stop, count)
            done.set(stop + count)
            proceed_if(in_head)

    def walk_row(
        self,
        group_size: int,
        visit_run: Callable[[list[Value], Value, Value], None],
        push_group: Callable[[Value], None],
    ) -> None:
        """Walk along a row in runs, each of which stays within the innermost loop and within one group.

        `visit_run` gets each operand's offset, the number of elements before the run, and the run's length.
        After each whole group of `group_size` elements, `push_group` gets the number of groups before it.
        """
        code = self.code
        in_groups = bool(self.ordered_folds) and self.key.many_groups
        if self.key.row_loops == 1 and not in_groups:
            zero = code.number(0)
            visit_run([zero] * len(self.operands), zero, self.length)
            return
        cursor = RowCursor(code, self.extents_along, self.first_position)
        counter = Variable(code, code.number(0))
        with code.repeat() as proceed_if:
            done = counter.get()
            proceed_if(done < self.length)
            count = cursor.limit_to_run(self.length - done)
            if in_groups:
                count = at_most(count, group_size - (done & (group_size - 1)))
            visit_run(list(map(cursor.offset, self.strides_along)), done, count)
            cursor.advance(count)
            counter.set(done + count)
            if in_groups:
                with code.when(((done + count) & (group_size - 1)).eq(0)):
                    push_group(done // group_size)

    # The elements of one vector

    def plan_streaming(self, starts: Sequence[Value], length: Value) -> tuple[Value | None, dict[int, Value]]:
        """Decide how a run of `length` elements uses streaming stores.

        Return the length of a head that brings the run to a cache line, or None if it cannot have one. Also
        return, for each output that can bypass the cache, whether it is aligned well enough after that head.
        """
        key = self.key
        output_bits = {
            n: self.access[n].bits
            for n in self.phase.outputs
            if key.lane_strides[n] == 1 and self.access[n].bits * key.lanes >= 8 * STREAMING_STORE_BYTES
        }
        if not key.streaming_stores or not output_bits:
            return None, {}
        mask, head = self.header[ALIGNMENT_MASK], None
        addresses = {n: starts[n] for n in output_bits}
        if self._can_peel_head():
            narrowest = min(output_bits, key=output_bits.__getitem__)
            is_peeled = (length >= LONG_RUN) & ~(starts[narrowest] & mask).eq(0) & (mask > 0)
            gap_bytes = -starts[narrowest] & (CACHE_LINE - 1)
            head = select(is_peeled, gap_bytes // (output_bits[narrowest] // 8), 0)
            addresses = {n: self.access[n].address(starts[n], head) for n in output_bits}
        return head, {n: ((addresses[n] >> byte_shift(bits)) & mask).eq(0) for n, bits in output_bits.items()}

    def _can_peel_head(self) -> bool:
        """Return whether the vectors of this pass may start at any element of a run."""
        if self.key.across or self.key.fixed_length:
            return False
        if self.key.evens_first and self.reloaded:  # Kept values are in the lane order of the earlier pass.
            return False
        return all(access.bits != 4 for access in self.access)

    def evaluate_vector(
        self,
        starts: Sequence[Value],
        index: Value,
        count: Value | None,
        values: dict[int, Value],
        position: Value,
        kept_index: Value,
    ) -> None:
        """Evaluate this pass on the vector that lies `index` lanes from `starts`, and has `count` in use.

        `values` comes with the row values, and gains the others, by instruction. `position` is that of the
        first lane in its row, and `kept_index` is the vector's place in the "kept" areas.
        """
        vectors, instructions = self.vectors, self.program.code

        def supply(instruction: int) -> Value:
            n = self.phases.operand(instruction)
            if n is None:  # The instruction is "index".
                return vectors.splat(position) + vectors.vector_literal(self.lane_positions, "i64")
            loaded = self.access[n].read(vectors, self.access[n].address(starts[n], index), count)
            if self.key.evens_first and self.key.lane_strides[n]:
                return to_evens_first(vectors, loaded)
            return loaded

        def kept_address(instruction: int) -> Value:
            return self.areas["kept", instruction] + kept_index * stored_bytes(instructions[instruction].type)

        for n in self.reloaded:
            values[n] = vectors.load(kept_address(n), instructions[n].type)
        to_keep = [n for n, kept_by in self.key.kept if kept_by == self.pass_number]
        self.phases.evaluate(vectors, [*self.phase.roots, *to_keep], values, supply)
        for n in to_keep:
            self.code.store(kept_address(n), values[n])

    def store_outputs(
        self,
        starts: Sequence[Value],
        index: Value,
        count: Value | None,
        values: dict[int, Value],
        is_streaming: dict[int, Value],
    ) -> None:
        """Write the outputs of a vector that has been evaluated. `is_streaming` is from `plan_streaming`."""
        code, vectors = self.code, self.vectors
        for n in self.phase.outputs:
            access, value = self.access[n], values[self.program.results[n]]
            address = access.address(starts[n], index)
            if self.key.evens_first:
                value = from_evens_first(vectors, value)
            if count is None and n in is_streaming:
                with code.when(is_streaming[n]):
                    code.store_streaming(address >> byte_shift(access.bits), code.pack(value, access.bits))
                with code.when(~is_streaming[n]):
                    access.store(vectors, address, None, value)
            else:
                access.store(vectors, address, count, value)

    def prefetch(self, starts: Sequence[Value], index: Value, shares: int = 1) -> None:
        """Prefetch ahead of the vector at an index as many lines as it takes, or one of `shares` of them."""
        only_reads = len(self.phases.usual_passes) == 1 and not self.key.across
        nearest = only_reads and self.code.target.reads_ahead_into_first_cache
        for n in self.key.prefetched:
            access = self.access[n]
            if access.lane_stride is None or access.lane_stride <= 0 or n in self.phase.outputs:
                continue
            nbytes = self.key.lanes * access.lane_stride * access.bits // 8 // shares
            for offset in range(0, max(nbytes, 1), CACHE_LINE):
                ahead = access.address(starts[n], index) + self.prefetch_distances[n]
                self.code.prefetch((ahead >> byte_shift(access.bits)) + offset, nearest=nearest)

    @functools.cached_property
    def busiest_pass(self) -> int:
        """The number of the pass that computes the most, and so has the most time to wait for memory.

        It is not the last pass, unless that is the only one.
        """
        phases = self.phases
        candidates = phases.usual_passes[:-1] or phases.usual_passes
        busiest = max(candidates, key=lambda phase: len(phases.needed(phase.roots, phases.all_row_values)))
        return phases.passes.index(busiest)

    # Ordered folds

    def store_leaves(self, fold: Fold, partial: Partial, index: Value) -> None:
        """Store a vector of leaves. An item that is still a constant needs no store."""
        addresses = self.partial_addresses("leaves", fold, index)
        for address, leaf, value in zip(addresses, fold.leaves, partial, strict=True):
            if self.key.leaf_elements > 1 or self.program.code[leaf].op != "const":
                self.code.store(address, value)

    def load_leaves(self, fold: Fold, index: Value | int, group_is_full: bool) -> list[Value]:
        """Load a vector of leaves. Items that are known become literals, so that LLVM can fold them.

        A constant item is known if each leaf is one element. In a full group, so is a leaf's element count.
        """
        leaves = self.trees[fold].load(self.partial_addresses("leaves", fold, index))
        elements = self.key.leaf_elements
        for item, leaf in enumerate(fold.leaves):
            op, type, _, literal = self.program.code[leaf]
            is_known_count = group_is_full and fold.combiner.counted and item == 0
            if op == "const" and (elements == 1 or is_known_count):
                leaves[item] = self.tree_vectors.apply("const", type, (), literal) * elements
        return leaves

    def finish_ordered_fold(
        self,
        fold: Fold,
        group_size: int,
        merge_group: Callable[[Value | None], Partial],
        stack: StackAddresses,
    ) -> Partial:
        """After `walk_row`, merge the last group, which may be short, with the groups before it.

        `merge_group` merges the leaves of so many elements in the buffer, or of a full group for None.
        """
        if not self.key.many_groups:
            return merge_group(None if self.key.fixed_length == group_size else self.length)
        last_group = [Variable(self.tree_vectors, value) for value in self.trees[fold].identity]
        with self.code.when((self.length & (group_size - 1)) > 0):
            set_partial(last_group, merge_group(self.length & (group_size - 1)))
        return self.trees[fold].collapse(get_partial(last_group), self.length // group_size, stack)

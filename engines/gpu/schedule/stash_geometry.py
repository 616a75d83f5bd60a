"""Chooses what a reduction keeps of a long row in shared memory, and the cluster that has room for it.

`kernels.teams` defines the terms.
"""

from __future__ import annotations

import collections

from ....primitives.planning.rows import Rows, round_up_to_power_of_two
from ....primitives.scalar.phases import phases_of
from ....primitives.scalar.program import Program, Role
from ..kernels.code import THREADS, Access
from ..kernels.exchanges import entry_bytes
from ..kernels.indexing import ceil_div, floor_power_of_two
from ..kernels.teams import ReductionKernel
from .choices import Hardware
from .team_vectors import operands_in_vectors

_MIN_SPANS = 32
_BLOCK_BYTES = 48 << 10  # of the stash of one block, if a cluster has enough blocks


def _inputs_to_stash(kernel: ReductionKernel, rows: Rows) -> tuple[int, ...]:
    """Return the large inputs that several passes read, and of which a slot is one chunk."""
    operands, phases = kernel.program.operands, phases_of(kernel.program)
    reading_passes = collections.Counter(n for phase in phases.usual_passes for n in phases.reads(phase))
    in_one_chunk = (Access.CONTIGUOUS, Access.SHIFTED) if kernel.lanes > 1 else (Access.STRIDED,)
    return tuple(
        n
        for n in operands_in_vectors(kernel.program, rows)
        if reading_passes[n] > 1
        and operands[n].role is Role.ELEMENT
        and not operands[n].dtype.is_packed
        and kernel.access[n] in in_one_chunk
    )


def _value_to_stash(program: Program, inputs: tuple[int, ...]) -> tuple[int, int] | None:
    """Return a float that can take the place of a sole stashed input, and the pass that computes it.

    Those are the exponentials of an f32 softmax, whose last pass needs nothing else.
    """
    phases = phases_of(program)
    for value, pass_number in phases.worth_keeping(slow=()).items() if len(inputs) == 1 else ():
        later_roots = [root for phase in phases.passes[pass_number + 1 :] for root in phase.roots]
        still_read = map(phases.operand, phases.needed(later_roots, {*phases.all_row_values, value}))
        fits = program.code[value].type == f"f{program.operands[inputs[0]].dtype.bits}"
        if fits and inputs[0] not in still_read:
            return value, pass_number
    return None


def _rounded_spans(count: int, most: int) -> int:
    """Round up a number of spans, so that few kernels serve all lengths.

    >>> [_rounded_spans(count, 256) for count in (17, 33, 49, 148, 193)]
    [32, 48, 64, 192, 256]
    """
    rounded = round_up_to_power_of_two(count, _MIN_SPANS, most)
    return rounded * 3 // 4 if rounded > _MIN_SPANS and count <= rounded * 3 // 4 else rounded


def with_stash(kernel: ReductionKernel, rows: Rows, hardware: Hardware) -> ReductionKernel:
    """Give a stash to a kernel that walks its rows, if it has inputs for one and the device has room."""
    program, inputs = kernel.program, _inputs_to_stash(kernel, rows)
    # A fold has an entry for each span or each member, and a quarter more is set aside for the rest.
    entries = max(kernel.walked_spans, kernel.members * hardware.cluster_blocks)
    entries_bytes = entries * sum(map(entry_bytes, phases_of(program).folds)) * 5 // 4
    span_bytes = kernel.span_length * sum(program.operands[n].dtype.bits for n in inputs) // 8
    if not inputs or entries_bytes + span_bytes > hardware.shared_bytes:
        return kernel
    spans = _rounded_spans(rows.length // kernel.span_length, kernel.walked_spans)
    blocks = round_up_to_power_of_two(ceil_div(spans * span_bytes, _BLOCK_BYTES), 1, hardware.cluster_blocks)
    spans_per_block = min(spans // blocks, (hardware.shared_bytes - entries_bytes) // span_bytes)
    # The blocks that fit on a multiprocessor are to have as many threads together as the greatest block.
    resident_blocks = hardware.shared_bytes // (spans_per_block * span_bytes + entries_bytes)
    threads = min(max(hardware.max_threads // floor_power_of_two(resident_blocks), THREADS), kernel.threads)
    return kernel._replace(
        stashed_inputs=inputs,
        stashed_spans=spans_per_block * blocks,
        stashed_value=_value_to_stash(program, inputs),
        cluster_blocks=blocks,
        team_size=threads,
        threads=threads,
    )

"""Transfers: reorders whose source and destination lie on two engines.

Only dense bytes cross, in a layout called the **wire**. The reorder itself runs on the **worker**, which is
one of the two engines and never the CPU. The other engine only packs or spreads a tensor that has gaps.

For example, from a strided f32 NumPy array to an f16 tensor on CUDA, the CPU packs the array densely, those
f32 bytes are uploaded, and the GPU converts them.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from ..memory.desc import MemoryDesc, has_spare_half_byte, is_dense
from ..memory.symbolic import call_on_replay
from ..primitives.descriptors.operation import Operation
from ..primitives.descriptors.operations import Reorder
from .backend import Backend, bytes_of
from .calls.arguments import Arguments, as_engine
from .executable import VERBOSE, Executable, Launch, as_launch, print_verbose_line
from .launcher import Launcher
from .opaque import opaque_executable
from .streams import Stream


def transfer_for(
    op: Operation, arguments: Arguments, devices: Sequence[Any], engine: Backend | None = None
) -> Executable | None:
    """Return the transfer that does `op`, or None if `op` is not a reorder from one engine to another.

    `engine` is the one that a primitive was created for. It is the worker, unless it is the CPU.
    """
    if not isinstance(op, Reorder) or op.dst is None or len(devices) == arguments.operand_count:
        return None
    source, target = as_engine(devices[0]), as_engine(devices[-1])
    if source.reaches(devices[-1]) or target.reaches(devices[0]) or engine not in (None, source, target):
        return None
    worker = next(side for side in (engine, target, source) if side and side.kind != "cpu")
    arguments.engine([None, *devices[1:-1]], worker)  # The other operands, such as scales, must be there.

    converts_first = worker is source
    wire = op.dst if converts_first else op.src
    if not is_dense(wire):
        wire = MemoryDesc(wire.shape, wire.dtype, wire.layout)
    wire_is_padded = wire.shape != wire.padded_shape or has_spare_half_byte(wire)
    if converts_first:
        to_wire, from_wire = dataclasses.replace(op, dst=wire), Reorder(wire, op.dst)
    else:
        to_wire, from_wire = Reorder(op.src, wire), dataclasses.replace(op, src=wire)

    def implement(half: Reorder, side: Backend) -> Executable | None:
        """Return None if the half changes nothing. Padding always goes through the worker's kernel."""
        is_needed = half.src != half.dst or half.attr or (wire_is_padded and side is worker)
        return side.implement(half) if is_needed else None

    halves = implement(to_wire, source), implement(from_wire, target)
    before, after = (as_launch(half) if half else None for half in halves)
    launcher = call_on_replay(_Transfer, source, target, converts_first, wire, before, after)
    executable = opaque_executable(op, range(len(op.operands)), worker, launcher, "")
    return executable._replace(generalises=all(half.generalises for half in halves if half))


@dataclasses.dataclass
class _Transfer(Launcher):
    source_engine: Backend
    target_engine: Backend
    converts_first: bool  # whether the worker is the source's engine
    wire: MemoryDesc
    before: Launch | None  # from the source to the wire, unless those are the same
    after: Launch | None  # from the wire to the destination, likewise

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        src, *extra, dst = words  # The extra operands, such as scales, go to the half that converts.
        extra_before = extra if self.converts_first else []
        extra_after = [] if self.converts_first else extra
        source, target = self.source_engine, self.target_engine
        source_stream = stream if stream.engine is source else source.stream
        target_stream = stream if stream.engine is target else target.stream
        nbytes = self.wire.nbytes
        sent = source.temporary(nbytes, source_stream) if self.before else source.at(src, nbytes)
        received = target.temporary(nbytes, target_stream) if self.after else target.at(dst, nbytes)
        if self.before:
            self.before([src, *extra_before, sent.address], source_stream)
        started = time.perf_counter()
        if nbytes and target.kind == "cpu":
            source.download(sent, nbytes, source_stream, bytes_of(received, nbytes))
        elif nbytes:
            target.upload(received, source.download(sent, nbytes, source_stream), target_stream)
        if VERBOSE:
            target_stream.synchronize()
            seconds = time.perf_counter() - started
            print_verbose_line("transfer", [self.wire], [self.wire], f"{source!r} to {target!r}", seconds)
        if self.after:
            self.after([received.address, *extra_after, dst], target_stream)

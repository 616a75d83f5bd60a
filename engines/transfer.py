"""Reorders between engines. Only dense bytes cross, and the conversion runs on the device."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from ..memory.desc import MemoryDesc, has_spare_half, is_dense
from ..memory.symbolic import later
from ..primitives.descriptors.operation import Operation
from ..primitives.descriptors.operations import Reorder
from .backend import Backend, bytes_of
from .calls.arguments import Arguments, as_engine
from .executable import VERBOSE, Executable, Launch, opaque, report, runner
from .launcher import Launcher
from .streams import Stream


def across_engines(
    op: Operation, arguments: Arguments, devices: Sequence[Any], engine: Backend | None = None
) -> Executable | None:
    """The transfer, if `op` is a reorder whose source and destination lie on two engines.

    The reorder itself runs on a worker, one of the two. The other only packs or spreads a tensor with gaps.
    """
    if not isinstance(op, Reorder) or op.dst is None or len(devices) == arguments.inputs:
        return None
    source, target = as_engine(devices[0]), as_engine(devices[-1])
    if source.reaches(devices[-1]) or target.reaches(devices[0]) or engine not in (None, source, target):
        return None
    worker = next(side for side in (engine, target, source) if side and side.kind != "cpu")
    arguments.engine([None, *devices[1:-1]], worker)
    wire = op.dst if worker is source else op.src
    wire = wire if is_dense(wire) else MemoryDesc(wire.shape, wire.dtype, wire.layout)
    padded = wire.shape != wire.padded_shape or has_spare_half(wire)
    if worker is source:
        halves = dataclasses.replace(op, dst=wire), Reorder(wire, op.dst)
    else:
        halves = Reorder(op.src, wire), dataclasses.replace(op, src=wire)
    steps = [
        side.implement(half) if half.src != half.dst or half.attr or (padded and side is worker) else None
        for half, side in zip(halves, (source, target), strict=True)
    ]
    launcher = later(_Transfer, source, target, worker is source, wire, *(s and runner(s) for s in steps))
    general = all(step.general for step in steps if step)
    return opaque(op, range(len(op.operands)), worker, launcher, "")._replace(general=general)


@dataclasses.dataclass
class _Transfer(Launcher):
    origin: Backend
    target: Backend
    converts_first: bool
    wire: MemoryDesc
    before: Launch | None
    after: Launch | None

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        src, *extra, dst = words
        extra_before, extra_after = (extra, []) if self.converts_first else ([], extra)
        source, target, nbytes = self.origin, self.target, self.wire.nbytes
        leaving, arriving = (stream if stream.engine is side else side.stream for side in (source, target))
        packed = source.temporary(nbytes, leaving) if self.before else source.at(src, nbytes)
        landed = target.temporary(nbytes, arriving) if self.after else target.at(dst, nbytes)
        if self.before:
            self.before([src, *extra_before, packed.address], leaving)
        started = time.perf_counter()
        if nbytes and target.kind == "cpu":
            source.download(packed, nbytes, leaving, bytes_of(landed, nbytes))
        elif nbytes:
            target.upload(landed, source.download(packed, nbytes, leaving), arriving)
        if VERBOSE:
            arriving.synchronize()
            seconds = time.perf_counter() - started
            report("transfer", [self.wire], [self.wire], f"{source!r} to {target!r}", seconds)
        if self.after:
            self.after([landed.address, *extra_after, dst], arriving)

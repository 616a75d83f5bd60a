"""The implementation lists of a GPU engine, and the launcher that picks kernels by alignment."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ...memory.symbolic import later, lazily
from ...primitives.planning.plan import Stage
from ..codegen.patterns import Pattern, decline_unless
from ..engine import GeneratedImplementation
from ..launcher import Launcher
from ..streams import Stream
from .kernels.code import VECTOR_BYTES
from .schedule.geometry import launches
from .schedule.team_geometry import team_launches

_ALIGNMENTS_KEPT = 16


class KernelLaunch(Protocol):
    """One kernel over its boxes, as an engine's `prepare(kernel, work)` gives it."""

    def run(self, words: Sequence[int], stream: Any) -> None: ...
    def bind(self, words: Sequence[int]) -> Callable[[Any], None]: ...
    def source(self) -> str: ...


class _GpuStage(NamedTuple):
    """What the launchers of one stage have in common, whatever its extents."""

    name: str
    engine: Any
    general: bool
    masks: tuple[int, ...]  # for the low bits of each argument that is an address


def _prepared(
    engine: Any, stage: Stage, residues: Sequence[int], general: bool, grains: Sequence[int] | None = None
) -> list[KernelLaunch]:
    groups = (
        *team_launches(stage, engine.hardware, residues, general, grains),
        *launches(stage, residues, general, grains).items(),
    )
    return [engine.prepare(*group) for group in groups]


class GpuLauncher(Launcher):
    def __init__(
        self, shared: _GpuStage, aligned: Sequence[KernelLaunch], stage: Callable[[], Stage]
    ) -> None:
        self.name, self._engine, self._general, self._masks = shared
        self._aligned, self._stage = aligned, stage
        self._others: dict[Any, list[KernelLaunch]] = {}

    def _launches(self, words: Sequence[int]) -> Sequence[KernelLaunch]:
        grains = self._engine.grains and self._engine.grains(words)
        if not grains and not any(map(operator.and_, words, self._masks)):
            return self._aligned
        alignment = tuple(map(operator.and_, words, self._masks)), grains
        found = self._others.get(alignment)
        if found is None:
            found = _prepared(self._engine, self._stage(), alignment[0], self._general, grains)
            if len(self._others) >= _ALIGNMENTS_KEPT:
                self._others = {}
            self._others[alignment] = found
        return found

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        for launch in self._launches(words):
            launch.run(words, stream)

    def bind(self, words: Sequence[int]) -> Callable[[Stream], None]:
        calls = [launch.bind(words) for launch in self._launches(words)]
        return calls[0] if len(calls) == 1 else functools.partial(call_each, calls)

    def source(self, stage: Stage) -> str:
        return "\n".join(launch.source() for launch in self._aligned)


def call_each(calls: Sequence[Callable[[Any], None]], stream: Any) -> None:
    for call in calls:
        call(stream)


@dataclass(frozen=True, repr=False)
class _Gpu(GeneratedImplementation):
    name: str
    pattern: Pattern | None  # what it is for; None takes everything

    def decline_stage(self, stage: Stage, engine: Any) -> str | None:
        if any(program.has("call") for program, _ in stage.map_tasks):
            return "numba.vectorize compiles for the CPU alone; write the function with np.where"
        lacks = (engine.lacks(program) for program, _ in (*stage.map_tasks, *stage.reduce_tasks))
        return next(filter(None, lacks), None) or decline_unless(self.pattern, stage)

    def compile(self, stage: Stage, engine: Any) -> Launcher:
        masks = [0] * len(stage.args)
        folded = ((program, [rows.box for rows in every]) for program, every in stage.reduce_tasks)
        for program, boxes in (*stage.map_tasks, *folded):
            for box in boxes:
                for operand, arg in zip(program.operands, box.args, strict=True):
                    masks[arg] = 0 if operand.is_scalar else VECTOR_BYTES - 1
        shared = _GpuStage(self.name, engine, self.pattern is None, tuple(masks))
        aligned = _prepared(engine, stage, [0] * len(masks), shared.general)
        return later(GpuLauncher, shared, aligned, lazily(stage))


def implementations(kind: str) -> tuple[GeneratedImplementation, ...]:
    """Fastest first. Nothing here computes on the host."""
    return (
        _Gpu(f"{kind}:vector", Pattern.CONTIGUOUS),
        _Gpu(f"{kind}:interleave", Pattern.INTERLEAVED),
        _Gpu(f"{kind}:transpose", Pattern.TRANSPOSED),
        _Gpu(f"{kind}:shuffle", Pattern.STRIDED),
        _Gpu(f"{kind}:strided", None),
    )


def reductions(kind: str) -> tuple[GeneratedImplementation, ...]:
    return (
        _Gpu(f"{kind}:rows", Pattern.ROWS),
        _Gpu(f"{kind}:columns", Pattern.COLUMNS),
        _Gpu(f"{kind}:strided", None),
    )

"""The implementation lists of a GPU engine, and the launcher that picks kernels by alignment.

As everywhere, a launcher's `words` are one for each argument of its stage: an address, or a scalar's bits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ...memory.symbolic import call_on_replay, lazily
from ...primitives.planning.plan import Stage
from ..codegen.patterns import Pattern, decline_unless
from ..engine import GeneratedImplementation
from ..launcher import Launcher
from ..streams import Stream
from .kernels.code import VECTOR_BYTES
from .schedule.geometry import elementwise_launches
from .schedule.scan_geometry import scan_launches
from .schedule.scatter_geometry import scatter_launches
from .schedule.team_geometry import team_launches

_MAX_CACHED_ALIGNMENTS = 16  # in one launcher

BoundLaunch = Callable[[Any], None]  # queues its work on the stream that it is given


class KernelLaunch(Protocol):
    """A kernel launch is one compiled kernel with its boxes. An engine's `prepare_launch` returns it."""

    def run(self, words: Sequence[int], stream: Any) -> None:
        """Queue the kernel on `stream`."""

    def bind(self, words: Sequence[int]) -> BoundLaunch:
        """Return `run` as a function of the stream, with all that depends on the words done beforehand."""

    def source(self) -> str:
        """Return the kernel's code, as PTX or as OpenCL C."""


class _GpuStage(NamedTuple):
    """A GPU stage holds what the launchers of one stage have in common, whatever its extents."""

    name: str  # of the implementation
    engine: Any  # a DeviceEngine
    strided_only: bool
    residue_masks: tuple[int, ...]  # each argument's word, masked with this, is its residue


def _prepare_launches(
    engine: Any,
    stage: Stage,
    residues: Sequence[int],
    strided_only: bool,
    base_alignments: Sequence[int] | None = None,
) -> list[KernelLaunch]:
    """Choose and compile the kernels of a stage, for arguments that are aligned in this way."""
    scheduled = (
        *team_launches(stage, engine.hardware, residues, strided_only, base_alignments),
        *scan_launches(stage, engine.hardware, residues, strided_only, base_alignments),
        *scatter_launches(stage, residues, strided_only, base_alignments),
        *elementwise_launches(stage, residues, strided_only, base_alignments).items(),
    )
    return [engine.prepare_launch(kernel, work) for kernel, work in scheduled]


class GpuLauncher(Launcher):
    """A GPU launcher runs a stage with the kernels that suit the alignment of its arguments.

    The kernels for arguments that are all aligned to 16 bytes are compiled at once. Those for any other
    alignment are compiled when it is first met.
    """

    def __init__(
        self, common: _GpuStage, aligned_launches: Sequence[KernelLaunch], get_stage: Callable[[], Stage]
    ) -> None:
        self.name, self._engine, self._strided_only, self._residue_masks = common
        self._aligned_launches = aligned_launches
        self._get_stage = get_stage
        self._misaligned_launches: dict[object, list[KernelLaunch]] = {}

    def _launches_for(self, words: Sequence[int]) -> Sequence[KernelLaunch]:
        find_base_alignments = self._engine.find_base_alignments
        base_alignments = find_base_alignments(words) if find_base_alignments else None
        if not base_alignments and not any(map(operator.and_, words, self._residue_masks)):
            return self._aligned_launches
        residues = tuple(map(operator.and_, words, self._residue_masks))
        key = residues, base_alignments
        prepared = self._misaligned_launches.get(key)
        if prepared is None:
            stage = self._get_stage()
            prepared = _prepare_launches(self._engine, stage, residues, self._strided_only, base_alignments)
            if len(self._misaligned_launches) >= _MAX_CACHED_ALIGNMENTS:
                self._misaligned_launches = {}
            self._misaligned_launches[key] = prepared
        return prepared

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        for launch in self._launches_for(words):
            launch.run(words, stream)

    def bind(self, words: Sequence[int]) -> Callable[[Stream], None]:
        calls = [launch.bind(words) for launch in self._launches_for(words)]
        return calls[0] if len(calls) == 1 else functools.partial(call_each, calls)

    def source(self, stage: Stage) -> str:
        return "\n".join(launch.source() for launch in self._aligned_launches)


def call_each(calls: Sequence[BoundLaunch], stream: Stream) -> None:
    for call in calls:
        call(stream)


def _residue_masks(stage: Stage) -> tuple[int, ...]:
    """Return a mask for each argument of a stage: the low bits of an address, or 0 for a scalar."""
    masks = [0] * len(stage.args)
    row_boxes = [(task.program, [rows.box for rows in task.rows]) for task in stage.row_tasks]
    for program, boxes in (*stage.map_tasks, *row_boxes):
        for box in boxes:
            for operand, arg in zip(program.operands, box.args, strict=True):
                masks[arg] = 0 if operand.is_scalar else VECTOR_BYTES - 1
    return tuple(masks)


@dataclass(frozen=True, repr=False)
class _GpuImplementation(GeneratedImplementation):
    """A GPU implementation is an entry of an engine's lists. It accepts the stages that have its pattern.

    One without a pattern accepts every stage, and runs it with strided kernels of one lane.
    """

    name: str
    pattern: Pattern | None

    def decline_stage(self, stage: Stage, engine: Any) -> str | None:
        if any(program.has("call") for program, _ in stage.map_tasks):
            return "numba.vectorize compiles for the CPU alone; write the function with np.where"
        for program in stage.programs:
            reason = engine.decline_program(program)
            if reason:
                return reason
        return decline_unless(self.pattern, stage)

    def compile(self, stage: Stage, engine: Any) -> Launcher:
        common = _GpuStage(self.name, engine, self.pattern is None, _residue_masks(stage))
        aligned_launches = _prepare_launches(engine, stage, [0] * len(stage.args), common.strided_only)
        return call_on_replay(GpuLauncher, common, aligned_launches, lazily(stage))


def implementations(kind: str) -> tuple[GeneratedImplementation, ...]:
    """Return an engine's implementations of elementwise stages, fastest first. None computes on the host."""
    return (
        _GpuImplementation(f"{kind}:vector", Pattern.CONTIGUOUS),
        _GpuImplementation(f"{kind}:interleave", Pattern.INTERLEAVED),
        _GpuImplementation(f"{kind}:transpose", Pattern.TRANSPOSED),
        _GpuImplementation(f"{kind}:shuffle", Pattern.STRIDED),
        _GpuImplementation(f"{kind}:strided", None),
    )


def row_implementations(kind: str) -> tuple[GeneratedImplementation, ...]:
    """Return an engine's implementations of reductions, scans and scatters, fastest first."""
    return (
        _GpuImplementation(f"{kind}:rows", Pattern.ROWS),
        _GpuImplementation(f"{kind}:columns", Pattern.COLUMNS),
        _GpuImplementation(f"{kind}:strided", None),
    )

"""The CPU's implementation lists, each with the fastest first and the reference last."""

from __future__ import annotations

from dataclasses import dataclass

from ...memory.symbolic import call_on_replay
from ...primitives.planning.plan import Stage
from ..codegen.patterns import Pattern, decline_unless
from ..engine import Engine, GeneratedImplementation
from ..launcher import Launcher
from .launcher import launcher_for
from .reference import ReferenceLauncher
from .runtime.job_format import MAX_OPERANDS


@dataclass(frozen=True, repr=False)
class _Native(GeneratedImplementation):
    """An implementation that compiles the stages of one access pattern. All share one code generator."""

    name: str
    pattern: Pattern | None  # None accepts every stage, and uses only the most general kernels.

    def decline_stage(self, stage: Stage, engine: Engine) -> str | None:
        if any(len(program.operands) > MAX_OPERANDS for program in stage.programs):
            return f"a kernel takes at most {MAX_OPERANDS} operands"
        return decline_unless(self.pattern, stage)

    def compile(self, stage: Stage, engine: Engine) -> Launcher:
        return launcher_for(self.name, stage, shuffles=self.pattern is not None)


class _Reference(GeneratedImplementation):
    """The implementation that interprets a stage with NumPy."""

    name = "cpu:numpy_reference"

    def decline_stage(self, stage: Stage, engine: Engine) -> str | None:
        if any(program.has("call") for program, _ in stage.map_tasks):
            return "it interprets no compiled function"
        return None

    def compile(self, stage: Stage, engine: Engine) -> Launcher:
        return call_on_replay(ReferenceLauncher, self.name, stage)


_FALLBACKS = _Native("cpu:strided", None), _Reference()
IMPLEMENTATIONS = (
    _Native("cpu:vector", Pattern.CONTIGUOUS),
    _Native("cpu:interleave", Pattern.INTERLEAVED),
    _Native("cpu:transpose", Pattern.TRANSPOSED),
    _Native("cpu:shuffle", Pattern.STRIDED),
    *_FALLBACKS,
)
ROW_IMPLEMENTATIONS = (
    _Native("cpu:rows", Pattern.ROWS),
    _Native("cpu:columns", Pattern.COLUMNS),
    *_FALLBACKS,
)

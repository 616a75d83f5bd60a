"""The CPU's implementation lists: fastest first, the reference last."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...memory.symbolic import later
from ...primitives.planning.plan import Stage
from ..codegen.patterns import Pattern, decline_unless
from ..engine import GeneratedImplementation
from ..launcher import Launcher
from .launcher import launcher_for
from .reference import ReferenceLauncher
from .runtime.driver import MAX_OPERANDS


@dataclass(frozen=True, repr=False)
class _Native(GeneratedImplementation):
    name: str
    pattern: Pattern | None  # what it is for; None takes everything

    def decline_stage(self, stage: Stage, engine: Any) -> str | None:
        if any(
            len(program.operands) > MAX_OPERANDS for program, _ in (*stage.map_tasks, *stage.reduce_tasks)
        ):
            return f"a kernel takes at most {MAX_OPERANDS} operands"
        return decline_unless(self.pattern, stage)

    def compile(self, stage: Stage, engine: Any) -> Launcher:
        return launcher_for(self.name, stage, shuffles=self.pattern is not None)


class _Reference(GeneratedImplementation):
    name = "cpu:numpy_reference"

    def decline_stage(self, stage: Stage, engine: Any) -> str | None:
        return (
            "it interprets no compiled function" if any(p.has("call") for p, _ in stage.map_tasks) else None
        )

    def compile(self, stage: Stage, engine: Any) -> Launcher:
        return later(ReferenceLauncher, self.name, stage)


IMPLEMENTATIONS = (
    _Native("cpu:vector", Pattern.CONTIGUOUS),
    _Native("cpu:interleave", Pattern.INTERLEAVED),
    _Native("cpu:transpose", Pattern.TRANSPOSED),
    _Native("cpu:shuffle", Pattern.STRIDED),
    _Native("cpu:strided", None),
    _Reference(),
)
REDUCTIONS = (
    _Native("cpu:rows", Pattern.ROWS),
    _Native("cpu:columns", Pattern.COLUMNS),
    *IMPLEMENTATIONS[-2:],
)

"""Engine: a back end, and the lists of implementations that dispatch walks."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments, Unimplemented
from ..memory.storage import Memory
from ..primitives.descriptors.operation import Operation
from ..primitives.descriptors.operations import Reorder
from ..primitives.planning.plan import Plan, Stage
from ..primitives.planning.rows import Rows
from ..primitives.planning.splitting import split
from ..primitives.scalar.expression import Program
from .backend import Backend
from .executable import Executable, custom_launcher, opaque, with_memory
from .launcher import Launcher
from .primitive import Primitive

_LISTS = ("reorder", "concat", "sum", "elementwise", "reduction")


class Implementation:
    """One way to run operations on an engine. Subclass it to add your own."""

    name: str

    def decline(self, op: Operation, engine: Engine) -> str | None:
        """Why this cannot run `op`, or None to accept it. The operation is already known to be valid."""
        raise NotImplementedError

    def create(self, op: Operation, engine: Engine) -> Callable[..., None]:
        """A function `run(*inputs, dst, stream)` on Memory objects, one for each of `op.inputs`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<implementation {self.name}>"


class GeneratedImplementation(Implementation):
    """An implementation that generates kernels from the plan, and so serves every kind of operation."""

    def decline_stage(self, stage: Stage, engine: Any) -> str | None:
        raise NotImplementedError

    def compile(self, stage: Stage, engine: Any) -> Launcher:
        raise NotImplementedError

    def decline(self, op: Operation, engine: Engine) -> str | None:
        stages = op.plan.stages
        if op.list_name == "reduction":  # it answers for the stage that reads the source; see `_launcher`
            stages = tuple(stage for stage in stages if stage.reduce_tasks)[:1]
        return next(filter(None, (self.decline_stage(stage, engine) for stage in stages)), None)


Implementations = tuple[Implementation | None, ...]


@dataclasses.dataclass(frozen=True)
class PrimitiveDesc:
    """An operation, an engine, and an implementation that accepts the two."""

    op: Operation
    engine: Engine
    implementation: Implementation

    @property
    def name(self) -> str:
        return self.implementation.name

    @property
    def dst_desc(self) -> MemoryDesc:
        return self.op.dst

    def create(self) -> Primitive[PrimitiveDesc]:
        """Compile the kernels, or find them in the cache."""
        return Primitive(self, self.op, self.name, self._executable())

    def _executable(self) -> Executable:
        op, engine, entry = self.op, self.engine, self.implementation
        label = " ".join(filter(None, (op.kind, getattr(op, "name", ""))))
        if isinstance(entry, GeneratedImplementation):
            plan = split(op.plan, engine.piece_length)
            launchers = engine.compile_stages(lambda: [self._launcher(entry, stage) for stage in plan.stages])
            return Executable(plan, engine, launchers, label)
        tensors = [n for n, arg in enumerate(op.operands) if isinstance(arg, MemoryDesc)][: len(op.inputs)]
        launcher = with_memory(entry.name, (*op.inputs, op.dst), engine, entry.create(op, engine))
        return opaque(op, tensors, engine, launcher, label)

    def _launcher(self, entry: GeneratedImplementation, stage: Stage) -> Launcher:
        """The stages that a reduction has around its own, such as merging pieces, may suit other entries."""
        helping = self.op.list_name == "reduction" and entry.decline_stage(stage, self.engine)
        return (choose(stage, self.engine) if helping else entry).compile(stage, self.engine)


class Engine(Backend):
    """A device to run primitives on. `tw.engine` gives the built-in ones.

    A subclass for a new kind of engine sets `kind` and registers implementations. Its memory is host
    memory unless it also overrides `reaches`, `allocate`, `borrow`, `upload` and `download`.
    """

    def __init__(self, index: int = 0, implementations: Iterable[Implementation] = ()) -> None:
        super().__init__(index)
        self._lists: dict[str, Implementations] = dict.fromkeys(_LISTS, (*implementations, None))

    def reorder_implementation_list(self) -> Implementations:
        return self._lists["reorder"]

    def concat_implementation_list(self) -> Implementations:
        return self._lists["concat"]

    def sum_implementation_list(self) -> Implementations:
        return self._lists["sum"]

    def implementation_list(self) -> Implementations:
        """The implementations of the elementwise primitives, fastest first and ending in None."""
        return self._lists["elementwise"]

    def reduction_implementation_list(self) -> Implementations:
        """The implementations of `Reduction`, `Softmax` and `Normalization`."""
        return self._lists["reduction"]

    def piece_length(self, program: Program, rows: Rows) -> int | None:
        """The length, a power of two, of any pieces that generated kernels need these rows cut into."""
        return None

    def register_implementation(self, kind: str, implementation: Implementation) -> None:
        """Put it at the head of the "reorder", "concat", "sum", "elementwise" or "reduction" list."""
        if not isinstance(kind, str) or kind not in _LISTS:
            raise InvalidArguments(f"unknown list {kind!r}; the lists are {' '.join(_LISTS)}")
        if not isinstance(implementation, Implementation) or not hasattr(implementation, "name"):
            raise InvalidArguments("an implementation is an instance of a tw.Implementation with a name")
        self._lists[kind] = (implementation, *self._lists[kind])
        Backend.registrations += 1

    def unregister_implementation(self, implementation: Implementation) -> None:
        """Take `implementation` out of every list. Primitives that were made with it keep working."""
        for kind, entries in self._lists.items():
            self._lists[kind] = (*(entry for entry in entries[:-1] if entry is not implementation), None)
        Backend.registrations += 1

    def primitive_descs(self, op: Operation) -> Iterator[PrimitiveDesc]:
        """Every implementation that accepts `op`, fastest first."""
        return (PrimitiveDesc(op, self, entry) for entry, reason in answers(op, self) if reason is None)

    def primitive_desc(self, op: Operation) -> PrimitiveDesc:
        """The first implementation that accepts `op`."""
        for found in self.primitive_descs(op):
            return found
        raise Unimplemented(explain(op, self))

    def implement(self, op: Operation) -> Executable:
        general = all(isinstance(entry, GeneratedImplementation) for entry in _listed(self, op.list_name))
        return self.primitive_desc(op)._executable()._replace(general=general)

    def generate(self, plan: Plan, label: str) -> Executable:
        plan = split(plan, self.piece_length)

        def launcher_of(stage: Stage) -> Launcher:
            if stage.custom:
                return custom_launcher(plan, stage, self)
            return choose(stage, self).compile(stage, self)

        return Executable(plan, self, self.compile_stages(lambda: list(map(launcher_of, plan.stages))), label)

    def compile_stages(self, make: Callable[[], list[Launcher]]) -> list[Launcher]:
        """Return the launchers of a plan. An engine may call `make` twice, to compile them side by side."""
        return make()

    def copy_of(self, memory: Memory, on_host: bool) -> Memory:
        desc = MemoryDesc(memory.shape, memory.dtype, memory.desc.layout)
        copy = (Backend.lookup("cpu", 0) if on_host else self).create_memory(desc)
        self.primitive_desc(Reorder(memory.desc, desc)).create().execute(memory, dst=copy)
        return copy


def checked_engine(engine: Any) -> Engine:
    if not isinstance(engine, Engine):
        raise InvalidArguments(f"engine must be an engine such as tw.engine('cpu'), not {engine!r}")
    return engine


def _listed(engine: Engine, kind: str) -> Iterator[Any]:
    entries = getattr(engine, f"{kind}_implementation_list", engine.implementation_list)()
    return itertools.takewhile(lambda entry: entry is not None, entries)


def answers(op: Operation, engine: Engine) -> Iterator[tuple[Implementation, str | None]]:
    """Each implementation in the operation's list, and its reason if it declines."""
    if not isinstance(op, Operation):
        raise InvalidArguments(f"expected an operation such as tw.Reorder(...), not {op!r}")
    return ((entry, entry.decline(op, engine)) for entry in _listed(checked_engine(engine), op.list_name))


def explain(op: Operation, engine: Engine) -> str:
    """Which implementations accept `op` on `engine`, and why the others decline."""
    verdicts = [
        f"  {entry.name}: " + ("accepts" if reason is None else f"declines, {reason}")
        for entry, reason in answers(op, engine)
    ]
    return "\n".join([f"{op!r:.400} on {engine!r}", *(verdicts or ["  no implementation is listed"])])


def choose(stage: Stage, engine: Engine) -> GeneratedImplementation:
    """The first generating implementation that accepts a stage of a graph."""
    reasons: dict[str, list[str]] = {}
    for entry in _listed(engine, "reduction" if stage.reduce_tasks else "elementwise"):
        if isinstance(entry, GeneratedImplementation):
            reason = entry.decline_stage(stage, engine)
            if reason is None:
                return entry
            reasons.setdefault(reason, []).append(entry.name)
    why = (
        "; ".join(f"{', '.join(names)}: {reason}" for reason, names in reasons.items())
        or "it generates no kernels"
    )
    raise Unimplemented(f"{engine!r} cannot run {stage.name}: {why}")

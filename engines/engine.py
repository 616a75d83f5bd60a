"""Engines and dispatch.

An engine is a back end with a list of **implementations** for each kind of operation, fastest first. To
**dispatch** an operation is to walk its list, until an implementation accepts it.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..memory.desc import MemoryDesc
from ..memory.errors import InvalidArguments, Unimplemented
from ..memory.storage import Memory
from ..primitives.descriptors.operation import Operation
from ..primitives.descriptors.operations import Reorder
from ..primitives.planning.plan import Plan, Stage
from ..primitives.planning.rows import Rows
from ..primitives.planning.scan_rows import ScanRows
from ..primitives.planning.scan_splitting import split_scans
from ..primitives.planning.splitting import split
from ..primitives.scalar.program import Program
from .backend import Backend
from .executable import Executable
from .launcher import Launcher
from .opaque import custom_kernel_launcher, opaque_executable, user_launcher
from .primitive import Primitive

ROW_LIST_NAMES = ("reduction", "scan")  # the lists of the operations whose kernels run along rows
_LIST_NAMES = ("reorder", "concat", "sum", "elementwise", "pooling", "resampling", *ROW_LIST_NAMES)


class Implementation:
    """An implementation is one way to run operations on an engine.

    To add your own, subclass this with a `name`, `decline` and `create`, and pass an instance to
    `Engine.register_implementation`.
    """

    name: str

    def decline(self, op: Operation, engine: Engine) -> str | None:
        """Return the reason why this cannot run `op`, or None to accept it. `op` is known to be valid."""
        raise NotImplementedError

    def create(self, op: Operation, engine: Engine) -> Callable[..., None]:
        """Return a function `run(*inputs, dst, stream)` that does an operation which this has accepted.

        It is given a `Memory` for each of `op.inputs` and for `dst`. `dst` and `stream` come as keywords.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<implementation {self.name}>"


class GeneratedImplementation(Implementation):
    """An implementation that generates kernels from the plan, and so serves every kind of operation."""

    def decline_stage(self, stage: Stage, engine: Any) -> str | None:
        """Return the reason why this cannot compile a stage, or None to accept it."""
        raise NotImplementedError

    def compile(self, stage: Stage, engine: Any) -> Launcher:
        """Return the launcher of a stage that this has accepted."""
        raise NotImplementedError

    def decline(self, op: Operation, engine: Engine) -> str | None:
        """Judge an operation by its main stage. `PrimitiveDesc._launcher` places the others."""
        stages = op.plan_for(engine.machine).stages
        if op.list_name in ROW_LIST_NAMES:
            main = next((stage for stage in stages if stage.row_tasks), None)
        else:
            main = max(stages, key=lambda stage: stage.nbytes, default=None)
        return None if main is None else self.decline_stage(main, engine)


Implementations = tuple[Implementation | None, ...]  # As in oneDNN, a list ends in None.


@dataclasses.dataclass(frozen=True)
class PrimitiveDesc:
    """A primitive descriptor is an operation, an engine, and an implementation that accepts the two."""

    op: Operation
    engine: Engine
    implementation: Implementation

    @property
    def name(self) -> str:
        """The name of the implementation."""
        return self.implementation.name

    @property
    def dst_desc(self) -> MemoryDesc:
        """The descriptor of the destination, with any layout that was left open filled in."""
        return self.op.dst

    def create(self) -> Primitive[PrimitiveDesc]:
        """Return the primitive, having compiled its kernels or found them in the cache."""
        return Primitive(self, self.op, self.name, self._executable())

    def _executable(self) -> Executable:
        op, engine, implementation = self.op, self.engine, self.implementation
        label = " ".join(filter(None, (op.kind, getattr(op, "name", ""))))
        if isinstance(implementation, GeneratedImplementation):
            plan = engine._with_short_pieces(op.plan_for(engine.machine))
            launchers = engine.compile_stages(
                lambda: [self._launcher(implementation, stage) for stage in plan.stages]
            )
            return Executable(plan, engine, launchers, label)
        # A user's function takes the input tensors, but no numbers, nor a destination that is read too.
        tensors = [index for index, operand in enumerate(op.operands) if isinstance(operand, MemoryDesc)]
        function = implementation.create(op, engine)
        dst = op.outputs if isinstance(op.dst, MemoryDesc) and len(op.outputs) > 1 else op.dst
        launcher = user_launcher(implementation.name, (*op.inputs, dst), engine, function)
        return opaque_executable(op, tensors[: len(op.inputs)], engine, launcher, label)

    def _launcher(self, implementation: GeneratedImplementation, stage: Stage) -> Launcher:
        """Compile one stage. One that is not the main stage may go to another entry."""
        if implementation.decline_stage(stage, self.engine):
            implementation = implementation_for_stage(stage, self.engine)
        return implementation.compile(stage, self.engine)


class Engine(Backend):
    """An engine is a device to run primitives on. `tw.engine` gives the built-in ones.

    A subclass for a new kind of engine sets `kind` and registers implementations. Its memory is host
    memory unless it also overrides `reaches`, `allocate`, `borrow`, `upload` and `download`.
    """

    def __init__(self, index: int = 0, implementations: Iterable[Implementation] = ()) -> None:
        super().__init__(index)
        self._lists: dict[str, Implementations] = dict.fromkeys(_LIST_NAMES, (*implementations, None))

    def _list_row_implementations(self, entries: Sequence[Implementation]) -> None:
        """Give the reductions and the scans their own lists. A pool may be a reduction, and so gets both."""
        self._lists |= dict.fromkeys(ROW_LIST_NAMES, (*entries, None))
        others = [entry for entry in self._lists["pooling"][:-1] if entry not in entries]
        self._lists["pooling"] = (*others, *entries, None)

    def reorder_implementation_list(self) -> Implementations:
        """Return the implementations of `Reorder`, fastest first and ending in None."""
        return self._lists["reorder"]

    def concat_implementation_list(self) -> Implementations:
        """Return the implementations of `Concat`, fastest first and ending in None."""
        return self._lists["concat"]

    def sum_implementation_list(self) -> Implementations:
        """Return the implementations of `Sum`, fastest first and ending in None."""
        return self._lists["sum"]

    def implementation_list(self) -> Implementations:
        """Return the implementations of the elementwise primitives, fastest first and ending in None."""
        return self._lists["elementwise"]

    def reduction_implementation_list(self) -> Implementations:
        """Return the implementations of `Reduction`, `Softmax` and `Normalization`, ending in None."""
        return self._lists["reduction"]

    def scan_implementation_list(self) -> Implementations:
        """Return the implementations of `Scan`, fastest first and ending in None."""
        return self._lists["scan"]

    def pooling_implementation_list(self) -> Implementations:
        """Return the implementations of `Pooling`, fastest first and ending in None."""
        return self._lists["pooling"]

    def resampling_implementation_list(self) -> Implementations:
        """Return the implementations of `Resampling`, fastest first and ending in None."""
        return self._lists["resampling"]

    def piece_length(self, program: Program, rows: Rows) -> int | None:
        """Return the length of the pieces that generated kernels need these rows cut into, or None.

        It is a power of two. See `planning/splitting.py`.
        """
        return None

    def scan_piece_length(self, program: Program, rows: ScanRows) -> int | None:
        """Do as `piece_length` does, for the blocks of a scan. See `planning/scan_splitting.py`."""
        return None

    def _with_short_pieces(self, plan: Plan) -> Plan:
        return split(split_scans(plan, self.scan_piece_length), self.piece_length)

    def register_implementation(self, kind: str, implementation: Implementation) -> None:
        """Put an implementation at the head of a list, so that it is asked before all the others.

        `kind` is "reorder", "concat", "sum", "elementwise", "pooling", "resampling", "reduction" or "scan".
        """
        if not isinstance(kind, str) or kind not in _LIST_NAMES:
            raise InvalidArguments(f"unknown list {kind!r}; the lists are {' '.join(_LIST_NAMES)}")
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
        """Yield a primitive descriptor for each implementation that accepts `op`, fastest first."""
        return (PrimitiveDesc(op, self, entry) for entry, reason in verdicts(op, self) if reason is None)

    def primitive_desc(self, op: Operation) -> PrimitiveDesc:
        """Return the primitive descriptor of the first implementation that accepts `op`.

        If none does, raise `Unimplemented` with the reason of each.
        """
        for desc in self.primitive_descs(op):
            return desc
        raise Unimplemented(explain(op, self))

    def implement(self, op: Operation) -> Executable:
        # A user's implementation sees the shapes and numbers even if it declines, and may accept others.
        generalises = all(isinstance(entry, GeneratedImplementation) for entry in _listed(self, op.list_name))
        return self.primitive_desc(op)._executable()._replace(generalises=generalises)

    def generate(self, plan: Plan, label: str) -> Executable:
        plan = self._with_short_pieces(plan)

        def launcher_of(stage: Stage) -> Launcher:
            if stage.custom:
                return custom_kernel_launcher(plan, stage, self)
            return implementation_for_stage(stage, self).compile(stage, self)

        return Executable(plan, self, self.compile_stages(lambda: list(map(launcher_of, plan.stages))), label)

    def compile_ahead(self, plans: Iterable[Plan]) -> None:
        stages = [
            stage for plan in plans for stage in self._with_short_pieces(plan).stages if not stage.custom
        ]
        self.compile_stages(
            lambda: [implementation_for_stage(stage, self).compile(stage, self) for stage in stages]
        )

    def compile_stages(self, make: Callable[[], list[Launcher]]) -> list[Launcher]:
        """Return the launchers of a plan. An engine may call `make` twice, to compile them side by side."""
        return make()

    def copy_of(self, memory: Memory, on_host: bool) -> Memory:
        desc = MemoryDesc(memory.shape, memory.dtype, memory.desc.layout)
        copy = (Backend.lookup("cpu", 0) if on_host else self).create_memory(desc)
        self.primitive_desc(Reorder(memory.desc, desc)).create().execute(memory, dst=copy)
        return copy


def checked_engine(engine: object) -> Engine:
    """Return what a caller passed as an engine, or refuse it."""
    if not isinstance(engine, Engine):
        raise InvalidArguments(f"engine must be an engine such as tw.engine('cpu'), not {engine!r}")
    return engine


def _listed(engine: Engine, list_name: str) -> Iterator[Implementation]:
    """Return the entries of one list up to its None, by way of the methods that a subclass may override."""
    entries: Any = getattr(engine, f"{list_name}_implementation_list", engine.implementation_list)()
    return itertools.takewhile(lambda entry: entry is not None, entries)


def verdicts(op: Operation, engine: Engine) -> Iterator[tuple[Implementation, str | None]]:
    """Yield each implementation in an operation's list, with its reason for declining or None."""
    if not isinstance(op, Operation):
        raise InvalidArguments(f"expected an operation such as tw.Reorder(...), not {op!r}")
    return ((entry, entry.decline(op, engine)) for entry in _listed(checked_engine(engine), op.list_name))


def explain(op: Operation, engine: Engine) -> str:
    """Return a text that says which implementations accept `op` on `engine`, and why the others decline."""
    lines = [
        f"  {entry.name}: " + ("accepts" if reason is None else f"declines, {reason}")
        for entry, reason in verdicts(op, engine)
    ]
    return "\n".join([f"{op!r:.400} on {engine!r}", *(lines or ["  no implementation is listed"])])


def implementation_for_stage(stage: Stage, engine: Engine) -> GeneratedImplementation:
    """Return the first generated implementation that accepts a stage, or raise `Unimplemented`."""
    reasons: dict[str, list[str]] = {}  # the names of the implementations that gave each
    list_name = "reduction" if stage.row_tasks else "elementwise"
    for entry in _listed(engine, "scan" if stage.scan_tasks else list_name):
        if isinstance(entry, GeneratedImplementation):
            reason = entry.decline_stage(stage, engine)
            if reason is None:
                return entry
            reasons.setdefault(reason, []).append(entry.name)
    refusals = [f"{', '.join(names)}: {reason}" for reason, names in reasons.items()]
    why = "; ".join(refusals) if refusals else "it generates no kernels"
    raise Unimplemented(f"{engine!r} cannot run {stage.name}: {why}")

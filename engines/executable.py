"""Runs the stages of a plan on addresses: scalars, temporaries, overlap and the verbose line."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..memory.desc import MemoryDesc, first_byte
from ..memory.errors import InvalidArguments, Unimplemented
from ..memory.overlap import meeting, share_memory
from ..memory.storage import Buffer, Memory, buffer_of
from ..memory.symbolic import later
from ..primitives.descriptors.operation import Operation
from ..primitives.descriptors.operations import Reorder
from ..primitives.planning.plan import Plan, ScalarArgument, Stage
from .backend import Backend
from .codegen.scalars import encoder
from .launcher import Launcher
from .streams import Stream

VERBOSE = os.environ.get("TILEWISE_VERBOSE", "0") not in ("", "0")
Launch = Callable[[Sequence[Any], Stream], None]


class Order(NamedTuple):
    """How the words that a launch takes come from a call's."""

    scalars: tuple[tuple[int, Callable[[Any], int]], ...]  # numbers to encode, which then follow those
    picks: tuple[int, ...]

    def apply(self, words: Sequence[Any]) -> list[Any]:
        if self.scalars:
            words = [*words, *[encode(words[source]) for source, encode in self.scalars]]
        return [words[pick] for pick in self.picks]


class _ChainLink(NamedTuple):
    launcher: Launcher
    args: tuple[int, ...]
    born: list[tuple[int, int]]  # the temporaries that it is first to use, and their sizes
    dying: list[int]


class Chain(Launcher):
    """Launches several stages in turn. Each temporary lives from its first stage to its last."""

    def __init__(self, engine: Backend, steps: Sequence[_ChainLink]) -> None:
        self._engine, self.steps = engine, steps

    def launch(self, words: Sequence[Any], stream: Stream, events: Any = None) -> None:
        held, words = dict[int, Buffer](), list(words)
        try:
            for launcher, args, born, dying in self.steps:
                for arg, nbytes in born:
                    held[arg] = self._engine.temporary(nbytes, stream)
                    words[arg] = held[arg].address
                before = None if events is None else stream.record()
                launcher.launch([words[arg] for arg in args], stream)
                if events is not None:
                    events.append((before, stream.record()))
                for arg in dying:
                    del held[arg]
        finally:
            held.clear()  # while the stream is sure to exist


class Executable(NamedTuple):
    """A plan with its stages compiled. A call's words are its inputs and outputs: addresses, or numbers."""

    plan: Plan
    engine: Backend
    launchers: Sequence[Launcher]
    label: str  # for the verbose line, if there is to be one
    general: bool = True  # no code of a user's has seen its shapes and numbers, so it may stand for others
    check: Launcher | None = None  # takes the inputs before any stage runs, and may refuse them
    # A quicker form, which may refuse its inputs after it has written. It serves where the call makes all the
    # results, so that nobody sees them then.
    for_new_results: Executable | None = None

    def _order(self, args: Sequence[int]) -> Order:
        """A temporary's word is filled in later."""
        given, scalars, picks = self.plan.inputs + self.plan.outputs, list[Any](), []
        for arg in args:
            if isinstance(spec := self.plan.args[arg], ScalarArgument):
                picks.append(given + len(scalars))
                scalars.append((spec.source, encoder(spec.dtype)))
            else:
                picks.append(arg if arg < given else 0)
        return Order(tuple(scalars), tuple(picks))

    def _steps(self) -> list[_ChainLink]:
        plan, given = self.plan, self.plan.inputs + self.plan.outputs
        steps = [
            _ChainLink(launcher, s.args, [], [])
            for launcher, s in zip(self.launchers, plan.stages, strict=True)
        ]
        steps[:0] = [_ChainLink(self.check, tuple(range(plan.inputs)), [], [])] if self.check else []
        last_use = {arg: step for step in steps for arg in step.args if arg >= given}
        for step in steps:
            for arg in step.args:
                if isinstance(desc := plan.args[arg], MemoryDesc) and arg in last_use:
                    step.born.append((arg, desc.nbytes))
                    last_use.pop(arg).dying.append(arg)
        return steps

    def launch(self) -> tuple[Order, Launch]:
        """The quickest way to run, for words that do not overlap."""
        steps = self._steps()
        if len(steps) == 1 and not steps[0].born:
            return self._order(steps[0].args), later(getattr, steps[0].launcher, "launch")
        chain = later(Chain, self.engine, steps)
        return self._order(range(len(self.plan.args))), later(getattr, chain, "launch")

    def spans(self) -> tuple[tuple[int, int], ...]:
        """Where the bytes of each input and output start and end, from its word."""
        given = self.plan.args[: self.plan.inputs + self.plan.outputs]
        return tuple(
            (first_byte(arg), arg.nbytes) if isinstance(arg, MemoryDesc) else (0, 0) for arg in given
        )

    def _overwritten(self, words: Sequence[Any], spans: Sequence[Any]) -> dict[int, tuple[int, int]]:
        """The span of each input that an output would overwrite before it is read."""
        args: Any = self.plan.args
        found = {}
        for source, target in meeting(words, spans, self.plan.inputs, self.plan.in_place):
            if source not in found and share_memory(args[source], words[source], args[target], words[target]):
                if source >= self.plan.inputs:
                    raise InvalidArguments("two outputs overlap each other")
                found[source] = spans[source]
        return found

    def bind(
        self, words: Sequence[Any], spans: Sequence[Any] = (), events: list[Any] | None = None
    ) -> Callable[[Stream], None]:
        """A run on words whose `spans` may overlap. `events` gains a (start, end) pair for each stage."""
        copied, steps = self._overwritten(words, spans), self._steps()
        if len(steps) == 1 and not (steps[0].born or copied or VERBOSE) and events is None:
            return steps[0].launcher.bind(self._order(steps[0].args).apply(words))
        complete = self._order(range(len(self.plan.args))).apply(words)

        def run(stream: Stream) -> None:
            if VERBOSE:
                stream.synchronize()
            started, moved, copies = time.perf_counter(), list(complete), []
            for source, (first, end) in copied.items():
                skipped = first - first % 64  # whole lines, so that the copy is aligned as the original is
                copies.append(self.engine.temporary(end - skipped, stream))
                moved[source] = copies[-1].address - skipped
                _byte_copy(self.engine, end - first)([words[source] + first, moved[source] + first], stream)
            Chain(self.engine, steps).launch(moved, stream, events)
            if VERBOSE and self.label:
                stream.synchronize()
                args, inputs = self.plan.args[: len(words)], self.plan.inputs
                names = "+".join(dict.fromkeys(launcher.name for launcher in self.launchers))
                report(self.label, args[:inputs], args[inputs:], names, time.perf_counter() - started)

        return run


def report(label: str, inputs: Sequence[Any], outputs: Sequence[Any], name: str, seconds: float) -> None:
    """Print the line that TILEWISE_VERBOSE asks for."""

    def listing(args: Sequence[Any]) -> str:
        descs = [arg for arg in args if isinstance(arg, MemoryDesc)]
        return " ".join(map(repr, descs[:4])) + (f" and {len(descs) - 4} more" if descs[4:] else "")

    fields = (label, f"{listing(inputs)} -> {listing(outputs)}", name, f"{seconds * 1e3:.4f} ms")
    print("tilewise", *fields, sep=" | ", file=sys.stderr)


def _run(order: Order, launch: Launch, words: Sequence[Any], stream: Stream) -> None:
    launch(order.apply(words), stream)


def runner(executable: Executable) -> Launch:
    """Runs on a call's words, which do not overlap."""
    if VERBOSE:
        return later(functools.partial, lambda own, words, stream: own.bind(words)(stream), executable)
    return later(functools.partial, _run, *executable.launch())


@functools.lru_cache(maxsize=64)
def _byte_copy(engine: Backend, nbytes: int) -> Launch:
    """A copy between two addresses that needs no implementation of the user's."""

    def through_host(words: Sequence[int], stream: Stream) -> None:
        source, target = (engine.at(address, nbytes) for address in words)
        engine.upload(target, engine.download(source, nbytes, stream), stream)

    try:
        return runner(engine.generate(Reorder(MemoryDesc((nbytes,), "u8")).plan, "copy of an input"))
    except Unimplemented:
        return through_host


class _UserLauncher(Launcher):
    def __init__(
        self, name: str, args: Sequence[Any], engine: Backend, function: Callable[..., None]
    ) -> None:
        self.name, self._args, self._engine, self._function = name, args, engine, function

    def launch(self, words: Sequence[Any], stream: Stream) -> None:
        engine = self._engine
        *inputs, dst = (
            Memory(arg, engine, engine.at(word, arg.nbytes)) if isinstance(arg, MemoryDesc) else word
            for arg, word in zip(self._args, words, strict=True)
        )
        # On whatever streams the function uses these, its work comes between the stages around it.
        buffers = [buffer_of(value) for value in (*inputs, dst) if isinstance(value, Memory)]
        engine.submit(lambda _: None, stream, (), buffers)
        self._function(*inputs, dst=dst, stream=stream)
        engine.submit(lambda _: None, stream, (), buffers)


def with_memory(name: str, args: Sequence[Any], engine: Backend, function: Callable[..., None]) -> Launcher:
    """Calls a user's function with a Memory for each tensor, and the value of each number."""
    return later(_UserLauncher, name, args, engine, function)


def custom_launcher(plan: Plan, stage: Stage, engine: Backend) -> Launcher:
    assert stage.custom is not None
    return with_memory("custom", [plan.args[arg] for arg in stage.args], engine, stage.custom)


def opaque(op: Operation, read: Sequence[int], engine: Backend, launcher: Launcher, label: str) -> Executable:
    """An operation as one stage that takes the operands `read`. None shares memory with its output."""
    args, count = tuple[Any, ...]((*op.operands, op.dst)), len(op.operands)
    in_place = frozenset([(count - 1, count)] * op.reads_dst)
    plan = Plan(args, count, 1, (Stage(0, label, (), (*read, count), 0),), in_place)
    return Executable(plan, engine, [launcher], label)

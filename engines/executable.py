"""Executables: plans whose stages are compiled, and which run on raw addresses.

A call gives an executable one **word** for each input and output of the plan: the address of a tensor, or a
number. The executable encodes the numbers, allocates the temporaries that pass between stages, copies any
input that an output would overwrite, and prints the line that TILEWISE_VERBOSE asks for.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..memory.desc import MemoryDesc, first_byte
from ..memory.errors import InvalidArguments, Unimplemented
from ..memory.overlap import intersecting_spans, share_memory
from ..memory.storage import Buffer
from ..memory.symbolic import call_on_replay
from ..primitives.descriptors.operations import Reorder
from ..primitives.planning.plan import Plan, ScalarArgument
from .backend import Backend
from .codegen.scalars import encoder
from .launcher import Launcher
from .streams import Event, Stream

VERBOSE = os.environ.get("TILEWISE_VERBOSE", "0") not in ("", "0")
Launch = Callable[[Sequence[Any], Stream], None]  # runs on some words, on a stream
TemporaryAllocator = Callable[[int, Stream], Buffer]  # as `Backend.temporary`
Span = tuple[int, int]  # the offsets from a tensor's word to its first byte, and to just past its last
StageEvents = list[tuple[Event, Event]]  # the start and the end of each stage that has been launched

_CACHE_LINE_BYTES = 64
_MAX_PRINTED_TENSORS = 4  # on each side of the verbose line


class WordOrder(NamedTuple):
    """A word order makes the words that a launch takes from those of a call.

    The encoded numbers are appended to the call's words, and the launch's are then picked from all of those:

    >>> WordOrder(scalars=((1, round),), picks=(2, 0, 3)).apply([4096, 7.2, 8192])
    [8192, 4096, 7]
    """

    scalars: tuple[tuple[int, Callable[[Any], int]], ...]  # a number's index, and what gives its bits
    picks: tuple[int, ...]

    def apply(self, words: Sequence[Any]) -> list[Any]:
        if self.scalars:
            words = [*words, *[encode(words[source]) for source, encode in self.scalars]]
        return [words[pick] for pick in self.picks]


class _ChainLink(NamedTuple):
    """One launch of a `Chain`. Arguments are numbered as in the plan."""

    launcher: Launcher
    args: tuple[int, ...]
    to_allocate: list[tuple[int, int]]  # each temporary that it is the first to use, with its bytes
    to_free: list[int]  # the temporaries that it is the last to use


class Chain(Launcher):
    """A chain launches several stages in turn. Each temporary lives from its first stage to its last.

    It takes a word for every argument of the plan, and fills in those of the temporaries itself.
    """

    def __init__(self, allocate: TemporaryAllocator, steps: Sequence[_ChainLink]) -> None:
        self._allocate = allocate
        self.links = steps

    def launch(self, words: Sequence[Any], stream: Stream, events: StageEvents | None = None) -> None:
        temporaries: dict[int, Buffer] = {}
        words = list(words)
        try:
            for launcher, args, to_allocate, to_free in self.links:
                for arg, nbytes in to_allocate:
                    temporaries[arg] = self._allocate(nbytes, stream)
                    words[arg] = temporaries[arg].address
                if events is not None:
                    start = stream.record()
                launcher.launch([words[arg] for arg in args], stream)
                if events is not None:
                    events.append((start, stream.record()))
                for arg in to_free:
                    del temporaries[arg]
        finally:
            temporaries.clear()  # They must be freed while the stream is sure to exist.


class Executable(NamedTuple):
    """An executable is a plan, with a launcher for each of its stages."""

    plan: Plan
    engine: Backend
    launchers: Sequence[Launcher]
    label: str  # names the call in the verbose line; if it is empty, no line is printed
    # Whether it may serve calls with other numbers, and be recorded as a recipe for other shapes. That is so
    # unless a user's code has seen its shapes and numbers.
    generalises: bool = True
    check: Launcher | None = None  # takes the inputs before any stage runs, and raises if they are invalid
    # A quicker form, which may refuse its inputs after it has written. It serves where the call allocates all
    # the results, since nobody sees those if it raises.
    for_new_results: Executable | None = None
    allocate: TemporaryAllocator | None = None  # gives the temporaries, if they are not to be the engine's

    @property
    def _allocator(self) -> TemporaryAllocator:
        return self.allocate or self.engine.temporary

    def _word_order(self, args: Sequence[int]) -> WordOrder:
        """Return the order that gives a word for each of these arguments of the plan."""
        word_count = self.plan.inputs + self.plan.outputs
        scalars: list[tuple[int, Callable[[Any], int]]] = []
        picks = []
        for arg in args:
            spec = self.plan.args[arg]
            if isinstance(spec, ScalarArgument):
                picks.append(word_count + len(scalars))
                scalars.append((spec.source, encoder(spec.dtype)))
            elif arg < word_count:
                picks.append(arg)
            else:  # Any word will do for a temporary, as the chain fills its address in.
                picks.append(0)
        return WordOrder(tuple(scalars), tuple(picks))

    def _links(self) -> list[_ChainLink]:
        """Return the check and the stages as the links of a chain, with the lifetime of each temporary."""
        plan = self.plan
        links = []
        if self.check:
            links.append(_ChainLink(self.check, tuple(range(plan.inputs)), [], []))
        for launcher, stage in zip(self.launchers, plan.stages, strict=True):
            links.append(_ChainLink(launcher, stage.args, [], []))
        last_user = {arg: link for link in links for arg in link.args if arg >= plan.inputs + plan.outputs}
        for link in links:
            for arg in link.args:
                desc = plan.args[arg]
                if isinstance(desc, MemoryDesc) and arg in last_user:  # the first use of a temporary
                    link.to_allocate.append((arg, desc.nbytes))
                    last_user.pop(arg).to_free.append(arg)
        return links

    def direct_launch(self) -> tuple[WordOrder, Launch]:
        """Return the quickest way to run on tensors that do not overlap: a launch, and its words' order."""
        links = self._links()
        if len(links) == 1 and not links[0].to_allocate:
            return self._word_order(links[0].args), call_on_replay(getattr, links[0].launcher, "launch")
        chain = call_on_replay(Chain, self._allocator, links)
        return self._word_order(range(len(self.plan.args))), call_on_replay(getattr, chain, "launch")

    def spans(self) -> tuple[Span, ...]:
        """Return the span of each input and output. That of a number is empty."""
        args = self.plan.args[: self.plan.inputs + self.plan.outputs]
        return tuple((first_byte(arg), arg.nbytes) if isinstance(arg, MemoryDesc) else (0, 0) for arg in args)

    def _overwritten_inputs(self, words: Sequence[Any], spans: Sequence[Span]) -> dict[int, Span]:
        """Return the span of each input that an output would overwrite before it is read, by its index."""
        args: Any = self.plan.args
        overwritten = {}
        for source, target in intersecting_spans(words, spans, self.plan.inputs, self.plan.in_place):
            if source in overwritten:
                continue
            if share_memory(args[source], words[source], args[target], words[target]):
                if source >= self.plan.inputs:
                    raise InvalidArguments("two outputs overlap each other")
                overwritten[source] = spans[source]
        return overwritten

    def bind(
        self, words: Sequence[Any], spans: Sequence[Span] = (), events: StageEvents | None = None
    ) -> Callable[[Stream], None]:
        """Return a function that runs on these words, given a stream.

        With `spans`, the tensors may overlap, and each run first copies the inputs that it would overwrite.
        With `events`, each run appends a pair of events for the check, if there is one, and for each stage.
        """
        overwritten = self._overwritten_inputs(words, spans)
        links = self._links()
        if len(links) == 1 and not (links[0].to_allocate or overwritten or VERBOSE) and events is None:
            return links[0].launcher.bind(self._word_order(links[0].args).apply(words))
        plan_words = self._word_order(range(len(self.plan.args))).apply(words)

        def run(stream: Stream) -> None:
            if VERBOSE:
                stream.synchronize()
            started = time.perf_counter()
            run_words = list(plan_words)
            copies = []  # They are kept until every stage has been launched.
            for source, (first, end) in overwritten.items():
                # The copy leaves out only whole cache lines, so that it is aligned as the original is.
                skipped = first - first % _CACHE_LINE_BYTES
                copies.append(self.engine.temporary(end - skipped, stream))
                run_words[source] = copies[-1].address - skipped
                copy_bytes = _byte_copy(self.engine, end - first)
                copy_bytes([words[source] + first, run_words[source] + first], stream)
            Chain(self._allocator, links).launch(run_words, stream, events)
            if VERBOSE and self.label:
                stream.synchronize()
                args, inputs = self.plan.args[: len(words)], self.plan.inputs
                names = "+".join(dict.fromkeys(launcher.name for launcher in self.launchers))
                seconds = time.perf_counter() - started
                print_verbose_line(self.label, args[:inputs], args[inputs:], names, seconds)

        return run


def print_verbose_line(
    label: str, inputs: Sequence[object], outputs: Sequence[object], implementation: str, seconds: float
) -> None:
    """Print the line that TILEWISE_VERBOSE asks for. Of the inputs and outputs, it shows the descriptors."""

    def listing(args: Sequence[object]) -> str:
        descs = [arg for arg in args if isinstance(arg, MemoryDesc)]
        text = " ".join(map(repr, descs[:_MAX_PRINTED_TENSORS]))
        if len(descs) > _MAX_PRINTED_TENSORS:
            text += f" and {len(descs) - _MAX_PRINTED_TENSORS} more"
        return text

    fields = (label, f"{listing(inputs)} -> {listing(outputs)}", implementation, f"{seconds * 1e3:.4f} ms")
    print("tilewise", *fields, sep=" | ", file=sys.stderr)


def _launch_directly(order: WordOrder, launch: Launch, words: Sequence[Any], stream: Stream) -> None:
    launch(order.apply(words), stream)


def _launch_verbosely(executable: Executable, words: Sequence[Any], stream: Stream) -> None:
    executable.bind(words)(stream)


def as_launch(executable: Executable) -> Launch:
    """Return a function that runs an executable on a call's words, whose tensors must not overlap."""
    if VERBOSE:
        return call_on_replay(functools.partial, _launch_verbosely, executable)
    return call_on_replay(functools.partial, _launch_directly, *executable.direct_launch())


@functools.lru_cache(maxsize=64)
def _byte_copy(engine: Backend, nbytes: int) -> Launch:
    """Return a launch that copies bytes from its first word to its second, by no user's implementation."""

    def through_host(words: Sequence[int], stream: Stream) -> None:
        source, target = (engine.at(address, nbytes) for address in words)
        engine.upload(target, engine.download(source, nbytes, stream), stream)

    try:
        return as_launch(engine.generate(Reorder(MemoryDesc((nbytes,), "u8")).plan, "copy of an input"))
    except Unimplemented:
        return through_host

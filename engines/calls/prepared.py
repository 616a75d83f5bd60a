"""Prepared calls. One is worked out for a family and a geometry, so that running it only reads addresses.

Running a prepared call chooses the stream, allocates the results, tests whether an output overlaps an input,
and launches. A shortcut does the same steps in generated code, and reads the attributes of these classes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...memory.adapters.adapter import Adapter, Allocator
from ...memory.arrays import MEMORY
from ...memory.desc import MemoryDesc, is_strided, origin
from ...memory.overlap import intersecting_spans
from ...memory.storage import Buffer, Memory
from ...memory.symbolic import call_on_replay, lazily
from ..backend import Backend
from ..executable import VERBOSE, Executable, Launch, Span, StageEvents, WordOrder
from ..streams import Stream
from .arguments import Arguments
from .cache import Entry

Lender = tuple[Adapter, Any]  # the adapter of the library that owns an array's memory, and the array's holder


class CallForm(NamedTuple):
    """The part of a prepared call that holds no extent or stride. A shortcut is written for one form."""

    engine: Backend
    adapters: tuple[Adapter | None, ...]  # of each value, with None for a number
    first_array: int  # the index of the value whose library and device the results take
    # Whether all the arrays are of one library, which keeps their memory safe on its own current stream.
    library_ordered: bool
    word_order: WordOrder
    in_place: frozenset[tuple[int, int]]  # the (input, output) pairs that may have the same address
    has_shifts: bool  # whether any array has a negative stride; see `PreparedCall.shifts`
    result_count: int  # how many results the call allocates
    library_allocates: bool  # whether all of those come from the allocator of the first array's library
    host_stream: Stream  # the stream to use if the engine is not asynchronous


class PreparedCall(Entry):
    """A call that is planned and compiled for one family and one geometry.

    Attributes:
        launch: runs the kernels on words that are in `form.word_order` and do not overlap.
        results: for each result to allocate, a library's allocator, or else the descriptor of a `Memory`.
        shifts: for each value, the bytes from its lowest address up to its element 0. Kernels take the
            lowest address. This is empty unless `form.has_shifts`.
        spans: the span of each value. This is empty if there is no `out`, and no adapter checks spans.
    """

    def __init__(
        self,
        form: CallForm,
        launch: Launch,
        results: Sequence[Allocator | MemoryDesc],
        shifts: Sequence[int],
        spans: Sequence[Span],
        get_executable: Callable[[], Executable],
    ) -> None:
        self.form = form
        self.launch = launch
        self.results = results
        self.shifts = shifts
        self.spans = spans
        self._get_executable = get_executable

    def executable(self) -> Executable:
        """Return the call's executable. A recipe leaves that to be made here, as most calls never need it."""
        executable = self._get_executable()
        self._get_executable = lazily(executable)
        return executable

    def words(self, arguments: Arguments) -> list[Any]:
        """Return the word of each value, with each address shifted down to the array's lowest byte.

        The list is new, as a call adds its results to it, and may be tried again after it raises.
        """
        if not self.shifts:
            return list(arguments.words)
        return [
            word - shift if shift else word for word, shift in zip(arguments.words, self.shifts, strict=True)
        ]

    def _lenders(self, arguments: Arguments) -> list[Lender]:
        """Return the lender of each array whose memory is a library's, even if a `Memory` has borrowed it."""
        lenders = []
        for adapter, holder in zip(self.form.adapters, arguments.holders):  # noqa: B905
            if adapter is MEMORY:
                if holder.adapter:
                    lenders.append((holder.adapter, holder.owner))
            elif adapter:
                lenders.append((adapter, holder))
        return lenders

    def __call__(
        self, arguments: Arguments, stream: Any = None, events: StageEvents | None = None
    ) -> Sequence[Any]:
        """Run the call. Return the arrays of `out`, and then the results that it has allocated.

        For `events`, see `Executable.bind`. The steps are written out here, to save calls on small tensors.
        """
        form = self.form
        engine = form.engine
        adapter: Any = form.adapters[form.first_array]
        inputs = arguments.operand_count
        if engine.asynchronous:
            engine.raise_reported()

        # Choose the stream.
        stream_is_given = stream is not None
        other_streams: Sequence[Stream] = ()
        if stream_is_given:
            stream = engine.as_stream(stream)
        elif not engine.asynchronous:
            stream = form.host_stream
        elif form.library_ordered:
            stream = engine.stream_of(adapter)
        else:
            stream, *other_streams = engine.current_streams(self._lenders(arguments))

        # The engine must track the arrays' use, unless their library keeps them safe on that very stream.
        tracked = arguments.holders if stream_is_given or not form.library_ordered else []
        writes = tracked[inputs:]

        # Allocate the results.
        words = self.words(arguments)
        results: list[Any] = []
        for maker in self.results:
            if isinstance(maker, MemoryDesc):
                buffer = engine.allocate(maker.nbytes, stream)
                writes.append(buffer)
                result, address = Memory(maker, engine, buffer), buffer.address
            else:
                result, address = maker()
                if stream_is_given and engine.asynchronous:
                    # The library's allocator takes the result to be in use on the library's current stream.
                    stream.follow(engine.stream_of(adapter).mark())
                    writes.append(adapter.retain(result))
            results.append(result)
            words.append(address)

        # Launch. Only the executable can print, record events, and copy an input that an output overlaps.
        outs = arguments.values[inputs:]
        if (
            VERBOSE
            or events is not None
            or (outs and any(intersecting_spans(words, self.spans, inputs, form.in_place)))
        ):
            work = self.executable().bind(words, self.spans if outs else (), events)
        else:
            work = functools.partial(self.launch, form.word_order.apply(words))
        if engine.asynchronous and (tracked or writes):
            engine.submit(work, stream, tracked[:inputs], writes, other_streams)
        else:
            work(stream)

        # A library that has no allocator adopts the engine's memory, where it can describe the layout.
        if not form.library_allocates and adapter is not MEMORY:
            for index, maker in enumerate(self.results):
                if isinstance(maker, MemoryDesc) and is_strided(maker):
                    results[index] = adapter.adopt(results[index], arguments.values[form.first_array])
        return (*outs, *results) if outs else results

    def bind(self, arguments: Arguments, stream: object = None) -> Callable[[], None]:
        """Return a function that runs the call on these very arrays, which it keeps alive.

        Every result must be among the arguments, as the function allocates none.
        """
        engine = self.form.engine
        owners = arguments.retain()
        lenders = self._lenders(arguments)
        run = self.executable().bind(self.words(arguments), self.spans)
        verify = _lease_verifier(lenders)
        # All that the call touches lives as long as this empty buffer, which tracks the streams it ran on.
        keep_alive = engine.at(0, 0)
        keep_alive.owner = owners, arguments.values, run
        given_stream = None if stream is None else engine.as_stream(stream)
        if not engine.asynchronous:
            host_stream = self.form.host_stream if given_stream is None else given_stream
            return _bind_on_host(run, host_stream, verify, keep_alive)
        reads = _buffers_among([keep_alive, *arguments.holders[: arguments.operand_count]])
        writes = _buffers_among(arguments.holders[arguments.operand_count :])
        return _bind_on_device(engine, run, given_stream, verify, lenders, reads, writes)


def _buffers_among(holders: Sequence[object]) -> list[Buffer]:
    return [holder for holder in holders if isinstance(holder, Buffer)]


def _lease_verifier(lenders: Sequence[Lender]) -> Callable[[], None] | None:
    """Return a function that raises if a lent address has gone bad, or None if none of them can."""
    leases = [(adapter, lease) for adapter, holder in lenders if (lease := adapter.lease(holder))]
    if not leases:
        return None
    adapter, _ = leases[0]
    return functools.partial(adapter.verify, [lease for _, lease in leases])


def _bind_on_host(
    run: Callable[[Stream], None], stream: Stream, verify: Callable[[], None] | None, keep_alive: Buffer
) -> Callable[[], None]:
    """Return the bound call for an engine whose work has ended when `run` returns."""
    bound: Callable[[], None]
    if verify is None:
        bound = functools.partial(run, stream)
    else:

        def bound() -> None:
            verify()
            run(stream)

    vars(bound)["keep_alive"] = keep_alive
    return bound


def _bind_on_device(
    engine: Backend,
    run: Callable[[Stream], None],
    given_stream: Stream | None,
    verify: Callable[[], None] | None,
    lenders: Sequence[Lender],
    reads: Sequence[Buffer],
    writes: Sequence[Buffer],
) -> Callable[[], None]:
    """Return the bound call for an asynchronous engine. Unless a stream is given, each run chooses one."""
    usages = [buffer.usage for buffer in (*reads, *writes)]
    adapters = list({adapter for adapter, _ in lenders})
    sole_adapter = adapters[0] if len(adapters) == 1 and adapters[0].stream_ordered else None
    reports = engine.reports

    def bound() -> None:
        if reports.flag[0]:
            reports.raise_any()
        if verify is not None:
            verify()
        other_streams: Sequence[Stream] = ()
        if given_stream is not None:
            stream = given_stream
        elif sole_adapter is not None:
            stream = engine.stream_of(sole_adapter)
        else:
            stream, *other_streams = engine.current_streams(lenders)
        # `submit` can be skipped if all the pending work on every buffer is on this stream.
        handle = stream.handle
        for usage in usages:
            if other_streams or usage.sole_stream != handle:
                return engine.submit(run, stream, reads, writes, other_streams)
        return run(stream)

    return bound


def prepare_call(
    arguments: Arguments,
    terms: Sequence[Any],
    devices: Sequence[Any],
    executable: Executable,
    forms: dict[CallForm, CallForm],
) -> PreparedCall:
    """Return the prepared call that runs an executable on arguments like these.

    `forms` interns the forms of a family, so that a shortcut can compare them by identity.
    """
    has_outs = len(terms) > arguments.operand_count
    if executable.for_new_results and not has_outs:
        executable = executable.for_new_results
    plan, engine = executable.plan, executable.engine
    adapters = tuple(adapter for adapter, _, _ in arguments.kinds)
    first_array = next(index for index, adapter in enumerate(adapters) if adapter)
    result_adapter = adapters[first_array]
    result_descs = list[Any](plan.args[len(terms) : plan.inputs + plan.outputs])
    allocators = [
        engine.allocator(result_adapter, desc, devices[first_array]) if is_strided(desc) else None
        for desc in result_descs
    ]
    shifts = tuple(
        0 if adapter in (None, MEMORY) else origin(term)
        for adapter, term in zip(adapters, terms, strict=True)
    )
    word_order, launch = executable.direct_launch()
    form = CallForm(
        engine=engine,
        adapters=adapters,
        first_array=first_array,
        library_ordered=len(set(filter(None, adapters))) == 1 and result_adapter.stream_ordered,
        word_order=word_order,
        in_place=plan.in_place,
        has_shifts=any(shifts),
        result_count=len(result_descs),
        library_allocates=all(allocators),
        host_stream=engine.stream_for(adapters),
    )
    needs_spans = has_outs or any(adapter and adapter.inline_after for adapter in adapters)
    return call_on_replay(
        PreparedCall,
        forms.setdefault(form, form),
        launch,
        tuple(allocator or desc for allocator, desc in zip(allocators, result_descs, strict=True)),
        shifts if form.has_shifts else (),
        executable.spans()[: len(terms)] if needs_spans else (),
        lazily(executable),
    )

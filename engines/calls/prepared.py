"""A call that is worked out for one signature, so that running it only reads addresses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...memory.adapters.adapter import Adapter, Allocator
from ...memory.arrays import MEMORY
from ...memory.desc import MemoryDesc, is_strided, origin
from ...memory.overlap import meeting
from ...memory.storage import Buffer, Memory
from ...memory.symbolic import later, lazily
from ..backend import Backend
from ..executable import VERBOSE, Executable, Launch, Order
from ..streams import Stream
from .arguments import Arguments
from .cache import Entry


class CallForm(NamedTuple):
    """What a prepared call has in common with those on other shapes."""

    engine: Backend
    adapters: tuple[Adapter | None, ...]  # of each value
    first: int  # the first array, of whose kind the results are
    self_ordered: bool  # the arrays are all of one library, which keeps them safe on its own stream
    order: Order
    in_place: frozenset[tuple[int, int]]
    shifted: bool
    results: int  # how many it allocates
    allocates: bool  # they all come from that library's allocator
    stream: Stream  # of an engine that is not asynchronous


class PreparedCall(Entry):
    def __init__(
        self,
        form: CallForm,
        launch: Launch,
        results: Sequence[Allocator | MemoryDesc],
        shifts: Sequence[int],  # from each array's element 0 down to its lowest byte, if any runs backwards
        spans: Sequence[tuple[int, int]],
        executable: Callable[[], Executable],
    ) -> None:
        self.form, self.launch, self.results = form, launch, results
        self.shifts, self.spans, self._executable = shifts, spans, executable

    def executable(self) -> Executable:
        """A replay leaves it to be made when it is first needed."""
        found = self._executable()
        self._executable = lazily(found)
        return found

    def _words(self, arguments: Arguments) -> list[Any]:
        """Return a new list, as a call adds its results to it, and may be tried again after it raises."""
        if not self.shifts:
            return list(arguments.words)
        return [
            word - shift if shift else word for word, shift in zip(arguments.words, self.shifts, strict=True)
        ]

    def _lenders(self, arguments: Arguments) -> list[tuple[Adapter, Any]]:
        """The library and the holder of each operand that belongs to one."""
        return [
            (holder.adapter, holder.owner) if adapter is MEMORY else (adapter, holder)
            for adapter, holder in zip(self.form.adapters, arguments.holders)  # noqa: B905
            if adapter and (adapter is not MEMORY or holder.adapter)
        ]

    def __call__(
        self, arguments: Arguments, stream: Any = None, events: list[Any] | None = None
    ) -> Sequence[Any]:
        """Run, and give the results."""
        engine, adapters, first, self_ordered, order, in_place, _, _, allocates, usual = self.form
        adapter: Any = adapters[first]
        given = stream is not None
        others: Sequence[Stream] = ()
        if engine.asynchronous:
            engine.raise_reported()
        if given:
            stream = engine.as_stream(stream)
        elif not engine.asynchronous:
            stream = usual
        else:
            stream, *others = (
                [engine.stream_of(adapter)]
                if self_ordered
                else engine.current_streams(self._lenders(arguments))
            )
        words, inputs = self._words(arguments), arguments.inputs
        holders = arguments.holders if given or not self_ordered else []
        results: list[Any] = []
        writes = holders[inputs:]
        for each in self.results:
            if isinstance(each, MemoryDesc):
                writes.append(buffer := engine.allocate(each.nbytes, stream))
                result, address = Memory(each, engine, buffer), buffer.address
            else:
                result, address = each()
                if given and engine.asynchronous:  # its allocator takes it to be in use on the current stream
                    stream.follow(engine.stream_of(adapter).mark())
                    writes.append(adapter.retain(result))
            results.append(result)
            words.append(address)
        outs = arguments.values[inputs:]
        if VERBOSE or events is not None or (outs and any(meeting(words, self.spans, inputs, in_place))):
            work = self.executable().bind(words, self.spans if outs else (), events)
        else:
            work = functools.partial(self.launch, order.apply(words))
        if engine.asynchronous and (holders or writes):
            engine.submit(work, stream, holders[:inputs], writes, others)
        else:
            work(stream)
        for index, each in enumerate(() if allocates or adapter is MEMORY else self.results):
            if isinstance(each, MemoryDesc) and is_strided(each):
                results[index] = adapter.adopt(results[index], arguments.values[first])
        return (*outs, *results) if outs else results

    def bind(self, arguments: Arguments, stream: Any = None) -> Callable[[], None]:
        engine, kept, lenders = self.form.engine, arguments.retained(), self._lenders(arguments)
        run: Any = self.executable().bind(self._words(arguments), self.spans)
        leases = [(adapter, lease) for adapter, holder in lenders if (lease := adapter.lease(holder))]
        verify: Any = (
            functools.partial(leases[0][0].verify, [lease for _, lease in leases]) if leases else None
        )
        # Whatever the call touches lives as long as this buffer, which notes the streams that it ran on.
        held = engine.at(0, 0)
        held.owner = kept, arguments.values, run
        chosen = (
            engine.as_stream(stream)
            if stream is not None
            else None
            if engine.asynchronous
            else self.form.stream
        )
        if not engine.asynchronous:
            bound = functools.partial(run, chosen) if verify is None else lambda: verify() or run(chosen)
            vars(bound)["held"] = held
            return bound
        inputs, outputs = arguments.holders[: arguments.inputs], arguments.holders[arguments.inputs :]
        reads, writes = (
            [each for each in part if isinstance(each, Buffer)] for part in ([held, *inputs], outputs)
        )
        usages = [buffer.usage for buffer in (*reads, *writes)]
        only = (
            lenders[0][0]
            if len({adapter for adapter, _ in lenders}) == 1 and lenders[0][0].stream_ordered
            else None
        )

        reports = engine.reports

        def call() -> None:
            if reports.flag[0]:
                reports.raise_any()
            if verify is not None:
                verify()
            others: Sequence[Stream] = ()
            if chosen is not None:
                stream = chosen
            elif only is not None:
                stream = engine.stream_of(only)
            else:
                stream, *others = engine.current_streams(lenders)
            handle = stream.handle
            for usage in usages:
                if others or usage.sole != handle:
                    return engine.submit(run, stream, reads, writes, others)
            return run(stream)

        return call


def prepare(
    arguments: Arguments,
    terms: Sequence[Any],
    devices: Sequence[Any],
    executable: Executable,
    forms: dict[CallForm, CallForm],
) -> PreparedCall:
    """`forms` makes those that are equal one object."""
    if executable.for_new_results and len(terms) == arguments.inputs:
        executable = executable.for_new_results
    plan, adapters = executable.plan, tuple(adapter for adapter, *_ in arguments.kinds)
    first = next(index for index, adapter in enumerate(adapters) if adapter)
    adapter, descs = adapters[first], list[Any](plan.args[len(terms) : plan.inputs + plan.outputs])
    allocators = [
        executable.engine.allocator(adapter, desc, devices[first]) if is_strided(desc) else None
        for desc in descs
    ]
    shifts = tuple(
        0 if each in (None, MEMORY) else origin(term) for each, term in zip(adapters, terms, strict=True)
    )
    self_ordered = len(set(filter(None, adapters))) == 1 and adapter.stream_ordered
    order, launch = executable.launch()
    form = CallForm(
        executable.engine,
        adapters,
        first,
        self_ordered,
        order,
        plan.in_place,
        any(shifts),
        len(descs),
        all(allocators),
        executable.engine.stream_for(adapters),
    )
    watched = len(terms) > arguments.inputs or any(each and each.inline_after for each in adapters)
    return later(
        PreparedCall,
        forms.setdefault(form, form),
        launch,
        tuple(allocator or desc for allocator, desc in zip(allocators, descs, strict=True)),
        shifts if form.shifted else (),
        executable.spans()[: len(terms)] if watched else (),
        lazily(executable),
    )

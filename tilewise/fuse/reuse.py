"""Decides whether an earlier trace of a fused function may serve a call.

A trace holds the numbers and arrays that the function captured. So traces are kept only while a `Watch` can
show that nothing which the function can reach has changed. Otherwise the function is traced again. That is
much quicker than planning, and the new trace takes over the old one's plans if it has the same operations.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from ..engines.calls.arguments import Arguments
from ..engines.calls.cache import Cache, Entry
from ..engines.calls.shortcut import Shortcuts
from ..graphs.runnable import Runnable
from ..graphs.trace import Trace
from .surroundings import Watch

# The most that a function's traces may hold in arrays that it made itself, such as a window for each length.
MAX_TABLE_BYTES = 64 << 20


class Traced(Entry):
    """One finished trace."""

    def __init__(self, trace: Trace, single: bool) -> None:
        self.graph = trace.snapshot(None)
        self.single = single  # whether the function returned one value, and not a tuple
        self.any_shape = not trace.saw_shapes
        self.kept = False  # whether it may serve a later call
        self.weight = self.graph.site.size


class _Planned(Entry):
    """The plans of a trace, without the values that it captured."""

    def __init__(self, graph: Runnable) -> None:
        self.structure, self.site = graph.structure, graph.site
        self.weight = graph.site.size


class Traces:
    """The traces of one function that were made under one watch, and the shortcuts to them."""

    def __init__(self, name: str, watch: Watch | None = None, earlier: Traces | None = None) -> None:
        self.watch = watch  # None until the function is first called
        self.shortcuts = Shortcuts(lambda _: name)
        self.nested_shortcuts = Shortcuts()  # for calls whose arguments had to be flattened
        self.by_shape = False  # whether some trace serves only the shapes that it was made for
        self._known = Cache[Traced]()
        self._planned: Cache[_Planned] = earlier._planned if earlier else Cache()
        self._table_bytes = 0

    def are_current(self) -> bool:
        """Return whether these traces may still be used and added to."""
        return self.watch is not None and self._table_bytes <= MAX_TABLE_BYTES and self.watch.unchanged()

    def find(self, signature: Hashable, arguments: Arguments) -> Traced | None:
        return self._known.get((signature, *arguments.geometry)) or self._known.get(signature)

    def add(self, signature: Hashable, arguments: Arguments, trace: Trace, single: bool) -> Traced:
        """Finish a trace, and keep it if the watch can vouch for everything that it captured."""
        assert self.watch is not None
        traced = Traced(trace, single)
        key = signature if traced.any_shape else (signature, *arguments.geometry)
        traced.graph.site.serves_new_shapes = traced.any_shape
        planned = self._planned.get(key)
        if planned is not None and planned.structure == traced.graph.structure:
            traced.graph.site = planned.site
        else:
            self._planned.add(key, _Planned(traced.graph))

        constants: list[Any] = [feed.value for feed in trace.feeds.values() if feed and not feed.function]
        traced.kept = self.watch.covers(constants)
        if traced.kept:
            self.by_shape |= not traced.any_shape
            tables = [value for value in constants if not self.watch.has_seen(value)]
            if self._known.entries:  # the first trace is kept whatever its size, or it would never be used
                self._table_bytes += sum(getattr(table, "nbytes", 0) for table in tables)
            self._known.add(key, traced)
        return traced

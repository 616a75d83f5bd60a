"""Decides whether an earlier trace of a fused function may serve a call, and runs it.

A trace holds the numbers and arrays that the function captured. So traces are kept only while a `Watch` can
show that nothing which the function can reach has changed. Otherwise the function is traced again. That is
much quicker than planning, and the new trace takes over the old one's plans if it has the same operations.

A call's **signature** is its options, its nesting, and the library, type and rank of each operand. One trace
serves all calls of a signature, unless the function read a shape. Then it serves one geometry only.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ..engines.calls.arguments import Arguments, with_implicit_operands
from ..engines.calls.cache import QUEUE_LENGTH, Cache, Entry
from ..engines.calls.shortcut import Shortcuts
from ..graphs.autograd import DifferentiableGraph, run_recorded
from ..graphs.trace import Trace
from .watch import Watch

# The most that a function's traces may hold in arrays that it made itself, such as a window for each length.
MAX_TABLE_BYTES = 64 << 20


class FinishedTrace(Entry):
    """A finished trace is a graph that is ready to run, with what is known of the calls that it can serve."""

    def __init__(self, trace: Trace, is_single: bool) -> None:
        self.graph = trace.snapshot(None)
        self.differentiable = DifferentiableGraph(trace, self.graph)
        self.is_single = is_single  # whether the function returned one value, and not a tuple
        self.serves_any_shape = not trace.saw_shapes
        self.is_reusable = False  # whether it may serve a later call
        self.weight = self.graph.site.node_count

    def run_in_autograd(self, leaves: Sequence[Any]) -> Any:
        """Run the graph, and record it in PyTorch's autograd. Return None if that cannot be done."""
        if self.graph.updates:
            return None
        operands = with_implicit_operands(leaves, self.graph.feeds)
        return self.as_returned(run_recorded(self.differentiable, operands))

    def as_returned(self, outputs: Sequence[Any]) -> Any:
        """Return the graph's outputs in the form in which the function returned its values."""
        results = self.graph.with_holes(outputs)
        return results[0] if self.is_single else tuple(results)


class _TracePlans(Entry):
    """The plans of a trace lie in its call site. This entry keeps them without the captured values."""

    def __init__(self, finished: FinishedTrace) -> None:
        graph, self.differentiable = finished.graph, finished.differentiable
        self.structure, self.sizes = graph.structure, graph.sizes
        self.site = graph.site
        self.weight = graph.site.node_count


class TraceCache:
    """A trace cache has the traces of one function that were made under one watch, and shortcuts to them.

    When the watch sees a change, a new cache replaces this one, and inherits only its plans.
    """

    def __init__(self, name: str, watch: Watch | None = None, earlier: TraceCache | None = None) -> None:
        self.watch = watch  # None until the function is first called
        self.shortcuts = Shortcuts(lambda _: name)
        self.nested_shortcuts = Shortcuts()  # for calls whose arguments had to be flattened
        # The latest trace that writes an argument, for each form of call. Each has its own shortcuts.
        self.writers: dict[Hashable, FinishedTrace] = {}
        self.depends_on_shapes = False  # whether some trace serves only the shapes that it was made for
        self._traces = Cache[FinishedTrace]()
        self._plans: Cache[_TracePlans] = earlier._plans if earlier else Cache()
        self._table_bytes = 0

    def is_current(self) -> bool:
        """Return whether these traces may still be used and added to."""
        return self.watch is not None and self._table_bytes <= MAX_TABLE_BYTES and self.watch.unchanged()

    def shortcut_head(self, options: Hashable, leaves: Sequence[Any]) -> Hashable:
        """Return the key of a call's shortcuts. It includes a shape if each shape has its own trace."""
        try:
            return (options, leaves[0].shape) if self.depends_on_shapes else options
        except (AttributeError, IndexError, RuntimeError):  # There is no first operand that has a shape.
            return options

    def _writer_key(self, call_form: Hashable, leaves: Sequence[Any]) -> Hashable:
        attribute = "shape" if self.depends_on_shapes else "ndim"
        return call_form, *[(getattr(leaf, "dtype", 0), getattr(leaf, attribute, 0)) for leaf in leaves]

    def find_writer(self, call_form: Hashable, leaves: Sequence[Any]) -> FinishedTrace | None:
        """Return the trace whose shortcuts may serve a call that writes an argument, if there is one."""
        try:
            return self.writers.get(self._writer_key(call_form, leaves))
        except (TypeError, RuntimeError):  # The general path will say what is wrong.
            return None

    def _add_writer(self, call_form: Hashable, leaves: Sequence[Any], finished: FinishedTrace) -> None:
        if len(self.writers) >= QUEUE_LENGTH:
            self.writers.clear()
        self.writers[self._writer_key(call_form, leaves)] = finished

    def find(self, signature: Hashable, arguments: Arguments) -> FinishedTrace | None:
        """Return the trace for exactly these shapes and strides, or else one for any, or else None."""
        return self._traces.get((signature, *arguments.geometry)) or self._traces.get(signature)

    def add(self, signature: Hashable, arguments: Arguments, trace: Trace, is_single: bool) -> FinishedTrace:
        """Finish a trace, and keep it if the watch can vouch for everything that it captured."""
        assert self.watch is not None
        finished = FinishedTrace(trace, is_single)
        key = signature if finished.serves_any_shape else (signature, *arguments.geometry)
        graph, plans = finished.graph, self._plans.get(key)
        if plans is not None and (plans.structure, plans.sizes) == (graph.structure, graph.sizes):
            graph.site, finished.differentiable = plans.site, plans.differentiable
        else:
            self._plans.add(key, _TracePlans(finished))
            if not finished.serves_any_shape:
                graph.site.serves_new_shapes = False
                self._share_recipes(signature, finished)

        constants = [feed.value for feed in trace.feeds.values() if feed and not feed.function]
        finished.is_reusable = self.watch.vouches_for(constants)
        if finished.is_reusable:
            self.depends_on_shapes |= not finished.serves_any_shape
            tables = [value for value in constants if not self.watch.has_seen(value)]
            if self._traces.entries:  # The first trace is kept whatever its size, or it would never be used.
                self._table_bytes += sum(getattr(table, "nbytes", 0) for table in tables)
            self._traces.add(key, finished)
        return finished

    def _share_recipes(self, signature: Hashable, finished: FinishedTrace) -> None:
        """Give a graph for one geometry the recipes of the earlier ones that differ only in their sizes."""
        graph = finished.graph
        key = signature, tuple(graph.flow.sources)
        first = self._plans.get(key)
        if first is None or first.structure != graph.structure:
            first = self._plans.add(key, _TracePlans(finished))
        graph.site.share_recipes(first.site, graph.sizes)

    def run(
        self,
        finished: FinishedTrace,
        arguments: Arguments,
        outs: Sequence[object],
        shortcuts: Shortcuts,
        options: Hashable,
        call_form: Hashable,
    ) -> Any:
        """Run a trace, and if it is reusable leave a shortcut to it in `shortcuts`, under `options`."""
        graph = finished.graph
        leaves = arguments.values[: arguments.operand_count]
        graph.checked_outs(outs)
        if len(leaves) < len(graph.feeds) or graph.updates:  # Inspect what is captured or written too.
            arguments = graph.inspect(None, leaves, outs)
        if graph.updates:
            if finished.is_reusable:
                self._add_writer(call_form, leaves, finished)
            return finished.as_returned(graph.prepare(None, arguments)(arguments))
        # A shortcut returns a lone result by itself, so it cannot serve a function that returns a 1-tuple.
        gets_shortcut = finished.is_reusable and (finished.is_single or graph.result_count > 1)
        head = self.shortcut_head(options, leaves)
        prepared = graph.prepare_for(shortcuts if gets_shortcut else None, head, None, arguments)
        return finished.as_returned(prepared(arguments))

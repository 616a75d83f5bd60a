"""Runs a finished region if its graph pays for the call's shapes, and assigns the results."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from ...engines.calls.cache import QUEUE_LENGTH, Cache, Entry
from ...graphs.trace import Trace
from ...memory.desc import MemoryDesc
from ...memory.errors import IntegerOverflow, InvalidArguments, Unimplemented
from ..python.steps import is_temporary
from .cupy import RealArray
from .epilogue import Epilogue
from .errstate import is_quiet
from .gains import kernels_pay
from .prologue import RegionInputs
from .spellings import get_shape
from .tracer import Tracer
from .trees import make_list, make_tuple

if TYPE_CHECKING:
    from ...engines.cpu.queue import CallQueue, QueuedCall

Extents = tuple[int, ...]
NOT_QUICKER = "a kernel would not be quicker"
_NOT_QUIET = "np.errstate asks for more than a warning"
_MIN_LAZY_WORK = 2  # operations on Dask's arrays, below which there is nothing to fuse
_VERDICTS_COMPARED = 8  # the latest of each verdict by the cost model, with which new shapes are compared


class FrameState(Protocol):
    """This is what a region reads and assigns of a `frames.TwinFrame`."""

    variables: Any  # a function whose closure has a cell for each variable
    temporaries: dict[str, object]


class _RegionGraph(Entry):
    """Regions that differ only in where they find their operands share one graph, and so its plans."""

    def __init__(self, trace: Trace, updates: dict[int, int]) -> None:
        self.runnable = trace.snapshot(None, updates)
        self.weight = self.runnable.site.node_count

    def run(self, operands: Sequence[object], outs: Sequence[RealArray]) -> Sequence[RealArray]:
        """Return all the outputs, of which the first are written into `outs`."""
        runnable = self.runnable
        results = runnable.run(operands, outs)
        return results if runnable.result_count > 1 else (results,)

    def prepare_for(
        self, queue: CallQueue, operands: Sequence[object], outs: Sequence[RealArray]
    ) -> QueuedCall:
        """Return the outputs, not yet written, and the function that adds their kernels to a queue."""
        arguments = self.runnable.inspect(None, operands, outs)
        return queue.prepare(self.runnable.prepare(None, arguments), arguments)


class _NoGraph:
    """This serves for the graph of a region with no kernel, as one whose work is all on Dask's arrays."""

    def prepare_for(
        self, queue: CallQueue, operands: Sequence[object], outs: Sequence[RealArray]
    ) -> QueuedCall:
        return (), tuple  # There is nothing to queue, and `tuple()` is a built-in that does nothing.

    def run(self, operands: Sequence[object], outs: Sequence[RealArray]) -> Sequence[RealArray]:
        return ()


_graphs = Cache[_RegionGraph]()


def _finish_graph(tracer: Tracer, epilogue: Epilogue) -> _RegionGraph:
    """Mark the outputs of a tracer's graph, and return the shared graph that equals it."""
    trace, flow = tracer.trace, tracer.trace.flow
    for symbol, layout in epilogue.outputs:
        trace.output(symbol, None, layout)
    written = [tracer.operands.symbols[storage.source].node for storage in epilogue.written if storage.source]
    input_of_output = {output: list(flow.inputs).index(node) for output, node in enumerate(written)}
    input_types = [(flow.infos[node].dtype, flow.infos[node].is_scalar) for node in flow.inputs]
    key = *flow.nodes, *flow.sources, *input_types, *trace.feeds.values(), *trace.outputs, *written
    return _graphs.get(key) or _graphs.add(key, _RegionGraph(trace, input_of_output))


class _Verdicts:
    """Remembers whether a graph pays, by the shapes of its arrays.

    Most new shapes need no cost model. They pay if no extent is below that of shapes that paid, and lose if
    none is above that of shapes that lost.
    """

    def __init__(self, tracer: Tracer, graph: _RegionGraph) -> None:
        self._runnable = graph.runnable
        self._fused_by_numpy = tracer.fused_by_numpy
        self._is_on_gpu = tracer.is_on_gpu
        self.known: dict[tuple[Extents, ...], bool] = {}
        self._paying: list[Extents] = []  # Each has the extents of all the arrays, one after another.
        self._losing: list[Extents] = []

    def judge(self, shapes: tuple[Extents, ...]) -> bool:
        """Return whether the graph pays for shapes that are not yet `known`, and add them to that."""
        extents = tuple(extent for shape in shapes for extent in shape)
        if any(all(map(operator.ge, extents, other)) for other in self._paying):
            pays = True
        elif any(all(map(operator.le, extents, other)) for other in self._losing):
            pays = False
        else:
            pays = self._ask_cost_model(shapes)
            latest = self._paying if pays else self._losing
            latest[:] = extents, *latest[: _VERDICTS_COMPARED - 1]
        if len(self.known) >= QUEUE_LENGTH:
            self.known.clear()
        self.known[shapes] = pays
        return pays

    def _ask_cost_model(self, shapes: tuple[Extents, ...]) -> bool:
        flow, remaining = self._runnable.flow, iter(shapes)
        infos = [flow.infos[node] for node in flow.inputs]
        specs = [info.dtype if info.is_scalar else MemoryDesc(next(remaining), info.dtype) for info in infos]
        outputs = [node for node, _ in self._runnable.outputs]
        return kernels_pay(flow.with_inputs(specs), outputs, self._fused_by_numpy, self._is_on_gpu)


class _FrameLocations:
    """Tells where a frame keeps each of some names. Every entry starts with the name's index among those."""

    def __init__(self, names: Sequence[str], variables: Sequence[str]) -> None:
        self.temporaries = [(index, name) for index, name in enumerate(names) if is_temporary(name)]
        self.cells = [(index, variables.index(name)) for index, name in enumerate(names) if name in variables]


class Region:
    """A region does the work of some steps with kernels."""

    def __init__(
        self,
        tracer: Tracer,
        epilogue: Epilogue,
        live: Sequence[str],
        dead: Sequence[str],
        variables: Sequence[str],
    ) -> None:
        """Finish a traced region.

        `live` are the names that get the epilogue's values, and `dead` are those to delete, so that their
        arrays are freed. `variables` are the names of the frame's cells, in order.
        """
        operands = list(tracer.operands.symbols)
        self._graph: _RegionGraph | _NoGraph = _NoGraph()
        self._verdicts: _Verdicts | None = None
        if epilogue.outputs:
            if not tracer.operands.arrays:
                raise Unimplemented("it reads no array")
            self._graph = graph = _finish_graph(tracer, epilogue)
            if not (tracer.is_forced or tracer.is_queued or tracer.lazy_work):
                self._verdicts = _Verdicts(tracer, graph)
        elif tracer.lazy_work < _MIN_LAZY_WORK and not (tracer.is_forced or tracer.is_queued):
            raise Unimplemented(NOT_QUICKER)
        self._epilogue = epilogue.function
        # `run` takes the values of these from the prologue.
        derive, as_passed = tracer.prologue.derive, tracer.operands.as_passed
        self.input_terms = [
            tracer.prologue.derive_fresh(make_list, *map(as_passed, operands)),
            derive(
                make_tuple, *(as_passed(storage.source) for storage in epilogue.written if storage.source)
            ),
            derive(make_tuple, *(derive(get_shape, as_passed(term)) for term in tracer.operands.arrays)),
            derive(make_tuple, *epilogue.inputs),
        ]
        if tracer.is_queued:
            self.input_terms.append(derive(make_tuple, *tracer.operands.read_early))
        self.is_on_gpu = tracer.is_on_gpu
        self.reduces = any(info.domain for info in tracer.trace.flow.infos)
        self._copied = [operands.index(term) for term in tracer.operands.copied]
        self._live = _FrameLocations(live, variables)
        self._dead = _FrameLocations(dead, variables)

    def run(self, frame: FrameState, inputs: RegionInputs) -> str:
        """Run the kernels, assign the results and return "". Otherwise change nothing, and return why."""
        operands, written, shapes, epilogue_inputs = inputs
        try:
            if self._verdicts:
                pays = self._verdicts.known.get(shapes)
                if pays is None:
                    pays = self._verdicts.judge(shapes)
                if not pays:
                    return NOT_QUICKER
            if not is_quiet():
                return _NOT_QUIET
            for index in self._copied:
                operands[index] = operands[index].copy()
            outputs = self._graph.run(operands, written)
        except (InvalidArguments, IntegerOverflow, Unimplemented) as error:  # NumPy may raise its own.
            return str(error)
        self._assign(frame, self._epilogue(outputs, epilogue_inputs))
        return ""

    def add_to(self, queue: CallQueue, frame: FrameState, inputs: RegionInputs) -> str:
        """Do as `run` does, but leave the kernels in a queue. The region must have been built for that."""
        operands, written, _, epilogue_inputs, read_early = inputs
        if any(map(queue.writes_to, read_early)):
            return "it reads what a queued kernel has yet to write"
        if not is_quiet():
            return _NOT_QUIET
        try:
            outputs, enqueue = self._graph.prepare_for(queue, operands, written)
        except (InvalidArguments, IntegerOverflow, Unimplemented) as error:
            return str(error)
        values, cells = self._epilogue(outputs, epilogue_inputs), frame.variables.__closure__
        # An interrupt must not find the kernels queued and the variables as they were. No signal is handled
        # within one call of `list`, as long as that calls only built-in functions.
        assignments = [
            functools.partial(setattr, cells[cell], "cell_contents", values[index])
            for index, cell in self._live.cells
        ]
        list(map(operator.methodcaller("__call__"), [enqueue, *assignments]))
        self._assign(frame, values)
        return ""

    def _assign(self, frame: FrameState, values: Sequence[object]) -> None:
        """Give the live names the epilogue's values, and delete the dead ones."""
        cells, temporaries = frame.variables.__closure__, frame.temporaries
        for index, cell in self._live.cells:
            cells[cell].cell_contents = values[index]
        for index, name in self._live.temporaries:
            temporaries[name] = values[index]
        for _, cell in self._dead.cells:
            del cells[cell].cell_contents
        for _, name in self._dead.temporaries:
            del temporaries[name]

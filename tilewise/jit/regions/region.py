"""A finished region: its graph, whether that pays for a call's shapes, and where its results go."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...engines.calls.cache import KEPT, Cache, Entry
from ...graphs.trace import Trace
from ...memory.desc import MemoryDesc
from ...memory.errors import IntegerOverflow, InvalidArguments, Unimplemented
from ..python.steps import is_temporary
from .gains import kernels_pay
from .results import Results
from .tracer import Tracer

Extents = tuple[int, ...]
_QUIET = {"ignore", "warn"}
_FRONTIER = 8  # shapes of each verdict, from which others follow


class _RegionGraph(Entry):
    """Regions that differ only in where they find their operands share one, and so its plans."""

    def __init__(self, trace: Trace, updates: dict[int, int]) -> None:
        self.runnable = trace.snapshot(None, updates)
        self.weight = self.runnable.site.size

    def run(self, operands: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any]:
        graph = self.runnable
        results = graph.run(operands, outs)
        return results if graph.result_count > 1 else (results,)


_graphs = Cache[_RegionGraph]()


def _graph_of(tracer: Tracer, results: Results) -> _RegionGraph:
    trace, flow = tracer.trace, tracer.trace.flow
    for symbol, layout in results.outputs:
        trace.output(symbol, None, layout)
    inputs = [tracer.sources.symbols[each.source].node for each in results.written if each.source]
    updates = {place: list(flow.inputs).index(node) for place, node in enumerate(inputs)}
    kinds = [(flow.infos[node].dtype, flow.infos[node].is_scalar) for node in flow.inputs]
    key = *flow.nodes, *flow.sources, *kinds, *trace.feeds.values(), *trace.outputs, *inputs
    return _graphs.get(key) or _graphs.add(key, _RegionGraph(trace, updates))


class _Verdicts:
    """Whether a graph pays, by the shapes of its arrays. Most new shapes follow from those that were seen."""

    def __init__(self, tracer: Tracer, graph: _RegionGraph) -> None:
        self._runnable, self._uncounted, self._is_on_gpu = graph.runnable, tracer.uncounted, tracer.is_on_gpu
        self.known: dict[tuple[Extents, ...], bool] = {}
        self._paying: list[Extents] = []
        self._losing: list[Extents] = []

    def judge(self, shapes: tuple[Extents, ...]) -> bool:
        extents = tuple(extent for shape in shapes for extent in shape)
        if any(all(map(operator.ge, extents, other)) for other in self._paying):
            pays = True
        elif any(all(map(operator.le, extents, other)) for other in self._losing):
            pays = False
        else:
            pays = self._by_the_model(shapes)
            frontier = self._paying if pays else self._losing
            frontier[:] = extents, *frontier[: _FRONTIER - 1]
        if len(self.known) >= KEPT:
            self.known.clear()
        self.known[shapes] = pays
        return pays

    def _by_the_model(self, shapes: tuple[Extents, ...]) -> bool:
        flow, remaining = self._runnable.flow, iter(shapes)
        infos = [flow.infos[node] for node in flow.inputs]
        specs = [each.dtype if each.is_scalar else MemoryDesc(next(remaining), each.dtype) for each in infos]
        outputs = [node for node, _ in self._runnable.outputs]
        return kernels_pay(flow.with_inputs(specs), outputs, self._uncounted, self._is_on_gpu)


class _NamePlaces:
    """Some names, each with its index. A variable is known by the place of its cell."""

    def __init__(self, names: Sequence[str], variables: Sequence[str]) -> None:
        self.temporaries = [(index, name) for index, name in enumerate(names) if is_temporary(name)]
        self.cells = [(index, variables.index(name)) for index, name in enumerate(names) if name in variables]


class Region:
    """It does the work of some steps. `wanted` are the registers whose values `run` takes."""

    def __init__(
        self,
        tracer: Tracer,
        results: Results,
        live: Sequence[str],
        dead: Sequence[str],
        variables: Sequence[str],
    ) -> None:
        operands = list(tracer.sources.symbols)
        if not tracer.sources.arrays:
            raise Unimplemented("it reads no array")
        self._graph, self._finish = _graph_of(tracer, results), results.finish
        self._verdicts = None if tracer.is_forced else _Verdicts(tracer, self._graph)
        self.wanted = [*operands, *results.registers]
        self._count = len(operands)
        self._arrays = [operands.index(each) for each in tracer.sources.arrays]
        self._outs = [operands.index(each.source) for each in results.written if each.source]
        self._copied = [operands.index(each) for each in tracer.sources.copied]
        self._live = _NamePlaces(live, variables)
        self._dead = _NamePlaces(dead, variables)

    def run(self, frame: Any, found: list[Any]) -> str:
        """Run the kernels and assign the results. Otherwise change nothing, and return the reason."""
        operands = found[: self._count]
        try:
            if self._verdicts:
                shapes = tuple([operands[place].shape for place in self._arrays])
                pays = self._verdicts.known.get(shapes)
                if not (self._verdicts.judge(shapes) if pays is None else pays):
                    return "a kernel would not be quicker"
            if not _QUIET.issuperset(np.geterr().values()):
                return "np.errstate asks for more than a warning"
            for place in self._copied:
                operands[place] = operands[place].copy()
            outputs = self._graph.run(operands, [operands[place] for place in self._outs])
        except (InvalidArguments, IntegerOverflow, Unimplemented) as error:  # NumPy may raise its own
            return str(error)
        values = self._finish(outputs, found[self._count :])
        cells, temporaries = frame.variables.__closure__, frame.temporaries
        for index, place in self._live.cells:
            cells[place].cell_contents = values[index]
        for index, name in self._live.temporaries:
            temporaries[name] = values[index]
        for _, place in self._dead.cells:
            del cells[place].cell_contents
        for _, name in self._dead.temporaries:
            del temporaries[name]
        return ""

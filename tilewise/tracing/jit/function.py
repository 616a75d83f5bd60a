"""`jit`, which traces a NumPy function and keeps the traces that later calls may use."""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import numpy as np

from ...engines.calls.arguments import Arguments, completed, named
from ...engines.calls.cache import Cache, Entry
from ...engines.calls.shortcut import Shortcuts
from ...memory.dlpack import HOST
from ...memory.errors import Error, InvalidArguments, add_context
from ...memory.lazy import cached_property
from ..arraylike import Operators
from ..blame import add_line
from ..mirror import Mirror
from ..recording import read_by_dynamo
from ..trace import Trace
from .host import Register
from .lifting import Lifter
from .results import Results
from .tracer import Tracer
from .trees import leaves

_P = ParamSpec("_P")
_R = TypeVar("_R")
_VARIANTS = 16  # for one set of classes or shapes


class _Graph(Entry):
    """Traces that differ only in their numbers and constant arrays share one, and so its plans."""

    def __init__(self, trace: Trace) -> None:
        self._runnable, self._shortcuts = trace.snapshot(None), Shortcuts()
        self.weight = self._runnable.site.size

    def run(self, operands: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any]:
        graph = self._runnable
        found = self._shortcuts.run(None, operands, None if not outs else outs if outs[1:] else outs[0])
        if found is not None:
            return found if graph.returned > 1 else (found,)
        arguments = Arguments(completed(operands, graph.feeds), outs, lambda _: "an array")
        return graph.prepared(None, arguments, self._shortcuts)(arguments)


class _Variant:
    """A trace, and the call that it was made from until that has run."""

    def __init__(self, tracer: Tracer, results: Results, graphs: Cache[_Graph]) -> None:
        trace, self._graph, self._finish = tracer.trace, None, results.finish
        if results.outputs:
            operands = _on_one_engine(tracer)
            for symbol in results.outputs:
                trace.output(symbol, None, None)
            flow = trace.flow
            kinds = [(info.dtype, info.is_scalar) for info in map(flow.infos.__getitem__, flow.inputs)]
            key = *flow.nodes, *flow.sources, *kinds, *trace.feeds.values(), *trace.outputs
            self._graph = graphs.get(key) or graphs.add(key, _Graph(trace))
        else:
            operands = []
        self.wanted = [*results.registers, *results.outs, *operands]
        self._cuts = len(results.registers), len(self.wanted) - len(operands)

    def run(self, values: Sequence[Any]) -> Any:
        first, second = self._cuts
        return self._finish(
            self._graph.run(values[second:], values[first:second]) if self._graph else (), values
        )


def _on_one_engine(tracer: Tracer) -> list[Register]:
    """The graph's operands, with the host's arrays that the function found or made copied to any device."""
    arrays = [each for each in tracer.operands if not isinstance(each.value, int | float)]
    if not arrays:
        tracer.feed(tracer.host.constant(np.empty(0)))
    away = [each.value for each in arrays if not isinstance(each.value, np.ndarray)]
    arguments = Arguments(away, (), named("an array"))
    if not away or (engine := arguments.engine(arguments.describe()[1])).reaches(HOST):
        return tracer.operands
    return [
        tracer.host.derive(Mirror(engine), each)
        if isinstance(each.value, np.ndarray) and not each.any_shape
        else each
        for each in tracer.operands
    ]


class _Variants(Entry):
    latest: tuple[tuple[Any, _Variant], ...] = ()  # each with its replay; the one that served last is first


def _shapes(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [x.shape for x in leaves((args, kwargs)) if hasattr(type(x), "__dlpack__")]


def _holds(kind: type, value: Any) -> bool:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, kind) or any(_holds(kind, item) for item in items)


class Jitted(Generic[_P, _R]):
    """What `jit` gives. It is called as the function is."""

    __name__ = "a function"

    def __init__(self, function: Callable[_P, _R]) -> None:
        if not callable(function):
            raise InvalidArguments(f"jit takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._variants, self._graphs, self._by_shape = Cache[_Variants](), Cache[_Graph](), False

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        key: Hashable = (*map(type, args), *kwargs)
        try:
            for each in (key, (key, *_shapes(args, kwargs))) if self._by_shape else (key,):
                if known := self._variants.get(each):
                    for pair in (latest := known.latest):
                        if (values := pair[0](args, kwargs)) is not None:
                            if pair is not latest[0]:
                                known.latest = pair, *(other for other in latest if other is not pair)
                            try:
                                return pair[1].run(values)
                            except (
                                InvalidArguments
                            ):  # shapes that do not fit, which the function must meet itself
                                break
            if any(
                isinstance(x, Operators) for x in leaves((args, kwargs))
            ):  # another function is being traced
                return self.__wrapped__(*args, **kwargs)
            if (torch := sys.modules.get("torch")) and _holds(torch.Tensor, (args, kwargs)):
                return self._in_pytorch(*args, **kwargs)
            return self._traced(key, args, kwargs)
        except Error as error:
            add_line(error, or_caller=True)
            add_context(error, self.__name__)
            raise

    def _call_under_dynamo(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    read_by_dynamo(__call__, _call_under_dynamo)

    @cached_property
    def _in_pytorch(self) -> Callable[..., Any]:
        from ...torch.compiler import compiled

        return compiled(self.__wrapped__)

    def _traced(self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer = Tracer(args, kwargs)
        lifter, host = Lifter(tracer, lambda value: type(value) is Jitted), tracer.host
        try:
            given, keywords = (lifter.arguments(root) for root in host.roots)
            returned = lifter.lift(host.source(lambda function: function, self.__wrapped__))(
                *given, **keywords
            )
            results = None if tracer.refusal else Results(lifter, returned)
        except Exception as error:
            if tracer.refusal is None or isinstance(error, Error):
                raise
            results = None
        finally:
            tracer.finished = True
        if results is None:
            raise tracer.refusal  # type: ignore[misc]
        variant = _Variant(tracer, results, self._graphs)
        values = [each.value for each in variant.wanted]
        if not tracer.volatile:
            by_shape = tracer.trace.saw_shapes
            key = (key, *_shapes(args, kwargs)) if by_shape else key
            known = self._variants.get(key) or self._variants.add(key, _Variants())
            known.latest = (host.replay(variant.wanted, by_shape), variant), *known.latest[: _VARIANTS - 1]
            self._by_shape |= by_shape
        variant.wanted = []
        return variant.run(values)

    @overload
    def __get__(self, owner: None, kind: Any = None) -> Jitted[_P, _R]: ...
    @overload
    def __get__(self, owner: object, kind: Any = None) -> Callable[..., _R]: ...
    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return (
            self
            if owner is None or not isinstance(self.__wrapped__, types.FunctionType)
            else types.MethodType(self, owner)
        )

    def __repr__(self) -> str:
        return f"<jit of {self.__wrapped__!r}>"

    def __reduce__(self) -> Any:
        """As a decorator this took the function's name, by which pickle then finds it."""
        found: Any = sys.modules.get(getattr(self, "__module__", ""))
        for name in (qualified := getattr(self, "__qualname__", "")).split("."):
            found = getattr(found, name, None)
        return qualified if found is self else (jit, (self.__wrapped__,))


def jit(function: Callable[_P, _R]) -> Jitted[_P, _R]:
    """Compile a function that is written in NumPy or PyTorch. It returns what the function would, or refuses.

    >>> @jit
    ... def smooth(x, weight=0.5):
    ...     y = x.copy()
    ...     y[1:] = weight * x[1:] + (1 - weight) * x[:-1]
    ...     return y
    >>> smooth(np.array([0, 5, 10], np.uint8))
    array([0, 2, 7], dtype=uint8)
    """
    return Jitted(function)

"""`fuse`, which traces a Python function into a graph, and kernels of the user's own as its nodes."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .compiled import CompiledGraph
from .engines.calls import Arguments, CallCache
from .functions import destination, reorder
from .graph import Graph
from .memory.desc import MemoryDesc
from .memory.dtypes import F32, F64
from .memory.errors import Error, InvalidArguments
from .primitives.nodes import Node
from .symbols import Symbol


def _flatten(value: Any, leaves: list[Any]) -> Any:
    """Move the operands in an argument to `leaves`, and give what is left: nesting, strings and None."""
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple, *[_flatten(item, leaves) for item in value])
    if value is None or isinstance(value, str):
        return value
    leaves.append(value)
    return ...


def _unflatten(structure: Any, leaves: Any) -> Any:
    if isinstance(structure, tuple):
        return structure[0](_unflatten(item, leaves) for item in structure[1:])
    return next(leaves) if structure is ... else structure


def _each(option: Any, count: int, name: str) -> Sequence[Any]:
    if not isinstance(option, list | tuple):
        return [option] * count
    if len(option) != count:
        raise InvalidArguments(f"{name} has {len(option)} entries for {count} results")
    return option


class _LeafNames:
    """Names each operand after the parameter that it came in."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._call = function, args, kwargs

    @functools.cached_property
    def _names(self) -> list[str]:
        function, args, kwargs = self._call
        declared = [
            p.name for p in inspect.signature(function).parameters.values() if p.kind < p.VAR_POSITIONAL
        ]
        labels = [*(declared[n] if n < len(declared) else f"argument {n}" for n in range(len(args))), *kwargs]
        names = []
        for label, value in zip(labels, (*args, *kwargs.values()), strict=True):
            leaves: list[Any] = []
            nested = isinstance(_flatten(value, leaves), tuple)
            names += [f"{label}[{n}]" if nested else label for n in range(len(leaves))]
        return names

    def __getitem__(self, index: int) -> str:
        return self._names[index]


class Fused:
    """What `fuse` gives. It takes the function's arguments, and `dtype=`, `layout=` and `out=`."""

    __name__ = "a fused function"

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InvalidArguments(f"fuse takes a function, not {function!r}")
        functools.update_wrapper(self, function)
        self.__wrapped__, self._traces = function, CallCache()

    def __call__(
        self, *args: Any, dtype: Any = None, layout: Any = None, out: Any = None, **kwargs: Any
    ) -> Any:
        leaves: list[Any] = []
        structure = _flatten((args, tuple(kwargs.values())), leaves)
        for leaf in leaves:
            if type(leaf) is Symbol:  # called while another function is traced
                result = self.__wrapped__(*args, **kwargs)
                return (
                    result
                    if dtype is layout is None
                    else reorder(result, layout or result.desc.layout, dtype)
                )
        outs = () if out is None else tuple(out) if isinstance(out, (list, tuple)) else (out,)
        try:
            arguments = Arguments(leaves, outs, _LeafNames(self.__wrapped__, args, kwargs))
            options = (
                tuple(dtype) if type(dtype) is list else dtype,
                tuple(layout) if type(layout) is list else layout,
            )
            key = (structure, options, *kwargs, *arguments.keys)
            trace = self._traces.entries.get(key)
            if trace is None:
                graph, single = self._trace(arguments, structure, kwargs, dtype, layout)
                trace = graph._snapshot(None), single
                self._traces.store(key, trace, len(graph._flow.nodes))
            compiled, single = trace
            if len(compiled._feeds) > len(leaves) or len(outs) not in (0, len(compiled._outputs)):
                arguments = compiled._arguments(leaves, outs)
            results = compiled._run(arguments)
        except Error as error:
            error.args = (f"{self.__name__}: {error}",)
            raise
        return results[0] if single else tuple(results)

    def compile(self, *args: Any, dtype: Any = None, layout: Any = None, **kwargs: Any) -> CompiledGraph:
        """The compiled graph for arguments like these. Its inputs are their arrays and numbers, in order."""
        leaves: list[Any] = []
        structure = _flatten((args, tuple(kwargs.values())), leaves)
        arguments = Arguments(leaves, (), _LeafNames(self.__wrapped__, args, kwargs))
        graph, _ = self._trace(arguments, structure, kwargs, dtype, layout)
        return graph.compile(arguments.engine(arguments.describe()[1]))

    def _trace(
        self, arguments: Arguments, structure: Any, keywords: Any, dtype: Any, layout: Any
    ) -> tuple[Graph, bool]:
        terms, _ = arguments.describe()
        asked = [
            destination(one, None).dtype for one in (dtype if isinstance(dtype, list | tuple) else [dtype])
        ]
        graph = Graph()
        graph._carry = F64 if F64 in (*asked, *(out.dtype for out in terms[arguments.inputs :])) else F32
        symbols = [
            (graph.input if isinstance(term, MemoryDesc) else graph.scalar)(term, arguments.name(index))
            for index, term in enumerate(terms[: arguments.inputs])
        ]
        args, values = _unflatten(structure, iter(symbols))
        returned = self.__wrapped__(*args, **dict(zip(keywords, values, strict=True)))
        single = not isinstance(returned, list | tuple)
        results = [returned] if single else returned
        for result, *options in zip(
            results, _each(dtype, len(results), "dtype"), _each(layout, len(results), "layout"), strict=True
        ):
            if not isinstance(result, Symbol):
                raise InvalidArguments(
                    f"the function must return values computed from its arguments, not {result!r:.80}"
                )
            graph.output(result, *options)
        return graph, single

    def __reduce__(self) -> tuple[Any, ...]:
        function = self.__wrapped__
        path = getattr(function, "__qualname__", "").split(".")
        found = functools.reduce(
            lambda at, name: getattr(at, name, None), path, sys.modules.get(function.__module__)
        )
        if found is self:  # as a decorator this took the function's name, so pickle must look inside
            function.__qualname__ += ".__wrapped__"
        return fuse, (function,)


def fuse(function: Callable[..., Any]) -> Fused:
    """Compile an elementwise function of arrays and numbers into one kernel.

    Nothing is rounded or saturated before the result or an `astype`. Numbers that are arguments may change
    freely; those that the function finds elsewhere are fixed when it is traced.

    >>> import numpy as np
    >>> centre = fuse(lambda pixels, mean: (pixels - mean) / 2)
    >>> centre(np.array([0, 200], np.uint8), 128)
    array([-64.,  36.], dtype=float32)
    """
    return Fused(function)


@dataclass(frozen=True)
class CustomKernel:
    """A kernel of your own as a node of a graph or a fused function.

    `infer(*descs)` gives the result's descriptor from those of the tensor inputs, and
    `run(*inputs, dst, stream)` launches the work, on dense Memory objects and numbers.
    """

    name: str
    infer: Callable[..., MemoryDesc]
    run: Callable[..., None]

    def __call__(self, *inputs: Any) -> Symbol:
        graph = next((value.graph for value in inputs if isinstance(value, Symbol)), None)
        if graph is None:
            raise InvalidArguments(f"{self.name} is called on the values of a graph, or inside tw.fuse")
        nodes = []
        for value in inputs:  # an intermediate of a fused function is narrowed to the type that it shows
            node = graph._node_of(value)
            info = graph._flow.infos[node]
            nodes.append(node if info.held is info.dtype else Symbol(graph, node).astype(info.dtype).node)
        return graph._append(lambda: graph._flow.add(Node("custom", tuple(nodes), self.name, custom=self)))

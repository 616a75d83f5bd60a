"""Runs a user's function on symbols, and turns what it returns into the outputs of a graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from ..engines.backend import Backend
from ..functions.calling import result_options
from ..functions.elementwise import reorder
from ..graphs.symbols import Symbol
from ..graphs.trace import OuterTracer, Trace
from ..memory.desc import MemoryDesc
from ..memory.dtypes import F32, F64, DataType, TypeName
from ..memory.errors import InvalidArguments
from ..primitives.graph.node import InputSpec
from .nesting import Structure, leaf_names, unflatten

# The `dtype=` and `layout=` of a fused function, each of which is one for all results, or one for each.
ResultTypes = TypeName | Sequence[TypeName | None] | None
Layouts = str | Sequence[str | None] | None


def _for_each_result(option: object, count: int, name: str) -> Sequence[Any]:
    """Return an option's value for each of `count` results."""
    if not isinstance(option, list | tuple):
        return [option] * count
    if len(option) != count:
        raise InvalidArguments(f"{name} has {len(option)} entries for {count} results")
    return option


def _results_with_options(
    returned: Any, dtype: ResultTypes, layout: Layouts, has_written: bool
) -> list[tuple[Symbol | None, TypeName | None, str | None]]:
    """Return each value that a traced function returned, with the type and the layout that are asked of it.

    Some values may be None, as the zero points of symmetric scales are. All may be only if the function
    has written to an array.
    """
    results = returned if isinstance(returned, list | tuple) else [returned]
    are_all_none = all(result is None for result in results)
    for result in results:
        if (are_all_none and not has_written) or not isinstance(result, Symbol | None):
            raise InvalidArguments(
                f"the function must return values computed from its arguments, not {result!r:.80}"
            )
    dtypes = _for_each_result(dtype, len(results), "dtype")
    layouts = _for_each_result(layout, len(results), "layout")
    return list(zip(results, dtypes, layouts, strict=True))


def _float_compute_type(specs: Sequence[InputSpec], dtype: ResultTypes) -> DataType:
    """Return f64 if a tensor argument has that type or a result is asked to, and otherwise f32."""
    requested: Sequence[Any] = dtype if isinstance(dtype, list | tuple) else [dtype]
    result_types = [result_options(name, None).dtype for name in requested]
    argument_types = [spec.dtype for spec in specs if isinstance(spec, MemoryDesc)]
    return F64 if F64 in (*result_types, *argument_types) else F32


def trace_function(
    function: Callable[..., Any],
    specs: Sequence[InputSpec],
    engine: Backend | None,
    structure: Structure,
    keywords: Collection[str],
    dtype: ResultTypes,
    layout: Layouts,
    outer: OuterTracer | None = None,
) -> tuple[Trace, bool]:
    """Trace one call. Return the trace, and whether the function returned a single value, not a tuple.

    `structure` is that of `(args, the values of the keywords)`, and `specs` describes each of its leaves.
    `engine` is where those are, if that is known.
    """
    trace = Trace(min_compute_type=_float_compute_type(specs, dtype), engine=engine, outer=outer)

    def arguments_from(leaves: Iterator[object]) -> tuple[Sequence[object], dict[str, object]]:
        args, keyword_values = unflatten(structure, leaves)
        return args, dict(zip(keywords, keyword_values, strict=True))

    names = leaf_names(function, *arguments_from(itertools.count()))  # Any leaves will do for naming.
    args, kwargs = arguments_from(trace.input(spec, name) for spec, name in zip(specs, names, strict=False))
    returned = function(*args, **kwargs)
    results = _results_with_options(returned, dtype, layout, has_written=bool(trace.written_inputs))
    for place, (result, its_dtype, its_layout) in enumerate(results):
        if result is None:
            trace.holes.append(place)
        else:
            trace.output(result, its_dtype, its_layout)
    return trace, not isinstance(returned, list | tuple)


def _converted(result: Symbol | None, dtype: TypeName | None, layout: str | None) -> Symbol | None:
    if result is None:
        return None
    if layout:
        return reorder(result, layout, dtype)
    return result if dtype is None else result.astype(dtype)


def inline_function(
    trace: Trace,
    function: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    dtype: ResultTypes,
    layout: Layouts,
) -> Symbol | tuple[Symbol | None, ...] | None:
    """Call a function on the symbols of a graph that is being built, which gains its operations."""
    rebind_count = trace.rebind_count
    returned = function(*args, **kwargs)
    has_written = trace.rebind_count > rebind_count
    results = list(itertools.starmap(_converted, _results_with_options(returned, dtype, layout, has_written)))
    return tuple(results) if isinstance(returned, list | tuple) else results[0]

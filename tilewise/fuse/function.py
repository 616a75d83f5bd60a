"""`fuse`, which traces a Python function into a graph."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import secrets
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..engines.backend import Backend
from ..engines.calls.arguments import Arguments
from ..engines.calls.compiled import outs_of
from ..engines.engine import checked_engine
from ..functions.calling import destination
from ..functions.elementwise import reorder
from ..graphs.compiled import CompiledGraph
from ..graphs.recording import between_graphs, read_by_dynamo, record, registered, run_by_dynamo
from ..graphs.symbols import Symbol
from ..graphs.trace import Trace
from ..memory.arrays import Array
from ..memory.cpython import object_with_id
from ..memory.desc import MemoryDesc
from ..memory.dtypes import F32, F64, TypeName
from ..memory.errors import Error, InvalidArguments, TracerActive, add_context
from ..memory.lazy import cached_property
from ..primitives.graph.node import Spec
from ..primitives.graph.promotion import spec_of
from .blame import add_line
from .nesting import each, flatten, leaf_names, unflatten
from .reuse import Traced, Traces
from .surroundings import Watch

ResultTypes = TypeName | Sequence[TypeName | None] | None
Layouts = str | Sequence[str | None] | None
_by_token = weakref.WeakValueDictionary[str, "Fused"]()


def _with_options(returned: Any, dtype: Any, layout: Any) -> list[tuple[Symbol | None, Any, Any]]:
    """Each value that a traced function returned, with the type and the layout that are asked of it.

    Some may be None, as the zero points of symmetric scales are.
    """
    results = returned if isinstance(returned, list | tuple) else [returned]
    for result in results:
        if not isinstance(result, Symbol) and (result is not None or all(each is None for each in results)):
            raise InvalidArguments(
                f"the function must return values computed from its arguments, not {result!r:.80}"
            )
    return list(
        zip(results, each(dtype, len(results), "dtype"), each(layout, len(results), "layout"), strict=True)
    )


def _converted(result: Symbol | None, dtype: Any, layout: Any) -> Any:
    if result is None or (dtype is None and not layout):
        return result
    return reorder(result, layout, dtype) if layout else result.astype(dtype)


def _shortcut_head(traces: Traces, options: Any, leaves: Sequence[Any]) -> Hashable:
    """Return the key of a call's shortcuts. It includes the shape where each shape has its own trace."""
    try:
        return (options, leaves[0].shape) if traces.by_shape else options
    except (AttributeError, IndexError, RuntimeError):
        return options


class Fused:
    """What `fuse` gives. It takes the function's arguments, and `dtype=`, `layout=` and `out=`."""

    __name__ = "a fused function"

    def __init__(self, function: Callable[..., Any], owner: Callable[[], Any] | None = None) -> None:
        if not callable(function):
            raise InvalidArguments(f"fuse takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=() if isinstance(function, Fused) else ("__dict__",))
        self.__wrapped__, self._owner = function, owner
        self._traces = Traces(self.__name__)
        self._methods: dict[int, Fused] = {}
        self._token = secrets.token_hex(8)  # random, as PyTorch keeps what it has compiled across processes
        _by_token[self._token] = self

    def __call__(
        self,
        *args: Any,
        dtype: ResultTypes = None,
        layout: Layouts = None,
        out: Array | Sequence[Array] | None = None,
        **kwargs: Any,
    ) -> Any:
        traces = self._traces
        if not traces.are_current():
            traces = self._traces = Traces(self.__name__, Watch(self.__wrapped__, self._owner), traces)
        head: Any = _shortcut_head(traces, (dtype, layout), args) if traces.by_shape else (dtype, layout)
        if not kwargs and (result := traces.shortcuts.run(head, args, out)) is not None:
            return result
        try:
            return self._generally(traces, args, kwargs, dtype, layout, out)
        except Error as error:
            if (
                type(error) is TracerActive
                and (result := _record(self._token, args, kwargs, dtype, layout, out)) is not None
            ):
                return result
            add_line(error)
            add_context(error, self.__name__)
            raise

    def _call_under_dynamo(self, *args: Any, **kwargs: Any) -> Any:
        return _under_dynamo(self._token, *args, **kwargs)

    read_by_dynamo(__call__, _call_under_dynamo)

    def _generally(
        self, traces: Traces, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: Any, layout: Any, out: Any
    ) -> Any:
        outs = outs_of(out)
        leaves: list[Any] = []
        structure = flatten((args, tuple(kwargs.values())), leaves)
        if any(type(leaf) is Symbol for leaf in leaves):  # called while another function is traced
            return self._inline(args, kwargs, dtype, layout, outs)
        if (
            args
            and self._is_method
            and any(vars(k).get(self.__name__) is self for k in type(args[0]).__mro__)
        ):
            return self.__get__(args[0])(*args[1:], dtype=dtype, layout=layout, out=out, **kwargs)
        options: Any = tuple(tuple(option) if type(option) is list else option for option in (dtype, layout))
        whole = options, structure, *kwargs
        if kwargs or options != (dtype, layout) or structure[1][1:] != (...,) * len(args):
            options = whole
            result = traces.nested_shortcuts.run(_shortcut_head(traces, whole, leaves), leaves, out)
            if result is not None:
                return result
        written = [each for each in outs if each is not None]
        arguments = Arguments(leaves, written, lambda n: leaf_names(self._function, args, kwargs)[n])
        try:
            hash(whole)
        except TypeError:
            raise InvalidArguments(f"dtype {dtype!r} or layout {layout!r} is not a name") from None
        signature = whole, len(leaves), *arguments.kinds

        def run(traced: Traced) -> Any:
            graph, shortcuts = traced.graph, None
            if traced.kept and (
                traced.single or graph.result_count > 1
            ):  # a shortcut never gives a tuple of one
                shortcuts = traces.nested_shortcuts if options is whole else traces.shortcuts
            graph.written(outs)
            complete = graph.inspect(None, leaves, outs) if len(leaves) < len(graph.feeds) else arguments
            prepared = graph.prepare_for(shortcuts, _shortcut_head(traces, options, leaves), complete)
            results = graph.with_holes(prepared(complete))
            return results[0] if traced.single else tuple(results)

        if traced := traces.find(signature, arguments):
            try:
                return run(traced)
            except InvalidArguments:  # the function must see shapes that do not fit, as it may catch that
                if not traced.any_shape:
                    raise
        trace, single = self._trace_call(arguments, structure, kwargs, dtype, layout)
        return run(traces.add(signature, arguments, trace, single))

    @property
    def _function(self) -> Callable[..., Any]:
        return self.__wrapped__ if self._owner is None else types.MethodType(self.__wrapped__, self._owner())

    def _trace_call(self, arguments: Arguments, *options: Any) -> tuple[Trace, bool]:
        terms, devices = arguments.describe()
        return self._trace(list(map(spec_of, terms)), arguments.engine(devices), *options)

    def _trace(
        self,
        terms: Sequence[Spec],
        home: Backend | None,
        structure: Any,
        keywords: Any,
        dtype: Any,
        layout: Any,
    ) -> tuple[Trace, bool]:
        asked = [
            destination(one, None).dtype for one in (dtype if isinstance(dtype, list | tuple) else [dtype])
        ]
        given = [term.dtype for term in terms if isinstance(term, MemoryDesc)]
        graph = Trace(carry=F64 if F64 in (*asked, *given) else F32, home=home)
        args, values = unflatten(structure, itertools.count())
        names = leaf_names(self._function, args, dict(zip(keywords, values, strict=True)))
        args, values = unflatten(
            structure, (graph.input(term, name) for term, name in zip(terms, names, strict=False))
        )
        returned = self._function(*args, **dict(zip(keywords, values, strict=True)))
        for place, (result, *options) in enumerate(_with_options(returned, dtype, layout)):
            graph.holes.append(place) if result is None else graph.output(result, *options)
        return graph, not isinstance(returned, list | tuple)

    def _inline(self, args: Any, kwargs: Any, dtype: Any, layout: Any, outs: Any) -> Any:
        if outs:
            raise InvalidArguments("out= has no meaning inside a graph; return the value instead")
        returned = self._function(*args, **kwargs)
        results = list(itertools.starmap(_converted, _with_options(returned, dtype, layout)))
        return tuple(results) if isinstance(returned, list | tuple) else results[0]

    def compile(
        self, *args: Any, dtype: ResultTypes = None, layout: Layouts = None, **kwargs: Any
    ) -> CompiledGraph:
        """The compiled graph for arguments like these. It takes their arrays and numbers, in order."""
        leaves: list[Any] = []
        structure = flatten((args, tuple(kwargs.values())), leaves)
        arguments = Arguments(leaves, (), lambda n: leaf_names(self._function, args, kwargs)[n])
        graph, _ = self._trace_call(arguments, structure, kwargs, dtype, layout)
        compiled = CompiledGraph(graph.snapshot(checked_engine(arguments.engine(arguments.describe()[1]))))
        _ = compiled.kernels  # which compiles them
        return compiled

    @cached_property
    def _is_method(self) -> bool:
        code = getattr(inspect.unwrap(self.__wrapped__), "__code__", None)
        first = code.co_varnames[: min(code.co_argcount, 1)] if code else ()
        return first == ("self",) and self._owner is None and not inspect.ismethod(self.__wrapped__)

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        """As a class's attribute it is a method only if its first parameter is `self`."""
        if owner is None or not self._is_method:
            return self
        fused = self._methods.get(id(owner))
        if fused is None:
            try:
                fused = self._methods[id(owner)] = Fused(self.__wrapped__, weakref.ref(owner))
                weakref.finalize(owner, self._methods.pop, id(owner), None)
            except TypeError:  # it has __slots__, so its traces could never be dropped, and are not kept
                fused = Fused(self.__wrapped__, lambda: owner)
        return _FusedMethod(fused, owner)

    def _get_under_dynamo(self, owner: Any, kind: Any = None) -> Any:
        token = self._token if owner is None else _method_token(self._token, id(owner))
        return self if token == self._token else functools.partial(_under_dynamo, token)

    read_by_dynamo(__get__, _get_under_dynamo)

    def __repr__(self) -> str:
        with contextlib.suppress(ValueError):  # a built-in function may have no signature
            return f"<fused function {self.__name__}{inspect.signature(self._function)}>"
        return f"<fused function {self.__name__}>"

    @cached_property
    def _by_name(self) -> Any:
        """As a decorator this took the function's name, under which pickle would find the wrong object."""
        function: Any = self.__wrapped__
        twin = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        functools.update_wrapper(twin, function)
        twin.__qualname__ += "._by_name"
        vars(twin).pop("__wrapped__")
        return twin

    def __reduce__(self) -> Any:
        function = self.__wrapped__
        found: Any = sys.modules.get(getattr(function, "__module__", ""))
        for name in getattr(function, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        if found is not self:
            return fuse, (function,)
        return (fuse, (self._by_name,)) if inspect.isfunction(function) else function.__qualname__


def _record(token: str, args: Any, kwargs: dict[str, Any], dtype: Any, layout: Any, out: Any) -> Any:
    leaves: list[Any] = []
    structure = flatten((args, tuple(kwargs.values())), leaves)
    return record(lambda: _key(token, structure, tuple(kwargs), dtype, layout), leaves, out)


def _under_dynamo(
    token: str, /, *args: Any, dtype: Any = None, layout: Any = None, out: Any = None, **kwargs: Any
) -> Any:
    found = _record(token, args, kwargs, dtype, layout, out)
    if found is None:
        return between_graphs(lambda: _by_token[token](*args, dtype=dtype, layout=layout, out=out, **kwargs))
    return found


@run_by_dynamo
def _method_token(token: str, owner: int) -> str:
    """Dynamo passes only constants here. The object whose id it is is alive, and Dynamo guards that id."""
    found = _by_token[token].__get__(object_with_id(owner))
    return _kept(getattr(found, "_fused", found))._token


_kept = functools.cache(lambda fused: fused)  # what has been recorded may be run at any time


@run_by_dynamo
def _key(token: str, structure: Any, keywords: Sequence[str], dtype: Any, layout: Any) -> str:
    fused, options = _by_token[token], (structure, keywords, dtype, layout)

    def run(operands: Sequence[Any], out: Any) -> Any:
        args, values = unflatten(structure, iter(operands))
        return fused(*args, dtype=dtype, layout=layout, out=out, **dict(zip(keywords, values, strict=True)))

    return registered(
        f"{fused.__name__} {token} {options}", run, lambda specs: fused._trace(specs, None, *options)
    )


class _FusedMethod:
    """A fused method of one object, which it keeps alive."""

    def __init__(self, fused: Fused, owner: Any) -> None:
        self._fused, self.__self__ = fused, owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._fused(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> CompiledGraph:
        return self._fused.compile(*args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._fused._function

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self._fused.__name__)

    def __repr__(self) -> str:
        return repr(self._fused)


def fuse(function: Callable[..., Any]) -> Fused:
    """Compile a function of arrays and numbers, with any reductions in it, into as few kernels as it can be.

    Nothing is rounded or saturated before the result or an `astype`. What the function captures, such as a
    global or an attribute of `self`, is read at every call.

    >>> import numpy as np
    >>> centre = fuse(lambda pixels, mean: (pixels - mean) / 2)
    >>> centre(np.array([0, 200], np.uint8), 128)
    array([-64.,  36.], dtype=float32)
    """
    return Fused(function)

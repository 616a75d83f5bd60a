"""`fuse`, which traces a Python function into a graph, and the callable that it returns.

A call takes the first of these that applies: a shortcut, an earlier trace (`reuse.py`), or a new trace
(`tracing.py`). Under one of PyTorch's tracers it is recorded instead (`recording.py`).
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import secrets
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..engines.calls.arguments import Arguments
from ..engines.calls.compiled import outs_of
from ..engines.engine import checked_engine
from ..functions.calling import refuse_out
from ..graphs.autograd import are_tensors_or_numbers, detached
from ..graphs.compiled import CompiledGraph
from ..graphs.recording import read_by_dynamo, run_by_dynamo
from ..graphs.symbols import Symbol
from ..graphs.trace import Trace
from ..memory.arrays import Array
from ..memory.cpython import object_with_id
from ..memory.errors import Error, GradientNeeded, InvalidArguments, TracerActive, add_context
from ..memory.lazy import cached_property
from ..primitives.graph.promotion import spec_of
from .blame import add_users_line
from .nesting import flatten, leaf_names
from .recording import BY_TOKEN, record_fused_call, run_fused_under_dynamo
from .reuse import FinishedTrace, TraceCache
from .tracing import Layouts, ResultTypes, inline_function, trace_function
from .watch import Watch

Outs = Array | Sequence[Array] | None


class Fused:
    """A fused function, as `fuse` returns it, takes the arguments of the function that it wraps.

    It also takes `dtype=` and `layout=`, for all results or for each, and `out=`, an array for each result.
    """

    __name__ = "a fused function"  # for a callable that has no name

    def __init__(self, function: Callable[..., Any], owner: Callable[[], object] | None = None) -> None:
        """Wrap a function. If it is a method, `owner()` returns the object that it is bound to."""
        if not callable(function):
            raise InvalidArguments(f"fuse takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=() if isinstance(function, Fused) else ("__dict__",))
        self.__wrapped__ = function
        self._owner = owner
        self._traces = TraceCache(self.__name__)
        self._methods: dict[int, Fused] = {}  # this function bound to each object, by the object's id
        self._token = secrets.token_hex(8)
        BY_TOKEN[self._token] = self

    def __call__(
        self,
        *args: Any,
        dtype: ResultTypes = None,
        layout: Layouts = None,
        out: Array | Sequence[Array] | None = None,
        **kwargs: Any,
    ) -> Any:
        traces = self._traces
        if not traces.is_current():
            traces = self._traces = TraceCache(self.__name__, Watch(self.__wrapped__, self._owner), traces)
        head: Any = (dtype, layout)
        if traces.depends_on_shapes:
            head = traces.shortcut_head(head, args)
        if not kwargs:
            result = traces.shortcuts.run(head, args, out)
            if result is not None:
                return result
        try:
            return self._call_generally(traces, args, kwargs, dtype, layout, out)
        except Error as error:
            if type(error) is TracerActive:
                result = record_fused_call(self._token, args, kwargs, dtype, layout, out)
                if result is not None:
                    return result
            add_users_line(error)
            add_context(error, self.__name__)
            raise

    def _call_under_dynamo(self, *args: Any, **kwargs: Any) -> Any:
        owner = None if self._owner is None else self._owner()
        return run_fused_under_dynamo(self._token, owner, *args, **kwargs)

    read_by_dynamo(__call__, _call_under_dynamo)

    def _call_generally(
        self,
        traces: TraceCache,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        dtype: ResultTypes,
        layout: Layouts,
        out: Outs,
    ) -> Any:
        """Do a call that no shortcut took as it stands. One may still take its flattened arguments."""
        outs = outs_of(out)
        leaves: list[Any] = []
        structure = flatten((args, tuple(kwargs.values())), leaves)
        for leaf in leaves:
            if type(leaf) is Symbol:  # Another function is being traced, and calls this.
                refuse_out(outs or None)
                return inline_function(leaf.builder, self._function, args, kwargs, dtype, layout)
        if args and self._is_method:
            classes = type(args[0]).__mro__
            if any(vars(cls).get(self.__name__) is self for cls in classes):  # `Class.method(instance, ...)`
                return self.__get__(args[0])(*args[1:], dtype=dtype, layout=layout, out=out, **kwargs)

        options: Any = tuple(tuple(option) if type(option) is list else option for option in (dtype, layout))
        call_form: Any = options, structure, *kwargs  # all of the call but its leaves and `out`
        if traces.writers and (writer := traces.find_writer(call_form, leaves)):
            outputs = writer.graph.run_shortcut(leaves, outs)
            if outputs is not None:
                return writer.as_returned(outputs)
        # `structure[1]` is that of `args`: the class `tuple`, and then `...` for each that is itself a leaf.
        if kwargs or options != (dtype, layout) or structure[1][1:] != (...,) * len(args):
            shortcuts, options = traces.nested_shortcuts, call_form
            result = shortcuts.run(traces.shortcut_head(options, leaves), leaves, out)
            if result is not None:
                return result
        else:
            shortcuts = traces.shortcuts

        arguments, refusal = self._inspect_for_autograd(leaves, outs, args, kwargs)

        def run(finished: FinishedTrace) -> Any:
            message = refusal
            if message is None:
                try:
                    return traces.run(finished, arguments, outs, shortcuts, options, call_form)
                except GradientNeeded as error:  # The function has captured a tensor that needs one.
                    if outs or not are_tensors_or_numbers(leaves):
                        raise
                    message = str(error)
            result = finished.run_in_autograd(leaves)
            if result is None:
                raise GradientNeeded(message)
            return result

        return self._run_a_trace(run, traces, arguments, call_form)

    def _run_a_trace(
        self, run: Callable[[FinishedTrace], Any], traces: TraceCache, arguments: Arguments, call_form: Any
    ) -> Any:
        """Return `run(trace)` for an earlier trace that serves a call, or else for a new one."""
        (dtype, layout), structure, *keywords = call_form
        signature = _signature(call_form, arguments, dtype, layout)
        finished = traces.find(signature, arguments)
        if finished is not None:
            try:
                return run(finished)
            except InvalidArguments:
                # Shapes that do not fit are traced anew, since the function itself may catch the error.
                if not finished.serves_any_shape:
                    raise
        trace, is_single = self._trace_arguments(arguments, structure, keywords, dtype, layout)
        return run(traces.add(signature, arguments, trace, is_single))

    def _current_traces(self) -> TraceCache:
        if not self._traces.is_current():
            self._traces = TraceCache(self.__name__, Watch(self.__wrapped__, self._owner), self._traces)
        return self._traces

    @property
    def _function(self) -> Callable[..., Any]:
        """The wrapped function, bound to its object if it is a method."""
        return self.__wrapped__ if self._owner is None else types.MethodType(self.__wrapped__, self._owner())

    def _inspect(
        self, leaves: list[Any], outs: Sequence[object], args: Sequence[object], kwargs: dict[str, Any]
    ) -> Arguments:
        """Inspect the operands of a call, which errors name after the function's parameters."""
        arrays = [out for out in outs if out is not None]
        return Arguments(leaves, arrays, lambda index: leaf_names(self._function, args, kwargs)[index])

    def _inspect_for_autograd(
        self, leaves: list[Any], outs: Sequence[object], args: Sequence[object], kwargs: dict[str, Any]
    ) -> tuple[Arguments, str | None]:
        """Do as `_inspect` does. If a tensor needs a gradient, also return the words that would refuse it."""
        try:
            return self._inspect(leaves, outs, args, kwargs), None
        except GradientNeeded as refusal:
            if outs or not are_tensors_or_numbers(leaves):
                raise
            return self._inspect(detached(leaves), outs, args, kwargs), str(refusal)

    def _trace_arguments(self, arguments: Arguments, *call_form: Any) -> tuple[Trace, bool]:
        """Trace a call on inspected operands. `call_form` is the remaining arguments of `trace_function`."""
        terms, devices = arguments.describe()
        specs = list(map(spec_of, terms))
        return trace_function(self._function, specs, arguments.engine(devices), *call_form)

    def compile(
        self, *args: Any, dtype: ResultTypes = None, layout: Layouts = None, **kwargs: Any
    ) -> CompiledGraph:
        """Return the compiled graph for arguments like these. It takes their arrays and numbers, in order."""
        leaves: list[Any] = []
        structure = flatten((args, tuple(kwargs.values())), leaves)
        arguments = self._inspect(leaves, (), args, kwargs)
        trace, _ = self._trace_arguments(arguments, structure, kwargs, dtype, layout)
        _, devices = arguments.describe()
        compiled = CompiledGraph(trace.snapshot(checked_engine(arguments.engine(devices))))
        _ = compiled.kernels  # Asking for the kernels compiles them.
        return compiled

    @cached_property
    def _is_method(self) -> bool:
        """Whether this wraps a function whose first parameter is `self`, and is not yet bound."""
        code = getattr(inspect.unwrap(self.__wrapped__), "__code__", None)
        takes_self = code is not None and code.co_argcount > 0 and code.co_varnames[0] == "self"
        return takes_self and self._owner is None and not inspect.ismethod(self.__wrapped__)

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        """Bind to an object, but only if the function's first parameter is `self`.

        Each object gets a `Fused` of its own, since its traces capture that object's attributes.
        """
        if owner is None or not self._is_method:
            return self
        fused = self._methods.get(id(owner))
        if fused is None:
            try:
                fused = self._methods[id(owner)] = Fused(self.__wrapped__, weakref.ref(owner))
                weakref.finalize(owner, self._methods.pop, id(owner), None)
            except TypeError:  # It takes no weak reference, so its traces could never be dropped. Keep none.
                fused = Fused(self.__wrapped__, lambda: owner)
        return _FusedMethod(fused, owner)

    def _get_under_dynamo(self, owner: Any, kind: Any = None) -> Any:
        token = self._token if owner is None else _method_token(self._token, id(owner))
        return self if token == self._token else functools.partial(run_fused_under_dynamo, token, owner)

    read_by_dynamo(__get__, _get_under_dynamo)

    def __repr__(self) -> str:
        with contextlib.suppress(ValueError):  # A built-in function may have no signature.
            return f"<fused function {self.__name__}{inspect.signature(self._function)}>"
        return f"<fused function {self.__name__}>"

    @cached_property
    def _by_name(self) -> types.FunctionType:
        """A copy of the wrapped function that pickle can find, as `module.name._by_name`.

        As a decorator, this object took the function's own name, under which pickle would find the wrong one.
        """
        function: Any = self.__wrapped__
        copy = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        functools.update_wrapper(copy, function)
        copy.__qualname__ += "._by_name"
        vars(copy).pop("__wrapped__")
        return copy

    def __reduce__(self) -> str | tuple[Any, ...]:
        function = self.__wrapped__
        under_its_name: object = sys.modules.get(getattr(function, "__module__", ""))
        for name in getattr(function, "__qualname__", "").split("."):
            under_its_name = getattr(under_its_name, name, None)
        if under_its_name is not self:
            return fuse, (function,)
        return (fuse, (self._by_name,)) if inspect.isfunction(function) else function.__qualname__


def _signature(call_form: Hashable, arguments: Arguments, dtype: ResultTypes, layout: Layouts) -> Hashable:
    """Return the key of a call's traces, which has all of the call but its shapes, strides and values."""
    try:
        hash(call_form)
    except TypeError:
        raise InvalidArguments(f"dtype {dtype!r} or layout {layout!r} is not a name") from None
    return call_form, arguments.operand_count, *arguments.kinds


class _FusedMethod:
    """A bound method keeps its object alive, which the `Fused` that holds the object's traces does not."""

    def __init__(self, fused: Fused, owner: object) -> None:
        self._fused, self._token = fused, fused._token
        self.__self__ = owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._fused(*args, **kwargs)

    def _call_under_dynamo(self, *args: Any, **kwargs: Any) -> Any:
        """Call without reading `_fused`, which PyTorch 2.11 takes for a descriptor of the class."""
        return run_fused_under_dynamo(self._token, self.__self__, *args, **kwargs)

    read_by_dynamo(__call__, _call_under_dynamo)

    def compile(self, *args: Any, **kwargs: Any) -> CompiledGraph:
        return self._fused.compile(*args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._fused._function

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self._fused.__name__)

    def __repr__(self) -> str:
        return repr(self._fused)


_recorded_methods: set[Fused] = set()  # These are kept alive, since a recorded call may be run at any time.


@run_by_dynamo
def _method_token(token: str, owner_id: int) -> str:
    """Return the token of a fused function as an attribute of an object.

    Dynamo passes only constants, hence the id. The object is alive, and Dynamo guards on that id.
    """
    attribute = BY_TOKEN[token].__get__(object_with_id(owner_id))
    fused = attribute._fused if isinstance(attribute, _FusedMethod) else attribute
    _recorded_methods.add(fused)
    return fused._token


def fuse(function: Callable[..., Any]) -> Fused:
    """Compile a function of arrays and numbers, with any reductions in it, into as few kernels as possible.

    Nothing is rounded or saturated before the result or an `astype`. What the function captures, such as a
    global or an attribute of `self`, is read at every call. The fused function also takes `dtype=`, `layout=`
    and `out=` for its results.

    >>> import numpy as np
    >>> centre = fuse(lambda pixels, mean: (pixels - mean) / 2)
    >>> centre(np.array([0, 200], np.uint8), 128)
    array([-64.,  36.], dtype=float32)
    """
    return Fused(function)

"""`vjp`, which turns an array function or a fused function into a fused function that gives its gradients."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..graphs.compiled import CompiledGraph
from ..graphs.symbols import Symbol
from ..graphs.trace import Trace
from ..memory.arrays import Array
from ..memory.errors import InvalidArguments
from ..primitives.graph.promotion import NUMBERS
from ..primitives.ops.gradient_rules import distinct_copy, gradients_of
from .function import Fused
from .nesting import flatten, positional_parameters, unflatten

_MAX_FORMS = 256  # of one function, each of which has its own options
_RESULT_OPTIONS = frozenset(("dtype", "layout"))

# The arguments of a call that are not traced: the position or the keyword of each, with its value.
Options = tuple[tuple[int | str, Any], ...]


def _is_array_function(function: object) -> bool:
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return module.startswith(f"{__name__.partition('.')[0]}.functions.")


def _option_places(function: Callable[..., Any]) -> frozenset[int | str]:
    """Return the positions and the keywords of the parameters that are options, such as `axis`.

    `fuse` would trace such an integer, but it must be known while the graph is built. An array function's
    annotations tell its options from its operands.
    """
    if not _is_array_function(function):
        return _RESULT_OPTIONS
    places: set[int | str] = set()
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if "Tensor" not in parameter.annotation and "Symbolic" not in parameter.annotation:
            places |= (
                {parameter.name} if parameter.kind is parameter.KEYWORD_ONLY else {parameter.name, position}
            )
    return frozenset(places)


def _hashable(option: object) -> Hashable:
    """Return an option with its types, so that 1.0 is not taken for the 1 of an earlier call."""
    if isinstance(option, list | tuple):
        return tuple(map(_hashable, option))
    return type(option), option


def _results_and_diff_dsts(returned: object, diff_dst: object) -> tuple[Sequence[Any], Sequence[Any]]:
    """Return what a function returned and the gradient of that, as two lists of one length."""
    results = returned if isinstance(returned, list | tuple) else [returned]
    if all(x is None for x in results) or not all(isinstance(x, Symbol | None) for x in results):
        raise InvalidArguments(
            f"the function must return values computed from its arguments, not {returned!r:.80}"
        )
    diff_dsts = diff_dst if isinstance(diff_dst, list | tuple) else [diff_dst]
    if len(diff_dsts) != len(results) or any(isinstance(x, list | tuple | str) for x in diff_dsts):
        raise InvalidArguments(
            f"diff_dst must have an array, a number or None for each of {len(results)} results"
        )
    return results, diff_dsts


def _isolated(trace: Trace, arguments: object, originals: dict[int, int] | None = None) -> Any:
    """Return some arguments with a new symbol for each array, so that a scatter cannot write the caller's.

    If `originals` is given, each floating array becomes a copy, which is entered there with its original. An
    array that a function is given twice, or also captures, then has a gradient for each use.
    """
    leaves: list[Any] = []
    structure = flatten(arguments, leaves)
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, NUMBERS):
            continue
        value = trace.value_of(leaf)
        leaves[place] = Symbol(trace, value.node)
        if originals is not None and value.info.dtype.is_float and not value.is_number:
            leaves[place] = distinct_copy(value)
            originals[leaves[place].node] = value.node
    return unflatten(structure, iter(leaves))


def _trace_gradients(
    function: Callable[..., Any], options: Options, diff_dst: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run a function on symbols, and return the gradients of its floating arguments: a list, or just one."""
    leaves: list[Any] = []
    flatten((diff_dst, args, tuple(kwargs.values())), leaves)
    trace: Any = next((leaf.builder for leaf in leaves if isinstance(leaf, Symbol)), None)
    originals: dict[int, int] = {}
    all_args = trace and _isolated(trace, list(args), originals)
    if not originals:
        raise InvalidArguments("there is no floating array among the positional arguments")
    all_kwargs = {name: _isolated(trace, value) for name, value in kwargs.items()}
    for place, option in options:
        if isinstance(place, str):
            all_kwargs[place] = option
        else:
            all_args.insert(place, option)
    results, diff_dsts = _results_and_diff_dsts(function(*all_args, **all_kwargs), diff_dst)

    def values_of(items: Sequence[Any]) -> list[Symbol | None]:
        return [None if item is None else trace.value_of(item) for item in items]

    copies = [Symbol(trace, node) for node in originals]
    gradients = trace.apply(lambda: gradients_of(values_of(results), values_of(diff_dsts), copies), ())
    merged = trace.flow.bypass(originals)  # The forward nodes may now be those that the caller has too.
    gradients = [Symbol(trace, merged[gradient.node]) for gradient in gradients]
    return gradients[0] if len(gradients) == 1 else gradients


class _GradientTracer:
    """The function that is fused for one set of options. A watch follows its `__wrapped__`."""

    def __init__(self, name: str, function: Callable[..., Any], options: Options) -> None:
        self.__name__ = name
        self.__wrapped__ = function
        self._options = options
        # Errors and listings name the operands after these parameters.
        names = [x for place, x in enumerate(positional_parameters(function)) if place not in dict(options)]
        names = ["diff_dst", *("_diff_dst" if name == "diff_dst" else name for name in names)]
        kind = inspect.Parameter.POSITIONAL_ONLY
        self.__signature__ = inspect.Signature([inspect.Parameter(x, kind) for x in dict.fromkeys(names)])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _trace_gradients(self.__wrapped__, self._options, *args, **kwargs)


class VectorJacobianProduct:
    """What `vjp` returns. It takes `diff_dst`, the function's own arguments, and `out=` for the gradients."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__name__ = f"vjp({getattr(function, '__name__', 'a function')})"
        self._option_places = _option_places(function)
        self._has_positional_options = any(isinstance(place, int) for place in self._option_places)
        # Only a fused function takes `dtype=` and `layout=`.
        is_ours = _is_array_function(function) or type(function).__module__ == Fused.__module__
        self.__wrapped__ = function
        self._function = function if is_ours else Fused(function)
        self._forms: dict[Hashable, Fused] = {}
        self._plain_form = self._new_form(())

    def __call__(
        self, diff_dst: Any, /, *args: Any, out: Array | Sequence[Array] | None = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        form = self._plain_form
        if kwargs or self._has_positional_options:
            form, args, kwargs = self._split_off_options(args, kwargs)
        if type(out) in (tuple, list) and len(out) == 1:  # type: ignore[arg-type]
            (out,) = out  # type: ignore[misc]
        gradients = form(diff_dst, *args, out=out, **kwargs)
        return gradients if type(gradients) is tuple else (gradients,)

    def compile(self, diff_dst: Any, /, *args: Any, **kwargs: Any) -> CompiledGraph:
        """Return the compiled graph for arguments like these. It takes their arrays and numbers, in order."""
        form, args, kwargs = self._split_off_options(args, kwargs)
        return form.compile(diff_dst, *args, **kwargs)

    def _split_off_options(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Fused, tuple[Any, ...], dict[str, Any]]:
        """Return the fused function for a call's options, and the call's other arguments."""
        places = self._option_places
        options: list[tuple[int | str, Any]] = []
        operands, key = [], []
        for position, arg in enumerate(args):
            if position in places:
                options.append((position, arg))
            else:
                operands.append(arg)
        if kwargs:
            options += [(name, kwargs.pop(name)) for name in tuple(kwargs) if name in places]
        for place, option in options:
            key += [place, option if type(option) in (str, int) else _hashable(option)]
        try:
            form = self._forms.get(tuple(key))
        except TypeError:  # The function will say what is wrong with an option that has no hash.
            return self._new_form(tuple(options)), tuple(operands), kwargs
        if form is None:
            if len(self._forms) >= _MAX_FORMS:
                self._forms.clear()
            # A list could be changed later, while the form still stood for its old items.
            frozen = tuple((place, tuple(x) if type(x) is list else x) for place, x in options)
            form = self._forms[tuple(key)] = self._new_form(frozen)
        return form, tuple(operands), kwargs

    def _new_form(self, options: Options) -> Fused:
        return Fused(_GradientTracer(self.__name__, self._function, options))

    def __reduce__(self) -> tuple[Any, ...]:
        return vjp, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"<{self.__name__}>"


def vjp(function: Callable[..., Any]) -> VectorJacobianProduct:
    """Return a function that gives the gradients of an array function or a fused function.

    It is called as `(diff_dst, *args, **kwargs)`, where `diff_dst` is the gradient of the result of
    `function(*args, **kwargs)`. It returns a tuple, with a gradient for each floating array in `args`.

    >>> from tilewise import binary
    >>> vjp(binary)(np.ones(2), "mul", np.array([1.0, 2.0]), np.array([5.0]))
    (array([5., 5.]), array([3.]))
    """
    if not callable(function):
        raise InvalidArguments(f"vjp takes a function, not {function!r}")
    if not isinstance(function, Fused) and not _is_array_function(function):
        return VectorJacobianProduct(function)
    # The function keeps the product, so that `vjp(f)(...)` in a loop is traced only once.
    product = vars(function).get("_vjp")
    if product is None or product.__wrapped__ is not function:  # `functools.wraps` copies attributes.
        product = vars(function)["_vjp"] = VectorJacobianProduct(function)
    return product

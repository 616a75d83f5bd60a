"""The reverse pass, which adds to a graph the nodes that compute its gradients.

The pass walks from the results back to the arguments. At each value, a *rule* turns `diff_dst`, the gradient
with respect to that value, into gradients with respect to its operands. Rules are written in the operations
of this package, so the planner fuses them like any others, and recomputes from the forward nodes or stores
them as it sees fit.

Each class of node has a rule, in the table of `gradient_rules.py`. An operation of several nodes may have its
own instead, by `with_gradient`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from ...memory.errors import InvalidArguments
from ..graph.casts import Alias, Reinterpret
from ..graph.catalogued import BinaryFunction
from ..graph.node import Template
from .builder import CompositeCall, GraphBuilder, GraphValue
from .results import DEFAULT_RESULT

_Operation = TypeVar("_Operation", bound=Callable[..., Any])


class NodeCall(NamedTuple):
    """What the rule of a node is given: the node, its operands, its value, and the gradient of that."""

    node: Any
    operands: Sequence[GraphValue]
    dst: GraphValue
    diff_dst: GraphValue


# Returns the gradient of the operand at a position, or None if the node is piecewise constant in it.
NodeRule = Callable[[NodeCall, int], GraphValue | None]
# The rule for each class of node, and for the `resolve` function of each template.
NodeRules = Mapping[Any, NodeRule]


class _ValueNumber(NamedTuple):
    """An operand of a recorded call. A front end's own value may later be rebound by a write."""

    number: int


def _recorded(argument: object) -> object:
    if type(argument) in (list, tuple):
        return type(argument)(map(_recorded, argument))  # type: ignore[call-arg, call-overload]
    return _ValueNumber(argument.node) if isinstance(argument, GraphValue) else argument


def with_gradient(rule: Callable[..., Mapping[str, Any]]) -> Callable[[_Operation], _Operation]:
    """Give an operation a rule of its own, which the reverse pass uses in place of those of its nodes.

    The rule is called as `rule(diff_dst, dst, **arguments)`. It gets every parameter of the operation by
    name, with defaults filled in, except `wanted`. If the operation returns a list or a tuple, `diff_dst` and
    `dst` are lists, and `diff_dst` has None for each result that has no gradient.

    The rule returns a dictionary from the names of parameters to their gradients, each of its operand's shape
    and any floating type. A parameter that is a list of operands gets a list. None stands for zero, and a
    gradient that is asked for but left out is refused by name. One that is not asked for is never computed.
    To avoid even building it, as where the operand may be None, give a function of no arguments in its place.

    A rule's arithmetic is not narrowed, but `dst` has been if a type was wanted. Reading a `shape` makes
    `fuse` trace again for each new shape, which the functions of `gradient_shapes.py` avoid.

    >>> from tilewise.primitives.ops import binary
    >>> from tilewise.primitives.ops.gradient_shapes import sum_like
    >>> def scaled_square_gradient(diff_dst, dst, src, scale):
    ...     times_src = binary("mul", diff_dst, src)
    ...     return {
    ...         "src": sum_like(binary("mul", times_src, binary("add", scale, scale)), src),
    ...         "scale": lambda: sum_like(binary("mul", times_src, src), scale),
    ...     }
    >>> @with_gradient(scaled_square_gradient)
    ... def scaled_square(src, scale, *, wanted):
    ...     return binary("mul", binary("mul", src, src), scale, wanted=wanted)
    """

    def decorate(operation: _Operation) -> _Operation:
        @functools.wraps(operation)
        def record_call(*args: Any, **kwargs: Any) -> Any:
            returned = operation(*args, **kwargs)
            is_single = not isinstance(returned, list | tuple)
            results = [returned] if is_single else returned
            if isinstance(results[0], GraphValue):
                arguments = _recorded(args), {name: _recorded(value) for name, value in kwargs.items()}
                numbers = tuple(None if result is None else result.node for result in results)
                call = CompositeCall(operation, rule, *arguments, numbers, is_single)
                results[0].builder.composite_calls.append(call)
            return returned

        return cast(_Operation, record_call)

    return decorate


def _operand_numbers(argument: object) -> Iterator[int]:
    """Yield the number of each value in a recorded argument."""
    if isinstance(argument, _ValueNumber):
        yield argument.number
    elif type(argument) in (list, tuple):
        for item in argument:  # type: ignore[attr-defined]
            yield from _operand_numbers(item)


def no_gradient(name: str) -> InvalidArguments:
    return InvalidArguments(f"{name} has no gradient")


class ReversePass:
    """A reverse pass finds the gradients with respect to some values of a graph, which are its arguments.

    It stops at those, whatever they were computed from.
    """

    def __init__(self, builder: GraphBuilder[Any], rules: NodeRules, arguments: Sequence[int]) -> None:
        self._builder, self._flow, self._rules = builder, builder.flow, rules
        self._arguments = set(arguments)
        self._varying = set(arguments)  # the values that are computed from an argument
        for number in range(min(arguments), len(self._flow.nodes)):
            if not self._varying.isdisjoint(self._flow.sources[number]):
                self._varying.add(number)
        # An outer operation is recorded last, and so takes the place of one that it ends with.
        self._composites: dict[int, CompositeCall] = {}
        for call in builder.composite_calls:
            operands = set(_operand_numbers([*call.args, *call.kwargs.values()]))
            self._composites |= {n: call for n in call.results if n is not None and n not in operands}
        self._gradients: dict[int, GraphValue] = {}  # of the values that the pass has yet to visit
        self._flat_names: list[str] = []  # of the piecewise constant nodes at which a gradient has ended

    def run(self, seeds: Sequence[tuple[int, GraphValue]]) -> dict[int, GraphValue]:
        """Return the gradient of each argument that has one, given that of each of some results."""
        for number, diff_dst in seeds:
            if not self._flow.infos[number].dtype.is_float:
                raise no_gradient(self._cause_of_integer(number))
            self._accumulate(number, diff_dst)
        for number in sorted(self._varying - self._arguments, reverse=True):
            if number in self._gradients and number in self._composites:
                self._visit_composite(self._composites[number])
            elif number in self._gradients:
                self._visit_node(number)
        gradients = {number: self._gradients[number] for number in self._arguments & self._gradients.keys()}
        if self._flat_names and not gradients:
            raise no_gradient(self._flat_names[0])
        return gradients

    def _value(self, number: int) -> GraphValue:
        return self._builder.value_class(self._builder, number)

    def _restored(self, argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(self._restored, argument))
        return self._value(argument.number) if isinstance(argument, _ValueNumber) else argument

    def _cause_of_integer(self, number: int) -> str:
        """Name the node at which a value that is not floating stopped being so, such as an argmax."""
        flow = self._flow
        while integers := [n for n in flow.sources[number] if self._is_varying_integer(n)]:
            number = integers[0]
        return f"{flow.nodes[number].label}, whose result is {flow.infos[number].dtype},"

    def _is_varying_integer(self, number: int) -> bool:
        return number in self._varying and not self._flow.infos[number].compute_type.is_float

    def _needs_gradient(self, number: int) -> bool:
        if self._is_varying_integer(number):
            self._flat_names = self._flat_names or [self._cause_of_integer(number)]
            return False
        return number in self._varying

    def _accumulate(self, number: int, gradient: GraphValue) -> None:
        shape = self._flow.infos[number].shape
        assert gradient.info.shape == shape, f"a rule gave the shape {gradient.info.shape}, not {shape}"
        if number in self._gradients:
            gradient = DEFAULT_RESULT.add(BinaryFunction("add"), self._gradients[number], gradient)
        self._gradients[number] = gradient

    def _visit_node(self, number: int) -> None:
        flow = self._flow
        node, sources = flow.as_added(number)
        rule = self._rules.get(node.resolve if isinstance(node, Template) else type(node))
        label = flow.nodes[number].label
        if isinstance(node, Reinterpret | Alias) and flow.infos[sources[-1]].dtype is not node.dtype:
            # Arithmetic on bits may be smooth, as a mask that clears the sign is, so zero could be wrong.
            raise no_gradient(f"a view of {flow.infos[sources[-1]].dtype} as {node.dtype}")
        if rule is None:
            raise no_gradient(label)
        operands = [self._value(source) for source in sources]
        call = NodeCall(node, operands, self._value(number), self._gradients.pop(number))
        for position, source in enumerate(flow.sources[number]):
            if self._needs_gradient(source):
                gradient = rule(call, position)
                if gradient is None:
                    self._flat_names.append(label)
                else:
                    self._accumulate(source, gradient)

    def _visit_composite(self, call: CompositeCall) -> None:
        bound = inspect.signature(call.operation).bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        arguments = {name: argument for name, argument in bound.arguments.items() if name != "wanted"}
        dsts = [None if n is None else self._value(n) for n in call.results]
        # A result that is just one of the operands keeps its gradient.
        diff_dsts = [
            self._gradients.pop(n, None) if n is not None and self._composites.get(n) is call else None
            for n in call.results
        ]
        results = (diff_dsts[0], dsts[0]) if call.is_single else (diff_dsts, dsts)
        gradients = call.rule(*results, **{name: self._restored(x) for name, x in arguments.items()})
        for name, argument in arguments.items():
            numbers = list(_operand_numbers(argument))
            if not any(map(self._needs_gradient, numbers)):
                continue
            if name not in gradients:
                raise no_gradient(f"the {name} of {call.operation.__name__}")
            given = gradients[name]() if callable(gradients[name]) else gradients[name]
            each = given if isinstance(given, list | tuple) else [given] * len(numbers)
            for number, gradient in zip(numbers, each, strict=True):
                if gradient is not None and self._needs_gradient(number):
                    self._accumulate(number, gradient)

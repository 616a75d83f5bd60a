"""Turns nodes of an FX graph into a script, and a script into a dataflow.

A **script** is a list of steps, one for each node, that holds no shapes and no FX objects. So one script
serves every shape, and equal layers of a model have equal scripts. Where a node's arguments name another
node, a step has a `StepResult`, a `ScriptInput` or an `Extent`. For `(x * 2).view(n, -1)`, where `n` is the
symbolic first extent of `x`, the steps' names and arguments are:

    "mul", (ScriptInput(0), 2)
    "view.default", (StepResult(0), [Extent(input=0, dim=0), -1])
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ..memory.adapters import torch_internals
from ..memory.desc import MemoryDesc
from ..memory.dtypes import BOOL, F32, F64, S64, DataType, data_type
from ..primitives.graph.node import InputSpec
from .arithmetic import POINTWISE
from .builder import AtenBuilder, AtenTypes, AtenValue
from .rules import RULES, rule_name
from .scans import ACCUMULATIONS
from .traced import device_of, expression, hint, traced_tensor, traced_value

# The arithmetic whose result changes little if an operand is not rounded first.
_CONTINUOUS = set("add sub mul div neg lerp prims.fma sqrt rsqrt reciprocal exp tanh sigmoid".split())
_NUMBER_TYPES: dict[type, DataType] = {torch.SymFloat: F32, float: F32, torch.SymBool: BOOL, bool: BOOL}


class StepResult(NamedTuple):
    """An argument that is the result of an earlier step."""

    step: int


class ScriptInput(NamedTuple):
    """An argument that is one of the script's inputs."""

    place: int


class Extent(NamedTuple):
    """An argument that is a size which changes from call to call, and is read from an input's shape."""

    input: int
    dim: int


class ScriptStep(NamedTuple):
    """A step is one call of a rule."""

    name: str  # the key in `RULES`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    types: AtenTypes


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to the items of nested lists and tuples. A named tuple is a leaf."""
    if isinstance(tree, list) or type(tree) is tuple:
        return [_map_leaves(function, item) for item in tree]
    return function(tree)


def _is_continuous_in_16_bits(node: fx.Node) -> bool:
    """Return whether a node is continuous arithmetic on tensors of one 16-bit type, which is done in f32."""
    if rule_name(node.target) not in _CONTINUOUS or node.kwargs.get("rounding_mode"):
        return False
    values = map(traced_value, (node, *node.all_input_nodes))
    dtypes = {value.dtype for value in values if isinstance(value, torch.Tensor) and value.ndim}
    return dtypes in ({torch.float16}, {torch.bfloat16})


def _may_stay_in_f32(node: fx.Node, script_nodes: Container[fx.Node]) -> bool:
    """Return whether a 16-bit result need not be rounded, as its one use is in more continuous arithmetic."""
    # A `copy` reads only its second argument's elements.
    readers = [user for user in node.users if rule_name(user.target) != "copy" or user.args[1] is node]
    if len(readers) != 1 or not _is_continuous_in_16_bits(readers[0]):
        return False
    return all(user in script_nodes for user in node.users)


def _types_of(node: fx.Node, name: str, script_nodes: Container[fx.Node]) -> AtenTypes:
    """Return the type of a node's result, and the type that its operands are promoted to."""
    result = data_type(traced_tensor(node).dtype)
    if _is_continuous_in_16_bits(node):
        return AtenTypes(F32 if _may_stay_in_f32(node, script_nodes) else result, F32, is_16_bit=True)
    if name in ACCUMULATIONS and result is F32 and device_of(node).type == "cpu":
        return AtenTypes(result, F64)  # as in PyTorch's own kernel there
    if name not in POINTWISE or result is not BOOL:
        return AtenTypes(result, result)
    # The result of a comparison does not tell the type in which it compares.
    operands = fx.node.map_arg(node.args[:2], traced_value)
    promotion = torch_internals.PromotionKind.NO_OPMATH
    _, common = torch_internals.elementwise_dtypes(*operands, type_promotion_kind=promotion)
    return AtenTypes(result, data_type(common))


def _is_used_as_size(node: fx.Node, place: int | str, source: fx.Node) -> bool:
    """Return whether `source`, in the argument at `place`, is a size and not a number to compute with."""
    if not isinstance(traced_value(source), torch.SymInt | int):
        return False
    parameters = torch_internals.schema_of(node.target).arguments
    if isinstance(place, int):
        parameter = parameters[place]
    else:
        parameter = next(candidate for candidate in parameters if candidate.name == place)
    return rule_name(node.target) == "arange" or "int" in str(parameter.type).lower()


def _operands_of(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that a node reads as tensors or as numbers, but not as sizes."""
    operands = []
    for place, argument in (*enumerate(node.args), *node.kwargs.items()):
        sources: list[fx.Node] = []
        fx.node.map_arg(argument, sources.append)
        operands += [source for source in sources if not _is_used_as_size(node, place, source)]
    return operands


def _number_type(value: object) -> DataType:
    """Return the type of a traced number, or of a tensor of rank 0 that is passed as one."""
    if not isinstance(value, torch.Tensor):
        return _NUMBER_TYPES.get(type(value), S64)
    if value.is_floating_point():
        return F32
    return BOOL if value.dtype is torch.bool else S64


class Script:
    """The script of some nodes, and how it connects to the graph around them.

    A script takes the values of `inputs`, and last perhaps a **size tensor**. That has no elements to read.
    Its shape is `extra_sizes`, and it also tells the device if no other input does.

    Attributes:
        inputs: the nodes outside the script that it reads as tensors or numbers.
        extra_sizes: the nodes that give the sizes which it needs, and which no input's shape has.
        results: for each of its own nodes, how later steps refer to it.
    """

    def __init__(self, nodes: Sequence[fx.Node]) -> None:
        self.device = device_of(nodes[-1])
        self.results = {node: StepResult(step) for step, node in enumerate(nodes)}
        self.inputs: list[fx.Node] = []
        for node in nodes:
            for source in _operands_of(node):
                if source not in self.results and source not in self.inputs:
                    self.inputs.append(source)
        self.extra_sizes: list[fx.Node] = []
        self._extents: dict[object, Extent] = {}  # where each symbolic size is read from, by its expression
        for place, source in enumerate(self.inputs):
            for dim, size in enumerate(getattr(traced_value(source), "shape", ())):
                if isinstance(size, torch.SymInt):
                    self._extents[expression(size)] = Extent(place, dim)
        self.steps = [self._step(node) for node in nodes]

    def is_number(self, source: fx.Node) -> bool:
        """Return whether an input is a number. Beside tensors on a GPU, one of rank 0 on the host is too."""
        return getattr(traced_value(source), "device", None) != self.device

    @property
    def takes_size_tensor(self) -> bool:
        return bool(self.extra_sizes) or all(map(self.is_number, self.inputs))

    def specs(self) -> list[InputSpec]:
        """Return the descriptor or the number's type of each input, as it was traced."""
        specs: list[InputSpec] = []
        for source in self.inputs:
            value = traced_value(source)
            if self.is_number(source):
                specs.append(_number_type(value))
            else:
                specs.append(MemoryDesc(list(map(hint, value.shape)), value.dtype))
        if self.takes_size_tensor:
            specs.append(MemoryDesc([hint(traced_value(size)) for size in self.extra_sizes], BOOL))
        return specs

    def _step(self, node: fx.Node) -> ScriptStep:
        def converted(place: int | str, argument: Any) -> Any:
            return _map_leaves(functools.partial(self._reference, node, place), argument)

        name = rule_name(node.target) or ""
        args = tuple(converted(place, argument) for place, argument in enumerate(node.args))
        kwargs = {keyword: converted(keyword, argument) for keyword, argument in node.kwargs.items()}
        return ScriptStep(name, args, kwargs, _types_of(node, name, self.results))

    def _reference(self, node: fx.Node, place: int | str, leaf: object) -> object:
        """Return what a step holds for one item of a node's argument. A constant stays as it is."""
        if not isinstance(leaf, fx.Node):
            return leaf
        if _is_used_as_size(node, place, leaf):
            return self._size(leaf)
        if leaf in self.results:
            return self.results[leaf]
        return ScriptInput(self.inputs.index(leaf))

    def _size(self, source: fx.Node) -> Extent | int:
        """Return a size as a constant or as an extent, which is added to the size tensor if need be."""
        size = traced_value(source)
        if isinstance(size, int) or expression(size).is_number:
            return hint(size)
        if expression(size) not in self._extents:
            self._extents[expression(size)] = Extent(len(self.inputs), len(self.extra_sizes))
            self.extra_sizes.append(source)
        return self._extents[expression(size)]


def translate(steps: Sequence[ScriptStep], builder: AtenBuilder) -> list[Any]:
    """Add a script's steps to a builder's graph. Return the value of each, or a list for one that splits."""
    values: list[Any] = []

    def resolve(leaf: object) -> object:
        if type(leaf) is Extent:
            return builder.input_at(leaf.input).shape[leaf.dim]
        if type(leaf) is StepResult:
            return values[leaf.step]
        if type(leaf) is ScriptInput:
            return builder.input_at(leaf.place)
        return leaf

    for step in steps:
        builder.types = step.types
        args = _map_leaves(resolve, step.args)
        kwargs = {keyword: _map_leaves(resolve, argument) for keyword, argument in step.kwargs.items()}
        value = RULES[step.name](builder, *args, **kwargs)
        values.append(builder.cast(value, step.types.result) if isinstance(value, AtenValue) else value)
    return values

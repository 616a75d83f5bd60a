"""From nodes of an FX graph to a script that knows no shapes, and from that to a dataflow."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ..memory.adapters import torch_internals
from ..memory.desc import MemoryDesc
from ..memory.dtypes import BOOL, F32, S64, DataType, data_type
from ..memory.errors import Error, Unimplemented
from ..primitives.graph.node import Spec
from .arithmetic import POINTWISE, REDUCTIONS, AtenRule
from .eager import by_name, eager_results
from .movement import CONSTANTS, COPIES, VIEWS
from .sizes import expression, hint, order_of
from .terms import AtenBuilder, AtenTypes, AtenValue

RULES = POINTWISE | REDUCTIONS | VIEWS | CONSTANTS | COPIES
_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
# PyTorch's conversion to these treats overflow in its own way, so they are only read.
_READABLE = {*_TYPES, torch.float8_e4m3fn, torch.float8_e5m2}
_SMOOTH = set("add sub mul div neg lerp prims.fma sqrt rsqrt reciprocal exp tanh sigmoid".split())
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


def name_of(target: Any) -> str | None:
    """The key of an operation's rule: "add" for all its overloads, or else "max.default" or "prims.fma"."""
    if target is operator.getitem:
        return "getitem"
    if not isinstance(target, torch_internals.OpOverload):
        return None
    full = str(target).removeprefix("aten.")
    plain = not torch_internals.schema_of(target).is_mutable or target is torch.ops.aten.copy_.default
    return next((name for name in (full, full.rpartition(".")[0]) if plain and name in RULES), None)


def example(node: fx.Node) -> Any:
    return node.meta.get("val")


def _tensor_of(node: fx.Node) -> torch.Tensor:
    """Its example, or the first of several."""
    value = example(node)
    return value if isinstance(value, torch.Tensor) else value[0]


def device_of(node: fx.Node) -> torch.device:
    return _tensor_of(node).device


class StepResult(NamedTuple):
    step: int


class ScriptInput(NamedTuple):
    place: int


class Extent(NamedTuple):
    """A size that changes from call to call, which an input's shape gives."""

    input: int
    dim: int


class ScriptStep(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    types: AtenTypes


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    plain = isinstance(tree, list) or type(tree) is tuple
    return [_mapped(function, item) for item in tree] if plain else function(tree)


def _is_smooth(node: fx.Node) -> bool:
    """Whether it is arithmetic on one 16-bit type, which is done in f32 and is continuous."""
    tensors = (
        x for x in map(example, (node, *node.all_input_nodes)) if isinstance(x, torch.Tensor) and x.ndim
    )
    smooth = name_of(node.target) in _SMOOTH and not node.kwargs.get("rounding_mode")
    return smooth and {x.dtype for x in tensors} in ({torch.float16}, {torch.bfloat16})


def _types(node: fx.Node, name: str, inside: Container[fx.Node]) -> AtenTypes:
    """A 16-bit value whose one use is in more such arithmetic is not rounded."""
    result = data_type(_tensor_of(node).dtype)
    if _is_smooth(node):
        uses = [user for user in node.users if name_of(user.target) != "copy" or user.args[1] is node]
        carried = len(uses) == 1 and _is_smooth(uses[0]) and all(map(inside.__contains__, node.users))
        return AtenTypes(F32 if carried else result, F32, narrow=True)
    if name not in POINTWISE or result is not BOOL:
        return AtenTypes(result, result)
    operands = fx.node.map_arg(node.args[:2], example)
    kind = torch_internals.PromotionKind.NO_OPMATH
    return AtenTypes(
        result, data_type(torch_internals.elementwise_dtypes(*operands, type_promotion_kind=kind)[1])
    )


class Script:
    """The steps of some nodes, in order, and the nodes outside them that those read.

    Its inputs are those, and last perhaps one tensor whose shape is the `sizes` that no other has.
    """

    def __init__(self, nodes: Sequence[fx.Node]) -> None:
        self.device = device_of(nodes[-1])
        self.inputs: list[fx.Node] = []
        self.sizes: list[fx.Node] = []
        self.results = {node: StepResult(n) for n, node in enumerate(nodes)}
        for node in nodes:
            for source, is_size in _sources(node):
                if not is_size and source not in self.results and source not in self.inputs:
                    self.inputs.append(source)
        self._extents = {
            expression(size): Extent(n, dim)
            for n, source in enumerate(self.inputs)
            for dim, size in enumerate(getattr(example(source), "shape", ()))
            if isinstance(size, torch.SymInt)
        }
        self.steps = [self._step(node) for node in nodes]

    def is_number(self, source: fx.Node) -> bool:
        """Beside tensors on a GPU, one of rank 0 on the host is one too."""
        return getattr(example(source), "device", None) != self.device

    @property
    def has_sizes(self) -> bool:
        """That tensor also tells the device, if there is no other."""
        return bool(self.sizes) or all(map(self.is_number, self.inputs))

    def _size(self, source: fx.Node) -> Extent | int:
        size = example(source)
        if isinstance(size, int) or expression(size).is_number:
            return hint(size)
        if expression(size) not in self._extents:
            self._extents[expression(size)] = Extent(len(self.inputs), len(self.sizes))
            self.sizes.append(source)
        return self._extents[expression(size)]

    def _step(self, node: fx.Node) -> ScriptStep:
        def argument(place: int | str, tree: Any) -> Any:
            def leaf(x: Any) -> Any:
                if not isinstance(x, fx.Node):
                    return x
                if _is_size(node, place, x):
                    return self._size(x)
                return self.results[x] if x in self.results else ScriptInput(self.inputs.index(x))

            return _mapped(leaf, tree)

        name = name_of(node.target) or ""
        args = tuple(argument(*pair) for pair in enumerate(node.args))
        kwargs = {key: argument(key, tree) for key, tree in node.kwargs.items()}
        return ScriptStep(name, args, kwargs, _types(node, name, self.results))

    def specs(self) -> list[Spec]:
        """The inputs as they were traced."""
        found = [_spec(example(source), self.is_number(source)) for source in self.inputs]
        sizes = [hint(example(size)) for size in self.sizes]
        return [*found, *[MemoryDesc(sizes, BOOL)] * self.has_sizes]


def _is_size(node: fx.Node, place: int | str, source: fx.Node) -> bool:
    """Whether a symbolic integer is there as a size, and not as a number to compute with."""
    if not isinstance(example(source), torch.SymInt | int):
        return False
    arguments = torch_internals.schema_of(node.target).arguments
    declared = arguments[place] if isinstance(place, int) else next(a for a in arguments if a.name == place)
    return name_of(node.target) == "arange" or "int" in str(declared.type).lower()


def _sources(node: fx.Node) -> list[tuple[fx.Node, bool]]:
    found: list[tuple[fx.Node, bool]] = []
    for place, tree in (*enumerate(node.args), *node.kwargs.items()):
        fx.node.map_arg(tree, lambda x, place=place: found.append((x, _is_size(node, place, x))))
    return found


def _spec(value: Any, is_number: bool) -> Spec:
    if not is_number:
        return MemoryDesc(list(map(hint, value.shape)), value.dtype)
    if isinstance(value, torch.Tensor):
        return F32 if value.is_floating_point() else BOOL if value.dtype is torch.bool else S64
    kinds: dict[type, DataType] = {torch.SymFloat: F32, float: F32, torch.SymBool: BOOL, bool: BOOL}
    return kinds.get(type(value), S64)


def translated(steps: Sequence[ScriptStep], builder: AtenBuilder) -> list[Any]:
    """The term of each step, or a list of them for one that splits."""
    values: list[Any] = []

    def leaf(x: Any) -> Any:
        if type(x) is Extent:
            return builder.input_at(x.input).shape[x.dim]
        return (
            values[x.step]
            if type(x) is StepResult
            else builder.input_at(x.place)
            if type(x) is ScriptInput
            else x
        )

    for name, args, kwargs, builder.types in steps:
        rule: AtenRule = RULES[name]
        value = rule(builder, *_mapped(leaf, args), **{key: _mapped(leaf, x) for key, x in kwargs.items()})
        values.append(builder.cast(value, builder.types.result) if isinstance(value, AtenValue) else value)
    return values


def _is_only_a_patch(node: fx.Node) -> bool:
    """Return whether a value is only written into other tensors, so that nothing can see its strides."""
    writes = "select_scatter", "slice_scatter"
    return all(name_of(user.target) in writes and user.args[0] is not node for user in node.users)


def _check_values(node: fx.Node, name: str) -> None:
    value, device = example(node), device_of(node)
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise Unimplemented(f"no engine runs on {device}")
    given = [example(source) for source in node.all_input_nodes if name != "getitem"]
    readable = _READABLE if name in VIEWS or name in COPIES else _TYPES
    for each in (*given, *(value if isinstance(value, list | tuple) else [value])):
        if not isinstance(each, torch.Tensor):
            if not isinstance(each, (*_SYMBOLS, int, float)):
                raise Unimplemented("an operand is neither a tensor nor a number")
        elif each.layout is not torch.strided or each.is_nested or each.is_neg():
            raise Unimplemented("a tensor is sparse, nested or lazily negated")
        elif each.dtype not in (_TYPES if each is value and name not in VIEWS else readable):
            raise Unimplemented(f"a tensor is of {each.dtype}")
        elif each.device != device and (each.ndim or each.device.type != "cpu" or name not in POINTWISE):
            raise Unimplemented("it moves data between devices")
    arguments = *node.args, *node.kwargs.values()
    if node.kwargs.get("pin_memory") or any(isinstance(x, complex) for x in arguments):
        raise Unimplemented("it asks for pinned memory, or has a complex number")
    if name not in VIEWS and name != "copy_" and order_of(value) is None and not _is_only_a_patch(node):
        raise Unimplemented("its result has gaps")


def reason_against(node: fx.Node) -> str | None:
    """Why a node stays with PyTorch, or None if it can be translated. That is found by trying it."""
    name = name_of(node.target) if node.op == "call_function" else None
    if name is None or not isinstance(example(node), torch.Tensor | list | tuple):
        return "it has no translation"
    try:
        if name == "getitem":
            source = node.args[0]
            return reason_against(source) if name_of(source.target) in VIEWS else "it has no translation"
        _check_values(node, name)
        script = Script([node])
        (found,) = translated(script.steps, AtenBuilder(script.specs()))
        for size in script.sizes:
            if not torch.fx.experimental.symbolic_shapes.statically_known_true(example(size) >= 0):
                raise Unimplemented("a size may be negative")
        if isinstance(found, AtenValue) and found.shape != tuple(map(hint, example(node).shape)):
            raise Unimplemented("its shape is a special case")
        if name not in VIEWS and node.target.namespace == "aten":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), example)
            eager_results(node.target, by_name(node.target, args, kwargs))
    except Error as error:
        return str(error)
    return None

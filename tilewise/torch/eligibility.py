"""Decides which nodes of an FX graph are translated, and says why each other stays with PyTorch.

No table lists the cases that a rule can do. A node is eligible if its rule succeeds on the traced sizes, and
eager PyTorch accepts it too.
"""

from __future__ import annotations

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..memory.errors import Error, Unimplemented
from .arithmetic import POINTWISE
from .builder import AtenBuilder, AtenValue
from .eager import arguments_by_name, eager_results
from .movement import COPIES, VIEWS
from .rules import WRITES, rule_name
from .scatters import SCATTERS, SCATTERS_IN_PLACE
from .traced import SYMBOLIC_NUMBERS, dense_order, device_of, expression, hint, traced_value
from .translation import Script, translate

_WRITABLE_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
# PyTorch's conversion to fp8 treats overflow in its own way, so fp8 is only read, by views and copies.
_READABLE_TYPES = {*_WRITABLE_TYPES, torch.float8_e4m3fn, torch.float8_e5m2}
_NO_RULE = "it has no translation"


def _is_only_a_patch(node: fx.Node) -> bool:
    """Return whether a value is only written into other tensors, so that nothing can see its strides."""
    scatters = "select_scatter", "slice_scatter"
    return all(rule_name(user.target) in scatters and user.args[0] is not node for user in node.users)


def _check_value(value: object, name: str, device: torch.device, is_result: bool) -> None:
    """Refuse an operand or a result of the rule `name` that a kernel on `device` cannot read or write."""
    if not isinstance(value, torch.Tensor):
        if not isinstance(value, (*SYMBOLIC_NUMBERS, int, float)):
            raise Unimplemented("an operand is neither a tensor nor a number")
        return
    if value.layout is not torch.strided or value.is_nested or value.is_neg():
        raise Unimplemented("a tensor is sparse, nested or lazily negated")
    may_be_fp8 = name in VIEWS or ((name in COPIES or name in WRITES) and not is_result)
    if value.dtype not in (_READABLE_TYPES if may_be_fp8 else _WRITABLE_TYPES):
        raise Unimplemented(f"a tensor is of {value.dtype}")
    may_pass_as_number = not value.ndim and value.device.type == "cpu" and name in POINTWISE
    if value.device != device and not may_pass_as_number:
        raise Unimplemented("it moves data between devices")


def _check_operands_and_results(node: fx.Node, name: str) -> None:
    result, device = traced_value(node), device_of(node)
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise Unimplemented(f"no engine runs on {device}")
    values = [traced_value(source) for source in node.all_input_nodes]
    values += result if isinstance(result, list | tuple) else [result]
    for value in values:
        _check_value(value, name, device, is_result=value is result)
    arguments = *node.args, *node.kwargs.values()
    if node.kwargs.get("pin_memory") or any(isinstance(argument, complex) for argument in arguments):
        raise Unimplemented("it asks for pinned memory, or has a complex number")
    is_scatter = name in SCATTERS or name in SCATTERS_IN_PLACE
    if is_scatter and device.type == "cuda" and torch.are_deterministic_algorithms_enabled():
        raise Unimplemented("the order of equal indices must not change")
    allocates = name not in VIEWS and name not in WRITES
    if allocates and dense_order(result) is None and not _is_only_a_patch(node):
        raise Unimplemented("its result has gaps")


def _check_translation(node: fx.Node) -> None:
    """Translate a node by itself on its traced sizes, and compare the result's shape with PyTorch's."""
    script = Script([node])
    (result,) = translate(script.steps, AtenBuilder(script.specs()))
    for size in script.extra_sizes:  # Each has to be an extent of the size tensor.
        if not statically_known_true(traced_value(size) >= 0):
            raise Unimplemented("a size may be negative")
    if isinstance(result, AtenValue) and result.shape != tuple(map(hint, traced_value(node).shape)):
        raise Unimplemented("its shape is a special case")


def reason_to_keep(node: fx.Node) -> str | None:
    """Return the reason why a node stays with PyTorch, or None if it can be translated."""
    name = rule_name(node.target) if node.op == "call_function" else None
    if name is None or not isinstance(traced_value(node), torch.Tensor | list | tuple):
        return _NO_RULE
    if name == "getitem":  # One piece of a split goes as the split does.
        source = node.args[0]
        return reason_to_keep(source) if rule_name(source.target) in VIEWS else _NO_RULE
    try:
        _check_operands_and_results(node, name)
        _check_translation(node)
        if name not in VIEWS and node.target.namespace == "aten":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), traced_value)
            eager_results(node.target, arguments_by_name(node.target, args, kwargs))
    except Error as error:
        return str(error)
    return None


def _traits(value: object) -> object:
    """Return all of a traced value or of a constant that can decide whether an operation is translated."""
    if isinstance(value, fx.Node):
        return fx.Node, _traits(traced_value(value))
    if isinstance(value, list | tuple):
        return tuple(map(_traits, value))
    if isinstance(value, SYMBOLIC_NUMBERS):
        return type(value), expression(value)
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.layout is not torch.strided or value.is_nested:
        return value.layout, value.is_nested
    return value.dtype, value.device, value.is_neg(), *map(expression, (*value.shape, *value.stride()))


def reasons_to_keep(graph: fx.Graph) -> dict[fx.Node, str | None]:
    """Return `reason_to_keep` for each node. The equal layers of a model are tried only once."""
    reasons, by_traits = {}, {}
    for node in graph.nodes:
        if node.op != "call_function" or rule_name(node.target) in (None, "getitem"):
            reasons[node] = reason_to_keep(node)
            continue
        operands = node, node.args, tuple(node.kwargs.items())
        key = node.target, _traits(operands), _is_only_a_patch(node)
        if key not in by_traits:
            by_traits[key] = reason_to_keep(node)
        reasons[node] = by_traits[key]
    return reasons

"""Lets the result of an elementwise region take over the memory of an operand that is no longer needed.

A residual block then holds two activations at a time, and not three.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch
from torch import fx

from .arithmetic import POINTWISE
from .in_place import aliasing_readers
from .movement import CONVERSIONS, VIEWS
from .rules import rule_name
from .traced import expression, traced_value

aten = torch.ops.aten
# The operations of PyTorch's whose results are sure to be new, and of the type that was traced.
NEW_RESULTS = aten.convolution.default, aten.mm.default, aten.addmm.default, aten.bmm.default
_ELEMENTWISE = {*POINTWISE, *CONVERSIONS}


def _form(node: fx.Node) -> tuple[object, ...]:
    value = traced_value(node)
    return value.dtype, value.device, *map(expression, (*value.shape, *value.stride()))


def _is_elementwise(nodes: Sequence[fx.Node]) -> bool:
    """Return whether a region reads each operand only at the index that it writes, or else through views."""
    for node in nodes:
        name = rule_name(node.target)
        is_view_of_an_operand = name in VIEWS and (
            node.args[0] not in nodes or rule_name(node.args[0].target) in VIEWS
        )
        if name not in _ELEMENTWISE and not is_view_of_an_operand:
            return False
    return True


def choose_donor(
    nodes: Sequence[fx.Node], result: fx.Node, operands: Sequence[fx.Node], has_run: Container[fx.Node]
) -> fx.Node | None:
    """Return one of `operands` whose memory can hold a region's only result, or None.

    Each of them has memory of its own, and `has_run` includes the region. A result that the graph returns is
    not given any, since a kernel of PyTorch's may have chosen other strides than were traced.
    """
    if not _is_elementwise(nodes) or any(reader.op == "output" for reader in aliasing_readers(result)):
        return None
    for operand in operands:
        if _form(operand) != _form(result) or any(rule_name(user.target) in VIEWS for user in operand.users):
            continue
        if all(reader in has_run for reader in aliasing_readers(operand)):
            return operand
    return None

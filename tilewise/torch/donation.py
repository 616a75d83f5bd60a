"""Lets the result of a region take over the memory of an operand that is no longer needed.

A residual block then holds two activations at a time, and not three.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch
from torch import fx

from .arithmetic import POINTWISE
from .in_place import aliasing_readers
from .movement import CONVERSIONS
from .rules import rule_name
from .traced import expression, traced_value

aten = torch.ops.aten
# The operations of PyTorch's whose results are sure to be new, and of the type that was traced.
NEW_RESULTS = aten.convolution.default, aten.mm.default, aten.addmm.default, aten.bmm.default
_ELEMENTWISE = {*POINTWISE, *CONVERSIONS}


def _form(node: fx.Node) -> tuple[object, ...]:
    value = traced_value(node)
    return value.dtype, value.device, *map(expression, (*value.shape, *value.stride()))


def _is_read_in_place(operand: fx.Node, nodes: Sequence[fx.Node]) -> bool:
    """Return whether all that a region computes from an operand is computed element by element."""
    dependents = {operand}
    for node in nodes:
        if not dependents.isdisjoint(node.all_input_nodes):
            if rule_name(node.target) not in _ELEMENTWISE:
                return False
            dependents.add(node)
    return True


def choose_donor(
    nodes: Sequence[fx.Node], result: fx.Node, operands: Sequence[fx.Node], has_run: Container[fx.Node]
) -> fx.Node | None:
    """Return one of `operands` whose memory can hold a region's only result, or None.

    Each of them has memory of its own, and `has_run` includes the region. A result that the graph returns is
    not given any, since a kernel of PyTorch's may have chosen other strides than were traced.
    """
    if any(reader.op == "output" for reader in aliasing_readers(result)):
        return None
    for operand in operands:
        if _form(operand) != _form(result) or not _is_read_in_place(operand, nodes):
            continue
        if all(reader in has_run for reader in aliasing_readers(operand)):
            return operand
    return None

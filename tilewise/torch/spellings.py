"""Quicker ways to call the operations that stay with PyTorch. An ATen overload takes three times as long."""

from __future__ import annotations

import torch
from torch import fx

aten = torch.ops.aten
# A view becomes a reshape, as PyTorch's own kernels may give other strides than were traced.
_METHODS = {
    aten.t.default: "t",
    aten.permute.default: "permute",
    aten.unsqueeze.default: "unsqueeze",
    aten.expand.default: "expand",
    aten.mm.default: "mm",
    aten.bmm.default: "bmm",
    aten.addmm.default: "addmm",
    aten.transpose.int: "transpose",
    aten.view.default: "reshape",
    aten.copy_.default: "copy_",
}
# All but the first are the arithmetic that an optimiser does on the step count of each parameter.
_FUNCTIONS = {
    aten.convolution.default: torch.convolution,
    aten.add.Tensor: torch.add,
    aten.sub.Tensor: torch.sub,
    aten.mul.Tensor: torch.mul,
    aten.div.Tensor: torch.div,
    aten.pow.Scalar: torch.pow,
    aten.neg.default: torch.neg,
    aten.reciprocal.default: torch.reciprocal,
    aten.sqrt.default: torch.sqrt,
}


def use_quick_spelling(node: fx.Node) -> None:
    """Make a node call a method of a tensor, or a function of `torch`, if one does what its overload does."""
    if node.target in _METHODS:
        node.op, node.target = "call_method", _METHODS[node.target]
    elif node.target in _FUNCTIONS:
        node.target = _FUNCTIONS[node.target]

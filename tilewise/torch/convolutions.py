"""Runs the convolutions that stay with PyTorch channels-last, as cuDNN would otherwise do by its own copies.

Each gets a copy before it and a copy after it, so the rest of the graph keeps its traced strides. The copies
are operations of ours. A value that only our pointwise operations read can have any strides, so those that
lead to a convolution become channels-last too. That leaves no copy between two convolutions.
"""

from __future__ import annotations

import torch
from torch import fx

from .arithmetic import POINTWISE
from .eligibility import reasons_to_keep
from .movement import CONVERSIONS
from .pooling import POOLS
from .products import suits_tensor_cores
from .rules import rule_name
from .traced import add_call, dense_order, stride_order, traced_value

aten = torch.ops.aten
_ROW_MAJOR = 0, 1, 2, 3


def _gains(convolution: fx.Node) -> bool:
    """Return whether a convolution is a plain one of images, whose result has its channels in planes."""
    source, weight, *_, is_transposed, _, groups = convolution.args
    if is_transposed or groups != 1 or not all(suits_tensor_cores(traced_value(x)) for x in (source, weight)):
        return False
    result = traced_value(convolution)
    return suits_tensor_cores(result) and dense_order(result) == _ROW_MAJOR


def convolve_channels_last(graph: fx.Graph) -> None:
    """Give channels-last operands to each convolution that gains. The graph must have no backward pass.

    One would save each source in its traced layout, which would then be written twice.
    """
    copies: dict[fx.Node, fx.Node] = {}
    for node in list(graph.find_nodes(op="call_function", target=aten.convolution.default)):
        if not _gains(node):
            continue
        source, weight, *others = node.args
        with graph.inserting_before(node):
            for operand in source, weight:
                if operand not in copies:
                    copies[operand] = _channels_last(graph, operand)
            result = add_call(graph, node.target, copies[source], copies[weight], *others)
            result = add_call(graph, aten.clone.default, result, memory_format=torch.contiguous_format)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
    if copies:
        _spread_backwards(graph, {copy for operand, copy in copies.items() if copy is not operand})


def _with_any_strides(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes that are ours and no views, whose strides need not follow from their operands'."""
    names = {*POINTWISE, *CONVERSIONS, *POOLS}
    return {
        node
        for node, reason in reasons_to_keep(graph).items()
        if not reason and rule_name(node.target) in names
    }


def _spread_backwards(graph: fx.Graph, copies: set[fx.Node]) -> None:
    """Make channels-last each value that leads to one of these copies, if nothing can see its strides."""
    channels_last, with_any_strides = set(copies), _with_any_strides(graph)
    for node in reversed(graph.nodes):
        if channels_last.isdisjoint(node.users) or node not in with_any_strides:
            continue
        value = traced_value(node)
        if dense_order(value) != _ROW_MAJOR or not with_any_strides.issuperset(node.users):
            continue
        with value.fake_mode:
            node.meta["val"] = value.clone(memory_format=torch.channels_last)
        channels_last.add(node)
    for copy in copies:
        if copy.args[0] in channels_last:
            copy.replace_all_uses_with(copy.args[0])
            graph.erase_node(copy)


def _channels_last(graph: fx.Graph, operand: fx.Node) -> fx.Node:
    """Return an operand with its channels innermost, which the weight of a 1x1 convolution has already."""
    if stride_order(traced_value(operand)) in ([0, 2, 3, 1], [0, 1]):
        return operand
    return add_call(graph, aten.clone.default, operand, memory_format=torch.channels_last)

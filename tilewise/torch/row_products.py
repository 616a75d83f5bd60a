"""Translates a linear layer on a single row, as in decoding one token, on the CPU.

Such a product reads each weight once, so memory limits it, and it is a sum like any other of ours. Those run
near the speed of memory, which the libraries' kernels for matrices often miss by half.
"""

from __future__ import annotations

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..primitives import ops
from .builder import AtenBuilder, AtenRule, AtenValue, widened
from .layer_operators import NAMESPACE, linear_on_a_row
from .traced import add_call, stride_order, traced_value

aten = torch.ops.aten
_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_MIN_WEIGHT_BYTES = 1 << 18  # A smaller weight may stay in the cache, where the libraries are quicker.
_MIN_ROW = 64  # elements


def _linear(builder: AtenBuilder, row: AtenValue, weight: AtenValue, bias: AtenValue | None) -> AtenValue:
    wide = widened(builder.types.result)
    terms = builder.apply("mul", ops.strided_slice(row, (None,)), weight, dtype=wide)
    sums = ops.accumulate("sum", terms, -1)
    return sums if bias is None else builder.apply("add", sums, bias, dtype=wide)


ROW_PRODUCTS: dict[str, AtenRule] = {f"{NAMESPACE}.linear_on_a_row": _linear}


def _gains(product: fx.Node) -> bool:
    """Return whether an `mm` or an `addmm` multiplies one row by the transpose of a large, dense weight."""
    operands = list(map(traced_value, product.args))
    *_, row, transposed = operands
    if product.kwargs or not all(x.is_cpu and x.layout is torch.strided for x in operands):
        return False
    if row.dtype not in _TYPES or any(x.dtype is not row.dtype or stride_order(x) is None for x in operands):
        return False
    conditions = (
        row.shape[0] == 1,
        row.shape[1] >= _MIN_ROW,
        transposed.stride(0) == 1,
        transposed.numel() * transposed.itemsize >= _MIN_WEIGHT_BYTES,
    )
    return all(map(statically_known_true, conditions))


def substitute_row_products(graph: fx.Graph) -> None:
    """Replace each product that gains with our operator."""
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, aten.addmm.default) and _gains(node):
            *biases, row, transposed = node.args
            with graph.inserting_before(node):
                weight = add_call(graph, aten.t.default, transposed)
                node.replace_all_uses_with(add_call(graph, linear_on_a_row, row, weight, *biases or [None]))
            graph.erase_node(node)

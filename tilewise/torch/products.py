"""Pads the matrix products that stay with PyTorch, so that they run on its quickest kernels.

Those need the rows of both operands and of the result to be whole 16-byte vectors. With a vocabulary of
100,277 they are not, and a product takes several times as long. The pads, and the slice that undoes them, are
operations of ours, so they join the kernels on either side.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from .traced import add_call, hint, stride_order, traced_value

aten = torch.ops.aten
_DEVICES = ("cuda",)
_TYPES = (torch.float16, torch.bfloat16)
_MULTIPLE = 8  # elements in 16 bytes
_MIN_EXTENT = 256  # With any extent under this, memory limits a product, and a pad costs more than it saves.


def _is_column_major(matrix: torch.Tensor) -> bool:
    row_stride, column_stride = map(hint, matrix.stride())
    return row_stride == 1 and column_stride != 1


def _shortfall(extent: Any) -> int:
    """Return what an extent lacks of a whole vector. One that changes from call to call is left as it is."""
    return -extent % _MULTIPLE if isinstance(extent, int) else 0


def _paddings(a: torch.Tensor, b: torch.Tensor) -> tuple[int, int, int]:
    """Return what to add to m, k and n for a product of (m, k) and (k, n). Only contiguous extents matter."""
    (m, k), n = a.shape, b.shape[1]
    if min(map(hint, (m, k, n))) < _MIN_EXTENT:
        return 0, 0, 0
    runs_along_k = not _is_column_major(a) or _is_column_major(b)
    return _shortfall(m) if _is_column_major(a) else 0, _shortfall(k) if runs_along_k else 0, _shortfall(n)


def suits_tensor_cores(x: Any) -> bool:
    """Return whether an operand is a strided tensor of 16-bit floats on a GPU, with sizes that are known."""
    if not isinstance(x, torch.Tensor) or x.device.type not in _DEVICES or x.dtype not in _TYPES:
        return False
    return x.layout is torch.strided and stride_order(x) is not None


def _is_transpose(node: fx.Node) -> bool:
    return node.target is aten.t.default or (node.target is aten.permute.default and node.args[1] == [1, 0])


class _Padder:
    """A padder pads the products of one graph. Two products share a matrix that both pad."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._padded: dict[tuple[fx.Node, int, int], fx.Node] = {}

    def _padded_matrix(self, matrix: fx.Node, rows: int, columns: int) -> fx.Node:
        """Return a matrix with more rows and columns of zeros, in the same memory order."""
        if not rows and not columns:
            return matrix
        if _is_column_major(traced_value(matrix)):
            transposed = (
                matrix.args[0] if _is_transpose(matrix) else add_call(self._graph, aten.t.default, matrix)
            )
            return add_call(self._graph, aten.t.default, self._padded_matrix(transposed, columns, rows))
        key = matrix, rows, columns
        if key not in self._padded:
            self._padded[key] = add_call(
                self._graph, aten.constant_pad_nd.default, matrix, [0, columns, 0, rows]
            )
            self._sum_from_padded(matrix, self._padded[key])
        return self._padded[key]

    def _sum_from_padded(self, matrix: fx.Node, padded: fx.Node) -> None:
        """Make the later sums of a matrix, such as a bias's gradient, read its padded copy.

        The matrix itself then need not be stored.
        """
        sums = [user for user in matrix.users if user.target is aten.sum.dim_IntList and user > padded]
        if sums:
            for dim, extent in enumerate(traced_value(matrix).shape):
                if isinstance(extent, int):  # Any other has not been padded.
                    padded = add_call(self._graph, aten.slice.Tensor, padded, dim, 0, extent)
            for user in sums:
                user.replace_input_with(matrix, padded)

    def pad(self, product: fx.Node) -> None:
        """Replace an `mm` or an `addmm` with a padded one, if it would gain."""
        *biases, a, b = product.args
        more_m, more_k, more_n = _paddings(traced_value(a), traced_value(b))
        m, n = traced_value(product).shape
        is_vector = all(
            traced_value(x).ndim == 1 and hint(traced_value(x).shape[0]) == hint(n) for x in biases
        )
        if not (more_m or more_k or more_n) or not is_vector:
            return
        with self._graph.inserting_before(product):
            if more_n:
                biases = [
                    add_call(self._graph, aten.constant_pad_nd.default, bias, [0, more_n]) for bias in biases
                ]
            operands = self._padded_matrix(a, more_m, more_k), self._padded_matrix(b, more_k, more_n)
            result = add_call(self._graph, product.target, *biases, *operands, **product.kwargs)
            for dim, extent, more in (0, m, more_m), (1, n, more_n):
                if more:
                    result = add_call(self._graph, aten.slice.Tensor, result, dim, 0, extent)
            if more_m or more_n:  # What follows was traced on a dense result.
                result = add_call(
                    self._graph, aten.clone.default, result, memory_format=torch.contiguous_format
                )
        product.replace_all_uses_with(result)
        self._graph.erase_node(product)
        for operand in dict.fromkeys((a, b)):
            if _is_transpose(operand) and not operand.users:
                self._graph.erase_node(operand)


def pad_products(graph: fx.Graph) -> None:
    """Pad each large product of 16-bit floats on a GPU whose rows are not whole vectors."""
    padder = _Padder(graph)
    for node in list(graph.nodes):
        is_product = node.target in (aten.mm.default, aten.addmm.default)
        if is_product and all(suits_tensor_cores(traced_value(operand)) for operand in node.args):
            padder.pad(node)

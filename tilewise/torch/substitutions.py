"""Replaces some ATen operations with ones that have rules. A rule cannot give two results, for one thing.

Whether an operation can be replaced depends on what reads it, which a decomposition cannot see. So this
rewrites a whole graph: one without gradients, or else the forward and the backward before they are parted.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from .layer_operators import cummax, cummin, keep_mask, max_pool_backward, reverse_cumsum
from .pooling import constant_window
from .traced import add_call, device_of, traced_tensor, traced_value

aten = torch.ops.aten
# For each operation that gives values and indices, the one that gives only the values.
_WITHOUT_INDICES = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
    aten.adaptive_max_pool2d.default: aten.max_pool2d.default,
    aten.adaptive_max_pool3d.default: aten.max_pool3d.default,
    aten.cummax.default: cummax,
    aten.cummin.default: cummin,
}
_ADAPTIVE = aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default
# The gradients of the max pools, with how many axes each pools.
_GRADIENT_RANKS = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
    aten.adaptive_max_pool2d_backward.default: 2,
    aten.adaptive_max_pool3d_backward.default: 3,
}
_DROPPED_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_SEED_LIMIT = (1 << 63) - 1


def _results(node: fx.Node, place: int) -> list[fx.Node]:
    """Return the `getitem` nodes that take one of a node's results."""
    return [user for user in node.users if user.args[1] == place]


def _add_step(node: fx.Node, value: Any, operation: Any, *args: Any) -> fx.Node:
    """Add a call with a traced value before a node, with that node's marks, such as a checkpoint's."""
    with node.graph.inserting_before(node):
        step = node.graph.call_function(operation, args)
    step.meta = {**node.meta, "val": value}
    return step


def _replace(node: fx.Node, *replacements: fx.Node) -> None:
    """Erase a node, having replaced its first few results. Nothing may read the others."""
    for place, replacement in enumerate(replacements):
        for result in _results(node, place):
            result.replace_all_uses_with(replacement)
    for result in list(node.users):
        node.graph.erase_node(result)
    node.graph.erase_node(node)


def _find_maxima_again(backward: fx.Node, options: list[Any]) -> None:
    """Replace the gradient of a max pool with one that reads the source, and not the indices."""
    defaults = [[], [0], [1], False]  # of the options after the window
    arguments = *backward.args[:2], _GRADIENT_RANKS[backward.target], *options, *defaults[len(options) - 1 :]
    backward.replace_all_uses_with(_add_step(backward, traced_value(backward), max_pool_backward, *arguments))
    backward.graph.erase_node(backward)


def _drop_unused_indices(node: fx.Node) -> None:
    """Replace an operation with one that finds no indices, if only a max pool's gradient reads them."""
    source, *options = node.args
    if node.target in _ADAPTIVE:
        x = traced_value(source)
        window = constant_window(x, fx.node.map_arg(options[0], traced_value))
        # Only the adaptive pools refuse integers, and only `max_pool3d` some layouts without a batch.
        if window is None or not x.is_floating_point() or (len(window), x.ndim) == (3, 4):
            return
        options = [window]
    readers = [reader for indices in _results(node, 1) for reader in indices.users]
    if not all(reader.target in _GRADIENT_RANKS and reader.args[1] is source for reader in readers):
        return
    for reader in readers:
        _find_maxima_again(reader, options)
    _replace(node, _add_step(node, traced_value(node)[0], _WITHOUT_INDICES[node.target], source, *options))


def _is_flip(node: fx.Node, dim: int) -> bool:
    return node.target is aten.flip.default and list(node.args[1]) == [dim]


def _scan_in_reverse(cumsum: fx.Node) -> None:
    """Make one operation of a `cumsum` between two flips, as its gradient is. That saves a kernel."""
    (flipped, dim), readers = cumsum.args, list(cumsum.users)
    if cumsum.kwargs or len(readers) != 1 or not (_is_flip(flipped, dim) and _is_flip(readers[0], dim)):
        return
    graph, (flipped_back,) = cumsum.graph, readers
    scan = _add_step(cumsum, traced_value(flipped_back), reverse_cumsum, flipped.args[0], dim)
    flipped_back.replace_all_uses_with(scan)
    for node in flipped_back, cumsum, flipped:
        if not node.users:
            graph.erase_node(node)


def _may_use_our_bits(dropout: fx.Node) -> bool:
    """Return whether a `native_dropout` is of the forward pass, and draws bits for a tensor of floats."""
    source, p, is_training = dropout.args
    x = traced_value(source)
    if x.dtype not in _DROPPED_TYPES or x.device.type not in ("cpu", "cuda") or not x.ndim:
        return False
    is_forward = dropout.meta.get("partitioner_tag") != "is_backward"
    return is_forward and is_training is not False and isinstance(p, float) and 0 < p < 1


def _draw_seeds(first_dropout: fx.Node, count: int) -> fx.Node:
    """Add one draw of some seeds from PyTorch's generator, before the first dropout that needs one.

    The draw has none of that dropout's marks, so a checkpoint saves the seeds and does not draw them again.
    """
    graph, x = first_dropout.graph, traced_tensor(first_dropout)
    args, options = (-_SEED_LIMIT, _SEED_LIMIT, [count]), {"dtype": torch.int64, "device": x.device}
    with graph.inserting_before(first_dropout):
        seeds = graph.call_function(aten.randint.low, args, options)
    with x.fake_mode:
        seeds.meta["val"] = aten.randint.low(*args, **options)
    return seeds


def _use_our_bits(dropout: fx.Node, seeds: fx.Node, place: int) -> None:
    """Replace a `native_dropout` with a mask of bools from one of the seeds, and a product with that."""
    graph, (source, p, _) = dropout.graph, dropout.args
    result, mask_value = traced_value(dropout)
    with graph.inserting_before(dropout):
        # This view stays with PyTorch. A `select` would put its index in a script, which no two layers share.
        seed = add_call(graph, aten.as_strided.default, seeds, [], [], place)
        size = [
            extent if isinstance(extent, int) else add_call(graph, aten.sym_size.int, source, dim)
            for dim, extent in enumerate(traced_value(source).shape)
        ]
    mask = _add_step(dropout, mask_value, keep_mask, seed, size, p)
    with result.fake_mode:
        masked = _add_step(dropout, torch.empty_like(result), aten.mul.Tensor, source, mask)
    _replace(dropout, _add_step(dropout, result, aten.mul.Tensor, masked, 1 / (1 - p)), mask)


def _substitute_dropouts(graph: fx.Graph) -> None:
    by_device: dict[torch.device, list[fx.Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        if _may_use_our_bits(node):
            by_device.setdefault(device_of(node), []).append(node)
    for dropouts in by_device.values():
        seeds = _draw_seeds(dropouts[0], len(dropouts))
        for place, dropout in enumerate(dropouts):
            _use_our_bits(dropout, seeds, place)


def substitute_layers(module: fx.GraphModule, keeps_dropout: bool) -> None:
    """Rewrite the max pools, the scans and the dropouts of a graph, where they can then be translated."""
    for node in list(module.graph.nodes):
        if node.target in _WITHOUT_INDICES:
            _drop_unused_indices(node)
        elif node.target is aten.cumsum.default:
            _scan_in_reverse(node)
    if not keeps_dropout:
        _substitute_dropouts(module.graph)
    module.recompile()

"""Restores scatters that write in place to a graph's inputs.

AOTAutograd turns `cache.index_copy_(...)` into `new = index_copy(cache, ...)`, and a `cache.copy_(new)` at
the end of the graph. That copies the whole cache twice to change a few elements. The same happens to
`tw.scatter`, whose custom operation is wrapped in one that writes to a clone.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ..memory.adapters.torch_internals import CLONED_BASES, WRITTEN_BASES

aten = torch.ops.aten


def _in_place_scatters() -> dict[Any, Any]:
    """Return the in-place form of each overload of the scatters."""
    forms = {}
    for name in ("index_put", "index_copy", "index_add", "scatter", "scatter_add"):
        functional, in_place = getattr(aten, name), getattr(aten, f"{name}_")
        for overload in ("default", "src", "value"):
            if overload in functional.overloads():
                forms[getattr(functional, overload)] = getattr(in_place, overload)
    return forms


_IN_PLACE_SCATTERS = _in_place_scatters()


def _may_alias_its_input(node: fx.Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view or node.target in (operator.getitem, aten._unsafe_view.default)


def aliasing_readers(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the nodes that use a node's memory, directly or through views of any kind."""
    for user in node.users:
        yield from aliasing_readers(user) if _may_alias_its_input(user) else [user]


def _can_scatter_in_place(write: fx.Node, positions: dict[fx.Node, int]) -> bool:
    """Return whether a `copy_` stores a scatter into the input it came from, whose old values are dead."""
    target, scatter = write.args[:2]
    if (
        scatter.target not in _IN_PLACE_SCATTERS
        or scatter.args[0] is not target
        or target.op != "placeholder"
    ):
        return False
    later_readers = [node for node in aliasing_readers(target) if positions[node] >= positions[scatter]]
    if sorted(later_readers, key=positions.__getitem__) != [scatter, write]:
        return False
    other_operands: list[fx.Node] = []
    fx.node.map_arg((scatter.args[1:], scatter.kwargs), other_operands.append)
    is_returned = any(node.op == "output" for node in aliasing_readers(scatter))
    return target not in other_operands and not is_returned


def _our_writes(write: fx.Node, positions: dict[fx.Node, int]) -> list[tuple[fx.Node, int]]:
    """Return the calls of ours that lead from an input to what a `copy_` stores in it, if they need no clone.

    Each comes with the place of that input among the tensors that it writes.
    """
    target, value = write.args[:2]
    if target.op != "placeholder" or any(node.op == "output" for node in aliasing_readers(value)):
        return []
    calls = []
    while value is not target:
        if value.target is not operator.getitem:
            return []
        call, result = value.args
        if WRITTEN_BASES not in call.kwargs or not str(call.args[0]).startswith("tilewise."):
            return []
        calls.append((call, result - 1))  # The first result is that of the operation itself.
        value = call.kwargs[WRITTEN_BASES][result - 1]
        if any(positions[node] > positions[call] and node is not write for node in aliasing_readers(value)):
            return []
    return calls


def restore_in_place(graph: fx.Graph) -> None:
    """Let PyTorch scatter straight into an input, such as a cache, if nothing needs its old values."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if _can_scatter_in_place(write, positions):
            scatter = write.args[1]
            scatter.target = _IN_PLACE_SCATTERS[scatter.target]
            write.replace_all_uses_with(scatter)
            graph.erase_node(write)
        elif calls := _our_writes(write, positions):
            for call, place in calls:
                cloned = call.kwargs.get(CLONED_BASES, range(len(call.kwargs[WRITTEN_BASES])))
                call.update_kwarg(CLONED_BASES, tuple(other for other in cloned if other != place))
            write.replace_all_uses_with(write.args[1])
            graph.erase_node(write)

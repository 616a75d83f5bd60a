"""Writes to a graph's inputs, which AOTAutograd turns into a new value and a copy at the end."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch
from torch import fx

aten = torch.ops.aten
_SCATTERS = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for name in ("index_put", "index_copy", "index_add", "scatter", "scatter_add")
    for overload in ("default", "src", "value")
    if overload in getattr(aten, name).overloads()
}


def _may_alias(node: fx.Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view or node.target in (operator.getitem, aten._unsafe_view.default)


def aliasing_readers(node: fx.Node) -> Iterator[fx.Node]:
    """What reads its memory, through views of any kind."""
    for user in node.users:
        yield from aliasing_readers(user) if _may_alias(user) else [user]


def restore_in_place(graph: fx.Graph) -> None:
    """Let PyTorch scatter straight into an input, such as a cache, if its old values are done with."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, value = write.args[:2]
        if value.target not in _SCATTERS or value.args[0] is not target or target.op != "placeholder":
            continue
        later = [node for node in aliasing_readers(target) if places[node] >= places[value]]
        others = list[fx.Node]()
        fx.node.map_arg((value.args[1:], value.kwargs), others.append)
        escapes = any(node.op == "output" for node in aliasing_readers(value))
        if sorted(later, key=places.__getitem__) == [value, write] and target not in others and not escapes:
            value.target = _SCATTERS[value.target]
            write.replace_all_uses_with(value)
            graph.erase_node(write)

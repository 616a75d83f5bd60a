"""Restores the writes to parts of a graph's inputs, so that each costs only the elements that it names.

AOTAutograd makes every write functional. For an input `cache`, `cache[1].index_copy_(0, at, k)` becomes:

    layer = select(cache, 0, 1)
    new_layer = index_copy(layer, 0, at, k)
    new_cache = select_scatter(cache, new_layer, 0, 1)
    copy_(cache, new_cache)

That copies the whole cache twice. Here each such value gets a **location**: the **area** of the input that
it stands for, and the last **edit** that it has seen. `new_layer` and `new_cache` have the same edit, and the
areas `cache[1]` and `cache`. If nothing reads a value after a later edit, the edits are done in place.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ..memory.adapters import torch_internals
from ..memory.adapters.torch_internals import CLONED_BASES, WRITTEN_BASES
from .rules import rule_name
from .scatters import SCATTERS_IN_PLACE
from .traced import add_call, expression, traced_value

aten = torch.ops.aten
# For each operation that puts a patch into a view of its first argument, that view.
_PATCHED_VIEWS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.copy.default: aten.alias.default,
}
# The views that show every element of their operand.
_REARRANGING = set("alias detach view _unsafe_view t transpose permute squeeze unsqueeze".split())


def _may_alias_its_input(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _may_alias_its_input(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def root_of(node: fx.Node) -> fx.Node:
    """Return the node whose memory a node is a view of, or else the node itself."""
    return root_of(node.args[0]) if _may_alias_its_input(node) else node


def aliasing_readers(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the nodes that use a node's memory, directly or through views of any kind."""
    for user in node.users:
        yield from aliasing_readers(user) if _may_alias_its_input(user) else [user]


class _NotInPlace(Exception):
    """The writes to an input must stay as they were traced."""


class _Edit(NamedTuple):
    """An edit is one write to an area of the input."""

    node: fx.Node  # the one that gives the new value
    writer: fx.Node  # the one that reads the old value. It is `node`, unless that is a result of our call.


class _Location(NamedTuple):
    area: Any  # a fake view of the input, or a list of those for a split
    edits: tuple[_Edit, ...]  # all that the value has seen, in order
    edits_inside: int  # how many of the last edits are known to have written only inside the area


def _area_key(area: torch.Tensor) -> Hashable:
    """Return a key that is equal for areas which have the same elements at the same indices."""
    shape = tuple(map(expression, area.shape))
    strides = [expression(area.stride(dim)) for dim, extent in enumerate(shape) if extent != 1]
    return area.dtype, expression(area.storage_offset()), shape, *strides


def _in_place_form(node: fx.Node) -> Any:
    """Return the overload that does a scatter in place, or None if the node is no scatter."""
    packet, _, overload = str(node.target).removeprefix("aten.").partition(".")
    if f"{packet}_.{overload}" not in SCATTERS_IN_PLACE:
        return None
    return getattr(getattr(aten, f"{packet}_"), overload)


def _base_written_by_us(node: fx.Node) -> fx.Node | None:
    """Return the old value of a tensor that `tilewise::call_into` writes, given the node of its new value."""
    if node.target is not operator.getitem:
        return None
    call, result = node.args
    if WRITTEN_BASES not in call.kwargs or not str(call.args[0]).startswith("tilewise.") or not result:
        return None
    return call.kwargs[WRITTEN_BASES][result - 1]  # The first result is that of the operation itself.


def _outputs_that_alias_inputs(graph: fx.Graph) -> set[int]:
    """Return the places of the outputs that the user's function gave as an input, or as a view of one."""
    context = torch_internals.TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return set()
    kinds = [info.output_type.name for info in context.fw_metadata.output_info]
    return {
        place
        for place, desc in enumerate(graph.output_node().meta.get("desc", ()))
        if type(desc) is torch_internals.PlainAOTOutput and kinds[desc.idx] in ("is_input", "alias_of_input")
    }


class _InputWrites:
    """The locations of the values that come from one input, on the way to the `copy_` that stores it.

    The constructor raises `_NotInPlace` unless the edits can be done in place.
    """

    def __init__(self, graph: fx.Graph, store: fx.Node) -> None:
        self._graph, self._store = graph, store
        self._input: fx.Node = store.args[0]
        self._locations = {self._input: _Location(traced_value(self._input), (), 0)}
        self._views = {_area_key(traced_value(self._input)): self._input}  # one node for each area
        for node in graph.nodes:
            if location := self._location_of(node):
                self._locations[node] = location

        stored = self._locations.get(store.args[1])
        if not stored or _area_key(stored.area) != _area_key(traced_value(self._input)):
            raise _NotInPlace
        self._edits = stored.edits
        # A value with any other edit is an ordinary tensor, as the result of an `index_put` may be.
        self._locations = {
            node: location
            for node, location in self._locations.items()
            if location.edits == self._edits[: len(location.edits)]
        }
        self._check_readers()

    def _area_of(self, node: fx.Node, view: Any, args: Sequence[Any]) -> Any:
        """Return a view of the area of a node's first argument."""
        args, kwargs = fx.node.map_arg((args, node.kwargs), traced_value)
        try:
            with traced_value(self._input).fake_mode:
                return view(self._locations[node.args[0]].area, *args, **kwargs)
        except (RuntimeError, ValueError):  # The traced value was dense, but no view reshapes its area.
            raise _NotInPlace from None

    def _location_of(self, node: fx.Node) -> _Location | None:
        our_base = _base_written_by_us(node)
        base = our_base or next(iter(node.args), None)
        if not isinstance(base, fx.Node) or base not in self._locations:
            return None
        if "as_strided" in str(node.target) or node.meta.get("unbacked_bindings"):
            raise _NotInPlace
        area, edits, edits_inside = self._locations[base]
        if _may_alias_its_input(node):
            is_whole = (rule_name(node.target) or "").removesuffix(".default") in _REARRANGING
            viewed = self._area_of(node, node.target, node.args[1:])
            return _Location(viewed, edits, edits_inside if is_whole else 0)
        if node.target in _PATCHED_VIEWS and self._is_patch_in_place(node):
            all_edits = self._locations[node.args[1]].edits
        elif our_base or node.target in _PATCHED_VIEWS or _in_place_form(node):
            all_edits = (*edits, _Edit(node, node.args[0] if our_base else node))
        else:
            return None
        return _Location(area, all_edits, edits_inside + len(all_edits) - len(edits))

    def _is_patch_in_place(self, node: fx.Node) -> bool:
        """Return whether a node only puts back an area of its first argument, after some edits of that."""
        base, patch = self._locations[node.args[0]], self._locations.get(node.args[1])
        if patch is None or patch.edits[: len(base.edits)] != base.edits:
            return False
        area = self._area_of(node, _PATCHED_VIEWS[node.target], _view_arguments(node))
        are_inside = len(patch.edits) - len(base.edits) <= patch.edits_inside
        return are_inside and _area_key(area) == _area_key(patch.area)

    def _check_readers(self) -> None:
        """Refuse a value that is read after a later edit, or that is returned as a tensor of its own."""
        positions = {node: position for position, node in enumerate(self._graph.nodes)}
        writers = {edit.writer for edit in self._edits}
        may_be_returned = _outputs_that_alias_inputs(self._graph)
        for node, location in self._locations.items():
            later_edits = self._edits[len(location.edits) :]
            for user in node.users:
                if user is self._store or (user in self._locations and user not in writers):
                    continue
                if user.op == "output":
                    places = {place for place, output in enumerate(user.args[0]) if output is node}
                    if not places <= may_be_returned:
                        raise _NotInPlace
                elif later_edits and positions[user] > positions[later_edits[0].writer]:
                    raise _NotInPlace

    def rewrite(self) -> None:
        """Do the edits in place, and make each value that has a location a view of the input."""
        self._store.replace_all_uses_with(self._input)
        self._graph.erase_node(self._store)
        edits = {edit.node: edit for edit in self._edits}
        for node, location in list(self._locations.items())[1:]:
            if node in edits and node is not edits[node].writer:
                _stop_cloning(node)
            elif node in edits:
                with self._graph.inserting_before(node):
                    self._add_write(node)
            if _may_alias_its_input(node):
                node.meta["val"] = location.area
            if torch.is_tensor(location.area):
                self._share_view(node, location.area)

    def _share_view(self, node: fx.Node, area: torch.Tensor) -> fx.Node:
        """Return the first node that has this area, and let it replace any later one."""
        first = self._views.setdefault(_area_key(area), node)
        if first is not node:
            node.replace_all_uses_with(first)
            self._graph.erase_node(node)
        return first

    def _add_write(self, node: fx.Node) -> None:
        def apart(operand: fx.Node) -> fx.Node:
            """Return an operand that does not overlap what is written."""
            is_inside = root_of(operand) is self._input
            return add_call(self._graph, aten.clone.default, operand) if is_inside else operand

        target, *operands = node.args
        if node.target in _PATCHED_VIEWS:
            view = _PATCHED_VIEWS[node.target]
            target = add_call(self._graph, view, target, *_view_arguments(node), **node.kwargs)
            target = self._share_view(target, traced_value(target))
            write = self._graph.call_function(aten.copy_.default, (target, apart(operands[0])))
        else:
            operands, kwargs = fx.node.map_arg((operands, node.kwargs), apart)
            write = self._graph.call_function(_in_place_form(node), (target, *operands), kwargs)
        write.meta["val"] = traced_value(target)


def _view_arguments(node: fx.Node) -> Sequence[Any]:
    """Return the arguments of the view that a node of `_PATCHED_VIEWS` writes. A `copy` has none."""
    return () if node.target is aten.copy.default else node.args[2:]


def _stop_cloning(result: fx.Node) -> None:
    """Make a call of ours write the tensor itself for one of its results, and not a clone."""
    call, place = result.args
    cloned = call.kwargs.get(CLONED_BASES, range(len(call.kwargs[WRITTEN_BASES])))
    call.update_kwarg(CLONED_BASES, tuple(other for other in cloned if other != place - 1))


def _may_be_edited(value: fx.Node) -> bool:
    """Return whether a value that is stored is worth the search for its edits. Most are computed whole."""
    value = root_of(value)
    return bool(value.target in _PATCHED_VIEWS or _in_place_form(value) or _base_written_by_us(value))


def restore_in_place(graph: fx.Graph) -> None:
    """Write straight into the parts of each input, such as a cache, if nothing needs its old values."""
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if store.args[0].op == "placeholder" and _may_be_edited(store.args[1]):
            with contextlib.suppress(_NotInPlace):
                _InputWrites(graph, store).rewrite()

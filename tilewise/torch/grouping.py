"""Rewrites an FX graph of ATen operations so that each run of those that we translate is one call.

An operation that we translate is put off, in one group with those that it reads, until something of
PyTorch's needs the group or nothing more can join it. All else keeps its order. Views and constant tensors
belong to no group: each one that reads them repeats them, and PyTorch makes any that it needs itself. So
what is a view stays one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from .arithmetic import POINTWISE, REDUCTIONS
from .in_place import aliasing_readers
from .movement import CONSTANTS, VIEWS
from .regions import AtenRegion, Output, region_of
from .sizes import expression, hint, order_of
from .tensors import sized
from .translation import Script, device_of, example, name_of, reason_against

_REPEATS = 4  # from which a value is stored, rather than computed again for each element that it meets
_CHEAP = {"add", "sub", "mul", "neg", "clone", "_to_copy", "prims.convert_element_type", "full_like"}
aten = torch.ops.aten
# A method is called in a third of the time. A view becomes a reshape, as PyTorch's own kernels may give other
# strides than were traced.
_METHODS = {
    **{
        getattr(aten, name).default: name
        for name in ("t", "permute", "unsqueeze", "expand", "mm", "bmm", "addmm")
    },
    aten.transpose.int: "transpose",
    aten.view.default: "reshape",
}


class Fusion(NamedTuple):
    nodes: list[fx.Node]
    script: Script
    region: AtenRegion


class _OpenRegion:
    def __init__(self) -> None:
        self.nodes: set[fx.Node] = set()
        self.until = 0  # the place of the last operation that may join it


def _size(node: fx.Node) -> int:
    return math.prod(map(hint, example(node).shape))


def _is_host_arithmetic(node: fx.Node) -> bool:
    """On numbers that are held as tensors. A kernel would repeat it for every element."""
    values = [example(each) for each in (node, *node.all_input_nodes)]
    return all(not isinstance(x, torch.Tensor) or (x.is_cpu and not x.ndim) for x in values)


class Grouping:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.fusions = fx.Graph(), list[Fusion]()
        self.reasons = {node: reason_against(node) for node in graph.nodes}  # for staying with PyTorch
        self.kept: list[fx.Node] = []
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        ours = [node for node, reason in self.reasons.items() if reason is None]
        self._floating = {node for node in ours if name_of(node.target) in VIEWS.keys() | CONSTANTS.keys()}
        self._joining = set(ours) - self._floating
        for node in filter(_is_host_arithmetic, list(self._joining)):
            self._joining.remove(node)
            self.reasons[node] = "it is arithmetic on numbers"
        self._made: dict[fx.Node, fx.Node] = {}
        self._sizes: dict[Any, fx.Node] = {}  # by expression
        self._pending: dict[fx.Node, _OpenRegion] = {}
        self._writes: dict[fx.Node, fx.Node] = {}  # the pending write to each input

        # It takes a list and empties it, so that each input is freed after its last use.
        given = self.graph.placeholder("inputs")
        for index, node in enumerate(graph.find_nodes(op="placeholder")):
            self._note(node, self.graph.call_function(operator.getitem, (given, index)))
        self.graph.call_method("clear", (given,))
        for node in graph.nodes:
            if node not in self._made and node not in self._floating:
                self._join(node) if self._may_join(node) else self._keep(node)

    def _bases(self, node: fx.Node) -> Iterator[fx.Node]:
        """What it reads, through any views."""
        for source in node.all_input_nodes:
            yield from self._bases(source) if source in self._floating else [source]

    def _readers(self, node: fx.Node) -> Iterator[fx.Node]:
        for user in node.users:
            yield from self._readers(user) if user in self._floating else [user]

    def _note(self, node: fx.Node, made: fx.Node) -> None:
        self._made[node] = made
        if isinstance(size := example(node), torch.SymInt):
            self._sizes.setdefault(expression(size), made)

    def _value(self, node: fx.Node) -> fx.Node:
        """The node of the new graph that gives it."""
        if (needed := self._writes.get(node, node)) in self._pending:
            self._flush(self._pending[needed])
        if node not in self._made:
            self._copy(node)
        return self._made[node]

    def _copy(self, node: fx.Node) -> None:
        values = {source: self._value(source) for source in node.all_input_nodes}
        self._note(node, made := self.graph.node_copy(node, values.__getitem__))
        if node.target in _METHODS:
            made.op, made.target = "call_method", _METHODS[node.target]
        self.kept.append(node)

    def _keep(self, node: fx.Node) -> None:
        if node.target is aten.sym_size.int and (known := self._sizes.get(expression(example(node)))):
            return self._note(node, known)  # or its tensor would have to be made now
        if node.op == "output" or getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            while self._pending:
                self._flush(next(iter(self._pending.values())))
        for base in self._bases(node):
            self._value(base)
        self._copy(node)

    def _may_join(self, node: fx.Node) -> bool:
        """A write to an input joins only the group that computes its value, which then needs no copy."""
        if node in self._joining and name_of(node.target) == "copy_":
            target, value = node.args[:2]
            if target.op != "placeholder" or value not in self._pending or target in self._writes:
                self.reasons[node] = "what it copies is in memory"
                return False
        return node in self._joining

    def _must_precede(self, source: fx.Node, node: fx.Node) -> bool:
        group = self._pending[source].nodes
        if name_of(source.target) == "copy_" or device_of(source) != device_of(node):
            return True
        if name_of(node.target) not in POINTWISE or _size(node) < _REPEATS * _size(source):
            return False
        names = {name_of(each.target) for each in group}
        return not names <= _CHEAP and not names & REDUCTIONS.keys()

    def _join(self, node: fx.Node) -> None:
        for base in self._bases(node):
            if base in self._writes or (base in self._pending and self._must_precede(base, node)):
                self._value(base)
        related = list(self._bases(node))
        if name_of(node.target) == "copy_":  # whatever still has to read the old values does so in its group
            self._writes[node.args[0]] = node
            related += aliasing_readers(node.args[0])
        groups = {self._pending[each] for each in related if each in self._pending}
        group = max(groups, key=lambda each: len(each.nodes), default=_OpenRegion())
        for member in (node, *(member for other in groups - {group} for member in other.nodes)):
            group.nodes.add(member)
            self._pending[member] = group
        readers = [self._places[reader] for reader in self._readers(node) if reader in self._joining]
        group.until = max([*readers, *(other.until for other in groups)], default=0)
        if group.until <= self._places[node]:
            self._flush(group)

    def _with_floating(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        found, left = set[fx.Node](), list(nodes)
        while left:
            if (node := left.pop()) not in found:
                found.add(node)
                left += (source for source in node.all_input_nodes if source in self._floating)
        return sorted(found, key=self._places.__getitem__)

    def _flush(self, group: _OpenRegion) -> None:
        nodes = self._with_floating(group.nodes)
        members = [node for node in nodes if node in group.nodes]
        writes = [node for node in members if name_of(node.target) == "copy_"]
        results = [n for n in members if n not in writes and not group.nodes.issuperset(self._readers(n))]
        for node in members:
            del self._pending[node]
        for node in writes:
            del self._writes[node.args[0]]
        if not writes and not results:
            return
        script = Script(nodes)
        outputs: list[Output] = [(script.results[node].step, None) for node in writes]
        for node in results:
            row_major = tuple(range(example(node).ndim))  # for a patch whose traced result has gaps
            outputs.append((script.results[node].step, order_of(example(node)) or row_major))
        region = region_of(script, outputs)
        operands = [self._operand(script, source) for source in script.inputs]
        if script.has_sizes:
            operands.append(self.graph.call_function(sized, (script.device, *map(self._value, script.sizes))))
        call = self.graph.call_function(region, (*operands, *(self._value(node.args[0]) for node in writes)))
        for index, node in enumerate((*writes, *results)):
            self._made[node] = (
                self.graph.call_function(operator.getitem, (call, index)) if outputs[1:] else call
            )
        self.fusions.append(Fusion(nodes, script, region))

    def _operand(self, script: Script, source: fx.Node) -> fx.Node:
        held = script.is_number(source) and isinstance(example(source), torch.Tensor)
        return self.graph.call_method("item", (self._value(source),)) if held else self._value(source)

"""Rewrites an FX graph of ATen operations so that each region of those that we translate is one call.

The graph is walked in order, and each node is one of three kinds:

- A **kept** node stays with PyTorch. Kept nodes keep their order.
- A **fusible** node is put off. It joins an **open region**, together with the open regions that it reads. A
  region is **closed**, and its call is emitted, when a kept node needs it or nothing more can join it.
- A **floating** node is a view or a constant tensor, and belongs to no region. Each region that reads it
  repeats it, and PyTorch makes it too if a kept node needs it. So what is a view stays one. A value that is
  cheaper to repeat than to store also floats, once its region has been closed.

In `y = (x * 2).t(); z = (y + 1) @ w`, the `mul` opens a region, the `add` joins it through the floating `t`,
and the region is closed before the kept `mm`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import fx

from ..memory.adapters.torch_internals import CLONED_BASES
from .arithmetic import POINTWISE, REDUCTIONS
from .donation import NEW_RESULTS, choose_donor
from .eligibility import reason_to_keep
from .in_place import aliasing_readers, root_of
from .movement import CONSTANTS, CONVERSIONS, VIEWS
from .regions import AtenRegion, RegionOutput, region_of
from .row_products import ROW_PRODUCTS
from .rules import WRITES, rule_name
from .spellings import use_quick_spelling
from .tensors import size_tensor
from .traced import dense_order, device_of, expression, hint, traced_value
from .translation import Script

aten = torch.ops.aten
# A value that is broadcast to at least so many times its size is stored, rather than computed again for each
# element that it meets, unless it comes from cheap operations alone.
_STORED_BROADCAST = 4
_MAX_REPEATED = 12  # the operations that may be computed again, to save storing one value
_CHEAP = {"add", "sub", "mul", "neg", "clone", "_to_copy", "prims.convert_element_type", "full_like"}


class Fusion(NamedTuple):
    """A fusion is one call of a region in the new graph, with the nodes of the old one that it replaces."""

    nodes: list[fx.Node]
    script: Script
    region: AtenRegion
    targets: list[fx.Node]  # the old nodes whose tensors it is given to write


class _OpenRegion:
    def __init__(self) -> None:
        self.nodes: set[fx.Node] = set()
        self.last_reader = 0  # the position of the last fusible node that reads it, and so may join it


def _element_count(node: fx.Node) -> int:
    return math.prod(map(hint, traced_value(node).shape))


def _bytes(node: fx.Node) -> int:
    value = traced_value(node)
    return _element_count(node) * value.itemsize if torch.is_tensor(value) else 0


def _is_write(node: fx.Node) -> bool:
    return rule_name(node.target) in WRITES


def _is_mutating(node: fx.Node) -> bool:
    """Return whether a node is any operation that writes to one of its arguments."""
    schema = getattr(node.target, "_schema", None)
    return bool(schema is not None and schema.is_mutable) or CLONED_BASES in node.kwargs


def _is_host_arithmetic(node: fx.Node) -> bool:
    """Return whether a node works on numbers held as tensors. A kernel would repeat it for each element."""
    values = map(traced_value, (node, *node.all_input_nodes))
    return all(value.is_cpu and not value.ndim for value in values if isinstance(value, torch.Tensor))


class Grouping:
    """A grouping is the rewrite of one graph, which its constructor does.

    Attributes:
        graph: the new graph. It takes one list of inputs, and empties it.
        fusions: the calls of regions in the new graph.
        kept: the old nodes that have been copied into the new graph.
        reasons: for each old node, why it stays with PyTorch, or None.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = fx.Graph()
        self.fusions: list[Fusion] = []
        self.kept: list[fx.Node] = []
        self.reasons = {node: reason_to_keep(node) for node in graph.nodes}
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._floating: set[fx.Node] = set()
        self._fusible: set[fx.Node] = set()
        self._has_run: set[fx.Node] = set()  # the old nodes that have been emitted, and will not be again
        self._new_nodes: dict[fx.Node, fx.Node] = {}  # for each old node that has been emitted
        self._new_sizes: dict[object, fx.Node] = {}  # the new node of each symbolic size, by its expression
        self._open: dict[fx.Node, _OpenRegion] = {}  # the region of each node that has been put off
        self._open_writes: dict[fx.Node, fx.Node] = {}  # for an input, the write to it that has been put off

        for node in graph.nodes:
            self._classify(node)
        self._emit_inputs(graph.find_nodes(op="placeholder"))
        for node in graph.nodes:
            if node in self._new_nodes or node in self._floating:
                continue
            if node not in self._fusible:
                self._keep(node)
            elif _is_write(node):
                self._write(node)
            else:
                self._join(node)

    def _classify(self, node: fx.Node) -> None:
        if self.reasons[node] is not None:
            return
        name = rule_name(node.target)
        if name in VIEWS and any(_is_write(user) and user.args[0] is node for user in node.users):
            self.reasons[node] = "it is written"
        elif name in VIEWS or name in CONSTANTS:
            self._floating.add(node)
        elif _is_host_arithmetic(node):
            self.reasons[node] = "it is arithmetic on numbers"
        else:
            self._fusible.add(node)

    def _bases(self, node: fx.Node) -> Iterator[fx.Node]:
        """Yield the nodes that a node reads, looking through floating ones."""
        for source in node.all_input_nodes:
            yield from self._bases(source) if source in self._floating else [source]

    def _readers(self, node: fx.Node) -> Iterator[fx.Node]:
        """Yield the nodes that read a node, looking through floating ones."""
        for user in node.users:
            yield from self._readers(user) if user in self._floating else [user]

    # Emitting what stays with PyTorch.

    def _emit_inputs(self, placeholders: Iterable[fx.Node]) -> None:
        """Unpack the list of inputs and then empty it, so that each input is freed after its last use."""
        inputs = self.graph.placeholder("inputs")
        for index, node in enumerate(placeholders):
            self._set_new_node(node, self.graph.call_function(operator.getitem, (inputs, index)))
        self.graph.call_method("clear", (inputs,))

    def _set_new_node(self, node: fx.Node, new_node: fx.Node) -> None:
        self._new_nodes[node] = new_node
        value = traced_value(node)
        if isinstance(value, torch.SymInt):
            self._new_sizes.setdefault(expression(value), new_node)

    def _materialise(self, node: fx.Node) -> fx.Node:
        """Return the new node that gives an old node's value, having emitted whatever that takes.

        That closes the region which computes the node, or which writes to its memory.
        """
        producer = self._open_writes.get(root_of(node), node)
        if producer in self._open:
            self._close(self._open[producer])
        if node not in self._new_nodes:
            self._emit_copy(node)
        return self._new_nodes[node]

    def _emit_copy(self, node: fx.Node) -> None:
        sources = {source: self._materialise(source) for source in node.all_input_nodes}
        new_node = self.graph.node_copy(node, sources.__getitem__)
        self._set_new_node(node, new_node)
        use_quick_spelling(new_node)
        self.kept.append(node)
        if node not in self._floating and str(node.target).startswith("aten."):  # A collective runs later.
            self._has_run.add(node)

    def _keep(self, node: fx.Node) -> None:
        """Emit a node that stays with PyTorch, after all that must come before it."""
        if node.target is aten.sym_size.int:
            # Reuse a size that is known, or the tensor would have to be computed just to be measured.
            same_size = self._new_sizes.get(expression(traced_value(node)))
            if same_size:
                self._set_new_node(node, same_size)
                return
        if node.op == "output":
            self._close_regions_of(list(self._open))
        elif _is_mutating(node):
            for source in node.all_input_nodes:
                self._close_regions_of(aliasing_readers(root_of(source)))
        for base in self._bases(node):
            self._materialise(base)
        self._emit_copy(node)

    # Growing regions.

    def _write(self, write: fx.Node) -> None:
        """Let a write to an input, or to a view of one, join the region that computes its values."""
        target, root = write.args[0], root_of(write.args[0])
        self._materialise(target)
        if target is not root:  # A region would not know that its other operands lie in the same memory.
            self._close_regions_of(
                reader
                for reader in aliasing_readers(root)
                if any(base is not target and root_of(base) is root for base in self._bases(reader))
            )
        is_computed = any(base in self._open for base in self._bases(write))
        if root.op == "placeholder" and (is_computed or write.target is not aten.copy_.default):
            self._join(write)
        else:
            self.reasons[write] = "what it copies is in memory"
            self._keep(write)

    def _must_close_first(self, source: fx.Node, node: fx.Node) -> bool:
        """Return whether the open region of `source` has to run before `node`, instead of being joined."""
        if _is_write(source) or device_of(source) != device_of(node):
            return True
        if any(rule_name(each.target) in ROW_PRODUCTS for each in (source, node)):
            return True  # Its row and its result are small, and must not be computed twice.
        if rule_name(node.target) not in POINTWISE:
            return False
        if _element_count(node) < _STORED_BROADCAST * _element_count(source):
            return False
        # The result of a reduction is broadcast back along its row, as in a softmax, without being repeated.
        names = {rule_name(member.target) for member in self._open[source].nodes}
        return not names <= _CHEAP and names.isdisjoint(REDUCTIONS)

    def _join(self, node: fx.Node) -> None:
        """Put a fusible node off, in one region with the open regions that it depends on."""
        for base in self._bases(node):
            is_written = root_of(base) in self._open_writes
            if is_written or (base in self._open and self._must_close_first(base, node)):
                self._materialise(base)
        related = list(self._bases(node))
        if _is_write(node):
            root = root_of(node.args[0])
            self._open_writes[root] = node
            related += aliasing_readers(root)  # What has yet to read the old values does so in this region.
        regions = {self._open[other] for other in related if other in self._open}
        merged = max(regions, key=lambda region: len(region.nodes), default=_OpenRegion())
        newcomers = [node]
        for region in regions - {merged}:
            newcomers += region.nodes
        for member in newcomers:
            merged.nodes.add(member)
            self._open[member] = merged
        readers = [self._positions[reader] for reader in self._readers(node) if reader in self._fusible]
        merged.last_reader = max([*readers, *(region.last_reader for region in regions)], default=0)
        if merged.last_reader <= self._positions[node]:
            self._close(merged)

    # Emitting regions.

    def _with_floating(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """Return some nodes and all the floating nodes that they read, in the graph's order."""
        reached: set[fx.Node] = set()
        to_visit = list(nodes)
        while to_visit:
            node = to_visit.pop()
            if node not in reached:
                reached.add(node)
                to_visit += (source for source in node.all_input_nodes if source in self._floating)
        return sorted(reached, key=self._positions.__getitem__)

    def _close_regions_of(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            if node in self._open:
                self._close(self._open[node])

    def _recomputation(self, node: fx.Node, stored: Container[fx.Node]) -> set[fx.Node] | None:
        """Return the nodes that later regions should repeat, instead of reading this one's value from memory.

        That pays for a value that is wider than all that it comes from, as an f32 activation of bf16 is.
        """
        region = self._open[node]
        for reader in self._readers(node):
            if reader in region.nodes:
                continue
            if reader not in self._fusible or _is_write(reader):
                return None
            if _element_count(reader) >= _STORED_BROADCAST * _element_count(node):
                return None
        repeated: set[fx.Node] = set()
        leaves, to_visit = set(), [node]
        while to_visit:
            value = to_visit.pop()
            if value not in region.nodes or (value in stored and value is not node):
                leaves.add(value)
            elif rule_name(value.target) not in (*POINTWISE, *CONVERSIONS) or len(repeated) > _MAX_REPEATED:
                return None
            elif value not in repeated:
                repeated.add(value)
                to_visit += self._bases(value)
        if any(_is_mutating(user) for leaf in leaves for user in aliasing_readers(root_of(leaf))):
            return None
        return repeated if sum(map(_bytes, leaves)) < _bytes(node) else None

    def _close(self, region: _OpenRegion) -> None:
        """Emit the call of an open region, unless nothing outside it can see what it does."""
        members = sorted(region.nodes, key=self._positions.__getitem__)
        writes = list(filter(_is_write, members))
        results = [
            node
            for node in members
            if not _is_write(node) and not region.nodes.issuperset(self._readers(node))
        ]
        repeated: set[fx.Node] = set()
        for node in list(results):
            if recomputation := self._recomputation(node, results):
                results.remove(node)
                repeated |= recomputation
        for node in members:
            del self._open[node]
        for node in writes:
            del self._open_writes[root_of(node.args[0])]
        self._floating |= repeated
        self._fusible -= repeated
        if writes or results:
            self._emit_call(self._with_floating(region.nodes - repeated), writes, results)

    def _donor(self, nodes: Sequence[fx.Node], result: fx.Node, script: Script) -> fx.Node | None:
        owners = [
            source
            for source in script.inputs
            if source.target in NEW_RESULTS or (source in self._fusible and not _is_write(source))
        ]
        return choose_donor(nodes, result, owners, self._has_run)

    def _emit_call(self, nodes: list[fx.Node], writes: Sequence[fx.Node], results: Sequence[fx.Node]) -> None:
        script = Script(nodes)
        self._has_run.update(node for node in nodes if node not in self._floating)
        outputs: list[RegionOutput] = [(script.results[node].step, None) for node in writes]
        targets = [write.args[0] for write in writes]
        if len(results) == 1 and (donor := self._donor(nodes, results[0], script)):
            outputs.append((script.results[results[0]].step, None))
            targets.append(donor)
        else:
            for node in results:
                tensor = traced_value(node)
                row_major = tuple(range(tensor.ndim))  # for a patch whose traced result has gaps
                outputs.append((script.results[node].step, dense_order(tensor) or row_major))
        region = region_of(script, outputs)

        operands = [self._operand(script, source) for source in script.inputs]
        if script.takes_size_tensor:
            sizes = map(self._materialise, script.extra_sizes)
            operands.append(self.graph.call_function(size_tensor, (script.device, *sizes)))
        call = self.graph.call_function(region, (*operands, *map(self._materialise, targets)))
        for index, node in enumerate((*writes, *results)):
            if len(outputs) == 1:
                self._new_nodes[node] = call
            else:
                self._new_nodes[node] = self.graph.call_function(operator.getitem, (call, index))
        self.fusions.append(Fusion(nodes, script, region, targets))

    def _operand(self, script: Script, source: fx.Node) -> fx.Node:
        """Return the new node for an input of a script. A number that is held as a tensor is taken out."""
        new_node = self._materialise(source)
        if script.is_number(source) and isinstance(traced_value(source), torch.Tensor):
            return self.graph.call_method("item", (new_node,))
        return new_node

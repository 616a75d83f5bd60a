"""`explain`, which reports what the back end fuses and what stays with PyTorch."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from ..memory.adapters import torch_internals
from ..primitives.planning import planner
from ..primitives.planning.cost import CPU, GPU
from ..primitives.planning.rewrites import plannable
from .compiler import compile_through_autograd
from .grouping import Fusion, Grouping
from .movement import VIEWS
from .regions import AtenRegion
from .rules import rule_name


class FusedCall(NamedTuple):
    """A run of operations that has become one call of Tilewise's."""

    direction: str  # "forward" or "backward"
    operations: tuple[str, ...]  # their names in ATen
    kernels: int  # how many the call launches, at the traced sizes


class Kept(NamedTuple):
    """An operation that has stayed with PyTorch, and the reason why."""

    direction: str  # "forward" or "backward"
    operation: str
    reason: str


class BackendReport:
    """The result of `explain`, which prints as a summary.

    `fused` lists Tilewise's calls, and `kept` the operations that PyTorch runs. Views are left out of both.
    """

    def __init__(self) -> None:
        self.fused: list[FusedCall] = []
        self.kept: list[Kept] = []

    def _add_graph(self, direction: str, graph: fx.Graph) -> None:
        grouping = Grouping(graph)
        kernels: dict[AtenRegion, int] = {}
        for fusion in grouping.fusions:
            if fusion.region not in kernels:
                kernels[fusion.region] = _count_kernels(fusion)
            names = tuple(_operation_name(node) for node in fusion.nodes if _does_work(node))
            self.fused.append(FusedCall(direction, names, kernels[fusion.region]))
        for node in filter(_does_work, grouping.kept):
            reason = grouping.reasons[node] or "PyTorch itself reads it"
            self.kept.append(Kept(direction, _operation_name(node), reason))

    def __repr__(self) -> str:
        lines = []
        for direction in ("forward", "backward"):
            fused = [call for call in self.fused if call.direction == direction]
            kept = [operation for operation in self.kept if operation.direction == direction]
            if fused or kept:
                count = sum(len(call.operations) for call in fused)
                kernels = sum(call.kernels for call in fused)
                lines.append(
                    f"{direction}: {count} operations in {kernels} kernels, and {len(kept)} with PyTorch"
                )
            for (_, names, kernels), count in collections.Counter(fused).items():
                lines.append(f"  {count} x fused in {kernels}: {' '.join(names)}")
            for (_, name, reason), count in collections.Counter(kept).items():
                lines.append(f"  {count} x PyTorch's {name}: {reason}")
        return "\n".join(lines) or "nothing was compiled"


def _count_kernels(fusion: Fusion) -> int:
    flow, outputs = fusion.region.dataflow(fusion.script.specs())
    machine = GPU if fusion.script.device.type == "cuda" else CPU
    graph = plannable(flow, outputs, machine)
    return len(planner.plan(graph.flow, graph.outputs, machine, fusion.region.updates).stages)


def _operation_name(node: fx.Node) -> str:
    packet = getattr(node.target, "overloadpacket", node.target)
    return str(packet).removeprefix("aten.").removeprefix("prims.")


def _does_work(node: fx.Node) -> bool:
    """Return whether a node is an operation that touches elements, unlike a view or a query of a size."""
    if not isinstance(node.target, torch_internals.OperatorBase) or _operation_name(node).startswith("sym_"):
        return False
    return not getattr(node.target, "is_view", False) and rule_name(node.target) not in VIEWS


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> BackendReport:
    """Compile a module or a function afresh, call it once on these arguments, and return a report to print.

    The report shows each run of fused operations with its number of kernels, and each operation that stayed
    with PyTorch with the reason. Those are also in its attributes `fused` and `kept`.
    """
    report = BackendReport()
    uncompiled = getattr(function, "_orig_mod", function)  # in case it is a module that is compiled already
    backend = functools.partial(compile_through_autograd, observe=report._add_graph)
    torch.compile(uncompiled, backend=backend)(*args, **kwargs)
    return report

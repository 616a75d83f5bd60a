"""What the back end fuses, and what stays with PyTorch."""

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
from .compiler import through_autograd
from .grouping import Fusion, Grouping
from .movement import VIEWS
from .translation import name_of


class FusedCall(NamedTuple):
    direction: str
    operations: tuple[str, ...]
    kernels: int


class Kept(NamedTuple):
    direction: str
    operation: str
    reason: str


class BackendReport:
    """`fused` has each call of ours, and `kept` each operation of PyTorch's. Views are left out of both."""

    def __init__(self) -> None:
        self.fused: list[FusedCall] = []
        self.kept: list[Kept] = []

    def _add(self, direction: str, graph: fx.Graph) -> None:
        grouping, kernels = Grouping(graph), dict[Any, int]()
        for fusion in grouping.fusions:
            if fusion.region not in kernels:
                kernels[fusion.region] = _kernels(fusion)
            names = tuple(_name(node) for node in fusion.nodes if _is_work(node))
            self.fused.append(FusedCall(direction, names, kernels[fusion.region]))
        for node in filter(_is_work, grouping.kept):
            reason = grouping.reasons[node] or "PyTorch itself reads it"
            self.kept.append(Kept(direction, _name(node), reason))

    def __repr__(self) -> str:
        lines = []
        for direction in ("forward", "backward"):
            fused = [each for each in self.fused if each.direction == direction]
            kept = [each for each in self.kept if each.direction == direction]
            if fused or kept:
                count = sum(len(each.operations) for each in fused)
                kernels = sum(each.kernels for each in fused)
                lines.append(
                    f"{direction}: {count} operations in {kernels} kernels, and {len(kept)} with PyTorch"
                )
            for (_, names, kernels), count in collections.Counter(fused).items():
                lines.append(f"  {count} x fused in {kernels}: {' '.join(names)}")
            for (_, name, reason), count in collections.Counter(kept).items():
                lines.append(f"  {count} x PyTorch's {name}: {reason}")
        return "\n".join(lines) or "nothing was compiled"


def _kernels(fusion: Fusion) -> int:
    flow, outputs = fusion.region.graph(fusion.script.specs())
    machine = GPU if fusion.script.device.type == "cuda" else CPU
    return len(planner.plan(flow, outputs, machine, fusion.region.updates).stages)


def _name(node: fx.Node) -> str:
    packet = getattr(node.target, "overloadpacket", node.target)
    return str(packet).removeprefix("aten.").removeprefix("prims.")


def _is_work(node: fx.Node) -> bool:
    is_operation = isinstance(node.target, torch_internals.OperatorBase) and not _name(node).startswith(
        "sym_"
    )
    return is_operation and not getattr(node.target, "is_view", False) and name_of(node.target) not in VIEWS


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> BackendReport:
    """Compile a module or a function afresh and call it once, to see what is fused. Print the result."""
    report = BackendReport()
    plain = getattr(function, "_orig_mod", function)
    torch.compile(plain, backend=functools.partial(through_autograd, watch=report._add))(*args, **kwargs)
    return report

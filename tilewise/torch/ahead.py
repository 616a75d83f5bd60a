"""Compiles the kernels of all of a graph's regions on a GPU side by side, before its first call.

That call would meet the regions one at a time, and a kernel takes up to a second to compile. So each region
is planned here for the shapes and strides that were traced. If a call brings others, it compiles its own.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable

from torch import fx

from ..engines.backend import Backend
from ..engines.graphs import plan_for_gpu
from ..memory.desc import MemoryDesc
from ..memory.errors import Error
from ..primitives.graph.node import InputSpec
from ..primitives.planning.plan import Plan
from .grouping import Fusion
from .regions import AtenRegion
from .traced import hint, traced_value

_RegionCall = tuple[AtenRegion, tuple[InputSpec, ...], tuple[MemoryDesc, ...]]  # with its inputs and targets


def _traced_desc(node: fx.Node) -> MemoryDesc:
    tensor = traced_value(node)
    return MemoryDesc(list(map(hint, tensor.shape)), tensor.dtype, strides=list(map(hint, tensor.stride())))


def _call_of(fusion: Fusion) -> _RegionCall:
    script, specs = fusion.script, fusion.script.specs()
    for place, source in enumerate(script.inputs):
        if not script.is_number(source):
            specs[place] = _traced_desc(source)
    return fusion.region, tuple(specs), tuple(map(_traced_desc, fusion.targets))


def _plan(call: _RegionCall, engine: Backend) -> Plan:
    region, specs, targets = call
    return plan_for_gpu(*region.dataflow(specs, targets), engine, fatal=True, updates=region.updates)


def compile_on(engine: Backend, fusions: Iterable[Fusion]) -> None:
    """Compile the kernels that some calls of regions will need on an engine. Equal layers count once."""
    engine.compile_ahead([_plan(call, engine) for call in dict.fromkeys(map(_call_of, fusions))])


def compile_ahead(fusions: Iterable[Fusion]) -> None:
    """Compile for each GPU that some of these calls run on."""
    by_device = collections.defaultdict[int, list[Fusion]](list)
    for fusion in fusions:
        if fusion.script.device.type == "cuda":
            by_device[fusion.script.device.index].append(fusion)
    for index, on_device in by_device.items():
        with contextlib.suppress(Error):  # The call that needs the kernel will raise it.
            compile_on(Backend.lookup("cuda", index), on_device)

"""Turns a dataflow graph into a plan."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...memory.desc import MemoryDesc, is_strided
from ...memory.dtypes import data_type
from ..graph.custom import Custom
from ..graph.dataflow import Dataflow
from ..graph.indexing import Frame
from ..graph.lookups import Lookup
from ..graph.views import Slice
from ..scalar.expression import Operand, Program, Role
from .aliases import resolved, written
from .boxes import Box, View, cover
from .lowering import lower, zeros
from .padding import padding, with_padding
from .partition import Group, Separations, partition
from .placement import ApartError, Part, parts
from .places import same_places
from .plan import Folding, Passed, Plan, Stage, Sweep
from .rows import IrregularError, Rows, cover_rows
from .splitting import split


def plan(flow: Dataflow, outputs: Sequence[tuple[int, MemoryDesc]]) -> Plan:
    """Partition the graph; cut each group's indices into parts; lower each part, and cover it with boxes."""
    apart = Separations()
    while True:
        try:
            return split(_planned(flow, outputs, apart))
        except ApartError as error:
            fresh = [node for node in error.plain if node not in apart.plain]
            further = Separations(apart.plain.union(fresh[:1]), apart.loose.union(error.loose))
            assert further != apart, "row-major operands lie along any rows"
            apart = further


def _planned(flow: Dataflow, outputs: Sequence[tuple[int, MemoryDesc]], apart: Separations) -> Plan:
    given, last = [desc for _, desc in outputs], len(flow.nodes) - 1
    outputs = [written(flow, *output) for output in outputs]
    if len(outputs) == 1 and not any(info.frame for info in flow.infos):
        flow, *outputs = with_padding(flow, *outputs[0])
    planner, first = _Planner(flow, [desc for _, desc in outputs]), len(flow.inputs)
    flow = planner.flow
    unwritten = {first + index: node for index, (node, _) in enumerate(outputs)}
    places = {(node, desc): first + index for index, (node, desc) in enumerate(outputs)}
    for group in partition(flow, [node for node, _ in outputs], apart):
        stores = {}
        for node in group.stores:
            info = flow.infos[node]
            if node in apart.plain:
                desc = MemoryDesc(info.shape, data_type(info.held + "_unpacked" * info.held.is_packed))
            else:
                desc = MemoryDesc(info.shape, info.held, info.layout)
            stores[places[node, desc] if (node, desc) in places else planner.add_argument(desc)] = node
        targets = stores | {first + i: outputs[i][0] for i in group.outputs if first + i in unwritten}
        if targets:
            planner.add_stage(targets, group)
        for arg, node in stores.items():
            unwritten.pop(arg, None)
            planner.homes[node], planner.stored[node] = arg, planner.args[arg]
    planner.args[first : first + len(outputs)] = given
    retyped = {first + n for n, (_, desc) in enumerate(outputs) if desc.dtype is not given[n].dtype}
    in_place = frozenset(pair for pair in planner.in_place(first, len(outputs)) if pair[1] not in retyped)
    stages = tuple(stage._replace(node=min(stage.node, last)) for stage in planner.stages)
    return Plan(tuple(planner.args), first, len(outputs), stages, in_place)


class _Piece(NamedTuple):
    """A part's program, and for each operand its argument, its view and its term."""

    part: Part
    program: Program
    args: list[int]
    views: list[View]
    terms: list[int]


class _Planner:
    def __init__(self, flow: Dataflow, outputs: Sequence[MemoryDesc]) -> None:
        self.flow, self._aliases = resolved(flow)
        self.args: list[Any] = [*flow.inputs.values(), *outputs]
        # For each node that is in memory or is a number: its argument, and what that is.
        self.homes = {node: arg for arg, node in enumerate(flow.inputs)}
        self.homes |= {node: self.homes[source] for node, source in self._aliases.items()}
        self.stored = dict(self.flow.inputs)
        self.stages: list[Stage] = []
        self._scalars: dict[Passed, int] = {}
        self._last_read: dict[int, int] = {}
        self._written: dict[int, int] = {}
        self._displaced: set[tuple[int, int]] = set()  # (stage, argument) read away from where it writes

    def add_argument(self, arg: MemoryDesc | Passed) -> int:
        self.args.append(arg)
        return len(self.args) - 1

    def add_stage(self, targets: dict[int, int], group: Group) -> None:
        """Add the stage that writes each argument in `targets` with its node's value."""
        last, position = max(targets.values()), len(self.stages)
        node, computed = self.flow.nodes[last], set[int]()
        local: dict[int, int] = {}
        sweeps: dict[Program, list[Box]] = {}
        folds: dict[Program, list[Rows]] = {}
        visits = collections.Counter[int]()
        custom = node.run if isinstance(node, Custom) and last not in self.homes else None
        if custom is None:
            for piece in self._pieces(targets, group, computed):
                numbers = tuple(local.setdefault(arg, len(local)) for arg in piece.args)
                for arg, operand in zip(piece.args, piece.program.operands, strict=True):
                    visits[arg] += math.prod(piece.part.shape) * operand.in_memory
                if group.frame:
                    folds.setdefault(piece.program, []).extend(self._rows(piece, group.frame, numbers))
                else:
                    sweeps.setdefault(piece.program, []).extend(cover(piece.part.shape, numbers, piece.views))
            for arg in targets:
                for shape, where in padding(self.args[arg]):
                    boxes = cover(shape, (local.setdefault(arg, len(local)),), [where])
                    sweeps.setdefault(zeros(self.args[arg].dtype), []).extend(boxes)
            used = tuple(local)
        else:
            used = (*(self.homes[source] for source in self.flow.sources[last]), *targets)
            self._displaced.update((position, arg) for arg in used)
            computed.add(last)
        self._last_read.update(dict.fromkeys(used, position))
        self._written.update(dict.fromkeys(targets, position))
        names = dict.fromkeys(self.flow.nodes[n].label for n in sorted(computed))
        name = "+".join(name for name in names if name != "reorder") or "reorder"
        samples = any(isinstance(self.flow.nodes[n], Slice | Lookup) for n in computed)
        nbytes = sum(self._moved(arg, visits[arg] if samples else None) for arg in set(used))
        swept = tuple(Sweep(program, boxes) for program, boxes in sweeps.items() if boxes)
        folded = tuple(itertools.starmap(Folding, folds.items()))
        self.stages.append(Stage(last, name, swept, used, nbytes, custom, folded))

    def _moved(self, arg: int, visits: int | None) -> int:
        """The bytes of an argument, if no more than `visits` of its elements are touched."""
        if not isinstance(desc := self.args[arg], MemoryDesc):
            return 0
        count = math.prod(desc.padded_shape)
        return min(desc.nbytes, (count if visits is None else min(count, visits)) * desc.dtype.bits // 8)

    def _pieces(self, targets: dict[int, int], group: Group, computed: set[int]) -> Iterator[_Piece]:
        outputs = [self.args[arg] for arg in targets]
        frame = group.frame or Frame(outputs[0].shape, (1,) * len(outputs[0].shape))
        elements = frame.elements
        placed = [(node, group.places.get(node, elements), self.args[arg]) for arg, node in targets.items()]
        kinds = [Operand(desc.dtype, varies=frame.varies(at)) for _, at, desc in placed]
        for part, results, views in parts(self.flow, self.stored, frame, placed, bool(group.frame)):
            ways = len(part.heres)
            stores = [operand._replace(ways=ways) for operand in kinds for _ in range(ways)]
            program, reads = lower(tuple(part.terms), tuple(zip(results, stores, strict=True)))
            computed.update(node for node, _ in part.visits if node not in self.stored)
            args, own = [arg for arg in targets for _ in range(ways)], part.placed(elements, frame.shape)
            for term, operand in zip(reads, program.operands[program.outputs :], strict=True):
                node, at = part.visits[term]
                arg = args[0] if operand.role is Role.COUNTER else self.homes[node]
                if (at not in own or node in self._aliases) and operand.in_memory:
                    self._displaced.add((len(self.stages), arg))
                views.append(part.views[term])
                args.append(self._scalar(Passed(arg, operand.dtype)) if operand.is_scalar else arg)
            yield _Piece(part, program, args, views, [*results, *reads])

    def _rows(self, piece: _Piece, frame: Frame, numbers: tuple[int, ...]) -> list[Rows]:
        part, program = piece.part, piece.program
        try:
            return list(cover_rows(program, part.shape, part.block, numbers, piece.views))
        except IrregularError as error:
            n = error.operand
        node, at = part.visits[piece.terms[n]]
        if n < program.outputs:
            raise ApartError(loose=[node]) if program.operands[n].varies else ApartError([node])
        desc = self.stored[node]
        assert isinstance(desc, MemoryDesc)
        mapped = at not in part.placed(frame.elements, frame.shape) and is_strided(desc)
        if mapped or any(index.quotients for index in at or ()):  # then no copy of it would help
            reader = part.reader(piece.terms[n])
            raise ApartError([reader], [reader])
        raise ApartError([node])

    def _scalar(self, passed: Passed) -> int:
        if passed not in self._scalars:
            self._scalars[passed] = self.add_argument(passed)
        return self._scalars[passed]

    def in_place(self, inputs: int, outputs: int) -> frozenset[tuple[int, int]]:
        """An output may lie on an input that is last read in its stage, at the place being written."""
        # With several outputs, only a stage's own inputs are paired, or the pairs would grow quadratically.
        # Nor are packed ones: a GPU may write two of them in different passes.
        return frozenset(
            (source, target)
            for target, stage in self._written.items()
            if target < inputs + outputs and (outputs == 1 or not self.args[target].dtype.is_packed)
            for source in (range(inputs) if outputs == 1 else self.stages[stage].args)
            if source < inputs and isinstance(self.args[source], MemoryDesc)
            if self._last_read.get(source, 0) <= stage and (stage, source) not in self._displaced
            if same_places(self.args[source], self.args[target])
        )

"""Turns a dataflow graph into a plan."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...memory.desc import MemoryDesc, is_strided
from ...memory.dtypes import data_type
from ..graph.custom import Custom
from ..graph.dataflow import Dataflow, live_nodes
from ..graph.indexing import Domain
from ..graph.joins import Overlay
from ..graph.lookups import Lookup
from ..graph.node import ValueInfo
from ..graph.views import Slice
from ..scalar.expression import Operand, Program, Role
from .aliases import resolved, written
from .boxes import Box, OperandView, cover
from .cost import CPU, Machine
from .cuts import Separations
from .lowering import lower, zeros
from .padding import padding, with_padding
from .partition import FusionGroup, partition
from .placement import CannotFuseError, Part, PlacedValue, parts
from .places import same_places
from .plan import MapTask, Plan, ReduceTask, ScalarArgument, Stage
from .rows import IrregularRowsError, Rows, cover_rows
from .splitting import split
from .updates import copies, partial_updates, patches, read_again


def plan(
    flow: Dataflow,
    outputs: Sequence[tuple[int, MemoryDesc]],
    machine: Machine = CPU,
    updates: Mapping[int, int] = {},
) -> Plan:
    """Partition the graph; cut each group's indices into parts; lower each part, and cover it with boxes.

    `updates` has an input's place for each output that will be given that input's own memory. Only the
    elements that change are then written.
    """
    nodes = [node for node, _ in outputs]
    values = [nodes[index] for index in updates]
    early = read_again(flow, live_nodes(flow, nodes), nodes, values) if updates else ()
    held = copies(flow, nodes, [list(flow.inputs)[source] for source in updates.values()])
    apart = Separations(loose=partial_updates(flow, values), held=held, early=frozenset(early))
    while True:
        found = _planned(flow, outputs, machine, updates, apart)
        if isinstance(found, Plan):
            return split(found)
        assert found != apart, "row-major operands lie along any rows"
        apart = found


def _planned(
    flow: Dataflow,
    outputs: Sequence[tuple[int, MemoryDesc]],
    machine: Machine,
    updates: Mapping[int, int],
    apart: Separations,
) -> Plan | Separations:
    """Return the plan, or else further separations for each stage that cannot be placed without them."""
    given, last, first = [desc for _, desc in outputs], len(flow.nodes) - 1, len(flow.inputs)
    outputs = [written(flow, *output) for output in outputs]
    if len(outputs) == 1 and not any(info.domain for info in flow.infos):
        flow, *outputs = with_padding(flow, *outputs[0])
    retyped = {first + n for n, (_, desc) in enumerate(outputs) if desc.dtype is not given[n].dtype}
    updated = {first + index: source for index, source in updates.items() if first + index not in retyped}
    planner = _Planner(flow, [desc for _, desc in outputs], updated)
    nodes = [node for node, _ in outputs]
    if errors := planner.add_stages(partition(planner.flow, nodes, apart, machine), nodes, apart):
        plain = [next((node for node in error.plain if node not in apart.plain), None) for error in errors]
        return apart._replace(
            plain=apart.plain.union(node for node in plain if node is not None),
            loose=apart.loose.union(*(error.loose for error in errors)),
        )
    planner.args[first : first + len(outputs)] = given
    in_place = frozenset(pair for pair in planner.in_place(first, len(outputs)) if pair[1] not in retyped)
    hazards = {target - first for target, source in updated.items() if (source, target) not in in_place}
    if hazards - apart.late:
        sources = [list(flow.inputs)[source] for source in updated.values()]
        held = apart.held.union(*(patches(planner.flow, nodes[index], sources) for index in hazards))
        # With its patches stored, an early output may still be written before what reads it.
        late = {index for index in hazards if held == apart.held or nodes[index] not in apart.early}
        early = apart.early.difference(nodes[index] for index in late)
        return apart._replace(held=held, late=apart.late | late, early=early)
    stages = tuple(stage._replace(node=min(stage.node, last)) for stage in planner.stages)
    return Plan(tuple(planner.args), first, len(outputs), stages, in_place)


def _stored_as(info: ValueInfo, row_major: bool) -> MemoryDesc:
    if row_major:
        return MemoryDesc(
            info.shape,
            data_type(f"{info.compute_type}_unpacked") if info.compute_type.is_packed else info.compute_type,
        )
    return MemoryDesc(info.shape, info.compute_type, info.layout)


class _Piece(NamedTuple):
    """A part's program, and for each operand its argument, its view and its term."""

    part: Part
    program: Program
    args: list[int]
    views: list[OperandView]
    terms: list[int]


class _Planner:
    def __init__(self, flow: Dataflow, outputs: Sequence[MemoryDesc], updated: Mapping[int, int]) -> None:
        self.flow, self._aliases = resolved(flow)
        self._inputs = list(flow.inputs)
        self._updated = updated  # for an output's argument, that of the input whose memory it is
        self.args: list[Any] = [*flow.inputs.values(), *outputs]
        # For each node that is in memory or is a number: its argument, and what that is.
        self.homes = {node: arg for arg, node in enumerate(flow.inputs)}
        self.homes |= {node: self.homes[source] for node, source in self._aliases.items()}
        self.stored = dict(self.flow.inputs)
        self.stages: list[Stage] = []
        self._scalars: dict[ScalarArgument, int] = {}
        self._last_read: dict[int, int] = {}
        self._written: dict[int, int] = {}
        self._displaced: set[tuple[int, int]] = set()  # (stage, argument) read away from where it writes

    def add_argument(self, arg: MemoryDesc | ScalarArgument) -> int:
        self.args.append(arg)
        return len(self.args) - 1

    def add_stages(
        self, groups: Sequence[FusionGroup], outputs: Sequence[int], apart: Separations
    ) -> list[CannotFuseError]:
        """Add a stage for each group, and return the errors of those that cannot be placed."""
        first, errors = len(self._inputs), []
        unwritten = {first + index: node for index, node in enumerate(outputs)}
        # A stored value that is also an output is stored there.
        places = {
            (node, self.args[arg]): arg for arg, node in unwritten.items() if arg - first not in apart.late
        }
        # An early one has the layout of the input that it updates.
        descs = {unwritten[arg]: self.args[arg] for arg in self._updated if unwritten[arg] in apart.early}
        places |= {(unwritten[arg], self.args[arg]): arg for arg in self._updated if unwritten[arg] in descs}
        for group in groups:
            stores = {}
            for node in group.stores:
                desc = _stored_as(self.flow.infos[node], node in apart.plain)
                desc = desc if node in apart.plain else descs.get(node, desc)
                stores[places[node, desc] if (node, desc) in places else self.add_argument(desc)] = node
            targets = stores | {first + n: outputs[n] for n in group.outputs if first + n in unwritten}
            try:
                if targets:
                    self._add_stage(targets, group)
            except CannotFuseError as error:
                errors.append(error.with_traceback(None))
            for arg, node in stores.items():
                unwritten.pop(arg, None)
                self.homes[node], self.stored[node] = arg, self.args[arg]
        return errors

    def _add_stage(self, targets: dict[int, int], group: FusionGroup) -> None:
        """Add the stage that writes each argument in `targets` with its node's value."""
        last, position = max(targets.values()), len(self.stages)
        node, computed = self.flow.nodes[last], set[int]()
        local: dict[int, int] = {}
        map_tasks: dict[Program, list[Box]] = {}
        folds: dict[Program, list[Rows]] = {}
        visits = collections.Counter[int]()
        custom = node.run if isinstance(node, Custom) and last not in self.homes else None
        if custom is None:
            for piece in self._pieces(targets, group, computed):
                numbers = tuple(local.setdefault(arg, len(local)) for arg in piece.args)
                for arg, operand in zip(piece.args, piece.program.operands, strict=True):
                    visits[arg] += math.prod(piece.part.shape) * operand.in_memory
                if group.domain:
                    folds.setdefault(piece.program, []).extend(self._rows(piece, group.domain, numbers))
                else:
                    map_tasks.setdefault(piece.program, []).extend(
                        cover(piece.part.shape, numbers, piece.views)
                    )
            for arg in targets:
                for shape, where in padding(self.args[arg]):
                    boxes = cover(shape, (local.setdefault(arg, len(local)),), [where])
                    map_tasks.setdefault(zeros(self.args[arg].dtype), []).extend(boxes)
            used = tuple(local)
        else:
            used = (*(self.homes[source] for source in self.flow.sources[last]), *targets)
            self._displaced.update((position, arg) for arg in used)
            computed.add(last)
        self._last_read.update(dict.fromkeys(used, position))
        self._written.update(dict.fromkeys(targets, position))
        names = dict.fromkeys(self.flow.nodes[n].label for n in sorted(computed))
        name = "+".join(name for name in names if name != "reorder") or "reorder"
        samples = any(isinstance(self.flow.nodes[n], Slice | Lookup | Overlay) for n in computed)
        nbytes = sum(self._moved(arg, visits[arg] if samples else None) for arg in set(used))
        swept = tuple(MapTask(program, boxes) for program, boxes in map_tasks.items() if boxes)
        folded = tuple(itertools.starmap(ReduceTask, folds.items()))
        self.stages.append(Stage(last, name, swept, used, nbytes, custom, folded))

    def _moved(self, arg: int, visits: int | None) -> int:
        """The bytes of an argument, if no more than `visits` of its elements are touched."""
        if not isinstance(desc := self.args[arg], MemoryDesc):
            return 0
        count = math.prod(desc.padded_shape)
        return min(desc.nbytes, (count if visits is None else min(count, visits)) * desc.dtype.bits // 8)

    def _pieces(self, targets: dict[int, int], group: FusionGroup, computed: set[int]) -> Iterator[_Piece]:
        outputs = [self.args[arg] for arg in targets]
        domain = group.domain or Domain(outputs[0].shape, (1,) * len(outputs[0].shape))
        elements = domain.elements
        updates = {arg: self._inputs[source] for arg, source in self._updated.items()}
        placed = [
            PlacedValue(node, group.places.get(node, elements), self.args[arg], updates.get(arg))
            for arg, node in targets.items()
        ]
        kinds = [Operand(each.desc.dtype, varies=domain.varies(each.at)) for each in placed]
        for part, stores in parts(self.flow, self.stored, domain, placed, bool(group.domain)):
            results, views = [store.term for store in stores], [store.view for store in stores]
            operands = [kinds[store.output]._replace(ways=len(part.heres)) for store in stores]
            program, reads = lower(tuple(part.terms), tuple(zip(results, operands, strict=True)))
            computed.update(node for node, _ in part.visits if node not in self.stored)
            args, own = [list(targets)[store.output] for store in stores], part.placed(elements, domain.shape)
            for term, operand in zip(reads, program.operands[program.outputs :], strict=True):
                node, at = part.visits[term]
                arg = args[0] if operand.role is Role.COUNTER else self.homes[node]
                if (at not in own or node in self._aliases) and operand.in_memory:
                    self._displaced.add((len(self.stages), arg))
                views.append(part.views[term])
                args.append(self._scalar(ScalarArgument(arg, operand.dtype)) if operand.is_scalar else arg)
            yield _Piece(part, program, args, views, [*results, *reads])

    def _rows(self, piece: _Piece, domain: Domain, numbers: tuple[int, ...]) -> list[Rows]:
        part, program = piece.part, piece.program
        try:
            return list(cover_rows(program, part.shape, part.block, numbers, piece.views))
        except IrregularRowsError as error:
            n = error.operand
        node, at = part.visits[piece.terms[n]]
        if n < program.outputs:
            raise CannotFuseError(loose=[node]) if program.operands[n].varies else CannotFuseError([node])
        desc = self.stored[node]
        assert isinstance(desc, MemoryDesc)
        mapped = at not in part.placed(domain.elements, domain.shape) and is_strided(desc)
        if mapped or any(index.quotients for index in at or ()):  # then no copy of it would help
            reader = part.reader(piece.terms[n])
            raise CannotFuseError([reader], [reader])
        raise CannotFuseError([node])

    def _scalar(self, passed: ScalarArgument) -> int:
        if passed not in self._scalars:
            self._scalars[passed] = self.add_argument(passed)
        return self._scalars[passed]

    def _partners(self, target: int, stage: int) -> list[int]:
        own = [self._updated[target]] if target in self._updated else []
        return [*self.stages[stage].args, *own]

    def in_place(self, inputs: int, outputs: int) -> frozenset[tuple[int, int]]:
        """An output may lie on an input that is last read in its stage, at the place being written."""
        # With several outputs, only a stage's own inputs are paired, or the pairs would grow quadratically.
        # Nor are packed ones: a GPU may write two of them in different passes.
        return frozenset(
            (source, target)
            for target, stage in self._written.items()
            if target < inputs + outputs and (outputs == 1 or not self.args[target].dtype.is_packed)
            for source in (range(inputs) if outputs == 1 else self._partners(target, stage))
            if source < inputs and isinstance(self.args[source], MemoryDesc)
            if self._last_read.get(source, 0) <= stage and (stage, source) not in self._displaced
            if same_places(self.args[source], self.args[target])
        )

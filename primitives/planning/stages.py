"""Builds a stage for each fusion group, and numbers the arguments of the plan.

A group's domain is cut into parts (`parts.py`). Each part is lowered to a program (`lowering.py`), and is
covered with boxes (`boxes.py`) or, if the group has a domain, with rows (`rows.py`).
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...memory.desc import MemoryDesc, is_strided
from ...memory.dtypes import DataType, data_type
from ..graph.custom import Custom
from ..graph.indexing import Domain, RowKind
from ..graph.joins import Overlay
from ..graph.lookups import Lookup
from ..graph.scatters import Blank, IndexedWrite
from ..graph.views import Slice
from ..scalar.program import Program, Role
from .boxes import Box, OperandView, cover
from .constraints import CannotFuseError, FusionConstraints
from .cost import Machine
from .lowering import lower, zeros_program
from .offsets import same_offsets
from .padding import padding_ranges
from .partition import FusionGroup
from .parts import cut_into_parts
from .placement import Part, StageOutput
from .plan import MapTask, Plan, PlanArgument, ReduceTask, ScalarArgument, ScanTask, ScatterTask, Stage
from .problem import PlanningProblem
from .rows import IrregularRowsError, Rows, cover_rows
from .scan_rows import ScanRows, scan_rows

_Targets = Mapping[int, int]  # for each argument that a stage writes, the node whose value goes there


class _LoweredPart(NamedTuple):
    """A part with its program. The three lists have an entry for each operand of the program."""

    part: Part
    program: Program
    args: list[int]  # the argument of the plan that the operand lies in
    views: list[OperandView]
    terms: list[int]  # the term of the part that is stored to the operand, or read from it


class PlanBuilder:
    """One attempt to turn fusion groups into a plan. Call `add_stages`, and if that succeeds, `finish`."""

    def __init__(self, problem: PlanningProblem, constraints: FusionConstraints, machine: Machine) -> None:
        self._machine = machine
        self._problem = problem
        self._flow = problem.flow
        self._constraints = constraints
        self._has_loop_over_taps = any(
            isinstance(node, Lookup) and node.has_loop for node in self._flow.nodes
        )
        self._stages: list[Stage] = []
        self._args: list[PlanArgument] = [*problem.input_specs, *problem.output_descs]
        self._scalar_args: dict[ScalarArgument, int] = {}
        # For each output that is an update, by its argument: the argument of the input that it overwrites.
        self._updates = {problem.first_output + output: source for output, source in problem.updates.items()}

        # For each value that a kernel can read, as it is in memory or is a number: its spec and its argument.
        self._stored = dict(self._flow.inputs)
        self._arg_of = {node: arg for arg, node in enumerate(problem.input_nodes)}
        for alias, source in problem.aliased_inputs.items():
            self._arg_of[alias] = self._arg_of[source]

        # What `_in_place_pairs` needs to know. Stages are identified by their positions.
        self._last_user: dict[int, int] = {}  # the last stage that uses each argument
        self._writer: dict[int, int] = {}  # the first stage that writes each argument
        # The (stage, argument) pairs in which the argument is read at another index than is being written.
        self._read_elsewhere: set[tuple[int, int]] = set()

    def add_stages(self, groups: Sequence[FusionGroup]) -> list[CannotFuseError]:
        """Add a stage for each group, and return the errors of the groups that cannot be one kernel.

        The groups after one that fails are still tried, so that one attempt finds many constraints.
        """
        problem = self._problem
        early_descs, output_args = self._outputs_as_storage()
        already_written: set[int] = set()
        errors = []
        for group in groups:
            stores = {}
            for node in group.stores:
                desc = self._storage_desc(node, early_descs)
                arg = output_args.get((node, desc))
                stores[self._add_argument(desc) if arg is None else arg] = node
            targets = dict(stores)
            for output in group.outputs:
                if problem.first_output + output not in already_written:
                    targets[problem.first_output + output] = problem.output_nodes[output]
            try:
                if targets:
                    self._add_stages_of(targets, group)
            except CannotFuseError as error:
                errors.append(error.with_traceback(None))
            for arg, node in stores.items():
                already_written.add(arg)
                self._arg_of[node] = arg
                self._stored[node] = self._desc(arg)
        return errors

    def finish(self) -> Plan:
        """Return the plan of the stages so far, in terms of the caller's own graph and descriptors."""
        problem = self._problem
        first, count = problem.first_output, len(problem.output_nodes)
        self._args[first : first + count] = problem.requested_descs
        in_place = frozenset(
            (source, target)
            for source, target in self._in_place_pairs()
            if target - first not in problem.retyped_outputs
        )
        stages = tuple(stage._replace(node=min(stage.node, problem.last_node)) for stage in self._stages)
        return Plan(tuple(self._args), first, count, stages, in_place)

    def _add_argument(self, argument: PlanArgument) -> int:
        self._args.append(argument)
        return len(self._args) - 1

    def _scalar_argument(self, source: int, dtype: DataType) -> int:
        """Return the argument that passes the number of input `source` in `dtype`, adding it if it is new."""
        scalar = ScalarArgument(source, dtype)
        if scalar not in self._scalar_args:
            self._scalar_args[scalar] = self._add_argument(scalar)
        return self._scalar_args[scalar]

    def _desc(self, arg: int) -> MemoryDesc:
        desc = self._args[arg]
        assert isinstance(desc, MemoryDesc)
        return desc

    def _outputs_as_storage(self) -> tuple[dict[int, MemoryDesc], dict[tuple[int, MemoryDesc], int]]:
        """Find the outputs that can hold a stored value, which then needs no temporary.

        Return the descriptor of each early update, which is that of the input that it overwrites; and the
        argument of the output for each (node, descriptor) that may be stored there.
        """
        problem, constraints = self._problem, self._constraints
        output_args = {}
        for output, node in enumerate(problem.output_nodes):
            if output not in constraints.late_outputs:
                output_args[node, problem.output_descs[output]] = problem.first_output + output
        early_descs = {}
        for output in problem.updates:
            node, desc = problem.output_nodes[output], problem.output_descs[output]
            if node in constraints.early_updates:
                early_descs[node] = desc
                output_args[node, desc] = problem.first_output + output
        return early_descs, output_args

    def _storage_desc(self, node: int, early_descs: Mapping[int, MemoryDesc]) -> MemoryDesc:
        """Return the descriptor in which a value is stored for later stages."""
        info = self._flow.infos[node]
        dtype = info.compute_type
        if node in self._constraints.row_major:
            return MemoryDesc(info.shape, data_type(f"{dtype}_unpacked") if dtype.is_packed else dtype)
        return early_descs.get(node, MemoryDesc(info.shape, dtype, info.layout))

    def _add_stages_of(self, targets: _Targets, group: FusionGroup) -> None:
        last = max(targets.values())
        node = self._flow.nodes[last]
        if last in self._arg_of or not isinstance(node, Custom | IndexedWrite):
            self._append(self._generated_stage(targets, group), targets)
        elif isinstance(node, Custom):
            self._append(self._custom_stage(last, node, targets), targets)
        else:
            self._add_write_stages(targets, last)

    def _append(self, stage: Stage, targets: _Targets) -> None:
        position = len(self._stages)
        self._last_user.update(dict.fromkeys(stage.args, position))
        for arg in targets:
            self._writer.setdefault(arg, position)
        self._stages.append(stage)

    def _add_write_stages(self, targets: _Targets, number: int) -> None:
        """Add the stages that fill a write's memory with its base, unless it is there, and then the write."""
        (arg,) = targets
        base = self._flow.sources[number][0]
        base_node = self._flow.nodes[base]
        if isinstance(base_node, IndexedWrite) and base not in self._arg_of:
            self._add_write_stages(targets, base)
        elif not isinstance(base_node, Blank) or base_node.zeroed:
            fill = self._generated_stage({arg: base}, FusionGroup(()))
            if fill.map_tasks:
                self._append(fill._replace(node=number), targets)
        write = FusionGroup((number,), domain=self._flow.infos[number].domain)
        self._append(self._generated_stage({arg: number}, write), targets)

    def _custom_stage(self, number: int, node: Custom, targets: _Targets) -> Stage:
        """Return the stage that runs a user's kernel, which may read any element of its inputs."""
        args = (*(self._arg_of[source] for source in self._flow.sources[number]), *targets)
        self._read_elsewhere.update((len(self._stages), arg) for arg in args)
        nbytes = sum(self._bytes_moved(arg) for arg in set(args))
        return Stage(number, self._stage_name([number]), (), args, nbytes, node.run)

    def _generated_stage(self, targets: _Targets, group: FusionGroup) -> Stage:
        """Return the stage whose programs compute a group, and zero the padding of what they write."""
        stage_args: dict[int, int] = {}  # the stage's own number for each argument of the plan that it uses
        boxes_of: dict[Program, list[Box]] = {}
        rows_of: dict[Program, list[Any]] = {}
        accesses = collections.Counter[int]()  # how many elements of each argument are read or written
        computed: set[int] = set()
        for lowered in self._lower_parts(targets, group):
            part, program = lowered.part, lowered.program
            computed.update(node for node, _ in part.origins if node not in self._stored)
            args = tuple(stage_args.setdefault(arg, len(stage_args)) for arg in lowered.args)
            for arg, operand in zip(lowered.args, program.operands, strict=True):
                if operand.in_memory:
                    accesses[arg] += math.prod(part.shape)
            if group.domain:
                rows_of.setdefault(program, []).extend(self._cover_with_rows(lowered, group.domain, args))
            else:
                boxes_of.setdefault(program, []).extend(cover(part.shape, args, lowered.views))
        for arg in targets:
            desc = self._desc(arg)
            for shape, view in padding_ranges(desc):
                args = (stage_args.setdefault(arg, len(stage_args)),)
                boxes_of.setdefault(zeros_program(desc.dtype), []).extend(cover(shape, args, [view]))

        skips_elements = any(
            isinstance(self._flow.nodes[n], Slice | Lookup | Overlay | IndexedWrite) for n in computed
        )
        nbytes = sum(
            self._bytes_moved(arg, accesses[arg] if skips_elements else None) for arg in sorted(stage_args)
        )
        stage = Stage(
            node=max(targets.values()),
            name=self._stage_name(computed),
            map_tasks=tuple(MapTask(program, boxes) for program, boxes in boxes_of.items() if boxes),
            args=tuple(stage_args),
            nbytes=nbytes,
            is_one_of_many=self._has_loop_over_taps,
        )
        return self._with_row_tasks(stage, group.domain, rows_of) if group.domain else stage

    def _with_row_tasks(self, stage: Stage, domain: Domain, rows_of: Mapping[Program, list[Any]]) -> Stage:
        """Return a stage with a task for the rows of each program, of the kind that their domain has."""
        if domain.kind is RowKind.FOLD:
            return stage._replace(reduce_tasks=tuple(itertools.starmap(ReduceTask, rows_of.items())))
        node = self._flow.nodes[stage.node]
        if domain.kind is RowKind.SCATTER and isinstance(node, IndexedWrite):
            tasks = (ScatterTask(program, rows, node.merge) for program, rows in rows_of.items())
            return stage._replace(scatter_tasks=tuple(tasks))
        return stage._replace(scan_tasks=tuple(itertools.starmap(ScanTask, rows_of.items())))

    def _stage_name(self, computed: Iterable[int]) -> str:
        labels = dict.fromkeys(self._flow.nodes[number].label for number in sorted(computed))
        return "+".join(label for label in labels if label != "reorder") or "reorder"

    def _bytes_moved(self, arg: int, accesses: int | None = None) -> int:
        """Return how many bytes of an argument a stage moves, if it touches at most `accesses` elements."""
        desc = self._args[arg]
        if not isinstance(desc, MemoryDesc):
            return 0
        elements = math.prod(desc.padded_shape)
        if accesses is not None:
            elements = min(elements, accesses)
        return min(desc.nbytes, elements * desc.dtype.bits // 8)

    def _lower_parts(self, targets: _Targets, group: FusionGroup) -> Iterator[_LoweredPart]:
        """Cut a group's domain into parts, and yield each with its program and its operands."""
        target_args = list(targets)
        shape = self._desc(target_args[0]).shape
        domain = group.domain or Domain(shape, (1,) * len(shape))
        elements = domain.element_map
        outputs = []
        for arg, node in targets.items():
            updated_input = self._problem.input_nodes[self._updates[arg]] if arg in self._updates else None
            index_map = group.index_maps.get(node, elements)
            outputs.append(StageOutput(node, index_map, self._desc(arg), updated_input))
        # A scatter writes at other indices than it reads, and a rolling window reads what lies behind.
        reads_elsewhere = domain.kind is RowKind.SCATTER or domain.window is not None

        reduces, pairs_halves = bool(group.domain), self._machine.pairs_halves
        for part, stores in cut_into_parts(self._flow, self._stored, domain, outputs, reduces, pairs_halves):
            results = [(store.term, store.operand) for store in stores]
            program, read_terms = lower(tuple(part.terms), tuple(results))
            args = [target_args[store.output] for store in stores]
            views = [store.view for store in stores]
            written_at = part.index_maps(elements, domain.shape)
            if len(part.ways) > 1:  # The loop that was unrolled runs once, and a view may have dropped it.
                written_at += [tuple(index.simplified_for(part.shape) for index in at) for at in written_at]
            for term, operand in zip(read_terms, program.operands[program.outputs :], strict=True):
                node, at = part.origins[term]
                # A counter lies in no memory, so any argument will do for it.
                arg = args[0] if operand.role is Role.COUNTER else self._arg_of[node]
                is_elsewhere = reads_elsewhere or at not in written_at or node in self._problem.aliased_inputs
                if (is_elsewhere or part.is_paired) and operand.in_memory:
                    self._read_elsewhere.add((len(self._stages), arg))
                args.append(self._scalar_argument(arg, operand.dtype) if operand.is_scalar else arg)
                views.append(part.views[term])
            yield _LoweredPart(part, program, args, views, [*(store.term for store in stores), *read_terms])

    def _cover_with_rows(
        self, lowered: _LoweredPart, domain: Domain, args: tuple[int, ...]
    ) -> Sequence[Rows | ScanRows]:
        part = lowered.part
        try:
            all_rows = list(
                cover_rows(lowered.program, part.shape, part.block, args, lowered.views, domain.kind)
            )
            if domain.kind in (RowKind.SCAN, RowKind.REVERSE_SCAN):
                return [scan_rows(rows, domain) for rows in all_rows]
            return all_rows
        except IrregularRowsError as error:
            operand = error.operand
        raise self._irregular_operand_error(lowered, domain, operand)

    def _irregular_operand_error(
        self, lowered: _LoweredPart, domain: Domain, operand: int
    ) -> CannotFuseError:
        """Return the error that says what to do about an operand that is no loop nest along the rows."""
        part, program, term = lowered.part, lowered.program, lowered.terms[operand]
        node, at = part.origins[term]
        if operand < program.outputs:
            if program.operands[operand].varies and not self._flow.infos[node].domain:
                return CannotFuseError(outside_reductions=[node])
            return CannotFuseError(store=[node])
        if program.operands[operand].role is not Role.ELEMENT:
            reader = part.first_reader(term)
            return CannotFuseError(store=[reader], outside_reductions=[reader])
        desc = self._stored[node]
        assert isinstance(desc, MemoryDesc)
        # If the index map is at fault rather than the layout, no copy of the input would help.
        is_rearranged = at not in part.index_maps(domain.element_map, domain.shape) and is_strided(desc)
        if is_rearranged or any(index.quotients for index in at or ()):
            reader = part.first_reader(term)
            return CannotFuseError(store=[reader], outside_reductions=[reader])
        return CannotFuseError(store=[node])

    def _in_place_pairs(self) -> Iterator[tuple[int, int]]:
        """Yield the (input, output) arguments that may have one address.

        No later stage may use the input, and the output's own stage may read it only at the index that it is
        writing. Each index must also have the same offset in both.
        """
        inputs, outputs = self._problem.first_output, len(self._problem.output_nodes)
        for target, stage in self._writer.items():
            if target >= inputs + outputs:  # a temporary
                continue
            for source in self._in_place_candidates(target, stage):
                desc = self._args[source]
                if (
                    isinstance(desc, MemoryDesc)
                    and self._last_user.get(source, 0) <= stage
                    and (stage, source) not in self._read_elsewhere
                    and same_offsets(desc, self._desc(target))
                ):
                    yield source, target

    def _in_place_candidates(self, target: int, stage: int) -> Iterable[int]:
        """Return the inputs that are worth testing against an output, which `stage` writes."""
        inputs = self._problem.first_output
        if len(self._problem.output_nodes) == 1:
            return range(inputs)
        if self._desc(target).dtype.is_packed:  # a GPU may write two packed outputs in different passes
            return ()
        # With several outputs, only the stage's own inputs are paired, or the pairs would grow quadratically.
        candidates = [arg for arg in self._stages[stage].args if arg < inputs]
        if target in self._updates:
            candidates.append(self._updates[target])
        return candidates

"""The plan that every operation becomes, and that every engine runs.

A plan is a list of stages over numbered arguments. A stage runs as one kernel, and consists of tasks: each is
a program with the boxes or the rows to run it over. `print(plan)` shows all of that.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...memory.desc import MemoryDesc
from ...memory.dtypes import DataType
from ..scalar.program import Program
from .boxes import Box
from .rows import Rows
from .scan_rows import ScanRows


class MapTask(NamedTuple):
    """An elementwise program, and the boxes to run it over."""

    program: Program
    boxes: list[Box]


class ReduceTask(NamedTuple):
    """A program that reduces, and the rows to run it over."""

    program: Program
    rows: list[Rows]


class ScanTask(NamedTuple):
    """A program that scans, and the rows to run it over."""

    program: Program
    rows: list[ScanRows]


class ScatterTask(NamedTuple):
    """A program that gives values and the distance to write them at, and the rows of its updates."""

    program: Program
    rows: list[Rows]
    merge: str  # as in `IndexedWrite`


RowTask = ReduceTask | ScanTask | ScatterTask


class Stage(NamedTuple):
    """A stage is one kernel. No two of its boxes write the same element, so they may run in any order."""

    node: int  # the last node of the graph that it computes
    name: str
    map_tasks: tuple[MapTask, ...]
    args: tuple[int, ...]  # the arguments of the plan that it uses; `Box.args` index this tuple
    nbytes: int  # the memory traffic, counting each tensor that it reads or writes once
    # A user's kernel, which runs in place of any tasks and writes the last argument.
    custom: Callable[..., None] | None = None
    reduce_tasks: tuple[ReduceTask, ...] = ()
    scan_tasks: tuple[ScanTask, ...] = ()
    scatter_tasks: tuple[ScatterTask, ...] = ()
    # Whether the plan has so many stages, each with its own choices of tiles, that a recipe which guarded
    # them all would seldom serve. A replay then tiles the stage afresh.
    is_one_of_many: bool = False

    @property
    def row_tasks(self) -> tuple[RowTask, ...]:
        """The tasks that run over rows, all of which are of one kind."""
        return *self.reduce_tasks, *self.scan_tasks, *self.scatter_tasks

    @property
    def programs(self) -> list[Program]:
        return [*(task.program for task in self.row_tasks), *(task.program for task in self.map_tasks)]

    def __str__(self) -> str:
        lines = [f"stage {self.name} on arguments {list(self.args)}"]
        tasks: list[RowTask | MapTask] = [*self.row_tasks, *self.map_tasks]
        for program, nests, *_ in tasks:
            lines.append(textwrap.indent(str(program), "  "))
            lines.extend(f"  over {nest}" for nest in nests)
        return "\n".join(lines)


class ScalarArgument(NamedTuple):
    """A number that a kernel takes by value: the input that it comes from, and the type to convert it to."""

    source: int
    dtype: DataType


PlanArgument = MemoryDesc | DataType | ScalarArgument  # a bare type stands for an input that is a number


class Plan(NamedTuple):
    """A plan is stages over numbered arguments: the inputs, the outputs, and then scalars and temporaries."""

    args: tuple[PlanArgument, ...]
    inputs: int  # how many there are
    outputs: int  # likewise
    stages: tuple[Stage, ...]
    in_place: frozenset[tuple[int, int]]  # the (input, output) arguments that may have one address

    def __str__(self) -> str:
        lines = [f"argument {number}: {arg}" for number, arg in enumerate(self.args)]
        return "\n".join([*lines, *map(str, self.stages)])


def with_split_stages(plan: Plan, split_stage: Callable[[Stage, list[PlanArgument]], list[Stage]]) -> Plan:
    """Return a plan in which each stage with rows is replaced by several.

    `split_stage` gives those, and appends their temporaries to the plan's arguments.
    """
    if not any(stage.row_tasks for stage in plan.stages):
        return plan
    args = list(plan.args)
    stages = [new_stage for stage in plan.stages for new_stage in split_stage(stage, args)]
    return plan._replace(args=tuple(args), stages=tuple(stages))


def accumulate_in_output(plan: Plan) -> Plan:
    """Return a plan that keeps the intermediate results of a chain of elementwise stages in its one output.

    A sum of many tensors then touches no temporary. The plan is returned as it is unless every temporary has
    the output's descriptor.
    """
    output = plan.inputs
    temporaries = {n for n, arg in enumerate(plan.args) if n > output and isinstance(arg, MemoryDesc)}
    if not temporaries or any(plan.args[n] != plan.args[output] for n in temporaries):
        return plan
    stages = tuple(
        stage._replace(args=tuple(output if arg in temporaries else arg for arg in stage.args))
        for stage in plan.stages
    )
    # The first stage writes the output, so that must not lie on an input that a later stage reads.
    read_later = {arg for stage in stages[1:] for arg in stage.args}
    in_place = frozenset((source, target) for source, target in plan.in_place if source not in read_later)
    return plan._replace(stages=stages, in_place=in_place)


def join_plans(plans: Sequence[Plan], whole: MemoryDesc) -> Plan:
    """Join one-stage plans that each write a slice of the tensor `whole` into a plan with a single stage.

    Each plan's inputs are one tensor, and then the same numbers as the others take. The joint plan takes the
    tensors in order, and then those numbers.
    """
    tensors, numbers = len(plans), plans[0].inputs - 1
    args = [*(plan.args[0] for plan in plans), *plans[0].args[1 : 1 + numbers], whole]
    stage_args: dict[int, int] = {}  # the joint stage's own number for each argument that it uses
    boxes_of: dict[Program, list[Box]] = {}
    for index, plan in enumerate(plans):
        (stage,) = plan.stages
        # The joint plan's argument for each of this plan's: its tensor, the numbers, the output, its scalars.
        joint_args = [index, *range(tensors, tensors + numbers + 1)]
        for scalar in plan.args[len(joint_args) :]:
            assert isinstance(scalar, ScalarArgument)
            joint_scalar = scalar._replace(source=joint_args[scalar.source])
            if joint_scalar not in args[tensors:]:
                args.append(joint_scalar)
            joint_args.append(args.index(joint_scalar, tensors))
        renumbered = [stage_args.setdefault(joint_args[arg], len(stage_args)) for arg in stage.args]
        for program, boxes in stage.map_tasks:
            joint_boxes = boxes_of.setdefault(program, [])
            for box in boxes:
                joint_boxes.append(box._replace(args=tuple(renumbered[arg] for arg in box.args)))
    tasks = tuple(MapTask(program, boxes) for program, boxes in boxes_of.items())
    nbytes = sum(plan.stages[0].nbytes for plan in plans)
    joint_stage = Stage(0, "pack", tasks, tuple(stage_args), nbytes)
    return Plan(tuple(args), tensors + numbers, 1, (joint_stage,), frozenset())

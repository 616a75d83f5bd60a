"""The plan that every operation becomes, and that every engine runs."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...memory.desc import MemoryDesc
from ...memory.dtypes import DataType
from ..scalar.expression import Program
from .boxes import Box
from .rows import Rows


class MapTask(NamedTuple):
    """One program, and the boxes to run it over."""

    program: Program
    boxes: list[Box]


class ReduceTask(NamedTuple):
    """One program that reduces, and the rows to run it over."""

    program: Program
    rows: list[Rows]


class Stage(NamedTuple):
    """One kernel. No two of its boxes write the same element, so they may run in any order."""

    node: int  # the last that it computes
    name: str
    map_tasks: tuple[MapTask, ...]
    args: tuple[int, ...]  # the plan's argument behind each that the boxes number
    nbytes: int  # each tensor that it reads or writes, once
    custom: Callable[..., None] | None = (
        None  # a user's kernel in place of sweeps; it writes the last argument
    )
    reduce_tasks: tuple[ReduceTask, ...] = ()

    def __str__(self) -> str:
        lines = [f"stage {self.name} on arguments {list(self.args)}"]
        for program, boxes in list[Any]((*self.reduce_tasks, *self.map_tasks)):
            lines += [textwrap.indent(str(program), "  "), *(f"  over {box}" for box in boxes)]
        return "\n".join(lines)


class ScalarArgument(NamedTuple):
    """A scalar argument: which input it is, and the type that the host converts it to."""

    source: int
    dtype: DataType


class Plan(NamedTuple):
    """Stages over numbered arguments: the inputs, the outputs, and then scalars and temporaries."""

    args: tuple[MemoryDesc | DataType | ScalarArgument, ...]
    inputs: int
    outputs: int
    stages: tuple[Stage, ...]
    in_place: frozenset[tuple[int, int]]  # the (input, output) arguments that may have one address

    def __str__(self) -> str:
        return "\n".join(
            [*(f"argument {n}: {arg}" for n, arg in enumerate(self.args)), *map(str, self.stages)]
        )


def accumulating(plan: Plan) -> Plan:
    """Keep the partial results of a chain of elementwise stages in its output, if they are laid out alike."""
    output = plan.inputs
    partial = {n for n, arg in enumerate(plan.args) if n > output and isinstance(arg, MemoryDesc)}
    if not partial or any(plan.args[n] != plan.args[output] for n in partial):
        return plan
    stages = tuple(
        stage._replace(args=tuple(output if arg in partial else arg for arg in stage.args))
        for stage in plan.stages
    )
    read_later = {arg for stage in stages[1:] for arg in stage.args}
    in_place = frozenset(pair for pair in plan.in_place if pair[0] not in read_later)
    return plan._replace(stages=stages, in_place=in_place)


def side_by_side(plans: Sequence[Plan], whole: MemoryDesc) -> Plan:
    """Join one-stage plans that each write a part of `whole` into a single stage.

    Each reads one tensor, and then the same numbers as the others. The joint plan takes the tensors in
    order, and then those numbers.
    """
    count, shared = len(plans), plans[0].inputs - 1
    args: list[Any] = [*(plan.args[0] for plan in plans), *plans[0].args[1 : 1 + shared], whole]
    local: dict[int, int] = {}
    map_tasks: dict[Program, list[Box]] = {}
    for index, plan in enumerate(plans):
        (stage,) = plan.stages
        joint = [index, *range(count, count + shared + 1)]
        for scalar in plan.args[len(joint) :]:
            assert isinstance(scalar, ScalarArgument)
            passed = scalar._replace(source=joint[scalar.source])
            if passed not in args[count:]:
                args.append(passed)
            joint.append(args.index(passed, count))
        numbers = [local.setdefault(joint[arg], len(local)) for arg in stage.args]
        for program, boxes in stage.map_tasks:
            renumbered = (box._replace(args=tuple(numbers[arg] for arg in box.args)) for box in boxes)
            map_tasks.setdefault(program, []).extend(renumbered)
    nbytes = sum(plan.stages[0].nbytes for plan in plans)
    stage = Stage(0, "pack", tuple(itertools.starmap(MapTask, map_tasks.items())), tuple(local), nbytes)
    return Plan(tuple(args), count + shared, 1, (stage,), frozenset())

"""Programs: basic operations that have been recorded, so that any engine can replay them.

A `Recorder` collects what is done to its values into a `Program`. The program lists its operands, and gives
the stored bits of each output from those of the inputs. `expression.py` lists the basic operations.
"""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Callable, Container, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...memory.dtypes import DataType, data_type
from .expression import BRANCH, ScalarBuilder, Value, branch

NOWHERE = -(1 << 63)  # the distance of an update that a scatter leaves out


class Instruction(NamedTuple):
    """An instruction is one basic operation of a program. Its number is its position in the code."""

    op: str
    type: str
    args: tuple[int, ...]  # the numbers of earlier instructions
    literal: Any


class Role(enum.Enum):
    """An operand's role says what a program gets from it at each point of a box.

    Outputs are elements, except in a scatter. There they are tables, and then one counter, whose result is
    the distance at which the others are written.
    """

    ELEMENT = enum.auto()  # the element at the operand's offset
    TABLE = enum.auto()  # a function from a distance to an element, which `fetch` calls
    COUNTER = enum.auto()  # the offset itself, as an s64 that is not negative; it lies in no memory


class TapHint(NamedTuple):
    """What is known of the fetch of a band's tap. It changes no result, and is the fetch's literal."""

    is_new: bool  # whether the results before this one have yet to read the element, so that it is far away
    advance: int  # about how many elements lie between those of neighbouring lanes, in ascending order


class TapOffset(NamedTuple):
    """How far a tap lies past the distance that all the taps of a result share. All lanes have the same."""

    offset: Value
    hint: TapHint


def record_fetch(table: Value, distance: Value, tap: TapOffset | None = None) -> Value:
    """Apply the operation `fetch`. A program that is replayed calls its table with the last two arguments."""
    if tap is None:
        return table.builder.apply("fetch", table.type, (table, distance))
    return table.builder.apply("fetch", table.type, (table, distance, tap.offset), tap.hint)


class Operand(NamedTuple):
    """An operand is an input or an output of a program."""

    dtype: DataType
    is_scalar: bool = False  # it is passed by value, in place of an address
    varies: bool = False  # in a program that reduces: it differs from one element of a row to the next
    role: Role = Role.ELEMENT
    grain: int = 16  # of a table: a power of two that divides every distance that it is fetched from
    entries: int = 0  # of a short, contiguous table: the number of its elements; of any other operand, 0
    ways: int = 1  # of an output: it is one of this many consecutive outputs that are interleaved in memory
    group: int = 1  # of a counter: so many values, from a multiple of this, share most of the work on them

    @property
    def in_memory(self) -> bool:
        return not self.is_scalar and self.role is not Role.COUNTER

    @property
    def register(self) -> str:
        """The register type of the stored bits. A 4-bit element is in the low half of an i8."""
        return f"i{8 * self.dtype.width}"


@dataclass(frozen=True)
class Program:
    """A program computes the stored bits of its outputs from those of its inputs, at each point of a box."""

    operands: tuple[Operand, ...]  # the outputs, and then the inputs
    code: tuple[Instruction, ...]
    results: tuple[int, ...]  # for each output, the instruction that gives it
    _hash: int = field(init=False, compare=False, repr=False)  # computed once, as programs key many caches

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.operands, self.code, self.results)))

    def __hash__(self) -> int:
        return self._hash

    @property
    def outputs(self) -> int:
        """The number of outputs, which is also the position of the first input among the operands."""
        return len(self.results)

    @property
    def is_move(self) -> bool:
        """Whether the program only copies the bits of one tensor."""
        is_one_input = len(self.code) == 1 and self.code[0].op == "input"
        return is_one_input and len(self.operands) == 2 and self.operands[0] == self.operands[1]

    def uses(self, type: str) -> bool:
        """Return whether any instruction gives a register of `type`."""
        return any(instruction.type == type for instruction in self.code)

    def has(self, op: str) -> bool:
        return any(instruction.op == op for instruction in self.code)

    @property
    def reads_taps(self) -> bool:
        """Whether the program fetches entries that lie close together, as those of a band do."""
        return any(isinstance(instruction.literal, TapHint) for instruction in self.code)

    def invariant_instructions(self, constant: Sequence[bool], at_top_level: bool = False) -> list[bool]:
        """Return for each instruction whether it is invariant in a loop.

        `constant` says for each operand whether it stays the same along that loop. With `at_top_level`,
        whatever depends on the counter of one of the program's own loops does not count.
        """
        invariant: list[bool] = []
        for op, _, args, literal in self.code:
            if op == "input":
                invariant.append(constant[self.outputs + literal])
            elif op == "iteration" and at_top_level:
                invariant.append(False)
            else:
                invariant.append(all(invariant[arg] for arg in args))
        return invariant

    def invariant_fetches(self, table: int, constant: Sequence[bool]) -> list[bool]:
        """Return for each fetch from the operand `table` whether its distance is invariant."""
        fetches = (args[:2] for op, _, args, _ in self.code if op == "fetch")
        is_invariant = self.invariant_instructions(constant)
        return [
            is_invariant[at] for source, at in fetches if self.outputs + self.code[source].literal == table
        ]

    def has_invariant_fetches(self, table: int, constant: Sequence[bool]) -> bool:
        """Return whether every fetch from the operand `table` is at an invariant distance."""
        return all(self.invariant_fetches(table, constant))

    def keeps_taps(self, strides: Sequence[int]) -> bool:
        """Return whether every table is read at the same distances all along a loop with these strides."""
        constant = [not stride for stride in strides]
        tables = [n for n, operand in enumerate(self.operands) if operand.role is Role.TABLE]
        return all(self.has_invariant_fetches(n, constant) for n in tables)

    def needed(
        self, roots: Iterable[int], known: Container[int], sources: Container[str], always: bool = False
    ) -> list[int]:
        """Return `roots` and the instructions that they depend on, in the program's order.

        The search includes, but does not look behind, the `known` instructions and those whose operation is
        one of `sources`. With `always`, it leaves out the instructions that a branch or a loop may skip.
        """
        reached: set[int] = set()
        pending = list(roots)
        while pending:
            number = pending.pop()
            if number in reached:
                continue
            reached.add(number)
            op, _, args, literal = self.code[number]
            if number in known or op in sources:
                continue
            if always and op == "select" and literal == BRANCH:
                condition, _, otherwise = args
                pending += condition, otherwise
            elif always and op == "loop":
                pending += *args[:2], *args[5:]
            else:
                pending += args
        return sorted(reached)

    def compute(
        self,
        builder: ScalarBuilder,
        roots: Sequence[int],
        values: MutableMapping[int, Any],
        supply: Callable[[int], Any],
        sources: Container[str] = ("input",),
    ) -> list[Value]:
        """Replay on `builder` the instructions that `roots` need, and return the values of `roots`.

        `values` maps the instructions that are already computed to their values, and gains the new ones. An
        instruction whose operation is one of `sources` gets its value from `supply(number)`.
        """

        def compute_in_branch(root: int) -> Value:
            # What is computed under a jump does not exist after it, so it stays out of `values`.
            return self.compute(builder, [root], collections.ChainMap({}, values), supply, sources)[0]

        def compute_in_loop(iteration: int, carried: int, root: int, counter: Value, value: Value) -> Value:
            inner_values = collections.ChainMap({iteration: counter, carried: value}, values)
            return self.compute(builder, [root], inner_values, supply, sources)[0]

        for number in self.needed(roots, values, sources, always=True):
            op, type, args, literal = self.code[number]
            if number in values:
                continue
            if op in sources:
                values[number] = supply(number)
            elif op == "fetch":
                table, distance, *offsets = (values[arg] for arg in args)
                values[number] = table(distance, *(TapOffset(offset, literal) for offset in offsets))
            elif op == "loop":
                step = functools.partial(compute_in_loop, args[2], args[3], args[4])
                values[number] = builder.iterate(values[args[0]], values[args[1]], step)
            elif op == "select" and literal == BRANCH:
                then = functools.partial(compute_in_branch, args[1])
                values[number] = builder.only_if(values[args[0]], then, values[args[2]])
            else:
                values[number] = builder.apply(op, type, [values[arg] for arg in args], literal)
        return [values[root] for root in roots]

    def evaluate(self, builder: ScalarBuilder, inputs: Sequence[Any]) -> list[Value]:
        """Replay the whole program on `builder`, from the inputs' stored bits to the outputs'."""
        return self.compute(builder, self.results, {}, lambda number: inputs[self.code[number].literal])

    def __str__(self) -> str:
        lines = []
        for number, (op, type, args, literal) in enumerate(self.code):
            words = [f"v{arg}" for arg in args]
            if literal is not None:
                words.append(hex(literal) if op == "const" else str(literal))
            lines.append(f"v{number}: {type} = {op}({', '.join(words)})")
        stores = (
            f"v{result} as {out.dtype}" for result, out in zip(self.results, self.operands, strict=False)
        )
        return "\n".join([*lines, "store " + ", ".join(stores)])


class Recorder(ScalarBuilder):
    """A recorder is the builder that makes a program. Equal subexpressions become one instruction.

    >>> recorder, f32 = Recorder(), Operand(data_type("f32"))
    >>> x = recorder.input(f32).bitcast()
    >>> program, _ = recorder.finish([((x + 1.0) * (x + 1.0)).bitcast()], [f32])
    >>> print(program)
    v0: i32 = input(0)
    v1: f32 = bitcast(v0)
    v2: f32 = const(0x3f800000)
    v3: f32 = add(v1, v2)
    v4: f32 = mul(v3, v3)
    v5: i32 = bitcast(v4)
    store v5 as f32
    """

    def __init__(self) -> None:
        self._numbers: dict[Instruction, int] = {}
        self._inputs: list[Operand] = []
        self._uniform: set[int] = set()  # the instructions that depend only on constants and scalar inputs
        self._loop_count = 0

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        instruction = Instruction(op, type, tuple(arg.ref for arg in args), literal)
        number = self._numbers.setdefault(instruction, len(self._numbers))
        if args:
            is_uniform = self._uniform.issuperset(instruction.args)
        else:
            is_uniform = op == "const" or (op == "input" and self._inputs[literal].is_scalar)
        if is_uniform:
            self._uniform.add(number)
        return Value(self, type, number)

    def only_if(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        return branch(condition, then(), otherwise)

    def iterate(self, count: Value, initial: Value, step: Callable[[Value, Value], Value]) -> Value:
        """Record a loop. Its last arguments are the earlier values that it uses, so that those come first."""
        self._loop_count += 1
        counter = self.apply("iteration", "i32", (count,), self._loop_count)
        carried = self.apply("carried", initial.type, (initial, counter))
        self._uniform -= {counter.ref, carried.ref}
        result = step(counter, carried)
        recorded, used = list(self._numbers), {result.ref}
        for number in range(result.ref, carried.ref, -1):
            if number in used:
                used.update(recorded[number].args)
        earlier = [
            Value(self, recorded[number].type, number) for number in sorted(used) if number < counter.ref
        ]
        return self.apply("loop", initial.type, (count, initial, counter, carried, result, *earlier))

    def is_uniform(self, value: Value) -> bool:
        return value.ref in self._uniform

    def input(self, operand: Operand) -> Value:
        """Add an input to the program, and return its stored bits."""
        self._inputs.append(operand)
        return self.apply("input", operand.register, (), len(self._inputs) - 1)

    def replayed_input(self, operand: Operand) -> Any:
        """Add an input, and return it as `Program.compute` wants it, which for a table is a function."""
        bits = self.input(operand)
        if operand.role is not Role.TABLE:
            return bits
        return functools.partial(record_fetch, bits)

    def finish(self, results: Sequence[Value], outputs: Sequence[Operand]) -> tuple[Program, list[int]]:
        """Return the program without its dead code, and the positions of the inputs that it still reads."""
        recorded = list(self._numbers)
        live = {result.ref for result in results}
        for number in reversed(range(len(recorded))):
            if number in live:
                live.update(recorded[number].args)
        renumbered = {old: new for new, old in enumerate(sorted(live))}
        code: list[Instruction] = []
        live_inputs: list[int] = []
        for old in renumbered:
            op, type, args, literal = recorded[old]
            if op == "input":
                live_inputs.append(literal)
                literal = len(live_inputs) - 1
            code.append(Instruction(op, type, tuple(renumbered[arg] for arg in args), literal))
        operands = (*outputs, *(self._inputs[index] for index in live_inputs))
        program = Program(operands, tuple(code), tuple(renumbered[result.ref] for result in results))
        return program, live_inputs


class Subroutine(NamedTuple):
    """A subroutine is a function that a kernel contains once, however often it is called.

    Calling this object replays the function's body on the builder of its arguments.
    """

    name: str
    program: Program  # from the bits of the arguments to those of the result

    def __call__(self, *args: Value) -> Value:
        (result,) = self.program.evaluate(args[0].builder, [arg.as_bits() for arg in args])
        return result.bitcast() if self.program.operands[0].dtype.is_float else result

    def __str__(self) -> str:
        return self.name


@functools.cache
def _record_subroutine(function: Callable[..., Value], *types: str) -> Subroutine:
    def operand(type: str) -> Operand:
        return Operand(data_type(type.replace("i", "u")))

    recorder = Recorder()
    bits = [recorder.input(operand(type)) for type in types]
    result = function(*(x.bitcast() if type[0] == "f" else x for x, type in zip(bits, types, strict=True)))
    program, live_inputs = recorder.finish([result.as_bits()], [operand(result.type)])
    assert len(live_inputs) == len(types), "a routine reads all its arguments"
    return Subroutine("_".join([function.__name__.strip("_"), *types]), program)


def rarely(condition: Value, function: Callable[..., Value], args: Sequence[Value], usual: Value) -> Value:
    """Return select(condition, function(*args), usual), at the cost of a jump if no lane has the condition.

    `function` becomes a subroutine with the same name, so no other such function may have that name. It must
    be harmless on the lanes that do not need it.
    """
    subroutine = _record_subroutine(function, *(arg.type for arg in args))
    return condition.builder.apply("rare", usual.type, (condition, usual, *args), subroutine)

"""The expression language: typed values, the basic operations on them, and recorded programs.

Register types are i1, i8, i16, i32, i64, f32 and f64. Integers have no sign; operations do. A builder
gives the operations their meaning: `Recorder` notes them down, and each engine has one that emits code.

    const                         a literal
    add sub mul                   integers wrap; floats round once and are never contracted
    div sqrt fma rint neg abs     floats, correctly rounded
    udiv and or xor shl lshr ashr integers
    lt le eq ult select           floats compare false with NaN; lt and le are signed; see also `branch`
    sext zext trunc bitcast sitofp uitofp fptosi fptoui fpext fptrunc
    decode encode exp2 mulhi      made of the above in `composites`, unless the hardware has them
    rare                          select(args[0], a routine of args[2:], args[1]); see `rarely`
    fetch                         the element of a table that lies args[1] address units from its own place
    report                        args[0], with a note to the host where args[1] holds; see `report`
    call                          a user's scalar function, on the CPU alone

A program that reduces runs on a row of elements at once, and has these too. See `phases`.

    fold item                     merges the row with one of `combiners`; one value of the result
    index count span              an element's place in the row; `Rows.elements`; `Rows.span`
"""

from __future__ import annotations

import collections
import enum
import functools
import struct
from collections.abc import Callable, Container, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ...memory.dtypes import DataType, data_type

_BRANCH = "branch"


class ScalarBuilder(Protocol):
    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value: ...

    def only_if(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        """select(condition, then(), otherwise). One that can jump does so while no lane has the condition."""
        return select(condition, then(), otherwise)

    def is_uniform(self, value: Value) -> bool:
        """Whether a value is known to be one for a whole kernel, so that work on it alone is free."""
        return False


def bits_of(type: str) -> int:
    return int(type[1:])


def constant(builder: ScalarBuilder, type: str, number: float) -> Value:
    """A literal. It is recorded as its bits, so that -0.0 and 0.0 stay apart and NaN equals itself."""
    if type[0] == "f":
        bits = int.from_bytes(struct.pack("<f" if type == "f32" else "<d", number), "little")
    else:
        bits = int(number) % (1 << bits_of(type))
    return builder.apply("const", type, (), bits)


def _operator(op: str, swapped: bool = False, result: str | None = None) -> Any:
    def method(self: Value, other: Value | float) -> Value:
        args = (self.like(other), self) if swapped else (self, self.like(other))
        return self.builder.apply(op, result or self.type, args)

    return method


class Value:
    """One register's worth of an expression. `ref` is whatever its builder knows it by."""

    __slots__ = ("builder", "ref", "type")

    def __init__(self, builder: ScalarBuilder, type: str, ref: Any) -> None:
        self.builder, self.type, self.ref = builder, type, ref

    def like(self, other: Value | float) -> Value:
        """`other` as a value; a Python number takes this value's type."""
        return other if isinstance(other, Value) else constant(self.builder, self.type, other)

    def op(self, op: str, type: str | None = None, literal: Any = None) -> Value:
        return self.builder.apply(op, type or self.type, (self,), literal)

    def resized(self, type: str, signed: bool = False) -> Value:
        """The same number in a wider or narrower register of its kind."""
        if type == self.type:
            return self
        wider = bits_of(type) > bits_of(self.type)
        if type[0] == "f":
            return self.op("fpext" if wider else "fptrunc", type)
        return self.op(("sext" if signed else "zext") if wider else "trunc", type)

    def recast(self) -> Value:
        """A float's bits as an integer, or the reverse."""
        return self.op("bitcast", ("i" if self.type[0] == "f" else "f") + self.type[1:])

    def is_nan(self) -> Value:
        return ~self.eq(self)

    def __neg__(self) -> Value:
        return self.op("neg") if self.type[0] == "f" else self.like(0) - self

    def __abs__(self) -> Value:
        return self.op("abs") if self.type[0] == "f" else select(self < 0, -self, self)

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs; use select()")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__, ashr = _operator("shl"), _operator("lshr"), _operator("ashr")
    __floordiv__ = _operator("udiv")
    __lt__, __gt__ = _operator("lt", result="i1"), _operator("lt", True, "i1")
    __le__, __ge__ = _operator("le", result="i1"), _operator("le", True, "i1")
    eq, ult = _operator("eq", result="i1"), _operator("ult", result="i1")


def select(condition: Value, a: Value | float, b: Value | float) -> Value:
    model = a if isinstance(a, Value) else b
    assert isinstance(model, Value)
    return condition.builder.apply("select", model.type, (condition, model.like(a), model.like(b)))


def branch(condition: Value, a: Value, b: Value) -> Value:
    """select(condition, a, b), in which what only `a` needs is skipped while no lane has the condition."""
    return condition.builder.apply("select", a.type, (condition, a, b), _BRANCH)


def report(value: Value, condition: Value, address: Value, tag: Value, found: Value, fatal: bool) -> Value:
    """Give `value`. Where the condition holds, also store `tag` and then `found` at `address`, in 64 bits.

    The CPU stores only the tag, and its spare lanes may do so too. OpenCL has no addresses, and stores to the
    start of a buffer that it passes to such a kernel. On CUDA, a `fatal` report also fails an assert.
    """
    args = value, condition, address, tag, found
    return value.builder.apply("report", value.type, args, "fatal" if fatal else None)


def fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.builder.apply("fma", a.type, (a, a.like(b), a.like(c)))


def at_least(x: Value, bound: Value | float) -> Value:
    """max(x, bound), keeping a NaN in x."""
    return select(x < bound, bound, x)


def at_most(x: Value, bound: Value | float) -> Value:
    """min(x, bound), keeping a NaN in x."""
    return select(x > bound, bound, x)


class Instruction(NamedTuple):
    op: str
    type: str
    args: tuple[int, ...]
    literal: Any


class Role(enum.Enum):
    """What a program gets from an operand at each point of a box."""

    ELEMENT = enum.auto()
    TABLE = enum.auto()  # a function for `fetch` to call
    COUNTER = enum.auto()  # its offset there, as an s64 that is not negative; it lies in no memory


class Operand(NamedTuple):
    """What a program reads or writes. A scalar is passed by value, in place of an address."""

    dtype: DataType
    is_scalar: bool = False
    varies: bool = False  # along the rows of a program that reduces
    role: Role = Role.ELEMENT
    grain: int = 16  # of a table: a power of two that divides every distance that it is fetched from
    entries: int = 0  # of a short, contiguous table: how many it has
    ways: int = 1  # of an output: it is one of so many in a row that lie side by side in memory

    @property
    def in_memory(self) -> bool:
        return not self.is_scalar and self.role is not Role.COUNTER

    @property
    def register(self) -> str:
        """The type of its stored bits. A half byte comes and goes in the low half of a byte."""
        return f"i{8 * self.dtype.width}"


@dataclass(frozen=True)
class Program:
    """What to compute at each point of a box. Its operands are the outputs and then the inputs."""

    operands: tuple[Operand, ...]
    code: tuple[Instruction, ...]
    results: tuple[int, ...]
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.operands, self.code, self.results)))

    def __hash__(self) -> int:
        return self._hash

    @property
    def outputs(self) -> int:
        return len(self.results)

    @property
    def is_move(self) -> bool:
        """Whether it only copies the bits of one tensor."""
        return len(self.operands) == 2 and self.operands[0] == self.operands[1] and len(self.code) == 1

    def uses(self, type: str) -> bool:
        return any(instruction.type == type for instruction in self.code)

    def has(self, op: str) -> bool:
        return any(instruction.op == op for instruction in self.code)

    def steady(self, constant: Sequence[bool]) -> list[bool]:
        """For each instruction, whether the `constant` operands alone decide its value."""
        found: list[bool] = []
        for op, _, args, literal in self.code:
            found.append(constant[self.outputs + literal] if op == "input" else all(found[a] for a in args))
        return found

    def is_steady(self, table: int, constant: Sequence[bool]) -> bool:
        """Whether an operand is fetched from just once, at a distance that `constant` operands decide."""
        steady = self.steady(constant)
        fetches = (args for op, _, args, _ in self.code if op == "fetch")
        return [steady[at] for own, at in fetches if self.outputs + self.code[own].literal == table] == [True]

    def needed(
        self, roots: Iterable[int], known: Container[int], sources: Container[str], always: bool = False
    ) -> list[int]:
        """The instructions that give `roots`, in order, down to those that are known or are `sources`.

        With `always`, those are left out that a branch may skip.
        """
        found, pending = set[int](), list(roots)
        while pending:
            if (number := pending.pop()) not in found:
                found.add(number)
                op, _, args, literal = self.code[number]
                if number not in known and op not in sources:
                    pending += args[::2] if always and op == "select" and literal else args
        return sorted(found)

    def compute(
        self,
        builder: ScalarBuilder,
        roots: Sequence[int],
        values: MutableMapping[int, Any],
        supply: Callable[[int], Any],
        sources: Container[str] = ("input",),
    ) -> list[Value]:
        """Add to `values` whatever `roots` lack. `supply` gives the instructions that are `sources`."""

        def aside(root: int) -> Value:
            return self.compute(builder, [root], collections.ChainMap({}, values), supply, sources)[0]

        for number in self.needed(roots, values, sources, always=True):
            op, type, args, literal = self.code[number]
            if number in values:
                continue
            if op in sources:
                values[number] = supply(number)
            elif op == "fetch":
                values[number] = values[args[0]](values[args[1]])
            elif op == "select" and literal:
                then = functools.partial(aside, args[1])
                values[number] = builder.only_if(values[args[0]], then, values[args[2]])
            else:
                values[number] = builder.apply(op, type, [values[a] for a in args], literal)
        return [values[root] for root in roots]

    def evaluate(self, builder: ScalarBuilder, inputs: Sequence[Any]) -> list[Value]:
        """Replay the program on `builder`, from the inputs' stored bits to the outputs'."""
        return self.compute(builder, self.results, {}, lambda number: inputs[self.code[number].literal])

    def __str__(self) -> str:
        lines = []
        for index, (op, type, args, literal) in enumerate(self.code):
            words = [f"v{arg}" for arg in args]
            if literal is not None:
                words.append(hex(literal) if op == "const" else str(literal))
            lines.append(f"v{index}: {type} = {op}({', '.join(words)})")
        stores = (
            f"v{result} as {out.dtype}" for result, out in zip(self.results, self.operands, strict=False)
        )
        return "\n".join([*lines, "store " + ", ".join(stores)])


class Recorder(ScalarBuilder):
    """Records operations as a DAG in which equal subexpressions are one node."""

    def __init__(self) -> None:
        self._numbers: dict[Instruction, int] = {}
        self._inputs: list[Operand] = []
        self._uniform: set[int] = set()

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        instruction = Instruction(op, type, tuple(arg.ref for arg in args), literal)
        number = self._numbers.setdefault(instruction, len(self._numbers))
        derived = op == "const" or (args and self._uniform.issuperset(instruction.args))
        if derived or (op == "input" and self._inputs[literal].is_scalar):
            self._uniform.add(number)
        return Value(self, type, number)

    def only_if(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        return branch(condition, then(), otherwise)

    def is_uniform(self, value: Value) -> bool:
        return value.ref in self._uniform

    def input(self, operand: Operand) -> Value:
        self._inputs.append(operand)
        return self.apply("input", operand.register, (), len(self._inputs) - 1)

    def finish(self, results: Sequence[Value], outputs: Sequence[Operand]) -> tuple[Program, list[int]]:
        """The program without its dead code, and which of the inputs it still reads."""
        recorded, live = list(self._numbers), {result.ref for result in results}
        for number in reversed(range(len(recorded))):
            if number in live:
                live.update(recorded[number].args)
        renumbered = {old: new for new, old in enumerate(sorted(live))}
        code: list[Instruction] = []
        kept: list[int] = []
        for old in renumbered:
            op, type, args, literal = recorded[old]
            if op == "input":
                kept.append(literal)
                literal = len(kept) - 1
            code.append(Instruction(op, type, tuple(renumbered[arg] for arg in args), literal))
        operands = (*outputs, *(self._inputs[index] for index in kept))
        return Program(operands, tuple(code), tuple(renumbered[result.ref] for result in results)), kept


class Subroutine(NamedTuple):
    """A function that a kernel has once, however often it is called. Its program is from bits to bits."""

    name: str
    program: Program

    def __call__(self, *args: Value) -> Value:
        bits = [arg.recast() if arg.type[0] == "f" else arg for arg in args]
        (result,) = self.program.evaluate(args[0].builder, bits)
        return result.recast() if self.program.operands[0].dtype.is_float else result

    def __str__(self) -> str:
        return self.name


@functools.cache
def _routine(function: Callable[..., Value], *types: str) -> Subroutine:
    def operand(type: str) -> Operand:
        return Operand(data_type(type.replace("i", "u")))

    recorder = Recorder()
    bits = [recorder.input(operand(type)) for type in types]
    result = function(*(x.recast() if type[0] == "f" else x for x, type in zip(bits, types, strict=True)))
    program, kept = recorder.finish(
        [result.recast() if result.type[0] == "f" else result], [operand(result.type)]
    )
    assert len(kept) == len(types), "a routine reads all its arguments"
    return Subroutine("_".join([function.__name__.strip("_"), *types]), program)


def rarely(condition: Value, function: Callable[..., Value], args: Sequence[Value], usual: Value) -> Value:
    """select(condition, function(*args), usual), which costs only a branch while no lane has the condition.

    `function` has a name of its own, and must be harmless on the lanes that do not need it.
    """
    routine = _routine(function, *(arg.type for arg in args))
    return condition.builder.apply("rare", usual.type, (condition, usual, *args), routine)

"""The scalar-level IR: typed values, the basic operations on them, and recorded programs.

A `Value` stands for a register, and Python's operators on it apply basic operations. A builder gives those
their meaning: `Recorder` collects them into a `Program`, and each engine has a builder that emits code.
Operations reach the builder in the order in which Python evaluates them.

A register's type is one of the strings i1, i8, i16, i32, i64, f32 and f64, so `type[0] == "f"` tests for a
float. As in LLVM, an integer type has no sign, and each operation says how it reads the bits. An operation
has values as its arguments, and may have a literal: an attribute that is known when the code is generated.

    const                         the number whose bits are the literal
    input                         the stored bits of the input that the literal numbers
    add sub mul                   integers wrap; floats round once and are never contracted
    div sqrt fma rint neg abs     floats, correctly rounded
    udiv and or xor shl lshr ashr integers
    lt le eq ult select           floats compare false with NaN; lt and le are signed; see also `branch`
    sext zext trunc bitcast sitofp uitofp fptosi fptoui fpext fptrunc
    decode encode exp2 mulhi      made of the above in `composites`, unless the hardware has them
    rare                          select(args[0], a subroutine of args[2:], args[1]); see `rarely`
    fetch                         the element of the table args[0] at a distance of args[1] address units
    report                        args[0], with a message to the host where args[1] holds; see `report`
    call                          a user's scalar function, on the CPU alone

A program that reduces runs on a row of elements at once, and has these operations too. See `phases`.

    fold                          merges the whole row with the combiner that the literal names
    item                          the value of the fold args[0] that the literal numbers
    index count span              an element's position in the row; `Rows.elements`; `Rows.span`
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

_BRANCH = "branch"  # the literal of a select that `branch` has made; any other select has none


class ScalarBuilder(Protocol):
    """A builder gives the basic operations their meaning, by recording, emitting or interpreting them."""

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        """Return the result of a basic operation, which is a register of `type`."""

    def only_if(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        """Return select(condition, then(), otherwise).

        A builder that can emit jumps skips the code of `then` whenever no lane has the condition.
        """
        return select(condition, then(), otherwise)

    def is_uniform(self, value: Value) -> bool:
        """Return whether a value is known to be the same throughout a kernel, so that work on it is free."""
        return False


def bits_of(type: str) -> int:
    """Return the width of a register type."""
    return int(type[1:])


def constant(builder: ScalarBuilder, type: str, number: float) -> Value:
    """Return a constant. Its literal is its bits, so that -0.0 and 0.0 stay apart and NaN equals itself."""
    if type[0] == "f":
        bits = int.from_bytes(struct.pack("<f" if type == "f32" else "<d", number), "little")
    else:
        bits = int(number) % (1 << bits_of(type))
    return builder.apply("const", type, (), bits)


def _operator(op: str, swapped: bool = False, result_type: str | None = None) -> Any:
    """Return the method of `Value` that applies a binary operation."""

    def method(self: Value, other: Value | float) -> Value:
        args = (self.like(other), self) if swapped else (self, self.like(other))
        return self.builder.apply(op, result_type or self.type, args)

    return method


class Value:
    """A value is a register in an expression. `ref` identifies it to its builder, as a number or a name.

    On integers, `<` and `<=` are signed, while `>>` and `//` are unsigned; `ult` and `ashr` are the other
    kinds. Equality is the method `eq`. A comparison gives an i1, for `select` or for `&`, `|` and `~`.
    """

    __slots__ = ("builder", "ref", "type")

    def __init__(self, builder: ScalarBuilder, type: str, ref: Any) -> None:
        self.builder, self.type, self.ref = builder, type, ref

    def like(self, other: Value | float) -> Value:
        """Return a Python number as a constant of this value's type. A value is returned as it is."""
        return other if isinstance(other, Value) else constant(self.builder, self.type, other)

    def op(self, op: str, type: str | None = None, literal: Any = None) -> Value:
        """Apply a unary operation. The result has this value's type unless another is given."""
        return self.builder.apply(op, type or self.type, (self,), literal)

    def resized(self, type: str, signed: bool = False) -> Value:
        """Return the number in a wider or narrower register of the same kind, integer or float."""
        if type == self.type:
            return self
        wider = bits_of(type) > bits_of(self.type)
        if type[0] == "f":
            return self.op("fpext" if wider else "fptrunc", type)
        if wider:
            return self.op("sext" if signed else "zext", type)
        return self.op("trunc", type)

    def recast(self) -> Value:
        """Return a float's bits as an integer, or an integer's bits as a float."""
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

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__ = _operator("udiv")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__, ashr = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __gt__ = _operator("lt", result_type="i1"), _operator("lt", swapped=True, result_type="i1")
    __le__, __ge__ = _operator("le", result_type="i1"), _operator("le", swapped=True, result_type="i1")
    eq, ult = _operator("eq", result_type="i1"), _operator("ult", result_type="i1")


def select(condition: Value, a: Value | float, b: Value | float) -> Value:
    """Return `a` where the condition holds and `b` elsewhere. One of the two may be a Python number."""
    typed = a if isinstance(a, Value) else b
    assert isinstance(typed, Value)
    return condition.builder.apply("select", typed.type, (condition, typed.like(a), typed.like(b)))


def branch(condition: Value, a: Value, b: Value) -> Value:
    """Return select(condition, a, b), and let a kernel skip what only `a` needs if no lane takes `a`."""
    return condition.builder.apply("select", a.type, (condition, a, b), _BRANCH)


def report(value: Value, condition: Value, address: Value, tag: Value, detail: Value, fatal: bool) -> Value:
    """Return `value`. Where the condition holds, also store `tag` and then `detail` at `address`, in 64 bits.

    This is how a kernel tells the host of an error. The CPU stores only the tag, and its spare lanes may do
    so too. OpenCL has no addresses, and stores to the start of a buffer that it passes to such a kernel. On
    CUDA, a `fatal` report also fails an assert.
    """
    args = value, condition, address, tag, detail
    return value.builder.apply("report", value.type, args, "fatal" if fatal else None)


def fma(a: Value, b: Value | float, c: Value | float) -> Value:
    """Return a * b + c, rounded once."""
    return a.builder.apply("fma", a.type, (a, a.like(b), a.like(c)))


def at_least(x: Value, bound: Value | float) -> Value:
    """Return max(x, bound), which is x if either is NaN."""
    return select(x < bound, bound, x)


def at_most(x: Value, bound: Value | float) -> Value:
    """Return min(x, bound), which is x if either is NaN."""
    return select(x > bound, bound, x)


def clamp(x: Value, low: Value | float, high: Value | float) -> Value:
    """Return x raised to `low` and then lowered to `high`. A NaN in x is kept."""
    return at_most(at_least(x, low), high)


class Instruction(NamedTuple):
    """An instruction is one basic operation of a program. Its number is its position in the code."""

    op: str
    type: str
    args: tuple[int, ...]  # the numbers of earlier instructions
    literal: Any


class Role(enum.Enum):
    """An operand's role says what a program gets from it at each point of a box."""

    ELEMENT = enum.auto()  # the element at the operand's offset
    TABLE = enum.auto()  # a function from a distance to an element, which `fetch` calls
    COUNTER = enum.auto()  # the offset itself, as an s64 that is not negative; it lies in no memory


class Operand(NamedTuple):
    """An operand is an input or an output of a program."""

    dtype: DataType
    is_scalar: bool = False  # it is passed by value, in place of an address
    varies: bool = False  # in a program that reduces: it differs from one element of a row to the next
    role: Role = Role.ELEMENT
    grain: int = 16  # of a table: a power of two that divides every distance that it is fetched from
    entries: int = 0  # of a short, contiguous table: the number of its elements; of any other operand, 0
    ways: int = 1  # of an output: it is one of this many consecutive outputs that are interleaved in memory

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
        return len(self.operands) == 2 and self.operands[0] == self.operands[1] and len(self.code) == 1

    def uses(self, type: str) -> bool:
        """Return whether any instruction gives a register of `type`."""
        return any(instruction.type == type for instruction in self.code)

    def has(self, op: str) -> bool:
        return any(instruction.op == op for instruction in self.code)

    def steady(self, constant: Sequence[bool]) -> list[bool]:
        """Return for each instruction whether it is invariant in a loop.

        `constant` says for each operand whether it stays the same along that loop.
        """
        invariant: list[bool] = []
        for op, _, args, literal in self.code:
            if op == "input":
                invariant.append(constant[self.outputs + literal])
            else:
                invariant.append(all(invariant[arg] for arg in args))
        return invariant

    def is_steady(self, table: int, constant: Sequence[bool]) -> bool:
        """Return whether the operand `table` is fetched from just once, at a distance that is `steady`."""
        fetches = (args for op, _, args, _ in self.code if op == "fetch")
        distances = [at for source, at in fetches if self.outputs + self.code[source].literal == table]
        return len(distances) == 1 and self.steady(constant)[distances[0]]

    def needed(
        self, roots: Iterable[int], known: Container[int], sources: Container[str], always: bool = False
    ) -> list[int]:
        """Return `roots` and the instructions that they depend on, in the program's order.

        The search includes, but does not look behind, the `known` instructions and those whose operation is
        one of `sources`. With `always`, it leaves out the instructions that a branch may skip.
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
            if always and op == "select" and literal == _BRANCH:
                condition, _, otherwise = args
                pending += condition, otherwise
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

        for number in self.needed(roots, values, sources, always=True):
            op, type, args, literal = self.code[number]
            if number in values:
                continue
            if op in sources:
                values[number] = supply(number)
            elif op == "fetch":
                table, distance = values[args[0]], values[args[1]]
                values[number] = table(distance)
            elif op == "select" and literal == _BRANCH:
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
    >>> x = recorder.input(f32).recast()
    >>> program, _ = recorder.finish([((x + 1.0) * (x + 1.0)).recast()], [f32])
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

    def is_uniform(self, value: Value) -> bool:
        return value.ref in self._uniform

    def input(self, operand: Operand) -> Value:
        """Add an input to the program, and return its stored bits."""
        self._inputs.append(operand)
        return self.apply("input", operand.register, (), len(self._inputs) - 1)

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


def _as_bits(value: Value) -> Value:
    return value.recast() if value.type[0] == "f" else value


class Subroutine(NamedTuple):
    """A subroutine is a function that a kernel contains once, however often it is called.

    Calling this object replays the function's body on the builder of its arguments.
    """

    name: str
    program: Program  # from the bits of the arguments to those of the result

    def __call__(self, *args: Value) -> Value:
        (result,) = self.program.evaluate(args[0].builder, [_as_bits(arg) for arg in args])
        return result.recast() if self.program.operands[0].dtype.is_float else result

    def __str__(self) -> str:
        return self.name


@functools.cache
def _record_subroutine(function: Callable[..., Value], *types: str) -> Subroutine:
    def operand(type: str) -> Operand:
        return Operand(data_type(type.replace("i", "u")))

    recorder = Recorder()
    bits = [recorder.input(operand(type)) for type in types]
    result = function(*(x.recast() if type[0] == "f" else x for x, type in zip(bits, types, strict=True)))
    program, live_inputs = recorder.finish([_as_bits(result)], [operand(result.type)])
    assert len(live_inputs) == len(types), "a routine reads all its arguments"
    return Subroutine("_".join([function.__name__.strip("_"), *types]), program)


def rarely(condition: Value, function: Callable[..., Value], args: Sequence[Value], usual: Value) -> Value:
    """Return select(condition, function(*args), usual), at the cost of a jump if no lane has the condition.

    `function` becomes a subroutine with the same name, so no other such function may have that name. It must
    be harmless on the lanes that do not need it.
    """
    subroutine = _record_subroutine(function, *(arg.type for arg in args))
    return condition.builder.apply("rare", usual.type, (condition, usual, *args), subroutine)

"""The scalar-level IR: typed values, and the basic operations on them.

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
    larger mulwide pair random    likewise; `random` gives 32 bits for a seed and an index
    saturate                      likewise; an f32 as the 8-bit integer type that the literal names
    rare                          select(args[0], a subroutine of args[2:], args[1]); see `program.rarely`
    fetch                         the element of the table args[0] at a distance of args[1] address units,
                                  plus any args[2]; see `program.TapOffset`
    loop iteration carried        the result, the counter and the running value of `ScalarBuilder.iterate`
    report                        args[0], with a message to the host where args[1] holds; see `report`
    call                          a user's scalar function, on the CPU alone

A program that reduces runs on a row of elements at once, and has these operations too. See `phases`.

    fold                          merges the whole row with the combiner that the literal names
    item                          the value of the fold args[0] that the literal numbers
    index count span              an element's position in the row; `Rows.elements`; `Rows.span`

A program that scans has `item`, and these two in place of `fold`. See `scans`.

    prefix                        merges an element with those before it in its block
    suffix                        merges those that come after its position in the block before
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

BRANCH = "branch"  # the literal of a select that `branch` has made; any other select has none


class ScalarBuilder(Protocol):
    """A builder gives the basic operations their meaning, by recording, emitting or interpreting them."""

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        """Return the result of a basic operation, which is a register of `type`."""

    def only_if(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        """Return select(condition, then(), otherwise).

        A builder that can emit jumps skips the code of `then` whenever no lane has the condition.
        """
        return select(condition, then(), otherwise)

    def iterate(self, count: Value, initial: Value, step: Callable[[Value, Value], Value]) -> Value:
        """Start with `value = initial`, set `value = step(n, value)` for each n below `count`, and return it.

        `count` is an i32 that is the same in all lanes.
        """
        raise NotImplementedError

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

    def bitcast(self) -> Value:
        """Return a float's bits as an integer, or an integer's bits as a float."""
        return self.op("bitcast", ("i" if self.type[0] == "f" else "f") + self.type[1:])

    def as_bits(self) -> Value:
        """Return a float's bits as an integer. An integer is returned as it is."""
        return self.bitcast() if self.type[0] == "f" else self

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
    return condition.builder.apply("select", a.type, (condition, a, b), BRANCH)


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

"""Writes LLVM IR from the basic operations. The CPU and CUDA engines both build on it."""

from __future__ import annotations

import contextlib
import copy
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from ...primitives.scalar import composites
from ...primitives.scalar.expression import ScalarBuilder, Subroutine, Value, bits_of, constant, select

_FLOATS = {"f16": "half", "f32": "float", "f64": "double"}
_CASTS = ("sext", "zext", "trunc", "bitcast", "sitofp", "uitofp", "fptosi", "fptoui", "fpext", "fptrunc")
_INTRINSICS = {"sqrt": "sqrt", "fma": "fma", "rint": "rint", "abs": "fabs"}
_INTEGER_TESTS = {"lt": "slt", "le": "sle", "eq": "eq", "ult": "ult"}


class Variable:
    """A value that may change. LLVM turns its stack slot into a register."""

    def __init__(self, code: LlvmBuilder, initial: Value) -> None:
        self._code, self._type = code, initial.type
        self._slot = code.stack(code.spell(initial.type))
        self.set(initial)

    def get(self) -> Value:
        spelled = self._code.spell(self._type)
        return self._code.assign(self._type, f"load {spelled}, {spelled}* {self._slot}")

    def set(self, value: Value) -> None:
        self._code.line(f"store {typed(value)}, {self._code.spell(self._type)}* {self._slot}")


def typed(value: Value) -> str:
    assert isinstance(value.builder, LlvmBuilder)
    return f"{value.builder.spell(value.type)} {value.ref}"


class LlvmBuilder(ScalarBuilder):
    """One module under construction. Its values have `lanes` lanes; `vectors` gives a wider view of it."""

    attributes = "nounwind noinline"  # of its functions

    def __init__(self) -> None:
        self.lanes = 1
        self.scalars = self
        self._globals: dict[str, None] = {}
        self._entry: list[str] = []
        self._body: list[str] = []
        self._names = itertools.count()
        self._routines: set[str] = set()

    def vectors(self, lanes: int) -> Self:
        sibling = copy.copy(self)
        sibling.lanes = lanes
        return sibling

    def source(self) -> str:
        return "\n".join(self._globals) + "\n"

    def spell(self, type: str) -> str:
        scalar = _FLOATS.get(type, type)
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    def declare(self, text: str) -> None:
        self._globals[text] = None

    def line(self, text: str) -> None:
        self._body.append(f"  {text}")

    def assign(self, type: str, text: str) -> Value:
        name = f"%v{next(self._names)}"
        self.line(f"{name} = {text}")
        return Value(self, type, name)

    def stack(self, spelled: str, align: int = 8) -> str:
        name = f"%s{next(self._names)}"
        self._entry.append(f"  {name} = alloca {spelled}, align {align}")
        return name

    def call(self, type: str, function: str, *args: Value, defined: bool = False) -> Value:
        """Call `function`, which is declared unless this module defines it. It may be a pointer's name."""
        returns = "void" if type == "void" else self.spell(type)
        if not defined:
            self.declare(
                f"declare {returns} @{function}({', '.join(typed(a).rsplit(' ' + a.ref)[0] for a in args)})"
            )
        text = f"call {returns} {'@' * (function[0] != '%')}{function}({', '.join(map(typed, args))})"
        if type == "void":
            self.line(text)
            return Value(self, type, None)
        return self.assign(type, text)

    @contextlib.contextmanager
    def define(self, header: str, footer: str = "ret void") -> Iterator[None]:
        yield
        self.declare(
            "\n".join([f"define {header} {{", "entry:", *self._entry, *self._body, f"  {footer}", "}"])
        )
        del self._entry[:], self._body[:]

    def number(self, number: float, type: str = "i64") -> Value:
        return constant(self, type, number)

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        if op == "const":
            return Value(self, type, self._literal(type, literal))
        if op in composites.OPERATIONS:
            return composites.expand(op, args, literal)
        if op == "rare":
            return self._rare(literal, *args)
        first, floats = typed(args[0]), args[0].type[0] == "f"
        if op in _INTRINSICS:
            suffix = type if self.lanes == 1 else f"v{self.lanes}{type}"
            return self.call(type, f"llvm.{_INTRINSICS[op]}.{suffix}", *args)
        if op in _CASTS:
            return self.assign(type, f"{op} {first} to {self.spell(type)}")
        if op == "select":
            return self.assign(type, f"select {', '.join(map(typed, args))}")
        if op == "neg":
            return self.assign(type, f"fsub {typed(self.number(-0.0, type))}, {args[0].ref}")
        if op in _INTEGER_TESTS:
            op = f"fcmp o{op}" if floats else f"icmp {_INTEGER_TESTS[op]}"
        elif floats:
            op = f"f{op}"
        return self.assign(type, f"{op} {first}, {args[1].ref}")

    def _rare(self, routine: Subroutine, condition: Value, usual: Value, *args: Value) -> Value:
        name = f"{routine.name}_x{self.lanes}"
        if name not in self._routines:
            self._routines.add(name)
            own = copy.copy(self)
            own._entry, own._body = [], []
            own.scalars = own.vectors(1)
            parameters = [Value(own, arg.type, f"%a{n}") for n, arg in enumerate(args)]
            header = f"internal {own.spell(usual.type)} @{name}({', '.join(map(typed, parameters))})"
            with own.define(f"{header} cold {self.attributes}", f"ret {typed(routine(*parameters))}"):
                pass
        return self.only_if(condition, lambda: self.call(usual.type, name, *args, defined=True), usual)

    def only_if(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        result, some = Variable(self, otherwise), condition
        if self.lanes > 1:
            some = ~self.scalars.assign(f"i{self.lanes}", f"bitcast {typed(some)} to i{self.lanes}").eq(0)
        with self.when(some):
            result.set(select(condition, then(), otherwise) if self.lanes > 1 else then())
        return result.get()

    def _literal(self, type: str, bits: int) -> str:
        if type == "f32":  # LLVM spells every float as the bits of a double
            bits = struct.unpack("Q", struct.pack("d", *struct.unpack("f", struct.pack("I", bits))))[0]
        sign = 1 << bits_of(type) - 1
        text = f"0x{bits:016X}" if type[0] == "f" else str((bits ^ sign) - sign)
        return (
            text
            if self.lanes == 1
            else "<" + ",".join([f"{_FLOATS.get(type, type)} {text}"] * self.lanes) + ">"
        )

    def _label(self) -> str:
        return f"b{next(self._names)}"

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self._label(), self._label()
        self._body += [f"  br {typed(condition)}, label %{then}, label %{after}", f"{then}:"]
        yield
        self._body += [f"  br label %{after}", f"{after}:"]

    @contextlib.contextmanager
    def repeat(self, scalar: bool = False, rolled: bool = False) -> Iterator[Callable[[Value], None]]:
        """An endless loop. Calling what it yields leaves the loop unless the condition holds.

        Only a `scalar` one is left for LLVM to vectorise or unroll. On others that only slows the compile.
        NVVM unrolls them all the same, unless they are to stay `rolled`.
        """
        top, after = self._label(), self._label()

        def proceed_if(condition: Value) -> None:
            onward = self._label()
            self._body += [f"  br {typed(condition)}, label %{onward}, label %{after}", f"{onward}:"]

        self._body += [f"  br label %{top}", f"{top}:"]
        yield proceed_if
        hint, name = (99, "unroll.disable") if rolled else (100, "disable_nonforced")
        self.declare(f'!{hint} = !{{!"llvm.loop.{name}"}}')
        identity = 101 + next(self._names)
        self.declare(f"!{identity} = distinct !{{!{identity}, !{hint}}}")
        self._body += [f"  br label %{top}" + f", !llvm.loop !{identity}" * (not scalar), f"{after}:"]

    @contextlib.contextmanager
    def loop(
        self,
        start: Value | int,
        stop: Value,
        step: Value | int = 1,
        scalar: bool = False,
        rolled: bool = False,
    ) -> Iterator[Value]:
        counter = Variable(self, stop.like(start))
        with self.repeat(scalar, rolled) as proceed_if:
            index = counter.get()
            proceed_if(index < stop)
            yield index
            counter.set(index + step)

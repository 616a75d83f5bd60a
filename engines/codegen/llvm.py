"""Writes LLVM IR, as text, from the basic operations. The CPU and CUDA engines both build on it.

>>> code = LlvmBuilder()
>>> with code.define("void @example(float %x)"):
...     _ = Value(code, "f32", "%x") * 2.0
>>> print(code.source(), end="")
define void @example(float %x) {
entry:
  %v0 = fmul float %x, 0x4000000000000000
  ret void
}
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from ...primitives.scalar import composites
from ...primitives.scalar.expression import ScalarBuilder, Value, bits_of, constant, select
from ...primitives.scalar.program import Subroutine

_FLOATS = {"f16": "half", "f32": "float", "f64": "double"}
_CASTS = ("sext", "zext", "trunc", "bitcast", "sitofp", "uitofp", "fptosi", "fptoui", "fpext", "fptrunc")
_INTRINSICS = {"sqrt": "sqrt", "fma": "fma", "rint": "rint", "abs": "fabs"}
_INTEGER_PREDICATES = {"lt": "slt", "le": "sle", "eq": "eq", "ult": "ult"}
# The numbers of metadata nodes: two hints for loops, and then a node for each loop. Engines use lower ones.
_NO_UNROLLING = 99, "llvm.loop.unroll.disable"
_NO_LOOP_TRANSFORMS = 100, "llvm.loop.disable_nonforced"
_FIRST_LOOP_NODE = 101


class Variable:
    """A variable holds a value that may change. It is a stack slot, which LLVM turns into a register.

    With `on_entry`, it gets its initial value, a constant, once as the function starts. It then keeps what it
    holds from one pass of any loop to the next.
    """

    def __init__(self, code: LlvmBuilder, initial: Value, on_entry: bool = False) -> None:
        self._code, self._type = code, initial.type
        self._slot = code.stack(code.llvm_type(initial.type), initial=initial if on_entry else None)
        if not on_entry:
            self.set(initial)

    def get(self) -> Value:
        llvm_type = self._code.llvm_type(self._type)
        return self._code.assign(self._type, f"load {llvm_type}, {llvm_type}* {self._slot}")

    def set(self, value: Value) -> None:
        self._code.line(f"store {typed(value)}, {self._code.llvm_type(self._type)}* {self._slot}")


def typed(value: Value) -> str:
    """Return a value as an operand with its type, such as "<8 x float> %v3"."""
    assert isinstance(value.builder, LlvmBuilder)
    return f"{value.builder.llvm_type(value.type)} {value.ref}"


def _llvm_type_of(value: Value) -> str:
    assert isinstance(value.builder, LlvmBuilder)
    return value.builder.llvm_type(value.type)


class LlvmBuilder(ScalarBuilder):
    """A builder that writes one LLVM module, a function at a time.

    All the values of one builder are vectors of `lanes` lanes, or scalars if that is 1. To mix widths, code
    uses several builders that write to the same module: `vectors` makes one, and `scalars` has a single lane.
    """

    attributes = "nounwind noinline"  # of the module's functions

    def __init__(self) -> None:
        self.lanes = 1
        self.scalars = self
        # The builders of one module share these objects, so they are only ever changed in place.
        self._globals: dict[str, None] = {}  # the top-level declarations and definitions, as an ordered set
        self._allocas: list[str] = []  # of the function being written; they go at its start
        self._body: list[str] = []  # the other lines of that function
        self._serial_numbers = itertools.count()
        self._subroutines: set[str] = set()  # the names of those that are defined

    def vectors(self, lanes: int) -> Self:
        """Return a builder that writes to the same function, and whose values have `lanes` lanes."""
        sibling = copy.copy(self)
        sibling.lanes = lanes
        return sibling

    def source(self) -> str:
        """Return the text of the module."""
        return "\n".join(self._globals) + "\n"

    def llvm_type(self, type: str) -> str:
        """Return LLVM's name for a register type at this builder's width, such as "<8 x float>" for f32."""
        scalar = _FLOATS.get(type, type)
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    def declare(self, text: str) -> None:
        """Add text to the top level of the module, unless it is there already."""
        self._globals[text] = None

    def line(self, text: str) -> None:
        """Add an instruction that has no result."""
        self._body.append(f"  {text}")

    def assign(self, type: str, text: str) -> Value:
        """Add an instruction, and return its result, which has the register type `type`."""
        name = f"%v{next(self._serial_numbers)}"
        self.line(f"{name} = {text}")
        return Value(self, type, name)

    def stack(self, llvm_type: str, align: int = 8, initial: Value | None = None) -> str:
        """Allocate a stack slot, which may start with a constant, and return the name of its pointer."""
        name = f"%s{next(self._serial_numbers)}"
        self._allocas.append(f"  {name} = alloca {llvm_type}, align {align}")
        if initial is not None:
            self._allocas.append(f"  store {typed(initial)}, {llvm_type}* {name}")
        return name

    def call(self, type: str, function: str, *args: Value, defined: bool = False) -> Value:
        """Call a function that returns `type`, which may be "void".

        `function` is a name without its "@", or a pointer such as "%v3". It gets a declaration unless it is
        already `defined`, as a pointer always is.
        """
        return_type = "void" if type == "void" else self.llvm_type(type)
        if not defined:
            self.declare(f"declare {return_type} @{function}({', '.join(map(_llvm_type_of, args))})")
        callee = function if function.startswith("%") else f"@{function}"
        text = f"call {return_type} {callee}({', '.join(map(typed, args))})"
        if type == "void":
            self.line(text)
            return Value(self, type, None)
        return self.assign(type, text)

    @contextlib.contextmanager
    def define(self, header: str, footer: str = "ret void") -> Iterator[None]:
        """Make a function of the code in the `with` block, and end it with the instruction `footer`."""
        yield
        self._end_function(header, footer)

    def _end_function(self, header: str, footer: str) -> None:
        lines = [f"define {header} {{", "entry:", *self._allocas, *self._body, f"  {footer}", "}"]
        self.declare("\n".join(lines))
        self._allocas.clear()
        self._body.clear()

    def number(self, number: float, type: str = "i64") -> Value:
        """Return a constant."""
        return constant(self, type, number)

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        if op == "const":
            return Value(self, type, self._constant_text(type, literal))
        if op in composites.OPERATIONS:
            return composites.expand(op, args, literal)
        if op == "rare":
            return self._call_rarely(literal, *args)
        first = typed(args[0])
        if op in _INTRINSICS:
            suffix = type if self.lanes == 1 else f"v{self.lanes}{type}"
            return self.call(type, f"llvm.{_INTRINSICS[op]}.{suffix}", *args)
        if op in _CASTS:
            return self.assign(type, f"{op} {first} to {self.llvm_type(type)}")
        if op == "select":
            return self.assign(type, f"select {', '.join(map(typed, args))}")
        if op == "neg":
            return self.assign(type, f"fsub {typed(self.number(-0.0, type))}, {args[0].ref}")
        on_floats = args[0].type[0] == "f"
        if op in _INTEGER_PREDICATES:
            opcode = f"fcmp o{op}" if on_floats else f"icmp {_INTEGER_PREDICATES[op]}"
        else:
            opcode = f"f{op}" if on_floats else op
        return self.assign(type, f"{opcode} {first}, {args[1].ref}")

    def _call_rarely(self, subroutine: Subroutine, condition: Value, usual: Value, *args: Value) -> Value:
        def body(code: Self, *parameters: Value) -> Value:
            return subroutine(*parameters)

        return self.only_if(
            condition, lambda: self.call_subroutine(subroutine.name, body, usual.type, *args), usual
        )

    def call_subroutine(self, name: str, body: Callable[..., Value], type: str, *args: Value) -> Value:
        """Call a function that seldom runs. At the first call, `body(builder, *parameters)` writes it."""
        name = f"{name}_x{self.lanes}"
        if name not in self._subroutines:
            self._subroutines.add(name)
            self._define_subroutine(name, body, type, [arg.type for arg in args])
        return self.call(type, name, *args, defined=True)

    def _define_subroutine(
        self, name: str, body: Callable[..., Value], type: str, arg_types: list[str]
    ) -> None:
        # The caller is only half written, so the subroutine gets builders with a body of their own.
        code = copy.copy(self)
        code._allocas, code._body = [], []
        code.scalars = code.vectors(1)
        parameters = [Value(code, arg_type, f"%a{n}") for n, arg_type in enumerate(arg_types)]
        result = body(code, *parameters)
        signature = f"{code.llvm_type(type)} @{name}({', '.join(map(typed, parameters))})"
        code._end_function(f"internal {signature} cold {self.attributes}", f"ret {typed(result)}")

    def only_if(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        result = Variable(self, otherwise)
        if self.lanes == 1:
            with self.when(condition):
                result.set(then())
        else:
            mask = self.scalars.assign(f"i{self.lanes}", f"bitcast {typed(condition)} to i{self.lanes}")
            with self.when(~mask.eq(0)):
                result.set(select(condition, then(), otherwise))
        return result.get()

    def iterate(self, count: Value, initial: Value, step: Callable[[Value, Value], Value]) -> Value:
        value = Variable(self, initial)
        with self.scalars.loop(0, self.extract_lane(count, 0) if self.lanes > 1 else count) as counter:
            value.set(step(self.splat(counter) if self.lanes > 1 else counter, value.get()))
        return value.get()

    def _constant_text(self, type: str, bits: int) -> str:
        """Return LLVM's spelling of the constant that has `bits` in every lane."""
        if type == "f32":  # LLVM spells every float as the bits of a double
            (number,) = struct.unpack("f", struct.pack("I", bits))
            (bits,) = struct.unpack("Q", struct.pack("d", number))
        if type[0] == "f":
            text = f"0x{bits:016X}"
        else:
            sign_bit = 1 << (bits_of(type) - 1)
            text = str((bits ^ sign_bit) - sign_bit)  # read as signed
        if self.lanes == 1:
            return text
        return "<" + ",".join([f"{_FLOATS.get(type, type)} {text}"] * self.lanes) + ">"

    def bitcast_from(self, value: Value, type: str) -> Value:
        """Return the bits of a value with any number of lanes, as this builder's lanes of `type`."""
        return self.assign(type, f"bitcast {typed(value)} to {self.llvm_type(type)}")

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        """Return a vector of the lanes that `picks` number, counting through `a` and then through `b`."""
        mask = f"<{len(picks)} x i32> <{','.join(f'i32 {pick}' for pick in picks)}>"
        return self.vectors(len(picks)).assign(a.type, f"shufflevector {typed(a)}, {typed(b)}, {mask}")

    def extract_lane(self, vector: Value, lane: int) -> Value:
        return self.scalars.assign(vector.type, f"extractelement {typed(vector)}, i32 {lane}")

    def insert_lane(self, vector: Value, lane: int, scalar: Value) -> Value:
        return self.assign(vector.type, f"insertelement {typed(vector)}, {typed(scalar)}, i32 {lane}")

    def undefined_vector(self, type: str) -> Value:
        return Value(self, type, "poison")

    def vector_literal(self, numbers: Sequence[int], type: str) -> Value:
        """Return a constant that has an integer for each lane."""
        return Value(self, type, f"<{','.join(f'{type} {number}' for number in numbers)}>")

    def splat(self, scalar: Value) -> Value:
        """Return a vector that has a scalar in every lane."""
        first = self.insert_lane(self.undefined_vector(scalar.type), 0, scalar)
        return self.shuffle(first, first, [0] * self.lanes)

    def ramp(self, first: Value, stride: Value | int) -> Value:
        """Return the i64 vector `first`, `first + stride`, `first + 2 * stride`, and so on."""
        lane_numbers = self.vector_literal(range(self.lanes), "i64")
        return self.splat(first) + lane_numbers * self.splat(first.like(stride))

    def _new_label(self) -> str:
        return f"b{next(self._serial_numbers)}"

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the code in the `with` block only if a scalar i1 is true."""
        then, after = self._new_label(), self._new_label()
        self._body += [f"  br {typed(condition)}, label %{then}, label %{after}", f"{then}:"]
        yield
        self._body += [f"  br label %{after}", f"{after}:"]

    @contextlib.contextmanager
    def repeat(self, scalar: bool = False, rolled: bool = False) -> Iterator[Callable[[Value], None]]:
        """Repeat the code in the `with` block. This yields `proceed_if`, which leaves the loop if false.

        LLVM may vectorise or unroll only a loop that is marked as `scalar`. On the others, trying to only
        slows the compile. NVVM unrolls those all the same, unless they are to stay `rolled`.
        """
        top, after = self._new_label(), self._new_label()

        def proceed_if(condition: Value) -> None:
            onward = self._new_label()
            self._body += [f"  br {typed(condition)}, label %{onward}, label %{after}", f"{onward}:"]

        self._body += [f"  br label %{top}", f"{top}:"]
        yield proceed_if
        hint_node, hint = _NO_UNROLLING if rolled else _NO_LOOP_TRANSFORMS
        self.declare(f'!{hint_node} = !{{!"{hint}"}}')
        loop_node = _FIRST_LOOP_NODE + next(self._serial_numbers)
        self.declare(f"!{loop_node} = distinct !{{!{loop_node}, !{hint_node}}}")
        metadata = "" if scalar else f", !llvm.loop !{loop_node}"
        self._body += [f"  br label %{top}{metadata}", f"{after}:"]

    @contextlib.contextmanager
    def loop(
        self,
        start: Value | int,
        stop: Value,
        step: Value | int = 1,
        scalar: bool = False,
        rolled: bool = False,
    ) -> Iterator[Value]:
        """Run the `with` block for each index in range(start, stop, step). See `repeat` for the flags."""
        counter = Variable(self, stop.like(start))
        with self.repeat(scalar, rolled) as proceed_if:
            index = counter.get()
            proceed_if(index < stop)
            yield index
            counter.set(index + step)

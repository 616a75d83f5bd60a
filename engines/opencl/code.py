"""OpenCL's basic operations, as OpenCL C."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...primitives.scalar import composites
from ...primitives.scalar.expression import ScalarBuilder, Subroutine, Value
from ..gpu.kernels.code import THREADS, consecutive_items
from ..gpu.kernels.elementwise import KernelKey

ENTRY = "tilewise"
_TYPES = {
    "i1": "uint",
    "i8": "uchar",
    "i16": "ushort",
    "i32": "uint",
    "i64": "ulong",
    "f32": "float",
    "f64": "double",
}
# {0}, {1} and {2} are the arguments, {s0} and {s1} the same read as signed, and {t} is the result's type.
_OPERATIONS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "({t}){0} * {1}", "div": "{0} / {1}", "udiv": "{0} / {1}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}",
    "shl": "{0} << {1}", "lshr": "{0} >> {1}", "ashr": "{s0} >> {1}",
    "lt": "{s0} < {s1}", "le": "{s0} <= {s1}", "eq": "{0} == {1}", "ult": "{0} < {1}",
    "select": "{0} ? {1} : {2}",
    "neg": "-{0}", "abs": "fabs({0})", "sqrt": "sqrt({0})", "rint": "rint({0})", "fma": "fma({0}, {1}, {2})",
    "mulhi": "mul_hi({0}, {1})", "bitcast": "as_{t}({0})", "sext": "{s0}", "zext": "{0}", "trunc": "{0}",
    "sitofp": "convert_{t}_rte({s0})", "uitofp": "convert_{t}_rte({0})", "fpext": "{0}",
    "fptrunc": "convert_{t}_rte({0})", "fptoui": "convert_{t}({0})", "fptosi": "(long){0}",
}  # fmt: skip


class _CVariable(NamedTuple):
    get: Callable[[], Value]
    set: Callable[[Value], None]


class OpenClCode(ScalarBuilder):
    """The kernel takes its geometry in a buffer, and a position for each operand, after its buffer if any.
    One that can report an error takes the buffer for that last.

    If a work group is smaller than a block, each work item runs the whole kernel for several threads in turn.
    A barrier cannot be met that way, so the code is run once up to it and once from it, with values computed
    afresh. Nothing is written before the last barrier but shared memory, each place of it once.
    """

    def __init__(self, group: int = THREADS) -> None:
        self._lines: list[str] = []
        self._names, self._words = itertools.count(), itertools.count()
        self._depth, self._group = 1, group
        self._shared: list[str] = []
        self._routines: dict[str, str] = {}
        self._phases: list[list[str]] = []
        self._pure: list[str] = []  # the assignments so far, of which the compiler keeps those that are used

    def kernel(self, kernel: KernelKey) -> str:
        self._threads = kernel.threads
        kernel.emit(self)
        phases = [*self._phases, self._lines]
        if self._group < self._threads:
            loop = (
                f"  for (uint thread = get_local_id(0); thread < {self._threads}; thread += {self._group}) {{"
            )
            phases = [[loop, *phase, "  }"] for phase in phases]
        body = "\n  barrier(CLK_LOCAL_MEM_FENCE);\n".join("\n".join(phase) for phase in phases)
        parameters = ["global const uint* restrict geometry"]
        for n, operand in enumerate(kernel.program.operands):
            parameters += [f"global uchar* buffer{n}"] * operand.in_memory + [f"ulong position{n}"]
        if kernel.program.has("report"):
            parameters.append("volatile global ulong2* report")
        head = [
            "#pragma OPENCL FP_CONTRACT OFF",
            *["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] * kernel.program.uses("f64"),
            *self._routines.values(),
            f"kernel __attribute__((reqd_work_group_size({self._group}, 1, 1)))",
            f"void {ENTRY}({', '.join(parameters)}) {{",
        ]
        return "\n".join([*head, *self._shared, body, "}\n"])

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def _assign(self, type: str, text: str, count: int = 1) -> Value:
        """It is not `const`, as Clang would retrace every path through a chain of those."""
        name = f"v{next(self._names)}"
        self._line(f"{_spell(type, count)} {name} = {text};")
        if self._depth == 1:
            self._pure.append(self._lines[-1])
        return Value(self, type, name)

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        spelled = _TYPES[type]
        if op == "const":
            bits = f"{literal:#x}{'ul' if type.endswith('64') else 'u'}"
            return Value(self, type, f"as_{spelled}({bits})" if type[0] == "f" else f"({spelled}){bits}")
        if op == "rare":
            condition, usual, *given = (arg.ref for arg in args)
            self._define(literal, type, [arg.type for arg in args[2:]])
            return self._assign(type, f"{condition} ? {literal.name}({', '.join(given)}) : {usual}")
        if op == "report":
            value, condition, _, tag, found = args
            self._line(f"if ({condition.ref}) *report = (ulong2)({tag.ref}, {found.ref});")
            return value
        if op not in _OPERATIONS:
            return composites.expand(op, args, literal)
        signed = {f"s{n}": f"({_TYPES[arg.type].removeprefix('u')}){arg.ref}" for n, arg in enumerate(args)}
        return self._assign(type, _OPERATIONS[op].format(*(arg.ref for arg in args), **signed, t=spelled))

    def only_if(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        first, result = len(self._lines), self.variable(otherwise)
        with self.when(condition):
            result.set(then())
        if self._depth == 1:
            self._pure += self._lines[first + 1 :]
        return result.get()

    def _define(self, routine: Subroutine, type: str, types: Sequence[str]) -> None:
        if routine.name not in self._routines:
            own = OpenClCode()
            result = routine(*(Value(own, each, f"a{n}") for n, each in enumerate(types)))
            parameters = ", ".join(f"{_TYPES[each]} a{n}" for n, each in enumerate(types))
            head = f"__attribute__((noinline)) {_TYPES[type]} {routine.name}({parameters}) {{"
            self._routines[routine.name] = "\n".join([head, *own._lines, f"  return {result.ref};", "}"])

    def thread(self) -> Value:
        return self._assign(
            "i32", "thread" if self._group < self._threads else f"get_local_id(0) & {self._threads - 1}"
        )

    def block(self) -> Value:
        return self._assign("i32", "get_group_id(0)")

    def items(self, count: int) -> list[Value]:
        return consecutive_items(self, count)

    def position(self, operand: int) -> Value:
        return Value(self, "i64", f"position{operand}")

    def parameter(self) -> Value:
        return self._assign("i32", f"geometry[{next(self._words)}]")

    def _place(self, memory: int | None, address: Value, spelled: str) -> str:
        space, base = ("local", "tile") if memory is None else ("global", f"buffer{memory}")
        return f"*({space} {spelled}*)({base} + {address.ref})"

    def load(self, memory: int | None, address: Value, type: str, count: int) -> list[Value]:
        loaded = self._assign(type, self._place(memory, address, _spell(type, count)), count)
        return [loaded] if count == 1 else [Value(self, type, f"{loaded.ref}.s{n}") for n in range(count)]

    def store(self, memory: int | None, address: Value, values: Sequence[Value]) -> None:
        spelled = _spell(values[0].type, len(values))
        self._line(
            f"{self._place(memory, address, spelled)} = ({spelled})({', '.join(v.ref for v in values)});"
        )

    def reserve_shared(self, nbytes: int) -> None:
        self._shared.append(f"  local uchar tile[{nbytes}] __attribute__((aligned(16)));")

    def barrier(self) -> None:
        self._phases.append(self._lines)
        self._lines = list(self._pure) if self._group < self._threads else []

    @contextlib.contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")

    def when(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self._block(f"if ({condition.ref})")

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value, step: int, *, rolled: bool = False) -> Iterator[Value]:
        name = f"v{next(self._names)}"
        if rolled:
            self._line("#pragma unroll 1")
        with self._block(f"for (uint {name} = {start.ref}; {name} < {stop.ref}; {name} += {step})"):
            yield Value(self, "i32", name)

    def variable(self, initial: Value) -> _CVariable:
        name = self._assign(initial.type, initial.ref).ref
        return _CVariable(
            lambda: self._assign(initial.type, name), lambda value: self._line(f"{name} = {value.ref};")
        )

    def exchange(self, value: Value, bit: int) -> Value:
        raise NotImplementedError("OpenCL has no warps")


def _spell(type: str, count: int) -> str:
    return _TYPES[type] + (str(count) if count > 1 else "")

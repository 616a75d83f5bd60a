"""OpenCL's implementation of `GpuCode`, which prints a kernel as OpenCL C."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...memory.errors import Unimplemented
from ...primitives.scalar import composites
from ...primitives.scalar.expression import ScalarBuilder, Value
from ...primitives.scalar.program import Program, Subroutine
from ..gpu.kernels.code import SHARED_MEMORY, THREADS, GpuKernel, consecutive_item_indices

KERNEL_NAME = "tilewise"
ATOMIC_EXTENSIONS = ("cl_khr_int64_base_atomics", "cl_khr_int64_extended_atomics")  # for 64 bits
_C_TYPES = {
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
_TOP_LEVEL = 1  # the depth of a statement that is in no branch or loop


def _c_type(type: str, count: int = 1) -> str:
    """Return the C type of a register, or of a vector of `count` such: `uint4` for four i32."""
    return _C_TYPES[type] + (str(count) if count > 1 else "")


def _kernel_parameters(program: Program) -> list[str]:
    """Return the parameters of a kernel's C function. `OpenClLaunch.bind` passes the arguments for them."""
    declarations = ["global const uint* restrict geometry"]
    for n, operand in enumerate(program.operands):
        if operand.in_memory:
            declarations.append(f"global uchar* buffer{n}")
        declarations.append(f"ulong position{n}")
    if program.has("report"):
        declarations.append("volatile global ulong2* report")
    return declarations


class _CVariable:
    """A C variable is the `KernelVariable` of OpenCL, a plain local."""

    def __init__(self, code: OpenClCode, initial: Value) -> None:
        self._code, self._type = code, initial.type
        self._name = code.assign(initial.type, initial.ref).ref

    def get(self) -> Value:
        return self._code.assign(self._type, self._name)

    def set(self, value: Value) -> None:
        self._code.line(f"{self._name} = {value.ref};")


class OpenClCode(ScalarBuilder):
    """An `OpenClCode` prints one kernel, for work groups of `group_size` work items.

    The kernel takes a buffer with its parameters. Then it takes for each operand its buffer, if it has one,
    and its position within that. A kernel that can report an error takes the buffer for the report last.

    A device may allow fewer work items in a group than the kernel's block has threads. Each work item then
    runs the code of several threads in a loop. No barrier can be met inside that loop, so each *section* of
    the code between barriers gets a loop of its own, and starts by computing the earlier sections' values
    again. That is safe because nothing but shared memory is written before the last barrier, and each address
    of that only once.
    """

    def __init__(self, group_size: int = THREADS) -> None:
        self._group_size = group_size
        self._earlier_sections: list[list[str]] = []
        self._lines: list[str] = []  # of the current section
        self._depth = _TOP_LEVEL
        # The lines that compute the top level's values so far. The compiler drops those that go unused.
        self._value_lines: list[str] = []
        self._shared_declarations: list[str] = []
        self._routines: dict[str, str] = {}  # the definition of each, by its name
        self._extensions: dict[str, None] = {}  # an ordered set of those that the kernel needs
        self._name_numbers = itertools.count()
        self._parameter_numbers = itertools.count()

    def kernel_source(self, kernel: GpuKernel) -> str:
        """Return the OpenCL C of a kernel."""
        self._threads = kernel.threads
        self._loops_over_threads = self._group_size < kernel.threads
        kernel.emit(self)
        sections = [*self._earlier_sections, self._lines]
        if self._loops_over_threads:
            loop = f"uint thread = get_local_id(0); thread < {self._threads}; thread += {self._group_size}"
            sections = [[f"  for ({loop}) {{", *section, "  }"] for section in sections]
        body = "\n  barrier(CLK_LOCAL_MEM_FENCE);\n".join("\n".join(section) for section in sections)
        pragmas = ["#pragma OPENCL FP_CONTRACT OFF"]
        if kernel.program.uses("f64"):
            self._extensions["cl_khr_fp64"] = None
        pragmas += [f"#pragma OPENCL EXTENSION {name} : enable" for name in self._extensions]
        header = [
            f"kernel __attribute__((reqd_work_group_size({self._group_size}, 1, 1)))",
            f"void {KERNEL_NAME}({', '.join(_kernel_parameters(kernel.program))}) {{",
        ]
        return "\n".join(
            [*pragmas, *self._routines.values(), *header, *self._shared_declarations, body, "}\n"]
        )

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def assign(self, type: str, expression: str, count: int = 1) -> Value:
        """Declare a new variable with the value of a C expression, which is a vector if `count` is over 1.

        The variable is not `const`, as Clang would retrace every path through a chain of those.
        """
        name = f"v{next(self._name_numbers)}"
        self.line(f"{_c_type(type, count)} {name} = {expression};")
        if self._depth == _TOP_LEVEL:
            self._value_lines.append(self._lines[-1])
        return Value(self, type, name)

    def apply(self, op: str, type: str, args: Sequence[Value], literal: Any = None) -> Value:
        c_type = _C_TYPES[type]
        if op == "const":
            bits = f"{literal:#x}{'ul' if type.endswith('64') else 'u'}"
            return Value(self, type, f"as_{c_type}({bits})" if type[0] == "f" else f"({c_type}){bits}")
        if op == "rare":
            condition, usual, *routine_args = args
            self._define_routine(literal, type, [arg.type for arg in routine_args])
            call = f"{literal.name}({', '.join(arg.ref for arg in routine_args)})"
            return self.assign(type, f"{condition.ref} ? {call} : {usual.ref}")
        if op == "report":
            result, condition, _address, tag, value = args
            self.line(f"if ({condition.ref}) *report = (ulong2)({tag.ref}, {value.ref});")
            return result
        if op not in _OPERATIONS:
            return composites.expand(op, args, literal)
        signed = {f"s{n}": f"({_C_TYPES[arg.type].removeprefix('u')}){arg.ref}" for n, arg in enumerate(args)}
        return self.assign(type, _OPERATIONS[op].format(*(arg.ref for arg in args), **signed, t=c_type))

    def only_if(self, condition: Value, then: Callable[[], Value], otherwise: Value) -> Value:
        result = self.variable(otherwise)
        with self._as_one_value(), self.when(condition):
            result.set(then())
        return result.get()

    def iterate(self, count: Value, initial: Value, step: Callable[[Value, Value], Value]) -> Value:
        value = self.variable(initial)
        with self._as_one_value(), self.loop(count.like(0), count, 1) as counter:
            value.set(step(counter, value.get()))
        return value.get()

    @contextlib.contextmanager
    def _as_one_value(self) -> Iterator[None]:
        """Keep a whole branch or loop for the later sections, which need it to compute its result again."""
        start = len(self._lines)
        yield
        if self._depth == _TOP_LEVEL:
            self._value_lines += self._lines[start:]

    def _define_routine(self, routine: Subroutine, result_type: str, arg_types: Sequence[str]) -> None:
        """Add the C function for a subroutine, unless the kernel has it already."""
        if routine.name in self._routines:
            return
        body = OpenClCode()
        result = routine(*(Value(body, type, f"a{n}") for n, type in enumerate(arg_types)))
        parameters = ", ".join(f"{_C_TYPES[type]} a{n}" for n, type in enumerate(arg_types))
        header = f"__attribute__((noinline)) {_C_TYPES[result_type]} {routine.name}({parameters}) {{"
        self._routines[routine.name] = "\n".join([header, *body._lines, f"  return {result.ref};", "}"])

    def thread(self) -> Value:
        if self._loops_over_threads:
            return self.assign("i32", "thread")
        return self.assign("i32", f"get_local_id(0) & {self._threads - 1}")

    def block(self) -> Value:
        return self.assign("i32", "get_group_id(0)")

    def item_indices(self, count: int) -> list[Value]:
        return consecutive_item_indices(self, count)

    def position(self, operand: int) -> Value:
        return Value(self, "i64", f"position{operand}")

    def next_parameter(self) -> Value:
        return self.assign("i32", f"geometry[{next(self._parameter_numbers)}]")

    def _lvalue(self, memory: int | None, address: Value, c_type: str) -> str:
        space, base = ("local", "tile") if memory is SHARED_MEMORY else ("global", f"buffer{memory}")
        return f"*({space} {c_type}*)({base} + {address.ref})"

    def load(self, memory: int | None, address: Value, type: str, count: int) -> list[Value]:
        loaded = self.assign(type, self._lvalue(memory, address, _c_type(type, count)), count)
        return [loaded] if count == 1 else [Value(self, type, f"{loaded.ref}.s{n}") for n in range(count)]

    def store(self, memory: int | None, address: Value, values: Sequence[Value]) -> None:
        c_type = _c_type(values[0].type, len(values))
        components = ", ".join(value.ref for value in values)
        self.line(f"{self._lvalue(memory, address, c_type)} = ({c_type})({components});")

    def update_atomically(self, merge: str, memory: int, address: Value, value: Value) -> None:
        if merge == "float_add":
            raise Unimplemented("OpenCL has no atomic addition of floats")
        if value.type == "i64":
            self._extensions.update(dict.fromkeys(ATOMIC_EXTENSIONS))
        function = f"atom_{merge}" if value.type == "i64" else f"atomic_{merge}"
        self.line(f"{function}(&{self._lvalue(memory, address, _C_TYPES[value.type])}, {value.ref});")

    def prefetch(self, memory: int, address: Value) -> None:
        """Do nothing. Only a kernel with a stash prefetches, and OpenCL's have none."""

    def reserve_shared(self, nbytes: int) -> None:
        self._shared_declarations.append(f"  local uchar tile[{nbytes}] __attribute__((aligned(16)));")

    def prefer_registers(self, limits: Sequence[int]) -> None:
        """Do nothing, as OpenCL leaves that to the driver."""

    def barrier(self) -> None:
        self._earlier_sections.append(self._lines)
        self._lines = list(self._value_lines) if self._loops_over_threads else []

    @contextlib.contextmanager
    def _braces(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def when(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self._braces(f"if ({condition.ref})")

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value, step: int, *, rolled: bool = False) -> Iterator[Value]:
        name = f"v{next(self._name_numbers)}"
        if rolled:
            self.line("#pragma unroll 1")
        with self._braces(f"for (uint {name} = {start.ref}; {name} < {stop.ref}; {name} += {step})"):
            yield Value(self, "i32", name)

    def variable(self, initial: Value) -> _CVariable:
        return _CVariable(self, initial)

    def exchange(self, value: Value, bits: Value | int) -> Value:
        raise NotImplementedError("OpenCL has no warps")

    def form_cluster(self, blocks: int, mailboxes: Sequence[tuple[int, Value]]) -> None:
        raise NotImplementedError("OpenCL has no clusters")

    def send(self, block: Value, address: Value, value: Value, mailbox: int) -> None:
        raise NotImplementedError("OpenCL has no clusters")

    def receive(self, mailbox: int) -> None:
        raise NotImplementedError("OpenCL has no clusters")

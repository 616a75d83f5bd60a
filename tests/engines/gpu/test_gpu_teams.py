"""The GPU kernels of reductions, checked without a GPU; and each family run where there is one."""

import functools
import itertools
import operator
import re
from typing import ClassVar

import numpy as np
import pytest
from conftest import need
from families import TEAMS, D
from support import fetch

import tilewise as tw
from tilewise.engines.gpu.kernels.code import Access
from tilewise.engines.gpu.kernels.tensors import GlobalTensor
from tilewise.engines.gpu.schedule.choices import Hardware
from tilewise.engines.gpu.schedule.team_geometry import piece_length, team_launches
from tilewise.engines.opencl.code import OpenClCode
from tilewise.memory.dtypes import BF16, F32, F64
from tilewise.primitives.planning import planner
from tilewise.primitives.planning.splitting import split
from tilewise.primitives.scalar.expression import Value
from tilewise.primitives.scalar.phases import phases_of
from tilewise.primitives.scalar.program import Operand

H100 = Hardware(32, 1024, 32, 227 << 10, 8)


def kernels_of(plan, hardware=H100, residue=0):
    for stage in split(plan, functools.partial(piece_length, hardware)).stages:
        yield from team_launches(stage, hardware, [residue] * len(stage.args), False)


@pytest.mark.parametrize("name", TEAMS)
def test_family_is_chosen_and_compiles(name):
    need("cuda.bindings")
    from tilewise.engines.cuda import code, compiler, tables

    op, traits = TEAMS[name]
    kernel, _ = next(kernels_of(op.plan))
    assert {trait: getattr(kernel, trait) for trait in traits} == traits
    assert " at 0x" not in repr(kernel), "its repr names it in the cache"
    source = code.CudaCode(90, tables.BoxFinder.NOBODY).kernel_source(kernel)
    assert compiler.to_cubin(source, 90).startswith(b"\x7fELF")
    assert not re.search(r"\.local|atom\.|red\.", compiler.to_ptx(source, 90).decode().replace("shared.", ""))


def has_guards(op):
    programs = (program for stage in op.plan.stages for program, _ in stage.reduce_tasks)
    return any(phase.guards for program in programs for phase in phases_of(program).passes)


@pytest.mark.parametrize(
    ("name", "spikes"),
    [*((name, 0) for name in TEAMS), *((name, 3) for name in TEAMS if has_guards(TEAMS[name][0]))],
)
def test_family_agrees_with_the_cpu(engine, name, spikes):
    """A spike is a huge element, whose row takes the guarded passes."""
    op, cpu, rng = TEAMS[name][0], tw.engine("cpu"), np.random.default_rng(0)
    values = [rng.normal(1, 2, desc.shape) for desc in op.inputs]
    values[0].flat[np.linspace(0, values[0].size // 3, spikes, dtype=int)] = 2.0**65
    near = [tw.reorder(x, out=cpu.create_memory(desc)) for x, desc in zip(values, op.inputs, strict=True)]
    far = [tw.reorder(each, out=engine.create_memory(each.desc)) for each in near]
    expected, found = cpu.create_memory(op.dst), engine.create_memory(op.dst)
    list(cpu.primitive_descs(op))[-2].create().execute(*near, dst=expected)
    engine.primitive_desc(op).create().execute(*far, dst=found)
    assert fetch(found).tobytes() == fetch(expected).tobytes()


def among_others(values, start, engine):
    """Return a row of 3s on an engine, and a view of it that holds `values` and starts at this element."""
    line = np.full(start + values.size + 9, 3, values.dtype)
    line[start : start + values.size] = values.ravel()
    whole = tw.reorder(line, out=engine.create_memory(D(line.shape, line.dtype)))
    return whole, engine.create_memory(
        D(values.shape, line.dtype, strides=(values.shape[1], 1), offset=start), whole
    )


@pytest.mark.parametrize(
    ("source", "result", "lengths"),
    [
        ("f2", "f2", (65, 128, 1023, 2049, 20_003)),
        ("f4", "f2", (197,)),
        ("i1", "u1", (511,)),
        ("f8", "f8", (99,)),
    ],
)
def test_rows_that_start_anywhere_are_moved_in_whole_vectors(engine, source, result, lengths):
    """Eight rows of an odd length start at every place in a vector. Sums of small integers are exact."""
    centred = tw.fuse(lambda x: x - x.max(-1, keepdims=True) + x.sum(-1, keepdims=True) % 64 + 16)
    rng = np.random.default_rng(0)
    for length in lengths:
        values = rng.integers(-8, 9, (9, length))
        expected = values - values.max(-1, keepdims=True) + values.sum(-1, keepdims=True) % 64 + 16
        source_line, x = among_others(values.astype(source), 3, engine)
        result_line, out = among_others(np.zeros(values.shape, result), 1, engine)
        centred(x, out=out)
        assert fetch(result_line).tolist() == [3, *expected.flat, *[3] * 9]
        if source == result:
            centred(x, out=x)
            assert fetch(source_line).tolist() == [3, 3, 3, *expected.flat, *[3] * 9]


class LoadRecorder:
    """It stands in for a kernel's code, works its integers out at once, and notes the bytes that it loads."""

    OPERATIONS: ClassVar = {
        "add": operator.add,
        "mul": operator.mul,
        "and": operator.and_,
        "lt": operator.lt,
        "select": lambda condition, a, b: a if condition else b,
    }

    def __init__(self):
        self.loaded = set()

    def apply(self, op, type, args, literal=None):
        """Any other operation is a change of width, or has no part in an address."""
        function = self.OPERATIONS.get(op, lambda first, *_: first)
        return Value(self, type, literal if op == "const" else function(*(arg.ref for arg in args)))

    def position(self, operand):
        return Value(self, "i64", 0)

    def load(self, memory, address, type, count):
        self.loaded.update(range(address.ref, address.ref + count * int(type[1:]) // 8))
        return [Value(self, type, 0)] * count


@pytest.mark.parametrize(
    ("dtype", "access", "starts"),
    [
        (F32, Access.CONTIGUOUS, [64]),
        (F64, Access.CONTIGUOUS, [64]),
        (BF16, Access.SHIFTED, range(64, 80, 2)),
    ],
)
def test_a_ragged_vector_reads_just_the_chunks_that_hold_its_row(dtype, access, starts):
    for start, last_lane in itertools.product(starts, range(10)):
        code = LoadRecorder()
        tensor = GlobalTensor(code, 0, Operand(dtype), access)
        tensor.load_vector(Value(code, "i32", start), 8, Value(code, "i32", last_lane))
        stop = start + (min(last_lane, 7) + 1) * dtype.width
        assert code.loaded == set(range(start // 16 * 16, -(-stop // 16) * 16))


def test_a_team_takes_its_whole_row_in_the_memory_that_every_device_has():
    """Whatever the alignment, which is not known when the rows are split."""
    many = tw.fuse(lambda x: [tw.reduce("var", x + n, 0) for n in range(4)])
    for length, count, dtype in itertools.product((5, 33, 600, 9000, 2**20 + 8), (2, 20, 640), ("u8", "f64")):
        descs = [D((length, count), dtype, layout) for layout in ("ab", "ba")]
        plans = [op.plan for desc in descs for op in (tw.Softmax(desc, 0), tw.Reduction("argmin", desc, 0))]
        graph = tw.Graph()
        for value in many(graph.input(descs[length % 2])):
            graph.output(value)
        flow = graph._trace.flow
        plans.append(planner.plan(flow, [(node, flow.infos[node].desc) for node, _ in graph._trace.outputs]))
        for plan, hardware, residue in itertools.product(plans, (H100, Hardware()), (0, 8)):
            for kernel, (work,) in kernels_of(plan, hardware, residue):
                assert work.parameters[2] <= kernel.span_length * (kernel.walked_spans or kernel.members)
                assert kernel.team_size <= kernel.threads <= hardware.max_threads
                if hardware is not H100 and not residue and count == 20:
                    reserved = re.findall(r"local uchar tile\[(\d+)\]", OpenClCode().kernel_source(kernel))
                    assert sum(map(int, reserved)) <= 32 << 10


def test_offsets_are_wide_where_rows_reach_far():
    op = tw.Softmax(D((1024, 19, 224, 224), "f32"), 1)
    assert all(kernel.wide for kernel, _ in kernels_of(op.plan))

"""GPU kernels and their geometry, checked without a GPU; and each family run where there is one."""

import itertools
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from conftest import need, need_engine
from families import FAMILIES, D
from hypothesis import given
from hypothesis import strategies as st

import tilewise as tw
from tilewise.engines.cuda.tables import BoxFinder, needs_table, table_for
from tilewise.engines.gpu.kernels.code import THREADS
from tilewise.engines.gpu.kernels.indexing import Divisor
from tilewise.engines.gpu.launcher import implementations
from tilewise.engines.gpu.schedule.geometry import MAX_BOX, elementwise_launches
from tilewise.engines.opencl.code import OpenClCode
from tilewise.primitives.planning.cost import GPU


def groups_of(op, residue=0):
    (stage,) = op.plan.stages
    return elementwise_launches(stage, [residue] * len(stage.args))


def ptx_of(op, capability=90):
    need("cuda.bindings")
    from tilewise.engines.cuda import code, compiler

    kernel, work = next(iter(groups_of(op).items()))
    table = table_for(kernel, work) if needs_table(kernel, work) else None
    kernel, finder = (table.kernel, table.finder) if table else (kernel, BoxFinder.NOBODY)
    assert " at 0x" not in repr(kernel), "its repr names it in the cache"
    source = code.CudaCode(capability, finder).kernel_source(kernel)
    assert compiler.to_cubin(source, capability).startswith(b"\x7fELF")
    return compiler.to_ptx(source, capability).decode()


@pytest.mark.parametrize("name", FAMILIES)
def test_family_is_chosen_and_compiles(name):
    op, family, access = FAMILIES[name]
    kernel = next(iter(groups_of(op)))
    assert type(kernel).__name__ == family
    assert access in {how.name for how in kernel.access}
    ptx = ptx_of(op)
    assert ("bar.sync" in ptx) == (family == "TransposeKernel" or "coalesced" in name)
    assert ".local" not in ptx


@pytest.mark.parametrize("name", FAMILIES)
def test_family_agrees_with_the_reference(engine, name):
    op, cpu, rng = FAMILIES[name][0], tw.engine("cpu"), np.random.default_rng(0)
    near, far = [], []
    for desc in op.inputs:
        near.append(cpu.create_memory(desc, bytearray(desc.nbytes)))
        tw.reorder(rng.uniform(1, 9, desc.shape), out=near[-1])
        far.append(tw.reorder(near[-1], out=engine.create_memory(desc)))
    expected, found = cpu.create_memory(op.dst), engine.create_memory(op.dst)
    list(cpu.primitive_descs(op))[-1].create().execute(*near, dst=expected)
    engine.primitive_desc(op).create().execute(*far, dst=found)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("capability", [75, 80, 90, 100])
def test_hardware_conversions_are_used_only_where_they_exist(capability):
    ptx = ptx_of(tw.Binary("add", D((64,), "f8_e4m3"), D((64,), "f16"), D((64,), "bf16")), capability)
    assert ("e4m3x2" in ptx) == (capability >= 89)
    assert ("bf16x2" in ptx) == (capability >= 80)


def test_the_oldest_gpu_is_served_and_an_older_one_is_told_why():
    oldest = {12: 50, 13: 75}[need("cuda.bindings.nvjitlink").version()[0]]
    for name in ("vector", "odd tiles", "groups"):
        assert f".target sm_{oldest}" in ptx_of(FAMILIES[name][0], oldest)
    with pytest.raises(tw.DeviceError, match=r"cannot compile for compute capability 3\.0.*cuda12"):
        ptx_of(FAMILIES["vector"][0], 30)


def test_accesses_are_16_bytes_unless_the_view_is_misaligned():
    op = tw.Reorder(D((4096,), "f32"))
    assert "ld.global.v4" in ptx_of(op) and "st.global.v4" in ptx_of(op)
    assert [next(iter(groups_of(op, residue))).access[1].name for residue in (0, 4, 1)] == [
        "CONTIGUOUS",
        "STRIDED",
        "UNALIGNED",
    ]


def test_tiles_fit_the_local_memory_that_every_device_has():
    shapes, types = [(64, 4096), (4096, 8), (8, 4096), (63, 65), (4095, 8)], ["u8", "f16", "f32", "f64"]
    for shape, src, dst, count in itertools.product(shapes, types, [*types, "s4"], (1, 2, 5)):
        for kernel in groups_of(tw.Sum([D(shape, src, "ba")] * count, None, D(shape, dst))):
            reserved = re.findall(r"local uchar tile\[(\d+)\]", OpenClCode().kernel_source(kernel))
            assert sum(map(int, reserved)) <= 32 << 10, (shape, src, dst, count)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_division_is_correctly_rounded(dtype):
    assert set(re.findall(r"(?:div|rcp)\.\S+", ptx_of(tw.Binary("div", *[D((64,), dtype)] * 2)))) == {
        f"div.rn.{dtype}"
    }


def test_multiply_and_add_round_separately():
    assert "fma" not in ptx_of(tw.Sum([D((64,), "f32")] * 2, [0.3, 0.7]))


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplication(divisor, number):
    _, magic, shift = Divisor.parameters(divisor)
    assert magic < 2**32
    for n in (number, number // divisor * divisor, max(number // divisor * divisor - 1, 0), 2**31 - 1):
        assert ((n * magic >> 32) + n) % 2**32 >> shift == n // divisor


def test_huge_tensors_are_cut_into_boxes_with_32_bit_indices():
    size = 3 * 2**31 + 5
    work = [
        item
        for items in groups_of(tw.Reorder(D((size,), "f32"), D((size,), "s8"))).values()
        for item in items
    ]
    spans = sorted((item.box.offsets[0], item.box.offsets[0] + item.box.size) for item in work)
    assert all(item.box.size <= MAX_BOX for item in work)
    assert (spans[0][0], spans[-1][1]) == (0, size)
    assert all(end == start for (_, end), (start, _) in itertools.pairwise(spans))


def test_offsets_are_wide_only_when_they_must_be():
    kernels = [
        next(iter(groups_of(tw.Reorder(D((4, 8), "u8", strides=(pitch, 1)))))) for pitch in (2**20, 2**31)
    ]
    assert [kernel.wide for kernel in kernels] == [False, True]
    far_inside = tw.Reorder(D((2, 2**12), "u8", strides=(1, 2**20)))  # the inner loop alone passes 2**31
    assert all(kernel.wide for kernel in groups_of(far_inside))


def entries_of(op, finder):
    ((kernel, work),) = groups_of(op).items()
    assert needs_table(kernel, work)
    table = table_for(kernel, work)
    assert table.finder is finder
    words = table.filled(range(len(op.inputs) + 1)).view(np.uint32)
    return table, work, words[: 4 * table.header[1]].reshape(-1, 4).tolist()


def test_a_concat_of_601_inputs_is_one_launch_that_covers_each_block_once():
    op = tw.Concat([D((1 + n % 16, 5000), "f32") for n in range(601)])
    table, work, entries = entries_of(op, BoxFinder.BLOCK)
    shift, each, visits = table.header[-1], THREADS * table.kernel.unroll * table.kernel.lanes, {}
    for block in range(table.blocks):
        turn, (record, place, blocks, _) = block // len(entries), entries[block % len(entries)]
        if (blocks * turn >> shift) + place < blocks * (turn + 1) >> shift:
            visits.setdefault(record, []).append((blocks * turn >> shift) + place)
    expected = [list(range(-(-item.box.size // each))) for item in work]
    assert [sorted(visits[record]) for record in sorted(visits)] == expected


@pytest.mark.parametrize("count", [3, 601])
def test_narrow_inputs_are_one_launch_that_covers_each_item_once(count):
    op = tw.Concat([D((77, 1 + n % 16), "f32") for n in range(count)], 1)
    table, work, entries = entries_of(op, BoxFinder.THREAD)
    unroll, visits = table.kernel.unroll, {}
    for thread in range(table.blocks * THREADS):
        band, (record, first, step, _) = thread // len(entries), entries[thread % len(entries)]
        visits.setdefault(record, []).extend(first + (band * unroll + n) * step for n in range(unroll))
    for record, item in zip(sorted(visits), work, strict=True):
        assert sorted(n for n in visits[record] if n < item.box.size) == list(range(item.box.size))


@pytest.mark.parametrize(
    ("family", "first"),
    [("vector", "vector"), ("unweave", "interleave"), ("tiles", "transpose"), ("strided", "shuffle")],
)
def test_dispatch(family, first):
    class Device:
        machine = GPU

        def decline_program(self, program):
            return None

    accepted = [
        entry.name
        for entry in implementations("cuda")
        if entry.decline(FAMILIES[family][0], Device()) is None
    ]
    assert accepted == list(dict.fromkeys([f"cuda:{first}", "cuda:strided"]))


def test_a_missing_device_counts_as_zero_and_says_why(tmp_path):
    script = """
import tilewise as tw
for kind in ("cuda", "opencl"):
    assert tw.engine_factory(kind).count() == 0
    try:
        tw.engine(kind)
    except tw.DeviceError as error:
        print(error)
"""
    # The folder is empty. Given a file in its place, the OpenCL loader may write outside its own memory.
    hidden = {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | hidden, capture_output=True, text=True
    )
    assert "the cuda engine needs" in done.stdout and "the opencl engine needs" in done.stdout, done.stderr


def test_parameter_types_of_a_cuda_c_kernel_are_found():
    need("cuda.bindings")
    from tilewise.engines.cuda.compiler import compile_c

    source = "__global__ void k(const float* __restrict__ a, int n, float s, size_t z, float2 v) {}"
    assert compile_c(source, "s", "k", [], 90)[2:] == (["P", "i", "f", "L", "X"], [8, 4, 4, 8, 8])
    assert compile_c(source, "s", "other", [], 90) is None
    with pytest.raises(tw.DeviceError, match="nonsense"):
        compile_c("__global__ void k() { nonsense; }", "s", "k", [], 90)


@pytest.mark.parametrize("name", ["vector", "tiles", "coalesced", "half bytes"])
def test_opencl_kernels_keep_within_their_own_work_group_limit(name, monkeypatch):
    engine = need_engine("opencl")
    from tilewise.engines.opencl import launch

    class Limited(launch.KernelInstances):
        def __init__(self, *args):
            super().__init__(*args)
            self.max_group_size = 96

        def enqueue(self, calls, stream):
            groups.update(group for _, group, _ in calls)
            super().enqueue(calls, stream)

    groups = set()
    monkeypatch.setattr(launch, "KernelInstances", Limited)
    monkeypatch.setattr(launch, "_compile_kernel", launch._compile_kernel.__wrapped__)
    test_family_agrees_with_the_reference(engine, name)
    assert groups == {(64,)}

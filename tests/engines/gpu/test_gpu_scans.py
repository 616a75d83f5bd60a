"""The GPU kernels of scans and scatters, checked without a GPU; and each family run where there is one."""

import functools
import itertools

import numpy as np
import pytest
from conftest import need
from families import SCANS, SCATTERS, D
from support import fetch, put

import tilewise as tw
from tilewise.engines.gpu.schedule.choices import Hardware
from tilewise.engines.gpu.schedule.scan_geometry import scan_launches, scan_piece_length
from tilewise.engines.gpu.schedule.scatter_geometry import scatter_launches
from tilewise.primitives import ops
from tilewise.primitives.graph.rewritten import RewrittenGraph
from tilewise.primitives.planning import planner
from tilewise.primitives.planning.cost import GPU
from tilewise.primitives.planning.scan_splitting import split_scans
from tilewise.primitives.planning.scatters import with_indexed_writes
from tilewise.primitives.scalar.scans import scans_of

H100 = Hardware(32, 1024, 32, 227 << 10)


def kernels_of(call, descs, hardware=H100, residue=0):
    """The scan and scatter kernels of `call(library, *operands)`."""
    builder = ops.GraphBuilder()
    result = call(ops, *map(builder.input, descs))
    graph = RewrittenGraph(builder.flow, [(result.node, result.info.desc)], range(len(builder.flow.nodes)))
    flow, outputs, _ = with_indexed_writes(graph, GPU)
    for stage in split_scans(
        planner.plan(flow, outputs, GPU), functools.partial(scan_piece_length, hardware)
    ).stages:
        residues = [residue] * len(stage.args)
        yield from (kernel for kernel, _ in scan_launches(stage, hardware, residues, False))
        yield from (kernel for kernel, _ in scatter_launches(stage, residues, False))


def ptx_of(kernel):
    need("cuda.bindings")
    from tilewise.engines.cuda import code, compiler, tables

    source = code.CudaCode(90, tables.BoxFinder.NOBODY).kernel_source(kernel)
    assert " at 0x" not in repr(kernel), "its repr names it in the cache"
    assert compiler.to_cubin(source, 90).startswith(b"\x7fELF")
    return compiler.to_ptx(source, 90).decode()


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_is_chosen_and_stays_in_registers(name):
    call, desc, traits = SCANS[name]
    *_, kernel = kernels = list(kernels_of(call, [desc]))
    found = kernel.span._asdict() | {"levels": kernel.levels, "kernels": len(kernels)}
    assert {trait: found[trait] for trait in traits} == traits
    assert not any(word in ptx_of(kernel) for word in (".local", ".shared", "bar.sync"))


@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_is_chosen_and_compiles(name):
    call, descs, merges, lanes = SCATTERS[name]
    kernels = list(kernels_of(call, descs))
    assert [merge for merge, _ in itertools.groupby(kernel.merge for kernel in kernels)] == merges
    assert kernels[-1].lanes == lanes
    assert ("red.global" in ptx_of(kernels[-1])) == (merges[-1] != "set")


def operand(desc, rng, extent):
    if desc.dtype.is_float:
        return tw.reorder(rng.normal(1, 2, desc.shape), dtype=desc.dtype)
    return rng.integers(-extent, extent, desc.shape).astype(desc.dtype.numpy)


@pytest.mark.parametrize("name", [*SCANS, *SCATTERS])
def test_family_agrees_with_the_cpu(engine, name):
    call, descs = (SCANS[name][0], [SCANS[name][1]]) if name in SCANS else SCATTERS[name][:2]
    rng = np.random.default_rng(0)
    arrays = [operand(desc, rng, descs[0].shape[0]) for desc in descs]
    found = fetch(call(tw, *(put(engine, array) for array in arrays)))
    expected = call(tw, *arrays)
    if found.itemsize < 4:  # The payload of so narrow a NaN is the engine's own.
        found, expected = (np.where(x != x, np.nan, x.astype(np.float32)) for x in (found, expected))
    assert found.tobytes() == expected.tobytes()


def test_a_team_holds_the_whole_piece_of_a_window():
    """Whatever the alignment, which is not known when the blocks are split."""
    for name, window, axis in itertools.product(("max", "std"), (2, 17, 100, 700), (0, 1)):
        for dtype, hardware, residue in (("f64", H100, 0), ("bf16", H100, 2), ("f32", Hardware(), 0)):
            call = lambda library, x: library.rolling(name, x, window, axis)  # noqa: B023, E731
            *_, kernel = kernels_of(call, [D((1500, 1000), dtype)], hardware, residue)
            assert scans_of(kernel.program).suffixes and kernel.levels == 0
            assert kernel.span.team_size <= hardware.warp_size

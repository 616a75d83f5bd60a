"""A write into an input touches only the elements that it names, and reads before it overwrites."""

import numpy as np
import pytest
from harness import SCALE
from support import assert_same, fetch, put, sample, written_elements

import tilewise as tw
from tilewise.graphs.runnable import Runnable
from tilewise.primitives.graph.catalogued import BinaryFunction
from tilewise.primitives.graph.dataflow import Dataflow
from tilewise.primitives.graph.joins import Overlay
from tilewise.primitives.graph.views import Slice, SliceItem
from tilewise.primitives.ops.results import ResultOptions
from tilewise.primitives.planning.planner import plan


def as_key(slices):
    return tuple(SliceItem(each.start, each.stop, each.step or 1) for each in slices)


def window(rng, shape, extents):
    """Slices of these extents, anywhere in a shape and in either direction."""
    found = []
    for whole, extent in zip(shape, extents, strict=True):
        step = int(rng.choice([1, 1, 1, -1, 2] if 2 * extent <= whole else [1, 1, -1]))
        reach = (extent - 1) * abs(step)
        low = int(rng.integers(whole - reach))
        found.append(
            slice(low, low + reach + 1, step)
            if step > 0
            else slice(low + reach, low - 1 if low else None, -1)
        )
    return tuple(found)


@pytest.mark.parametrize("seed", range(round(12 * SCALE)))
def test_assignments_between_two_arrays_agree_with_numpy(engine, seed):
    rng = np.random.default_rng(seed)
    shape = [(9, 11), (1500, 3), (40,)][seed % 3]
    arrays, named = [sample(shape, seed=n) for n in range(2)], np.zeros((2, *shape), bool)
    memories, flow = [put(engine, array) for array in arrays], Dataflow()
    values = [flow.input(memory.desc) for memory in memories]
    for _ in range(rng.integers(1, 4)):
        extents = [int(rng.choice([1, extent, rng.integers(1, extent + 1)])) for extent in shape]
        (target, a, b), (here, there, yonder) = (
            rng.integers(2, size=3),
            (window(rng, shape, extents) for _ in "abc"),
        )
        patch, expected = flow.add(Slice(as_key(there)), values[a]), arrays[a][there].copy()
        if rng.random() < 0.7:
            patch = flow.add(BinaryFunction("sub"), patch, flow.add(Slice(as_key(yonder)), values[b]))
            expected -= arrays[b][yonder]
        values[target] = flow.add(Overlay(as_key(here)), values[target], patch)
        arrays[target][here], named[target][here] = expected, True

    updates = {0: 0, 1: 1}
    graph = Runnable(
        flow, [None, None], [(value, ResultOptions()) for value in values], None, updates=updates
    )
    graph.run_general_path(None, memories, memories)
    found = plan(flow, [(value, memories[0].desc) for value in values], updates=updates)
    for n in range(2):
        assert_same(fetch(memories[n]), arrays[n])
        assert written_elements(found, 2 + n) <= named[n].sum()
        assert (n, 2 + n) in found.in_place  # or the whole input would be copied first


def test_a_boundary_costs_its_own_bytes():
    flow, desc = Dataflow(), tw.MemoryDesc((2000, 2000), "f64")
    grid = flow.input(desc)
    inner = flow.add(Slice((SliceItem(), 1)), grid)
    found = plan(flow, [(flow.add(Overlay((SliceItem(), 0)), grid, inner), desc)], updates={0: 0})
    assert sum(stage.nbytes for stage in found.stages) <= 4 * 2000 * 8


@pytest.mark.parametrize("layout", ["ab", "ba"])
def test_what_is_read_after_a_write_is_written_once_and_in_place(layout):
    flow, desc = Dataflow(), tw.MemoryDesc((300, 300), "f64", layout)
    grid, change, inner = flow.input(desc), flow.input(desc), (SliceItem(1, -1), SliceItem(1, -1))
    patch = flow.add(BinaryFunction("add"), *(flow.add(Slice(inner), each) for each in (grid, change)))
    written = flow.add(Overlay(inner), grid, patch)
    slope = flow.add(
        BinaryFunction("sub"),
        *(flow.add(Slice((rows,)), written) for rows in (SliceItem(1), SliceItem(0, -1))),
    )
    found = plan(flow, [(written, desc), (slope, tw.MemoryDesc((299, 300), "f64"))], updates={0: 0})
    assert [len(stage.map_tasks) for stage in found.stages] == [1, 1]
    assert written_elements(found, 2) == 298 * 298 and len(found.args) == 4

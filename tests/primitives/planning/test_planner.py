"""The laws of boxes and tiles, checked point by point."""

import itertools
import math

import numpy as np
import pytest
from harness import SCALE
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import Problems, for_random

import tilewise as tw
from tilewise.engines.cpu.schedule.tiling import tiles
from tilewise.primitives.graph.catalogued import BinaryFunction
from tilewise.primitives.graph.dataflow import Dataflow
from tilewise.primitives.graph.indexing import Index, loop_index
from tilewise.primitives.graph.joins import Join
from tilewise.primitives.graph.views import Slice, SliceItem
from tilewise.primitives.planning.boxes import Box, Loop, OperandView, Track, cover, simplified
from tilewise.primitives.planning.offsets import view_of
from tilewise.primitives.planning.planner import plan

STRIDES = st.integers(-40, 40)
examples = settings(max_examples=math.ceil(150 * SCALE))


def visits(*boxes):
    """The operands' offsets at each point of the boxes, in sorted order."""
    found = []
    for box in boxes:
        points = np.array([box.offsets])
        for extent, strides in box.loops:
            points = (points[:, None] + np.outer(range(extent), strides)).reshape(-1, len(strides))
        found += points.tolist()
    return sorted(found)


def offset_of(view, index):
    total = view.offset
    for (digits, start, step), i in zip(view.tracks, index, strict=True):
        period = 1
        for size, stride in digits:
            digit = (start + step * i) // period
            total, period = total + (digit % size if size else digit) * stride, period * size
    return total


@st.composite
def shapes_and_views(draw):
    rank = draw(st.integers(0, 3))
    shape = draw(st.tuples(*[st.integers(0, (0, 400, 50, 12)[rank])] * rank))
    inner = st.lists(st.tuples(st.sampled_from([2, 3, 4, 16, 32, 48]), STRIDES), max_size=2)
    digits = st.builds(lambda blocks, last: (*blocks, (0, last)), inner, STRIDES)
    track = st.builds(Track, digits, st.integers(0, 70), st.sampled_from([1, 1, 1, 1, -1, 2, 3, -5, 16]))
    view = st.builds(OperandView, STRIDES, st.tuples(*[track] * rank))
    return shape, draw(st.lists(view, min_size=1, max_size=3))


@examples
@given(shapes_and_views())
def test_cover_visits_each_index_once(problem):
    shape, views = problem
    indices = itertools.product(*map(range, shape))
    expected = sorted([offset_of(view, index) for view in views] for index in indices)
    assert visits(*cover(shape, tuple(range(len(views))), views)) == expected


@pytest.mark.parametrize(("blocks", "boxes"), [([(48, 0), (32, 0)], 7), ([(16, 0), (16, 13)], 3)])
def test_the_number_of_boxes_does_not_grow_with_the_extent(blocks, boxes):
    views = [OperandView(0, (Track(((size, 1), (0, 1000)), start),)) for size, start in blocks]
    counts = {len(list(cover((96 * repeats + 50,), (0, 1), views))) for repeats in (2, 10, 10**9)}
    assert counts == {boxes}


_SMALL = st.integers(-30, 30)
# Formulas in the counters of two loops, which work on integers and on indices alike.
_FORMULAS = st.recursive(
    st.sampled_from([lambda i, j: i, lambda i, j: j]),
    lambda inner: st.one_of(
        st.builds(lambda f, g: lambda i, j: f(i, j) + g(i, j), inner, inner),
        st.builds(lambda f, a, b: lambda i, j: f(i, j) * a + b, inner, st.integers(-6, 6), _SMALL),
        st.builds(lambda f, d: lambda i, j: f(i, j) // d, inner, st.integers(1, 6)),
        st.builds(lambda f, d: lambda i, j: f(i, j) % d, inner, st.integers(1, 6)),
    ),
    max_leaves=4,
)


@examples
@given(_FORMULAS, _FORMULAS, _FORMULAS, st.tuples(st.integers(1, 9), st.integers(1, 9)))
def test_index_maps_compose_and_simplify_and_become_tracks(f, g, h, shape):
    loops = loop_index(0), loop_index(1)
    index = f(*loops).substituted((g(*loops), h(*loops)))
    simpler, view = index.simplified_for(shape), view_of(index, shape)
    for point in itertools.product(*map(range, shape)):
        expected, fixed = f(g(*point), h(*point)), tuple(map(Index, point))
        assert index.substituted(fixed) == simpler.substituted(fixed) == Index(expected)
        assert not isinstance(view, OperandView) or offset_of(view, point) == expected


@pytest.mark.parametrize("flips", [1, 2])
def test_only_a_flip_that_is_undone_may_run_in_place(flips):
    flow, values = Dataflow(), np.arange(100, dtype=np.float32)
    memory = tw.reorder(values, "A16a")
    x = flipped = flow.input(memory.desc)
    twice = joined = flow.add(Join(0), x, x)
    for _ in range(flips):
        flipped, twice = (flow.add(Slice((SliceItem(step=-1),)), each) for each in (flipped, twice))
    assert bool(plan(flow, [(flipped, memory.desc)]).in_place) == (flips == 2)
    out = np.empty(200, np.float32)
    executable = tw.engine().generate(
        plan(flow, [(flow.add(BinaryFunction("sub"), twice, joined), tw.MemoryDesc((200,), "f32"))]), ""
    )
    executable.bind([memory.handle.ctypes.data, out.ctypes.data])(tw.engine().stream)
    assert np.array_equal(out, np.tile(values, 2)[:: (-1) ** flips] - np.tile(values, 2))


_LOOPS = st.builds(Loop, st.integers(1, 4), st.tuples(*[st.sampled_from([-4, -2, -1, 0, 1, 2, 3, 4, 6])] * 2))


@examples
@given(st.lists(_LOOPS, max_size=5))
def test_simplifying_keeps_the_visits(loops):
    box = Box(tuple(loops), (0, 1), (100, 7))
    simple = simplified(box)
    assert visits(simple) == visits(box)
    assert simplified(simple) == simple
    assert all(loop.extent > 1 for loop in simple.loops)
    steps = [0, *(loop.strides[0] for loop in simple.loops)]
    assert steps == sorted(steps)
    for inner, outer in itertools.pairwise(simple.loops):
        assert outer.strides != tuple(inner.extent * stride for stride in inner.strides)


def test_tiles_partition_their_box():
    def check(random):
        plan = Problems(random, most=40_000).any().op.plan
        for program, boxes in (sweep for stage in plan.stages for sweep in stage.map_tasks):
            for box in boxes[:4]:
                cut = tiles(
                    program, box, random.random() < 0.5, random.choice((None, 0, 16, random.randrange(64)))
                )
                repeated = (tile._replace(loops=(*tile.loops, *outer)) for tile, outer in cut)
                assert visits(*repeated) == visits(box), str(box)

    for_random(math.ceil(25 * SCALE), check)

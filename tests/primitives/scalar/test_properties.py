"""Every implementation that accepts a random problem agrees with the oracle."""

import numpy as np
import pytest
from harness import Arena, assert_same, budget, dense
from strategies import Problems, for_random

import tilewise as tw
from tilewise.engines.cpu import launcher
from tilewise.engines.cpu.schedule import tiling

KINDS = ["reorder", "concat", "sum", "eltwise", "binary", "select"]
# Problems that share a few kernels, so that many layouts can be tried for little compiling.
FEW = {"types": ["f32", "f32", "u8"], "names": ["add", "relu"]}


@pytest.fixture(scope="module")
def cpu():
    return tw.engine("cpu")


@pytest.fixture
def threads():
    yield tw.set_num_threads
    tw.set_num_threads(None)


@pytest.fixture
def large(monkeypatch, threads):
    """Small tensors take the path of large ones: streaming stores, peeling and threads."""
    monkeypatch.setattr(launcher, "LARGE_BYTES", 1)
    monkeypatch.setattr(launcher, "element_work", lambda program: 200 * tiling.element_work(program))
    threads(3)


@pytest.mark.parametrize("kind", KINDS)
def test_any_layouts_and_types(engine, kind):
    for_random(budget(engine, 15, 3), lambda random: getattr(Problems(random), kind)().check(engine), kind)


@pytest.mark.parametrize("kind", KINDS)
def test_scales_and_post_ops(engine, kind):
    def check(random):
        getattr(Problems(random, most=4000, attr=True), kind)().check(engine)

    for_random(budget(engine, 7, 1), check, f"attr {kind}")


@pytest.mark.parametrize("dtype", ["f64", "f32", "bf16", "u8", "u4"])
def test_moves_between_any_layouts(engine, dtype):
    def check(random):
        problems = Problems(random, [dtype], most=30_000)
        random.choice((problems.reorder, problems.reorder, problems.concat))().check(engine)

    for_random(budget(engine, 40, 4), check, dtype)


def test_inputs_may_overlap_the_output(engine):
    def check(random):
        options = FEW if random.random() < 0.7 else {"attr": random.random() < 0.4}
        Problems(random, overlap=True, **options).any().check(engine)

    for_random(budget(engine, 40, 6), check, "overlap")


def check_move(engine, shape, dtype, src_tag, dst_tag, skew=0):
    bits = np.random.default_rng(0).integers(0, 256, (*shape, 8), np.uint8).view(np.uint64)[..., 0]
    src = dense(shape, dtype, src_tag, codes=bits >> 64 - tw.MemoryDesc((), dtype).dtype.bits)
    dst = dense(shape, dtype, dst_tag)
    dst.skew = skew
    for found, context in Arena([src], dst).results(engine, tw.Reorder(src.desc, dst.desc)):
        assert_same(found, src.codes, context)


@pytest.mark.parametrize("dtype", ["f32", "u8"])
def test_short_axes_against_long_ones(engine, dtype):
    for ways in range(2, 8) if engine.kind == "cpu" else [3]:
        for length in (33, 256, 1001):
            check_move(engine, (2, ways, length), dtype, "abc", "acb")
            check_move(engine, (2, ways, length), dtype, "acb", "abc")


@pytest.mark.parametrize("extent", [31, 96, 100, 250])
def test_blocks_of_48_against_32(engine, extent):
    check_move(engine, (2, extent, 5), "f32", "aBc48b", "aBc32b")
    check_move(engine, (2, extent, 5), "f32", "aBc32b", "aBc48b")


def _mostly_few(random, **options):
    mix = random.random()
    if mix < 0.4:
        return Problems(random, [random.choice(("f32", "bf16", "u8", "u4", "f64"))], **options).reorder()
    return Problems(random, **(FEW if mix < 0.75 else {"attr": mix > 0.93}), **options).any()


@pytest.mark.usefixtures("large")
def test_the_path_of_large_tensors(cpu):
    def check(random):
        _mostly_few(random, most=60_000, overlap=random.random() < 0.2).check(cpu)

    for_random(budget(cpu, 60), check, "large")


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize(("source", "target"), [("f32", "f32"), ("u4", "f32"), ("f32", "u8"), ("u8", "u4")])
def test_streaming_to_every_alignment(cpu, source, target):
    for shape, tag in (((3, 1402), "ab"), ((40, 330), "ba")):
        values = np.random.default_rng(0).integers(0, 16, shape).astype(object)
        src, dst = dense(shape, source, tag, values), dense(shape, target)
        pd, expected = cpu.primitive_desc(tw.Reorder(src.desc, dst.desc)), dense(shape, target, None, values)
        for dst.skew in range(64):
            arena = Arena([src], dst)
            assert_same(arena.run(pd), expected.codes, arena.describe(pd))


@pytest.mark.usefixtures("large")
def test_results_do_not_depend_on_the_thread_count(cpu, threads):
    def check(random):
        problem = Problems(random, ["f32", "f32", "s4"], most=60_000, names=["gelu_erf"]).eltwise()
        arena, pd = Arena(problem.inputs, problem.dst), cpu.primitive_desc(problem.op)
        threads(1)
        alone = arena.run(pd)
        for count in (2, 3, 7):
            threads(count)
            assert_same(arena.run(pd), alone, arena.describe(pd))

    for_random(budget(cpu, 10), check, "threads")


@pytest.mark.parametrize("path", ["small", "large"])
def test_nothing_is_touched_outside_a_tensor(cpu, path, request):
    if path == "large":
        request.getfixturevalue("large")

    def check(random):
        problem = _mostly_few(random)
        problem.check(cpu, "before")
        problem.check(cpu, "after")

    for_random(budget(cpu, 30), check, f"fence {path}")

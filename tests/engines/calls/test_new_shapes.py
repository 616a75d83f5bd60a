"""A shape never seen before is replayed from a recipe, and must give just what planning it would."""

import operator
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import need, need_engine
from harness import budget
from strategies import for_random
from support import assert_same, count_calls, put, sample

import tilewise as tw
from tilewise.engines.calls import cache
from tilewise.engines.calls.recipes import record
from tilewise.functions import calling
from tilewise.memory.symbolic import call_on_replay, call_unguarded, lazily, pack_integers, with_fixed_sizes


def random_arithmetic(random):
    """A function of some integers that computes and branches as planning does."""
    operations = [operator.add, operator.sub, operator.mul, min, max, lambda a, b: abs(a - b)]
    operations += [lambda a, b: a // (b or 1), lambda a, b: a % (b or 1), lambda a, b: a & b % 8]
    operations += [lambda a, b, test=test: a if test(a, b) else b + 1 for test in (operator.eq, operator.le)]
    operations += [
        lambda a, b: call_unguarded(divmod, a, abs(b) + 1)[1],
        lambda a, b: with_fixed_sizes(a % 3) + b,
    ]
    steps = [
        (random.choice(operations), random.random(), random.random()) for _ in range(random.randint(1, 7))
    ]
    constants = [random.choice((-64, -3, 1, 2, 7, 16, 100)) for _ in range(3)]

    def run(geometry):
        values = [*constants, *geometry[0], *geometry[1]]
        for operation, a, b in steps:
            values.append(operation(values[int(a**0.5 * len(values))], values[int(b * len(values))]))
        return (
            values[-2:],
            call_on_replay(str, values[-1]),
            pack_integers("q", [values[-1] % 999, 5, b"ab"]),
            lazily(values[3:]),
        )

    return run


def test_a_recipe_gives_what_its_function_would_or_nothing():
    served = []

    def check(random):
        def geometry():
            rows, columns = random.randint(0, 40), random.choice((8, 8, 8, 9))
            return [(rows, columns), (random.choice((4 * columns, 4 * columns, -48)), 4)]

        run, first = random_arithmetic(random), geometry()
        recipe = record(run, first, random.choice([{(0, 0)}, {(0, 0), (0, 1), (1, 0)}]))
        assert recipe((None, *first)) is not None
        for other in [first, *(geometry() for _ in range(60))]:
            if found := recipe((None, *other)):
                *expected, lazy = run(other)
                assert (list(found[:-1]), found[-1]()) == (expected, lazy())
                served.append(other != first)

    for_random(budget(tw.engine(), 400), check, "recipes")
    assert sum(served) > 2000


def held(random):
    """A way to hold arrays, the same for each shape: dense, padded, reversed, stepped or transposed."""
    order, way = random.random() < 0.3, random.choice(["dense"] * 3 + ["padded", "reversed", "stepped"])

    def hold(array):
        turned = array.T if order else array
        if way != "dense" and array.ndim:
            wide = np.zeros((*turned.shape[:-1], 2 * turned.shape[-1] + 3), array.dtype)
            size = turned.shape[-1]
            view = {
                "padded": wide[..., :size],
                "reversed": wide[..., ::-1][..., :size],
                "stepped": wide[..., : 2 * size : 2],
            }[way]
            view[...] = turned
            return view.T if order else view
        return turned.copy().T if order else turned.copy()

    return hold


def blocks(scale, shape):
    return scale.repeat(2, 0).repeat(8, 1)[: shape[0], : shape[1]]


CHAIN = tw.fuse(lambda a, b, c: (np.concatenate([a * b, c + a], 1) * 2, np.maximum(a, c)))
# A call, NumPy's answer, and the operands' shapes for extents m and n.
PROBLEMS = {
    "move": (tw.reorder, lambda a: a, lambda m, n: [(m, n)]),
    "channels": (
        lambda a, out: tw.reorder(a, "cab" if out is None else None, out=out),
        lambda a: a,
        lambda m, n: [(m, n, 3)],
    ),
    "blocked": (lambda a, **k: tw.reorder(tw.reorder(a, "aB16b"), **k), lambda a: a, lambda m, n: [(m, n)]),
    "bias": (lambda a, b, **k: tw.binary("sub", a, b, **k), np.subtract, lambda m, n: [(m, n), (n,)]),
    "outer": (lambda a, b, **k: tw.binary("mul", a, b, **k), np.multiply, lambda m, n: [(m, 1), (1, n)]),
    "rows": (
        lambda *a, **k: tw.concat(a, **k),
        lambda *a: np.concatenate(a),
        lambda m, n: [(m, 40), (n, 40), (1, 40)],
    ),
    "columns": (lambda *a, **k: tw.concat(a, 1, **k), lambda *a: np.hstack(a), lambda m, n: [(m, n), (m, 5)]),
    "packed": (
        lambda a, **k: tw.dequantize(tw.quantize(a, 1.0, dtype="s4"), 2.0, **k),
        lambda a: a.clip(-8, 7) * 2,
        lambda m, n: [(m, n)],
    ),
    "scales": (
        lambda a, s, **k: tw.dequantize(a, s, block=(2, 8), **k),
        lambda a, s: a * blocks(s, a.shape),
        lambda m, n: [(m, n), (-(-m // 2), -(-n // 8))],
    ),
    "fused": (
        lambda *a, out=None: CHAIN(*a)[0] if out is None else CHAIN(*a, out=(out, tw.reorder(a[0])))[0],
        lambda *a: CHAIN.__wrapped__(*a)[0],
        lambda m, n: [(m, n), (n,), (m, 1)],
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_streams_of_shapes_give_numpys_answers(engine, name, plannings):
    call, answer, shapes = PROBLEMS[name]
    counts = []

    def check(random):
        holds, tags = [held(random) for _ in range(4)], [random.choice(("ab", "ab", "ba")) for _ in range(4)]
        m, n, step = (
            random.randint(2, 90),
            random.choice((3, 16, 33, 64, 100, 256)),
            random.choice((1, 7, 40)),
        )
        grows, into = random.choice([(1, 0), (1, 0), (0, 1), (1, 1)]), random.random() < 0.5
        grows = grows if counts else (1, 0)
        for turn in range(24):
            extents = m + grows[0] * turn * step, n + grows[1] * turn * step // 3
            extents = (random.choice((0, 1, 2)), extents[1]) if turn == 20 else extents
            arrays = [sample(shape, seed=turn + k) for k, shape in enumerate(shapes(*extents))]
            expected = answer(*arrays)
            values = [*arrays, np.full_like(expected, 77)]
            if engine.kind == "cpu":
                *operands, out = (hold(array) for hold, array in zip(holds, values, strict=False))
            else:
                *operands, out = (
                    put(engine, a, t if a.ndim == 2 else None) for a, t in zip(values, tags, strict=False)
                )
            before = len(plannings)
            found = call(*operands, out=out if into else None)
            counts.append(len(plannings) > before)
            assert_same(found, expected)

    for_random(budget(engine, 5, 1), check, name)
    assert sum(counts) < len(counts) * 0.9


@pytest.mark.parametrize("width", [3, 32, 100, 1000])
def test_a_new_row_count_is_seldom_planned(engine, width, plannings):
    x = put(engine, sample((12_000 // width + 300, width)))
    bias, graph = put(engine, sample(width)), tw.Graph(engine)
    graph.output(abs(graph.input(x.desc)) + graph.input(bias.desc))
    fused, compiled = tw.fuse(lambda a, b: np.maximum(a * b + 1, 0)), graph.compile()
    views = [x.view((x.shape[0] - n, width), (0, 0)) for n in range(300)]
    for call in (
        lambda a, b: tw.binary("max", a, b),
        lambda a, b: tw.concat([a, a]),
        fused,
        compiled.execute,
    ):
        del plannings[:]
        for view in views[1:]:
            call(view, bias)
        assert len(plannings) <= 12


def test_a_replayed_plan_is_the_plan(plannings):
    def chain(a, b):
        return np.concatenate([a * b, a], 1).astype("f16")

    fused, bias = tw.fuse(chain), sample(70)
    compiled = fused.compile(sample((5, 70)), bias)
    for rows in range(100, 700, 13):
        x = sample((rows, 70))
        compiled.execute(x, bias)
        fresh = fused.compile(x, bias)
        assert str(compiled) == str(fresh)
        assert [(k.plan(), k.nbytes, k.source()) for k in compiled.kernels] == [
            (k.plan(), k.nbytes, k.source()) for k in fresh.kernels
        ]
    assert len(plannings) < 10


def test_a_replayed_call_still_refuses_and_still_sees_overlap():
    x, bias = sample((600, 20)), sample(20)
    for rows in range(100, 140):
        expected = x[:rows] + bias
        assert_same(tw.binary("add", x[:rows], bias, out=x[1 : rows + 1]), expected)
        with pytest.raises(tw.InvalidArguments, match=rf"destination has shape \({rows + 1}, 20\)"):
            tw.binary("add", x[:rows], bias, out=x[300 : 301 + rows])
        with pytest.raises(tw.InvalidArguments, match=rf"\({rows}, 20\) and \({rows + 1}, 20\) do not"):
            tw.binary("add", x[:rows], x[: rows + 1])
        assert_same(tw.binary("add", x[:rows], x[:rows]), 2 * x[:rows])


def test_large_and_unaligned_results_are_replayed(plannings):
    x, raw = sample((1700, 2048)), np.empty(1701 * 2048, np.float32)
    for turn, rows in enumerate(range(1690, 1700)):
        out = raw[turn:][: rows * 2048].reshape(rows, 2048)
        assert_same(tw.binary("sub", x[:rows], x[0], out=out), x[:rows] - x[0])
    assert len(plannings) <= 3


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_torch_tensors_of_new_shapes(kind):
    torch, engine = need("torch"), need_engine(kind)
    x, fused = torch.from_numpy(sample((3, 200, 40))).to(engine.kind), tw.fuse(lambda a, b: a * b - 1)
    for count in range(200):
        for view in (x[:, :count], x[0, :count], x[1:, 1 : count + 1, 1:].transpose(1, 2)):
            assert torch.equal(fused(view, view), view * view - 1)


def test_threads_share_recipes():
    x, fused = sample((2000, 24)), tw.fuse(lambda a: a * a + 1)

    def work(start):
        return all(np.array_equal(fused(x[:n]), x[:n] * x[:n] + 1) for n in range(start, 2000, 3))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_stream_of_new_shapes_evicts_no_hot_call(plannings):
    x, hot = sample(6000, np.int16), [sample((n, 5, 3), np.int16).transpose(1, 0, 2) for n in (2, 3, 50)]
    for array in hot * 3:
        tw.eltwise("abs", array)
    before = [count_calls(lambda array=array: tw.eltwise("abs", array)) for array in hot]
    for size in range(6000):
        tw.eltwise("abs", x[:size])
    assert [count_calls(lambda array=array: tw.eltwise("abs", array)) for array in hot] == before
    assert len(calling._calls.site.calls.entries) <= 2 * cache.QUEUE_LENGTH


def test_the_cache_keeps_what_was_used_last_and_bounds_its_weight():
    kept, heavy = cache.Cache(), cache.Cache()
    for key in range(10 * cache.QUEUE_LENGTH):
        kept.add(key, cache.Entry())
        assert kept.get(key) and kept.get(0)
        heavy.add(key, types.SimpleNamespace(used=1, weight=cache.MAX_WEIGHT // 4))
    assert kept.get(1) is None and len(kept.entries) <= 2 * cache.QUEUE_LENGTH and len(heavy.entries) < 10

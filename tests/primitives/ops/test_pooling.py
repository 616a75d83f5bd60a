"""Pooling and its gradient: against the definition and PyTorch, on hard shapes, and with bad input."""

import pickle
import random

import numpy as np
import oracle
import pytest
import spatial_oracle
from harness import Arena, assert_all, assert_same, budget, dense, get, implementations, preferring, put

import tilewise as tw

CPU, D = tw.engine("cpu"), tw.MemoryDesc
U = 2.0**-24
LAYOUTS = {3: ("abc", "acb", "aBc8b"), 4: ("abcd", "acdb", "aBcd16b"), 5: ("abcde", "acdeb", "aBcde4b")}


def random_problem(chance):
    """A shape and a pool's options, which pad, dilate and overhang in every way."""
    while True:
        rank = chance.choice((1, 2, 2, 3))
        extents = [chance.choice((1, 2, 5, 9, 18, 37)[: 7 - rank]) for _ in range(rank)]
        options = {
            "window": tuple(chance.choice((1, 2, 3, 3, 4, 11)[: 7 - rank]) for _ in range(rank)),
            "stride": tuple(chance.choice((1, 1, 2, 3, 5)) for _ in range(rank)),
            "padding": tuple(
                (chance.choice((0, 1, 1, 4)), chance.choice((0, 1, 2, 5, -1))) for _ in range(rank)
            ),
            "dilation": tuple(chance.choice((1, 1, 1, 2, 3)) for _ in range(rank)),
        }
        options["ceil_mode"] = chance.random() < 0.4 and all(after >= 0 for _, after in options["padding"])
        shape = (chance.choice((1, 2)), chance.choice((1, 3, 8, 19)), *extents)
        windows = spatial_oracle.windows(shape, **options)
        if all(windows):
            return shape, options, windows


def assert_mean_within_bound(found, x, windows, count_padding, terms, unit, context):
    exact = spatial_oracle.pool("mean", x, windows, count_padding)
    error = (terms + 1) * unit * spatial_oracle.pool("mean", abs(x), windows, count_padding)
    assert_all(
        (abs(found - exact) <= error) | np.isnan(found) & np.isnan(exact), context, found=found, exact=exact
    )


def test_random_pools_agree_with_their_definition(engine):
    chance = random.Random(0)
    for _ in range(budget(engine, 24, 6)):
        shape, options, windows = random_problem(chance)
        name, count_padding = chance.choice(("max", "mean")), chance.random() < 0.5
        dtype = chance.choice(("f32", "f32", "f64", "bf16", "s8"))
        x = np.random.default_rng(chance.getrandbits(32)).integers(-99, 99, shape) / (
            1 if dtype == "s8" else 8
        )
        src = dense(shape, dtype, chance.choice(LAYOUTS[len(shape)]), values=x)
        result_shape = (*shape[:2], *map(len, windows))
        dst = dense(result_shape, "f32" if name == "mean" and dtype != "f64" else dtype, src.desc.layout)
        op = tw.Pooling(name, src.desc, dst=dst.desc, count_padding=count_padding, **options)
        arena = Arena([src], dst, chance.choice(("before", "after")) if engine.kind == "cpu" else None)
        for suffix in implementations(engine, chance):
            pd = next(pd for pd in engine.primitive_descs(op) if pd.name.endswith(suffix))
            found = oracle.decode(arena.run(pd), dst.dtype).astype(float)
            if name == "max":
                least = -128 if dtype == "s8" else -np.inf
                assert_same(found, spatial_oracle.pool(name, x, windows, least=least), op)
            else:
                unit = U if dst.dtype == "f32" else 2.0**-53
                assert_mean_within_bound(found, x, windows, count_padding, sum(options["window"]), unit, op)


def test_random_gradients_agree_with_their_definition(engine):
    chance = random.Random(1)
    for _ in range(budget(engine, 16, 4)):
        shape, options, windows = random_problem(chance)
        name, count_padding = chance.choice(("max", "mean")), chance.random() < 0.5
        generator, layout = np.random.default_rng(chance.getrandbits(32)), chance.choice(LAYOUTS[len(shape)])
        x = generator.integers(0, 4, shape).astype(float)  # with many ties
        diff_dst = generator.integers(-9, 9, (*shape[:2], *map(len, windows))).astype(float)
        expected = spatial_oracle.pool_gradient(name, diff_dst, x, windows, count_padding)
        for suffix in implementations(engine, chance):
            with preferring(engine, suffix):
                operands = put(engine, diff_dst, "f32", layout), name, put(engine, x, "f32", layout)
                (found,) = tw.vjp(tw.pool)(*operands, count_padding=count_padding, **options)
            assert found.desc == operands[2].desc
            np.testing.assert_allclose(
                get(found), expected, atol=2e-5 * (name == "mean"), err_msg=str(options)
            )


# (channels, extents, window, stride, padding), after the corner cases of benchdnn's lists for pooling.
CORNERS = {
    "one element": (64, (1, 1), (3, 3), (1, 1), ((1, 1), (1, 1))),
    "more results than elements": (17, (6, 6), (2, 2), (1, 1), ((1, 1), (1, 1))),
    "a tail of channels": (23, (12, 20), (3, 4), (2, 2), ((1, 2), (1, 3))),
    "a stride over the window": (35, (9, 10), (2, 2), (4, 4), ((1, 0), (0, 0))),
    "windows wholly in the padding": (16, (10, 10), (5, 5), (5, 5), ((10, 10), (10, 10))),
    "a window over the extent": (17, (13, 13), (17, 17), (1, 1), ((20, 20), (20, 20))),
    "negative padding after": (35, (20, 30), (4, 3), (2, 2), ((0, -1), (0, -1))),
    "a whole plane": (19, (7, 7), (7, 7), (1, 1), ((0, 0), (0, 0))),
    "long windows side by side": (3, (5, 130), (1, 40), (1, 40), ((0, 0), (0, 0))),
}


@pytest.mark.parametrize("corner", CORNERS)
def test_the_corner_cases_of_onednn_are_accepted_and_have_the_same_bits_in_every_layout(quick_engine, corner):
    channels, extents, window, stride, padding = CORNERS[corner]
    x = np.random.default_rng(0).normal(size=(2, channels, *extents)).astype(np.float32).astype(float)
    windows = spatial_oracle.windows(x.shape, window, stride, padding, (1, 1), False)
    srcs = [put(quick_engine, x, "f32", layout) for layout in ("abcd", "aBcd16b")]
    means = [tw.pool("mean", src, window, stride=stride, padding=padding) for src in srcs]
    assert means[1].desc == D(means[1].shape, "f32", "aBcd16b")
    assert_same(get(means[0]), get(means[1]))
    assert_mean_within_bound(get(means[0]), x, windows, False, sum(window), U, corner)
    greatest = tw.pool("max", srcs[1], window, stride=stride, padding=padding)
    assert_same(get(greatest), spatial_oracle.pool("max", x, windows))


@pytest.mark.parametrize(
    ("name", "rank", "options"),
    [
        ("max", 1, {"stride": 2, "padding": 1, "dilation": 2, "ceil_mode": True}),
        ("max", 2, {"stride": 2, "padding": 1}),
        ("max", 3, {"stride": 2, "ceil_mode": True}),
        ("mean", 2, {"stride": 2, "padding": 1, "ceil_mode": True, "count_padding": True}),
        ("mean", 3, {"stride": 1, "padding": 1, "count_padding": False}),
    ],
)
def test_values_and_gradients_agree_with_pytorch_and_with_finite_differences(
    torch, device, name, rank, options
):
    x = torch.randn(2, 5, *(8, 7, 20)[-rank:], generator=torch.manual_seed(0), dtype=torch.float64).to(device)
    theirs = getattr(torch.nn.functional, f"{'max' if name == 'max' else 'avg'}_pool{rank}d")
    spelled = {key.replace("count_padding", "count_include_pad"): value for key, value in options.items()}
    expected, pull_back = torch.func.vjp(lambda x: theirs(x, 3, **spelled), x)
    diff_dst, direction = torch.randn_like(expected), torch.randn_like(x) * 1e-7

    def ours(x):
        return tw.pool(name, x, (3,) * rank, **options)

    (gradient,) = tw.vjp(tw.fuse(ours))(diff_dst, x)
    torch.testing.assert_close((ours(x), gradient), (expected, *pull_back(diff_dst)))
    change = ((ours(x + direction) - ours(x - direction)) * diff_dst).sum() / 2
    torch.testing.assert_close((gradient * direction).sum(), change, rtol=1e-6, atol=0)


@pytest.mark.parametrize("window", [3, 11])
def test_a_nan_or_an_infinity_spoils_only_the_windows_that_hold_it(window):
    x = np.ones((2, 40), np.float32)
    x[0, window - 1], x[1, -window] = np.nan, np.inf  # Both are among the taps of the windows at the edges.
    windows = spatial_oracle.windows(x.shape, (window,), (1,), ((window // 2,) * 2,), (1,), False)
    for name in ("max", "mean"):
        found = tw.pool(name, x, window, stride=1, padding=window // 2)
        assert_same(found, spatial_oracle.pool(name, x, windows), name)


@pytest.mark.parametrize("dtype", ["u64", "s64", "u8", "s4", "bool", "f8_e5m2"])
def test_a_max_pool_is_exact_in_any_type(dtype):
    codes = np.random.default_rng(0).integers(0, 2 ** oracle.bits_of(dtype), (3, 40), np.uint64)
    codes = (codes & 1 if dtype == "bool" else codes).astype(f"u{max(oracle.bits_of(dtype) // 8, 1)}")
    src = dense(codes.shape, dtype, codes=codes)
    x = oracle.decode(src.codes, dtype)
    dst = dense((3, 20), dtype)
    found = Arena([src], dst).run(CPU.primitive_desc(tw.Pooling("max", src.desc, 2)))
    assert_same(oracle.decode(found, dtype), x.reshape(3, 20, 2).max(-1))


def test_a_mean_of_integers_keeps_their_type_and_rounds_to_nearest_even():
    x = np.array([[1, 2, 2, 3, 255, 255]], np.uint8)
    assert tw.pool("mean", x, 2).tolist() == [[2, 2, 255]]
    assert tw.pool("mean", x, 2, dtype="f32").tolist() == [[1.5, 2.5, 255]]
    assert tw.pool("mean", np.array([2**30 + 1, 2**30 + 1], np.int32), 2).tolist() == [2**30 + 1]


def test_a_pool_takes_scales_and_post_ops_in_one_kernel_and_is_a_value():
    x = np.random.default_rng(0).integers(-128, 128, (1, 20, 6, 6), np.int8)
    attr = tw.Attr(post_ops=[tw.PostOp.eltwise("relu")], dst=tw.Scale(0.5))
    op = tw.Pooling("mean", D(x.shape, "s8"), [2, 2], D((1, 20, 3, 3), "u8"), attr)
    found = np.empty(op.dst.shape, np.uint8)
    CPU.primitive_desc(op).create().execute(x, dst=found)
    assert_same(found, np.rint(x.reshape(1, 20, 3, 2, 3, 2).mean((3, 5)).clip(0) * 2))
    assert len(op.plan.stages) == 1
    assert op == pickle.loads(pickle.dumps(op)) == eval(repr(op), vars(tw))
    assert CPU.pooling_implementation_list()[-1] is None


def test_a_backward_primitive_gives_the_gradient_to_the_first_of_equal_maxima():
    x, found = np.array([[1.0, 5, 5, 0, 7, 7]]), np.empty((1, 6))
    backward = tw.Backward(tw.Pooling("max", D(x.shape, "f64"), 3))
    CPU.primitive_desc(backward).create().execute(np.array([[10.0, 20]]), x, dst=found)
    assert found.tolist() == [[0, 10, 0, 0, 20, 0]]


def test_views_empty_batches_and_overlapping_results_work():
    x = np.random.default_rng(0).normal(size=(6, 50)).astype(np.float32)
    view = x[::-1, 1::3].T
    assert_same(tw.pool("max", view, (2, 2)), tw.pool("max", view.copy(), (2, 2)))
    assert tw.pool("max", x[:0], 5).shape == (0, 10)
    expected = tw.pool("mean", x, 3, stride=1, padding=1)
    assert_same(tw.pool("mean", x, 3, stride=1, padding=1, out=x), expected)


def test_a_fused_pool_is_traced_once_for_all_shapes(traces):
    @tw.fuse
    def stem(x):
        return tw.reduce(
            "sum", tw.pool("max", np.maximum(x, 0), (3, 3), stride=2, ceil_mode=True) + 1, (2, 3)
        )

    for side in (7, 8, 21, 22, 3, 9):
        x = np.random.default_rng(side).integers(-9, 9, (2, 3, side, side + 1)).astype(np.float32)
        windows = spatial_oracle.windows(x.shape, (3, 3), (2, 2), ((0, 0),) * 2, (1, 1), True)
        assert_same(stem(x), (spatial_oracle.pool("max", x.clip(0), windows) + 1).sum((2, 3)))
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "min"}, "unknown pool 'min'"),
        ({"window": (2, 2, 2)}, "window has 3 axes"),
        ({"window": (0,)}, "window must have at least one number, each from 1"),
        ({"window": (2.0,)}, "window must be a sequence of integers"),
        ({"window": (7,)}, "a window that spans 7 does not fit axis 1"),
        ({"stride": (1, 1)}, "stride must be a number, or have an entry for each of 1 axes"),
        ({"padding": -1}, "padding must be from 0"),
        ({"dilation": 0}, "dilation must have"),
        ({"ceil_mode": True, "padding": [(0, -1)]}, "a negative padding drops them"),
        ({"ceil_mode": "yes"}, "ceil_mode"),
        ({"src": np.ones((4, 0)), "padding": 3}, "does not fit axis 1"),
    ],
)
def test_bad_options_are_named(arguments, message):
    good = {"name": "max", "src": np.ones((4, 6)), "window": (2,)}
    tw.pool(**good)
    with pytest.raises(tw.InvalidArguments, match=message):
        tw.pool(**good | arguments)

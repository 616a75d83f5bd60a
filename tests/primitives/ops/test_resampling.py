"""Resampling and its gradient: against the definition, PyTorch and Pillow, and with bad input."""

import pickle
import random

import numpy as np
import oracle
import pytest
import spatial_oracle
from conftest import IN_CI, need
from harness import Arena, assert_all, assert_same, budget, dense, get, implementations, preferring, put

import tilewise as tw
from tilewise.engines.cpu import compiler

CPU, D = tw.engine("cpu"), tw.MemoryDesc
FILTERS = ("linear", "cubic", "lanczos")
LAYOUTS = {3: ("abc", "acb", "aBc8b"), 4: ("abcd", "acdb", "aBcd16b"), 5: ("abcde", "acdeb", "aBcde4b")}


def random_problem(chance):
    """A shape, a resampling's options, and the matrix of each axis."""
    rank = chance.choice((1, 2, 2, 3))
    extents, size = (
        [chance.choice((1, 2, 5, 12, 19, 40, 67)[: 8 - rank]) for _ in range(rank)] for _ in "io"
    )
    method = chance.choice(("nearest", "linear", *FILTERS))
    antialias = method != "nearest" and chance.random() < 0.4
    axes = chance.sample(range(2, 2 + rank), rank)
    matrices = {
        axis: spatial_oracle.matrix(extents[axis - 2], samples, method, antialias)
        for axis, samples in zip(axes, size, strict=True)
    }
    shape = (chance.choice((1, 2)), chance.choice((1, 3, 8, 19)), *extents)
    return shape, {"size": size, "method": method, "antialias": antialias, "axes": axes}, matrices


def assert_within_bound(found, x, matrices, unit, context):
    exact = spatial_oracle.apply(x, matrices)
    terms = sum((weights != 0).sum(1).max() + 1 for weights in matrices.values())
    magnitudes = spatial_oracle.apply(abs(x), {axis: abs(weights) for axis, weights in matrices.items()})
    longest = max(max(weights.shape) for weights in matrices.values())
    error = terms * unit * magnitudes + len(matrices) * 2.0**-50 * (longest + 4) * abs(x).max()
    assert_all(abs(found - exact) <= error, context, found=found, exact=exact)


def test_random_resamplings_agree_with_their_definition(engine):
    chance = random.Random(0)
    for _ in range(budget(engine, 16, 4)):
        shape, options, matrices = random_problem(chance)
        dtype = chance.choice(("f32", "f32", "f64", "f16", "s8"))
        x = np.random.default_rng(chance.getrandbits(32)).integers(-99, 99, shape).astype(float)
        src = dense(shape, dtype, chance.choice(LAYOUTS[len(shape)]), values=x)
        dst = dense(
            spatial_oracle.apply(x, matrices).shape, "f64" if dtype == "f64" else "f32", src.desc.layout
        )
        op = tw.Resampling(src.desc, dst=dst.desc, **options)
        arena = Arena([src], dst, chance.choice(("before", "after")) if engine.kind == "cpu" else None)
        for suffix in implementations(engine, chance):
            pd = next(pd for pd in engine.primitive_descs(op) if pd.name.endswith(suffix))
            found = oracle.decode(arena.run(pd), dst.dtype)
            assert_within_bound(found, x, matrices, 2.0 ** (-53 if dtype == "f64" else -24), op)


def test_random_gradients_are_products_with_the_transposed_matrices(engine):
    chance = random.Random(1)
    for _ in range(budget(engine, 12, 3)):
        shape, options, matrices = random_problem(chance)
        layout, x = chance.choice(LAYOUTS[len(shape)]), np.zeros(shape)
        diff_dst = np.random.default_rng(0).integers(-99, 99, spatial_oracle.apply(x, matrices).shape)
        for suffix in implementations(engine, chance):
            with preferring(engine, suffix):
                operands = put(engine, diff_dst, "f32", layout), put(engine, x, "f32", layout)
                (found,) = tw.vjp(tw.resample)(*operands, **options)
            assert found.desc == operands[1].desc
            transposed = {axis: weights.T for axis, weights in matrices.items()}
            assert_within_bound(get(found), diff_dst, transposed, 2.0**-24, options)


@pytest.mark.parametrize(
    ("method", "mode", "antialias", "size"),
    [
        ("nearest", "nearest-exact", False, (4, 21, 9)),
        ("linear", "linear", False, (45,)),
        ("linear", "trilinear", False, (9, 6, 40)),
        ("cubic", "bicubic", False, (5, 33)),
        ("linear", "bilinear", True, (3, 7)),
        ("cubic", "bicubic", True, (17, 6)),
    ],
)
def test_values_and_gradients_agree_with_pytorch_and_with_finite_differences(
    torch, device, method, mode, antialias, size
):
    shape = (2, 3, *(5, 7, 19)[-len(size) :])
    x = torch.randn(shape, generator=torch.manual_seed(0), dtype=torch.float64).to(device)
    interpolate = torch.nn.functional.interpolate
    expected, pull_back = torch.func.vjp(lambda x: interpolate(x, size, mode=mode, antialias=antialias), x)
    diff_dst, direction = torch.randn_like(expected), torch.randn_like(x)

    def ours(x):
        return tw.resample(x, size, method=method, antialias=antialias)

    (gradient,) = tw.vjp(tw.fuse(ours))(diff_dst, x)
    torch.testing.assert_close((ours(x), gradient), (expected, *pull_back(diff_dst)))
    torch.testing.assert_close(
        (gradient * direction).sum(), ((ours(x + direction) - ours(x)) * diff_dst).sum()
    )


def pillows(pixels, size, method):
    image_module = need("PIL.Image")
    filters = {"linear": "BILINEAR", "cubic": "BICUBIC", "lanczos": "LANCZOS"}
    return np.asarray(
        image_module.fromarray(pixels).resize(size[::-1], image_module.Resampling[filters[method]])
    )


@pytest.fixture(scope="module")
def photographs():
    if int(need("PIL").__version__.split(".")[0]) < 13 and not IN_CI:
        pytest.skip("before version 13, Pillow takes an image's axes in another order")
    data = need("skimage.data")
    return data.astronaut(), data.coffee(), data.chelsea(), data.rocket(), data.camera()


@pytest.mark.parametrize("method", FILTERS)
def test_photographs_get_pillows_bytes(engine, photographs, method):
    chance = random.Random(method)
    sizes = [(224, 224), (700, 333), (41, 640), (1, 1)]
    sizes += [(chance.randint(2, 600), chance.randint(2, 600)) for _ in range(budget(engine, 6, 1))]
    for number, size in enumerate(sizes):
        pixels = photographs[number % len(photographs)]
        src = tw.reorder(pixels, out=engine.create_memory(D(pixels.shape, "u8")))
        found = tw.resample(src, size, method=method, antialias=True, axes=(0, 1))
        assert found.tobytes() == pillows(pixels, size, method).tobytes(), (pixels.shape, size)


def test_planes_batches_and_views_of_a_photograph_get_the_same_bytes(photographs):
    pixels = photographs[1]
    for size in ((150, 170), (90, 590)):  # The first takes its columns first, and the second its rows.
        expected, options = pillows(pixels, size, "cubic"), {"method": "cubic", "antialias": True}
        planes = np.stack([pixels.transpose(2, 0, 1)] * 2).copy()
        assert_same(tw.resample(planes, size, **options)[1].transpose(1, 2, 0), expected)
        bgr = pixels[..., ::-1].copy()
        assert_same(tw.resample(bgr[..., ::-1], size, axes=(0, 1), **options), expected)


def test_a_new_size_of_photograph_compiles_nothing_and_is_seldom_planned(photographs, monkeypatch, plannings):
    @tw.fuse
    def prepare(pixels):
        resized = tw.resample(pixels, (96, 96), method="cubic", antialias=True, axes=(0, 1))
        return (resized[8:-8, -9:7:-1] / 255).transpose(2, 0, 1)

    prepare(photographs[1][:300, :400].copy(), layout="chw")
    monkeypatch.setattr(
        compiler.TOOLCHAIN, "_look_up", lambda routine: pytest.fail(f"{routine!r:.300} is new")
    )
    chance = random.Random(0)
    sizes = [(96, 200), (200, 96), (256, 256), (70, 80), (400, 100)]
    for height, width in sizes + [(chance.randint(250, 400), chance.randint(450, 600)) for _ in range(40)]:
        pixels = photographs[1][:height, :width].copy()
        expected = pillows(pixels, (96, 96), "cubic")[8:-8, -9:7:-1].transpose(2, 0, 1) / np.float32(255)
        assert_same(prepare(pixels, layout="chw"), expected, (height, width))
    assert len(plannings) < 16


def test_a_size_that_follows_from_the_shape_is_seldom_planned(photographs, plannings):
    @tw.fuse
    def square(pixels):
        width = 80 * pixels.shape[1] // pixels.shape[0]
        resized = tw.resample(pixels, (80, width), method="cubic", antialias=True, axes=(0, 1))
        return resized[:, (width - 80) // 2 :][:, :80]

    chance = random.Random(0)
    for _ in range(60):
        pixels = photographs[1][: chance.randint(150, 300), : chance.randint(350, 600)].copy()
        width = 80 * pixels.shape[1] // pixels.shape[0]
        expected = pillows(pixels, (80, width), "cubic")[:, (width - 80) // 2 :][:, :80]
        assert_same(square(pixels), expected, pixels.shape)
    assert len(plannings) < 20


def test_one_fused_function_takes_a_list_of_photographs_of_different_sizes(photographs):
    @tw.fuse
    def batch(images):
        return np.stack([tw.resample(x, (64, 80), antialias=True, axes=(0, 1))[:, ::-1] for x in images])

    for images in (photographs[:3], photographs[1:4]):
        assert_same(batch(list(images)), np.stack([pillows(x, (64, 80), "linear")[:, ::-1] for x in images]))


@pytest.mark.parametrize("options", [{"method": "nearest"}, {}, {"method": "lanczos", "antialias": True}])
def test_a_crop_of_the_result_is_all_that_is_computed(options):
    x = np.random.default_rng(0).integers(0, 256, (20, 190, 230), np.uint8)

    def resized(x):
        return tw.resample(x, (100, 300), **options)

    whole = tw.fuse(resized).compile(x)
    for key in (np.s_[3:5, :9, -20:], np.s_[:, 60:40:-3, 150], np.s_[..., 99:, 1:2]):
        cropped = tw.fuse(lambda x, key=key: resized(x)[key])
        assert_same(cropped(x), resized(x)[key])
        moved = [sum(kernel.nbytes for kernel in graph.kernels) for graph in (cropped.compile(x), whole)]
        assert moved[0] < moved[1] / 4


def test_a_nan_spoils_only_the_samples_that_weigh_it():
    x = np.ones((20, 30), np.float32)
    x[:, 3] = np.nan
    for method, antialias, size in (("cubic", False, 90), ("lanczos", True, 11), ("linear", False, 10)):
        weighs_it = spatial_oracle.matrix(30, size, method, antialias)[:, 3] != 0
        assert_same(np.isnan(tw.resample(x, size, method=method, antialias=antialias)), weighs_it)


def test_nearest_keeps_every_bit_and_other_methods_round_integers():
    labels = np.array([2**63 - 1, -(2**63), 2**53 + 1], np.int64)
    assert tw.resample(labels, 6, method="nearest").tolist() == np.repeat(labels, 2).tolist()
    assert tw.resample(np.array([0, 255], np.uint8), 4, method="cubic").tolist() == [0, 58, 197, 255]
    assert tw.resample(np.array([0, 255], np.uint8), 4, dtype="f32").tolist() == [0, 63.75, 191.25, 255]


def test_a_resampling_takes_post_ops_and_is_a_value():
    x, skip = np.random.default_rng(0).normal(size=(2, 1, 20, 4, 4)).astype(np.float32)
    skip = np.tile(skip, (2, 2))
    attr = tw.Attr(post_ops=[tw.PostOp.binary("add", D(skip.shape, "f32"))])
    op = tw.Resampling(D(x.shape, "f32"), [8, 8], attr=attr, method="nearest")
    found = np.empty_like(skip)
    CPU.primitive_desc(op).create().execute(x, skip, dst=found)
    assert_same(found, x.repeat(2, 2).repeat(2, 3) + skip)
    assert op == pickle.loads(pickle.dumps(op)) == eval(repr(op), vars(tw))
    assert CPU.resampling_implementation_list()[-1] is None


def test_a_backward_primitive_needs_no_source_and_jit_runs_a_resampling():
    x = np.random.default_rng(0).normal(size=(2, 3, 150, 170))
    backward = tw.Backward(tw.Resampling(D(x.shape, "f64"), (300, 340), method="nearest"))
    found = np.empty_like(x)
    CPU.primitive_desc(backward).create().execute(x.repeat(2, 2).repeat(2, 3), dst=found)
    assert_same(found, 4 * x)

    def doubled(x):
        return tw.resample(x + 1, (300, 340), method="nearest") * 2

    assert_same(tw.jit(doubled)(x), (x + 1).repeat(2, 2).repeat(2, 3) * 2)


def test_equal_sizes_and_empty_batches_work():
    x = np.array([[1, np.inf, 3], [4, 5, 6]], np.float32)
    assert_same(tw.resample(x, (2, 3), method="lanczos"), x)
    assert tw.resample(x[:0], 7, antialias=True).shape == (0, 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "area"}, "unknown method 'area'"),
        ({"method": "nearest", "antialias": True}, "antialias needs a method other than nearest"),
        ({"size": (0,)}, "size must have at least one number, each from 1"),
        ({"size": (3.0,)}, "size must be a sequence of integers"),
        ({"size": (3, 3, 3)}, "size has 3 axes"),
        ({"axes": (0, 1)}, "one number for each of the axes"),
        ({"size": (3, 3), "axes": (1, -1)}, "names a dimension twice"),
        ({"axes": 2}, "axis 2 is out of range"),
        ({"src": np.ones((4, 0))}, "nothing to sample"),
    ],
)
def test_bad_options_are_named(arguments, message):
    good = {"src": np.ones((4, 6)), "size": (3,)}
    tw.resample(**good)
    with pytest.raises(tw.InvalidArguments, match=message):
        tw.resample(**good | arguments)

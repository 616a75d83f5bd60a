"""Views are index maps: they give NumPy's elements, in the kernel that uses them."""

import numpy as np
import pytest
from harness import budget
from hypothesis import given, note, settings
from hypothesis import strategies as st
from numpy_programs import view_of
from support import assert_same, fetch, peak_bytes, put, sample

import tilewise as tw

MEAN = np.float32([12, 11, 10])


def stencil(u):
    p = np.pad(u, 1)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u


def periodic(u):
    return sum(np.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1)) - 4 * u


def to_yuv(rgb):
    r, g, b = np.moveaxis(rgb, -1, 0)
    return np.stack([r + 2 * g + b, b - g, r - g], -1)


def rotary_pairs(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return np.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)


def rotary_halves(x, cos, sin):
    heads = x.reshape(len(x), -1, 20)
    low, high = np.split(heads, 2, -1)
    turned = heads * np.tile(cos, 2)[:, None] + np.concatenate([-high, low], -1) * np.tile(sin, 2)[:, None]
    return turned.reshape(x.shape) + x


def letterbox(*images):
    def one(image):
        crop = image[1:-1, 2:][:, ::-1]
        rows, columns = 24 - crop.shape[0], 30 - crop.shape[1]
        boxed = np.pad(crop, ((rows // 2, rows - rows // 2), (0, columns), (0, 0)), constant_values=14)
        return ((boxed - MEAN) / 4).transpose(2, 0, 1)

    return np.stack([one(image) for image in images])


ONE_KERNEL = {
    "stencil": (stencil, [(21, 67)]),
    "periodic": (periodic, [(21, 67)]),
    "colour": (to_yuv, [(9, 41, 3)]),
    "rotary pairs": (rotary_pairs, [(3, 7, 40), (7, 20), (7, 20)]),
    "rotary halves": (rotary_halves, [(7, 60), (7, 10), (7, 10)]),
    "pooling": (lambda x: x.reshape(3, 7, 2, 33, 2).max((2, 4)), [(3, 14, 66)]),
    "windows": (lambda x: np.lib.stride_tricks.sliding_window_view(x, 3, 1)[:, ::2].sum(-1), [(5, 71)]),
    "letterbox": (letterbox, [(20, 32, 3), (26, 11, 3), (9, 25, 3)]),
    "upsampling": (lambda x: np.repeat(np.repeat(x, 2, 0), 3, 1) + 1, [(5, 23)]),
    "flattened": (lambda x, w: (x * w[:, None]).T.ravel()[3:], [(7, 45), (7,)]),
    "any shape": (lambda x: (x + 1).reshape(45, 7), [(7, 45)]),
    "arange": (lambda x: x + np.arange(3, 93, 2, dtype=np.float32, like=x), [(7, 45)]),
    "host constant": (lambda x: x * np.arange(45, dtype=np.float32), [(7, 45)]),
    "centred": (lambda x: x - x.max(1)[:, None], [(7, 45)]),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_everyday_views_are_one_kernel(engine, name):
    function, shapes = ONE_KERNEL[name]
    arrays = [sample(shape, seed=seed) for seed, shape in enumerate(shapes)]
    fused, args = tw.fuse(function), [put(engine, array) for array in arrays]
    assert len(fused.compile(*args).kernels) == 1
    assert_same(fused(*args), function(*arrays))


@pytest.mark.parametrize("key", [np.s_[::38], np.s_[36:-1:36], np.s_[::-38]])
def test_a_diagonal_of_a_flattened_transpose_is_one_box(key):
    x, fused = sample((37, 37)), tw.fuse(lambda x: x.T.ravel()[key] + 1)
    (kernel,) = fused.compile(x).kernels
    assert kernel.plan().count("over args") == 1
    assert_same(fused(x), x.T.ravel()[key] + 1)


def test_views_make_no_temporaries():
    u, fused = sample((300, 500)), tw.fuse(lambda u: periodic(u) + stencil(u)[::-1])
    out = fused(u)
    assert peak_bytes(lambda: fused(u, out=out)) < out.nbytes / 10


@st.composite
def chains(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def pick(choices):
        return choices[rng.integers(len(choices))]

    x = first = sample(tuple(pick([1, 2, 3, 6, 8, 17, 20]) for _ in range(pick([1, 2, 2, 3]))), np.int32)
    lines = []
    while len(lines) < 5 and 0 < x.size < 3000 and 0 < x.ndim < 6:
        lines.append(view_of(pick, "x", "x", x.shape) + pick(["", "", " + 1"]))
        x = eval(lines[-1])
    lines += pick([[], [], ["x.max(-1)"], ["x - x.max(0)"]]) if x.size and x.ndim else []
    tag = "abc"[: first.ndim]
    return (
        first,
        pick([tag, tag[::-1], tag[:-1] + tag[-1].upper() + "4" + tag[-1], "A" + tag[1:] + "8a"]),
        lines,
    )


def test_random_chains_of_views_on_any_layout(engine):
    @settings(max_examples=budget(engine, 120, 10))
    @given(chains())
    def run(chain):
        x, layout, lines = chain
        note(f"{x.shape} {layout} {lines}")

        def function(x):
            for line in lines:
                x = eval(line)
            return x

        assert_same(tw.fuse(function)(put(engine, x, layout)), np.asarray(function(x)))

    run()


def test_one_trace_of_views_serves_every_shape():
    def function(x):
        return np.pad(x[1:, ::-2], 1).T.reshape(-1)[:-1] * 2, np.roll(x, 3, 0)[..., None]

    graph = tw.Graph()
    for result in function(graph.input(tw.MemoryDesc((5, 6), "f32"))):
        graph.output(result)
    compiled = graph.compile()
    for shape in [(5, 6), *((rows, 7) for rows in range(1, 40)), (2, 1), (9, 0), (0, 4)]:
        x = sample(shape)
        for found, expected in zip(compiled.execute(x), function(x), strict=True):
            assert_same(found, expected)


def test_padding_does_not_pass_through_what_comes_before_it(engine):
    total = tw.fuse(lambda x: np.pad(np.exp(x), 1).sum())(put(engine, np.zeros(3, np.float32)))
    assert fetch(total) == 3


@pytest.mark.parametrize("size", [5, 1000, 70_001])
def test_a_view_of_the_output_is_read_before_it_is_written(engine, size):
    x = sample(size)
    memory = put(engine, x)
    tw.fuse(lambda x: x + x[::-1])(memory, out=memory)
    assert_same(memory, x + x[::-1])
    memory = put(engine, x)
    tw.fuse(lambda x: np.concatenate([x[:1], x[:-1]]))(memory, out=memory)
    assert_same(memory, np.concatenate([x[:1], x[:-1]]))


@pytest.mark.parametrize(
    ("old", "new"), [("f4", "u4"), ("i2", "f2"), ("f4", "u1"), ("u1", "i4"), ("i2", "f8")]
)
def test_a_view_as_another_type_keeps_the_bits(engine, old, new):
    x = np.random.default_rng(0).integers(0, 256, (3, 176), np.uint8).view(old)
    assert fetch(tw.fuse(lambda x: x.view(np.dtype(new)))(put(engine, x))).tobytes() == x.tobytes()


def test_integer_operators_are_exact(engine):
    def function(a, b):
        return a & b, (a | 5) ^ ~b, a << (b & 7), a >> b, *divmod(a, b), a // 7, a % -3

    a, b = np.random.default_rng(0).integers(-(2**31) + 1, 2**31, (2, 133), np.int32) >> np.int32([[0], [26]])
    with np.errstate(all="ignore"):
        for found, expected in zip(
            tw.fuse(function)(put(engine, a), put(engine, b)), function(a, b), strict=True
        ):
            assert_same(found, expected)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x[4], "index 4 is out of range for axis 0"),
        (lambda x: x[0, 0, 0], "3 indices"),
        (lambda x: x[::0], "step cannot be zero"),
        (lambda x: x.reshape(5, -1), "cannot reshape"),
        (lambda x: x.transpose(0, 0), "twice"),
        (lambda x: np.broadcast_to(x, (3, 6)), "broadcast"),
        (lambda x: np.split(x, 3), "equal sections"),
        (lambda x: np.pad(x, -1), "negative"),
        (lambda x: np.squeeze(x, 0), "cannot reshape"),
    ],
)
def test_a_bad_view_names_its_cause(function, cause):
    with pytest.raises(tw.InvalidArguments, match=cause):
        tw.fuse(function)(sample((4, 6)))


@pytest.mark.parametrize("width", [128, 38])
def test_a_gpu_reads_once_what_both_halves_of_a_result_need(engine, width):
    def rotate(x, angle):
        first, second = np.split(x, 2, axis=-1)
        return x * angle + np.concatenate([-second, first], axis=-1), np.concatenate([first, second * 2], -1)

    arrays = sample((3, 91, width)), sample((91, width), seed=1)
    fused, operands = tw.fuse(rotate), [put(engine, array.copy()) for array in arrays]
    for found, expected in zip(fused(*operands), rotate(*arrays), strict=True):
        np.testing.assert_allclose(fetch(found), expected, rtol=1e-6, atol=1e-5)
    (kernel,) = fused.compile(*operands).kernels
    assert kernel.plan().count("over args") == (2 if engine.kind == "cpu" else 1)
    turn = tw.fuse(lambda x, angle: rotate(x, angle)[0])
    in_place = fetch(turn(*operands, out=operands[0]))
    np.testing.assert_allclose(in_place, rotate(*arrays)[0], rtol=1e-6, atol=1e-5)

"""Short axes, small strides and odd rows, at the sizes from which they have kernels of their own."""

import ctypes
import itertools
import mmap
import random
import re

import numpy as np
import pytest
from harness import budget
from support import assert_same, fetch, put

import tilewise as tw
from tilewise.engines.cpu import launcher
from tilewise.engines.cpu.schedule import steps
from tilewise.engines.gpu.schedule.geometry import elementwise_launches

TYPES = [np.uint8, np.int16, np.float32, np.float64]
POINTS = 270_000  # a little over what a GPU takes for large


def values(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def drawn(rng):
    """A function of an image, and that image's shape."""
    channels, columns = rng.choice([1, 1, 2, 3, 3, 4, 5, 8]), rng.choice([7, 49, 128, 333, 1021, 1024])
    rows = POINTS // columns * rng.choice([1, 1, 3]) + rng.randint(3, 9)
    every, backwards = slice(None), slice(None, None, -1)
    key = (
        rng.choice([every, every, backwards, slice(1, -1)]),
        rng.choice([every, every, backwards, slice(3, None), slice(1, None, rng.choice([2, 3, -2, 8]))]),
        rng.choice(
            [
                every,
                every,
                backwards,
                slice(None, max(channels - 1, 1)),
                slice(-1, None),
                slice(None, None, 2),
            ]
        ),
    )
    picks = [rng.randrange(8) for _ in range(rng.randint(2, 5))]
    tails = {
        "copy": lambda x: x,
        "swap": lambda x: x.swapaxes(0, 1),
        "planes": lambda x: x.transpose(2, 0, 1),
        "row bias": lambda x: x + x[:, :1],
        "channel bias": lambda x: x + x[0, 0],
        "stencil": lambda x: x[:, 1:] + x[:, :-1] if x.shape[1] > 1 else x,
        "mix": lambda x: x[..., 0] + x[..., -1],
        "list": lambda x: x[..., [pick % x.shape[2] for pick in picks]],
        "stack": lambda x: np.stack([x[..., pick % x.shape[2]] + n for n, pick in enumerate(picks)], -1),
        "pad": lambda x: np.pad(x, ((0, 0), (0, 0), (0, 1)), constant_values=9),
        "repeat": lambda x: x.repeat(2, 1),
    }
    name = rng.choice([*tails, "copy", "swap"])
    return lambda x: tails[name](x[key]), (rows, columns, channels), f"{name} of {key}, {picks}"


def check_drawn(engine, seed):
    rng = random.Random(seed)
    (function, shape, what), source = drawn(rng), rng.choice([*TYPES, np.uint8, np.int16])
    x = values(shape, source)
    expected = function(x).astype(rng.choice([source, source, rng.choice(TYPES)]))
    out = put(engine, np.full(expected.shape, 255, expected.dtype))
    tw.fuse(function)(put(engine, x), out=out)
    np.testing.assert_array_equal(fetch(out), expected, f"seed {seed}: {what} {x.dtype} {shape}")


@pytest.mark.parametrize("part", range(4))
def test_random_views_of_images(engine, part):
    for seed in range(budget(engine, 12, 30 if engine.kind == "cuda" else 4)):
        check_drawn(engine, 1000 * part + seed)


@pytest.fixture(scope="module")
def fenced():
    """Gives an array that touches a page which cannot be read, at its start or at its end."""
    size, page = 1 << 20, mmap.PAGESIZE
    raw = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.ctypes.data + start), page, 0)

    def place(array, at_end):
        inside = raw[page + (size - array.nbytes) * at_end :][: array.nbytes].view(array.dtype)
        inside[:] = array.ravel()
        return inside.reshape(array.shape)

    return place


@pytest.mark.parametrize("dtype", TYPES)
def test_nothing_is_read_past_the_elements(fenced, dtype):
    views = np.s_[:, ::-1], np.s_[::-1], np.s_[:, :2], np.s_[:, -1], np.s_[::-2, 0]
    for key, count, at_end in itertools.product(views, (64, 65, 1001), (False, True)):
        x = fenced(values((count, 3), dtype), at_end)[key]
        assert_same(tw.reorder(x, layout="ab"[: x.ndim]), x)


@pytest.mark.parametrize("dtype", TYPES)
def test_short_and_stepped_rows_are_read_within_their_elements(fenced, dtype):
    for length, at_end in itertools.product((9, 15, 39), (False, True)):
        x = fenced(values((70, length), dtype), at_end)
        for view in x[:, ::-1], x[:, ::2], x[:, ::2].T, x[::-1, ::-2].T, x[:, 2::3].T:
            assert_same(tw.reorder(view, layout="ab"), view)


def stage_of(function, *shapes):
    arrays = [np.zeros(shape, np.uint8) for shape in shapes]
    (kernel,) = tw.fuse(function).compile(*arrays, layout="abc").kernels
    return kernel


@pytest.mark.parametrize(
    ("function", "shapes", "mover"),
    [
        (lambda x: x[..., ::-1], [(99, 101, 3)], "ShuffleMover"),
        (lambda x: x[:, ::-1, :3], [(99, 101, 4)], "ShuffleMover"),
        (lambda x: x[..., [2, 0, 1]], [(99, 101, 4)], "ShuffleMover"),
        (lambda x: x[..., ::-1], [(99, 101, 11)], "ShuffleMover"),
        (lambda x: x[..., ::2], [(99, 101, 39)], "ShuffleMover"),
        (lambda x: x[..., ::2].swapaxes(1, 2), [(3, 101, 99)], "TransposeMover"),
        (lambda x: x.swapaxes(0, 1), [(199, 301, 3)], "TransposeMover"),
        (lambda x: (x[..., 0] + x[..., 2] + x[..., 1])[None], [(99, 101, 3)], "InterleaveMover"),
        (lambda x, y: x + y, [(9, 101, 49), (9, 101, 1)], "RowMover"),
    ],
)
def test_the_cpu_moves_them_in_vectors(function, shapes, mover):
    assert f"; {mover}" in stage_of(function, *shapes).source()


def test_the_cpu_weaves_planes_as_it_stores_them():
    source = stage_of(lambda *planes: np.stack(planes, -1), *[(99, 101)] * 3).source()
    assert re.findall(r"^; (\w+)", source, re.MULTILINE) == ["Compute"]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("ways", range(2, 9))
def test_pixels_of_any_size_are_woven_and_split(ways, dtype):
    planes = values((ways, 4999), dtype)
    pixels = tw.fuse(lambda x: np.stack(list(x), -1))(planes, layout="ab")
    assert_same(pixels, planes.T)
    assert_same(tw.reorder(pixels.T, layout="ab"), planes)
    mix = tw.fuse(lambda x: sum(x[:, n] * (n + 1.0) for n in range(ways)[::-1]))
    assert_same(mix(pixels, dtype="f64"), np.arange(1.0, ways + 1) @ planes)


@pytest.mark.parametrize(("ways", "dtype"), [(3, np.uint8), (6, np.int16), (4, np.float32)])
def test_woven_pixels_bypass_the_cache_from_any_address(ways, dtype, monkeypatch):
    monkeypatch.setattr(launcher, "LARGE_BYTES", 0)
    monkeypatch.setattr(steps, "_FEW_THREADS", 0)
    planes, weave = values((ways, 20_011), dtype), tw.fuse(lambda x: np.stack(list(x), -1))
    for start in (*range(18), 31, 32, 48, 63):
        raw = np.full(planes.nbytes + 192, 255, np.uint8)
        start += 64 - raw.ctypes.data % 64
        out = raw[start : start + planes.nbytes]
        assert_same(weave(planes, out=out.view(dtype).reshape(-1, ways)), planes.T)
        out[:] = 255
        assert (raw == 255).all()


@pytest.mark.parametrize(
    ("strides", "torn"), [((3000, 3, -1), False), ((3001, -3, 1), True), ((4004, 4, 1), False)]
)
def test_a_gpu_reads_them_in_whole_pieces(strides, torn):
    shape = 512, 999 if torn else 1000 - 8, 3
    (stage,) = tw.Reorder(tw.MemoryDesc(shape, "u8", strides=strides), tw.MemoryDesc(shape, "u8")).plan.stages
    kernel = next(iter(elementwise_launches(stage, [0, 0])))
    assert (kernel.lanes, kernel.ways, len(kernel.bundles), bool(kernel.torn)) == (16, 3, 2, torn)


def test_channels_are_assigned_in_place(forced):
    @tw.jit
    def swap(image):
        image[..., 0], image[..., 2] = image[..., 2].copy(), image[..., 0] + 1

    found = values((333, 301, 3), np.uint8)
    expected = found.copy()
    swap(found), swap.__wrapped__(expected)
    assert_same(found, expected)
    turn = tw.fuse(lambda x: np.stack([x[..., 1], x[..., 2], x[..., 0]], -1))
    assert_same(turn(found, out=found), np.roll(expected, -1, -1))


@pytest.mark.parametrize(("channels", "dtype", "block"), [(3, "f32", 16), (1, "u8", 4), (4, "bf16", 8)])
def test_a_few_channels_and_their_padding_are_written_together(engine, channels, dtype, block):
    x = values((2, channels, 367, 369), np.float32)
    desc = tw.MemoryDesc(x.shape, dtype, f"nChw{block}c")
    out = tw.reorder(put(engine, np.full(desc.padded_shape, 7, np.uint8)), dtype=dtype, layout=desc.layout)
    blocked = engine.create_memory(desc, out.as_bytes() if engine.kind == "cuda" else out.handle)
    tw.eltwise("linear", tw.reorder(put(engine, x), out=blocked), 1, 1, out=blocked)
    assert_same(fetch(out).astype(np.float32), np.pad(x + 1, ((0, 0), (0, block - channels), (0, 0), (0, 0))))
    assert len(tw.Reorder(tw.MemoryDesc(x.shape, "f32"), desc).plan.stages[0].map_tasks) == 1


@pytest.mark.parametrize(("ways", "dtype"), [(3, "u8"), (4, "u8"), (6, "f16"), (8, "u4"), (2, "f32")])
@pytest.mark.parametrize("rows", [512, 301])
def test_transposes_of_pixels(engine, ways, dtype, rows):
    x = values((rows, 816 - rows, ways), np.uint8) % 16
    source = tw.reorder(put(engine, x), dtype="u8" if dtype == "u4" else dtype)
    assert_same(tw.reorder(tw.reorder(source, dtype=dtype, layout="bac"), dtype="u8"), x)


@pytest.mark.parametrize(
    "key", [np.s_[:, ::-1], np.s_[:, 1::-1], np.s_[::-1, :3], np.s_[:, 2::-1], np.s_[:, 1:]]
)
def test_groups_of_half_bytes(fenced, key):
    for count in (64, 1001):
        packed = fenced(values((count, 2), np.uint8) * np.uint8(7), True)
        halves = np.stack([packed & 15, packed >> 4], -1).reshape(-1, 4)
        assert_same(tw.fuse(lambda x: x.view("u4")[key])(packed, dtype="u8"), halves[key])


@pytest.mark.parametrize("step", [1, 2, 3])
def test_wide_pixels_are_woven_from_single_half_bytes(engine, step):
    x = values((POINTS, step), np.uint8) % 16
    packed = tw.reorder(x, out=engine.create_memory(tw.MemoryDesc(x.shape, "u4")))
    weave = tw.fuse(lambda x: np.stack([x[:, 0].astype(np.float64) + n for n in range(6)], -1))
    assert_same(fetch(weave(packed)), x[:, :1] + np.arange(6.0))


@pytest.mark.parametrize("shape", [(36, 100, 1), (36, 1, 3), (1, 100, 3)])
def test_half_bytes_are_broadcast_over_pixels(engine, shape):
    x, image = values(shape, np.uint8) % 16, values((36, 101, 3), np.float32)
    packed = tw.reorder(put(engine, x), dtype="u4", layout="cab")
    assert_same(tw.fuse(lambda x, y: x + y[:, :100])(packed, put(engine, image)), x + image[:, :100])

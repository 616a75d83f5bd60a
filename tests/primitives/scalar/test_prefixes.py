"""Every implementation of a random scan or rolling window agrees with the oracle, and has the same bits."""

import contextlib
import operator
from unittest import mock

import numpy as np
import oracle
import pytest
import row_oracle
import scan_oracle
from forcing import short_pieces
from harness import Arena, Tensor, assert_all, assert_same, budget, dense, implementations, preferring
from strategies import for_random, shapes
from support import fetch, put
from test_reductions import Draw

import tilewise as tw
from tilewise.engines.cpu import launcher
from tilewise.engines.cpu.schedule import scans, tiling
from tilewise.engines.cpu.target import Target

CPU = tw.engine("cpu")
RANKS = (1, 1, 2, 2, 2, 2, 3, 3, 4, 5)


def spiked(random, codes, dtype):
    """The same codes, with runs of NaN and a few values that would spoil a running total."""
    if dtype not in ("f64", "f32", "bf16", "f16") or random.random() < 0.3:
        return codes
    rng, values = np.random.default_rng(random.getrandbits(32)), oracle.decode(codes, dtype)
    huge = {"f64": 1e140, "f16": 6e4}.get(dtype, 1e30)
    spikes = rng.choice([np.inf, -np.inf, huge, -huge, huge / 999, 0.0, -0.0], codes.shape)
    values = values + random.choice((0, 0, 1e4, 1e12 if dtype == "f64" else 0))
    values = np.where(rng.random(codes.shape) < random.choice((0, 0.002, 0.03)), spikes, values)
    values = np.where(rng.random(codes.shape) < random.choice((0, 0.01, 0.3, 0.95)), np.nan, values)
    return oracle.encode(oracle.convert(values, dtype), dtype)


class ScanDraw(Draw):
    def __init__(self, random, types=None, names=None, most=5000):
        super().__init__(random, types, names)
        self.shape = shapes(random, most, RANKS)
        self.axis = random.randrange(-len(self.shape), len(self.shape))
        self.only_reference = False
        self.windows = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 32, 33, 64, 100)

    def along_axis(self, function, values):
        found = function(np.moveaxis(values, self.axis, -1))
        return [np.moveaxis(np.broadcast_to(each, found[0].shape), -1, self.axis) for each in found]

    def operands(self, name, natural, fence):
        """A source and a destination, which may lie on it."""
        src = self.tensor(self.shape, self.dtype, name)
        dst = self.dst(self.shape, natural, src)
        if not fence and self.random.random() < 0.2:
            if dst.dtype == src.dtype:
                src = Tensor(dst.desc, dst.padded, codes=src.codes)
            src.over, src.skew = dst, self.random.choice((0, 0, 0, -8, 8))
        return src, dst

    def scan(self, engine, fence=None):
        name, reverse = self.random.choice(self.names or scan_oracle.SCANS), self.random.random() < 0.35
        natural = row_oracle.result_type(name, self.dtype)
        src, dst = self.operands(name, natural, fence)
        assert tw.Scan(name, src.desc, self.axis).dst.dtype == natural
        arena, step = Arena([src], dst, fence), -1 if reverse else 1
        real = "f64" if "f64" in (src.dtype, dst.dtype) else "f32"
        (exact,) = self.along_axis(
            lambda x: [scan_oracle.scanned(name, x[..., ::step], real)[..., ::step]], arena.values(src)
        )
        if oracle.is_integer(exact):
            exact = oracle.convert(exact, "u64" if self.dtype == "u64" else "s64")
        expected = oracle.convert(exact, dst.dtype)
        op = tw.Scan(name, src.desc, self.axis, dst.desc, reverse=reverse)
        descs = list(engine.primitive_descs(op))
        with self.conditions:
            results = [
                (arena.run(pd), arena.describe(pd)) for pd in descs[-1 if self.only_reference else 0 :]
            ]
        assert results, tw.explain(op, engine)
        for codes, context in results:
            found = oracle.decode(codes, dst.dtype)
            assert_same(found, expected, context, signed_zeros=dst.dtype != "f4_e2m1")
            if oracle.bits_of(dst.dtype) >= 32:  # so NaN has one payload
                assert_same(codes, results[0][0], context)

    def rolling(self, engine, fence=None):
        random, length = self.random, self.shape[self.axis]
        name = random.choice(self.names or scan_oracle.WINDOWS)
        window = random.choice(
            (*self.windows, *[random.randint(1, length + 2)] * 6, max(length, 1), 2**31 - 1)
        )
        min_count = random.choice((None, 0, 1, 1, random.randint(0, min(window, length))))
        ddof = random.choice((0, 0, 1, 2, 0.5)) if name in ("var", "std") else 0
        is_float = self.dtype in oracle.FLOATS
        src, dst = self.operands(
            "var", row_oracle.result_type("mean", self.dtype) if is_float else "f64", fence
        )
        src.codes = spiked(random, src.codes, self.dtype)
        arena = Arena([src], dst, fence)
        real = "f32" if is_float and "f64" not in (src.dtype, dst.dtype) else "f64"
        least = window if min_count is None else min_count
        exact, error = self.along_axis(
            lambda x: scan_oracle.rolled(name, x, window, least, ddof, real), arena.values(src)
        )

        def call(src, dst):
            tw.rolling(name, src, window, self.axis, min_count=min_count, ddof=ddof, out=dst)

        problem = f"{name} of {window} on axis {self.axis}, {min_count=}, {ddof=}: {src.desc} to {dst.desc}"
        plain = Arena([dense(self.shape, src.dtype, codes=arena.codes(src))], dense(self.shape, dst.dtype))
        with preferring(CPU, "reference"):
            bits = plain.call(CPU, call, problem)
        with self.conditions:
            for suffix in ["reference"] if self.only_reference else implementations(engine, random):
                with preferring(engine, suffix):
                    codes = arena.call(engine, call, context := f"{suffix} {problem}")
                found = oracle.decode(codes, dst.dtype)
                assert_all(
                    row_oracle.within(found, exact, error, dst.dtype), context, found=found, exact=exact
                )
                if name in ("min", "max") and dst.dtype != "f4_e2m1":
                    assert_same(found, oracle.convert(exact, dst.dtype), context, signed_zeros=True)
                is_narrow_nan = (found != found) & (oracle.bits_of(dst.dtype) < 32)
                assert_all((codes == bits) | is_narrow_nan, context, found=codes, plain=bits)

    def any(self, engine, fence=None):
        self.random.choice((self.scan, self.rolling))(engine, fence)


@pytest.mark.parametrize("kind", ["scan", "rolling"])
def test_any_axis_layout_and_type(engine, kind):
    for_random(budget(engine, 4, 1), lambda random: getattr(ScanDraw(random), kind)(engine), kind)


@pytest.mark.parametrize(
    ("kind", "name"),
    [*(("scan", name) for name in scan_oracle.SCANS), *(("rolling", name) for name in scan_oracle.WINDOWS)],
)
def test_each_name_whole_and_in_pieces(kind, name):
    """The reference compiles nothing, so it can take many more cases."""

    def check(random):
        draw = ScanDraw(random, names=[name], most=700)
        draw.only_reference = True
        if random.random() < 0.5:
            draw.conditions = short_pieces(CPU, random.choice((4, 16)))
        getattr(draw, kind)(CPU)

    for_random(budget(CPU, 6), check, name)


@pytest.mark.parametrize("fence", ["before", "after"])
def test_no_page_beside_a_tensor_is_touched(fence):
    def check(random):
        ScanDraw(random, ["f32", "f32", "bf16", "u4"], ["sum"]).any(CPU, fence)

    for_random(budget(CPU, 2), check, fence)


@pytest.mark.parametrize("kind", ["scan", "rolling"])
def test_cutting_blocks_into_pieces_changes_no_bit(quick_engine, kind):
    def check(random):
        draw = ScanDraw(
            random, ["f32", "f32", "f64", "s64"], ["sum", "max", "prod" if kind == "scan" else "var"]
        )
        draw.axis = int(np.argmax(draw.shape))
        draw.conditions, draw.windows = (
            short_pieces(quick_engine, random.choice((4, 16, 32))),
            (17, 33, 64, 100),
        )
        getattr(draw, kind)(
            quick_engine, random.choice((None, "before", "after")) if quick_engine is CPU else None
        )

    for_random(budget(quick_engine, 1, 1), check, kind)


@contextlib.contextmanager
def as_if_large(random):
    """Make small tensors take many tiles, several threads, prefetches and streaming stores."""
    tw.set_num_threads(random.randint(2, 5))
    try:
        with (
            mock.patch.object(launcher, "LARGE_BYTES", 1),
            mock.patch.object(scans, "_TILE_ELEMENTS", random.choice((64, 1024))),
            mock.patch.object(scans, "element_work", lambda program: 200 * tiling.element_work(program)),
            mock.patch.object(Target, "has_fast_streaming_stores", random.random() < 0.75),
        ):
            yield
    finally:
        tw.set_num_threads(None)


def test_threads_and_streaming_stores_change_no_bit():
    def check(random):
        draw = ScanDraw(random, ["f32"], ["sum"], 20_000)
        if random.random() < 0.5:
            draw.shape, draw.axis = (random.randint(2, 9), random.randint(512, 2100)), random.randint(0, 1)
        draw.conditions = as_if_large(random)
        draw.any(CPU, random.choice((None, "after")))

    for_random(budget(CPU, 3), check, "large")


def test_a_long_prefix_has_the_bits_of_a_reduction_and_never_falls(quick_engine):
    rng = np.random.default_rng(0)
    x = (rng.random(300_001) ** 40).astype(np.float32)
    found = fetch(tw.scan("sum", put(quick_engine, x)))
    assert (np.diff(found) >= 0).all()
    assert_same(found, scan_oracle.prefixes_in_pairs(np.add, x))
    for count in (1, 7, 4097, 1 << 18, len(x)):
        with preferring(CPU, "reference"):
            total = tw.reduce("sum", x[:count])
        assert found[count - 1] == total == row_oracle.in_pairs(operator.add, x[:count])


@pytest.mark.parametrize(("shape", "window"), [((50_000,), 20_001), ((900, 70), 300)])
def test_windows_that_the_engine_itself_cuts(quick_engine, shape, window):
    x = np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32)
    totals = x.cumsum(0)
    totals[window:] -= totals[:-window].copy()
    assert_same(fetch(tw.rolling("sum", put(quick_engine, x), window, 0, min_count=1)), totals)


def test_each_integer_prefix_saturates_by_itself():
    top = 2**63 - 1
    with preferring(CPU, "reference"):
        assert tw.scan("sum", np.int64([top, 5, -7, -top, -top, -9, 20])).tolist() == [
            top, top, top - 2, -2, -top - 1, -top - 1, 9 - top
        ]  # fmt: skip
        assert tw.scan("prod", np.int64([2**62, 4, -1, 0, 3])).tolist() == [2**62, top, -top - 1, 0, 0]
        assert tw.scan("sum", np.int8([100, 100, -90]), dtype="s8").tolist() == [100, 127, 110]


@pytest.mark.parametrize("name", scan_oracle.WINDOWS)
def test_a_spike_changes_no_bit_of_the_other_windows(name):
    x = np.random.default_rng(0).normal(1e6, 1, (5, 200))
    spoilt = x.copy()
    spoilt[:, 61] = np.nan, np.inf, -np.inf, 1e308, -1e200
    with preferring(CPU, "reference"):
        for window in (2, 7, 61, 62):
            clean, found = (tw.rolling(name, each, window, min_count=1) for each in (x, spoilt))
            outside = np.r_[:61, 61 + window : 200]
            assert found[:, outside].tobytes() == clean[:, outside].tobytes()
            assert np.isfinite(found[0]).all()


@pytest.mark.parametrize("window", [2, 3, 50, 1000])
def test_a_variance_keeps_its_bound_when_it_is_shifted_by_an_outlier(window):
    """That is the worst case, in which the sums of squares are `window` times the result."""
    rng = np.random.default_rng(window)
    x = rng.normal(0, 1, (3, 3 * window)) + np.array([[0], [1e9], [-1e15]])
    x[:, :: window + 1] += rng.uniform(1e5, 1e6, (3, 1))
    exact, error = scan_oracle.rolled("var", x, window, 1, 0, "f64")
    with preferring(CPU, "reference"):
        assert_all(abs(tw.rolling("var", x, window, min_count=1) - exact) <= error, window)
        assert not tw.rolling("var", np.full(3 * window, 1e308 / 3), window, min_count=1).any()
        assert tw.rolling("std", np.array([1e200, -1e200, 1, 3]), 2).tolist()[1:] == [np.inf, np.inf, 1]

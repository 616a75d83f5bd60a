"""Every implementation of a random reduction agrees with the oracle, and gives the bits of the plainest."""

import contextlib
import math
import operator
from unittest import mock

import numpy as np
import oracle
import pytest
import row_oracle
from harness import Arena, assert_all, budget, dense
from strategies import COMMON_TYPES, for_random, shapes, tensors

import tilewise as tw
from tilewise.engines.cpu import launcher
from tilewise.engines.cpu.kernels.folds.writer import LONG_RUN
from tilewise.engines.cpu.schedule import batches, tiling
from tilewise.engines.cpu.target import Target
from tilewise.primitives.planning import rows

CPU = tw.engine("cpu")


def row_codes(random, shape, dtype, name=""):
    """Mostly numbers whose sums stay finite, as a single NaN would hide the rest of its row."""
    rng, kind = np.random.default_rng(random.getrandbits(32)), random.random()
    if dtype not in oracle.FLOATS and kind < 0.4 and name not in ("var", "std"):
        top = 2 if dtype == "bool" else 1 << oracle.bits_of(dtype)
        return rng.integers(0, top, shape, oracle.code_type(dtype))
    values = rng.normal(0, 3, shape) + random.choice((0, 0, 0, 100, -20))
    if name == "prod":
        values = np.exp(values % 0.02 - 0.01) * np.sign(values) * (1 + (rng.random(shape) < 0.003))
    if name in ("any", "all") or kind > 0.9:
        values = np.where(rng.random(shape) < random.choice((0.002, 0.5, 0.998)), 0, np.round(values))
    if 0.7 < kind < 0.95:
        values = np.where(
            rng.random(shape) < 0.004, rng.choice([np.nan, np.inf, -np.inf, -0.0], shape), values
        )
    return oracle.encode(oracle.convert(np.asarray(values, float), dtype), dtype)


def some_axes(random, rank):
    if rank and random.random() < 0.6:
        return random.randrange(-rank, rank)
    return random.choice((None, *[tuple(random.sample(range(rank), random.randint(0, rank)))] * 2))


def some_block(random, shape):
    sizes = [random.choice((1, 1, -1, 2, 3, 7, 16, 32, 32, 48, 128)) for _ in shape]
    return tuple(sizes[random.choice((0, random.randint(0, len(shape)))) :])


def roundoff(*dtypes):
    return 2.0 ** (-53 if "f64" in dtypes else -24)


class Draw:
    def __init__(self, random, types=None, names=row_oracle.NAMES, most=6000, order=()):
        self.random, self.names, self.order = random, names, order
        self.axes, self.plain = some_axes, 0.3  # the share of row-major tensors
        self.conditions = contextlib.nullcontext()  # under which all but the plainest run
        self.types = types or random.choice((COMMON_TYPES, oracle.TYPES))
        self.shape, self.dtype = shapes(random, most), random.choice(self.types)

    def tensor(self, shape, dtype, name=""):
        plain = self.random.random() < self.plain
        tensor = dense(shape, dtype) if plain else tensors(self.random, shape, dtype, writable=name is None)
        tensor.codes = None if name is None else row_codes(self.random, shape, dtype, name)
        return tensor

    def dst(self, shape, natural, src=None):
        dtype = natural if self.random.random() < 0.8 else self.random.choice(self.types)
        if src is not None and self.random.random() < 0.5:
            return dense(shape, dtype, src.desc.layout)
        return self.tensor(shape, dtype, None)

    def check(self, engine, fence, make, inputs, dst, expected, everywhere=False):
        """`make` gives the operation from descriptors, and `expected` the oracle's answer from values."""
        arena = Arena(inputs, dst, fence)
        exact, error = expected(*map(arena.values, inputs))
        plain = (
            [dense(t.desc.shape, t.dtype, codes=arena.codes(t)) for t in inputs],
            dense(dst.desc.shape, dst.dtype),
        )
        model = make(*(t.desc for t in (*plain[0], plain[1])))
        bits = Arena(*plain).run((CPU if everywhere else engine).primitive_desc(model))
        with self.conditions:
            results = arena.results(engine, make(*(t.desc for t in (*inputs, dst))))
        for codes, context in results:
            found = oracle.decode(codes, dst.dtype)
            assert_all(row_oracle.within(found, exact, error, dst.dtype), context, found=found, exact=exact)
            fused = "reference" in context and not everywhere  # NumPy has no fused multiply-add
            assert_all((codes == bits) | (found != found) | fused, context, found=codes, plain=bits)
        return arena.values(inputs[0]), oracle.decode(bits, dst.dtype)

    def reduction(self, engine, fence=None):
        random, shape, name = self.random, self.shape, self.random.choice(self.names)
        options = {"axis": self.axes(random, len(shape)), "keepdims": random.random() < 0.3}
        options = {"block": some_block(random, shape)} if random.random() < 0.3 else options
        sizes = row_oracle.block_of(shape, options.get("axis"), options.get("block"))
        ddof = random.choice((0, 1)) * (name in ("var", "std"))
        if name in row_oracle.NEED_ELEMENTS and (0, None) in zip(shape, sizes, strict=True):
            with pytest.raises(tw.InvalidArguments, match=f"an empty {name}"):
                tw.Reduction(name, tw.MemoryDesc(shape, self.dtype), **options)
            return
        src, counts = self.tensor(shape, self.dtype, name), row_oracle.blocks(shape, sizes)[0]
        left = tuple(
            n for n, size in zip(counts, sizes, strict=True) if size or options.get("keepdims", True)
        )
        natural = row_oracle.result_type(name, self.dtype)
        assert tw.Reduction(name, src.desc, **options).dst.dtype == natural
        dst = self.dst(left, natural)
        unit = roundoff(self.dtype, dst.dtype)

        def expected(values):
            exact, error = row_oracle.each_row(
                lambda row: row_oracle.reduced(name, row, unit, ddof), values, sizes
            )
            exact = exact.astype(float) if natural in oracle.FLOATS else exact
            if name in ("sum", "prod", "absmax") and natural not in oracle.FLOATS:
                exact = oracle.convert(exact, "u64" if self.dtype == "u64" else "s64")
            return exact.reshape(left), error.astype(float).reshape(left)

        def make(src, dst):
            return tw.Reduction(name, src, dst=dst, ddof=ddof, **options)

        same = name in row_oracle.ON_EVERY_ENGINE and (name != "var" or engine is not CPU)
        values, found = self.check(engine, fence, make, [src], dst, expected, same)
        if name == "sum" and self.dtype in oracle.FLOATS and math.prod(shape):
            values = values.astype("f8" if unit < 1e-10 else "f4")
            sums, _ = row_oracle.each_row(
                lambda row: (row_oracle.in_pairs(operator.add, row, *self.order), 0), values, sizes
            )
            sums = sums.astype(float).reshape(left)
            assert_all(
                row_oracle.within(found, sums, 0, dst.dtype),
                make(src.desc, dst.desc),
                found=found,
                pairs=sums,
            )

    def _over_rows(self):
        axis = self.axes(self.random, len(self.shape))
        axes = tuple(dim for dim, size in enumerate(row_oracle.block_of(self.shape, axis)) if size is None)
        src = self.tensor(self.shape, self.dtype, "var")
        return (
            axis,
            axes,
            src,
            self.dst(self.shape, self.dtype if self.dtype in oracle.FLOATS else "f32", src),
        )

    def softmax(self, engine, fence=None):
        (axis, axes, src, dst), log = self._over_rows(), self.random.random() < 0.3

        def expected(values):
            return row_oracle.softmax(values, axes, log, roundoff(self.dtype, dst.dtype))

        self.check(engine, fence, lambda src, dst: tw.Softmax(src, axis, dst, log=log), [src], dst, expected)

    def normalization(self, engine, fence=None):
        (axis, axes, src, dst), random = self._over_rows(), self.random
        name, own = random.choice(("layer_norm", "rms_norm")), tuple(self.shape[dim] for dim in axes)
        terms = [
            self.tensor(own, random.choice((self.dtype, "f32")), "var") for _ in range(random.randint(0, 2))
        ]
        spread = [n if dim in axes else 1 for dim, n in enumerate(self.shape)]

        def expected(values, *given):
            given = (term.astype(float).reshape(spread) for term in given)
            short = self.dtype in oracle.FLOATS and max(map(oracle.bits_of, (self.dtype, dst.dtype))) <= 16
            return row_oracle.normalized(
                name, values, axes, 2**-10, roundoff(self.dtype, dst.dtype), *given, short=short
            )

        def make(*descs):
            return tw.Normalization(name, *descs[:-1], dst=descs[-1], axis=axis, eps=2**-10)

        self.check(engine, fence, make, [src, *terms], dst, expected)

    def any(self, engine, fence=None):
        self.random.choice((self.reduction, self.reduction, self.softmax, self.normalization))(engine, fence)


@pytest.mark.parametrize("name", row_oracle.NAMES)
def test_any_axes_blocks_layouts_and_types(engine, name):
    for_random(budget(engine, 4, 1), lambda random: Draw(random, names=[name]).reduction(engine), name)


@pytest.mark.parametrize("kind", ["softmax", "normalization"])
def test_softmax_and_norms_in_any_layouts_and_types(engine, kind):
    for_random(budget(engine, 8, 1), lambda random: getattr(Draw(random), kind)(engine), kind)


def test_long_rows_of_narrow_types():
    """On the CPU, those are dealt into their even and their odd elements."""

    def check(random):
        draw = Draw(random, ["bf16", "bf16", "f16", "u8", "s4", "f32"], ["sum", "var", "argmax", "absmax"])
        draw.shape = random.randint(1, 5), random.choice((64, 256, random.randint(40, 2200)))
        draw.axes, draw.plain = lambda random, rank: -1, 0.9
        draw.any(CPU, random.choice((None, "after")))

    for_random(budget(CPU, 12), check, "narrow")


def test_a_sum_has_the_same_bits_in_any_layout(engine):
    for_random(budget(engine, 30, 4), lambda random: Draw(random, ["f32"], ["sum"], 40_000).reduction(engine))


@pytest.mark.parametrize("fence", ["before", "after"])
def test_no_page_beside_a_tensor_is_touched(fence):
    for_random(budget(CPU, 14), lambda random: Draw(random, ["f32", "bf16", "u4"]).any(CPU, fence), fence)


def test_splitting_rows_changes_no_bit(engine, monkeypatch):
    """Small tensors take the paths of large ones. Nesting changes the order, so the oracle is told."""
    own = engine.piece_length
    monkeypatch.setattr(rows, "NESTING_THRESHOLD", 600)
    monkeypatch.setattr(rows, "MIN_INNER_ELEMENTS", 24)

    def check(random):
        def piece_length(program, found):
            return length if found.length > length else own(program, found)

        length = random.choice((4, 16, 32))
        draw = Draw(random, ["f32"], ["sum", "sum", "var", "argmax", "logsumexp"], order=(600, 24))
        draw.conditions = mock.patch.object(engine, "piece_length", piece_length)
        draw.any(engine)

    for_random(budget(engine, 14, 3), check, "split")


def test_threads_and_streaming_stores_change_no_bit(monkeypatch):
    monkeypatch.setattr(launcher, "LARGE_BYTES", 1)
    monkeypatch.setattr(batches, "element_work", lambda program: 200 * tiling.element_work(program))

    def check(random):
        tw.set_num_threads(random.randint(1, 5))
        monkeypatch.setattr(Target, "has_fast_streaming_stores", random.random() < 0.75)
        draw = Draw(random, ["f32", "f32", "bf16"], ["sum", "var"], 30_000)
        if random.random() < 0.5:
            lengths = 1024, 2048, random.randint(1024, LONG_RUN), LONG_RUN + random.randint(0, 1000)
            draw.shape = random.randint(2, 9), random.choice(lengths)
        draw.any(CPU, random.choice((None, "after")))

    try:
        for_random(budget(CPU, 14), check, "large")
    finally:
        tw.set_num_threads(None)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("length", [197, LONG_RUN - 1, LONG_RUN + 5])
def test_large_rows_are_stored_whole_at_any_alignment(monkeypatch, length, dtype):
    x = np.random.default_rng(length).normal(size=(19, length)).astype(dtype)
    expected = tw.softmax(x)
    monkeypatch.setattr(launcher, "LARGE_BYTES", 1)
    monkeypatch.setattr(Target, "has_fast_streaming_stores", True)
    softmax = tw.fuse(lambda x: tw.softmax(x))  # A new function has no plans from before.
    for start in range(1, 33):
        buffer = np.full(x.size + 64, -1, dtype)
        softmax(x, out=buffer[start : start + x.size].reshape(x.shape))
        np.testing.assert_array_equal(
            buffer, np.pad(expected.ravel(), (start, 64 - start), constant_values=-1)
        )

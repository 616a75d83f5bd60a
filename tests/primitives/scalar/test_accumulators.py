"""Every implementation and every strategy of a random scatter agrees with the oracle, in the same bits."""

import contextlib
import math
from unittest import mock

import numpy as np
import oracle
import pytest
import row_oracle
import scan_oracle
from forcing import STRATEGIES, as_if_terms, strategy
from harness import Arena, Tensor, assert_all, assert_same, budget, dense, implementations, preferring
from strategies import COMMON_TYPES, codes, for_random, shapes, tensors
from support import fetch, put
from test_reductions import row_codes

import tilewise as tw
from tilewise.engines.cpu import launcher
from tilewise.engines.cpu.schedule import scatters as schedule
from tilewise.engines.cpu.schedule import tiling
from tilewise.primitives.scalar.accumulators import FixedPoint

CPU = tw.engine("cpu")


class ScatterDraw:
    def __init__(self, random, name, types=None, fence=None, most=1500):
        self.random, self.name, self.fence = random, name, fence
        self.types = types or random.choice((COMMON_TYPES, oracle.TYPES))
        shape = shapes(random, most, (1, 1, 1, 2, 2, 2, 3, 3, 4))
        self.axis = random.randrange(-len(shape), len(shape))
        before, (extent, *after) = shape[: self.axis], shape[self.axis :]
        room = max(3 * most // max(math.prod((*before, *after)), 1), 1)
        index_shape = shapes(random, room, (0, 1, 1, 1, 1, 2, 2, 3)) if extent else (0,)
        self.count = math.prod(index_shape)
        self.dst = tensors(random, shape, random.choice(self.types), writable=True)
        self.dst.codes = self._codes(shape, self.dst.dtype)
        self.indices = self._indices(index_shape, extent)
        self.src = self._src((*before, *index_shape, *after))
        self.inputs = [term for term in (self.indices, self.src) if isinstance(term, Tensor)]
        if self.inputs and not fence and random.random() < 0.15:
            overlapping = random.choice(self.inputs)
            overlapping.over, overlapping.skew = self.dst, random.choice((0, 0, 8, -8))

    def _codes(self, shape, dtype):
        draw = codes if self.random.random() < 0.4 else row_codes
        return np.asarray(draw(self.random, shape, dtype))

    def _indices(self, shape, extent):
        random = self.random
        if not shape and random.random() < 0.5:
            return random.randrange(-extent, extent)
        dtype = random.choice(("s64", "s32", random.choice(oracle.INTEGERS)))
        low, high = oracle.limits(dtype)
        rng = np.random.default_rng(random.getrandbits(32))
        pool = rng.integers(
            max(low, -extent), min(high + 1, max(extent, 1)), random.choice((1, 5, 9999, 9999))
        )
        indices = tensors(random, shape, dtype)
        indices.codes = oracle.encode(np.asarray(rng.choice(pool, shape)).astype(object), dtype)
        return indices

    def _src(self, shape):
        random = self.random
        if random.random() < 0.12:
            return random.choice((1, -3, 70_000, 0.1, -1.25, math.inf, math.nan, True))
        if random.random() < 0.25:
            shape = tuple(random.choice((1, n)) for n in shape[random.randint(0, len(shape)) :])
        src = tensors(random, shape, self.dst.dtype if random.random() < 0.6 else random.choice(self.types))
        src.codes = self._codes(shape, src.dtype)
        return src

    def _expected(self, old, indices, src, count):
        """The exact value and the bound of each element that is named, and the positions of those."""
        dtype = self.dst.dtype
        is_wide = "f64" in (dtype, getattr(self.src, "dtype", "")) or dtype in ("s32", "u32", "s64", "u64")
        real = "f64" if is_wide else "f32"
        in_floats = self.name == "sum" and not (oracle.is_integer(old) and oracle.is_integer(src))
        if in_floats:
            old, src = oracle.convert(old, real), oracle.convert(src, real)
        elif self.name != "sum":
            src = oracle.convert(src, dtype)
        terms = scan_oracle.terms_by_target(old.shape, indices, src, self.axis)
        olds, bits = old.ravel()[list(terms)], scan_oracle.fixed_point_bits(real, count)
        pairs = list(zip(olds.tolist(), terms.values(), strict=True))
        if in_floats:
            sums = [scan_oracle.scattered_sum(x, more, real, bits) for x, more in pairs]
            return *np.array(sums, float).reshape(-1, 2).T, list(terms)
        combine = {"set": lambda xs: xs[-1], "sum": sum}.get(self.name)
        combine = combine or (lambda xs: scan_oracle.extreme(self.name, xs))
        return np.array([combine([x, *more]) for x, more in pairs], old.dtype), 0, list(terms)

    def check(self, engine, conditions, suffixes=None, count=None):
        """Run under some conditions. With `count`, a sum has the accumulators of so many indices."""
        arena, dtype = Arena(self.inputs, self.dst, self.fence), self.dst.dtype
        indices, src = (
            arena.values(term) if isinstance(term, Tensor) else oracle.number(term)
            for term in (self.indices, self.src)
        )
        indices = indices.astype(int)
        exact, error, named = self._expected(arena.values(self.dst), indices, src, count or self.count)
        kept = arena.codes(self.dst).ravel()
        top = 1 if dtype == "bool" else None  # An input on a bool may have left other bytes than 0 and 1.
        is_move = self.name == "set" and getattr(self.src, "dtype", "") == dtype
        if is_move:
            terms = scan_oracle.terms_by_target(
                self.dst.desc.shape, indices, arena.codes(self.src), self.axis
            )
            kept[named] = [each[-1] for each in terms.values()]
        is_known = np.isin(np.arange(kept.size), [] if is_move else named, invert=True)

        def call(*inputs, dst):
            given = dict(zip(self.inputs, inputs, strict=True))
            operands = (given.get(term, term) for term in (self.indices, self.src))
            assert tw.scatter(self.name, dst, *operands, self.axis) is dst

        operands = [getattr(term, "desc", term) for term in (self.dst, self.indices, self.src)]
        problem = f"{self.name} on axis {self.axis} of {operands}"
        plain = [dense(t.desc.shape, t.dtype, codes=arena.codes(t)) for t in (*self.inputs, self.dst)]
        with as_if_terms(count or self.count):
            with preferring(CPU, "reference"):
                bits = Arena(plain[:-1], plain[-1]).call(CPU, call, problem).ravel()
            with conditions:
                for suffix in suffixes or implementations(engine, self.random):
                    with preferring(engine, suffix):
                        written = arena.call(engine, call, context := f"{suffix} {problem}").ravel()
                    found = oracle.decode(written, dtype)
                    is_kept = written.clip(0, top) == kept.clip(0, top)
                    assert_all(is_kept | ~is_known, context, found=written, expected=kept)
                    right = row_oracle.within(found[named], exact, error, dtype)
                    assert_all(right, context, found=found[named], exact=exact, error=error)
                    if self.name in ("min", "max") and dtype != "f4_e2m1":
                        assert_same(found[named], exact, context, signed_zeros=True)
                    is_narrow_nan = (found != found) & (oracle.bits_of(dtype) < 32)
                    is_plain = written.clip(0, top) == bits.clip(0, top)
                    assert_all(is_plain | is_narrow_nan, context, found=written, plain=bits)


@pytest.mark.parametrize("names", ["set", "sum", "min max"])
def test_any_axis_layouts_and_types(engine, names):
    def check(random):
        draw = ScatterDraw(random, random.choice(names.split()))
        draw.check(engine, strategy(random.choice(list(STRATEGIES))))

    for_random(budget(engine, 2, 1), check, names)


@pytest.mark.parametrize("way", STRATEGIES)
def test_each_strategy_and_each_form_of_accumulator(way):
    """The reference compiles nothing, so it can take many more cases."""

    def check(random):
        draw = ScatterDraw(random, random.choice(("sum", *scan_oracle.SCATTERS)), most=300)
        draw.check(CPU, strategy(way), ["reference"], count=random.choice((None, 1 << 30)))

    for_random(budget(CPU, 20), check, way)


@contextlib.contextmanager
def as_if_large(random):
    """Make small scatters take many tiles, several threads and prefetches."""
    tw.set_num_threads(random.randint(2, 5))
    try:
        with (
            strategy(random.choice(list(STRATEGIES))),
            mock.patch.object(launcher, "LARGE_BYTES", 1),
            mock.patch.multiple(schedule, _TILE_ELEMENTS=16, _MIN_STRIP_BYTES=64),
            mock.patch.object(schedule, "element_work", lambda program: 2000 * tiling.element_work(program)),
        ):
            yield
    finally:
        tw.set_num_threads(None)


@pytest.mark.parametrize("fence", ["before", "after"])
def test_threads_change_no_bit_and_touch_no_page_beside_a_tensor(fence):
    def check(random):
        draw = ScatterDraw(random, random.choice(("set", "sum", "max")), ["f32", "f32", "f64", "u8"], fence)
        draw.check(CPU, as_if_large(random), count=random.choice((1, 1 << 30)))

    for_random(budget(CPU, 3), check, fence)


@pytest.mark.parametrize("count", [1, 1 << 30])
@pytest.mark.parametrize("real", ["f32", "f64"])
def test_a_sum_keeps_its_bound_over_the_whole_range_in_any_order(quick_engine, real, count):
    rng, info = np.random.default_rng(0), np.finfo(oracle.FLOATS[real].numpy)
    tops = np.linspace(info.minexp - info.nmant, info.maxexp - 1, 150).astype(int)[:, None]
    terms = np.ldexp(
        rng.uniform(-2, 2, (150, 12)), tops - rng.integers(0, rng.integers(1, 110, (150, 1)), (150, 12))
    )
    terms[::2, 0], terms[::2, 1] = 2.0 ** tops[::2, 0], -(2.0 ** tops[::2, 0])  # so only small ones are left
    huge, tiny = float(info.max), float(info.smallest_subnormal)
    corners = [[huge, huge, -huge], [huge, huge, 1], [tiny, tiny, tiny], [np.inf, -huge, -huge]]
    corners += [[np.inf, -np.inf, 1], [-np.inf, -np.inf, 1], [np.nan, np.inf, 1], [-0.0, -0.0, -0.0]]
    terms = np.vstack([terms, np.pad(corners, ((0, 0), (0, 9)))]).astype(info.dtype)
    bits = scan_oracle.fixed_point_bits(real, count)
    exact, error = np.array([scan_oracle.scattered_sum(0, row, real, bits) for row in terms]).T
    results = []
    with as_if_terms(count), preferring(quick_engine, ""):
        for order in (np.arange(terms.size), rng.permutation(terms.size)):
            arrays = np.zeros(len(terms), info.dtype), order // 12, terms.ravel()[order]
            results.append(fetch(tw.scatter("sum", *(put(quick_engine, each) for each in arrays))))
    assert_all(row_oracle.within(results[0], exact, error, real), real, found=results[0], exact=exact)
    assert results[0].tobytes() == results[1].tobytes()


@pytest.mark.parametrize("register", ["f32", "f64"])
@pytest.mark.parametrize("count", [1, 1 << 21, (1 << 21) + 1, 1 << 25, (1 << 25) + 1, (1 << 31) - 1])
def test_limbs_have_room_for_every_carry(register, count):
    form = FixedPoint.for_terms(register, count)
    assert form.limbs * form.limb_bits == scan_oracle.fixed_point_bits(register, count)
    assert (count << form.limb_bits) + (1 << form.limb_bits) + count < 1 << 63


def test_the_most_terms_of_one_limb_do_not_overflow_it(quick_engine):
    term = np.nextafter(np.float32(2), np.float32(0))
    arrays = np.zeros(3, np.float32), np.ones(1 << 21, np.int64), np.full(1 << 21, term)
    assert fetch(tw.scatter("sum", *(put(quick_engine, each) for each in arrays))).tolist() == [
        0,
        term * 2**21,
        0,
    ]


def test_an_integer_sum_saturates_only_at_the_end():
    top = 2**63 - 1
    with preferring(CPU, "reference"):
        dst, src = np.int64([top, -5, 0]), np.int64([top, top, -top, -top, -1, -top, -top])
        assert tw.scatter("sum", dst, np.array([0, 0, 0, 0, 0, 1, 1]), src).tolist() == [top - 1, -top - 1, 0]
        assert tw.scatter("sum", np.uint8([250, 3]), np.array([0, 0, 1]), np.int8([9, -8, -4])).tolist() == [
            251,
            0,
        ]
        assert tw.scatter("sum", np.uint64([2**64 - 2]), np.array([0, 0]), np.int64([5, -6])) == 2**64 - 3

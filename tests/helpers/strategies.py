"""Random problems, each with the answer that it should have.

A problem is drawn from one seeded generator. Hypothesis's own draws favour the smallest shapes, which
never reach a vector body; a failure prints the operation instead of shrinking it.
"""

import math
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

import numpy as np
import oracle
from harness import Arena, Tensor, allowed_error, assert_all, assert_same, dense

import tilewise as tw

LETTERS = "abcdef"
COMMON_TYPES = ["f32", "f32", "f32", "bf16", "f16", "u8", "s8", "s32"]
NARROW_TYPES = [dtype for dtype in oracle.TYPES if dtype not in ("s64", "u64")]


def for_random(count, check, salt=""):
    """Call `check` with each of `count` seeded `random.Random` objects, the same on every machine."""
    for seed in (f"{salt} {number}" for number in range(count)):
        try:
            check(Random(seed))
        except Exception as error:
            error.add_note(f"drawn from Random({seed!r})")
            raise


def shapes(random, most, ranks=(0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 6)):
    aligned, shape = random.random() < 0.35, []
    for dim in range(random.choice(ranks)):
        long = random.choice((16, 32, 48, 64, 96, 128, 256, 4 * random.randint(2, 75)))
        extent = long if aligned else random.choice((long, random.randint(17, 70), random.randint(17, 300)))
        if random.random() < (0.05, 0.35, 0.6)[min(dim, 2)]:
            extent = random.choice((1, 2, 3, 3, 4, 5, 6, 7, 8, random.randint(9, 16)))
        shape.append(min(extent, max(most // math.prod(shape), 1)))
    if 0 < len(shape) < 3 and random.random() < 0.3:
        shape[0] *= random.randint(1, most // math.prod(shape))
    if shape and random.random() < 0.02:
        shape[-1] = 0
    random.shuffle(shape)
    return tuple(shape)


def tags(random, shape, blocked=True):
    order = list(range(len(shape)))
    if random.random() < 0.6:
        random.shuffle(order)
    blocks, growth = [], 1
    for _ in range(random.choice((0, 0, 0, 1, 1, 2, 3)) if blocked and shape else 0):
        dim, size = random.randrange(len(shape)), random.choice((2, 3, 4, 4, 8, 16, 16, 32, 48))
        whole = size * math.prod(inner for d, inner in blocks if d == dim)
        if growth * max(whole / max(shape[dim], 1), 1) <= 6:
            growth *= max(whole / max(shape[dim], 1), 1)
            blocks.append((dim, size))
    outer = (LETTERS[dim].upper() if dim in dict(blocks) else LETTERS[dim] for dim in order)
    return "".join(outer) + "".join(f"{size}{LETTERS[dim]}" for dim, size in blocks)


def _view(random, shape, dtype):
    tag = tags(random, shape)
    blocks = oracle.parse_tag(tag)[1]
    starts, parent, cuts = [], [], []
    for dim, extent in enumerate(shape):
        block = math.prod(size for d, size in blocks if d == dim)
        margins = (0, 0, 1, 3, 16) if block == 1 and extent > 8 else (0, 0, 0, 1)
        starts.append(block * random.choice(margins))
        parent.append(starts[-1] + extent + (0 if extent % block else random.choice(margins)))
        cuts.append(slice(starts[-1], starts[-1] - (-extent // block * block)))
    whole = dense(tuple(parent), dtype, tag)
    return Tensor(whole.desc.view(shape, starts), whole.padded[(*cuts, ...)])


def _strided(random, shape, dtype, writable):
    strides, step = [0] * len(shape), random.choice((1, 1, 1, 1, 2, 3))
    for dim in reversed(oracle.parse_tag(tags(random, shape, blocked=False))[0]):
        if writable or random.random() > 0.15:
            strides[dim] = step * random.choice((1, 1, -1))
            step = step * max(shape[dim], 1) + random.choice((0, 0, 0, 1, 4, 16))
    offsets = oracle.strided_offsets(shape, strides, 0)
    offset = random.choice((0, 0, 1, 2, 7)) - int(offsets.min(initial=0))
    desc = tw.MemoryDesc(shape, dtype, strides=strides, offset=offset if offsets.size else None)
    is_dense = offset == 0 and offsets.max(initial=0) == offsets.size - 1
    return Tensor(
        desc, np.asarray(offsets + offset), is_dense and oracle.bits_of(dtype) == 4 and offsets.size % 2 == 1
    )


def codes(random, shape, dtype):
    """Everyday numbers, with ties, limits and arbitrary bit patterns among them."""
    rng, count = np.random.default_rng(random.getrandbits(32)), math.prod(shape)
    pool = [rng.normal(0, 3, 200), rng.integers(-300, 300, 100) / 2, [0, -0.0, np.inf, -np.inf, np.nan] * 2]
    usual = oracle.encode(oracle.convert(np.concatenate(pool), dtype), dtype)
    arbitrary = rng.integers(0, 2 if dtype == "bool" else 1 << oracle.bits_of(dtype), count, usual.dtype)
    return np.where(rng.random(count) < 0.25, arbitrary, rng.choice(usual, count)).reshape(shape)


def tensors(random, shape, dtype, writable=False, tag=None):
    kind = random.random()
    if tag is not None or kind < 0.6:
        tensor = dense(shape, dtype, tags(random, shape) if tag is None else tag)
    else:
        tensor = _view(random, shape, dtype) if kind < 0.78 else _strided(random, shape, dtype, writable)
    width = oracle.code_type(dtype).itemsize
    tensor.skew = random.choice((0, 0, 0, 0, 16, width * random.randrange(64 // width), random.randrange(64)))
    tensor.codes = None if writable else codes(random, shape, dtype)
    return tensor


class Problem(NamedTuple):
    op: Any
    inputs: list[Tensor]
    dst: Tensor
    checker: Callable  # takes the arena, and gives a function that checks the destination's codes

    def check(self, engine, fence=None):
        arena = Arena(self.inputs, self.dst, fence)
        check = self.checker(arena)
        for found, context in arena.results(engine, self.op):
            check(found, context)


class Problems:
    """Draws one problem. `types` and `names` limit the kernels that it can need."""

    def __init__(self, random, types=None, most=12_000, attr=False, overlap=False, names=None):
        self.random, self.with_attr, self.overlap, self.names = random, attr, overlap, names
        every = NARROW_TYPES if attr else oracle.TYPES
        self.types = types or random.choice(
            (COMMON_TYPES, every, every, [t for t in every if t in oracle.INTEGERS])
        )
        self.shape = shapes(random, most)
        self.dst = tensors(random, self.shape, self.dtype(), writable=True)
        self.inputs = []
        self.alike = random.random() < 0.25

    def dtype(self):
        return self.random.choice(self.types)

    def source(self, shape=None, dtype=None):
        random, dst, shape = self.random, self.dst, self.shape if shape is None else shape
        dtype = dtype or (dst.dtype if random.random() < 0.35 else self.dtype())
        tensor = tensors(
            random, shape, dtype, tag=dst.desc.layout if self.alike and shape == self.shape else None
        )
        if self.overlap and random.random() < 0.7:
            if shape == self.shape and random.random() < 0.6:
                tensor = Tensor(dst.desc, dst.padded, codes=codes(random, shape, dst.dtype))
            tensor.over, tensor.skew = dst, random.choice((0, 0, 0, 0, 1, -4, 8, random.randint(-99, 99)))
        self.inputs.append(tensor)
        return tensor

    def broadcast(self):
        """A number, or a tensor that broadcasts."""
        random = self.random
        if random.random() < 0.15:
            return random.choice((2, -3, 100, 70_000, 0.5, -1.25))
        if random.random() < 0.4:
            return self.source()
        kept = self.shape[random.choice((0, 0, random.randint(0, len(self.shape)))) :]
        return self.source(tuple(random.choice((1, extent)) for extent in kept))

    def pair(self):
        return [draw() for draw in self.random.sample((self.source, self.broadcast), 2)]

    def name(self, choices):
        return self.random.choice([name for name in choices if name in (self.names or choices)])

    def reorder(self):
        src = self.source()
        return self.finish(tw.Reorder, [src.desc], [src], lambda xs, *_: xs[0], lambda xs: xs[0])

    def concat(self):
        if not self.shape:
            return self.reorder()
        random, axis = self.random, self.random.randrange(len(self.shape))
        extent, grain = self.shape[axis], random.choice((1, 1, 16))
        cuts = sorted(random.randint(0, extent) // grain * grain for _ in range(random.randint(0, 4)))
        dtypes = self.dtype(), self.dst.dtype
        srcs = [
            self.source((*self.shape[:axis], int(n), *self.shape[axis + 1 :]), random.choice(dtypes))
            for n in np.diff([0, *cuts, extent])
        ]

        def join(xs, *_):
            return np.concatenate(xs, axis)

        return self.finish(tw.Concat, [[src.desc for src in srcs], axis], srcs, join, join)

    def select(self):
        terms = [self.broadcast(), *self.pair()]
        return self.finish(tw.Select, list(map(_term, terms)), terms, None, None)

    def sum(self):
        random = self.random
        count = random.choice((1, 2, 2, 3, 4) if self.names else (1, 2, 2, 3, 4, 8, 9, 19))
        # Partial sums are kept in 64 bits, and in one kind of arithmetic, only between groups of eight.
        narrow = [
            t
            for t in self.types
            if oracle.bits_of(t) < 64 and (t in oracle.FLOATS) == (self.dst.dtype in oracle.FLOATS)
        ]
        if count > 8 and (not narrow or self.dst.dtype in ("u64", "f64") or self.overlap or self.with_attr):
            count = 5
        srcs = [self.source(dtype=random.choice(narrow) if count > 8 else None) for _ in range(count)]
        pool = random.choice((None, (1, -1, 3, -100), (0.5, -1.5, 0.1, 2.0)))
        scales = pool and [random.choice(pool) for _ in srcs]

        def add(xs, real, exact):
            return oracle.weighted_sum(xs, scales or [None] * count, real, exact)

        return self.finish(tw.Sum, [[src.desc for src in srcs], scales], srcs, add)

    def binary(self):
        name = self.name([name for name in (*oracle.ARITHMETIC, *oracle.COMPARISONS) if name != "pow"])
        terms = self.pair()
        wrap = not self.with_attr and self.dst.dtype in oracle.INTEGERS and self.random.random() < 0.25

        def combine(xs, real, exact):
            result = oracle.binary(name, *xs, real, exact, wrap)
            return oracle.wrapped(result, self.dst.dtype) if wrap and oracle.is_integer(result) else result

        overflow = "wrap" if wrap else "saturate"
        return self.finish(tw.Binary, [name, *map(_term, terms)], terms, combine, overflow=overflow)

    def eltwise(self):
        src, name = self.source(), self.name(_SIMPLE if self.with_attr else list(oracle.FUNCTIONS))
        given = _PARAMETERS.get(name, ())
        keywords = dict(zip(("alpha", "beta"), given, strict=False))
        if name in _SIMPLE or name == "clip_v2":
            return self.finish(
                tw.Eltwise,
                [name, src.desc],
                [src],
                lambda xs, *how: oracle.eltwise(name.removesuffix("_v2"), xs[0], given, *how),
                **keywords,
            )
        dtype = self.dst.dtype
        if dtype in ("bool", "e8m0"):  # rounding to these is not monotonic
            self.inputs.clear()
            return self.reorder()

        @oracle.quietly
        def checker(arena):
            real = "f64" if "f64" in (src.dtype, dtype) else "f32"
            exact = oracle.precisely(name, arena.values(src), given, real)
            error = allowed_error(name, exact, real)
            low, high = (
                oracle.convert(np.asarray(end, float), dtype) for end in (exact - error, exact + error)
            )

            def check(found, context):
                found = oracle.decode(found, dtype)
                right = (low <= found) & (found <= high) | (found != found) & (low != low)
                assert_all(right, context, found=found, exact=exact, src=arena.values(src))

            return check

        return Problem(tw.Eltwise(name, src.desc, self.dst.desc, **keywords), self.inputs, self.dst, checker)

    def any(self):
        return self.random.choice(
            (self.reorder, self.concat, self.sum, self.eltwise, self.binary, self.select)
        )()

    def scale(self, shape):
        """A Scale, and a function that gives its scale and zero point at each element."""
        random, axis, block = self.random, None, None
        kind = random.choice(("number", "axis", "block", "broadcast")) if shape else "number"
        if kind == "axis":
            axis = random.randrange(-len(shape), len(shape))
            own = (shape[axis],)
        elif kind == "block":
            block = tuple(random.choice((1, 1, 2, 5, 16, 32, 128)) for _ in shape)
            own = tuple(-(-extent // size) for extent, size in zip(shape, block, strict=True))
        else:
            own = tuple(random.choice((1, extent)) for extent in shape)
        value, zero = random.choice((0.5, 0.037)), random.choice((None, None, 3, -2.5))
        if kind != "number":
            value = self.source(own, random.choice(("f32", "f32", "bf16", "f16", "e8m0")))
            zero = (
                self.source(own, random.choice(("u8", "s4", "s32", "f32"))) if random.random() < 0.4 else zero
            )

        def spread(read):
            return [None if t is None else oracle.spread(read(t), shape, axis, block) for t in (value, zero)]

        return tw.Scale(_term(value), _term(zero), axis=axis, block=block), spread

    def post_op(self):
        """A PostOp, and what it does to the result."""
        random, kind = self.random, self.random.random()
        if kind < 0.35:
            name = random.choice(_SIMPLE)
            given = _PARAMETERS.get(name, ())
            return tw.PostOp.eltwise(name, *given), lambda x, read, *how: oracle.eltwise(name, x, given, *how)
        if kind < 0.75:
            name, term = random.choice(("add", "sub", "mul", "div", "min", "max", "gt")), self.broadcast()
            return tw.PostOp.binary(name, _term(term)), lambda x, read, *how: oracle.binary(
                name, x, read(term), *how
            )
        scale, zero = random.choice((None, 2, 0.25)), random.choice((None, None, 3))
        self.dst.codes = codes(random, self.shape, self.dst.dtype)

        def accumulate(x, read, *how):
            old = read(self.dst) if zero is None else oracle.binary("sub", read(self.dst), read(zero), *how)
            return oracle.weighted_sum([x, old], [None, scale], *how)

        return tw.PostOp.sum(scale, zero), accumulate

    def finish(self, kind, args, sources, compute, move=None, **keywords):
        random, dtype = self.random, self.dst.dtype
        scales, post_ops, last = [None] * len(sources), [], None
        while self.with_attr and not (any(scales) or post_ops or last):
            scales = [
                self.scale(s.desc.shape) if isinstance(s, Tensor) and random.random() < 0.3 else None
                for s in sources
            ]
            post_ops = [self.post_op() for _ in range(random.choice((0, 1, 1, 2, 3)))]
            last = self.scale(self.shape) if dtype != "bool" and random.random() < 0.35 else None
        if self.with_attr:
            keywords["attr"] = tw.Attr(
                src=[scale and scale[0] for scale in scales],
                dst=last and last[0],
                post_ops=[p for p, _ in post_ops],
            )
        op = kind(*args, dst=self.dst.desc, **keywords)
        real = "f64" if "f64" in [tensor.dtype for tensor in (self.dst, *self.inputs)] else "f32"
        exact = dtype not in oracle.FLOATS and not last
        chooses = kind is tw.Select

        def checker(arena):
            def read(term):
                return arena.values(term) if isinstance(term, Tensor) else oracle.number(term)

            xs = [
                oracle.dequantize(read(source), *scale[1](read), real) if scale else read(source)
                for source, scale in zip(sources, scales, strict=True)
            ]
            combine, moved = compute, move
            if chooses:
                condition, *xs = xs
                combine = moved = lambda pair, *_: np.where(condition != 0, *pair)
            if moved and not self.with_attr:
                xs = [oracle.convert(x, dtype) for x in xs]
            elif moved and not all(map(oracle.is_integer, xs)):
                xs = [oracle.convert(x, real) for x in xs]
            result = combine(xs, real, exact)
            for _, apply in post_ops:
                result = apply(result, read, real, exact)
            expected = (
                oracle.quantize(result, *last[1](read), dtype, real)
                if last
                else oracle.convert(result, dtype)
            )
            data = sources[chooses:]
            keeps_bits = moved and not self.with_attr and all(getattr(s, "dtype", "") == dtype for s in data)

            def check(found, context):
                assert_same(oracle.decode(found, dtype), expected, context, unrounded=result)
                if keeps_bits:
                    assert_same(found, moved([arena.codes(source) for source in data]), context)
                elif dtype == "bool" and not self.overlap:
                    assert_all(found <= 1, context, found=found)

            return check

        return Problem(op, self.inputs, self.dst, checker)


_SIMPLE = ["abs", "ceil", "clip", "floor", "relu", "round", "sqrt", "square"]
_PARAMETERS = {"clip": (-2, 5), "clip_v2": (1, 90), "linear": (0.5, 0.25), "pow": (2.0, 1.5), "elu": (0.5,)}


def _term(term):
    return term.desc if isinstance(term, Tensor) else term

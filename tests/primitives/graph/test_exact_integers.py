"""An integer intermediate of `fuse` is exact, or the call raises. Python's own integers are the oracle."""

import contextlib
import math

import numpy as np
import pytest
from conftest import need
from harness import budget
from strategies import for_random
from support import assert_same, fetch, put

import tilewise as tw

COUNT = 67
TYPES = np.int64, np.int64, np.int64, np.uint64, np.uint32, np.int32, np.uint8
NUMBERS = 1, 2, 3, -1, -7, 255, 2**16, 2**31, 0xFFFFFFFF, 0xC2B2AE35, 2**62, -(2**63), 0x9E3779B97F4A7C15
# name: (on traced values, on Python's integers)
STEPS = {
    "add": (lambda a, b: a + b,) * 2,
    "sub": (lambda a, b: a - b,) * 2,
    "mul": (lambda a, b: a * b,) * 2,
    "and": (lambda a, b: a & b,) * 2,
    "or": (lambda a, b: a | b,) * 2,
    "xor": (lambda a, b: a ^ b,) * 2,
    "floor_divide": (lambda a, b: a // b, lambda a, b: a // b if b else 0),
    "remainder": (lambda a, b: a % b, lambda a, b: a % b if b else 0),
    "min": (np.minimum, min),
    "max": (np.maximum, max),
    "lcm": (np.lcm, math.lcm),
    "where": (lambda a, b: np.where(a < b, a, b), min),
    "neg": (lambda a, _: -a,) * 2,
    "abs": (lambda a, _: abs(a),) * 2,
    "square": (lambda a, _: np.square(a), lambda a, _: a * a),
    "cube": (lambda a, _: a**3,) * 2,
    "shift": (lambda a, _: a >> 13,) * 2,
    "mask": (lambda a, _: a & 0xFFFFFFFF,) * 2,
    "low byte": (lambda a, _: a % 256,) * 2,
}
NAMES = [*STEPS, "add", "sub", "mul", "mul", "mul", "mul", "mask"]


def run(function, engine, *arrays, **options):
    return fetch(function(*(put(engine, x) for x in arrays), **options))


def saturated(number, dtype):
    return min(max(number, np.iinfo(dtype).min), np.iinfo(dtype).max)


def draw_integer(random, dtype):
    bits = random.choice((2, 4, 12, 20, 21, 31, 32, 33, 62, 63, 64))
    size = random.choice((random.getrandbits(bits), 2**bits, 2**bits - 1))
    return saturated(random.choice((size, size, -size)), dtype)


def draw_steps(random):
    """Each step reads the latest value, and an earlier one or a number. Values 0 and 1 are the arguments."""
    steps = []
    for latest in range(1, random.randint(3, 6)):
        number = random.choice(NUMBERS) if random.random() < 0.3 else None
        steps.append((random.choice(NAMES), random.randint(0, latest), number, random.random() < 0.3))
    return steps


def values_of(steps, form, a, b):
    values = [a, b]
    for name, earlier, number, swapped in steps:
        operands = values[-1], values[earlier] if number is None else number
        values.append(STEPS[name][form](*operands[:: -1 if swapped and number is None else 1]))
    return values


def check_random_program(engine, random):
    steps, types, result = draw_steps(random), random.choices(TYPES, k=2), random.choice(TYPES)
    fused = tw.fuse(lambda a, b: values_of(steps, 0, a, b)[-1])
    pairs = [[draw_integer(random, dtype) for dtype in types] for _ in range(3 * COUNT)]
    unsigned = np.uint64 in types or any((number or 0) >> 63 > 0 for _, _, number, _ in steps)

    def must_fit(pair):
        return all(-(2**63) * (not unsigned) <= n < 2**63 for n in values_of(steps, 1, *pair)[2:])

    def check(batch):
        arrays = [np.array(column, dtype) for column, dtype in zip(zip(*batch), types)]  # noqa: B905
        expected = [saturated(values_of(steps, 1, *pair)[-1], result) for pair in batch]
        assert run(fused, engine, *arrays, dtype=result).tolist() == expected, (steps, types, result, batch)

    fitting = [pair for pair in pairs if must_fit(pair)]
    if fitting:
        check((fitting * COUNT)[:COUNT])
    for pair in [pair for pair in pairs if not must_fit(pair)][:40]:
        batch = (fitting[:1] or [pair]) * COUNT
        batch[random.randrange(COUNT)] = pair
        with contextlib.suppress(OverflowError):
            check(batch)


def test_random_programs_are_exact_or_raise(engine):
    for_random(budget(engine, 14, 4), lambda random: check_random_program(engine, random), "integers")


def murmur(i):
    i = (i ^ i >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    return (i ^ i >> 13) * 0xC2B2AE35 & 0xFFFFFFFF


MASKED = {
    "murmur": (murmur, np.uint32),
    "a generator": (lambda x: (x * 6364136223846793005 + 1442695040888963407) & 2**64 - 1, np.uint64),
    "a polynomial": (lambda x: (x * x * x - x * 31 ^ x) % 2**40, np.int64),
}


@pytest.mark.parametrize("name", MASKED)
def test_low_bits_under_a_mask_are_exact(engine, name):
    function, dtype = MASKED[name]
    x = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 301, dtype)
    assert run(tw.fuse(function), engine, x).tolist() == [function(n) for n in x.tolist()]


OVERFLOWING = {
    "a quotient": lambda x: x * x // x,
    "a remainder that is no mask": lambda x: x * x % 1000,
    "a mask that keeps the sign": lambda x: x * x & -2,
    "a comparison": lambda x: x * x > x * x - 1,
    "a float": lambda x: x * x * 0.5,
    "a sum of products": lambda x: (x * x).sum(),
    "a total": lambda x: (x * 2**22).sum(keepdims=True) // 4,
    "a product": lambda x: np.where(x > 1, x, 1).prod() >> 8,
    "a part that is not returned": lambda x: (x * x // x)[:3],
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_an_overflow_that_is_used_raises(engine, name):
    function, x = OVERFLOWING[name], np.ones(301, np.int64)
    fused = tw.fuse(function)
    x[[17, 300]] = 2**20
    assert np.array_equal(run(fused, engine, x), function(x))
    x[[17, 300]] = 2**40
    with pytest.raises(OverflowError, match="an integer intermediate does not fit") as caught:
        run(fused, engine, x)
    assert isinstance(caught.value, tw.Error)


def test_a_result_or_a_cast_still_saturates(engine):
    x, (least, greatest) = np.array([2**40, -(2**40), 3]), (-(2**63), 2**63 - 1)

    def function(x):
        big = x * abs(x)
        return big, big.astype(np.int32) // 2, np.clip(big, -5, 5), np.where(x == 3, big + 1, 0) // 2

    found = [fetch(each).tolist() for each in tw.fuse(function)(put(engine, x))]
    assert found == [[greatest, least, 9], [2**30 - 1, -(2**30), 4], [5, -5, 5], [0, 0, 5]]


def test_the_cpu_raises_before_it_writes():
    fused, x, out = tw.fuse(lambda x: x * x // x), np.full(100_001, 5), np.empty(100_001, np.int64)
    for _ in range(4):  # the last ones take the shortcut
        x[-1], out[:] = 2**40, 7
        for target in (None, out, x):
            with pytest.raises(OverflowError):
                fused(x, out=target)
        assert (out == 7).all() and (x[:-1] == 5).all()
        x[-1] = 5
        assert_same(fused(x), x)
        assert_same(fused(x, out=out), x)


def test_every_shape_is_checked(engine):
    fused = tw.fuse(lambda x, n: x * n // n)
    for count in range(5, 14):
        x = np.arange(count)
        assert_same(fused(put(engine, x), 2**40), x)
        x[-1] = 2**23
        with pytest.raises(OverflowError):
            fetch(fused(put(engine, x), 2**40))


def test_what_a_kernel_computes_on_no_element_raises_nothing(engine):
    """Zeros in spare lanes would overflow here, as would most entries of a table over all of s16."""
    x = np.full((37, 13), 2**62)
    assert_same(tw.fuse(lambda x: ((x - 2**62) * 8 // 2).sum(1))(put(engine, x)), np.zeros(37, np.int64))
    ones = np.ones(1 << 20, np.int16)
    found = run(tw.fuse(lambda x: np.tanh(np.sin(x * 2**62 // 2**62 - 1))), engine, ones)
    assert not found.any()


def operations(compiled):
    return "".join(kernel.plan() for kernel in compiled.kernels)


@pytest.mark.parametrize(
    ("function", "dtype", "checked"),
    [
        (lambda x: (x * x - x) // 3, np.int32, False),
        (lambda x: (x * x * x * 1000).sum() >> 4, np.uint8, True),
        (lambda x: (x * x).sum() >> 4, np.uint8, False),
        (lambda x: x * x, np.int64, False),
        (lambda x: (x * x - x) // 3, np.int64, True),
    ],
)
def test_only_what_may_overflow_is_checked(function, dtype, checked):
    assert ("report" in operations(tw.fuse(function).compile(np.ones(9, dtype)))) == checked


def wrapping(x):
    return x * x // x + (x * 2**22).sum() // 3


def test_jit_wraps_as_numpy_does(engine, forced):
    x = np.array([2**40 + 1, 2**41 + 5, -3])
    assert_same(tw.jit(wrapping)(x if engine.kind == "cpu" else put(engine, x)), wrapping(x))


def test_the_back_end_wraps_as_pytorch_does(device):
    torch = need("torch")
    from compiling import assert_as_eager, compiled

    assert_as_eager(compiled(wrapping), wrapping, torch.tensor([2**40 + 1, 2**41 + 5, -3], device=device))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_graph_saturates_at_each_step(dtype):
    x, graph = np.full(3, np.iinfo(dtype).max - 1, dtype), tw.Graph()
    value = graph.input(tw.MemoryDesc(x.shape, dtype))
    graph.output(graph.add(tw.binary, "div", graph.add(tw.reduce, "sum", value), value))
    assert graph.compile().execute(x).tolist() == [1] * 3

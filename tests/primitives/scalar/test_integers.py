"""Division with a remainder, the operations on bits, and NumPy's other functions of integers."""

import itertools

import numpy as np
import oracle
import pytest
from harness import assert_same, budget, get, put
from test_elementary import programs
from values import WHOLE, all_pairs, check, edges, interpreter, random_codes

import tilewise as tw

ON_BITS = ["bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift", "gcd", "lcm"]


def operands(left, right):
    """The edges of each type with each other, any two values, and any value with each length of shift."""
    a, b = (oracle.decode(random_codes(dtype, 400), dtype) for dtype in (left, right))
    counts = oracle.convert(np.arange(400).astype(object) % 70 - 2, right)
    return np.hstack([all_pairs(edges(left), edges(right)), [a, b[::-1]], [a, counts]])


def check_pair(choose, name, left, right, target, overflow):
    a, b = operands(left, right)
    exact = oracle.each(oracle.WHOLE_PAIRS[name], a, b)
    wraps = overflow == "wrap" or name == "left_shift"
    if name == "left_shift" and target == "bool":
        exact = oracle.wrapped(exact, "s32")
    descs = (tw.MemoryDesc(a.shape, dtype) for dtype in (left, right, target))
    expected = (oracle.wrapped if wraps and target != "bool" else oracle.convert)(exact, target)
    check(choose(tw.Binary(name, *descs, overflow=overflow)), [(a, left), (b, right)], expected)


@pytest.mark.parametrize("name", list(oracle.WHOLE_PAIRS))
def test_every_pair_of_types_is_exact(name):
    rng = np.random.default_rng(list(oracle.WHOLE_PAIRS).index(name))
    for left, right in itertools.product(WHOLE, WHOLE):
        for _ in range(budget(tw.engine("cpu"), 1)):
            target = rng.choice([left, right, "s64", "u64", rng.choice(WHOLE)])
            check_pair(interpreter, name, left, right, str(target), str(rng.choice(["saturate", "wrap"])))


@pytest.mark.parametrize("name", list(oracle.WHOLE_PAIRS))
def test_kernels_are_exact(engine, name):
    cases = [("s32", "s32", "s32", "saturate"), ("u64", "s64", "s64", "saturate"), ("u8", "s8", "u8", "wrap")]
    cases += [("u32", "u32", "u32", "wrap"), ("s64", "s64", "s64", "wrap")]
    if engine.kind != "cpu":
        cases = cases[
            : 2 if name in ("floor_divide", "right_shift") else name in ("remainder", "left_shift", "lcm")
        ]
    for case in cases[:2] if name in ("gcd", "lcm", "fmin", "fmax") else cases:
        check_pair(engine.primitive_desc, name, *case)


@pytest.mark.parametrize("name", list(oracle.WHOLE_FUNCTIONS))
def test_functions_of_one_integer_are_exact(engine, name):
    compiled = ["s32", "u64", "s8"][: 3 if engine.kind == "cpu" else name in ("bitwise_count", "isfinite")]
    for source in WHOLE if engine.kind == "cpu" else compiled:
        values = np.concatenate([edges(source), oracle.decode(random_codes(source, 100), source)])
        exact = oracle.each(oracle.WHOLE_FUNCTIONS[name], values)
        if name == "invert":
            exact = oracle.wrapped(exact, source)
        natural = (
            "bool" if name.startswith(("is", "signbit")) else "u8" if name == "bitwise_count" else source
        )
        src = tw.MemoryDesc(values.shape, source)
        assert tw.Eltwise(name, src).dst.dtype == natural
        for target in (natural, "s64", "u16"):
            op = tw.Eltwise(name, src, tw.MemoryDesc(values.shape, target))
            pd = engine.primitive_desc(op) if source in compiled and target == natural else interpreter(op)
            check(pd, [(values, source)], oracle.convert(exact, target))


def test_every_pair_of_bytes_has_its_gcd():
    a, b = all_pairs(*[np.arange(256, dtype=np.uint8)] * 2)
    assert_same(tw.binary("gcd", a, b), np.gcd(a, b), a=a, b=b)


@pytest.mark.parametrize("dtype", ["u16", "u32", "u64"])
def test_the_longest_gcds_finish(dtype):
    cpu, most = tw.engine("cpu"), oracle.limits(dtype)[1]
    a, b = all_pairs(*[np.array([1, 3, most // 2, most // 2 + 2, most - 2, most], object)] * 2)
    found = get(tw.binary("gcd", put(cpu, a, dtype), put(cpu, b, dtype)))
    assert_same(found, oracle.each(oracle.WHOLE_PAIRS["gcd"], a, b), a=a, b=b)


def test_the_corners_of_s32(engine):
    least, most = oracle.limits("s32")
    cases = {
        "remainder": [(least, -1, 0), (7, 0, 0), (-7, 2, 1)],
        "floor_divide": [(most, 3, 715827882), (least, -1, most), (7, 0, 0), (-7, 2, -4)],
        "left_shift": [(5, 32, 0), (-5, 32, 0), (5, 100, 0), (-5, 100, 0), (5, -1, 0), (3, 31, least)],
        "right_shift": [(5, 32, 0), (-5, 32, -1), (5, 100, 0), (-5, 100, -1), (-5, -1, -1)],
    }
    for name, rows in cases.items():
        a, b, expected = np.resize(np.array(rows, object), (203, 3)).T
        assert_same(get(tw.binary(name, put(engine, a, "s32"), put(engine, b, "s32"))), expected, name)


def test_a_python_integer_does_not_widen():
    x = np.uint8([0, 5, 200, 255])
    for name in oracle.WHOLE_PAIRS.keys() - {"lcm"}:
        for a, b in ((x, 3), (7, x)):
            found = tw.binary(name, a, b)
            with np.errstate(all="ignore"):
                assert found.dtype == np.uint8 and (found == getattr(np, name)(a, b)).all(), name


def test_bools_stay_bools_unless_shifted():
    a, b = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    for name in ON_BITS[:5]:
        found, expected = tw.binary(name, a, b), getattr(np, name)(a, b)
        assert found.dtype == expected.dtype and (found == expected).all(), name


def test_fused_bits_stay_within_their_type():
    def function(x, p, q):
        return (
            tw.binary("right_shift", tw.binary("left_shift", x, 4), 4),
            tw.binary("right_shift", tw.eltwise("invert", x + 1), 1),
            tw.binary("right_shift", x * x, 8),
            tw.binary("bitwise_and", p + q, p),
            tw.eltwise("invert", p + q),
        )

    x, (p, q) = np.uint8([5, 77, 200, 255]), np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    expected = [x << 4 >> 4, ~(x + 1) >> 1, (x.astype(int) ** 2 >> 8).astype(np.uint8), p, ~(p | q)]
    for found, wanted in zip(tw.fuse(function)(x, p, q), expected, strict=True):
        assert found.dtype == wanted.dtype and (found == wanted).all()


@pytest.mark.parametrize("dtype", ["u32", "u64"])
def test_a_hash_is_exact(engine, dtype):
    half, factor = oracle.bits_of(dtype) // 2, 0xBF58476D1CE4E5B9 % (1 << oracle.bits_of(dtype))

    def mix(x):
        x = tw.binary("mul", tw.binary("add", x, factor, overflow="wrap"), factor, overflow="wrap")
        x = tw.binary("bitwise_xor", x, tw.binary("right_shift", x, half))
        return tw.binary("sub", x, tw.binary("left_shift", x, 5), overflow="wrap")

    values = oracle.decode(random_codes(dtype, 203), dtype)
    x = oracle.wrapped((values + factor) * factor, dtype)
    x ^= x >> half
    assert_same(get(tw.fuse(mix)(put(engine, values, dtype))), oracle.wrapped(x - (x << 5), dtype))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "bitwise_xor"])
@pytest.mark.parametrize("dtype", ["s32", "u32", "s64", "u64"])
def test_wrapping_takes_one_operation(name, dtype):
    x = tw.MemoryDesc((4,), dtype)
    (program,) = programs(tw.Binary(name, x, x, overflow="wrap"))
    assert [step.type for step in program.code if step.op != "input"] == [f"i{dtype[1:]}"]


@pytest.mark.parametrize("name", ON_BITS)
def test_floats_have_no_bits_to_work_on(name):
    n, x = np.ones(3, np.int32), np.ones(3, np.float32)
    for a, b in ((n, x), (x, n), (n, 2.0)):
        with pytest.raises(tw.InvalidArguments, match=f"{name} takes integers and bool, not"):
            tw.binary(name, a, b)
    with pytest.raises(tw.InvalidArguments, match=f"{name} gives an integer or bool, not f32"):
        tw.binary(name, n, n, dtype="f32")


@pytest.mark.parametrize("name", ["invert", "bitwise_count"])
def test_a_float_has_no_bits_to_turn_or_count(name):
    with pytest.raises(tw.InvalidArguments, match=f"{name} takes integers and bool, not f16"):
        tw.eltwise(name, np.ones(3, np.float16))


def test_a_predicate_that_no_integer_meets_still_reduces(engine):
    src = put(engine, np.arange(3 * 70).reshape(3, 70), "s32")
    counts = tw.fuse(lambda n: tuple(tw.eltwise(name, n).sum(1) for name in ("isnan", "isfinite")))(src)
    assert [get(count).tolist() for count in counts] == [[0] * 3, [70] * 3]


@pytest.mark.parametrize("function", [np.floor_divide, np.remainder, np.fmod, np.gcd, np.lcm])
def test_a_carried_difference_keeps_its_33rd_bit(function):
    def both_ways(a, b, c):
        return function(a - b, 21), function(a - b, c), function(c, a - b)

    a, c = np.int32([2e9, -2e9, 5, 1.5e9]), np.int32([7, 3125, -3, -1000])
    least, most = oracle.limits("s32")
    expected = both_ways(*(x.astype(np.int64) for x in (a, -a, c)))
    for found, exact in zip(tw.fuse(both_ways)(a, -a, c), expected, strict=True):
        assert found.tolist() == exact.clip(least, most).tolist()

"""The numerical rules: moves, conversions, arithmetic and the accuracy of each function."""

import itertools
import math

import numpy as np
import oracle
import pytest
from conftest import need
from harness import (
    Arena,
    assert_all,
    assert_same,
    assert_within_bound,
    budget,
    dense,
    get,
    get_codes,
    put,
    put_codes,
    sample,
)
from oracle import FLOATS, INTEGERS, TYPES

import tilewise as tw
from tilewise.primitives.scalar import catalogue
from tilewise.primitives.scalar.catalogue import UNARY

SMALL = [dtype for dtype in TYPES if oracle.bits_of(dtype) <= 16]
NARROW_FLOATS = [dtype for dtype in SMALL if dtype in FLOATS]
WHOLE = [*INTEGERS, "bool"]
BINARY = [*oracle.ARITHMETIC, *oracle.COMPARISONS]
SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0, 2.5]


def every_code(dtype):
    return np.arange(2 if dtype == "bool" else 1 << oracle.bits_of(dtype)).astype(oracle.code_type(dtype))


def random_codes(dtype, count):
    return np.random.default_rng(0).integers(0, 1 << oracle.bits_of(dtype), count, oracle.code_type(dtype))


@oracle.quietly
def with_neighbours(values, real):
    values = np.asarray(values, float).astype(FLOATS[real].numpy)
    around = [values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)]
    return np.concatenate([*around, *map(np.negative, around)]).astype(float)


def edges(dtype):
    if dtype in FLOATS:
        powers = [2.0**n for n in (3, 4, 7, 8, 15, 16, 23, 24, 31, 32, 52, 53, 63, 64, 127, -126, -149)]
        near = [*SPECIALS, 1.5, *(power + step for power in powers for step in (0, -0.5, -1, -1.5, 0.5))]
        extremes = [FLOATS[dtype].largest, float(oracle.ulp(np.array(0.0), dtype))]
        return oracle.convert(with_neighbours([*near, *extremes], "f64" if dtype == "f64" else "f32"), dtype)
    low, high = oracle.limits(dtype)
    powers = [(1 << n) + step for n in (3, 7, 8, 15, 16, 24, 31, 32, 53, 63) for step in (-1, 0, 1)]
    near = {0, 1, 2, 3, 5, 62, 63, 64, 65, 3037000499, 3037000500, high // 3, high - 1, high, *powers}
    return np.array(sorted(n for n in near | {-n for n in near} if low <= n <= high), object)


def check_conversion(engine, values, source, target):
    found = get(tw.reorder(put(engine, values, source), dtype=target))
    expected = oracle.convert(values, target)
    signed = target != "f4_e2m1" or source in ("f32", "f64") or not (values != values).any()
    assert_same(found, expected, f"{source} to {target}", signed, src=values)


@pytest.mark.parametrize("dtype", list(FLOATS))
def test_a_move_keeps_every_bit(engine, dtype):
    codes = np.resize(every_code(dtype) if dtype in SMALL else random_codes(dtype, 1 << 16), (259, 257))
    if dtype not in SMALL:
        codes[::2] |= oracle.encode(np.inf, dtype)  # NaNs of every kind
    src = put_codes(engine, codes, dtype)
    assert_same(get_codes(tw.reorder(src, "ba")), codes)
    assert_same(get_codes(tw.concat([src, src], 1)), np.hstack([codes, codes]))
    if engine.kind == "cpu" or dtype == "f16":
        assert_same(get_codes(tw.select(put(engine, [1], "bool"), src, src)), codes)


@pytest.mark.parametrize("source", SMALL)
def test_every_value_of_a_small_type_converts(engine, source):
    codes = every_code(source)
    values = oracle.decode(codes, source)
    others = np.random.default_rng(SMALL.index(source)).permutation(TYPES).tolist()
    for target in ["f32", *others[: budget(engine, 3, 1) - (engine.kind != "cpu")]]:
        found = get(tw.reorder(put_codes(engine, codes, source), dtype=target))
        assert_same(found, oracle.convert(values, target), target, target != "f4_e2m1", src=values)


def ties(target):
    """Each value of a narrow type, the points half way between them, and the one before overflow."""
    held = np.unique(abs(oracle.decode(every_code(target), target)))
    held = held[np.isfinite(held)]
    held = np.append(held, held[-1] + oracle.ulp(held[-1], target))
    return np.concatenate([held, (held[1:] + held[:-1]) / 2, [held[0] / 2]])


@pytest.mark.parametrize("target", NARROW_FLOATS)
@oracle.quietly
def test_the_oracle_rounds_as_ml_dtypes_does(target):
    values = np.concatenate([with_neighbours(ties(target), "f32"), edges("f32")])
    if not FLOATS[target].has_infinity:  # there ml_dtypes overflows to NaN
        values = values[~(abs(values) > FLOATS[target].largest)]
    theirs = values.astype(np.float32).astype(FLOATS[target].numpy).astype(float)
    assert_same(oracle.convert(values, target), theirs, signed_zeros=True, src=values)


@pytest.mark.parametrize("source", ["f32", "f64"])
@pytest.mark.parametrize("target", NARROW_FLOATS)
def test_floats_round_once_around_every_tie(engine, source, target):
    swept = oracle.decode(random_codes(source, 20_000), source)
    check_conversion(
        engine, np.concatenate([with_neighbours(ties(target), source), edges(source), swept]), source, target
    )


def test_integers_round_once_to_floats(engine):
    for source, target in sample(
        engine, list(itertools.product(["s32", "u32", "s64", "u64"], FLOATS)), 16, 3
    ):
        low, high = oracle.limits(source)
        mantissa = FLOATS[target].mantissa
        halfway = [(1 << n) + (odd << n - mantissa - 1) for n in range(mantissa + 1, 64) for odd in (1, 3)]
        near = [sign * (n + step) for n in halfway for step in (-1, 0, 1) for sign in (1, -1)]
        values = np.array([*edges(source), *(n for n in near if low <= n <= high)], object)
        check_conversion(engine, values, source, target)


def test_conversions_to_integers_saturate(engine):
    pairs = list(itertools.product(["f32", "f64"], WHOLE))
    for source, target in sample(engine, pairs, len(pairs), 5) + sample(
        engine, list(itertools.product(WHOLE, WHOLE)), 15, 3
    ):
        check_conversion(engine, edges(source), source, target)


def check(pd, operands, expected, signed_zeros=False):
    """Run one implementation on (values, type) operands."""
    dst = dense(pd.dst_desc.shape, str(pd.dst_desc.dtype))
    arena = Arena([dense(values.shape, dtype, values=values) for values, dtype in operands], dst)
    inputs = {f"operand {n}": values for n, (values, _) in enumerate(operands)}
    assert_same(oracle.decode(arena.run(pd), dst.dtype), expected, arena.describe(pd), signed_zeros, **inputs)


def interpreter(op):
    """The implementation that evaluates the engines' shared expressions without compiling them."""
    return list(tw.engine("cpu").primitive_descs(op))[-1]


def test_every_pair_of_types_converts():
    for source, target in itertools.product(TYPES, TYPES):
        values = edges(source)
        op = tw.Reorder(tw.MemoryDesc(values.shape, source), tw.MemoryDesc(values.shape, target))
        check(interpreter(op), [(values, source)], oracle.convert(values, target))


def all_pairs(a, b):
    return [np.repeat(a, len(b)), np.tile(b, len(a))]


def check_integer_binary(choose, name, left, right, target, overflow):
    a, b = all_pairs(edges(left), edges(right))
    wrap = overflow == "wrap" and target != "bool"
    exact = oracle.binary(name, a, b, wrap=wrap)
    descs = (tw.MemoryDesc(a.shape, dtype) for dtype in (left, right, target))
    pd = choose(tw.Binary(name, *descs, overflow=overflow))
    check(pd, [(a, left), (b, right)], (oracle.wrapped if wrap else oracle.convert)(exact, target))


@pytest.mark.parametrize("name", BINARY)
def test_integer_binary_is_exact_for_every_pair_of_types(name):
    rng = np.random.default_rng(BINARY.index(name))
    for left, right in itertools.product(WHOLE, WHOLE):
        if name == "pow" and oracle.bits_of(right) > 16 and rng.random() < 0.8:  # long to interpret
            continue
        target = rng.choice([left, right, "s64", "u64", rng.choice(WHOLE)])
        check_integer_binary(interpreter, name, left, right, str(target), rng.choice(["saturate", "wrap"]))


@pytest.mark.parametrize("name", BINARY)
def test_integer_binary_is_exact_in_kernels(engine, name):
    rng = np.random.default_rng(BINARY.index(name))
    cases = [("u64", "s64", "s64", "saturate"), ("s32", "s32", "s32", "saturate"), ("u8", "s8", "u8", "wrap")]
    if engine.kind != "cpu":
        cases = cases[: 2 if name == "div" else name in ("add", "mul", "pow", "lt")]
    for _ in range(budget(engine, 2, 1) - 1):
        cases.append((*rng.choice(WHOLE, 3).tolist(), rng.choice(["saturate", "wrap"])))
    for case in cases:
        check_integer_binary(engine.primitive_desc, name, *case)


def test_python_integers_are_exact_operands(engine):
    cases = itertools.product(["u8", "s4", "s64", "u64"], ["add", "mul", "lt"], [-1, 300, 2**31, 2**64 - 1])
    for dtype, name, number in sample(engine, list(cases), 8, 2):
        result = tw.binary(name, put(engine, edges(dtype), dtype), number)
        assert result.dtype == ("bool" if name == "lt" else dtype)
        expected = oracle.convert(oracle.binary(name, edges(dtype), oracle.number(number)), result.dtype)
        assert_same(get(result), expected, f"{dtype} {name} {number}")


def test_a_python_number_converts_to_any_type(engine):
    for dtype in sample(engine, TYPES, len(TYPES), 2):
        condition, ones = put(engine, [0] * 70, "bool"), put(engine, [1] * 70, dtype)
        for number in (3, -300, 2.5, -1e30, math.nan):
            found = get(tw.select(condition, ones, number, dtype=dtype))
            assert_same(found, oracle.convert(oracle.number(number), dtype), f"{number} as {dtype}")


def test_a_nan_that_relu_keeps_converts_to_zero(engine):
    payloads = (np.arange(300, dtype=np.uint32) | 0x7FC00000).view(np.float32)
    for dtype in ("u8", "u32"):
        source = tw.reorder(payloads, out=engine.create_memory(tw.MemoryDesc((300,), "f32")))
        assert not any(tw.eltwise("relu", source, dtype=dtype).tobytes())


def test_exact_functions_of_integers_are_exact(engine):
    functions = [("relu", ()), ("abs", ()), ("square", ()), ("round", ())]
    functions += [("clip", (-(2**31) - 1, 2**53 + 1)), ("clip", (-5, 0))]
    cases = list(itertools.product(functions, WHOLE, ["s64", "u64", "s32", "u8", "bool"]))
    compiled = sample(engine, cases, 10, 3)
    for case in cases if engine.kind == "cpu" else compiled:
        (name, given), source, target = case
        values = edges(source)
        op = tw.Eltwise(name, *(tw.MemoryDesc(values.shape, dtype) for dtype in (source, target)), *given)
        pd = engine.primitive_desc(op) if case in compiled else interpreter(op)
        check(
            pd, [(values, source)], oracle.convert(oracle.eltwise(name, values, given, "f32", True), target)
        )


def test_only_the_total_of_an_integer_sum_saturates(engine):
    cases = [
        (("s64", "s64", "s64"), None, "s64"),
        (("u64", "s64", "u64"), (2**63 - 1, -(2**63), -(2**63 - 1)), "u64"),
        (("s8", "u8", "s8"), None, "u64"),
        (("u8", "u8", "u8"), (1, 1, -1), "u8"),
        (("s32", "u32", "s32"), (2**31 - 1, 3, -(2**40)), "s32"),
        (("u64", "u64", "s4"), (1, -1, 1), "s8"),
    ]
    for types, scales, target in cases[: budget(engine, 6, 2)]:
        few = [[*values[:3], *values[3:-3:7], *values[-3:]] for values in map(edges, types)]
        columns = np.array(list(itertools.product(*few)), object).T
        *srcs, dst = (tw.MemoryDesc(columns[0].shape, dtype) for dtype in (*types, target))
        exact = oracle.weighted_sum(columns, scales or [1] * 3, "f32", True)
        pd = engine.primitive_desc(tw.Sum(srcs, scales, dst))
        check(pd, list(zip(columns, types, strict=True)), oracle.convert(exact, target))


@pytest.mark.parametrize("real", ["f32", "f64"])
def test_floating_binary_is_correctly_rounded(engine, real):
    values = np.concatenate([edges(real)[::7], SPECIALS, oracle.decode(random_codes(real, 100), real)])
    a, b = all_pairs(values, values)
    names = [
        "div",
        "min",
        "max",
        "prelu",
        "ne",
        "add",
        "sub",
        "mul",
        "squared_diff",
        "eq",
        "lt",
        "le",
        "gt",
        "ge",
    ]
    for name in names[: budget(engine, len(names), 5 if real == "f32" else 1)]:
        found = get(tw.binary(name, put(engine, a, real), put(engine, b, real)))
        signed = name not in ("min", "max", "prelu")
        assert_same(found, oracle.binary(name, a, b, real), name, signed, a=a, b=b)


def test_arithmetic_is_in_f32_unless_something_is_f64(engine):
    one, tiny = put(engine, [1.0], "f32"), put(engine, [2.0**-30], "f32")
    assert get(tw.binary("add", one, tiny, dtype="f64")) == 1 + 2.0**-30
    assert get(tw.sum([one, tiny, one], [1, 1, -1])) == 0
    assert get(tw.sum([put(engine, [1.0], "f64"), tiny, one], [1, 1, -1], dtype="f32")) == 2.0**-30
    large, small = put(engine, [256.0], "bf16"), put(engine, [1.0], "bf16")
    assert get(tw.sum([large, small, small])) == 258  # in bf16, each 1 would be lost


def test_result_types_follow_pytorch():
    torch = need("torch")
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    tensors = [torch.ones(shape, dtype=getattr(torch, name)) for name in names for shape in ((2,), ())]
    for a, b in itertools.product(tensors, [*tensors, True, 3, 2.5]):
        terms = [tw.MemoryDesc(x.shape, x.dtype) if torch.is_tensor(x) else x for x in (a, b)]
        assert tw.Binary("mul", *terms).dst.dtype == tw.MemoryDesc((), torch.result_type(a, b)).dtype, terms
        assert tw.Binary("lt", *terms).dst.dtype == "bool"


def sweep(real, count):
    """Bit patterns spread over the whole type, and many more where the functions bend or overflow."""
    rng = np.random.default_rng(1)
    reach = 110 if real == "f32" else 760
    parts = [
        rng.normal(0, 3, count),
        rng.uniform(-reach, reach, count // 2),
        1 + rng.normal(0, 0.1, count // 4),
    ]
    parts += [oracle.decode(random_codes(real, count), real), edges(real), np.arange(-60, 60) / 2]
    limits = np.log([FLOATS[real].largest, 2.0 ** FLOATS[real].least_exponent])
    return oracle.convert(np.concatenate([*parts, with_neighbours(limits, real)]), real)


PARAMETERS = {
    "clip": [(-1.5, 2.25), (0.0, math.inf)],
    "clip_v2": [(-1.5, 2.25)],
    "elu": [(0.3,), (-2.0,)],
    "hardsigmoid": [(0.2, 0.4)],
    "hardswish": [(0.2, 0.4)],
    "linear": [(-1.7, 0.3), (0.0, 2.0)],
    "pow": [(1.0, 2.0), (1.5, 3.0), (2.0, -1.0), (1.0, 0.5), (1.0, 0.0), (-1.5, -2.7), (1.0, 41.0)],
    "relu": [(0.1,), (0.0,), (-2.0,)],
    "soft_relu": [(2.5,), (-1.0,), (0.1,)],
    "swish": [(1.702,), (-0.5,), (0.0,), (0.05,)],
}


def test_every_function_has_an_exact_form():
    assert set(UNARY) == {*oracle.FUNCTIONS, *oracle.ELEMENTARY, *oracle.AS_NUMPY, *oracle.WHOLE_FUNCTIONS}
    pairs = {*BINARY, *oracle.ELEMENTARY_PAIRS, *oracle.AS_NUMPY_PAIRS, *oracle.WHOLE_PAIRS}
    assert set(catalogue.BINARY) == pairs


@pytest.mark.parametrize("real", ["f32", "f64"])
def test_exact_powers_have_exact_logarithms(engine, real):
    twos = np.arange(-149, 128) if real == "f32" else np.arange(-1074, 1024)
    tens = np.arange(-37, 39) if real == "f32" else np.arange(-307, 309)
    powers = np.ldexp(1.0, twos)
    assert_same(get(tw.fuse(np.log2)(put(engine, powers, real))), twos)
    assert_same(get(tw.fuse(np.exp2)(put(engine, twos, real))), powers)
    nearest = oracle.convert(np.array([float(f"1e{n}") for n in tens]), real)
    assert_same(get(tw.fuse(np.log10)(put(engine, nearest, real))), tens)


@pytest.mark.parametrize("real", ["f32", "f64"])
def test_zeros_have_the_sign_that_numpy_gives(engine, real):
    values = np.tile([0.0, -0.0, 0.25, -0.25, 0.75, -0.75], 23)
    for ufunc in (np.ceil, np.floor, np.rint, np.sign, np.negative, np.fabs):
        assert_same(get(tw.fuse(ufunc)(put(engine, values, real))), ufunc(values), ufunc, signed_zeros=True)
    zeros = np.tile([0.0, -0.0], 35)
    for name in ("elu", "gelu_erf", "gelu_tanh", "hardswish", "mish", "sqrt", "swish", "tanh"):
        assert_same(get(tw.eltwise(name, put(engine, zeros, real))), zeros, name, signed_zeros=True)


def test_min_and_max_of_opposite_zeros_give_the_first(engine):
    a, b = np.tile([0.0, -0.0], 35), np.tile([-0.0, 0.0], 35)
    for name in ("min", "max"):
        found = get(tw.binary(name, put(engine, a, "f32"), put(engine, b, "f32")))
        assert_same(found, a, name, signed_zeros=True)


def test_a_half_float_is_compared_with_a_number_in_f32(engine):
    half = put(engine, [3.140625] * 20, "f16")
    assert not get(tw.binary("eq", half, 3.14)).any() and get(tw.binary("eq", half, 3.140625)).all()


@pytest.mark.parametrize("real", ["f32", "f64"])
@pytest.mark.parametrize("name", list(oracle.FUNCTIONS))
def test_functions_are_within_their_bounds(engine, name, real):
    count = budget(engine, 1, 1) * (100_000 if real == "f32" else 1000 if name == "gelu_erf" else 10_000)
    values = sweep(real, count)
    src, choices = put(engine, values, real), [(), *PARAMETERS.get(name, [])]
    for given in choices if engine.kind == "cpu" else choices[1:] or choices:
        found, exact = get(tw.eltwise(name, src, *given)), oracle.precisely(name, values, given, real)
        assert_within_bound(found, name, exact, real, f"{name}{given}", src=values)
        assert_all(np.isnan(found[np.isnan(values)]), f"{name}{given} of NaN")


@pytest.mark.parametrize("real", ["f32", "f64"])
@oracle.quietly
def test_binary_pow_is_within_its_bound(engine, real):
    rng, reach = np.random.default_rng(2), math.log(FLOATS[real].largest)
    bases = np.concatenate([rng.uniform(0.5, 2, 20_000), np.exp(rng.uniform(-reach, reach, 20_000))])
    exponents = rng.uniform(-reach, reach, bases.size) / np.log(bases)  # results of every size
    grid = all_pairs(*[np.concatenate([SPECIALS, edges(real)[::5]])] * 2)
    a, b = (oracle.convert(np.concatenate(pair), real) for pair in zip((bases, exponents), grid, strict=True))
    found = get(tw.binary("pow", put(engine, a, real), put(engine, b, real)))
    exact = oracle.ARITHMETIC["pow"][0](a.astype(np.longdouble), b.astype(np.longdouble))
    assert_within_bound(found, "pow", exact, real, binary=True, a=a, b=b)


def test_a_huge_power_of_a_base_near_one_is_within_its_bound(engine):
    rng = np.random.default_rng(0)
    a = np.concatenate([rng.uniform(1.3, 1.45, 20_000), rng.uniform(0.68, 0.76, 20_000)])
    b = rng.uniform(600, 705, a.size) / np.log(a)
    found = get(tw.binary("pow", put(engine, a, "f64"), put(engine, b, "f64")))
    assert_within_bound(found, "pow", a.astype(np.longdouble) ** b, "f64", binary=True, a=a, b=b)


@pytest.mark.parametrize("name", [name for name in oracle.ARITHMETIC if name != "pow"])
@oracle.quietly
def test_binary_functions_are_within_their_bounds(engine, name):
    a = sweep("f32", 2000)
    b = np.random.default_rng(3).permutation(a)
    found = get(tw.binary(name, put(engine, a, "f32"), put(engine, b, "f32")))
    exact = oracle.ARITHMETIC[name][0](a.astype(np.longdouble), b.astype(np.longdouble))
    assert_within_bound(found, name, exact, "f32", binary=True, a=a, b=b)


def test_pow_overflows_before_alpha_scales_it(engine):
    src = put(engine, [2.0**42, 2.0**43], "f32")
    assert get(tw.eltwise("pow", src, 0.25, 3.0)).tolist() == pytest.approx([2.0**124, math.inf], rel=1e-6)


@pytest.mark.parametrize("name", ["exp", "gelu_erf", "swish"])
def test_a_result_does_not_depend_on_its_position(engine, name):
    values = oracle.convert(np.random.default_rng(3).normal(0, 4, 203), "f32")
    src = put(engine, values, "f32")
    whole = get_codes(tw.eltwise(name, src))
    for start, length in ((1, 202), (5, 67), (190, 13), (7, 1)):
        assert_same(get_codes(tw.eltwise(name, src.view((length,), (start,)))), whole[start : start + length])


def test_rank_0_and_empty_tensors(engine):
    assert get(tw.binary("add", put(engine, 2.0, "f32"), put(engine, 0.5, "f32"))) == 2.5
    empty, full = put(engine, np.ones((0, 3)), "f32"), put(engine, np.ones((2, 3)), "f32")
    assert tw.eltwise("exp", empty).shape == tw.sum([empty, empty]).shape == (0, 3)
    assert_same(get(tw.concat([empty, full, empty])), np.ones((2, 3)))


def test_the_spare_half_byte_is_zeroed_except_in_a_view(engine):
    src, whole = put(engine, [1, 2, 3], "u8"), put(engine, [15] * 4, "u4")
    tw.reorder(src, out=whole.view((3,), (0,)))
    assert whole.tobytes() == b"\x21\xf3"
    tw.reorder(src, out=engine.create_memory(tw.MemoryDesc((3,), "u4"), whole))
    assert whole.tobytes() == b"\x21\x03"


@pytest.mark.parametrize("dtype", ["f4_e2m1", "s4", "u4"])
def test_arrays_of_one_half_byte_a_byte(dtype):
    holder = FLOATS[dtype].numpy if dtype in FLOATS else np.dtype({"s4": "int4", "u4": "uint4"}[dtype])
    codes = np.resize(every_code(dtype), (7, 37))
    assert_same(get_codes(tw.reorder(codes.view(holder))), codes)
    assert_same(tw.reorder(codes.view(holder), dtype="f32"), oracle.decode(codes, dtype).astype(float))

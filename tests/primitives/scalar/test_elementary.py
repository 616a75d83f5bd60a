"""NumPy's elementwise functions of floats: their bounds, their special values and their largest arguments."""

import math

import mpmath
import numpy as np
import oracle
import pytest
from harness import assert_all, assert_same, assert_within_bound, budget, get, get_codes, put, put_codes
from oracle import FLOATS
from values import (
    NARROW_FLOATS,
    SPECIALS,
    all_pairs,
    edges,
    every_code,
    interpreter,
    random_codes,
    sweep,
    with_neighbours,
)

import tilewise as tw
from tilewise.primitives.scalar.functions.catalogue import BINARY, UNARY
from tilewise.primitives.scalar.program import Operand, Recorder

REALS = pytest.mark.parametrize("real", ["f32", "f64"])
WIDER = {"f32": np.float64, "f64": np.longdouble}
FAMILIES = [
    ("sin", "cos", "tan"),
    ("asin", "acos", "atan", "deg2rad", "rad2deg", "reciprocal"),
    ("sinh", "cosh", "exp2", "expm1", "cbrt"),
    ("asinh", "acosh", "atanh", "log1p"),
    ("erf", "erfc"),
]


def results(engine, names, real, *operands):
    """Each function's name and values. On a device, where a kernel is slow to compile, they share one."""
    call = tw.eltwise if len(operands) == 1 else tw.binary
    sources = [put(engine, values, real) for values in operands]

    def every(*xs):
        return tuple(call(name, *xs) for name in names)

    return zip(names, map(get, (every if engine.kind == "cpu" else tw.fuse(every))(*sources)), strict=True)


def assert_signs(found, exact, context, **inputs):
    right = (np.signbit(found) == np.signbit(exact)) | np.isnan(exact)
    assert_all(right, f"the sign of {context}", found=found, exact=exact, **inputs)


@oracle.quietly
def check_family(engine, names, real, values):
    for name, found in results(engine, names, real, values):
        exact = oracle.ELEMENTARY[name](values.astype(WIDER[real]))
        assert_within_bound(found, name, exact, real, name, src=values)
        signed = (values != 0) | (name != "erf")  # mpmath has one zero
        assert_signs(found[signed], exact[signed], name, src=values[signed])
        if name in ("sin", "cos", "erf"):
            assert not (abs(found) > 1).any()


def test_each_function_is_in_a_family():
    assert sorted(name for family in FAMILIES for name in family) == sorted(oracle.ELEMENTARY)


@REALS
@pytest.mark.parametrize("names", FAMILIES, ids="-".join)
def test_functions_are_within_their_bounds(engine, names, real):
    count = budget(engine, 1, 1) * (50_000 if real == "f32" else 600 if "erf" in names else 10_000)
    rng, form = np.random.default_rng(4), FLOATS[real]
    top = math.log(form.largest)
    seams = [0.5, 1, 4, 6, 2.0**17, 2.0**40, 2.0**-60, 2.0 ** (form.mantissa + 5), top, top + math.log(2)]
    parts = [
        sweep(real, count),
        rng.uniform(-1, 1, count),
        rng.uniform(0, 11 if real == "f32" else 28, count // 2),
        rng.normal(0, 1, count) * 2.0 ** rng.integers(-30, 62, count),
        1 + rng.normal(0, 1, count // 4) * 2.0 ** rng.integers(-form.mantissa, 0, count // 4),
        with_neighbours([*seams, 128, 150, 1024, 1075], real),
    ]
    check_family(engine, names, real, oracle.convert(np.concatenate(parts), real))


def nearest_quarter_turns(real):
    """In each binade, the numbers closest to a multiple of pi / 2: its continued fraction finds them."""
    digits, found = FLOATS[real].mantissa + 1, []
    with mpmath.workprec(1400):
        for exponent in range(1 - digits, 2 - FLOATS[real].least_exponent - digits + 1):
            rest, older, newer = mpmath.frac(mpmath.ldexp(2, exponent) / mpmath.pi), 0, 1
            while (following := int(1 / rest) * newer + older) < 1 << digits:
                rest, older, newer = mpmath.frac(1 / rest), newer, following
            found += [math.ldexp(newer, exponent), math.ldexp(older, exponent)]
    return found


@REALS
def test_angles_close_to_quarter_turns(engine, real):
    hardest = nearest_quarter_turns(real)
    assert (16367173 * 2.0**72 if real == "f32" else 6381956970095103 * 2.0**797) in hardest
    values = with_neighbours([*hardest, *np.arange(4000) * (math.pi / 4)], real)
    check_family(engine, FAMILIES[0], real, values)


@pytest.mark.parametrize(
    ("real", "angles", "sines"),
    [
        ("f32", [1e9, 1e30, 2.0**-126, 1e8], [0.54584345, -0.79116344, 2.0**-126, 0.93163903]),
        ("f64", [2.0**55, 2.0**-126], [-0.79207844079082798, 2.0**-126]),
    ],
)
def test_huge_angles_leave_their_neighbours_alone(engine, real, angles, sines):
    angles, sines = (oracle.convert(np.resize(each, 203), real) for each in (angles, sines))
    found = dict(results(engine, FAMILIES[0], real, angles))["sin"]
    assert_all(abs(found - sines) <= oracle.ulp(sines, real) * (abs(angles) > 1), real, found=found)


def test_a_reduction_may_hold_huge_angles(engine):
    values = oracle.convert(np.resize([0.5, 1e9, -3.0, 1e30, 2.0], (3, 131)), "f32")
    found = get(tw.fuse(lambda x: tw.eltwise("sin", x).sum(1))(put(engine, values, "f32")))
    np.testing.assert_allclose(found, np.sin(values).sum(1), atol=1e-4)


@REALS
def test_results_that_a_type_holds_are_exact(real):
    cpu, whole = tw.engine("cpu"), np.arange(-255.0, 256)
    powers = np.arange(-149, 128) if real == "f32" else np.arange(-1074, 1024)
    cases = [
        ("cbrt", whole**3, whole),
        ("exp2", powers, np.ldexp(1.0, powers)),
        *((name, [0.0, -0.0], 1.0) for name in ("cos", "cosh", "erfc")),
        *((name, [1.0], 0.0) for name in ("acos", "acosh")),
        ("erf", [0.0, -0.0, 6.0, -math.inf], [0.0, -0.0, 1.0, -1.0]),
        ("erfc", [-6.0, math.inf], [2.0, 0.0]),
        ("expm1", [-40.0, -math.inf], -1.0),
    ]
    for name, values, expected in cases:
        assert_same(get(tw.eltwise(name, put(cpu, values, real))), np.array(expected), name, True)
    assert_same(get(tw.binary("hypot", put(cpu, 3 * whole, real), put(cpu, 4 * whole, real))), 5 * abs(whole))
    assert_same(get(tw.binary("logaddexp2", put(cpu, whole, real), put(cpu, whole, real))), whole + 1)


def pairs(real):
    """Special values with each other, any two bit patterns, and numbers whose ratio is of every length."""
    rng, few = np.random.default_rng(5), np.concatenate([SPECIALS, [0.1, -0.1], edges(real)[::11]])
    few = np.concatenate([few, [FLOATS[real].largest, *oracle.ulp(np.zeros(1), real) * [1, 3, -7]]])
    patterns = oracle.decode(random_codes(real, 20_000), real).reshape(2, -1)
    near = rng.normal(0, 3, (2, 20_000))
    with np.errstate(all="ignore"):
        apart = near * [2.0 ** rng.integers(0, 60, 20_000), np.ones(20_000)]
        alike = near[:, :10_000] * patterns[0]
    multiples = oracle.convert(near[1], real) * [rng.integers(-999, 999, 20_000), np.ones(20_000)]
    return oracle.convert(np.hstack([all_pairs(few, few), patterns, near, apart, alike, multiples]), real)


@REALS
@oracle.quietly
def test_functions_of_two_are_within_their_bounds(engine, real):
    a, b = pairs(real)
    for name, found in results(engine, list(oracle.ELEMENTARY_PAIRS), real, a, b):
        exact = oracle.ELEMENTARY_PAIRS[name](a.astype(WIDER[real]), b.astype(WIDER[real]))
        assert_within_bound(found, name, exact, real, name, binary=True, a=a, b=b)
        if name in ("atan2", "hypot"):
            assert_signs(found, exact, name, a=a, b=b)


@REALS
@oracle.quietly
def test_exact_functions_give_what_numpy_does(engine, real):
    values = sweep(real, 5000)
    for name, found in results(engine, list(oracle.AS_NUMPY), real, values):
        expected = oracle.AS_NUMPY[name](values.astype(FLOATS[real].numpy)).astype(float)
        assert_same(found, expected, name, signed_zeros=True, src=values)


@REALS
@oracle.quietly
def test_exact_functions_of_two_give_what_numpy_does(engine, real):
    a, b = pairs(real)
    for name, found in results(engine, [n for n in oracle.AS_NUMPY_PAIRS if n != "ldexp"], real, a, b):
        expected = oracle.AS_NUMPY_PAIRS[name](a.astype(FLOATS[real].numpy), b.astype(FLOATS[real].numpy))
        if name in ("fmin", "fmax"):  # between zeros, NumPy's choice depends on the processor
            expected = np.where(a == b, a, expected)
        assert_same(found, expected.astype(float), name, signed_zeros=True, a=a, b=b)


def test_floats_divide_as_in_python(engine):
    a, b = np.resize([1.0, 0.0], 203), np.resize([0.1, -1.0], 203)
    found = dict(results(engine, ["floor_divide", "mod"], "f64", a, b))
    assert_same(found["floor_divide"], np.resize([9.0, -0.0], 203), signed_zeros=True)
    assert_same(found["mod"], np.resize([0.09999999999999995, -0.0], 203), signed_zeros=True)


@REALS
def test_the_sign_of_a_nan_is_kept_or_turned(engine, real):
    codes = oracle.encode(np.resize([math.nan, -math.nan, 0.0, -0.0], 203), real)
    top, src = codes.dtype.type(1 << FLOATS[real].bits - 1), put_codes(engine, codes, real)
    negated, copied, signs = tw.fuse(
        lambda x: (tw.eltwise("neg", x), tw.binary("copysign", 2.0, x), tw.eltwise("signbit", x))
    )(src)
    assert_same(get_codes(negated), codes ^ top)
    assert_same(get(copied), np.where(codes & top, -2.0, 2.0))
    assert_same(get(signs), codes // top)


@pytest.mark.parametrize(("real", "whole"), [("f32", "s32"), ("f64", "s64"), ("f16", "u8")])
@oracle.quietly
def test_ldexp_rounds_once(engine, real, whole):
    rng, reach = np.random.default_rng(6), 300 if real == "f32" else 2200
    a, n = all_pairs(np.concatenate([SPECIALS, edges(real)[::9]]), edges(whole))
    a = np.concatenate([a, oracle.decode(random_codes(real, 30_000), real)])
    n = np.concatenate([n, oracle.convert(rng.integers(-reach, reach, 30_000).astype(object), whole)])
    exact = np.ldexp(a.astype(np.longdouble), np.clip(n, -5000, 5000).astype(int))
    result = tw.binary("ldexp", put(engine, a, real), put(engine, n, whole))
    assert result.dtype == real
    assert_same(get(result), exact.astype(FLOATS[real].numpy).astype(float), signed_zeros=True, a=a, n=n)


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
@oracle.quietly
def test_narrow_floats_step_to_their_own_neighbours(dtype):
    cpu, values = tw.engine("cpu"), oracle.decode(every_code(dtype), dtype)
    held = np.unique(values[values == values])
    src, place = put(cpu, held, dtype), np.arange(len(held))
    for goal, step in ((held[-1], 1), (held[0], -1)):
        found = get(tw.binary("nextafter", src, float(goal)))
        assert_same(found, held[np.clip(place + step, 0, len(held) - 1)], src=held)
    inner = abs(held) < FLOATS[dtype].largest
    gaps = held[(place + np.where(held < 0, -1, 1))[inner]] - held[inner]
    assert_same(get(tw.eltwise("spacing", src))[inner], gaps, src=held[inner])


def test_a_fused_value_steps_in_its_own_type():
    x = np.float16([1, -3, 0, 1000.5])
    step, gap = tw.fuse(lambda x: (tw.binary("nextafter", x * 2, 9e9), tw.eltwise("spacing", abs(x) * 2)))(x)
    assert_same(step, np.nextafter(x * 2, np.float16(np.inf)))
    assert_same(gap, np.spacing(abs(x) * 2))


def test_result_types():
    def unary(name, dtype):
        return tw.Eltwise(name, tw.MemoryDesc((2,), dtype)).dst.dtype

    def binary(name, *terms):
        return tw.Binary(
            name, *(tw.MemoryDesc((2,), x) if isinstance(x, str) else x for x in terms)
        ).dst.dtype

    for name in (*oracle.ELEMENTARY, "spacing", "mantissa", "arcsin"):
        assert [unary(name, dtype) for dtype in ("bf16", "f64", "s64", "bool")] == [
            "bf16",
            "f64",
            "f32",
            "f32",
        ]
    for dtype in ("f16", "f64", "u8"):
        assert [unary(name, dtype) for name in ("negative", "isnan", "exponent")] == [dtype, "bool", "s32"]
    for name in (*oracle.ELEMENTARY_PAIRS, "copysign", "heaviside", "nextafter", "ldexp", "arctan2"):
        assert [binary(name, *x) for x in (("f16", "s64"), ("s8", 2), (2.0, "u8"))] == ["f16", "f32", "f32"]
    with pytest.raises(tw.InvalidArguments, match="ldexp takes an integer as its second operand, not f32"):
        binary("ldexp", "f32", "f32")


def test_functions_of_integers_are_those_of_their_floats():
    n = np.arange(-40, 40, dtype=np.int16)
    for name in ("sin", "reciprocal", "spacing", "exponent"):
        assert_same(tw.eltwise(name, n), tw.eltwise(name, n.astype(np.float32)), name)
    for name in ("hypot", "nextafter", "ldexp"):
        assert_same(tw.binary(name, n, 3), tw.binary(name, n.astype(np.float32), 3), name)
        assert_same(
            tw.fuse(lambda n, name=name: tw.binary(name, n + n, 3))(n), tw.binary(name, n + n, 3), name
        )


def programs(op):
    return [program for stage in op.plan.stages for program, _ in stage.map_tasks]


def test_f32_needs_no_f64():
    """Some OpenCL devices have none."""
    x, n = tw.MemoryDesc((4,), "f32"), tw.MemoryDesc((4,), "s32")
    ops = [tw.Eltwise(name, n if row.integers_only else x) for name, row in UNARY.items()]
    ops += [
        tw.Binary(name, n if row.integers_only else x, n if row.integers_only or row.second_is_integer else x)
        for name, row in BINARY.items()
    ]
    for op in ops:
        for program in programs(op):
            routines = [step.literal.program for step in program.code if step.op == "rare"]
            assert not any(each.uses("f64") for each in (program, *routines)), op


def test_sin_and_cos_of_one_value_share_their_work():
    def multiplications(*names):
        recorder, operand = Recorder(), Operand(tw.MemoryDesc((), "f32").dtype)
        x = recorder.input(operand).bitcast()
        program, _ = recorder.finish(
            [UNARY[name].float_form(x).bitcast() for name in names], [operand] * len(names)
        )
        return sum(step.op in ("mul", "fma") for step in program.code)

    assert multiplications("sin", "cos") == multiplications("sin")


@REALS
def test_the_interpreter_agrees(real):
    cpu, values = tw.engine("cpu"), sweep(real, 100)
    src = put(cpu, values, real)
    for name, function in oracle.ELEMENTARY.items():
        dst = cpu.create_memory(src.desc)
        interpreter(tw.Eltwise(name, src.desc)).create().execute(src, dst=dst)
        with np.errstate(all="ignore"):
            assert_within_bound(get(dst), name, function(values.astype(WIDER[real])), real, name, src=values)

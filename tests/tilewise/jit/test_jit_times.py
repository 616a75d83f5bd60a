"""Programs of dates and durations under `tw.jit` give just what NumPy gives, NaT included."""

import itertools
import warnings

import numpy as np
import pytest
from same import defined
from support import sample

import tilewise as tw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAT = -(2**63)
LONGEST = 2**63 - 1
# From 2.5, NumPy raises where times overflow, and warns of those that have no unit.
IS_STRICT = tuple(map(int, np.__version__.split(".")[:2])) >= (2, 5)
NOON, LATER = np.datetime64("1970-01-01T12:00"), np.datetime64("1970-01-01T12:05")


def times(dtype, seed, shape=(9, 31), step=7777):
    """Ticks on both sides of zero, with NaT among them in all rows but the first two."""
    ticks = sample(shape, np.int64, seed) * step
    ticks[2:][sample(shape, seed=seed + 50)[2:] > 14] = NAT
    return ticks.view(dtype)


def operands():
    return times("M8[s]", 0), times("M8[s]", 1), times("m8[s]", 2), times("m8[ms]", 3), sample((9, 31), int)


def jitted(body):
    return tw.jit(defined(f"def f(t, u, d, e, n, k=NOON):\n    {body}\n", NOON=NOON))


def assert_identical(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert type(ours) is type(theirs)
        assert (ours.dtype, ours.shape, ours.strides) == (theirs.dtype, theirs.shape, theirs.strides)
        if ours.dtype.kind in "mM":
            ours, theirs = ours.view(np.int64), theirs.view(np.int64)
        np.testing.assert_array_equal(ours, theirs)


def check(compiled, make=operands):
    ours, theirs = make(), make()
    assert_identical((*compiled(*ours), *ours), (*compiled.__wrapped__(*theirs), *theirs))


IN_ONE_REGION = [
    "return t - u, t + d, e + t, t - e, d - e, -d, abs(e), +d, d + n, t - n, t.T - k",
    "return t < u, t <= u, t > u, t >= u, t == u, t != u, d < e, d > n, t != k, t >= k",
    "return np.minimum(t, u), np.maximum(d, e), np.fmin(t, u), np.fmax(t, k), np.isnat(t), np.isfinite(d)",
    "return d / e, d // e, d % e, d / np.timedelta64(1, 'h'), (t - u) // np.timedelta64(1, 'D')",
    "return d * n, 3 * d, d * 0.3, (n / n) * d, d / n, d / 7, d / (n * 0.7), d * np.inf",
    "return np.where(t > np.datetime64('1970-01-02'), t, np.datetime64('NaT', 's')), np.where(n > 0, d, e)",
    "return t.astype('M8[h]'), e.astype('m8[7s]'), d.astype('m8[ns]'), (t - u).astype(int), d.astype(float)",
    "return n.astype('m8[D]') + t, (n * 2).astype('M8[W]'), t - np.datetime64('1971-03'), t - t[0, 0]",
    "return t.min(1), t.max(1), d.max(), t[0].max(), t.argmin(1), t.argmax(1), np.ptp(t, 1), t - t[1].min()",
    "return d.sum(1), d.mean(1), e.sum(), np.diff(t[0]).mean(), d[n > 0].sum()",
    "return np.diff(t), np.concatenate([d, e]), np.roll(t + d, 1), t[0][n] - k, np.full_like(t, k) - u",
    "t += d; u[1:] = t[:-1] - e[1:]; d *= 2; np.subtract(t, k, out=e); return ()",
    "w = t + d; w[np.isnat(w)] = k; w[n > 0] += e[n > 0].astype('m8[s]'); return (w,)",
]


@pytest.mark.parametrize("body", IN_ONE_REGION)
def test_kernels_give_numpys_answer(body, forced, regions):
    compiled = jitted(body)
    check(compiled)
    assert len(regions) == 1, compiled.explain(*operands())


def outcome(function, args):
    """Return a call's results or the message of its overflow, and the number of its deprecation warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            results = function(*args)
        except OverflowError as error:
            results = str(error)
    return results, sum(warning.category is DeprecationWarning for warning in caught)


WITHOUT_A_UNIT = [
    "d + 1, d > 0",
    "np.maximum(d, 0)",
    "np.where(n > 0, t, np.datetime64('NaT'))",
    "t + np.timedelta64(3)",
    "t + (np.timedelta64(3, 'h') - 1)",
]


@pytest.mark.parametrize("expression", WITHOUT_A_UNIT)
def test_a_time_without_a_unit_warns_as_often_as_in_numpy(expression, forced, regions):
    compiled = jitted(f"return t - u, {expression}")
    expected, expected_warnings = outcome(compiled.__wrapped__, operands())
    assert bool(expected_warnings) == IS_STRICT
    for _ in range(2):
        found, found_warnings = outcome(compiled, operands())
        assert_identical(found, expected)
        assert found_warnings == expected_warnings
    assert IS_STRICT or len(regions) == 2


LEFT_TO_NUMPY = [
    "return (t + d).astype('M8[M]'), (t + d).astype('M8[Y]') - u, (d * 2) // 7, np.sign(d * 2)",
    "w = t[:2] + d[:2]; return w[n[:2] > 0].max(), np.clip(t + d, u, k), np.nanmin(t + d), (d * 2).view('q')",
    "return (n * 0.5).astype('m8[s]'), (d * 2).astype('M8[s]'), (t + d).astype('M8')",
    "return (d * 2).astype('>m8[s]'), (d * 2).any(), (t + d).astype(bool)",
    "return (np.searchsorted(np.sort(t[0] + d[0]), u + d),)",
]


@pytest.mark.parametrize("body", LEFT_TO_NUMPY)
def test_what_has_no_rule_is_still_right(body, forced):
    check(jitted(body))


@pytest.mark.parametrize(
    "body",
    ["(t + d) + u", "(t + d).sum()", "(t + d).mean()", "d += t - e", "n += d * 2", "n[d * 0]", "t - 0.5"],
)
def test_errors_are_numpys(body, forced):
    compiled = jitted(body)
    with pytest.raises((TypeError, IndexError)) as expected:
        compiled.__wrapped__(*operands())
    with pytest.raises(expected.type):
        compiled(*operands())


def test_a_scalar_may_change_its_value_and_its_unit(forced, regions):
    compiled = jitted("return t - k, t > k")
    scalars = [NOON, LATER, np.datetime64(5, "ms"), np.datetime64(5, "D"), np.datetime64("NaT", "us")]
    for k in scalars:
        check(compiled, lambda k=k: (*operands(), k))
    assert len(regions) == len(scalars)


def test_the_clock_is_read_at_each_call(forced):
    compiled = jitted("return t + d - np.datetime64('now')")
    assert "not a plain date" in str(compiled.explain(*operands()))


def check_overflow(compiled, make):
    """Check a call that overflows. It wraps, or raises with the same writes, as NumPy does."""
    ours, theirs = make(), make()
    (found, _), (expected, _) = outcome(compiled, ours), outcome(compiled.__wrapped__, theirs)
    assert isinstance(found, str) == isinstance(expected, str) == IS_STRICT
    if IS_STRICT:
        assert found == expected
    else:
        assert_identical(found, expected)
    assert_identical(ours, theirs)


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(["W", "3h", "10m", "ns"], 2)))
def test_units_convert_as_in_numpy_even_where_they_overflow(old, new, forced, regions):
    fitting = [0, 1, -1, 17, -17, 18, -18, NAT]
    extreme = [*fitting, 10**15, -(10**15), NAT + 1, LONGEST]
    for kind in "mM":
        compiled, dtype = jitted(f"return (t.astype('{kind}8[{new}]'),)"), f"{kind}8[{old}]"
        check(compiled, lambda dtype=dtype: [np.array(fitting).view(dtype)] * 5)
        check_overflow(compiled, lambda dtype=dtype: [np.array(extreme).view(dtype)] * 5)
    assert len(regions) == (2 if IS_STRICT else 4)


def test_extreme_ticks_are_as_in_numpy(forced, regions):
    ticks = np.array([0, 1, -1, 2, -2, 2**53 + 1, 2**62, NAT, NAT + 1, LONGEST])
    durations = ticks.view("m8[s]")
    args = ticks, ticks, durations[:, None], durations, ticks
    check(jitted("return d / n, d // e, d % e, d / e, np.fmin(d, e), d <= e"), lambda: args)
    assert len(regions) == 1
    check_overflow(jitted("return d + e, d - e, d * n"), lambda: args)
    assert len(regions) == (1 if IS_STRICT else 2)


# Each has ticks with which it just fits, and ticks with which it overflows, if only to NaT.
OVERFLOWS = [
    ("return (t + d,)", 2**62 - 1, 2**62),
    ("return (d + d,)", 1 - 2**62, -(2**62)),
    ("return ((-d - d)[:2],)", 2**62 - 1, 2**62 + 1),
    ("return (t - u,)", 2**62 - 1, 2**62),
    ("return (d * 4,)", 2**61 - 1, 2**61),
    ("return (n * d,)", 3_037_000_499, 3_037_000_500),
    ("return (t < n.astype('M8[ms]'),)", LONGEST // 1000, LONGEST // 1000 + 1),
    ("return (np.where(n > 0, e, d),)", -(LONGEST // 1000), -(LONGEST // 1000) - 1),
    ("return ((u.astype('M8[ms]') + e)[:2],)", LONGEST // 1000, LONGEST // 1000 + 1),
    ("return (u[:2] + e[:2] - k,)", LONGEST // 1001, LONGEST // 1000 + 1),
    ("return (np.concatenate([d[1:], d[1:], -d[1:]]).sum(),)", 2**61, 2**62 + 9),
    ("e += e; d += d; return ()", 2**62 - 1, 2**62),
]


@pytest.mark.parametrize(("body", "fitting", "overflowing"), OVERFLOWS)
def test_kernels_run_until_numpy_overflows(body, fitting, overflowing, forced, regions):
    def make(extreme):
        n = np.array([NAT, 5, -7, extreme])
        t, u, d = n.astype("M8[s]"), (-n).astype("M8[s]"), n.astype("m8[s]")
        return t, u, d, np.array([1, 2, NAT, 0]).view("m8[ms]"), n, np.datetime64(extreme, "s")

    compiled = jitted(body)
    check(compiled, lambda: make(fitting))
    assert len(regions) == 1
    check_overflow(compiled, lambda: make(overflowing))
    assert IS_STRICT or len(regions) == 2


def test_a_formula_pays_and_a_copy_does_not(regions):
    t, u = times("M8[s]", 0, 200_000), times("M8[s]", 1, 200_000)
    check(jitted("return (t.copy(),)"), lambda: (t, u, t, t, t))
    assert not regions
    check(jitted("return (np.where(t > k, (t - u) / np.timedelta64(1, 'h'), 0),)"), lambda: (t, u, t, t, t))
    assert len(regions) == 1

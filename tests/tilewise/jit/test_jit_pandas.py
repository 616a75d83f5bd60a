"""Code in pandas under `tw.jit` gives just what pandas gives."""

import itertools
import random

import numpy as np
import pytest
from conftest import need
from labelled import check, pd
from same import defined

import tilewise as tw

ROWS = 200
pytestmark = pytest.mark.usefixtures("forced")


def frame():
    rng = np.random.default_rng(0)
    a = rng.uniform(1, 9, ROWS)
    a[rng.random(ROWS) < 0.1] = np.nan
    columns = {
        "a": a,
        "b": rng.uniform(1, 2, ROWS),
        "f": rng.choice([0.1, 0.5, 1.7, 3], ROWS).astype("f4"),
        "n": rng.integers(-9, 9, ROWS),
        "i": rng.integers(0, 9, ROWS).astype("i4"),
        "m": rng.random(ROWS) < 0.5,
        "key": rng.choice(["x", "y"], ROWS),
    }
    df = pd.DataFrame(columns, pd.date_range("2020-01-01", periods=ROWS, freq="h", name="when"))
    df.attrs = {"source": ["test"]}
    return df


def operands():
    df = frame()
    return df, df.a, df.b, df.f, df.n, df.i, df.m


def jitted(body):
    body = body if "return" in body else f"return {body}"
    return tw.jit(defined(f"def g(df, a, b, f, n, i, m, k=2.5):\n    {body}\n", "g", pd=pd))


IN_ONE_REGION = [
    "df.a * df['b'] + k, a * a - 1",
    "np.exp(-a / 10) * f - n, np.hypot(a, b), np.add(f, np.float64(2)), np.float64(2) * f",
    "(a > 5) & (b < 1.5) | ~m ^ (f > 0.1), f > np.float64(0.1)",
    "n * 3 // 2 % 5 - n**2, a // 2, -a % 3, abs(n) / i",
    "a.where(b > 1.5).fillna(b) + a.mask(m, 0) + n.where(m, 3) + f.where(m, 0.5)",
    "(a * 2).clip(3, 9) + a.clip(lower=b) + b.clip(upper=a) + np.clip(n, 0, 4) + a.isna() * a.notna().abs()",
    "(b * 10).astype(int), n.astype('f4') * 2, (a + 1).astype(bool)",
    "np.where(a > 4, b, n) * a + np.select([m, a > 3], [a, b], 0) + b.values * df.b.to_numpy()",
    "(a - a.mean()) / a.std(), (f - f.min()) / f.max(), (n * 2).sum(), (a * 2).count(), (a > 8).any()",
    "(a * 2).max(), (n + 1).min(), (b * 2).var(ddof=0), (a > 3).mean(), (a > 3).sum(), a.fillna(a.mean())",
    "a - a.shift(), (n * 2).shift(-3), (f * 2).diff(2), (a + 1).pct_change()",
    "(a * 2).cumsum(), (a + 1).cumsum(skipna=False), (i * 2).cumsum(), m.cumsum()",
    "(a * 2).rolling(20, min_periods=2).mean() - n.rolling(4, center=True).max() + f.rolling(window=3).sum()",
    "sum(df[name] * 2 for name in ('a', 'b', 'n'))",
]


@pytest.mark.parametrize("body", IN_ONE_REGION)
def test_one_region_gives_what_pandas_gives(body, regions):
    compiled = jitted(body)
    result = check(compiled, operands)
    report = compiled.explain(*operands())
    assert len(regions) == 2 and "NumPy:" not in report, (result, report)


LEFT_IN_PART = [
    "a * 2 + b.shift(freq='2h') * 3",
    "a * 2 + b[::-1] * 3, a * 2 + b.rename_axis('other')",
    "a * 2 > b[::-1]",
    "c = b.set_axis(pd.DatetimeIndex(b.index, freq=None)); return c * 2 + a, a * 2 + c",
    "a * 2 + n.astype('Int64') * 2, df.key.astype('category') == 'x', (df.key + 'z') * 2",
    "n * 2 // i, n % i, a // (n * 1.0), 5 // n, (n * 2) & i, -m, m & 1",
    "n.where(m), n.where(n < 99), f.where(m, 0.1), i.where(m, 1e10), n.clip(0.5, 3), m.where(m)",
    "a.clip(7, 2), a.clip(np.nan, 4), f.fillna(0.1), a.clip(b * 4, b), a.clip(5, b)",
    "a.clip(b * 4, 5), n.diff(), m.shift()",
    "(a * 2).astype(int)",
    "(b - 1.5).astype('u1')",
    "(a * np.nan).mean(), (a * np.nan).max(), (a / 0).max(), (a * 2).sum(skipna=False), (a * np.nan).sum()",
    "(a / n).rolling(3).mean(), a.rolling('3h').mean(), a.rolling(500).sum()",
    "a.rolling(3, min_periods=0).sum()",
    "df['c'] = df.a * 2 + df.b; df['a'] = df.c / df.a; df.b = df.b * 2 + 1; return df.a - df.b",
    "df.assign(c=df.a * 2 + df.b, d=lambda x: x.c * 2 + x.a).pipe(lambda x: x.d * 2 - x.c)",
    "df.loc[(a > 2) & (b < 1.5), 'n'] = 0; return df[df.a * 2 > df.n]",
    "(a * 2 + b).groupby(df.key).transform('mean') * 2 - a, np.log((a * b).resample('D').sum() + 1)",
    "r = a * 2; s = r; r += b; r.iloc[0] = 0; return r, s, a",
    "df['a'][a * 2 > 5] = 0; (a * 2).fillna(0, inplace=True); df.a.clip(1, 2, inplace=True); return df",
    "(a * 2).values[0] = 1; return a",
    "c = a.set_flags(allows_duplicate_labels=False); return c * 2 + b",
    "df[['a', 'b']] * 2 + 1, df[['a', 'a']]['a'] * 2, df.size * a",
    "a * 2 + df['missing']",
    "a * 2 + np.ones(3)",
    "a * 2 + np.ones((200, 1))",
    "i * 2 + 2**40",
    "m / m",
    "(a.max() - a.min()) * f, 1 / (n * 0).max()",
]


@pytest.mark.parametrize("body", LEFT_IN_PART)
def test_pandas_does_what_has_no_rule(body):
    check(jitted(body), operands)


def test_one_function_follows_the_options_as_they_change(monkeypatch, regions):
    need("numexpr"), need("bottleneck")
    monkeypatch.setattr(pd.core.computation.expressions, "_MIN_ELEMENTS", ROWS - 1)
    compiled = jitted(
        "f * 0.1, f > 0.1, i + 1, i * f, i / i, 2 - f, (-b / (n * 0)) ** 0.5, m * f, a.std(), f / f.max()"
    )
    for numexpr, bottleneck in itertools.product([True, False], repeat=2):
        with pd.option_context("compute.use_numexpr", numexpr, "compute.use_bottleneck", bottleneck):
            products, *_ = check(compiled, operands)
            assert products.dtype == ("f8" if numexpr else "f4")
    assert len(regions) == 4


def random_formula(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "f", "n", "i", "df.a", "df['n']"])
    a, b = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    forms = [
        *(f"({a} {symbol} {b})" for symbol in "+-*"),
        *(f"(k * {a})", f"(3 - {a})", f"{a}.abs()", f"np.minimum({a}, {b})", f"{a}.fillna({b})"),
        *(
            f"{a}.where(m, {b})",
            f"{a}.mask(n > 0)",
            f"{a}.clip(-3, 4)",
            f"{a}.shift(2)",
            f"({a} - {b}.max())",
        ),
    ]
    return rng.choice(forms)


def disturbed(rng, series):
    """The Series with other labels, or in another type."""
    changes = [
        lambda: series.shift(rng.choice([0, 0, 3]), freq="h"),
        lambda: series.rename(rng.choice([None, "a", ("a", 1), 0])),
        lambda: pd.Series(series.to_numpy(), series.index.copy(deep=True)),
        lambda: series.fillna(3).astype(rng.choice(["i2", "i8", "f8", "Float64"])),
        lambda: series,
    ]
    return rng.choice(changes)()


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_on_disturbed_operands(seed):
    compiled = jitted(random_formula(random.Random(seed), 3))
    for attempt in range(2):

        def make(attempt=attempt):
            rng, (df, *columns, m) = random.Random(100 * seed + attempt), operands()
            return df, *(disturbed(rng, column) for column in columns), m

        check(compiled, make)


def test_no_write_leaks_into_another_object(regions):
    @tw.jit
    def columns(df):
        twice = df.b * 2  # The region starts here, and so takes the later columns itself.
        first, second, total, other = df.a, df.a, df.a * 2 + twice, df.a * 2 + twice
        df["c"] = total
        return first, second, total, other, df.b.clip(0, 9) * 1

    df = frame()
    results = columns(df)
    before = [series.copy() for series in (*results, df.a, df.b, df.c)]
    for place, result in enumerate(results):
        result.index.name = place
        result.iloc[:] = place
        result.attrs["source"].append(place)
        for series, copy in list(zip((*results, df.a, df.b, df.c), before, strict=True))[place + 1 :]:
            pd.testing.assert_series_equal(series, copy)
            assert series.attrs == {"source": ["test"]}
    assert len(regions) == 2 and columns(frame())[2].attrs == {"source": ["test"]}


def test_regions_start_in_the_functions_that_assign_and_pipe_call(regions):
    def scaled(df, k, convert):
        return df.c * k - df.d, convert is operands

    @tw.jit
    def chain(df):
        return df.assign(c=lambda x: x.a * 2 + x.b, d=lambda x: x.c * x.c - 1, e=1).pipe(scaled, 3, operands)

    check(chain, lambda: (frame(),))
    assert len(regions) == 3

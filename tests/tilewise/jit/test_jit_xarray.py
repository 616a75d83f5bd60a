"""Code in xarray under `tw.jit` gives just what xarray gives, in memory and over Dask."""

import random

import numpy as np
import pytest
from labelled import check, pd, xr
from same import defined

import tilewise as tw
from tilewise.jit.labels.labelling import _Replay

SHAPE = (20, 7, 9)
pytestmark = pytest.mark.usefixtures("forced")


def weather(seed=0):
    rng = np.random.default_rng(seed)
    dims = ("time", "lat", "lon")
    t = rng.uniform(1, 9, SHAPE)
    t[rng.random(SHAPE) < 0.1] = t[:, 0, 0] = np.nan
    ds = xr.Dataset(
        {
            "t": (dims, t, {"units": "K", "source": "model", "range": np.array([1.0, 9.0])}),
            "q": (dims, rng.uniform(1, 2, SHAPE).astype("f4"), {"units": "1", "source": "model"}),
            "n": (dims, rng.integers(-9, 9, SHAPE).astype("i2")),
            "w": (("lon", "lat"), rng.uniform(1, 2, SHAPE[:0:-1]), {"long_name": "weight"}),
        },
        {
            "time": pd.date_range("2020-01-01", periods=SHAPE[0], freq="10D"),
            "lat": ("lat", np.linspace(-60, 60, SHAPE[1]), {"units": "degrees_north"}),
            "lon": np.arange(SHAPE[2]),
            "area": (("lat", "lon"), rng.random(SHAPE[1:]), {"units": "m2"}),
            "day": ("time", np.arange(SHAPE[0])),
            "height": 2.0,
        },
        {"title": "test", "history": ["made"]},
    )
    ds.t.encoding = {"dtype": np.dtype("i2"), "preferred_chunks": {"time": 1}}
    ds.time.encoding = {"units": "days since 2020-01-01"}
    return ds


def operands(chunks=None):
    ds = weather().chunk(chunks) if chunks else weather()
    return ds, ds.t, ds.q, ds.n, ds.w


def jitted(body):
    body = body if "return" in body else f"return {body}"
    return tw.jit(defined(f"def f(ds, t, q, n, w, k=2.5):\n    {body}\n", xr=xr, helper=helper))


def helper(x, scale=2):
    return np.sqrt(abs(x)) * scale


ELEMENTWISE = [
    "ds.t * ds['q'] + k",
    "np.exp(-t / 10) * w - n",
    "w * t + helper(q)",
    "(t > 5) & (w < 1.5) | ~(n == 0)",
    "n * 3 // 2 % 5 - n**2, 2 - q",
    "xr.where(t > 4, q, 0.1) * 2, xr.where(n > 0, 1, w, keep_attrs=False)",
    "t.where(q > 1.5).fillna(w) + n.where(n > 0) * n.where(w > 1.5, -1)",
    "(t * 2).clip(3, 9) + q.clip(max=w) + n.astype('f4') + t.isnull() - t.notnull().astype(int)",
    "(ds - 1) * ds / w",
    "np.maximum(ds, 2).where(ds > 3).fillna(0)",
    "scaled = ds * k; return scaled.t + scaled['q']",
    "t * ds.lat * ds.area + (t > t.lat)",
    "t * ds.lon.values + np.float32(2) * q",
    "(t + 1) * (ds.height * 2)",
    "r = t * 2 + q; return r, r, [r, ds.q]",
]
ACROSS_ELEMENTS = [
    "(t - t.mean('time')) / t.std('time')",
    "(t * w).sum(['lat', 'lon']), (t * 2).sum(), (n + 1).sum('lon'), (t * 2).count('time')",
    "(t + 1).mean('lat', skipna=False), (q * 2).var('time', ddof=1), (n * 2).mean(dim='time')",
    "(t + 1).max('time') - t.min('time', keep_attrs=False), (t > 8).any('lon'), (t > 2).all()",
    "(ds * 2).mean(('lat', 'lon'))",
    "t - t.shift(time=5), (n * 2).shift({'lon': -1}), n.shift(lat=2, fill_value=7) + 1",
    "(t * 2).diff('time') / q.diff('time'), (n + 1).diff('lon')",
    "(t * 2).cumsum('time'), (t + 1).cumsum('lat', skipna=False), (n * 2).cumsum(dim='lon')",
    "(t * 2).rolling(time=5, min_periods=2).mean() - t.rolling(time=4, center=True).max()",
    "t.rolling(lon=3).std(), 1 + q.rolling({'time': 7}, min_periods=1, center=True).sum()",
    "np.where(t > 4, q, n) + (t * 2).values + q.data, np.clip(t, 2, 5) * 2",
]


@pytest.mark.parametrize("body", ELEMENTWISE + ACROSS_ELEMENTS)
def test_one_region_gives_what_xarray_gives(body, regions):
    compiled = jitted(body)
    result = check(compiled, operands)
    report = compiled.explain(*operands())
    assert len(regions) == 2 and "NumPy:" not in report, (result, report)


@pytest.mark.parametrize("body", ELEMENTWISE)
def test_one_region_stays_lazy_over_dask(body, regions):
    compiled = jitted(body)
    report = compiled.explain(*operands({"time": 10}))
    assert len(regions) == 1 and "NumPy:" not in report, report
    check(compiled, lambda: operands({"time": 10}))


LEFT_IN_PART = [
    "t * np.cos(np.deg2rad(ds.lat)) * np.arange(9.0) + 1",
    "t * 2 + t.isel(time=slice(3, None)) * 3",
    "t * 2 + q.assign_coords(lon=q.lon + 4) * 3",
    "t * 2 + q.assign_coords(lon=q.lon * 1.0) * 3",
    "t * 2 + q.isel(lat=slice(None, None, -1)) * 3",
    "t * 2 + q.drop_vars(['time', 'day'])[1:] * 3",
    "a, b = t.isel(time=0), q.isel(time=1); return a * 2 + b, a * b * t, b * 2 + b",
    "b = q.assign_coords(area=q.area + 1, height=3); return t * 2 + b, np.hypot(t, b), (t + b) * t",
    "b = q.assign_coords(area=q.area.T); return t * 2 + b",
    "a = t[:1].drop_vars(['time', 'day']); return a * 2 + q",
    "a = t.transpose('lon', ...); return a * 2 + q, q * 2 + a, (a + 1).sum('lat')",
    "a = t.stack(z=('lat', 'lon')); return a * 2 + a",
    "(t * 2).groupby('time.month') - (t + 1).groupby('time.month').mean()",
    "np.exp((t * 2 + q).resample(time='MS').mean() / 9) + 1",
    "(t * 2 + 1).weighted(w).mean(('lat', 'lon')) * 2",
    "ds['u'] = ds.t * 2 + ds.q; ds['v'] = ds.u * ds.u - 1; return ds.assign(x=ds.v / 2 + 1)",
    "r = t * 2 + q; r.attrs['units'] = 'm'; r.name = 'r'; r += 1; return r * 2 + r",
    "r = t * 2; r.values[0] = 1; t.values[1] = 5; return r + t",
    "ds * 2 + ds[['t', 'q']], ds.mean('time') * 2, ds.shift(time=1) * 2",
    "(t * 2).where(q > 1.9, drop=True), (t * 2).where(lambda x: x > 4), t.sum('time', min_count=1) * 2",
    "t.diff('time') * 2 + t, t.diff('time').diff('time'), t.diff('lon', label='lower') * 2",
    "t.astype(t.dtype, copy=False), t.shift(time=0), t.shift(time=25) * 2, t.mean([])",
    "(t * 2).rolling(time=30).mean()",
    "(t / (n * 1.0)).rolling(time=3).mean(), (t * 2).rolling(time=3, lat=2).mean(), n.rolling(time=3).sum()",
    "(t[:1] * 2).var('time', ddof=1, skipna=False), (t[:2] * 2).diff('time') * 2",
    "a = t.drop_vars('area').assign_coords(lat=t.lat.values); return xr.where(a > 2, t, 0), a",
    "r = ds * 2; x = r.t; x.attrs['new'] = 1; return r",
    "n * 2 + 100_000",
    "(t * 2).mean('depth')",
    "t * 2 + ds.missing",
    "t * 2 + np.ones(7)",
    "t * 2 + np.ones((2, 20, 7, 9))",
    "((n * 2) ** n).compute()",
    "bool(t * 2 > 0)",
    "t * 2 + q.to_series()",
    "(ds.time - ds.time[0]) * 2 + ds.time, t * 2j + 1, t.astype('f2') * 2",
    "isinstance(t * 2, np.ndarray), (t * 2).shape, len(t + 1), t.attrs['units'], float((t * 2).max())",
]


@pytest.mark.parametrize("chunks", [None, {"time": 10}], ids=["memory", "dask"])
@pytest.mark.parametrize("body", LEFT_IN_PART)
def test_xarray_does_what_has_no_rule(body, chunks):
    check(jitted(body), lambda: operands(chunks))


OPTIONS = [
    {"keep_attrs": False},
    {"keep_attrs": True},
    {"arithmetic_join": "outer"},
    {"arithmetic_join": "exact"},
    {"arithmetic_broadcast": False},
    {"use_numbagg": False},
    {"use_numbagg": False, "use_bottleneck": False},
]


def test_one_function_follows_the_options_as_they_change(regions):
    compiled = jitted(
        "np.exp(q) * q - q.mean('time'), (q + 1).rolling(time=3).mean(), q.std(), t * 2 + t[1:], t * w"
    )
    for options in [{}, *OPTIONS]:
        with xr.set_options(**options):
            check(compiled, operands)
    assert len(regions) > len(OPTIONS)


def random_formula(rng, depth):
    if not depth:
        return rng.choice(["t", "q", "n", "w", "ds.t", "ds['q']"])
    a, b = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    forms = [
        *(f"({a} {symbol} {b})" for symbol in "+-*"),
        *(f"(k * {a})", f"(3 - {a})", f"abs({a})", f"np.minimum({a}, {b})", f"{a}.fillna({b})"),
        *(f"xr.where(n > 0, {a}, {b})", f"{a}.where(w > 1.5)", f"{a}.clip(-3, 4)", f"{a}.shift(lat=1)"),
        f"({a} - {b}.max('lon'))",
    ]
    return rng.choice(forms)


def disturbed(rng, array):
    """The array with other labels, another order of dimensions, or another type."""
    changes = [
        lambda: array.transpose(*rng.sample(array.dims, array.ndim)),
        lambda: array.assign_coords(lon=array.lon + rng.choice([0, 0, 2])),
        lambda: array.assign_coords(height=rng.choice([2.0, 10.0]), area=array.area * rng.choice([1, 2])),
        lambda: array.drop_vars(rng.choice(["lon", "area", "height"])),
        lambda: array.rename(rng.choice([None, "t", ("a", 1)])).assign_attrs(units=rng.choice(["K", 1])),
        lambda: array.fillna(3).astype(rng.choice(["i4", "i8", "f8"])),
        lambda: array.copy(deep=True),
    ]
    return rng.choice(changes)()


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_on_disturbed_operands(seed):
    compiled = jitted(random_formula(random.Random(seed), 3))
    for attempt in range(2):

        def make(attempt=attempt):
            rng, (ds, *arrays) = random.Random(100 * seed + attempt), operands()
            return ds, *(disturbed(rng, array) for array in arrays)

        check(compiled, make)


def test_new_labels_need_no_new_region_and_old_ones_no_replay(monkeypatch, regions):
    replays, replay = [], _Replay._templates
    monkeypatch.setattr(_Replay, "_templates", lambda *args: replays.append(0) or replay(*args))
    compiled, ds = tw.jit(lambda a, b: a * 2 + b), weather()
    for step in range(12):
        check(compiled, lambda step=step: (ds.t[step], ds.q[step]))
    assert (len(regions), len(replays)) == (12, 1)
    check(compiled, lambda: (ds.t[0], ds.q[1]))  # The scalar coordinates conflict.
    ds.t.attrs["range"][0] = 0
    assert check(compiled, lambda: (ds.t[0], ds.q[0])).attrs["range"][0] == 0
    assert (len(regions), len(replays), len(compiled._prepared._variants)) == (14, 3, 1)


def test_a_change_to_a_result_reaches_no_other_object():
    compiled, ds = tw.jit(lambda a, b: (a * 2 + b, (a + b).rolling(time=2).sum())), weather()
    for result in compiled(ds.t, ds.q):
        result.values[...] = result.attrs["range"][...] = 0
        result.attrs["units"] = result.lat.attrs["units"] = result.encoding["dtype"] = "changed"
    result.area.values[...] = 0
    check(compiled, lambda: (ds.t, ds.q))
    xr.testing.assert_identical(ds, weather())


class Subclass(xr.DataArray):
    __slots__ = ()

    def __mul__(self, other):
        return self - other


class Attribute:
    """Its comparisons could run any code."""


def test_subclasses_and_unloaded_arrays_are_left_to_xarray(tmp_path, regions):
    compiled = tw.jit(lambda a: a * 2 * a)
    check(compiled, lambda: (Subclass(weather().t),))
    attribute = Attribute()
    assert compiled(weather().t.assign_attrs(units=attribute)).attrs["units"] is attribute
    weather()[["q"]].drop_attrs().to_netcdf(tmp_path / "q.nc", engine="scipy")
    with xr.open_dataset(tmp_path / "q.nc") as ours, xr.open_dataset(tmp_path / "q.nc") as theirs:
        xr.testing.assert_allclose(tw.jit(lambda a: a * 2)(ours.q), theirs.q * 2)
    assert not regions

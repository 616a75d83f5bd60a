"""Five jobs in xarray and pandas, written as a scientist would write them, with no thought of Tilewise."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

DAYS, LATITUDES, LONGITUDES = 120, 181, 360
ROWS = 4_000_000


class LabelledJob(NamedTuple):
    name: str
    function: Callable[..., Any]
    make: Callable[[np.random.Generator], tuple[Any, ...]]
    chunks: dict[str, int] | None = None  # for a job that also runs over Dask
    tolerance: float = 1e-4  # relative to the largest result


def reanalysis(rng: np.random.Generator) -> tuple[xr.Dataset]:
    """Daily fields in float32 on a grid of one degree, with a few missing values."""
    shape, dims = (DAYS, LATITUDES, LONGITUDES), ("time", "lat", "lon")

    def field(low: float, high: float, units: str) -> tuple[Any, ...]:
        values = low + (high - low) * rng.random(shape, np.float32)
        values[rng.random(shape, np.float32) < 0.001] = np.nan
        return dims, values, {"units": units}

    fields = {
        "t2m": field(285, 315, "K"),
        "d2m": field(270, 285, "K"),
        "sp": field(9e4, 1.03e5, "Pa"),
        "u10": field(-15, 15, "m s-1"),
        "v10": field(-15, 15, "m s-1"),
        "rn": field(0, 20, "MJ m-2"),
    }
    coords = {
        "time": pd.date_range("2020-01-01", periods=DAYS),
        "lat": np.linspace(-90, 90, LATITUDES),
        "lon": np.linspace(0, 359, LONGITUDES),
    }
    return (xr.Dataset(fields, coords),)


def vapour_pressure(celsius):
    return 0.6108 * np.exp(17.27 * celsius / (celsius + 237.3))


def heat_index(ds):
    """Rothfusz's regression, from the temperature and the dew point."""
    celsius = ds.t2m - 273.15
    rh = (100 * vapour_pressure(ds.d2m - 273.15) / vapour_pressure(celsius)).clip(0, 100)
    t = celsius * 9 / 5 + 32
    simple = 0.5 * (t + 61 + (t - 68) * 1.2 + rh * 0.094)
    full = (
        -42.379 + 2.04901523 * t + 10.14333127 * rh - 0.22475541 * t * rh - 6.83783e-3 * t**2
        - 5.481717e-2 * rh**2 + 1.22874e-3 * t**2 * rh + 8.5282e-4 * t * rh**2 - 1.99e-6 * t**2 * rh**2
    )  # fmt: skip
    index = (xr.where(ds.t2m < 299.8, simple, full) - 32) * 5 / 9
    return index.rename("heat_index").assign_attrs(units="degC")


def evapotranspiration(ds):
    """The Penman-Monteith equation of FAO 56, summed by month."""
    t = ds["t2m"] - 273.15
    wind = np.sqrt(ds["u10"] ** 2 + ds["v10"] ** 2) * 0.748
    saturated, actual = vapour_pressure(t), vapour_pressure(ds["d2m"] - 273.15)
    slope = 4098 * saturated / (t + 237.3) ** 2
    gamma = 0.665e-6 * ds["sp"]
    et0 = (0.408 * slope * ds["rn"] + gamma * 900 / (t + 273) * wind * (saturated - actual)) / (
        slope + gamma * (1 + 0.34 * wind)
    )
    return et0.clip(min=0).resample(time="MS").sum()


def warm_anomalies(ds):
    """The mean standardised anomaly above one deviation, weighted by area."""
    z = (ds.t2m - ds.t2m.mean("time")) / ds.t2m.std("time")
    weights = np.cos(np.deg2rad(ds.lat))
    excess = (z - 1).where(z > 1, 0)
    return (excess * weights).sum(("lat", "lon")) / (z.notnull() * weights).sum(("lat", "lon"))


def trips(rng: np.random.Generator) -> tuple[pd.DataFrame]:
    ends = {
        name: rng.normal(mean, 0.05, ROWS)
        for name, mean in [("lat0", 41), ("lon0", -74), ("lat1", 41), ("lon1", -74)]
    }
    return (pd.DataFrame({**ends, "seconds": rng.integers(0, 3600, ROWS), "fare": rng.gamma(3, 5, ROWS)}),)


def haversine(lat0, lon0, lat1, lon1):
    lat0, lon0, lat1, lon1 = map(np.radians, (lat0, lon0, lat1, lon1))
    a = np.sin((lat1 - lat0) / 2) ** 2 + np.cos(lat0) * np.cos(lat1) * np.sin((lon1 - lon0) / 2) ** 2
    return 2 * 6371 * np.arcsin(np.sqrt(a))


def trip_features(df):
    """Each trip's distance and speed, and whether it is plausible."""
    df = df.assign(km=haversine(df.lat0, df.lon0, df.lat1, df.lon1))
    df["kmh"] = (df["km"] / (df["seconds"] / 3600)).where(df["seconds"] > 60)
    df["is_plausible"] = (df.kmh > 1) & (df.kmh < 120) & (df.fare / df.km < 50)
    return df


def sensor(rng: np.random.Generator) -> tuple[pd.Series]:
    values = 20 + np.sin(np.arange(ROWS) / 500) + rng.standard_t(3, ROWS) / 10
    values[rng.random(ROWS) < 0.01] = np.nan
    return (pd.Series(values, pd.date_range("2020-01-01", periods=ROWS, freq="s"), name="celsius"),)


def despike(readings):
    """Replace what lies far from a moving mean, and give the rate of change."""
    mean = readings.rolling(61, center=True, min_periods=30).mean()
    deviation = readings.rolling(61, center=True, min_periods=30).std()
    clean = readings.mask((readings - mean).abs() > 3 * deviation).fillna(mean)
    return clean.diff() * 60


BY_MONTH = {"time": 30}
JOBS = [
    LabelledJob("heat index", heat_index, reanalysis, BY_MONTH),
    LabelledJob("evapotranspiration", evapotranspiration, reanalysis, BY_MONTH),
    LabelledJob("warm anomalies", warm_anomalies, reanalysis, BY_MONTH),
    LabelledJob("trip features", trip_features, trips, tolerance=1e-9),
    LabelledJob("despike", despike, sensor, tolerance=1e-9),
]

"""Compute temperature anomalies and a heat index with xarray, from more data than a Dask worker may hold.

The science is plain xarray. `tw.jit` turns each formula into one kernel for each chunk, and keeps the labels.
A source file has `t2m` and `d2m` in kelvin, along `time`, `lat` and `lon`.
"""

import argparse
import sys
import time

import dask
import dask.array
import numpy as np
import xarray as xr
from dask.distributed import Client, LocalCluster

import tilewise as tw

GRID = {"lat": np.linspace(-89.75, 89.75, 360), "lon": np.arange(720) / 2}
DAYS_PER_CHUNK = 8
DANGER = 41  # the heat index, in degrees Celsius, from which heat exhaustion is likely


def vapour_pressure(kelvin):
    celsius = kelvin - 273.15
    return 611.2 * np.exp(17.67 * celsius / (celsius + 243.5))


def heat_index(ds):
    """How hot it feels, in degrees Celsius, by Rothfusz's regression."""
    rh = (100 * vapour_pressure(ds.d2m) / vapour_pressure(ds.t2m)).clip(0, 100)
    t = (ds.t2m - 273.15) * 1.8 + 32
    mild = 0.5 * (t + 61 + (t - 68) * 1.2 + rh * 0.094)
    hot = (
        -42.379 + 2.04901523 * t + 10.14333127 * rh - 0.22475541 * t * rh - 6.83783e-3 * t**2
        - 5.481717e-2 * rh**2 + 1.22874e-3 * t**2 * rh + 8.5282e-4 * t * rh**2 - 1.99e-6 * t**2 * rh**2
    )  # fmt: skip
    return (xr.where(t < 80, mild, hot) - 32) / 1.8


def daily_summary(ds, mean, deviation):
    """For each day, the mean anomaly, and the shares of the surface that are unusually or dangerously hot."""
    anomaly = ds.t2m - mean
    is_unusual = anomaly / deviation > 1.5
    is_dangerous = heat_index(ds) >= DANGER
    fields = xr.Dataset({"anomaly": anomaly, "unusual": is_unusual, "dangerous": is_dangerous})
    area = np.cos(np.deg2rad(ds.lat))
    return (fields.mean("lon") * area).sum("lat") / area.sum()


def made_up_weather(days):
    """Random days that grow warmer. Each chunk is made where it is needed, as if it were read from a file."""
    rng = dask.array.random.default_rng(0)
    shape, dims = (days, *map(len, GRID.values())), ("time", *GRID)
    coords = {"time": np.datetime64("2000-01-01", "s") + np.arange(days) * np.timedelta64(1, "D"), **GRID}
    noise, dryness = (
        xr.DataArray(rng.random(shape, np.float32, chunks=(DAYS_PER_CHUNK, -1, -1)), coords, dims)
        for _ in range(2)
    )
    warming = xr.DataArray(np.linspace(0, 2, days, dtype=np.float32), dims="time")
    t2m = 8 * noise + (255 + 45 * np.cos(np.deg2rad(noise.lat))).astype(np.float32) + warming
    return xr.Dataset({"t2m": t2m, "d2m": t2m - 12 * dryness})


def analyse(ds, summarise):
    """Read the data twice: for the climatology, which fits in memory, and then for the summary."""
    mean, deviation = dask.compute(ds.t2m.mean("time"), ds.t2m.std("time"))
    start = time.perf_counter()
    summary = summarise(ds, mean, deviation).compute()
    return summary, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--source", metavar="FILE.nc", help="what xarray can open (default: made-up weather)")
    add("--days", type=int, default=1024, help="of the made-up weather (default: %(default)s)")
    add("--workers", type=int, default=2, help="of the local cluster (default: %(default)s)")
    add("--memory-limit", default="800MB", help="of each worker (default: %(default)s)")
    add("--without-jit", action="store_true", help="run the same function as it is")
    args = parser.parse_args()
    if args.days < 2:
        parser.error("a climatology needs at least two days")
    try:
        if args.source:
            ds = xr.open_dataset(args.source, chunks={"time": DAYS_PER_CHUNK})[["t2m", "d2m"]]
        else:
            ds = made_up_weather(args.days)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"cannot read {args.source}: {error}")

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=args.workers, memory_limit=args.memory_limit, **local) as cluster,
        Client(cluster),
    ):
        summary, seconds = analyse(ds, daily_summary if args.without_jit else tw.jit(daily_summary))
    print(f"{ds.nbytes / 1e6:.0f} MB on {args.workers} workers of {args.memory_limit}, in {seconds:.1f} s")
    print(summary.resample(time="YS").mean().to_dataframe().round(4))


if __name__ == "__main__":
    main()

"""Jobs in xarray and pandas, with `tw.jit` and without it, in memory and over Dask."""

import importlib
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from ..harness.reference import WrongResult
from ..harness.suite import Options, Result, attempt, bullets, failures, table
from ..harness.timing import in_turns
from . import tables

LIBRARIES = ("xarray", "pandas", "dask")


def _check(got: Any, want: Any, tolerance: float) -> None:
    """The labels must be identical, and the values near."""
    import pandas as pd
    import xarray as xr

    if isinstance(want, pd.DataFrame):
        pd.testing.assert_frame_equal(got, want, rtol=tolerance)
        return
    bound = tolerance * float(abs(want).max())
    if isinstance(want, pd.Series):
        pd.testing.assert_series_equal(got, want, rtol=0, atol=bound)
        return
    if got.dtype != want.dtype or not np.allclose(got, want, 0, bound, equal_nan=True):
        raise WrongResult("its values differ from xarray's")
    xr.testing.assert_identical(got.copy(data=want.data), want)


def _row(job: Any, is_lazy: bool, options: Options) -> Result:
    import tilewise as tw

    arguments = job.make(np.random.default_rng(0))
    if is_lazy:
        arguments = [argument.chunk(job.chunks).persist() for argument in arguments]

    def run(function: Any) -> Any:
        result = function(*arguments)
        return result.compute(scheduler="threads", num_workers=options.threads) if is_lazy else result

    calls = {"tilewise": partial(run, tw.jit(job.function)), "library": partial(run, job.function)}
    _check(calls["tilewise"](), calls["library"](), job.tolerance)
    return {"is_lazy": is_lazy, "seconds": in_turns(calls, options)}


def measure(options: Options) -> Result:
    import numba
    import numexpr

    from ..workloads.labelled_jobs import JOBS

    numba.set_num_threads(options.threads), numexpr.set_num_threads(options.threads)
    versions = {name: importlib.import_module(name).__version__ for name in LIBRARIES}
    rows = [(job.name, job, False) for job in JOBS]
    rows += [(f"{job.name}, over Dask", job, True) for job in JOBS if job.chunks]
    chosen = tqdm([row for row in rows if options.rows in row[0]], options.suite, leave=False)
    return {"versions": versions, "rows": [attempt(name, _row, *row, options) for name, *row in chosen]}


def present(result: Result) -> list[str]:
    cells, in_memory, over_dask = [], {}, {}
    for row in (row for row in result["rows"] if "failed" not in row):
        name, ours, theirs = row["name"], row["seconds"]["tilewise"], row["seconds"]["library"]
        (over_dask if row["is_lazy"] else in_memory)[name] = theirs / ours
        cells.append([name, f"{theirs * 1e3:.1f}", f"{ours * 1e3:.1f}", f"{theirs / ours:.2f}x"])
    notes = tables.mean_line("In memory", in_memory) + tables.mean_line("Over Dask", over_dask)
    notes += ["xarray and pandas have bottleneck, numbagg and numexpr to hand.", *failures(result)]
    return [table(["", "library, ms", "jit, ms", "speed-up"], cells), bullets(notes)]

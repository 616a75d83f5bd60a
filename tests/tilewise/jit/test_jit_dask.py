"""A region on Dask's arrays stays lazy, and becomes one task for each chunk."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from conftest import need
from labelled import assert_same, check, dask_array
from same import defined

import tilewise as tw
from tilewise.jit.regions.region import Region

dask = need("dask")
SHAPE = (300, 400)


def operands():
    rng = np.random.default_rng(0)
    x, y = rng.uniform(1, 9, (2, *SHAPE))
    x[rng.random(SHAPE) < 0.1] = np.nan
    n = rng.integers(-9, 9, SHAPE).astype("i1")
    return (*(dask_array.from_array(a, (150, 200)) for a in (x, y, n)), rng.random(SHAPE[1], "f4"))


def jitted(body):
    body = body if "return" in body else f"return {body}"
    return tw.jit(defined(f"def f(x, y, n, row, k=2.5):\n    {body}\n", da=dask_array))


@tw.jit
def formula(x, y):
    return np.exp(-x / 10) * y + np.sqrt(y) * 3 - 1


def nothing_may_run(*args, **kwargs):
    raise AssertionError("it was computed")


IN_ONE_REGION = [
    "np.exp(-x / 10) * y - n * k",
    "da.where(x > 4, da.sqrt(y), row) + np.where(n > 0, 1, x)",
    "(x * 2).clip(3, 9) + da.clip(y, 2, 3) + np.clip(n, -1, None).astype('f4')",
    "n * 100 // 3 % 5 - n**2, ~(x < y) & (n != 0), abs(-n) << 1",
    "s = x * y; return s, s * s + s, row * s",
]


@pytest.mark.parametrize("body", IN_ONE_REGION)
def test_one_region_stays_lazy_and_gives_what_dask_gives(body, regions):
    compiled = jitted(body)
    with dask.config.set(scheduler=nothing_may_run):
        report = compiled.explain(*operands())
    assert len(regions) == 1 and "NumPy:" not in report, report
    check(compiled, operands)


LEFT_IN_PART = [
    "(x * 2 - da.nanmean(x)) / y.std(axis=0) + y.max(axis=1, keepdims=True)",
    "x * 2 + y.rechunk((100, 400)) * 3, x * 2 + y.rechunk(-1) * 3",
    "y[:, :1].rechunk(15) * 2 + y[:1].rechunk(20) * 2, y[:, :1] * 2 + y[:1]",
    "(x * 2 + 1)[1:] @ (y * 2).T + 1",
    "z = x * 2 + 1; z[0] = 0; z += 1; return z * 2 + x",
    "z = x * row + 1; row[:] = 0; return z, x * row + 1",
    "z = x * (row * np.ones(400) * 2) + 1; return z",
    "z = y[y > 3]; return np.isnan(z.shape[0]), (z * 2 + 1).sum()",
    "n * 2 + 1000",
    "x * 2 + y[1:]",
    "x * 2 + np.ones(3)",
    "x.astype(float) is x, np.asarray(x * 2 + 1), np.add(x * 2, 1, dtype='f4'), np.modf(y * 2 + 1)",
    "z = da.ma.masked_greater(y, 5); return z * 2 + 1",
    "z = y.map_blocks(lambda chunk: np.ma.masked_greater(chunk, 5), meta=y._meta); return z * 2 + 1",
    "z = y.map_blocks(lambda chunk: chunk.astype('f4'), dtype=float); return (z * 2 + 1).blocks[0, 0]",
]


@pytest.mark.parametrize("body", LEFT_IN_PART)
def test_dask_does_what_has_no_rule(body):
    check(jitted(body), operands)


def test_a_region_is_one_task_for_each_chunk_and_runs_kernels_there(regions):
    x, y, *_ = operands()
    result = formula(x, y)
    assert len(result.dask) == len(x.dask) + len(y.dask) + 4
    assert result.name == formula(x, y).name != formula(y, x).name
    regions.clear()
    pickle.loads(pickle.dumps(result)).compute()
    assert len(regions) == 4


def test_each_number_gives_its_own_tasks():
    compiled, arguments = jitted("n * k + 1"), operands()
    results = dask.compute(*(compiled(*arguments, k) for k in (1, 2, 1.0, True)))
    assert_same(results, dask.compute(*(compiled.__wrapped__(*arguments, k) for k in (1, 2, 1.0, True))))
    check(compiled, lambda: (*arguments, 1000))


def test_each_result_reads_only_its_own_operands():
    x, y, *_ = operands()
    first, _ = tw.jit(lambda x, y: (x * 2 + 1, y * 2 + 1))(x, y)
    assert y.name not in first.dask.layers and len(first.dask.layers) == len(x.dask.layers) + 1


def test_a_task_takes_one_thread(monkeypatch):
    x, y, *_ = operands()
    result, limits, run, both = formula(x, y), [], Region.run, threading.Barrier(2, timeout=60)

    result.compute()  # The other threads wait for the first call.

    def run_beside_another(*args):
        both.wait()
        limits.append(tw.get_num_threads())
        return run(*args)

    monkeypatch.setattr(Region, "run", run_beside_another)
    tw.set_num_threads(3)
    try:
        result.compute(scheduler="threads", num_workers=2)
        assert limits == [1] * 4 and tw.get_num_threads() == 3
    finally:
        tw.set_num_threads(None)


def test_tasks_run_on_a_worker_in_another_process():
    distributed, (x, y, *_) = need("distributed"), operands()
    local = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1, "threads_per_worker": 2}
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster):
        found = formula(x, y).compute()
    assert_same(found, formula.__wrapped__(x, y).compute())


def test_numpy_code_imports_no_library_and_no_adapter():
    code = (
        "import sys, numpy as np, tilewise as tw; tw.jit(np.mean)(np.ones(10));"
        "found = [m for m in sys.modules if m in ('xarray', 'pandas', 'dask') or '.labels.' in m];"
        "print(sorted(name.split('.')[-1] for name in found))"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.strip() == "['callbacks', 'libraries']"

"""Compiling, loading and planning, each in fresh processes with a kernel cache of their own."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tqdm import tqdm

from ..harness.suite import ROOT, Options, Result, bullets, failures, table

TIMEOUT = 120

# The cache is empty, so the first call loads Numba and its compiler, which no later kernel pays for.
PROBE = """
import time, numpy as np, tilewise as tw
tw.binary("sub", np.ones(4096), np.ones(4096))
x = np.ones((8, 64, 28, 28), np.float32)
{setup}
start = time.perf_counter()
{statement}
print(time.perf_counter() - start)
"""

CONCAT = """
engine = tw.engine("cpu", 0)
def plan(count):
    descs = [tw.MemoryDesc((8, 1 + i % 7), "f32", "ab") for i in range(count)]
    engine.primitive_desc(tw.Concat(descs, 1)).create()
plan(60)
"""

# Its two inputs count as nodes.
CHAIN = """
@tw.fuse
def chain(a, b):
    for _ in range({nodes} // 2 - 1):
        a = a * b - b
    return a
"""

EIGHT = """
names = "exp tanh log gelu_erf sin mish erf atan".split()
eight = tw.fuse(lambda *parts: tuple(map(tw.eltwise, names, parts)))
"""

# Each is a set-up and the statement that is timed.
PROBES = {
    "compile: f32 to bf16": ("import ml_dtypes", "tw.reorder(x, dtype='bf16')"),
    "compile: nchw to nhwc": ("", "tw.reorder(x, 'nhwc')"),
    "compile: gelu_erf": ("", "tw.eltwise('gelu_erf', x)"),
    "compile: quantize to s8 nhwc": ("", "tw.quantize(x, np.ones(64, np.float32), axis=1, layout='nhwc')"),
    "compile: fused swish(a) * b": ("", "tw.fuse(lambda a, b: tw.eltwise('swish', a) * b)(x, x)"),
    "compile: a graph of eight kernels": (EIGHT, "eight(*(x[:n] for n in range(1, 9)))"),
    **{f"plan: concat of {n:,} inputs": (CONCAT, f"plan({n})") for n in (6_000, 60_000)},
    **{
        f"trace, plan and compile: chain of {n:,} nodes": (CHAIN.format(nodes=n), "chain(x[0, 0], x[0, 0])")
        for n in (1_000, 10_000)
    },
    **{
        f"plan a new shape: chain of {n:,} nodes": (
            CHAIN.format(nodes=n) + "chain(x[0, 0], x[0, 0])",
            "chain(x[0, :2], x[0, :2])",
        )
        for n in (1_000, 10_000)
    },
}

# Whole processes, timed from outside once a first run has filled the cache.
PROCESSES = {
    "process: import NumPy": "import numpy",
    "process: first Tilewise result, warm cache": (
        "import numpy as np, tilewise as tw\ntw.eltwise('tanh', np.ones(4096, np.float32))"
    ),
}


def _run(source: str, folder: Path, options: Options) -> tuple[float, str]:
    """The process's wall time and its output."""
    script = folder / "probe.py"
    script.write_text(source)
    env = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",  # An installed package has its bytecode.
        "TILEWISE_CACHE_DIR": str(folder / "kernels"),
        "TILEWISE_NUM_THREADS": str(options.threads),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, script], env=env, capture_output=True, text=True, timeout=TIMEOUT, check=True
    )
    return time.perf_counter() - start, done.stdout


def _seconds(name: str, folder: Path, options: Options) -> float:
    if name in PROCESSES:
        times = [_run(PROCESSES[name], folder, options)[0] for _ in range(options.rounds + 2)]
        return statistics.median(times[1:])
    setup, statement = PROBES[name]
    with tempfile.TemporaryDirectory() as empty:
        _, output = _run(PROBE.format(setup=setup, statement=statement), Path(empty), options)
    return float(output.split()[-1])


def measure(options: Options) -> Result:
    rows: list[Result] = []
    with tempfile.TemporaryDirectory() as folder:
        for name in tqdm([n for n in (*PROCESSES, *PROBES) if options.rows in n], "startup", leave=False):
            try:
                rows.append({"name": name, "seconds": _seconds(name, Path(folder), options)})
            except subprocess.TimeoutExpired:
                rows.append({"name": name, "failed": f"no result in {TIMEOUT} s"})
            except subprocess.CalledProcessError as error:
                rows.append({"name": name, "failed": (error.stderr.strip() or str(error)).splitlines()[-1]})
    return {"rows": rows}


def present(result: Result) -> list[str]:
    seconds = {row["name"]: row["seconds"] for row in result["rows"] if "seconds" in row}
    notes = failures(result)
    if PROCESSES.keys() <= seconds.keys():
        numpy, ours = (seconds[name] for name in PROCESSES)
        notes.insert(
            0, f"A first result from a warm cache takes **{ours / numpy:.2f}x** as long as importing NumPy."
        )
    return [table(["step", "seconds"], [[name, f"{s:.3f}"] for name, s in seconds.items()]), bullets(notes)]

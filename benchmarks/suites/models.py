"""Whole models through `torch.compile`: the time and the memory of a call, and the time of the first.

Each figure comes from a new process. A compiler's first process has empty caches, and its second has those
that the first has left. Processes take turns.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from ..harness.suite import Options, Result, attempt, bullets, failures, table
from ..harness.timing import wall_clock

BACKENDS = {"eager": None, "fused": "fused", "Inductor": "inductor", "tilewise": "tilewise"}
COMPILERS = "Inductor", "tilewise"
WARM_UP = 4  # Rounds, in which other sizes are compiled and CUDA graphs are recorded.
SECONDS, MAX_ROUNDS = 1.5, 100  # Of the timed rounds, which are at least three.


def _jobs(on_gpu: bool) -> dict[str, Any]:
    from ..workloads import models

    return models.ON_GPU if on_gpu else models.ON_CPU


def _job_names(on_gpu: bool) -> list[str]:
    return list(_jobs(on_gpu))


def _run(name: str, peer: str, options: Options, folder: str, is_timed: bool) -> dict[str, Any]:
    """Run a job in this process, whose caches are all in `folder`."""
    import torch

    import tilewise.torch  # noqa: F401

    tempfile.tempdir = folder
    os.environ.update(dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TILEWISE_CACHE_DIR"), folder))
    torch.set_num_threads(options.threads)
    on_gpu = options.suite.endswith("gpu")
    calls, tolerance = _jobs(on_gpu)[name](BACKENDS[peer])
    wait = torch.cuda.synchronize if on_gpu else int

    wait()
    start = time.perf_counter()
    checked = calls[0]().double().cpu().numpy().copy()
    found = {"first": time.perf_counter() - start, "checked": checked, "tolerance": tolerance}
    if not is_timed:
        return found

    def round_seconds() -> float:
        return statistics.mean(wall_clock(call, 1, wait) for call in calls)

    if on_gpu:  # The peak includes the recording of any CUDA graph, as a replay allocates nothing.
        torch.cuda.reset_peak_memory_stats()
    for _ in range(WARM_UP):
        round_seconds()
    samples: list[float] = []
    while len(samples) < 3 or (len(samples) < MAX_ROUNDS and sum(samples) * len(calls) < SECONDS):
        samples.append(round_seconds())
    peak = {"peak": torch.cuda.max_memory_allocated()} if on_gpu else {}
    return found | peak | {"seconds": statistics.median(samples)}


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _measure_job(name: str, options: Options) -> Result:
    peers = [peer for peer in BACKENDS if peer != "fused" or "AdamW" in name]
    runs = [(peer, False) for peer in COMPILERS] + [(peer, True) for peer in peers]
    row: Result = {"cold": {}, "warm": {}, "seconds": {}, "peak": {}}
    checked = {}
    with contextlib.ExitStack() as stack:
        folders = {peer: stack.enter_context(tempfile.TemporaryDirectory()) for peer in peers}
        processes = [stack.enter_context(_new_process()) for _ in runs]
        for imported in [process.submit(_job_names, False) for process in processes]:
            imported.result()
        for process, (peer, is_timed) in zip(processes, runs, strict=True):
            found = process.submit(_run, name, peer, options, folders[peer], is_timed).result()
            process.shutdown()
            checked[peer, is_timed] = found["checked"]
            row["warm" if is_timed else "cold"][peer] = found["first"]
            for key in found.keys() & {"seconds", "peak"}:
                row[key][peer] = found[key]
    expected = checked["eager", True]
    for is_timed in (False, True):
        bound = found["tolerance"] * abs(expected).max()
        np.testing.assert_allclose(checked["tilewise", is_timed], expected, rtol=0, atol=bound)
    return row


def measure(options: Options) -> Result:
    import torch
    import transformers

    on_gpu = options.suite.endswith("gpu")
    names = [name for name in _job_names(on_gpu) if options.rows in name]
    rows = [attempt(name, _measure_job, name, options) for name in tqdm(names, options.suite, leave=False)]
    versions = {"PyTorch": torch.__version__, "Transformers": transformers.__version__}
    return {"versions": versions, "rows": rows} | ({"device": torch.cuda.get_device_name()} if on_gpu else {})


def _ratio(figures: dict[str, float], peer: str, *, of_peer: bool = False) -> str:
    """Return how many times a peer's figure is ours, or with `of_peer` how many times ours is the peer's."""
    if peer not in figures:
        return "-"
    ratio = figures[peer] / figures["tilewise"]
    return f"{1 / ratio if of_peer else ratio:.2f}x"


def present(result: Result) -> list[str]:
    rows = [row for row in result["rows"] if "failed" not in row]
    others = [peer for peer in BACKENDS if peer != "tilewise" and any(peer in row["seconds"] for row in rows)]
    speeds = [
        [
            row["name"],
            f"{row['seconds']['tilewise'] * 1e3:,.2f}",
            *map(partial(_ratio, row["seconds"]), others),
            _ratio(row["peak"], "Inductor", of_peer=True),
        ]
        for row in rows
    ]
    first_calls = [
        [
            row["name"],
            *(f"{row[state][peer]:.1f}" for state in ("cold", "warm") for peer in reversed(COMPILERS)),
            *(_ratio(row[state], "Inductor", of_peer=True) for state in ("cold", "warm")),
        ]
        for row in rows
    ]
    first_header = ["first call, seconds", "cold", "Inductor's", "second process", "Inductor's"]
    return [
        table(["a call", "ms", *(f"vs {peer}" for peer in others), "peak memory, of Inductor's"], speeds),
        table([*first_header, "cold, of Inductor's", "second, of Inductor's"], first_calls),
        bullets(failures(result)),
    ]

"""Whole models through `torch.compile`: the time and the memory of a call, and the time of the first.

Each figure comes from a new process. A compiler's first process has empty caches, and its second has those
that the first has left. For a GPU, jobs make their first calls side by side, one peer at a time, if each can
have four cores. The timed calls then take turns.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from ..harness.suite import Options, Result, attempt, bullets, failures, table
from ..harness.timing import wall_clock

BACKENDS = {"eager": None, "fused": "fused", "Inductor": "inductor", "tilewise": "tilewise"}
COMPILERS = "Inductor", "tilewise"
WARM_UP = 4  # Rounds, in which other sizes are compiled and CUDA graphs are recorded.
SECONDS, MAX_ROUNDS = 0.3, 100  # Of one turn.
CORES_FOR_A_JOB = 4


def _jobs(on_gpu: bool) -> dict[str, Any]:
    from ..workloads import models

    return models.ON_GPU if on_gpu else models.ON_CPU


def _job_names(on_gpu: bool) -> list[str]:
    return list(_jobs(on_gpu))


class _Worker:
    """The job that this process runs. A pool's process keeps it from one task to the next."""

    calls: list[Callable[[], Any]]
    wait: Callable[[], object]

    @classmethod
    def round_seconds(cls) -> float:
        return statistics.mean(wall_clock(call, 1, cls.wait) for call in cls.calls)


def _first_call(name: str, peer: str, options: Options, folder: str) -> dict[str, Any]:
    """Make a job in this process, whose caches are all in `folder`, and time its first call."""
    import torch

    tempfile.tempdir = folder
    os.environ.update(dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TILEWISE_CACHE_DIR"), folder))
    torch.set_num_threads(options.threads)
    on_gpu = options.suite.endswith("gpu")
    _Worker.calls, tolerance = _jobs(on_gpu)[name](BACKENDS[peer])
    _Worker.wait = torch.cuda.synchronize if on_gpu else int
    _Worker.wait()
    start = time.perf_counter()
    checked = _Worker.calls[0]().double().cpu().numpy().copy()
    return {"seconds": time.perf_counter() - start, "checked": checked, "tolerance": tolerance}


def _warm_up(on_gpu: bool) -> int | None:
    """Compile for the other sizes. Return the peak memory on a GPU, with that of recording any CUDA graph."""
    import torch

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(WARM_UP):
        _Worker.round_seconds()
    return torch.cuda.max_memory_allocated() if on_gpu else None


def _turn() -> float:
    samples: list[float] = []
    while len(samples) < MAX_ROUNDS and sum(samples) < SECONDS:
        samples.append(_Worker.round_seconds())
    return statistics.median(samples)


class _Measurement:
    """The processes of one job, and what they have found. Each step returns the future of its work."""

    def __init__(self, name: str, options: Options, stack: contextlib.ExitStack) -> None:
        self.name, self._options = name, options
        self.peers = [peer for peer in BACKENDS if peer != "fused" or "AdamW" in name]
        self._folders = {peer: stack.enter_context(tempfile.TemporaryDirectory()) for peer in self.peers}
        runs = [("cold", peer) for peer in COMPILERS] + [("warm", peer) for peer in self.peers]
        context = multiprocessing.get_context("spawn")
        self._processes = {run: stack.enter_context(ProcessPoolExecutor(1, context)) for run in runs}
        self.imports = [process.submit(_job_names, False) for process in self._processes.values()]
        self._first_calls: dict[tuple[str, str], Future[dict[str, Any]]] = {}
        self._peaks: dict[str, Future[int | None]] = {}

    def first_call(self, state: str, peer: str) -> Future[Any]:
        process = self._processes[state, peer]
        future = process.submit(_first_call, self.name, peer, self._options, self._folders[peer])
        self._first_calls[state, peer] = future
        if state == "cold":
            process.shutdown(wait=False)
        return future

    def warm_up(self, peer: str) -> Future[Any]:
        self._peaks[peer] = self._processes["warm", peer].submit(
            _warm_up, self._options.suite.endswith("gpu")
        )
        return self._peaks[peer]

    def row(self) -> Result:
        """Check our results against eager's, time the peers in turns, and return all the figures."""
        found = {run: future.result() for run, future in self._first_calls.items()}
        expected = found["warm", "eager"]
        bound = expected["tolerance"] * abs(expected["checked"]).max()
        for state in ("cold", "warm"):
            np.testing.assert_allclose(found[state, "tilewise"]["checked"], expected["checked"], 0, bound)
        row = {
            state: {peer: found[state, peer]["seconds"] for peer in COMPILERS} for state in ("cold", "warm")
        }
        row["peak"] = {peer: peak.result() for peer, peak in self._peaks.items() if peak.result()}
        turns = [
            {peer: self._processes["warm", peer].submit(_turn).result() for peer in self.peers}
            for _ in range(self._options.rounds)
        ]
        return row | {
            "seconds": {peer: statistics.median(turn[peer] for turn in turns) for peer in self.peers}
        }


def _measure_side_by_side(names: list[str], options: Options) -> list[Result]:
    with contextlib.ExitStack() as stack:
        jobs = [_Measurement(name, options, stack) for name in names]
        wait([future for job in jobs for future in job.imports])
        for state, peers in ("cold", COMPILERS), ("warm", BACKENDS):
            for peer in peers:
                wait([job.first_call(state, peer) for job in jobs if peer in job.peers])
        wait([job.warm_up(peer) for job in jobs for peer in job.peers])
        return [attempt(job.name, job.row) for job in jobs]


def measure(options: Options) -> Result:
    import torch
    import transformers

    on_gpu = options.suite.endswith("gpu")
    names = [name for name in _job_names(on_gpu) if options.rows in name]
    width = max(options.threads // CORES_FOR_A_JOB, 1) if on_gpu else 1
    rows = []
    for start in tqdm(range(0, len(names), width), options.suite, leave=False):
        rows += _measure_side_by_side(names[start : start + width], options)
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

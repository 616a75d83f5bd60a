"""Whole programs, and functions that packages ship: as they are, under `tw.jit`, and ported to Numba."""

import contextlib
import copy
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..harness.reference import WrongResult
from ..harness.suite import ROOT, Options, Result, bullets, table
from ..workloads.programs import PROGRAMS, SIZES
from . import tables

PEERS = {
    "programs": ("NumPy", "tilewise", "njit"),
    "programs-gpu": ("CuPy", "tilewise"),
    "shipped": ("NumPy", "tilewise"),
}
SHIPPED_ELEMENTS = {"tiny": 300, "cache": 100_000, "large": 2_000_000}
TIME_STEPS, NO_GAIN = "time steps, in place", "nothing to gain"
LONG = "long"  # A size at which NumPy only gives the answer, as it takes seconds.
ALLOWANCE = 3e-6  # Seconds for each call, in the comparison that finds the worst row.


def arrays_in(value: Any) -> list[np.ndarray]:
    """Return the arrays and numbers in a result, on the host."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [array for item in value for array in arrays_in(item)]
    array = value.get() if hasattr(value, "__cuda_array_interface__") else np.asarray(value)
    return [array] if array.dtype.kind in "biufc" else []


class Problem(NamedTuple):
    function: str  # A key of `PROGRAMS`, or of `shipped.SHIPPED`.
    size: str

    @property
    def name(self) -> str:
        return f"{self.function}, {self.size}"

    def load(self, on_gpu: bool = False) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Return the function and its arguments, which are the same in every process."""
        rng = np.random.default_rng(0)
        if self.function not in PROGRAMS:
            from ..workloads.shipped import SHIPPED  # It takes seconds to import.

            function, make = SHIPPED[self.function]
            return function, make(rng, SHIPPED_ELEMENTS[self.size])
        program = PROGRAMS[self.function]
        args = program.make(rng, self.size)
        if on_gpu:
            import cupy

            args = tuple(cupy.asarray(each) if isinstance(each, np.ndarray) else each for each in args)
        return program.function, args

    def outcome(self, function: Callable[..., Any], args: tuple[Any, ...]) -> list[np.ndarray]:
        """Return what a call leaves in a copy of the arguments, and what it returns."""
        args = copy.deepcopy(args)
        returned = function(*args)
        return arrays_in([args if self.function in PROGRAMS else (), returned])

    def check(self, outcome: list[np.ndarray], path: str) -> None:
        """Compare with what NumPy gave, which the driver left at `path`. See `Program` for the bounds."""
        may_differ = PROGRAMS[self.function].may_differ if self.function in PROGRAMS else 0
        with np.load(path) as stored:
            for got, want in zip(outcome, stored.values(), strict=True):
                if (got.dtype, got.shape) != (want.dtype, want.shape):
                    raise WrongResult(f"{got.dtype} {got.shape}, not {want.dtype} {want.shape}")
                share = 0 if want.dtype.kind in "biu" else 1e-3 if want.dtype.char in "fF" else 1e-6
                bound = share and share * np.nanmax(np.abs(want), initial=0)
                wrong = np.count_nonzero(~np.isclose(got, want, rtol=0, atol=bound, equal_nan=True))
                if wrong > may_differ * want.size:
                    raise WrongResult(f"{wrong:,} of {want.size:,} elements differ")


def clock_on_copies(
    args: tuple[Any, ...], wait: Callable[[], None], run: Callable[..., Any], count: int
) -> float:
    """Return the seconds of so many calls, each on a new copy of the arguments, which a program may write."""
    total = 0.0
    for _ in range(count):
        fresh = copy.deepcopy(args)
        wait()
        start = time.perf_counter()
        run(*fresh)
        wait()
        total += time.perf_counter() - start
    return total


def _first_call(problem: Problem, threads: int) -> float:
    """Return the seconds of a first call in a new process, with an empty kernel cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, *problem, str(threads)]
        environment = os.environ | {"TILEWISE_CACHE_DIR": folder}
        return float(
            subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True).stdout
        )


def _problems(options: Options) -> list[Problem]:
    if options.suite == "shipped":
        from ..workloads.shipped import SHIPPED

        names = list(SHIPPED)
    else:
        names = [
            name for name, each in PROGRAMS.items() if options.suite == "programs" or each.kind == TIME_STEPS
        ]
    sizes = [options.size] if options.size in SIZES else SIZES[options.suite == "programs-gpu" :]
    problems = [Problem(name, size) for name in names for size in sizes]
    if options.suite == "programs" and not options.size:
        problems += [Problem(name, LONG) for name in names if PROGRAMS[name].kind == TIME_STEPS]
    return [problem for problem in problems if options.rows in problem.name]


def measure(options: Options) -> Result:
    result: Result = {"versions": {}, "missing": {}, "rows": []}
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory()) + "/expected.npz"
        peers = [peer for peer in PEERS[options.suite] if peer in (options.peers or PEERS[options.suite])]
        workers = tables.start_workers(
            peers, "cuda" if options.suite == "programs-gpu" else "cpu", options, stack, result
        )
        for problem in (
            progress := tqdm(_problems(options) if workers else [], options.suite, leave=False, unit="row")
        ):
            progress.set_postfix_str(problem.name)
            np.savez(path, *problem.outcome(*problem.load()))
            kind = PROGRAMS[problem.function].kind if problem.function in PROGRAMS else ""
            is_ported = kind != NO_GAIN and problem.size != "tiny"
            chosen = {peer: worker for peer, worker in workers.items() if peer != "njit" or is_ported}
            if problem.size == LONG:
                chosen.pop("NumPy", None)
            cells = tables.take_turns(chosen, ("prepare_program", problem, path), options)
            row = {"name": problem.name, "kind": kind, "size": problem.size, "peers": cells}
            if (
                options.suite == "programs"
                and problem.size == "cache"
                and "tilewise" in workers
                and not options.quick
            ):
                row["first call"] = _first_call(problem, options.threads)
            result["rows"].append(row)
    result["versions"].pop("njit", None)  # It is Numba's, which every result has.
    return result


def _seconds(row: Result, peer: str) -> float | None:
    return row["peers"].get(peer, {}).get("seconds")


def _speedup(row: Result, peer: str, allowance: float = 0) -> float | None:
    ours, theirs = _seconds(row, "tilewise"), _seconds(row, peer)
    return (theirs + allowance) / ours if ours and theirs else None


def _milliseconds(peer: str, row: Result) -> str:
    seconds = _seconds(row, peer)
    return f"{seconds * 1e3:.3f}" if seconds else "failed" if "failed" in row["peers"].get(peer, {}) else "-"


def _times(peer: str, row: Result) -> str:
    return f"{ratio:.2f}x" if (ratio := _speedup(row, peer)) else "-"


def _summary(rows: list[Result], plain: str) -> list[str]:
    def against(title: str, peer: str, chosen: list[Result], allowance: float = 0) -> list[str]:
        return tables.mean_line(title, {row["name"]: _speedup(row, peer, allowance) for row in chosen})

    worked = [row for row in rows if row["size"] not in ("tiny", LONG) and row["kind"] != NO_GAIN]
    lines = against(f"Against {plain}, all rows, allowing 3 microseconds a call", plain, rows, ALLOWANCE)
    if plain == "NumPy":
        lines += against("Against NumPy, rows with whole-array work", plain, worked)
        lines += against(
            "Against NumPy, time steps", plain, [row for row in worked if row["kind"] == TIME_STEPS]
        )
    lines += against("Against the ports to njit", "njit", worked)
    lines += against("Against those ports, long runs", "njit", [row for row in rows if row["size"] == LONG])
    if cold := [row for row in rows if "first call" in row]:
        slowest = max(cold, key=lambda row: row["first call"])
        lines.append(f"The longest cold first call takes {slowest['first call']:.1f} s ({slowest['name']}).")
    return lines


def present(result: Result) -> list[str]:
    rows, peers = result["rows"], PEERS[result["suite"]]
    if not rows:
        return [bullets(tables.gaps(result))]
    columns = {
        "milliseconds": lambda row: row["name"],
        **{"tw.jit" if peer == "tilewise" else peer: partial(_milliseconds, peer) for peer in peers},
        **{f"vs {peer}": partial(_times, peer) for peer in peers if peer != "tilewise"},
    }
    if any("first call" in row for row in rows):
        columns["first call, s"] = lambda row: f"{row['first call']:.1f}" if "first call" in row else "-"
    return [
        table(list(columns), [[column(row) for column in columns.values()] for row in rows]),
        bullets(_summary(rows, peers[0]) + tables.gaps(result)),
    ]


def _time_a_first_call(function: str, size: str, threads: str) -> None:
    import tilewise as tw

    tw.set_num_threads(int(threads))
    program, args = Problem(function, size).load()
    start = time.perf_counter()
    tw.jit(program)(*args)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    _time_a_first_call(*sys.argv[1:])

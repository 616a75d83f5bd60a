"""The suites that run the workload table: peers take turns on each row."""

import contextlib
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..harness import reference
from ..harness.suite import Options, Result, bullets, table
from ..harness.timing import SLOW
from ..harness.worker import Worker
from ..peers import Setup
from ..workloads import table as workloads
from . import calls

COPIER = "copy"
ALLOCATING = ("tilewise-alloc", "PyTorch-alloc", "NumPy-alloc")


class Suite(NamedTuple):
    device: str
    size: str
    tables: tuple[Callable[[str], list[workloads.Row]], ...]
    peers: tuple[str, ...]


CORE, BOTH, REDUCTIONS = (workloads.core,), (workloads.core, workloads.extended), (workloads.reductions,)
SUITES = {
    "large": Suite("cpu", "large", BOTH, ("tilewise", "oneDNN", "PyTorch", "NumPy", "numexpr", *ALLOCATING)),
    "cache": Suite("cpu", "cache", CORE, ("tilewise", "oneDNN")),
    "gpu": Suite("cuda", "gpu", BOTH, ("tilewise", "PyTorch", "torch.compile", "CuPy")),
    "opencl": Suite("opencl", "large", CORE, ("tilewise", "pyopencl")),
    "reductions": Suite(
        "cpu", "large", REDUCTIONS, ("tilewise", "oneDNN", "PyTorch", "torch.compile", "tilewise-alloc")
    ),
    "reductions-gpu": Suite("cuda", "gpu", REDUCTIONS, ("tilewise", "PyTorch", "torch.compile")),
}


def measure(options: Options) -> Result:
    suite = SUITES[options.suite]
    size = options.size or suite.size
    rows = [row for rows_of in suite.tables for row in rows_of(size)]
    # The copy is measured both first and last, and the faster counts.
    rows = [workloads.copy(size), *(row for row in rows if options.rows in row.name), workloads.copy(size)]
    result: Result = {"size": size, "versions": {}, "missing": {}, "rows": []}
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory()) + "/expected.npy"
        workers = start_workers(options.peers or suite.peers, suite.device, options, stack, result)
        copier = _start_copier(size, options, stack, path) if suite.device == "cpu" else None
        for row in (progress := tqdm(rows if workers else [], options.suite, leave=False, unit="row")):
            progress.set_postfix_str(row.name)
            if suite.device != "cuda":
                np.save(path, reference.expected(row))
            cells = take_turns(workers, ("prepare", row, path), options, copier)
            figures = {"name": row.name, "extended": row.extended, "bytes": row.nbytes, "peers": cells}
            if copier:
                figures["copy"] = rows[0].nbytes / cells.pop(COPIER)["seconds"] / 1e9
            result["rows"].append(figures)
    keep_faster_copy(result)
    if options.suite == "gpu" and "tilewise" in workers and options.rows in "launch":
        result["launch"] = calls.launch_costs(options)
    return result


def _start_copier(size: str, options: Options, stack: contextlib.ExitStack, path: str) -> Worker:
    """Return a worker that times a copy beside each row, as a shared CPU's memory may halve its speed."""
    copier, row = Worker(Setup("tilewise", "cpu", options.threads, options.offset)), workloads.copy(size)
    stack.callback(copier.close)
    copier.receive()
    np.save(path, reference.expected(row))
    copier.send("prepare", row, path)
    copier.receive()
    return copier


def keep_faster_copy(result: Result) -> None:
    """Drop the last row, which is the copy again, and give the first row each peer's faster time."""
    if result["rows"]:
        first = result["rows"][0]["peers"]
        for peer, cell in result["rows"].pop()["peers"].items():
            first[peer] = min(first[peer], cell, key=lambda cell: cell.get("seconds", 0))


def start_workers(
    peers: Sequence[str], device: str, options: Options, stack: contextlib.ExitStack, result: Result
) -> dict[str, Worker]:
    """Those that start. `result` gets their versions, and why the others are missing."""
    workers = {}
    for peer in peers:
        workers[peer] = Worker(Setup(peer, device, options.threads, options.offset))
        stack.callback(workers[peer].close)
    for peer in list(workers):
        answer = workers[peer].receive()
        if "version" in answer:
            result["versions"][peer.removesuffix("-alloc")] = answer["version"]
            result["device"] = answer["device"]
        else:
            result["missing"][peer] = answer
            del workers[peer]
    return workers


def take_turns(
    workers: dict[str, Worker], request: tuple[Any, ...], options: Options, copier: Worker | None = None
) -> Result:
    """Time what each worker prepares in answer to `request`. A `copier` takes the first turn."""
    for worker in workers.values():
        worker.send(*request)
    cells = {peer: worker.receive() for peer, worker in workers.items()}
    if copier:
        workers, cells = {COPIER: copier} | workers, {COPIER: {"implementation": ""}} | cells
    samples: dict[str, list[float]] = {peer: [] for peer, cell in cells.items() if "implementation" in cell}
    for _ in range(options.rounds):
        for peer, seconds in list(samples.items()):
            if sum(seconds) > 2 * SLOW:  # Far behind the rest: more precision is not worth the wait.
                continue
            time.sleep(0.01)  # The last peer's threads spin for a while before they sleep.
            workers[peer].send("time", options.budget)
            if "seconds" in (answer := workers[peer].receive()):
                seconds.append(answer["seconds"])
            else:
                cells[peer] = answer
                del samples[peer]
    for peer, seconds in samples.items():
        cells[peer]["seconds"] = statistics.median(seconds)
    return cells


def rate(row: Result, peer: str) -> float | None:
    """In GB/s."""
    seconds = row["peers"].get(peer, {}).get("seconds")
    return row["bytes"] / seconds / 1e9 if seconds else None


def format_rate(speed: float) -> str:
    return f"{speed:,.{0 if speed >= 100 else 1 if speed >= 1 else 2}f}"


def copy_limit(result: Result) -> float | None:
    first = result["rows"][0]
    return max(filter(None, (rate(first, peer) for peer in first["peers"])), default=None)


def share_of_copy(row: Result, limit: float) -> float | None:
    """Return our speed over that of the copy beside this row, or else over `limit`."""
    return speed / row.get("copy", limit) if (speed := rate(row, "tilewise")) else None


def ratio_to_fastest(row: Result, ours: str, *others: str) -> float | None:
    """Our speed over that of the fastest of `others`."""
    best = max(filter(None, (rate(row, peer) for peer in others)), default=None)
    return own / best if best and (own := rate(row, ours)) else None


def is_reference_loop(row: Result) -> bool:
    name = row["peers"].get("oneDNN", {}).get("implementation", "")
    return "ref" in name or (rate(row, "oneDNN") or 0) < 1


def _cell(row: Result, peer: str) -> str:
    if speed := rate(row, peer):
        return format_rate(speed)
    return "failed" if "failed" in row["peers"][peer] else "-"


def rate_table(result: Result, peers: list[str], limit: float | None) -> str:
    ours, *others = peers
    columns = {"GB/s": lambda row: row["name"]}
    for peer in peers:
        columns[peer] = lambda row, peer=peer: _cell(row, peer)
    if ours == "tilewise" and limit:
        columns["of copy"] = lambda row: f"{share:.0%}" if (share := share_of_copy(row, limit)) else "-"
    if ours.startswith("tilewise") and others not in ([], ["pyopencl"]):
        columns["vs best"] = lambda row: (
            f"{ratio:.2f}x" if (ratio := ratio_to_fastest(row, ours, *others)) else "-"
        )
    if "oneDNN" in peers:
        columns["oneDNN kernel"] = lambda row: row["peers"]["oneDNN"].get("implementation", "-")
    return table(list(columns), [[column(row) for column in columns.values()] for row in result["rows"]])


def mean_line(title: str, ratios: dict[str, float | None], form: str = "{:.2f}x") -> list[str]:
    known = sorted((ratio, name) for name, ratio in ratios.items() if ratio)
    if not known:
        return []
    mean = form.format(statistics.geometric_mean(ratio for ratio, _ in known))
    worst = ", ".join(f"{form.format(ratio)} ({name})" for ratio, name in known[:2])
    return [f"{title}: geometric mean **{mean}** over {len(known)} rows; worst {worst}."]


def _summary(result: Result, limit: float | None) -> list[str]:
    rows = result["rows"][1:]
    core = [row for row in rows if not row["extended"]]
    groups = {"core rows": core} | ({"all rows": rows} if len(rows) > len(core) else {})

    def against(peer: str, title: str, chosen: list[Result]) -> list[str]:
        ours = "tilewise-alloc" if peer in ALLOCATING else "tilewise"
        return mean_line(
            f"Against {peer}, {title}", {row["name"]: ratio_to_fastest(row, ours, peer) for row in chosen}
        )

    lines = []
    if limit:
        lines.append(f"The fastest copy moves {limit:,.1f} GB/s.")
        for title, chosen in groups.items():
            shares = {row["name"]: share_of_copy(row, limit) for row in chosen}
            lines += mean_line(f"Share of a copy, {title}", shares, "{:.0%}")
    lines += against("oneDNN", "core rows that it runs", core)
    optimised = [row for row in core if not is_reference_loop(row)]
    lines += against("oneDNN", "core rows where it is not a reference loop", optimised)
    lines += against("PyTorch", "core rows", core) if "all rows" in groups else []
    for peer in ("PyTorch", "torch.compile", "CuPy", "NumPy", "numexpr", *ALLOCATING[1:]):
        lines += against(peer, "all rows that it runs", rows)
    return lines


def _reductions_summary(result: Result, limit: float | None) -> list[str]:
    rows = result["rows"][1:]

    def against(title: str, ours: str, *peers: str, only: str = "") -> list[str]:
        return mean_line(
            title, {row["name"]: ratio_to_fastest(row, ours, *peers) for row in rows if only in row["name"]}
        )

    lines = []
    if limit:
        lines.append(f"The fastest copy moves {limit:,.1f} GB/s.")
        lines += mean_line(
            "Share of a copy",
            {row["name"]: share_of_copy(row, limit) for row in rows},
            "{:.0%}",
        )
    eager = "the faster of oneDNN and PyTorch" if "oneDNN" in result["versions"] else "PyTorch"
    return [
        *lines,
        *against(f"Against {eager}", "tilewise", "oneDNN", "PyTorch"),
        *against("The same, f32 rows", "tilewise", "oneDNN", "PyTorch", only="f32"),
        *against("Against torch.compile", "tilewise", "torch.compile"),
        *against("The same, allocating as it does", "tilewise-alloc", "torch.compile"),
    ]


def gaps(result: Result) -> list[str]:
    names = defaultdict(list)
    for row in result["rows"]:
        for peer, cell in row["peers"].items():
            for outcome in cell.keys() & {"declined", "failed"}:
                names[peer, outcome, cell[outcome]].append(row["name"])
    return [f"{peer} is missing: {next(iter(why.values()))}." for peer, why in result["missing"].items()] + [
        f"{peer} {outcome} {', '.join(rows) if len(rows) < 4 else f'{len(rows)} rows'}: {why}."
        for (peer, outcome, why), rows in names.items()
    ]


def present(result: Result) -> list[str]:
    if not result["rows"]:
        return [bullets(gaps(result))]
    peers, limit = list(result["rows"][0]["peers"]), copy_limit(result)
    blocks = []
    if preallocated := [peer for peer in peers if peer not in ALLOCATING]:
        blocks.append(rate_table(result, preallocated, limit))
    if allocating := [peer for peer in peers if peer in ALLOCATING]:
        blocks += [
            "Without `out=`, so that each call allocates its result:",
            rate_table(result, allocating, limit),
        ]
    summary = _reductions_summary if result["suite"].startswith("reductions") else _summary
    blocks.append(bullets(summary(result, limit) + gaps(result)))
    return blocks + (calls.present(result["launch"]) if "launch" in result else [])

"""Run Tilewise beside whichever peers are installed. Set ONEDNN_ROOT to the prefix that holds oneDNN."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import traceback
from pathlib import Path

from . import peers, report
from .harness import avx2
from .harness.suite import ROOT, Options, Result, cpu_name, versions
from .workloads import table as workloads

# A suite runs by default only if its statement succeeds.
NEEDS = {
    **{
        suite: "import torch, tilewise as tw; torch.cuda.init(); tw.engine('cuda', 0)"
        for suite in report.MODULES
        if suite.endswith("gpu")
    },
    "awkward": "import cv2, torch",
    "scans": "import bottleneck, numbagg, torch",
    "layers": "import torch",
    "images": "import PIL, skimage, torch",
    "labelled": "import dask.array, numexpr, pandas, xarray",
    "formats": "import benchmarks.workloads.format_references",
    "shipped": "import benchmarks.workloads.shipped",
    "pytorch": "import torch",
    "models": "import torch, transformers",
    "opencl": "import tilewise as tw; tw.engine('opencl', 0)",
}


def _parse() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    suites = [*report.MODULES, "report"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"{', '.join(suites)} (default: all that can run here)")
    add("--rows", default="", metavar="TEXT", help="only rows whose name contains this")
    add("--peers", default="", metavar="A,B", help=f"only these, of {', '.join(peers.MODULES)}")
    add("--threads", type=int, default=cores, metavar="N", help="for every peer (default: %(default)s)")
    add("--size", choices=workloads.SIZES, help="in place of the suite's own size")
    add("--offset", type=int, default=0, choices=range(0, 64, 8), help="bytes past a 64-byte boundary")
    add("--avx2", action="store_true", help="limit every peer to AVX2, and label the results so")
    add("--quick", action="store_true", help="one short round, and a tenth of the sweep")
    add("--label", help="write results/SUITE-LABEL.json in place of results/SUITE.json")
    add("--json", type=Path, metavar="PATH", help="also write this run's results there, by suite")
    args = parser.parse_args()
    names = {name.lower(): name for name in peers.MODULES} | {"torch": "PyTorch"}
    wanted = [name for name in args.peers.lower().split(",") if name]
    if unknown := [name for name in args.suites if name not in suites] + [
        n for n in wanted if n not in names
    ]:
        parser.error(f"unknown suite or peer: {', '.join(unknown)}")
    if args.threads < 1:
        parser.error("--threads must be at least 1")
    if args.avx2 and not (args.rows or args.size or args.offset):
        args.label = args.label or "avx2"
    args.peers = tuple(name for name in peers.MODULES if name in map(names.get, wanted))
    return args


def _can_run(suite: str) -> bool:
    command = [sys.executable, "-c", NEEDS.get(suite, "")]
    if missing := subprocess.run(command, cwd=ROOT, capture_output=True, check=False).returncode:
        print(f"Skipping {suite}: no device, or its packages are not installed.")
    return not missing


def _measure(suite: str, args: argparse.Namespace) -> Result:
    options = Options(suite, args.threads, args.rows, args.peers, args.size, args.offset, args.quick)
    result = report.MODULES[suite].measure(options)
    named = "rows", "size", "offset", "label"
    flags = [f"--{flag} {shlex.quote(str(value))}" for flag in named if (value := getattr(args, flag))]
    command = " ".join(["python -m benchmarks", suite, *flags, *(["--avx2"] if args.avx2 else [])])
    context = {"suite": suite, "command": command, "cpu": cpu_name(), "threads": args.threads}
    return context | result | {"versions": versions() | result.get("versions", {})}


def _write(path: Path, content: Result) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")


def main() -> int:
    """The status is 1 if Tilewise failed anywhere. What a peer cannot do is only reported."""
    args = _parse()
    if args.avx2 and not avx2.is_limited():  # NumPy has been loaded here already.
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:]]
        return subprocess.run(command, cwd=ROOT, env=os.environ | avx2.environment(), check=False).returncode
    os.environ["TILEWISE_NUM_THREADS"] = str(args.threads)
    # A run of some rows, or on unusual buffers, is kept only under a label of its own.
    keep = not (args.peers or args.quick) and (args.label or not (args.rows or args.size or args.offset))
    results, failed = {}, False
    for suite in args.suites or [suite for suite in report.MODULES if _can_run(suite)]:
        if suite == "report":
            continue
        try:
            result = results[suite] = _measure(suite, args)
        except Exception:
            traceback.print_exc()
            failed = True
            continue
        if args.json:
            _write(args.json, results)
        if keep and result["rows"]:
            _write(report.RESULTS / f"{suite}{f'-{args.label}' if args.label else ''}.json", result)
        print(f"\n## {suite}\n\n{report.render(result)}\n", flush=True)
        failed |= _tilewise_failed(result)
    if "report" in args.suites or (keep and not args.suites):
        report.publish()
    return int(failed)


def _tilewise_failed(result: Result) -> bool:
    by_peer = [result.get("missing", {}), *(row.get("peers", {}) for row in result["rows"])]
    ours = [cell for cells in by_peer for peer, cell in cells.items() if peer.startswith("tilewise")]
    return any("failed" in part for part in (*ours, *result["rows"], result.get("launch", {})))


if __name__ == "__main__":
    sys.exit(main())

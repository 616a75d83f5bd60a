"""Scans, windows and scatters: beside NumPy, bottleneck and numbagg, or on a GPU beside PyTorch and CuPy."""

import copy
import importlib
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from ..harness.devices import device
from ..harness.reference import WrongResult
from ..harness.suite import Options, Result, attempt, bullets, failures, table
from ..harness.timing import in_turns
from . import tables

MODULES = {
    "NumPy": "numpy",
    "bottleneck": "bottleneck",
    "numbagg": "numbagg",
    "PyTorch": "torch",
    "CuPy": "cupy",
}


def _as_numpy(x: Any) -> np.ndarray:
    """The values of any library's array. Those of an 8-bit float come as their bits."""
    import torch

    if isinstance(x, torch.Tensor):
        return (x.view(torch.uint8) if x.element_size() == 1 else x).cpu().numpy()
    return x if isinstance(x, np.ndarray) else x.get()


def _check(got: Any, want: Any, tolerance: float) -> None:
    """A GPU peer's rolling windows leave out the first ones, which are not whole."""
    got, want = _as_numpy(got), _as_numpy(want)
    got = got[tuple(slice(ours - theirs, None) for ours, theirs in zip(got.shape, want.shape, strict=True))]
    if not np.allclose(got, want, 0, tolerance * np.nanmax(abs(want)), equal_nan=True):
        raise WrongResult("it differs from the first peer's")


def _row(case: Any, options: Options, on_gpu: bool) -> Result:
    import torch

    import tilewise as tw

    arguments = case.make(np.random.default_rng(0))
    ours, peers = case.ours, case.peers
    if on_gpu:
        arguments = [torch.as_tensor(x).cuda() for x in arguments]
        ours, peers = case.ours_on_gpu or ours, case.gpu_peers
    calls = {"tilewise": partial(ours, *copy.deepcopy(arguments))}
    for peer, function in peers.items():
        module = importlib.import_module(MODULES[peer])
        given = list(map(module.asarray, arguments)) if peer == "CuPy" else copy.deepcopy(arguments)
        calls[peer] = partial(function, module, *given)
    torch.use_deterministic_algorithms(on_gpu and case.kind == "scatter")
    got = calls["tilewise"]()
    _check(got, calls[next(iter(peers))](), case.tolerance)

    machine, moved = device("cuda" if on_gpu else "cpu"), sum(x.nbytes for x in arguments) + got.nbytes
    if case.kind == "scan":
        source, target = (machine.empty(moved // 128 * 64, 0) for _ in range(2))
        source[:] = 1
        calls["copy"] = partial(target.copy_, source) if on_gpu else partial(tw.reorder, source, out=target)
    seconds = in_turns(calls, options, machine.clock)
    machine.release()
    return {"kind": case.kind, "is_headline": case.is_headline, "seconds": seconds}


def measure(options: Options) -> Result:
    import numba
    import torch

    from ..workloads.scan_cases import CASES

    on_gpu = options.suite.endswith("gpu")
    peers = ("PyTorch", "CuPy") if on_gpu else ("bottleneck", "numbagg", "PyTorch")
    versions = {peer: importlib.import_module(MODULES[peer]).__version__ for peer in peers}
    result: Result = {"versions": versions, "rows": []}
    if on_gpu:
        result["device"] = device("cuda").name
    else:
        numba.set_num_threads(options.threads), torch.set_num_threads(options.threads)
    cases = [case for case in CASES if options.rows in case.name and (case.gpu_peers or not on_gpu)]
    for case in tqdm(cases, options.suite, leave=False):
        result["rows"].append(attempt(case.name, _row, case, options, on_gpu))
    torch.use_deterministic_algorithms(False)
    return result


def present(result: Result) -> list[str]:
    cells, shares, ratios = [], {}, {}
    for row in (row for row in result["rows"] if "failed" not in row):
        name, seconds = row["name"], row["seconds"]
        peer = min(seconds.keys() & MODULES.keys(), key=seconds.get)
        ratio = seconds[peer] / seconds["tilewise"]
        share = seconds["copy"] / seconds["tilewise"] if "copy" in seconds else None
        if row["is_headline"]:
            ratios[name], shares[name] = ratio, share
        label = name if row["is_headline"] else f"({name})"
        cells.append(
            [
                label,
                f"{seconds['tilewise'] * 1e3:.3f}",
                f"{share:.0%}" if share else "-",
                peer,
                f"{ratio:.2f}x",
            ]
        )
    notes = tables.mean_line("Against the fastest peer", ratios)
    notes += tables.mean_line("Scans and windows, of a copy", shares, "{:.0%}")
    notes += ["Rows in brackets count towards neither mean.", *failures(result)]
    return [table(["", "ms", "of copy", "peer", "vs peer"], cells), bullets(notes)]

"""The awkward cases: on one CPU thread beside OpenCV, NumPy and PyTorch, or on a GPU beside a copy."""

import importlib
import math
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from ..harness.data import PERIOD, empty, tile
from ..harness.devices import device
from ..harness.reference import WrongResult
from ..harness.suite import Options, Result, attempt, bullets, failures, table
from ..harness.timing import in_turns
from ..workloads.awkward_cases import CASES, Case
from ..workloads.table import DTYPES
from . import tables

MODULES = {"OpenCV": "cv2", "NumPy": "numpy", "PyTorch": "torch"}
GPU_SCALE = 7
SPANS = {"u8": (0, 256), "s16": (-(2**15), 2**15), "s32": (-40_000, 40_000), "s64": (-(2**62), 2**62)}
BOUNDS = {"u8": (0, 255), "s4": (-8, 7), "u4": (0, 15)}


def _arguments(case: Case, scale: int) -> list[Any]:
    """Only those of the first one's first extent grow."""
    found: list[Any] = []
    for seed, made in enumerate(case.arguments):
        if isinstance(made, tuple):
            (first, *rest), dtype = made
            shape = first * (scale if first == case.arguments[0][0][0] else 1), *rest
            block = (
                np.random.default_rng(seed).uniform(*SPANS.get(dtype, (0.5, 4)), PERIOD).astype(DTYPES[dtype])
            )
            raw = empty(math.prod(shape) * block.itemsize, 16)  # as NumPy aligns a large array
            made = tile(raw, block.view("B")).view(block.dtype).reshape(shape)
        found.append(made)
    return found


def _check(case: Case, got: np.ndarray, arguments: list[Any]) -> None:
    """The start and the end of a batch, if each part of it is computed apart."""
    batched = [getattr(x, "shape", ())[:1] == got.shape[:1] for x in arguments]
    for part in (np.s_[: len(got) // GPU_SCALE + 1], np.s_[-(len(got) // GPU_SCALE + 1) :]):
        part = part if batched[0] else np.s_[:]
        want = case.function(*(x[part] if cut else x for x, cut in zip(arguments, batched, strict=True)))
        want = np.rint(want).clip(*BOUNDS[case.dtype]) if case.dtype else want
        if not (
            np.allclose(got[part], want, 0, case.slack) if case.slack else np.array_equal(got[part], want)
        ):
            raise WrongResult("it differs from NumPy's")


def _to_gpu(x: Any) -> Any:
    import torch

    if not isinstance(x, np.ndarray):
        return x
    return torch.from_numpy(x.view("B")).cuda().view(getattr(torch, x.dtype.name))


def _row(case: Case, options: Options, on_gpu: bool) -> Result:
    import tilewise as tw

    arguments = _arguments(case, GPU_SCALE if on_gpu else 1)
    given, fused = list(map(_to_gpu, arguments)) if on_gpu else arguments, tw.fuse(case.function)
    first = fused(*given, dtype=case.dtype)
    out = fused(*given, dtype=case.dtype, layout=case.layout or "abcd"[: len(first.shape)])
    got = np.empty(out.shape, DTYPES.get(case.dtype if case.dtype == "u8" else "", arguments[0].dtype))
    _check(case, tw.reorder(out, out=got), arguments)
    written = out.desc.nbytes if isinstance(out, tw.Memory) else out.nbytes
    moved = case.share * sum(getattr(x, "nbytes", 0) for x in arguments) + written
    machine = device("cuda" if on_gpu else "cpu")
    source, target = (machine.empty(int(moved) // 128 * 64, 0) for _ in range(2))
    source[:] = 1
    calls = {"tilewise": partial(fused, *given, out=out), "copy": partial(tw.reorder, source, out=target)}
    if on_gpu:
        calls["copy"] = partial(target.copy_, source)
    for peer, call in {} if on_gpu else case.peers.items():
        theirs = np.empty_like(got)
        calls[peer] = partial(call, importlib.import_module(MODULES[peer]), *arguments, theirs)
        calls[peer]()
        _check(case._replace(slack=case.slack * 2), theirs, arguments)
    return {"bytes": moved, "seconds": in_turns(calls, options, machine.clock)}


def measure(options: Options) -> Result:
    import torch

    import tilewise as tw

    result: Result = {"versions": {"PyTorch": torch.__version__}, "rows": []}
    if on_gpu := options.suite.endswith("gpu"):
        result["device"] = device("cuda").name
    else:
        import cv2

        result["versions"]["OpenCV"], result["threads"] = cv2.__version__, 1
        cv2.setNumThreads(1), torch.set_num_threads(1), tw.set_num_threads(1)
    for case in tqdm([case for case in CASES if options.rows in case.name], options.suite, leave=False):
        result["rows"].append(attempt(case.name, _row, case, options, on_gpu))
    tw.set_num_threads(options.threads)
    return result


def present(result: Result) -> list[str]:
    cells, shares, ratios = [], {}, {}
    for row in (row for row in result["rows"] if "failed" not in row):
        name, seconds = row["name"], row["seconds"]
        shares[name] = seconds["copy"] / seconds["tilewise"]
        cells.append(
            [name, tables.format_rate(row["bytes"] / seconds["tilewise"] / 1e9), f"{shares[name]:.0%}"]
        )
        if peer := min(seconds.keys() & MODULES.keys(), key=seconds.get, default=None):
            ratios[name] = seconds[peer] / seconds["tilewise"]
        cells[-1] += [] if "device" in result else [peer, f"{ratios[name]:.2f}x"] if peer else ["-", "-"]
    notes = tables.mean_line("Against the fastest peer", ratios) + tables.mean_line(
        "Of a copy", shares, "{:.0%}"
    )
    notes += failures(result)
    header = ["", "GB/s", "of copy", *([] if "device" in result else ["peer", "vs peer"])]
    return [table(header, cells), bullets(notes)]

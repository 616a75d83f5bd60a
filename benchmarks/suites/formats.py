"""The recipes of examples/formats.py beside their references and a copy. All allocate their results."""

from functools import partial

import numpy as np
from tqdm import tqdm

from ..harness.reference import WrongResult
from ..harness.suite import Options, Result, attempt, bullets, failures, table
from ..harness.timing import in_turns
from . import tables

SHAPE = 4096, 5504


def _row(name: str, matrix: np.ndarray, options: Options) -> Result:
    import torch

    import tilewise as tw

    from ..workloads.format_references import PAIRS, stored

    package, ours, theirs, arguments = PAIRS[name](matrix)
    results = stored(ours(*arguments))
    if package and results != stored(theirs(*arguments)):
        raise WrongResult(f"it differs from {package}")
    moved = sum(map(len, results)) + sum(x.nbytes for x in arguments)
    source = np.ones(moved // 2, np.uint8)
    source = source if isinstance(arguments[0], np.ndarray) else torch.from_numpy(source)
    calls = {"tilewise": partial(ours, *arguments), "copy": partial(tw.reorder, source)}
    calls |= {"reference": partial(theirs, *arguments)} if package else {}
    return {"package": package, "bytes": moved, "seconds": in_turns(calls, options)}


def measure(options: Options) -> Result:
    import torch

    from ..workloads.format_references import PAIRS

    torch.set_num_threads(options.threads)
    matrix, rows = np.random.default_rng(0).standard_normal(SHAPE, np.float32), []
    for name in tqdm([name for name in PAIRS if options.rows in name], "formats", leave=False):
        rows.append(attempt(name, _row, name, matrix, options))
    return {"versions": {"PyTorch": torch.__version__}, "rows": rows}


def present(result: Result) -> list[str]:
    cells, ratios = [], {}
    for row in (row for row in result["rows"] if "failed" not in row):
        name, seconds, ours = row["name"], row["seconds"], row["seconds"]["tilewise"]
        ratios[name] = seconds.get("reference", 0) / ours
        against = [row["package"], f"{ratios[name]:.1f}x"] if row["package"] else ["-", "-"]
        cells.append([name, f"{ours * 1e3:.1f}", f"{seconds['copy'] / ours:.0%}", *against])
    notes = tables.mean_line("Against the references", ratios, "{:.1f}x")
    notes += failures(result)
    return [table(["", "milliseconds", "of copy", "reference", "vs reference"], cells), bullets(notes)]

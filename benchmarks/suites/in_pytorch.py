"""Inside a PyTorch program: beside its threads, and under `tw.jit`."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from ..harness.suite import Options, Result, attempt, bullets, failures, table
from . import tables

MEGABYTES = 1, 3, 10, 30  # Of each operand.
PEERS = "host", "tilewise", "Inductor"
Row = tuple[str, Callable[[], dict[str, Any]]]  # A name, and what gives each peer's seconds.


def _in_turns(
    calls: dict[str, Callable[[], Any]], turns: int, before: Callable[[], Any] = int
) -> dict[str, float]:
    """The median of single calls, each just after `before`. The peers take their turns in every order."""
    import torch

    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else int
    samples: dict[str, list[float]] = {peer: [] for peer in calls}
    for order in itertools.islice(itertools.cycle(itertools.permutations(calls.items())), turns + 2):
        for peer, call in order:
            before(), wait()
            start = time.perf_counter()
            call(), wait()
            samples[peer].append(time.perf_counter() - start)
    return {peer: statistics.median(times[2:]) for peer, times in samples.items()}


def _add_after_product(library: str, megabytes: int, turns: int) -> dict[str, float]:
    import torch

    import tilewise as tw

    shapes = [(512, 512), *[(megabytes * 250_007,)] * 3]
    host, wrap = (torch, torch.from_numpy) if library == "PyTorch" else (np, np.asarray)
    matrix, a, b, out = (wrap(np.random.default_rng(0).random(shape, np.float32)) for shape in shapes)
    assert (tw.binary("add", a, b, out=out) == a + b).all()
    calls = {"host": partial(host.add, a, b, out=out), "tilewise": partial(tw.binary, "add", a, b, out=out)}
    return _in_turns(calls, 10 * turns, lambda: matrix @ matrix)


def _function(name: str, dtype: str, device: str, turns: int) -> dict[str, float]:
    import torch

    import tilewise as tw

    from ..workloads.layers import CASES

    function, make = CASES[name]
    torch.compiler.reset()
    peers = dict(zip(PEERS, (function, tw.jit(function), torch.compile(function)), strict=True))
    given = {peer: make(getattr(torch, dtype), device) for peer in peers}
    found, expected = ((peers[peer](*given[peer]), given[peer]) for peer in ("tilewise", "host"))
    bound = 1e-5 if dtype == "float32" else 2**-6  # Terms are near 1, and may cancel.
    torch.testing.assert_close(found, expected, rtol=bound, atol=bound / 2)
    return _in_turns({peer: partial(call, *given[peer]) for peer, call in peers.items()}, turns)


def _rows(options: Options) -> Iterator[Row]:
    from ..workloads.layers import CASES

    on_gpu = options.suite.endswith("gpu")
    turns = (60 if on_gpu else 6) * options.rounds
    for library in () if on_gpu else ("NumPy", "PyTorch"):
        for size in MEGABYTES:
            yield (
                f"add {size} MB after a {library} product",
                partial(_add_after_product, library, size, turns),
            )
    for name in CASES:
        for dtype in ("float32", "bfloat16"):
            yield (
                f"tw.jit: {name}, {dtype}",
                partial(_function, name, dtype, "cuda" if on_gpu else "cpu", turns),
            )


def measure(options: Options) -> Result:
    import torch

    torch.set_num_threads(options.threads)
    result: Result = {"versions": {"PyTorch": torch.__version__}, "rows": []}
    if options.suite.endswith("gpu"):
        result["device"] = torch.cuda.get_device_name()
    for name, seconds in tqdm(
        [row for row in _rows(options) if options.rows in row[0]], options.suite, leave=False
    ):
        result["rows"].append(attempt(name, lambda timed: {"seconds": timed()}, seconds))
    return result


def present(result: Result) -> list[str]:
    rows = {row["name"]: row["seconds"] for row in result["rows"] if "seconds" in row}
    speedups = {
        peer: {name: seconds[peer] / seconds["tilewise"] for name, seconds in rows.items() if peer in seconds}
        for peer in ("host", "Inductor")
    }
    cells = [
        [
            name,
            *(f"{seconds[peer] * 1e3:,.3f}" if peer in seconds else "-" for peer in PEERS),
            *(f"{ratios[name]:.2f}x" if name in ratios else "-" for ratios in speedups.values()),
        ]
        for name, seconds in rows.items()
    ]
    notes = failures(result)
    for title, ratios in zip(("eager PyTorch", "Inductor"), speedups.values(), strict=True):
        jitted = {name.removeprefix("tw.jit: "): x for name, x in ratios.items() if name.startswith("tw.jit")}
        notes += tables.mean_line(f"`tw.jit` against {title}", jitted)
    header = ["milliseconds", "eager", "Tilewise", "Inductor", "vs eager", "vs Inductor"]
    return [table(header, cells), bullets(notes)]

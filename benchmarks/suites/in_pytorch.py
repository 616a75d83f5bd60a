"""Inside a PyTorch program: beside its threads, under `tw.jit`, and as the back end of a model."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from ..harness.suite import ROOT, Options, Result, attempt, bullets, failures, table
from . import tables

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
MEGABYTES = 1, 3, 10, 30  # Of each operand.
PEERS = "host", "tilewise", "Inductor"
Row = tuple[str, Callable[[], dict[str, Any]]]  # A name, and what gives each peer's seconds.


def _in_turns(
    calls: dict[str, Callable[[], Any]], turns: int, before: Callable[[], Any] = int
) -> dict[str, float]:
    """The median of single calls, each just after `before`."""
    import torch

    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else int
    samples: dict[str, list[float]] = {peer: [] for peer in calls}
    for _ in range(turns + 2):
        for peer, call in calls.items():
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


def _model_calls(peers: tuple[str, ...]) -> dict[str, Callable[[], Any]]:
    import torch
    import transformers

    import tilewise.torch

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    backends = {"tilewise": tilewise.torch.backend, "Inductor": "inductor"}
    models = {
        peer: torch.compile(model, backend=backends[peer]) if peer in backends else model for peer in peers
    }
    return {peer: partial(torch.no_grad()(lambda f: f(tokens).logits), each) for peer, each in models.items()}


def _model(turns: int) -> dict[str, float]:
    import torch

    calls = _model_calls(PEERS)
    torch.testing.assert_close(calls["tilewise"](), calls["host"](), rtol=1e-3, atol=1e-3)
    return _in_turns(calls, turns)


def print_first_call(peer: str) -> None:
    (call,) = _model_calls((peer,)).values()
    start = time.perf_counter()
    call()
    print(time.perf_counter() - start)


def _first_calls(threads: int) -> dict[str, float]:
    """Each in a new process, with empty caches. Inductor keeps compiled headers among temporary files."""
    found = {}
    for peer in PEERS[1:]:
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TILEWISE_CACHE_DIR"), folder)
            command = [sys.executable, "-c", f"from {__name__} import *; print_first_call({peer!r})"]
            env = os.environ | caches | {"OMP_NUM_THREADS": str(threads)}
            done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True)
        found[peer] = float(done.stdout.split()[-1])
    return found


def _rows(options: Options) -> Iterator[Row]:
    from ..workloads.layers import CASES

    turns, on_gpu = 5 * options.rounds, options.suite.endswith("gpu")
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
    if not on_gpu:
        yield f"SmolLM2-135M: {TOKENS} tokens", partial(_model, turns)
        yield "SmolLM2-135M: first call", partial(_first_calls, options.threads)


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

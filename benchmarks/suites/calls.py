"""The fixed cost of a call and of a new result, and two small cases that are slow in other libraries."""

import importlib.util
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from ..harness.data import Array
from ..harness.reference import WrongResult
from ..harness.suite import Options, Result, describe, table
from ..harness.timing import Call, Clock, in_turns, wall_clock

# Spellings by name, the baseline first. Each is a call, its output or None, and the right result.
Spellings = dict[str, tuple[Call, Array, Array]]


def _compare(case: str, spellings: Spellings, options: Options, clock: Clock = wall_clock) -> list[Result]:
    for name, (run, out, want) in spellings.items():
        if out is not None:
            out[...] = 99
        returned = run()
        if not ((returned if out is None else out) == want).all():
            raise WrongResult(f"{case}: {name}")
    del returned
    seconds = [*in_turns({name: run for name, (run, *_) in spellings.items()}, options, clock).values()]
    return [
        {"name": f"{case}: {name}", "seconds": taken, "ratio": taken / seconds[0]}
        for name, taken in zip(spellings, seconds, strict=True)
    ]


def _additions(xp: Any, kind: str, a: Array) -> Spellings:
    import tilewise as tw

    b, c = a * 2, a * 0
    engine, desc = tw.engine(kind, 0), tw.MemoryDesc(tuple(a.shape), "f32", "a")
    primitive = engine.primitive_desc(tw.Binary("add", desc, desc, dst=desc)).create()
    *srcs, dst = (engine.create_memory(desc, x) for x in (a, b, c))
    runs = {
        f"`{xp.__name__}.add(out=)`": partial(xp.add, a, b, out=c),
        "bound primitive": primitive.bind(*srcs, dst=dst),
        "`tw.binary(out=)`": partial(tw.binary, "add", a, b, out=c),
    }
    return {name: (run, c, a + b) for name, run in runs.items()}


def _cases() -> Iterator[tuple[str, Spellings]]:
    import tilewise as tw

    yield "add 16 f32", _additions(np, "cpu", np.arange(16, dtype=np.float32))

    for library in filter(importlib.util.find_spec, ("numpy", "torch")):
        large = importlib.import_module(library).asarray(np.linspace(-1, 1, 25_000_003, dtype=np.float32))
        relu, given, want = partial(tw.eltwise, "relu", large), large * 0, large.clip(0)
        spellings = {"with `out=`": (partial(relu, out=given), given, want), "without": (relu, None, want)}
        yield f"relu of 100 MB, {library}", spellings

    rng = np.random.default_rng(0)
    x = rng.integers(-128, 128, (1, 256, 64, 64), np.int8)
    scale = rng.random((1, 256, 1, 1), np.float32)
    outs = {"into s8": np.empty(x.shape, np.int8), "into s32": np.empty(x.shape, np.int32)}
    multiply, want = partial(tw.binary, "mul", x, scale), np.rint(x * scale)
    yield (
        "s8 1x256x64x64 times f32 a channel",
        {k: (partial(multiply, out=o), o, want) for k, o in outs.items()},
    )

    a, b, c, out = rng.integers(-99, 99, (4, 1, 1024)).astype(np.float32)  # Whole numbers, so it is exact.
    fused = tw.fuse(lambda a, b, c: a * b + c)
    runs = {
        "apart": lambda: tw.binary("add", tw.binary("mul", a, b, out=out), c, out=out),
        "fused": lambda: fused(a, b, c, out=out),
    }
    yield "multiply and add 1x1024", {name: (run, out, a * b + c) for name, run in runs.items()}


def measure(options: Options) -> Result:
    chosen = (case for case in _cases() if options.rows in case[0])
    return {"rows": [row for case, spellings in chosen for row in _compare(case, spellings, options)]}


def _launches(options: Options) -> Result:
    import torch

    spellings = _additions(torch, "cuda", torch.arange(1024, dtype=torch.float32, device="cuda"))
    clock = partial(wall_clock, wait=torch.cuda.synchronize)
    return {"rows": _compare("add 1,024 f32", spellings, options, clock)}


def launch_costs(options: Options) -> Result:
    """Host time on a GPU, in its own process so that a crash cannot lose the table measured before."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_launches, options).result()
    except Exception as error:
        return {"failed": describe(error)}


def present(result: Result) -> list[str]:
    if "failed" in result:
        return [f"Timing single calls failed: {result['failed']}"]
    rows = [[row["name"], f"{row['seconds'] * 1e6:.2f}", f"{row['ratio']:.2f}x"] for row in result["rows"]]
    return [table(["call", "microseconds", "time over the case's first"], rows)]

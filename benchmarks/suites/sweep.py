"""Seeded random reorders of whole arrays and of views, to find the cliffs that a fixed table misses."""

import math
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..harness.data import PERIOD, POISON, empty, tile
from ..harness.devices import device
from ..harness.reference import WrongResult
from ..harness.suite import Options, Result, attempt, bullets, table
from ..harness.timing import Call, median_seconds
from ..workloads.table import DTYPES

TYPES = ("f32", "f16", "bf16", "u8", "s8", "s32", "f64")
CACHE_LINE, GPU_SECTOR = 64, 32  # The least bytes that are read from memory.


class Problem(NamedTuple):
    seed: int
    shape: tuple[int, ...]
    order: tuple[int, ...]
    src: str
    dst: str
    key: tuple[slice, ...] = ()

    def __str__(self) -> str:
        ends = ((each.start, each.stop, *[each.step] * bool(each.step)) for each in self.key)
        key = ", ".join(":".join(str(end or "") for end in each) for each in ends)
        view = f"{self.shape}{key and f'[{key}]'}.transpose{self.order}"
        return f"#{self.seed:03} {self.src} {view} to {self.dst}"

    def view(self, array: Any) -> Any:
        return array.reshape(self.shape)[self.key].transpose(self.order)


def bytes_read(case: Problem, line: int) -> int:
    """Return the bytes of the cache lines that hold a problem's source, if its runs start anywhere in a line.

    >>> views = [Problem(0, (10, 1000), (0, 1), "u8", "u8", key) for key in (np.s_[:, ::2], np.s_[:, :9])]
    >>> [bytes_read(view, 64) for view in views]
    [10062, 720]
    """
    view = case.view(np.empty(math.prod(case.shape), DTYPES[case.src]))
    run, runs = view.itemsize, 1
    for stride, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if runs == 1 and stride - run < line:  # The gap skips no line.
            run += (extent - 1) * stride
        else:
            runs *= extent
    return runs * (run + line - view.itemsize)


def _slice(rng: random.Random, extent: int) -> slice:
    crop = slice(rng.randint(0, extent // 4), extent - rng.randint(0, extent // 4))
    return rng.choice(
        [*[slice(None)] * 4, slice(None, None, -1), slice(None, None, 2 if extent > 2 else 1), crop]
    )


def problem(seed: int, scale: int = 1) -> Problem:
    """A rank of 2 to 6, over 30 to 100 MB times `scale`.

    Half of the problems convert, half slice or flip, and a third have an axis of 2 to 8 at one end.
    """
    rng = random.Random(seed)
    rank, src = rng.randint(2, 6), rng.choice(TYPES)
    dst = rng.choice((src, rng.choice([other for other in TYPES if other != src])))
    itemsizes = (DTYPES[src].itemsize + DTYPES[dst].itemsize) / scale
    short = [rng.randint(2, 8)] * (rng.random() < 1 / 3)
    while True:
        count = rng.uniform(30e6, 100e6) / itemsizes / math.prod(short)
        weights = [rng.uniform(0.1, 1) for _ in range(rank - len(short))]
        extents = [max(2, round(count ** (weight / sum(weights)))) for weight in weights]
        shape = (*(2 ** round(math.log2(n)) if rng.random() < 0.25 else n for n in extents), *short)
        if 30e6 <= math.prod(shape) * itemsizes <= 100e6:
            break
    shape = shape[:: rng.choice((1, 1, -1))]
    if rng.random() < 0.5:
        return Problem(seed, shape, tuple(rng.sample(range(rank), rank)), src, dst)
    order = rng.choice((range(rank), rng.sample(range(rank), rank)))
    return Problem(seed, shape, tuple(order), src, dst, tuple(_slice(rng, extent) for extent in shape))


def _block(case: Problem) -> np.ndarray:
    """Every type holds 0 to 126 exactly, so that casts which do not round or saturate are right."""
    return np.random.default_rng(case.seed).integers(0, POISON, PERIOD, np.uint8)


def _on_cpu(case: Problem, options: Options) -> tuple[dict[str, Call], int, Callable[[], bool]]:
    """Each peer's call, the elements that they move, and whether they then agree."""
    import tilewise as tw

    src_type, dst_type = DTYPES[case.src], DTYPES[case.dst]
    raw = empty(math.prod(case.shape) * src_type.itemsize, options.offset)
    src = case.view(tile(raw, _block(case).astype(src_type).view("B")).view(src_type))
    got, want = (empty(src.size * dst_type.itemsize, options.offset) for _ in range(2))
    got[:] = want[:] = POISON
    runs = {
        "tilewise": partial(tw.reorder, src, out=got.view(dst_type).reshape(src.shape)),
        "NumPy": partial(np.copyto, want.view(dst_type).reshape(src.shape), src, casting="unsafe"),
    }
    return runs, src.size, partial(np.array_equal, got, want)


def _on_gpu(case: Problem, options: Options) -> tuple[dict[str, Call], int, Callable[[], bool]]:
    """CuPy has negative strides, and PyTorch bf16. So CuPy moves integers of the same sizes."""
    import cupy
    import torch

    import tilewise as tw

    numbers = tile(cupy.empty(math.prod(case.shape), np.uint8), cupy.asarray(_block(case)))
    src_type, dst_type = (getattr(torch, DTYPES[name].name) for name in (case.src, case.dst))
    raw = cupy.from_dlpack(torch.from_dlpack(numbers).to(src_type).view(torch.uint8))
    src = case.view(raw.view(f"u{src_type.itemsize}"))
    got, theirs = (
        torch.empty(src.shape, dtype=dst_type, device="cuda"),
        cupy.empty(src.shape, f"u{dst_type.itemsize}"),
    )
    strides, offset = (
        [step // src.itemsize for step in src.strides],
        (src.data.ptr - raw.data.ptr) // src.itemsize,
    )
    desc = tw.MemoryDesc(src.shape, case.src, strides=strides, offset=offset)
    runs = {
        "tilewise": partial(tw.reorder, tw.engine("cuda").create_memory(desc, raw), out=got),
        "CuPy": partial(cupy.copyto, theirs, src, casting="unsafe"),
    }
    return runs, src.size, lambda: bool((cupy.from_dlpack(got.to(torch.uint8)) == case.view(numbers)).all())


def _rates(case: Problem, options: Options, copy: tuple[Call, float] | None = None) -> Result:
    """GB/s of Tilewise, of its peer, and of any `copy`, which is a call and its gigabytes.

    Skipped elements count if their cache lines must be read.
    """
    on_gpu = options.suite.endswith("gpu")
    runs, count, agree = (_on_gpu if on_gpu else _on_cpu)(case, options)
    for run in runs.values():
        run()
    if not agree():
        raise WrongResult("it differs from copyto")
    moved = (bytes_read(case, GPU_SECTOR if on_gpu else CACHE_LINE) + count * DTYPES[case.dst].itemsize) / 1e9
    clock = device("cuda" if on_gpu else "cpu").clock
    timed = {peer: (run, moved) for peer, run in runs.items()}
    if copy:
        timed = {"copy": copy} | timed
    return {
        name: size / median_seconds(run, options.budget / 2, clock) for name, (run, size) in timed.items()
    }


def measure(options: Options) -> Result:
    scale, count = (8, 60) if options.suite.endswith("gpu") else (1, 200)
    copy = Problem(0, (5000 * scale, 5000), (0, 1), "f32", "f32")
    limit = max(speed for _ in range(3) for speed in _rates(copy, options).values())
    beside = None
    if scale == 1:  # A shared CPU's memory may halve its speed, so the copy is timed beside each problem.
        runs, elements, _ = _on_cpu(copy, options)
        beside = runs["tilewise"], 2 * elements * DTYPES[copy.src].itemsize / 1e9
    cases = [case for seed in range(count) if options.rows in str(case := problem(seed, scale))]
    rows = []
    for case in tqdm(
        cases[: count // 10] if options.quick else cases, options.suite, leave=False, unit="problem"
    ):
        rows.append(attempt(str(case), _rates, case, options, beside))
    return {"limit": limit, "rows": rows} | ({"device": device("cuda").name} if scale > 1 else {})


def present(result: Result) -> list[str]:
    limit, peer = result["limit"], "CuPy" if "device" in result else "NumPy"

    def share_of_copy(row: Result) -> float:
        return row["tilewise"] / row.get("copy", limit)

    rows = sorted((row for row in result["rows"] if "failed" not in row), key=share_of_copy)
    failures = [f"`{row['name']}` failed: {row['failed']}" for row in result["rows"] if "failed" in row]
    if not rows:
        return [bullets(failures)]
    share = statistics.median(map(share_of_copy, rows))
    ratios = sorted((row["tilewise"] / row[peer], row["name"]) for row in rows)
    median = statistics.median(ratio for ratio, _ in ratios)
    slower = [f"Slower than {peer}: `{name}`, {ratio:.2f}x." for ratio, name in ratios if ratio < 1]
    summary = [
        f"The median of {len(rows)} problems reaches **{share:.0%}** of a copy.",
        f"The fastest copy moves {limit:.1f} GB/s.",
        f"Against {peer}'s `copyto`: median {median:.1f}x, worst {ratios[0][0]:.2f}x; {len(slower)} slower.",
        f"To run one again: `python -m benchmarks {result['suite']} --rows '{rows[0]['name'].split()[0]}'`.",
    ]
    worst = [
        [
            f"`{row['name']}`",
            f"{row['tilewise']:.1f}",
            f"{row[peer]:.1f}",
            f"{share_of_copy(row):.0%}",
        ]
        for row in rows[:12]
    ]
    header = ["slowest problems, GB/s", "tilewise", peer, "of copy"]
    return [table(header, worst), bullets(summary + slower[:12] + failures)]

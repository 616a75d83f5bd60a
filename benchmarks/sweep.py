"""Seeded random reorders, to find the cliffs that a fixed table misses."""

import math
import random
import statistics
from functools import partial
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from .data import PERIOD, POISON, empty, tile
from .reference import WrongResult
from .suite import Options, Result, bullets, describe, table
from .timing import median_seconds
from .workloads import DTYPES

TYPES = ("f32", "f16", "bf16", "u8", "s8", "s32", "f64")


class Problem(NamedTuple):
    seed: int
    shape: tuple[int, ...]
    order: tuple[int, ...]
    src: str
    dst: str

    def __str__(self) -> str:
        return f"#{self.seed:03} {self.src} {self.shape}.transpose{self.order} to {self.dst}"


def problem(seed: int) -> Problem:
    """A rank of 2 to 6, moving 30 to 100 MB; half of the problems convert."""
    rng = random.Random(seed)
    rank, src = rng.randint(2, 6), rng.choice(TYPES)
    dst = rng.choice((src, rng.choice([other for other in TYPES if other != src])))
    itemsizes = DTYPES[src].itemsize + DTYPES[dst].itemsize
    while True:
        count, weights = rng.uniform(30e6, 100e6) / itemsizes, [rng.uniform(0.1, 1) for _ in range(rank)]
        extents = [max(2, round(count ** (weight / sum(weights)))) for weight in weights]
        shape = tuple(2 ** round(math.log2(n)) if rng.random() < 0.25 else n for n in extents)
        if 30e6 <= math.prod(shape) * itemsizes <= 100e6:
            return Problem(seed, shape, tuple(rng.sample(range(rank), rank)), src, dst)


def _rates(case: Problem, options: Options) -> Result:
    """GB/s of Tilewise and of NumPy."""
    import tilewise as tw

    count, src_type, dst_type = math.prod(case.shape), DTYPES[case.src], DTYPES[case.dst]
    # Every type holds 0 to 126 exactly, so that NumPy's casts, which do not round or saturate, are right.
    block = np.random.default_rng(case.seed).integers(0, POISON, PERIOD).astype(src_type)
    src = tile(empty(count * src_type.itemsize, options.offset), block.view("B"))
    src = src.view(src_type).reshape(case.shape).transpose(case.order)
    got, want = (empty(count * dst_type.itemsize, options.offset) for _ in range(2))
    got[:] = want[:] = POISON
    runs = {
        "tilewise": partial(tw.reorder, src, out=got.view(dst_type).reshape(src.shape)),
        "NumPy": partial(np.copyto, want.view(dst_type).reshape(src.shape), src, casting="unsafe"),
    }
    for run in runs.values():
        run()
    if not np.array_equal(got, want):
        raise WrongResult("it differs from np.copyto")
    moved = (src.nbytes + got.nbytes) / 1e9
    return {peer: moved / median_seconds(run, options.budget / 2) for peer, run in runs.items()}


def measure(options: Options) -> Result:
    copy = Problem(0, (5000, 5000), (0, 1), "f32", "f32")
    limit = max(speed for _ in range(3) for speed in _rates(copy, options).values())
    cases = [case for case in map(problem, range(200)) if options.rows in str(case)]
    rows = []
    for case in tqdm(cases[:20] if options.quick else cases, "sweep", leave=False, unit="problem"):
        try:
            rows.append({"name": str(case), **_rates(case, options)})
        except Exception as error:
            rows.append({"name": str(case), "failed": describe(error)})
    return {"limit": limit, "rows": rows}


def present(result: Result) -> list[str]:
    limit = result["limit"]
    rows = sorted((row for row in result["rows"] if "failed" not in row), key=lambda row: row["tilewise"])
    failures = [f"`{row['name']}` failed: {row['failed']}" for row in result["rows"] if "failed" in row]
    if not rows:
        return [bullets(failures)]
    share = statistics.median(row["tilewise"] for row in rows) / limit
    ratios = sorted((row["tilewise"] / row["NumPy"], row["name"]) for row in rows)
    median = statistics.median(ratio for ratio, _ in ratios)
    slower = [f"Slower than NumPy: `{name}`, {ratio:.2f}x." for ratio, name in ratios if ratio < 1]
    summary = [
        f"The median of {len(rows)} problems reaches **{share:.0%}** of a copy's {limit:.1f} GB/s.",
        f"Against `np.copyto`: median {median:.1f}x, worst {ratios[0][0]:.2f}x; {len(slower)} slower.",
        f"To run one again: `python -m benchmarks sweep --rows '{rows[0]['name'].split()[0]}'`.",
    ]
    worst = [
        [
            f"`{row['name']}`",
            f"{row['tilewise']:.1f}",
            f"{row['NumPy']:.1f}",
            f"{row['tilewise'] / limit:.0%}",
        ]
        for row in rows[:12]
    ]
    header = ["slowest problems, GB/s", "tilewise", "NumPy", "of copy"]
    return [table(header, worst), bullets(summary + slower[:12] + failures)]

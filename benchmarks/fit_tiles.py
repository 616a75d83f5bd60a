"""Fit the prices of `engines/cpu/schedule/tile_cost.py` to this machine: `python -m benchmarks.fit_tiles`.

Each problem of the sweep is timed with each of its candidate tiles. The fit uses other seeds than the suite,
and is then judged on the suite's own. It needs SciPy.
"""

import statistics
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy.optimize import nnls
from tqdm import tqdm

import tilewise as tw
from tilewise.engines.cpu.schedule import tile_cost, tiling

from .harness.timing import Call, wall_clock
from .suites.sweep import Problem, problem
from .workloads.table import DTYPES

JUDGED_SEEDS, FITTED_SEEDS = range(200), range(200, 600)
ROUNDS = 5


class Trial(NamedTuple):
    """A trial has a row of terms and a time for each candidate tile of one problem."""

    terms: np.ndarray
    seconds: np.ndarray


def _trial(case: Problem) -> Trial | None:
    """Time each candidate for a problem's first box, or return None if it has no choice."""
    src = case.view(np.ones(case.shape, DTYPES[case.src]))
    dst = np.ones(src.shape, DTYPES[case.dst])
    strides = [stride // src.itemsize for stride in src.strides]
    operation = tw.Reorder(
        tw.MemoryDesc(src.shape, case.src, strides=strides), tw.MemoryDesc(dst.shape, case.dst)
    )
    calls: dict[tile_cost.TileTerms, Call] = {}
    for goals in tiling._FROM_MEMORY:
        with (
            mock.patch.object(tiling, "_FROM_MEMORY", [goals]),
            mock.patch.object(tiling, "tile_cost", wraps=tile_cost.tile_cost) as priced,
        ):
            call = tw.engine("cpu").primitive_desc(operation).create().bind(src, dst=dst)
        if priced.called:
            calls.setdefault(tile_cost.tile_terms(*priced.call_args_list[0].args), call)
    if len(calls) < 2:
        return None
    rounds = [[wall_clock(call, 1) for call in calls.values()] for _ in range(ROUNDS)]
    return Trial(np.array(list(calls), float), np.median(rounds, axis=0))


def _trials(seeds: range) -> list[Trial]:
    return list(filter(None, (_trial(problem(seed)) for seed in tqdm(seeds, leave=False))))


def _fit(trials: list[Trial]) -> np.ndarray:
    """Fit the differences within each trial, relative to its best time. Quick candidates count most."""
    equations, differences = [], []
    for terms, seconds in trials:
        weights = seconds**-2 / np.sum(seconds**-2)
        scales = np.sqrt(weights) / seconds.min()
        equations.append((terms - weights @ terms) * scales[:, None])
        differences.append((seconds - weights @ seconds) * scales)
    matrix = np.vstack(equations)
    units = abs(matrix).max(axis=0)
    return nnls(matrix / units, np.concatenate(differences))[0] / units * 1e12


def main() -> None:
    fitted, judged = _fit(_trials(FITTED_SEEDS)), _trials(JUDGED_SEEDS)
    print(tile_cost.TileTerms(*fitted.round(1).tolist()))
    for name, prices in ("fitted", fitted), ("present", np.array(tile_cost.PRICES)):
        gains = [seconds[0] / seconds[np.argmin(terms @ prices)] for terms, seconds in judged]
        print(f"The {name} prices run at {statistics.geometric_mean(gains):.2f}x the first candidate.")


if __name__ == "__main__":
    main()

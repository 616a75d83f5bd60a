"""Ordinary NumPy functions: as they are, under `tw.jit`, and rewritten for numexpr and for Numba."""

import contextlib
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..harness.reference import WrongResult
from ..harness.suite import Options, Result, bullets, table
from . import tables

PEERS = ("NumPy", "tilewise", "numexpr", "njit")
REWRITTEN = ("numexpr", "njit")
SMALL = 100_000  # Elements, for `--size cache`.


class Problem(NamedTuple):
    function: str  # A key of `functions.CASES`.
    kind: str
    elements: int

    @property
    def name(self) -> str:
        return f"{self.function}: {self.kind}"

    def load(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """The function and its arguments, the same in every process."""
        from ..workloads.functions import CASES  # It needs SciPy, which the other suites do without.

        function, make = CASES[self.function]
        return function, *make(np.random.default_rng(0), self.elements)

    def check(self, returned: Any, path: str) -> None:
        """Compare with what NumPy gave, which the driver left at `path`."""
        with np.load(path) as stored:
            wanted = list(stored.values())
        if len(results := _arrays(returned)) != len(wanted):
            raise WrongResult(f"{len(results)} results, not {len(wanted)}")
        for got, want in zip(results, wanted, strict=True):
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                raise WrongResult(f"{got.dtype} {got.shape}, not {want.dtype} {want.shape}")
            if want.dtype.kind == "f":
                # Results cross zero, so errors are also measured against their typical size. The f64 bound
                # allows for NumPy's sums down columns, which are not pairwise.
                bound = 1e-5 if want.dtype == np.float32 else 1e-11
                close = np.isclose(got, want, bound, bound * np.nanmean(np.abs(want)), equal_nan=True)
            else:
                close = got == want
            if wrong := close.size - np.count_nonzero(close):
                raise WrongResult(f"{wrong:,} of {close.size:,} elements differ")


# None of these writes to its arguments, so a call can be repeated.
PROBLEMS = (
    Problem("haversine", "f64 trigonometry", 4_100_000),
    Problem("black_scholes", "f64 erf, two results", 4_300_000),
    Problem("dew_point", "f32 log", 9_700_000),
    Problem("gelu", "f32 tanh", 12_300_000),
    Problem("ndvi", "u16 to f32, where", 15_100_000),
    Problem("calibrate_frame", "f32 in place, mask", 14_200_000),
    Problem("heat_step", "f64 stencil", 8_900_000),
    Problem("decode_adc_words", "u32 bit fields", 13_700_000),
    Problem("apply_colormap", "u8 lookup", 11_500_000),
    Problem("standardize", "f64 mean and std", 7_300_000),
)


def _arrays(returned: Any) -> tuple[Any, ...]:
    return tuple(returned) if isinstance(returned, tuple) else (returned,)


def measure(options: Options) -> Result:
    problems = [problem for problem in PROBLEMS if options.rows in problem.name]
    if options.size == "cache":
        problems = [problem._replace(elements=SMALL) for problem in problems]
    result: Result = {"versions": {}, "missing": {}, "rows": []}
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory()) + "/expected.npz"
        peers = [peer for peer in PEERS if peer in (options.peers or PEERS)]
        workers = tables.start_workers(peers, "cpu", options, stack, result)
        for problem in (progress := tqdm(problems if workers else [], "everyday", leave=False, unit="row")):
            progress.set_postfix_str(problem.function)
            function, args, kwargs = problem.load()
            np.savez(path, *_arrays(function(*args, **kwargs)))
            cells = tables.take_turns(workers, ("prepare_function", problem, path), options)
            result["rows"].append({"name": problem.name, "elements": args[0].size, "peers": cells})
    result["versions"].pop("njit", None)  # It is Numba's, which every result has.
    return result


def _speedup(row: Result, *others: str) -> float | None:
    """The speed of `tw.jit` over that of the fastest of `others`."""
    ours, *theirs = (row["peers"].get(peer, {}).get("seconds") for peer in ("tilewise", *others))
    best = min(filter(None, theirs), default=None)
    return best / ours if best and ours else None


def _milliseconds(peer: str, row: Result) -> str:
    cell = row["peers"].get(peer, {})
    return f"{cell['seconds'] * 1e3:.2f}" if "seconds" in cell else "failed" if "failed" in cell else "-"


def _times(others: tuple[str, ...], row: Result) -> str:
    return f"{ratio:.2f}x" if (ratio := _speedup(row, *others)) else "-"


def present(result: Result) -> list[str]:
    rows = result["rows"]
    if not rows:
        return [bullets(tables.gaps(result))]
    columns = {
        "milliseconds": lambda row: row["name"],
        "elements": lambda row: f"{row['elements'] / 1e6:.1f} M",
        **{"tw.jit" if peer == "tilewise" else peer: partial(_milliseconds, peer) for peer in PEERS},
        "vs NumPy": partial(_times, ("NumPy",)),
        "vs best rewrite": partial(_times, REWRITTEN),
    }

    def against(title: str, *others: str) -> list[str]:
        return tables.mean_line(f"Against {title}", {row["name"]: _speedup(row, *others) for row in rows})

    lines = against("NumPy", "NumPy") + against("the faster of numexpr and njit", *REWRITTEN)
    return [
        table(list(columns), [[column(row) for column in columns.values()] for row in rows]),
        bullets(lines + tables.gaps(result)),
    ]

"""Scans, rolling windows and scatters, each with the best spelling in every library that has one."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tilewise as tw

Function = Callable[..., Any]


class ScanCase(NamedTuple):
    name: str
    kind: str  # "scan" or "scatter" for a row that has a GPU target, and else ""
    make: Callable[[np.random.Generator], tuple[np.ndarray, ...]]
    ours: Function
    peers: dict[str, Function]  # Each takes its module, and then the arguments. The first gives the answer.
    gpu_peers: dict[str, Function]
    is_headline: bool = True  # whether it counts towards the means
    tolerance: float = 1e-9  # relative to the largest result
    ours_on_gpu: Function | None = None


def _normal(shape: tuple[int, ...], dtype: str, rng: np.random.Generator) -> tuple[np.ndarray]:
    return (rng.standard_normal(shape, dtype),)


def _cumsum(name: str, shape: tuple[int, ...], axis: int, dtype: str = "f8", **fields: Any) -> ScanCase:
    def theirs(xp: Any, x: Any) -> Any:
        return xp.cumsum(x, axis)

    ours = partial(tw.scan, "sum", axis=axis)
    gpu_peers = {"PyTorch": theirs, "CuPy": theirs}
    return ScanCase(
        name, "scan", partial(_normal, shape, dtype), ours, {"NumPy": theirs}, gpu_peers, **fields
    )


def _rolling(name: str, how: str, window: int, axis: int, dtype: str = "f8", **fields: Any) -> ScanCase:
    def bottleneck(bn: Any, x: Any) -> Any:
        return getattr(bn, f"move_{how}")(x, window, axis=axis, **({"ddof": 1} if how == "std" else {}))

    def numbagg(na: Any, x: Any) -> Any:
        return getattr(na, f"move_{how}")(x, window=window, axis=axis)

    def pytorch(torch: Any, x: Any) -> Any:
        return getattr(torch, "amax" if how == "max" else how)(x.unfold(axis, window, 1), -1)

    def cupy(cp: Any, x: Any) -> Any:
        windows = cp.lib.stride_tricks.sliding_window_view(x, window, axis)
        return windows.std(-1, ddof=1) if how == "std" else getattr(windows, how)(-1)

    ours = partial(tw.rolling, how, window=window, axis=axis, ddof=1 if how == "std" else 0)
    peers = {"bottleneck": bottleneck} | ({} if how == "max" else {"numbagg": numbagg})
    gpu_peers = {"PyTorch": pytorch} | ({"CuPy": cupy} if window <= 30 else {})
    return ScanCase(name, "scan", partial(_normal, (2000, 5000), dtype), ours, peers, gpu_peers, **fields)


def _weighted_indices(bins: int, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    return rng.integers(0, bins, count), rng.standard_normal(count)


def totals_by_bin(indices: Any, weights: Any) -> Any:
    return np.bincount(indices, weights, minlength=1000)


def _totals_on_gpu(indices: Any, weights: Any) -> Any:
    return tw.scatter("sum", weights.new_zeros(1000), indices, weights)


def counts_by_bin(x: Any) -> Any:
    return np.histogram(x, 256, (-4.0, 4.0))[0]


def _counts_in_pytorch(torch: Any, x: Any) -> Any:
    """`histc` has no deterministic form."""
    bins = ((x + 4) * 32).floor_().clamp_(-1, 256).long()
    return torch.bincount(bins.add_(1), minlength=258)[1:-1]


def decibels(z: Any) -> Any:
    return 10 * np.log10(np.abs(z) ** 2)


def _spectrum(rng: np.random.Generator) -> tuple[np.ndarray]:
    return (rng.standard_normal(20_000_000, "f4").view("c8"),)


def _cache_and_tokens(rng: np.random.Generator) -> tuple[Any, ...]:
    import torch

    cache = torch.zeros(1 << 17, 8, 128, dtype=torch.float8_e4m3fn)
    tokens = torch.from_numpy(rng.standard_normal((16, 8, 128), "f4")).bfloat16()
    return cache, torch.from_numpy(rng.choice(len(cache), 16, replace=False)), tokens


@tw.fuse
def store_tokens(cache: Any, slots: Any, tokens: Any) -> Any:
    return tw.scatter("set", cache, slots, tw.quantize(tokens, 0.25, dtype="f8_e4m3"))


def _store_tokens_in_pytorch(torch: Any, cache: Any, slots: Any, tokens: Any) -> Any:
    codes = (tokens.float() / 0.25).clamp_(-448, 448).to(cache.dtype)
    cache.view(torch.uint8)[slots] = codes.view(torch.uint8)
    return cache


def _embedding_gradient(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    tokens = rng.zipf(1.2, 8192) % 50_000
    return np.zeros((50_000, 768), "f4"), tokens, rng.standard_normal((8192, 768), "f4")


def _add_at(xp: Any, table: Any, indices: Any, rows: Any) -> Any:
    xp.add.at(table, indices, rows)
    return table


def _index_add(torch: Any, table: Any, indices: Any, rows: Any) -> Any:
    return table.index_add_(0, indices, rows)


CASES = [
    _cumsum("cumsum, flat", (20_000_000,), 0),
    _cumsum("cumsum along rows", (4000, 5000), 1),
    _cumsum("cumsum down columns", (4000, 5000), 0),
    _rolling("rolling mean of 30 along rows", "mean", 30, 1),
    _rolling("rolling mean of 30 down columns", "mean", 30, 0),
    _rolling("rolling std of 30 along rows", "std", 30, 1),
    _rolling("rolling max of 30 along rows", "max", 30, 1),
    ScanCase(
        "bincount with weights, 1,000 bins",
        "scatter",
        partial(_weighted_indices, 1000, 10_000_000),
        tw.jit(totals_by_bin),
        {"NumPy": lambda _, *args: totals_by_bin(*args)},
        {
            "PyTorch": lambda torch, indices, weights: _index_add(
                torch, weights.new_zeros(1000), indices, weights
            )
        },
        ours_on_gpu=_totals_on_gpu,
    ),
    ScanCase(
        "histogram, 256 bins",
        "scatter",
        partial(_normal, (10_000_000,), "f8"),
        tw.jit(counts_by_bin),
        {"NumPy": lambda _, x: counts_by_bin(x)},
        {"PyTorch": _counts_in_pytorch},
        ours_on_gpu=tw.fuse(counts_by_bin),
    ),
    ScanCase(
        "complex64 power in decibels",
        "",
        _spectrum,
        tw.jit(decibels),
        {"NumPy": lambda _, z: decibels(z)},
        {},
        tolerance=1e-6,
    ),
    ScanCase(
        "16 tokens to fp8, into a paged cache",
        "scatter",
        _cache_and_tokens,
        store_tokens,
        {"PyTorch": _store_tokens_in_pytorch},
        {"PyTorch": _store_tokens_in_pytorch},
    ),
    # Other sizes and types, which show whether the rows above are typical.
    _cumsum("f32 cumsum of rows of 197", (200_003, 197), 1, "f4", is_headline=False, tolerance=1e-5),
    _cumsum("cumsum down 12 columns", (1_500_001, 12), 0, is_headline=False),
    _rolling("rolling mean of 3 along rows", "mean", 3, 1, is_headline=False),
    _rolling("rolling mean of 365 along rows", "mean", 365, 1, is_headline=False),
    _rolling("rolling std of 365 down columns", "std", 365, 0, is_headline=False),
    _rolling("f32 rolling max of 101 along rows", "max", 101, 1, "f4", is_headline=False),
    ScanCase(
        "f32 gradient of an embedding",
        "scatter",
        _embedding_gradient,
        partial(tw.scatter, "sum"),
        {"NumPy": _add_at},
        {"PyTorch": _index_add},
        is_headline=False,
        tolerance=1e-5,
    ),
]

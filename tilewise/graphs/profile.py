"""Measures how the time of a compiled graph is divided among its kernels."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class KernelProfile:
    """A kernel's profile has the totals over its `count` launches. On a GPU, device events give the time.

    `node`, `name` and `type` are those of the kernel in `CompiledGraph.kernels`.
    """

    node: int
    name: str
    type: str
    count: int = 0
    seconds: float = 0.0
    nbytes: int = 0

    @property
    def gb_per_second(self) -> float:
        return self.nbytes / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True)
class Profile:
    """A profile has the totals over `runs` executions of a graph, and prints as a table."""

    kernels: tuple[KernelProfile, ...]
    runs: int
    seconds: float  # on the wall clock, from each call until its last kernel ended

    @property
    def outside_share(self) -> float:
        """The fraction of the time that was not spent in kernels."""
        if not self.runs:
            return 0.0
        in_kernels = sum(kernel.seconds for kernel in self.kernels)
        return max(1 - in_kernels / self.seconds, 0.0)

    def __str__(self) -> str:
        width = max([len("kernel"), *(len(kernel.name) for kernel in self.kernels)])
        lines = [f"{'node':>6}  {'kernel':<{width}}  {'type':<18}{'count':>7}{'ms':>11}{'MB':>11}{'GB/s':>9}"]
        lines += [
            f"{k.node:>6}  {k.name:<{width}}  {k.type:<18}{k.count:>7}{k.seconds * 1e3:>11.3f}"
            f"{k.nbytes / 1e6:>11.2f}{k.gb_per_second:>9.1f}"
            for k in self.kernels
        ]
        lines.append(
            f"{self.runs} runs in {self.seconds * 1e3:.3f} ms, {self.outside_share:.1%} outside kernels"
        )
        return "\n".join(lines)


class Profiler:
    """A profiler adds up the measurements of a graph's executions, which may come from several threads."""

    def __init__(self) -> None:
        self._rows: dict[tuple[int, str, str], KernelProfile] = {}
        self._runs = 0
        self._seconds = 0.0
        self._lock = threading.RLock()  # It is re-entrant, since a signal's handler may profile too.

    def add(self, kernels: Sequence[Any], seconds: Sequence[float], elapsed: float) -> None:
        """Count one execution, in which each `Kernel` took its `seconds` and the whole took `elapsed`."""
        with self._lock:
            self._runs += 1
            self._seconds += elapsed
            for kernel, spent in zip(kernels, seconds, strict=True):
                key = kernel.node, kernel.name, kernel.type
                row = self._rows.get(key) or KernelProfile(*key)
                self._rows[key] = replace(
                    row, count=row.count + 1, seconds=row.seconds + spent, nbytes=row.nbytes + kernel.nbytes
                )

    def summary(self) -> Profile:
        with self._lock:
            return Profile(tuple(self._rows.values()), self._runs, self._seconds)

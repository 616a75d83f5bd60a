"""What all suites share. A suite module has `measure(options)`, giving a Result, and `present(result)`."""

import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from . import avx2

ROOT = Path(__file__).resolve().parents[2]

Result = dict[str, Any]  # As stored in JSON. Whatever went wrong is under a key "failed", at any depth.


@dataclass(frozen=True)
class Options:
    suite: str
    threads: int
    rows: str
    peers: tuple[str, ...]
    size: str | None
    offset: int
    quick: bool

    @property
    def budget(self) -> float:
        """Seconds of timing for one turn."""
        return 0.03 if self.quick or self._is_memory_bound else 0.06

    @property
    def rounds(self) -> int:
        if self.quick:
            return 1
        return 9 if self._is_memory_bound else 3

    @property
    def _is_memory_bound(self) -> bool:
        """Whether the peers need many short turns, as a shared CPU's memory keeps changing its speed."""
        return self.suite in ("large", "reductions", "awkward")


def cpu_name() -> str:
    """The model and its widest vectors: a virtual machine's model name alone says little."""
    path = Path("/proc/cpuinfo")
    info = path.read_text() if path.exists() else ""
    model = re.search(r"model name\s*: (.*)", info)
    vectors = " (AVX2)" if "avx2" in info else ""
    if "avx512f" in info:
        vectors = " (limited to AVX2)" if avx2.is_limited() else " (AVX-512)"
    return (model[1] if model else platform.machine()) + vectors


def versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in ("NumPy", "Numba")}
    return {"Python": platform.python_version(), **packages}


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]


def attempt(name: str, measure: Callable[..., Result], *args: Any) -> Result:
    """A row, which says so if it could not be measured."""
    try:
        return {"name": name, **measure(*args)}
    except Exception as error:
        return {"name": name, "failed": describe(error)}


def failures(result: Result) -> list[str]:
    return [f"{row['name']} failed: {row['failed']}" for row in result["rows"] if "failed" in row]


def table(header: list[str], rows: list[list[str]]) -> str:
    """Markdown, padded so that it reads in a terminal too. All columns but the first align right."""
    widths = [max(4, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(
        "| " + " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) + " |"
        for first, *rest in (header, rule, *rows)
    )


def bullets(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)

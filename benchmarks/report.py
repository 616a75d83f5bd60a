"""Results as text, as a page, and as a chart."""

import json
from pathlib import Path
from typing import Any

from .harness.suite import ROOT, Result
from .suites import (
    awkward,
    calls,
    everyday,
    formats,
    images,
    in_pytorch,
    labelled,
    layers,
    models,
    scans,
    shapes,
    startup,
    sweep,
    tables,
    whole_programs,
)

RESULTS = ROOT / "benchmarks" / "results"
MODULES = dict.fromkeys(tables.SUITES, tables) | {"sweep": sweep, "calls": calls, "startup": startup}
MODULES |= {
    "shapes": shapes,
    "shapes-gpu": shapes,
    "sweep-gpu": sweep,
    "awkward": awkward,
    "awkward-gpu": awkward,
    "scans": scans,
    "scans-gpu": scans,
    **dict.fromkeys(layers.SUITES, layers),
    "images": images,
    "everyday": everyday,
    **dict.fromkeys(whole_programs.PEERS, whole_programs),
    "labelled": labelled,
    "formats": formats,
    "pytorch": in_pytorch,
    "pytorch-gpu": in_pytorch,
    "models": models,
    "models-gpu": models,
}
PREFACE = """# Benchmark results

`python -m benchmarks report` writes this page from the files beside it.
[Performance](../../docs/performance.md) has the method.
"""
COLOURS = {
    "tilewise": "#0072b2",
    "oneDNN": "#e69f00",
    "torch.compile": "#009e73",
    "PyTorch": "#999999",
}


def _hardware(result: Result) -> str:
    return result.get("device") or f"{result['cpu']}, {result['threads']} threads"


def render(result: Result) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items() if version)
    heading = f"`{result['command']}` on {_hardware(result)}; {versions}."
    return "\n\n".join(filter(None, [heading, *MODULES[result["suite"]].present(result)]))


def _draw_panel(axes: Any, result: Result) -> None:
    rows = result["rows"][1:]
    peers = [peer for peer in COLOURS if any(tables.rate(row, peer) for row in rows)]
    height = 0.8 / len(peers)
    for i, peer in enumerate(peers):
        places = [n + (i + 0.5) * height - 0.4 for n in range(len(rows))]
        speeds = [tables.rate(row, peer) or 0 for row in rows]
        bars = axes.barh(places, speeds, height, color=COLOURS[peer], label=peer)
        labels = [tables.format_rate(speed) if speed else "not run" for speed in speeds]
        axes.bar_label(bars, labels, padding=2, fontsize=6.5, color="#333333")
    if limit := tables.copy_limit(result):
        axes.axvline(limit, color="#bbbbbb", linestyle="--", linewidth=0.8, label="fastest copy", zorder=0)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.margins(x=0.07)
    axes.set_xlabel("GB/s read and written; longer is faster")
    axes.set_title(_hardware(result), pad=28, fontweight="bold")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, columnspacing=1)
    axes.spines[["top", "right"]].set_visible(False)


def _draw(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8 * len(results), 12), layout="constrained")
    for axes, result in zip(figure.subplots(1, len(results), squeeze=False)[0], results, strict=True):
        _draw_panel(axes, result)
    figure.savefig(path, dpi=110)


def publish(folder: Path = RESULTS, docs: Path = ROOT / "docs") -> None:
    """Write the page of tables beside the stored results, and draw the chart."""
    results = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    order = sorted(results, key=lambda name: ([*MODULES].index(results[name]["suite"]), name))
    sections = [f"## {name}\n\n{render(results[name])}\n" for name in order]
    (folder / "README.md").write_text("\n".join([PREFACE, *sections]))
    if charted := [results[name] for name in ("large", "gpu") if name in results]:
        docs.mkdir(exist_ok=True)
        try:
            _draw(charted, docs / "benchmarks.png")
        except ImportError as error:
            print(f"No chart: {error}")

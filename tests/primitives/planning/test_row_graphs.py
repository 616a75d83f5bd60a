"""Scans, windows, scatters and lookups among other operations: their values, and their kernels."""

import contextlib

import numpy as np
import pytest
from forcing import STRATEGIES, short_pieces, strategy
from harness import budget, fenced_allocations, preferring
from row_graphs import RandomGraph
from strategies import for_random, tags
from support import fetch

import tilewise as tw

CPU = tw.engine("cpu")
AROUND = ("arithmetic", "arithmetic", "reduce", "view", "view", "concat")
STEPS = {
    "scans": ("scan", "scan", "scan", "rolling", "rolling", "overlay", *AROUND),
    "lookups": ("gather", "gather", "search", "count", "reduce", "reduce", "scan", "rolling", *AROUND),
    "scatters": (*["scatter"] * 5, "overlay", "overlay", "gather", "scan", "count", *AROUND),
}


def check_random_graph(engine, random, kind, suffix, most_steps):
    fence = random.choice(("before", "after"))
    with (
        fenced_allocations(engine, fence if engine is CPU else None),
        strategy(random.choice(list(STRATEGIES))),
        short_pieces(engine, 16) if random.random() < 0.25 else contextlib.nullcontext(),
        preferring(engine, suffix),
    ):
        draw = RandomGraph(random, engine, tags if random.random() < 0.5 else lambda random, shape: None)
        outputs, updated = draw.draw(STEPS[kind], random.randint(2, most_steps))
        results = draw.graph.run([value for value, _ in outputs], updated)
        results = list(map(fetch, results))
    for n, (found, (_, expected)) in enumerate(zip(results, outputs, strict=True)):
        np.testing.assert_array_equal(found, expected, f"output {n}, {updated=}: {draw.graph.flow.nodes}")


@pytest.mark.parametrize("kind", STEPS)
def test_random_graphs_are_planned_rightly(kind):
    """The reference compiles nothing, so it can take many more cases."""
    for_random(budget(CPU, 25), lambda random: check_random_graph(CPU, random, kind, "reference", 9), kind)


@pytest.mark.parametrize("kind", STEPS)
def test_random_graphs_agree_with_numpy(quick_engine, kind):
    for_random(
        budget(quick_engine, 2, 1), lambda random: check_random_graph(quick_engine, random, kind, "", 4), kind
    )

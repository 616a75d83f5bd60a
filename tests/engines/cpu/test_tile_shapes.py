"""Tiles follow the machine's caches, and the cost model chooses among their shapes."""

import numpy as np
import pytest

import tilewise as tw
from tilewise.engines.cpu import launcher
from tilewise.engines.cpu.schedule import tile_cost, tiling
from tilewise.memory.system import CacheSizes, cache_sizes


@pytest.mark.parametrize(
    ("caches", "sizes"),
    [
        (["1 Data 48K", "1 Instruction 32K", "2 Unified 2048K", "3 Unified 107520K"], (48, 2048, 107520)),
        (["1 Data 64K", "2 Unified 4096K"], (64, 4096, 4096)),
        (["1 Data 64K", "2 Unified 1024K", "3 Unified 0K"], (64, 1024, 1024)),
        (["1 Data", "2 Unified"], None),
        ([], None),
    ],
)
def test_the_sizes_of_the_caches_are_read(caches, sizes, tmp_path):
    for index, fields in enumerate(caches):
        folder = tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{index}"
        folder.mkdir(parents=True)
        for name, text in zip(("level", "type", "size"), fields.split(), strict=False):
            (folder / name).write_text(f"{text}\n")
    assert cache_sizes(tmp_path) == (tuple(size << 10 for size in sizes) if sizes else CacheSizes())


def stage_of(shape, strides, dtype="f32"):
    (stage,) = tw.Reorder(
        tw.MemoryDesc(shape, dtype, strides=strides), tw.MemoryDesc(shape, dtype)
    ).plan.stages
    return stage


def test_the_model_counts_runs_and_edges():
    ((_, (box,)),) = stage_of((1000, 500), (1, 1000)).map_tasks
    terms = tile_cost.tile_terms(box, (200, 100), {0: 4, 1: 4}, 4)
    assert (terms.written_runs, terms.read_runs, terms.edge_bytes) == (3 * 1000, 10 * 500, 100 * 1000 * 4)
    assert (terms.shared_lines, terms.cached_writes) == (3 * 1000, 0)


def test_the_prices_decide_the_shape(monkeypatch):
    ((program, (box,)),) = stage_of((9001, 4999), (1, 9001)).map_tasks
    free, shapes = tile_cost.TileTerms(*[0] * len(tile_cost.PRICES)), []
    for prices in free._replace(written_runs=1), free._replace(read_runs=1):
        monkeypatch.setattr(tile_cost, "PRICES", prices)
        *_, (tile, _) = tiling.tiles(program, box, large=True)
        shapes.append([loop.extent for loop in tile.loops])
    (long_written, _), (short_written, _) = shapes
    assert long_written > 2 * short_written


def test_the_gaps_within_cache_lines_count_towards_a_large_stage():
    count = launcher.LARGE_BYTES // 12
    is_large = [launcher._is_large(stage_of((count,), (step,))) for step in (1, 4)]
    assert is_large == [False, True]


@pytest.mark.parametrize("goals", tiling._FROM_MEMORY)
def test_every_candidate_gives_the_same_result(goals, monkeypatch):
    monkeypatch.setattr(launcher, "LARGE_BYTES", 0)
    monkeypatch.setattr(tiling, "_FROM_MEMORY", [goals])
    x = np.random.default_rng(0).integers(0, 256, (2311, 3, 203), np.uint8)
    for view in x.T, x[::-1, :, ::2].T, x.transpose(1, 2, 0):
        operation = tw.Reorder(
            tw.MemoryDesc(view.shape, "u8", strides=view.strides), tw.MemoryDesc(view.shape, "u8")
        )
        found = np.empty(view.shape, np.uint8)
        tw.engine("cpu").primitive_desc(operation).create().execute(view, dst=found)
        assert np.array_equal(found, view)

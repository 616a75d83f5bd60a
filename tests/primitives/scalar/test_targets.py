"""Kernels are right for other CPUs than the host's. Each target needs a process of its own."""

import os
import platform
import sys

import numpy as np
import oracle
import pytest
import test_accuracy
import test_conversions
import test_elementary
from children import python
from forcing import STRATEGIES, strategy
from harness import budget
from strategies import Problems, for_random
from test_accumulators import ScatterDraw
from test_prefixes import ScanDraw
from test_properties import check_move
from test_reductions import Draw
from values import edges, every_code

import tilewise as tw
from tilewise.engines.cpu import compiler, launcher
from tilewise.engines.cpu.target import current_target

_AVX2 = "avx avx2 fma f16c"
# The CPU's name, its features and the bytes in a vector.
TARGETS = {"generic": ("generic", "", 16)}
if platform.machine() == "x86_64":
    TARGETS["avx2"] = ("haswell", _AVX2, 32)
    TARGETS["avx512"] = ("skylake-avx512", f"{_AVX2} avx512f avx512bw avx512dq avx512vl avx512cd", 64)


@pytest.mark.parametrize("name", list(TARGETS))
def test_target(name):
    cpu, features, _ = TARGETS[name]
    out, _ = python(
        __file__,
        name,
        NUMBA_CPU_NAME=cpu,
        NUMBA_CPU_FEATURES=",".join(f"+{feature}" for feature in features.split()),
        PYTHONPATH=os.pathsep.join(sys.path),
    )
    assert out.strip() == ("executed" if host_has(features) else "compiled")


def host_has(features):
    import llvmlite.binding

    present = llvmlite.binding.get_host_cpu_features()
    return all(present.get(feature) for feature in features.split())


def execute(cpu):
    for dtype in ("f16", "bf16", "f8_e4m3"):
        test_conversions.test_floats_round_once_around_every_tie(cpu, "f32", dtype)
        test_conversions.check_conversion(cpu, oracle.decode(every_code(dtype), dtype), dtype, "f32")
    for dtype in ("s8", "u8"):  # AVX2 has instructions of its own for these.
        test_conversions.check_conversion(
            cpu, np.append(np.arange(-300, 300, 0.25), edges("f32")), "f32", dtype
        )
    for name in list(oracle.FUNCTIONS) if budget(cpu, 1) > 1 else ("exp", "log", "gelu_erf", "round"):
        for real in ("f32", "f64"):
            test_accuracy.test_functions_are_within_their_bounds(cpu, name, real)
    test_elementary.test_angles_close_to_quarter_turns(cpu, "f32")  # these lean hardest on an exact fma
    test_elementary.test_exact_functions_of_two_give_what_numpy_does(cpu, "f32")
    for dtype in ("f32", "u8"):
        check_move(cpu, (2, 3, 333), dtype, "abc", "acb")
        check_move(cpu, (2, 3, 333), dtype, "acb", "abc")
        check_move(cpu, (67, 133), dtype, "ab", "ba")
    for dtype, ways in (("u8", 4), ("f16", 5)):
        check_move(cpu, (ways, 333), dtype, "ab", "ba")
        check_move(cpu, (ways, 333), dtype, "ba", "ab")


def compile_only(cpu, op):
    """Generate machine code, without loading the driver or running anything."""
    for stage in op.plan.stages:
        for _, tiling in launcher.schedule(stage, shuffles=True):
            for step in tiling.pipeline.steps:
                assert compiler.load(step.kernel, "step")


def main(name):
    cpu, (_, features, vector_bytes) = tw.engine("cpu"), TARGETS[name]
    assert current_target().vector_bytes == vector_bytes
    runs = host_has(features)
    if runs:
        execute(cpu)

    def check(random):
        launcher.LARGE_BYTES = random.choice((1, 1 << 30))
        problem = Problems(random, attr=random.random() < 0.2).any()
        problem.check(cpu) if runs else compile_only(cpu, problem.op)

    def reduce(random):
        launcher.LARGE_BYTES = random.choice((1, 1 << 30))
        draw = Draw(random, ["f32", "bf16", "u8"], ["sum", "sum", "var", "argmax"])
        draw.shape = (random.randint(1, 40), random.randint(1, 1500))
        draw.any(cpu) if runs else compile_only(cpu, tw.Softmax(tw.MemoryDesc(draw.shape, draw.dtype)))

    def scan(random):
        draw = ScanDraw(random, ["f32", "f64", "u8"], ["sum", "max"])
        fence = random.choice((None, "before", "after"))
        draw.any(cpu, fence) if runs else compile_only(
            cpu, tw.Scan("sum", tw.MemoryDesc(draw.shape, draw.dtype))
        )

    def scatter(random):
        draw = ScatterDraw(random, random.choice(("set", "sum", "max")), ["f32", "f64", "u8"], "after")
        draw.check(cpu, strategy(random.choice(list(STRATEGIES))), [""])

    for_random(budget(cpu, 2), scan, name)
    for_random(budget(cpu, 1) if runs else 0, scatter, name)
    for_random(budget(cpu, 12), check, name)
    for_random(budget(cpu, 4), reduce, name)
    print("executed" if runs else "compiled")


if __name__ == "__main__":
    main(sys.argv[1])

"""A call on a shape never seen before, beside the same call repeated."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ..harness.reference import WrongResult
from ..harness.suite import Options, Result, table

SHAPES = 400  # new ones for each row, of about 10,000 elements


class Case(NamedTuple):
    name: str
    call: Callable[..., Any]
    operands: Callable[[int], tuple[Any, ...]]  # for the nth shape
    peer: Callable[..., Any]  # the array library's own spelling


def _cases() -> Iterator[Case]:
    import tilewise as tw

    rng = np.random.default_rng(0)
    x, y = rng.integers(-9, 9, (2, 120 + SHAPES, 32)).astype(np.float32)  # whole numbers, so all is exact
    bias, flat = x[0].copy(), rng.integers(0, 255, 1 << 22).astype(np.float32)
    cache, pixels = flat[: 8 * 1024 * 4].reshape(8, 1024, 4), flat.astype(np.uint8)

    def chain(a: Any, b: Any, c: Any) -> Any:
        return np.maximum(a * b + c, 0) * 0.5

    def below_peak(a: Any) -> Any:
        return a - a.max(1, keepdims=True)

    graph = tw.Graph()
    graph.output(chain(*(graph.input(tw.MemoryDesc(a.shape, "f32")) for a in (x, y, bias))))

    def rows(*arrays: Any) -> Callable[[int], tuple[Any, ...]]:
        return lambda n: tuple(array[: 120 + n] if array.ndim == 2 else array for array in arrays)

    def matrix(n: int) -> tuple[Any, ...]:
        height, width = 80 + n % 40, 85 + n // 40 * 3
        return (flat[: height * width].reshape(height, width).T,)

    def crop(n: int) -> tuple[Any, ...]:
        return (pixels[: 80 * (100 + n) * 3].reshape(80, 100 + n, 3)[8:64, 20:80],)

    yield Case("rows: add with a broadcast", lambda a, b: tw.binary("add", a, b), rows(x, bias), np.add)
    yield Case("rows: cast", lambda a: tw.reorder(a, dtype="f16"), rows(x), lambda a: a.astype(np.float16))
    yield Case("rows: concat", lambda *a: tw.concat(a), rows(x, y), lambda *a: np.concatenate(a))
    yield Case("rows: fused chain", tw.fuse(chain), rows(x, y, bias), chain)
    yield Case("rows: graph", graph.compile().execute, rows(x, y, bias), chain)
    yield Case("rows: sum of each", lambda a: tw.reduce("sum", a, 1), rows(x), lambda a: a.sum(1))
    yield Case("rows: fused, with a maximum", tw.fuse(below_peak), rows(x), below_peak)
    yield Case("other: transpose", tw.reorder, matrix, np.ascontiguousarray)
    yield Case("other: slice of a growing cache", tw.reorder, lambda n: (cache[:, : 120 + n],), np.array)
    yield Case("other: crop from images of many widths", tw.reorder, crop, np.array)


def _cuda_case() -> Case:
    import torch

    import tilewise as tw

    a, b = torch.randn(2, SHAPES + 1, 1024, device="cuda", dtype=torch.bfloat16)
    fused = tw.fuse(lambda a, b: tw.eltwise("swish", a) * b)
    return Case(
        "rows: fused swish(a) * b on CUDA",
        fused,
        lambda n: (a[: 2 + n], b[: 2 + n]),
        lambda a, b: torch.nn.functional.silu(a) * b,
    )


def _seconds(call: Callable[..., Any], operands: tuple[Any, ...]) -> float:
    start = time.perf_counter()
    call(*operands)
    return time.perf_counter() - start


def _measure(case: Case, agree: Callable[[Any, Any], bool]) -> Result:
    """Each shape is timed new and then as a repeat, so that drift touches both figures alike."""
    problems = [case.operands(n) for n in range(SHAPES)]
    case.call(*problems[0]), case.peer(*problems[0])
    new, repeated, peer = [], [], []
    for operands in problems[1:]:
        new.append(_seconds(case.call, operands))
        case.call(*operands)
        repeated.append(_seconds(case.call, operands))
        peer.append(_seconds(case.peer, operands))
    if not all(agree(case.call(*operands), case.peer(*operands)) for operands in problems):
        raise WrongResult(case.name)
    medians = {"new": new, "repeated": repeated, "peer": peer}
    return {"name": case.name, "mean": statistics.mean(new)} | {
        key: statistics.median(samples) for key, samples in medians.items()
    }


def _rows(options: Options) -> list[Result]:
    if options.suite == "shapes-gpu":
        import torch

        return [_measure(_cuda_case(), lambda a, b: torch.allclose(a, b, 2**-6, 1e-6))]
    return [_measure(case, np.array_equal) for case in _cases() if options.rows in case.name]


def measure(options: Options) -> Result:
    """The second of two fresh processes. The first fills the disk cache, so no figure holds a compile."""
    for _ in range(2):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows = pool.submit(_rows, options).result()
    return {"rows": rows}


def present(result: Result) -> list[str]:
    header = ["microseconds", "new shape", "repeated", "new over repeated", "mean of new", "NumPy or PyTorch"]
    rows = [
        [
            row["name"],
            f"{row['new'] * 1e6:.1f}",
            f"{row['repeated'] * 1e6:.1f}",
            f"{row['new'] / row['repeated']:.2f}x",
        ]
        + [f"{row[key] * 1e6:.1f}" for key in ("mean", "peer")]
        for row in result["rows"]
    ]
    return [table(header, rows)]

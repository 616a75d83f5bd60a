"""Resizing a photograph, and the whole pipeline of examples/normalise.py, on one thread. All allocate."""

import itertools
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from ..harness.reference import WrongResult
from ..harness.suite import ROOT, Options, Result, attempt, bullets, failures, table
from ..harness.timing import in_turns
from . import tables

PILLOW_FILTERS = {"linear": "BILINEAR", "cubic": "BICUBIC", "lanczos": "LANCZOS"}
TORCH_MODES = {"linear": "bilinear", "cubic": "bicubic"}
RESIZES = [
    ((1080, 1920), (448, 448), "cubic"),
    ((1080, 1920), (448, 448), "linear"),
    ((1080, 1920), (448, 448), "lanczos"),
    ((375, 500), (224, 224), "cubic"),
    ((3024, 4032), (768, 1024), "cubic"),
    ((333, 501), (896, 1344), "cubic"),
]
PIPELINES = [(1080, 1920), (1333, 1000), (480, 640)]
NEW_SIZES = 40


def _photograph(height: int, width: int) -> np.ndarray:
    import skimage.data
    from PIL import Image

    return np.array(Image.fromarray(skimage.data.coffee()).resize((width, height), Image.Resampling.LANCZOS))


def _pillow_resize(pixels: Any, size: tuple[int, int], method: str) -> Any:
    from PIL import Image

    return pixels.resize(size[::-1], Image.Resampling[PILLOW_FILTERS[method]])


def _torch_resize(pixels: np.ndarray, size: tuple[int, int], method: str) -> Any:
    """Its quick path is for bytes whose channels are last in memory."""
    import torch

    planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(planes, size, mode=TORCH_MODES[method], antialias=True)[0]


def _resize_calls(shape: tuple[int, int], size: tuple[int, int], method: str) -> dict[str, Any]:
    from PIL import Image

    import tilewise as tw

    pixels = _photograph(*shape)
    calls = {
        "tilewise": partial(tw.resample, pixels, size, method=method, antialias=True, axes=(0, 1)),
        "Pillow": partial(_pillow_resize, Image.fromarray(pixels), size, method),
    }
    if method in TORCH_MODES:
        calls["PyTorch"] = partial(_torch_resize, pixels, size, method)
    return calls


def _resize_row(shape: tuple[int, int], size: tuple[int, int], method: str, options: Options) -> Result:
    calls = _resize_calls(shape, size, method)
    if calls["tilewise"]().tobytes() != calls["Pillow"]().tobytes():
        raise WrongResult("it differs from Pillow's bytes")
    return {"kind": "resize", "seconds": in_turns(calls, options)}


def _example() -> Any:
    if str(ROOT / "examples") not in sys.path:
        sys.path.append(str(ROOT / "examples"))
    import normalise

    return normalise


def _crop(height: int, width: int) -> tuple[int, int, int, int]:
    side = _example().SIDE
    top, left = (height - side) // 2, (width - side) // 2
    return left, top, left + side, top + side


def _pillow_pipeline(image: Any) -> np.ndarray:
    example = _example()
    size = example.resized_shape(image.height, image.width)
    pixels = np.asarray(_pillow_resize(image, size, "cubic").crop(_crop(*size)))[:, ::-1]
    planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    planes *= (1 / (255 * example.STD))[:, None, None]
    planes -= (example.MEAN / example.STD)[:, None, None]
    return example.patches_of(planes)


def _torch_pipeline(pixels: np.ndarray) -> Any:
    import torch

    example = _example()
    size = example.resized_shape(*pixels.shape[:2])
    left, top, right, bottom = _crop(*size)
    planes = _torch_resize(pixels, size, "cubic")[:, top:bottom, left:right].contiguous().flip(2).float()
    mean, std = (torch.from_numpy(255 * values)[:, None, None] for values in (example.MEAN, example.STD))
    grid, patch = example.GRID, example.PATCH
    blocks = planes.sub_(mean).div_(std).reshape(3, grid, patch, grid, patch)
    return blocks.permute(1, 3, 0, 2, 4).reshape(grid * grid, -1)


def _pipeline_calls(shape: tuple[int, int]) -> dict[str, Any]:
    """Each starts from the image as its own decoder gives it."""
    from PIL import Image

    rgb = _photograph(*shape)
    return {
        "tilewise": partial(_example().prepare, np.ascontiguousarray(rgb[..., ::-1]), "mirror"),
        "Pillow": partial(_pillow_pipeline, Image.fromarray(rgb)),
        "PyTorch": partial(_torch_pipeline, rgb),
    }


def _pipeline_row(shape: tuple[int, int], options: Options) -> Result:
    calls = _pipeline_calls(shape)
    if not np.allclose(calls["tilewise"](), calls["Pillow"](), rtol=0, atol=2e-6):
        raise WrongResult("it differs from Pillow with NumPy")
    return {"kind": "pipeline", "seconds": in_turns(calls, options)}


def _new_sizes_row(calls_for: Callable[[tuple[int, int]], dict[str, Any]]) -> Result:
    """The mean time of the first call at each of many sizes, which includes any tracing and planning."""
    shapes = np.random.default_rng(0).integers(600, 1500, (2 * NEW_SIZES, 2)).tolist()
    seconds = dict.fromkeys(("tilewise", "Pillow", "PyTorch"), 0.0)
    for number, shape in enumerate(shapes):
        for peer, call in calls_for(shape).items():
            start = time.perf_counter()
            call()
            if number >= NEW_SIZES:  # The first half warms every peer up.
                seconds[peer] += (time.perf_counter() - start) / NEW_SIZES
    return {"kind": "new sizes", "seconds": seconds}


def measure(options: Options) -> Result:
    import PIL
    import torch

    import tilewise as tw

    rows = {
        f"{method}, {shape[0]}x{shape[1]} to {size[0]}x{size[1]}": partial(
            _resize_row, shape, size, method, options
        )
        for shape, size, method in RESIZES
    }
    rows |= {
        f"pipeline, {shape[0]}x{shape[1]}": partial(_pipeline_row, shape, options) for shape in PIPELINES
    }
    rows["(cubic, new sizes to 448x448)"] = partial(
        _new_sizes_row, partial(_resize_calls, size=(448, 448), method="cubic")
    )
    rows["(pipeline, new sizes)"] = partial(_new_sizes_row, _pipeline_calls)
    tw.set_num_threads(1), torch.set_num_threads(1)
    chosen = tqdm([item for item in rows.items() if options.rows in item[0]], "images", leave=False)
    measured = list(itertools.starmap(attempt, chosen))
    tw.set_num_threads(options.threads), torch.set_num_threads(options.threads)
    return {
        "versions": {"Pillow": PIL.__version__, "PyTorch": torch.__version__},
        "threads": 1,
        "rows": measured,
    }


def present(result: Result) -> list[str]:
    rows = [row for row in result["rows"] if "failed" not in row]

    def ratio(row: Result, peer: str) -> float | None:
        return row["seconds"][peer] / row["seconds"]["tilewise"] if peer in row["seconds"] else None

    cells, notes = [], []
    for row in rows:
        ratios = (ratio(row, peer) for peer in ("Pillow", "PyTorch"))
        texts = [f"{value:.2f}x" if value else "-" for value in ratios]
        cells.append([row["name"], f"{row['seconds']['tilewise'] * 1e3:.2f}", *texts])
    for kind, peer in itertools.product(("resize", "pipeline"), ("Pillow", "PyTorch")):
        chosen = {row["name"]: ratio(row, peer) for row in rows if row["kind"] == kind}
        notes += tables.mean_line(f"The {kind} against {peer}", chosen)
    return [
        table(["", "ms", "vs Pillow", "vs PyTorch"], cells),
        bullets([*notes, "Rows in brackets count towards no mean.", *failures(result)]),
    ]

"""Pooling, resampling, norms and dropout, forward and backward: beside oneDNN and PyTorch, in each layout."""

import contextlib
import tempfile
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..harness import layer_reference
from ..harness.devices import device
from ..harness.suite import Options, Result, bullets
from ..harness.timing import settle
from ..workloads import layer_cases
from . import tables


class LayerSuite(NamedTuple):
    device: str
    size: str
    layouts: tuple[str, ...]
    peers: tuple[str, ...]


SUITES = {
    "layers": LayerSuite("cpu", "large", ("nchw", "nhwc", "nChw16c"), ("tilewise", "oneDNN", "PyTorch")),
    "layers-gpu": LayerSuite("cuda", "gpu", ("nchw", "nhwc"), ("tilewise", "PyTorch")),
}


def _save_reference(layer: layer_cases.Layer, path: str) -> None:
    raw = layer_reference.buffers(layer, device("cpu"), 0)
    np.savez(path, *(result.numpy() for result in layer_reference.expected(layer, raw)))
    settle()  # PyTorch's threads would spin beside the first peer.


def measure(options: Options) -> Result:
    suite = SUITES[options.suite]
    size = options.size or suite.size
    layers = [layer for layer in layer_cases.layers(size, suite.layouts) if options.rows in layer.name]
    layers = [layer_cases.copy(size), *layers, layer_cases.copy(size)]
    result: Result = {"size": size, "versions": {}, "missing": {}, "rows": []}
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory()) + "/expected.npz"
        workers = tables.start_workers(options.peers or suite.peers, suite.device, options, stack, result)
        for layer in (progress := tqdm(layers if workers else [], options.suite, leave=False, unit="row")):
            progress.set_postfix_str(layer.name)
            if suite.device == "cpu":
                _save_reference(layer, path)
            cells = tables.take_turns(workers, ("prepare_layer", layer, path), options)
            result["rows"].append({"name": layer.name, "bytes": layer.nbytes, "peers": cells})
    tables.keep_faster_copy(result)
    return result


def _summary(result: Result, limit: float | None) -> list[str]:
    rows = result["rows"][1:]

    def against(title: str, chosen: list[Result]) -> list[str]:
        ratios = {
            row["name"]: tables.ratio_to_fastest(row, "tilewise", "oneDNN", "PyTorch") for row in chosen
        }
        return tables.mean_line(title, ratios)

    lines = []
    if limit:
        shares = {row["name"]: (tables.rate(row, "tilewise") or 0) / limit for row in rows}
        lines += [f"The fastest copy moves {limit:,.1f} GB/s."]
        lines += tables.mean_line("Share of that copy", shares, "{:.0%}")
    if "oneDNN" not in result["versions"]:
        return lines + against("Against PyTorch", rows)
    optimised = [row for row in rows if not tables.is_reference_loop(row)]
    lines += against("Against the faster of oneDNN and PyTorch", rows)
    return lines + against("The same, where oneDNN is not a reference loop", optimised)


def present(result: Result) -> list[str]:
    if not result["rows"]:
        return [bullets(tables.gaps(result))]
    peers, limit = list(result["rows"][0]["peers"]), tables.copy_limit(result)
    return [tables.rate_table(result, peers, limit), bullets(_summary(result, limit) + tables.gaps(result))]

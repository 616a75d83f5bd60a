"""Show what Tilewise finds on this machine, or check and time one problem on every implementation."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import platform
import sys
import textwrap
from typing import Any

from .. import __version__
from ..engines.codegen import cache
from ..engines.cpu.runtime.threads import get_num_threads
from ..engines.cpu.target import current_target
from ..engines.factories import FACTORIES
from ..memory.errors import Error
from . import bench

_EXAMPLES = """examples:
  %(prog)s reorder --shape 32,64,56,56 --src f32:nchw --dst bf16:nChw16c
  %(prog)s swish --shape 4096,4096 --src f16 --alpha 1.7 --engine cuda
  %(prog)s add --shape 32,64,56,56 --src f32:nhwc --src f32::64,1,1
  %(prog)s reduce_var --shape 32,64,56,56 --src f32:nChw16c --axis 0,2,3
  %(prog)s rms_norm --shape 8192,4096 --src bf16 --src bf16::4096"""


def print_info() -> None:
    """Print the versions, the engines, the CPU's features, the number of threads and the cache's size."""

    def row(label: str, text: str) -> None:
        print(textwrap.fill(text, 110, initial_indent=f"{label:<10}", subsequent_indent=" " * 10))

    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numba", "numpy"))
    row("tilewise", f"{__version__} on Python {platform.python_version()}, {versions}")
    for kind, factory in FACTORIES.items():
        for index in range(factory.count() or 1):  # Trying to create a missing engine gives the reason.
            try:
                row(f"{kind}:{index}", factory.create(index).name)
            except Error as error:
                row(kind, f"not available: {error}")
    target = current_target()
    row("target", f"{target.cpu} ({target.triple}), {8 * target.vector_bytes}-bit vectors")
    row("features", " ".join(sorted(target.features)) or "none")
    row("threads", str(get_num_threads()))
    print(f"{'cache':<10}{cache.directory()}")
    try:
        sizes = [status.st_size for status, _ in cache.entries()]
        row("", f"{len(sizes)} entries, {sum(sizes) / 2**20:.1f} of at most {cache.MAX_BYTES >> 20} MiB")
    except FileNotFoundError:
        row("", "empty")
    except OSError as error:
        row("", f"not in use: {error}")


def _parse_shape(text: str) -> tuple[int, ...]:
    with contextlib.suppress(ValueError):
        return tuple(int(extent) for extent in text.replace("x", ",").split(","))
    raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 32,64,56,56")


def _parse_axis(text: str) -> int | tuple[int, ...]:
    with contextlib.suppress(ValueError):
        return tuple(map(int, text.split(","))) if "," in text else int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not an axis such as 1, or axes such as 0,2,3")


def _parse_tensor(text: str) -> bench.TensorOption:
    """Parse TYPE[:LAYOUT[:SHAPE]], in which any field may be empty."""
    dtype, _, rest = text.partition(":")
    layout, _, shape = rest.partition(":")
    return bench.TensorOption(dtype or None, layout or None, _parse_shape(shape) if shape else None)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tilewise", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the engines, the CPU's features, the threads and the cache")
    bench_parser = commands.add_parser(
        "bench",
        help="check one problem against the reference, and time it on every implementation",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = bench_parser.add_argument
    tensor: dict[str, Any] = {"type": _parse_tensor, "metavar": "TYPE[:LAYOUT[:SHAPE]]"}
    add(
        "operation",
        help="reorder, concat, sum, select, softmax, log_softmax, layer_norm, rms_norm, "
        "reduce_NAME, or the name of an eltwise or binary function",
    )
    add("--shape", type=_parse_shape, required=True, help="of each source that does not give its own")
    add("--src", **tensor, action="append", default=[], help="once for each source (default: f32, row-major)")
    add("--dst", **tensor, default=bench.TensorOption(), help="(default: the library's choice)")
    add(
        "--axis",
        type=_parse_axis,
        help="of a concat (default: 0), a softmax or a norm (-1), or a reduction (all)",
    )
    add("--block", type=_parse_shape, help="of a reduction, in place of axes; write --block=-1,4")
    add("--scales", type=float, nargs="+", metavar="X", help="of a sum")
    add("--alpha", type=float, help="of an eltwise function")
    add("--beta", type=float, help="of an eltwise function")
    add("--engine", default="cpu", metavar="KIND[:INDEX]", help="(default: %(default)s)")
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run a command. Return 0, or 1 for a wrong result, or 2 for a request that cannot be met."""
    args = _parser().parse_args(argv)
    try:
        if args.command == "info":
            print_info()
            return 0
        options = {name: getattr(args, name) for name in ("axis", "block", "scales", "alpha", "beta")}
        op = bench.parse_operation(args.operation, args.shape, args.src, args.dst, options)
        return 0 if bench.report(op, bench.engine_named(args.engine)) else 1
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

"""Quantise a matrix that is larger than the workers' memory to int8, a block of rows at a time, with Dask.

Workers read and write the files themselves, so they must see the same paths. The target folder gains
values.npy and scales.npy, which has a scale for each row.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
from dask.distributed import Client, LocalCluster

import tilewise as tw

BLOCK_BYTES = 16 << 20
RANDOM_SHAPE = (65536, 4096)  # 1 GiB of f32


@tw.fuse
def rounding_error(block, values, scales):
    return abs(block / scales - values)


def shape_of(source):
    shape = np.load(source, mmap_mode="r").shape if source else RANDOM_SHAPE
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"{source} has shape {shape}, not that of a matrix with elements")
    return shape


def quantise_block(source, target, start, stop):
    """Quantise some rows, on a worker. Return their scales, and the worst error in units of a scale."""
    if source:
        block = np.load(source, mmap_mode="r")[start:stop]
    else:
        block = np.random.default_rng(start).random((stop - start, RANDOM_SHAPE[1]), np.float32) - 0.5
    scales = tw.eltwise("abs", block, dtype="f32").max(axis=1) / np.float32(127)
    if not np.isfinite(scales).all():
        raise ValueError(f"row {start + np.isfinite(scales).argmin()} holds an infinity or a NaN")
    scales[scales == 0] = 1
    values = tw.quantize(block, scales, axis=0, layout="ab")
    # A memory map would not do: on a network file system, two machines would each write back a shared page.
    offset = np.load(target, mmap_mode="r").offset
    with open(target, "r+b") as file:
        file.seek(offset + start * block.shape[1])
        file.write(values)
    return scales, float(rounding_error(block, values, scales[:, None]).max())


def quantise(client, source, shape, folder):
    """Give each block of rows to a worker, and put the results in place once all have finished."""
    rows, columns = shape
    block_rows = max(BLOCK_BYTES // (4 * columns), 1)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as partial:
        target = Path(partial, "values.npy")
        np.lib.format.open_memmap(target, "w+", np.int8, shape)
        tasks = [
            client.submit(quantise_block, source, target, start, min(start + block_rows, rows))
            for start in range(0, rows, block_rows)
        ]
        scales, errors = zip(*client.gather(tasks), strict=True)
        np.save(folder / "scales.npy", np.concatenate(scales))
        target.replace(folder / "values.npy")
    print(f"{rows}x{columns} values, {4 * rows * columns / 1e6:.0f} MB as f32, in {len(tasks)} blocks")
    print(f"worst error: {max(errors):.3f} of a step")
    for address, worker in client.scheduler_info(n_workers=-1)["workers"].items():
        done = len(client.has_what()[address])
        print(f"{address}: {done} blocks within {worker['memory_limit'] / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("target", type=Path, help="a folder")
    add("--source", type=Path, metavar="FILE.npy", help="a matrix (default: 1 GiB of random numbers)")
    add("--scheduler", metavar="ADDRESS", help="of a running cluster (default: start one on this machine)")
    add("--workers", type=int, default=2, help="of the local cluster (default: %(default)s)")
    add("--memory-limit", default="500MB", help="of each local worker (default: %(default)s)")
    args = parser.parse_args()
    try:
        shape = shape_of(args.source)
        with contextlib.ExitStack() as stack:
            cluster = args.scheduler or stack.enter_context(
                LocalCluster(
                    n_workers=args.workers,
                    threads_per_worker=1,
                    memory_limit=args.memory_limit,
                    host="127.0.0.1",
                    dashboard_address="127.0.0.1:0",
                )
            )
            client = stack.enter_context(Client(cluster))
            quantise(client, args.source and args.source.resolve(), shape, args.target.resolve())
    except (OSError, ValueError) as error:
        sys.exit(f"cannot quantise: {error}")


if __name__ == "__main__":
    main()

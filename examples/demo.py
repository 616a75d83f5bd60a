"""Take photographs through a reorder, an activation, a sum, a concat, a reduction and a solver."""

import argparse
import sys
import time
import timeit

import numpy as np
from ml_dtypes import bfloat16
from photographs import load_batch

import tilewise as tw

SIDE, PATCH = 1024, 4


def patches(batch):
    """Return each 4x4 patch as 48 channels in [-1, 1], in f32 NCHW, as a vision network's stem takes them."""
    count, rows = len(batch), SIDE // PATCH
    split = batch.reshape(count, rows, PATCH, rows, PATCH, 3).transpose(0, 5, 2, 4, 1, 3)
    return tw.dequantize(split, 1 / 127.5, 127.5, layout="abcdef").reshape(count, -1, rows, rows)


def as_numpy(memory):
    """Return an nChw16c memory as the five-dimensional array that NumPy needs for it."""
    n, c, h, w = memory.shape
    return np.frombuffer(memory.tobytes(), bfloat16).reshape(n, c // 16, h, w, 16)


def numpy_reorder(x):
    n, c, h, w = x.shape
    return x.reshape(n, c // 16, 16, h, w).transpose(0, 1, 3, 4, 2).astype(bfloat16, order="C")


def numpy_swish(x):
    x = x.astype(np.float32)
    return (x / (1 + np.exp(-x))).astype(bfloat16)


def numpy_sum(a, b):
    return (0.25 * a.astype(np.float32) + 0.75 * b.astype(np.float32)).astype(bfloat16)


def numpy_concat(*parts):
    return np.concatenate(parts, axis=1)


def step(label, op, inputs, in_numpy):
    """Run, check and time one operation, and return its result."""
    engine = tw.engine("cpu")
    desc = engine.primitive_desc(op)
    dst = engine.create_memory(desc.dst_desc)
    run = desc.create().bind(*inputs, dst=dst)
    run()

    arrays = [as_numpy(x) if isinstance(x, tw.Memory) else x for x in inputs]
    actual, expected = as_numpy(dst).astype(np.float32), in_numpy(*arrays).astype(np.float32)
    if not np.allclose(actual, expected, rtol=2**-7, atol=0):  # one step of bf16
        sys.exit(f"{label} differs from NumPy by up to {np.abs(actual - expected).max()}")

    report(label, desc.name, sum(md.nbytes for md in (*op.inputs, op.dst)), run, lambda: in_numpy(*arrays))
    return dst


def report(label, implementation, nbytes, run, in_numpy):
    """Time `run` against `in_numpy`, and print a row of the table."""
    ours = min(timeit.repeat(run, number=1, repeat=20))
    theirs = min(timeit.repeat(in_numpy, number=1, repeat=3))
    print(
        f"{label:<26}{implementation:<16}{ours * 1e3:>8.2f}{nbytes / ours / 1e9:>8.1f}{theirs / ours:>10.1f}x"
    )


def moments(x):
    return x.mean((0, 2, 3)), x.var((0, 2, 3))


def statistics(x):
    """Run one function in NumPy, and fused into one pass. Check and time the two."""
    fused = tw.fuse(moments)
    if not np.allclose(fused(x), moments(x.astype(np.float64)), rtol=1e-5, atol=1e-6):
        sys.exit("the channels' means and variances differ from NumPy's")
    kernel = fused.compile(x).kernels[0]
    report("channel mean and variance", kernel.type, x.nbytes, lambda: fused(x), lambda: moments(x))


def flux(difference, edge):
    return difference / (1 + (difference / edge) ** 2)


def denoise(image, edge=0.05, rate=0.2, tolerance=4e-4):
    """Smooth an image but keep its edges, by Perona and Malik's diffusion. This is plain NumPy."""
    u = np.pad(image, 1, "edge")
    for steps in range(1, 201):
        centre = u[1:-1, 1:-1]
        neighbours = u[2:, 1:-1], u[:-2, 1:-1], u[1:-1, 2:], u[1:-1, :-2]
        change = rate * sum(flux(neighbour - centre, edge) for neighbour in neighbours)
        centre += change
        u[0], u[-1] = u[1], u[-2]
        u[:, 0], u[:, -1] = u[:, 1], u[:, -2]
        if steps % 10 == 0 and np.abs(change).mean() < tolerance:
            break
    return u[1:-1, 1:-1], steps


def timed(function, *args):
    """Return a call's result, and the seconds that it took."""
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def solver(photograph):
    """Run one program in NumPy, and unchanged under `tw.jit`. Check and time the two."""
    noisy = photograph.mean(-1) / 255 + np.random.default_rng(0).normal(0, 0.03, photograph.shape[:2])
    compiled = tw.jit(denoise)
    compiled(noisy)
    (actual, _), ours = timed(compiled, noisy)
    (expected, steps), theirs = timed(denoise, noisy)
    if not np.allclose(actual, expected):
        sys.exit("the solver's result differs from NumPy's")
    print(
        f"\nA diffusion solver of {steps} steps takes {theirs:.2f} s in NumPy, and {ours:.2f} s under tw.jit."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="your own images (default: scikit-image's samples)")
    batch = load_batch(parser.parse_args().files, SIDE)
    x = patches(batch)
    unblocked, blocked = tw.MemoryDesc(x.shape, "f32", "nchw"), tw.MemoryDesc(x.shape, "bf16", "nChw16c")

    print(f"Photographs as f32 nchw {x.shape}, {x.nbytes / 1e6:.0f} MB, on {tw.get_num_threads()} threads\n")
    print(f"{'step':<26}{'implementation':<16}{'ms':>8}{'GB/s':>8}{'vs NumPy':>11}")
    packed = step("reorder to bf16 nChw16c", tw.Reorder(unblocked, blocked), [x], numpy_reorder)
    active = step("swish", tw.Eltwise("swish", blocked), [packed], numpy_swish)
    mixed = step("sum", tw.Sum([blocked] * 2, [0.25, 0.75]), [packed, active], numpy_sum)
    step("concat", tw.Concat([blocked] * 2, axis=1), [packed, mixed], numpy_concat)
    statistics(x)
    solver(batch[0])
    print("\nEvery step agrees with NumPy.")


if __name__ == "__main__":
    main()

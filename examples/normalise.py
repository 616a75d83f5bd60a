"""Turn photographs from u8 BGR HWC, as OpenCV decodes them, into normalised f16 NCHW with one kernel."""

import argparse

import numpy as np
from photographs import load_batch

import tilewise as tw

MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


@tw.fuse
def normalise(pixels, mean, std):
    return (pixels / 255 - mean) / std


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="your own images (default: scikit-image's samples)")
    parser.add_argument("--output", metavar="FILE.npy", help="where to save the batch")
    args = parser.parse_args()
    bgr = np.ascontiguousarray(load_batch(args.files, 224)[..., ::-1])

    # Swapping the channels and moving their axis only changes strides, which the kernel follows.
    pixels = bgr[..., ::-1].transpose(0, 3, 1, 2)
    batch = normalise(pixels, MEAN, STD, dtype="f16", layout="nchw")

    np.testing.assert_allclose(batch, (pixels / 255 - MEAN) / STD, rtol=2**-10, atol=1e-6)
    print(f"u8 BGR {bgr.shape} to {batch.dtype} RGB {batch.shape}; it agrees with NumPy\n")
    if args.output:
        np.save(args.output, batch)

    graph = normalise.compile(pixels, MEAN, STD, dtype="f16", layout="nchw")
    graph.profiling = True
    for _ in range(100):
        graph.execute(pixels, MEAN, STD, out=batch)
    print(graph, graph.profile(), sep="\n\n")


if __name__ == "__main__":
    main()

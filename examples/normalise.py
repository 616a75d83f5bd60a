"""Turn photographs of any size into a vision transformer's input, with one fused function.

It takes u8 BGR pixels, as OpenCV decodes them. It resizes the shorter side, crops the centre, may mirror the
image, normalises it, and cuts it into patches. If Transformers is installed, the result is checked against
CLIP's image processor.
"""

import argparse
import importlib.util
import time

import numpy as np
from photographs import load

import tilewise as tw

SIDE, PATCH = 448, 14
GRID = SIDE // PATCH
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def resized_shape(height, width):
    """Return the height and the width that an image has once its shorter side is SIDE."""
    shorter = min(height, width)
    return SIDE * height // shorter, SIDE * width // shorter


def patches_of(planes):
    """Cut an image of shape (3, SIDE, SIDE) into a row for each patch."""
    return planes.reshape(3, GRID, PATCH, GRID, PATCH).transpose(1, 3, 0, 2, 4).reshape(GRID * GRID, -1)


@tw.fuse
def prepare(bgr, flip=None):
    height, width = resized_shape(*bgr.shape[:2])
    pixels = tw.resample(bgr, (height, width), method="cubic", antialias=True, axes=(0, 1))
    top, left = (height - SIDE) // 2, (width - SIDE) // 2
    pixels = pixels[top : top + SIDE, left : left + SIDE, ::-1]  # What the crop drops is never computed.
    if flip == "mirror":
        pixels = pixels[:, ::-1]
    return patches_of(((pixels / 255 - MEAN) / STD).transpose(2, 0, 1))


def prepare_batch(photographs, flip=None):
    """Return the patches of every photograph. A size that has not been seen is planned, but not compiled."""
    batch = np.empty((len(photographs), GRID * GRID, 3 * PATCH * PATCH), np.float32)
    for bgr, patches in zip(photographs, batch, strict=True):
        prepare(bgr, flip, out=patches)
    return batch


def prepare_with_transformers(photographs, flip):
    from transformers import CLIPImageProcessorPil

    processor = CLIPImageProcessorPil(
        size={"shortest_edge": SIDE}, crop_size=SIDE, image_mean=MEAN.tolist(), image_std=STD.tolist()
    )
    images = [np.ascontiguousarray(bgr[..., ::-1]) for bgr in photographs]
    batch = processor(images, input_data_format="channels_last", return_tensors="np")["pixel_values"]
    return np.stack([patches_of(planes[..., ::-1] if flip else planes) for planes in batch])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="your own images (default: scikit-image's samples)")
    parser.add_argument("--mirror", action="store_true", help="flip the images from left to right")
    parser.add_argument("--output", metavar="FILE.npy", help="where to save the batch")
    args = parser.parse_args()
    photographs = [np.ascontiguousarray(rgb[..., ::-1]) for rgb in load(args.files)]
    flip = "mirror" if args.mirror else None

    prepare_batch(photographs, flip)  # The first call compiles the kernels.
    start = time.perf_counter()
    batch = prepare_batch(photographs, flip)
    milliseconds = (time.perf_counter() - start) * 1e3
    sizes = ", ".join(f"{bgr.shape[0]}x{bgr.shape[1]}" for bgr in photographs)
    print(f"{sizes} to {batch.dtype} {batch.shape} in {milliseconds:.1f} ms")
    if args.output:
        np.save(args.output, batch)

    if importlib.util.find_spec("transformers"):
        # One wrong byte in a resized image would be an error of 0.017.
        np.testing.assert_allclose(batch, prepare_with_transformers(photographs, flip), rtol=0, atol=1e-6)
        print("This agrees with Transformers' image processor.")


if __name__ == "__main__":
    main()

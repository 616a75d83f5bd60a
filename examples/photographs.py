"""Loads photographs for the other examples."""

import sys

import numpy as np
import skimage.data
from PIL import Image, ImageOps


def read(path):
    """Return an image file as 8-bit RGB in HWC order. Grey is repeated, and alpha is dropped."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith(("I", "F")):  # Pillow would clip these instead of scaling them
                white = 1 if image.mode == "F" else 65535
                grey = np.nan_to_num(np.asarray(image) / white).clip(0, 1)
                image = Image.fromarray(np.rint(255 * grey).astype(np.uint8))
            return np.asarray(image.convert("RGBA"))[..., :3]
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        sys.exit(f"cannot read {path} as an image: {error}")


def load(paths):
    """Return the files, or else scikit-image's samples, as a list of u8 RGB images in HWC order."""
    samples = skimage.data.astronaut, skimage.data.chelsea, skimage.data.coffee, skimage.data.rocket
    return [read(path) for path in paths] if paths else [sample() for sample in samples]


def load_batch(paths, side):
    """Return those images cropped square and resized, in NHWC order."""
    return np.stack([ImageOps.fit(Image.fromarray(image), (side, side)) for image in load(paths)])

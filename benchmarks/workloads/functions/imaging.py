"""Functions of colour and imaging, and their arguments."""

import numpy as np

from .arguments import call_with, grid, random_bytes, random_f32

_STOPS = np.array([[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]])
PALETTE = np.column_stack(
    [np.interp(np.linspace(0, 4, 256), np.arange(5), channel) for channel in _STOPS.T]
).astype(np.uint8)


def srgb_to_linear(image):
    arr = np.asarray(image)
    arr = arr.astype(np.float32) / 255 if arr.dtype == np.uint8 else arr.copy()
    mask = arr > 0.04045
    arr[mask] = np.power((arr[mask] + 0.055) / 1.055, 2.4)
    arr[~mask] /= 12.92
    return arr


def rgb_to_hsv(rgb):
    if rgb.shape[-1] != 3:
        raise ValueError(f"expected 3 channels, got shape {rgb.shape}")
    r, g, b = rgb[..., 0], rgb[..., 1], rgb[..., 2]
    v = rgb.max(axis=-1)
    delta = v - rgb.min(axis=-1)
    safe = np.where(delta == 0, 1, delta)
    h = np.select([delta == 0, v == r, v == g], [0, (g - b) / safe, 2 + (b - r) / safe], 4 + (r - g) / safe)
    s = np.divide(delta, v, out=np.zeros_like(v), where=v > 0)
    return np.dstack(((h / 6) % 1.0, s, v))


def yuv420_to_rgb(y, u, v):
    """BT.601 in fixed point; the chroma planes have half the resolution."""
    c = y.astype(np.int32) - 16
    d = u.repeat(2, axis=0).repeat(2, axis=1).astype(np.int32) - 128
    e = v.repeat(2, axis=0).repeat(2, axis=1).astype(np.int32) - 128
    rgb = np.empty((*y.shape, 3), dtype=np.uint8)
    rgb[:, :, 0] = np.clip((298 * c + 409 * e + 128) >> 8, 0, 255)
    rgb[:, :, 1] = np.clip((298 * c - 100 * d - 208 * e + 128) >> 8, 0, 255)
    rgb[:, :, 2] = np.clip((298 * c + 516 * d + 128) >> 8, 0, 255)
    return rgb


def alpha_blend(overlay, background):
    alpha = overlay[..., 3:4].astype(np.uint16)
    blended = overlay[..., :3] * alpha + background * (255 - alpha)
    return ((blended + 127) // 255).astype(np.uint8)


def apply_colormap(field, vmin, vmax, palette=PALETTE):
    scaled = (field - vmin) / (vmax - vmin)
    index = (np.clip(scaled, 0, 1) * (len(palette) - 1)).astype(np.intp)
    return palette[index]


def sobel_magnitude(image):
    p = np.pad(image.astype(np.float32), 1, mode="edge")
    gx = (p[:-2, 2:] + 2 * p[1:-1, 2:] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[1:-1, :-2] + p[2:, :-2])
    gy = (p[2:, :-2] + 2 * p[2:, 1:-1] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[:-2, 1:-1] + p[:-2, 2:])
    magnitude = np.sqrt(gx**2 + gy**2)
    magnitude *= 255.0 / magnitude.max()
    return magnitude


# Arguments


def _photo(rng, n):
    rgb = random_bytes(rng, *grid(n / 3), 3).astype(np.float32) / 255
    rgb[0], rgb[-1] = 0, 0.5  # Black and grey have no hue.
    return call_with(rgb)


def _video_frame(rng, n):
    h, w = grid(n / 4)
    return call_with(random_bytes(rng, 2 * h, 2 * w), random_bytes(rng, h, w), random_bytes(rng, h, w))


def _layers(rng, n):
    shape = grid(n / 4)
    return call_with(random_bytes(rng, *shape, 4), random_bytes(rng, *shape, 3))


CASES = [
    (srgb_to_linear, lambda rng, n: call_with(random_bytes(rng, *grid(n / 3), 3))),
    (rgb_to_hsv, _photo),
    (yuv420_to_rgb, _video_frame),
    (alpha_blend, _layers),
    (apply_colormap, lambda rng, n: call_with(random_f32(rng, -15, 40, grid(n)), vmin=-10.0, vmax=35.0)),
    (sobel_magnitude, lambda rng, n: call_with(random_bytes(rng, *grid(n)))),
]

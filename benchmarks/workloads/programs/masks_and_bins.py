"""Programs that select elements by masks, or gather them into bins."""

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from .program import Program


def mandelbrot(real: ndarray, imaginary: ndarray, iterations: int) -> ndarray:
    """Return the number of iterations for which each point of a grid stays within the escape radius."""
    c = real[np.newaxis, :] + 1j * imaginary[:, np.newaxis]
    z = np.zeros_like(c)
    counts = np.zeros(c.shape, dtype=int)
    inside = np.ones(c.shape, dtype=bool)
    for _ in range(iterations):
        z[inside] = z[inside] ** 2 + c[inside]
        inside &= np.abs(z) <= 2
        counts += inside
        if not inside.any():
            break
    return counts


def make_mandelbrot(rng: Generator, size: str) -> tuple:
    ny, nx, iterations = {"tiny": (16, 20, 6), "cache": (150, 200, 80), "large": (1500, 2000, 16)}[size]
    shift = rng.uniform(-0.01, 0.01)
    return np.linspace(-2, 0.7, nx) + shift, np.linspace(-1.2, 1.2, ny) + shift, iterations


def radial_profile(
    image: ndarray, bad_pixels: ndarray, centre: tuple[float, float], bin_width: float
) -> tuple[ndarray, ndarray, ndarray]:
    """Average a detector's image over rings, and return the radii, the means and their standard errors."""
    y, x = np.indices(image.shape)
    radius = np.hypot(x - centre[0], y - centre[1])
    good = ~bad_pixels & (image >= 0)
    ring = (radius[good] / bin_width).astype(int)
    values = image[good]
    counts = np.bincount(ring)
    filled = counts > 0
    divisor = np.maximum(counts, 1)
    mean = np.bincount(ring, weights=values) / divisor
    variance = np.bincount(ring, weights=(values - mean[ring]) ** 2) / divisor
    radii = (np.arange(len(counts)) + 0.5) * bin_width
    return radii[filled], mean[filled], np.sqrt(variance / divisor)[filled]


def make_radial_profile(rng: Generator, size: str) -> tuple:
    n = {"tiny": 18, "cache": 200, "large": 2800}[size]
    centre = (0.48 * n + rng.random(), 0.51 * n + rng.random())
    y, x = np.ogrid[:n, :n]
    rings = 100 * np.cos(20 * np.hypot(x - centre[0], y - centre[1]) / n) ** 2
    return rings + rng.normal(10, 5, (n, n)), rng.random((n, n)) < 0.02, centre, 1.5


def monthly_means(temperature: ndarray, month: ndarray, latitude: ndarray) -> tuple[ndarray, ndarray]:
    """Return each month's mean map of a record with gaps, and the global mean anomaly at each time."""
    if len(month) != len(temperature):
        raise ValueError("each map needs its month")
    climatology = np.empty((12, *temperature.shape[1:]))
    for m in range(12):
        climatology[m] = np.nanmean(temperature[month == m + 1], axis=0)
    anomaly = temperature - climatology[month - 1]
    area = np.cos(np.deg2rad(latitude))[:, None] * ~np.isnan(anomaly)
    return climatology, np.nansum(anomaly * area, axis=(1, 2)) / area.sum(axis=(1, 2))


def make_monthly_means(rng: Generator, size: str) -> tuple:
    years, ny, nx = {"tiny": (2, 4, 5), "cache": (10, 18, 24), "large": (40, 90, 180)}[size]
    month = np.tile(np.arange(1, 13), years)
    latitude = np.linspace(-80, 80, ny)
    seasons = -np.cos(np.pi * month / 6)[:, None, None] * latitude[:, None] / 6
    temperature = 300 - 0.4 * np.abs(latitude)[:, None] + seasons + rng.normal(0, 2, (12 * years, ny, nx))
    gaps = rng.random(temperature.shape) < 0.05
    gaps[:12] = False
    temperature[gaps] = np.nan
    return temperature, month, latitude


def outlier_repair(readings: ndarray, threshold: float, passes: int) -> ndarray:
    """Replace the spikes in each sensor's row by the mean of their neighbours, and count them by sensor."""
    repaired = np.zeros(readings.shape, dtype=bool)
    for _ in range(passes):
        level = readings.mean(axis=1, keepdims=True)
        scatter = readings.std(axis=1, keepdims=True)
        spikes = np.abs(readings - level) > threshold * scatter
        if not spikes.any():
            break
        padded = np.pad(np.where(spikes, level, readings), ((0, 0), (1, 1)), mode="edge")
        neighbours = 0.5 * (padded[:, :-2] + padded[:, 2:])
        readings[spikes] = neighbours[spikes]
        repaired |= spikes
    return repaired.sum(axis=1)


def make_outlier_repair(rng: Generator, size: str) -> tuple:
    shape, passes = {"tiny": ((4, 80), 2), "cache": ((24, 2000), 8), "large": ((400, 20_000), 3)}[size]
    readings = 20 + np.sin(np.arange(shape[1]) / 50) + rng.normal(0, 0.3, shape)
    spikes = rng.random(shape) < 0.02
    readings[spikes] += rng.lognormal(2, 1.5, spikes.sum())
    return readings, 4.0, passes


def cloud_in_cell(position: ndarray, mass: ndarray, slab: tuple[float, float], cells: int) -> ndarray:
    """Project the particles in a slab of a periodic unit box on a mesh, and return the density contrast."""
    selected = (position[:, 2] >= slab[0]) & (position[:, 2] < slab[1])
    scaled = position[selected, :2] * cells
    weight = mass[selected]
    corner = np.floor(scaled).astype(int)
    fraction = scaled - corner
    mesh = np.zeros((cells, cells))
    for di in (0, 1):
        share_x = fraction[:, 0] if di else 1 - fraction[:, 0]
        for dj in (0, 1):
            share_y = fraction[:, 1] if dj else 1 - fraction[:, 1]
            i, j = (corner[:, 0] + di) % cells, (corner[:, 1] + dj) % cells
            np.add.at(mesh, (i, j), weight * share_x * share_y)
    return mesh / mesh.mean() - 1


def make_cloud_in_cell(rng: Generator, size: str) -> tuple:
    n, cells = {"tiny": (100, 6), "cache": (25_000, 64), "large": (3_000_000, 512)}[size]
    haloes = rng.random((50, 3))
    position = (haloes[rng.integers(50, size=n)] + rng.normal(0, 0.08, (n, 3))) % 1
    return position, rng.uniform(0.5, 2, n), (0.2, 0.8), cells


KIND = "masks and bins"
PROGRAMS = (
    Program(mandelbrot, KIND, make_mandelbrot, may_differ=0.005),
    Program(radial_profile, KIND, make_radial_profile),
    Program(monthly_means, KIND, make_monthly_means),
    Program(outlier_repair, KIND, make_outlier_repair),
    Program(cloud_in_cell, KIND, make_cloud_in_cell),
)

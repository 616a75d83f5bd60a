"""Numba ports of the programs that use masks and bins."""

import math

import numpy as np
from numba import njit, prange
from numpy import ndarray

# Threads must not add to the same bin, so each of this many parts of the input has its own bins.
PARTS = 8


@njit(parallel=True)
def mandelbrot(real: ndarray, imaginary: ndarray, iterations: int) -> ndarray:
    counts = np.empty((len(imaginary), len(real)), np.int64)
    for i in prange(len(imaginary)):
        for j in range(len(real)):
            c = complex(real[j], imaginary[i])
            z, count = c, 0
            while count < iterations and z.real**2 + z.imag**2 <= 4:
                z = z * z + c
                count += 1
            counts[i, j] = count
    return counts


@njit(parallel=True)
def ring_numbers(
    image: ndarray, bad_pixels: ndarray, centre: tuple[float, float], bin_width: float
) -> ndarray:
    """Return each pixel's ring, or -1 for a pixel that is left out."""
    centre_x, centre_y = centre
    ring = np.empty(image.shape, np.int64)
    for y in prange(image.shape[0]):
        for x in range(image.shape[1]):
            good = not bad_pixels[y, x] and image[y, x] >= 0
            ring[y, x] = int(math.hypot(x - centre_x, y - centre_y) / bin_width) if good else -1
    return ring


@njit(parallel=True)
def ring_moments(image: ndarray, ring: ndarray) -> ndarray:
    """Return the count, the sum and the sum of squares of each ring, for each part of the image."""
    ny, nx = image.shape
    moments = np.zeros((PARTS, 3, ring.max() + 1))
    for part in prange(PARTS):
        for y in range(part * ny // PARTS, (part + 1) * ny // PARTS):
            for x in range(nx):
                if ring[y, x] >= 0:
                    moments[part, 0, ring[y, x]] += 1
                    moments[part, 1, ring[y, x]] += image[y, x]
                    moments[part, 2, ring[y, x]] += image[y, x] ** 2
    return moments


def radial_profile(
    image: ndarray, bad_pixels: ndarray, centre: tuple[float, float], bin_width: float
) -> tuple[ndarray, ndarray, ndarray]:
    moments = ring_moments(image, ring_numbers(image, bad_pixels, centre, bin_width)).sum(axis=0)
    filled = np.flatnonzero(moments[0])
    counts, sums, squares = moments[:, filled]
    mean = sums / counts
    variance = np.maximum(squares / counts - mean**2, 0)
    return (filled + 0.5) * bin_width, mean, np.sqrt(variance / counts)


@njit(parallel=True)
def monthly_means(temperature: ndarray, month: ndarray, latitude: ndarray) -> tuple[ndarray, ndarray]:
    times, ny, nx = temperature.shape
    if len(month) != times:
        raise ValueError("each map needs its month")
    sums, counts = np.zeros((12, ny, nx)), np.zeros((12, ny, nx))
    for m in prange(12):
        for t in range(times):
            if month[t] == m + 1:
                for y in range(ny):
                    for x in range(nx):
                        if not np.isnan(temperature[t, y, x]):
                            sums[m, y, x] += temperature[t, y, x]
                            counts[m, y, x] += 1
    climatology = sums / counts
    area = np.cos(np.deg2rad(latitude))
    global_anomaly = np.empty(times)
    for t in prange(times):
        total = covered = 0.0
        for y in range(ny):
            for x in range(nx):
                anomaly = temperature[t, y, x] - climatology[month[t] - 1, y, x]
                if not np.isnan(anomaly):
                    total += anomaly * area[y]
                    covered += area[y]
        global_anomaly[t] = total / covered
    return climatology, global_anomaly


@njit
def repair_row(row: ndarray, threshold: float, passes: int) -> int:
    repaired = np.zeros(len(row), np.bool_)
    for _ in range(passes):
        level = row.mean()
        spikes = np.abs(row - level) > threshold * row.std()
        if not spikes.any():
            break
        cleaned = np.where(spikes, level, row)
        for i in np.flatnonzero(spikes):
            row[i] = 0.5 * (cleaned[max(i - 1, 0)] + cleaned[min(i + 1, len(row) - 1)])
            repaired[i] = True
    return repaired.sum()


@njit(parallel=True)
def outlier_repair(readings: ndarray, threshold: float, passes: int) -> ndarray:
    counts = np.empty(len(readings), np.int64)
    for sensor in prange(len(readings)):
        counts[sensor] = repair_row(readings[sensor], threshold, passes)
    return counts


@njit(parallel=True)
def cloud_in_cell(position: ndarray, mass: ndarray, slab: tuple[float, float], cells: int) -> ndarray:
    n = len(mass)
    near, far = slab
    meshes = np.zeros((PARTS, cells, cells))
    for part in prange(PARTS):
        for particle in range(part * n // PARTS, (part + 1) * n // PARTS):
            if near <= position[particle, 2] < far:
                x, y = position[particle, 0] * cells, position[particle, 1] * cells
                i, j = math.floor(x), math.floor(y)
                for di in range(2):
                    share_x = x - i if di else 1 - (x - i)
                    for dj in range(2):
                        share_y = y - j if dj else 1 - (y - j)
                        meshes[part, (i + di) % cells, (j + dj) % cells] += mass[particle] * share_x * share_y
    mesh = meshes.sum(axis=0)
    return mesh / mesh.mean() - 1


PORTS = (mandelbrot, radial_profile, monthly_means, outlier_repair, cloud_in_cell)

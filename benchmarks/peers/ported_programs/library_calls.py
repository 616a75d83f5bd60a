"""Numba ports of the programs whose formulas surround library calls."""

import numpy as np
import scipy.fft
from numba import njit, prange
from numpy import ndarray
from scipy.linalg import lapack

from ...workloads.programs.library_calls import (
    BACKGROUND_DIFFUSIVITY,
    CABBELING,
    DISSIPATION_CONSTANT,
    GRAVITY,
    HALINE_CONTRACTION,
    HEAT_CAPACITY,
    LIGHT_DEPTH,
    MIXING_CONSTANT,
    REFERENCE_DENSITY,
    SHORTEST_LENGTH,
    SMALLEST_TKE,
    THERMAL_EXPANSION,
)


@njit(parallel=True)
def accelerations(position: ndarray, mass: ndarray, softening: float) -> ndarray:
    acceleration = np.empty_like(position)
    for i in prange(len(mass)):
        ax = ay = az = 0.0
        for j in range(len(mass)):
            dx = position[j, 0] - position[i, 0]
            dy = position[j, 1] - position[i, 1]
            dz = position[j, 2] - position[i, 2]
            pull = mass[j] * (dx**2 + dy**2 + dz**2 + softening**2) ** -1.5
            ax += dx * pull
            ay += dy * pull
            az += dz * pull
        acceleration[i, 0], acceleration[i, 1], acceleration[i, 2] = ax, ay, az
    return acceleration


def n_body(
    position: ndarray, velocity: ndarray, mass: ndarray, softening: float, dt: float, steps: int
) -> float:
    velocity -= mass @ velocity / mass.sum()
    acceleration = accelerations(position, mass, softening)
    for _ in range(steps):
        velocity += 0.5 * dt * acceleration
        position += dt * velocity
        acceleration = accelerations(position, mass, softening)
        velocity += 0.5 * dt * acceleration
    return 0.5 * np.sum(mass[:, None] * velocity**2)


@njit(parallel=True)
def nearest_centres(products: ndarray, centre_norms: ndarray) -> ndarray:
    labels = np.empty(len(products), np.int64)
    for i in prange(len(products)):
        nearest, least = 0, np.inf
        for k in range(len(centre_norms)):
            distance = centre_norms[k] - 2 * products[i, k]
            if distance < least:
                nearest, least = k, distance
        labels[i] = nearest
    return labels


@njit
def move_centres(points: ndarray, labels: ndarray, centres: ndarray) -> None:
    sums = np.zeros_like(centres)
    counts = np.zeros(len(centres))
    for i in range(len(points)):
        counts[labels[i]] += 1
        for feature in range(points.shape[1]):
            sums[labels[i], feature] += points[i, feature]
    for k in range(len(centres)):
        if counts[k] > 0:
            centres[k] = sums[k] / counts[k]


@njit(parallel=True)
def inertia(points: ndarray, labels: ndarray, centres: ndarray) -> float:
    total = 0.0
    for i in prange(len(points)):
        for feature in range(points.shape[1]):
            total += (points[i, feature] - centres[labels[i], feature]) ** 2
    return total


def k_means(points: ndarray, centres: ndarray, iterations: int) -> tuple[ndarray, ndarray, float]:
    if points.shape[1] != centres.shape[1]:
        raise ValueError("the points and the centres have different numbers of features")
    centres = centres.copy()
    for _ in range(iterations):
        labels = nearest_centres(points @ centres.T, (centres**2).sum(axis=1))
        move_centres(points, labels, centres)
    return centres, labels, inertia(points, labels, centres)


@njit(parallel=True)
def standardise(features: ndarray) -> ndarray:
    rows, columns = features.shape
    total, squares = np.zeros(columns), np.zeros(columns)
    for i in range(rows):
        for j in range(columns):
            total[j] += features[i, j]
            squares[j] += features[i, j] ** 2
    mean = total / rows
    scale = np.sqrt(squares / rows - mean**2) + 1e-6
    result = np.empty_like(features)
    for i in prange(rows):
        for j in range(columns):
            result[i, j] = (features[i, j] - mean[j]) / scale[j]
    return result


@njit(parallel=True)
def biased_gelu(hidden: ndarray, bias: ndarray) -> ndarray:
    half, one, slope, cubic = np.float32(0.5), np.float32(1), np.float32(0.7978845608), np.float32(0.044715)
    for i in prange(len(hidden)):
        for j in range(len(bias)):
            x = hidden[i, j] + bias[j]
            hidden[i, j] = half * x * (one + np.tanh(slope * (x + cubic * x * x * x)))
    return hidden


@njit(parallel=True)
def biased_softmax(logits: ndarray, bias: ndarray) -> ndarray:
    for i in prange(len(logits)):
        largest, total = np.float32(-np.inf), np.float32(0)
        for j in range(len(bias)):
            largest = max(largest, logits[i, j] + bias[j])
        for j in range(len(bias)):
            logits[i, j] = np.exp(logits[i, j] + bias[j] - largest)
            total += logits[i, j]
        for j in range(len(bias)):
            logits[i, j] /= total
    return logits


def mlp(features: ndarray, weights: list[ndarray], biases: list[ndarray]) -> ndarray:
    hidden = standardise(features)
    for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
        hidden = biased_gelu(hidden @ weight, bias)
    return biased_softmax(hidden @ weights[-1], biases[-1])


@njit(parallel=True)
def windowed_frames(signal: ndarray, window: ndarray, hop: int) -> ndarray:
    length = len(window)
    frames = np.empty(((len(signal) - length) // hop + 1, length))
    for i in prange(len(frames)):
        frame = signal[i * hop : i * hop + length]
        frames[i] = (frame - frame.mean()) * window
    return frames


@njit(parallel=True)
def to_decibels(spectrum: ndarray, scale: float) -> ndarray:
    power = np.abs(spectrum) ** 2 / scale
    power[:, 1:-1] = power[:, 1:-1] * 2
    decibels = 10 * np.log10(power + 1e-20)
    return np.maximum(decibels, decibels.max() - 80)


def spectrogram(signal: ndarray, rate: float, length: int, hop: int) -> tuple[ndarray, ndarray]:
    if signal.ndim != 1 or len(signal) < length:
        raise ValueError("the signal must be one channel of at least one frame")
    window = np.hanning(length)
    spectrum = scipy.fft.rfft(windowed_frames(signal, window, hop), axis=1)
    return scipy.fft.rfftfreq(length, 1 / rate), to_decibels(spectrum, rate * np.sum(window**2))


@njit(parallel=True)
def closure(
    temperature: ndarray,
    salinity: ndarray,
    u: ndarray,
    v: ndarray,
    tke: ndarray,
    dz: ndarray,
    levels: ndarray,
    wind_stress: ndarray,
    dt: float,
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """Return the diffusivities of heat and of energy, the energy after production, and its decay rate."""
    ny, nx, interfaces = tke.shape
    depth = np.cumsum(dz)
    warmth = temperature - 10
    buoyancy = GRAVITY * (
        THERMAL_EXPANSION * warmth + 0.5 * CABBELING * warmth**2 - HALINE_CONTRACTION * (salinity - 35)
    )
    diffusivity, produced, decay_rate = np.empty_like(tke), np.empty_like(tke), np.empty_like(tke)
    tke_diffusivity = np.empty((ny, nx, interfaces - 1))
    for y in prange(ny):
        for x in range(nx):
            sea_floor = depth[max(levels[y, x] - 1, 0)]
            viscosity_above = 0.0
            for k in range(interfaces):
                wet = 1.0 if k + 1 < levels[y, x] else 0.0
                spacing = 0.5 * (dz[k] + dz[k + 1])
                n_squared = (buoyancy[y, x, k] - buoyancy[y, x, k + 1]) / spacing * wet
                du, dv = u[y, x, k + 1] - u[y, x, k], v[y, x, k + 1] - v[y, x, k]
                shear_squared = (du**2 + dv**2) / spacing**2 * wet
                speed = np.sqrt(max(tke[y, x, k], SMALLEST_TKE))
                length = np.sqrt(2) * speed / np.sqrt(max(n_squared, 1e-12))
                length = max(min(length, depth[k], sea_floor - depth[k]), SHORTEST_LENGTH)
                viscosity = MIXING_CONSTANT * length * speed * wet
                prandtl = min(max(6.6 * n_squared / max(shear_squared, 1e-12), 1.0), 10.0)
                diffusivity[y, x, k] = (viscosity / prandtl + BACKGROUND_DIFFUSIVITY) * wet
                production = viscosity * shear_squared - diffusivity[y, x, k] * n_squared
                if k == 0:
                    production += 100 * np.sqrt(abs(wind_stress[y, x]) / REFERENCE_DENSITY) ** 3 / spacing
                else:
                    tke_diffusivity[y, x, k - 1] = 0.5 * (viscosity_above + viscosity) * wet
                produced[y, x, k] = tke[y, x, k] + dt * production
                decay_rate[y, x, k] = DISSIPATION_CONSTANT * speed / length
                viscosity_above = viscosity
    return diffusivity, tke_diffusivity, produced, decay_rate


@njit(parallel=True)
def mixing_matrix(
    diffusivity: ndarray, sink: ndarray, dz: ndarray, spacing: ndarray, dt: float
) -> tuple[ndarray, ndarray, ndarray]:
    ny, nx, nz = sink.shape
    above, below = np.zeros(sink.shape), np.zeros(sink.shape)
    for y in prange(ny):
        for x in range(nx):
            for k in range(nz - 1):
                exchange = dt * diffusivity[y, x, k] / spacing[k]
                above[y, x, k + 1] = -exchange / dz[k + 1]
                below[y, x, k] = -exchange / dz[k]
    return above, 1 - above - below + dt * sink, below


def diffuse_vertically(
    field: ndarray, diffusivity: ndarray, sink: ndarray | float, dz: ndarray, spacing: ndarray, dt: float
) -> ndarray:
    above, diagonal, below = mixing_matrix(diffusivity, np.broadcast_to(sink, field.shape), dz, spacing, dt)
    *_, solution, info = lapack.dgtsv(above.ravel()[1:], diagonal.ravel(), below.ravel()[:-1], field.ravel())
    if info != 0:
        raise np.linalg.LinAlgError(f"the mixing matrix is singular in row {info}")
    return solution.reshape(field.shape)


@njit(parallel=True)
def store_tke(
    tke: ndarray, new_tke: ndarray, decay_rate: ndarray, spacing: ndarray, levels: ndarray
) -> float:
    dissipation = 0.0
    for y in prange(tke.shape[0]):
        for x in range(tke.shape[1]):
            for k in range(tke.shape[2]):
                tke[y, x, k] = max(new_tke[y, x, k], SMALLEST_TKE) if k + 1 < levels[y, x] else 0.0
                dissipation += decay_rate[y, x, k] * tke[y, x, k] * spacing[k]
    return REFERENCE_DENSITY * dissipation


@njit(parallel=True)
def sunlit(temperature: ndarray, sunlight: ndarray, warming: ndarray) -> ndarray:
    warmed = np.empty_like(temperature)
    for y in prange(temperature.shape[0]):
        for x in range(temperature.shape[1]):
            for k in range(temperature.shape[2]):
                warmed[y, x, k] = temperature[y, x, k] + sunlight[y, x] * warming[k]
    return warmed


@njit(parallel=True)
def store_wet_cells(temperature: ndarray, mixed: ndarray, levels: ndarray) -> None:
    for y in prange(temperature.shape[0]):
        for x in range(temperature.shape[1]):
            for k in range(levels[y, x]):
                temperature[y, x, k] = mixed[y, x, k]


def ocean_mixing(
    temperature: ndarray,
    salinity: ndarray,
    u: ndarray,
    v: ndarray,
    tke: ndarray,
    dz: ndarray,
    levels: ndarray,
    wind_stress: ndarray,
    sunlight: ndarray,
    dt: float,
) -> tuple[ndarray, float]:
    if tke.shape != (*temperature.shape[:2], len(dz) - 1):
        raise ValueError("the turbulent kinetic energy belongs on the interfaces")
    depth = np.cumsum(dz)
    spacing = 0.5 * (dz[:-1] + dz[1:])
    diffusivity, tke_diffusivity, produced, decay_rate = closure(
        temperature, salinity, u, v, tke, dz, levels, wind_stress, dt
    )
    new_tke = diffuse_vertically(produced, tke_diffusivity, decay_rate, spacing, dz[1:-1], dt)
    dissipation = store_tke(tke, new_tke, decay_rate, spacing, levels)

    absorbed = np.exp(-(depth - dz) / LIGHT_DEPTH) - np.exp(-depth / LIGHT_DEPTH)
    warmed = sunlit(temperature, sunlight, dt * absorbed / (REFERENCE_DENSITY * HEAT_CAPACITY * dz))
    store_wet_cells(temperature, diffuse_vertically(warmed, diffusivity, 0.0, dz, spacing, dt), levels)
    return diffusivity, dissipation


PORTS = (n_body, k_means, mlp, spectrogram, ocean_mixing)

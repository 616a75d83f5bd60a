"""Programs whose formulas surround calls to BLAS, LAPACK or an FFT."""

from itertools import pairwise

import numpy as np
import scipy.fft
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator
from scipy.linalg import lapack

from .program import Program


def accelerations(position: ndarray, mass: ndarray, softening: float) -> ndarray:
    x, y, z = position.T
    dx = x - x[:, None]
    dy = y - y[:, None]
    dz = z - z[:, None]
    inverse_cube = (dx**2 + dy**2 + dz**2 + softening**2) ** -1.5
    return np.column_stack([(d * inverse_cube) @ mass for d in (dx, dy, dz)])


def n_body(
    position: ndarray, velocity: ndarray, mass: ndarray, softening: float, dt: float, steps: int
) -> float:
    """Move a star cluster by leapfrog steps, in units where G is 1, and return its kinetic energy."""
    velocity -= mass @ velocity / mass.sum()
    acceleration = accelerations(position, mass, softening)
    for _ in range(steps):
        velocity += 0.5 * dt * acceleration
        position += dt * velocity
        acceleration = accelerations(position, mass, softening)
        velocity += 0.5 * dt * acceleration
    return 0.5 * np.sum(mass[:, None] * velocity**2)


def make_n_body(rng: Generator, size: str) -> tuple:
    n, steps = {"tiny": (18, 2), "cache": (180, 20), "large": (2200, 2)}[size]
    return (
        rng.normal(0, 1, (n, 3)),
        rng.normal(0, 0.3, (n, 3)),
        rng.uniform(0.5, 1.5, n) / n,
        0.1,
        0.01,
        steps,
    )


def k_means(points: ndarray, centres: ndarray, iterations: int) -> tuple[ndarray, ndarray, float]:
    """Cluster points by Lloyd's algorithm, and return the centres, the labels and the inertia."""
    if points.shape[1] != centres.shape[1]:
        raise ValueError("the points and the centres have different numbers of features")
    centres = centres.copy()
    for _ in range(iterations):
        distances = (points**2).sum(axis=1)[:, None] - 2 * points @ centres.T + (centres**2).sum(axis=1)
        labels = distances.argmin(axis=1)
        for k in range(len(centres)):
            members = points[labels == k]
            if len(members) > 0:
                centres[k] = members.mean(axis=0)
    return centres, labels, ((points - centres[labels]) ** 2).sum()


def make_k_means(rng: Generator, size: str) -> tuple:
    n, clusters, iterations = {"tiny": (50, 3, 2), "cache": (5000, 10, 12), "large": (600_000, 10, 3)}[size]
    points = rng.normal(0, 2, (clusters, 8))[rng.integers(clusters, size=n)] + rng.normal(0, 1, (n, 8))
    return points, points[:clusters].copy(), iterations


def gelu(x: ndarray) -> ndarray:
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def softmax(logits: ndarray) -> ndarray:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def mlp(features: ndarray, weights: list[ndarray], biases: list[ndarray]) -> ndarray:
    """Standardise the features, and return the class probabilities that a perceptron gives them."""
    hidden = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)
    for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
        hidden = gelu(hidden @ weight + bias)
    return softmax(hidden @ weights[-1] + biases[-1])


def make_mlp(rng: Generator, size: str) -> tuple:
    rows, widths = {
        "tiny": (20, (8, 16, 16, 4)),
        "cache": (1500, (32, *[64] * 8, 10)),
        "large": (150_000, (32, 128, 128, 10)),
    }[size]
    weights = [rng.normal(0, (2 / m) ** 0.5, (m, n)).astype(np.float32) for m, n in pairwise(widths)]
    biases = [rng.normal(0, 0.1, n).astype(np.float32) for n in widths[1:]]
    return rng.standard_normal((rows, widths[0]), dtype=np.float32), weights, biases


def spectrogram(signal: ndarray, rate: float, length: int, hop: int) -> tuple[ndarray, ndarray]:
    """Return the frequencies, and each frame's power density in decibels down to 80 below the peak."""
    if signal.ndim != 1 or len(signal) < length:
        raise ValueError("the signal must be one channel of at least one frame")
    window = np.hanning(length)
    frames = sliding_window_view(signal, length)[::hop]
    frames = frames - frames.mean(axis=1, keepdims=True)
    spectrum = scipy.fft.rfft(frames * window, axis=1)
    power = np.abs(spectrum) ** 2 / (rate * np.sum(window**2))
    power[:, 1:-1] *= 2
    decibels = 10 * np.log10(power + 1e-20)
    return scipy.fft.rfftfreq(length, 1 / rate), np.maximum(decibels, decibels.max() - 80)


def make_spectrogram(rng: Generator, size: str) -> tuple:
    n, length, hop = {"tiny": (200, 32, 16), "cache": (20_000, 256, 64), "large": (4_000_000, 1024, 256)}[
        size
    ]
    t = np.arange(n) / 16_000
    chirp = np.sin(2 * np.pi * (200 + 3000 * t / t[-1]) * t)
    return chirp + rng.normal(0, 0.1, n), 16_000.0, length, hop


GRAVITY = 9.81
REFERENCE_DENSITY = 1026.0
HEAT_CAPACITY = 3992.0
THERMAL_EXPANSION = 1.7e-4
CABBELING = 1e-5
HALINE_CONTRACTION = 7.6e-4
MIXING_CONSTANT = 0.1
DISSIPATION_CONSTANT = 0.7
SMALLEST_TKE = 1e-6
SHORTEST_LENGTH = 0.01
BACKGROUND_DIFFUSIVITY = 1e-5
LIGHT_DEPTH = 23.0


def diffuse_vertically(
    field: ndarray, diffusivity: ndarray, sink: ndarray | float, dz: ndarray, spacing: ndarray, dt: float
) -> ndarray:
    """Take one implicit step of diffusion in every column, as one long tridiagonal system."""
    exchange = dt * diffusivity / spacing
    above = np.zeros_like(field)
    below = np.zeros_like(field)
    above[..., 1:] = -exchange / dz[1:]
    below[..., :-1] = -exchange / dz[:-1]
    diagonal = 1 - above - below + dt * sink
    *_, solution, info = lapack.dgtsv(above.ravel()[1:], diagonal.ravel(), below.ravel()[:-1], field.ravel())
    if info != 0:
        raise np.linalg.LinAlgError(f"the mixing matrix is singular in row {info}")
    return solution.reshape(field.shape)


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
    """Step a closure for turbulent kinetic energy, and mix heat with the diffusivity that it gives.

    Fields are indexed by latitude, longitude and level, from the surface down. The energy lives on the
    interfaces between levels, and `levels` counts each column's wet cells. The function returns the
    diffusivity and the total dissipation.
    """
    nz = len(dz)
    if tke.shape != (*temperature.shape[:2], nz - 1):
        raise ValueError("the turbulent kinetic energy belongs on the interfaces")

    # The grid, and the masks of the water.
    bottom_of_cell = np.cumsum(dz)
    interface_depth = bottom_of_cell[:-1]
    spacing = 0.5 * (dz[:-1] + dz[1:])
    wet = np.arange(nz) < levels[:, :, np.newaxis]
    wet_interface = wet[:, :, 1:]
    sea_floor = bottom_of_cell[np.maximum(levels - 1, 0)]

    # Stratification and shear.
    warmth = temperature - 10
    buoyancy = GRAVITY * (
        THERMAL_EXPANSION * warmth + 0.5 * CABBELING * warmth**2 - HALINE_CONTRACTION * (salinity - 35)
    )
    n_squared = -np.diff(buoyancy, axis=2) / spacing * wet_interface
    shear_squared = (np.diff(u, axis=2) ** 2 + np.diff(v, axis=2) ** 2) / spacing**2 * wet_interface

    # An eddy is limited by the stratification, the surface and the sea floor.
    speed = np.sqrt(np.maximum(tke, SMALLEST_TKE))
    length = np.sqrt(2) * speed / np.sqrt(np.maximum(n_squared, 1e-12))
    to_boundary = np.minimum(interface_depth, sea_floor[:, :, np.newaxis] - interface_depth)
    length = np.maximum(np.minimum(length, to_boundary), SHORTEST_LENGTH)

    # Stable water mixes momentum more readily than heat.
    viscosity = MIXING_CONSTANT * length * speed * wet_interface
    richardson = n_squared / np.maximum(shear_squared, 1e-12)
    prandtl = np.clip(6.6 * richardson, 1, 10)
    diffusivity = np.where(wet_interface, viscosity / prandtl + BACKGROUND_DIFFUSIVITY, 0)

    # Shear and breaking waves make turbulence, and lifting dense water spends it.
    production = viscosity * shear_squared - diffusivity * n_squared
    friction_velocity = np.sqrt(np.abs(wind_stress) / REFERENCE_DENSITY)
    production[:, :, 0] += 100 * friction_velocity**3 / spacing[0]
    decay_rate = DISSIPATION_CONSTANT * speed / length

    # The energy spreads and decays implicitly.
    tke_diffusivity = 0.5 * (viscosity[:, :, :-1] + viscosity[:, :, 1:]) * wet_interface[:, :, 1:]
    new_tke = diffuse_vertically(tke + dt * production, tke_diffusivity, decay_rate, spacing, dz[1:-1], dt)
    tke[...] = np.where(wet_interface, np.maximum(new_tke, SMALLEST_TKE), 0)
    dissipation = REFERENCE_DENSITY * np.sum(decay_rate * tke * spacing)

    # Sunlight fades with depth, and its heat is mixed down.
    absorbed = np.exp(-(bottom_of_cell - dz) / LIGHT_DEPTH) - np.exp(-bottom_of_cell / LIGHT_DEPTH)
    heating = sunlight[:, :, np.newaxis] * absorbed / (REFERENCE_DENSITY * HEAT_CAPACITY * dz)
    mixed = diffuse_vertically(temperature + dt * heating, diffusivity, 0.0, dz, spacing, dt)
    temperature[wet] = mixed[wet]
    return diffusivity, dissipation


def make_ocean_mixing(rng: Generator, size: str) -> tuple:
    ny, nx, nz = {"tiny": (5, 6, 10), "cache": (20, 24, 30), "large": (180, 240, 50)}[size]
    shape = (ny, nx, nz)
    dz = np.geomspace(5, 150, nz)
    depth = np.cumsum(dz)
    temperature = 4 + 18 * np.exp(-depth / 400) + rng.normal(0, 0.1, shape)
    salinity = 35 - 0.5 * np.exp(-depth / 200) + rng.normal(0, 0.01, shape)
    u, v = rng.normal(0, 0.05, shape), rng.normal(0, 0.05, shape)
    tke = rng.uniform(1e-5, 1e-3, (ny, nx, nz - 1))
    levels = np.clip(rng.integers(-nz // 4, 2 * nz, (ny, nx)), 0, nz)
    wind_stress, sunlight = rng.normal(0, 0.1, (ny, nx)), rng.uniform(0, 300, (ny, nx))
    return temperature, salinity, u, v, tke, dz, levels, wind_stress, sunlight, 600.0


KIND = "formulas around library calls"
PROGRAMS = (
    Program(n_body, KIND, make_n_body),
    Program(k_means, KIND, make_k_means),
    Program(mlp, KIND, make_mlp),
    Program(spectrogram, KIND, make_spectrogram),
    Program(ocean_mixing, KIND, make_ocean_mixing),
)

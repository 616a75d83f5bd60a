"""Programs that step fields through time, in place. They also run on CuPy arrays, and have a size "long"."""

import math
from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from .program import Program

GRAVITY = 9.81
LONG = 40  # steps, on the large grid


def jacobi(potential: ndarray, charge: ndarray, spacing: float, sweeps: int) -> None:
    """Relax Poisson's equation by Jacobi sweeps, with the potential held fixed on the boundary."""
    for _ in range(sweeps):
        potential[1:-1, 1:-1] = 0.25 * (
            potential[2:, 1:-1] + potential[:-2, 1:-1] + potential[1:-1, 2:] + potential[1:-1, :-2]
            + spacing**2 * charge[1:-1, 1:-1]
        )  # fmt: skip


def make_jacobi(rng: Generator, size: str) -> tuple:
    n, sweeps = {"tiny": (18, 3), "cache": (200, 100), "large": (3000, 5), "long": (3000, LONG)}[size]
    potential = np.zeros((n, n))
    potential[0] = 1.0
    return potential, rng.uniform(0, 20, (n, n)), 1 / (n - 1), sweeps


def heat_3d(temperature: ndarray, diffusivity: float, dx: float, dt: float, steps: int) -> float:
    """Conduct heat through a block whose faces keep their temperature, and return its mean temperature."""
    fourier = diffusivity * dt / dx**2
    if fourier > 1 / 6:
        raise ValueError(f"the time step is unstable: the Fourier number is {fourier:.3f}")
    old, new = temperature, temperature.copy()
    for _ in range(steps):
        centre = old[1:-1, 1:-1, 1:-1]
        d2x = old[2:, 1:-1, 1:-1] - 2 * centre + old[:-2, 1:-1, 1:-1]
        d2y = old[1:-1, 2:, 1:-1] - 2 * centre + old[1:-1, :-2, 1:-1]
        d2z = old[1:-1, 1:-1, 2:] - 2 * centre + old[1:-1, 1:-1, :-2]
        new[1:-1, 1:-1, 1:-1] = centre + fourier * (d2x + d2y + d2z)
        old, new = new, old
    if steps % 2:
        temperature[...] = old
    return float(temperature.mean())


def make_heat_3d(rng: Generator, size: str) -> tuple:
    n, steps = {"tiny": (8, 3), "cache": (32, 50), "large": (200, 4), "long": (200, LONG)}[size]
    return rng.uniform(290, 600, (n, n, n)), 1.11e-4, 1e-3, 1e-3, steps


def fdtd(
    ez: ndarray, hx: ndarray, hy: ndarray, permittivity: ndarray, conductivity: ndarray, steps: int
) -> ndarray:
    """Step a transverse magnetic wave on a Yee grid in a metal box, and return the field at a probe."""
    courant = 0.99 / math.sqrt(2)
    nx, ny = ez.shape
    loss = conductivity * courant / (2 * permittivity)
    decay = (1 - loss) / (1 + loss)
    gain = courant / permittivity / (1 + loss)
    probe = np.zeros_like(ez, shape=steps)
    for step in range(steps):
        hx -= courant * (ez[:, 1:] - ez[:, :-1])
        hy += courant * (ez[1:, :] - ez[:-1, :])
        curl = (hy[1:, 1:-1] - hy[:-1, 1:-1]) - (hx[1:-1, 1:] - hx[1:-1, :-1])
        ez[1:-1, 1:-1] = decay[1:-1, 1:-1] * ez[1:-1, 1:-1] + gain[1:-1, 1:-1] * curl
        ez[nx // 2, ny // 2] += math.exp(-(((step - 20) / 10) ** 2))
        probe[step] = ez[nx // 2 + 3, ny // 2]
    return probe


def make_fdtd(rng: Generator, size: str) -> tuple:
    n, steps = {"tiny": (18, 4), "cache": (140, 100), "large": (2000, 6), "long": (2000, LONG)}[size]
    ez = np.pad(rng.normal(0, 1e-3, (n - 2, n - 2)), 1)
    permittivity = np.ones((n, n))
    permittivity[:, 2 * n // 3 :] = 4.0
    return ez, np.zeros((n, n - 1)), np.zeros((n - 1, n)), permittivity, 0.01 * (permittivity - 1), steps


@dataclass(frozen=True)
class ReactionRates:
    diffusion_u: float = 0.16
    diffusion_v: float = 0.08
    feed: float = 0.035
    kill: float = 0.060


def periodic_laplacian(field: ndarray) -> ndarray:
    return (
        np.roll(field, 1, axis=0) + np.roll(field, -1, axis=0)
        + np.roll(field, 1, axis=1) + np.roll(field, -1, axis=1)
        - 4 * field
    )  # fmt: skip


def gray_scott(u: ndarray, v: ndarray, rates: ReactionRates, steps: int) -> None:
    """Let two chemicals react and diffuse on a torus."""
    for _ in range(steps):
        reaction = u * v**2
        u += rates.diffusion_u * periodic_laplacian(u) - reaction + rates.feed * (1 - u)
        v += rates.diffusion_v * periodic_laplacian(v) + reaction - (rates.feed + rates.kill) * v


def make_gray_scott(rng: Generator, size: str) -> tuple:
    n, steps = {"tiny": (18, 3), "cache": (256, 40), "large": (3000, 3), "long": (3000, LONG)}[size]
    u = 1 - 0.05 * rng.random((n, n), dtype=np.float32)
    v = 0.05 * rng.random((n, n), dtype=np.float32)
    seed = slice(2 * n // 5, 3 * n // 5)
    u[seed, seed] -= 0.5
    v[seed, seed] += 0.25
    return u, v, ReactionRates(), steps


class OceanBasin:
    """A closed, rotating basin of shallow water on an Arakawa C grid, whose first axis points north."""

    def __init__(self, eta: ndarray, u: ndarray, v: ndarray, depth: ndarray, dx: float) -> None:
        self.eta, self.u, self.v, self.depth = eta, u, v, depth
        self.dx = dx
        self.coriolis = 1e-4
        self.friction = 1e-6
        self.flux_x = np.zeros_like(u)
        self.flux_y = np.zeros_like(v)

    def accelerate(self, dt: float) -> None:
        eta, u, v = self.eta, self.u, self.v
        v_at_u = 0.25 * (v[:-1, :-1] + v[:-1, 1:] + v[1:, :-1] + v[1:, 1:])
        slope_x = np.diff(eta, axis=1) / self.dx
        u[:, 1:-1] += dt * (self.coriolis * v_at_u - GRAVITY * slope_x - self.friction * u[:, 1:-1])
        u_at_v = 0.25 * (u[:-1, :-1] + u[:-1, 1:] + u[1:, :-1] + u[1:, 1:])
        slope_y = np.diff(eta, axis=0) / self.dx
        v[1:-1] += dt * (-self.coriolis * u_at_v - GRAVITY * slope_y - self.friction * v[1:-1])

    def transport(self, dt: float) -> None:
        h = self.depth + self.eta
        u, v = self.u[:, 1:-1], self.v[1:-1]
        self.flux_x[:, 1:-1] = u * np.where(u > 0, h[:, :-1], h[:, 1:])
        self.flux_y[1:-1] = v * np.where(v > 0, h[:-1], h[1:])
        self.eta -= dt / self.dx * (np.diff(self.flux_x, axis=1) + np.diff(self.flux_y, axis=0))

    def potential_energy(self) -> float:
        return float(0.5 * GRAVITY * np.sum(self.eta**2) * self.dx**2)


def shallow_water(eta: ndarray, u: ndarray, v: ndarray, depth: ndarray, dx: float, steps: int) -> float:
    """Let a mound of water spread through a basin, and return the potential energy that is left."""
    dt = 0.5 * dx / math.sqrt(GRAVITY * float(depth.max()))
    basin = OceanBasin(eta, u, v, depth, dx)
    for _ in range(steps):
        basin.accelerate(dt)
        basin.transport(dt)
    return basin.potential_energy()


def make_shallow_water(rng: Generator, size: str) -> tuple:
    n, steps = {"tiny": (18, 3), "cache": (128, 50), "large": (1800, 3), "long": (1800, LONG)}[size]
    y, x = np.ogrid[-1 : 1 : n * 1j, -1 : 1 : n * 1j]
    depth = 100 - 30 * (x**2 + y**2) + rng.random((n, n))
    return np.exp(-20 * (x**2 + y**2)), np.zeros((n, n + 1)), np.zeros((n + 1, n)), depth, 5e3, steps


def tendency(field: ndarray, u: ndarray, v: ndarray, viscosity: float, dx: float) -> ndarray:
    """Return the rate at which advection and diffusion change the inner points of a field."""
    east, west, north, south = field[1:-1, 2:], field[1:-1, :-2], field[2:, 1:-1], field[:-2, 1:-1]
    advection = (u[1:-1, 1:-1] * (east - west) + v[1:-1, 1:-1] * (north - south)) / (2 * dx)
    diffusion = viscosity * (east + west + north + south - 4 * field[1:-1, 1:-1]) / dx**2
    return diffusion - advection


def cavity_flow(u: ndarray, v: ndarray, p: ndarray, reynolds: float, steps: int, tolerance: float) -> int:
    """Drive the flow in a square cavity by its lid, and return the number of pressure sweeps that it took."""
    dx = 1 / (u.shape[0] - 1)
    viscosity = 1 / reynolds
    dt = min(0.2 * dx**2 / viscosity, 0.5 * dx, viscosity)
    total_sweeps = 0
    for _ in range(steps):
        u[0, :] = u[:, 0] = u[:, -1] = 0.0
        u[-1, :] = 1.0
        v[0, :] = v[-1, :] = v[:, 0] = v[:, -1] = 0.0
        du = tendency(u, u, v, viscosity, dx)
        dv = tendency(v, u, v, viscosity, dx)
        u[1:-1, 1:-1] += dt * du
        v[1:-1, 1:-1] += dt * dv
        source = (u[1:-1, 2:] - u[1:-1, :-2] + v[2:, 1:-1] - v[:-2, 1:-1]) * dx / (2 * dt)

        residual, sweeps = math.inf, 0
        while residual > tolerance and sweeps < 500:
            old = p.copy()
            p[1:-1, 1:-1] = 0.25 * (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - source)
            p[:, 0] = p[:, 1]
            p[:, -1] = p[:, -2]
            p[0, :] = p[1, :]
            p[-1, :] = 0.0
            residual = np.abs(p - old).sum() / (np.abs(p).sum() + 1e-30)
            sweeps += 1
        total_sweeps += sweeps

        u[1:-1, 1:-1] -= dt * (p[1:-1, 2:] - p[1:-1, :-2]) / (2 * dx)
        v[1:-1, 1:-1] -= dt * (p[2:, 1:-1] - p[:-2, 1:-1]) / (2 * dx)
    return total_sweeps


def make_cavity_flow(rng: Generator, size: str) -> tuple:
    n, steps, tolerance = {
        "tiny": (18, 2, 0.3),
        "cache": (129, 10, 0.02),
        "large": (1801, 1, 0.15),
        "long": (1801, 4, 0.15),
    }[size]
    u, v = rng.normal(0, 1e-6, (n, n)), rng.normal(0, 1e-6, (n, n))
    return u, v, np.zeros((n, n)), 100.0, steps, tolerance


LATTICE_X = (0, 1, 0, -1, 0, 1, -1, -1, 1)
LATTICE_Y = (0, 0, 1, 0, -1, 1, 1, -1, -1)
LATTICE_WEIGHTS = (4 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 9, 1 / 36, 1 / 36, 1 / 36, 1 / 36)
OPPOSITE = (0, 3, 4, 1, 2, 7, 8, 5, 6)


def lattice_boltzmann(f: ndarray, solid: ndarray, tau: float, steps: int) -> ndarray:
    """Step a D2Q9 flow past an obstacle in a periodic channel, and return its density."""
    collided = np.empty_like(f)
    for _ in range(steps):
        density = f.sum(axis=0)
        ux = (f[1] + f[5] + f[8] - f[3] - f[6] - f[7]) / density
        uy = (f[2] + f[5] + f[6] - f[4] - f[7] - f[8]) / density
        speed_squared = ux**2 + uy**2
        for i, (cx, cy, weight) in enumerate(zip(LATTICE_X, LATTICE_Y, LATTICE_WEIGHTS, strict=True)):
            cu = cx * ux + cy * uy
            equilibrium = weight * density * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * speed_squared)
            collided[i] = np.where(solid, f[OPPOSITE[i]], f[i] - (f[i] - equilibrium) / tau)
        for i in range(9):
            f[i] = np.roll(collided[i], (LATTICE_Y[i], LATTICE_X[i]), axis=(0, 1))
    return f.sum(axis=0)


def make_lattice_boltzmann(rng: Generator, size: str) -> tuple:
    ny, nx, steps = {
        "tiny": (6, 10, 2),
        "cache": (50, 160, 20),
        "large": (600, 2000, 3),
        "long": (600, 2000, LONG),
    }[size]
    inflow = np.array(LATTICE_WEIGHTS) * (1 + 3 * 0.05 * np.array(LATTICE_X))
    f = inflow[:, None, None] * rng.uniform(0.99, 1.01, (9, ny, nx))
    y, x = np.ogrid[:ny, :nx]
    return f, (x - nx / 4) ** 2 + (y - ny / 2) ** 2 < (ny / 5) ** 2, 0.7, steps


def seismic_wave(
    pressure: ndarray, previous: ndarray, velocity: ndarray, sponge: ndarray, dx: float, dt: float, steps: int
) -> ndarray:
    """Fire a Ricker pulse into an acoustic earth, to fourth order in space, and return the shot record."""
    nx = pressure.shape[1]
    courant_squared = (velocity[2:-2, 2:-2] * dt / dx) ** 2
    record = np.zeros_like(pressure, shape=(steps, nx))
    p, q = pressure, previous
    for step in range(steps):
        laplacian = (
            -5 * p[2:-2, 2:-2]
            + 4 / 3 * (p[1:-3, 2:-2] + p[3:-1, 2:-2] + p[2:-2, 1:-3] + p[2:-2, 3:-1])
            - 1 / 12 * (p[:-4, 2:-2] + p[4:, 2:-2] + p[2:-2, :-4] + p[2:-2, 4:])
        )
        q[2:-2, 2:-2] = 2 * p[2:-2, 2:-2] - q[2:-2, 2:-2] + courant_squared * laplacian
        phase = (math.pi * 25 * (step * dt - 0.04)) ** 2
        q[4, nx // 2] += (1 - 2 * phase) * math.exp(-phase)
        p *= sponge
        q *= sponge
        p, q = q, p
        record[step] = p[3]
    return record


def make_seismic_wave(rng: Generator, size: str) -> tuple:
    nz, nx, steps = {
        "tiny": (16, 20, 4),
        "cache": (160, 300, 100),
        "large": (2000, 4000, 6),
        "long": (2000, 4000, LONG),
    }[size]
    noise = np.pad(1e-3 * rng.standard_normal((nz - 4, nx - 4), dtype=np.float32), 2)
    z, x = np.ogrid[:nz, :nx]
    velocity = (1500 + 2500 * z / nz + 200 * np.sin(6 * x / nx)).astype(np.float32)
    to_edge = np.minimum(np.minimum(x, nx - 1 - x), nz - 1 - z)
    sponge = np.exp(-((0.015 * np.maximum(20 - to_edge, 0)) ** 2)).astype(np.float32)
    return noise, noise.copy(), velocity, sponge, 10.0, 1e-3, steps


KIND = "time steps, in place"
PROGRAMS = (
    Program(jacobi, KIND, make_jacobi),
    Program(heat_3d, KIND, make_heat_3d),
    Program(fdtd, KIND, make_fdtd),
    Program(gray_scott, KIND, make_gray_scott),
    Program(shallow_water, KIND, make_shallow_water),
    Program(cavity_flow, KIND, make_cavity_flow),
    Program(lattice_boltzmann, KIND, make_lattice_boltzmann),
    Program(seismic_wave, KIND, make_seismic_wave),
)

"""Numba ports of the programs that step fields through time."""

import math

import numpy as np
from numba import njit, prange
from numpy import ndarray

from ...workloads.programs.time_steps import (
    GRAVITY,
    LATTICE_WEIGHTS,
    LATTICE_X,
    LATTICE_Y,
    OPPOSITE,
    ReactionRates,
)


@njit(parallel=True)
def jacobi_sweep(new: ndarray, old: ndarray, charge: ndarray, spacing: float) -> None:
    new[1:-1, 1:-1] = 0.25 * (
        old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2] + spacing**2 * charge[1:-1, 1:-1]
    )


@njit(parallel=True)
def jacobi(potential: ndarray, charge: ndarray, spacing: float, sweeps: int) -> None:
    # Two buffers take turns, which spares a temporary and its copy in each sweep.
    old, new = potential, potential.copy()
    for _ in range(sweeps):
        jacobi_sweep(new, old, charge, spacing)
        old, new = new, old
    if sweeps % 2:
        potential[:, :] = old


@njit(parallel=True)
def conduct(new: ndarray, old: ndarray, fourier: float) -> None:
    centre = old[1:-1, 1:-1, 1:-1]
    new[1:-1, 1:-1, 1:-1] = centre + fourier * (
        (old[2:, 1:-1, 1:-1] - 2 * centre + old[:-2, 1:-1, 1:-1])
        + (old[1:-1, 2:, 1:-1] - 2 * centre + old[1:-1, :-2, 1:-1])
        + (old[1:-1, 1:-1, 2:] - 2 * centre + old[1:-1, 1:-1, :-2])
    )


@njit(parallel=True)
def heat_3d(temperature: ndarray, diffusivity: float, dx: float, dt: float, steps: int) -> float:
    fourier = diffusivity * dt / dx**2
    if fourier > 1 / 6:
        raise ValueError("the time step is unstable")
    old, new = temperature, temperature.copy()
    for _ in range(steps):
        conduct(new, old, fourier)
        old, new = new, old
    if steps % 2:
        temperature[:, :, :] = old
    return temperature.mean()


@njit(parallel=True)
def fdtd(
    ez: ndarray, hx: ndarray, hy: ndarray, permittivity: ndarray, conductivity: ndarray, steps: int
) -> ndarray:
    courant = 0.99 / math.sqrt(2)
    nx, ny = ez.shape
    loss = conductivity * courant / (2 * permittivity)
    decay = (1 - loss) / (1 + loss)
    gain = courant / permittivity / (1 + loss)
    probe = np.zeros(steps)
    for step in range(steps):
        hx -= courant * (ez[:, 1:] - ez[:, :-1])
        hy += courant * (ez[1:, :] - ez[:-1, :])
        ez[1:-1, 1:-1] = decay[1:-1, 1:-1] * ez[1:-1, 1:-1] + gain[1:-1, 1:-1] * (
            (hy[1:, 1:-1] - hy[:-1, 1:-1]) - (hx[1:-1, 1:] - hx[1:-1, :-1])
        )
        ez[nx // 2, ny // 2] += math.exp(-(((step - 20) / 10) ** 2))
        probe[step] = ez[nx // 2 + 3, ny // 2]
    return probe


@njit(parallel=True)
def react(u: ndarray, v: ndarray, new_u: ndarray, new_v: ndarray, rates: ndarray) -> None:
    diffusion_u, diffusion_v, feed, kill = rates
    one, four = np.float32(1), np.float32(4)
    ny, nx = u.shape
    for i in prange(ny):
        up, down = (i + ny - 1) % ny, (i + 1) % ny
        for j in range(nx):
            left = j - 1 if j > 0 else nx - 1
            right = j + 1 if j < nx - 1 else 0
            laplacian_u = u[up, j] + u[down, j] + u[i, left] + u[i, right] - four * u[i, j]
            laplacian_v = v[up, j] + v[down, j] + v[i, left] + v[i, right] - four * v[i, j]
            reaction = u[i, j] * v[i, j] * v[i, j]
            new_u[i, j] = u[i, j] + (diffusion_u * laplacian_u - reaction + feed * (one - u[i, j]))
            new_v[i, j] = v[i, j] + (diffusion_v * laplacian_v + reaction - (feed + kill) * v[i, j])


def gray_scott(u: ndarray, v: ndarray, rates: ReactionRates, steps: int) -> None:
    constants = np.array([rates.diffusion_u, rates.diffusion_v, rates.feed, rates.kill], u.dtype)
    old, new = (u, v), (np.empty_like(u), np.empty_like(v))
    for _ in range(steps):
        react(*old, *new, constants)
        old, new = new, old
    if steps % 2:
        u[...], v[...] = old


@njit(parallel=True)
def accelerate(eta: ndarray, u: ndarray, v: ndarray, dx: float, dt: float) -> None:
    coriolis, friction = 1e-4, 1e-6
    u[:, 1:-1] = u[:, 1:-1] + dt * (
        coriolis * 0.25 * (v[:-1, :-1] + v[:-1, 1:] + v[1:, :-1] + v[1:, 1:])
        - GRAVITY * (eta[:, 1:] - eta[:, :-1]) / dx
        - friction * u[:, 1:-1]
    )
    v[1:-1, :] = v[1:-1, :] + dt * (
        -coriolis * 0.25 * (u[:-1, :-1] + u[:-1, 1:] + u[1:, :-1] + u[1:, 1:])
        - GRAVITY * (eta[1:, :] - eta[:-1, :]) / dx
        - friction * v[1:-1, :]
    )


@njit(parallel=True)
def shallow_water(eta: ndarray, u: ndarray, v: ndarray, depth: ndarray, dx: float, steps: int) -> float:
    dt = 0.5 * dx / math.sqrt(GRAVITY * depth.max())
    ny, nx = eta.shape
    flux_x, flux_y = np.zeros(u.shape), np.zeros(v.shape)
    for _ in range(steps):
        accelerate(eta, u, v, dx, dt)
        # Numba runs a two-dimensional np.where on one thread.
        for row in prange(ny):
            i = np.int64(row)
            for j in range(1, nx):
                upwind = j - 1 if u[i, j] > 0 else j
                flux_x[i, j] = u[i, j] * (depth[i, upwind] + eta[i, upwind])
            if i > 0:
                for j in range(nx):
                    upwind = i - 1 if v[i, j] > 0 else i
                    flux_y[i, j] = v[i, j] * (depth[upwind, j] + eta[upwind, j])
        eta -= dt / dx * ((flux_x[:, 1:] - flux_x[:, :-1]) + (flux_y[1:, :] - flux_y[:-1, :]))
    return 0.5 * GRAVITY * np.sum(eta**2) * dx**2


@njit(parallel=True)
def tendency(field: ndarray, u: ndarray, v: ndarray, viscosity: float, dx: float) -> ndarray:
    east, west, north, south = field[1:-1, 2:], field[1:-1, :-2], field[2:, 1:-1], field[:-2, 1:-1]
    advection = (u[1:-1, 1:-1] * (east - west) + v[1:-1, 1:-1] * (north - south)) / (2 * dx)
    diffusion = viscosity * (east + west + north + south - 4 * field[1:-1, 1:-1]) / dx**2
    return diffusion - advection


@njit(parallel=True)
def divergence(u: ndarray, v: ndarray, scale: float) -> ndarray:
    return (u[1:-1, 2:] - u[1:-1, :-2] + v[2:, 1:-1] - v[:-2, 1:-1]) * scale


@njit(parallel=True)
def pressure_sweep(p: ndarray, old: ndarray, source: ndarray) -> float:
    p[1:-1, 1:-1] = 0.25 * (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - source)
    set_pressure_walls(p)
    return np.abs(p - old).sum() / (np.abs(p).sum() + 1e-30)


@njit
def set_pressure_walls(p: ndarray) -> None:
    p[:, 0] = p[:, 1]
    p[:, -1] = p[:, -2]
    p[0, :] = p[1, :]
    p[-1, :] = 0.0


@njit
def set_velocity_walls(u: ndarray, v: ndarray) -> None:
    u[0, :] = u[:, 0] = u[:, -1] = 0.0
    u[-1, :] = 1.0
    v[0, :] = v[-1, :] = v[:, 0] = v[:, -1] = 0.0


@njit(parallel=True)
def cavity_flow(u: ndarray, v: ndarray, p: ndarray, reynolds: float, steps: int, tolerance: float) -> int:
    dx = 1 / (u.shape[0] - 1)
    viscosity = 1 / reynolds
    dt = min(0.2 * dx**2 / viscosity, 0.5 * dx, viscosity)
    total_sweeps = 0
    for _ in range(steps):
        set_velocity_walls(u, v)
        du = tendency(u, u, v, viscosity, dx)
        dv = tendency(v, u, v, viscosity, dx)
        u[1:-1, 1:-1] = u[1:-1, 1:-1] + dt * du
        v[1:-1, 1:-1] = v[1:-1, 1:-1] + dt * dv
        source = divergence(u, v, dx / (2 * dt))
        residual, sweeps = math.inf, 0
        while residual > tolerance and sweeps < 500:
            residual = pressure_sweep(p, p.copy(), source)
            sweeps += 1
        total_sweeps += sweeps
        u[1:-1, 1:-1] = u[1:-1, 1:-1] - dt * (p[1:-1, 2:] - p[1:-1, :-2]) / (2 * dx)
        v[1:-1, 1:-1] = v[1:-1, 1:-1] - dt * (p[2:, 1:-1] - p[:-2, 1:-1]) / (2 * dx)
    return total_sweeps


@njit(parallel=True)
def collide(f: ndarray, collided: ndarray, solid: ndarray, tau: float) -> None:
    for y in prange(f.shape[1]):
        for x in range(f.shape[2]):
            density = momentum_x = momentum_y = 0.0
            for i in range(9):
                density += f[i, y, x]
                momentum_x += LATTICE_X[i] * f[i, y, x]
                momentum_y += LATTICE_Y[i] * f[i, y, x]
            ux, uy = momentum_x / density, momentum_y / density
            for i in range(9):
                cu = LATTICE_X[i] * ux + LATTICE_Y[i] * uy
                equilibrium = (
                    LATTICE_WEIGHTS[i] * density * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (ux**2 + uy**2))
                )
                relaxed = f[i, y, x] - (f[i, y, x] - equilibrium) / tau
                collided[i, y, x] = f[OPPOSITE[i], y, x] if solid[y, x] else relaxed


@njit(parallel=True)
def stream(f: ndarray, collided: ndarray) -> None:
    _, ny, nx = f.shape
    for y in prange(ny):
        for i in range(9):
            source = collided[i, (np.int64(y) - LATTICE_Y[i]) % ny]
            shift = LATTICE_X[i]
            for x in range(nx):
                # A negative index wraps by itself.
                f[i, y, x] = source[x - shift if x - shift < nx else 0]


def lattice_boltzmann(f: ndarray, solid: ndarray, tau: float, steps: int) -> ndarray:
    collided = np.empty_like(f)
    for _ in range(steps):
        collide(f, collided, solid, tau)
        stream(f, collided)
    return f.sum(axis=0)


@njit(parallel=True)
def propagate(p: ndarray, q: ndarray, courant_squared: ndarray) -> None:
    # Python's constants would make Numba compute in float64.
    two, centre, near, far = np.float32(2), np.float32(-5), np.float32(4 / 3), np.float32(1 / 12)
    laplacian = (
        centre * p[2:-2, 2:-2]
        + near * (p[1:-3, 2:-2] + p[3:-1, 2:-2] + p[2:-2, 1:-3] + p[2:-2, 3:-1])
        - far * (p[:-4, 2:-2] + p[4:, 2:-2] + p[2:-2, :-4] + p[2:-2, 4:])
    )
    q[2:-2, 2:-2] = two * p[2:-2, 2:-2] - q[2:-2, 2:-2] + courant_squared * laplacian


@njit(parallel=True)
def damp(p: ndarray, q: ndarray, sponge: ndarray) -> None:
    p *= sponge
    q *= sponge


@njit(parallel=True)
def seismic_wave(
    pressure: ndarray, previous: ndarray, velocity: ndarray, sponge: ndarray, dx: float, dt: float, steps: int
) -> ndarray:
    nx = pressure.shape[1]
    courant = velocity[2:-2, 2:-2] * np.float32(dt / dx)
    courant_squared = courant * courant
    record = np.empty((steps, nx), pressure.dtype)
    p, q = pressure, previous
    for step in range(steps):
        propagate(p, q, courant_squared)
        phase = (math.pi * 25 * (step * dt - 0.04)) ** 2
        q[4, nx // 2] += (1 - 2 * phase) * math.exp(-phase)
        damp(p, q, sponge)
        p, q = q, p
        record[step] = p[3]
    return record


PORTS = (jacobi, heat_3d, fdtd, gray_scott, shallow_water, cavity_flow, lattice_boltzmann, seismic_wave)

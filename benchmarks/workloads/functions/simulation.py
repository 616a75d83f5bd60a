"""Functions of simulation, and their arguments."""

from dataclasses import dataclass

import numpy as np

from .arguments import call_with, grid, odd, random_f32


def heat_step(u, alpha, dt, dx):
    """One explicit step of the heat equation, with the boundary held fixed."""
    r = alpha * dt / dx**2
    new = u.copy()
    new[1:-1, 1:-1] += r * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return new


def laplacian(z):
    return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z


def gray_scott(u, v, params, dt=1.0):
    """Advance a reaction and diffusion on a torus, in place."""
    uvv = u * v * v
    du = params["Du"] * laplacian(u) - uvv + params["feed"] * (1 - u)
    dv = params["Dv"] * laplacian(v) + uvv - (params["feed"] + params["kill"]) * v
    u += dt * du
    v += dt * dv
    return u, v


def fdtd_step(ez, hx, hy, eps_r, courant=0.5):
    """One Yee update of a TM wave, in place."""
    hx[:, :-1] -= courant * (ez[:, 1:] - ez[:, :-1])
    hy[:-1, :] += courant * (ez[1:, :] - ez[:-1, :])
    curl = (hy[1:, 1:] - hy[:-1, 1:]) - (hx[1:, 1:] - hx[1:, :-1])
    ez[1:, 1:] += courant / eps_r[1:, 1:] * curl
    ez[0, :] = ez[-1, :] = 0
    ez[:, 0] = ez[:, -1] = 0


def life_step(board):
    neighbours = sum(np.roll(board, (i, j), axis=(0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
    return ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(board.dtype)


@dataclass
class Particles:
    pos: np.ndarray
    vel: np.ndarray
    mass: np.ndarray


GRAVITY = np.array([0.0, 0.0, -9.81])


def advance_particles(p, dt, drag=0.02, restitution=0.8):
    speed = np.linalg.norm(p.vel, axis=1, keepdims=True)
    acc = GRAVITY - drag * speed * p.vel / p.mass[:, np.newaxis]
    vel = p.vel + acc * dt
    pos = p.pos + vel * dt
    below = pos[:, 2] < 0
    pos[below, 2] *= -1
    vel[below, 2] *= -restitution
    return Particles(pos, vel, p.mass)


# Arguments


def _chemicals(rng, n):
    params = {"Du": 0.16, "Dv": 0.08, "feed": 0.035, "kill": 0.065}
    return call_with(rng.uniform(0.5, 1, grid(n)), rng.uniform(0.1, 0.3, grid(n)), params)


def _fields(rng, n):
    ez, hx, hy = (random_f32(rng, -1, 1, grid(n)) for _ in range(3))
    return call_with(ez, hx, hy, random_f32(rng, 1, 12, grid(n)))


def _particles(rng, n):
    n = odd(n / 3)
    return call_with(
        Particles(rng.uniform(0, 2, (n, 3)), rng.normal(0, 5, (n, 3)), rng.uniform(0.1, 2, n)), 0.02
    )


CASES = [
    (heat_step, lambda rng, n: call_with(rng.uniform(280, 370, grid(n)), 1.1e-4, dt=0.2, dx=0.01)),
    (gray_scott, _chemicals),
    (fdtd_step, _fields),
    (life_step, lambda rng, n: call_with((rng.random(grid(n)) < 0.3).astype(np.uint8))),
    (advance_particles, _particles),
]

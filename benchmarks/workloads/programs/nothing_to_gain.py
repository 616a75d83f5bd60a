"""Programs with no whole-array arithmetic to speed up. They show what trying costs.

Python is too slow to walk past the cache in a second, so "large" means more work here, not more memory,
except for the Cholesky factor.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from .program import Program


def kepler_equation(mean_anomaly: ndarray, eccentricity: ndarray) -> ndarray:
    """Return the eccentric anomaly of each orbit, by Newton's method on one orbit at a time."""
    anomaly = np.empty(len(mean_anomaly))
    for i in range(len(mean_anomaly)):
        e = eccentricity[i]
        guess = mean_anomaly[i] if e < 0.6 else math.pi
        for _ in range(50):
            correction = (guess - e * math.sin(guess) - mean_anomaly[i]) / (1 - e * math.cos(guess))
            guess -= correction
            if abs(correction) < 1e-12:
                break
        else:
            raise RuntimeError(f"orbit {i} did not converge")
        anomaly[i] = guess
    return anomaly


def make_kepler_equation(rng: Generator, size: str) -> tuple:
    n = {"tiny": 100, "cache": 8000, "large": 200_000}[size]
    return rng.uniform(0, 2 * np.pi, n), rng.uniform(0, 0.9, n)


def cholesky_by_rows(matrix: ndarray) -> ndarray:
    """Return the upper Cholesky factor of a covariance matrix, one row at a time."""
    n = len(matrix)
    factor = np.zeros((n, n))
    for i in range(n):
        row = matrix[i, i:] - factor[:i, i] @ factor[:i, i:]
        if row[0] <= 0:
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        factor[i, i:] = row / math.sqrt(row[0])
    return factor


def make_cholesky_by_rows(rng: Generator, size: str) -> tuple:
    n = {"tiny": 16, "cache": 350, "large": 2200}[size]
    sites = rng.uniform(0, 10, n)
    return (np.exp(-np.abs(sites - sites[:, None])) + 0.1 * np.eye(n),)


def mirror_field(position: ndarray) -> ndarray:
    x, y, z = position
    return np.array([-0.01 * x * z, -0.01 * y * z, 1 + 0.01 * z**2])


def particle_orbit(position: ndarray, velocity: ndarray, dt: float, steps: int) -> ndarray:
    """Push one charged particle through a magnetic mirror by Boris's method, and return its track."""
    track = np.empty((steps, 3))
    for step in range(steps):
        rotation = 0.5 * dt * mirror_field(position)
        halfway = velocity + np.cross(velocity, rotation)
        velocity = velocity + np.cross(halfway, 2 * rotation / (1 + np.dot(rotation, rotation)))
        position = position + dt * velocity
        track[step] = position
    return track


def make_particle_orbit(rng: Generator, size: str) -> tuple:
    steps = {"tiny": 5, "cache": 400, "large": 10_000}[size]
    return rng.normal(0, 0.1, 3), np.array([1.0, 0.0, 0.4]) + rng.normal(0, 0.05, 3), 0.1, steps


@dataclass
class StationReport:
    station: str
    kelvin: float
    flag: str

    @classmethod
    def parse(cls, line: str) -> "StationReport":
        station, reading, flag = (field.strip() for field in line.split(","))
        degrees = float(reading[:-1])
        celsius = (degrees - 32) / 1.8 if reading.endswith("F") else degrees
        return cls(station.upper(), celsius + 273.15, flag)


def station_log(lines: list[str]) -> tuple[list[str], ndarray]:
    """Parse a weather log, and return the stations' names and the mean of each one's good readings."""
    readings = defaultdict(list)
    for line in lines:
        if line.startswith("#"):
            continue
        report = StationReport.parse(line)
        if report.flag == "ok":
            readings[report.station].append(report.kelvin)
    names = sorted(readings)
    return names, np.array([np.mean(readings[name]) for name in names])


def make_station_log(rng: Generator, size: str) -> tuple:
    n = {"tiny": 100, "cache": 8000, "large": 300_000}[size]
    stations = rng.integers(40, size=n).tolist()
    degrees = rng.uniform(0, 45, n).tolist()
    flags = rng.choice(["ok", "suspect"], n, p=[0.9, 0.1]).tolist()
    lines = [
        f"st{station:03d}, {reading:.1f}{'F' if station % 3 == 0 else 'C'}, {flag}"
        for station, reading, flag in zip(stations, degrees, flags, strict=True)
    ]
    return (["# station, temperature, flag", *lines],)


KIND = "nothing to gain"
PROGRAMS = (
    Program(kepler_equation, KIND, make_kepler_equation),
    Program(cholesky_by_rows, KIND, make_cholesky_by_rows),
    Program(particle_orbit, KIND, make_particle_orbit),
    Program(station_log, KIND, make_station_log),
)

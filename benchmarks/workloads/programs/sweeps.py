"""Programs that sweep along one axis, each step needing the one before it."""

import math
from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from .program import Program


def tridiagonal_solve(lower: ndarray, diagonal: ndarray, upper: ndarray, rhs: ndarray) -> ndarray:
    """Solve one tridiagonal system down each column, by the Thomas algorithm."""
    if not lower.shape == diagonal.shape == upper.shape == rhs.shape:
        raise ValueError("the diagonals and the right-hand side must have one shape")
    n = len(rhs)
    ratio = np.empty_like(rhs)
    x = np.empty_like(rhs)
    ratio[0] = upper[0] / diagonal[0]
    x[0] = rhs[0] / diagonal[0]
    for k in range(1, n):
        pivot = diagonal[k] - lower[k] * ratio[k - 1]
        ratio[k] = upper[k] / pivot
        x[k] = (rhs[k] - lower[k] * x[k - 1]) / pivot
    for k in range(n - 2, -1, -1):
        x[k] -= ratio[k] * x[k + 1]
    return x


def make_tridiagonal_solve(rng: Generator, size: str) -> tuple:
    shape = {"tiny": (8, 40), "cache": (640, 64), "large": (100, 300, 400)}[size]
    lower, upper = -rng.random(shape), -rng.random(shape)
    return lower, 1 - lower - upper, upper, rng.uniform(270, 300, shape)


def butterworth_low_pass(cutoff: float, rate: float) -> tuple[float, float, float, float, float]:
    """Return b0, b1, b2, a1 and a2 of a second-order section, by the bilinear transform."""
    if not 0 < cutoff < rate / 2:
        raise ValueError("the cutoff must lie below the Nyquist frequency")
    k = math.tan(math.pi * cutoff / rate)
    a0 = 1 + math.sqrt(2) * k + k**2
    b0 = k**2 / a0
    return b0, 2 * b0, b0, 2 * (k**2 - 1) / a0, (1 - math.sqrt(2) * k + k**2) / a0


def recursive_filter(traces: ndarray, cutoff: float, rate: float) -> ndarray:
    """Pass each row of a recording through a low-pass filter."""
    b0, b1, b2, a1, a2 = butterworth_low_pass(cutoff, rate)
    filtered = np.zeros_like(traces)
    filtered[:, :2] = traces[:, :2]
    for t in range(2, traces.shape[1]):
        filtered[:, t] = (
            b0 * traces[:, t] + b1 * traces[:, t - 1] + b2 * traces[:, t - 2]
            - a1 * filtered[:, t - 1] - a2 * filtered[:, t - 2]
        )  # fmt: skip
    return filtered


def make_recursive_filter(rng: Generator, size: str) -> tuple:
    shape = {"tiny": (24, 12), "cache": (96, 1500), "large": (3000, 5000)}[size]
    return rng.standard_normal(shape, dtype=np.float32), 40.0, 500.0


@dataclass(frozen=True)
class HestonMarket:
    spot: float = 100.0
    rate: float = 0.03
    variance: float = 0.04
    reversion: float = 2.0
    vol_of_vol: float = 0.3
    correlation: float = -0.7


def price_paths(
    market: HestonMarket, shocks: ndarray, strike: float, maturity: float
) -> tuple[float, float, ndarray]:
    """Price an Asian call by Monte Carlo, and return the price, its standard error and the paths."""
    _, steps, paths = shocks.shape
    dt = maturity / steps
    prices = np.empty((steps + 1, paths))
    prices[0] = market.spot
    variance = np.full(paths, market.variance)
    for t in range(steps):
        z_price = shocks[0, t]
        z_variance = market.correlation * z_price + np.sqrt(1 - market.correlation**2) * shocks[1, t]
        positive = np.maximum(variance, 0)
        deviation = np.sqrt(positive * dt)
        prices[t + 1] = prices[t] * np.exp((market.rate - 0.5 * positive) * dt + deviation * z_price)
        variance += market.reversion * (market.variance - positive) * dt
        variance += market.vol_of_vol * deviation * z_variance
    payoff = np.exp(-market.rate * maturity) * np.maximum(prices[1:].mean(axis=0) - strike, 0)
    return payoff.mean(), payoff.std() / np.sqrt(paths), prices


def make_price_paths(rng: Generator, size: str) -> tuple:
    steps, paths = {"tiny": (6, 40), "cache": (252, 320), "large": (126, 200_000)}[size]
    return HestonMarket(), rng.standard_normal((2, steps, paths)), 100.0, 1.0


def shortest_paths(distance: ndarray, hubs: int) -> None:
    """Shorten each route by changing at the first `hubs` nodes; with all nodes, this is Floyd-Warshall."""
    assert distance.shape[0] == distance.shape[1] >= hubs
    for k in range(hubs):
        distance[:] = np.minimum(distance, np.add.outer(distance[:, k], distance[k, :]))


def make_shortest_paths(rng: Generator, size: str) -> tuple:
    n, hubs = {"tiny": (18, 5), "cache": (200, 200), "large": (3000, 10)}[size]
    distance = rng.uniform(1, 100, (n, n))
    np.fill_diagonal(distance, 0)
    return distance, hubs


MELT_FACTOR = 3.0  # mm a day for each degree above freezing
RECESSION = 0.05  # the share of the groundwater that drains in a day


def catchment_runoff(
    precipitation: ndarray, temperature: ndarray, evaporation: ndarray, capacity: ndarray
) -> tuple[ndarray, ndarray]:
    """Route daily weather through stores of snow, soil and groundwater, and return runoff and soil water."""
    snow = np.zeros_like(capacity)
    soil = 0.5 * capacity
    groundwater = np.zeros_like(capacity)
    runoff = []
    for water, degrees, demand in zip(precipitation, temperature, evaporation, strict=True):
        snowfall = np.where(degrees < 0, water, 0.0)
        melt = np.minimum(snow, MELT_FACTOR * np.maximum(degrees, 0))
        snow = snow + snowfall - melt
        inflow = water - snowfall + melt
        wetness = soil / capacity
        recharge = inflow * wetness**2
        soil = soil + inflow - recharge - demand * np.clip(wetness / 0.7, 0, 1)
        overflow = np.maximum(soil - capacity, 0)
        soil -= overflow
        baseflow = RECESSION * groundwater
        groundwater += recharge - baseflow
        runoff.append(overflow + baseflow)
    return np.array(runoff), soil


def make_catchment_runoff(rng: Generator, size: str) -> tuple:
    days, cells = {"tiny": (6, 50), "cache": (365, 150), "large": (365, 50_000)}[size]
    season = -np.cos(2 * np.pi * np.arange(days) / days)[:, None]
    temperature = 6 + 12 * season + rng.normal(0, 4, (days, cells))
    precipitation = np.maximum(rng.normal(0, 8, (days, cells)), 0)
    return precipitation, temperature, 0.15 * np.maximum(temperature, 0), rng.uniform(80, 300, cells)


KIND = "sweeps along an axis"
PROGRAMS = (
    Program(tridiagonal_solve, KIND, make_tridiagonal_solve),
    Program(recursive_filter, KIND, make_recursive_filter),
    Program(price_paths, KIND, make_price_paths),
    Program(shortest_paths, KIND, make_shortest_paths),
    Program(catchment_runoff, KIND, make_catchment_runoff),
)

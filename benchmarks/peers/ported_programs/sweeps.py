"""Numba ports of the programs that sweep along one axis."""

import numpy as np
from numba import njit, prange
from numpy import ndarray

from ...workloads.programs.sweeps import MELT_FACTOR, RECESSION, HestonMarket, butterworth_low_pass


@njit(parallel=True)
def thomas(lower: ndarray, diagonal: ndarray, upper: ndarray, rhs: ndarray) -> ndarray:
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
        x[k] = x[k] - ratio[k] * x[k + 1]
    return x


def tridiagonal_solve(lower: ndarray, diagonal: ndarray, upper: ndarray, rhs: ndarray) -> ndarray:
    if not lower.shape == diagonal.shape == upper.shape == rhs.shape:
        raise ValueError("the diagonals and the right-hand side must have one shape")
    columns = (array.reshape(len(rhs), -1) for array in (lower, diagonal, upper, rhs))
    return thomas(*columns).reshape(rhs.shape)


@njit(parallel=True)
def filter_rows(traces: ndarray, coefficients: ndarray) -> ndarray:
    b0, b1, b2, a1, a2 = coefficients
    filtered = np.empty_like(traces)
    for row in prange(len(traces)):
        filtered[row, 0], filtered[row, 1] = traces[row, 0], traces[row, 1]
        for t in range(2, traces.shape[1]):
            forward = b0 * traces[row, t] + b1 * traces[row, t - 1] + b2 * traces[row, t - 2]
            filtered[row, t] = forward - a1 * filtered[row, t - 1] - a2 * filtered[row, t - 2]
    return filtered


def recursive_filter(traces: ndarray, cutoff: float, rate: float) -> ndarray:
    return filter_rows(traces, np.array(butterworth_low_pass(cutoff, rate), traces.dtype))


@njit(parallel=True)
def heston_paths(
    shocks: ndarray,
    strike: float,
    maturity: float,
    spot: float,
    rate: float,
    mean_variance: float,
    reversion: float,
    vol_of_vol: float,
    correlation: float,
) -> tuple[float, float, ndarray]:
    _, steps, paths = shocks.shape
    dt = maturity / steps
    independence = np.sqrt(1 - correlation**2)
    prices = np.empty((steps + 1, paths))
    prices[0] = spot
    variance = np.full(paths, mean_variance)
    total = np.zeros(paths)
    for t in range(steps):
        for path in prange(paths):
            z_price = shocks[0, t, path]
            z_variance = correlation * z_price + independence * shocks[1, t, path]
            positive = max(variance[path], 0.0)
            deviation = np.sqrt(positive * dt)
            price = prices[t, path] * np.exp((rate - 0.5 * positive) * dt + deviation * z_price)
            prices[t + 1, path] = price
            total[path] += price
            variance[path] += (
                reversion * (mean_variance - positive) * dt + vol_of_vol * deviation * z_variance
            )
    payoff = np.exp(-rate * maturity) * np.maximum(total / steps - strike, 0)
    return payoff.mean(), payoff.std() / np.sqrt(paths), prices


def price_paths(
    market: HestonMarket, shocks: ndarray, strike: float, maturity: float
) -> tuple[float, float, ndarray]:
    volatility = market.variance, market.reversion, market.vol_of_vol, market.correlation
    return heston_paths(shocks, strike, maturity, market.spot, market.rate, *volatility)


@njit(parallel=True)
def shortest_paths(distance: ndarray, hubs: int) -> None:
    n = len(distance)
    for k in range(hubs):
        from_hub = distance[k].copy()
        for i in prange(n):
            to_hub = distance[i, k]
            for j in range(n):
                distance[i, j] = min(distance[i, j], to_hub + from_hub[j])


@njit(parallel=True)
def catchment_runoff(
    precipitation: ndarray, temperature: ndarray, evaporation: ndarray, capacity: ndarray
) -> tuple[ndarray, ndarray]:
    days, cells = precipitation.shape
    snow = np.zeros(cells)
    soil = 0.5 * capacity
    groundwater = np.zeros(cells)
    runoff = np.empty((days, cells))
    for day in range(days):
        for cell in prange(cells):
            water, degrees = precipitation[day, cell], temperature[day, cell]
            snowfall = water if degrees < 0 else 0.0
            melt = min(snow[cell], MELT_FACTOR * max(degrees, 0.0))
            snow[cell] += snowfall - melt
            inflow = water - snowfall + melt
            wetness = soil[cell] / capacity[cell]
            recharge = inflow * wetness**2
            stored = (
                soil[cell] + inflow - recharge - evaporation[day, cell] * min(max(wetness / 0.7, 0.0), 1.0)
            )
            overflow = max(stored - capacity[cell], 0.0)
            soil[cell] = stored - overflow
            baseflow = RECESSION * groundwater[cell]
            groundwater[cell] += recharge - baseflow
            runoff[day, cell] = overflow + baseflow
    return runoff, soil


PORTS = (tridiagonal_solve, recursive_filter, price_paths, shortest_paths, catchment_runoff)

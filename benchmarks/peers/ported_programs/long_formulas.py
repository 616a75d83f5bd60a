"""Numba ports of the programs that are one long formula."""

import math

import numpy as np
from numba import njit, prange, vectorize
from numpy import ndarray

from ...workloads.programs import long_formulas as original
from ...workloads.programs.long_formulas import FREEZING_POINT, GRASS_ALBEDO, STEFAN_BOLTZMANN

# These helpers compile unchanged, and the ports call them on scalars.
seawater_density = njit(error_model="numpy")(original.seawater_density)
lapse_rate = njit(error_model="numpy")(original.lapse_rate)


@njit(parallel=True)
def seawater_properties(
    salinity: ndarray, temperature: ndarray, pressure: ndarray, reference: float
) -> tuple[ndarray, ndarray, ndarray]:
    density, theta, anomaly = np.empty_like(salinity), np.empty_like(salinity), np.empty_like(salinity)
    for i in prange(len(salinity)):
        s, t, p = salinity[i], temperature[i], pressure[i]
        dp = reference - p
        k1 = dp * lapse_rate(s, t, p)
        k2 = dp * lapse_rate(s, t + k1 / 2, p + dp / 2)
        k3 = dp * lapse_rate(s, t + k2 / 2, p + dp / 2)
        k4 = dp * lapse_rate(s, t + k3, reference)
        density[i] = seawater_density(s, t, p)
        theta[i] = t + (k1 + 2 * k2 + 2 * k3 + k4) / 6
        anomaly[i] = seawater_density(s, theta[i], reference) - 1000
    return density, theta, anomaly


def equation_of_state(
    salinity: ndarray, temperature: ndarray, pressure: ndarray, reference: float
) -> tuple[ndarray, ...]:
    if np.any(salinity < 0):
        raise ValueError("salinity cannot be negative")
    results = seawater_properties(salinity.ravel(), temperature.ravel(), pressure.ravel(), reference)
    return tuple(result.reshape(salinity.shape) for result in results)


saturation_pressure = njit(error_model="numpy")(original.saturation_pressure)


@njit(parallel=True)
def penman_monteith(
    t_min: ndarray,
    t_max: ndarray,
    humidity: ndarray,
    wind: ndarray,
    sunshine: ndarray,
    elevation: ndarray,
    incoming: ndarray,
) -> ndarray:
    days, ny, nx = t_min.shape
    psychrometric = 0.665e-3 * 101.3 * ((293 - 0.0065 * elevation) / 293) ** 5.26
    result = np.empty_like(t_min)
    for day in prange(days):
        for y in range(ny):
            for x in range(nx):
                low, high, speed = t_min[day, y, x], t_max[day, y, x], wind[day, y, x]
                t_mean = (low + high) / 2
                slope = 4098 * saturation_pressure(t_mean) / (t_mean + 237.3) ** 2
                saturated = (saturation_pressure(low) + saturation_pressure(high)) / 2
                vapour = humidity[day, y, x] / 100 * saturated

                solar = (0.25 + 0.5 * sunshine[day, y, x]) * incoming[day, y]
                clear_sky = (0.75 + 2e-5 * elevation[y, x]) * incoming[day, y]
                emitted = STEFAN_BOLTZMANN * ((high + FREEZING_POINT) ** 4 + (low + FREEZING_POINT) ** 4) / 2
                cloudiness = 1.35 * min(solar / clear_sky, 1.0) - 0.35
                net = (1 - GRASS_ALBEDO) * solar - emitted * (0.34 - 0.14 * np.sqrt(vapour)) * cloudiness

                aerodynamic = psychrometric[y, x] * 900 / (t_mean + 273) * speed * (saturated - vapour)
                resistance = slope + psychrometric[y, x] * (1 + 0.34 * speed)
                result[day, y, x] = max((0.408 * slope * net + aerodynamic) / resistance, 0.0)
    return result


def evapotranspiration(
    t_min: ndarray,
    t_max: ndarray,
    humidity: ndarray,
    wind: ndarray,
    sunshine: ndarray,
    elevation: ndarray,
    latitude: ndarray,
    day: ndarray,
) -> ndarray:
    incoming = original.radiation_above_atmosphere(latitude[None, :], day[:, None])
    return penman_monteith(t_min, t_max, humidity, wind, sunshine, elevation, incoming)


@vectorize
def ndtr(x: float) -> float:
    return 0.5 * math.erfc(-x / math.sqrt(2))


@njit(parallel=True)
def black_scholes(
    spot: ndarray, strike: ndarray, maturity: ndarray, volatility: ndarray, is_call: ndarray, rate: float
) -> tuple[ndarray, ...]:
    sign = 2.0 * is_call - 1.0
    spread = volatility * np.sqrt(maturity)
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * maturity) / spread
    d2 = d1 - spread
    bell = np.exp(-(d1**2) / 2) / math.sqrt(2 * math.pi)
    delta = sign * ndtr(sign * d1)
    bond = sign * strike * np.exp(-rate * maturity) * ndtr(sign * d2)
    vega = spot * bell * np.sqrt(maturity)
    price = spot * delta - bond
    gamma = bell / (spot * spread)
    theta = -spot * bell * volatility / (2 * np.sqrt(maturity)) - rate * bond
    return (
        price,
        delta,
        gamma,
        vega,
        theta,
        maturity * bond,
        -bell * d2 / volatility,
        vega * d1 * d2 / volatility,
    )


def option_greeks(
    spot: ndarray, strike: ndarray, maturity: ndarray, volatility: ndarray, is_call: ndarray, rate: float
) -> dict[str, ndarray]:
    if (maturity <= 0).any() or (volatility <= 0).any():
        raise ValueError("maturity and volatility must be positive")
    names = "price delta gamma vega theta rho vanna volga".split()
    return dict(zip(names, black_scholes(spot, strike, maturity, volatility, is_call, rate), strict=True))


PORTS = (equation_of_state, evapotranspiration, option_greeks)

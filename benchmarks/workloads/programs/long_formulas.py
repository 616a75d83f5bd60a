"""Programs that are one long formula, applied to every element."""

import numpy as np
from numpy import ndarray
from numpy.random import Generator
from scipy.special import ndtr

from .program import Program

# The international equation of state of seawater of 1980. The density at the surface:
A0, A1, A2, A3, A4, A5 = 999.842594, 6.793952e-2, -9.095290e-3, 1.001685e-4, -1.120083e-6, 6.536332e-9
B0, B1, B2, B3, B4 = 8.24493e-1, -4.0899e-3, 7.6438e-5, -8.2467e-7, 5.3875e-9
C0, C1, C2 = -5.72466e-3, 1.0227e-4, -1.6546e-6
D0 = 4.8314e-4
# The secant bulk modulus, in bars:
E0, E1, E2, E3, E4 = 19652.21, 148.4206, -2.327105, 1.360477e-2, -5.155288e-5
F0, F1, F2, F3 = 54.6746, -0.603459, 1.09987e-2, -6.1670e-5
G0, G1, G2 = 7.944e-2, 1.6483e-2, -5.3009e-4
H0, H1, H2, H3 = 3.239908, 1.43713e-3, 1.16092e-4, -5.77905e-7
I0, I1, I2 = 2.2838e-3, -1.0981e-5, -1.6078e-6
J0 = 1.91075e-4
K0, K1, K2 = 8.50935e-5, -6.12293e-6, 5.2787e-8
M0, M1, M2 = -9.9348e-7, 2.0816e-8, 9.1697e-10
# The adiabatic lapse rate, in degrees a decibar:
P0, P1, P2, P3 = 3.5803e-5, 8.5258e-6, -6.836e-8, 6.6228e-10
Q0, Q1 = 1.8932e-6, -4.2393e-8
R0, R1, R2, R3 = 1.8741e-8, -6.7795e-10, 8.733e-12, -5.4481e-14
S0, S1 = -1.1351e-10, 2.7759e-12
T0, T1, T2 = -4.6206e-13, 1.8676e-14, -2.1687e-16


def seawater_density(s: ndarray, t: ndarray, decibars: ndarray | float) -> ndarray:
    p = decibars / 10
    s15 = s * np.sqrt(s)
    pure_water = A0 + (A1 + (A2 + (A3 + (A4 + A5 * t) * t) * t) * t) * t
    surface = (
        pure_water
        + (B0 + (B1 + (B2 + (B3 + B4 * t) * t) * t) * t) * s
        + (C0 + (C1 + C2 * t) * t) * s15
        + D0 * s**2
    )
    surface_modulus = (
        E0
        + (E1 + (E2 + (E3 + E4 * t) * t) * t) * t
        + (F0 + (F1 + (F2 + F3 * t) * t) * t) * s
        + (G0 + (G1 + G2 * t) * t) * s15
    )
    linear = H0 + (H1 + (H2 + H3 * t) * t) * t + (I0 + (I1 + I2 * t) * t) * s + J0 * s15
    quadratic = K0 + (K1 + K2 * t) * t + (M0 + (M1 + M2 * t) * t) * s
    modulus = surface_modulus + (linear + quadratic * p) * p
    return surface / (1 - p / modulus)


def lapse_rate(s: ndarray, t: ndarray, p: ndarray | float) -> ndarray:
    excess = s - 35
    return (
        P0
        + (P1 + (P2 + P3 * t) * t) * t
        + (Q0 + Q1 * t) * excess
        + (R0 + (R1 + (R2 + R3 * t) * t) * t + (S0 + S1 * t) * excess) * p
        + (T0 + (T1 + T2 * t) * t) * p**2
    )


def potential_temperature(s: ndarray, t: ndarray, p: ndarray, reference: float) -> ndarray:
    """Move a parcel to the reference pressure adiabatically, in one Runge-Kutta step."""
    dp = reference - p
    k1 = dp * lapse_rate(s, t, p)
    k2 = dp * lapse_rate(s, t + k1 / 2, p + dp / 2)
    k3 = dp * lapse_rate(s, t + k2 / 2, p + dp / 2)
    k4 = dp * lapse_rate(s, t + k3, reference)
    return t + (k1 + 2 * k2 + 2 * k3 + k4) / 6


def equation_of_state(
    salinity: ndarray, temperature: ndarray, pressure: ndarray, reference: float
) -> tuple[ndarray, ndarray, ndarray]:
    """Return the density of seawater, its potential temperature and its potential density anomaly."""
    if np.any(salinity < 0):
        raise ValueError("salinity cannot be negative")
    density = seawater_density(salinity, temperature, pressure)
    theta = potential_temperature(salinity, temperature, pressure, reference)
    return density, theta, seawater_density(salinity, theta, reference) - 1000


def make_equation_of_state(rng: Generator, size: str) -> tuple:
    shape = {"tiny": (5, 6, 10), "cache": (20, 30, 40), "large": (50, 180, 240)}[size]
    return rng.uniform(32, 38, shape), rng.uniform(1, 30, shape), rng.uniform(0, 5000, shape), 2000.0


SOLAR_CONSTANT = 0.0820  # MJ a square metre a minute
STEFAN_BOLTZMANN = 4.903e-9  # MJ a square metre a day, for each kelvin to the fourth
GRASS_ALBEDO = 0.23
FREEZING_POINT = 273.16


def saturation_pressure(celsius: ndarray) -> ndarray:
    return 0.6108 * np.exp(17.27 * celsius / (celsius + 237.3))


def radiation_above_atmosphere(latitude: ndarray, day: ndarray) -> ndarray:
    phi = np.radians(latitude)
    season = 2 * np.pi * day / 365
    declination = 0.409 * np.sin(season - 1.39)
    sunset = np.arccos(np.clip(-np.tan(phi) * np.tan(declination), -1, 1))
    height = sunset * np.sin(phi) * np.sin(declination) + np.cos(phi) * np.cos(declination) * np.sin(sunset)
    return 24 * 60 / np.pi * SOLAR_CONSTANT * (1 + 0.033 * np.cos(season)) * height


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
    """Return the Penman-Monteith evapotranspiration of grass in mm, by day, latitude and longitude."""
    t_mean = (t_min + t_max) / 2
    air_pressure = 101.3 * ((293 - 0.0065 * elevation) / 293) ** 5.26
    psychrometric = 0.665e-3 * air_pressure
    slope = 4098 * saturation_pressure(t_mean) / (t_mean + 237.3) ** 2
    saturated = (saturation_pressure(t_min) + saturation_pressure(t_max)) / 2
    vapour = humidity / 100 * saturated

    incoming = radiation_above_atmosphere(latitude[None, :, None], day[:, None, None])
    solar = (0.25 + 0.5 * sunshine) * incoming
    clear_sky = (0.75 + 2e-5 * elevation) * incoming
    emitted = STEFAN_BOLTZMANN * ((t_max + FREEZING_POINT) ** 4 + (t_min + FREEZING_POINT) ** 4) / 2
    cloudiness = 1.35 * np.minimum(solar / clear_sky, 1) - 0.35
    net_radiation = (1 - GRASS_ALBEDO) * solar - emitted * (0.34 - 0.14 * np.sqrt(vapour)) * cloudiness

    radiative = 0.408 * slope * net_radiation
    aerodynamic = psychrometric * 900 / (t_mean + 273) * wind * (saturated - vapour)
    return np.maximum((radiative + aerodynamic) / (slope + psychrometric * (1 + 0.34 * wind)), 0)


def make_evapotranspiration(rng: Generator, size: str) -> tuple:
    shape = {"tiny": (4, 8, 10), "cache": (12, 45, 72), "large": (73, 240, 360)}[size]

    def uniform(low: float, high: float) -> ndarray:
        return low + (high - low) * rng.random(shape, dtype=np.float32)

    t_min = uniform(0, 20)
    weather = t_min, t_min + uniform(3, 15), uniform(20, 95), uniform(0.5, 8), uniform(0, 1)
    elevation = rng.uniform(0, 3000, shape[1:]).astype(np.float32)
    latitude = np.linspace(-60, 60, shape[1], dtype=np.float32)
    return *weather, elevation, latitude, np.linspace(1, 365, shape[0], dtype=np.float32)


def option_greeks(
    spot: ndarray, strike: ndarray, maturity: ndarray, volatility: ndarray, is_call: ndarray, rate: float
) -> dict[str, ndarray]:
    """Return the Black-Scholes price of each European option, and its sensitivities."""
    if (maturity <= 0).any() or (volatility <= 0).any():
        raise ValueError("maturity and volatility must be positive")
    sign = np.where(is_call, 1.0, -1.0)
    spread = volatility * np.sqrt(maturity)
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * maturity) / spread
    d2 = d1 - spread
    bell = np.exp(-(d1**2) / 2) / np.sqrt(2 * np.pi)
    delta = sign * ndtr(sign * d1)
    bond = sign * strike * np.exp(-rate * maturity) * ndtr(sign * d2)
    vega = spot * bell * np.sqrt(maturity)
    return {
        "price": spot * delta - bond,
        "delta": delta,
        "gamma": bell / (spot * spread),
        "vega": vega,
        "theta": -spot * bell * volatility / (2 * np.sqrt(maturity)) - rate * bond,
        "rho": maturity * bond,
        "vanna": -bell * d2 / volatility,
        "volga": vega * d1 * d2 / volatility,
    }


def make_option_greeks(rng: Generator, size: str) -> tuple:
    n = {"tiny": 300, "cache": 18_000, "large": 2_500_000}[size]
    spot, strike = rng.uniform(80, 120, n), rng.uniform(80, 120, n)
    return spot, strike, rng.uniform(0.25, 3, n), rng.uniform(0.15, 0.6, n), rng.random(n) < 0.5, 0.03


KIND = "long formulas"
PROGRAMS = (
    Program(equation_of_state, KIND, make_equation_of_state),
    Program(evapotranspiration, KIND, make_evapotranspiration),
    Program(option_greeks, KIND, make_option_greeks),
)

"""Functions of meteorology, and their arguments."""

from typing import NamedTuple

import numpy as np

from .arguments import call_with, grid, random_f32

MAGNUS_B, MAGNUS_C = 17.625, 243.04


def dew_point(temp_c, humidity):
    """The Magnus formula. Humidity is in percent."""
    gamma = np.log(humidity / 100.0) + MAGNUS_B * temp_c / (MAGNUS_C + temp_c)
    return MAGNUS_C * gamma / (MAGNUS_B - gamma)


class Wind(NamedTuple):
    speed: np.ndarray
    direction: np.ndarray


def wind_from_components(u, v, calm=0.5):
    speed = np.hypot(u, v)
    direction = np.mod(270.0 - np.degrees(np.arctan2(v, u)), 360.0)
    direction[speed < calm] = 0.0
    return Wind(speed=speed, direction=direction)


def area_mean(field, lat):
    """The mean of each (lat, lon) map, weighted by area, over the cells that have data."""
    weights = np.cos(np.deg2rad(lat))[None, :, None]
    total = np.nansum(field * weights, axis=(1, 2))
    return total / np.sum(weights * ~np.isnan(field), axis=(1, 2))


# Arguments


def _sea_temperatures(rng, n):
    shape = grid(n / 7)
    field = random_f32(rng, 271, 304, (7, *shape))
    field[:, rng.random(shape) < 0.3] = np.nan  # Land.
    return call_with(field, np.linspace(-88, 88, shape[0]))


CASES = [
    (
        dew_point,
        lambda rng, n: call_with(random_f32(rng, -10, 40, grid(n)), random_f32(rng, 15, 100, grid(n))),
    ),
    (wind_from_components, lambda rng, n: call_with(*rng.normal(2, 6, (2, *grid(n))))),
    (area_mean, _sea_temperatures),
]

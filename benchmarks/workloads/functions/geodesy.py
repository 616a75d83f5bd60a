"""Functions of geodesy, and their arguments."""

import math

import numpy as np

from .arguments import call_with, grid, odd

EARTH_RADIUS_KM = 6371.0088
WGS84_A = 6378137.0
WGS84_F = 1 / 298.257223563
WGS84_E2 = WGS84_F * (2 - WGS84_F)


def haversine(lat1, lon1, lat2, lon2, radius=EARTH_RADIUS_KM):
    """Great-circle distance between points given in degrees."""
    lat1, lon1, lat2, lon2 = map(np.radians, (lat1, lon1, lat2, lon2))
    dlat = lat2 - lat1
    dlon = lon2 - lon1
    a = np.sin(dlat / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin(dlon / 2) ** 2
    return 2 * radius * np.arcsin(np.sqrt(a))


def geodetic_to_ecef(lat, lon, alt=0.0, deg=True):
    lat = np.asarray(lat, dtype=float)
    lon = np.asarray(lon, dtype=float)
    if deg:
        lat, lon = np.deg2rad(lat), np.deg2rad(lon)
    n = WGS84_A / np.sqrt(1 - WGS84_E2 * np.sin(lat) ** 2)
    x = (n + alt) * np.cos(lat) * np.cos(lon)
    y = (n + alt) * np.cos(lat) * np.sin(lon)
    z = (n * (1 - WGS84_E2) + alt) * np.sin(lat)
    return np.stack([x, y, z], axis=-1)


def hillshade(dem, cellsize=30.0, azimuth=315.0, altitude=45.0):
    dy, dx = np.gradient(dem, cellsize)
    slope = np.pi / 2 - np.arctan(np.hypot(dx, dy))
    aspect = np.arctan2(-dx, dy)
    az = math.radians(360.0 - azimuth)
    alt = math.radians(altitude)
    shaded = math.sin(alt) * np.sin(slope) + math.cos(alt) * np.cos(slope) * np.cos(az - np.pi / 2 - aspect)
    return 255 * (shaded + 1) / 2


def ndvi(red, nir, nodata=0):
    """Vegetation index from raw reflectance counts; NaN where either band is missing."""
    valid = (red != nodata) & (nir != nodata)
    red = red.astype(np.float32)
    nir = nir.astype(np.float32)
    with np.errstate(divide="ignore", invalid="ignore"):
        index = (nir - red) / (nir + red)
    return np.where(valid, index, np.nan)


# Arguments


def _trips(rng, n):
    lat1, lat2 = rng.uniform(-60, 70, (2, odd(n)))
    lon1, lon2 = rng.uniform(-75, 75, (2, odd(n)))  # No antipodes, where arcsin is steep.
    return call_with(lat1, lon1, lat2, lon2)


def _fixes(rng, n):
    n = odd(n)
    return call_with(rng.uniform(-85, 85, n), rng.uniform(-180, 180, n), alt=rng.uniform(0, 4000, n))


def _terrain(rng, n):
    y, x = np.indices(grid(n))
    dem = 800 + 150 * np.sin(x / 17) * np.cos(y / 23) + rng.normal(0, 2, x.shape)
    return call_with(dem, azimuth=300.0)


def _bands(rng, n):
    shape = grid(n)
    red, nir = rng.integers(200, 3000, shape, np.uint16), rng.integers(500, 6000, shape, np.uint16)
    red[:, : shape[1] // 20] = nir[:, : shape[1] // 25] = 0  # Beyond the edge of the swath.
    return call_with(red, nir)


CASES = [
    (haversine, _trips),
    (geodetic_to_ecef, _fixes),
    (hillshade, _terrain),
    (ndvi, _bands),
]

"""Functions of astronomy, and their arguments."""

import numpy as np

from .arguments import call_with, grid, odd

PLANCK, LIGHT, BOLTZMANN = 6.62607015e-34, 2.99792458e8, 1.380649e-23


def planck(wavelength_nm, temperature):
    """Spectral radiance, with a row for each temperature."""
    wavelength = np.atleast_1d(wavelength_nm) * 1e-9
    temperature = np.atleast_1d(temperature)[:, None]
    x = PLANCK * LIGHT / (wavelength * BOLTZMANN * temperature)
    return 2 * PLANCK * LIGHT**2 / wavelength**5 / np.expm1(x)


def true_anomaly(mean_anomaly, e, iterations=5):
    """Kepler's equation, by Newton's method."""
    E = mean_anomaly + e * np.sin(mean_anomaly)
    for _ in range(iterations):
        E -= (E - e * np.sin(E) - mean_anomaly) / (1 - e * np.cos(E))
    return 2 * np.arctan2(np.sqrt(1 + e) * np.sin(E / 2), np.sqrt(1 - e) * np.cos(E / 2))


def aperture_photometry(image, x0, y0, radius, annulus=(1.5, 2.5), zero_point=25.0):
    ny, nx = image.shape
    yy, xx = np.ogrid[:ny, :nx]
    r2 = (xx - x0) ** 2 + (yy - y0) ** 2
    inner, outer = (radius * factor for factor in annulus)
    sky = image[(r2 >= inner**2) & (r2 < outer**2)].mean()
    flux = np.sum(image[r2 <= radius**2] - sky)
    return flux, zero_point - 2.5 * np.log10(flux)


# Arguments


def _spectra(rng, n):
    stars, wavelengths = grid(n)
    return call_with(np.linspace(300, 2500, wavelengths), rng.uniform(2500, 12000, stars))


def _star(rng, n):
    y, x = np.indices(shape := grid(n))
    x0, y0, radius = shape[1] * 0.47, shape[0] * 0.52, shape[0] / 6.3
    star = 4000 * np.exp(-4 * ((x - x0) ** 2 + (y - y0) ** 2) / radius**2)
    return call_with(rng.poisson(120 + star).astype(np.float64), x0, y0, radius)


CASES = [
    (planck, _spectra),
    (true_anomaly, lambda rng, n: call_with(rng.uniform(0.05, 6.2, odd(n)), rng.uniform(0, 0.6, odd(n)))),
    (aperture_photometry, _star),
]

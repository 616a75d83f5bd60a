"""Functions of calibration, and their arguments."""

from dataclasses import dataclass

import numpy as np

from .arguments import call_with, grid, odd, random_f32


def calibrate_frame(raw, dark, flat, gain=1.0, saturation=65000):
    """Counts to electrons. Saturated pixels become NaN."""
    frame = raw.astype(np.float32)
    frame -= dark
    frame /= flat
    frame *= gain
    frame[raw >= saturation] = np.nan
    return frame


@dataclass(frozen=True)
class Thermistor:
    a: float = 1.129148e-3
    b: float = 2.34125e-4
    c: float = 8.76741e-8
    series_ohms: float = 10_000.0
    bits: int = 12

    def resistance(self, counts):
        full_scale = 2**self.bits - 1
        return self.series_ohms * counts / (full_scale - counts)

    def temperature(self, counts, celsius=True):
        """The Steinhart-Hart equation."""
        ln_r = np.log(self.resistance(np.asarray(counts, dtype=np.float64)))
        kelvin = 1.0 / (self.a + self.b * ln_r + self.c * ln_r**3)
        return kelvin - 273.15 if celsius else kelvin


def hit_energy(adc, channel, pedestals, gains, nonlinearity=(2e-9, -1.5e-5, 1.0), threshold=5.0):
    signal = adc - pedestals[channel]
    energy = gains[channel] * signal * np.polyval(nonlinearity, signal)
    energy[signal < threshold] = 0.0
    return energy


# Arguments


def _exposure(rng, n):
    shape = grid(n)
    raw = rng.integers(1500, 40000, shape, np.uint16)
    raw[rng.random(shape, np.float32) < 0.001] = 65535
    return call_with(raw, random_f32(rng, 950, 1050, shape), random_f32(rng, 0.85, 1.1, shape), gain=1.4)


def _hits(rng, n):
    adc, channel = rng.integers(150, 4096, odd(n), np.int16), rng.integers(0, 384, odd(n))
    return call_with(adc, channel, rng.normal(200, 8, 384), rng.normal(0.05, 0.002, 384))


CASES = [
    (calibrate_frame, _exposure),
    (Thermistor().temperature, lambda rng, n: call_with(rng.integers(400, 2900, odd(n), np.uint16))),
    (hit_energy, _hits),
]

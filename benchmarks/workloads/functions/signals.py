"""Functions of signal processing, and their arguments."""

import math

import numpy as np

from .arguments import call_with, grid, odd, random_f32


def mu_law_encode(audio, mu=255, preemphasis=0.97):
    if preemphasis:
        audio = np.append(audio[0], audio[1:] - preemphasis * audio[:-1])
    audio = np.clip(audio, -1.0, 1.0)
    return np.sign(audio) * np.log1p(mu * np.abs(audio)) / math.log1p(mu)


def power_to_db(spectrum, amin=1e-10, top_db=80.0):
    power = spectrum.real**2 + spectrum.imag**2
    db = 10.0 * np.log10(np.maximum(power, amin))
    db -= db.max()
    if top_db is not None:
        np.maximum(db, -top_db, out=db)
    return db


def frame_features(signal, frame_length=160):
    """The windowed RMS and the rate of zero crossings of each whole frame."""
    count = len(signal) // frame_length
    frames = signal[: count * frame_length].reshape(count, frame_length)
    rms = np.sqrt(np.mean(np.square(frames * np.hanning(frame_length)), axis=1))
    crossings = np.signbit(frames[:, 1:]) != np.signbit(frames[:, :-1])
    return rms, crossings.mean(axis=1)


# Arguments


def _spectrogram(rng, n):
    real, imag = rng.normal(0, 1, (2, *grid(n))) * np.geomspace(10, 1e-3, grid(n)[1])
    return call_with((real + 1j * imag).astype(np.complex64))


CASES = [
    (mu_law_encode, lambda rng, n: call_with(random_f32(rng, -0.6, 0.6, odd(n)))),
    (power_to_db, _spectrogram),
    (frame_features, lambda rng, n: call_with(random_f32(rng, -0.5, 0.5, odd(n)))),
]

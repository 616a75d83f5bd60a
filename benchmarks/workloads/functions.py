"""Forty functions in NumPy as its users write it, with no thought for what a compiler can follow.

`CASES` maps a name to `(function, make)`. `make(rng, n)` gives `(args, kwargs)`, whose main arrays have about
`n` elements. Some functions write to their arguments, so make the arguments anew for each call.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.special import erf, expit

# Geodesy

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


# Finance

TAX_BRACKETS = [(0, 0.10), (11_600, 0.12), (47_150, 0.22), (100_525, 0.24), (191_950, 0.32), (243_725, 0.35)]


def norm_cdf(x):
    return 0.5 * (1.0 + erf(x / math.sqrt(2.0)))


def black_scholes(S, K, T, r=0.03, sigma=0.25):
    """Prices of European calls and puts."""
    d1 = (np.log(S / K) + (r + 0.5 * sigma**2) * T) / (sigma * np.sqrt(T))
    d2 = d1 - sigma * np.sqrt(T)
    discounted = K * np.exp(-r * T)
    call = S * norm_cdf(d1) - discounted * norm_cdf(d2)
    put = call - S + discounted
    return call, put


def monthly_payment(principal, annual_rate, years):
    rate = annual_rate / 12
    n = years * 12
    payment = np.empty_like(principal)
    free = rate == 0
    payment[free] = principal[free] / n[free]
    r = rate[~free]
    payment[~free] = principal[~free] * r / (1 - (1 + r) ** -n[~free])
    return payment


def income_tax(income, deduction=14_600):
    taxable = np.maximum(income - deduction, 0)
    tax = np.zeros_like(taxable)
    uppers = [low for low, _ in TAX_BRACKETS[1:]] + [np.inf]
    for (low, rate), high in zip(TAX_BRACKETS, uppers, strict=True):
        tax += rate * (np.clip(taxable, low, high) - low)
    return tax


def return_stats(prices, periods=252, risk_free=0.02):
    """Annualised figures for each column of a table of daily prices."""
    returns = np.diff(np.log(prices), axis=0)
    mean = returns.mean(axis=0) * periods
    vol = returns.std(axis=0, ddof=1) * np.sqrt(periods)
    return {"mean": mean, "vol": vol, "sharpe": (mean - risk_free) / vol, "worst": returns.min(axis=0)}


# Colour and imaging

_STOPS = np.array([[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]])
PALETTE = np.column_stack(
    [np.interp(np.linspace(0, 4, 256), np.arange(5), channel) for channel in _STOPS.T]
).astype(np.uint8)


def srgb_to_linear(image):
    arr = np.asarray(image)
    arr = arr.astype(np.float32) / 255 if arr.dtype == np.uint8 else arr.copy()
    mask = arr > 0.04045
    arr[mask] = np.power((arr[mask] + 0.055) / 1.055, 2.4)
    arr[~mask] /= 12.92
    return arr


def rgb_to_hsv(rgb):
    if rgb.shape[-1] != 3:
        raise ValueError(f"expected 3 channels, got shape {rgb.shape}")
    r, g, b = rgb[..., 0], rgb[..., 1], rgb[..., 2]
    v = rgb.max(axis=-1)
    delta = v - rgb.min(axis=-1)
    safe = np.where(delta == 0, 1, delta)
    h = np.select([delta == 0, v == r, v == g], [0, (g - b) / safe, 2 + (b - r) / safe], 4 + (r - g) / safe)
    s = np.divide(delta, v, out=np.zeros_like(v), where=v > 0)
    return np.dstack(((h / 6) % 1.0, s, v))


def yuv420_to_rgb(y, u, v):
    """BT.601 in fixed point; the chroma planes have half the resolution."""
    c = y.astype(np.int32) - 16
    d = u.repeat(2, axis=0).repeat(2, axis=1).astype(np.int32) - 128
    e = v.repeat(2, axis=0).repeat(2, axis=1).astype(np.int32) - 128
    rgb = np.empty((*y.shape, 3), dtype=np.uint8)
    rgb[:, :, 0] = np.clip((298 * c + 409 * e + 128) >> 8, 0, 255)
    rgb[:, :, 1] = np.clip((298 * c - 100 * d - 208 * e + 128) >> 8, 0, 255)
    rgb[:, :, 2] = np.clip((298 * c + 516 * d + 128) >> 8, 0, 255)
    return rgb


def alpha_blend(overlay, background):
    alpha = overlay[..., 3:4].astype(np.uint16)
    blended = overlay[..., :3] * alpha + background * (255 - alpha)
    return ((blended + 127) // 255).astype(np.uint8)


def apply_colormap(field, vmin, vmax, palette=PALETTE):
    scaled = (field - vmin) / (vmax - vmin)
    index = (np.clip(scaled, 0, 1) * (len(palette) - 1)).astype(np.intp)
    return palette[index]


def sobel_magnitude(image):
    p = np.pad(image.astype(np.float32), 1, mode="edge")
    gx = (p[:-2, 2:] + 2 * p[1:-1, 2:] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[1:-1, :-2] + p[2:, :-2])
    gy = (p[2:, :-2] + 2 * p[2:, 1:-1] + p[2:, 2:]) - (p[:-2, :-2] + 2 * p[:-2, 1:-1] + p[:-2, 2:])
    magnitude = np.sqrt(gx**2 + gy**2)
    magnitude *= 255.0 / magnitude.max()
    return magnitude


# Simulation


def heat_step(u, alpha, dt, dx):
    """One explicit step of the heat equation, with the boundary held fixed."""
    r = alpha * dt / dx**2
    new = u.copy()
    new[1:-1, 1:-1] += r * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return new


def laplacian(z):
    return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z


def gray_scott(u, v, params, dt=1.0):
    """Advance a reaction and diffusion on a torus, in place."""
    uvv = u * v * v
    du = params["Du"] * laplacian(u) - uvv + params["feed"] * (1 - u)
    dv = params["Dv"] * laplacian(v) + uvv - (params["feed"] + params["kill"]) * v
    u += dt * du
    v += dt * dv
    return u, v


def fdtd_step(ez, hx, hy, eps_r, courant=0.5):
    """One Yee update of a TM wave, in place."""
    hx[:, :-1] -= courant * (ez[:, 1:] - ez[:, :-1])
    hy[:-1, :] += courant * (ez[1:, :] - ez[:-1, :])
    curl = (hy[1:, 1:] - hy[:-1, 1:]) - (hx[1:, 1:] - hx[1:, :-1])
    ez[1:, 1:] += courant / eps_r[1:, 1:] * curl
    ez[0, :] = ez[-1, :] = 0
    ez[:, 0] = ez[:, -1] = 0


def life_step(board):
    neighbours = sum(np.roll(board, (i, j), axis=(0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
    return ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(board.dtype)


@dataclass
class Particles:
    pos: np.ndarray
    vel: np.ndarray
    mass: np.ndarray


GRAVITY = np.array([0.0, 0.0, -9.81])


def advance_particles(p, dt, drag=0.02, restitution=0.8):
    speed = np.linalg.norm(p.vel, axis=1, keepdims=True)
    acc = GRAVITY - drag * speed * p.vel / p.mass[:, np.newaxis]
    vel = p.vel + acc * dt
    pos = p.pos + vel * dt
    below = pos[:, 2] < 0
    pos[below, 2] *= -1
    vel[below, 2] *= -restitution
    return Particles(pos, vel, p.mass)


# Sensor words and bit fields

CLOUD, SHADOW, SNOW = 1 << 3, 1 << 4, 1 << 5


class Samples(NamedTuple):
    channel: np.ndarray
    counts: np.ndarray
    overrange: np.ndarray


def decode_adc_words(words):
    """Bits 0 to 23 hold a two's complement sample, 24 to 27 the channel, and 31 the overrange flag."""
    counts = (words & 0xFFFFFF).astype(np.int32)
    counts[counts >= 1 << 23] -= 1 << 24
    channel = ((words >> 24) & 0xF).astype(np.uint8)
    return Samples(channel, counts, (words >> 31).astype(bool))


def unpack_12bit(data):
    """Two pixels from every three bytes."""
    first, middle, last = data.reshape(-1, 3).astype(np.uint16).T
    pixels = np.empty(2 * len(first), dtype=np.uint16)
    pixels[0::2] = (first << 4) | (middle >> 4)
    pixels[1::2] = ((middle & 0x0F) << 8) | last
    return pixels


def clear_sky(qa, mask_snow=False):
    """The usable pixels of a Landsat quality band, and their share of the scene."""
    flags = CLOUD | SHADOW
    if mask_snow:
        flags |= SNOW
    confidence = np.right_shift(qa, 8) & 0b11
    clear = np.logical_and(np.bitwise_and(qa, flags) == 0, confidence < 2)
    return clear, np.count_nonzero(clear) / clear.size


def hash_bucket(ids, buckets, seed=0):
    """The SplitMix64 finaliser."""
    z = ids.astype(np.uint64) + np.uint64(seed)
    z ^= z >> np.uint64(30)
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> np.uint64(27)
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return (z % np.uint64(buckets)).astype(np.int64)


# Calibration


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


# Meteorology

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


# Astronomy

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


# Signal processing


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


# Machine learning and statistics

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], dtype=np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], dtype=np.float32)


def preprocess(image, bgr=True, border=2):
    """A camera frame as a batch of one, channels first."""
    if bgr:
        image = image[:, :, ::-1]
    h, w = image.shape[:2]
    x = image[border : h - border, border : w - border].astype("float32") / 255.0
    x = (x - IMAGENET_MEAN) / IMAGENET_STD
    return np.ascontiguousarray(np.expand_dims(x.transpose(2, 0, 1), 0))


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def decode_detections(pred, stride=8.0, threshold=0.25):
    """Each row holds a box's centre and log size, an objectness logit, and a logit for each class."""
    centre, size = pred[:, :2] * stride, np.exp(pred[:, 2:4]) * stride
    boxes = np.concatenate([centre - size / 2, centre + size / 2], axis=1)
    logits = pred[:, 5:]
    probs = np.exp(logits - np.max(logits, axis=1, keepdims=True))
    probs /= probs.sum(axis=1, keepdims=True)
    scores = expit(pred[:, 4]) * probs.max(axis=1)
    return {"boxes": boxes, "scores": scores, "labels": logits.argmax(axis=1), "keep": scores > threshold}


def standardize(X, eps=1e-8):
    X = np.asarray(X, dtype=np.float64)
    assert X.ndim == 2, "expected (samples, features)"
    return (X - X.mean(axis=0)) / (X.std(axis=0) + eps)


def goodness_of_fit(observed, model, sigma, n_params=0):
    """The reduced chi-square, and a two-sided p-value for each point."""
    z = (observed - model) / sigma
    chi2 = float(np.sum(z**2))
    return chi2 / (observed.size - n_params), special.erfc(np.abs(z) / np.sqrt(2))


# Arguments


def _call(*args, **kwargs):
    return args, kwargs


def _odd(n):
    return int(n) | 1


def _grid(n):
    """Odd extents, a little wider than high."""
    height = _odd(math.sqrt(n * 0.75))
    return height, _odd(n / height)


def _f32(rng, low, high, shape):
    return rng.uniform(low, high, shape).astype(np.float32)


def _bytes(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


def _trips(rng, n):
    lat1, lat2 = rng.uniform(-60, 70, (2, _odd(n)))
    lon1, lon2 = rng.uniform(-75, 75, (2, _odd(n)))  # No antipodes, where arcsin is steep.
    return _call(lat1, lon1, lat2, lon2)


def _fixes(rng, n):
    n = _odd(n)
    return _call(rng.uniform(-85, 85, n), rng.uniform(-180, 180, n), alt=rng.uniform(0, 4000, n))


def _terrain(rng, n):
    y, x = np.indices(_grid(n))
    dem = 800 + 150 * np.sin(x / 17) * np.cos(y / 23) + rng.normal(0, 2, x.shape)
    return _call(dem, azimuth=300.0)


def _bands(rng, n):
    shape = _grid(n)
    red, nir = rng.integers(200, 3000, shape, np.uint16), rng.integers(500, 6000, shape, np.uint16)
    red[:, : shape[1] // 20] = nir[:, : shape[1] // 25] = 0  # Beyond the edge of the swath.
    return _call(red, nir)


def _options(rng, n):
    n = _odd(n)
    spot = rng.uniform(20, 200, n)
    return _call(spot, spot * rng.uniform(0.85, 1.15, n), rng.uniform(0.25, 3, n), r=0.04, sigma=0.3)


def _loans(rng, n):
    n = _odd(n)
    rate = np.where(rng.random(n) < 0.05, 0, rng.uniform(0.02, 0.12, n))
    return _call(rng.uniform(5e3, 8e5, n), rate, rng.choice([5, 10, 15, 30], n))


def _prices(rng, n):
    steps = rng.normal(0, 0.015, (_odd(n / 23), 23))
    days = np.arange(len(steps))[:, None]
    return _call(rng.uniform(10, 90, 23) * np.exp(steps + 0.5 * days / len(steps)), risk_free=0.0)


def _photo(rng, n):
    rgb = _bytes(rng, *_grid(n / 3), 3).astype(np.float32) / 255
    rgb[0], rgb[-1] = 0, 0.5  # Black and grey have no hue.
    return _call(rgb)


def _video_frame(rng, n):
    h, w = _grid(n / 4)
    return _call(_bytes(rng, 2 * h, 2 * w), _bytes(rng, h, w), _bytes(rng, h, w))


def _layers(rng, n):
    shape = _grid(n / 4)
    return _call(_bytes(rng, *shape, 4), _bytes(rng, *shape, 3))


def _chemicals(rng, n):
    params = {"Du": 0.16, "Dv": 0.08, "feed": 0.035, "kill": 0.065}
    return _call(rng.uniform(0.5, 1, _grid(n)), rng.uniform(0.1, 0.3, _grid(n)), params)


def _fields(rng, n):
    ez, hx, hy = (_f32(rng, -1, 1, _grid(n)) for _ in range(3))
    return _call(ez, hx, hy, _f32(rng, 1, 12, _grid(n)))


def _particles(rng, n):
    n = _odd(n / 3)
    return _call(Particles(rng.uniform(0, 2, (n, 3)), rng.normal(0, 5, (n, 3)), rng.uniform(0.1, 2, n)), 0.02)


def _exposure(rng, n):
    shape = _grid(n)
    raw = rng.integers(1500, 40000, shape, np.uint16)
    raw[rng.random(shape, np.float32) < 0.001] = 65535
    return _call(raw, _f32(rng, 950, 1050, shape), _f32(rng, 0.85, 1.1, shape), gain=1.4)


def _hits(rng, n):
    adc, channel = rng.integers(150, 4096, _odd(n), np.int16), rng.integers(0, 384, _odd(n))
    return _call(adc, channel, rng.normal(200, 8, 384), rng.normal(0.05, 0.002, 384))


def _sea_temperatures(rng, n):
    shape = _grid(n / 7)
    field = _f32(rng, 271, 304, (7, *shape))
    field[:, rng.random(shape) < 0.3] = np.nan  # Land.
    return _call(field, np.linspace(-88, 88, shape[0]))


def _spectra(rng, n):
    stars, wavelengths = _grid(n)
    return _call(np.linspace(300, 2500, wavelengths), rng.uniform(2500, 12000, stars))


def _star(rng, n):
    y, x = np.indices(shape := _grid(n))
    x0, y0, radius = shape[1] * 0.47, shape[0] * 0.52, shape[0] / 6.3
    star = 4000 * np.exp(-4 * ((x - x0) ** 2 + (y - y0) ** 2) / radius**2)
    return _call(rng.poisson(120 + star).astype(np.float64), x0, y0, radius)


def _spectrogram(rng, n):
    real, imag = rng.normal(0, 1, (2, *_grid(n))) * np.geomspace(10, 1e-3, _grid(n)[1])
    return _call((real + 1j * imag).astype(np.complex64))


def _detections(rng, n):
    pred = rng.normal(0, 2, (_odd(n / 25), 25)).astype(np.float32)
    pred[:, :2] = rng.uniform(10, 80, (len(pred), 2))
    pred[:, 2:4] = rng.uniform(0, 2.5, (len(pred), 2))
    pred[:, 4] = rng.choice([-4, 4], len(pred)) + rng.normal(0, 0.3, len(pred))  # Far from the threshold,
    pred[np.arange(len(pred)), rng.integers(5, 25, len(pred))] = 12  # as one class stands out.
    return _call(pred)


def _features(rng, n):
    return _call(rng.normal(rng.uniform(-5, 5, 61), rng.uniform(1, 10, 61), (_odd(n / 61), 61)))


def _fit(rng, n):
    model, sigma = 10 + 3 * np.sin(np.linspace(0, 20, _odd(n))), rng.uniform(0.2, 1, _odd(n))
    return _call(rng.normal(model, sigma), model, sigma, n_params=3)


CASES = {
    function.__name__: (function, make)
    for function, make in [
        (haversine, _trips),
        (geodetic_to_ecef, _fixes),
        (hillshade, _terrain),
        (ndvi, _bands),
        (black_scholes, _options),
        (monthly_payment, _loans),
        (income_tax, lambda rng, n: _call(rng.lognormal(11, 0.8, _odd(n)))),
        (return_stats, _prices),
        (srgb_to_linear, lambda rng, n: _call(_bytes(rng, *_grid(n / 3), 3))),
        (rgb_to_hsv, _photo),
        (yuv420_to_rgb, _video_frame),
        (alpha_blend, _layers),
        (apply_colormap, lambda rng, n: _call(_f32(rng, -15, 40, _grid(n)), vmin=-10.0, vmax=35.0)),
        (sobel_magnitude, lambda rng, n: _call(_bytes(rng, *_grid(n)))),
        (heat_step, lambda rng, n: _call(rng.uniform(280, 370, _grid(n)), 1.1e-4, dt=0.2, dx=0.01)),
        (gray_scott, _chemicals),
        (fdtd_step, _fields),
        (life_step, lambda rng, n: _call((rng.random(_grid(n)) < 0.3).astype(np.uint8))),
        (advance_particles, _particles),
        (decode_adc_words, lambda rng, n: _call(rng.integers(0, 2**32, _odd(n), np.uint32))),
        (unpack_12bit, lambda rng, n: _call(_bytes(rng, 3 * _odd(n / 3)))),
        (clear_sky, lambda rng, n: _call(rng.integers(0, 2**16, _grid(n), np.uint16), mask_snow=True)),
        (hash_bucket, lambda rng, n: _call(rng.integers(0, 10**12, _odd(n)), 100_003, seed=42)),
        (calibrate_frame, _exposure),
        (Thermistor().temperature, lambda rng, n: _call(rng.integers(400, 2900, _odd(n), np.uint16))),
        (hit_energy, _hits),
        (dew_point, lambda rng, n: _call(_f32(rng, -10, 40, _grid(n)), _f32(rng, 15, 100, _grid(n)))),
        (wind_from_components, lambda rng, n: _call(*rng.normal(2, 6, (2, *_grid(n))))),
        (area_mean, _sea_temperatures),
        (planck, _spectra),
        (true_anomaly, lambda rng, n: _call(rng.uniform(0.05, 6.2, _odd(n)), rng.uniform(0, 0.6, _odd(n)))),
        (aperture_photometry, _star),
        (mu_law_encode, lambda rng, n: _call(_f32(rng, -0.6, 0.6, _odd(n)))),
        (power_to_db, _spectrogram),
        (frame_features, lambda rng, n: _call(_f32(rng, -0.5, 0.5, _odd(n)))),
        (preprocess, lambda rng, n: _call(_bytes(rng, *_grid(n / 3), 3))),
        (gelu, lambda rng, n: _call(_f32(rng, -2.5, 4, _grid(n)))),
        (decode_detections, _detections),
        (standardize, _features),
        (goodness_of_fit, _fit),
    ]
}

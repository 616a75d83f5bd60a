"""Functions written in Python that SciPy, scikit-learn and scikit-image ship, unchanged.

`SHIPPED[name]` is `(function, make)`, and `function(*make(rng, n))` runs it on about `n` elements, for `n`
from 300 to 4,000,000. No function writes its arguments, and each gives the same result on every run.
"""

import math
from collections.abc import Callable
from types import ModuleType

import numpy as np
from numpy import ndarray
from numpy.random import Generator
from scipy import integrate, interpolate, linalg, ndimage, signal, special, stats
from scipy.spatial import distance
from skimage import color, exposure, feature, filters, restoration, transform, util
from skimage import metrics as image_metrics
from sklearn import feature_selection, metrics, preprocessing
from sklearn.metrics import pairwise

Maker = Callable[[Generator, int], tuple]

FEATURES = 16
CLASSES = 10


def followed_by(make: Maker, *options: object) -> Maker:
    """Return a maker that passes fixed options after the arguments that `make` gives."""
    return lambda rng, n: (*make(rng, n), *options)


def two_of(make: Maker) -> Maker:
    """Return a maker that gives two independent draws of `make`."""
    return lambda rng, n: (*make(rng, n), *make(rng, n))


def samples(rng: Generator, n: int) -> tuple:
    return (rng.normal(1, 2, n),)


def positive_samples(rng: Generator, n: int) -> tuple:
    return (rng.lognormal(0, 0.5, n),)


def angles(rng: Generator, n: int) -> tuple:
    return (rng.normal(2, 0.8, n) % (2 * np.pi),)


def truth_and_estimate(rng: Generator, n: int) -> tuple:
    truth = rng.lognormal(1, 0.5, n)
    return truth, truth * rng.lognormal(0, 0.2, n)


def table(rng: Generator, n: int) -> tuple:
    return (rng.normal(1, 2, (n // FEATURES, FEATURES)),)


def labelled_table(rng: Generator, n: int) -> tuple:
    (rows,) = table(rng, n)
    labels = rng.permutation(len(rows)) % 3
    return rows + 0.5 * labels[:, None], labels


def two_point_sets(rng: Generator, n: int) -> tuple:
    """Return two sets of points with about `n` pairs between them."""
    return rng.random((math.isqrt(n), FEATURES)), rng.random((math.isqrt(n), FEATURES))


def labels_and_scores(rng: Generator, n: int) -> tuple:
    labels = rng.permutation(n) % 2
    return labels, special.expit(rng.normal(2 * labels - 1, 1.5))


def labels_and_guesses(rng: Generator, n: int) -> tuple:
    labels, scores = labels_and_scores(rng, n)
    return labels, (scores > 0.5).astype(int)


def labels_and_probabilities(rng: Generator, n: int) -> tuple:
    rows = n // CLASSES
    return rng.permutation(rows) % CLASSES, rng.dirichlet(np.full(CLASSES, 2.0), rows)


def contingency_table(rng: Generator, n: int) -> tuple:
    return (rng.integers(20, 40, (n // FEATURES, FEATURES)),)


def curve(rng: Generator, n: int) -> tuple:
    """Return ordinates and unevenly spaced abscissae, in the order that `scipy.integrate` takes them."""
    x = np.cumsum(rng.uniform(0.5, 1.5, n)) * 10 / n
    return 2 + np.sin(x), x


def knots_and_queries(rng: Generator, n: int) -> tuple:
    y, x = curve(rng, n // 4)
    return x, y, np.linspace(x[0], x[-1], n)


def recording(rng: Generator, n: int) -> tuple:
    return (np.sin(0.05 * np.arange(n)) + rng.normal(0, 0.3, n),)


def times(rng: Generator, n: int) -> tuple:
    return (np.linspace(0, 10, n) + rng.random(),)


def recording_and_kernel(rng: Generator, n: int) -> tuple:
    return *recording(rng, n), np.hanning(101)


def sections_and_recording(rng: Generator, n: int) -> tuple:
    return signal.butter(4, 0.1, output="sos"), *recording(rng, n)


def irregular_recording(rng: Generator, n: int) -> tuple:
    """Return times, values and frequencies, with about `n` pairs of a time and a frequency."""
    t = np.sort(rng.uniform(0, 100, math.isqrt(n)))
    return t, np.sin(t) + rng.normal(0, 0.3, len(t)), np.linspace(0.1, 5, len(t))


def linear_system(rng: Generator, n: int) -> tuple:
    rows = min(math.isqrt(n), 1500)
    return rng.normal(0, 1, (rows, rows)) + rows * np.eye(rows), rng.normal(0, 1, rows)


def scene(rng: Generator, n: int) -> ndarray:
    """Return a noisy pattern of about `n` pixels, with values between 0 and 1."""
    side = math.isqrt(n)
    y, x = np.ogrid[0 : 1 : side * 1j, 0 : 1 : side * 1j]
    pattern = np.sin(9 * x + rng.uniform(0, 6)) * np.cos(7 * y + rng.uniform(0, 6))
    return 0.5 + 0.4 * pattern + rng.uniform(-0.09, 0.09, (side, side))


def grey(rng: Generator, n: int) -> tuple:
    return (scene(rng, n),)


def grey_f32(rng: Generator, n: int) -> tuple:
    return (scene(rng, n).astype(np.float32),)


def grey_and_noisy_u8(rng: Generator, n: int) -> tuple:
    image = 255 * scene(rng, n)
    return image.astype(np.uint8), np.clip(image + rng.normal(0, 10, image.shape), 0, 255).astype(np.uint8)


def grey_and_blur(rng: Generator, n: int) -> tuple:
    return scene(rng, n), np.full((5, 5), 1 / 25)


def channels(rng: Generator, n: int, count: int) -> ndarray:
    return np.stack([scene(rng, n // count) for _ in range(count)], axis=-1)


def colour(rng: Generator, n: int) -> tuple:
    return (channels(rng, n, 3),)


def colour_u8(rng: Generator, n: int) -> tuple:
    return ((255 * channels(rng, n, 3)).astype(np.uint8),)


def colour_and_alpha(rng: Generator, n: int) -> tuple:
    return (channels(rng, n, 4),)


def lab(rng: Generator, n: int) -> tuple:
    return (color.rgb2lab(channels(rng, n, 3)),)


# Each module's functions, by name, with the makers of their arguments.
MAKERS: dict[ModuleType, dict[str, Maker]] = {
    color: {
        "rgb2gray": colour_u8,
        "rgb2hsv": colour,
        "hsv2rgb": colour,
        "rgb2xyz": colour,
        "rgb2lab": colour_u8,
        "lab2rgb": lab,
        "rgb2luv": colour,
        "rgb2ycbcr": colour_u8,
        "rgb2hed": colour,
        "rgba2rgb": colour_and_alpha,
        "deltaE_cie76": two_of(lab),
        "deltaE_ciede2000": two_of(lab),
    },
    exposure: {
        "adjust_gamma": followed_by(grey, 0.8),
        "adjust_log": grey_f32,
        "adjust_sigmoid": grey,
        "rescale_intensity": grey_f32,
        "equalize_hist": grey,
        "match_histograms": grey_and_noisy_u8,
    },
    filters: {
        "gaussian": followed_by(grey_f32, 2.0),
        "sobel": grey,
        "unsharp_mask": grey,
        "threshold_otsu": grey,
        "threshold_sauvola": grey,
        "butterworth": grey,
    },
    feature: {"corner_harris": grey, "corner_shi_tomasi": grey},
    restoration: {"denoise_tv_chambolle": grey, "richardson_lucy": followed_by(grey_and_blur, 5)},
    transform: {"integral_image": grey, "downscale_local_mean": followed_by(grey, (2, 2))},
    util: {"img_as_float32": colour_u8, "img_as_ubyte": colour},
    image_metrics: {
        "normalized_root_mse": two_of(grey),
        "peak_signal_noise_ratio": grey_and_noisy_u8,
        "structural_similarity": grey_and_noisy_u8,
    },
    metrics: {
        "mean_squared_error": truth_and_estimate,
        "mean_absolute_percentage_error": truth_and_estimate,
        "mean_squared_log_error": truth_and_estimate,
        "mean_poisson_deviance": truth_and_estimate,
        "r2_score": truth_and_estimate,
        "log_loss": labels_and_probabilities,
        "brier_score_loss": labels_and_scores,
        "roc_auc_score": labels_and_scores,
        "accuracy_score": labels_and_guesses,
        "f1_score": labels_and_guesses,
        "calinski_harabasz_score": labelled_table,
    },
    pairwise: {
        "euclidean_distances": two_point_sets,
        "cosine_similarity": two_point_sets,
        "rbf_kernel": two_point_sets,
        "polynomial_kernel": two_point_sets,
    },
    preprocessing: {
        "scale": table,
        "minmax_scale": table,
        "robust_scale": table,
        "normalize": table,
        "binarize": table,
    },
    feature_selection: {"f_classif": labelled_table},
    distance: {
        "euclidean": truth_and_estimate,
        "correlation": truth_and_estimate,
        "braycurtis": truth_and_estimate,
        "canberra": truth_and_estimate,
        "jensenshannon": truth_and_estimate,
        "cdist": two_point_sets,
    },
    stats: {
        "zscore": table,
        "skew": samples,
        "kurtosis": table,
        "describe": samples,
        "sem": table,
        "gmean": positive_samples,
        "entropy": truth_and_estimate,
        "circmean": angles,
        "pearsonr": truth_and_estimate,
        "ttest_ind": two_of(table),
        "chi2_contingency": contingency_table,
        "yeojohnson": followed_by(samples, 0.5),
        "median_abs_deviation": samples,
        "rankdata": samples,
    },
    special: {
        "softmax": followed_by(table, 1),
        "log_softmax": followed_by(table, 1),
        "logsumexp": samples,
    },
    signal: {
        "chirp": followed_by(times, 1.0, 10.0, 20.0),
        "sawtooth": times,
        "detrend": recording,
        "hilbert": recording,
        "welch": recording,
        "lombscargle": irregular_recording,
        "wiener": followed_by(grey, 5),
        "savgol_filter": followed_by(recording, 21, 3),
        "fftconvolve": recording_and_kernel,
        "sosfiltfilt": sections_and_recording,
    },
    integrate: {
        "trapezoid": curve,
        "cumulative_trapezoid": curve,
        "simpson": curve,
    },
    interpolate: {"pchip_interpolate": knots_and_queries},
    ndimage: {"center_of_mass": grey, "gaussian_gradient_magnitude": followed_by(grey, 1.5)},
    linalg: {"solve": linear_system},
}

SHIPPED: dict[str, tuple[Callable, Maker]] = {
    f"{module.__name__}.{name}": (getattr(module, name), make)
    for module, makers in MAKERS.items()
    for name, make in makers.items()
}

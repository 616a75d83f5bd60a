"""Functions of machine learning and statistics, and their arguments."""

import math

import numpy as np
from scipy import special
from scipy.special import expit

from .arguments import call_with, grid, odd, random_bytes, random_f32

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


def _detections(rng, n):
    pred = rng.normal(0, 2, (odd(n / 25), 25)).astype(np.float32)
    pred[:, :2] = rng.uniform(10, 80, (len(pred), 2))
    pred[:, 2:4] = rng.uniform(0, 2.5, (len(pred), 2))
    pred[:, 4] = rng.choice([-4, 4], len(pred)) + rng.normal(0, 0.3, len(pred))  # Far from the threshold,
    pred[np.arange(len(pred)), rng.integers(5, 25, len(pred))] = 12  # as one class stands out.
    return call_with(pred)


def _features(rng, n):
    return call_with(rng.normal(rng.uniform(-5, 5, 61), rng.uniform(1, 10, 61), (odd(n / 61), 61)))


def _fit(rng, n):
    model, sigma = 10 + 3 * np.sin(np.linspace(0, 20, odd(n))), rng.uniform(0.2, 1, odd(n))
    return call_with(rng.normal(model, sigma), model, sigma, n_params=3)


CASES = [
    (preprocess, lambda rng, n: call_with(random_bytes(rng, *grid(n / 3), 3))),
    (gelu, lambda rng, n: call_with(random_f32(rng, -2.5, 4, grid(n)))),
    (decode_detections, _detections),
    (standardize, _features),
    (goodness_of_fit, _fit),
]

"""Smooth functions to differentiate, with the shapes of their arguments, and finite differences for them.

A case runs as it stands on NumPy's arrays, so its finite differences owe nothing to the reverse pass.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view as windows

import tilewise as tw

V, M, T = (7,), (4, 6), (3, 4, 5)
INDICES = np.array([[3, 0, 3], [-1, 1, 3]])
ROWS = np.array([2, 0, 2, 3, -2])
CODES = np.arange(24, dtype=np.int8).reshape(M) - 9


def scattered(name, axis=0):
    return lambda x, terms: tw.scatter(name, x.copy(), ROWS, terms, axis)


def assigned(x, terms):
    x = x.copy()
    x[1:][ROWS % 3, 1] = terms
    return x


def added_at(x, terms):
    x = x * x
    np.add.at(x.T, (ROWS, ROWS[::-1]), terms)
    return x


def rolled(name, window, axis=-1, **options):
    return lambda x: np.nan_to_num(tw.rolling(name, x, window, axis, **options))


def with_nan(x):
    return np.where(CODES % 5 == 0, np.nan, x)


def reductions(name, **options):
    return lambda x: [
        tw.reduce(name, x, **options),
        tw.reduce(name, x, (0, 2), **options),
        tw.reduce(name, x, 1, keepdims=True, **options),
        tw.reduce(name, x, block=(2, -1, 3), **options),
    ]


def scans(name):
    return lambda x: [tw.scan(name, x), tw.scan(name, x, 0, reverse=True)]


def padded(mode):
    return lambda x: np.pad(x, ((2, 5), (1, 0)), mode)


CASES = {
    "arithmetic": (lambda a, b, c: (a + b) * (c - a) / (b * b + 1) - c, T, (4, 1), ()),
    "outer broadcast": (lambda a, b: a * b, (3, 1, 5), (4, 1)),
    "powers": (lambda a, b: abs(a) ** b + a**2 + a**3 + (a * a) ** 0.5 + 2.0**b + a**-2, M, (6,)),
    "where": (lambda a, b: np.where(a > 0, a * b, b) + np.select([a > 1, a < -1], [a, b], 2.0), M, (4, 1)),
    "clip": (lambda x, low, high: np.clip(x, low - 1, high + 1) + x.clip(None, 0.3), M, (6,), (4, 1)),
    "steps": (lambda x: x - np.floor(x) + np.round(x, 1) * np.sign(x) + (x > 0) * x + np.modf(x)[0], M),
    "frexp": (lambda x: np.frexp(x)[0] + np.ldexp(x, CODES % 3), M),
    "sinc": (lambda x: np.sinc(x * (CODES % 2)), M),
    "polyval": (np.polyval, (4,), M),
    "sum": (lambda a, b, s: tw.sum([a, b] * 5, [s, 2.0] * 5), M, M, ()),
    "dequantize": (
        lambda s, z, b, t: [
            tw.dequantize(CODES, s, z, axis=0, dtype="f64"),
            tw.dequantize(CODES, b, t, block=(4,), dtype="f64"),
            tw.dequantize(s, t, z[:1], dtype="f64"),
            tw.dequantize(b, s[:, None], dtype="f64"),
        ],
        *((4,), (4,), (4, 2), ()),
    ),
    "dynamic scales": (
        lambda x: [
            tw.quantize_dynamic(x, axis=0, scale_dtype="f64")[1],
            tw.quantize_dynamic(x, block=(4,), symmetric=False, scale_dtype="f64")[1],
        ],
        M,
    ),
    "slices": (lambda x: [x[1:, ::2, -1], x[::-1, None, ..., 3:0:-2], x[None, :, ::-1], x[2:2]], T),
    "transposes": (lambda x: [x.transpose(2, 0, 1), np.moveaxis(x, 0, -1).reshape(10, 6), np.rot90(x)], T),
    "broadcasts": (lambda x: [np.broadcast_to(x[:, None], (2, 7, 3)), *np.meshgrid(x, x[:3])], V),
    "repeats": (lambda x: [x.repeat(3, 0), x.repeat(2), np.tile(x, (2, 1, 3)), x.repeat(0, 1)], M),
    "rolls": (lambda x: [np.roll(x, 2, 1), np.roll(x, (-1, 9), (0, 1)), np.roll(x, 5)], M),
    "windows": (lambda x: [windows(x, 3, 1), windows(x, (2, 4)).sum((-1, -2)), windows(x, 4, 0)], M),
    "long windows": (lambda x: [f(windows(x, 19), -1) for f in (np.mean, np.max, np.std)], (30,)),
    "concat": (
        lambda a, b: [np.concatenate([a, b[:, None], a], 1), np.stack([b, b * b]), *np.split(a, 2)],
        M,
        (4,),
    ),
    "pad with a value": (lambda x, value: np.pad(x, ((1, 0), (2, 3)), constant_values=value), M, ()),
    **{f"pad {mode}": (padded(mode), M) for mode in ("edge", "reflect", "symmetric", "wrap")},
    "filled": (lambda x, value: np.full_like(x, value) * x + np.zeros_like(x), M, ()),
    "take": (
        lambda x: [tw.take(x, INDICES), tw.take(x, INDICES, 1), np.take(x, INDICES * 3, 1, mode="clip")],
        M,
    ),
    "indexing": (lambda x: [x[INDICES % 3, :, INDICES], np.take_along_axis(x[0], CODES % 5, 1)], T),
    "interp": (lambda x, xp, fp: np.interp(x * 2 + 2, np.cumsum(abs(xp)), fp), M, V, V),
    **{f"scatter {name}": (scattered(name), M, (5, 6)) for name in ("set", "sum", "min", "max")},
    "scatter that broadcasts": (scattered("set", 1), M, (5,)),
    "assignment to a view": (assigned, M, (5,)),
    "add.at": (added_at, M, (5,)),
    "counts": (
        lambda w: [np.bincount(ROWS % 4, w, 4), np.histogram(ROWS * 1.0, 3, (0, 2.5), weights=w)[0]],
        (5,),
    ),
    **{
        f"reduce {name}": (reductions(name), T)
        for name in ("sum", "prod", "mean", "var", "min", "max", "absmax", "norm", "logsumexp")
    },
    "reduce std": (reductions("std", ddof=1), T),
    "nan reductions": (
        lambda x: [f(with_nan(x), 1) for f in (np.nansum, np.nanprod, np.nanmean, np.nanstd, np.nanmax)],
        M,
    ),
    "statistics": (lambda x, w: [np.average(x, 1, abs(w)), np.ptp(x, 0), np.linalg.norm(x, 1, 1)], M, (6,)),
    **{f"scan {name}": (scans(name), M) for name in ("sum", "prod", "min", "max")},
    "accumulate": (lambda x: [np.fmax.accumulate(with_nan(x), 1)[:, 1:], np.nancumsum(with_nan(x))], M),
    **{f"rolling {name}": (rolled(name, 3, 0), (9, 2)) for name in ("sum", "min", "var")},
    **{
        f"rolling {name} over NaN": (lambda x, name=name: rolled(name, 5, min_count=2)(with_nan(x)), M)
        for name in ("mean", "max", "std")
    },
    "softmax": (lambda x: [tw.softmax(x), tw.softmax(x, (0, 1), log=True)], T),
    "layer norm": (lambda x, w, b, eps: tw.layer_norm(x, w, b, eps=abs(eps)), T, (5,), (4, 1), ()),
    "layer norm along a middle axis": (lambda x, w, b: tw.layer_norm(x, w, b, axis=1), T, (4,), (1,)),
    "rms norm": (lambda x, w: [tw.rms_norm(x, w, axis=(0, 2)), tw.rms_norm(x)], T, (3, 5)),
    "differences": (lambda x: [np.diff(x, 2), np.gradient(x, axis=0), np.trapezoid(x, x[0])], M),
    "triangles": (lambda x: [np.tril(x, 1), np.cross(x[:, :3], x[:, 3:])], M),
    "convolve": (lambda x, w: [np.convolve(x, w), np.correlate(x, w, "same")], V, (3,)),
    "products": (lambda a, b: [a @ b, a @ a.T, np.outer(b, b), np.vecdot(a, a)], M, (6,)),
    "einsum": (
        lambda a, b: [np.einsum("ijk,jl->kil", a, b), np.einsum("ijk,jl->l", a, b)],
        (2, 2, 2),
        (2, 3),
    ),
}


def arguments_of(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.normal(size=shape)) for shape in shapes]


def as_list(returned):
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def assert_as_differences(gradients, function, diff_dsts, args, context="", step=1e-6):
    """Compare each gradient with a central difference along a random direction, which has every element."""

    def loss(args):
        return sum(np.sum(y * g) for y, g in zip(as_list(function(*args)), diff_dsts, strict=True))

    directions = arguments_of([x.shape for x in args], seed=2)
    for n, (x, gradient, direction) in enumerate(zip(args, gradients, directions, strict=True)):
        moved = ([*args[:n], np.asarray(x + h * direction), *args[n + 1 :]] for h in (step, -step))
        above, below = map(loss, moved)
        expected, terms = (above - below) / (2 * step), gradient * direction
        assert gradient.shape == x.shape and gradient.dtype == x.dtype
        assert abs(terms.sum() - expected) <= 1e-7 * (1 + abs(terms).sum()), f"argument {n} of {context}"

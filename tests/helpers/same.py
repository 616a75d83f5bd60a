"""Whether a compiled function gave what NumPy gives."""

import copy
import dataclasses
import itertools
import linecache

import numpy as np

_cells = itertools.count()


def _parts(value):
    """The items of a container or the fields of a record, and None for anything else."""
    value = vars(value) if dataclasses.is_dataclass(value) else value
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else None


def assert_alike(found, expected, slack=1, nearby=(), path="result"):
    """The same structure, classes, types and shapes.

    Each float may differ by `slack` times its own rounding error. That is one rounding of the element, and
    its greatest distance to the same element of `nearby`, the results for slightly different inputs.
    """
    assert type(found) is type(expected), f"{path}: {type(found)} for {type(expected)}"
    assert not isinstance(expected, dict) or list(found) == list(expected), path
    if (parts := _parts(expected)) is not None:
        assert len(_parts(found)) == len(parts), path
        for n, pair in enumerate(zip(_parts(found), parts, strict=True)):
            assert_alike(*pair, slack, [_parts(each)[n] for each in nearby], f"{path}[{n}]")
    elif isinstance(expected, np.ndarray | np.generic | float):
        _assert_close(np.asarray(found), np.asarray(expected), slack, nearby, path)
    else:
        assert found == expected, path


def _assert_close(found, expected, slack, nearby, path):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (
        f"{path}: {found!r} for {expected!r}"
    )
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(found, expected, path)
        return
    limits, exact = np.finfo(expected.dtype), expected.astype(np.promote_types(expected.dtype, float))
    with np.errstate(all="ignore"):
        distances = [
            np.nan_to_num(abs(each - exact), posinf=0) for each in nearby if np.shape(each) == exact.shape
        ]
        bound = slack * (
            abs(exact) * float(limits.eps)
            + float(limits.smallest_subnormal)
            + np.max([0 * exact.real, *distances], 0)
        )
        is_close = np.isfinite(exact) & (abs(found - exact) <= bound)
    wrong = ~(is_close | (found == expected) | (np.isnan(found) & np.isnan(expected)))
    assert not wrong.any(), f"{path}: {found[wrong]} for {expected[wrong]}, within {np.asarray(bound)[wrong]}"


def _nudged(value, rng):
    """A copy in which each float of each array has moved to one of its neighbours."""
    if type(value) is np.ndarray and value.dtype.kind == "f":
        nudged = value.copy("K")
        nudged[...] = np.where(
            np.isfinite(value),
            np.nextafter(value, rng.choice([-np.inf, np.inf], value.shape).astype(value.dtype)),
            value,
        )
        return nudged
    if type(value) is dict:
        return {key: _nudged(item, rng) for key, item in value.items()}
    return (
        type(value)(_nudged(item, rng) for item in value)
        if type(value) in (list, tuple)
        else copy.deepcopy(value)
    )


def _outcome(function, args, kwargs):
    with np.errstate(all="ignore"):
        return function(*args, **kwargs), args, kwargs


def assert_as_numpy(compiled, *args, slack=8, cancels=False, **kwargs):
    """The result, and what has become of the arguments. `cancels` says that terms may, as in a sum."""
    rng = np.random.default_rng(0)
    expected = _outcome(compiled.__wrapped__, *copy.deepcopy((args, kwargs)))
    nearby = [_outcome(compiled.__wrapped__, *_nudged((args, kwargs), rng)) for _ in range(6 * cancels)]
    found = _outcome(compiled, *copy.deepcopy((args, kwargs)))
    assert_alike(found, expected, slack, nearby, "(result, args, kwargs)")
    return found[0]


def defined(source, name="f", **names):
    """A function from source, which can be found again as that of a notebook's cell can."""
    filename = f"<cell {next(_cells)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), scope := {"np": np, "__name__": "__main__", **names})
    return scope[name]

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


def largest(values):
    return abs(values[np.isfinite(values)]).max(initial=0)


def assert_alike(found, expected, slack=1, scale=abs, path="result"):
    """The same structure, classes, types and shapes.

    Each float may differ by `slack` roundings of `scale(expected)`, which by default is its own magnitude.
    """
    assert type(found) is type(expected), f"{path}: {type(found)} for {type(expected)}"
    assert not isinstance(expected, dict) or list(found) == list(expected), path
    if (parts := _parts(expected)) is not None:
        assert len(_parts(found)) == len(parts), path
        for n, pair in enumerate(zip(_parts(found), parts, strict=True)):
            assert_alike(*pair, slack, scale, f"{path}[{n}]")
    elif isinstance(expected, np.ndarray | np.generic | float):
        _assert_close(np.asarray(found), np.asarray(expected), slack, scale, path)
    else:
        assert found == expected, path


def _assert_close(found, expected, slack, scale, path):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (
        f"{path}: {found!r} for {expected!r}"
    )
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(found, expected, path)
        return
    limits, wide = np.finfo(expected.dtype), expected.astype(np.promote_types(expected.dtype, float))
    with np.errstate(all="ignore"):
        errors = abs(found - wide) / (scale(wide) * float(limits.eps) + float(limits.smallest_subnormal))
    wrong = ~((errors <= slack) | (found == expected) | (np.isnan(found) & np.isnan(expected)))
    assert not wrong.any(), (
        f"{path}: {found[wrong][:4]} for {expected[wrong][:4]}, {errors[wrong].max()} roundings off"
    )


def _outcome(function, args, kwargs):
    with np.errstate(all="ignore"):
        return function(*args, **kwargs), args, kwargs


def assert_as_numpy(compiled, *args, slack=8, scale=abs, **kwargs):
    """The result, and what has become of the arguments. Where terms cancel, `scale` may be `largest`."""
    expected = _outcome(compiled.__wrapped__, *copy.deepcopy((args, kwargs)))
    found = _outcome(compiled, *copy.deepcopy((args, kwargs)))
    assert_alike(found, expected, slack, scale, "(result, args, kwargs)")
    return found[0]


def defined(source, name="f", **names):
    """A function from source, which can be found again as that of a notebook's cell can."""
    filename = f"<cell {next(_cells)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), scope := {"np": np, "__name__": "__main__", **names})
    return scope[name]

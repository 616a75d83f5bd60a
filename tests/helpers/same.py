"""Whether a compiled function gave what NumPy gives."""

import copy
import dataclasses

import numpy as np


def assert_alike(found, expected, slack=1, path="result"):
    """The same structure, classes, types and shapes. Floats may differ by some roundings of the largest."""
    assert type(found) is type(expected), f"{path}: {type(found)} for {type(expected)}"
    if dataclasses.is_dataclass(expected):
        found, expected = vars(found), vars(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected), path
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        assert len(found) == len(expected), path
        for n, pair in enumerate(zip(found, expected, strict=True)):
            assert_alike(*pair, slack, f"{path}[{n}]")
    elif isinstance(expected, np.ndarray | np.generic | float):
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (
            f"{path}: {found!r} for {expected!r}"
        )
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(found, expected, path)
            return
        error = slack * float(np.finfo(expected.dtype).eps)
        scale = float(abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(
            found.astype(float), expected.astype(float), error, error * scale, err_msg=path
        )
    else:
        assert found == expected, path


def assert_as_numpy(compiled, *args, slack=8, **kwargs):
    """The result, and what has become of the arguments."""
    ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    with np.errstate(all="ignore"):
        expected = compiled.__wrapped__(*theirs[0], **theirs[1])
        found = compiled(*ours[0], **ours[1])
    assert_alike(found, expected, slack)
    assert_alike(ours, theirs, slack, "arguments")
    return found

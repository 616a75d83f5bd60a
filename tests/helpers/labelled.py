"""Whether a jitted function gave what xarray, pandas or Dask gives, labels included."""

import warnings

import numpy as np
from conftest import need

xr, pd, dask_array = need("xarray"), need("pandas"), need("dask.array")


def _assert_same_values(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dask_array.Array):
        assert (found.dtype, found.chunks, type(found._meta)) == (
            expected.dtype,
            expected.chunks,
            type(expected._meta),
        )
        with warnings.catch_warnings(action="ignore"):
            found, expected = dask_array.compute(found, expected, scheduler="sync")
        assert type(found) is type(expected)
    if isinstance(expected, np.ma.MaskedArray):
        np.testing.assert_array_equal(found.mask, expected.mask)
        found, expected = found.filled(0), expected.filled(0)
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected)
        return
    bound = 200 * np.finfo(expected.dtype).eps
    typical = np.median(abs(expected[np.isfinite(expected)])) if np.isfinite(expected).any() else 0
    np.testing.assert_allclose(found, expected, bound, bound * max(typical, 1))


def _assert_same_variable(found, expected):
    assert (type(found), found.dims) == (type(expected), expected.dims)
    assert repr((found.attrs, found.encoding)) == repr((expected.attrs, expected.encoding))
    _assert_same_values(found.data, expected.data)


def _assert_same_xarray(found, expected):
    assert list(found.coords) == list(expected.coords) and list(found.xindexes) == list(expected.xindexes)
    assert repr((found.attrs, found.encoding)) == repr((expected.attrs, expected.encoding))
    assert list(found.sizes.items()) == list(expected.sizes.items())
    for name, index in expected.indexes.items():
        pd.testing.assert_index_equal(found.indexes[name], index, exact=True)
        assert getattr(found.indexes[name], "freq", None) == getattr(index, "freq", None)
    for name, coordinate in expected.coords.variables.items():
        _assert_same_variable(found.coords.variables[name], coordinate)
    if isinstance(expected, xr.Dataset):
        assert list(found.variables) == list(expected.variables)
        for name in expected.data_vars:
            _assert_same_variable(found.variables[name], expected.variables[name])
        data = {name: expected[name].data for name in expected.data_vars}
    else:
        _assert_same_variable(found.variable, expected.variable)
        data = expected.data
    if not isinstance(getattr(expected, "variable", None), xr.IndexVariable):
        found = found.copy(deep=False, data=data)
    with warnings.catch_warnings(action="ignore"):
        xr.testing.assert_identical(found, expected)


def assert_same(found, expected):
    """The same classes, labels, types and chunks. Only floats may differ, by a few roundings."""
    assert type(found) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, xr.DataArray | xr.Dataset):
        _assert_same_xarray(found, expected)
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_index_equal(found.columns, expected.columns, exact=True)
        assert repr(found.attrs) == repr(expected.attrs)
        for place in range(expected.shape[1]):
            assert_same(found.iloc[:, place], expected.iloc[:, place])
    elif isinstance(expected, pd.Series):
        assert repr((found.name, found.attrs)) == repr((expected.name, expected.attrs))
        if isinstance(expected.dtype, np.dtype) and expected.dtype.kind == "f":
            _assert_same_values(found.to_numpy(), expected.to_numpy())
            found = found.copy()
            found.iloc[:] = expected.to_numpy()
        pd.testing.assert_series_equal(found, expected, check_index_type=True, check_exact=True)
    elif isinstance(expected, np.ndarray | np.generic | float | dask_array.Array):
        _assert_same_values(found, expected)
    else:
        assert found == expected


def _outcome(function, args):
    """The result or the error, and the warnings other than those of floating point."""
    with warnings.catch_warnings(record=True, action="always") as caught, np.errstate(all="ignore"):
        try:
            result = function(*args)
        except Exception as error:
            result = type(error), str(error)
    return result, [(warning.category, str(warning.message)) for warning in caught]


def check(compiled, make):
    """Return a jitted function's result, having compared that and the arguments with the original's."""
    ours, theirs = make(), make()
    found, expected = _outcome(compiled, ours), _outcome(compiled.__wrapped__, theirs)
    assert_same(found, expected)
    assert_same(ours, theirs)
    return found[0]

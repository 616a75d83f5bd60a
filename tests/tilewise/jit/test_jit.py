"""The kernels of `tw.jit` follow NumPy's rules for types, views and assignment."""

import operator

import numpy as np
import pytest
import scipy.special
from same import assert_alike, assert_as_numpy, largest
from support import fetch, put, sample

import tilewise as tw

pytestmark = pytest.mark.usefixtures("forced")
TYPES = ["bool", "int8", "uint16", "int32", "uint64", "int64", "float16", "float32", "float64"]
UFUNCS = sorted(
    {u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature and u is not np.isnat},
    key=lambda ufunc: ufunc.__name__,
)
TABLE = np.arange(256, dtype=np.float32) ** 2


def accumulate(y, z):
    y += z
    return y


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda x: x.astype(np.uint8), [np.float32(2.7)]),
        (lambda a, b: a - b, [np.uint16(1), np.uint16(2)]),
        (lambda x: x / 10, [np.int64(1700000001)]),
        (lambda x: x == 3.14, [np.float16(3.14)]),
        (lambda x: (x > 0) + (x > 1), [np.int64(2)]),
        (accumulate, [np.float32(1), np.float64(1e-3)]),
        (lambda x: x.astype("u8"), [np.int8(-1)]),
        (lambda x: (x * x).sum(), [np.int64(2**62 + 12345)]),
    ],
)
def test_where_fuse_differs_from_numpy_jit_does_not(engine, regions, function, args):
    theirs = [np.full(71, value) for value in args]
    ours = [put(engine, array) for array in theirs]
    assert_alike(fetch(tw.jit(function)(*ours)), np.asarray(function(*theirs)), 0)
    assert_alike(list(map(fetch, ours)), theirs, 0)
    assert regions


@pytest.mark.parametrize(
    "ufunc",
    [*UFUNCS, *(getattr(scipy.special, name) for name in ("erf", "erfc", "expit"))],
    ids=lambda u: u.__name__,
)
def test_every_ufunc_has_numpys_types_and_values(ufunc, regions):
    """All the types go through one function, and so through few kernels."""
    rng, cases = np.random.default_rng(len(ufunc.__name__)), []
    for types in [
        ("float32", "float32"),
        ("int32", "int32"),
        ("float64", "int8"),
        *rng.choice(TYPES, (2, 2)),
    ]:
        operands = [
            (sample(37, dtype, seed) / (8 if dtype[0] == "f" else 1)).astype(dtype)
            for seed, dtype in enumerate(types)
        ]
        if ufunc in (np.power, np.reciprocal) and operands[ufunc.nin - 1].dtype.kind != "f":
            operands = [abs(x) if ufunc is np.power else x + 0.5 for x in operands]
        try:
            ufunc.resolve_dtypes((*(x.dtype for x in operands[: ufunc.nin]), *[None] * ufunc.nout))
            cases.append(operands[: ufunc.nin])
        except TypeError:
            continue
    assert cases
    assert_as_numpy(tw.jit(lambda cases: [ufunc(*operands) for operands in cases]), cases)
    assert regions or ufunc in (np.positive, np.spacing)  # One is no work, and one has no rule for halves.


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [f(x, 1) for f in (np.nansum, np.nanmean, np.nanstd, np.nanmax, np.nanargmin, np.nanprod)],
        lambda x: (
            np.nanvar(x, ddof=1),
            np.nanmin(x, 0),
            np.average(x[1], weights=abs(x[2])),
            np.ptp(x[1:], 0),
        ),
        lambda x: (np.nan_to_num(x / 0), np.nan_to_num(x, nan=2), np.isclose(x, x[1], 0.5, equal_nan=True)),
        lambda x: (np.select([x < 0, x < 5], [1, x], np.float64(7)), np.round(x / 7, 2), np.sinc(x / 3)),
        lambda x: np.piecewise(x, [x < 0, x > 3], [lambda v: -v, 2, np.sqrt]),
        lambda x: (
            np.diff(x, 2, prepend=0),
            *np.gradient(x, 0.5),
            np.trapezoid(x, dx=2),
            np.polyval([1, 2.5], x),
        ),
        lambda x: (
            x[:, :3] @ x[1:4, :2],
            np.cross(x[:, :3], x[:, 3:6]),
            np.outer(x[1], x[2]),
            x[1, :4].dot(x[2, :4]),
        ),
        lambda x: (
            np.hstack([x, x[:, :1]]),
            np.dstack([x, x]),
            np.column_stack([x[0], x[1]]),
            np.rot90(x) + 0,
        ),
        lambda x: (
            [np.pad(x, (2, 3), mode) for mode in ("reflect", "symmetric")]
            + [np.pad(x, 1, constant_values=(1, 2))]
        ),
        lambda x: (
            np.digitize(x, [9, 1, -4]),
            np.interp(x, [0, 1, 9], [3, 1, 2]),
            np.array([x[0], x[1] * 2]),
        ),
        lambda x: (x**2, x**-3, abs(x) ** 0.5, x**0, 1**x, 2.0**x, np.linalg.norm(x[1:], axis=1)),
        lambda x: (
            float(x[1:].mean()),
            int(x[1, 1]),
            x[1, 2].item(),
            np.float64(x),
            np.allclose(x, x),
            x[2, 2],
        ),
        lambda x: (
            x[x > 0].mean(),
            x[x > 0].std(),
            x[x < 3].max(),
            x[x[:, 1] > 0].sum(0),
            TABLE[x[1:].astype(np.uint8)],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_numpys_other_functions(function, regions):
    x = sample((5, 23))
    x[0, ::3] = np.nan
    assert_as_numpy(tw.jit(function), x, slack=32, scale=largest)
    assert regions


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * TABLE.item(3),
        lambda x: x[0] + np.arange(stop=20_000),
        lambda x: x[0] + np.arange(0, 20_000, None),
        lambda x: x[0] + np.arange(20_000, dtype=complex).astype(bool),
    ],
)
def test_rarer_forms_of_numpys_calls(function):
    assert_as_numpy(tw.jit(function), sample(9))


def masked(x, y):
    x[x < 0] = 0
    x[y > 0] *= np.sqrt(y[y > 0]) + 1
    x[y[:, 0] > 0, 1:3] = [1, 2]
    x[:, y[0] < 0] = -1


def through_views(x, y):
    inner, columns = x[1:-1, ::2], x.T
    before = x + 0
    inner += 1
    columns[0] = y[:, 1]
    x.reshape(-1)[5::7] = 9
    bits = y.view(np.uint32)
    bits &= 0x7FFFFFFF
    return inner * 2, before, y


def built(x, y):
    out = np.empty((*x.shape, 3), np.uint8)
    for channel in range(3):
        out[..., channel] = abs(x) * channel + 0.7
    border = np.ones(x.shape)
    border[1:-1, 1:-1] = 0
    return out, border * y, np.zeros_like(x, bool), np.full(x.shape, 2) + np.arange(x.size).reshape(x.shape)


def with_out(x, y):
    np.multiply(x, 2, x)
    np.clip(x, -5, 5, out=y)
    np.divide(x, y, out=x, where=y != 0)
    np.copyto(y, 3, where=x > 1)
    return np.add(x, y, out=np.empty(x.shape))


@pytest.mark.parametrize("function", [masked, through_views, built, with_out])
@pytest.mark.parametrize("shape", [(6, 37), (130, 131)])
def test_assignment(function, shape, regions):
    compiled = tw.jit(function)
    for seed in range(2):
        assert_as_numpy(compiled, sample(shape, seed=seed), sample(shape, seed=2))
    assert regions


def test_results_share_memory_as_numpys_do():
    def function(x):
        y = x * 2
        return x, x[1:].T, y, y[0], y, x.copy(), np.zeros(3)

    x, compiled = sample((4, 5)), tw.jit(function)
    for _ in range(2):
        same, view, y, row, again, copy, zeros = compiled(x)
        assert same is x and np.shares_memory(view, x) and again is y and np.shares_memory(row, y)
        assert not np.shares_memory(copy, x) and not zeros.any()
        zeros += 1


def test_arguments_that_share_memory():
    def function(a, b):
        a += 1
        return b * 2

    compiled, x = tw.jit(function), np.zeros(9)
    assert compiled(x, np.zeros(9)).tolist() == [0] * 9
    assert compiled(x, x).tolist() == [4] * 9
    assert compiled(x[::2], x[1::2]).tolist() == [4] * 4
    x = np.arange(4.0)
    assert compiled(x[1:], x[:-1]).tolist() == [0, 4, 6]


def test_a_write_through_a_reshape_is_lost_only_where_that_is_a_copy():
    def function(x):
        x.reshape(-1)[0] = 1

    compiled = tw.jit(function)
    assert_as_numpy(compiled, sample((3, 4)))
    assert_as_numpy(compiled, sample((4, 3)).T)


def written_first(x):
    y = np.zeros((3, 4), np.float32, "F")
    y[0] = 1
    return y


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[0, ::2],
        lambda x: (x * 2)[:, 0],
        lambda x: x.copy("F"),
        lambda x: np.asfortranarray(x) + 1,
        lambda x: np.zeros((3, 4), np.float32, "F"),
        lambda x: np.zeros((130, 131), np.float32, "F"),
        lambda x: np.diag(np.ones(4, np.float32))[:, [2, 1]],
        written_first,
        lambda x: x[:, [2, 1, 0]],
        lambda x: x[:, np.arange(3)] + 1,
        lambda x: np.lib.stride_tricks.sliding_window_view(x, (2, 2)) + 1,
    ],
)
def test_a_write_through_a_ravel_that_numpy_copies_is_lost(make):
    def function(x):
        y = make(x)
        y.ravel()[0] = x[1, 1]
        return y

    assert not make(sample((3, 4))).flags.c_contiguous
    assert_as_numpy(tw.jit(function), sample((3, 4)))


def test_the_ravel_of_a_vector_is_a_view_only_if_that_is_contiguous():
    def function(x):
        x.ravel()[0] = 1

    compiled = tw.jit(function)
    assert_as_numpy(compiled, sample(8))
    x = sample(8)
    compiled(x[::2])
    assert_alike(x, sample(8))


@pytest.mark.parametrize("key", [np.s_[:], np.s_[0, ::2], np.s_[:, ::2], np.s_[1:]])
def test_a_returned_ravel_is_a_view_only_where_numpys_is(key):
    x = sample((3, 4))
    found, expected = tw.jit(lambda x: x[key].ravel())(x), x[key].ravel()
    assert np.array_equal(found, expected) and np.shares_memory(found, x) == np.shares_memory(expected, x)


def test_a_selection_that_needs_no_cast_is_not_copied():
    def function(x):
        chosen = x[x > 0]
        same = chosen.astype(x.dtype, copy=False)
        same += 1
        return chosen.max()

    assert_as_numpy(tw.jit(function), sample(9))


def total_in_place(x):
    totals = np.zeros(2, np.int8)
    totals[0] = (x.astype(int) * 99).sum()


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x + 300, OverflowError),
        (lambda x: x.__iadd__(0.5), TypeError),
        (lambda x: x ** (x.astype(np.int8) - 50), ValueError),
        (lambda x: x[x], IndexError),
        (lambda x: x[x[1:] > 0].sum(), IndexError),
        (lambda x: x[x > 99].max(), ValueError),
        (lambda x: x + x[1:], ValueError),
        (lambda x: np.broadcast_to(x, (2, 9)).fill(0), ValueError),
        (lambda x: operator.iadd(x, x[None] * 2), ValueError),
        (lambda x: np.add(x[None], 1, out=x), ValueError),
        (total_in_place, OverflowError),
    ],
)
def test_what_numpy_refuses_raises_the_same_kind_of_error(function, error):
    for each in (function, tw.jit(function)):
        with pytest.raises(error):
            each(sample(9, np.uint8))


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda a, m: a @ m, [np.float16([[300, 200, 100]]), np.float16([[250], [-300], [1]])]),
        (lambda x: np.arange(0, 10, 1e-4, dtype=np.float16) * x, [np.float16([1])]),
        (np.interp, [np.array([-3.0, 4]), np.array([-np.inf, 0, 5]), np.array([1.0, 2, 7])]),
        (lambda x: np.float_power(x, 0.5), [np.array([-np.inf, 4])]),
        (lambda x: np.nanvar(x[x > 0], ddof=3), [np.array([1.0, 2, -1])]),
        (np.round, [np.array([True, False])]),
        (lambda x: np.select([x > 0], [x], -1), [np.uint8([1, 0])]),
        (lambda x: x if x.max() > 1 else -x, [sample(9)]),
        (lambda x: (x[x > 0], np.cumsum(x * 2) + 1, (x + 1).tolist(), x.item(2), x * 1j), [sample(9)]),
        (lambda x: (np.sum(a=x[x > 0]), np.where(x > 0, "a", "b"), x[np.where(x > 0)]), [sample(9)]),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_numpy_runs_the_cases_that_have_no_rule(function, args):
    assert_as_numpy(tw.jit(function), *args)


def test_a_contiguous_argument_is_not_copied():
    x = sample((3, 4))
    assert tw.jit(lambda x: (np.ascontiguousarray(x), x + 1))(x)[0] is x


@pytest.mark.parametrize("order", ["C", "F"])
def test_results_are_laid_out_as_numpys_are(order, regions):
    def function(x):
        return (
            x * 2 + 1,
            (x.T - 1).copy(),
            abs(x[::2, ::-1].T),
            x.sum(1) + 1,
            np.where(x > 0, x, 0).astype("f2"),
        )

    x = np.asarray(sample((5, 6, 7)), order=order)
    assert [each.strides for each in tw.jit(function)(x)] == [each.strides for each in function(x)]
    assert regions


def test_tilewises_functions_keep_their_own_rules():
    inner = tw.fuse(lambda a, k: (a - k) / 2)
    function = tw.jit(lambda x, k: tw.softmax(inner(x, k)) + tw.binary("add", x, 250) + tw.take(x, x % 3))
    for k in (30, 31):
        assert_as_numpy(function, sample(20, np.uint8), k)

"""Values as indices."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, fetch, put, sample

import tilewise as tw
from tilewise.primitives import ops


def indices(shape, extent, dtype=np.int64, seed=0):
    return (
        np.random.default_rng(seed)
        .integers(-extent * (np.dtype(dtype).kind == "i"), extent, shape)
        .astype(dtype)
    )


@pytest.mark.parametrize(
    ("table", "dtype", "shape", "index", "axis"),
    [
        ((200,), np.float32, (7, 131), np.int32, 0),
        ((256,), np.uint8, (1003,), np.uint8, 0),
        ((50, 136), ml_dtypes.bfloat16, (3, 11), np.int64, 0),
        ((50, 67), np.float64, (5,), np.uint64, 0),
        ((100, 3), np.uint8, (13, 41), np.int16, 0),
        ((9, 70), np.int16, (45,), np.int8, -1),
        ((4, 9, 5), np.float32, (), np.int64, 1),
        ((9,), np.bool_, (3,), np.int32, 0),
        ((9, 0), np.float32, (3,), np.int32, 0),
        ((0, 4), np.float32, (0,), np.int32, 0),
    ],
)
def test_take_gives_numpys_entries(engine, table, dtype, shape, index, axis):
    src = sample(table, dtype)
    picks = indices(shape, max(table[axis], 1), index)
    assert_same(tw.take(put(engine, src), put(engine, picks), axis), np.asarray(np.take(src, picks, axis)))


def test_tables_as_users_hold_them():
    base, picks = sample((40, 70)), indices((3, 33), 13)
    records = np.zeros(base.shape, "u1, f4")
    records["f1"] = base
    spread = np.broadcast_to(base[0], base.shape)
    for table in (base[::-3], base.T, base[:, ::-1], records["f1"], spread):
        for axis in (0, 1):
            assert_same(tw.take(table, picks[:, ::-1], axis), np.take(table, picks[:, ::-1], axis))
    assert_same(tw.take(base, -2), base[-2])
    assert_same(tw.take(base, picks, dtype="f16", layout="cba"), base[picks].astype(np.float16))


@pytest.mark.parametrize(("dtype", "layout"), [("s4", "ab"), ("f32", "aB16b"), ("f32", "Ab8a")])
@pytest.mark.parametrize("width", [64, 37])
def test_packed_and_blocked_tables(engine, dtype, layout, width):
    table, picks = sample((21, width)).clip(-8, 7), indices(9, 21)
    stored = tw.reorder(put(engine, table), layout, dtype)
    assert_same(tw.take(stored, put(engine, picks), dtype="f32"), table[picks])


def test_an_index_has_its_own_types_value(engine):
    table = put(engine, np.arange(200, dtype=np.int32))
    assert fetch(tw.take(table, put(engine, np.full(37, 128, np.uint8)))).tolist() == [128] * 37
    assert fetch(tw.take(table, put(engine, np.full(37, -1, np.int8)))).tolist() == [199] * 37


@pytest.mark.parametrize("bad", [np.int64(5), np.int64(-6), np.int64(2**62), np.uint64(2**64 - 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_index_out_of_range_reads_nothing(engine, bad, dtype):
    table, picks = np.arange(1, 6, dtype=dtype), np.zeros(100, bad.dtype)
    picks[[3, 99]] = bad
    out = put(engine, np.full(100, 7, dtype))
    tw.take(put(engine, table), put(engine, picks * 0), out=put(engine, np.empty(100, dtype)))
    args = (table, picks) if engine.kind == "cpu" else (put(engine, table), put(engine, picks))
    for function in (tw.take, tw.fuse(lambda t, i: t[i] + 0)):
        with pytest.raises(IndexError, match="out of range for axis 0, whose extent is 5") as caught:
            fetch(function(*args, out=out))
        assert isinstance(caught.value, tw.Error)
        nothing = np.nan if dtype is np.float32 else 0
        written = np.full(100, 7) if engine.kind == "cpu" else np.where(picks == 0, 1, nothing)
        assert_same(out, written.astype(dtype))


def test_every_call_is_checked_whatever_its_shape():
    for rows in range(3, 40):
        table = sample((rows, 4))
        assert_same(tw.take(table, np.arange(rows)), table)
        with pytest.raises(IndexError, match=f"index {rows} "):
            tw.take(table, np.arange(1, rows + 1))


def test_an_empty_table_has_no_entries(engine):
    args = put(engine, np.zeros((0, 3), np.float32)), put(engine, np.zeros(4, np.int32))
    with pytest.raises(IndexError, match="index 0 is out of range for axis 0, whose extent is 0"):
        fetch(tw.take(*args))


@pytest.mark.parametrize("picks", [np.float32([1]), np.array([True])])
def test_indices_are_integers(picks):
    with pytest.raises(tw.InvalidArguments, match=r"tw.take: indices must be integers"):
        tw.take(sample(4), picks)


def test_the_output_may_be_the_table(engine):
    table = sample(5000)
    memory = put(engine, table)
    tw.take(memory, put(engine, np.arange(5000)[::-1]), out=memory)
    assert_same(memory, table[::-1])


LOOKUPS = {
    "scaled rows": (lambda t, i: t[i] * t[i, :1], 1),
    "two axes": (lambda t, i: t[i, i // 2 + 1], 1),
    "apart": (lambda t, i: t.reshape(12, 5, 8)[i, 1:, i % 8], 1),
    "an integer apart": (lambda t, i: t.reshape(4, 10, 12)[2, :, i], 1),
    "a view": (lambda t, i: t.T[::2][i] + t.ravel()[i * 3, None], 1),
    "nested": (lambda t, i: t[i.ravel()[abs(i)]], 1),
    "along": (lambda t, i: np.take_along_axis(t[:5], i, 1), 1),
    "modes": (lambda t, i: np.take(t, i * 99, mode="clip") + np.take(t, i * 99, mode="wrap"), 1),
    "sorted": (lambda t, i: np.searchsorted(np.float32([-9, -1, 0, 0, 4]), t, "right"), 1),
    "computed": (lambda t, i: (t + 1)[i], 2),
    "reduced": (lambda t, i: t[i].sum(1), 1),
    "of an argmax": (lambda t, i: t[0][t.argmax(1)], 2),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_in_a_fused_function(engine, name):
    (function, kernels), table, picks = LOOKUPS[name], sample((12, 40)), indices((5, 9), 12, np.int32)
    fused, args = tw.fuse(function), (put(engine, table), put(engine, picks))
    assert_same(fused(*args), function(table, picks))
    assert len(fused.compile(*args).kernels) == kernels


@pytest.mark.parametrize("count", [1, 2, 7, 300])
def test_interp_gives_numpys_values(engine, count):
    rng = np.random.default_rng(count)
    xp, fp = np.sort(rng.normal(size=count)), rng.normal(size=count)
    fp[3:5] = np.inf
    x = np.concatenate([rng.normal(size=500) * 2, xp, [np.nan, np.inf, -np.inf]])
    for ends in ({}, {"left": -7.0, "right": 9.0})[: 1 + (engine.kind == "cpu")]:
        found = tw.fuse(lambda *args, ends=ends: np.interp(*args, **ends))(
            *(put(engine, a) for a in (x, xp, fp))
        )
        np.testing.assert_allclose(fetch(found), np.interp(x, xp, fp, **ends), 1e-14, 1e-15)
    assert len(tw.fuse(np.interp).compile(x, xp, fp).kernels) == 2  # the first makes a table of slopes


@pytest.mark.parametrize(
    ("dtype", "channels"), [(np.uint8, 3), (np.int8, 7), (np.float16, 3), (np.float32, 4), (np.float64, 2)]
)
def test_whole_pixels_are_fetched_with_a_lane_for_each_index(engine, dtype, channels):
    palette, picks = sample((channels, 50), dtype).T[::-1], indices((67, 71), 50, np.int32)
    fused = tw.fuse(lambda table, i: table[i])
    args = (palette, picks) if engine.kind == "cpu" else (put(engine, palette), put(engine, picks))
    assert_same(fused(*args), palette[picks])
    assert "concat" in fused.compile(*args).kernels[-1].name
    assert_same(tw.take(*args, dtype="f32"), palette[picks].astype(np.float32))


@pytest.mark.parametrize("channels", [(), (3,)])
def test_many_indices_are_checked_whether_or_not_the_result_is_new(channels):
    table, picks = sample((50, *channels), np.uint8), indices(9001, 50)
    out = np.full((9001, *channels), 7, np.uint8)
    picks[-1] = 50
    for given in (None, out):
        with pytest.raises(IndexError, match="index 50 is out of range"):
            tw.take(table, picks, out=given)
    assert np.all(out == 7)
    assert_same(tw.take(table, picks[:-1]), table[picks[:-1]])


def test_a_lookup_feeds_a_reduction_that_is_split(engine):
    points, centres, labels = sample((70_001, 8)), sample((10, 8), seed=1), indices(70_001, 10)
    spread = tw.fuse(lambda p, c, i: abs(p - c[i]).max() + (p * np.arange(8) > c[i]).sum())
    found = spread(*(put(engine, array) for array in (points, centres, labels)))
    assert_same(found, np.asarray(spread.__wrapped__(points, centres, labels), np.float32))


@pytest.mark.parametrize("count", [50, 300_001])
def test_an_ordered_sum_adds_as_numpy_does(engine, count):
    def add_at(dst, i, terms):
        return ops.scatter_into("ordered_sum", dst, {0: i}, 0, terms)

    dst, picks, terms = np.full(41, -0.0), abs(indices(count, 40)) % 40, sample(count, np.float64) / 4
    found = fetch(tw.fuse(add_at)(*(put(engine, array) for array in (dst, picks, terms))))
    np.add.at(dst, picks, terms)
    assert_same(found, dst)
    assert np.signbit(found[-1])


FEW_ENTRIES = {
    "rows": lambda x, w, i: (np.log(abs(x) + 1) - x.max(1, keepdims=True))[np.arange(3), i],
    "through views": lambda x, w, i: (x * w).astype(np.float16).T.reshape(300, 5, 3)[1:][i, i % 5, :2],
    "wide": lambda x, w, i: (x.astype(np.float64) / 3)[:, i],
}


@pytest.mark.parametrize("name", FEW_ENTRIES)
def test_only_the_entries_that_a_lookup_reads_are_computed(engine, name):
    function, arrays = FEW_ENTRIES[name], (sample((3, 1500)), sample(1500, seed=1), indices(3, 299))
    fused, operands = tw.fuse(function), [put(engine, array) for array in arrays]
    np.testing.assert_allclose(fetch(fused(*operands)), function(*arrays), rtol=1e-6, strict=True)
    assert len(fused.compile(*operands).kernels) == (2 if name == "rows" else 1)

"""Batch norm and group norm, against an exact oracle and PyTorch."""

import dataclasses
import pickle

import harness
import norm_oracle
import numpy as np
import pytest
from norm_oracle import assert_within, hard_sources
from support import assert_same, fetch, normal, put

import tilewise as tw
from tilewise.functions.reductions import batch_norm, group_norm

D = tw.MemoryDesc


def norm(x, groups, *parameters, **options):
    """The results of a group norm, or of a batch norm if there are no groups."""
    if groups is None:
        return batch_norm(x, *parameters, **options)
    return (group_norm(x, groups, *parameters, **options),)


@pytest.mark.parametrize("groups", [None, 2])
def test_hard_sources_keep_the_bounds_in_f32(engine, groups):
    check_hard_sources(engine, groups, np.float32)


@pytest.mark.parametrize("groups", [None, 2])
def test_hard_sources_keep_the_bounds_in_f64(quick_engine, groups):
    check_hard_sources(quick_engine, groups, np.float64)


def check_hard_sources(engine, groups, dtype):
    shape = (3, 6, 5, 7)
    weight, bias = normal((2, 6), dtype)
    weight[1] *= np.finfo(dtype).max / 1e3
    for name, x, eps in hard_sources(shape, dtype):
        if name == "subnormal":  # The manual excepts huge weights there.
            weight[1] = 1e20
        found = norm(put(engine, x), groups, put(engine, weight), put(engine, bias), eps=float(eps))
        for result, expected in zip(found, norm_oracle.forward(x, groups, weight, bias, eps), strict=False):
            assert_within(fetch(result), expected, dtype, name)


@pytest.mark.parametrize("groups", [None, 4])
def test_bits_do_not_depend_on_the_layout(quick_engine, groups):
    x, (weight, bias) = normal((3, 20, 9, 11)) + 50, normal((2, 20))
    expected = norm(x, groups, weight, bias)
    for layout in ("acdb", "aBcd16b"):
        src = harness.put(quick_engine, x, "f32", layout)  # It has NaN in its padding.
        found = norm(src, groups, put(quick_engine, weight), put(quick_engine, bias))
        assert found[0].desc == src.desc
        assert found[0].tobytes() == put(quick_engine, expected[0], layout).tobytes()
        for statistic, wanted in zip(found[1:], expected[1:], strict=True):
            assert_same(statistic, wanted)


@pytest.mark.parametrize("groups", [None, 2])
def test_long_rows_keep_their_bits_in_any_layout_and_on_any_threads(groups):
    x = normal((3, 4, 300, 301)) + 1000
    expected, threads = norm(x, groups)[0], tw.get_num_threads()
    rows = x.astype(float).swapaxes(0, 1) if groups is None else x.astype(float).reshape(6, 2, 300, 301)
    exact = (rows - rows.mean((1, 2, 3), keepdims=True)) / np.sqrt(rows.var((1, 2, 3), keepdims=True) + 1e-5)
    assert abs(expected - (exact.swapaxes(0, 1) if groups is None else exact.reshape(x.shape))).max() < 1e-6
    try:
        tw.set_num_threads(1 if threads > 1 else 3)
        assert_same(norm(tw.reorder(x, layout="nhwc"), groups)[0], expected)
    finally:
        tw.set_num_threads(threads)


@pytest.mark.parametrize("shape", [(9, 6), (4, 6, 37), (2, 6, 3, 4, 5)])
def test_any_rank_agrees_with_pytorch(torch, shape):
    x, weight, bias, mean = (torch.from_numpy(normal(s, seed=n)) for n, s in enumerate((shape, 6, 6, 6)))
    functional, var = torch.nn.functional, mean * mean
    for groups in (1, 2, 6):
        expected = functional.group_norm(x.double(), groups, weight.double(), bias.double()).float()
        torch.testing.assert_close(group_norm(x, groups, weight, bias), expected)
    found = batch_norm(x, weight, bias, mean=mean, var=var)
    torch.testing.assert_close(found[0], functional.batch_norm(x, mean, var, weight, bias))
    assert found[1] is mean
    assert found[2] is var
    dst, mean, inverse = torch.native_batch_norm(x, weight, bias, None, None, True, 0, 1e-5)
    torch.testing.assert_close(batch_norm(x, weight, bias), (dst, mean, inverse**-2 - 1e-5))


@pytest.mark.parametrize(
    ("source", "dtype", "result", "arithmetic"),
    [("f2", None, "f2", "f4"), ("u1", None, "f4", "f4"), ("i4", None, "f4", "f8"), ("f4", "f64", "f8", "f8")],
)
def test_types(source, dtype, result, arithmetic):
    x = (normal((3, 4, 5)) * 20 + 100).astype(source) + np.array(2**30 * (source == "i4"), source)
    for groups in (None, 2):
        found = norm(x, groups, 2.0, dtype=dtype)
        assert [array.dtype for array in found] == [result, "f4", "f4"][: len(found)]
        expected = norm_oracle.forward(x, groups, np.full(4, 2), np.zeros(4), 1e-5)
        for array, pair in zip(found, expected, strict=False):
            assert_within(array, pair, arithmetic)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nan_and_infinities_spoil_only_their_own_rows(quick_engine, dtype):
    x, (weight, bias) = normal((3, 6, 5, 7), dtype), (put(quick_engine, p) for p in normal((2, 6), dtype))
    x[0, 0, 0, 0], x[1, 1, 2, 2], x[2, 3, 0, 0] = np.inf, np.nan, -np.inf
    dst, mean, var = map(fetch, batch_norm(put(quick_engine, x), weight, bias))
    is_spoilt = np.array([1, 1, 0, 1, 0, 0], bool)
    assert (np.isnan(dst) == is_spoilt[:, None, None]).all()
    assert_same(mean[is_spoilt], np.array([np.inf, np.nan, -np.inf], dtype))
    assert_same(np.isnan(var), is_spoilt)
    dst = fetch(group_norm(put(quick_engine, x), 2, weight, bias))
    assert (np.isnan(dst).reshape(6, -1).T == [1, 0, 1, 0, 0, 1]).all()


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (2, 0, 3)])
def test_empty_tensors(shape):
    x, weight = np.zeros(shape, np.float32), np.ones(shape[1], np.float32)
    dst, mean, var = batch_norm(x, weight)
    assert dst.shape == group_norm(x, 2, weight).shape == batch_norm(x, mean=mean, var=var)[0].shape == shape
    for statistic in (mean, var):
        assert_same(statistic, weight * np.nan)


def test_given_statistics_take_one_pointwise_kernel(engine):
    x, (weight, bias, mean) = normal((3, 6, 5, 7)), normal((3, 6, 1, 1), seed=1)
    var = mean * mean
    x[0, 0], mean[0], var[0] = 3e38, -3e38, 1e38  # The difference overflows, but not the result.
    z = (x.astype(float) - mean) / np.sqrt(var.astype(float) + 1e-5)
    operands = [put(engine, x), *(put(engine, p.ravel()) for p in (weight, bias, mean, var))]
    fused = tw.fuse(lambda x, w, b, mean, var: batch_norm(x, w, b, mean=mean, var=var)[0])
    assert (
        abs(fetch(fused(*operands)) - (z * weight + bias)) <= 6 * 2**-24 * (abs(z * weight) + abs(bias))
    ).all()
    (kernel,) = fused.compile(*operands).kernels
    assert "fold" not in str(kernel.plan())


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nChw16c"])
@pytest.mark.parametrize("groups", [None, 32])
def test_the_source_is_read_twice(layout, groups):
    src, weight = D((32, 64, 112, 112), "f32", layout), D((64,), "f32")
    name = "group_norm" if groups else "batch_norm"
    op = tw.Normalization(name, src, weight, weight, groups=groups, statistics=not groups)
    passes = [round(stage.nbytes / src.nbytes, 1) for stage in op.plan.stages]
    assert list(filter(None, passes)) == [1, 2]
    assert len(passes) <= 5


def test_out_may_be_the_source_and_may_hold_the_statistics():
    x = normal((3, 6, 5, 7))
    expected = batch_norm(x)
    out = x.copy(), np.empty(6, np.float32), np.empty(6, np.float32)
    for found, array, wanted in zip(batch_norm(out[0], out=out), out, expected, strict=True):
        assert found is array
        assert_same(found, wanted)
    y = x.copy()
    dst, _, var = batch_norm(y, out=y)
    assert dst is y
    assert_same(var, expected[2])
    y = x.copy()
    assert_same(group_norm(y, 3, out=y), group_norm(x[::-1], 3, layout="nhwc")[::-1])


def test_one_trace_serves_every_shape(traces):
    @tw.fuse
    def block(x, weight):
        dst, _, var = batch_norm(np.maximum(group_norm(x + x, 2, weight), 0), weight)
        return dst, var

    for shape in ((2, 4, 3, 3), (3, 6, 2, 5), (3, 6, 4, 5)):
        x, weight = normal(shape), normal(shape[1])
        dst, _, var = batch_norm(np.maximum(group_norm(x + x, 2, weight), 0), weight)
        for found, expected in zip(block(x, weight), (dst, var), strict=True):
            assert_same(found, expected)
    assert len(traces) == 1
    with pytest.raises(tw.InvalidArguments, match="5 channels do not make 2 equal groups"):
        block(normal((2, 5, 3, 3)), normal(5))
    with pytest.raises(tw.InvalidArguments, match=r"has shape \(2,\); expected \(4,\)"):
        block(normal((2, 4, 3, 3)), normal(2))


def test_under_jit(forced):
    def block(x):
        dst, mean, _ = batch_norm(x + x)
        return group_norm(dst, 2) + mean[:, None]

    x = normal((3, 4, 5))
    assert_same(tw.jit(block)(x), block(x))


@pytest.mark.parametrize(
    "options", [{"groups": 3}, {}, {"mean": D((6,), "f32"), "var": 2.0}], ids=["group", "batch", "given"]
)
def test_descriptors_take_attributes(quick_engine, options):
    x, weight = (normal((3, 6, 5, 7)) * 30).astype(np.int8), normal(6)
    attr = tw.Attr(src=tw.Scale(0.25), post_ops=[tw.PostOp.eltwise("relu")], dst=tw.Scale(0.125))
    name = "group_norm" if "groups" in options else "batch_norm"
    op = tw.Normalization(name, D(x.shape, "s8", "nhwc"), D((6,), "f32"), attr=attr, **options)
    assert op == eval(repr(op), vars(tw)) == pickle.loads(pickle.dumps(op))
    assert op.dst == op.src
    inputs = [put(quick_engine, x, "nhwc"), *[put(quick_engine, weight)] * (len(op.inputs) - 1)]
    found = quick_engine.create_memory(op.dst)
    quick_engine.primitive_desc(op).create().execute(*inputs, dst=found)
    given = {"mean": weight, "var": 2.0} if "mean" in options else {}
    real = norm(x * np.float32(0.25), options.get("groups"), weight, **given)[0]
    assert_same(found, tw.quantize(np.maximum(real, 0), 0.125))


@pytest.mark.parametrize("weight_type", [np.float32, np.float64])
def test_a_descriptor_writes_the_statistics_from_the_same_passes(quick_engine, weight_type):
    x, weight = normal((3, 6, 5, 7)), normal(6, weight_type)
    inputs = put(quick_engine, x), put(quick_engine, weight)
    attr = tw.Attr(post_ops=[tw.PostOp.eltwise("relu")])
    op = tw.Normalization("batch_norm", inputs[0].desc, inputs[1].desc, attr=attr, statistics=True)
    outputs, primitive = (
        tuple(map(quick_engine.create_memory, op.outputs)),
        quick_engine.primitive_desc(op).create(),
    )
    primitive.execute(*inputs, dst=outputs)
    dst, *statistics = batch_norm(x, weight)
    for found, expected in zip(outputs, (np.maximum(dst, 0), *statistics), strict=True):
        assert_same(found, expected)
    assert len(op.plan.stages) == len(dataclasses.replace(op, statistics=False).plan.stages)
    with pytest.raises(tw.InvalidArguments, match="dst is a tuple"):
        primitive.execute(*inputs, dst=outputs[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: batch_norm(x[0, 0]), "needs an axis of samples and one of channels"),
        (lambda x: batch_norm(x, x[0]), r"weight has shape \(6, 5\); expected \(6,\)"),
        (lambda x: batch_norm(x, None, x[0, 0]), r"has shape \(5,\); expected \(6,\)"),
        (lambda x: batch_norm(x, mean=0.0), "both mean and var"),
        (lambda x: batch_norm(x, var=1.0), "both mean and var"),
        (lambda x: batch_norm(x, mean=0.0, var=x[0, 0]), r"has shape \(5,\); expected \(6,\)"),
        (lambda x: batch_norm(x, mean=0.0, var=1.0, out=(x, x[0, :, 0].copy())), "unless those are given"),
        (lambda x: batch_norm(x, eps=-1.0), "eps must be finite and not negative"),
        (lambda x: group_norm(x, 4), "6 channels do not make 4 equal groups"),
        (lambda x: group_norm(x, 0), "groups must be at least 1"),
        (lambda x: group_norm(x, 2.0), "groups must be an integer"),
        (lambda x: tw.Normalization("group_norm", D(x.shape, "f32")), "groups must be an integer"),
        (lambda x: tw.Normalization("batch_norm", D(x.shape, "f32"), axis=2), "batch_norm takes no axis"),
        (
            lambda x: tw.Normalization("batch_norm", D(x.shape, "f32"), mean=0.0, var=1.0, statistics=True),
            "no given mean",
        ),
        (lambda x: tw.Normalization("layer_norm", D(x.shape, "f32"), groups=2), "layer_norm takes no groups"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        call(normal((2, 6, 5)))

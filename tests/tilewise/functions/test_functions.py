"""What the array functions give back, and the odd arrays that they take."""

import itertools

import numpy as np
import pytest
from conftest import need
from support import assert_same, peak_bytes, put, sample

import tilewise as tw

CPU = tw.engine("cpu")
NCHW, NHWC = (240, 80, 20, 4), (240, 4, 60, 12)
# Each function on two tensors of one shape, and the same in NumPy.
CALLS = {
    "reorder": (lambda a, b, **k: tw.reorder(a, **k), lambda a, b: a),
    "concat": (lambda a, b, **k: tw.concat([a], **k), lambda a, b: a),
    "sum": (lambda a, b, **k: tw.sum([a, b], [2, -1], **k), lambda a, b: 2 * a - b),
    "eltwise": (lambda a, b, **k: tw.eltwise("abs", a, **k), lambda a, b: abs(a)),
    "backward": (lambda a, b, **k: tw.eltwise_backward("square", a, src=b, **k), lambda a, b: 2 * a * b),
    "binary": (lambda a, b, **k: tw.binary("sub", a, b, **k), lambda a, b: a - b),
    "select": (lambda a, b, **k: tw.select(a, b, 1.0, **k), lambda a, b: np.where(a, b, 1)),
    "quantize": (lambda a, b, **k: tw.quantize(a, 0.5, dtype="f32", **k), lambda a, b: a * 2),
    "dequantize": (lambda a, b, **k: tw.dequantize(a, 0.5, **k), lambda a, b: a / 2),
}
every_function = pytest.mark.parametrize(("call", "formula"), CALLS.values(), ids=CALLS)


@every_function
def test_memory_in_gives_memory_out_on_its_engine(engine, call, formula):
    a, b = sample((3, 20)), sample((3, 20), seed=1)
    src, other = put(engine, a), put(engine, b)
    result = call(src, other)
    assert (type(result), result.engine) == (tw.Memory, engine)
    assert_same(result, formula(a, b))
    assert call(src, other, out=src) is src
    assert_same(src, formula(a, b))


@pytest.mark.parametrize("shape", [(), (0,), (0, 16, 8, 8), (3, 0, 2), (1,) * 11 + (2,)])
@pytest.mark.parametrize("name", CALLS)
def test_empty_rank_0_and_rank_12(name, shape):
    (call, formula), a, b = CALLS[name], sample(shape), sample(shape, seed=1)
    if name == "concat" and not shape:
        with pytest.raises(tw.InvalidArguments, match="rank 0"):
            call(a, b)
    else:
        assert_same(call(np.asarray(a), np.asarray(b)), np.asarray(formula(a, b)))


def test_empty_tensors_on_every_engine(engine):
    empty, full = put(engine, sample((0, 5))), put(engine, sample((2, 5)))
    assert_same(tw.eltwise("relu", empty, layout="aB4b"), sample((0, 5)))
    assert_same(tw.concat([empty, full, empty]), sample((2, 5)))


@every_function
def test_record_fields_and_unaligned_arrays(call, formula):
    records = np.zeros((3, 20), [("flag", "u1"), ("a", "f4"), ("out", "f4")])
    records["flag"], records["a"] = 9, sample((3, 20))
    b = np.ndarray((3, 20), np.float32, bytearray(241), 1)
    b[...] = sample((3, 20), seed=1)
    call(records["a"][::-1], b, out=records["out"])
    assert_same(records["out"], formula(sample((3, 20))[::-1], b))
    assert_same(records["a"], sample((3, 20)))
    assert (records["flag"] == 9).all()


@every_function
def test_nothing_the_size_of_a_tensor_is_allocated(call, formula):
    a, b, out = sample((512, 512)), sample((512, 512)), np.empty((512, 512), np.float32)
    assert peak_bytes(lambda: call(a, b, out=out)) < a.nbytes / 50
    assert peak_bytes(lambda: call(a, b, out=a)) < a.nbytes / 50
    assert a.nbytes <= peak_bytes(lambda: call(a, b)) < a.nbytes * 1.02


def test_the_result_is_of_the_first_arrays_kind_unless_blocked_or_packed():
    x = sample((4, 6))
    assert type(tw.binary("add", 1, x)) is np.ndarray
    assert type(tw.binary("add", x, put(CPU, x))) is np.ndarray
    assert type(tw.binary("add", put(CPU, x), x)) is tw.Memory
    assert tw.reorder(x, "aB4b").desc == tw.MemoryDesc((4, 6), "f32", "aB4b")
    assert tw.quantize(x, 1.0, dtype="s4").desc == tw.MemoryDesc((4, 6), "s4")
    assert_same(tw.binary("add", np.float32(1), 2), np.array(3, np.float32))


def test_default_layouts():
    first = sample((2, 3, 4, 5))
    last = tw.reorder(first, "nhwc")
    assert (last.shape, last.strides) == (first.shape, NHWC)
    assert tw.reorder(last).strides == NCHW
    assert tw.reorder(first.transpose(0, 3, 1, 2)).flags.c_contiguous
    for name, (call, _) in CALLS.items():
        assert call(last, last).strides == (NCHW if name == "reorder" else NHWC), name
        assert call(last, last, layout="nchw").strides == NCHW, name
    assert tw.binary("add", first, last).strides == NCHW
    assert tw.binary("add", sample((3, 1, 1)), last).strides == NHWC
    assert tw.eltwise("abs", last[:, ::-1]).strides == NHWC
    assert tw.binary("add", sample((4, 1)), sample((1, 5))).flags.c_contiguous


def test_default_types_follow_pytorch():
    torch = need("torch")
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    tensors = [torch.ones(shape, dtype=getattr(torch, name)) for name in names for shape in [(), (2,)]]
    for a, b in itertools.product(tensors, [*tensors, True, 3, 2**40, 0.5]):
        terms = [tw.MemoryDesc(x.shape, x.dtype) if torch.is_tensor(x) else x for x in (a, b)]
        expected = tw.MemoryDesc((), torch.result_type(a, b)).dtype
        assert tw.Binary("mul", *terms).dst.dtype == expected, (a, b)
        assert tw.Select(tw.MemoryDesc((2,), "f64"), *reversed(terms)).dst.dtype == expected, (a, b)
        assert tw.Binary("lt", *terms).dst.dtype == "bool"


def test_other_default_types():
    whole, half = sample(4, np.int16), sample(4, np.float16)
    assert tw.eltwise("exp", whole).dtype == np.float32
    assert tw.eltwise("relu", whole).dtype == np.int16
    assert tw.quantize(half, 1.0).dtype == np.int8
    assert tw.dequantize(whole, half).dtype == np.float32
    assert tw.concat([whole, half]).dtype == np.float16
    assert tw.binary("mul", half, np.float64(2)).dtype == np.float16


def test_numbers_may_change_between_calls(engine):
    x = sample(20)
    src = put(engine, x)
    for number in (2.0, -3.0, 0.5):
        assert_same(tw.eltwise("linear", src, beta=number), x + number)
        assert_same(tw.sum([src, src], np.array([number, 1])), x * number + x)


@pytest.mark.parametrize(("count", "into"), [(9, 8), (300, 0), (300, 150), (300, 299)])
def test_sums_of_many_inputs(engine, count, into):
    arrays, scales = sample((count, 40)), sample(count, seed=1)
    srcs = [put(engine, array) for array in arrays]
    assert_same(tw.sum(srcs, scales, out=srcs[into]), scales @ arrays)


def test_a_long_sum_is_rounded_once():
    arrays = [np.full(20, value, np.float16) for value in [2048] + [1] * 200]
    assert_same(tw.sum(arrays), np.full(20, 2248, np.float16))
    arrays = [np.full(20, value, np.int8) for value in [100] * 60 + [-100] * 59]
    assert_same(tw.sum(arrays), np.full(20, 100, np.int8))


@pytest.mark.parametrize(("dtype", "most"), [(np.float32, 0.5), (np.float16, 2.5)])
def test_a_long_sum_accumulates_in_its_result_if_that_is_wide_enough(dtype, most):
    arrays = [sample((256, 256), dtype)] * 300
    out = np.empty_like(arrays[0])
    assert peak_bytes(lambda: tw.sum(arrays, out=out)) < most * out.size * 4
    assert_same(out, arrays[0] * 300)


def test_columns_of_one_matrix_are_not_copied():
    x = sample((512, 512))
    left, right = x[:, :256], x[:, 256:]
    expected = np.maximum(left, right)
    assert peak_bytes(lambda: tw.binary("max", left, right, out=left)) < x.nbytes / 50
    assert_same(left, expected)


def test_overlapping_operands_are_read_first():
    x = np.arange(10000, dtype=np.float32).reshape(100, 100)
    assert tw.binary("add", x, x.T, out=x).sum(dtype=np.float64) == 99990000
    x = sample(100)
    expected = np.roll(x, 30)
    assert_same(tw.concat([x[70:], x[:70]], out=x), expected)
    expected = x - x[:1]
    assert_same(tw.binary("sub", x, x[:1], out=x), expected)

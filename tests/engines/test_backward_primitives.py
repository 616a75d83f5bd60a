"""`Backward`, as a record and as a primitive."""

import pickle

import numpy as np
import pytest
from gradient_cases import arguments_of, assert_as_differences
from harness import preferring, sample
from support import assert_same, fetch, put, registered

import tilewise as tw
from tilewise import Attr, MemoryDesc, PostOp, Scale
from tilewise.primitives.descriptors.backward import Backward

CPU = tw.engine("cpu")
X, ROW, ONE = MemoryDesc((3, 4), "f64"), MemoryDesc((4,), "f64"), MemoryDesc((), "f64")
BLOCKED, IMAGES = MemoryDesc((3, 4), "f64", "Ab2a"), MemoryDesc((2, 4, 3), "f64", "acb")
CODES = MemoryDesc((3, 4), "s8")
STEPS = Attr(src=Scale(ROW, axis=1), post_ops=[PostOp.binary("mul", ROW), PostOp.eltwise("elu", 0.5)])
OPERATIONS = [
    tw.Reorder(X, BLOCKED),
    tw.Reorder(CODES, X, attr=STEPS),
    tw.Concat([X, BLOCKED], 1),
    tw.Sum([X, X], [2.0, ONE]),
    tw.Eltwise("swish", BLOCKED, alpha=1.5),
    tw.EltwiseBackward("tanh", X, X),
    tw.Binary("div", X, ROW),
    tw.Binary("sub", 2.0, X, attr=Attr(post_ops=[PostOp.eltwise("tanh"), PostOp.binary("max", ONE)])),
    tw.Select(CODES, ROW, X),
    tw.Reduction("mean", X, 0, ROW, attr=STEPS),
    tw.Reduction("max", X, block=(2, 3)),
    tw.Softmax(X, 0, X, log=True, attr=STEPS),
    tw.Normalization("layer_norm", X, ROW, ROW),
    tw.Normalization("rms_norm", X, ROW, dst=X, attr=STEPS),
    tw.Normalization("group_norm", IMAGES, ROW, ROW, groups=2),
    tw.Normalization("batch_norm", IMAGES, ROW, ROW),
    tw.Scan("max", X),
    tw.Scan("prod", X, 0, reverse=True),
]


def memory(engine, desc, values):
    return tw.reorder(values, out=engine.create_memory(desc))


def check_against_finite_differences(engine, op):
    diff_dst, *arrays = arguments_of([desc.shape for desc in (op.dst, *op.inputs)])
    backward = Backward(op)
    assert list(backward.outputs) == [desc for desc in op.inputs if desc.dtype.is_float]
    gradients = [engine.create_memory(desc) for desc in backward.outputs]
    inputs = [memory(engine, *pair) for pair in zip((op.dst, *op.inputs), (diff_dst, *arrays), strict=True)]
    engine.primitive_desc(backward).create().execute(*inputs, dst=gradients)

    def forward(*floating):
        remaining, result = iter(floating), CPU.create_memory(op.dst)
        pairs = zip(op.inputs, arrays, strict=True)
        inputs = [memory(CPU, desc, next(remaining) if desc.dtype.is_float else x) for desc, x in pairs]
        CPU.primitive_desc(op).create().execute(*inputs, dst=result)
        return fetch(result)

    floating = [x for x, desc in zip(arrays, op.inputs, strict=True) if desc.dtype.is_float]
    with preferring(CPU, "reference"):
        assert_as_differences(list(map(fetch, gradients)), forward, [diff_dst], floating, repr(op))


@pytest.mark.parametrize("op", OPERATIONS, ids=lambda op: op.kind)
def test_a_backward_pass_agrees_with_finite_differences(op):
    with preferring(CPU, "reference"):
        check_against_finite_differences(CPU, op)


def test_a_compiled_backward_pass_agrees_with_finite_differences(engine):
    for op in sample(engine, OPERATIONS, 2, 1):
        check_against_finite_differences(engine, op)


def test_it_is_a_record():
    records = [Backward(op) for op in OPERATIONS]
    records.append(Backward(tw.Binary("mul", X, ROW), (None, ROW), diff_dst=BLOCKED))
    assert len(set(records)) == len(records)
    for record in records:
        for same in eval(repr(record), vars(tw) | {"Backward": Backward}), pickle.loads(pickle.dumps(record)):
            assert same == record and hash(same) == hash(record)
    with pytest.raises(AttributeError):
        records[0].op = None


def test_an_input_whose_values_are_not_needed_may_be_left_out():
    backward = Backward(tw.Reduction("mean", X, 0))
    assert backward.inputs == (ROW,) and backward.dst == X
    primitive, diff_dst = CPU.primitive_desc(backward).create(), np.arange(4.0)
    for others in (), (None,), (np.ones((3, 4)),):
        gradient = np.empty((3, 4))
        primitive.execute(diff_dst, *others, dst=gradient)
        assert_same(gradient, np.tile(diff_dst / 3, (3, 1)))
    assert Backward(tw.Normalization("layer_norm", X, ROW, ROW)).inputs == (X, X, ROW)


def test_gradients_may_be_skipped_or_be_wider_and_a_call_may_be_bound(engine):
    half = MemoryDesc((4,), "f16")
    backward = Backward(tw.Binary("mul", half, half), (MemoryDesc((4,), "f32", "any"), None))
    assert backward.inputs == (half, half)
    diff_dst, b = put(engine, np.float16([1, 2, 3, 4])), put(engine, np.full(4, 60000, np.float16))
    gradient = engine.create_memory(backward.dst[0])
    run = engine.primitive_desc(backward).create().bind(diff_dst, None, b, dst=(gradient, None))
    for values in [1, 2, 3, 4], [5, 6, 7, 8]:
        tw.reorder(np.float16(values), out=diff_dst)
        run()
        assert_same(gradient, np.float32(values) * 60000)


def test_the_old_destination_of_a_sum_is_an_input_only_if_it_matters():
    assert Backward(tw.Eltwise("exp", ROW, attr=Attr(post_ops=[PostOp.sum()]))).inputs == (ROW, ROW)
    backward = Backward(tw.Eltwise("neg", ROW, attr=Attr(post_ops=[PostOp.sum(2), PostOp.eltwise("square")])))
    diff_dst, src, old = arguments_of([(4,)] * 3)
    gradient = np.empty(4)
    with preferring(CPU, "reference"):
        CPU.primitive_desc(backward).create().execute(diff_dst, src, old, dst=gradient)
    np.testing.assert_allclose(gradient, -2 * (2 * old - src) * diff_dst)


class SplitInNumPy(tw.Implementation):
    name = "split"

    def decline(self, op, engine):
        return None if isinstance(op, Backward) and op.op.kind == "concat" else "it is not a split"

    def create(self, op, engine):
        def run(diff_dst, dst, stream):
            for part, gradient in zip(np.split(diff_dst.numpy(), len(dst)), dst, strict=True):
                if gradient is not None:
                    gradient.numpy()[...] = part

        return run


def test_a_users_implementation_can_serve_it():
    with registered(CPU, "elementwise", SplitInNumPy()):
        desc = CPU.primitive_desc(Backward(tw.Concat([ROW] * 3), (ROW, None, ROW)))
    first, last = np.empty(4), np.empty(4)
    desc.create().execute(np.arange(12.0), dst=(first, None, last))
    assert desc.name == "split" and [*first, *last] == [0, 1, 2, 3, 8, 9, 10, 11]


MUL = tw.Binary("mul", X, X)
ARRAY = np.ones((3, 4))
REFUSED = {
    "round has no gradient": lambda: Backward(tw.Eltwise("round", X)),
    "argmax, whose result is s64, has no gradient": lambda: Backward(tw.Reduction("argmax", X)),
    "quantize, whose result is s8, has no": lambda: Backward(tw.Softmax(X, attr=Attr(dst=Scale(0.5)))),
    "this reorder has no floating input": lambda: Backward(tw.Reorder(CODES, X)),
    "op must be a forward operation": lambda: Backward(tw.softmax),
    "each of the 2 floating inputs": lambda: Backward(MUL, X),
    "must have a floating type": lambda: Backward(MUL, (X, CODES)),
    "the destination has shape": lambda: Backward(MUL, (X, ROW)),
    "diff_dst has shape": lambda: Backward(MUL, diff_dst=ROW),
    "takes diff_dst and 2 inputs": lambda: execute(ARRAY, dst=(ARRAY, ARRAY)),
    "dst must have 2 entries": lambda: execute(ARRAY, ARRAY, ARRAY, dst=ARRAY),
    "dst does not match its descriptor": lambda: execute(ARRAY, ARRAY, ARRAY, dst=(ARRAY.copy(), ARRAY[0])),
}


def execute(*inputs, dst):
    CPU.primitive_desc(Backward(MUL)).create().execute(*inputs, dst=dst)


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_wrong_is_refused_by_name(message):
    with pytest.raises(tw.InvalidArguments, match=message):
        REFUSED[message]()

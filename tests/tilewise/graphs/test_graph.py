"""Graphs that are built an operation at a time."""

import numpy as np
import pytest
from harness import budget
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, count_calls, fetch, peak_bytes, put, sample

import tilewise as tw

DESC = tw.MemoryDesc((4, 20), "f32")
TYPES = ["f32", "f32", "f16", "bf16", "u8", "s16", "s32"]


def descriptor(array):
    return tw.MemoryDesc(array.shape, array.dtype)


def draw_step(draw, shapes):
    """A function of the list of earlier values, which serves for a graph's values and for Memory alike."""

    def pick(fits=lambda shape: True):
        return draw(st.sampled_from([n for n in reversed(range(len(shapes))) if fits(shapes[n])]))

    a = pick()
    shape = shapes[a]

    def fitting(other):
        return all(x == y or 1 in (x, y) for x, y in zip(shape[::-1], other[::-1], strict=False))

    b, twin, dtype = pick(fitting), pick(shape.__eq__), draw(st.sampled_from(TYPES))
    axis, number = draw(st.integers(0, len(shape) - 1)), draw(st.sampled_from([0.5, 3, -2.25]))
    layout = draw(st.sampled_from(["ab", "ba", "aB4b"])) if len(shape) == 2 else None
    binary = draw(st.sampled_from(["add", "sub", "mul", "div", "min", "max", "lt"]))
    eltwise = draw(st.sampled_from(["relu", "abs", "tanh", "square", "gelu"]))
    steps = {
        "binary": lambda v: tw.binary(binary, v[a], v[b]),
        "concat": lambda v: tw.concat([v[a], v[twin]], axis),
        "eltwise": lambda v: tw.eltwise(eltwise, v[a]),
        "number": lambda v: tw.binary(binary, v[a], number, dtype=dtype),
        "cast": lambda v: tw.reorder(v[a], layout, dtype),
        "sum": lambda v: tw.sum([v[a], v[twin], v[a]], [number, 1, 2]),
        "select": lambda v: tw.select(v[twin], v[a], v[b]),
        "quantize": lambda v: tw.quantize(v[a], number, 3),
        "dequantize": lambda v: tw.dequantize(v[a], v[twin], 1),
    }
    return steps[draw(st.sampled_from(list(steps)))]


def check_random_graph(engine, draw):
    graph, values, symbols = tw.Graph(engine), [], []
    for seed, shape in enumerate(
        [(3, 18), *draw(st.lists(st.sampled_from([(3, 18), (18,), (3, 1)]), max_size=2))]
    ):
        dtype = tw.MemoryDesc((), draw(st.sampled_from(TYPES))).dtype.numpy
        layout = draw(st.sampled_from(["ab", "ba", "aB4b"])) if len(shape) == 2 else None
        values.append(put(engine, sample(shape, dtype, seed), layout))
        symbols.append(graph.input(values[-1].desc))
    inputs = list(values)
    for _ in range(draw(st.integers(2, 6))):
        step = draw_step(draw, [value.shape for value in values])
        values.append(step(values))
        symbols.append(graph.add(step, symbols))
    chosen = [len(values) - 1, *draw(st.lists(st.integers(0, len(values) - 1), max_size=2))]
    for index in chosen:
        graph.output(symbols[index])
    expected = [fetch(values[index]) for index in chosen]
    compiled = graph.compile()
    descs = compiled.reshape(*(memory.desc for memory in inputs))
    assert descs == [values[index].desc for index in chosen]
    spare = {memory.desc: memory for memory in inputs} if draw(st.booleans()) else {}
    outs = [spare.pop(desc, None) or engine.create_memory(desc) for desc in descs]
    compiled.execute(*inputs, out=outs)
    for out, wanted in zip(outs, expected, strict=True):
        assert_same(fetch(out).astype(np.float64), wanted.astype(np.float64))


def test_random_graphs_equal_their_steps(engine):
    @settings(max_examples=budget(engine, 40, 3))
    @given(st.data())
    def check(data):
        check_random_graph(engine, data.draw)

    check()


def test_random_graphs_that_are_split_equal_their_steps(monkeypatch):
    """A tiny budget cuts graphs everywhere. The reference compiles nothing, so this can try many."""
    engine = tw.Engine(0, tw.engine("cpu").implementation_list()[-2:-1])
    engine.kind = "reference"

    @settings(max_examples=budget(tw.engine(), 150))
    @given(st.data(), st.sampled_from([4, 8, 16, 96]))
    def check(data, limit):
        monkeypatch.setattr("tilewise.primitives.planning.cuts.BUDGET", limit)
        check_random_graph(engine, data.draw)

    check()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32])
def test_integer_arithmetic_saturates_at_each_step(engine, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = np.array([low, low + 1, max(low, -7), 0, 1, 2, 7, high // 2, high - 1, high], dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(edges, edges))
    graph = tw.Graph(engine)
    x, y = graph.input(descriptor(a)), graph.input(descriptor(b))
    for name in ("add", "sub", "mul", "div"):
        graph.output(graph.add(tw.binary, "sub", graph.add(tw.binary, name, x, y), 1))
    compiled = graph.compile()
    assert len(compiled.kernels) == 1
    p, q = a.astype(np.int64), b.astype(np.int64)
    exact = [p + q, p - q, p * q, np.sign(p * q) * (abs(p) // np.maximum(abs(q), 1))]
    for result, wanted in zip(compiled.execute(put(engine, a), put(engine, b)), exact, strict=True):
        assert_same(result, (wanted.clip(low, high) - 1).clip(low, high).astype(dtype))


def test_pow_is_a_fused_part(engine):
    a, b, graph = sample(DESC.shape), sample(DESC.shape, seed=1) / 8, tw.Graph(engine)
    graph.output(graph.add(tw.binary, "pow", abs(graph.input(DESC)) + 1, graph.input(DESC)) * 2)
    compiled = graph.compile()
    assert [kernel.name for kernel in compiled.kernels] == ["abs+add+pow+mul"]
    found = fetch(compiled.execute(put(engine, a), put(engine, b)))
    np.testing.assert_allclose(found, 2 * (abs(a) + 1.0) ** b.astype(np.float64), rtol=1e-6, atol=1e-6)


def test_concat_fuses_with_the_work_before_and_after_it(engine):
    a, b, scale, graph = sample((4, 20)), sample((4, 7), np.int8), sample((2, 4), seed=1), tw.Graph(engine)
    x, y, s = (graph.input(descriptor(array)) for array in (a, b, scale))
    graph.output(tw.dequantize(tw.concat([abs(x), tw.dequantize(y, 0.5)], 1), s, block=(2, 8)))
    compiled = graph.compile()
    assert len(compiled.kernels) == 1
    expected = np.hstack([abs(a), b * np.float32(0.5)]) * scale.repeat(2, 0).repeat(8, 1)[:, :27]
    assert_same(compiled.execute(*(put(engine, array) for array in (a, b, scale))), expected)


def test_outputs_may_swap_the_inputs_but_not_overlap_each_other(engine):
    a, b, graph = sample((4, 20)), sample((4, 20), seed=1), tw.Graph(engine)
    x, y = graph.input(DESC), graph.input(DESC)
    graph.output(y)
    graph.output(x)
    compiled, first, second = graph.compile(), put(engine, a), put(engine, b)
    compiled.execute(first, second, out=(first, second))
    with pytest.raises(tw.InvalidArguments, match="outputs overlap"):
        compiled.execute(first, second, out=(first, first))
    assert_same(first, b)
    assert_same(second, a)


def test_supports_and_validate_leave_the_graph_unchanged():
    graph = tw.Graph()
    x, foreign = graph.input(DESC), tw.Graph().input(DESC)
    before = str(graph)
    assert graph.supports(tw.binary, "add", DESC, DESC)
    assert not graph.supports(tw.eltwise, "sine", DESC)
    assert graph.validate(tw.binary, "add", x, 2.0) is None
    assert "do not broadcast" in graph.validate(tw.binary, "add", x, sample(3))
    assert "not a value of this graph" in graph.validate(tw.binary, "add", x, foreign)
    assert "out=" in graph.validate(tw.reorder, x, out=sample((4, 20)))
    assert "missing" in graph.validate(tw.binary, "add", x)
    with pytest.raises(tw.InvalidArguments, match="axis"):
        graph.add(lambda value: tw.concat([value + 5.0], 9), x)
    assert str(graph) == before
    with pytest.raises(tw.InvalidArguments, match="no output"):
        graph.compile()
    graph.output(x + 5.0)
    assert_same(graph.compile().execute(sample((4, 20))), sample((4, 20)) + 5)


def test_reshape_infers_without_running_and_execute_replans():
    graph = tw.Graph()
    x, bias = graph.input(DESC, "x"), graph.input(tw.MemoryDesc((20,), "f32"), "bias")
    graph.output(tw.concat([x + bias, x]), "f16")
    compiled = graph.compile()
    assert compiled.reshape((2**30, 2**20), (1,)) == [tw.MemoryDesc((2**31, 2**20), "f16")]
    assert compiled.reshape(tw.MemoryDesc((5, 3), "f32", "ba"), (3,)) == [tw.MemoryDesc((10, 3), "f16", "ba")]
    assert "f32[10, 3]" in str(compiled)
    a, b = sample((2, 3, 30)), sample(30)
    assert_same(compiled.execute(a, b), np.concatenate([a + b, a]).astype(np.float16))
    for inputs, cause in [
        ((a,), "takes 2"),
        ((a, 1.0), "bias must be a tensor"),
        ((a, b > 0), "bias has type bool"),
    ]:
        with pytest.raises(tw.InvalidArguments, match=cause):
            compiled.execute(*inputs)


def test_a_number_keeps_the_kind_that_it_was_declared_with():
    x, graph = sample(20, np.int32), tw.Graph()
    graph.output(graph.input(descriptor(x)) * graph.scalar(0.0, "gain") + graph.scalar(0, "shift"))
    compiled = graph.compile()
    assert_same(compiled.execute(x, 2, np.int8(1)), (x * 2 + 1).astype(np.float32))
    with pytest.raises(tw.InvalidArguments, match="shift must be of type int"):
        compiled.execute(x, 2.0, 0.5)


def test_profile_and_printing(engine):
    graph = tw.Graph(engine)
    graph.output(tw.eltwise("relu", graph.input(DESC, "x") * 2.0))
    compiled, x = graph.compile(), put(engine, sample((4, 20)))
    (kernel,) = compiled.kernels
    assert (kernel.node, kernel.name, kernel.engine) == (3, "mul+relu", engine)
    assert kernel.type in [entry.name for entry in engine.implementation_list()[:-1]]
    assert str(compiled).splitlines() == [
        "%0 = input(x): f32[4, 20] ab",
        "%1 = input(2.0): number",
        "%2 = mul(%0, %1): f32[4, 20] ab",
        "%3 = relu(%2): f32[4, 20] ab",
        "return %3",
        f"kernel 0: mul+relu by {kernel.type}, ends at %3",
    ]
    assert "mul" in kernel.plan()
    assert kernel.source().count("\n") > 5
    compiled.execute(x)
    assert compiled.profile().runs == 0
    compiled.profiling = True
    for _ in range(3):
        compiled.execute(x)
    profile = compiled.profile(reset=True)
    (row,) = profile.kernels
    assert (profile.runs, row.name, row.count, row.nbytes) == (3, "mul+relu", 3, 3 * 2 * DESC.nbytes)
    assert row.gb_per_second == row.nbytes / row.seconds / 1e9
    assert 0 <= profile.outside_share < 1
    assert all(word in str(profile) for word in ("mul+relu", "GB/s", "outside kernels"))
    assert compiled.profile().kernels == ()


def cumulate(src, gain, *, dst, stream):
    np.multiply(np.cumsum(src.numpy(), -1), gain, out=dst.numpy())


CUMSUM = tw.CustomKernel("cumsum", lambda desc: desc, cumulate)


def test_a_custom_kernel_runs_between_generated_ones():
    x, graph = sample((4, 20)), tw.Graph()
    graph.output(graph.add(CUMSUM, abs(graph.input(DESC)), graph.scalar(1.0)) + 1)
    compiled = graph.compile()
    assert [(k.name, k.type == "custom") for k in compiled.kernels] == [
        ("abs", False),
        ("cumsum", True),
        ("add", False),
    ]
    assert_same(compiled.execute(x, 2.0), abs(x).cumsum(-1) * 2 + 1)
    assert_same(compiled.execute(x[:2], 3.0), abs(x[:2]).cumsum(-1) * 3 + 1)


def test_a_custom_kernel_gets_dense_memory_that_does_not_overlap():
    def reverse(src, *, dst, stream):
        assert src.numpy().flags.c_contiguous
        assert dst.numpy().flags.c_contiguous
        assert not np.shares_memory(src.numpy(), dst.numpy())
        dst.numpy()[...] = src.numpy()[::-1]

    flip = tw.fuse(tw.CustomKernel("flip", lambda desc: desc, reverse))
    for x in (sample(20), sample(40)[::2]):
        expected = x[::-1].copy()
        assert_same(flip(x, out=x), expected)
    half = sample(20, np.float16)
    assert_same(tw.fuse(lambda a: flip(a + 1))(half), half[::-1] + 1)
    with pytest.raises(tw.InvalidArguments, match="not a MemoryDesc"):
        tw.fuse(tw.CustomKernel("bad", lambda desc: desc.shape, reverse))(half)


def chain(length, desc=DESC):
    graph = tw.Graph()
    value = graph.input(desc)
    for _ in range(length):
        value = value + 1.0
    graph.output(value)
    return graph, value


def test_intermediates_are_released_after_their_last_use():
    x = sample((256, 256))
    compiled, out = chain(1000, descriptor(x))[0].compile(), np.empty_like(x)
    assert len(compiled.kernels) > 5
    assert peak_bytes(lambda: compiled.execute(x, out=out)) < 2.2 * x.nbytes
    assert_same(out, x + 1000)


def test_a_chain_at_the_limit_runs_and_a_longer_one_is_refused():
    graph, last = chain(10_000)
    with pytest.raises(tw.InvalidArguments, match="10000 operations"):
        last + 1.0
    assert_same(graph.compile().execute(sample((4, 20))), sample((4, 20)) + 10_000)


@pytest.mark.parametrize(
    ("work", "small"),
    [
        (lambda count: chain(count)[0].compile(), 100),
        (lambda count: tw.engine().primitive_desc(tw.Concat([DESC] * count)).create(), 200),
        (lambda count: tw.engine().primitive_desc(tw.Sum([DESC] * count)).create(), 400),
    ],
    ids=["chain", "concat", "sum"],
)
def test_planning_grows_linearly(work, small):
    for count in (small, 10 * small):
        work(count)
    assert count_calls(lambda: work(10 * small)) < 11 * count_calls(lambda: work(small))


def test_a_concat_of_the_most_inputs_and_the_quick_refusal_of_more():
    x = sample((65_536, 2))
    assert_same(tw.concat(list(x)), x.ravel())
    too_many = [x] * 65_537

    def refuse():
        with pytest.raises(tw.InvalidArguments, match="limit of 65536"):
            tw.sum(too_many)

    assert count_calls(refuse) < 2000


def test_a_stage_past_the_drivers_tables_is_declined(monkeypatch):
    monkeypatch.setattr("tilewise.primitives.planning.cuts.BUDGET", 10_000)
    x = sample((3, 40))[:, ::2]
    op = tw.Sum([tw.MemoryDesc(x.shape, "f32", strides=(40, 2))] * 200)
    assert "cpu:strided: declines, a kernel takes at most 128 operands" in tw.explain(op, tw.engine())
    assert_same(tw.sum([x] * 200), x * 200)

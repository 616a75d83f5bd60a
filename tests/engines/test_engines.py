"""Factories, streams, dispatch, and the implementations and engines that users add."""

import numpy as np
import pytest
from children import python
from support import Sevens, assert_same, fetch, put, registered, sample

import tilewise as tw
from tilewise.engines.factories import FACTORIES

CPU = tw.engine("cpu")
DESC = tw.MemoryDesc((4, 6), "f32")
LISTS = {
    "reorder": ("reorder_implementation_list", tw.Reorder(DESC)),
    "concat": ("concat_implementation_list", tw.Concat([DESC, DESC], 1)),
    "sum": ("sum_implementation_list", tw.Sum([DESC, DESC], [1.0, 2.0])),
    "elementwise": ("implementation_list", tw.Eltwise("relu", DESC)),
    "reduction": ("reduction_implementation_list", tw.Reduction("sum", DESC, 1)),
    "scan": ("scan_implementation_list", tw.Scan("sum", DESC)),
}


class Willing(Sevens):
    name = "willing"


class Scaling(tw.Implementation):
    name = "user:scaling"

    def __init__(self):
        self.factors = []

    def decline(self, op, engine):
        return None if op.kind == "binary" and op.name == "mul" and not op.attr else "it only multiplies"

    def create(self, op, engine):
        def run(a, *, dst, stream):
            assert stream.engine is engine
            assert not np.shares_memory(a.numpy(), dst.numpy())
            self.factors.append(op.b)
            np.multiply(a.numpy(), op.b, out=dst.numpy())

        return run


class Toy(tw.Engine):
    kind = "toy"


class ToyFactory(tw.EngineFactory):
    kind = "toy"

    def __init__(self):
        self.engine = Toy(0, [Scaling()])

    def count(self):
        return 1

    def create(self, index=0):
        return self.engine


@pytest.fixture
def toy():
    tw.register_engine_factory(ToyFactory())
    yield tw.engine("toy")
    del FACTORIES["toy"]


def test_a_factory_counts_and_creates(engine):
    factory = tw.engine_factory(engine.kind)
    assert factory.kind == engine.kind
    assert factory.create(np.int64(0)) is tw.engine(engine.kind, 0) is engine
    for index in (-1, factory.count()):
        with pytest.raises(tw.InvalidArguments, match="the count is"):
            factory.create(index)


def test_a_missing_device_library_gives_a_count_of_zero():
    out, _ = python(
        "-c",
        "import sys\n"
        "sys.modules.update(pyopencl=None, cuda=None)\n"
        "import tilewise as tw\n"
        "for kind in ('opencl', 'cuda'):\n"
        "    try: tw.engine(kind)\n"
        "    except tw.Error: print(tw.engine_factory(kind).count())\n",
    )
    assert out.split() == ["0", "0"]


@pytest.mark.parametrize("kind", LISTS)
def test_each_list_ends_in_none_and_is_offered_in_order(engine, kind):
    method, op = LISTS[kind]
    entries = getattr(engine, method)()
    assert isinstance(entries, tuple)
    assert entries.index(None) == len(entries) - 1
    accepting = [entry.name for entry in entries[:-1] if entry.decline(op, engine) is None]
    assert [pd.name for pd in engine.primitive_descs(op)] == accepting
    assert engine.primitive_desc(op).name == accepting[0]
    assert engine.primitive_desc(op).dst_desc == op.dst


@pytest.mark.parametrize("kind", LISTS)
def test_dispatch_walks_its_own_list_up_to_the_terminator(kind, monkeypatch):
    method, op = LISTS[kind]
    assert "reference" in getattr(CPU, method)()[-2].name
    with registered(CPU, kind, Willing()):
        assert [k for k, (_, other) in LISTS.items() if CPU.primitive_desc(other).name == "willing"] == [kind]
    monkeypatch.setattr(CPU, method, lambda: (Scaling(), None, Willing(), None))
    with pytest.raises(tw.Unimplemented, match="user:scaling: declines, it only multiplies"):
        CPU.primitive_desc(op)


def test_explain_gives_every_verdict(engine):
    with registered(engine, "reorder", Scaling()):
        head, *lines = tw.explain(tw.Reorder(DESC), engine).splitlines()
        assert len(lines) == len(engine.reorder_implementation_list()) - 1
    assert head.startswith(repr(tw.Reorder(DESC)))
    assert lines[0].strip() == "user:scaling: declines, it only multiplies"
    assert lines[-1].endswith("accepts")


def test_a_users_implementation_serves_both_interfaces():
    x, out = sample((4, 6)), np.empty((4, 6), np.float32)
    tw.binary("mul", x, 9.0)
    with registered(CPU, "elementwise", Scaling()) as scaling:
        for factor in (2.0, 3.0, 2.0):
            assert_same(tw.binary("mul", x, factor), x * factor)
        assert_same(tw.binary("add", x, 1.0), x + 1)
        primitive = CPU.primitive_desc(tw.Binary("mul", DESC, 4.0)).create()
    primitive.execute(x, dst=out)
    primitive.bind(out, dst=out)()
    assert_same(out, x * 16)
    assert_same(tw.binary("mul", x, 2.0), x * 2)
    assert scaling.factors == [2, 3, 2, 4, 4]


def test_the_copy_of_an_overlapped_input_is_not_given_to_a_users_reorder():
    x = sample(37)
    expected = x + x[::-1]
    with registered(CPU, "reorder", Willing()):
        assert_same(tw.binary("add", x, x[::-1], out=x), expected)


def test_a_users_kind_of_engine(toy):
    values = sample((4, 6))
    memory = tw.reorder(put(CPU, values, "ba"), out=toy.create_memory(tw.MemoryDesc((4, 6), "f32", "ba")))
    result = tw.binary("mul", memory, 2.0)
    tw.binary("mul", result, 3.0, out=result)
    assert result.engine is toy
    assert_same(tw.reorder(result, out=CPU.create_memory(result.desc)), values * 6)
    with pytest.raises(tw.Unimplemented, match="only multiplies"):
        tw.eltwise("relu", memory)
    with pytest.raises(tw.InvalidArguments, match="b is on cpu:0, but a is on toy:0"):
        tw.binary("mul", memory, put(CPU, values))
    with pytest.raises(tw.InvalidArguments, match="stream"):
        toy.primitive_desc(tw.Binary("mul", result.desc, 2.0)).create().execute(
            memory, dst=result, stream=CPU.stream
        )
    with pytest.raises(tw.InvalidArguments, match="already taken"):
        tw.register_engine_factory(ToyFactory())


@pytest.fixture(params=["built in", "generating"])
def other(request, engine):
    """An engine whose Memory the host's cannot address. One exists even without a device."""
    return engine if request.param == "built in" else Toy(0, CPU.implementation_list()[:-1])


@pytest.mark.parametrize(("there", "back"), [("ab", "ab"), ("aB4b", "ba"), ("ba", "aB4b")])
def test_reorders_cross_engines_and_convert(other, there, back):
    values = sample((8, 6))
    source = put(CPU, values).view((4, 5), (2, 1))
    device = tw.reorder(source, out=other.create_memory(tw.MemoryDesc((4, 5), "f16", there)))
    host = tw.reorder(device, out=CPU.create_memory(tw.MemoryDesc((4, 5), "f32", back)))
    assert host.tobytes() == put(CPU, values[2:6, 1:], back).tobytes()
    canvas = np.ones((4, 6), np.float32)
    tw.dequantize(device, 2.0, out=CPU.create_memory(DESC, canvas).view((4, 5), (0, 1)))
    assert_same(canvas, np.hstack([np.ones((4, 1), np.float32), values[2:6, 1:] * 2]))


def test_a_reorder_primitive_crosses_engines(other):
    values, half = sample((4, 6)), tw.MemoryDesc((4, 6), "f16")
    dst = other.create_memory(half)
    run = other.primitive_desc(tw.Reorder(DESC, half)).create().bind(CPU.create_memory(DESC, values), dst=dst)
    values += 1
    run()
    assert_same(dst, values.astype(np.float16))


def test_work_on_a_stream_runs_in_order(engine):
    values, stream = sample((4, 6)), engine.create_stream()
    memory = put(engine, values)
    engine.stream.synchronize()
    primitive = engine.primitive_desc(tw.Binary("add", DESC, 1.0)).create()
    start = stream.record()
    primitive.execute(memory, dst=memory, stream=stream)
    run = primitive.bind(memory, dst=memory, stream=stream)
    run()
    run()
    end = stream.record()
    engine.stream.wait(end)
    stream.synchronize()
    assert end.seconds_since(start) >= 0
    assert_same(memory, values + 3)


def test_attributes_take_their_tensors_after_the_sources(engine):
    x, scale, bias, before = (
        sample((4, 6), np.int8),
        sample(4, seed=1),
        sample(6, seed=2),
        sample((4, 6), seed=3),
    )
    inputs = [put(engine, array) for array in (x, scale, bias)]
    steps = [tw.PostOp.binary("add", inputs[2].desc), tw.PostOp.sum(2.0)]
    attr = tw.Attr(src=tw.Scale(inputs[1].desc, 1, axis=0), post_ops=steps)
    op, dst = tw.Eltwise("relu", inputs[0].desc, attr=attr), put(engine, before)
    assert op.inputs == tuple(memory.desc for memory in inputs)
    engine.primitive_desc(op).create().execute(*inputs, dst=dst)
    assert_same(fetch(dst), np.maximum((x - 1) * scale[:, None], 0) + bias + 2 * before)


def test_a_bound_primitive_reads_what_its_arrays_hold_at_each_run():
    values, out = sample((4, 12)), np.empty((4, 6), np.float32)
    src = tw.MemoryDesc((4, 6), "f32", strides=(12, -2))
    run = CPU.primitive_desc(tw.Reorder(src)).create().bind(values[:, ::-2], dst=out)
    for _ in range(2):
        values += 1
        run()
        assert_same(out, values[:, ::-2])


@pytest.mark.parametrize(("setting", "lines"), [("1", 3), ("0", 0)])
def test_verbose_prints_a_line_for_each_execution(setting, lines):
    _, err = python(
        "-c",
        "import numpy as np, tilewise as tw\n"
        "x = tw.eltwise('relu', np.ones((4, 6), np.float32))\n"
        "op = tw.Eltwise('relu', tw.MemoryDesc((4, 6), 'f32'))\n"
        "run = tw.engine().primitive_desc(op).create().bind(x, dst=x)\n"
        "run(); run()",
        TILEWISE_VERBOSE=setting,
    )
    printed = [line.split(" | ") for line in err.splitlines()]
    name = CPU.primitive_desc(tw.Eltwise("relu", DESC)).name
    assert [fields[:4] for fields in printed] == [
        ["tilewise", "eltwise relu", f"{DESC} -> {DESC}", name]
    ] * lines
    assert all(fields[4].endswith(" ms") for fields in printed)

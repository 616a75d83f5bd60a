"""The public names, as editors, type checkers, `help` and pickle see them."""

import inspect
import pickle
import pickletools
import pydoc
import re
import typing

import numpy as np
import pytest
from children import ROOT, python, script
from conftest import need
from release import public_objects

import tilewise as tw
from tilewise.primitives.scalar.functions.catalogue import BINARY, UNARY


@pytest.mark.parametrize("name", public_objects())
def test_source_and_type_hints_are_found(name):
    value = public_objects()[name]
    value = value if name.startswith("tw.") else type(value)
    assert re.search(rf"^(def|class) {value.__name__}\b", inspect.getsource(value), re.MULTILINE)
    members = [m.fget if isinstance(m, property) else m for _, m in inspect.getmembers(value)]
    for each in (
        value,
        *(m for m in members if inspect.isfunction(m) and m.__module__.startswith("tilewise")),
    ):
        typing.get_type_hints(each)


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickles_and_tracebacks_use_the_public_names(protocol):
    desc = tw.MemoryDesc((4,), "f32")
    values = [
        tw.Sum([desc], attr=tw.Attr(dst=tw.Scale(2.0))),
        tw.engine().create_memory(desc),
        tw.Unimplemented("a"),
    ]
    stored = pickle.dumps(values, protocol)
    names = {
        str(arg).split()[0] for _, arg, _ in pickletools.genops(stored) if str(arg).startswith("tilewise")
    }
    assert names == {"tilewise"} and pickle.loads(stored)[0] == values[0]
    assert repr(tw.InvalidArguments) == "<class 'tilewise.InvalidArguments'>"


@pytest.mark.parametrize(("function", "table"), [(tw.eltwise, UNARY), (tw.binary, BINARY)])
def test_help_lists_the_functions(function, table):
    assert {*table, *(row.alias for row in table.values())} - {""} <= set(
        re.findall(r"\w+", pydoc.render_doc(function))
    )


@tw.fuse
def blend(a, b, weight=0.5):
    return a * weight + b


def test_reprs_say_what_a_thing_does():
    desc, graph = tw.MemoryDesc((4, 8), "f32"), tw.Graph()
    graph.output(tw.eltwise("relu", graph.input(desc) * 2.0, dtype="f16"))
    assert repr(blend) == "<fused function blend(a, b, weight=0.5)>"
    assert repr(graph) == "<graph (f32[4, 8]) mul+relu -> (f16[4, 8])>"
    assert repr(graph.compile()) == "<compiled graph on cpu:0 (f32[4, 8]) mul+relu -> (f16[4, 8])>"
    op = tw.Reorder(desc)
    assert repr(tw.engine().primitive_desc(op).create()) == f"<primitive cpu:vector on cpu:0: {op!r}>"


def test_pickling_leaves_the_users_function_alone():
    before, x = (blend.__wrapped__.__qualname__, dict(vars(blend.__wrapped__))), np.ones(3)
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(blend))))
    assert (blend.__wrapped__.__qualname__, vars(blend.__wrapped__)) == before
    assert copy(x, x).tolist() == [1.5] * 3


def test_a_scripts_fused_function_reaches_another_process_by_value(tmp_path):
    need("cloudpickle")
    write = """
        import cloudpickle, sys, tilewise as tw
        @tw.fuse
        def double(x):
            return x * 2
        open(sys.argv[1], "wb").write(cloudpickle.dumps(double))
    """
    python("-c", script(write), tmp_path / "double")
    assert pickle.loads((tmp_path / "double").read_bytes())(np.ones(1)) == 2


def test_a_type_checker_accepts_right_calls_and_refuses_wrong_ones(tmp_path):
    need("mypy")
    right = [
        "tw.eltwise('relu', x, 0.5, dtype=np.float16, layout='a', out=x)",
        "tw.binary('add', memory, 2, dtype='bf16')",
        "tw.sum([x, memory], x, dtype=x.dtype)",
        "tw.quantize(tw.Graph().input(desc), np.float32(2), block=(1,))",
        "tw.engine().primitive_desc(tw.Reorder(desc)).create().desc.name.upper()",
        "tw.fuse(np.exp)(x, dtype=['f32', None], out=(x, x))",
    ]
    wrong = [
        "tw.eltwise('relu', 'x')",
        "tw.eltwise('relu', [1.0])",
        "tw.eltwise('relu', x, '0.5')",
        "tw.eltwise('relu', x, dtype=32)",
        "tw.eltwise('relu', x, out=[x])",
        "tw.eltwise(x, 'relu')",
        "tw.binary('add', x, None)",
        "tw.MemoryDesc((4,), 32)",
        "tw.engine().primitive_desc(tw.Reorder(desc)).create().execute(desc, dst=x)",
    ]
    head = "import numpy as np, tilewise as tw; x = np.ones(4); desc = tw.MemoryDesc((4,), 'f64')"
    lines = [head, "memory = tw.engine().create_memory(desc)", *right, *wrong]
    (tmp_path / "user.py").write_text("\n".join(lines))
    out, _ = python("-m", "mypy", tmp_path / "user.py", status=1, cwd=ROOT)  # from the cache of `make lint`
    assert sorted({lines[int(n) - 1] for n in re.findall(r"user.py:(\d+): error", out)}) == sorted(wrong)

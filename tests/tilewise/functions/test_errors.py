"""Bad input raises a Tilewise error that names the argument and the cause, and writes nothing."""

import functools

import numpy as np
import pytest
from support import sample

import tilewise as tw

CPU = tw.engine("cpu")
X, DESC = sample((4, 6)), tw.MemoryDesc((4, 6), "f32")


@pytest.mark.parametrize(
    ("error", "builtin"),
    [
        (tw.InvalidArguments, ValueError),
        (tw.Unimplemented, NotImplementedError),
        (tw.OutOfMemory, MemoryError),
        (tw.DeviceError, RuntimeError),
    ],
)
def test_errors_derive_from_ours_and_from_a_builtin(error, builtin):
    assert issubclass(error, tw.Error)
    assert issubclass(error, builtin)


@pytest.mark.parametrize(
    ("function", "args", "options", "message"),
    [
        (tw.reorder, [X.T], {}, r"destination has shape \(4, 6\).*\(6, 4\)"),
        (tw.reorder, [X.astype(X.dtype.newbyteorder())], {}, "src: .*byte order"),
        (tw.reorder, [X.astype(np.complex64)], {}, "src: .*complex64"),
        (tw.reorder, [np.ma.array(X)], {}, "src: .*mask"),
        (tw.reorder, [X.tolist()], {}, "src: a list is not an array"),
        (tw.reorder, [np.ones((1,) * 13)], {}, "src: rank 13"),
        (tw.reorder, [3.0], {}, "must be an array"),
        (tw.reorder, [X], {"dtype": "f16"}, "dtype is f16, but out has f32"),
        (tw.reorder, [X], {"dtype": "f33"}, "data type 'f33'"),
        (tw.reorder, [X], {"layout": "ba"}, "layout is 'ba', but out has 'ab'"),
        (tw.reorder, [X], {"layout": "nchw"}, "layout 'nchw' has 4 dimensions"),
        (tw.reorder, [X], {"layout": [1, 0]}, "layout must be a tag"),
        (tw.concat, [[]], {}, "srcs must be a list"),
        (tw.concat, [X], {}, "srcs must be a list"),
        (tw.concat, [[X, X[:, :2]]], {}, r"srcs\[1\] has shape \(4, 2\)"),
        (tw.concat, [[X, 1.0]], {}, r"srcs\[1\] must be a tensor"),
        (tw.concat, [[X], 2], {}, "axis 2 is out of range"),
        (tw.concat, [[X], [0]], {}, "axis must be an integer"),
        (tw.concat, [[X] * 65537], {}, "limit of 65536"),
        (tw.sum, [[X, X[0]]], {}, r"one shape, not \(4, 6\) and \(6,\)"),
        (tw.sum, [[X, X], [1]], {}, "scales must have one number for each of the 2"),
        (tw.sum, [[X, X], [1, "2"]], {}, r"scales\[1\]: a str"),
        (tw.eltwise, ["rleu", X], {}, "unknown eltwise name 'rleu'.* relu "),
        (tw.eltwise, ["exp", X, 2.0], {}, "exp takes no alpha"),
        (tw.eltwise, ["linear", X], {"beta": "1"}, "beta: a str"),
        (tw.eltwise, ["relu", X, X], {}, "alpha.* numbers"),
        (tw.eltwise_backward, ["relu", X], {}, "one of src= and dst="),
        (tw.eltwise_backward, ["round", X], {"src": X}, "no gradient"),
        (tw.eltwise_backward, ["gelu", X], {"dst": X}, "needs src"),
        (tw.eltwise_backward, ["relu", X], {"dst": X, "alpha": np.float32(-1)}, "negative alpha"),
        (tw.binary, ["plus", X, X], {}, "unknown binary name 'plus'"),
        (tw.binary, ["add", X, X.T], {}, r"\(4, 6\) and \(6, 4\) do not broadcast"),
        (tw.binary, ["add", X, 1j], {}, "b: a complex"),
        (tw.binary, ["add", X, 2**64], {}, "b: .*64 bits"),
        (tw.binary, ["add", X, X], {"overflow": "clamp"}, "overflow"),
        (tw.select, [None, X, X], {}, "condition: "),
        (tw.quantize, [X, X[0]], {"axis": 0}, r"scale has shape \(6,\).*expected \(4,\)"),
        (tw.quantize, [X, X], {"block": (3, 4)}, r"expected \(2, 2\)"),
        (tw.quantize, [X, 1.0], {"block": 4}, "block must be a sequence"),
        (tw.quantize, [X, 1.0], {"block": (0, 1)}, "at least 1"),
        (tw.dequantize, [X, X[0], X[:, 0]], {}, r"zero_point has shape \(4,\)"),
    ],
)
def test_bad_calls_are_explained_and_write_nothing(function, args, options, message):
    out = np.full((4, 6), 7, np.float32)
    with pytest.raises(tw.InvalidArguments, match=rf"^tw\.{function.__name__}: .*{message}"):
        function(*args, **options, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("strides", [(0, 4), (4, 4), (24, 2), (20, 4)])
def test_an_out_that_overlaps_itself_is_refused(strides):
    storage = np.zeros(100, np.float32)
    with pytest.raises(tw.InvalidArguments, match="overlaps itself"):
        tw.reorder(X, out=np.lib.stride_tricks.as_strided(storage, (4, 6), strides))
    assert not storage.any()


def test_what_a_repeated_call_skips_is_never_a_check():
    out = tw.concat([X], 0, out=np.empty_like(X))
    with pytest.raises(tw.InvalidArguments, match="axis"):
        tw.concat([X], 0.0, out=out)
    out.flags.writeable = False
    with pytest.raises(tw.InvalidArguments, match="out: it is read-only"):
        tw.concat([X], 0, out=out)


@pytest.mark.parametrize("method", ["execute", "bind"])
def test_a_primitive_checks_its_memory(engine, method):
    call = getattr(engine.primitive_desc(tw.Binary("add", DESC, 1.0)).create(), method)
    good, other = engine.create_memory(DESC), engine.create_memory(tw.MemoryDesc((4, 6), "f32", "ba"))
    for inputs, dst, message in [
        ([other], good, "input 0 does not match its descriptor"),
        ([good], other, "dst does not match its descriptor"),
        ([good, good], good, "takes 1 inputs"),
        ([good], engine.create_memory(DESC, None), "dst: .*no storage"),
    ]:
        with pytest.raises(tw.InvalidArguments, match=message):
            call(*inputs, dst=dst)


def graph_with(method, *args, **options):
    graph = tw.Graph()
    graph.output(graph.input(DESC) * graph.scalar(1.0))
    return getattr(graph if hasattr(graph, method) else graph.compile(), method)(*args, **options)


OUTPUT = {"dtype": None, "layout": None, "out": None}
NEGATE = tw.fuse(lambda x: -x)
GOOD_CALLS = {
    "reorder": (tw.reorder, [X], OUTPUT),
    "concat": (tw.concat, [[X], 0], OUTPUT),
    "sum": (tw.sum, [[X], [1.0]], {}),
    "eltwise": (tw.eltwise, ["linear", X, 1.0, 2.0], {}),
    "backward": (tw.eltwise_backward, ["relu", X], {"dst": X, "alpha": 0.5}),
    "binary": (tw.binary, ["add", X, X], {"overflow": "wrap"}),
    "select": (tw.select, [X, X, X], {}),
    "quantize": (tw.quantize, [X, 1.0, 0], {"axis": None, "block": None}),
    "scan": (tw.scan, ["sum", X, 0], {"reverse": False, **OUTPUT}),
    "rolling": (tw.rolling, ["var", X, 2, 0], {"min_count": 1, "ddof": 1, **OUTPUT}),
    "scatter": (tw.scatter, ["set", X.copy(), 0, 1.0, 0], {}),
    "fused": (NEGATE, [X], OUTPUT),
    "fused.compile": (NEGATE.compile, [X], {"dtype": None, "layout": None}),
    "MemoryDesc": (tw.MemoryDesc, [(4, 6), "f32", "ab"], {"strides": (6, 1), "offset": 0}),
    "view": (DESC.view, [(1, 1), (0, 0)], {}),
    "Reorder": (tw.Reorder, [DESC, DESC, None], {}),
    "Concat": (tw.Concat, [[DESC], 0, DESC], {}),
    "Sum": (tw.Sum, [[DESC], [1.0]], {}),
    "Eltwise": (tw.Eltwise, ["linear", DESC, None, 1.0, 2.0], {}),
    "Backward": (tw.EltwiseBackward, ["relu", DESC, DESC], {"alpha": 0.5, "from_dst": True}),
    "Binary": (tw.Binary, ["add", DESC, 1], {"overflow": "wrap"}),
    "Scan": (tw.Scan, ["sum", DESC, 0, DESC, None], {"reverse": False}),
    "Scale": (tw.Scale, [1.0, 0], {"axis": None, "block": None}),
    "Attr": (tw.Attr, [], {"src": (), "dst": None, "post_ops": ()}),
    "PostOp.eltwise": (tw.PostOp.eltwise, ["relu", 0.5], {}),
    "PostOp.binary": (tw.PostOp.binary, ["add", 1], {}),
    "engine": (tw.engine, ["cpu", 0], {}),
    "explain": (tw.explain, [tw.Reorder(DESC), CPU], {}),
    "create_memory": (CPU.create_memory, [DESC, X], {}),
    "primitive_desc": (CPU.primitive_desc, [tw.Reorder(DESC)], {}),
    "Bucket": (tw.Bucket, [[X], "f32", 64], {}),
    "pack": (lambda *args: tw.Bucket([X]).pack(*args), [[X], 1.0], {}),
    "views": (lambda flat: tw.Bucket([X]).views(flat), [None], {}),
    "Graph": (lambda engine: tw.Graph(engine).supports(tw.reorder, DESC), [CPU], {}),
    "input": (functools.partial(graph_with, "input"), [DESC, "x"], {}),
    "scalar": (functools.partial(graph_with, "scalar"), [1.0], {}),
    "compile": (functools.partial(graph_with, "compile"), [CPU], {}),
    "reshape": (functools.partial(graph_with, "reshape"), [DESC], {}),
    "execute": (functools.partial(graph_with, "execute"), [X, 1.0], {"out": None, "stream": None}),
}
JUNK = [
    object(),
    "junk",
    b"",
    [],
    [[]],
    [None],
    {},
    {1},
    1j,
    10**30,
    np.floating,
    np.array(["a", "b"]),
    np.str_("a"),
]


@pytest.mark.parametrize(("function", "args", "options"), GOOD_CALLS.values(), ids=GOOD_CALLS)
def test_junk_in_any_argument_gives_no_error_but_ours(function, args, options):
    function(*args, **options)
    for place in (*range(len(args)), *options):
        refused = 0
        for junk in (*JUNK, None):
            try:
                function(
                    *(junk if index == place else arg for index, arg in enumerate(args)),
                    **{name: junk if name == place else value for name, value in options.items()},
                )
            except tw.Error:
                refused += 1
        assert refused >= len(JUNK) - 3, place

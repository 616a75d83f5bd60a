"""What a release promises: its public signatures, and the files that users stored with it.

    python tests/helpers/release.py tests/released/N    stores those of the `tilewise` that is imported

A folder under `released/` is written once, by its release, and never again. Format 1 is commit dccf0fe.
Format 2 is commit 7232d64, which adds pickled reductions and checkpoints with stacked experts.
"""

import inspect
import json
import pickle
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from ml_dtypes import bfloat16

import tilewise as tw

D = tw.MemoryDesc
TYPES = "f64 f32 f16 bf16 f8_e4m3 f8_e5m2 f4_e2m1 e8m0 s64 s32 s16 s8 s4 u64 u32 u16 u8 u4 bool"
SCHEMES = ("int8", "int4", "fp8")
VALUES = (np.arange(2 * 5 * 3).reshape(2, 5, 3) % 13 - 4) / 2
# What these objects have beyond the manual serves the library itself.
INTERNAL = {"at", "emit", "hand_over", "keep_alive", "only_generates", "registrations", "stream_of"}
INTERNAL |= {"apply", "checked", "convert", "native", "list_name"}
# Of engines and streams.
INTERNAL |= {"allocator", "asynchronous", "copy_of", "current_streams", "generate", "implement", "lookup"}
INTERNAL |= {"on_arrays", "outliner", "piece_length", "stream_for", "submit", "temporary"}
INTERNAL |= {"capture", "follow", "mark", "team"}
# Of traced values.
INTERNAL |= {"amax", "amin", "as_array", "assignable", "call", "extend", "info", "made", "note"}
INTERNAL |= {"operate", "trace", "value.is_float", "viewed"}
REDUCTIONS = "sum prod mean var std norm logsumexp min max absmax argmin argmax any all"


def public_objects():
    """Everything that is exported, and one of each kind of object that those give."""
    cpu, desc, graph = tw.engine("cpu"), D((4,), "f32"), tw.Graph()
    graph.output(value := graph.input(desc) + 1)
    compiled, pd = graph.compile(), cpu.primitive_desc(tw.Reorder(desc))
    compiled.profiling = True
    compiled.execute(np.ones(4, np.float32))
    given = {
        "engine": cpu,
        "stream": cpu.stream,
        "event": cpu.stream.record(),
        "desc": desc,
        "dtype": desc.dtype,
        "memory": cpu.create_memory(desc),
        "operation": pd.op,
        "primitive_desc": pd,
        "primitive": pd.create(),
        "fused": tw.fuse(lambda x: x),
        "graph": graph,
        "value": value,
        "compiled": compiled,
        "kernel": compiled.kernels[0],
        "profile": compiled.profile(),
        "profile_row": compiled.profile().kernels[0],
        "bucket": tw.Bucket([np.ones(4)]),
    }
    return {f"tw.{name}": getattr(tw, name) for name in tw.__all__} | given


def device_objects(engine):
    runtime = engine.runtime
    runtime.load_source("release", "kernel void nothing(int x) {}")
    kernel = runtime.build_kernel("release", "nothing")
    return {"runtime": runtime, "user_kernel": kernel, "image": runtime.create_image(1, 1)}


def torch_objects():
    from tilewise.torch import backend, explain

    return {"tilewise.torch.backend": backend, "tilewise.torch.explain": explain}


def recipes(root):
    """Return the functions of examples/formats.py, which the manual offers for import."""
    found = runpy.run_path(str(root / "examples" / "formats.py"))
    return {name: value.__wrapped__ for name, value in found.items() if isinstance(value, type(tw.fuse(abs)))}


def parameters(value):
    """[name, kind, default] for each, or None for what is not called."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return None
    value = value.__call__ if isinstance(value, type(tw.fuse(abs))) else value
    return [
        [p.name, p.kind.name, None if p.default is p.empty else re.sub(" at 0x.*", "", repr(p.default))]
        for p in inspect.signature(value).parameters.values()
    ]


def signatures(objects):
    found = {}
    for name, value in objects.items():
        found[name] = parameters(value)
        builtin = {*dir(str), *dir(Exception)} if isinstance(value, str) or not found[name] else ()
        for member in dir(value):
            internal = member.startswith("_") or member in INTERNAL or f"{name}.{member}" in INTERNAL
            if not internal and member not in builtin:
                found[f"{name}.{member}"] = parameters(getattr(value, member))
    return found


def promised(found):
    """A traced value's methods take NumPy's parameters however declared, so only their names are kept."""
    return {name: None if name.startswith("value.") else each for name, each in found.items()}


def command_lines(root):
    """The flags that each program declares."""
    programs = {path.name: [path] for path in sorted((root / "examples").glob("*.py"))}
    programs["tilewise"] = [*(root / "tilewise").glob("__main__.py"), *(root / "tilewise").glob("cli/*.py")]
    texts = {name: "".join(path.read_text() for path in paths) for name, paths in programs.items()}
    return {name: flags for name, text in texts.items() if (flags := re.findall(r'"(--[\w-]+)"', text))}


def records():
    """Descriptors, types and operations of every kind."""
    md, channels = D((2, 5, 3), "f32"), D((5,), "f16")
    steps = [
        tw.PostOp.eltwise("clip", -1.0, 2),
        tw.PostOp.binary("mul", D((3,), "f32")),
        tw.PostOp.sum(2.0, 1),
    ]
    attr = tw.Attr(src=tw.Scale(channels, 1, axis=1), dst=tw.Scale(0.5), post_ops=steps)
    blocks = tw.Attr(dst=tw.Scale(D((2, 2, 3), "e8m0"), block=(1, 4, 1)))
    return [
        *(D((), name).dtype for name in TYPES.split()),
        *(D((2, 5, 3), name, "acb") for name in TYPES.split()),
        D((2, 17, 5, 5), "bf16", "nChw16c"),
        D((2, 5), "u8", "any"),
        D((0, 3), "f32"),
        D((4, 6), "f32", strides=(-12, 2), offset=40),
        D((4,), "f32", strides=(1.25,)),
        D((4, 6), "s4").view((1, 3), (0, 0)),
        attr,
        tw.Reorder(md),
        tw.Reorder(md, D(md.shape, "f8_e4m3", "aBc4b"), blocks),
        tw.Concat([md, D((2, 1, 3), "s8")], -2),
        tw.Sum([md, md], [2, 0.5], D(md.shape, "f16", "any")),
        tw.Eltwise("silu", md, alpha=1.5),
        tw.Eltwise("relu", D(md.shape, "s8"), D(md.shape, "u8"), attr=attr),
        tw.EltwiseBackward("tanh", md, md, from_dst=True),
        tw.Binary("add", D(md.shape, "u8"), 250, overflow="wrap"),
        tw.Select(D((3,), "bool"), md, float("-inf")),
        *reductions(),
    ]


def reductions():
    """Operations over rows, with every name and field.

    Those that round are in f16, so their results do not depend on the last bit of an f32 intermediate.
    """
    half, codes, row = D((2, 5, 3), "f16"), D((2, 5, 3), "s8", "acb"), D((3,), "f32")
    attr = tw.Attr(dst=tw.Scale(0.125), post_ops=[tw.PostOp.eltwise("relu")])
    return [
        *(tw.Reduction(name, half, 1) for name in REDUCTIONS.split()),
        tw.Reduction("sum", codes),
        tw.Reduction("mean", half, (0, -1), keepdims=True),
        tw.Reduction("var", half, -1, ddof=1),
        tw.Reduction("absmax", D(half.shape, "f32"), block=(2, -1)),
        tw.Reduction("argmax", codes, block=(1, 4, 2)),
        tw.Reduction("max", half, 2, D((2, 5), "u8", "ba"), attr),
        tw.Softmax(half),
        tw.Softmax(half, (0, 1), log=True),
        tw.Softmax(half, None, D(half.shape, "bf16", "any"), attr),
        tw.Normalization("layer_norm", half),
        tw.Normalization("layer_norm", half, row, row, eps=0.25),
        tw.Normalization("layer_norm", half, 2.0, -1, axis=(1, 2), eps=D((), "f32")),
        tw.Normalization("rms_norm", half),
        tw.Normalization("rms_norm", half, D((5,), "bf16"), dst=codes, attr=attr, axis=1),
    ]


def result_of(op):
    """The bytes that an operation gives on fixed values."""
    cpu = tw.engine("cpu")
    *inputs, dst = (
        tw.reorder(np.resize(abs(VALUES) + 0.5, desc.shape), out=cpu.create_memory(desc))
        for desc in (*op.inputs, op.dst)
    )
    cpu.primitive_desc(op).create().execute(*inputs, dst=dst)
    return dst.tobytes().hex()


def tensors():
    """A Memory of each type, in a plain layout and a blocked one."""
    return {
        f"{name} {layout}": tw.reorder(VALUES, out=tw.engine().create_memory(D(VALUES.shape, name, layout)))
        for name in TYPES.split()
        for layout in ("cab", "aBc4b")
    }


def convert(root, action, source, target):
    options = ["--group", "4"] if action in ("int4", "fp8") else []
    with (
        mock.patch("sys.argv", ["checkpoint.py", action, str(source), str(target), *options]),
        mock.patch("signal.signal"),
        mock.patch("sys.path", [str(root / "examples"), *sys.path]),
    ):
        runpy.run_path(str(root / "examples" / "checkpoint.py"), run_name="__main__")


def store(folder):
    from safetensors.numpy import save_file

    root = Path(tw.__file__).parents[1]
    folder.mkdir(parents=True)
    texts = {
        "signatures": promised(signatures(public_objects())),
        "torch_signatures": signatures(torch_objects()),
        "recipe_signatures": signatures(recipes(root)),
        "device_signatures": signatures(device_objects(tw.engine("opencl"))),
        "flags": command_lines(root),
        "results": {repr(op): result_of(op) for op in records() if hasattr(op, "inputs")},
        "bytes": {name: memory.tobytes().hex() for name, memory in tensors().items()},
        "values": {name: str(tw.reorder(m, dtype="f64").numpy().tolist()) for name, m in tensors().items()},
    }
    for name, content in texts.items():
        rows = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (folder / f"{name}.json").write_text(f"{{\n{rows}\n}}\n")
    (folder / "records.pickle").write_bytes(pickle.dumps([(repr(item), item) for item in records()]))
    (folder / "memory.pickle").write_bytes(pickle.dumps(tensors()))
    weights = {"weight": VALUES.astype("f4"), "half": VALUES[0].astype("f2"), "bias": VALUES[0, 0]}
    stacked = VALUES * np.logspace(-2, 2, 5)[:, None]  # Each row of each expert needs a scale of its own.
    weights["mlp.experts.up_proj"] = stacked.astype("f4")
    weights["mlp.experts.down_proj"] = stacked.reshape(2, 3, 5).astype(bfloat16)
    save_file(weights, folder / "source.safetensors", {"format": "pt"})
    for scheme in SCHEMES:
        convert(root, scheme, folder / "source.safetensors", folder / f"{scheme}.safetensors")
        convert(root, "restore", folder / f"{scheme}.safetensors", folder / f"{scheme}-restored.safetensors")


if __name__ == "__main__":
    store(Path(sys.argv[1]))

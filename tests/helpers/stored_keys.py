"""What `tests/released/keys.json` holds: the vocabulary of keys, and some recorded calls with their results.

Run this file to add the words and the calls that are new. It changes nothing that is there already.
"""

import dataclasses
import inspect
import json

import numpy as np
from children import ROOT

import tilewise as tw
from tilewise.graphs.keys import field_defaults, to_data
from tilewise.graphs.vocabulary import vocabulary

PATH = ROOT / "tests" / "released" / "keys.json"
OPERATIONS = "call", "call_into", "call_python"


def _parameters(name, value):
    if isinstance(value, type):
        return field_defaults(value).items()
    if name.startswith("operation.") or (inspect.isfunction(value) and name.startswith("template.")):
        parameters = inspect.signature(value).parameters.values()
        return [(p.name, dataclasses.MISSING if p.default is p.empty else p.default) for p in parameters]
    return []


def words():
    """Each word's fields or parameters: a name alone if it is required, and else with its default."""
    return {
        name: [
            [field] if default is dataclasses.MISSING else [field, to_data(default)]
            for field, default in _parameters(name, value)
        ]
        for name, value in vocabulary().items()
    }


def schemas():
    import torch

    import tilewise.torch  # noqa: F401

    return [str(getattr(torch.ops.tilewise, name).default._schema) for name in OPERATIONS]


def _calls(torch):
    at = torch.tensor([1, 1, 0])
    table = np.array([1.0, -2.0, 3.0, 0.5])

    @tw.fuse
    def block(x, n):
        rows, columns = x.shape
        y = tw.layer_norm(x[:, ::-1] * table + (n + 1)).reshape(rows, 2, columns // 2)
        return tw.softmax(np.concatenate([y, y**2], 1)).T, None, np.clip(x, -np.inf, 1).sum(0)

    @tw.fuse
    def image(x, at):
        y = tw.resample(tw.pool("max", np.pad(x[at], 1), 2), 5)
        return tw.dropout(tw.batch_norm(tw.scan("sum", y))[0], 0.25, seed=7)

    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(block(x, 2)[0][0].sum(), x)

    return {
        "reorder": lambda x: tw.reorder(x, dtype=torch.float16),
        "concat": lambda x: tw.concat([x, x], 1),
        "sum": lambda x: tw.sum([x, x], [1, 2.5]),
        "eltwise": lambda x: tw.eltwise("elu", x, 0.5),
        "eltwise_backward": lambda x: tw.eltwise_backward("tanh", x, src=x),
        "binary": lambda x: tw.binary("div", x, 3),
        "select": lambda x: tw.select(x > 0, x, 1),
        "take": lambda x: tw.take(x, at, 1),
        "scatter": lambda x: tw.scatter("sum", x + 1, at, x),
        "quantize": lambda x: tw.quantize(x, 0.25, out=torch.empty_like(x, dtype=torch.int8)),
        "dequantize": lambda x: tw.dequantize(x.to(torch.int8), 0.5),
        "quantize_dynamic": lambda x: tw.quantize_dynamic(x, block=(-1,)),
        "dropout": lambda x: tw.dropout(x, 0.5, seed=1),
        "reduce": lambda x: tw.reduce("var", x, 0, keepdims=True, ddof=1),
        "softmax": lambda x: tw.softmax(x, 0, log=True),
        "layer_norm": lambda x: tw.layer_norm(x, x[0]),
        "rms_norm": lambda x: tw.rms_norm(x),
        "group_norm": lambda x: tw.group_norm(x, 2),
        "batch_norm": lambda x: tw.batch_norm(x),
        "scan": lambda x: tw.scan("sum", x, reverse=True),
        "rolling": lambda x: tw.rolling("max", x, 2, min_count=1),
        "pool": lambda x: tw.pool("mean", x, 2, padding=1),
        "resample": lambda x: tw.resample(x, 3, method="cubic"),
        "a fused block": lambda x: block(x, 2),
        "a fused image": lambda x: image(x, at),
        "a gradient": gradient,
    }


def _as_data(tensors):
    return [[str(x.dtype).removeprefix("torch."), x.tolist()] for x in tensors]


def _last_call(function):
    """The last of our operations that a function is recorded as: its arguments, and what it gives."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    found = {}

    class Watching(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if not str(target).startswith("tilewise."):
                return target(*args, **kwargs)
            key, kinds, tensors, integers, floats, *writing = args
            found.update(key=key, kinds=kinds, tensors=_as_data(tensors), integers=integers, floats=floats)
            if writing:
                found.update(
                    outs=_as_data(writing[1] if "scatter" in key else [x.zero_() for x in writing[1]])
                )
            results = target(*args)
            found.update(results=_as_data(writing[1] if writing else results))
            return results

    x = torch.arange(12, dtype=torch.float64).reshape(3, 4) * 5 % 7 - 2
    Watching(make_fx(function, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x)).run(x)
    return found


def add_what_is_new():
    import torch

    stored = json.loads(PATH.read_text()) if PATH.exists() else {"words": {}, "calls": {}}
    calls = {name: _last_call(f) for name, f in _calls(torch).items() if name not in stored["calls"]}
    known = stored["words"]
    grown = {
        name: now for name, now in words().items() if now[: len(known.get(name, []))] == known.get(name, [])
    }
    sections = {
        "schemas": stored.get("schemas") or dict(zip(OPERATIONS, schemas(), strict=True)),
        "words": known | grown,
        "calls": stored["calls"] | calls,
    }
    texts = [
        f'"{title}": {{\n' + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items()) + "\n}"
        for title, rows in sections.items()
    ]
    PATH.write_text("{" + ",\n".join(texts) + "}\n")


if __name__ == "__main__":
    add_what_is_new()

"""The Python function that FX generates for a graph, in a form that can be pickled."""

from __future__ import annotations

import importlib
import linecache
import pickle
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from ..engines.codegen.cache import digest
from ..memory.adapters import torch_internals

ListCall = Callable[[list[Any]], Any]  # takes a list of inputs, and empties it


class _ModuleName(NamedTuple):
    """A module's name stands for it in a pickle."""

    name: str


class GeneratedFunction:
    """A generated function runs a graph whose one input is a list. `attributes` are those that it reads."""

    def __init__(self, source: str, names: dict[str, Any], attributes: dict[str, Any]) -> None:
        self._arguments = source, names, attributes
        filename = f"<tilewise graph {digest(source)[:8]}>"
        linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
        namespace: dict[str, Any] = {
            name: importlib.import_module(value.name) if isinstance(value, _ModuleName) else value
            for name, value in names.items()
        }
        exec(compile(source, filename, "exec"), namespace)
        self._run = types.MethodType(namespace["forward"], types.SimpleNamespace(**attributes))

    @classmethod
    def of(cls, graph: fx.Graph, owner: fx.GraphModule) -> GeneratedFunction:
        """Generate the function of a graph, whose constants and inner graphs are attributes of `owner`."""
        code = graph.python_code("self")
        names = {
            name: _ModuleName(value.__name__) if isinstance(value, types.ModuleType) else value
            for name, value in code.globals.items()
        }
        read = {node.target.partition(".")[0] for node in graph.find_nodes(op="get_attr")}
        return cls(code.src, names, {name: getattr(owner, name) for name in read})

    def __call__(self, inputs: list[Any]) -> Any:
        return self._run(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        with torch_internals.without_dispatch_modes():  # The constants are real, but a trace may be at work.
            return _unpickled, (pickle.dumps(self._arguments),)


def _unpickled(arguments: bytes) -> GeneratedFunction:
    with torch_internals.without_dispatch_modes():
        return GeneratedFunction(*pickle.loads(arguments))

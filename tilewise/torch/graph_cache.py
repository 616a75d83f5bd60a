"""Keeps compiled graphs in AOTAutograd's cache on disk, so that a later process does not trace them again.

An entry holds generated functions and the scripts of their regions. The kernels are in our own cache. PyTorch
makes the key from Dynamo's graph, its inputs and its own settings. We add a digest of all else that matters.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ..engines.codegen.cache import digest
from ..graphs.keys import holds_a_local_value
from ..memory import system
from ..memory.adapters import torch_internals
from .generated import ListCall

# A user's operator is left out, as the key would not change with its Python code.
_CACHED_NAMESPACES = "aten", "prims"
_INLINED_OPERATORS = "tag_activation_checkpoint", "wrap"  # the higher-order ones that leave no inner graph
_written_inputs = contextvars.ContextVar[set[int]]("written_inputs")


class CachedGraph(torch_internals.OutputCode):  # type: ignore[misc]
    """A cached graph is what AOTAutograd calls, and what it pickles for its cache.

    `written` has the places of the arguments that it writes, which AOTAutograd knows only while it traces.
    """

    def __init__(self, run: ListCall, written: Set[int] = frozenset()) -> None:
        self._run, self._written = run, written
        torch_internals.take_arguments_in_a_list(self)
        self.post_compile()

    def __call__(self, inputs: list[Any]) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        """Do nothing, as all that the graph holds can be pickled."""

    def post_compile(self, *_: Any) -> None:
        """Tell `collecting_writes` of the graph. AOTAutograd calls this for one that it has loaded."""
        _written_inputs.get(set()).update(self._written)


@contextlib.contextmanager
def collecting_writes() -> Iterator[set[int]]:
    """Yield a set that gains what each graph writes which is compiled or loaded within the block."""
    token = _written_inputs.set(set())
    try:
        yield _written_inputs.get()
    finally:
        _written_inputs.reset(token)


def _nodes(module: fx.GraphModule) -> list[fx.Node]:
    """Return the nodes of a module's graph, and those of the graphs inside it."""
    return [
        node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes
    ]


def _is_known_operator(node: fx.Node) -> bool:
    """Return whether a node is no user's operator, holds no graph, and means the same in any process."""
    target = node.target
    if str(target).startswith("tilewise."):
        return not holds_a_local_value(node.args[0])
    if isinstance(target, torch_internals.HigherOrderOperator):
        return target.name() in _INLINED_OPERATORS
    if isinstance(target, torch_internals.OpOverload | torch_internals.OpOverloadPacket):
        return str(target).partition(".")[0] in _CACHED_NAMESPACES
    return True


def can_cache(module: fx.GraphModule) -> bool:
    """Return whether Dynamo's graph may be cached. It never is in a folder that other users can write to."""
    if not all(map(_is_known_operator, _nodes(module))):
        return False
    try:
        return system.is_private(Path(torch_internals.cache_folder()))
    except OSError:
        return False


def cacheable(compile_graph: Callable[..., CachedGraph]) -> Any:
    """Return a compiler of ATen graphs in the form whose results AOTAutograd caches."""
    return torch_internals.SerializableCompiler(CachedGraph, compile_graph)


@functools.cache
def _source_digest() -> str:
    """Return a digest of all the code that decides what a graph is compiled to."""
    package, checksum = Path(__file__).parents[1], hashlib.sha256()
    for folder in ("memory", "primitives", "graphs", "torch"):
        for path in sorted((package / folder).rglob("*.py")):
            checksum.update(path.read_bytes())
    return checksum.hexdigest()


def _aliasing(inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Return where each input lies that shares its storage with an earlier one, and where that one does."""
    first_places: dict[int, int] = {}
    shared = []
    for place, value in enumerate(inputs):
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
            first = first_places.setdefault(torch_internals.storage_id(value), place)
            if first != place:
                spans = [(x.storage_offset(), x.shape, x.stride()) for x in (inputs[first], value)]
                shared.append((first, place, *spans))
    return shared


def _digest_for_key(inputs: Sequence[Any], settings: object) -> str:
    """Return a digest of what changes a trace or its result, but is not in the key of every PyTorch."""
    cuda = torch.backends.cuda
    return digest(
        torch.compiler.config.cache_key_tag,
        _source_digest(),
        settings,
        _aliasing(inputs),
        list(map(torch_internals.static_address_mark, inputs)),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (cuda.math_sdp_enabled(), torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled),
        (torch.get_default_dtype(), torch.is_inference_mode_enabled(), torch.get_num_threads()),
        [torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)],
        torch.backends.cpu.get_cpu_capability(),
    )


@contextlib.contextmanager
def caching(module: fx.GraphModule, inputs: Sequence[Any], settings: object) -> Iterator[None]:
    """Make AOTAutograd look for a graph with its inputs and our `settings` in its cache, and save it."""
    functions = [node.target for node in _nodes(module) if inspect.isfunction(node.target)]
    names = [f"{function.__module__}.{function.__name__}" for function in functions]
    our_functions = {
        name: "" for name in names if name.startswith(f"{__package__}.")
    }  # from `corrections.py`
    marked = our_functions | torch_internals.inductor_config.unsafe_marked_cacheable_functions
    # An entry is saved once the backward graph has been compiled, which must be while these settings hold.
    with (
        torch_internals.patch_aot_config(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
        torch_internals.patch_inductor_config(unsafe_marked_cacheable_functions=marked),
        torch.compiler.config.patch(cache_key_tag=_digest_for_key(inputs, settings)),
    ):
        yield

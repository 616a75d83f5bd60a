"""The entry points of the back end.

Dynamo hands over a graph of PyTorch calls. AOTAutograd traces that to a forward graph of ATen operations and,
if gradients are needed, a backward one. Each of those is then rewritten so that its regions are our calls.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import fx

from ..memory.adapters import torch_internals
from ..memory.errors import InvalidArguments
from .ahead import compile_ahead
from .backward import CheckedBackward, allow_recomputation, save_old_values
from .convolutions import convolve_channels_last
from .corrections import correct_calls
from .cuda_graphs import ReplayedGraph, describe_recording, device_to_record_on, forget_recordings
from .decompositions import decompositions
from .generated import GeneratedFunction, ListCall
from .graph_cache import CachedGraph, cacheable, caching, can_cache, collecting_writes
from .grouping import Grouping
from .in_place import restore_in_place
from .overlap import with_overlap_guard, written_places
from .products import pad_products
from .row_products import substitute_row_products
from .substitutions import substitute_layers

Observer = Callable[[str, fx.Graph], None]
_OPTIONS = "triton.cudagraphs", "fallback_random"  # Inductor's names, which programs already pass


def compile_aten_graph(module: fx.GraphModule) -> ListCall:
    """Return a function that runs a graph of ATen operations. It takes a list of inputs, and empties it."""
    pad_products(module.graph)
    substitute_row_products(module.graph)
    restore_in_place(module.graph)
    grouping = Grouping(module.graph)
    compile_ahead(grouping.fusions)
    return GeneratedFunction.of(grouping.graph, module)


class _Compilation:
    """A compilation holds the steps that AOTAutograd calls for one graph of Dynamo's."""

    def __init__(self, input_count: int, replays: bool, observe: Observer | None) -> None:
        self._input_count, self._observe = input_count, observe
        self.replays = replays
        self.keeps_dropout: bool = torch_internals.inductor_config.fallback_random
        self._replay_device: torch.device | None = None

    def _choose_replay(self, *modules: fx.GraphModule) -> None:
        """Replay all of these graphs, or none. A recorded backward graph reads its forward graph's memory."""
        if self.replays and torch_internals.TracingContext.try_get():
            devices = set(map(device_to_record_on, modules))
            self._replay_device = devices.pop() if len(devices) == 1 else None

    def _compiled(self, module: fx.GraphModule, direction: str) -> ListCall:
        device = self._replay_device
        recording = device and describe_recording(module.graph, device, direction)
        run = compile_aten_graph(module)
        if self._observe:
            self._observe("backward" if direction == "backward" else "forward", module.graph)
        return ReplayedGraph(run, recording) if recording else run

    def partition(self, joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        substitute_layers(joint, self.keeps_dropout)
        allow_recomputation(joint)
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
        save_old_values(joint, forward, backward, kwargs["num_fwd_outputs"])
        self._choose_replay(forward, backward)
        return forward, backward

    def inference(self, module: fx.GraphModule, inputs: Sequence[Any]) -> CachedGraph:
        substitute_layers(module, self.keeps_dropout)
        convolve_channels_last(module.graph)
        self._choose_replay(module)
        return CachedGraph(self._compiled(module, "inference"), written_places(self._input_count))

    def forward(self, module: fx.GraphModule, inputs: Sequence[Any]) -> CachedGraph:
        return CachedGraph(self._compiled(module, "forward"), written_places(self._input_count))

    def backward(self, module: fx.GraphModule, inputs: Sequence[Any]) -> CachedGraph:
        return CachedGraph(CheckedBackward(self._compiled(module, "backward"), module.graph))


def compile_through_autograd(
    module: fx.GraphModule, inputs: Sequence[Any], observe: Observer | None = None, replays: bool = False
) -> Any:
    """Return a function that runs Dynamo's graph, with gradients if its inputs need them.

    `observe` is called with a direction and its ATen graph. Nothing is then taken from the cache.
    """
    steps = _Compilation(len(inputs), replays, observe)
    is_cached = not observe and can_cache(module)
    forward, backward, inference = (
        cacheable(step) if is_cached else step for step in (steps.forward, steps.backward, steps.inference)
    )
    compiler = torch_internals.aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=inference,
        partition_fn=steps.partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    correct_calls(module)
    with (
        # Without this AOTAutograd drops a random draw that is not used, which changes all later draws.
        torch_internals.patch_inductor_config(fallback_random=True),
        caching(module, inputs, (steps.replays, steps.keeps_dropout)),
        collecting_writes() as written,
    ):
        compiled_module = compiler(module, inputs)
    return with_overlap_guard(compiled_module, module, inputs, written)


def _settings_of(mode: str = "default", options: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Validate the mode and the options of `torch.compile`, and return the settings that they stand for."""
    modes = torch_internals.options_of_modes()
    if mode not in modes:
        raise InvalidArguments(f"unknown mode {mode!r}; the modes are {', '.join(modes)}")
    for name in options:
        if name not in _OPTIONS:
            raise InvalidArguments(f"unknown option {name!r}; the options are {', '.join(_OPTIONS)}")
    return {**modes[mode], **options}


def backend(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """Compile a graph that Dynamo has traced. This is what `torch.compile(model, backend="tilewise")` calls.

    The keywords are the `mode` and the `options` of `torch.compile`. They say whether the graph is replayed
    as a CUDA graph, and whether dropout keeps eager's bits.
    """
    settings = _settings_of(**options)
    keeps_dropout = settings.get("fallback_random", torch_internals.inductor_config.fallback_random)
    with torch_internals.patch_inductor_config(fallback_random=keeps_dropout):
        return compile_through_autograd(module, inputs, replays=bool(settings.get("triton.cudagraphs")))


vars(backend)["reset"] = forget_recordings  # `torch.compiler.reset` calls this.


def jit_on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return what `tw.jit` calls on tensors. Under another tracer that is the function, for it to record."""
    compiled_function = torch.compile(function, backend=backend)

    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_being_traced():
            return function(*args, **kwargs)
        return compiled_function(*args, **kwargs)

    return call


def _is_being_traced() -> bool:
    modes = torch_internals.count_dispatch_modes()
    return bool(modes or torch_internals.is_fx_tracing() or torch.jit.is_tracing())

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
from .backward import CheckedBackward, save_old_values
from .convolutions import convolve_channels_last
from .corrections import correct_calls
from .cuda_graphs import compile_for_replay, forget_recordings
from .decompositions import decompositions
from .grouping import Grouping
from .in_place import restore_in_place
from .overlap import with_overlap_guard
from .products import pad_products
from .substitutions import substitute_layers

_REPLAY_OPTION = "triton.cudagraphs"  # Inductor's name, which programs already pass


def compile_aten_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
    """Return a function that runs a graph of ATen operations. It takes a list of inputs, and empties it."""
    pad_products(module.graph)
    restore_in_place(module.graph)
    forward = fx.GraphModule(module, Grouping(module.graph).graph).forward

    def run(inputs: list[Any]) -> Any:
        return forward(inputs)

    torch_internals.take_arguments_in_a_list(run)
    return run


def _compile_backward(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
    return CheckedBackward(compile_aten_graph(module, inputs), module.graph)


def compile_through_autograd(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    observe: Callable[[str, fx.Graph], None] = lambda *_: None,
    replays: bool = False,
) -> Any:
    """Return a function that runs Dynamo's graph, with gradients if its inputs need them.

    `observe` is called with a direction and its ATen graph. It sees the backward graph at once,
    though that is compiled only when it is first run.
    """
    keeps_dropout = torch_internals.inductor_config.fallback_random  # the user's, before it is patched below

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        substitute_layers(joint, keeps_dropout)
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
        save_old_values(forward, backward, kwargs["num_fwd_outputs"])
        observe("forward", forward.graph)
        observe("backward", backward.graph)
        return forward, backward

    def compile_for_inference(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        substitute_layers(module, keeps_dropout)
        convolve_channels_last(module.graph)
        if replays:
            run = compile_for_replay(module, inputs, compile_aten_graph)
        else:
            run = compile_aten_graph(module, inputs)
        observe("forward", module.graph)
        return run

    compiler = torch_internals.aot_autograd(
        fw_compiler=compile_aten_graph,
        bw_compiler=_compile_backward,
        inference_compiler=compile_for_inference,
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    correct_calls(module)
    # Without this setting AOTAutograd drops a random draw that is not used, which changes all later draws.
    with torch_internals.patch_inductor_config(fallback_random=True):
        compiled_module = compiler(module, inputs)
    return with_overlap_guard(compiled_module, module, inputs)


def _asks_for_replay(mode: str = "default", options: Mapping[str, Any] = {}) -> bool:
    """Validate the mode and the options of `torch.compile`, and return whether they ask for CUDA graphs."""
    modes = torch_internals.options_of_modes()
    if mode not in modes:
        raise InvalidArguments(f"unknown mode {mode!r}; the modes are {', '.join(modes)}")
    for name in options:
        if name != _REPLAY_OPTION:
            raise InvalidArguments(
                f"unknown option {name!r}; the tilewise back end has only {_REPLAY_OPTION!r}"
            )
    return bool({**modes[mode], **options}.get(_REPLAY_OPTION))


def backend(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """Compile a graph that Dynamo has traced. This is what `torch.compile(model, backend="tilewise")` calls.

    The keywords are the `mode` and the `options` of `torch.compile`. They say only whether a graph without
    gradients is replayed as a CUDA graph.
    """
    return compile_through_autograd(module, inputs, replays=_asks_for_replay(**options))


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

"""The back end of `torch.compile`. AOTAutograd gives it a graph of ATen operations for each direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import fx

from ..memory.adapters import torch_internals
from ..memory.errors import InvalidArguments
from .backward import CheckedBackward, save_old_values
from .corrections import correct
from .decompositions import decompositions
from .grouping import Grouping
from .in_place import restore_in_place
from .overlap import watching_overlap


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
    restore_in_place(module.graph)
    forward = fx.GraphModule(module, Grouping(module.graph).graph).forward

    def run(inputs: list[Any]) -> Any:
        return forward(inputs)

    torch_internals.take_arguments_in_a_list(run)
    return run


def _compile_backward(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
    return CheckedBackward(compile_graph(module, inputs), module.graph)


def through_autograd(
    module: fx.GraphModule, inputs: Sequence[Any], watch: Callable[[str, fx.Graph], None] = lambda *_: None
) -> Any:
    """`watch` is shown each graph, the backward one included, which is compiled only when it is first run."""

    def partition(*args: Any, **kwargs: Any) -> Any:
        forward, backward = min_cut_rematerialization_partition(*args, **kwargs)
        save_old_values(forward, backward, kwargs["num_fwd_outputs"])
        watch("forward", forward.graph)
        watch("backward", backward.graph)
        return forward, backward

    def inference(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        run = compile_graph(module, inputs)
        watch("forward", module.graph)
        return run

    compiler = torch_internals.aot_autograd(
        fw_compiler=compile_graph,
        bw_compiler=_compile_backward,
        inference_compiler=inference,
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    correct(module)
    # Without this setting AOTAutograd drops a random draw that is not used, which changes all later draws.
    with torch_internals.patch_inductor_config(fallback_random=True):
        fast = compiler(module, inputs)
    return watching_overlap(fast, module, inputs)


def backend(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """What `torch.compile(model, backend="tilewise")` calls."""
    if options:
        raise InvalidArguments(f"the tilewise back end takes no mode and no options, not {options}")
    return through_autograd(module, inputs)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`tw.jit` on tensors. Inside another tracer's work it is just the function, for that to record."""
    fast = torch.compile(function, backend=backend)
    return lambda *args, **kwargs: (function if _is_recording() else fast)(*args, **kwargs)


def _is_recording() -> bool:
    modes = torch_internals.count_dispatch_modes()
    return bool(modes or torch_internals.is_fx_tracing() or torch.jit.is_tracing())

"""Every private name of PyTorch's that Tilewise uses. Importing this module does not import PyTorch.

Each key of `NAMES` is an attribute of this module, which is looked up in PyTorch when it is first used.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..errors import Unimplemented

TESTED = "2.11 to 2.13"
NAMES = {
    # Tensors and streams. Each public equivalent is missing, or takes as long as a whole launch.
    "empty_strided_on_cpu": "torch._C._dynamo.guards._empty_strided_cpu",
    "empty_strided_on_cuda": "torch._C._dynamo.guards._empty_strided_cuda",
    "current_raw_stream": "torch._C._cuda_getCurrentRawStream",
    "storage_id": "torch._C._storage_id",
    "TensorGuards": "torch._C._dynamo.guards.TensorGuards",
    "tensor_version": "torch.Tensor._version",
    # The modes under which a call is traced, or means something else.
    "count_dispatch_modes": "torch._C._len_torch_dispatch_stack",
    "dispatch_mode": "torch._C._get_dispatch_mode",
    "DispatchModeKey": "torch._C._TorchDispatchModeKey",
    "is_jit_tracing": "torch._C._is_tracing",
    "is_fx_tracing": "torch.fx._symbolic_trace.is_fx_symbolic_tracing",
    "is_fake": "torch._subclasses.fake_tensor.is_fake",
    "set_key_excluded": "torch._C._SetExcludeDispatchKeyGuard",
    "FunctionalTensor": "torch._subclasses.functional_tensor.FunctionalTensor",
    "are_transforms_active": "torch._C._are_functorch_transforms_active",
    "without_autocast": "torch._C._DisableAutocast",
    "without_dispatch_modes": "torch.utils._python_dispatch._disable_current_modes",
    "without_python_dispatcher": "torch._dispatch.python.no_python_dispatcher",
    # Operators.
    "OperatorBase": "torch._ops.OperatorBase",
    "OpOverload": "torch._ops.OpOverload",
    "OpOverloadPacket": "torch._ops.OpOverloadPacket",
    "HigherOrderOperator": "torch._ops.HigherOrderOperator",
    "PromotionKind": "torch._prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND",
    "elementwise_dtypes": "torch._prims_common.elementwise_dtypes",
    "get_decompositions": "torch._decomp.get_decompositions",
    "legacy_reduction_name": "torch.nn._reduction.legacy_get_string",
    # Dynamo and AOTAutograd.
    "aot_autograd": "torch._dynamo.backends.common.aot_autograd",
    "list_backends": "torch._dynamo.list_backends",
    "register_backend": "torch._dynamo.register_backend",
    "inductor_config": "torch._inductor.config",
    "patch_inductor_config": "torch._inductor.config.patch",
    "set_code_exec_strategy": "torch._dynamo.eval_frame.set_code_exec_strategy",
    "FrameAction": "torch._dynamo.types.FrameAction",
    "FrameExecStrategy": "torch._dynamo.types.FrameExecStrategy",
    "PlainAOTOutput": "torch._functorch._aot_autograd.descriptors.PlainAOTOutput",
    "SkipFrame": "torch._dynamo.exc.SkipFrame",
    "TracingContext": "torch._guards.TracingContext",
    # AOTAutograd's cache on disk.
    "cache_folder": "torch._inductor.runtime.cache_dir_utils.cache_dir",
    "patch_aot_config": "torch._functorch.config.patch",
    "OutputCode": "torch._inductor.output_code.OutputCode",
    "SerializableCompiler": "torch._functorch.aot_autograd.SerializableAOTDispatchCompiler",
    # The modes of `torch.compile`, and the CUDA graphs that some ask for.
    "options_of_modes": "torch._inductor.list_mode_options",
    "count_saved_values": "torch._inductor.utils.count_tangents",
    "describe_placeholders": "torch._inductor.cudagraph_utils.get_placeholder_info",
    "first_uncapturable_node": "torch._inductor.utils.get_first_incompatible_cudagraph_node",
    "record_in_graph_tree": "torch._inductor.cudagraph_trees.cudagraphify_impl",
    "reset_graph_trees": "torch._inductor.cudagraph_trees.reset_cudagraph_trees",
    "written_inputs": "torch._dynamo.backends.cudagraphs.find_input_mutations",
}
# Whether forward-mode gradients may be in use, as a shortcut spells it. `forward_ad` is PyTorch's module.
IN_A_DUAL_LEVEL = "forward_ad._current_level >= 0"
# The keywords of `auto_functionalized_v2` for the tensors that it writes, and for those that it clones first.
WRITTEN_BASES, CLONED_BASES = "_all_bases", "_only_clone_these_bases"


def __getattr__(name: str) -> Any:
    """Look one of `NAMES` up in PyTorch, and keep it as a global, so that this runs once for it."""
    if name not in NAMES:
        raise AttributeError(name)
    import pkgutil

    try:
        value = globals()[name] = pkgutil.resolve_name(NAMES[name])
    except (AttributeError, ImportError) as error:
        if not sys.modules.get("torch"):
            raise
        version = sys.modules["torch"].__version__
        raise Unimplemented(
            f"Tilewise cannot use this PyTorch ({version}); it is tested with {TESTED}: {error}"
        ) from error
    return value


def is_in_a_dual_level(forward_ad: Any) -> bool:
    """Return whether forward-mode gradients may be in use."""
    return forward_ad._current_level >= 0


def is_zero_tensor(tensor: Any) -> bool:
    """Return whether a tensor is all zeros that are not stored, as some gradients are."""
    return tensor._is_zerotensor()


def static_address_mark(value: object) -> str | None:
    """Return how `mark_static_address` has marked a tensor, or None if it has not."""
    return getattr(value, "_dynamo_static_input_type", None)


def schema_of(operator: Any) -> Any:
    return operator._schema


def take_arguments_in_a_list(function: Any) -> None:
    """Tell AOTAutograd to pass a function one list, which it may clear so that tensors are freed sooner."""
    vars(function)["_boxed_call"] = True


def let_dynamo_read(original: Any, substitute: Callable[..., Any]) -> None:
    """Make Dynamo read the code of `substitute` wherever it meets a call of `original`."""
    original._torchdynamo_inline = substitute


def let_dynamo_run(function: Any) -> None:
    """Do what `torch.compiler.assume_constant_result` does, without importing PyTorch."""
    vars(function)["_dynamo_marked_constant"] = True

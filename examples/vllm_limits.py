"""Warns of models that Transformers loads and vLLM does not, by the source of vLLM 0.36 for NVIDIA GPUs."""

from collections.abc import Iterator

from compressed_format import Block
from safetensors_files import Tensors

GROUPS = 32, 64, 128  # Marlin, vLLM's usual kernel for integer weights, takes these or whole rows.
FP8_BLOCK = 128
# vLLM joins the layers of one module that have these names into one matrix, in this order.
JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def _joined_keys(tensors: Tensors) -> Iterator[list[str]]:
    """Yield the keys of each set of weights that vLLM joins."""
    for module in sorted({key.rsplit(".", 2)[0] for key in tensors}):
        for names in JOINED:
            keys = [f"{module}.{name}.weight" for name in names if f"{module}.{name}.weight" in tensors]
            if len(keys) > 1:
                yield keys


def _partly_kept(tensors: Tensors, shapes: dict[str, list[int]]) -> Iterator[str]:
    """Yield an objection if only some of a set of joined weights are quantised."""
    for keys in _joined_keys(tensors):
        kept = [key for key in keys if key not in shapes]
        changed = [key for key in keys if key in shapes]
        if kept and changed:
            yield f"it joins {kept[0]}, which is kept, with {' and '.join(changed)}; keep all or none"
            return


def _fp8_blocks(side: int, tensors: Tensors, shapes: dict[str, list[int]]) -> Iterator[str]:
    """Yield an objection if vLLM cannot take blocks of fp8 that have this side."""
    if side != FP8_BLOCK:
        yield f"it takes every block of fp8 to be {FP8_BLOCK} by {FP8_BLOCK}; drop --group"
        return
    for keys in _joined_keys(tensors):
        for key in keys[:-1]:  # Only the last of the joined layers may end in a partial block.
            if key in shapes and shapes[key][0] % side:
                yield f"it joins {key} to others, and its rows are not whole blocks; drop --group"
                return


def objections(
    scheme: str, block: Block, tensors: Tensors, shapes: dict[str, list[int]], hidden_size: int
) -> list[str]:
    """Say why vLLM will not load a model, of whose `tensors` those in `shapes` are quantised."""
    _, group = block
    is_integer = scheme in ("int4", "int8")
    has_experts = any(".experts." in key for key in shapes)
    reasons = [*_partly_kept(tensors, shapes)]
    if scheme == "fp8" and group > 0:
        reasons += _fp8_blocks(group, tensors, shapes)
    if scheme == "fp8" and has_experts:
        reasons.append("it takes experts in fp8 only with quantised activations; use int8")
    if is_integer and has_experts and group < 0 and hidden_size % 128:
        reasons.append(
            "its experts have a scale for each row only if 128 divides the hidden size; pass --group"
        )
    messages = [f"vLLM will not load this model: {reason}" for reason in reasons]
    if is_integer and group > 0 and group not in GROUPS:
        messages.append(f"vLLM will not load this model with Marlin, whose groups are {GROUPS}, not {group}")
    return messages

"""examples/checkpoint.py writes what vLLM loads, or says that it will not.

vLLM itself needs a GPU, so these tests hold the files to the rules of its loaders.
"""

import json
import re

import pytest
from checkpoints import checkpoint, loaded, tiny
from conftest import need

pytestmark = pytest.mark.models

QWEN = {"moe_intermediate_size": 64, "num_experts": 2, "num_experts_per_tok": 1}
WIDE = {"hidden_size": 128, "intermediate_size": 256}


def converted(tmp_path, options, family="LlamaForCausalLM", settings=None, **saving):
    """Return the tensors and the settings of a small model after conversion. Transformers must load it."""
    tiny(tmp_path / "model", family, settings, **saving)
    checkpoint(*options.split(), tmp_path / "model", tmp_path / "small")
    loaded(tmp_path / "small", family)
    return stored(tmp_path / "small")


def stored(folder):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= need("safetensors.torch").load_file(path)
    return tensors, json.loads((folder / "config.json").read_text())["quantization_config"]


def is_ignored(layer, settings):
    return any(
        re.match(entry[3:], layer) if entry.startswith("re:") else entry == layer
        for entry in settings["ignore"]
    )


@pytest.mark.parametrize(
    ("family", "settings", "joined"),
    [
        ("LlamaForCausalLM", {}, ["q_proj k_proj v_proj", "gate_proj up_proj"]),
        ("BertForMaskedLM", {}, ["query key value"]),
        (
            "DeepseekV3ForCausalLM",
            {"q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 1},
            ["q_a_proj kv_a_proj_with_mqa"],
        ),
    ],
)
def test_joined_layers_share_a_global_scale(family, settings, joined, tmp_path):
    """Each layer has weights of another size, and lies in a shard of its own."""
    model, _ = tiny(tmp_path / "unused", family, settings)
    weights = dict(model.named_parameters())
    groups = [
        [key for key in weights if key.endswith(".weight") and key.split(".")[-2] in names.split()]
        for names in joined
    ]
    for keys in groups:
        for place, key in enumerate(keys):
            weights[key].data *= 8**place
    model.save_pretrained(tmp_path / "model", max_shard_size="10KB")
    checkpoint("nvfp4", tmp_path / "model", tmp_path / "small")
    tensors, _ = stored(tmp_path / "small")
    torch = need("torch")
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for names, keys in zip(joined, groups, strict=True):
        assert len(keys) == len(names.split())
        largest = max(tensors[f"{key}_global_scale"] for key in keys)  # which is the one that vLLM keeps
        for key in keys:
            assert tensors[f"{key}_global_scale"] == largest
            packed = tensors[f"{key}_packed"].long()
            codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
            scales = tensors[f"{key}_scale"].float().repeat_interleave(16, 1) / largest
            values = torch.cat([magnitudes, -magnitudes])[codes] * scales
            assert (values - weights[key]).norm() < 0.11 * weights[key].float().norm()


@pytest.mark.parametrize(
    ("family", "settings", "layers"),
    [
        ("Qwen3MoeForCausalLM", QWEN, ["model.layers.0.mlp.gate"]),
        (
            "Qwen2MoeForCausalLM",
            QWEN | {"shared_expert_intermediate_size": 64},
            ["model.layers.0.mlp.shared_expert_gate"],
        ),
        ("MixtralForCausalLM", {}, ["model.layers.0.block_sparse_moe.gate"]),
        ("PhimoeForCausalLM", {}, ["model.layers.0.block_sparse_moe.gate"]),
        ("BertForSequenceClassification", {}, ["bert.pooler.dense", "classifier"]),
    ],
)
def test_routers_and_heads_are_kept_and_ignored(family, settings, layers, tmp_path, capsys):
    tensors, found = converted(tmp_path, "int4", family, settings)
    for layer in layers:
        assert tensors[f"{layer}.weight"].is_floating_point() and layer in found["ignore"]
    packed = [key.removesuffix(".weight_packed") for key in tensors if key.endswith("_packed")]
    assert packed and not any(is_ignored(layer, found) for layer in packed)
    assert "vLLM" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "options", "module", "kept"),
    [
        ("GraniteMoeForCausalLM", "int4", "block_sparse_moe", [True, True]),
        ("GptOssForCausalLM", "int4 --keep *experts*", "mlp", [True, True]),
        ("MixtralForCausalLM", "int4 --keep *.1.mlp.experts*", "block_sparse_moe", [False, True]),
    ],
)
def test_experts_that_stay_as_they_are_are_ignored(family, options, module, kept, tmp_path):
    settings = {"num_hidden_layers": 2, "num_experts_per_tok": 1}
    _, found = converted(tmp_path, options, family, settings, save_original_format="Mixtral" not in family)
    assert [is_ignored(f"model.layers.{n}.{module}.experts.0.w1", found) for n in range(2)] == kept


def test_one_odd_layer_does_not_give_the_model_a_group_that_vllm_lacks(tmp_path, capsys):
    tensors, found = converted(tmp_path, "int4", settings={"hidden_size": 128, "intermediate_size": 48})
    assert found["config_groups"]["group_0"]["weights"]["group_size"] == 128
    assert found["ignore"] == ["model.layers.0.mlp.down_proj", "lm_head"]
    assert "model.layers.0.mlp.up_proj.weight_packed" in tensors
    assert "vLLM" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "family", "settings", "warning"),
    [
        ("int8 --keep *k_proj*", "Llama", {}, r"joins \S+k_proj.weight, which is kept, with \S+q_proj"),
        ("int8 --keep *up_proj*", "Llama", {}, r"joins \S+up_proj.weight, which is kept"),
        ("int8 --keep *[qkv]_proj*", "Llama", {}, None),
        ("int4 --group 16", "Llama", {}, "with Marlin.* not 16"),
        ("int4", "Llama", {"hidden_size": 48, "intermediate_size": 48}, "with Marlin.* not 16"),
        ("fp8 --group 32", "Llama", {}, "128 by 128"),
        ("fp8 --group 128", "Llama", WIDE | {"num_key_value_heads": 1}, r"joins \S+k_proj.*not whole blocks"),
        ("fp8 --group 128", "Llama", WIDE, None),
        ("fp8", "Mixtral", {}, "experts in fp8"),
        ("int8", "Mixtral", {}, "128 divides the hidden size"),
        ("int8", "Mixtral", WIDE, None),
    ],
)
def test_what_only_transformers_loads_is_said(options, family, settings, warning, tmp_path, capsys):
    converted(tmp_path, options, f"{family}ForCausalLM", settings)
    said = set(re.findall("vLLM will not load.*", capsys.readouterr().err))
    assert [bool(re.search(warning or "", line)) for line in said] == ([True] if warning else [])

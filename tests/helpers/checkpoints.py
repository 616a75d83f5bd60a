"""Runs examples/checkpoint.py, and makes small models for it."""

import runpy
import sys
from unittest import mock

from children import ROOT
from conftest import need

EXAMPLES = ROOT / "examples"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


def checkpoint(*args):
    """Run the program in this process, which saves a start for each conversion."""
    for module in ("torch", "safetensors.torch", "tqdm"):
        need(module)
    with (
        mock.patch("sys.argv", ["checkpoint.py", *map(str, args)]),
        mock.patch("sys.path", [str(EXAMPLES), *sys.path]),
        mock.patch("signal.signal"),
    ):
        runpy.run_path(str(EXAMPLES / "checkpoint.py"), run_name="__main__")


def loaded(folder, kind="AutoModelForCausalLM", **options):
    """Load a model in Transformers, which must find every weight and no other."""
    loader = getattr(need("transformers"), kind)
    model, found = loader.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model


def tiny(folder, family, settings=None, **saving):
    """A model of random weights, and what gives the logits of any like it."""
    torch, transformers, _ = need("torch"), need("transformers"), need("compressed_tensors")
    torch.manual_seed(0)
    kind = getattr(transformers, family)
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": 99, "image_size": 32, "num_local_experts": 2}
    config = kind.config_class(**sizes | (settings or {}))
    model = kind(config).to(torch.float16 if "ViT" in family else torch.bfloat16).eval()
    model.save_pretrained(folder, **saving)
    given = torch.randn(1, 3, 32, 32).half() if "ViT" in family else torch.arange(9)[None]
    return model, lambda model: model(given).logits.float()

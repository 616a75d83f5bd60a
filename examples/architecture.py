"""Finds which of a checkpoint's tensors a loader, such as vLLM's, can take in quantised form.

A file does not tell an embedding from a linear layer, so this builds the model, without its weights.
A **key** is a tensor's name in a file, which may differ from its layer's name in Transformers.
"""

import copy
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

# For most models, vLLM cannot load a quantised router. Nor can it load the heads, poolers and projectors
# of many, which all lie outside the numbered blocks.
_ROUTER = re.compile(r"\.(gate|(\w+_)?router|\w*experts?_gate)(\.|$)")
_BLOCK = re.compile(r"\.(\d+)\.")


def block_number(name: str) -> str | None:
    """Return the number of the block that holds a layer, such as "3" for model.layers.3.mlp.up_proj."""
    match = _BLOCK.search(name)
    return match[1] if match else None


def _refuse_replaced_modules(model: torch.nn.Module) -> None:
    """Refuse a model, such as Llama 4, whose experts Transformers builds anew once any layer is quantised."""
    for name, module in model.named_modules():
        patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
        if patch and "compressed-tensors" in patch["quantization_methods"]:
            raise ValueError(
                f"Transformers would load the result with random weights in {name}, "
                "as it expects a layout there that this program does not write"
            )


class Architecture:
    """An architecture knows the layers of the model in a folder, as Transformers builds and saves them."""

    def __init__(self, folder: Path) -> None:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model_class = getattr(transformers, config.architectures[0], None) if config.architectures else None
        if model_class is None:
            raise ValueError(f"Transformers has none of its architectures, {config.architectures}")
        with torch.device("meta"):
            self._model = model = model_class(config)
        _refuse_replaced_modules(model)
        current = dict(model.named_parameters())
        self._saved = revert_weight_conversion(model, current)
        self._weights = [*current.items(), *self._saved.items()]
        # A weight that several layers use, as tied embeddings are, is left as it is.
        uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        modules = dict(model.named_modules())

        self.linear = [name for name, layer in modules.items() if isinstance(layer, torch.nn.Linear)]
        quantisable = [
            name
            for name in self.linear
            if block_number(name) and not _ROUTER.search(name) and uses[id(modules[name].weight)] == 1
            if modules[name] is not model.get_output_embeddings()
        ]
        # The name of each linear layer to quantise, by every key that its weight may have.
        self.layers = self._by_key({name: modules[name].weight for name in quantisable})
        self.embeddings = self._by_key(
            {name: layer.weight for name, layer in modules.items() if isinstance(layer, torch.nn.Embedding)}
        )
        self.stacked_experts = self._by_key(
            {name: weight for name, weight in current.items() if "expert" in name and weight.ndim == 3}
        )
        # The matrices that Transformers stacks as it loads them. It takes them quantised, all or none.
        self.experts = {
            key
            for key, weight in self._saved.items()
            if "expert" in key and weight.ndim == 2 and id(weight) not in uses
        }
        self.hidden_size = getattr(config.get_text_config(), "hidden_size", 0)

    def _by_key(self, weights: dict[str, torch.Tensor]) -> dict[str, str]:
        """Map every key that one of these weights may have in a file to its name in `weights`."""
        names = {id(weight): name for name, weight in weights.items()}
        by_key = {key: names[id(weight)] for key, weight in self._weights if id(weight) in names}
        prefix = f"{self._model.base_model_prefix}."
        return {key.removeprefix(prefix): name for key, name in by_key.items()} | by_key

    def loads_packed(self, keys: Iterable[str]) -> bool:
        """Tell whether Transformers can load the model with these weights packed.

        It initialises a model after loading it. Some, such as T5, then ask for a `weight` that is gone.
        """
        model = copy.deepcopy(self._model)
        for layer in {self.layers[key] for key in keys if key in self.layers}:
            del model.get_submodule(layer).weight
        try:
            model.initialize_weights()
        except AttributeError:
            return False
        return True

    def unstacked(self, key: str, shape: list[int]) -> dict[str, range] | None:
        """Return the rows of each expert's matrix in a stacked tensor, or None if they have no keys."""
        # Let Transformers split a tensor of row numbers, and see where each number goes.
        row_numbers = torch.arange(shape[0] * shape[1]).view(*shape[:2], 1)
        ranges = {}
        for name, rows in revert_weight_conversion(self._model, {key: row_numbers}).items():
            if name not in self.experts or self._saved[name].shape != (len(rows), shape[2]):
                return None
            ranges[name] = range(int(rows[0]), int(rows[0]) + len(rows))
            if rows.ravel().tolist() != list(ranges[name]):
                return None
        return ranges

"""Which of a checkpoint's tensors Transformers can load quantised.

A file does not tell an embedding from a linear layer, so this builds the model, without its weights.
"""

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion


class Architecture:
    def __init__(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if (kind := getattr(transformers, (config.architectures or ["unnamed"])[0], None)) is None:
            raise ValueError(f"Transformers has none of its architectures, {config.architectures}")
        with torch.device("meta"):
            self._model = model = kind(config)
        self.linear = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
        tied = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
        own = {
            id(layer.weight): name
            for name, layer in zip(self.linear, map(model.get_submodule, self.linear), strict=True)
            if layer is not model.get_output_embeddings() and tied.count(id(layer.weight)) == 1
        }
        current = dict(model.named_parameters())
        self._saved = saved = revert_weight_conversion(model, current)
        found = {key: own[id(each)] for key, each in (*current.items(), *saved.items()) if id(each) in own}
        # Each linear layer but the output's, by every name that its weight may have in a file.
        self.layers = {
            key.removeprefix(f"{model.base_model_prefix}."): name for key, name in found.items()
        } | found
        # The matrices that Transformers stacks as it loads them. It takes them quantised, all or none.
        self.experts = {
            key for key, each in saved.items() if "expert" in key and each.ndim == 2 and id(each) not in tied
        }

    def unstacked(self, key, shape):
        """Each expert's matrix in a stacked tensor, as a range of its rows. None if they have no names."""
        rows = torch.arange(shape[0] * shape[1]).view(*shape[:2], 1)
        found = revert_weight_conversion(self._model, {key: rows})
        if not all(
            name in self.experts and self._saved[name].shape == (len(each), shape[2])
            for name, each in found.items()
        ):
            return None
        ranges = {name: range(int(each[0]), int(each[0]) + len(each)) for name, each in found.items()}
        in_order = all(each.ravel().tolist() == [*ranges[name]] for name, each in found.items())
        return ranges if in_order else None

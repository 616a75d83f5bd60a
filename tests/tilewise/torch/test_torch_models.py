"""Unchanged Transformers models through the back end."""

import pytest
from conftest import need

torch, transformers = need("torch"), need("transformers")
from compiling import compiled, explained  # noqa: E402

pytestmark = pytest.mark.models

SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
COMPUTE_BOUND = ("mm", "bmm", "addmm", "convolution", "_scaled_dot_product")


def text(length):
    tokens, mask = (
        torch.randint(101, (2, length)),
        torch.arange(length) < torch.tensor([[length], [length - 3]]),
    )
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens}


def picture(length):
    return {"pixel_values": torch.randn(length, 3, 24, 24), "labels": torch.randint(2, (length,))}


FAMILIES = {
    "LlamaForCausalLM": ({"vocab_size": 101, "num_key_value_heads": 2}, text),
    "BertForMaskedLM": ({"vocab_size": 101, "attn_implementation": "eager"}, text),
    "ViTForImageClassification": ({"image_size": 24, "patch_size": 8}, picture),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_outputs_and_gradients_match_and_most_is_ours(name, device):
    torch.manual_seed(0)
    kind, (options, make) = getattr(transformers, name), FAMILIES[name]
    model = kind(kind.config_class(**SIZES, **options)).to(device).eval()

    def batch(length):
        return {key: value.to(device) for key, value in make(length).items()}

    def run(function, given):
        found = function(**given)
        return found.logits, torch.autograd.grad(found.loss, list(model.parameters()))

    fast = compiled(model)
    for given in map(batch, (13, 7, 22)):
        torch.testing.assert_close(
            run(fast, given), run(model, given), rtol=1e-4, atol=1e-4 if device == "cuda" else 1e-6
        )

    report = explained(model, **batch(13))
    for direction in ("forward", "backward"):
        ours = sum(len(each.operations) for each in report.fused if each.direction == direction)
        left = [
            e for e in report.kept if e.direction == direction and not e.operation.startswith(COMPUTE_BOUND)
        ]
        assert ours >= 9 * len(left), report


def test_transformers_trainer_trains_a_model_that_was_compiled_in_place(tmp_path, plannings):
    need("accelerate")
    data = [{key: value[0] for key, value in text(9).items()} for _ in range(6)]

    def trained(backend):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=101, **SIZES))
        if backend:
            model.compile(backend=backend)
        settings = {"per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 1.0, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, num_train_epochs=1, report_to=[], **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        trainer.save_model()
        return type(model).from_pretrained(tmp_path).state_dict()

    torch.compiler.reset()
    torch.testing.assert_close(trained("tilewise"), trained(None), rtol=1e-4, atol=1e-5)
    assert plannings

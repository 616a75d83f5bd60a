"""Unchanged Transformers models through the back end."""

import pytest
from conftest import need

torch, transformers = need("torch"), need("transformers")
from compiling import assert_as_eager, compiled, explained, peak_bytes  # noqa: E402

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


def test_a_loss_and_an_activation_store_nothing_in_f32(device):
    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits.float(), labels)

    def gated(both, weight):
        gate, up = both.chunk(2, -1)
        return (torch.nn.functional.silu(gate) * up) @ weight

    def step(fast, *args):
        return torch.autograd.grad(fast(*args).sum(), [x for x in args if x.requires_grad])

    x, weight = (torch.randn(n, device=device).bfloat16().requires_grad_() for n in ((99, 2002), (1001, 2)))
    for function, operand in (loss, torch.randint(2002, (99,), device=device)), (gated, weight):
        fast = compiled(function)
        torch.testing.assert_close(step(fast, x, operand), step(function, x, operand), rtol=0.02, atol=0.1)
        assert peak_bytes(device, step, fast, x, operand) < 2.1 * x.nbytes  # the gradients and `gated`


@pytest.mark.parametrize("foreach", [False, True])
def test_a_step_of_an_optimiser_holds_no_copy_of_a_parameter(device, foreach):
    def trained(compile):
        torch.manual_seed(0)
        parameters = [torch.randn(rows, 500, device=device, requires_grad=True) for rows in (301, 200, 99)]
        optimiser = torch.optim.AdamW(parameters, foreach=foreach)
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)

        def step():
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimiser.step()

        step = compile(step)
        step(), step()
        return parameters, peak_bytes(device, step)

    torch.compiler.reset()
    (found, ours), (expected, _) = map(trained, (torch.compile(backend="tilewise"), lambda step: step))
    torch.testing.assert_close(found, expected)
    assert ours < found[-1].nbytes / 4


def residual(x, weight):
    return ((x @ weight).relu() + 1).amax(0).sort().values, ((x @ weight.T) * 2).sin().sort(0).values


def product_is_read_again(x, weight):
    product = x @ weight
    return (product * 2) @ weight + product, (product.T[:9] + 1).sort().values


def reads_across(x, weight):
    square = x[:64] @ weight
    return (square + square.T) @ weight


@pytest.mark.parametrize("function", [residual, product_is_read_again, reads_across])
def test_no_operand_is_overwritten_while_it_is_needed(device, function):
    x, weight = (torch.randint(-2, 3, (rows, 64), device=device).float() for rows in (999, 64))
    assert_as_eager(compiled(function), function, x, weight)


def test_an_activation_takes_over_the_memory_of_a_product(device):
    def layers(x, wide, narrow):
        return (x @ wide).relu() @ narrow

    args, fast = [torch.randn(n, device=device) for n in ((999, 2), (2, 500), (500, 2))], compiled(layers)
    assert_as_eager(fast, layers, *args, rtol=1e-4, atol=1e-4)
    assert peak_bytes(device, fast, *args) < 1.1 * 999 * 500 * 4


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

"""Whole models of Transformers, with random weights. A job is what a user's loop does with one of them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Job(NamedTuple):
    """A job has one call for each size of input. A call returns a tensor by which it is checked."""

    calls: list[Callable[[], torch.Tensor]]
    tolerance: float  # of the checked tensor, as a part of its largest element


def _compiled(function: Any, backend: str | None, **options: Any) -> Any:
    """Return a function whose first call does all that a back end needs, from its imports on."""

    @functools.cache
    def compiled() -> Any:
        if backend == "tilewise":
            import tilewise.torch  # noqa: F401
        return torch.compile(function, backend=backend, **options)

    return (lambda *args, **kwargs: compiled()(*args, **kwargs)) if backend else function


def _on_gpu(kind: Any, config: Any) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return kind(config).bfloat16()


def _training(model: Any, backend: str | None, batch: int, lengths: tuple[int, ...]) -> Job:
    """Return a job of forward and backward passes. The check is on the gradient that comes last."""
    # Inductor is given a graph for each length. That is its best case, and in PyTorch 2.11 the padding that
    # it adds for an odd vocabulary fails on a length that changes.
    forward = _compiled(model.train(), backend, dynamic=False if backend == "inductor" else None)

    def step_on(length: int) -> Callable[[], torch.Tensor]:
        tokens = torch.randint(model.config.vocab_size, (batch, length), device="cuda")

        def step() -> torch.Tensor:
            model.zero_grad()
            forward(input_ids=tokens, labels=tokens).loss.backward()
            return model.get_input_embeddings().weight.grad.norm()

        return step

    return Job(list(map(step_on, lengths)), tolerance=0.05)


def _llama(**sizes: int) -> Any:
    return _on_gpu(transformers.LlamaForCausalLM, transformers.LlamaConfig(vocab_size=100_277, **sizes))


def llama_training(backend: str | None) -> Job:
    model = _llama(hidden_size=1024, intermediate_size=2816, num_hidden_layers=4, num_attention_heads=16)
    model.config.use_cache = False
    return _training(model, backend, 8, (1021, 901))


def bert_training(backend: str | None) -> Job:
    model = _on_gpu(transformers.BertForMaskedLM, transformers.BertConfig(num_hidden_layers=4))
    return _training(model, backend, 32, (509, 451))


def resnet_inference(backend: str | None) -> Job:
    model = _on_gpu(transformers.ResNetForImageClassification, transformers.ResNetConfig(num_labels=1001))
    forward = torch.no_grad()(_compiled(model.eval(), backend))
    images = torch.randn(128, 3, 224, 224, device="cuda").bfloat16()
    return Job([lambda: forward(images).logits], tolerance=0.05)


def llama_decoding(backend: str | None) -> Job:
    """Return a job that decodes one token into a static cache, as `generate()` does at each step."""
    sizes = {"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = _llama(hidden_size=2048, intermediate_size=8192, **sizes).eval()
    cache = transformers.StaticCache(model.config, max_cache_len=1001)
    tokens = torch.randint(model.config.vocab_size, (1, 38), device="cuda")
    forward = _compiled(model, backend, mode="reduce-overhead")
    with torch.no_grad():
        model(tokens[:, :-1], None, None, cache)  # The keyword of the cache differs between releases.
    token = tokens[:, -1:].clone()

    @torch.no_grad()
    def decode() -> torch.Tensor:
        return forward(token, None, None, cache).logits

    return Job([decode], tolerance=0.05)


def smollm2_generation(backend: str | None) -> Job:
    """Return a job that generates 32 tokens, with the cache that grows, after prompts of two lengths."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model.forward = _compiled(model.forward, backend)
    settings = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}

    def generate_after(text: str) -> Callable[[], torch.Tensor]:
        prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt")
        return lambda: model.generate(**prompt, **settings)

    prompts = "The three largest rivers of Europe are", "To sort a list of names in Python, first of all you"
    return Job(list(map(generate_after, prompts)), tolerance=0)


def clipped_adamw(backend: str | None) -> Job:
    """Return a job that clips a BERT's gradients and takes a step. The back end "fused" is `fused=True`."""
    torch.manual_seed(0)
    parameters = list(transformers.BertModel(transformers.BertConfig(num_hidden_layers=4)).parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimiser = torch.optim.AdamW(parameters, fused=True if backend == "fused" else None)

    def step() -> torch.Tensor:
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        return parameters[-2].detach()

    return Job([step if backend == "fused" else _compiled(step, backend)], tolerance=1e-5)


ON_GPU = {
    "Llama, training": llama_training,
    "BERT, training": bert_training,
    "ResNet-50, inference": resnet_inference,
    "Llama, decoding a token": llama_decoding,
}
ON_CPU = {"SmolLM2-135M, generate()": smollm2_generation, "clipping and AdamW": clipped_adamw}

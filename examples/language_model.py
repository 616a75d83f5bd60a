"""Answer a prompt with an unchanged Transformers model, whose memory-bound work Tilewise does."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewise.torch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate (default: %(default)s)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--explain", action="store_true", help="also show what is fused")
    args = parser.parse_args()
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot load {args.model}: {error}\n")
    text = args.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(text, return_tensors="pt").to(args.device)

    def answer(label):
        start = time.perf_counter()
        sequences = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)
        tokens = sequences[0, inputs.input_ids.shape[1] :]
        print(f"{label}: {len(tokens)} tokens in {time.perf_counter() - start:.1f} s")
        return tokenizer.decode(tokens, skip_special_tokens=True)

    if args.explain:
        with torch.no_grad():
            print(tilewise.torch.explain(model, **inputs), end="\n\n")
    expected = answer("eager")
    model.forward = torch.compile(model.forward, backend="tilewise", dynamic=True)
    answer("compiling")
    actual = answer("compiled")
    verdict = "the same as" if actual == expected else "not the same as"
    print(f"\n{actual}\n\nThis is {verdict} eager PyTorch's answer.")


if __name__ == "__main__":
    main()
